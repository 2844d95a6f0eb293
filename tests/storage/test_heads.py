"""Following a running writer reads what it added, and not its whole journal again."""

import rlrecord
from rlrecord.storage.files import disk


def test_the_newest_iteration_costs_the_same_reads_however_long_the_journal(tmp_path, monkeypatch):
    reads = []
    real = disk.read_into
    monkeypatch.setattr(disk, "read_into", lambda *arguments: reads.append(arguments) or real(*arguments))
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
