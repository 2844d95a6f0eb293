"""What a signal handler may do with a writer whose thread it has interrupted."""

import threading
import warnings
from collections.abc import Callable

from rlrecord.common.callers import level_of_caller
from rlrecord.errors import RLRecordWarning, WriteError


class SignalGuard:
    """Puts off a handler's flush or close while a batch goes into the journal, which cannot be sealed meanwhile.

    Python runs a handler on the main thread, between any two of its instructions. So a handler cannot wait for an
    append on that thread: it is running inside of it.

    Attributes:
        deferred: What handlers have asked for, which waits for the end of the batch.
    """

    def __init__(self) -> None:
        self.deferred: list[Callable[[], None]] = []
        self._appending = threading.Lock()
        self._appender = 0

    def appending(self) -> "threading.Lock":
        """What to hold during an append. It is a bare lock, since no handler can come while that is being taken."""
        self._appender = threading.get_ident()
        return self._appending

    @property
    def is_interrupted(self) -> bool:
        """Whether the caller is a signal handler that came while its thread was appending a batch."""
        return self._appending.locked() and self._appender == threading.get_ident()

    def run_deferred(self) -> None:
        while self.deferred and threading.current_thread() is threading.main_thread():
            try:
                self.deferred.pop(0)()
            except WriteError as error:  # Raised from `write`, it would say that the batch was not stored.
                message = f"A signal handler's flush or close failed. {error}"
                warnings.warn(message, RLRecordWarning, stacklevel=level_of_caller())
