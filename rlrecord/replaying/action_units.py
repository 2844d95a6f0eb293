"""What the values of actions show of their units, where a dataset does not state them."""

import numpy as np
from gymnasium import spaces

from rlrecord.common.arrays import Array
from rlrecord.dataset.scan import Scan
from rlrecord.format.decode import nest
from rlrecord.spaces.flattening import unflatten
from rlrecord.spaces.forms import UNITS_KEY, ValueForm
from rlrecord.spaces.structure import cast_to_space, is_continuous, leaves, value_at
from rlrecord.spaces.units import changes_when_normalized

#: A Gaussian's normalised actions are recorded before they are clipped to [-1, 1], but they do not stray this far.
_NORMALIZED_REACH = 10


def units_caveat(scan: Scan, form: ValueForm, subject: str) -> str | None:
    """What to tell a user before unstated units are taken for the env's. None if that cannot be a mistake."""
    boxes = {path: leaf for path, leaf in leaves(form.action_space) if changes_when_normalized(leaf)}
    if not boxes or form.normalized_actions is not None:
        return None
    names = [name for name in scan.written_names if name.partition(".")[0] == "actions"]
    outside, may_be_normalized = None, True
    for chunk in scan.chunks:
        stored = nest(chunk.numpy(names), chunk.footer.columns).get("actions")
        if stored is None or not chunk.rows:
            continue
        space, how = form.action_space, form.flat_actions
        actions = cast_to_space(stored, space) if how is None else unflatten(stored, space, how)
        for path, box in boxes.items():
            rows = np.ma.filled(value_at(actions, path), box.low)
            may_be_normalized = may_be_normalized and _may_be_normalized(rows, box)
            if outside is None and (strays := rows[_is_outside(rows, box)]).size:
                outside = f"The values speak against that: the action {strays[0]:g} is outside {box}."
    if outside is None and not may_be_normalized:
        return None
    doubt = outside or f"If they are normalised, the policy learns wrong actions for {next(iter(boxes.values()))}."
    return (
        f"Neither {subject} nor the config says whether the actions are normalised, as RLlib records them by default, "
        f"so they are taken to be in the env's units. {doubt} Say which with config.offline_data(input_config="
        f"{{{UNITS_KEY!r}: True or False}}), or write the env's own actions to a Writer with an action_space."
    )


def _may_be_normalized(rows: Array, box: spaces.Box) -> bool:
    if is_continuous(box):
        return not (np.abs(rows) > _NORMALIZED_REACH).any()
    return bool(((rows >= 0) & (rows <= box.high.astype(np.float64) - box.low)).all())


def _is_outside(rows: Array, box: spaces.Box) -> Array:
    """Which values are outside the Box by more than rounding explains."""
    clipped = np.clip(rows, box.low, box.high)
    return np.asarray(~np.isclose(rows, clipped) & ~np.isnan(rows))
