"""Each blocking resource mirrors its async one."""

import collections.abc
import inspect
import typing

import pytest

import papayya


@pytest.mark.parametrize("name", ["items", "runs", "triage", "agents", "schedules"])
def test_every_method_has_a_blocking_version_with_its_parameters_and_docstring(name):
    client = papayya.Papayya()
    blocking, awaited = getattr(client, name), getattr(client.aio, name)
    methods = [each for each in dir(awaited) if not each.startswith("_")]
    assert methods == [each for each in dir(blocking) if not each.startswith("_")]
    for method, original in ((getattr(blocking, each), getattr(awaited, each)) for each in methods):
        assert inspect.signature(method).parameters == inspect.signature(original).parameters
        assert method.__doc__ == original.__doc__ and not inspect.iscoroutinefunction(method)
        assert typing.get_origin(typing.get_type_hints(method)["return"]) is not collections.abc.AsyncIterator
