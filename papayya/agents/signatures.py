"""Reads a function's parameters as a JSON schema, and a model's arguments as a call of it."""

import inspect
import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal

import docstring_parser
import pydantic
from pydantic.fields import FieldInfo

from papayya.agents.contexts import RunContext
from papayya.durable.calls import hints_of
from papayya.durable.previews import shorten
from papayya.errors import UserError
from papayya.models import wire

_MAX_PROBLEMS = 10
_CONFIG = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)


class BadArguments(ValueError):
    """The message is for the model to read."""


def injected(name: str, hint: Any) -> Literal["ctx", "call_id"] | None:
    """What papayya passes for this parameter, if the model does not."""
    if name == "call_id":
        return "call_id"
    return "ctx" if name == "ctx" or RunContext in (hint, typing.get_origin(hint)) else None


def problems_of(error: pydantic.ValidationError) -> str:
    return "; ".join(
        ": ".join(filter(None, [shorten(".".join(map(str, problem["loc"])), 100), shorten(problem["msg"])]))
        for problem in error.errors()[:_MAX_PROBLEMS]
    )


class Parameters:
    def __init__(self, func: Callable[..., Any], tool: str) -> None:
        self._signature, hints = inspect.signature(func), hints_of(func)
        self._injected: dict[str, str] = {}
        described = {each.arg_name: each.description for each in _documented(func)}
        fields: dict[str, Any] = {}
        for name, parameter in self._signature.parameters.items():
            hint = hints.get(name, Any)
            if what := injected(name, hint):
                self._injected[name] = what
            elif parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise UserError(f"Tool {tool}: a model cannot fill {parameter}. Name each parameter.")
            elif name in ("self", "cls") and name not in hints:
                raise UserError(f"Tool {tool} is a method. Wrap it once it is bound: tool(obj.{tool}).")
            elif name not in hints and isinstance(parameter.annotation, str):
                raise UserError(
                    f"Tool {tool}: cannot resolve the annotation {parameter.annotation!r} of {name}. "
                    "Define or import that type at the top of the module."
                )
            else:
                # Under an alias, a parameter may have any name, such as `schema` or `_id`.
                named = pydantic.Field(alias=name)
                about = pydantic.Field(description=described.get(name))
                default = ... if parameter.default is parameter.empty else parameter.default
                extras = [named] if _has_description(hint, default) else [named, about]
                fields[f"field{len(fields)}"] = (Annotated[hint, *extras], default)
        self.names = [name for name in self._signature.parameters if name not in self._injected]
        try:
            self._model = pydantic.create_model("Arguments", __config__=_CONFIG, **fields)
            schema = self._model.model_json_schema()
        except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
            raise UserError(
                f"Tool {tool} has a parameter that JSON cannot fill ({str(error).splitlines()[0][:200]}). "
                "Use a type that Pydantic knows, or pass the object in the run's context."
            ) from None
        schema.pop("additionalProperties", None)
        self.schema: dict[str, Any] = untitled(schema)

    def validate(self, arguments: str) -> dict[str, Any]:
        """Each parameter's value, defaults included. Raises `BadArguments`."""
        try:
            model = self._model.model_validate_json(arguments.strip() or "{}")
        except pydantic.ValidationError as error:
            raise BadArguments(f"invalid arguments: {problems_of(error)}") from None
        return {name: getattr(model, f"field{number}") for number, name in enumerate(self.names)}

    def bind(self, arguments: str, ctx: RunContext[Any], call_id: str) -> inspect.BoundArguments:
        given = self.validate(arguments)
        given.update({name: ctx if what == "ctx" else call_id for name, what in self._injected.items()})
        return inspect.BoundArguments(self._signature, {n: given[n] for n in self._signature.parameters})


def untitled(schema: dict[str, Any]) -> dict[str, Any]:
    """Pydantic's titles only repeat the names, at the price of tokens."""
    return dict(wire.rewrite(schema, lambda part: {key: v for key, v in part.items() if key != "title"}))


def _documented(func: Callable[..., Any]) -> list[docstring_parser.DocstringParam]:
    try:
        return docstring_parser.parse(inspect.getdoc(func) or "").params
    except docstring_parser.ParseError:
        return []


def _has_description(hint: Any, default: Any) -> bool:
    given = (*getattr(hint, "__metadata__", ()), default)
    return any(isinstance(each, FieldInfo) and each.description for each in given)
