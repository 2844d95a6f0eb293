"""The errors and the warning that rlrecord raises."""

from collections.abc import Callable


class RLRecordError(Exception):
    """Base of every error that rlrecord raises on purpose.

    Example:
        >>> try:
        ...     rlrecord.open("runs/typo")
        ... except rlrecord.RLRecordError as error:
        ...     print(type(error).__name__)
        DatasetNotFoundError
    """

    @property
    def problem(self) -> str:
        """What is wrong, for a caller that goes on and has a remedy of its own.

        Returns:
            A str without a final full stop, to go into a longer message.
        """
        return str(self).rstrip(".")


class BatchError(RLRecordError, ValueError):
    """A batch cannot be stored. Nothing of it was written, and the writer is still usable.

    Example:
        >>> with rlrecord.Writer("runs/new") as writer:
        ...     writer.write({"obs": [0.1, 0.2], "actions": [1]})
        Traceback (most recent call last):
        rlrecord.errors.BatchError: obs has 2 rows but actions has 1. ...
    """


class WriteError(RLRecordError, OSError):
    """The file system refused a write, or the writer can no longer be used.

    Example:
        >>> writer = rlrecord.Writer("runs/new")
        >>> writer.close()
        >>> writer.write({"rewards": [1.0]})
        Traceback (most recent call last):
        rlrecord.errors.WriteError: The writer of ...runs/new is closed. ...
    """


class ReadError(RLRecordError, OSError):
    """The file system refused a read.

    Example:
        >>> import shutil
        >>> data = rlrecord.open("runs/demo")
        >>> shutil.rmtree("runs/demo")
        >>> data.to_numpy()
        Traceback (most recent call last):
        rlrecord.errors.ReadError: Cannot read ...parquet: No such file or directory.
    """


class DatasetNotFoundError(RLRecordError, FileNotFoundError):
    """A path holds no recording.

    Example:
        >>> rlrecord.open("runs/typo")
        Traceback (most recent call last):
        rlrecord.errors.DatasetNotFoundError: ...runs/typo does not exist. ...
    """


class FormatError(RLRecordError, ValueError):
    """A file is not one that this version of rlrecord can read.

    Example:
        >>> import pyarrow as pa, pyarrow.parquet as pq
        >>> pq.write_table(pa.table({"x": [1]}), "other.parquet")
        >>> rlrecord.open("other.parquet")
        Traceback (most recent call last):
        rlrecord.errors.FormatError: ...other.parquet is a Parquet file that rlrecord did not write: ...
    """


class VersionError(FormatError):
    """A file has a newer format version than this rlrecord knows.

    Example:
        >>> import pyarrow as pa, pyarrow.parquet as pq
        >>> pq.write_table(pa.table({"x": [1]}, metadata={"rlrecord": '{"version": 99}'}), "future.parquet")
        >>> rlrecord.open("future.parquet")
        Traceback (most recent call last):
        rlrecord.errors.VersionError: ...future.parquet has format version 99, but this rlrecord reads up to ...
    """


class DamageError(FormatError):
    """A file fails a checksum or contradicts itself.

    Attributes:
        file: Its path or URL.
        cause: What is wrong with it, as a clause.

    Example:
        >>> import glob, os
        >>> os.truncate(glob.glob("runs/demo/*/*.parquet")[0], 100)
        >>> rlrecord.open("runs/demo")
        Traceback (most recent call last):
        rlrecord.errors.DamageError: ...parquet is damaged: it does not end in a Parquet footer. ...
    """

    file = cause = ""

    @property
    def problem(self) -> str:
        return f"{self.file} is damaged: {self.cause}" if self.file else super().problem


#: Told of each damaged file or record, which is then left out rather than raised.
OnDamage = Callable[[DamageError], None]


def damaged(file: str, cause: str) -> DamageError:
    """The error for a damaged file, with the remedy in its message."""
    error = DamageError(
        f"{file} is damaged: {cause}. Restore it from a copy, or read the rest of the dataset with "
        "rlrecord.open(..., skip_damaged=True)."
    )
    error.file, error.cause = file, cause
    return error


class QueryError(RLRecordError, ValueError):
    """A dataset cannot answer what was asked, such as a column that it lacks.

    Example:
        >>> rlrecord.open("runs/demo").to_numpy(["speed"])
        Traceback (most recent call last):
        rlrecord.errors.QueryError: There is no column 'speed'. The columns are: eps_id, t, obs, ...
    """


class ConfigError(RLRecordError, ValueError):
    """An argument or an RLlib config cannot work, or does not fit the dataset.

    Example:
        >>> rlrecord.Writer("runs/new", max_age_s=0)
        Traceback (most recent call last):
        rlrecord.errors.ConfigError: max_age_s is 0; expected a number above 0.
    """


class ConversionError(RLRecordError, ValueError):
    """A source file cannot be converted.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("output.json").write_text("not JSON")
        >>> rlrecord.convert("output.json", "runs/converted")
        Traceback (most recent call last):
        rlrecord.errors.ConversionError: Cannot convert ...output.json, line 1: it is not valid JSON ...
    """


class RLRecordWarning(UserWarning):
    """Something was stored or read differently than the caller may expect.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(record=True) as caught, rlrecord.Writer("runs/new") as writer:
        ...     warnings.simplefilter("always")
        ...     writer.write({"infos": [{"env": object()}]})
        >>> print(caught[0].message)
        infos.env holds an object, which cannot be stored; its repr is stored instead. strict=True refuses it.
    """
