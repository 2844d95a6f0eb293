"""The promise: what `write` acknowledged outlives the process, and what `flush` did outlives the machine."""

import contextlib
import errno
import itertools
import linecache
import os
import random
import shutil
import signal
import stat
import sys
import time
from pathlib import Path

import pandas as pd
import pytest

import rlrecord
from rlrecord.storage.files.location import Location
from rlrecord.storage.journal.recovery import recover_dataset
from tests.storage.steps import FailAt, before_each_step, restore, states_during
from tests.support.numbered import (
    dead_journal,
    leftovers,
    numbered,
    numbers_in,
    run_python,
    start_python,
    write_numbered,
)


def assert_recovers(folder, numbers):
    assert numbers_in(folder) == numbers
    assert {outcome.status for outcome in recover_dataset(Location.parse(folder))} <= {"sealed"}
    assert (numbers_in(folder), leftovers(folder)) == (numbers, [])
    if numbers:
        assert pd.read_parquet(folder / "policy=b")["number"].tolist()[::2] == numbers


@pytest.mark.parametrize("kills", [4, pytest.param(200, marks=[pytest.mark.slow, pytest.mark.timeout(3000)])])
def test_sigkill_at_random_moments(tmp_path, kills):
    code = """
        writer = rlrecord.Writer(path, max_file_bytes=int(sys.argv[2]), max_pending_bytes=50_000)
        for number in range(10**9):
            writer.write_batch(numbered(number))
            os.write(1, b".")
            if number % 50 == 49:
                writer.flush(seal=number % 100 == 49)
    """
    rng = random.Random(kills)
    for kill in range(kills):
        folder = tmp_path / str(kill)
        with start_python(code, folder, rng.choice([1, 5000, 50_000])) as process:
            try:
                assert process.stdout.read(1) == "."
                time.sleep(rng.uniform(0, 0.3))
            finally:
                process.kill()
            acknowledged = 1 + len(process.stdout.read())
        assert process.returncode == -signal.SIGKILL
        found = numbers_in(folder)
        assert found in (list(range(acknowledged)), list(range(acknowledged + 1)))
        assert_recovers(folder, found)
        shutil.rmtree(folder)


def test_death_at_each_step_of_writing_and_sealing(tmp_path):
    with rlrecord.Writer(tmp_path / "run") as writer:
        writer.write_batch(numbered(0))
        writer.flush()
        writing = states_during(tmp_path / "run", lambda: writer.write_batch(numbered(1)))
        sealing = states_during(tmp_path / "run", writer.flush)
    sealed = [sum(path.suffix == ".parquet" for path in state) for state in sealing]
    assert 3 in sealed  # Between the two policies' files.
    for number, state in enumerate([*writing, *sealing]):
        assert_recovers(restore(state, tmp_path / str(number)), [0] if number < len(writing) - 1 else [0, 1])


def test_an_error_at_each_step_of_writing_and_sealing(tmp_path):
    for step in itertools.count():
        folder, fault, stored = tmp_path / str(step), FailAt(step, OSError(errno.EIO, "Input/output error")), []
        with rlrecord.Writer(folder) as writer:
            with before_each_step(fault):
                try:
                    for number in range(2):
                        writer.write_batch(numbered(number))
                        stored.append(number)
                    writer.flush()
                except rlrecord.WriteError as error:
                    assert "Input/output error" in str(error)
                    assert numbers_in(folder) == stored
            writer.write_batch(numbered(9))
        assert (numbers_in(folder), leftovers(folder)) == ([*stored, 9], [])
        if not fault.has_failed:
            break
    assert step > 20


def test_a_journal_cut_at_every_byte_of_its_last_record(tmp_path):
    writer = rlrecord.Writer(tmp_path / "run")
    write_numbered(writer, range(2))
    (journal,) = tmp_path.glob("run/_journal/*")
    start = journal.stat().st_size
    writer.write_batch(numbered(2))
    whole = journal.read_bytes()
    writer.close()
    for size in range(start, len(whole) + 1):
        cut = tmp_path / "cut" / "_journal" / journal.name
        cut.parent.mkdir(parents=True, exist_ok=True)
        cut.write_bytes(whole[:size])
        assert len(rlrecord.open(tmp_path / "cut")) == (15 if size == len(whole) else 10)
        if size % 100 == 0 or size in (start + 1, len(whole) - 1):
            assert_recovers(tmp_path / "cut", [0, 1, 2] if size == len(whole) else [0, 1])
            shutil.rmtree(tmp_path / "cut")


def test_a_journal_that_grew_without_its_data(tmp_path):
    journal = dead_journal(tmp_path, range(2))
    journal.write_bytes(journal.read_bytes() + bytes(4096))
    assert_recovers(tmp_path, [0, 1])


class PowerCut:
    """A disk that keeps of each file and folder only what it held when it was last synced."""

    def __init__(self, root):
        self._root, self._synced, self._held = root, {}, []

    def __call__(self, name, arguments):
        if name == "fsync":
            fd = arguments[0]
            status = os.fstat(fd)
            path = next(p for p in (self._root, *self._root.rglob("*")) if p.stat().st_ino == status.st_ino)
            if stat.S_ISDIR(status.st_mode):
                self._synced[status.st_ino] = {p.name: (self._hold(p), p.is_dir()) for p in path.iterdir()}
            else:
                self._synced[self._hold(path)] = path.read_bytes()

    def _hold(self, path):
        """So that its inode's number is not used again."""
        self._held.append(os.open(path, os.O_RDONLY))
        return os.fstat(self._held[-1]).st_ino

    def restart(self, folder, inode=None):
        folder.mkdir()
        for name, (child, is_folder) in self._synced.get(inode or self._root.stat().st_ino, {}).items():
            if is_folder:
                self.restart(folder / name, child)
            else:
                (folder / name).write_bytes(self._synced.get(child, b""))
        return folder

    def close(self):
        for fd in self._held:
            os.close(fd)


@pytest.mark.parametrize("seals", list(itertools.product([True, False], repeat=2)))
def test_a_power_cut_after_flush(tmp_path, seals):
    (tmp_path / "disk").mkdir()
    with contextlib.closing(PowerCut(tmp_path / "disk")) as disk:
        with before_each_step(disk):
            writer = rlrecord.Writer(tmp_path / "disk" / "runs" / "x")
        for number, seal in enumerate(seals):
            with before_each_step(disk):
                writer.write_batch(numbered(number))
                writer.flush(seal=seal)
            assert_recovers(disk.restart(tmp_path / str(number)) / "runs" / "x", list(range(number + 1)))
        writer.close()


def test_a_full_disk(tmp_path, monkeypatch):
    real, free = os.writev, [10**9]

    def writev(fd, buffers):
        if not free[0]:
            raise OSError(errno.ENOSPC, "No space left on device")
        written = real(fd, [b"".join(buffers)[: free[0]]])
        free[0] -= written
        return written

    monkeypatch.setattr(os, "writev", writev)
    with rlrecord.Writer(tmp_path) as writer:
        write_numbered(writer, range(2))
        for call in (lambda: writer.write_batch(numbered(2)), writer.flush):
            free[0] = 100
            with pytest.raises(rlrecord.WriteError, match=r"No space left on device\. Earlier batches"):
                call()
            assert numbers_in(tmp_path) == [0, 1]
        free[0] = 10**9
        writer.flush()
        writer.write_batch(numbered(2))
    assert (numbers_in(tmp_path), leftovers(tmp_path)) == ([0, 1, 2], [])
    assert pd.read_parquet(tmp_path / "policy=b")["batch_id"].tolist()[::2] == [0, 1, 2]


def test_the_kernel_refuses_to_let_files_grow(tmp_path):
    code = """
        import itertools, resource
        from rlrecord.storage.journal.recovery import recover_dataset
        writer = rlrecord.Writer(path)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, -1))
        try:
            write_numbered(writer, itertools.count())
        except rlrecord.WriteError as error:
            print(writer._batches, error)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, -1))
        try:
            writer.close()
        except rlrecord.WriteError as error:
            print(error)
            resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
            print(*(outcome.status for outcome in recover_dataset(writer.location)))
    """
    writing, closing, recovering = run_python(code, tmp_path).splitlines()
    assert "File too large" in writing
    assert "File too large" in closing
    assert recovering == "sealed"
    assert int(writing.split()[0]) > 2
    assert_recovers(tmp_path, list(range(int(writing.split()[0]))))


@pytest.mark.parametrize("call", ["write", "flush", "sync", "close"])
@pytest.mark.parametrize("journalled", [[], [1]])
def test_a_folder_that_vanishes(tmp_path, call, journalled):
    folder = tmp_path / "run"
    writer = rlrecord.Writer(folder)
    writer.write_batch(numbered(0))
    writer.flush()
    write_numbered(writer, journalled)
    shutil.rmtree(folder)
    calls = {"write": lambda: writer.write_batch(numbered(2)), "sync": lambda: writer.flush(seal=False)}
    with pytest.raises(rlrecord.WriteError, match=f"{folder} was deleted or moved"):
        calls.get(call, getattr(writer, call, None))()
    later = [] if call == "close" else [3]
    write_numbered(writer, later)
    writer.close()
    assert (numbers_in(folder), leftovers(folder)) == ([*journalled, *later], [])


def test_ctrl_c_at_each_line_of_a_write(tmp_path):
    storage = str(Path(rlrecord.__file__).parent / "storage")
    for line in itertools.count():
        fault = FailAt(line, KeyboardInterrupt())

        def trace(frame, event, _, fault=fault):
            # A `with` line is traced again as its block is left, where Python never delivers a signal.
            if event == "line" and "with " not in linecache.getline(frame.f_code.co_filename, frame.f_lineno):
                fault(event, ())
            return trace if frame.f_code.co_filename.startswith(storage) else None

        folder = tmp_path / str(line)
        with rlrecord.Writer(folder, max_file_bytes=1) as writer:
            sys.settrace(trace)
            try:
                with contextlib.suppress(KeyboardInterrupt):
                    writer.write_batch(numbered(0))
            finally:
                sys.settrace(None)
            writer.write_batch(numbered(1))
        assert numbers_in(folder) in ([[0, 1], [1]] if fault.has_failed else [[0, 1]])
        assert len(rlrecord.open(folder / "policy=b")) == len(pd.read_parquet(folder / "policy=b"))
        if not fault.has_failed:
            break
    assert line > 50


def test_sigint_ends_a_program_with_a_finished_folder(tmp_path):
    code = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with rlrecord.Writer(path, max_file_bytes=20_000, max_pending_bytes=20_000) as writer:
            for number in range(10**9):
                writer.write_batch(numbered(number))
                os.write(1, b".")
    """
    with start_python(code, tmp_path) as process:
        try:
            assert len(process.stdout.read(60)) == 60
            process.send_signal(signal.SIGINT)
            acknowledged = 60 + len(process.stdout.read())
            assert process.stderr.read().splitlines()[-1] == "KeyboardInterrupt"
        finally:
            process.kill()
    found = numbers_in(tmp_path)
    assert found in (list(range(acknowledged)), list(range(acknowledged + 1)))
    assert_recovers(tmp_path, found)


@pytest.mark.parametrize("call", ["flush", "close"])
def test_a_signal_handler_flushes_or_closes_at_each_line_of_a_write(tmp_path, call):
    storage = str(Path(rlrecord.__file__).parent / "storage")
    for line in itertools.count():
        folder, lines = tmp_path / str(line), itertools.count()
        writer = rlrecord.Writer(folder)
        writer.write_batch(numbered(0))

        def trace(frame, event, _, line=line, lines=lines, writer=writer):
            if event == "line" and next(lines) == line:
                getattr(writer, call)()
            return trace if frame.f_code.co_filename.startswith(storage) else None

        written = [0, 1]
        sys.settrace(trace)
        try:
            writer.write_batch(numbered(1))
        except rlrecord.WriteError as error:
            written = [0] if call == "close" and "is closed" in str(error) else error
        finally:
            sys.settrace(None)
        if next(lines) <= line:
            writer.close()
            break
        assert list(folder.glob("*/*.parquet"))
        assert writer.closed == (call == "close")
        writer.close()
        assert (numbers_in(folder), leftovers(folder)) == (written, [])
    assert line > 50


def test_a_fork(tmp_path):
    code = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        writer = rlrecord.Writer(path)
        writer.write_batch(numbered(0))
        if not os.fork():
            for call in (lambda: writer.write_batch(numbered(7)), writer.flush, writer.describe):
                try:
                    call()
                except rlrecord.WriteError as error:
                    print(error)
            writer.close()
            rlrecord.Writer(path).write_batch(numbered(1))
            sys.exit()
        os.wait()
        writer.write_batch(numbered(2))
        writer.close()
    """
    assert run_python(code, tmp_path).count("forked from. Open a new Writer") == 3
    assert (numbers_in(tmp_path), leftovers(tmp_path)) == ([0, 2, 1], [])


def test_a_forked_child_does_not_keep_its_dead_parent_alive(tmp_path):
    code = """
        rlrecord.Writer(path).write_batch(numbered(0))
        if not os.fork():
            print(flush=True)
            sys.stdin.read()
        os._exit(0)
    """
    with start_python(code, tmp_path, stdin=-1) as process:
        process.stdout.readline()
        process.wait()
        assert_recovers(tmp_path, [0])


@pytest.mark.parametrize("rows", [1_000_000, pytest.param(10_000_000, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_soak_holds_memory_and_open_files_flat(tmp_path, rows):
    from benchmarks.measure import in_new_process
    from benchmarks.soak import soak

    samples = in_new_process(soak, tmp_path, rows, rows // 4)
    early, late = samples[: len(samples) // 2], samples[len(samples) // 2 :]
    # Keeping as little as a fifth of each row would add this much.
    assert max(s.memory for s in late) < max(s.memory for s in early) + 10 * rows
    assert max(s.open_files for s in samples) <= samples[0].open_files + 12
    assert len(rlrecord.open(tmp_path)) == rows
