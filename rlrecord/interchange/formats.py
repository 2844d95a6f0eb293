"""The formats that `convert` reads and `export` writes. A new format is a module, and a line in one of these tables.

The command line reads the tables at every start, so they only name the modules, for `pkgutil.resolve_name`.
"""

from typing import NamedTuple


class ExportFormat(NamedTuple):
    """A format that `export` writes: one stream of text with a row for each step or trajectory, or whole batches.

    A writer of rows is called as `write(file, names, blocks, escape=...)`, as `text_files.write_csv` is. It writes the
    rows of the blocks, whose columns are `names`. With `escape`, the text may reach a terminal.

    A writer of batches is called as `write(scan, destination, storage_options=..., advance=...)`. It makes its files
    itself, leaves nothing after a failure, and tells `advance` of each further number of steps.
    """

    #: The function that writes it, as "module:function".
    writer: str
    #: The endings of a file's name that choose this format, the usual one first.
    suffixes: tuple[str, ...] = ()
    #: Set only for a writer of batches: what it writes and where, for the message that refuses other options.
    writes_batches: str | None = None
    #: Whether such a writer is also given `overwrite=`, and decides by itself what it may replace.
    checks_destination: bool = False


#: Modules that are each a `protocols.SourceFormat`. The first that recognises a source converts it. RLlib's files have
#: no mark of their own, so that format takes any source and stays last.
SOURCE_FORMATS = {
    "minari": "rlrecord.interchange.minari_files.convert",
    "d4rl": "rlrecord.interchange.d4rl.convert",
    "rllib": "rlrecord.interchange.rllib_files.convert",
}

#: The formats that `export` writes, by the name that `--format` takes.
EXPORT_FORMATS = {
    "csv": ExportFormat("rlrecord.interchange.text_files:write_csv", (".csv",)),
    "jsonl": ExportFormat("rlrecord.interchange.text_files:write_jsonl", (".jsonl", ".ndjson")),
    "rllib-json": ExportFormat(
        "rlrecord.interchange.rllib_files.export:export_rllib_json",
        writes_batches="whole batches to a .json file or a new folder",
    ),
    "minari": ExportFormat(
        "rlrecord.interchange.minari_files.export:export_minari",
        writes_batches="whole episodes to a folder such as out/name-v0",
        checks_destination=True,
    ),
    "d3rlpy": ExportFormat(
        "rlrecord.interchange.exporting.d3rlpy_file:export_d3rlpy",
        writes_batches="whole episodes to an HDF5 file",
        checks_destination=True,
    ),
}
