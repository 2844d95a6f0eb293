"""What reading and writing Minari's datasets share: its names, its JSON for spaces, and where a dataset keeps both.

Every conversion reads the names, so Gymnasium is imported only once there is a space.
"""

import json
from collections import OrderedDict
from typing import Any

import numpy as np

from rlrecord.format.footer import REFERENCE_SCORES

DATA_FOLDER = "data"
METADATA_FILE = "metadata.json"
HDF5_FILE = "main_data.hdf5"
#: An episode's group in the HDF5 file, and an item's name in the group of a Tuple. Each is followed by a number.
EPISODE_PREFIX = "episode_"
TUPLE_PREFIX = "_index_"

#: The keys that a footer's `run` has under the same names. It has the others under `minari`, but for `STORAGE_KEYS`.
SHARED_KEYS = ("env_spec", *REFERENCE_SCORES)
#: The key of an exported episode's metadata that says which of the dataset's episodes it was.
IDENTITY_KEY = "rlrecord"
#: In each folder of a namespace.
NAMESPACE_FILE = "namespace_metadata.json"
#: The keys that describe Minari's files, and so are not true of a copy.
STORAGE_KEYS = (
    "observation_space",
    "action_space",
    "total_episodes",
    "total_steps",
    "data_format",
    "dataset_size",
    "jpeg_encoding",
    "minari_version",
)
#: Two keys of the infos that an export writes, and a conversion undoes. The first mirrors the infos that only some
#: entries have, with a bool for each. The second has the columns that Minari has no place for, after a filler.
PRESENT_KEY = "rlrecord_present"
COLUMNS_KEY = "rlrecord_columns"


def space_to_minari(space: Any) -> str:
    """A space as Minari's metadata holds it. A `ValueError` names a space that Minari has no form for."""
    return json.dumps(_document_of(space))


def space_from_minari(text: str) -> Any:
    """The reverse of `space_to_minari`. Text that is not such a space gives a `ValueError` or a `TypeError`."""
    return _space_of(json.loads(text))


def is_image(leaf: Any) -> bool:
    """Whether Minari stores this leaf's values as JPEG, unless the metadata's `jpeg_encoding` is false."""
    from gymnasium import spaces

    if not isinstance(leaf, spaces.Box) or leaf.dtype != np.uint8 or len(leaf.shape) not in (2, 3):
        return False
    return min(leaf.shape[:2]) >= 32 and not leaf.low.any() and bool((leaf.high == 255).all())


def _document_of(space: Any) -> dict[str, Any]:
    from gymnasium import spaces

    if isinstance(space, spaces.Box):
        bounds = {"low": space.low.tolist(), "high": space.high.tolist()}
        return {"type": "Box", "dtype": space.dtype.name, "shape": list(space.shape), **bounds}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "dtype": "int64", "start": int(space.start), "n": int(space.n)}
    if isinstance(space, spaces.MultiDiscrete):
        choices = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"type": "MultiDiscrete", "dtype": space.dtype.name, **choices}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if isinstance(space, spaces.Text):
        lengths = {"max_length": space.max_length, "min_length": space.min_length}
        return {"type": "Text", **lengths, "charset": space.characters}
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "subspaces": {key: _document_of(inner) for key, inner in space.spaces.items()}}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "subspaces": [_document_of(inner) for inner in space.spaces]}
    raise ValueError(f"Minari has no form for the space {space}")


def _space_of(document: Any) -> Any:
    from gymnasium import spaces

    match document:
        case {"type": "Box", "dtype": dtype, "shape": shape, "low": low, "high": high}:
            return spaces.Box(np.array(low, dtype), np.array(high, dtype), tuple(shape), np.dtype(dtype).type)
        case {"type": "Discrete", "n": n, "start": start}:
            return spaces.Discrete(n, start=start)
        case {"type": "MultiDiscrete", "nvec": nvec, "dtype": dtype, "start": start}:
            return spaces.MultiDiscrete(nvec, np.dtype(dtype).type, start=start)
        case {"type": "MultiBinary", "n": n}:
            return spaces.MultiBinary(n)
        case {"type": "Text", "min_length": shortest, "max_length": longest, "charset": charset}:
            return spaces.Text(longest, min_length=shortest, charset=charset)
        case {"type": "Dict", "subspaces": dict(children)}:
            return spaces.Dict(OrderedDict((key, _space_of(child)) for key, child in children.items()))
        case {"type": "Tuple", "subspaces": list(children)}:
            return spaces.Tuple(map(_space_of, children))
    raise ValueError(f"{json.dumps(document)[:80]} is no space that Minari writes")
