"""Closing the recorders that are still open when their process ends, also in a vector env's worker."""

import contextlib
import logging
import multiprocessing
import signal
import sys
import threading
import traceback
from types import FrameType

from rlrecord.common.forks import after_fork
from rlrecord.recording.recorder import Recorder
from rlrecord.storage.journal.sealer import finish_at_exit

logger = logging.getLogger("rlrecord")

_unclosed: set[Recorder] = set()
#: For each of those, the thread that steps its env.
_threads: dict[Recorder, threading.Thread] = {}
#: Those that came while the process was exiting. They take effect once the recordings are finished.
_waiting_signals: list[int] = []


def close_at_exit(recorder: Recorder) -> None:
    """Keep a recorder until the process ends or `forget` is called. The caller is the thread that steps its env."""
    is_in_worker = multiprocessing.current_process().daemon and threading.current_thread() is threading.main_thread()
    if is_in_worker and recorder not in _unclosed and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _exit)
    _unclosed.add(recorder)
    _threads[recorder] = threading.current_thread()


def forget(recorder: Recorder) -> None:
    _unclosed.discard(recorder)
    _threads.pop(recorder, None)


def _exit(signal_number: int, frame: FrameType | None) -> None:
    """A program that exits without closing its vector env ends the workers by SIGTERM, which would run no hook.

    A pool sends it to workers that are exiting already. Raising then would cut the hook short, so the signal waits.
    """
    signal.signal(signal_number, signal.SIG_DFL)
    work = type(multiprocessing.current_process()).run.__code__
    if any(caller.f_code is work for caller, _ in traceback.walk_stack(frame)):
        sys.exit(128 + signal_number)
    _waiting_signals.append(signal_number)


def _close_before_threads_end() -> None:
    """This hook runs in the workers of `multiprocessing`, as `atexit` does not, and while uploads still work."""
    for recorder, thread in list(_threads.items()):
        if thread is threading.main_thread() or not thread.is_alive():  # Another thread may go on stepping.
            try:
                recorder.close()
            except Exception:  # Raised here, it would keep the writers' own hook from running.
                logger.exception("An env's recording could not be finished at exit.")
    if signal.getsignal(signal.SIGTERM) is _exit:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for signal_number in _waiting_signals:
        signal.raise_signal(signal_number)


# Hooks run in the reverse order of these calls, and so before those of the writers.
finish_at_exit(_unclosed, lambda recorder: recorder.close())
after_fork(_threads.clear)
with contextlib.suppress(AttributeError, RuntimeError):
    threading._register_atexit(_close_before_threads_end)  # type: ignore[attr-defined]
