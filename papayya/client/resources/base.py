"""What the client's resources share.

Each resource is written once, with coroutines. Its blocking version wraps the same methods.
"""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Iterator
from typing import Any, ClassVar, Concatenate, ParamSpec, TypeVar, get_args

from papayya._control.workflow_client import WorkflowClient
from papayya._ledger.ledger import Operation
from papayya._settings import Settings
from papayya._util.introspection import signature_of
from papayya.durable._steps.waiter import Waiter, run_sync
from papayya.errors import BadArgument, EncodingError
from papayya.worker.connections import Connections

P = ParamSpec("P")
T = TypeVar("T")
ResourceT = TypeVar("ResourceT", bound="Resource")


class Resource:
    """A group of the client's methods.

    Its coroutines may wait only through the methods here. With `blocks`, those methods block the thread, so
    the coroutines never suspend and need no event loop.
    """

    def __init__(self, settings: Settings, *, blocks: bool = False) -> None:
        self._settings, self._blocks = settings, blocks
        self._waiter = Waiter(is_async=not blocks)

    @property
    def _connections(self) -> Connections:
        return Connections.of(self._settings)

    def _sibling(self, resource: type[ResourceT]) -> ResourceT:
        """Make another resource that has this one's settings, and waits in the same way."""
        return resource(self._settings, blocks=self._blocks)

    async def _call(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the background loop that owns the connections."""
        return await self._connections.call(work, self._waiter)

    async def _workflows(self) -> WorkflowClient:
        return await self._call(self._connections.workflows())

    async def _read(self, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        ledger = await self._call(self._connections.ledger())
        return await self._waiter.result(ledger.read(operation, *args, **kwargs))

    async def _write(self, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        ledger = await self._call(self._connections.ledger())
        return await self._waiter.result(ledger.write(operation, *args, **kwargs))


class Blocking:
    """The blocking version of a resource. A subclass lists its methods with `blocking`."""

    _async_class: ClassVar[type[Resource]]

    def __init__(self, settings: Settings) -> None:
        self._resource = self._async_class(settings, blocks=True)


def blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Blocking, P], T]:
    """Make the blocking version of a resource's coroutine, with the same parameters and docstring."""

    def call(self: Blocking, /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = run_sync(lambda _: method(self._resource, *args, **kwargs))
        return result

    _describe_as(call, method, returns=signature_of(method).return_annotation)
    return call


def blocking_iterator(
    method: Callable[Concatenate[Any, P], AsyncIterator[T]],
) -> Callable[Concatenate[Blocking, P], Iterator[T]]:
    """Make the blocking version of a resource's async generator."""

    def call(self: Blocking, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        source, end = method(self._resource, *args, **kwargs), object()

        async def next_value(waiter: Waiter) -> object:
            return await anext(source, end)

        while (value := run_sync(next_value)) is not end:
            yield value

    element = get_args(signature_of(method).return_annotation)[0]
    _describe_as(call, method, returns=Iterator[element])  # type: ignore[valid-type]
    return call


def _describe_as(call: Any, method: Any, *, returns: object) -> None:
    """Make `help` and `inspect` show the blocking method as it is called."""
    functools.update_wrapper(call, method)
    del call.__wrapped__  # Otherwise a step that wraps the method would treat it as a coroutine function.
    call.__qualname__ = method.__qualname__.removeprefix("Async")
    call.__annotations__ = {**method.__annotations__, "return": returns}
    call.__signature__ = signature_of(method).replace(return_annotation=returns)


@contextlib.contextmanager
def as_bad_request(prefix: str = "") -> Iterator[None]:
    """Turn a failed check of an argument into the client's `BadArgument`."""
    try:
        yield
    except (ValueError, EncodingError) as error:
        raise BadArgument(f"{prefix}{error}") from None


def checked_by(by: object) -> str | None:
    """Check the argument that says who made a decision."""
    if not isinstance(by, str | None):
        raise BadArgument(f"by must be text that names a person, not {by!r}.")
    return by


def check_choice(what: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise BadArgument(f"There is no {what} {value!r}. Use one of {', '.join(choices)}.")
