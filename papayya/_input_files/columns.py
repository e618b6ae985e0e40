"""The columns that an agent takes, and how a file's own names are matched to them."""

import collections
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import pydantic

from papayya._input_files.headers import plain_name
from papayya.durable.agent_spec import AgentSpec
from papayya.errors import InputError

Kind = Literal[
    "integer", "number", "date", "date-time", "boolean", "choice", "string", "path", "bytes", "other"
]


@dataclass(frozen=True)
class Column:
    """The type that an agent declares for a column."""

    kind: Kind
    choices: tuple[str, ...] = ()
    is_nullable: bool = False


class Columns:
    """Matches a file's column names to an agent's, ignoring case, spaces and punctuation."""

    def __init__(self, agent: AgentSpec | None, others: Iterable[str | None] = ()) -> None:
        """`others` names further columns that the file is expected to have, such as its id column."""
        self.typed, self.takes_any = _declared(agent) if agent else ({}, True)
        """The columns that the agent declares, and whether it is given the others too."""
        self.is_for_agent_class = agent is not None and agent.agent_class is not None
        self._by_plain_name = {plain_name(name): name for name in self.typed}
        self.known = self._by_plain_name.keys() | {plain_name(name) for name in others if name}

    def check_header(self, header: Sequence[str], place: str) -> None:
        """Raise `InputError` if two cells of a header would have the same name."""
        counts = collections.Counter(self._name_for(name, header) for name in header if name)
        if twice := next((name for name, count in counts.items() if count > 1), None):
            raise InputError(f"{place}: two columns are called {twice!r}. Rename one.")

    def names_for(self, given: Sequence[str]) -> list[str]:
        """The agent's name for each of a row's own, unless that would merge two of them."""
        names = [self._name_for(name, given) for name in given]
        return names if len(set(names)) == len(names) else list(given)

    def _name_for(self, name: str, all_given: Iterable[str]) -> str:
        meant = name if name in self.typed else self._by_plain_name.get(plain_name(name), name)
        return name if meant in all_given else meant


def find_name(wanted: str, names: Collection[str]) -> str | None:
    """The file's own spelling of a column's name, if it has that column."""
    alike = (name for name in names if plain_name(name) == plain_name(wanted))
    return wanted if wanted in names else next(alike, None)


def _declared(agent: AgentSpec) -> tuple[dict[str, Column], bool]:
    """The agent's columns: the fields of its one structured parameter, or else its parameters."""
    declared = agent.signature.parameters.values()
    parameters = [p for p in declared if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    schemas = {p.name: _schema(agent.hints.get(p.name, Any)) for p in parameters}
    if parameters and all(p.default is not p.empty for p in parameters[1:]):
        whole = schemas[parameters[0].name]
        options = _options(whole, whole)
        if not whole or any(option.get("type") == "object" for option in options):
            fields = (field for option in options for field in option.get("properties", {}).items())
            is_open = any(
                option.get("additionalProperties", "properties" not in option) for option in options
            )
            return {name: _column(field, whole) for name, field in fields}, is_open
    takes_any = any(p.kind == p.VAR_POSITIONAL for p in declared) and not parameters
    return {name: _column(schema, schema) for name, schema in schemas.items()}, takes_any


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
    kind = {"file-path": "path", "binary": "bytes"}.get(kind, kind) if isinstance(kind, str) else None
    is_nullable = len(options) < len(schema.get("anyOf", ()))
    return Column(kind if kind in get_args(Kind) else "other", is_nullable=is_nullable)
