"""Batches whose every value follows from their number, so that a reader can tell what is torn, doubled or wrong."""

import subprocess
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

import numpy as np

import rlrecord
from rlrecord.dataset.scan import Scan
from rlrecord.format.batch import Batch, Part
from tests.support.same import assert_same

ROWS = {"a": 3, "b": 2}
BATCH_ROWS = sum(ROWS.values())


def numbered(number, source=0):
    parts = []
    for policy, rows in ROWS.items():
        columns = {
            "number": np.full(rows, number),
            "source": np.full(rows, source),
            "obs": np.sin(np.arange(rows * rows, dtype=np.float32) + number).reshape(rows, rows),
            "infos": [{"at": number * 10 + row} for row in range(rows)],
        }
        parts.append(Part(columns, policy))
    return Batch(parts)


def write_numbered(writer, numbers, source=0):
    for number in numbers:
        writer.write_batch(numbered(number, source))


def numbers_by_source(path, storage_options=None):
    """The batches' numbers in the order read, after checking that each batch is whole and right."""
    found = defaultdict(list)
    try:
        scan = Scan.open(path, storage_options)
    except rlrecord.DatasetNotFoundError:
        return {}
    for batch in scan.batches():
        number, source = (int(batch.parts[0].columns[name][0]) for name in ("number", "source"))
        expected = numbered(number, source)
        assert_same([(p.policy_id, p.columns) for p in batch.parts], [(p.policy_id, p.columns) for p in expected.parts])
        found[source].append(number)
    assert scan.rows == BATCH_ROWS * sum(map(len, found.values()))
    return dict(found)


def numbers_in(path, storage_options=None):
    return numbers_by_source(path, storage_options).get(0, [])


def let_die(writer):
    """Leave a writer's journals as its process's death would."""
    sealer = writer._sealer
    with sealer.lock:
        sealer.flush()
        sealer.current.close()
        sealer.current = None
    writer.close()


def dead_journal(path, numbers, source=0, **options):
    """The journal that a killed writer left."""
    writer = rlrecord.Writer(path, **options)
    write_numbered(writer, numbers, source)
    journal = writer._sealer.current.path
    let_die(writer)
    return journal


def leftovers(folder):
    """All that a finished dataset must not hold."""
    paths = (path.relative_to(folder) for path in Path(folder).rglob("*"))
    return sorted(
        str(path)
        for path in paths
        if not (path.parts[0].startswith("policy=") and (len(path.parts) == 1 or path.suffix == ".parquet"))
    )


def start_python(code, *arguments, **options):
    """A process with `path` set to its first argument."""
    preamble = "import os, sys, rlrecord\nfrom tests.support.numbered import *\npath = sys.argv[1]\n"
    command = [sys.executable, "-c", preamble + textwrap.dedent(code), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def run_python(code, *arguments, **options):
    with start_python(code, *arguments, **options) as process:
        try:
            output, errors = process.communicate(timeout=300)
        finally:
            process.kill()
    assert (process.returncode, errors) == (0, "")
    return output
