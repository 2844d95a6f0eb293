"""A path or URL with its file system, and the names that rlrecord uses inside a dataset."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import fsspec
from fsspec.implementations.local import LocalFileSystem

from rlrecord.errors import ConfigError
from rlrecord.format.batch import Id

PathLike = str | os.PathLike[str]

JOURNAL_FOLDER = "_journal"
JOURNAL_SUFFIX = ".journal"
#: On an object store, hides a segment's files until all of them are there.
UPLOAD_SUFFIX = ".upload"
POLICY_PREFIX = "policy="

_DRIVERS = {
    "s3": "s3fs",
    "s3a": "s3fs",
    "gs": "gcsfs",
    "gcs": "gcsfs",
    "az": "adlfs",
    "abfs": "adlfs",
    "abfss": "adlfs",
}
_SECRET_OPTION = re.compile("key|secret|token|pass|credential|auth|sas|connection_string", re.IGNORECASE)


@dataclass(frozen=True)
class Location:
    """A file or folder. It prints without credentials."""

    fs: Any = field(repr=False)
    path: str
    #: What stands before the path when it is shown, such as `s3://`.
    scheme: str = ""
    secrets: tuple[str, ...] = field(default=(), repr=False)

    @classmethod
    def parse(cls, path: PathLike, storage_options: Mapping[str, Any] | None = None) -> "Location":
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise ConfigError(f"Expected a path or a URL, found {path!r}.")
        url = os.fspath(path)
        if "://" not in url:
            return cls(LocalFileSystem(), os.path.abspath(os.path.expanduser(url)))
        protocol = url.split("://")[0]
        options = dict(storage_options or {})
        secrets = (*_secrets_in(options), *re.findall(r"://[^/@:]*:([^/@]+)@", url))
        try:
            fs, inner = fsspec.core.url_to_fs(url, **options)
        except ImportError as error:
            remedy = f"Install it: pip install {_DRIVERS[protocol]}" if protocol in _DRIVERS else str(error)
            raise ConfigError(f"{protocol}:// URLs need a driver that is not installed. {remedy}") from error
        except (ValueError, TypeError, OSError) as error:
            cause = cls(None, "", "", secrets).scrub(str(error))
            raise ConfigError(f"Cannot open {redact(url)}: {cause}. Check the URL and storage_options.") from None
        scheme = "" if isinstance(fs, LocalFileSystem) or "://" in inner else f"{protocol}://"
        return cls(fs, inner.rstrip("/") or "/", scheme, secrets)

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return self.at(self.path.rpartition("/")[0])

    def at(self, path: str) -> "Location":
        """Another path on the same file system."""
        return replace(self, path=path)

    def __truediv__(self, name: str) -> "Location":
        return self.at(f"{self.path}/{name}")

    def __str__(self) -> str:
        return redact(self.scheme + self.path.lstrip("/")) if self.scheme or "://" in self.path else self.path

    def scrub(self, text: str) -> str:
        """A driver's message without this location's credentials."""
        for secret in self.secrets:
            text = text.replace(secret, "***")
        return redact(text)

    def explain(self, error: BaseException) -> str:
        """Why an operation here failed, in a few words."""
        return self.scrub(getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")

    def journal_folder(self, spool: PathLike | None = None) -> Path:
        """Where the journals of this dataset are: inside it, or for a URL in a local spool."""
        if self.is_local:
            return Path(self.path, JOURNAL_FOLDER)
        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rlrecord", "spool")
        # The same bucket name on two servers is two datasets.
        options = self.fs.storage_options
        server = options.get("endpoint_url") or (options.get("client_kwargs") or {}).get("endpoint_url")
        server = server or options.get("host") or options.get("account_name") or ""
        digest = hashlib.sha256(f"{server} {self}".encode()).hexdigest()[:24]
        return Path(spool or os.environ.get("RLRECORD_SPOOL") or cache, digest).expanduser().absolute()


def policy_folder(policy_id: Id) -> str:
    return POLICY_PREFIX + quote(str(policy_id), safe="")


def segment_of(file_name: str) -> str:
    """The segment that a Parquet file, a journal or an upload marker belongs to."""
    return re.sub(r"(_\d+)?\.\w+$", "", file_name)


def redact(text: str) -> str:
    """`text` without the user, password and query of any URL in it."""
    return re.sub(r"(://[^\s?'\"]*)\?[^\s'\"]*=[^\s'\"]*", r"\1", re.sub(r"://[^/@\s]*:[^/@\s]*@", "://", text))


def _secrets_in(options: Mapping[str, Any], is_secret: bool = False) -> Iterator[str]:
    for name, value in options.items():
        secret = is_secret or bool(_SECRET_OPTION.search(str(name)))
        if isinstance(value, Mapping):
            yield from _secrets_in(value, secret)
        elif secret and isinstance(value, str) and len(value) > 3:
            yield value
