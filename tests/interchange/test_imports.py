import re

from tools.local_ray import REPOSITORY

PACKAGE = REPOSITORY / "rlrecord/interchange/rllib_files"


def test_parsing_builds_on_columns_but_for_two_modules_that_both_build_on():
    in_columns = "".join(file.read_text() for file in PACKAGE.glob("columns/*.py"))
    shared = set(re.findall(r"rllib_files\.parsing(?:\.| import )(\w+)", in_columns))
    assert shared == {"limits", "records"}
    assert not any("rllib_files" in (PACKAGE / f"parsing/{name}.py").read_text() for name in shared)
