import pytest

from rlrecord.storage.tables import handouts


@pytest.fixture(autouse=True)
def forget():
    """Each test begins as a new process would, and can call this to become one again."""
    handouts._handouts.clear()
    return handouts._handouts.clear
