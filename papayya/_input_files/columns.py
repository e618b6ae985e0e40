"""The columns that an agent takes, and how a file's own names are matched to them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pydantic

from papayya._input_files.headers import plain_name
from papayya.durable.agent_spec import AgentSpec
from papayya.errors import InputError


@dataclass(frozen=True)
class Column:
    """The type that an agent declares for a column."""

    kind: Literal["integer", "number", "date", "date-time", "boolean", "choice", "text"]
    choices: tuple[str, ...] = ()


class Columns:
    """Matches a file's column names to an agent's, ignoring case, spaces and punctuation."""

    def __init__(self, agent: AgentSpec | None, others: Iterable[str | None] = ()) -> None:
        """`others` names further columns that the file is expected to have, such as its id column."""
        self.typed = _declared(agent) if agent else {}
        self._by_plain_name = {plain_name(name): name for name in self.typed}
        self.known = self._by_plain_name.keys() | {plain_name(name) for name in others if name}

    def names_for(self, header: Sequence[str], place: str) -> list[str]:
        """The agent's name for each cell of a header. Raises `InputError` if two have the same name."""
        given = [cell.strip() for cell in header]
        names = [self._name_for(name, given) for name in given]
        if twice := next((name for name in names if name and names.count(name) > 1), None):
            raise InputError(f"{place}: two columns are called {twice!r}. Rename one.")
        return names

    def renamed(self, row: dict[str, Any]) -> dict[str, Any]:
        """A JSON object with the agent's names as its keys, unless that would merge two of them."""
        renamed = {self._name_for(name, row): value for name, value in row.items()}
        return renamed if len(renamed) == len(row) else row

    def _name_for(self, name: str, all_given: Iterable[str]) -> str:
        meant = name if name in self.typed else self._by_plain_name.get(plain_name(name), name)
        return name if meant in all_given else meant


def _declared(agent: AgentSpec) -> dict[str, Column]:
    """The agent's columns: the fields of its one structured parameter, or else its parameters."""
    declared = agent.signature.parameters.values()
    parameters = [p for p in declared if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    schemas = {p.name: _schema(agent.hints.get(p.name, Any)) for p in parameters}
    if parameters and all(p.default is not p.empty for p in parameters[1:]):
        whole = schemas[parameters[0].name]
        options = _options(whole, whole)
        if not whole or any(option.get("type") == "object" for option in options):
            fields = (field for option in options for field in option.get("properties", {}).items())
            return {name: _column(field, whole) for name, field in fields}
    return {name: _column(schema, schema) for name, schema in schemas.items()}


def _schema(hint: Any) -> dict[str, Any]:
    try:
        return pydantic.TypeAdapter(hint).json_schema()
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation):
        return {}


def _options(schema: dict[str, Any], root: dict[str, Any]) -> list[dict[str, Any]]:
    """The schemas of the types that a value may have, apart from null."""
    definitions, choices = root.get("$defs", {}), schema.get("anyOf", [schema])
    options = [definitions.get(each.get("$ref", "").rpartition("/")[2], each) for each in choices]
    return [option for option in options if option.get("type") != "null"]


def _column(schema: dict[str, Any], root: dict[str, Any]) -> Column:
    options = _options(schema, root)
    kinds = [option.get("format") or option.get("type") for option in options]
    if len(options) == 1 and options[0].get("type") == "string" and "enum" in options[0]:
        return Column("choice", tuple(options[0]["enum"]))
    # A Decimal is described as a number or a string.
    if kinds in (["number", "string"], ["number", "integer"], ["integer", "number"]):
        return Column("number")
    kind: Any = kinds[0] if len(kinds) == 1 else None
    return Column(kind if kind in ("integer", "number", "date", "date-time", "boolean") else "text")
