"""The errors and the warning that rlrecord raises."""


class RLRecordError(Exception):
    """Base of every error that rlrecord raises on purpose."""

    @property
    def problem(self) -> str:
        """What is wrong, for a caller that goes on and has a remedy of its own."""
        return str(self).rstrip(".")


class BatchError(RLRecordError, ValueError):
    """A batch cannot be stored. Nothing of it was written, and the writer is still usable."""


class WriteError(RLRecordError, OSError):
    """The file system refused a write, or the writer can no longer be used."""


class ReadError(RLRecordError, OSError):
    """The file system refused a read."""


class DatasetNotFoundError(RLRecordError, FileNotFoundError):
    """A path holds no recording."""


class FormatError(RLRecordError, ValueError):
    """A file is not one that this version of rlrecord can read."""


class VersionError(FormatError):
    """A file has a newer format version than this rlrecord knows."""


class DamageError(FormatError):
    """A file fails a checksum or contradicts itself.

    Attributes:
        file: Its path or URL.
        cause: What is wrong with it, as a clause.
    """

    file = cause = ""

    @property
    def problem(self) -> str:
        return f"{self.file} is damaged: {self.cause}" if self.file else super().problem


def damaged(file: str, cause: str) -> DamageError:
    error = DamageError(
        f"{file} is damaged: {cause}. Restore it from a copy, or read the rest of the dataset with "
        "rlrecord.open(..., skip_damaged=True)."
    )
    error.file, error.cause = file, cause
    return error


class QueryError(RLRecordError, ValueError):
    """A dataset cannot answer what was asked, such as a column that it lacks."""


class ConfigError(RLRecordError, ValueError):
    """An argument or an RLlib config cannot work, or does not fit the dataset."""


class ConversionError(RLRecordError, ValueError):
    """A source file cannot be converted."""


class RLRecordWarning(UserWarning):
    """Something was stored or read differently than the caller may expect."""
