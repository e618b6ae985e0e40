"""Makes an object of a declared type from JSON data. Data that does not fit raises `ValidationError`."""

import base64
import contextlib
import dataclasses
import enum
import functools
import inspect
import json
import types
from typing import Annotated, Any, ClassVar, Union, get_args, get_origin, get_type_hints

import pydantic
import typing_extensions

from papayya._util.introspection import annotations_of, hints_of, signature_of
from papayya.agents._run_context.run_context import as_fields, is_record
from papayya.agents.tools.parameters import class_of, portable

_ANY_CLASS = pydantic.ConfigDict(arbitrary_types_allowed=True)
"""A context may have a field, such as a connection, of a class that Pydantic does not know."""


def build(hint: Any, data: Any) -> Any:
    """Make a new object by calling its class."""
    try:
        return _build(hint, data)
    except pydantic.ValidationError as error:
        for meant in _other_readings(data, error):
            with contextlib.suppress(pydantic.ValidationError):
                return _build(hint, meant)
        raise


def restore(hint: Any, data: Any) -> Any:
    """Rebuild an object from its saved attributes, without calling a constructor that could change them.

    A live object was not saved, so its attribute gets its default, or else is left for the caller to set.
    """
    cls = _class_with_fields(hint)
    if cls is None or not isinstance(data, dict):
        made = _build(hint, data)
        return as_fields(made) if type(made) is dict else made
    required = _required(cls)
    if not issubclass(cls, pydantic.BaseModel):  # A constructor need not keep its arguments by their names.
        required = required & {field.name for field in _fields(cls)}
    checked = {
        name: each
        for name, each in field_hints(cls).items()
        # A saved `None` is not checked, since annotations often omit `| None`.
        if (data[name] is not None if name in data else name in required) and _is_data(each)
    }
    binary = [name for name in checked.keys() & data.keys() if alternatives(checked[name]) == [bytes]]
    attributes = data | _validated(checked, data | {name: base64.b64decode(data[name]) for name in binary})
    if issubclass(cls, pydantic.BaseModel):
        return cls.model_construct(**attributes)
    made = cls.__new__(cls)
    for name, value in {**_defaults(cls, attributes), **attributes}.items():
        with contextlib.suppress(AttributeError):  # The class no longer has that slot.
            object.__setattr__(made, name, value)
    return made


def alternatives(hint: Any) -> list[Any]:
    """Return a union's members other than `None`. Any other hint is its own only member."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Annotated, Union, types.UnionType):
        members = arguments[:1] if origin is Annotated else arguments
        return [each for member in members for each in alternatives(member)]
    return [] if hint in (None, type(None)) else [hint]


@functools.lru_cache(256)
def field_hints(cls: type) -> dict[str, Any]:
    """Return the annotations of a class's attributes, and of its constructor's parameters."""
    if issubclass(cls, pydantic.BaseModel):
        return {name: field.annotation for name, field in cls.model_fields.items()}
    hints = hints_of(inspect.getattr_static(cls, "__init__"))
    for base in reversed(cls.__mro__):
        for name, annotation in annotations_of(base).items():
            namespace = {"__annotations__": {name: annotation}, "__module__": base.__module__}
            holder = type("Holder", (), namespace)
            with contextlib.suppress(NameError):  # The type may be imported only for the type checker.
                hints.update(get_type_hints(holder, include_extras=True))
    return {
        name: hint.type if isinstance(hint, dataclasses.InitVar) else hint
        for name, hint in hints.items()
        if name != "return" and class_of(hint) not in (ClassVar, dataclasses.KW_ONLY)
    }


def _build(hint: Any, data: Any) -> Any:
    cls = _class_with_fields(hint)
    if cls is not None and isinstance(data, dict) and not hasattr(cls, "__pydantic_validator__"):
        return _construct(cls, data)
    made = _validated({"context": hint}, {"context": data})["context"]
    is_typed_dict = any(map(typing_extensions.is_typeddict, alternatives(hint)))
    return {**data, **made} if is_typed_dict and isinstance(made, dict) else made  # Undeclared keys stay.


def _construct(cls: type, data: dict[str, Any]) -> Any:
    if cls is types.SimpleNamespace:
        return cls(**data)
    hints, parameters = field_hints(cls), signature_of(cls).parameters.values()
    takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters)
    names = [each.name for each in parameters if each.name in data or each.name in _required(cls)]
    made = cls(**{**(data if takes_all else {}), **_validated({n: hints.get(n, Any) for n in names}, data)})
    if not parameters:  # Such a class only declares its attributes, and its user assigns them.
        declared = {name: hint for name, hint in hints.items() if name in data or not hasattr(made, name)}
        for name, value in _validated(declared, data).items():
            object.__setattr__(made, name, value)
    return made


def _other_readings(data: Any, error: pydantic.ValidationError) -> list[Any]:
    """Return what else cells of a file may mean: text may be JSON, and a blank may be a missing value."""
    if isinstance(data, str):
        with contextlib.suppress(ValueError, RecursionError):
            return [json.loads(data)]
    if not isinstance(data, dict):
        return []
    misfits = {part for problem in error.errors() for part in problem["loc"]}
    gaps = [key for key in data.keys() & misfits if isinstance(data[key], str) and not data[key].strip()]
    return [{k: v for k, v in data.items() if k not in gaps}, {**data, **dict.fromkeys(gaps)}] if gaps else []


def _class_with_fields(hint: Any) -> type | None:
    """Return the hint's only class, if that is a Pydantic model, a dataclass or a user's plain class."""
    cls, *others = alternatives(hint)
    if others or not isinstance(cls, type):
        return None
    if issubclass(cls, (dict, list, tuple, str, int, float, enum.Enum, pydantic.RootModel)):
        return None
    return cls if is_record(cls) else None


@functools.lru_cache(256)
def _required(cls: type) -> set[str]:
    if issubclass(cls, pydantic.BaseModel):
        return {name for name, field in cls.model_fields.items() if field.is_required()}
    parameters = () if cls is types.SimpleNamespace else signature_of(cls).parameters.values()
    named = (each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return {each.name for each in named if each.default is each.empty}


def _fields(cls: type) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()


def _defaults(cls: type, given: dict[str, Any]) -> dict[str, Any]:
    defaults = {}
    for field in _fields(cls):
        if field.name not in given and field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = field.default_factory()
        elif field.default is not dataclasses.MISSING:
            defaults[field.name] = field.default
    return defaults


def _is_data(hint: Any) -> bool:
    """Return whether a value of this type is always data, and never a live object."""
    try:
        return bool(pydantic.TypeAdapter(portable(hint)).json_schema())
    except pydantic.PydanticUserError:
        return False


def _validated(hints: dict[str, Any], data: dict[str, Any]) -> dict[str, Any]:
    """Return the data's values for the keys of `hints`, each converted to its hint's type."""
    fields = tuple(hints.items())
    try:
        adapter = _adapter(fields)
    except TypeError:  # An annotation need not be hashable.
        adapter = _adapter.__wrapped__(fields)
    given = {name: data[name] for name in hints if name in data}
    try:
        return dict(adapter.validate_python(given, by_name=True))
    except pydantic.ValidationError:
        with contextlib.suppress(TypeError, ValueError):  # A strict model takes a date only from JSON text.
            return dict(adapter.validate_json(json.dumps(given), by_name=True))
        raise


@functools.lru_cache(256)
def _adapter(fields: tuple[tuple[str, Any], ...]) -> pydantic.TypeAdapter[Any]:
    hints = {name: portable(hint) for name, hint in fields}
    shape = typing_extensions.TypedDict("Context", hints)  # type: ignore[misc]
    return pydantic.TypeAdapter(pydantic.with_config(_ANY_CLASS)(shape))
