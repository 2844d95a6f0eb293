"""A Ray that is newer than the tested one, or that lacks something which the adapter hooks into."""

import ast
import re
import subprocess
import sys
from unittest import mock

import pytest
import ray
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.core.learner.learner import Learner
from ray.rllib.env.base_env import BaseEnv

import rlrecord
from rlrecord import ray_compat
from rlrecord.rllib import ray_check
from tests.support.logging_envs import Walk
from tests.support.recordings import tiny
from tests.test_layers import FILES, PACKAGE, imports, private_names
from tools.local_ray import REPOSITORY

LISTED = {
    name
    for places in ray_compat.HOOKS.values()
    for place, hooks in places.items()
    for name in re.findall(r"\w+", f"{place} {hooks}")
}
#: Names that may be missing: they are tested for, only set, not Ray's, or keywords.
OPTIONAL = {
    *ray_compat.SAMPLE_BATCH_ATTRIBUTES,
    *ray_compat.MULTI_AGENT_EPISODE_ATTRIBUTES,
    *("_is_online", "_last_added_observation", "_last_added_infos", "_add_info", "_zero_padded"),
}
GYMNASIUMS = {"reset", "step"}


def test_the_installed_ray_has_every_hook():
    ray_check.check_ray(*ray_compat.HOOKS)


def test_the_tested_version_is_the_one_that_the_tests_pin():
    (pinned,) = re.findall(r"^ray==(\d+)\.(\d+)", (REPOSITORY / "constraints.txt").read_text(), re.M)
    assert tuple(map(int, pinned)) == ray_compat.NEWEST_TESTED


def test_every_private_name_is_listed():
    below_the_list = (PACKAGE / "ray_compat.py").read_text().partition("# Ray Core and Ray Data")[2]
    in_paths = re.findall(r'(?<=[".])_[a-z]\w+', " ".join(re.findall(r'"[\w.]+"', below_the_list)))
    overridden = [name for name, member in vars(ray_compat.ObservedLearner).items() if callable(member)]
    used = {*private_names("ray_compat.py"), *in_paths, *overridden} - {"shutdown"}
    assert {"_workers", "_cached_to_module", "_update"} < used
    assert used - LISTED - OPTIONAL == set()


def test_every_wrapped_method_and_late_import_is_listed():
    wrapped = {
        name.value
        for file in FILES
        if file.startswith("rllib")
        for call in ast.walk(ast.parse((PACKAGE / file).read_text()))
        if isinstance(call, ast.Call) and getattr(call.func, "id", None) in ("around", "before")
        for name in ast.walk(call.args[1])
        if isinstance(name, ast.Constant)
    }
    imported = {name[-1] for name, at_import in imports("ray_compat.py") if not at_import}
    assert {"poll", "__getstate__"} < wrapped and "internal_kv" in imported
    assert (wrapped | imported) - LISTED - GYMNASIUMS == set()


@pytest.mark.parametrize(
    ("owner", "hook", "stack", "source"),
    [(Learner, "_set_slicing_by_batch_id", "new", "learner"), (BaseEnv, "try_reset", "old", "env_runner")],
)
def test_record_names_a_missing_method_that_it_needs(owner, hook, stack, source, tmp_path, monkeypatch):
    monkeypatch.delattr(owner, hook)
    with pytest.raises(rlrecord.ConfigError, match=rf"{owner.__name__}\.{hook}, which Ray {ray.__version__} lacks"):
        rlrecord.record(tiny(stack, Walk), tmp_path, source=source)
    rlrecord.record(tiny("new", Walk), tmp_path)


@pytest.mark.usefixtures("ray_cluster")
def test_a_config_that_was_made_elsewhere_fails_as_it_is_built(tmp_path, monkeypatch):
    marked = tiny("old", Walk).offline_data(output=rlrecord.output_to(tmp_path))
    recorded = rlrecord.record(tiny("old", Walk), tmp_path)
    monkeypatch.delattr(BaseEnv, "try_reset")
    for config in (marked, recorded):
        with pytest.raises(rlrecord.ConfigError, match=r"BaseEnv\.try_reset"):
            config.build_algo()


def test_replay_names_a_missing_method(tmp_path, monkeypatch):
    monkeypatch.delattr(Algorithm, "_get_env_id_and_creator")
    with pytest.raises(rlrecord.ConfigError, match=r"Algorithm\._get_env_id_and_creator"):
        rlrecord.replay(BCConfig(), tmp_path)


def test_a_missing_attribute_of_instances_and_a_missing_module_are_named(tmp_path):
    hooks = {"ray.rllib.core.learner.learner:Learner": "._device ._renamed", "ray.rllib.gone:Runner": "sample"}
    expected = r"needs ray\.rllib\.core\.learner\.learner\.Learner\._renamed, ray\.rllib\.gone\.Runner, which"
    with mock.patch.dict(ray_compat.HOOKS, learners=hooks), pytest.raises(rlrecord.ConfigError, match=expected):
        rlrecord.record(tiny("new", Walk), tmp_path, source="learner")


@pytest.mark.parametrize("use", ["record", "replay"])
def test_a_newer_minor_version_gets_one_warning(use, tmp_path, monkeypatch):
    with rlrecord.Writer(tmp_path) as writer:
        writer.write({"obs": [[0.5]], "actions": [0]})

    def call():
        getattr(rlrecord, use)(BCConfig().environment("CartPole-v1"), tmp_path)

    major, minor = ray_compat.NEWEST_TESTED
    ray_check._warn_if_newer.cache_clear()
    monkeypatch.setattr(ray, "__version__", f"{major}.{minor}.9")
    call()
    monkeypatch.setattr(ray, "__version__", f"{major}.{minor + 100}.0.dev0")
    with pytest.warns(rlrecord.RLRecordWarning, match=f"is newer than {major}.{minor},") as caught:
        call()
        call()
    assert [warning.category for warning in caught].count(rlrecord.RLRecordWarning) == 1


@pytest.mark.slow
def test_reading_needs_none_of_the_hooks(tmp_path):
    script = """
import sys, ray.rllib, ray.experimental
del ray.experimental.internal_kv
for name in ("experimental.internal_kv", "rllib.algorithms.marwil", "rllib.offline.offline_data"):
    sys.modules[f"ray.{name}"] = None
import rlrecord
with rlrecord.Writer(sys.argv[1]) as writer:
    writer.write({"rewards": [1.0, 2.0]})
print(next(rlrecord.open(sys.argv[1]).batches())["rewards"].sum())
"""
    result = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert result.stdout == "3.0\n", result.stderr


def test_a_module_that_ray_has_dropped_is_named_with_the_remedy():
    code = "import sys, rlrecord; sys.modules['ray.exceptions'] = None; rlrecord.open; rlrecord.record"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=REPOSITORY)
    assert re.search(r"rlrecord.record needs what this Ray lacks: .*ray.exceptions.*Upgrade rlrecord", result.stderr)
