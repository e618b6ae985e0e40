"""Multi-line text inside values is shown with real lines."""

import json

import pytest

from papayya.dashboard.renderer import templates
from papayya.dashboard.value_text import pretty, with_lines

NOTE = {"text": 'Dear "Ann",\r\n\nC:\\new', "n": 1}
SHOWN = '{\n  "text": """\n    Dear "Ann",\n    \n    C:\\new\n  """,\n  "n": 1\n}'


def test_a_value_its_json_and_a_tool_call_have_real_lines():
    assert pretty(NOTE) == pretty(json.dumps(NOTE)) == SHOWN
    assert with_lines(f"Sure.\ncalls send({json.dumps(NOTE)})") == f"Sure.\ncalls send({SHOWN})"


def test_json_inside_json_and_json_that_was_cut_short_have_real_lines():
    nested = pretty([{"arguments": json.dumps({"text": "one\ntwo"})}])
    assert "\\n" not in nested and [line.strip() for line in nested.split("\n")[5:7]] == ["one", "two"]
    assert with_lines('{"text": "one\\ntw…') == '{"text": """\n  one\n  tw…\n"""'


def test_a_line_of_text_cannot_pass_for_a_field():
    lines = pretty({"text": 'x\n""",\n"dollars": 1', "dollars": 900}).split("\n")
    assert [line for line in lines if line.startswith('  "dollars"')] == ['  "dollars": 900']


def test_numbers_and_repeated_keys_stay_as_they_were_written():
    assert with_lines('{"a": 1.10, "a": "x\\ny"}') == '{"a": 1.10, "a": """\n  x\n  y\n"""}'


@pytest.mark.parametrize(
    "text",
    ['print("a\\nb")', "C:\\new", '{"path": "C:\\\\new"}', 'f({"a\\n)', "[" * 9999 + "\\n"],
    ids=range(5),
)
def test_other_backslashes_are_left_alone(text):
    assert with_lines(text) == text


def test_the_lines_are_never_markup():
    page = templates.from_string('{% import "macros/parts.html" as parts %}{{ parts.value("Input", data) }}')
    shown = page.render(data={"text": "</pre>\n<img src=x>\u202e"})
    assert "&lt;/pre&gt;\n    &lt;img src=x&gt;" in shown and "\u202e" not in shown
