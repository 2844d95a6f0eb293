"""Words and numbers for messages, and users' text made safe to show."""

from typing import Any


def safe(value: Any) -> str:
    """With control characters, direction overrides and the like spelled out, as in `\\x1b`."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
