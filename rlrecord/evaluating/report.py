"""What `evaluate` returns."""

from dataclasses import dataclass

from rlrecord.common.text import count, safe
from rlrecord.format.batch import Id

_MOST_AGENTS_SHOWN = 6


class Estimate(float):
    """A number that was estimated from episodes, with its bootstrap interval. It can be used as a float.

    Attributes:
        value: The number itself, as a plain float.
        low, high: The ends of the interval. A single episode gives none, and they are then infinite.

    Example:
        >>> estimate = rlrecord.Estimate(2.5, 2.0, 3.0)
        >>> estimate, estimate.low, estimate > 2
        (2.5 [2, 3], 2.0, True)
    """

    value: float
    low: float
    high: float

    def __new__(cls, value: float, low: float, high: float) -> "Estimate":
        estimate = super().__new__(cls, value)
        vars(estimate).update(value=float(value), low=float(low), high=float(high))
        return estimate

    def __reduce__(self) -> tuple[type, tuple[float, ...]]:
        return Estimate, (self.value, self.low, self.high)

    def __repr__(self) -> str:
        return f"{self.value:.4g} [{self.low:.4g}, {self.high:.4g}]"


@dataclass(frozen=True, repr=False)
class Evaluation:
    """How a policy fares on recorded episodes, as `rlrecord.evaluate` gives it.

    Attributes:
        log_likelihood: The mean over steps of the policy's log-probability of the logged action. For continuous
            actions it is a density in the env's units.
        estimates: The policy's discounted return, by the name of each estimator that was asked for.
        effective_episodes: As how many equal episodes the weighted ones count: `sum(w) ** 2 / sum(w ** 2)`.
        mean_weight: The mean of the episodes' weights, which is about 1 if the estimates can be trusted.
        logged_return: The logging policy's own discounted return in the same episodes. Like the two before it, it
            is None if no estimator was asked for.
        episodes, steps: How many were used.
        left_out: How many episodes were not, because they are incomplete.
        truncated: How many of the used episodes were truncated. Their return ends there.
        impossible_steps: How many steps have an action that the policy never takes. Any makes `log_likelihood` -inf.
        agents: The agents that were judged together, whose rewards are summed. Empty if each episode has one.
        gamma, confidence: The arguments of those names.
        caveats: The text of each warning that was given.

    Example:
        >>> rlrecord.evaluate(lambda obs, actions: np.log([0.75, 0.25])[actions], "runs/demo", estimators=())
        <rlrecord.Evaluation of 2 episodes, 5 steps; 95% intervals>
        log_likelihood  -0.7271 [-0.837, -0.6539]
    """

    log_likelihood: Estimate
    estimates: dict[str, Estimate]
    effective_episodes: Estimate | None
    mean_weight: Estimate | None
    logged_return: Estimate | None
    episodes: int
    steps: int
    left_out: int
    truncated: int
    impossible_steps: int
    agents: list[Id]
    gamma: float
    confidence: float
    caveats: list[str]

    def __repr__(self) -> str:
        facts = [count(self.episodes, "episode"), count(self.steps, "step")]
        facts += [f"{self.truncated:,} truncated"] if self.truncated else []
        facts += [f"{self.left_out:,} more left out as incomplete"] if self.left_out else []
        settings = f"gamma {self.gamma:g}, " if self.estimates else ""
        lines = [f"<rlrecord.Evaluation of {', '.join(facts)}; {settings}{100 * self.confidence:g}% intervals>"]
        others = {name: getattr(self, name) for name in ("logged_return", "effective_episodes", "mean_weight")}
        rows = {"log_likelihood": self.log_likelihood, **self.estimates, **(others if self.estimates else {})}
        lines += [f"{name:{max(map(len, rows))}}  {estimate!r}" for name, estimate in rows.items()]
        if self.impossible_steps:
            lines.append(f"The policy never takes the logged action in {count(self.impossible_steps, 'step')}.")
        if self.agents and self.estimates:
            shown = [*map(repr, self.agents[:_MOST_AGENTS_SHOWN]), *["..."] * (len(self.agents) > _MOST_AGENTS_SHOWN)]
            lines.append(f"A return is the sum over the agents {', '.join(shown)}, which are all judged together.")
        return "\n".join(map(safe, [*lines, *(f"Warning: {caveat}" for caveat in self.caveats)]))
