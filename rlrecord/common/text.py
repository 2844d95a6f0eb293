"""Words and numbers for messages, and users' text made safe to show."""

from typing import Any

_MOST_ITEMS = 8


def safe(value: Any) -> str:
    """With control characters, direction overrides and the like spelled out, as in `\\x1b`."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def show(value: Any) -> str:
    """A value for people to read."""
    if value is None:
        return ""
    if getattr(value, "ndim", 0):
        return show(value.tolist()) if value.size <= _MOST_ITEMS else f"{value.dtype}{list(value.shape)}"
    if isinstance(value, list):
        items = [f"{item:.4g}" if isinstance(item, float) else show(item) for item in value[:_MOST_ITEMS]]
        return f"[{', '.join(items)}{', ...' if len(value) > _MOST_ITEMS else ''}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def show_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
