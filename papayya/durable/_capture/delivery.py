"""Hands a response to its caller while another task or thread is still receiving it."""

import asyncio
import collections
import functools
import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from types import ModuleType
from typing import Any

from papayya._util.threads import resolve
from papayya.durable._capture.http_call import Head
from papayya.durable._steps.waiter import Raised, Waiter, run_async, run_sync


class Delivery:
    """A queue of one response's chunks. The receiver never waits for the caller to read them."""

    def __init__(self) -> None:
        self.opened: Future[Head | Raised] = Future()
        """Resolved when the caller can be given a response, or an exception in its place."""
        self.is_closed = False
        """The caller wants no more."""
        self.was_interrupted = False
        """The caller closed the response because of an exception, and not because it had read enough."""
        self.interrupt: Callable[[], None] | None = None
        """Ends the receiver's wait for the next chunk, if it is async."""
        self.receiver: asyncio.Task[None] | None = None
        self._being_handled = sys.exception()
        """The exception whose `except` block made the request, if one did."""
        self._lock = threading.Lock()
        self._queue: collections.deque[bytes | Raised | None] = collections.deque()
        self._arrived: Future[None] = Future()

    def put(self, head: Head, chunk: bytes) -> None:
        if chunk:
            self._append(chunk)
        resolve(self.opened, head)

    def end(self, error: BaseException | None = None) -> None:
        """Say that nothing follows. The caller gets `error` once it has read what came before."""
        self._append(None if error is None else Raised(error))
        if error is not None:
            resolve(self.opened, Raised(error))

    def close(self) -> None:
        if not self.is_closed:
            error = sys.exception()
            self.was_interrupted = error is not self._being_handled and not isinstance(
                error, GeneratorExit | None
            )
            self.is_closed = True
            if self.interrupt is not None:
                self.interrupt()

    async def take(self, waiter: Waiter) -> bytes | Raised | None:
        while True:
            with self._lock:
                if self._queue:
                    return self._queue.popleft()
                arrived = self._arrived = Future()
            await waiter.result(arrived)

    def response(self, library: ModuleType, head: Head) -> Any:
        headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in head.headers]
        stream = _stream_class(library)(self)
        return library.Response(head.status, headers=headers, stream=stream, extensions=head.extensions)

    def _append(self, entry: bytes | Raised | None) -> None:
        with self._lock:
            self._queue.append(entry)
            arrived = self._arrived
        resolve(arrived, None)


class _Stream:
    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery

    def __iter__(self) -> Iterator[bytes]:
        return iter(functools.partial(run_sync, self._delivery.take), None)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while (chunk := await run_async(self._delivery.take)) is not None:
            yield chunk

    def close(self) -> None:
        self._delivery.close()

    async def aclose(self) -> None:
        self._delivery.close()
        if (receiver := self._delivery.receiver) and receiver.get_loop() is asyncio.get_running_loop():
            await asyncio.wait([receiver])  # The caller's event loop may be about to end.


@functools.cache
def _stream_class(library: ModuleType) -> Any:
    """A client checks that a response's stream is an instance of its own library's classes."""
    return type("Stream", (_Stream, library.SyncByteStream, library.AsyncByteStream), {})
