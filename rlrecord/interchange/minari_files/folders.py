"""A Minari dataset's `data` folder: what its metadata says, and whether its episodes are all there."""

import itertools
import json
from typing import Any

from rlrecord.format.footer import MINARI_KEY
from rlrecord.interchange.arrays import converting
from rlrecord.interchange.files import SourceFile
from rlrecord.interchange.hdf5 import open_hdf5
from rlrecord.interchange.minari_files import conventions
from rlrecord.interchange.minari_files.conventions import EPISODE_PREFIX, HDF5_FILE, METADATA_FILE
from rlrecord.interchange.minari_files.task import EpisodeRange, read_json
from rlrecord.interchange.protocols import ConversionTask
from rlrecord.interchange.rllib_files.limits import BadRecord

_STORAGES = ("hdf5", "arrow", "parquet")
_SPACE_KEYS: tuple[str, ...] = ("observation_space", "action_space")
_TASKS_PER_CPU = 2


class MinariFolder:
    """Raises `ConversionError` unless the folder has as many episodes as it says.

    Args:
        name: Its path or URL.
        files: Its files, by their paths within it.

    Attributes:
        spaces: Those that it states, by the footer's names. The env is never built to find the others.
    """

    def __init__(self, name: str, files: dict[str, SourceFile]) -> None:
        self.name, self._files = name, files
        with converting(name):
            self._metadata = metadata = read_json(self._file(METADATA_FILE))
            for key in ("total_episodes", "total_steps"):
                if type(metadata.get(key)) is not int:
                    raise BadRecord(f"its {METADATA_FILE} has {metadata.get(key)!r:.60} for {key}, and not a number")
            self._episodes, self.total_steps = metadata["total_episodes"], metadata["total_steps"]
            self._storage = metadata.get("data_format", "hdf5")
            if self._storage not in _STORAGES:
                raise BadRecord(f"its data_format is {self._storage!r:.60}; expected one of {', '.join(_STORAGES)}")
            self.dataset_id = str(metadata.get("dataset_id") or name)
            self.spaces = {key: self._space(key) for key in _SPACE_KEYS if key in metadata}
            self._check_episodes()

    def divide(self, whole: ConversionTask, cpus: int | None) -> list[EpisodeRange]:
        """The tasks. The first accounts for all the files, since several may read the same one."""
        whole = whole._replace(files=list(self._files.values()), run=whole.run | self._run())
        count = min(self._episodes, cpus * _TASKS_PER_CPU if cpus else 1)
        hdf5 = self._file(HDF5_FILE) if self._storage == "hdf5" else None
        tasks = []
        for start, stop in itertools.pairwise(self._episodes * number // count for number in range(count + 1)):
            ids = range(start, stop)
            tables = [] if hdf5 else [(self._table(eps_id), self._file(f"{eps_id}/{METADATA_FILE}")) for eps_id in ids]
            size = whole.size * stop // self._episodes - whole.size * start // self._episodes
            tasks.append(
                EpisodeRange(whole._replace(files=[]) if start else whole, ids, self.spaces, hdf5, tables, size)
            )
        return tasks

    def _file(self, path: str) -> SourceFile:
        if path not in self._files:
            raise BadRecord(f"it is part of a Minari dataset, but has no {path}. Copy or download it again")
        return self._files[path]

    def _table(self, eps_id: int) -> SourceFile:
        return self._file(f"{eps_id}/part-0.{self._storage}")

    def _space(self, key: str) -> Any:
        try:
            return conventions.space_from_minari(self._metadata[key])
        except (ValueError, TypeError, AssertionError, OverflowError) as error:  # Gymnasium checks by `assert` too.
            raise BadRecord(f"its {key} cannot be read ({str(error)[:200]})") from None

    def _check_episodes(self) -> None:
        if self._storage == "hdf5":
            with converting(self._file(HDF5_FILE).location), open_hdf5(self._file(HDF5_FILE)) as root:
                found = {name.removeprefix(EPISODE_PREFIX) for name in root if name.startswith(EPISODE_PREFIX)}
        else:
            found = {path.partition("/")[0] for path in self._files if path.endswith(f"/part-0.{self._storage}")}
        missing = next((eps_id for eps_id in range(self._episodes) if str(eps_id) not in found), None)
        if missing is not None or len(found) != self._episodes:
            cause = "its writer may not have finished" if missing is None else f"episode {missing} is missing"
            raise BadRecord(
                f"total_episodes is {self._episodes:,}, but it holds {len(found):,}: {cause}. Copy or download it again"
            )
        if not found:
            raise BadRecord("there is no episode in it")
        for eps_id in range(self._episodes) if self._storage != "hdf5" else ():
            self._file(f"{eps_id}/{METADATA_FILE}")

    def _run(self) -> dict[str, Any]:
        """What the footers say of the dataset. `env_spec` stays text."""
        metadata = self._metadata
        run = {key: metadata[key] for key in conventions.SHARED_KEYS if metadata.get(key) is not None}
        left_out = (*conventions.SHARED_KEYS, *conventions.STORAGE_KEYS)
        run[MINARI_KEY] = {key: value for key, value in metadata.items() if key not in left_out}
        with converting(f"the env_spec of {self.name}"):
            match json.loads(str(run.get("env_spec", "null"))):
                case {"id": str(env_id)}:
                    run["env"] = env_id
        return run
