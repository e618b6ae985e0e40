"""Feeds a local run its elements, one after another or several at once, and comes back to those that park."""

import abc
import asyncio
import time
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from papayya._util.threads import in_thread
from papayya.client._local_runs.element_ids import Element
from papayya.client._local_runs.element_queue import ElementQueue, Turn
from papayya.client._local_runs.event_loops import borrowed_loop
from papayya.durable._steps.waiter import Raised, Waiter, run_sync
from papayya.errors import RunCancelled, SetupError, WorkloadPaused
from papayya.worker.shutdown import HostFailed

LOOK_SECONDS = 0.5


@dataclass(frozen=True)
class Parked:
    """Takes the place of an element's result while its item waits for a batch, or is set aside."""

    is_set_aside: bool = False


class ElementRunner(abc.ABC):
    """The side of a local run that a pass uses."""

    interrupted: Future[None]
    is_async: bool
    """Whether the agent's function is async."""
    keeps_outputs = True
    """If false, a pass returns no outputs, but only the first `SetupError` that an element had."""

    @abc.abstractmethod
    async def process(self, element: Element, queue: ElementQueue, waiter: Waiter) -> Any:
        """Run one element, and return its output, `Parked`, or its exception in a `Raised`."""

    @abc.abstractmethod
    def is_fatal(self, result: Raised, keep_going: bool) -> bool:
        """Whether an element's exception keeps further elements from starting."""

    @abc.abstractmethod
    async def look_for_woken(self, queue: ElementQueue, waiter: Waiter, *, is_idle: bool) -> bool:
        """Make the parked elements due that can go on, and return whether there were any.

        `is_idle` means that no element is running. It raises `WorkloadPaused` if none can ever go on.
        """

    @property
    @abc.abstractmethod
    def has_replies_to_collect(self) -> bool:
        """Whether elements that this pass has not reached may have items that wait for a batch."""

    @abc.abstractmethod
    def interrupt(self) -> None: ...


class RunPass:
    """After a fatal exception no new element starts, but those whose requests are in batches still finish."""

    def __init__(self, runner: ElementRunner, elements: Iterable[Element], *, keep_going: bool) -> None:
        self._runner, self._queue, self._keep_going = runner, ElementQueue(elements), keep_going
        self._results: list[Any] = []
        self._fatal: list[BaseException] = []
        self._is_abandoned = False
        self._looked_at = time.monotonic()

    def run(self) -> list[Any]:
        """Run one element at a time, in this thread."""
        with borrowed_loop(self._runner.interrupt) as run:
            while (turn := run_sync(partial(self._next, set()))) is not None:
                box = self._process_sync(turn[1])
                self._note(turn, (box if isinstance(box, list) else run(box))[0])
        return self._outcome()

    async def run_async(self, concurrency: int) -> list[Any]:
        """Run on the running event loop. A sync function gets a thread for each element."""
        tasks: set[asyncio.Task[None]] = set()
        slots, waiter = asyncio.Semaphore(concurrency), Waiter(is_async=True)

        async def process(turn: Turn) -> None:
            try:
                if self._runner.is_async:
                    result = await self._runner.process(turn[1], self._queue, Waiter(is_async=True))
                else:
                    box = await in_thread(partial(self._process_sync, turn[1]), name="papayya-map")
                    [result] = box if isinstance(box, list) else await box
                self._note(turn, result)
            except Exception as error:  # This is not the element's fault. Perhaps no thread can start.
                self._fatal.append(error)
                self._is_abandoned = True
            finally:
                slots.release()

        try:
            while await slots.acquire() and (turn := await self._next(tasks, waiter)) is not None:
                tasks.add(task := asyncio.create_task(process(turn)))
                task.add_done_callback(tasks.discard)
            await asyncio.gather(*tasks)
        except asyncio.CancelledError:
            self._runner.interrupt()
            for task in tasks:
                task.cancel()
            raise
        finally:
            await asyncio.gather(*tasks, return_exceptions=True)
        return self._outcome()

    async def _next(self, tasks: set[asyncio.Task[None]], waiter: Waiter) -> Turn | None:
        """Wait for an element to run. Returns `None` once none is left, running or parked."""
        runner, queue = self._runner, self._queue
        while not (runner.interrupted.done() or self._is_abandoned):
            if (turn := queue.take()) is not None:
                self._results += [None] * (runner.keeps_outputs and turn[0] == len(self._results))
                return turn
            running = [task for task in tasks if not task.done()]
            if not (running or queue.waiting):
                break
            if queue.waiting and (not running or time.monotonic() - self._looked_at > LOOK_SECONDS):
                self._looked_at = time.monotonic()
                try:
                    if await runner.look_for_woken(queue, waiter, is_idle=not running):
                        continue
                except WorkloadPaused as pause:
                    self._fatal.append(pause)
                    break
            if running:
                await asyncio.wait(running, timeout=LOOK_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            else:
                await waiter.sleep(LOOK_SECONDS, unless=runner.interrupted)
        return None

    def _note(self, turn: Turn, result: Any) -> None:
        if isinstance(result, Parked):
            return self._queue.park(turn, is_set_aside=result.is_set_aside)
        self._queue.note_ended()
        if self._runner.keeps_outputs:
            self._results[turn[0]] = result.error if isinstance(result, Raised) else result
        elif isinstance(result, Raised) and isinstance(result.error, SetupError):
            self._results = self._results or [result.error]
        if isinstance(result, Raised) and self._runner.is_fatal(result, self._keep_going):
            error = result.error
            self._fatal = self._fatal or [error]
            self._is_abandoned |= isinstance(error, HostFailed | SetupError) or not isinstance(
                error, Exception
            )
            if not (isinstance(error, RunCancelled) and self._runner.has_replies_to_collect):
                self._queue.stop_starting()
        return None

    def _outcome(self) -> list[Any]:
        if self._fatal:
            raise self._fatal[0]
        return self._results

    def _process_sync(self, element: Element) -> Any:
        """Return `[result]`, or a coroutine for that list if the function turned out to be async.

        The list keeps `run_sync` from raising a `Raised`, and sets a result apart from the coroutine.
        """

        async def boxed(waiter: Waiter) -> list[Any]:
            return [await self._runner.process(element, self._queue, waiter)]

        return run_sync(boxed)
