"""The plain settings of a config, as footers keep them: small, and without anything that could be a credential."""

import dataclasses
import enum
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson

#: RLlib's value for a setting that it has given up.
_DEPRECATED = -1
_MAX_DEPTH, _MAX_ITEMS, _MAX_TEXT, _MAX_SETTING_BYTES = 4, 100, 200, 3000
_SECRET_NAME = re.compile(r"key|secret|token|pass(?![ae])|pwd|cred|auth|login|(\b|_)(pin|otp|sas)(\b|_)", re.I)
#: A number under such a name counts something, whatever that is called.
_COUNT_NAME = re.compile(r"(n|num|max|min)[_-]")
#: Inside a dict, RLlib names its choices under these keys. Any other text there may be a secret, whatever its key.
_CHOICE_NAME = re.compile(r"type|\w+_(activation|initializer)")
#: These say where data is and how to log in there, and nothing about the training.
_LEFT_OUT = re.compile(r"(input|output)_(config|\w*kwargs)")


def plain_settings(config: Any) -> dict[str, Any]:
    """A config's numbers, flags and text by RLlib's names, and those of its lists and dicts that the user changed.

    None, functions, classes and spaces are left out, as is all text but RLlib's own settings.
    """
    rllibs_class = next(cls for cls in type(config).__mro__ if cls.__module__.startswith("ray.rllib.algorithms"))
    defaults, settings = vars(rllibs_class()), {}
    for attribute, value in vars(config).items():
        name, default = attribute.lstrip("_"), defaults.get(attribute)
        # RLlib keeps some settings, such as `model_config`, in a private attribute behind a property.
        is_public = name == attribute or isinstance(getattr(rllibs_class, name, None), property)
        if not is_public or _LEFT_OUT.fullmatch(name):
            continue
        if attribute not in defaults:
            kept = _plain_item(name, value, 0)
        elif isinstance(value, str):
            # A trial that `Tuner.restore` reads back has an enum's value in its place, and is the same run.
            kept = _without_logins(value.value if isinstance(value, enum.Enum) else value)
        else:
            kept = _plain(value, 0)
            if (isinstance(kept, dict) or kept == _DEPRECATED) and kept == _plain(default, 0):
                continue
        if kept is not None and len(orjson.dumps(kept)) <= _MAX_SETTING_BYTES:
            settings[name] = kept
    return settings


def _plain(value: Any, depth: int) -> Any:
    """A value with only its numbers, its flags and RLlib's choices, or None if that leaves nothing."""
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biuf" and value.size <= _MAX_ITEMS:
        value = value.tolist()
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, int):
        return (value if isinstance(value, bool) else int(value)) if abs(value) < 2**63 else None
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("ray.rllib."):
        value = vars(value)
    if not isinstance(value, Mapping | list | tuple) or depth == _MAX_DEPTH or len(value) > _MAX_ITEMS:
        return None
    if isinstance(value, Mapping):
        by_name = {str(name): _plain_item(name, item, depth + 1) for name, item in value.items()}
        return {name: item for name, item in by_name.items() if item is not None} or None
    items = [_plain(item, depth + 1) for item in value]
    return None if None in items else items


def _plain_item(name: Any, value: Any, depth: int) -> Any:
    """`_plain` for what a user has named. The name is judged too: it may be a URL, or say that a number is a secret."""
    if not isinstance(name, str) or not name.replace("-", "_").isidentifier():
        return None
    if _SECRET_NAME.search(name) and not (_COUNT_NAME.match(name) and isinstance(value, int)):
        return None
    if isinstance(value, str):
        return str(value) if _CHOICE_NAME.fullmatch(name) and value.isidentifier() else None
    return _plain(value, depth)


def _without_logins(text: str) -> str | None:
    """Text as it is, or of a URL only the scheme: a login can hide in its user, its query and even its path."""
    scheme, is_url, _ = text.partition("://")
    kept = f"{scheme}://..." if is_url else str(text)
    return kept if len(kept) <= _MAX_TEXT and kept.isprintable() and not {"?", "@"} & set(kept) else None
