"""The cases that an agent is evaluated on."""

import dataclasses
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from papayya._util import text_files
from papayya.agents._run.run_input import checked_message
from papayya.agents.content import MessageContent
from papayya.errors import UserError


@dataclasses.dataclass
class Case:
    """One input to evaluate an agent on, with whatever is known about a good run on it.

    Raises:
        UserError: The input is blank, or a field has the wrong type.

    Example:
        ```python
        Case("Where is order 7?", expected="It ships on Monday.", expected_tool="look_up_order")
        ```
    """

    input: MessageContent
    """The message that the agent is given, as text or as a list of content parts."""
    expected: Any = None
    """A correct answer. Without one, the metric `answer_correctness` is skipped."""
    expected_tool: str | None = None
    """The name of a tool that the agent should call, for the metric `tool_correctness`."""
    context: list[str] | None = None
    """Passages that the answer must not contradict, for the metric `faithfulness`.

    The agent is not given them.
    """
    metadata: dict[str, Any] | None = None
    """Your own data about the case. It is kept in the report, and no metric uses it."""

    def __post_init__(self) -> None:
        input, passages = self.input, self.context or []
        is_message = input.strip() if isinstance(input, str) else input and isinstance(input, list)
        are_texts = isinstance(passages, list | tuple) and all(isinstance(each, str) for each in passages)
        for name, fits, wanted in (
            ("input", is_message, "a message that is not blank"),
            ("expected_tool", isinstance(self.expected_tool, str | None), "a tool's name"),
            ("context", are_texts, "a list of strings"),
            ("metadata", isinstance(self.metadata, dict | None), "a dict"),
        ):
            if not fits:
                raise UserError(f"A case's {name} must be {wanted}, not {getattr(self, name)!r:.100}.")


def key_of(case: Case) -> str:
    """The case's input as text. It matches the case with the same case in an earlier report."""
    return case.input if isinstance(case.input, str) else json.dumps(case.input, default=str)


class Dataset:
    """An ordered collection of cases, which you can iterate over and index.

    `Agent.evaluate` also takes a plain list of cases. To read cases from a file, use `from_jsonl`.

    Raises:
        UserError: Something in `cases` is not a `Case`.
    """

    def __init__(self, cases: Iterable[Case]) -> None:
        if isinstance(cases, str | os.PathLike):
            raise UserError(
                f"A dataset is a list of cases. To read a file, use Dataset.from_jsonl({str(cases)!r})."
            )
        self._cases = list(cases)
        if others := [each for each in self._cases if not isinstance(each, Case)]:
            raise UserError(f"A dataset holds cases, as in Case(input=...), not {others[0]!r:.100}.")

    @classmethod
    def from_jsonl(cls, path: str | os.PathLike[str], *, encoding: str | None = None) -> "Dataset":
        """Read a JSON Lines file. Each line is an object of `Case` fields, or a string for a case's input.

        Args:
            path: The file. Its blank lines are skipped.
            encoding: The file's text encoding, such as `"cp1252"`. By default it is detected.

        Raises:
            UserError: The file cannot be read, or a line is not a valid case. The message names the line.
        """
        try:
            lines = text_files.decode(Path(path).read_bytes(), encoding, name=path).split("\n")
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
        return cls(_parse(line, f"{path}, line {n}") for n, line in enumerate(lines, 1) if line.strip())

    def __iter__(self) -> Iterator[Case]:
        return iter(self._cases)

    def __len__(self) -> int:
        return len(self._cases)

    def __getitem__(self, index: int) -> Case:
        return self._cases[index]


def _parse(line: str, place: str) -> Case:
    try:
        data = json.loads(line)
    except (ValueError, RecursionError) as error:
        why = getattr(error, "msg", error)
        raise UserError(f"{place}: this is not valid JSON ({why}). Put each case on one line.") from None
    fields = {"input": data} if isinstance(data, str) else data
    names = [each.name for each in dataclasses.fields(Case)]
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
