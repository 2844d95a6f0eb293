"""Making SIGTERM a normal exit in a worker of `multiprocessing`, where it would run no hook.

A program that exits without closing its vector env, or leaves a `Pool`, ends the workers by that signal and then waits
for them. So a worker must end whatever happens, and a thread sees to that.
"""

import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from types import FrameType

from rlrecord.common.forks import after_fork

#: How long a worker may take to finish its recordings, and how often its main thread is reminded until it has begun.
GRACE_S, _REMINDER_S = 30.0, 0.05
_EXIT_CODE = 128 + signal.SIGTERM


def exit_on_sigterm() -> None:
    """This does nothing outside of a daemonic worker's main thread, or if the signal has a handler already."""
    is_in_worker = multiprocessing.current_process().daemon and threading.current_thread() is threading.main_thread()
    if is_in_worker and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _SigtermHandler())


class _SigtermHandler:
    """Python runs a handler only once the main thread is awake, and one that was just falling asleep sleeps on.

    Python also writes each signal's number to a pipe, at once. The thread that reads it wakes the main one.
    """

    def __init__(self) -> None:
        self._has_run = False
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        earlier = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        self.has_wakeup = earlier == -1
        if not self.has_wakeup:  # An event loop has it, and so wakes the main thread itself.
            signal.set_wakeup_fd(earlier)
        threading.Thread(target=self._see_to_the_end, name="rlrecord-sigterm", daemon=True).start()

    def __call__(self, signal_number: int, frame: FrameType | None) -> None:
        if self._has_run:
            return
        self._has_run = True
        os.write(self._writer, bytes([signal_number]))
        # A pool also signals workers that are exiting already. To raise then would cut their hooks short.
        work = type(multiprocessing.current_process()).run.__code__
        if any(caller.f_code is work for caller, _ in traceback.walk_stack(frame)):
            sys.exit(_EXIT_CODE)

    def _is_installed(self) -> bool:
        """The program may have put a handler of its own in its place."""
        return signal.getsignal(signal.SIGTERM) is self

    def _see_to_the_end(self) -> None:
        while os.read(self._reader, 1)[0] != signal.SIGTERM or not self._is_installed():
            pass
        main_thread, deadline = threading.main_thread().ident, time.monotonic() + GRACE_S
        assert main_thread is not None
        while time.monotonic() < deadline:
            time.sleep(_REMINDER_S)
            if not self._has_run:
                signal.pthread_kill(main_thread, signal.SIGTERM)
        os._exit(_EXIT_CODE)


def _forget_handler() -> None:
    """A fork has no such thread, and its signals must not go into its parent's pipe."""
    if isinstance(handler := signal.getsignal(signal.SIGTERM), _SigtermHandler):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if handler.has_wakeup:
            signal.set_wakeup_fd(-1)


after_fork(_forget_handler)
