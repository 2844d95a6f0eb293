"""The formats that `convert` reads and `export` writes. A new format is a module, and a line in one of these tables.

The command line reads the tables at every start, so they only name the modules, for `pkgutil.resolve_name`.
"""

from typing import NamedTuple


class RowFormat(NamedTuple):
    """An export format that is one stream of text, with a row for each step or trajectory."""

    #: A `protocols.WriteRows`, as "module:function".
    writer: str
    #: The endings of a file's name that choose this format, the usual one first.
    suffixes: tuple[str, ...]


class DatasetFormat(NamedTuple):
    """An export format that holds whole batches or episodes, in files that its writer makes."""

    #: A `protocols.WriteDataset`, as "module:function".
    writer: str
    #: What it writes and where, for the message that refuses other options.
    writes: str
    #: As for a `RowFormat`.
    suffixes: tuple[str, ...] = ()


#: Modules that are each a `protocols.SourceFormat`. The first that recognises a source converts it. RLlib's files have
#: no mark of their own, so that format takes any source and stays last.
SOURCE_FORMATS = {
    "rllib": "rlrecord.interchange.rllib_files.convert",
}

#: By the name that `--format` takes.
EXPORT_FORMATS: dict[str, RowFormat | DatasetFormat] = {
    "csv": RowFormat("rlrecord.interchange.text_files:write_csv", (".csv",)),
    "jsonl": RowFormat("rlrecord.interchange.text_files:write_jsonl", (".jsonl", ".ndjson")),
    "rllib-json": DatasetFormat(
        "rlrecord.interchange.rllib_files.export:export_rllib_json", "whole batches to a .json file or a new folder"
    ),
}
