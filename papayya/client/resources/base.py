"""What the client's resources share. Each is written once, with coroutines, and has a blocking twin."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, ClassVar, Concatenate, ParamSpec, TypeVar

from papayya._control.workflow_client import WorkflowClient
from papayya._ledger.ledger import Operation
from papayya._settings import Settings
from papayya._util.introspection import signature_of
from papayya.durable._steps.waiter import Waiter, run_sync
from papayya.errors import EncodingError, PapayyaAPIError
from papayya.worker.connections import Connections

P = ParamSpec("P")
T = TypeVar("T")


class Resource:
    """Its coroutines wait only through the methods here, so for a blocking twin they never suspend."""

    def __init__(self, settings: Settings, *, blocks: bool = False) -> None:
        self._settings, self._blocks = settings, blocks
        self._waiter = Waiter(is_async=not blocks)

    @property
    def _project(self) -> Connections:
        return Connections.of(self._settings)

    async def _call(self, work: Coroutine[Any, Any, T]) -> T:
        return await self._project.call(work, self._waiter)

    async def _workflows(self) -> WorkflowClient:
        return await self._call(self._project.workflows())

    async def _read(self, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        ledger = await self._call(self._project.ledger())
        return await self._waiter.result(ledger.read(operation, *args, **kwargs))

    async def _write(self, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        ledger = await self._call(self._project.ledger())
        return await self._waiter.result(ledger.write(operation, *args, **kwargs))


class Blocking:
    twin: ClassVar[type[Resource]]

    def __init__(self, settings: Settings) -> None:
        self._twin = self.twin(settings, blocks=True)


def blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Blocking, P], T]:
    def call(self: Blocking, /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = run_sync(lambda _: method(self._twin, *args, **kwargs))
        return result

    return _named_as(method, call)


def blocking_iterator(
    method: Callable[Concatenate[Any, P], AsyncIterator[T]],
) -> Callable[Concatenate[Blocking, P], Iterator[T]]:
    def call(self: Blocking, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        source = method(self._twin, *args, **kwargs)

        async def take(waiter: Waiter) -> list[T]:
            async for value in source:
                return [value]
            return []

        while taken := run_sync(take):
            yield taken[0]

    return _named_as(method, call)


def _named_as(method: Any, call: T) -> T:
    functools.update_wrapper(call, method)  # type: ignore[arg-type]
    del vars(call)["__wrapped__"]  # A step that wraps it must not take it for a coroutine function.
    vars(call)["__signature__"] = signature_of(method)
    return call


@contextlib.contextmanager
def as_bad_request(place: str = "") -> Iterator[None]:
    """A bad argument here is a 400."""
    try:
        yield
    except (ValueError, EncodingError) as error:
        raise PapayyaAPIError(400, f"{place}{error}") from None


def check_choice(what: str, value: object, choices: Any) -> None:
    if not isinstance(value, str) or value not in choices:
        raise PapayyaAPIError(400, f"There is no {what} {value!r}. Use one of {', '.join(choices)}.")
