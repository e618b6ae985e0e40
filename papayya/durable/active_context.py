"""Tracks which item, and which step of it, the running code belongs to."""

import contextlib
import contextvars
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._steps.step_call import Scope

if TYPE_CHECKING:
    from papayya.durable.item import Item


@dataclass(eq=False)
class Frame:
    item: "Item | None"
    """`None` once it has been left from elsewhere, as when a generator is closed in another context."""
    attempt: ItemAttempt
    scope: Scope
    outer: "Frame | None"


_frame: contextvars.ContextVar[Frame | None] = contextvars.ContextVar("papayya_frame", default=None)
_entered: set[Frame] = set()


def lost_by_thread() -> bool:
    """Whether this looks like a thread that a body started without passing on its context."""
    in_main = threading.current_thread() is threading.main_thread()
    return not in_main and any(frame.attempt.pid == os.getpid() for frame in list(_entered))


def current(attempt: ItemAttempt | None = None) -> Frame | None:
    """The innermost live frame, of this drive if one is given."""
    frame = _frame.get()
    while frame is not None and (
        frame.item is None or (attempt is not None and frame.attempt is not attempt)
    ):
        frame = frame.outer
    return frame if frame is not None and frame.attempt.pid == os.getpid() else None


def scope_in(attempt: ItemAttempt) -> Scope:
    frame = current(attempt)
    return frame.scope if frame else attempt.root


def spawning_run_id() -> str | None:
    """The run of the active item: the `parent_run_id` of any item created now."""
    frame = current()
    return (frame.attempt.checkpoint.invocation_id or frame.attempt.id) if frame else None


Whereabouts = tuple[str | None, str | None, str | None]

_subject: contextvars.ContextVar[Whereabouts | None] = contextvars.ContextVar("papayya_subject", default=None)


def log_location() -> Whereabouts:
    """For a log record: the ids of the run and the item, and the numbered label of the step."""
    if (subject := _subject.get()) or (frame := current()) is None:
        return subject or (None, None, None)
    return _of(frame.attempt, frame.scope.call.name if frame.scope.call else None)


@contextlib.contextmanager
def logging_about(attempt: ItemAttempt, step: str | None = None) -> Iterator[None]:
    token = _subject.set(_of(attempt, step))
    try:
        yield
    finally:
        _subject.reset(token)


def _of(attempt: ItemAttempt, step: str | None) -> Whereabouts:
    return attempt.checkpoint.invocation_id or attempt.id, attempt.id, step


@contextlib.contextmanager
def outside() -> Iterator[None]:
    """No item is active here, so a step is a plain call."""
    token = _frame.set(None)
    try:
        yield
    finally:
        _frame.reset(token)


@contextlib.contextmanager
def entered(item: "Item", attempt: ItemAttempt, scope: Scope) -> Iterator[None]:
    frame = Frame(item, attempt, scope, current())
    _frame.set(frame)
    scope.own()
    _entered.add(frame)
    try:
        yield
    finally:
        _entered.discard(frame)
        # Tasks that copied the context keep the frame, so their steps are never run unrecorded.
        if _frame.get() is frame:
            _frame.set(frame.outer)
        else:
            frame.item = None
