"""Files whose `obs` was rewritten for good, and that lack the env's own observations.

A file that has those is read as if it had no others (see `dataset/env_view.py`), and so names no filter.
"""

from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError
from rlrecord.format.footer import UNNAMED_RUN, Footer
from rlrecord.spaces.documents import space_from_json
from rlrecord.spaces.precision import is_taken_for_atari

ATARI_PREPROCESSOR = "RLlib's preprocessor for Atari shapes"
_RECORD_AGAIN = "record again, which keeps the env's own in the columns 'env_obs' and 'new_env_obs'"


def common_filter(scan: Scan, subject: str) -> tuple[str | None, list[str]]:
    """What rewrote the observations of all the files, if anything, and their runs. Raises if the files disagree."""
    by_filter: dict[str | None, set[str]] = {}
    for source in scan.sources:
        by_filter.setdefault(_filter_of(source.footer), set()).add(source.footer.run_id)
    if len(by_filter) > 1:
        kinds = [
            f"some {f'that went through {name!r}' if name else 'as the env gave them'} (run {_listed(runs)})"
            for name, runs in by_filter.items()
        ]
        raise ConfigError(
            f"Expected observations of one kind, but {subject} has {' and '.join(kinds)}, so the same numbers stand "
            f"for different states. Replay them apart, or {_RECORD_AGAIN}."
        )
    name, runs = next(iter(by_filter.items()), (None, set()))
    if _has_statistics(name) and len(runs) > 1:
        raise ConfigError(
            f"Expected observations on one scale, but those of {subject} went through {name!r} in the runs "
            f"{_listed(runs)}, each with its own statistics. Choose one with rlrecord.open(path).filter(run=...), "
            f"or {_RECORD_AGAIN}."
        )
    if _has_statistics(name) and len(scan.policies) > 1:
        raise ConfigError(
            f"Expected observations on one scale, but those of {subject} went through {name!r}, with other statistics "
            f"for each policy. Train on one of the policies, or {_RECORD_AGAIN}."
        )
    return name, sorted(runs)


def unfit_for_evaluation(name: str | None, subject: str) -> ConfigError:
    return ConfigError(
        f"Expected the env's own observations, which are what evaluation starts from, but {subject} has only what "
        f"{name!r} made of them. Train without evaluating in the env, or {_RECORD_AGAIN}."
    )


def filter_caveat(name: str | None, runs: list[str], subject: str) -> str:
    """What a user who trains on such files must know."""
    caveat = (
        f"The observations of {subject} went through {name!r} before they were recorded, and the env's own were not "
        "kept. A policy trained on them expects observations filtered in the same way."
    )
    if _has_statistics(name):
        caveat += " The filter's statistics drifted meanwhile, and are not in the dataset."
    if len(runs) > 1 or UNNAMED_RUN in runs:
        caveat += " If the files are from runs whose filters differed, no one filter fits them: replay those apart."
    return caveat


def _filter_of(footer: Footer) -> str | None:
    if (name := footer.transforms.get("observation_filter") or "NoFilter") != "NoFilter":
        return str(name)
    is_preprocessed = footer.run.get("api_stack") == "old" and footer.transforms.get("flattened_observations")
    if is_preprocessed and is_taken_for_atari(space_from_json(footer.policy.get("observation_space"))):
        return ATARI_PREPROCESSOR
    return None


def _has_statistics(name: str | None) -> bool:
    return "MeanStd" in str(name)


def _listed(runs: set[str]) -> str:
    return ", ".join(map(repr, sorted(runs)))
