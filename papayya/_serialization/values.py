"""Encodes values as JSON that remembers their types, and decodes them again.

JSON's own values are stored as they are. Anything else becomes `{"$": kind, "v": content}`, with the
class's name under `"c"` where there is one. Models and dataclasses are stored field by field and
rebuilt without validation, so validators do not run twice and an `Any` field keeps its type.
"""

import base64
import collections
import contextlib
import dataclasses
import datetime as dt
import enum
import functools
import inspect
import json
import math
import zoneinfo
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

import pydantic
from pydantic_core import PydanticUndefined

from papayya._serialization import arrays
from papayya._serialization.added_fields import without_added_defaults
from papayya._serialization.class_lookup import class_with_fields, find_class, name_of
from papayya._statuses import Label
from papayya._util.display_text import SURROGATE
from papayya._util.log import logger
from papayya.errors import EncodingError

MAX_BYTES = 128 * 2**20
MAX_DEPTH = 100
MAX_ARRAY_SIZE = 10_000_000
SMALL_ARRAY_SIZE = 100_000
"""The array limit for values that are optional to store, such as snapshots and a caller's input. A large
table that is passed to every call would otherwise be copied into the ledger each time."""
_ATTRIBUTE_DEPTH = MAX_DEPTH - 20
"""Attributes that are not fields are encoded as if at this depth. Objects inside them keep only their fields,
which ends any cycle back to the owner."""

Substitute = Callable[[Any], dict[str, Any]]


_COLLECTIONS: dict[str, Any] = {cls.__name__: cls for cls in (tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {c.__name__: c for c in (dict, collections.OrderedDict, collections.Counter)}
_FACTORIES = {cls.__name__: cls for cls in (list, dict, set, int, float, str)}
_BASES = (str, int, float, bytes, dict, list, tuple, set, frozenset)


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _write_moment(value: dt.datetime | dt.time) -> str:
    zone = value.tzinfo.key if isinstance(value.tzinfo, zoneinfo.ZoneInfo) else None
    return value.isoformat() + (f"[{zone}]" if zone else "") + "[fold]" * value.fold


def _read_moment(cls: type[dt.datetime | dt.time], text: str) -> dt.datetime | dt.time:
    stamp, _, zone = text.removesuffix("[fold]").partition("[")
    value = cls.fromisoformat(stamp).replace(fold=int(text.endswith("[fold]")))
    if not zone:
        return value
    zoned = value.replace(tzinfo=zoneinfo.ZoneInfo(zone[:-1]))
    if isinstance(value, dt.datetime) and zoned.utcoffset() != value.utcoffset():
        return value.astimezone(zoned.tzinfo)  # The zone's rules have changed since.
    return zoned


_SCALARS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    str: (
        lambda text: _base64(text.encode("utf-8", "surrogatepass")),
        lambda data: base64.b64decode(data).decode("utf-8", "surrogatepass"),
    ),
    int: (hex, lambda digits: int(digits, 16)),
    float: (repr, float),
    complex: (repr, complex),
    bytes: (_base64, base64.b64decode),
    bytearray: (_base64, lambda data: bytearray(base64.b64decode(data))),
    Decimal: (str, Decimal),
    UUID: (str, UUID),
    dt.datetime: (_write_moment, functools.partial(_read_moment, dt.datetime)),
    dt.date: (dt.date.isoformat, dt.date.fromisoformat),
    dt.time: (_write_moment, functools.partial(_read_moment, dt.time)),
    dt.timedelta: (lambda span: [span.days, span.seconds, span.microseconds], lambda v: dt.timedelta(*v)),
}
_READERS = {cls.__name__: read for cls, (_, read) in _SCALARS.items()}


class StandIn(dict[str, Any]):
    """A stored model or dataclass whose class is not imported. Its fields read as keys or attributes."""

    def __init__(self, fields: dict[str, Any], tree: dict[str, Any]) -> None:
        super().__init__(fields)
        self._tree = tree

    def __hash__(self) -> int:  # type: ignore[override]  # A frozen dataclass may have been a key.
        return hash(tuple(self))

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        stored = self.__dict__.get("_tree", {}).get("c")
        raise AttributeError(
            f"This recorded value has no field {name!r}, and its class {stored} is not imported. "
            "Import the class at the top of your module."
        )


def dumps(value: Any, what: str = "The value") -> str:
    """Encode a value as JSON text, or raise `EncodingError` with a message that starts with `what`."""
    return write(encode(value, what), what)


def loads(text: str | None) -> Any:
    """Decode the text that `dumps` returned. `None` stays `None`."""
    return None if text is None else decode(json.loads(text))


_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def write(tree: Any, what: str = "The value") -> str:
    """An encoded value as JSON text. Raises `EncodingError` if it is larger than `MAX_BYTES`."""
    text = _to_json(tree)
    if len(text) > MAX_BYTES // 4 and (size := len(text.encode())) > MAX_BYTES:
        raise EncodingError(
            f"{what} takes {size / 2**20:.0f} MiB, over the limit of {MAX_BYTES // 2**20} MiB. "
            "Save it to a file or an object store, and use its address instead."
        )
    return text


def encode(value: Any, what: str = "The value", *, max_array_size: int = MAX_ARRAY_SIZE) -> Any:
    """The value as a tree of JSON data. Raises `EncodingError`, with a message that starts with `what`."""
    try:
        return _encode(value, 0, _Rules(max_array_size))
    except _Unencodable as problem:
        raise EncodingError(
            f"{what} cannot be stored: it {problem}. "
            "Use plain data, a dataclass or a Pydantic model in its place."
        ) from None


def copy(value: Any) -> Any:
    """The value as it would be loaded, or the value itself if it cannot be encoded."""
    try:
        return decode(encode(value))
    except EncodingError:
        return value


def opaque(value: Any) -> dict[str, Any]:
    """The placeholder for a value that cannot be encoded. It holds only the name of the value's type."""
    return _tag("opaque", type(value).__name__)


def _array_or_opaque(value: Any) -> dict[str, Any]:
    return _encode_array(value, encode_lossy, MAX_ARRAY_SIZE) or opaque(value)


def encode_lossy(value: Any, substitute: Substitute = _array_or_opaque) -> Any:
    """Like `encode`, but it never fails: a part that cannot be encoded becomes an `opaque` placeholder.

    A value that contains itself, is too deep or holds too large an array becomes one placeholder as a whole.
    Pass `substitute` to replace parts in another way. It is also given NumPy and pandas values.
    """
    try:
        return _encode(value, 0, _Rules(substitute=substitute))
    except _Unencodable:
        return opaque(value)


class _Rules(NamedTuple):
    max_array_size: int = SMALL_ARRAY_SIZE
    substitute: Substitute | None = None


class _Unencodable(Exception):
    pass


def _tag(kind: str, content: Any, cls: type | None = None, **more: Any) -> dict[str, Any]:
    return {"$": kind, "v": content, **({"c": name_of(cls)} if cls else {}), **more}


def _is_clean(text: str) -> bool:
    return text.isascii() or not SURROGATE.search(text)


def _is_json_key(key: Any) -> bool:
    return (type(key) is str or isinstance(key, Label)) and key != "$" and _is_clean(key)


def _encode(value: Any, depth: int, rules: _Rules) -> Any:
    cls = type(value)
    if value is None or cls is bool:
        return value
    if (
        (cls is str and _is_clean(value))
        or (cls is int and value.bit_length() < 1024)
        or (cls is float and math.isfinite(value))
    ):
        return value
    if cls in _SCALARS:
        return _tag(cls.__name__, _SCALARS[cls][0](value))
    if depth >= MAX_DEPTH:
        raise _Unencodable(f"contains itself, or is nested more than {MAX_DEPTH} levels deep")

    def inner(part: Any) -> Any:
        return _encode(part, depth + 1, rules)

    if cls is list:
        return [inner(part) for part in value]
    if cls is dict and all(map(_is_json_key, value)):
        return {str(key): inner(part) for key, part in value.items()}
    if cls is collections.deque:
        return _tag("deque", [inner(part) for part in value], m=value.maxlen)
    if _COLLECTIONS.get(cls.__name__) is cls:
        return _tag(cls.__name__, [inner(part) for part in value])
    if _MAPPINGS.get(cls.__name__) is cls:
        return _tag(cls.__name__, [[inner(key), inner(part)] for key, part in value.items()])
    if cls is collections.defaultdict:
        if rules.substitute is None and value.default_factory not in (None, *_FACTORIES.values()):
            raise _Unencodable("holds a defaultdict whose default is a function of your own")
        return _tag("defaultdict", inner(dict(value)), f=getattr(value.default_factory, "__name__", None))
    if cls is StandIn:
        return {**value._tree, "v": inner(dict(value))}
    if isinstance(value, Label):
        return value.value
    if isinstance(value, enum.Enum):
        return _tag("enum", inner(value.value), cls)
    if isinstance(value, pydantic.BaseModel):
        return _encode_model(value, inner, with_private=depth < _ATTRIBUTE_DEPTH)
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls) if hasattr(value, field.name)]
        attributes = getattr(value, "__dict__", {}) if depth < _ATTRIBUTE_DEPTH else {}
        others = encodable_parts({name: part for name, part in attributes.items() if name not in names})
        fields = inner(without_added_defaults(cls, {name: getattr(value, name) for name in names}))
        return _tag("dataclass", fields, cls, **({"p": others} if others else {}))
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return _tag("namedtuple", inner(value._asdict()), cls)
    if tree := _encode_other(value, inner, with_attributes=depth < _ATTRIBUTE_DEPTH):
        return tree
    if rules.substitute is not None:
        return rules.substitute(value)
    if tree := _encode_array(value, inner, rules.max_array_size):
        return tree
    if inspect.isawaitable(value):
        raise _Unencodable("holds a coroutine, so an `await` is probably missing")
    raise _Unencodable(f"{'holds' if depth else 'is'} a value of type {cls.__module__}.{cls.__qualname__}")


def _encode_array(value: Any, inner: Callable[[Any], Any], limit: int) -> dict[str, Any] | None:
    if (size := arrays.size_of(value)) > limit:
        raise _Unencodable(f"has {size:,} values in one array or table, over the limit of {limit:,}")
    taken = arrays.take_apart(value)
    return _tag(taken[0], inner(taken[1])) if taken else None


def _encode_model(
    model: pydantic.BaseModel, inner: Callable[[Any], Any], *, with_private: bool
) -> dict[str, Any]:
    declared = type(model).model_fields
    fields = {name: part for name, part in vars(model).items() if name in declared}
    fields.update(model.__pydantic_extra__ or {})
    tree = _tag("model", inner(fields), type(model))
    if unset := [name for name in fields if name in declared and name not in model.model_fields_set]:
        tree["u"] = unset
    if with_private and (private := encodable_parts(model.__pydantic_private__ or {})):
        tree["p"] = private
    return tree


def encodable_parts(attributes: dict[str, Any]) -> dict[str, Any]:
    """Encode each attribute that can be encoded, and leave out the rest."""
    parts = {}
    for name, value in attributes.items():
        with contextlib.suppress(_Unencodable):
            parts[name] = _encode(value, _ATTRIBUTE_DEPTH, _Rules())
    return parts


@functools.lru_cache(maxsize=256)
def _adapter(cls: type) -> pydantic.TypeAdapter[Any] | None:
    try:
        return pydantic.TypeAdapter(cls)
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation):
        return None


def _encode_other(value: Any, inner: Callable[[Any], Any], *, with_attributes: bool) -> dict[str, Any] | None:
    """Encode a subclass of a built-in, or a type that Pydantic knows, such as a path, if it decodes equal."""
    cls: Any = type(value)
    if hasattr(cls, "__next__") or isinstance(value, type):
        return None  # Dumping an iterator would use it up.
    base: Any = next((base for base in _BASES if isinstance(value, base)), None)
    try:
        if base is not None:
            bare = base(value)
            same = cls(bare) == value
        elif adapter := _adapter(cls):
            bare = adapter.dump_python(value, mode="json")
            same = adapter.validate_python(bare) == value
        else:
            return None
        if not same:
            return None
    except Exception:  # Foreign constructors and comparisons may raise anything.
        return None
    tree = _tag("subclass" if base else "typed", inner(bare), cls)
    attributes = getattr(value, "__dict__", None) if base and with_attributes else None
    if attributes and attributes is not value and (others := encodable_parts(attributes)):
        tree["p"] = others
    return tree


def decode(tree: Any, declared: Any = None) -> Any:
    """The value that a tree stands for. Its classes are looked for first in the `declared` type.

    A model or dataclass whose class cannot be found, or no longer fits, becomes a `StandIn`.
    """
    if isinstance(tree, list):
        return [decode(part, declared) for part in tree]
    if not isinstance(tree, dict):
        return tree
    if "$" not in tree:
        return {key: decode(part, declared) for key, part in tree.items()}
    kind = tree["$"]
    if kind in _READERS:
        return _READERS[kind](tree["v"])
    if kind == "opaque":
        return tree.get("s", f"<{tree['v']}>")
    content = decode(tree["v"], declared)
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](content)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(content))
    if kind == "deque":
        return collections.deque(content, tree["m"])
    if kind == "defaultdict":
        return collections.defaultdict(_FACTORIES.get(tree["f"]), content)
    if kind in arrays.KINDS:
        try:
            return arrays.put_together(kind, content)
        except ImportError:  # A process that only shows the value, such as the dashboard, may lack pandas.
            return content
    if cls := find_class(tree["c"], declared):
        try:
            return _rebuild(kind, cls, content, tree)
        except Exception as error:  # The class has changed since; that must not strand the item.
            logger.warning("A recorded %s no longer fits its class (%s); using its data.", tree["c"], error)
    if kind in ("model", "dataclass"):
        return StandIn(content, tree)
    return tuple(content.values()) if kind == "namedtuple" else content


def _rebuild(kind: str, cls: Any, content: Any, tree: dict[str, Any]) -> Any:
    if kind == "model" and issubclass(cls, pydantic.BaseModel):
        return _rebuild_model(class_with_fields(cls, content.keys()), content, tree)
    if kind == "dataclass" and dataclasses.is_dataclass(cls):
        return _rebuild_dataclass(class_with_fields(cls, content.keys()), content, decode(tree.get("p", {})))
    if kind == "namedtuple" and issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return cls(**{name: content[name] for name in cls._fields if name in content})
    if kind == "enum" and issubclass(cls, enum.Enum):
        return cls(content)
    if kind == "subclass" and issubclass(cls, _BASES):
        value = cls(content)
        getattr(value, "__dict__", {}).update(decode(tree.get("p", {})))
        return value
    if adapter := _adapter(cls):
        return adapter.validate_python(content)
    raise TypeError(f"it is not a {kind} now")


def _rebuild_model(cls: type[pydantic.BaseModel], content: dict[str, Any], tree: dict[str, Any]) -> Any:
    fields: dict[str, Any] = {}
    for name, field in cls.model_fields.items():
        if name in content:
            fields[name] = content[name]
        elif not field.is_required():
            fields[name] = field.get_default(call_default_factory=True, validated_data=fields)
    extra = {name: part for name, part in content.items() if name not in fields}
    private = {name: attribute.get_default() for name, attribute in cls.__private_attributes__.items()}
    defaults = {name: part for name, part in private.items() if part is not PydanticUndefined}
    model = cls.__new__(cls)
    model.__setstate__(
        {
            "__dict__": fields,
            "__pydantic_fields_set__": set(content) - set(tree.get("u", ())),
            "__pydantic_extra__": extra if cls.model_config.get("extra") == "allow" else None,
            "__pydantic_private__": defaults | decode(tree.get("p", {})) if private else None,
        }
    )
    return model


def _rebuild_dataclass(cls: Any, content: dict[str, Any], others: dict[str, Any]) -> Any:
    value = cls.__new__(cls)
    getattr(value, "__dict__", {}).update(others)
    for field in dataclasses.fields(cls):
        if field.name in content:
            object.__setattr__(value, field.name, content[field.name])
        elif field.default_factory is not dataclasses.MISSING:
            object.__setattr__(value, field.name, field.default_factory())
        elif field.default is not dataclasses.MISSING:
            object.__setattr__(value, field.name, field.default)
    return value


def restore_classes(value: Any, declared: Any) -> Any:
    """Replace each `StandIn` in a loaded value, if its class is now imported or its data fits `declared`."""
    if not _has_stand_in(value):
        return value
    value = decode(encode(value), declared)
    if declared is not None and _has_stand_in(value):
        with contextlib.suppress(pydantic.ValidationError, pydantic.PydanticUserError):
            return pydantic.TypeAdapter(declared).validate_python(value)
    return value


def _has_stand_in(value: Any, depth: int = 0) -> bool:
    if isinstance(value, StandIn):
        return True
    if depth >= 8:
        return False
    if isinstance(value, pydantic.BaseModel) or dataclasses.is_dataclass(type(value)):
        value = getattr(value, "__dict__", {})
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return any(_has_stand_in(part, depth + 1) for part in parts)
