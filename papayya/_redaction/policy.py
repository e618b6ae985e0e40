"""Decides what of a user's content may appear in traces, logs and Temporal's history."""

import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from papayya._util.log import logger

REDACTED = "[REDACTED]"

Side = Literal["input", "output"]


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The options of `papayya.observe`, which describes them. Step results are stored whole."""

    capture_inputs: bool = True
    capture_outputs: bool = True
    redact: frozenset[str] = frozenset()
    """The keys whose values are redacted, casefolded."""
    redactor: Callable[[Any], Any] | None = None
    max_input_bytes: int = 32_000
    max_output_bytes: int = 32_000
    max_tool_result_bytes: int = 32_000
    exporter: tuple[Any, ...] | None = None
    """Where traces go. `None` means the database."""

    def captures(self, side: Side) -> bool:
        return self.capture_inputs if side == "input" else self.capture_outputs

    def clean(self, data: Any) -> Any:
        """Apply the user's redactor to JSON data, and then replace the value of each key in `redact`."""
        if self.redactor is not None and data is not None:
            try:
                data = json.loads(json.dumps(self.redactor(json.loads(json.dumps(data))), default=str))
            except Exception as error:  # Only its type is logged, as its message may quote the value.
                _warn(type(error).__name__)
                return REDACTED
        try:
            return self._without_keys(data) if self.redact else data
        except RecursionError:
            return REDACTED

    def clean_text(self, text: str) -> str:
        return str(self.clean(text))

    def _without_keys(self, data: Any) -> Any:
        if isinstance(data, dict):
            return {
                k: REDACTED if k.casefold() in self.redact else self._without_keys(v) for k, v in data.items()
            }
        if isinstance(data, list):
            return [self._without_keys(part) for part in data]
        if not isinstance(data, str):
            return data
        try:  # Arguments, results and structured answers travel as JSON text.
            inner = json.loads(data) if data.lstrip().startswith(("{", "[")) else None
        except ValueError:
            inner = None
        if inner is None:
            return self._without_pairs(data)
        cleaned = self._without_keys(inner)
        return data if cleaned == inner else json.dumps(cleaned, ensure_ascii=False)

    def _without_pairs(self, text: str) -> str:
        """Redact `key=value` and `"key": value` in text, such as an exception's message or a code fence."""
        kept, position = [], 0
        while key := _key_pattern(self.redact).search(text, position):
            kept += [text[position : key.end()], REDACTED]
            position = _end_of_value(text, key.end())
        return "".join([*kept, text[position:]])


_STRING = r"""\\"(?:(?!\\").)*+(?:\\")?|"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?"""
_TOKEN = re.compile(rf"{_STRING}|.", re.S)
_OPENING = re.compile(r"""\\?"|'|[\w.]*[(\[{]""")
_BARE_END = re.compile(r"[,;&)\]}\n]|\s\w+=|\Z")


@functools.lru_cache(64)
def _key_pattern(keys: frozenset[str]) -> re.Pattern[str]:
    names = "|".join(map(re.escape, keys))
    return re.compile(rf"""(?:["'](?:{names})\\*["']\s*:|(?<!\w)(?:{names}) ?=)\s*""", re.I)


def _end_of_value(text: str, start: int) -> int:
    """Where the value that begins at `start` ends: at its closing quote or bracket, or else a separator."""
    if (opening := _OPENING.match(text, start)) is None:
        return next(_BARE_END.finditer(text, start)).start()
    depth = 0
    for token in _TOKEN.finditer(text, start):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if depth <= 0 and token.end() >= opening.end():
            return token.end()
    return len(text)


@functools.cache
def _warn(error: str) -> None:
    logger.warning("The redactor raised %s, so the value is withheld. It must take any JSON data.", error)
