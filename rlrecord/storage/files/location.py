"""A path or URL with its file system, and the names that rlrecord uses inside a dataset."""

import contextlib
import copy
import errno
import functools
import os
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any
from urllib.parse import quote

import fsspec
from fsspec.implementations.local import LocalFileSystem

from rlrecord.common.credentials import is_secret_option
from rlrecord.common.forks import after_fork
from rlrecord.errors import ConfigError, RLRecordError, WriteError
from rlrecord.format.batch import Id
from rlrecord.storage.files import disk
from rlrecord.storage.files.spool import old_spool_of, spool_of

PathLike = str | os.PathLike[str]

JOURNAL_FOLDER = "_journal"
POLICY_PREFIX = "policy="

_PROTOCOLS_BY_DRIVER = {"s3fs": ("s3", "s3a"), "gcsfs": ("gs", "gcs"), "adlfs": ("az", "abfs", "abfss")}
_DRIVERS = {protocol: driver for driver, protocols in _PROTOCOLS_BY_DRIVER.items() for protocol in protocols}
# A password may hold "/" and "@". Digits before a "/" are a port.
_LOGIN = re.compile(r"://[^/@:\s\[]*:(?!\d*/)(\S*)@")
_QUERY = re.compile(r"(://[^\s?'\"]*)\?([\w%.-]+=[^\s'\"]*)")
_ERROR_INVALID_NAME = 123


class Suffix:
    """The endings of the files in a dataset's `JOURNAL_FOLDER`."""

    JOURNAL = ".journal"
    #: On an object store, hides a segment's files until all of them are there.
    UPLOAD = ".upload"
    #: Makes readers refuse a dataset that `convert` or `compact` has not finished.
    UNFINISHED = ".unfinished"
    #: What recovery set aside. Readers ignore it.
    DAMAGED = ".damaged"


class _WindowsFileSystem(LocalFileSystem):  # type: ignore[misc]
    """Says that nothing is at a path such as `runs/*`, as other systems do. Windows calls that name invalid."""

    def info(self, path: Any, **options: Any) -> Any:
        try:
            return super().info(path, **options)
        except OSError as error:
            if getattr(error, "winerror", None) != _ERROR_INVALID_NAME:
                raise
            raise FileNotFoundError(errno.ENOENT, error.strerror, path) from error


@dataclass(frozen=True, repr=False)
class Location:
    """A file or folder. It prints without credentials."""

    _fs: Any
    #: With forward slashes on every system, such as `C:/runs` and `//server/share/runs` on Windows.
    path: str
    #: What stands before the path when it is shown, such as `s3://`.
    scheme: str = ""
    secrets: tuple[str, ...] = ()
    _pid: int = field(default_factory=os.getpid, compare=False)
    #: Some drivers leave the account or the host out of a path. Then this is how `short_url` starts, and how the URL
    #: that was given does, such as `("abfs://container", "abfs://container@account.dfs.core.windows.net")`.
    _starts: tuple[str, ...] = field(default=(), compare=False)

    @classmethod
    def parse(cls, path: PathLike, storage_options: Mapping[str, Any] | None = None) -> "Location":
        """The location of a path or URL that a user gave. Raises `ConfigError` if no driver can open it."""
        url = os.fsdecode(path) if isinstance(path, str | os.PathLike) else ""
        if not url or "\0" in url:
            raise ConfigError(f"Expected a path or a URL, found {redact(repr(path))}.")
        if not isinstance(storage_options, Mapping | None):
            raise ConfigError(f"storage_options is a {type(storage_options).__name__}; expected a dict.")
        if match := re.match(r"(s3a?|gs|gcs|az|abfss?):/(?!/)", url):
            raise ConfigError(
                f"The path starts with {match[0]}, which is what pathlib makes of {match[0]}/. Pass a URL as a string."
            )
        if "://" not in url or os.path.splitdrive(url)[0]:
            return cls(LocalFileSystem(), "").at(os.path.abspath(os.path.expanduser(url)))
        protocol = url.split("://")[0]
        options = dict(storage_options or {})
        secrets = (*_option_secrets(options), *_url_secrets(url))
        try:
            fs, fs_path = fsspec.core.url_to_fs(url, **options)
        except ImportError as error:
            driver = _DRIVERS.get(protocol.rpartition("::")[2])
            remedy = f"Install it: pip install {driver}" if driver else str(error)
            raise ConfigError(f"{protocol}:// URLs need a driver that is not installed. {remedy}") from error
        except Exception as error:  # Each driver has errors of its own, and some connect at once.
            cause = cls(None, "", "", secrets).scrub(str(error))
            raise ConfigError(f"Cannot open {redact(url)}: {cause}. Check the URL and storage_options.") from None
        scheme = "" if isinstance(fs, LocalFileSystem) or "://" in fs_path else f"{protocol}://"
        # The driver may have more secrets from fsspec's configuration.
        secrets = (*secrets, *_option_secrets(fs.storage_options))
        location = cls(fs, "", scheme, secrets).at(fs_path.rstrip("/") or "/")
        return replace(location, _starts=_differing_starts(location.short_url, url)) if scheme else location

    def to_plain(self) -> tuple[Any, ...]:
        """Built-in values, for a pickle that outlives this release. They include the file system's credentials."""
        return self._fs.to_dict(), self.path, self.scheme, self.secrets, *self._starts

    @classmethod
    def from_plain(cls, plain: tuple[Any, ...]) -> "Location":
        fs, path, scheme, secrets, *starts = plain
        return cls(fsspec.AbstractFileSystem.from_dict(fs), path, scheme, secrets, _starts=tuple(starts))

    @property
    def fs(self) -> Any:
        """The file system. A forked process, such as a `DataLoader`'s worker, cannot use its parent's connections."""
        if self.is_local:
            return self._fs if os.sep == "/" else _WindowsFileSystem()
        return self._fs if self._pid == os.getpid() else _reopened(self._fs, os.getpid())

    @property
    def is_local(self) -> bool:
        return isinstance(self._fs, LocalFileSystem)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        if os.sep != "/" and self.is_local:  # There is nothing above a drive or a share.
            return self.at(os.path.dirname(self.path))
        return self.at(self.path.rpartition("/")[0] or "/")

    @property
    def short_url(self) -> str:
        """The scheme and the driver's path, without credentials, and without an account or host that the path lacks.

        The names of spools and the digests of conversions are made from it, so its spelling never changes.
        """
        return redact(self.scheme + self.path.lstrip("/")) if self.scheme or "://" in self.path else self.path

    def at(self, path: str) -> "Location":
        """Another path on the same file system, as its driver or `os` spells it."""
        if os.sep != "/" and self.is_local:
            path = _with_forward_slashes(path)
        return Location(self._fs, path, self.scheme, self.secrets, self._pid, self._starts)

    def __truediv__(self, name: str) -> "Location":
        return self.at(f"{self.path.rstrip('/')}/{name}")

    def __str__(self) -> str:
        """A path or URL that leads to the same place, since messages prescribe commands with it."""
        url = self.short_url
        if self._starts:
            short, given = self._starts
            if url == short or url.startswith(short if short == self.scheme else f"{short}/"):
                return f"{given}/{url.removeprefix(short).lstrip('/')}".rstrip("/")
        return url

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    def scrub(self, text: str) -> str:
        """A driver's message without this location's credentials."""
        for secret in sorted(self.secrets, key=len, reverse=True):
            text = text.replace(secret, "***")
        return redact(text)

    def explain(self, error: BaseException) -> str:
        """Why an operation here failed, in a few words."""
        return self.scrub(str(getattr(error, "strerror", None) or error) or type(error).__name__).rstrip(".")

    @contextlib.contextmanager
    def driver_errors(self, error_type: type[RLRecordError], action: str, remedy: str = "") -> Iterator[None]:
        """Raise a file system's errors as `error_type("Cannot ACTION LOCATION: why. REMEDY")`, without credentials.

        rlrecord's own errors pass. Only a local error is kept as the cause, since a driver's may show credentials.
        All writing begins in such a block for `WriteError`, so this is also where Windows is refused.
        """
        if error_type is WriteError and not disk.IS_POSIX:
            raise WriteError(
                f"Cannot {action} {self}: on Windows, rlrecord only reads. Writing needs the locks and syncs of Linux "
                "or macOS, so run this there, or in WSL."
            )
        try:
            yield
        except RLRecordError:
            raise
        except Exception as error:  # Each file system's driver has errors of its own.
            is_blocked = error_type is WriteError and isinstance(error, FileExistsError)
            reason = "a file is in the way" if is_blocked else self.explain(error)
            message = f"Cannot {action} {self}: {reason}. {remedy}".rstrip()
            raise error_type(message) from (error if self.is_local else None)

    def journal_folder(self) -> Path:
        """Where the journals of this dataset are: inside it, or for a URL in a local spool."""
        return Path(self.path, JOURNAL_FOLDER) if self.is_local else spool_of(self.fs, self.short_url)

    def journal_folders(self) -> list[Path]:
        """Those that exist of `journal_folder` and of the spool that the first release would have used instead."""
        folders = [self.journal_folder(), *([] if self.is_local else [old_spool_of(self.fs, self.short_url)])]
        return [folder for folder in dict.fromkeys(folders) if folder.exists()]


def policy_folder(policy_id: Id) -> str:
    return POLICY_PREFIX + quote(str(policy_id), safe="")


def segment_name(microseconds: int, writer_id: str, number: int) -> str:
    """`TIME-WRITER-NUMBER`, so that one writer's segments sort in the order in which they were written."""
    seconds, micros = divmod(microseconds, 10**6)
    return f"{datetime.fromtimestamp(seconds, timezone.utc):%Y%m%dT%H%M%S}{micros:06}Z-{writer_id}-{number:06}"


def segment_of(file_name: str) -> str:
    """The segment that a Parquet file, a journal or an upload marker belongs to."""
    return re.sub(r"(_\d+)?\.\w+$", "", file_name)


def writer_of(segment: str) -> str:
    return segment.partition("-")[2].partition("-")[0]


def redact(text: str) -> str:
    """`text` without the user, password and query of any URL in it."""
    return _QUERY.sub(r"\1", _LOGIN.sub("://", text))


def _with_forward_slashes(windows_path: str) -> str:
    """One spelling for each path. Only a drive's root ends in a slash, since `C:` is that drive's working folder."""
    # The prefix for long paths means nothing with forward slashes, and its "?" would be taken for a glob.
    path = re.sub(r"^//\?/(?=\w:)|(?<=^//)\?/UNC/", "", windows_path.replace("\\", "/")).rstrip("/")
    return f"{path}/" if path.endswith(":") else path


def _differing_starts(short_url: str, url: str) -> tuple[str, ...]:
    """What each of two spellings has before the folders that they share, or nothing if they start alike."""
    # `redact` is made for prose, so it passes over a login with a space or an "@" in it.
    scheme, _, rest = re.sub("://[^/]*:[^/]*@", "://", redact(url), count=1).partition("://")
    authority, _, folders = rest.partition("/")
    given, short_path, folders = f"{scheme}://{authority}", short_url.partition("://")[2], folders.strip("/")
    if not authority or "://" in rest or not short_path.endswith(folders):
        return ()
    short = f"{scheme}://{short_path.removesuffix(folders).rstrip('/')}"
    return () if short == given else (short, given)


@functools.lru_cache(64)
def _reopened(fs: Any, pid: int) -> Any:
    return copy.copy(fs)  # fsspec makes it anew from its arguments.


def _url_secrets(url: str) -> list[str]:
    passwords = _LOGIN.findall(url)
    # A driver may take the password's first "/" for the end of the bucket's name, and quote that.
    password_parts = [part for password in passwords for part in password.split("/")]
    values = [value for _, query in _QUERY.findall(url) for value in re.findall("=([^&]{8,})", query)]
    return [secret for secret in (*passwords, *password_parts, *values) if len(secret) > 3]


def _option_secrets(options: Mapping[str, Any], is_secret: bool = False) -> Iterator[str]:
    """The values of storage options, at any depth, whose names suggest a credential."""
    for name, value in options.items():
        hides_value = is_secret or is_secret_option(str(name))
        if isinstance(value, Mapping):
            yield from _option_secrets(value, hides_value)
        elif hides_value and isinstance(value, str | int) and not isinstance(value, bool) and len(str(value)) > 3:
            yield str(value)


def _forget_event_loop() -> None:
    """The thread that runs fsspec's loop does not survive a fork. Older versions would wait for it for ever."""
    module = sys.modules.get("fsspec.asyn")
    if module is not None and not hasattr(module, "reset_after_fork") and hasattr(module, "reset_lock"):
        module.reset_lock()


after_fork(_forget_event_loop)
