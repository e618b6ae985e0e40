"""One call of `Agent.run`: finds its item, holds the conversation there, and says how it ended."""

import asyncio
import concurrent.futures
import dataclasses
import logging
import threading
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypedDict

from papayya import _runtime
from papayya._fences import to_nanos
from papayya._ledger.rows.approval_rows import Ruling
from papayya._redaction import active_policy
from papayya._util.options import refuse_unknown
from papayya._util.threads import in_thread, post, result_of, running_loop, shared_loop
from papayya.agents._json_data import storable
from papayya.agents._loop import trace_builder, turn_loop
from papayya.agents._loop.approval_wait import Decisions
from papayya.agents._loop.conversation import Conversation, Shared
from papayya.agents._loop.journal import Journal, key_for
from papayya.agents._run import item_source
from papayya.agents._run.record_groups import ROOT_GROUP, group_in
from papayya.agents._run.run_input import (
    ClassSpec,
    RunInput,
    checked_history,
    checked_message,
    checked_session,
    read_item_input,
)
from papayya.agents._run_context.context_types import ContextType
from papayya.agents._run_context.run_context import RunContext
from papayya.agents._setup import setting_checks
from papayya.agents.approvals import ApprovalPending
from papayya.agents.guardrails import results_from
from papayya.agents.hooks import Hooks, LoggingHooks, check_hooks
from papayya.agents.run_result import Run
from papayya.agents.run_state import RunState, Transcript
from papayya.agents.run_stream import Channel
from papayya.agents.subagents import reachable_agents, reachable_guardrails
from papayya.context._storage.database_sessions import is_in_configured_database
from papayya.durable import active_context
from papayya.durable._attempt.backend import Ending
from papayya.durable._attempt.body_runner import run_body
from papayya.durable._records import failures
from papayya.durable._steps.step_call import AfterFailure
from papayya.durable._steps.waiter import Waiter, run_async
from papayya.durable.agent_spec import AgentSpec
from papayya.durable.item import Item
from papayya.durable.item_limits import Limits
from papayya.durable.types import DurableRunConfig
from papayya.errors import (
    DuplicateToolCallError,
    ItemBusy,
    ItemCancelled,
    PapayyaAPIError,
    RunaError,
    StepLimitExceeded,
    UserError,
    message_of,
)
from papayya.models.interface import Usage, counts_of, usage_of, usage_since
from papayya.models.providers import name_of
from papayya.tracing.spans import Span, Trace

if TYPE_CHECKING:
    from papayya.agents.agent import Agent

logger = logging.getLogger("papayya")

_CANCEL_SECONDS = 10
_CANCELLED = Ending(status="cancelled", reason="cancelled by its caller")


class RunOptions(TypedDict, total=False):
    user_id: str | None
    """Whose memories it uses, if its session does not say. `RunContext.user_id` holds it."""
    run_id: str | None
    """The item's id. Calling again with it continues that run, or returns its result."""
    item_id: str | None
    """Your own key for the item."""
    partition_key: str | None
    """The item's tenant."""


def spec_for(agent: "Agent") -> AgentSpec:
    """The agent as hosts know it. Each item gets a new instance of its class."""

    async def body(input: Any = None) -> Any:
        frame = active_context.current()
        assert frame is not None and frame.item is not None
        setting_checks.refresh(fresh := type(agent)())
        start = read_item_input(
            input, ContextType(fresh, has_begun=ROOT_GROUP in frame.attempt.history.groups)
        )
        return storable(await turn_loop.hold(_new_conversation(fresh, start, frame.item, ROOT_GROUP)))

    setting_checks.refresh(agent)
    model = agent.model if isinstance(agent.model, str) else name_of(agent.model)
    limits = Limits(budget_nanos=to_nanos("budget_usd", agent.budget_usd))
    return ClassSpec(
        context_type=ContextType(agent),
        name=agent.name,
        fn=body,
        model=model,
        limits=limits,
        agent_class=type(agent),
        subagents=[each.name for each in reachable_agents(agent)][1:],
    )


def _new_conversation(
    agent: "Agent",
    start: RunInput,
    item: Item,
    group: str,
    *,
    hooks: Hooks[Any] | None = None,
    known: int = 0,
    channel: Channel | None = None,
    blocked: int | None = None,
    is_unattended: bool = False,
) -> Conversation:
    run_context = RunContext(start.context, start.user_id)
    journal = Journal(item, group, run_context, known)
    shared = Shared(
        journal,
        run_context,
        hooks or LoggingHooks(),
        Decisions(journal, blocked, is_unattended),
        _runtime.current().services.model,
        is_unattended,
    )
    items = [*start.history, {"role": "user", "content": start.message}]
    return Conversation(shared, agent, items, group, channel=channel, session=start.session)


class Running:
    """Constructing it checks the call. `begin` and `finish` make it."""

    def __init__(
        self,
        agent: "Agent",
        message: Any,
        context: Any,
        hooks: Hooks[Any] | None,
        session: Any,
        options: RunOptions,
        *,
        is_unattended: bool = False,
    ) -> None:
        """With `is_unattended`, as in an evaluation, a pause parks nothing and no memory is added."""
        refuse_unknown("Agent.run", options, RunOptions)
        check_hooks(hooks, "Agent.run")
        setting_checks.refresh(agent)
        self._agent, self._hooks, self._options = agent, hooks, options
        self._state = state = message if isinstance(message, RunState) else None
        if state is None:
            if not isinstance(user_id := options.get("user_id"), str | None):
                raise UserError(f"user_id must be a string or None, not {user_id!r}. Pass str(user_id).")
            session = checked_session(session, user_id)
            user_id = getattr(session, "user_id", None) if user_id is None else user_id
            self._start = RunInput(checked_message(message), [], context, user_id, session)
        elif context is not None or options.get("run_id") not in (None, state.run_id):
            raise UserError("A RunState brings its own context and run_id. Leave those out when you resume.")
        else:
            state._check_starter(agent)
            state._type_context(agent)
            self._start = state._start_on(session)
        self._is_unattended = is_unattended
        self._conversation: Conversation | None = None
        self._usage = Usage()
        self.error: Exception | None = None
        self._blocked: int | None = None

    def begin(self) -> None:
        """In the caller's own thread: claim the agent, and choose the item."""
        agent, options, state = self._agent, self._options, self._state
        with agent._lock:
            is_free = self._start.session is not None or not agent._in_flight
            agent._in_flight |= {self} if is_free else set()
        if not is_free:
            raise UserError(
                f"This {type(agent).__name__} already has a run in flight, and they would share its history. "
                f"Give each run a session, or an instance of its own: {type(agent).__name__}().run(...)."
            )
        try:
            if state is None and self._start.session is None:
                self._start = dataclasses.replace(self._start, history=checked_history(agent.history))
            run_id, frame = state.run_id if state else options.get("run_id"), active_context.current()
            self._has_id = run_id is not None
            self._joins = state is None and frame is not None and run_id in (None, frame.attempt.id)
            if frame is not None and frame.item is not None and self._joins:
                self._item, self._scope = frame.item, frame.scope
                self._group = group_in(frame, agent, self._start, options.get("item_id"))
            else:
                self._item, self._group = self._own_item(run_id), ROOT_GROUP
        except BaseException:
            self.disown()
            raise

    def disown(self) -> None:
        """Free the agent for another run. Nothing that this one still does will touch it."""
        self._agent._in_flight.discard(self)

    async def finish(self, channel: Channel | None = None) -> Run:
        output, error = None, None
        try:
            try:
                output = await (self._in_item(channel) if self._joins else self._as_item(channel))
            except (RunaError, ApprovalPending, ItemCancelled, StepLimitExceeded) as raised:
                is_own = isinstance(raised, ApprovalPending) and self._item._attempt.ending is None
                if self._joins and not (isinstance(raised, RunaError) or is_own):
                    raise
                error = self.error = raised
                if self._joins:
                    self._keep_blame(raised)
            finally:
                self._usage = self._count()
            if error is None:
                self._remember()
            return self._result(output, error, self._usage)
        finally:
            self.disown()

    def held_by(self, fence: Exception) -> Run:
        """For a caller that cannot raise: the run as paused by the fence that `finish` raised."""
        return dataclasses.replace(self._result(None, fence, self._usage), status="paused")

    def finish_sync(self) -> Run:
        """On a loop that lasts, so that clients which are bound to one keep working from run to run."""
        loop, self._blocked = shared_loop("papayya-runs").loop, threading.get_ident()
        if running_loop() is loop:  # Waiting here would block the very loop that is to do the work.
            return in_thread(lambda: asyncio.run(self.finish()), name="papayya-run").result()
        ended: concurrent.futures.Future[Run] = concurrent.futures.Future()
        tasks: list[asyncio.Task[None]] = []

        async def work() -> None:
            try:
                ended.set_result(await self.finish())
            except BaseException as error:
                ended.set_exception(error)

        loop.call_soon_threadsafe(lambda: tasks.append(loop.create_task(work())))  # In this thread's context.
        try:
            concurrent.futures.wait([ended])
        except BaseException:
            post(loop, lambda: tasks[0].cancel())
            concurrent.futures.wait([ended], _CANCEL_SECONDS)
            self.disown()
            raise
        return ended.result()

    def _keep_blame(self, error: Exception) -> None:
        """If the body now fails with an error of its own, starting it again must not meet the same reply."""
        attempt = self._item._attempt
        with attempt.lock:
            for name in failures.blamed_steps(error, attempt.id):
                self._scope.failures.setdefault(name, AfterFailure.NOTHING)

    def _own_item(self, run_id: str | None) -> Item:
        agent, start, options = self._agent, self._start, self._options
        config = DurableRunConfig(
            agent.name,
            run_id=run_id,
            item_id=options.get("item_id"),
            partition_key=options.get("partition_key"),
            input_snapshot=start.as_input,
        )
        self._hosting = item_source.current()
        # A worker would have neither a session of the user's own, nor this task's `observe` policy.
        is_live = (
            self._hooks is not None
            or active_policy.overrides.get()
            or not (start.session is None or is_in_configured_database(start.session))
        )
        for_workers = not is_live and agent._is_as_declared()
        item = self._hosting.item(config, spec_for(agent), start.identity, for_workers=for_workers)
        item._attempt.resuming = [each.call_id for each in self._state.pending] if self._state else []
        return item

    async def _in_item(self, channel: Channel | None) -> Any:
        attempt = self._item._attempt
        await attempt.open(Waiter(is_async=True))
        if attempt.limits.budget_nanos is None and (budget := self._agent.budget_usd) is not None:
            attempt.limits = dataclasses.replace(attempt.limits, budget_nanos=to_nanos("budget_usd", budget))
        known = self._state._known if self._state else 0
        self._conversation = _new_conversation(
            self._agent,
            self._start,
            self._item,
            self._group,
            hooks=self._hooks,
            known=known,
            channel=channel,
            blocked=self._blocked,
            is_unattended=self._is_unattended,
        )
        if not self._joins:
            return await turn_loop.hold(self._conversation)
        own = Limits(budget_nanos=to_nanos("budget_usd", self._agent.budget_usd))
        async with self._conversation.journal.within_item(self._agent.name, own):
            return await turn_loop.hold(self._conversation)

    async def _as_item(self, channel: Channel | None) -> Any:
        attempt, output = self._item._attempt, None

        async def body() -> Any:
            nonlocal output
            await self._send(self._state._rulings.values() if self._state else ())
            output = await self._in_item(channel)
            return storable(output)

        # With no id in its caller's hands, nobody could ever continue it.
        ending = _CANCELLED if channel is not None or not self._has_id else None
        try:
            await run_async(lambda waiter: run_body(self._item, body, waiter, if_cancelled=ending))
        except asyncio.CancelledError:
            if (
                channel is not None and attempt.ending is not None
            ):  # Closing a stream waits for its run to end.
                await result_of(attempt.released)
            raise
        except ItemBusy:
            if self._state is None or not self._state.pending or self._conversation is not None:
                raise
            raise DuplicateToolCallError(
                self._state.pending[0].call_id, self._state.pending[0].name
            ) from None
        return output

    async def _send(self, rulings: Iterable[Ruling]) -> None:
        # A decision for always covers the tool's other open calls, so single rejections go before it.
        for ruling in sorted(rulings, key=lambda each: (each.approve or each.always, not each.always)):
            try:
                await self._hosting.decide(self._item.id, ruling)
            except PapayyaAPIError as error:
                logger.warning("A decision had no effect. %s", error.message)

    def _count(self) -> Usage:
        """This call's usage. The agent's total gets each token once, however often its run is driven."""
        agent, key = self._agent, (self._item.id, self._group)
        before = self._state.run_context.usage if self._state else Usage()
        total = self._conversation.journal.usage if self._conversation else before
        usage = usage_since(total, before)
        with agent._lock:
            if self not in agent._in_flight:
                return usage
            agent.last_usage = usage
            if self._conversation is not None:
                agent.usage.add(usage_since(total, agent._counted.get(key, before)))
                _keep(agent._counted, key, usage_of(counts_of(total)))
        return usage

    def _remember(self) -> None:
        agent, key = self._agent, (self._item.id, self._group)
        assert self._conversation is not None
        conversation, is_new = self._conversation, key not in agent._remembered or not agent.history
        if self in agent._in_flight and conversation.session is None and is_new:
            earlier = agent.history or (self._start.history if self._state else [])
            is_compacted = conversation.compacted is not None and earlier == self._start.history
            agent.history = (
                list(conversation.compacted or ())
                if is_compacted
                else [*earlier, *conversation.items[conversation.start :]]
            )
            _keep(agent._remembered, key, None)

    def _result(self, output: Any, error: Exception | None, usage: Usage) -> Run:
        conversation, is_paused = self._conversation, isinstance(error, ApprovalPending)
        entries = conversation.journal.entries if conversation else []
        message = None if error is None or is_paused else message_of(error)
        run = Run(
            output,
            self._trace(message),
            usage,
            "paused" if is_paused else "completed" if error is None else "error",
            message,
            guardrail_results=results_from(
                trace_builder.verdicts_of(entries), reachable_guardrails(self._agent)
            ),
            run_id=self._item.id,
            tool_calls=trace_builder.tool_calls_of(entries),
        )
        if isinstance(error, ApprovalPending) and conversation is not None:
            run.interruptions = list(error.interruptions)
            run._state = RunState(
                run_id=run.run_id,
                agent=conversation.agent,
                pending=list(error.interruptions),
                transcript=Transcript(list(conversation.items), conversation.start),
                ready_results=conversation.ready,
                run_context=conversation.shared.context,
                trace=run.trace,
                guardrail_results=run.guardrail_results.snapshot(),
                _starter=self._agent.name,
                _known=len(entries),
                _session_id=self._start.session_id,
                _session_is_configured=is_in_configured_database(self._start.session),
            )
        return run

    def _trace(self, error: str | None) -> Trace:
        if self._conversation is not None and self._conversation.trace is not None:
            return self._conversation.trace
        # It was refused before it began, so the run's own trace is none of its business.
        id, agent, now = trace_builder.trace_id(self._item.id, self._group), self._agent, time.time()
        span = Span(
            key_for(self._group, "agent"), id, None, agent.name, "agent", now, now, "error", error=error
        )
        return Trace(
            id, type(agent).__name__, now, now, self._start.session_id, [span], {"run_id": self._item.id}
        )


def _keep(recent: dict[Any, Any], key: object, value: object) -> None:
    recent[key] = value
    if len(recent) > 1000:
        del recent[next(iter(recent))]
