"""Describes a value by its content, so that a step's call or a run's element can be recognised again.

A description is an encoded value (see `values`). A part that is not plain data is written as
`{"$": "opaque", "v": its type's name}`, with these keys added where its content can be read:

| Key | Meaning |
|---|---|
| `d` | A digest of the content |
| `s` | What to show of it |
| `live` | It also holds something whose content cannot be read, such as a client or a lock |
"""

import collections.abc
import copyreg
import hashlib
import inspect
import io
import re
from typing import Any

from papayya.durable import arrays, digests, previews, values
from papayya.durable.classes import is_library

_MAX_NESTED_OBJECTS = 20
_UNREADABLE = object()


class Describer:
    """Describes the values of one call or element."""

    def __init__(self) -> None:
        self.unreadable: list[Any] = []
        """The parts that count only by their type, such as clients, locks and generators."""
        self.unreadable_outside_objects: list[Any] = []
        self.met_objects = False
        """Whether any part is not plain data."""
        self.live: list[Any] = []
        """The parts that can be read, but that hold such a part."""
        self._seen: dict[int, tuple[int, Any]] = {}
        self._depth = 0

    def describe(self, value: Any) -> Any:
        tree = values.sketch(value, self._describe_object)
        if tree == values.opaque(value) and not any(value is part for part in self.unreadable):
            self._note_unreadable(value)  # It contains itself.
        return tree

    def _note_unreadable(self, value: Any) -> None:
        self.unreadable.append(value)
        if not self._depth:
            self.unreadable_outside_objects.append(value)

    def _describe_object(self, value: Any) -> dict[str, Any]:
        tree, self.met_objects = values.opaque(value), True
        if not self._depth:
            self._seen.clear()
        if id(value) in self._seen and not arrays.is_array_value(value):
            return {**tree, "d": self._seen[id(value)][0]}  # Objects may refer to each other in a circle.
        self._seen[id(value)] = len(self._seen), value
        content = _content_of(value) if self._depth < _MAX_NESTED_OBJECTS else _UNREADABLE
        if content is _UNREADABLE:
            self._note_unreadable(value)
            return tree
        before, self._depth = len(self.unreadable), self._depth + 1
        try:
            tree["d"] = digests.fingerprint(self.describe(content))
        finally:
            self._depth -= 1
        is_file = isinstance(value, io.IOBase) and not isinstance(value, io.BytesIO | io.StringIO)
        if is_file or len(self.unreadable) > before:
            tree["live"] = True
        if not self._depth:
            self.live += [value] if "live" in tree else []
            tree["s"] = previews.array_preview(value) or f"<{tree['v']} {tree['d'][:6]}>"
        return tree


def describe(value: Any) -> Any:
    return Describer().describe(value)


def is_users(value: Any) -> bool:
    """Whether the value's class belongs to the user's program, and not to a library."""
    module = type(value).__module__
    return not is_library(module) and module.partition(".")[0] != "papayya"


def _content_of(value: Any) -> Any:
    """What makes the object the one that it is, or `_UNREADABLE`."""
    if taken := arrays.take_apart(value):
        return {**taken[1], "data": _condensed(taken[1].get("data"))}
    if arrays.is_instance(value, "polars", "DataFrame") or arrays.is_instance(value, "polars", "Series"):
        return [getattr(value, "name", None), arrays.to_builtin(value)]
    if isinstance(value, type):
        return value.__qualname__
    if inspect.isroutine(value):  # A closure, a lambda or a bound method is more than its name.
        return (
            value.__qualname__ if inspect.isfunction(value) and "<" not in value.__qualname__ else _UNREADABLE
        )
    if isinstance(value, io.BytesIO | io.StringIO) and not value.closed:
        return value.getvalue()
    if isinstance(value, io.IOBase):
        return name if isinstance(name := getattr(value, "name", None), str) else _UNREADABLE
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    # A library's class that can be compared is a value, such as an image. Others are clients and the like.
    if not is_users(value) and (callable(value) or not _is_comparable(value)):
        return _UNREADABLE
    try:
        return _state_of(value)
    except Exception:  # Foreign objects may raise anything.
        return _UNREADABLE


def _condensed(data: Any) -> Any:
    """An array's data as a digest, where that is much quicker than describing each element."""
    if isinstance(data, list) and set(map(type, data)) <= {str, int, float, bool, type(None)}:
        data = repr(data).encode()
    return hashlib.sha256(data).hexdigest() if isinstance(data, bytes) else data


def _is_comparable(value: Any) -> bool:
    return any("__eq__" in vars(cls) for cls in type(value).__mro__[:-1])


def _state_of(value: Any) -> Any:
    """The state that `copy` would use, which every class can give unless it holds a live resource."""
    if isinstance(value, collections.abc.Mapping):
        return dict(value)
    if isinstance(value, collections.abc.Sequence):
        return list(value)
    reduced = copyreg.dispatch_table.get(type(value), lambda each: each.__reduce_ex__(4))(value)
    if isinstance(reduced, str):
        return reduced
    arguments = [argument for argument in reduced[1] if argument is not type(value)]
    return [arguments, *reduced[2:3], *(list(more or ()) for more in reduced[3:5])]
