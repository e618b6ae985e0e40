"""Has a person approve a call of a plain step before it runs."""

import inspect
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import pydantic
import pydantic_core

from papayya._fences import Fence
from papayya._ledger.commands import waits
from papayya._ledger.rows.approval_rows import STEPS, Approval, waiting_reason
from papayya._serialization import digests, previews, values
from papayya._serialization.framework_objects import is_context
from papayya._statuses import ApprovalVerdict
from papayya._util.introspection import hints_of, is_async, name_of, signature_of
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._attempt.open_waits import OpenWait
from papayya.durable._records.call_notes import call_notes
from papayya.durable._steps.step_call import Call, Step
from papayya.durable._steps.waiter import Waiter
from papayya.durable._waits.parking import wait_until
from papayya.errors import ApprovalRejected, CannotWait, EncodingError

Binder = Callable[[Callable[..., Any]], Callable[[], Any]]
"""Gives a step's function, or a fallback, the arguments that it is to run with."""


def checked_rule(step: Step) -> bool | Callable[..., Any]:
    """Check a step's `needs_approval`, and return it without any `@approval` around it."""
    rule: bool | Callable[..., Any] = getattr(step.needs_approval, "_func", step.needs_approval)
    if not (isinstance(rule, bool) or callable(rule)):
        raise TypeError(
            f"Step {step.label!r}: needs_approval takes True, False, or a function of its arguments."
        )
    if (timeout := step.approval_timeout) is not None and not (rule and timeout > 0):
        raise ValueError(f"Step {step.label!r}: approval_timeout takes seconds above 0, with needs_approval.")
    if rule and step.signature is None:
        raise TypeError(f"Step {step.label!r} has no signature to show for approval. Wrap it in a function.")
    if callable(rule) and step.signature is not None:
        if is_async(rule) and not step.wraps_async:
            raise TypeError(f"Step {step.label!r} is sync, so the function in needs_approval must be too.")
        parameters = signature_of(rule).parameters.values()
        needed = [p.name for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD]
        if missing := [name for name in needed if name not in step.signature.parameters]:
            raise TypeError(
                f"The approval predicate {name_of(rule) or '<lambda>'} asks for {missing[0]!r}, which step "
                f"{step.label!r} does not take. Use any of: {', '.join(step.signature.parameters)}."
            )
    return rule


@dataclass
class StepArguments:
    """The arguments of one call of a step that may need approval."""

    step: Step
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __post_init__(self) -> None:
        assert self.step.signature is not None
        self._fn, args, kwargs = self.step.fn, self.args, self.kwargs
        if isinstance(fn := self._fn, partial):
            self._fn, args, kwargs = fn.func, (*fn.args, *args), {**fn.keywords, **kwargs}
        self._bound = self.step.signature.bind(*args, **kwargs)
        self._bound.apply_defaults()

    async def need_approval(self) -> bool:
        if isinstance(rule := self.step.needs_approval, bool):
            return rule
        parameters = signature_of(rule).parameters
        takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        answer = rule(**{n: v for n, v in self._bound.arguments.items() if takes_all or n in parameters})
        return bool(await answer if inspect.isawaitable(answer) else answer)

    def editable(self) -> dict[str, Any]:
        """The arguments that JSON can hold. A client or a framework's context is neither shown nor edited."""
        found = {}
        for name, value in self._bound.arguments.items():
            try:
                if not is_context(value):
                    values.encode(value)  # It refuses a generator or a file, which Pydantic would use up.
                    found[name] = json.loads(pydantic_core.to_json(value, inf_nan_mode="strings"))
            except (ValueError, EncodingError):
                continue
        return found

    def model(self) -> type[pydantic.BaseModel]:
        """What an edit must fit. Fields have aliases, as Pydantic reserves some names."""
        hints, fields = hints_of(self._fn), dict[str, Any]()
        for number, name in enumerate(self.editable()):
            is_plain = self._bound.signature.parameters[name].kind.name[:4] != "VAR_"
            fields[f"field_{number}"] = (
                _usable(hints.get(name, Any) if is_plain else Any),
                pydantic.Field(alias=name),
            )
        return pydantic.create_model("Arguments", __config__=pydantic.ConfigDict(extra="forbid"), **fields)

    def edited(self, edit: str) -> Binder:
        """Return what binds a function to the edited arguments. Raises `pydantic.ValidationError`."""
        given, before, bound = self.model().model_validate_json(edit), self.editable(), self._bound
        # An argument that the person left alone stays the very object that the caller gave.
        changed = {
            name for name, value in json.loads(edit).items() if json.dumps(value) != json.dumps(before[name])
        }
        fields = type(given).model_fields.items()
        new = {str(field.alias): getattr(given, name) for name, field in fields if field.alias in changed}
        bound = inspect.BoundArguments(bound.signature, {**bound.arguments, **new})
        # A fallback has defaults of its own, so it gets only what the caller gave and the person changed.
        sparse = signature_of(self.step.fn).bind_partial(*self.args, **self.kwargs)
        sparse.arguments.update(new)

        def bind(fn: Callable[..., Any]) -> Callable[[], Any]:
            if fn is self.step.fn:
                return partial(self._fn, *bound.args, **bound.kwargs)
            return partial(fn, *sparse.args, **sparse.kwargs)

        return bind

    def unchanged(self, fn: Callable[..., Any]) -> Callable[[], Any]:
        return partial(fn, *self.args, **self.kwargs)


def _usable(hint: Any) -> Any:
    try:
        pydantic.TypeAdapter(hint).json_schema()
    except pydantic.PydanticUserError:
        return Any
    return hint


async def refuse_outside_item(given: StepArguments, waiter: Waiter) -> None:
    """Raise if a call with no active item needs approval, since it would otherwise run without."""
    if await given.need_approval():
        raise CannotWait(
            f"Step {given.step.label!r} needs approval, which only an item can ask for. Call it in an @agent "
            "function. In a thread, pass the item on with contextvars.copy_context().run."
        )


async def approved(attempt: ItemAttempt, call: Call, given: StepArguments, waiter: Waiter) -> Binder:
    """Wait for any approval that the call needs, and return what binds a function to its arguments.

    The request's id comes from the call's key, so each attempt finds the same decision.
    Raises `ApprovalRejected`.
    """
    step = given.step
    link, needs_approval = attempt.backend.link, await given.need_approval()
    if link is None and needs_approval:
        raise CannotWait(
            f"Step {step.label!r} needs approval, and nobody can answer an item on a checkpoint store. "
            "Leave out store= to run it on Temporal."
        )
    # Once a person has been asked, their decision counts, whatever the rule says after a restart.
    if link is None or not (needs_approval or link.row.epoch > 1):
        return given.unchanged
    shown = given.editable()
    call_id = f"step_{digests.digest([call.key, call.generation, sorted(shown)])[:16]}"
    request = Approval(
        call_id=call_id,
        agent_run=STEPS,
        agent=attempt.checkpoint.agent,
        tool=step.label,
        arguments=json.dumps(shown),
        preview=json.dumps(previews.preview(values.encode_lossy(shown), "input")),
        parameters=json.dumps(given.model().model_json_schema()),
        expires_at=step.approval_timeout and time.time() + step.approval_timeout,
        needs_name=attempt.limits.require_named_approver,
    )
    wait = OpenWait(
        reason=waiting_reason([request]), scope=call.scope, call=call, id=call_id, fence=Fence.APPROVAL
    )

    if call.recorded is not None and call_notes(call.recorded).error:  # If it expired then, ask again.
        await waiter.result(link.write(waits.forget, call_id))

    async def look_up() -> Binder | None:
        if (
            found := await waiter.result(link.write(waits.check_approval, request, asks=needs_approval))
        ) is None:
            return given.unchanged
        wait.deadline = found.expires_at
        if found.verdict is None:
            return None
        bind: Binder = given.unchanged
        problem = None
        try:
            # With a key, a resumed call may have other arguments than those that the person saw.
            seen = found.edit or (None if step.key is None else found.arguments)
            if found.verdict == ApprovalVerdict.APPROVED and seen is not None:
                bind = given.edited(seen)
        except pydantic.ValidationError as error:
            problem = "; ".join(
                f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:5]
            )
        if not found.taken:
            await waiter.result(attempt.backend.apply_decision(call_id, problem))
        elif problem is not None:
            raise ApprovalRejected(f"The edited arguments no longer fit step {step.label!r} ({problem}).")
        if found.verdict == ApprovalVerdict.EXPIRED:
            raise ApprovalRejected(f"Nobody approved this call in time, so {step.label} did not run.")
        if found.verdict == ApprovalVerdict.REJECTED:
            raise ApprovalRejected(
                found.message or f"A person rejected this call, so {step.label} did not run."
            )
        return None if problem else bind

    return await wait_until(attempt, wait, look_up, waiter)
