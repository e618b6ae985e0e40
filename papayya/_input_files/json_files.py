"""Reads a JSON Lines file, or a JSON file that holds one array."""

import collections
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from papayya._input_files import source
from papayya._input_files.source import Row
from papayya._input_files.text_source import TextSource
from papayya._serialization.values import MAX_DEPTH
from papayya.errors import InputError

_BLOCK_CHARACTERS = 2**18
_SPACE = re.compile(r"[ \t\r\n\ufeff]*")


class _JsonSource(TextSource):
    cell_types = "json"

    def _refusal(self, error: Exception, line: int) -> InputError:
        place = f"{self.name}, line {line}"
        if isinstance(error, json.JSONDecodeError):
            return InputError(f"{place}: this is not valid JSON ({error.msg}). Correct it.")
        if isinstance(error, RecursionError):
            return InputError(f"{place}: a row may be nested {MAX_DEPTH} deep at most. Flatten it.")
        return InputError(f"{place}: this JSON cannot be read ({error}).")


class JsonLinesFile(_JsonSource):
    def __iter__(self) -> Iterator[Row]:
        for number, line in enumerate(self._lines(), 1):
            if line.strip():
                try:
                    value = json.loads(line)
                except (ValueError, RecursionError) as error:
                    raise self._refusal(error, number) from None
                yield Row(number, value)


class JsonArrayFile(_JsonSource):
    """The array is parsed an element at a time, so that it is never in memory whole."""

    unit = "element"

    def __iter__(self) -> Iterator[Row]:
        self._text, self._at, self._first_line = "", 0, 1
        with self._open() as file:
            if not (mark := self._next_mark(file)):
                return
            if mark != "[":
                raise InputError(
                    f"{self.name} must hold one JSON array, with an element for each item. Put [ ] around "
                    "it or, if each line is an item, name the file .jsonl."
                )
            self._at += 1
            for number in itertools.count(1) if self._next_mark(file) != "]" else ():
                yield Row(number, self._element(file))
                if (mark := self._next_mark(file)) == "]":
                    break
                self._expect(mark == ",", "Expecting ',' delimiter")
                self._at += 1
            self._at += 1
            self._expect(not self._next_mark(file), "Extra data")

    def _element(self, file: TextIO) -> Any:
        self._next_mark(file)
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # The parser blames the start of a string or a word that the block has only cut short.
                is_near_end = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 20
                if not (is_near_end and self._read_more(file)):
                    raise self._refusal(error, self._line_at(error.pos)) from None
            except (ValueError, RecursionError) as error:
                raise self._refusal(error, self._line_at(self._at)) from None
            else:
                if len(self._text) - end > 2 or not self._read_more(file):  # A number may go on.
                    self._at = end
                    return value

    def _next_mark(self, file: TextIO) -> str:
        """Skip white space, and return the next character without taking it. It is empty at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._at = space.end() if space else self._at
            if self._at < len(self._text) or not self._read_more(file):
                return self._text[self._at : self._at + 1]

    def _read_more(self, file: TextIO) -> bool:
        if (unread := len(self._text) - self._at) > source.MAX_ROW_CHARACTERS:
            raise source.too_long(f"{self.name}, line {self._line_at(self._at)}")
        try:
            block = file.read(max(unread, _BLOCK_CHARACTERS))
            block.encode()
        except UnicodeError:
            collections.deque(self._lines(), maxlen=0)  # This raises an error that names the line.
            raise
        if block:
            self._first_line = self._line_at(self._at)
            self._text, self._at = self._text[self._at :] + block, 0
            self.share_read = self._file.tell() / self._path.stat().st_size
        return bool(block)

    def _line_at(self, offset: int) -> int:
        return self._first_line + self._text.count("\n", 0, offset)

    def _expect(self, is_met: bool, message: str) -> None:
        if not is_met:
            raise self._refusal(json.JSONDecodeError(message, "", 0), self._line_at(self._at))
