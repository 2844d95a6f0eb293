"""Following a running writer reads what it added, and not its whole journal again."""

import os

import rlrecord


def test_the_newest_iteration_costs_the_same_reads_however_long_the_journal(tmp_path, monkeypatch):
    reads = []
    pread = os.pread
    monkeypatch.setattr(os, "pread", lambda fd, size, offset: reads.append(size) or pread(fd, size, offset))
    counts = []
    with rlrecord.Writer(tmp_path) as writer:
        for iteration in range(40):
            for t in range(3):
                writer.write({"eps_id": [iteration], "t": [t], "rewards": [float(iteration)]}, iteration=iteration)
            reads.clear()
            (episode,) = rlrecord.open(tmp_path).filter(iteration=-1).episodes()
            assert episode["rewards"].tolist() == [iteration] * 3
            counts.append(len(reads))
    assert 0 < counts[-1] == counts[5]
