"""One task of a conversion: some episodes of one Minari dataset, written into one folder."""

import contextlib
import json
from collections import Counter
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import numpy as np

from rlrecord.building.tasks import OnAdvance
from rlrecord.common.trees import map_tree
from rlrecord.format.batch import DEFAULT_POLICY, Batch, Part
from rlrecord.format.leaves import EPISODE_METADATA, HAS_NEW_OBS
from rlrecord.interchange.arrays import AS_IN_THE_ENV, as_flags, converting, one_per_step
from rlrecord.interchange.files import SourceFile, open_file
from rlrecord.interchange.hdf5 import member, open_hdf5
from rlrecord.interchange.minari_files.conventions import EPISODE_PREFIX, IDENTITY_KEY
from rlrecord.interchange.minari_files.exported_infos import info_columns
from rlrecord.interchange.minari_files.stored_episodes import EpisodeBlock, Hdf5Episode, table_blocks
from rlrecord.interchange.minari_files.values import SpaceDecoder
from rlrecord.interchange.protocols import ConversionTask
from rlrecord.interchange.rllib_files.limits import BadRecord, Budget
from rlrecord.recording.rows import HAS_RESET_SEED, RESET_SEED
from rlrecord.spaces.documents import space_to_json
from rlrecord.storage.files.location import Location


class EpisodeRange(NamedTuple):
    """The episodes that one task converts."""

    task: ConversionTask
    ids: range
    #: By the footer's names, those of the two spaces that the dataset states.
    spaces: dict[str, Any]
    #: The HDF5 file, or else each episode's table and metadata.
    hdf5: SourceFile | None
    tables: list[tuple[SourceFile, SourceFile]]
    #: Its share of the dataset's bytes.
    size: int


def read_json(file: SourceFile) -> dict[str, Any]:
    """Minari writes `Infinity`, which only Python's own parser takes."""
    with converting(file.location), open_file(file) as stream:
        if not isinstance(document := json.load(stream), dict):
            raise BadRecord("it is not a JSON object")
        return document


def convert_episodes(episodes: EpisodeRange, folder: Location, advance: OnAdvance) -> Counter[str]:
    """Returns the number of steps, and of the episodes that the user has to be told of."""
    counts, task = Counter[str](), episodes.task
    decoders = [
        SpaceDecoder(name, episodes.spaces.get(key), stores_flat=episodes.hdf5 is None)
        for name, key in (("observations", "observation_space"), ("actions", "action_space"))
    ]
    stored = _stored_episodes(episodes, sum(decoder.row_bytes for decoder in decoders), counts)
    with task.writer(folder) as writer, contextlib.closing(stored):
        facts = {key: space_to_json(space) for key, space in episodes.spaces.items()}
        writer.describe(policies={DEFAULT_POLICY: facts | AS_IN_THE_ENV})
        for eps_id, where, metadata, blocks in stored:
            with converting(where):
                t, stated = 0, metadata.get("total_steps")
                for block in blocks:
                    columns = _columns(block, eps_id, t, metadata, *decoders)
                    if not counts["jpeg"] and any(decoder.decoded_jpeg for decoder in decoders):
                        counts["jpeg"] = 1
                        writer.describe(run={"lossy_images": True})
                    writer.write_batch(Batch([Part(columns)]))
                    t += len(columns["t"])
                if stated not in (None, t):
                    raise BadRecord(f"it has {t:,} steps, but its metadata says {stated}. Copy or download it again")
            counts["empty"] += not t
            advance(episodes.size // len(episodes.ids))
    counts["steps"] = writer.steps
    return counts


def _stored_episodes(
    episodes: EpisodeRange, decoded_bytes: int, counts: Counter[str]
) -> Generator[tuple[int, str, dict[str, Any], Iterator[EpisodeBlock]], None, None]:
    """Each episode's id, its place for messages, its metadata and its steps."""
    task = episodes.task
    if episodes.hdf5 is None:
        for eps_id, (table, metadata) in zip(episodes.ids, episodes.tables, strict=True):
            blocks = table_blocks(table, decoded_bytes, Budget(task.max_line_bytes, task.check_memory))
            yield eps_id, str(table.location), read_json(metadata), blocks
        return
    with converting(episodes.hdf5.location), open_hdf5(episodes.hdf5) as root:
        for eps_id in episodes.ids:
            where = f"{episodes.hdf5.location}, episode {eps_id}"
            with converting(where):
                episode = Hdf5Episode(member(root, f"{EPISODE_PREFIX}{eps_id}"))
            counts["short infos"] += episode.has_short_infos
            counts["unplaced infos"] += episode.has_unplaced_infos
            yield eps_id, where, episode.metadata, episode.blocks(decoded_bytes, task.infos_with or "new_obs")


def _columns(
    block: EpisodeBlock,
    eps_id: int,
    t: int,
    metadata: dict[str, Any],
    observations: SpaceDecoder,
    actions: SpaceDecoder,
) -> dict[str, Any]:
    """A block's rows as a dataset has them. The first is the episode's step `t`."""
    stored = block.columns
    rewards, obs = one_per_step("rewards", stored["rewards"]), observations(stored["observations"])
    rows, seed = len(rewards), metadata.get("seed")
    has_seed = isinstance(seed, int | np.integer) and 0 <= int(seed) < 2**64
    columns = {
        "eps_id": np.full(rows, eps_id),
        "t": np.arange(t, t + rows),
        "obs": map_tree(lambda values: values[:-1], obs),
        "new_obs": map_tree(lambda values: values[1:], obs),
        "actions": actions(stored["actions"]),
        "rewards": rewards,
        "terminateds": as_flags("terminations", stored["terminations"]),
        "truncateds": as_flags("truncations", stored["truncations"]),
        RESET_SEED: np.full(rows, seed if has_seed else 0, np.uint64),
        HAS_RESET_SEED: np.full(rows, has_seed),
    }
    # Some releases wrote the text "None" for a reset without a seed.
    known = ("id", "total_steps", "seed") if has_seed or str(seed) == "None" else ("id", "total_steps")
    if others := {key: value for key, value in metadata.items() if key not in known}:
        columns[EPISODE_METADATA] = [others if t + row == 0 else {} for row in range(rows)]
    identity = metadata.get(IDENTITY_KEY)
    if isinstance(identity, dict) and not identity.get(HAS_NEW_OBS, True):  # An export put a stand-in there.
        columns[HAS_NEW_OBS] = columns["t"] + 1 != metadata.get("total_steps")
    from_infos = info_columns(block.infos) if block.infos else {}
    return columns | {key: values for key, values in from_infos.items() if key not in columns}
