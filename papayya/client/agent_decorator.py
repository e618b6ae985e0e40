"""`@agent`, `@schedule` and `@trigger`, and what happens when such a function is called directly."""

import functools
import inspect
import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, Protocol, TypedDict, TypeVar, Unpack, overload

from papayya._fences import to_nanos
from papayya._ledger.limits.capacity import TenantLimits
from papayya._serialization import digests, identities
from papayya._util.introspection import is_async, name_of
from papayya._util.options import check_options
from papayya.client.item_factory import host_item
from papayya.durable import active_context
from papayya.durable._attempt.body_runner import run_body
from papayya.durable._outcomes.custom_checks import as_checks
from papayya.durable._outcomes.inspectors import Check
from papayya.durable._steps.waiter import Work, run_async, run_sync
from papayya.durable.active_context import Frame
from papayya.durable.agent_spec import AgentSpec, Trigger, spec_of
from papayya.durable.cron_schedule import Cron
from papayya.durable.item import Item
from papayya.durable.item_creation import check_agent_name, check_id
from papayya.durable.item_limits import Limits
from papayya.durable.types import DurableRunConfig
from papayya.errors import InputError

P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class AgentOptions(TypedDict, total=False):
    """The options of `agent`, whose docstring describes them."""

    model: str
    max_steps: int | None
    max_duration_seconds: float | None
    budget_usd: float | None
    pause_after_degraded: int | None
    checks: Sequence[Check] | None
    concurrency_per_key: int | None
    rate_limit: str | None
    agent_version: str | None
    require_named_approver: bool


class _TakesItem(Protocol[P, R_co]):
    def __call__(self, run: Item, *args: P.args, **kwargs: P.kwargs) -> R_co: ...


class _Decorator(Protocol):
    @overload
    def __call__(self, fn: _TakesItem[P, R], /) -> Callable[P, R]: ...
    @overload
    def __call__(self, fn: Callable[P, R], /) -> Callable[P, R]: ...


@overload
def agent(name: _TakesItem[P, R], **options: Unpack[AgentOptions]) -> Callable[P, R]: ...
@overload
def agent(name: Callable[P, R], **options: Unpack[AgentOptions]) -> Callable[P, R]: ...
@overload
def agent(name: str | None = None, **options: Unpack[AgentOptions]) -> _Decorator: ...
def agent(name: Any = None, **options: Unpack[AgentOptions]) -> Any:
    """Make a function an agent: each call of it is a durable item, and workers can run it by name.

    Use it bare, or with a name and options. The function may be sync or async. If its first parameter is
    called `run`, that parameter receives the `Item`, and callers leave it out.

    If the function is called while another item is active, it joins that item. Its own limits and checks
    then cover the steps of that call.

    Args:
        name: The agent's name. It defaults to the function's.
        model: A model's name, which is only recorded.
        max_steps: The most LLM steps that one item may make.
        max_duration_seconds: The longest that one item may run, not counting time parked or asleep.
        budget_usd: An item that has cost this many dollars pauses before its next step.
        pause_after_degraded: Pause an item after this many steps in a row that are not `ok`. The default
            is 3, and 0 turns this off.
        checks: Functions that map a step's result to `None` or a `CheckVerdict`.
        concurrency_per_key: The most items of one tenant in flight.
        rate_limit: The most starts for one tenant, as `"N/min"` or `"N/sec"`.
        agent_version: Recorded with each item. It defaults to `PAPAYYA_AGENT_VERSION`, then to git's short
            hash, and then to `"unknown"`.
        require_named_approver: Refuse any approval of the item's calls that does not say who made it.

    Raises:
        TypeError: An option is unknown, or the function is a generator.
        ValueError: The name or a limit is invalid.

    Example:
        @papayya.agent(budget_usd=0.50)
        def summarise(text: str) -> str:
            return ask(f"Summarise: {text}")
    """
    check_options("@agent", options, AgentOptions)
    limits = Limits(
        max_steps=options.get("max_steps"),
        max_duration_seconds=options.get("max_duration_seconds"),
        budget_nanos=to_nanos("budget_usd", options.get("budget_usd")),
        pause_after_degraded=options.get("pause_after_degraded"),
        checks=as_checks(options.get("checks")),
        require_named_approver=options.get("require_named_approver", False),
    )
    per_tenant = TenantLimits(concurrency=options.get("concurrency_per_key"), rate=options.get("rate_limit"))

    def decorate(fn: Callable[..., Any], name: str | None) -> Callable[..., Any]:
        if not callable(fn) or inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise TypeError(f"@agent takes a function that returns its result, not {fn!r}.")
        if name is None and (name := name_of(fn)) is None:
            raise ValueError('A lambda has no name, so its agent needs one: agent("name")(lambda ...).')
        check_agent_name(name)
        spec = AgentSpec(
            name=name,
            fn=fn,
            model=options.get("model", ""),
            limits=limits,
            tenant_limits=per_tenant,
            declared_version=options.get("agent_version"),
        )
        return _callable(spec)

    return decorate(name, None) if callable(name) else functools.partial(decorate, name=name)


def schedule(cron: str, *, timezone: str = "UTC") -> Callable[[F], F]:
    """Run an agent on a schedule, with no input. Put this above `@agent`.

    A worker that has the agent creates the Temporal Schedule when it starts.

    Args:
        cron: Minute, hour, day, month and weekday, such as `"30 6 * * MON"`.
        timezone: The time zone of that expression, such as `"Europe/Paris"`.

    Raises:
        ValueError: The expression or the time zone is invalid.
        TypeError: The function is no agent, or cannot be called without arguments.
    """
    when = Cron(cron, timezone)

    def decorate(fn: F) -> F:
        if (spec := spec_of(fn)) is None:
            raise TypeError("@schedule needs an agent. Put @papayya.agent directly beneath it.")
        try:
            spec.arguments(None, "input")
        except InputError:
            raise TypeError(
                f"@schedule runs agent {spec.name!r} with no input. Give its parameters defaults, "
                "or use client.schedules.create(input=...)."
            ) from None
        spec.schedules.append(when)
        return fn

    return decorate


def trigger(*, name: str, secret_env: str) -> Callable[[F], F]:
    """Start an agent from a webhook. Put this above `@agent`, or above an `Agent` class.

    `papayya serve` then submits an item for each signed event that is posted to `/triggers/<name>`.

    Args:
        name: The last part of the address: up to 100 ASCII letters, digits, `_`, `.` or `-`.
        secret_env: The name of the environment variable with the secret that events are signed with.

    Raises:
        ValueError: An argument is invalid, or the agent already has a trigger of this name.
        TypeError: What it decorates is no agent.
    """
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}", name)):
        raise ValueError(f"A trigger's name is up to 100 ASCII letters, digits, _, . or -, not {name!r}.")
    if not (isinstance(secret_env, str) and secret_env.isascii() and secret_env.isidentifier()):
        raise ValueError('secret_env takes the name of an environment variable, such as "ORDERS_SECRET".')

    def decorate(fn: F) -> F:
        if (spec := spec_of(fn)) is None:
            raise TypeError("@trigger needs an agent. Put @papayya.agent directly beneath it.")
        if any(each.name == name for each in spec.triggers):
            raise ValueError(f"Agent {spec.name!r} has two triggers called {name!r}. Rename one.")
        spec.triggers.append(Trigger(name, secret_env))
        return fn

    return decorate


def _callable(spec: AgentSpec) -> Callable[..., Any]:
    """Wrap the function so that a call joins the active item, or else runs as an item of its own."""

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        if frame := active_context.current():
            with _joining(spec, frame, _join_id(spec, frame, args, kwargs)):
                return await spec.body(frame.item, args, kwargs)()
        return await run_async(_direct_call(spec, args, kwargs))

    def call(*args: Any, **kwargs: Any) -> Any:
        if frame := active_context.current():
            return _call_within(spec, frame, args, kwargs)
        return run_sync(_direct_call(spec, args, kwargs))

    wrapper = functools.update_wrapper(call_async if is_async(spec.fn) else call, spec.fn)
    vars(wrapper).update(_papayya_agent=(spec, wrapper), __signature__=spec.signature)
    return wrapper


def _call_within(spec: AgentSpec, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    id = _join_id(spec, frame, args, kwargs)
    with _joining(spec, frame, id):
        result = spec.body(frame.item, args, kwargs)()

    async def finish() -> Any:  # A sync function may return a coroutine, which does the work.
        with _joining(spec, frame, id):
            return await result

    return finish() if inspect.iscoroutine(result) else result


def _joining(spec: AgentSpec, frame: Frame, id: str) -> AbstractContextManager[None]:
    if spec.tenant_limits != TenantLimits():
        warnings.warn(
            f"Agent {spec.name!r} was called inside another item, so it is no item of its own, and its "
            "concurrency_per_key and rate_limit do not apply. Set them on the outer agent.",
            stacklevel=1,
        )
    if spec.limits.require_named_approver:
        frame.attempt.override_limits(require_named_approver=True)
    return frame.attempt.nested_agent(id, spec.name, spec.limits)


def _join_id(spec: AgentSpec, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Give a nested call the same id in every attempt, so that a resume does not reset its budget."""
    if spec.limits == Limits():
        return ""
    given = digests.fingerprint(identities.describe([args, kwargs]), by_type=lambda part: "a" in part)
    label = f"agent {spec.name}"
    number = frame.attempt.number_call(frame.scope, label, given)
    return digests.digest([frame.scope.key, (label, given), number])[:16]


def _direct_call(spec: AgentSpec, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Work:
    """Make the item for a call from outside any item, and return the work that runs its body."""
    bound = spec.signature.bind(*args, **kwargs)
    bound.apply_defaults()
    named = {**bound.arguments, **kwargs}
    item_id = named.get("item_id")
    first = next(iter(args or bound.arguments.values()), None)
    if item_id is None and type(first) in (str, int):
        item_id = _as_item_id(str(first))
    config = DurableRunConfig(
        spec.name,
        item_id=item_id,
        partition_key=named.get("partition_key"),
        input_snapshot=dict(bound.arguments),
    )
    item = host_item(config, agent=spec, call_style="arguments")
    return functools.partial(run_body, item, spec.body(item, args, kwargs))


def _as_item_id(text: str) -> str | None:
    """Return the text if it can be an `item_id`. A whole prompt or a blank cannot."""
    try:
        check_id("item_id", text)
    except ValueError:
        return None
    return text
