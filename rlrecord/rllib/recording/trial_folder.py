"""What the path "logdir" names under Tune: the trial's lasting folder, on the file system that Tune keeps it on.

An algorithm's own `logdir` is then a working folder in Ray's session folder, which goes with the node or its next
reboot. Tune reaches the lasting one through pyarrow, and rlrecord through fsspec, so its options are translated.
"""

import os
from collections.abc import Callable
from typing import Any

from pyarrow import fs as arrow_fs

from rlrecord import ray_compat
from rlrecord.common.hooks import around, before
from rlrecord.errors import ConfigError
from rlrecord.recording.options import LogDir, RecordOptions
from rlrecord.storage.files import store
from rlrecord.storage.files.location import Location, redact

#: Options of pyarrow's file systems that change neither where a file goes, nor who writes it, nor who may read it.
_IMMATERIAL = {
    *("connect_timeout", "request_timeout", "retry_time_limit", "background_writes", "allow_delayed_open"),
    *("allow_bucket_creation", "allow_bucket_deletion", "check_directory_existence_before_creation"),
    *("load_frequency", "credential_token_expiration", "default_bucket_location"),
}
_REMEDY = (
    "Record to a URL with storage_options, or give Tune an fsspec file system: "
    "RunConfig(storage_filesystem=pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(fs)))."
)


def folder_of_trial(storage: Any, options: RecordOptions) -> LogDir:
    """The folder in a trial's `StorageContext`. Raises `ConfigError` unless a writer would arrive where Tune does."""
    folder = _translated(storage.storage_filesystem, storage.trial_fs_path)
    resolved = options.resolved(folder)
    # The environment or fsspec's configuration may lead fsspec to another server with a bucket of the same name.
    if resolved.is_url and not sees_experiment(resolved):
        raise _refusal(
            f"Expected Tune's file {ray_compat.EXPERIMENT_MARKER} beside {redact(folder.path)}, found none there, so "
            "fsspec reaches another place than Tune does"
        )
    return folder


def sees_experiment(options: RecordOptions) -> bool:
    """Whether a trial's folder, as this process reaches it, lies in the experiment that Tune has begun."""
    marker = Location.parse(options.path, options.writer_options.get("storage_options")).parent
    marker /= ray_compat.EXPERIMENT_MARKER
    with marker.driver_errors(ConfigError, "find Tune's file", _REMEDY):
        return store.exists(marker)


def post_for_workers(log_dir: str, options: RecordOptions) -> None:
    """In a trial, leave its folder where the old stack's workers find it by their `log_dir`.

    A `ParquetWriter` that an `output` function makes has no driver to tell it.
    """
    if (trainable := ray_compat.trainable_of_this_process()) is None:
        return

    def post(*_: Any, **__: Any) -> None:
        ray_compat.post(log_dir, folder_of_trial(ray_compat.trial_storage(trainable), options))

    def clean_up(cleanup: Callable[[], None]) -> None:
        try:
            cleanup()
        finally:
            ray_compat.post(log_dir, None)

    post()
    before(trainable, "reset_config", post)  # With `reuse_actors`, the workers go on for another trial.
    around(trainable, "cleanup", clean_up)


def _translated(fs: Any, path: str) -> LogDir:
    if isinstance(fs, arrow_fs.SubTreeFileSystem):
        return _translated(fs.base_fs, fs.base_path + path.lstrip("/"))
    if isinstance(fs, arrow_fs.LocalFileSystem):
        if not os.path.isabs(path):
            raise _refusal(f"Expected an absolute storage_path, as trials work in other folders, found {path}")
        return LogDir(path)
    if isinstance(fs, arrow_fs.PyFileSystem) and isinstance(fs.handler, arrow_fs.FSSpecHandler):
        return _of_fsspec(fs.handler.fs, path)
    if not isinstance(fs, arrow_fs.S3FileSystem | arrow_fs.GcsFileSystem):
        raise _refusal(f"Tune's file system is pyarrow's {fs.type_name!r}, which has no known counterpart in fsspec")
    # Its pickle is the only place where such a file system shows its options.
    given = {name: value for name, value in fs.__reduce__()[1][0].items() if value and name not in _IMMATERIAL}
    scheme, endpoint = given.pop("scheme", "https"), given.pop("endpoint_override", None)
    options = {"endpoint_url": endpoint if "://" in endpoint else f"{scheme}://{endpoint}"} if endpoint else {}
    is_s3 = isinstance(fs, arrow_fs.S3FileSystem)
    options |= _take_s3_options(given, scheme) if is_s3 else _take_gcs_options(given)
    if given:
        raise _refusal(f"Tune's {type(fs).__name__} has {', '.join(given)}, which cannot be handed on to fsspec")
    return LogDir(f"{'s3' if is_s3 else 'gs'}://{path}", options)


def _take_s3_options(given: dict[str, Any], scheme: str) -> dict[str, Any]:
    """s3fs's options for those of pyarrow's that it has too, which are removed from `given`."""
    options = _take(given, access_key="key", secret_key="secret", session_token="token", anonymous="anon")
    options["client_kwargs"] = _take(given, region="region_name", tls_ca_file_path="verify")
    if scheme == "http":
        options["use_ssl"] = False
    if given.pop("force_virtual_addressing", False):
        options["config_kwargs"] = {"s3": {"addressing_style": "virtual"}}
    if not given.get("proxy_options", {}).get("host"):
        given.pop("proxy_options", None)
    return options


def _take_gcs_options(given: dict[str, Any]) -> dict[str, Any]:
    anonymous = {"token": "anon"} if given.pop("anonymous", False) else {}
    return _take(given, access_token="token", project_id="project") | anonymous


def _take(given: dict[str, Any], **new_names: str) -> dict[str, Any]:
    return {new_name: given.pop(name) for name, new_name in new_names.items() if name in given}


def _of_fsspec(fs: Any, path: str) -> LogDir:
    """A writer makes its file system anew from a URL and keyword arguments, and that must give the same one."""
    url = fs.unstrip_protocol(path)
    location = None if fs.storage_args else Location.parse(url, fs.storage_options)
    if location is None or type(location.fs) is not type(fs):
        raise _refusal(f"Tune's {type(fs).__name__} cannot be made from {redact(url)} and keyword arguments alone")
    if location.is_local:
        return _translated(arrow_fs.LocalFileSystem(), path.removeprefix("file://"))
    if "memory" in fs.protocol:
        raise _refusal(f"Tune's {type(fs).__name__} lasts no longer than one process")
    return LogDir(url, fs.storage_options)


def _refusal(reason: str) -> ConfigError:
    return ConfigError(f'Cannot record to "logdir" in this trial. {reason}. {_REMEDY}')
