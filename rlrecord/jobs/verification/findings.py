"""What `verify` reports."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    kind: Literal["file", "schema", "gap", "repeat", "journal", "id", "start"]
    message: str
