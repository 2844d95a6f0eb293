"""All that `record` and `replay` may put into a config. RLlib pickles the config into each checkpoint.

A pickle names a class or a function by its module. Those that are imported here are named as this module's wherever
they are defined, so they may move. Each must keep its name here and accept the arguments that it accepts today, and
an instance must pickle as plain data. `tests/release/test_checkpoints.py` holds configs to that.
"""

# ruff: noqa: F401
from collections.abc import Callable
from typing import Any

from rlrecord.recording.options import RecordOptions
from rlrecord.replaying.source import ReplaySource
from rlrecord.rllib import markers
from rlrecord.rllib.callbacks_class import init_callbacks
from rlrecord.rllib.recording.callbacks import (
    on_algorithm_init,
    on_environment_created,
    on_episode_created,
    on_evaluation_built,
    on_learners_built,
    on_sample_end,
    recording_callbacks,
)
from rlrecord.rllib.recording.learner import RecordingLearner
from rlrecord.rllib.recording.writer import open_output
from rlrecord.rllib.replaying.mapping import recorded_policy, recorded_seat
from rlrecord.rllib.replaying.new_stack.connector import EncodableBatch, EncodableObservations, encodable_connector
from rlrecord.rllib.replaying.new_stack.masking import MaskingConnectors, ObeyActionMasks, RememberActionMasks
from rlrecord.rllib.replaying.new_stack.offline_data import ReplayData
from rlrecord.rllib.replaying.new_stack.pipeline import FittedConnectors, FrozenConnector
from rlrecord.rllib.replaying.new_stack.restore import allow_restoring
from rlrecord.rllib.replaying.old_stack.filters import filter_sharing_callbacks
from rlrecord.rllib.replaying.old_stack.marwil_faults import several_policy_callbacks
from rlrecord.rllib.replaying.old_stack.masking import masking_callbacks
from rlrecord.rllib.replaying.old_stack.reader import open_input
from rlrecord.rllib.replaying.old_stack.validation import validating_callbacks

for _pinned in list(globals().values()):
    if getattr(_pinned, "__module__", "").startswith("rlrecord."):
        _pinned.__module__ = __name__

# A Tune trial only unpickles its config, which imports this module if the config has a marker.
markers.install()


def bound(function: Callable[..., Any], *arguments: Any, **attributes: Any) -> Callable[..., Any]:
    """As `functools.partial`, but a real function: RLlib takes any other `output` or `input_` for a path.

    Its code is pickled too, and so must do nothing but this call.

    Args:
        attributes: Set on the result, so that a later `record` or `replay` can recognise it.
    """

    def rlrecord_hook(*args: Any, **kwargs: Any) -> Any:
        return function(*arguments, *args, **kwargs)

    vars(rlrecord_hook).update(attributes)
    return rlrecord_hook
