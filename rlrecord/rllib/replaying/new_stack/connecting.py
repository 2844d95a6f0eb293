"""Plans how the env-to-module connectors are run over a dataset, and refuses one that lacks what they need."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError, RLRecordWarning
from rlrecord.format.batch import Id
from rlrecord.replaying import checks
from rlrecord.replaying.portions import Portion, all_steps
from rlrecord.replaying.scenes import NO_SCENE, Scene, Scenes, StretchReader
from rlrecord.rllib.replaying.new_stack import probing
from rlrecord.rllib.replaying.new_stack.connected import ConnectedSteps, skipped_steps
from rlrecord.rllib.replaying.new_stack.rerun import Rerun

#: How many scenes of each module the experiments use.
_EXAMPLES = 2


def plan_connecting(
    rerun: Rerun, scan: Scan, trained: Mapping[Id, StretchReader], others: Callable[[], Mapping[Id, StretchReader]]
) -> ConnectedSteps:
    """`plan_portions` for one dataset."""
    return plan_portions(rerun, [Portion(scan)], [trained], lambda _: others())[0]


def plan_portions(
    rerun: Rerun,
    portions: Sequence[Portion],
    trained: Sequence[Mapping[Id, StretchReader]],
    others: Callable[[Portion], Mapping[Id, StretchReader]],
) -> list[ConnectedSteps]:
    """Fit the connectors to the portions that are not held out, and plan for each portion which steps they can serve.

    Args:
        trained: For each portion, the readers of the modules whose steps go through the connectors.
        others: Gives those of the config's other modules that have steps, for statistics and for agents that look.
    """
    examples = [stretch for reader in trained[0].values() for stretch in reader.examples(1, probing.TRIAL_STEPS)]
    are_apart, needs_fitting = not probing.looks_at_others(rerun, examples), bool(probing.stateful_places(rerun))
    scenes = []
    for portion, of_portion in zip(portions, trained, strict=True):
        needs_others = not are_apart or (needs_fitting and not portion.is_held_out)
        readers = {**of_portion, **(others(portion) if needs_others else {})}
        scenes.append(Scenes.apart(readers) if are_apart else _together(rerun, portion.scan, readers, of_portion))
    if needs_fitting:
        training = [portion for portion in portions if not portion.is_held_out]
        seen = scenes[: len(training)]
        rerun = probing.fitted(rerun, seen, [portion.weight for portion in training], are_apart)
        _warn_of_unfitted(rerun, all_steps(training), {module_id for one in seen for module_id in one.readers})
    return [_connected_steps(rerun, *of_portion) for of_portion in zip(scenes, trained, strict=True)]


def _connected_steps(rerun: Rerun, scenes: Scenes, trained: Mapping[Id, StretchReader]) -> ConnectedSteps:
    memory = 0.0
    for module_id, reader in trained.items():
        for scene in example_scenes(scenes, module_id):
            probing.check_repeatable(rerun, scene)
            probing.check_weights_unused(rerun, scene)
            memory = max(memory, probing.memory_of(rerun, scene))
            if (fault := _fault_of_rewards(reader.scan)) and probing.reads_rewards(rerun, scene):
                raise ConfigError(
                    f"Expected each step's reward as the env gave it, which {rerun.subject} read, but "
                    f"{checks.subject_of(reader.scan)} {fault}. Record the env's own rewards, or leave them out of "
                    "the module's input, as with n_prev_rewards=0."
                )
    skipped = {module_id: skipped_steps(scenes, module_id, memory) for module_id in trained}
    for module_id, reader in trained.items():
        if memory:
            _check_ordered(reader.scan, rerun)
        _report_skipped(rerun, reader.scan, int(skipped[module_id].sum()))
    return ConnectedSteps(rerun, scenes, skipped, memory, {})


def example_scenes(scenes: Scenes, module_id: Id) -> list[Scene]:
    """A few of a module's first scenes, if possible ones that begin an episode. A lone stretch is cut short."""
    numbers = np.unique(scenes.scene[module_id])
    numbers = numbers[numbers != NO_SCENE]
    numbers = numbers[np.argsort(~scenes.begins_episode[numbers], kind="stable")[:_EXAMPLES]]
    stretches = sum(int(np.isin(of_module, numbers).sum()) for of_module in scenes.scene.values())
    return list(scenes.read(numbers, probing.TRIAL_STEPS if stretches == len(numbers) else None))


def _together(rerun: Rerun, scan: Scan, readers: Mapping[Id, StretchReader], trained: Collection[Id]) -> Scenes:
    needed_by = f"an env-to-module connector that looks at several agents (among {rerun.names})"
    for reader in readers.values():
        checks.check_one_step(reader.scan, needed_by)
        reader.read_columns([*reader.keys, "new_obs"])
    scenes = Scenes.together(readers, scan, needed_by)
    recorded = {reader.agents[place] for reader in readers.values() for place in np.unique(reader.agent)}
    lacks_module = not readers.keys() >= set(rerun.modules)
    if any((scenes.scene[module_id] == NO_SCENE).all() for module_id in trained) or lacks_module:
        raise ConfigError(
            f"Expected episodes with the steps of all their agents, which {needed_by} needs, but {scan.name} has "
            f"none: it has the agents {checks.listed(sorted(recorded, key=str))}. Replay the steps of every policy, "
            "and choose those to train with config.multi_agent(policies_to_train=...)."
        )
    return scenes


def _warn_of_unfitted(rerun: Rerun, scan: Scan, fitted: Collection[Id]) -> None:
    if unfitted := [module_id for module_id in rerun.modules if module_id not in fitted]:
        warnings.warn(
            f"The statistics of {rerun.subject} come from {scan.name} and stay fixed, but it has no steps of the "
            f"policy {checks.listed(unfitted)}, whose agents therefore have none. Replay steps of that policy too; "
            "policies_to_train can still leave it out.",
            RLRecordWarning,
            stacklevel=2,
        )


def _fault_of_rewards(scan: Scan) -> str | None:
    """Why a scan's rewards are not those that an env runner's episode has, if they are not."""
    transforms = [source.footer.transforms for source in scan.sources]
    if checks.steps_without(scan, "rewards"):
        return "lacks the column 'rewards'"
    if any(of_file.get("clipped_rewards") for of_file in transforms):
        return "was recorded with clip_rewards"
    return "has sums over n_step steps" if any((of_file.get("n_step") or 1) > 1 for of_file in transforms) else None


def _check_ordered(scan: Scan, rerun: Rerun) -> None:
    """Raise unless the scan shows where episodes begin, so that no input is made of another episode's steps."""
    needed_by = f"an env-to-module connector that looks at earlier steps (among {rerun.names})"
    checks.check_in_order(scan, needed_by)
    if all(checks.steps_without(scan, key) for key in ("terminateds", "dones", "eps_id")):
        checks.check_columns(scan, {"t": needed_by})


def _report_skipped(rerun: Rerun, scan: Scan, skipped: int) -> None:
    why = f"{rerun.subject} make their inputs from steps that it lacks, such as those before a filter's cut or a gap"
    if skipped == scan.rows:
        raise ConfigError(
            f"Expected steps to train on, but all {skipped} of {checks.subject_of(scan)} must be left out: {why}. "
            "Replay whole episodes."
        )
    if skipped:
        warnings.warn(
            f"{skipped} of the {scan.rows} steps of {checks.subject_of(scan)} are left out, because {why}. Replay "
            "whole episodes to train on every step.",
            RLRecordWarning,
            stacklevel=2,
        )
