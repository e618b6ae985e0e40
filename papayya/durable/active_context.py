"""Tracks which item, and which step of it, the running code belongs to."""

import contextlib
import contextvars
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from papayya._util.threads import set_within
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._metering.call_meter import CallMeter
from papayya.durable._steps.step_call import Scope


class ItemHandle(Protocol):
    """An `Item`, as the modules that `Item` is built on see it."""

    _attempt: ItemAttempt


@dataclass(eq=False)
class Frame:
    """One level of the context: an item's body, or one try of a step in it."""

    item: ItemHandle | None
    """`None` once the frame has been left from another context, as when a generator is closed there."""
    attempt: ItemAttempt
    scope: Scope
    outer: "Frame | None"
    meter: CallMeter | None
    """The meter of the step's call, or `None` for the body."""


LogLocation = tuple[str | None, str | None, str | None]
"""The id of the run, the id of the item, and the numbered label of the step."""

_frame: contextvars.ContextVar[Frame | None] = contextvars.ContextVar("papayya_frame", default=None)
_location: contextvars.ContextVar[LogLocation | None] = contextvars.ContextVar("papayya_log", default=None)
_checked: contextvars.ContextVar[CallMeter | None] = contextvars.ContextVar("papayya_check", default=None)
_entered: set[Frame] = set()


def current(attempt: ItemAttempt | None = None) -> Frame | None:
    """The innermost live frame, of this attempt if one is given. A forked child has none."""
    frame = _frame.get()
    while frame is not None and (frame.item is None or attempt not in (None, frame.attempt)):
        frame = frame.outer
    return frame if frame is not None and frame.attempt.pid == os.getpid() else None


def meter() -> CallMeter | None:
    """The meter of the step that the running code is part of, or is checking."""
    found = frame.meter if (frame := current()) else _checked.get()
    return None if found is None or found.is_closed else found


def scope_in(attempt: ItemAttempt) -> Scope:
    """The scope that a step of this attempt belongs to if it is called now."""
    frame = current(attempt)
    return frame.scope if frame else attempt.root


def scope_seen_by(context: contextvars.Context, attempt: ItemAttempt) -> Scope | None:
    """The scope of the code that runs in another context, if that code belongs to this attempt."""
    frame = context.get(_frame)
    return frame.scope if frame is not None and frame.attempt is attempt else None


def slot_lent() -> contextlib.AbstractContextManager[None]:
    """Give up, for the block, the worker's slot that the active item or one around it has."""
    frame = current()
    while frame is not None and frame.attempt.lend_slot is None:
        frame = frame.outer
    return frame.attempt.lend_slot() if frame and frame.attempt.lend_slot else contextlib.nullcontext()


def spawning_run_id() -> str | None:
    """The id of the active item's run. It is the `parent_run_id` of any item that is created now."""
    frame = current()
    return frame.attempt.run_id if frame else None


def may_have_lost_context() -> bool:
    """Whether this looks like a thread that a body started without passing on its context variables."""
    in_main = threading.current_thread() is threading.main_thread()
    return not in_main and any(frame.attempt.pid == os.getpid() for frame in list(_entered))


def log_location() -> LogLocation:
    """What a log record that is written now is about."""
    if (location := _location.get()) or (frame := current()) is None:
        return location or (None, None, None)
    return frame.attempt.run_id, frame.attempt.id, frame.scope.call.name if frame.scope.call else None


def logging_about(attempt: ItemAttempt, step: str | None = None) -> contextlib.AbstractContextManager[None]:
    """Attribute the log records in this block to an item and a step, whatever item is active."""
    return set_within(_location, (attempt.run_id, attempt.id, step))


def outside() -> contextlib.AbstractContextManager[None]:
    """Have no item be active in this block, so that a step is a plain call."""
    return set_within(_frame, None)


@contextlib.contextmanager
def checking(meter: CallMeter) -> Iterator[None]:
    """Like `outside`, but count the model requests of this block towards the cost of the meter's step."""
    meter.is_checking = True
    with outside(), set_within(_checked, meter):
        yield


def in_body(item: ItemHandle) -> contextlib.AbstractContextManager[None]:
    """Make the item active, with the block as its body."""
    item._attempt.begin_body()
    return in_scope(item, item._attempt.root)


@contextlib.contextmanager
def in_scope(item: ItemHandle, scope: Scope, meter: CallMeter | None = None) -> Iterator[None]:
    """Make the item active, and have the steps that the block calls belong to this scope."""
    frame = Frame(item, item._attempt, scope, current(), meter)
    _frame.set(frame)
    scope.own()
    _entered.add(frame)
    try:
        yield
    finally:
        _entered.discard(frame)
        # Tasks that copied the context keep the frame, so their steps never run unrecorded.
        if _frame.get() is frame:
            _frame.set(frame.outer)
        else:
            frame.item = None
