"""Google Cloud Storage and Azure Blob Storage on loopback: gcp-storage-emulator, and Azurite from npm.

    from tests.support.clouds import az, azurite, gcs_emulator, gs  # noqa: F401

    @pytest.mark.slow
    def test_it(az):
        rlrecord.Writer(f"{az.url}/run", storage_options=az.storage_options)

Every client is made from `storage_options`, or in a subprocess from `environment`. The fixtures also set the drivers'
own variables, so that a client which lost its options on the way stays on loopback and looks for no credentials.
"""

import base64
import contextlib
import functools
import http.server
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import uuid
from pathlib import Path

import fsspec
import pytest

#: `make test-all` installs it.
AZURITE = Path(os.environ.get("AZURITE") or Path(__file__).parents[2] / ".azurite/node_modules/.bin/azurite-blob")
AZURE_ACCOUNTS = ("first", "second")
AZURE_KEY = base64.b64encode(b"dummy-account-key").decode()


class Bucket:
    """An empty bucket or container, with the attributes of `tests.support.s3.Bucket`."""

    def __init__(self, protocol, storage_options, name=None):
        self.name = name or f"bucket-{uuid.uuid4().hex[:12]}"
        self.url = f"{protocol}://{self.name}"
        self.storage_options = storage_options
        self.fs = fsspec.filesystem(protocol, **storage_options)
        self.environment = {f"FSSPEC_{alias.upper()}": json.dumps(storage_options) for alias in self.fs.protocol}
        self.fs.mkdir(self.name)

    def files(self):
        self.fs.invalidate_cache()
        return sorted(path.removeprefix(f"{self.name}/") for path in self.fs.find(self.name))


class Azurite:
    """A running Azurite, which has the accounts `AZURE_ACCOUNTS`."""

    def __init__(self, endpoint):
        self.endpoint = endpoint

    def connection_string(self, account):
        # With a connection string, adlfs looks for no other credentials and ignores the host in an abfs:// URL.
        return (
            f"DefaultEndpointsProtocol=http;AccountName={account};AccountKey={AZURE_KEY};"
            f"BlobEndpoint={self.endpoint}/{account};"
        )

    def container(self, account=AZURE_ACCOUNTS[0], name=None):
        """A new container. Its `long_url` is the spelling that names the account."""
        bucket = Bucket("az", {"connection_string": self.connection_string(account)}, name)
        bucket.long_url = f"abfs://{bucket.name}@{account}.dfs.core.windows.net"
        return bucket


@contextlib.contextmanager
def local_gcs():
    """Yields the endpoint of a new emulator."""
    from gcp_storage_emulator.server import RequestHandler
    from gcp_storage_emulator.storage import Storage

    class Server(http.server.HTTPServer):
        request_queue_size = 128  # It answers one request at a time, and readers send 32 at once.

        def handle_error(self, request, client_address):
            # gcsfs drops a request whose answer it no longer needs. The traceback would land in a command's stderr.
            if not isinstance(sys.exc_info()[1], ConnectionError):
                super().handle_error(request, client_address)

    with Server(("127.0.0.1", 0), functools.partial(RequestHandler, Storage(use_memory_fs=True))) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


@pytest.fixture(scope="session")
def gcs_emulator():
    pytest.importorskip("gcp_storage_emulator")
    with pytest.MonkeyPatch.context() as patch, local_gcs() as endpoint:
        # On Google's hardware, gcsfs's telemetry asks the metadata service where it runs, whatever the endpoint is.
        patch.setenv("GCSFS_NO_TELEMETRY", "true")
        patch.setenv("NO_GCE_CHECK", "true")
        pytest.importorskip("gcsfs")
        yield endpoint


@pytest.fixture
def gs(gcs_emulator, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", gcs_emulator)
    # "anon" skips the search for credentials, and for an http:// endpoint gcsfs opens no gRPC channel.
    return Bucket("gs", {"endpoint_url": gcs_emulator, "token": "anon", "project": "dummy"})


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    pytest.importorskip("adlfs")
    if not (AZURITE.exists() and shutil.which("node")):
        pytest.skip("Azurite is not installed. `make test-all` installs it where there is npm.")
    command = [AZURITE, "--blobHost", "127.0.0.1", "--blobPort", "0", "--inMemoryPersistence", "--silent"]
    command += ["--disableTelemetry", "--skipApiVersionCheck"]
    environment = {**os.environ, "AZURITE_ACCOUNTS": ";".join(f"{name}:{AZURE_KEY}" for name in AZURE_ACCOUNTS)}
    folder = tmp_path_factory.mktemp("azurite")
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            started = next(filter(None, (re.search(r"listens on (\S+)", line) for line in process.stdout)), None)
            assert started, "Azurite ended before it listened."
            yield Azurite(started[1])
        finally:
            process.kill()


@pytest.fixture
def az(azurite, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", azurite.connection_string("unknown"))
    return azurite.container()
