"""Each built algorithm is a run. Its id goes into its checkpoints, so that a restore continues the run."""

import contextlib
import glob
import os
import time
import warnings
from collections.abc import Callable
from typing import Any

from rlrecord import ray_compat
from rlrecord.common.hooks import around
from rlrecord.dataset.dataset import scan_of
from rlrecord.dataset.runs import changed_settings
from rlrecord.errors import ConfigError, ReadError, RLRecordError, RLRecordWarning
from rlrecord.recording.options import LOGDIR, LogDir, RecordOptions
from rlrecord.rllib import markers
from rlrecord.rllib.recording.settings import plain_settings
from rlrecord.rllib.recording.trial_folder import folder_of_trial
from rlrecord.storage.files.location import POLICY_PREFIX, Location, Suffix, redact

#: The key of the run in an algorithm's state. Checkpoints keep this name, and the keys of the plain dict under it.
_STATE_KEY = "rlrecord_run"


class AlgorithmRun:
    """The run of one algorithm, which the drivers of its runners and of its learners share.

    Attributes:
        listeners: Called when the run's id or the algorithm's iteration may have changed outside of `train`.
        log_dir: What the path "logdir" names.
    """

    def __init__(self, algorithm: Any) -> None:
        self.listeners: list[Callable[[], None]] = []
        self._algorithm = algorithm
        self._name: str | None = None
        self._log_dir_options: RecordOptions | None = None
        #: Whether the algorithm has sampled or been restored, after which no state is Tune's restore of it.
        self._has_begun = False
        #: By path, the options of each dataset, and whether it held a recording when the algorithm was built.
        self._datasets: dict[str, tuple[RecordOptions, bool]] = {}
        self._begin(ray_compat.trial_storage(algorithm))
        is_new_stack = algorithm.config.enable_env_runner_and_connector_v2
        around(algorithm, "get_state" if is_new_stack else "__getstate__", self._get_state)
        around(algorithm, "set_state" if is_new_stack else "__setstate__", self._set_state)

    @classmethod
    def of(cls, algorithm: Any) -> "AlgorithmRun":
        if not hasattr(algorithm, "_rlrecord_run"):
            algorithm._rlrecord_run = cls(algorithm)
        run: AlgorithmRun = algorithm._rlrecord_run
        return run

    @property
    def facts(self) -> dict[str, Any]:
        """What footers say of the run."""
        return {key: self._state[key] for key in ("id", "started", "trial") if self._state[key]} | self._settings

    def add_dataset(self, options: RecordOptions) -> None:
        """Note a place that the run is recorded to, and take the name that its options give."""
        self._follow_tune()
        if options.path == LOGDIR:
            self._log_dir_options = options
            self._find_log_dir()
        if (name := options.writer_options.get("run")) not in (None, self._name):
            if self._name is not None:
                raise ConfigError(f"One algorithm is one run, but this one is named {self._name!r} and {name!r}.")
            self._name = name
            # All of a sweep's trials are given the same name.
            self._state |= {"id": _unique(name) if self._trial else name, "name": name}
            self._tell_listeners()
        if options.path != LOGDIR and options.path not in self._datasets:
            self._datasets[options.path] = options, not self._trial and _holds_recording(options)

    def begin_writing(self) -> None:
        """Warn once for each dataset that has another run. Until now, a restore might have made that run this one."""
        self._has_begun = True
        self._follow_tune()
        for path, (options, was_in_use) in self._datasets.items():
            if (shown := redact(path)) not in self._state["paths"]:
                self._state["paths"].append(shown)
                if was_in_use or (not self._trial and self._has_other_run(options)):
                    merged = ", and is merged with any run of that name" if self._name else ""
                    warnings.warn(
                        f"{shown} holds a recording already. The run {self._state['id']!r} is added to it{merged}. "
                        "Choose between runs with filter(run=...), or record each to a folder of its own.",
                        RLRecordWarning,
                        stacklevel=2,
                    )

    def _begin(self, storage: Any) -> None:
        """Become a new run, of the trial that has this `StorageContext`, or of none."""
        self._storage, self._trial = storage, storage and storage.trial_dir_name
        settings = plain_settings(self._algorithm.config)
        self._settings = {"seed": settings.get("seed"), "config": settings}
        self._state: dict[str, Any] = {
            "id": _unique(self._name or type(self._algorithm).__name__.lower()),
            "name": self._name,
            "started": time.time_ns() // 1000,
            "trial": self._trial,
            "paths": [],  # Where the run has begun to write.
        }
        self._find_log_dir()

    def _find_log_dir(self) -> None:
        if self._storage and self._log_dir_options:
            self.log_dir = folder_of_trial(self._storage, self._log_dir_options)
        else:
            self.log_dir = LogDir(str(self._algorithm.logdir))

    def _follow_tune(self) -> None:
        """With `reuse_actors`, Tune hands one algorithm from trial to trial. Each time it is as if built anew."""
        if (storage := ray_compat.trial_storage(self._algorithm)) is not self._storage:
            self._begin(storage)

    def _has_other_run(self, options: RecordOptions) -> bool:
        """Whether another run has come to a dataset that was empty a moment ago, and so has few footers to read."""
        with contextlib.suppress(RLRecordError):
            if _holds_recording(options):
                scan = scan_of(options.path, options.writer_options.get("storage_options"))
                return any(source.footer.run_id != self._state["id"] for source in scan.sources)
        return False

    def _get_state(self, get_state: Callable[..., dict[str, Any]], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self._follow_tune()
        state = get_state(*args, **kwargs)
        # Whoever asks for some components, such as the weights, is not saving the run.
        if (args[0] if args else kwargs.get("components")) is None:
            state[_STATE_KEY] = self._state | self._settings | {"paths": list(self._state["paths"])}
        return state

    def _set_state(self, set_state: Callable[[Any], None], /, state: dict[str, Any]) -> None:
        if markers.is_recording_off.get():
            raise ConfigError(
                "This algorithm was built to record, which without_recording cannot undo. Build it inside the `with` "
                "block too, or restore it there with Algorithm.from_checkpoint."
            )
        self._follow_tune()
        set_state(state)
        saved = state.get(_STATE_KEY)
        is_first, self._has_begun = not self._has_begun, True
        if is_first and not saved and self._log_dir_options and ray_compat.has_checkpoint(self._storage):
            warnings.warn(
                f"This trial goes on from a checkpoint that names no run, and records to {redact(self.log_dir.path)}. "
                'If an earlier rlrecord recorded it to "logdir", those steps are in Ray\'s temporary folder on its '
                "node: copy the policy=* and _journal folders from "
                f"ray/session_*/artifacts/*/*/working_dirs/{self._trial} before they are deleted.",
                RLRecordWarning,
                stacklevel=2,
            )
        # A trial that starts from another's checkpoint, as under PBT, goes on beside that one and must not join it.
        if saved and self._trial in (None, saved["trial"]) and self._name in (None, saved["name"]):
            self._state = saved | {"paths": list(saved["paths"])}
            if names := changed_settings([saved, self._settings]):
                warnings.warn(
                    f"This restore continues the run {saved['id']!r}, but with other values of {', '.join(names)}. "
                    'To make it a run of its own, name it with run="..." in output_to or record.',
                    RLRecordWarning,
                    stacklevel=2,
                )
        self._tell_listeners()

    def _tell_listeners(self) -> None:
        for listener in self.listeners:
            listener()


def _unique(stem: str) -> str:
    return f"{stem}-{os.urandom(4).hex()}"  # Python's and NumPy's generators are seeded from the config.


def _holds_recording(options: RecordOptions) -> bool:
    """Whether a dataset has a file or a journal. No footer is read, and on a URL only the top folder is listed."""
    location = Location.parse(options.path, options.writer_options.get("storage_options"))
    if location.is_local:
        files = glob.iglob(f"{POLICY_PREFIX}*/*.parquet", root_dir=location.path)
        return any(files) or any(location.journal_folder().glob(f"*{Suffix.JOURNAL}"))
    # A writer may well lack the right to list.
    with contextlib.suppress(ReadError), location.driver_errors(ReadError, "list", ""):
        location.fs.invalidate_cache(location.path)
        with contextlib.suppress(FileNotFoundError):
            names = (os.path.basename(path.rstrip("/")) for path in location.fs.ls(location.path, detail=False))
            return any(name.startswith(POLICY_PREFIX) for name in names)
    return False
