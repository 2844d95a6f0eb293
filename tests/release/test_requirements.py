"""What the package asks of a user's environment: only versions that were tested, and none of them as a maximum."""

from hatchling.metadata.core import ProjectMetadata
from hatchling.plugin.manager import PluginManager
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tools.local_ray import REPOSITORY

PROJECT = ProjectMetadata(str(REPOSITORY), PluginManager()).core
DEVELOPERS_EXTRAS = ("test", "bench")


def bounds(lines):
    """Each package's conditions, as pairs of an operator and a version."""
    return {
        canonicalize_name(requirement.name): [(part.operator, Version(part.version)) for part in requirement.specifier]
        for requirement in map(Requirement, lines)
    }


def pins(file):
    lines = [line for line in (REPOSITORY / file).read_text().splitlines() if not line.startswith("#")]
    return {name: version for name, [(_, version)] in bounds(lines).items()}


def test_a_user_gets_only_lower_bounds_and_each_is_the_oldest_tested_version():
    extras = [lines for extra, lines in PROJECT.optional_dependencies.items() if extra not in DEVELOPERS_EXTRAS]
    asked = bounds(line for lines in (PROJECT.dependencies, *extras) for line in lines)
    assert {"ray", "torch", "polars"} < asked.keys()
    oldest = pins("constraints-oldest.txt")
    assert asked == {name: [(">=", oldest[name])] for name in asked}


def test_both_test_environments_pin_all_that_they_ask_for():
    lines = [*PROJECT.dependencies, *PROJECT.optional_dependencies["test"]]
    for file, python in (("constraints.txt", "3.11"), ("constraints-oldest.txt", "3.10")):
        markers = [(line, Requirement(line).marker) for line in lines]
        asked = bounds(line for line, marker in markers if not marker or marker.evaluate({"python_version": python}))
        assert asked.keys() - pins(file).keys() == set(), file
