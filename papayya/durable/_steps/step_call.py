"""A step's definition, one call of it, and the scope that calls are numbered in."""

import asyncio
import collections
import enum
import functools
import inspect
import re
import threading
import uuid
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from papayya._ledger.limits.run_budget import UNMADE, Bill
from papayya._serialization import values
from papayya._util.introspection import hints_of, signature_of
from papayya._util.threads import running_loop
from papayya.durable._attempt.nested_agents import NestedAgent
from papayya.durable._outcomes.inspectors import Verdict
from papayya.durable.types import TaskEntry
from papayya.models.reply_reader import Reply

RESERVED_PREFIX = "papayya."
MAX_LABEL_LENGTH = 500


class _Auto:
    def __repr__(self) -> str:
        return "<auto>"


AUTO: Any = _Auto()


@dataclass(frozen=True, kw_only=True)
class AgentRunPart:
    """Makes a step part of an `Agent`'s run, whose turn loop finds its records by itself."""

    group: str
    """The run."""
    notes: Callable[[bool], dict[str, Any]]
    """JSON data to commit with the entry. It is told whether the step has ended, or only started."""
    variant: str | None = None
    """A replay reuses only an entry of the same variant."""
    ceiling_nanos: int | None = None
    """The most that its model call can cost, where that is known."""
    absorbs: Callable[[Exception], bool] | None = None
    """Whether a failure is the step's result for good, as a tool's is once the model may read it."""


@dataclass(kw_only=True)
class Step:
    """A function and the options it was wrapped with."""

    label: str
    fn: Callable[..., Any]
    kind: str | None = None
    item_id: str | None = None
    snapshot: Any = AUTO
    retries: int | None = None
    timeout: float | None = None
    allow_empty: bool = False
    repeatable: bool = True
    inline: bool = False
    key: Any = None
    note: bool = False
    """One of papayya's own entries, which has no side effect to protect."""
    any_record: bool = False
    """With no exact match, a sequential call takes the next unclaimed record of its label."""
    part: AgentRunPart | None = None

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(
                f"Step {self.label!r} was given a {type(self.fn).__name__}, not a function. "
                "Pass the function itself, then call the result: item.step(label, fn)(arguments)."
            )
        if not self.label.strip() or len(self.label) > MAX_LABEL_LENGTH:
            raise ValueError(
                f"A step's label must have 1 to {MAX_LABEL_LENGTH} characters, and not be blank."
            )
        if self.label.startswith(RESERVED_PREFIX) and not self.note:
            raise ValueError(
                f"Labels that start with {RESERVED_PREFIX!r} are reserved. Rename {self.label!r}."
            )
        if self.retries is not None and not isinstance(self.retries, int):
            raise TypeError(f"Step {self.label!r}: retries must be a whole number, not {self.retries!r}.")
        if self.timeout is not None and not self.timeout > 0:
            raise ValueError(f"Step {self.label!r}: timeout must be a positive number of seconds.")
        if self.inline and self.kind == "llm":
            raise ValueError(
                f"Step {self.label!r} calls a model, so it cannot be inline. Remove inline=True."
            )
        if self.key is not None:
            values.encode(self.key, f"The key of step {self.label!r}")
        if self.retries is None and not self.repeatable:
            self.retries = 0
        if self.item_id is not None:
            self.item_id = str(self.item_id)

    @functools.cached_property
    def returns(self) -> Any:
        """The declared return type, or `None` if there is none."""
        return hints_of(self.fn).get("return")

    @functools.cached_property
    def signature(self) -> inspect.Signature | None:
        try:
            return signature_of(self.fn.func if isinstance(self.fn, functools.partial) else self.fn)
        except (TypeError, ValueError):
            return None


class AfterFailure(enum.Enum):
    """What followed a step's failure."""

    NOTHING = enum.auto()
    HANDLER = enum.auto()
    """Only steps in an `except` or `finally` block."""
    BRANCH = enum.auto()
    """Only concurrent steps, which may know nothing of it."""


def _current_task() -> asyncio.Task[Any] | None:
    return asyncio.current_task() if running_loop() else None


@dataclass(eq=False)
class Scope:
    """The body's own code, or one attempt of a step, as the place that calls are made from."""

    call: "Call | None" = None
    counts: collections.Counter[tuple[str, str]] = field(default_factory=collections.Counter)
    taken: set[str] = field(default_factory=set)
    """The numbered labels that calls from here have claimed."""
    keys: set[str] = field(default_factory=set)
    """The keys that they have claimed."""
    keyed_labels: set[str] = field(default_factory=set)
    """The labels, with their prefix, whose idempotency keys the code here has asked for."""
    numbers: dict[str, int] = field(default_factory=dict)
    """For each label, a number below which all are taken."""
    unclaimed: dict[str, dict[str, None]] = field(default_factory=dict)
    open: set["Call"] = field(default_factory=set)
    failures: dict[str, AfterFailure] = field(default_factory=dict)
    """Steps that failed here, and that the code may not have got over."""
    _thread: int | None = None
    _task: weakref.ref[asyncio.Task[Any]] | None = None

    def own(self) -> None:
        """The running task or thread is the scope's main line. Any other is a branch."""
        task = _current_task()
        self._thread, self._task = threading.get_ident(), weakref.ref(task) if task else None

    def in_branch(self) -> bool:
        owner = self._task() if self._task else None
        if self._thread in (None, threading.get_ident()) and (owner is None or owner.done()):
            self.own()  # As when each step gets an `asyncio.run` of its own.
            return False
        return self._thread != threading.get_ident() or owner is not _current_task()

    @property
    def key(self) -> str:
        return self.call.key if self.call else ""

    def has_issued_key(self, name: str) -> bool:
        """Whether code here may have been given the idempotency key of the call with this numbered label."""
        if re.sub(r"#\d+$", "", name) in self.keyed_labels:
            return True
        return self.call is not None and (name == self.call.name or self.call.scope.has_issued_key(name))

    def name(self, label: str, number: int) -> str:
        prefix = f"{self.call.name}/" if self.call else ""
        return f"{prefix}{label}" if number == 1 else f"{prefix}{label}#{number}"


@dataclass(eq=False, kw_only=True)
class Call:
    """One call of a step, across its attempts. Between them it refers to nothing of the user's."""

    scope: Scope
    label: str
    name: str
    """The numbered label."""
    key: str
    key_notes: dict[str, Any]
    joins: tuple[NestedAgent, ...]
    """The calls of agents, within its item, that it is made in."""
    kind: str | None
    inline: bool
    repeatable: bool
    arguments: Any
    """A preview."""
    recorded: TaskEntry | None
    part: AgentRunPart | None = None
    execution: str = field(default_factory=lambda: uuid.uuid4().hex)
    made_at: float = 0.0
    """Seconds into its drive."""
    attempt: int = 1
    concurrent: bool = False
    awaited: str | None = None
    """`declared` for an async function, `hidden` for another that returned an awaitable."""
    blocking: bool = False
    """Its caller blocks a thread, and perhaps an event loop, while it waits."""
    pinned: Future[None] | None = None
    """The saving of its intent, which fixes its number across a crash."""
    permit: Future[None] | None = None
    running: bool = False
    blocked: bool = False
    """A step that it called was refused, so it cannot finish."""
    interrupt: Callable[[], None] | None = None
    verdict: Verdict | None = None
    thread: int = field(default_factory=threading.get_ident)
    blocks_loop: bool = False
    """It waits on a thread whose event loop is running, and so holds up that loop's steps."""
    bill: Bill = UNMADE
    """How its latest model call stands."""
    broken_reply: Reply | None = None
    """What an attempt had used by the time that it failed, if its function can tell."""
    inner_replies: list[Any] = field(default_factory=list)
    """During an attempt of an LLM step, what the LLM steps inside it have returned."""

    @property
    def depth(self) -> int:
        return self.scope.call.depth + 1 if self.scope.call else 0

    @property
    def lineage(self) -> list["Call"]:
        """This call and those that enclose it, innermost first."""
        return [self, *self.scope.call.lineage] if self.scope.call else [self]

    def notes(self, **more: Any) -> dict[str, Any]:
        """The `call` field of its entry."""
        flags = {"concurrent": self.concurrent, "awaited": self.awaited, "unrepeatable": not self.repeatable}
        if self.concurrent or not self.repeatable:
            more["made_at"] = round(self.made_at, 2)
        more["joins"] = [join.id for join in self.joins]
        if self.part is not None:
            notes = more.get("part") or self.part.notes(not more.get("started"))
            more.update(group=self.part.group, variant=self.part.variant, part=notes)
        return {
            "id": self.execution,
            "key": self.key,
            "scope": self.scope.key,
            "label": self.label,
            "arguments": self.arguments,
            **self.key_notes,
            **{name: value for name, value in {**flags, **more}.items() if value},
        }
