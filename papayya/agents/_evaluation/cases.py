"""What an agent is evaluated on."""

import dataclasses
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from papayya._util import text_files
from papayya.agents._run.run_input import checked_message
from papayya.agents.content import MessageContent
from papayya.errors import UserError


@dataclass
class Case:
    """An input, with whatever is known of a good run on it."""

    input: MessageContent
    expected: Any = None
    """A correct answer."""
    expected_tool: str | None = None
    context: list[str] | None = None
    """Passages that the answer must not contradict. The agent is not given them."""
    metadata: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        passages = self.context or []
        for name, fits, wanted in (
            (
                "input",
                self.input.strip()
                if isinstance(self.input, str)
                else self.input and isinstance(self.input, list),
                "a message that is not blank",
            ),
            ("expected_tool", isinstance(self.expected_tool, str | None), "a tool's name"),
            (
                "context",
                isinstance(passages, list | tuple) and all(isinstance(each, str) for each in passages),
                "a list of strings",
            ),
            ("metadata", isinstance(self.metadata, dict | None), "a dict"),
        ):
            if not fits:
                raise UserError(f"A case's {name} must be {wanted}, not {getattr(self, name)!r:.100}.")


def key_of(case: Case) -> str:
    """What a baseline knows the case by."""
    return case.input if isinstance(case.input, str) else json.dumps(case.input, default=str)


class Dataset:
    """Cases, in order."""

    def __init__(self, cases: Iterable[Case]) -> None:
        if isinstance(cases, str | os.PathLike):
            raise UserError(
                f"A dataset is a list of cases. To read a file, use Dataset.from_jsonl({str(cases)!r})."
            )
        self._cases = list(cases)
        if others := [each for each in self._cases if not isinstance(each, Case)]:
            raise UserError(f"A dataset holds cases, as in Case(input=...), not {others[0]!r:.100}.")

    @classmethod
    def from_jsonl(cls, path: str | os.PathLike[str]) -> "Dataset":
        """Each line that is not blank is an object of `Case` fields, or a string for its input."""
        try:
            lines = text_files.decode(Path(path).read_bytes()).split("\n")
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
        return cls(
            _read(line, f"{path}, line {number}") for number, line in enumerate(lines, 1) if line.strip()
        )

    def __iter__(self) -> Iterator[Case]:
        return iter(self._cases)

    def __len__(self) -> int:
        return len(self._cases)

    def __getitem__(self, index: int) -> Case:
        return self._cases[index]


def _read(line: str, place: str) -> Case:
    try:
        data = json.loads(line)
    except (ValueError, RecursionError) as error:
        why = getattr(error, "msg", error)
        raise UserError(f"{place}: this is not valid JSON ({why}). Put each case on one line.") from None
    fields, names = (
        {"input": data} if isinstance(data, str) else data,
        [each.name for each in dataclasses.fields(Case)],
    )
    if not isinstance(fields, dict):
        raise UserError(f'{place}: a case is a string, or an object such as {{"input": "Hi"}}.')
    if unknown := [name for name in fields if name not in names]:
        raise UserError(f"{place}: a case has no field {unknown[0]!r}. Its fields are {', '.join(names)}.")
    try:
        fields.setdefault("input", None)
        checked_message((case := Case(**fields)).input)
    except (UserError, TypeError, ValueError) as error:
        raise UserError(f"{place}: {error}") from None
    return case
