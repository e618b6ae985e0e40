"""What a program configures belongs to one runtime."""

from pathlib import Path

import pytest

import papayya
from papayya import _runtime
from papayya._redaction.active_policy import current_policy
from papayya.testing import ScriptedModel, offline


def test_what_is_configured_under_another_runtime_ends_with_it(tmp_path):
    default = _runtime.current()
    with _runtime.use(_runtime.Runtime()) as runtime:
        papayya.set_price("house-model", input=1, output=2)
        papayya.observe(capture_inputs=False)
        papayya.project.use(tmp_path)
        assert runtime.prices == {"house-model": {None: _runtime.Price(1, 2, 1)}}
        assert not current_policy().capture_inputs
        assert papayya.project.locate("notes") == tmp_path.resolve() / "notes"
    assert _runtime.current() is default and "house-model" not in default.prices
    assert current_policy().capture_inputs
    assert papayya.project.locate("notes") == Path.cwd() / "notes"


def test_what_is_configured_inside_offline_outlives_the_block():
    """A test may import the application there, and a module is only run once."""
    with _runtime.use(_runtime.Runtime()) as runtime:
        with offline(model := ScriptedModel("Hello")):
            papayya.observe(capture_outputs=False)
            assert runtime.services.model is model
        assert runtime.services.model is None and not current_policy().capture_outputs


def test_blocks_in_different_threads_may_end_in_any_order():
    first, second = offline(ScriptedModel("a")), offline(model := ScriptedModel("b"))
    first.__enter__()
    with second:
        first.__exit__()
        assert _runtime.current().services.model is model
    assert _runtime.current().services.is_durable


def test_a_process_has_one_root(tmp_path):
    with _runtime.use(_runtime.Runtime()):
        papayya.project.use(tmp_path)
        papayya.project.use(tmp_path)
        with pytest.raises(papayya.UserError, match="already has the project root"):
            papayya.project.use(tmp_path.parent)
