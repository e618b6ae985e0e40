"""The context that user code shares during a run, and the tracking that lets its changes survive a crash."""

import contextlib
import dataclasses
import time
import types
import weakref
from typing import Any, Generic

import pydantic
from typing_extensions import TypeVar

from papayya._serialization import digests, previews, values
from papayya._serialization.class_lookup import is_library
from papayya._serialization.identities import attributes_of
from papayya.models.interface import Usage

TContext = TypeVar("TContext", default=Any)

Changes = dict[str, list[Any]]
"""What a step changed in a context, by field: `["set", tree]`, `["extend", trees]` or `["drop"]`."""

_WHOLE = "\0"
"""A list, a set or a dict with keys other than strings is tracked whole, as one field with this name."""


@dataclasses.dataclass
class RunContext(Generic[TContext]):
    """What a run gives to its tools, hooks, approval rules and instructions. The model sees none of it.

    Annotate a tool's parameter as `RunContext[Account]` to get it. A context that arrives as JSON, from a
    file or a request, is then made into an `Account`.
    """

    context: TContext = None  # type: ignore[assignment]
    """The object that was passed as the run's `context`. What a step changes in it survives a crash."""
    user_id: str | None = None
    """The run's `user_id`, or else that of its session."""
    usage: Usage = dataclasses.field(default_factory=Usage)
    """The tokens and requests of the whole run so far."""


class Fields(dict[str, Any]):
    """A dict whose keys also work as attributes. It stands for an object that has been through JSON."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    __setattr__ = dict.__setitem__


def saved_form(context: Any) -> Any:
    """Return the context as JSON data, without the fields that hold live objects."""
    if isinstance(context, tuple | list | set):
        return previews.plain(values.encode_lossy(context))
    if not (fields := _fields_of(context)):
        return previews.plain(_encoded({"": context}).get(""))
    data = {name: previews.plain(tree) for name, tree in _encoded(fields).items()}
    return data.get(_WHOLE, data)


def as_fields(data: Any) -> Any:
    """Return JSON data with each of its dicts as `Fields`."""
    if isinstance(data, dict):
        return Fields({name: as_fields(part) for name, part in data.items()})
    return [as_fields(part) for part in data] if isinstance(data, list) else data


@dataclasses.dataclass
class SharedContext:
    """What the runs of one attempt must know about a context object that they may all be given."""

    context: Any
    fingerprint: str
    """A digest of the context as it was when the first run got it."""
    as_of: dict[str, float] = dataclasses.field(default_factory=dict)
    """When each field got its current value. An older record, from another run, must not undo that."""


_shared_contexts: weakref.WeakKeyDictionary[object, dict[int, SharedContext]] = weakref.WeakKeyDictionary()


def shared_context(attempt: object, context: Any) -> SharedContext:
    seen = _shared_contexts.setdefault(attempt, {})
    if id(context) not in seen:
        trees = _encoded(_plain_fields_of(context) or {"": context})
        seen.setdefault(id(context), SharedContext(context, digests.fingerprint(trees)))
    return seen[id(context)]


class ContextTracker:
    """Finds what has changed in a context, field by field, and puts recorded changes back in place."""

    def __init__(self, run_context: RunContext[Any], attempt: object) -> None:
        self._run_context, self._as_of = run_context, shared_context(attempt, run_context.context).as_of
        self._recorded_at: dict[str, float] = {}
        self._seen = _encoded(_fields_of(run_context.context))
        """Each field's encoded value when the context was last looked at."""
        self._recorded: dict[str, Any] = {}
        """Each field's encoded value according to the records."""

    def changes(self) -> Changes:
        """Return what has changed since the previous call."""
        fields = _fields_of(self._run_context.context)
        now, changes = _encoded(fields), {}
        for name, tree in now.items():
            if name in self._seen and tree == self._seen[name]:
                continue
            before = self._recorded.get(name)
            grew = isinstance(tree, list) and isinstance(before, list) and tree[: len(before)] == before
            changes[name] = ["extend", tree[len(before or ()) :]] if grew else ["set", tree]
        changes.update({name: ["drop"] for name in self._seen if name not in fields})
        self._seen = now
        self.recall(changes, at := time.time())
        self._as_of.update(dict.fromkeys(changes, at))
        return changes

    def recall(self, changes: Changes, at: float) -> None:
        """Take note of recorded changes, which must come oldest first. Only `restore` alters the context."""
        for name, (action, *given) in changes.items():
            self._recorded_at[name] = at
            if action == "drop":
                self._recorded.pop(name, None)
            else:
                earlier = self._recorded.get(name)
                self._recorded[name] = [*(earlier or ()), *given[0]] if action == "extend" else given[0]

    def restore(self, names: set[str]) -> None:
        """Give these fields their recorded values."""
        context = self._run_context.context
        for name in sorted(names, key=self._recorded.__contains__):
            if self._recorded_at[name] < self._as_of.get(name, 0):
                continue
            self._as_of[name] = self._recorded_at[name]
            if name not in self._recorded:
                _drop(context, name)
                self._seen.pop(name, None)
            elif name not in self._seen or self._seen[name] != self._recorded[name]:
                _put(context, name, values.decode(self._recorded[name]))
                self._seen[name] = self._recorded[name]


def is_record(cls: type) -> bool:
    """Return whether the class's attributes are data: it is a user's class, a dataclass or a model."""
    is_data = dataclasses.is_dataclass(cls) or issubclass(cls, pydantic.BaseModel | types.SimpleNamespace)
    return is_data or not is_library(cls.__module__)


def _fields_of(context: Any) -> dict[str, Any]:
    """Return the keys or attributes that are tracked. An object of a library's class has none."""
    fields = _plain_fields_of(context)
    if isinstance(context, pydantic.BaseModel):
        return fields | (context.model_extra or {})
    has_slots = hasattr(type(context), "__slots__") and not isinstance(context, dict | list | set | tuple)
    return attributes_of(context) | fields if has_slots and is_record(type(context)) else fields


def _plain_fields_of(context: Any) -> dict[str, Any]:
    """The tracked fields, without `__slots__` and a model's extra fields. Stored keys depend on these."""
    if isinstance(context, dict) and all(isinstance(key, str) for key in list(context)):
        return dict(context)
    if isinstance(context, dict | list | set):
        return {_WHOLE: context}
    if not is_record(type(context)):  # It may be a client with an API key.
        return {}
    declared = dataclasses.fields(context) if dataclasses.is_dataclass(type(context)) else ()
    slots = {each.name: getattr(context, each.name, None) for each in declared}
    return {**getattr(context, "__dict__", {}), **slots}


def _encoded(fields: dict[str, Any]) -> dict[str, Any]:
    while True:
        try:
            return values.encodable_parts(fields)
        except RuntimeError as error:  # A tool in another thread may be changing it.
            if "during iteration" not in str(error):
                raise


def _put(context: Any, name: str, value: Any) -> None:
    old = _fields_of(context).get(name)
    # A list, dict or set is changed in place, since other code may hold it.
    if isinstance(old, list) and isinstance(value, list):
        old[:] = value
    elif isinstance(old, dict | set) and type(old) is type(value):
        old.clear()
        old.update(value)
    elif isinstance(context, dict):
        context.update(value if name == _WHOLE else {name: value})
    elif (extra := _extra_fields(context)) is not None and name not in type(context).model_fields:
        extra[name] = value
    else:
        with contextlib.suppress(AttributeError, TypeError):  # The context's class may have changed.
            object.__setattr__(context, name, value)


def _extra_fields(context: Any) -> dict[str, Any] | None:
    return context.model_extra if isinstance(context, pydantic.BaseModel) else None


def _drop(context: Any, name: str) -> None:
    (_extra_fields(context) or {}).pop(name, None)
    (context if isinstance(context, dict) else getattr(context, "__dict__", {})).pop(name, None)
