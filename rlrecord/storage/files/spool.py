"""Where on this machine the journals of a dataset at a URL are.

The same URL on two servers is two datasets, so a spool is named after both.
"""

import hashlib
import os
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

_AZURE_DOMAIN = ".blob.core.windows.net"


def spool_of(fs: Any, url: str) -> Path:
    return _spool(_server_of(fs), url)


def old_spool_of(fs: Any, url: str) -> Path:
    """The first release's spool. Where that is not `spool_of`, it may be shared with the same URL on other servers."""
    options = fs.storage_options
    server = options.get("endpoint_url") or (options.get("client_kwargs") or {}).get("endpoint_url")
    server = server or options.get("host") or options.get("account_name") or ""
    if not server and url.startswith("s3"):
        server = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or ""
    return _spool(server, url)


def _server_of(fs: Any) -> str:
    """Where a driver connects. Only its client knows, as options, variables and profiles all have a say.

    A server that the first release could tell is spelled as it was there, and so keeps its spool.
    """
    protocols = {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)
    if hasattr(inner := vars(fs).get("fs"), "protocol"):  # A cache, or another file system that wraps one.
        return _server_of(inner)
    if "s3" in protocols:
        client = fs.s3.meta
        # A bucket at AWS is the same through the endpoint of each region.
        is_aws = (urlsplit(client.endpoint_url).hostname or "").removesuffix(".cn").endswith(".amazonaws.com")
        return str(client.partition if is_aws else client.endpoint_url)
    if "gs" in protocols:
        return str(fs.base.removesuffix("/storage/v1/"))
    if "abfs" in protocols:
        return str(fs.service_client.primary_hostname.removesuffix(_AZURE_DOMAIN))
    options = fs.storage_options
    places = ("endpoint_url", "endpoint", "base_url", "host", "account_name", "port", "username", "user")
    return " ".join(str(options[name]) for name in places if options.get(name))


def _spool(server: str, url: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rlrecord", "spool")
    digest = hashlib.sha256(f"{server} {url}".encode()).hexdigest()[:24]
    return Path(os.environ.get("RLRECORD_SPOOL") or cache, digest).expanduser().absolute()
