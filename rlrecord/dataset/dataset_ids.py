"""Which dataset a file's steps are of, where their run does not tell.

Two recordings may both be the run `unnamed` and number their episodes from 0, and a saved copy has the run and the ids
of its original. So a footer's `run` may state a dataset's id, and steps whose files differ in it never share an
episode. `save` stores one, and `open` states one in memory for each of the `Dataset`s that it unites.
"""

import copy
import os
from collections.abc import Callable, Sequence

from rlrecord.dataset.scan import Scan
from rlrecord.format.footer import Footer
from rlrecord.storage.files.location import POLICY_PREFIX, Location
from rlrecord.storage.footers import Source

DATASET_KEY = "dataset"


def dataset_id(footer: Footer) -> str:
    """The id that a footer states. It is empty for a recording."""
    return str(footer.run.get(DATASET_KEY) or "")


def dataset_name(source: Source) -> str:
    """What users know a source's dataset by: its id, or else its folder."""
    return dataset_id(source.footer) or str(folder_of(source))


def folder_of(source: Source) -> Location:
    parent = source.location.parent
    return parent.parent if source.is_journal or parent.name.startswith(POLICY_PREFIX) else parent


def has_several_datasets(scan: Scan) -> bool:
    """Whether a scan's files, selected or not, differ in their dataset's id."""
    return len({dataset_id(source.footer) for source, _ in scan.groups}) > 1


def as_new_dataset(scan: Scan, name: str) -> Scan:
    """The same rows, to be copied: each of their datasets has a new id, which begins with `name`."""
    old_ids = {dataset_id(source.footer) for source, _ in scan.groups}
    new_ids = {old: f"{name}-{os.urandom(4).hex()}" for old in old_ids}
    return Scan(with_dataset_ids(scan.groups, lambda footer: new_ids[dataset_id(footer)]), scan.selection, scan.name)


def with_dataset_ids(groups: Sequence[tuple[Source, int]], id_of: Callable[[Footer], str]) -> list[tuple[Source, int]]:
    """The same row groups, from sources whose footers state these ids."""
    sources = {id(source): source for source, _ in groups}
    renamed = {key: _with_dataset_id(source, id_of(source.footer)) for key, source in sources.items()}
    return [(renamed[id(source)], group) for source, group in groups]


def _with_dataset_id(source: Source, new_id: str) -> Source:
    if dataset_id(source.footer) == new_id:
        return source
    # Copies keep what the source and its footer have worked out already.
    renamed, footer = copy.copy(source), copy.copy(source.footer)
    vars(footer)["run"] = footer.run | {DATASET_KEY: new_id}
    renamed.footer = footer
    return renamed
