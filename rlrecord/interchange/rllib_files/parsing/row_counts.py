"""Checking that the leaves of a policy agree on its number of steps, and dropping the padding of sequences."""

import numpy as np

from rlrecord.common.arrays import Array, object_array
from rlrecord.interchange.rllib_files.columns.arrays import to_array
from rlrecord.interchange.rllib_files.columns.nesting import show_path
from rlrecord.interchange.rllib_files.parsing.limits import BadRecord
from rlrecord.interchange.rllib_files.parsing.records import PolicyRows, SourceLeaves


def count_rows(leaves: SourceLeaves) -> PolicyRows:
    """The leaves with their number of rows. Raises `BadRecord` if they do not agree on it."""
    if (seq_lens := leaves.get(("seq_lens",))) is not None:
        if len(seq_lens):
            return _count_sequence_rows(leaves, to_array(seq_lens) if type(seq_lens) is list else seq_lens)
        del leaves["seq_lens",]
    if not leaves:
        raise BadRecord("its columns hold no values")
    lengths = set(map(len, leaves.values()))
    if len(lengths) > 1:
        first = ("rewards",) if ("rewards",) in leaves else next(iter(leaves))
        rows = len(leaves[first])
        other = next(path for path, leaf in leaves.items() if len(leaf) != rows)
        raise BadRecord(f"{show_path(first)} has {rows} rows but {show_path(other)} has {len(leaves[other])}")
    return PolicyRows(lengths.pop(), leaves)


def _count_sequence_rows(leaves: SourceLeaves, seq_lens: Array) -> PolicyRows:
    """A recurrent policy's batch has a row for each sequence in `seq_lens` and `state_in_*`.

    Its other leaves have a row for each step, and may be zero-padded to one length for all sequences.
    """
    if seq_lens.ndim != 1 or seq_lens.dtype.kind not in "iuf" or not ((seq_lens > 0) & (seq_lens < 2**31)).all():
        raise BadRecord("seq_lens must hold a number of steps above 0 for each sequence")
    seq_lens = leaves["seq_lens",] = seq_lens.astype(np.int32)
    rows, sequences = int(seq_lens.sum()), len(seq_lens)
    per_sequence = set()
    for path, leaf in leaves.items():
        if path == ("seq_lens",) or (path[0].startswith("state_in") and len(leaf) == sequences):
            per_sequence.add(path)
        elif len(leaf) != rows:
            padded_length, rest = divmod(len(leaf), sequences)
            if rest or padded_length < seq_lens.max():
                raise BadRecord(f"seq_lens adds up to {rows} rows but {show_path(path)} has {len(leaf)}")
            # JSON forgot that the batch was zero-padded. Padding is not steps.
            is_step = (np.arange(padded_length) < seq_lens[:, None]).reshape(-1)
            leaves[path] = object_array(leaf)[is_step].tolist() if type(leaf) is list else leaf[is_step]
    return PolicyRows(rows, leaves, frozenset(per_sequence))
