"""Finds out whether a body does nothing but wait.

Parking unwinds the whole body. Other work in it would then be put off until the wait ends, and the wait may
depend on that work. So an item parks only if its steps, tasks, timers and thread all seem to be waiting.
Where that cannot be told, the item waits in place, which costs only a slot.
"""

import asyncio
import contextvars
import sys
import threading
from collections.abc import Sequence
from typing import Any

from papayya.durable import active_context
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._attempt.open_waits import OpenWait
from papayya.durable._steps.step_call import Call, is_own_timer

_JOINING_MODULES = {"asyncio.tasks", "asyncio.taskgroups", "asyncio.locks", "asyncio.queues"}
_BLOCKING_MODULES = {"threading", "selectors"}


def is_idle(attempt: ItemAttempt, waits: Sequence[OpenWait]) -> bool:
    """Whether nothing in the body can move until one of these waits ends."""
    waiting = _calls_of(waits)
    if not only_waits(attempt, waits) or _has_timers(attempt, waiting):
        return False
    root_task, root_thread = attempt.root.owner
    if waiting - {wait.call for wait in waits if wait.call and wait.call.running}:
        # The wait is in a step, which may be a tool. A framework's own tasks and threads cannot be read.
        return root_task is not None or _is_blocked(root_thread)
    if root_task is None and all(wait.in_branch for wait in waits):
        return False
    others = {*list(attempt.waits.tasks), root_task} - {None, *(wait.task for wait in waits)}
    return all(task.done() or _joins_others(task) for task in others if task is not None)


def only_waits(attempt: ItemAttempt, waits: Sequence[OpenWait]) -> bool:
    """Whether every step that is under way is in one of these waits."""
    return not attempt.waits.hosted_maps and _calls_of(waits).issuperset(attempt.calls.snapshot())


def _calls_of(waits: Sequence[OpenWait]) -> set[Call]:
    return {call for wait in waits for call in (wait.call, *wait.enclosing) if call is not None}


def is_plainly_idle(attempt: ItemAttempt, waits: Sequence[OpenWait]) -> bool:
    """Whether an idle body has no branches, so that nothing in it can be about to move."""
    is_alone = len(waits) == 1 and (waits[0].is_alone or not (waits[0].in_branch or waits[0].enclosing))
    return is_alone and all(task.done() for task in list(attempt.waits.tasks))


def _has_timers(attempt: ItemAttempt, waiting: set[Call]) -> bool:
    """Whether the body is in an `asyncio.sleep`, or under a timeout, which parking would lose.

    asyncio has no public list of timers. With another kind of loop, none is found.
    """
    for loop in list(attempt.waits.loops):
        for timer in list(getattr(loop, "_scheduled", ())) if loop.is_running() else ():
            context: contextvars.Context = timer._context
            if timer.cancelled() or context.get(is_own_timer):
                continue
            scope = active_context.scope_seen_by(context, attempt)
            # A step that has ended may have left a timer, such as a connection's keep-alive.
            is_bodys = scope is not None and (scope.call is None or scope.call in waiting)
            if is_bodys and getattr(timer._callback, "__self__", None) not in attempt.waits.time_limits:
                return True
    return False


def _joins_others(task: asyncio.Task[Any]) -> bool:
    """Whether the task waits for other tasks, and not for a thread or the network."""
    awaited = getattr(task, "_fut_waiter", None)
    if awaited is None or awaited.done():
        return False
    if isinstance(awaited, asyncio.Task) or type(awaited).__name__ == "_GatheringFuture":
        return True
    coroutine: Any = task.get_coro()
    while hasattr(getattr(coroutine, "cr_await", None), "cr_frame"):
        coroutine = coroutine.cr_await
    frame = getattr(coroutine, "cr_frame", None)
    return frame is not None and frame.f_globals.get("__name__") in _JOINING_MODULES


def _is_blocked(thread: int | None) -> bool:
    """Whether a sync body's own thread waits for another thread, or for its event loop."""
    if thread is None or thread == threading.get_ident():
        return True
    frame = sys._current_frames().get(thread)
    return frame is None or frame.f_globals.get("__name__") in _BLOCKING_MODULES
