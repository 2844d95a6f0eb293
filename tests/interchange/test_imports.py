import re

from tools.local_ray import REPOSITORY

PACKAGE = REPOSITORY / "rlrecord/interchange/rllib_files"


def test_parsing_builds_on_columns_and_both_on_records_and_limits():
    in_columns = "".join(file.read_text() for file in PACKAGE.glob("columns/*.py"))
    assert set(re.findall(r"rllib_files(?:\.| import )(\w+)", in_columns)) == {"columns", "limits", "records"}
    assert not any("rllib_files" in (PACKAGE / f"{name}.py").read_text() for name in ("limits", "records"))
