"""What `evaluate` asks of a policy of any kind, and the kind that is a function on NumPy arrays."""

from collections.abc import Callable
from typing import Any

from gymnasium import spaces

from rlrecord.dataset.scan import Scan
from rlrecord.format.batch import Id
from rlrecord.replaying.policies import SpacePair, dataset_spaces, first_known
from rlrecord.replaying.steps import BatchColumns
from rlrecord.spaces.forms import ValueForm


class JudgedPolicy:
    """One policy, made ready for a scan of one run's steps of one recorded policy.

    Attributes:
        spaces: The env's spaces, as the policy expects them.
        is_normalized: Whether it acts in normalised units. None for a module without the config that would say.
        is_unbounded: Whether it is known to draw actions beyond any bounds, as a Gaussian does.
        scores_clipped: Whether it is asked about actions as `replay` gives them to it: clipped to the bounds if it is
            squashed, or acts in the env's units on normalised data. A function never is.
        optional: The columns that it wants besides `obs` and `actions`, if every step has them.
        caveats: What a user must be told of how it is judged.
    """

    is_unbounded = scores_clipped = False
    optional: tuple[str, ...] = ()

    def __init__(self, spaces: SpacePair, is_normalized: bool | None) -> None:
        self.spaces, self.is_normalized = spaces, is_normalized
        self.caveats: list[str] = []

    def logp(self, steps: BatchColumns, agent_id: Id | None, stored: ValueForm) -> Any:
        """The log-probability of each action of a trajectory, from its first step on.

        Args:
            steps: The env's own `obs`, and the `actions` in the policy's units, both nested as in `stored`'s spaces.
        """
        raise NotImplementedError


class FunctionPolicy(JudgedPolicy):
    """A user's `logp(obs, actions)`. Where the dataset states no space, it gets the values as they are stored."""

    def __init__(self, function: Callable[[Any, Any], Any], is_normalized: bool, scan: Scan) -> None:
        super().__init__(first_known(dataset_spaces(scan), SpacePair(spaces.Space(), spaces.Space())), is_normalized)
        self._function = function

    def logp(self, steps: BatchColumns, agent_id: Id | None, stored: ValueForm) -> Any:
        return self._function(steps["obs"], steps["actions"])
