"""What an export could not carry over as it was. It is gathered on the way, and told once the result is whole."""

import warnings
from collections import Counter
from typing import SupportsInt

from rlrecord.common.text import count
from rlrecord.errors import RLRecordWarning

_MOST_NAMES = 12


class Notices:
    """Messages for the user. One that is given many times is told once, with the total or the names for its `{}`."""

    def __init__(self) -> None:
        self._messages: dict[str, None] = {}
        self._totals: Counter[tuple[str, str]] = Counter()
        self._names: dict[str, dict[str, None]] = {}

    def say(self, message: str) -> None:
        self._messages[message] = None

    def tally(self, message: str, noun: str, number: SupportsInt = 1) -> None:
        if number:
            self._totals[message, noun] += int(number)

    def name(self, message: str, name: str) -> None:
        self._names.setdefault(message, {})[repr(name)] = None

    def warn(self, stacklevel: int = 2) -> None:
        totalled = [message.replace("{}", count(total, noun)) for (message, noun), total in self._totals.items()]
        named = [message.replace("{}", _first_few(list(names))) for message, names in self._names.items()]
        for message in (*totalled, *named, *self._messages):
            warnings.warn(message, RLRecordWarning, stacklevel=stacklevel + 1)


def _first_few(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
