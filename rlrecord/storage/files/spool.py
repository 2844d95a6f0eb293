"""Where on this machine the journals of a dataset at a URL are."""

import hashlib
import os
from pathlib import Path
from typing import Any


def spool_of(fs: Any, url: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rlrecord", "spool")
    # The same bucket name on two servers is two datasets.
    options = fs.storage_options
    server = options.get("endpoint_url") or (options.get("client_kwargs") or {}).get("endpoint_url")
    server = server or options.get("host") or options.get("account_name") or ""
    if not server and url.startswith("s3"):
        server = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or ""
    digest = hashlib.sha256(f"{server} {url}".encode()).hexdigest()[:24]
    return Path(os.environ.get("RLRECORD_SPOOL") or cache, digest).expanduser().absolute()
