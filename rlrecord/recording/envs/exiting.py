"""Closing the recorders that are still open when their process ends, also in a vector env's worker."""

import contextlib
import logging
import threading

from rlrecord.common.forks import after_fork
from rlrecord.recording.envs.sigterm import exit_on_sigterm
from rlrecord.recording.recorder import Recorder
from rlrecord.storage.journal.sealer import finish_at_exit

logger = logging.getLogger("rlrecord")

_unclosed: set[Recorder] = set()
#: For each of those, the thread that steps its env.
_threads: dict[Recorder, threading.Thread] = {}


def close_at_exit(recorder: Recorder) -> None:
    """Keep a recorder until the process ends or `forget` is called. The caller is the thread that steps its env."""
    if recorder not in _unclosed:
        exit_on_sigterm()
    _unclosed.add(recorder)
    _threads[recorder] = threading.current_thread()


def forget(recorder: Recorder) -> None:
    _unclosed.discard(recorder)
    _threads.pop(recorder, None)


def _close_before_threads_end() -> None:
    """This hook runs in the workers of `multiprocessing`, as `atexit` does not, and while uploads still work."""
    for recorder, thread in list(_threads.items()):
        if thread is threading.main_thread() or not thread.is_alive():  # Another thread may go on stepping.
            try:
                recorder.close()
            except Exception:  # Raised here, it would keep the writers' own hook from running.
                logger.exception("An env's recording could not be finished at exit.")


# Hooks run in the reverse order of these calls, and so before those of the writers.
finish_at_exit(_unclosed, lambda recorder: recorder.close())
after_fork(_threads.clear)
with contextlib.suppress(AttributeError, RuntimeError):
    threading._register_atexit(_close_before_threads_end)  # type: ignore[attr-defined]
