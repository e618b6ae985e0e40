"""A step's definition, one call of it, and the scope that calls are numbered in."""

import asyncio
import collections
import contextvars
import enum
import functools
import inspect
import itertools
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from papayya._serialization import values
from papayya._util.clock import timestamp
from papayya._util.introspection import hints_of, is_async, signature_of
from papayya._util.threads import running_loop
from papayya.durable._attempt.active_clock import ActiveClock
from papayya.durable._outcomes.inspectors import Verdict
from papayya.durable._records.call_notes import Awaited, CallNotes
from papayya.durable.item_limits import NestedAgent
from papayya.durable.types import TaskEntry
from papayya.models._protocols.readings import Request

RESERVED_PREFIX = "papayya."
MAX_LABEL_LENGTH = 500
STEP_MARK = "_papayya_step"
"""A step's wrapper holds itself here. A decorator around it copies the value, which is not that decorator."""
GUARD_MARK = "_papayya_guarded"
"""True on the wrapper of a step that needs approval or is not repeatable."""

is_own_timer = contextvars.ContextVar("papayya_own_timer", default=False)
"""Set while papayya makes a timer that a later attempt makes again, so that it does not prevent parking."""

AUTO: Any = object()
"""The default of `Step.snapshot`: store the call's arguments."""


@dataclass(frozen=True, kw_only=True)
class AgentRunPart:
    """Makes a step part of an `Agent` run, whose turn loop finds its records by keys of its own."""

    group: str
    """Identifies the run within its item."""
    notes: Callable[[bool], dict[str, Any]]
    """Gives the data for `CallNotes.part`. Its argument is `False` if the step has only started."""
    variant: str | None = None
    """A replay reuses only an entry of the same variant."""
    absorbs: Callable[[Exception], bool] | None = None
    """Whether a failure is the step's permanent result, as a tool's is once the model may have read it."""


@dataclass(kw_only=True)
class Step:
    """A function and the options that it was wrapped with. `StepOptions` describes the public ones."""

    label: str
    fn: Callable[..., Any]
    kind: str | None = None
    item_id: str | None = None
    snapshot: Any = AUTO
    retries: int | None = None
    has_own_retries: bool | None = None
    """Whether the user chose `retries`, so that an outage uses them up. By default, whether it is set."""
    timeout: float | None = None
    allow_empty: bool = False
    repeatable: bool = True
    inline: bool = False
    key: Any = None
    coarse_key: Any = None
    """The `key` in older records, if it differs. See `Arguments.coarse_fingerprint`."""
    needs_approval: bool | Callable[..., Any] = False
    approval_timeout: float | None = None
    fallbacks: Sequence[Callable[..., Any]] = ()
    """The functions to call in turn if the one before finds its model down, or is refused."""
    captured: bool = False
    """The step is a model request that was made between steps."""
    is_visible: bool = False
    """Its model requests are known to go through a transport that papayya sees, even with capture off."""
    returns_reply: bool = False
    """The function returns as soon as it has its last reply, so that reply needs no receipt."""
    internal: bool = False
    """The step is papayya's own. It may have a reserved label, and is not checked or taken for a repeat."""
    any_record: bool = False
    """If no record has its key, a sequential call takes the next unclaimed record with its label."""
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
        if self.label.startswith(RESERVED_PREFIX) and not self.internal:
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
        if self.has_own_retries is None:
            self.has_own_retries = self.retries is not None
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

    @functools.cached_property
    def wraps_async(self) -> bool:
        """Whether the function is an async one behind a sync decorator, as some SDKs' methods are."""
        return is_async(inspect.unwrap(self.fn))

    @property
    def code_id(self) -> object:
        """A value that is equal for each wrapping of the same lambda or function under the same label."""
        return self.label, getattr(self.fn, "__code__", None)


class AfterFailure(enum.Enum):
    """Which steps have been called since a step failed. It suggests whether the code has recovered."""

    NOTHING = enum.auto()
    HANDLER = enum.auto()
    """Only steps in an `except` or `finally` block."""
    BRANCH = enum.auto()
    """Only concurrent steps, whose code may know nothing of the failure."""


def _current_task() -> asyncio.Task[Any] | None:
    return asyncio.current_task() if running_loop() else None


@dataclass(eq=False)
class Scope:
    """The place that calls are made from: the body's own code, or one try of a step.

    Each scope numbers its calls separately, so skipping a recorded step shifts no other step's number.
    The attempt's lock guards the collections.
    """

    call: "Call | None" = None
    """The enclosing step's call, or `None` for the body."""
    taken: set[str] = field(default_factory=set)
    """The numbered labels that calls from here have claimed."""
    keys: set[str] = field(default_factory=set)
    """The keys that calls from here have claimed."""
    keyed_labels: set[str] = field(default_factory=set)
    """The labels, with their prefix, whose idempotency keys the code here has asked for."""
    unclaimed: dict[str, dict[str, None]] = field(default_factory=dict)
    """For each label, the names of the records that no call has claimed yet."""
    open: set["Call"] = field(default_factory=set)
    failures: dict[str, AfterFailure] = field(default_factory=dict)
    """The steps that failed here, and that the code may not have recovered from."""
    failed_requests: dict[str, tuple[BaseException, TaskEntry | None]] = field(default_factory=dict)
    """The error and the entry of each model request from here that has failed, by its fingerprint."""
    awaits_tools: bool = False
    """The latest model request from here was answered with tool calls."""
    _counts: collections.Counter[tuple[str, str]] = field(default_factory=collections.Counter)
    _lowest_free: dict[str, int] = field(default_factory=dict)
    _thread: int | None = None
    _task: weakref.ref[asyncio.Task[Any]] | None = None

    def own(self) -> None:
        """Make the running task or thread the scope's owner. Code in any other is in a *branch*."""
        task = _current_task()
        self._thread, self._task = threading.get_ident(), weakref.ref(task) if task else None

    @property
    def owner(self) -> tuple[asyncio.Task[Any] | None, int | None]:
        """The task, if there is one, and the thread that entered the scope."""
        task = self._task() if self._task else None
        return None if task is None or task.done() else task, self._thread

    def in_branch(self) -> bool:
        """Whether the running code is in another task or thread than the owner."""
        owner = self._task() if self._task else None
        if self._thread in (None, threading.get_ident()) and (owner is None or owner.done()):
            self.own()  # The owner has ended, as when each step gets an `asyncio.run` of its own.
            return False
        return self._thread != threading.get_ident() or owner is not _current_task()

    @property
    def key(self) -> str:
        return self.call.key if self.call else ""

    def next_number(self, label: str, fingerprint: str) -> int:
        """Number calls that are alike, from 1. The keys of steps, nested agents and agent runs include it."""
        self._counts[label, fingerprint] += 1
        return self._counts[label, fingerprint]

    def has_issued_key(self, name: str) -> bool:
        """Whether code here may have been given the idempotency key of the call with this numbered label."""
        if re.sub(r"#\d+$", "", name) in self.keyed_labels:
            return True
        return self.call is not None and (name == self.call.name or self.call.scope.has_issued_key(name))

    def name(self, label: str, number: int) -> str:
        """A numbered label, such as `fetch`, `fetch#2` or `report/fetch`."""
        prefix = f"{self.call.name}/" if self.call else ""
        return f"{prefix}{label}" if number == 1 else f"{prefix}{label}#{number}"

    def free_names(self, label: str) -> Iterator[str]:
        """The numbered labels that no call from here has claimed, lowest first."""
        lowest = self._lowest_free.get(label, 1)
        while self.name(label, lowest) in self.taken:
            lowest += 1
        self._lowest_free[label] = lowest
        return (name for n in itertools.count(lowest) if (name := self.name(label, n)) not in self.taken)


@dataclass(eq=False, kw_only=True)
class Call:
    """One call of a step, across its tries. Between tries it keeps none of the user's objects alive."""

    # What the call is. These fields never change.
    scope: Scope
    label: str
    name: str
    """The numbered label."""
    key: str
    key_notes: CallNotes
    nested_agents: tuple[NestedAgent, ...]
    """The nested agents that the call is made in, outermost first."""
    kind: str | None
    inline: bool
    repeatable: bool
    arguments: Any
    """A short, redacted preview."""
    recorded: TaskEntry | None
    """The latest entry with this name at the time of the call."""
    part: AgentRunPart | None
    execution: str
    """The id for `CallNotes.id`."""
    generation: int
    """The number for `TaskEntry.attempt`."""
    made_at: float
    """Seconds from the start of the attempt to the call."""
    called_at: float = field(default_factory=time.time)
    blocking: bool
    """The caller blocks a thread while it waits."""

    # How the call is going.
    concurrent: bool
    """It runs in a branch of its scope, or has overlapped another call there."""
    blocks_loop: bool
    """It waits on a thread whose event loop is running, and so delays that loop's steps."""
    awaited: Awaited | None = None
    thread: int
    start_saved: Future[None] | None = None
    """The write that records that the call has started. See `ItemAttempt.save_start`."""
    permit: Future[None] | None = None
    """Resolved when the next try may run, or must be given up."""
    retried: int = 0
    """How many retries it has used, counting those before it parked."""
    running: bool = False
    blocked: bool = False
    """It was interrupted, or a step that it called was refused, so it cannot finish."""
    interrupt: Callable[[], None] | None = None
    """Cancels the current try, if that is async."""

    # What the current try has reported.
    verdict: Verdict | None = None
    """The outcome that the function set for itself."""
    hold: "Hold | None" = None
    """An LLM step's claim on its run's cap, for a call that papayya may not see."""
    write_off: Callable[[], None] | None = None
    """Records its model requests in flight as lost, when the attempt will not wait for them."""
    open_requests: int = 0
    """How many of its model requests are in flight."""
    clock: ActiveClock | None = None
    """It measures the try, and is paused while the step waits in place for others to act."""
    inner_replies: list[Any] = field(default_factory=list)
    """In an LLM step, what the steps inside it that called a model have returned."""

    @property
    def depth(self) -> int:
        return self.scope.call.depth + 1 if self.scope.call else 0

    @property
    def lineage(self) -> list["Call"]:
        """This call and those that enclose it, innermost first."""
        return [self, *self.scope.call.lineage] if self.scope.call else [self]

    def notes(self, given: CallNotes) -> dict[str, Any]:
        """The `TaskEntry.call` for an entry of this call. Optional notes are left out if they are empty."""
        required = CallNotes(
            id=self.execution, key=self.key, scope=self.scope.key, label=self.label, arguments=self.arguments
        )
        optional = CallNotes(
            concurrent=self.concurrent, awaited=self.awaited, unrepeatable=not self.repeatable
        )
        made_at = round(self.made_at, 2) if self.concurrent or not self.repeatable else 0
        optional |= given | CallNotes(made_at=made_at, joins=[agent.id for agent in self.nested_agents])
        if self.concurrent:
            optional |= CallNotes(called_at=timestamp(self.called_at))
        if self.part is not None:
            part = given.part or self.part.notes(not given.started)
            optional |= CallNotes(group=self.part.group, variant=self.part.variant, part=part)
        return vars(required | self.key_notes) | {name: note for name, note in vars(optional).items() if note}


@dataclass(eq=False, kw_only=True)
class Hold:
    """A claim on a run's cap for one model call. The backend reserves money for it, and later settles it."""

    call: Call
    label: str
    """Calls with one label are taken to cost alike."""
    request: Request | None = None
    """It is `None` if no request has been seen yet, so that only an estimate can be reserved."""
    is_needed: bool = True
    """If false, the run only has to be open. Money is reserved when the request is seen."""
    beside: "Hold | None" = None
    """The estimate that the request's own step holds."""
    follows_admission: bool = False
    """The run was found to be open just now, when the call's estimate was admitted."""
    blocks_loop: bool = False
    thread: int | None = None
    """The thread of the code that makes the request, which blocks that thread's loop if `blocks_loop`."""
    is_settled: bool = False
    was_seen: bool = False
    """This estimate proved needless, because the step showed the requests that it made."""
