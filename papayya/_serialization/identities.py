"""Describes a value by its content, so that papayya can recognise the same value after a restart.

That is how a call of a step finds its record, and how an element of `map` finds its item.

A description is an encoded value (see `values`). A part that is not plain data is written as
`{"$": "opaque", "v": its type's name}`, with these keys added where its content can be read:

| Key | Meaning |
|---|---|
| `d` | A digest of the content |
| `s` | What to show of it |
| `a` | For an object of the user's own class, a digest of each attribute |
"""

import collections
import contextlib
import copyreg
import hashlib
import inspect
import io
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from papayya._serialization import arrays, digests, previews, values
from papayya._serialization.added_fields import without_added_defaults
from papayya._serialization.class_lookup import is_library

CHANGING = "changing"
"""Takes the place of an attribute's digest if another thread changed the attribute during the read."""

_MAX_NESTED_OBJECTS = 20
_UNREADABLE = object()


@dataclass
class Described:
    """An object that is not plain data, with its description. Objects inside it get none of their own."""

    value: Any
    tree: dict[str, Any] = field(default_factory=dict)
    unreadable: list[Any] = field(default_factory=list)
    """The parts whose content cannot be read, such as clients and locks. Only their types are described."""
    has_told_repeats_apart: bool = False
    """Whether the description says which of several objects of one type is held twice."""


class Describer:
    """Describes the arguments of one call, or one element of `map`, and lists the objects that it met."""

    def __init__(self, known: Mapping[int, Described] | None = None, *, is_coarse: bool = False) -> None:
        """The objects in `known`, by their `id`, are not read again.

        If it `is_coarse`, an object that is met a second time counts only by its type, as in older records.
        """
        self.objects: list[Described] = []
        self._known, self._is_coarse = known or {}, is_coarse

    @property
    def has_told_repeats_apart(self) -> bool:
        """Whether a coarse description would differ."""
        return any(each.has_told_repeats_apart for each in self.objects)

    def describe(self, value: Any) -> Any:
        """The value's description. Each object in it that is not plain data is added to `objects`."""
        tree = values.encode_lossy(value, self.describe_object)
        if not self.objects and isinstance(tree, dict) and tree.get("$") == "opaque":  # It contains itself.
            self.objects.append(Described(value, tree, [value]))
        return tree

    def describe_object(self, value: Any) -> dict[str, Any]:
        if (described := self._known.get(id(value))) is None:
            described = Described(value)
            reader = _Reader(described.unreadable, is_coarse=self._is_coarse)
            described.tree = tree = reader.read(value)
            described.has_told_repeats_apart = reader.has_told_repeats_apart
            if "d" in tree:
                shown = previews.array_preview(value)
                tree["s"] = f"<{tree['v']} {tree['d'][:6]}>" if shown is None else shown
        self.objects.append(described)
        return described.tree


def describe(value: Any) -> Any:
    return Describer().describe(value)


def is_user_object(value: Any) -> bool:
    """Whether the value's class belongs to the user's program, and not to a library."""
    module = type(value).__module__
    return not is_library(module) and module.partition(".")[0] != "papayya"


def attributes_of(value: Any) -> dict[str, Any]:
    """The object's instance attributes, its slots included."""
    state = object.__getstate__(value)  # It is a pair of dicts if the class has slots.
    parts: Any = state if isinstance(state, tuple) else (state,)
    found = {name: attribute for part in parts for name, attribute in dict(part or {}).items()}
    return without_added_defaults(type(value), found)


class _Reader:
    """Reads one object, and the objects inside it."""

    def __init__(self, unreadable: list[Any], *, is_coarse: bool) -> None:
        self._unreadable, self._is_coarse = unreadable, is_coarse
        self._seen: dict[int, tuple[Any, dict[str, Any]]] = {}
        """Each object, and its description. That has only its type until the object is read to the end."""
        self._digests_by_type = collections.defaultdict[type, set[str]](set)
        self._depth = 0
        self.has_told_repeats_apart = False

    def read(self, value: Any) -> dict[str, Any]:
        alike = self._digests_by_type[type(value)]
        if id(value) not in self._seen or arrays.is_array_value(value):
            self._seen[id(value)] = value, values.opaque(value)
            was_coarse = self._is_coarse
            # An `Agent` holds each of its settings twice, which tells nothing.
            self._is_coarse |= any(each.__module__.startswith("papayya.") for each in type(value).__mro__)
            self._seen[id(value)] = value, (tree := self._read_new(value))
            self._is_coarse = was_coarse
            alike.add(tree.get("d", ""))
            return dict(tree)
        # Objects may refer to each other. The type says which one this is, unless there are several.
        if self._is_coarse or len(alike) < 2:
            return values.opaque(value)
        self.has_told_repeats_apart = True
        return dict(self._seen[id(value)][1])

    def _read_new(self, value: Any) -> dict[str, Any]:
        tree = values.opaque(value)
        try:
            content = _content_of(value) if self._depth < _MAX_NESTED_OBJECTS else _UNREADABLE
        except Exception:  # Foreign objects may raise anything.
            content = _UNREADABLE
        if isinstance(content, _Attributes):
            before = len(self._unreadable)
            tree["a"] = {name: self._digest(part)[:16] for name, part in sorted(content.items())}
            hidden = {id(part) for part in self._unreadable[before:]}
            if content and all(id(part) in hidden for part in content.values()):
                return values.opaque(value)
            tree["d"] = digests.digest(tree["a"])
        elif content is _UNREADABLE:
            self._unreadable.append(value)
        else:
            tree["d"] = self._digest(content)
        return tree

    def _digest(self, content: Any) -> str:
        self._depth += 1
        try:
            return _digest_of_json(content) or digests.fingerprint(values.encode_lossy(content, self.read))
        except RuntimeError:
            return CHANGING
        finally:
            self._depth -= 1


class _Attributes(dict[str, Any]):
    pass


def _digest_of_json(content: Any) -> str | None:
    """A digest of plain JSON data, or `None`. It is far quicker than describing each element."""
    with contextlib.suppress(TypeError, ValueError):
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    return None


def _content_of(value: Any) -> Any:
    """The data that identifies an object, or `_UNREADABLE` if the object counts only by its type."""
    if taken := arrays.take_apart(value):
        data = taken[1].get("data")
        condensed = hashlib.sha256(data).hexdigest() if isinstance(data, bytes) else _digest_of_json(data)
        return {**taken[1], "data": condensed or data}
    if arrays.is_instance(value, "polars", "DataFrame") or arrays.is_instance(value, "polars", "Series"):
        return [getattr(value, "name", None), arrays.to_builtin(value)]
    if isinstance(value, type):
        return value.__qualname__
    if inspect.isroutine(value):  # A closure, a lambda or a bound method is more than its name.
        is_plain = inspect.isfunction(value) and "<" not in value.__qualname__
        return value.__qualname__ if is_plain else _UNREADABLE
    if isinstance(value, io.BytesIO | io.StringIO):
        return value.getvalue()
    if isinstance(value, io.IOBase):
        is_input = value.readable() and not value.writable()
        return name if is_input and isinstance(name := getattr(value, "name", None), str) else _UNREADABLE
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    if isinstance(value, range):
        return [value.start, value.stop, value.step]
    if (key := _primary_key(value)) is not None:
        return [key]
    if is_user_object(value) and not isinstance(value, dict | list | set | tuple | BaseException):
        return _Attributes(attributes_of(value))
    # A library's class that can be compared is a value, such as an image. Others are clients and the like.
    is_comparable = any("__eq__" in vars(cls) for cls in type(value).__mro__[:-1])
    is_value = (is_comparable and not callable(value)) or isinstance(value, BaseException)
    return _state_of(value) if is_value else _UNREADABLE


def _primary_key(value: Any) -> Any:
    """The key of a stored SQLAlchemy or Django row. Its other attributes come and go as it is loaded."""
    attributes = getattr(value, "__dict__", {})
    if "_sa_instance_state" in attributes:
        return attributes["_sa_instance_state"].identity
    return value.pk if arrays.is_instance(value, "django.db.models", "Model") else None


def _state_of(value: Any) -> Any:
    """The state that `copy` would use. Every class can give it, unless it holds a live resource."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence):
        return list(value)
    reduced = copyreg.dispatch_table.get(type(value), lambda each: each.__reduce_ex__(4))(value)
    if isinstance(reduced, str):
        return reduced
    arguments = [argument for argument in reduced[1] if argument is not type(value)]
    return [arguments, *reduced[2:3], *(list(more or ()) for more in reduced[3:5])]
