"""Writes values as text for a page. It is JSON, except that a string with line breaks has real lines.

Such a string is put between triple quotes, and its lines are indented further than the JSON around them, so
that no line can pass for a field. Everything here returns plain text, which the templates escape.
"""

import contextlib
import json
import re
from typing import Any

from papayya._result_files.cells import fields_of, text_of
from papayya._serialization import previews, values

_STRING = re.compile(r'"((?:[^"\\]|\\.)*+)(?:"(\s*:)?|\Z)')
"""A JSON string, which may be cut off. The second group is set if the string is a key."""
_CUT_JSON = re.compile(r'[\[{]+\s*".*…( \[truncated from [\d,]+ bytes\])?')
_CALL = re.compile(r"^((?:calls )?[\w.-]+\()([\[{].*)\)$", re.MULTILINE)


def pretty(value: Any) -> str:
    """A string as it is, unless it holds JSON with multi-line text. Any other value is indented JSON."""
    if isinstance(value, str):
        return with_lines(value)
    return _unfolded(json.dumps(previews.plain(values.encode_lossy(value)), ensure_ascii=False, indent=2))


def as_cell(value: Any) -> str:
    """A value in little room: a line for each of its fields, and no brackets or quotes around them."""
    if not (fields := fields_of(value)):
        return text_of(value)
    return "\n".join(
        f"{name}: {text_of(cell)}" if len(fields) > 1 else text_of(cell) for name, cell in fields.items()
    )


def indented(text: str) -> str:
    """Indent JSON text, unless parsing it would change more than its white space."""
    with contextlib.suppress(ValueError, RecursionError):
        data = json.loads(text)
        rewritten = (json.dumps(data, ensure_ascii=escapes) for escapes in (True, False))
        if "".join(text.split()) in ("".join(each.split()) for each in rewritten):
            return json.dumps(data, ensure_ascii=False, indent=2)
    return text


def with_lines(text: str) -> str:
    """Give real lines to the strings in text that is JSON, or in the tool calls that are lines of the text.

    Any other text is returned as it is, since a backslash in prose or in code means what it says.
    """
    if "\\n" not in text:
        return text
    if _is_json(text):
        laid_out = indented(text)
        return text if (unfolded := _unfolded(laid_out)) == laid_out else unfolded
    return _CALL.sub(lambda call: f"{call[1]}{with_lines(call[2])})" if _is_json(call[2]) else call[0], text)


def _is_json(text: str) -> bool:
    """Whether the text is a JSON object or array, or the start of one that was cut short."""
    try:
        return isinstance(json.loads(text), dict | list)
    except (ValueError, RecursionError):
        return _CUT_JSON.fullmatch(text) is not None


def _unfolded(json_text: str) -> str:
    return "\n".join(_unfolded_line(line) if "\\n" in line else line for line in json_text.split("\n"))


def _unfolded_line(line: str) -> str:
    margin = line[: len(line) - len(line.lstrip())]

    def block(string: re.Match[str]) -> str:
        try:
            text = with_lines(json.loads(f'"{string[1]}"'))  # A tool call's arguments are JSON inside JSON.
        except ValueError:
            return string[0]
        if string[2] or "\n" not in text:
            return string[0]
        lines = "".join(f"{margin}  {each}\n" for each in re.split(r"\r?\n", text))
        return f'"""\n{lines}{margin}"""'

    return _STRING.sub(block, line)
