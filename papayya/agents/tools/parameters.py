"""Turns a function's parameters into a JSON schema, and a model's arguments into a call of the function."""

import functools
import inspect
import math
import sys
import types
from collections.abc import Callable
from typing import Annotated, Any, ForwardRef, Literal, Union, get_args, get_origin

import docstring_parser
import pydantic
import typing_extensions
from pydantic.fields import FieldInfo

from papayya._redaction.credentials import shorten
from papayya._util.introspection import hints_of, signature_of
from papayya.agents._run_context.run_context import RunContext
from papayya.durable._records.failures import describe
from papayya.errors import UserError
from papayya.models._wire.request_cleanup import rewrite

_MAX_PROBLEMS = 10
_CONFIG = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)


class BadArguments(ValueError):
    """A call's arguments do not fit the tool. The model reads the message as the call's result."""


def injected(name: str, hint: Any) -> Literal["ctx", "call_id"] | None:
    """Return what papayya passes for this parameter, or `None` if the model fills it."""
    if name == "call_id":
        return "call_id"
    return "ctx" if name == "ctx" or _is_run_context(hint) else None


def class_of(hint: Any) -> Any:
    """Return a hint without its parameters, such as `list` for `list[int]`."""
    return get_origin(hint) or hint


def _is_run_context(hint: Any) -> bool:
    origin = class_of(hint)
    if origin in (Annotated, Union, types.UnionType):
        return any(map(_is_run_context, get_args(hint)))
    return isinstance(origin, type) and issubclass(origin, RunContext)


def problems_of(error: pydantic.ValidationError) -> str:
    """Return the first few of Pydantic's complaints, on one line."""
    return "; ".join(
        ": ".join(filter(None, [shorten(".".join(map(str, problem["loc"])), 100), shorten(problem["msg"])]))
        for problem in error.errors()[:_MAX_PROBLEMS]
    )


class Parameters:
    """A tool function's parameters. `names` and `schema` cover those that the model fills."""

    def __init__(self, func: Callable[..., Any], tool: str) -> None:
        signature, hints = signature_of(func), hints_of(func)
        bound = func.keywords if isinstance(func, functools.partial) else {}  # The model cannot set these.
        unbound = [parameter for name, parameter in signature.parameters.items() if name not in bound]
        self._signature = signature.replace(parameters=unbound)
        self._injected: dict[str, str] = {}
        described = {each.arg_name: each.description for each in _documented(func)}
        fields: dict[str, Any] = {}
        for name, parameter in self._signature.parameters.items():
            hint = hints.get(name, Any)
            # An annotation such as `RunContext[Account]` counts even if `Account` cannot be resolved.
            if what := injected(name, hints.get(name, parameter.annotation)):
                self._injected[name] = what
            elif parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise UserError(f"Tool {tool}: a model cannot fill {parameter}. Name each parameter.")
            elif name in ("self", "cls") and name not in hints:
                raise UserError(f"Tool {tool} is a method. Wrap it once it is bound: tool(obj.{tool}).")
            elif name not in hints and isinstance(parameter.annotation, str | ForwardRef):
                written = getattr(parameter.annotation, "__forward_arg__", parameter.annotation)
                raise UserError(
                    f"Tool {tool}: cannot resolve the annotation {written!r} of {name}. "
                    "Define or import that type at the top of the module."
                )
            else:
                # Under an alias, a parameter may have any name, such as `schema` or `_id`.
                named = pydantic.Field(alias=name)
                about = pydantic.Field(description=described.get(name))
                default = ... if parameter.default is parameter.empty else parameter.default
                extras = [named] if _has_description(hint, default) else [named, about]
                annotated = Annotated[portable(hint), *extras]  # type: ignore[valid-type]
                fields[f"field{len(fields)}"] = annotated if default is ... else (annotated, default)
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
        """Return each parameter's value, defaults included. Raises `BadArguments`."""
        try:
            model = self._model.model_validate_json(arguments.strip() or "{}")
        except pydantic.ValidationError as error:
            raise BadArguments(f"invalid arguments: {problems_of(error)}") from None
        except Exception as error:  # Pydantic lets a validator's other exceptions through.
            raise BadArguments(f"invalid arguments: {shorten(describe(error))}") from None
        return {name: getattr(model, f"field{number}") for number, name in enumerate(self.names)}

    def bind(self, arguments: str, ctx: RunContext[Any], call_id: str) -> inspect.BoundArguments:
        given = self.validate(arguments)
        given.update({name: ctx if what == "ctx" else call_id for name, what in self._injected.items()})
        return inspect.BoundArguments(self._signature, {n: given[n] for n in self._signature.parameters})


def untitled(schema: dict[str, Any]) -> dict[str, Any]:
    """Remove titles, which repeat the names and cost tokens, and infinite numbers, which JSON cannot hold."""

    def is_kept(key: str, value: Any) -> bool:
        return key != "title" and not (isinstance(value, float) and not math.isfinite(value))

    return dict(rewrite(schema, lambda part: {key: v for key, v in part.items() if is_kept(key, v)}))


def _documented(func: Callable[..., Any]) -> list[docstring_parser.DocstringParam]:
    try:
        return docstring_parser.parse(inspect.getdoc(func) or "").params
    except docstring_parser.ParseError:
        return []


def _has_description(hint: Any, default: Any) -> bool:
    given = (*getattr(hint, "__metadata__", ()), default)
    return any(isinstance(each, FieldInfo) and each.description for each in given)


def portable(hint: Any, enclosing: tuple[Any, ...] = ()) -> Any:
    """Replace each `typing.TypedDict` in a hint with a copy that Pydantic accepts before Python 3.12."""
    if sys.version_info >= (3, 12):
        return hint
    if typing_extensions.is_typeddict(hint) and type(hint).__module__ == "typing":
        if hint in enclosing:
            raise UserError(f"{hint.__name__} contains itself, so import TypedDict from typing_extensions.")
        fields = {
            name: part if name in hint.__required_keys__ else typing_extensions.NotRequired[part]
            for name, inner in typing_extensions.get_type_hints(hint, include_extras=True).items()
            for part in [portable(inner, (*enclosing, hint))]
        }
        return typing_extensions.TypedDict(hint.__name__, fields)  # type: ignore[operator]
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is None or origin is Literal:
        return hint
    count = 1 if origin is Annotated else len(arguments)
    changed = (*(portable(each, enclosing) for each in arguments[:count]), *arguments[count:])
    if all(new is old for new, old in zip(changed, arguments, strict=True)):
        return hint
    return (Union if origin is types.UnionType else origin)[changed if len(changed) > 1 else changed[0]]
