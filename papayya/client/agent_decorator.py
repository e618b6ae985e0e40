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
from papayya._util.options import refuse_unknown
from papayya.client.item_factory import host_item
from papayya.durable import active_context
from papayya.durable._attempt import nested_agents
from papayya.durable._attempt.body_runner import run_body
from papayya.durable._outcomes.custom_checks import Check, as_checks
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
    model: str
    """Descriptive only."""
    max_steps: int | None
    """The most LLM steps that one item may make."""
    max_duration_seconds: float | None
    """The longest that one item may run, not counting time parked or asleep."""
    budget_usd: float | None
    """An item that has cost this much pauses before its next step."""
    pause_after_degraded: int | None
    """How many steps in a row that are not `ok` pause an item: 3 by default, and 0 for no such limit."""
    checks: Sequence[Check] | None
    """Each maps a step's result to `None` or a `CheckVerdict`."""
    concurrency_per_key: int | None
    """The most items of one tenant in flight."""
    rate_limit: str | None
    """The most starts for one tenant, as `"N/min"` or `"N/sec"`."""
    agent_version: str | None
    """Defaults to `PAPAYYA_AGENT_VERSION`, else git's short hash, else `"unknown"`."""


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
    """Make a function an agent: each call of it is an item, and workers can run it by name.

    Use it bare, or with a name and options. A first parameter called `run` receives the `Item`.
    Called while another item is active, the function joins that item, and its limits and checks then
    cover the steps of that call.
    """
    refuse_unknown("@agent", options, AgentOptions)
    limits = Limits(
        max_steps=options.get("max_steps"),
        max_duration_seconds=options.get("max_duration_seconds"),
        budget_nanos=to_nanos("budget_usd", options.get("budget_usd")),
        pause_after_degraded=options.get("pause_after_degraded"),
        checks=as_checks(options.get("checks")),
    )
    per_tenant = TenantLimits(concurrency=options.get("concurrency_per_key"), rate=options.get("rate_limit"))

    def decorate(fn: Callable[..., Any], name: str | None) -> Callable[..., Any]:
        if not callable(fn) or inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise TypeError(f"@agent takes a function that returns its result, not {fn!r}.")
        if name is None and (name := name_of(fn)) is None:
            raise ValueError('A lambda has no name, so its agent needs one: agent("name")(lambda ...).')
        check_agent_name(name)
        model, version = options.get("model", ""), options.get("agent_version")
        return _callable(
            AgentSpec(
                name=name,
                fn=fn,
                model=model,
                limits=limits,
                tenant_limits=per_tenant,
                declared_version=version,
            )
        )

    return decorate(name, None) if callable(name) else functools.partial(decorate, name=name)


def schedule(cron: str, *, timezone: str = "UTC") -> Callable[[F], F]:
    """Above `@agent`: a worker that has the agent keeps a Temporal Schedule, which runs it with no input."""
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
    """Above `@agent` or an `Agent`: `papayya serve` submits an item for each event at `/triggers/<name>`.

    A delivery must be signed with the secret in the environment variable `secret_env`.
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
    return nested_agents.joined(frame.attempt, id, spec.name, spec.limits)


def _join_id(spec: AgentSpec, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Identifies the call in every drive, so that a resume does not start its budget afresh."""
    if spec.limits == Limits():
        return ""
    given = digests.fingerprint(identities.describe([args, kwargs]), by_type=lambda part: "a" in part)
    with frame.attempt.lock:
        frame.scope.counts[traits := (f"agent {spec.name}", given)] += 1
        return digests.digest([frame.scope.key, traits, frame.scope.counts[traits]])[:16]


def _direct_call(spec: AgentSpec, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Work:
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
    """A first argument that is a whole prompt, or blank, is no key."""
    try:
        check_id("item_id", text)
    except ValueError:
        return None
    return text
