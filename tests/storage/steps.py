"""Stepping through what the code does to the disk."""

import contextlib
import os
import threading
import time

import pytest

_CALLS = ("open", "writev", "fsync", "replace", "rename", "unlink", "mkdir", "rmdir")


@contextlib.contextmanager
def before_each_step(action):
    """Call `action(name, arguments)` before each system call that can change a folder, on any thread."""
    inside = threading.local()

    def wrap(name, real):
        def call(*arguments, **options):
            if not getattr(inside, "action", False):
                inside.action = True
                try:
                    action(name, arguments)
                finally:
                    inside.action = False
            return real(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in _CALLS:
            patch.setattr(os, name, wrap(name, getattr(os, name)))
        yield


class FailAt:
    """An action that raises at one step."""

    def __init__(self, step, error):
        self._left, self._error = step, error
        self.has_failed = False

    def __call__(self, name, arguments):
        self._left -= 1
        if self._left == -1:
            self.has_failed = True
            raise self._error


def eventually(condition):
    for _ in range(6000):
        if condition():
            return True
        time.sleep(0.01)
    return False


def contents(folder):
    """Each file's bytes, and None for each folder."""
    return {
        path.relative_to(folder): path.read_bytes() if path.is_file() else None for path in sorted(folder.rglob("*"))
    }


def restore(state, folder):
    folder.mkdir()
    for path, data in state.items():
        (folder / path).mkdir() if data is None else (folder / path).write_bytes(data)
    return folder


def states_during(folder, work):
    """Each distinct state in which the death of the process could leave a folder."""
    states = []

    def note(*_):
        if (state := contents(folder)) not in states:
            states.append(state)

    with before_each_step(note):
        work()
    note()
    return states
