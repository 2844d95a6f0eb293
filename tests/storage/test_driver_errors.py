import pytest

from rlrecord.errors import ConfigError, ReadError, WriteError
from rlrecord.storage.files.location import Location


def test_a_local_error_is_kept_as_the_cause(tmp_path):
    with pytest.raises(ReadError) as caught, Location.parse(tmp_path).driver_errors(ReadError, "read"):
        (tmp_path / "missing").read_bytes()
    assert str(caught.value) == f"Cannot read {tmp_path}: No such file or directory."
    assert isinstance(caught.value.__cause__, FileNotFoundError)


def test_a_remote_error_shows_no_credentials():
    location = Location.parse("memory://bucket/run", {"secret": "dummy-secret"})
    with pytest.raises(WriteError) as caught, location.driver_errors(WriteError, "write to", "Try again."):
        raise RuntimeError("dummy-secret was refused")
    assert str(caught.value) == "Cannot write to memory://bucket/run: *** was refused. Try again."
    assert (caught.value.__cause__, caught.value.__suppress_context__) == (None, True)


def test_errors_of_rlrecord_pass(tmp_path):
    with pytest.raises(ConfigError), Location.parse(tmp_path).driver_errors(ReadError, "list"):
        raise ConfigError("Give a folder.")
