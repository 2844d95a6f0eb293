"""What footers say of a policy, in words: its spaces, and what was done to its values. Gymnasium is not needed."""

from collections.abc import Iterator, Mapping
from typing import Any

from rlrecord.common.text import show

#: The transforms that `meaning_of` gives a line of their own.
_SHOWN_APART = ("frame_stack", "connectors", "observation_filter")


def meaning_of(policy: Mapping[str, Any]) -> dict[str, str | None]:
    """Lines of text on a policy's spaces and on what was done to its values, for an entry of an overview."""
    transforms = dict(policy.get("transforms") or {})
    frames, connectors, rewriter = (transforms.pop(key, None) for key in _SHOWN_APART)
    if rewriter == "NoFilter":
        rewriter = None
    kept = "in env_obs" if policy.get("has_env_obs") else "not stored"
    return {
        "observations": space_text(policy.get("observation_space")),
        "env's observations": space_text(policy.get("env_observation_space")),
        "obs rewritten by": f"{rewriter} (the env's own are {kept})" if rewriter else None,
        "frame stack": f"{frames} (the policy saw that many frames, and obs holds one)"
        if frames and frames != 1
        else None,
        "connectors": (", ".join(map(str, connectors)) if isinstance(connectors, list) else connectors) or None,
        "actions": space_text(policy.get("action_space")),
        "transforms": transforms_text(transforms, policy.get("action_space")) or None,
    }


def transforms_text(transforms: dict[str, Any] | None, action_space: dict[str, Any] | None = None) -> str:
    """The transforms that changed a policy's steps, such as `normalized_actions, n_step=3`."""
    applied = {name: value for name, value in (transforms or {}).items() if value and (name, value) != ("n_step", 1)}
    if action_space is not None:
        # RLlib has these settings for every space, but clips only a Box, and normalises only one that is bounded.
        boxes = list(_boxes(action_space))
        if not boxes:
            applied.pop("clipped_actions", None)
        if all("inf" in str([box.get("low"), box.get("high")]) for box in boxes):
            applied.pop("normalized_actions", None)
    return ", ".join(name if value is True else f"{name}={value}" for name, value in applied.items())


def _boxes(space: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The leaves of a footer's space that are a Box."""
    match space:
        case {"type": "Box"}:
            yield space
        case {"type": "Tuple" | "Dict" as kind, "spaces": spaces}:
            for inner in spaces:
                yield from _boxes(inner[1] if kind == "Dict" else inner)


def space_text(space: dict[str, Any] | None) -> str | None:
    """A footer's space on one line, such as `Box(float32[4], -1 to 1)`. Bounds that are not uniform are left out."""
    match space:
        case {"type": "Box", "dtype": dtype, "shape": shape, "low": low, "high": high}:
            is_uniform = not isinstance(low, list) and not isinstance(high, list)
            bounds = f", {show(low)} to {show(high)}" if is_uniform else ""
            return f"Box({dtype}{shape}{bounds})"
        case {"type": "Discrete" | "MultiBinary" as kind, "n": size} | {"type": "MultiDiscrete" as kind, "nvec": size}:
            return f"{kind}({size})"
        case {"type": "Tuple", "spaces": spaces}:
            return f"Tuple({', '.join(str(space_text(inner)) for inner in spaces)})"
        case {"type": "Dict", "spaces": spaces}:
            return f"Dict({', '.join(f'{key}: {space_text(inner)}' for key, inner in spaces)})"
    return None if space is None else str(space.get("repr", space))
