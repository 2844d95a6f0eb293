"""The examples in the docstrings of the public names run, each in a folder with the package's own example recording."""

import doctest
import inspect

import numpy as np
import pytest

import rlrecord


def public_objects():
    for name in rlrecord.__all__:
        value = getattr(rlrecord, name)
        if callable(value):
            yield name, value
        if inspect.isclass(value) and not issubclass(value, BaseException):
            bases = [base for base in reversed(value.__mro__) if base.__module__.startswith("rlrecord")]
            for key, member in {key: member for base in bases for key, member in vars(base).items()}.items():
                if not key.startswith("_") and (inspect.isfunction(member) or isinstance(member, property)):
                    yield f"{name}.{key}", member


PUBLIC = dict(public_objects())


def run_examples(name, docstring):
    """Each may use `rlrecord` and `np` without importing them."""
    names = {"rlrecord": rlrecord, "np": np, "__name__": "__main__"}
    test = doctest.DocTestParser().get_doctest(inspect.cleandoc(docstring or ""), names, name, None, None)
    report = []
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    failed, attempted = runner.run(test, out=report.append)
    assert not failed, "".join(report)
    return attempted


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_an_example_that_runs(name, tmp_path, monkeypatch, request):
    docstring = PUBLIC[name].__doc__
    if "build_algo" in docstring or "to_ray" in docstring:
        request.getfixturevalue("ray_cluster")
    monkeypatch.chdir(tmp_path)
    run_examples("rlrecord", rlrecord.__doc__)
    assert run_examples(name, docstring)


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if not inspect.isclass(value)])
def test_a_public_function_says_what_it_returns(name):
    function = getattr(PUBLIC[name], "fget", PUBLIC[name])
    assert ("Returns:" in function.__doc__) == (function.__annotations__["return"] is not None)
