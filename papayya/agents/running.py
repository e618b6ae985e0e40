"""One call of `Agent.run`: finds its item, holds the conversation there, and says how it ended."""

import asyncio
import concurrent.futures
import dataclasses
import logging
import threading
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypedDict

from papayya.agents import hosting, settings, spans, turns
from papayya.agents.approvals import ApprovalPending
from papayya.agents.contexts import RunContext
from papayya.agents.conversations import Conversation, Shared
from papayya.agents.decisions import Decisions
from papayya.agents.groups import OWN, group_in
from papayya.agents.guardrails import results_from
from papayya.agents.hooks import Hooks, LoggingHooks, check_hooks
from papayya.agents.journal import Journal, key_for
from papayya.agents.results import Run
from papayya.agents.starts import Start, checked_history, checked_message, start_from
from papayya.agents.states import RunState, Transcript
from papayya.agents.streams import Channel
from papayya.agents.subagents import agents_from, guardrails_from
from papayya.agents.tools import storable
from papayya.db.approvals import Ruling
from papayya.durable import context, failures, previews
from papayya.durable.agents import AgentSpec
from papayya.durable.calls import Passing
from papayya.durable.drive import Limits
from papayya.durable.endings import run_body
from papayya.durable.gate import Ending
from papayya.durable.item import Item
from papayya.durable.types import DurableRunConfig
from papayya.durable.waiting import Waiter, run_async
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
from papayya.fences import to_nanos
from papayya.models.providers import name_of
from papayya.models.types import Usage, counts_of, usage_of, usage_since
from papayya.options import refuse_unknown
from papayya.threads import in_thread, post, running_loop, shared_loop
from papayya.tracing.traces import Span, Trace

if TYPE_CHECKING:
    from papayya.agents.agent import Agent

logger = logging.getLogger("papayya")

_CANCEL_SECONDS = 10


class RunOptions(TypedDict, total=False):
    user_id: str | None
    """What `RunContext.user_id` holds."""
    run_id: str | None
    """The item's id. Calling again with it continues that run, or returns its result."""
    item_id: str | None
    """Your own key for the item."""
    partition_key: str | None
    """The item's tenant."""


def spec_for(agent: "Agent") -> AgentSpec:
    """The agent as hosts know it. Each item gets a new instance of its class."""

    async def body(input: Any = None) -> Any:
        frame = context.current()
        assert frame is not None and frame.item is not None
        settings.refresh(fresh := type(agent)())
        return storable(await turns.hold(_converse(fresh, start_from(input), frame.item, OWN)))

    settings.refresh(agent)
    model = agent.model if isinstance(agent.model, str) else name_of(agent.model)
    limits = Limits(budget_nanos=to_nanos("budget_usd", agent.budget_usd))
    return AgentSpec(
        name=agent.name,
        fn=body,
        model=model,
        limits=limits,
        agent_class=type(agent),
        subagents=[each.name for each in agents_from(agent)][1:],
    )


def _converse(
    agent: "Agent",
    start: Start,
    item: Item,
    group: str,
    *,
    hooks: Hooks[Any] | None = None,
    known: int = 0,
    channel: Channel | None = None,
    blocked: int | None = None,
) -> Conversation:
    run_context = RunContext(start.context, start.user_id)
    journal = Journal(item, group, run_context, known)
    shared = Shared(
        journal, run_context, hooks or LoggingHooks(), Decisions(journal, blocked), hosting.stand_in_model()
    )
    return Conversation(shared, agent, start.items, group, channel=channel)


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
    ) -> None:
        refuse_unknown("Agent.run", options, RunOptions)
        check_hooks(hooks, "Agent.run")
        settings.refresh(agent)
        if session is not None:
            raise UserError(
                "This version of papayya has no sessions. Leave out session=, and use agent.history."
            )
        self._agent, self._hooks, self._options = agent, hooks, options
        self._state = state = message if isinstance(message, RunState) else None
        if state is None:
            self._start = Start(checked_message(message), [], context, options.get("user_id"))
        elif context is not None or options.get("run_id") not in (None, state.run_id):
            raise UserError("A RunState brings its own context and run_id. Leave those out when you resume.")
        else:
            state._check_starter(agent)
            items, at, paused = state.transcript.items, state.transcript.start, state.run_context
            self._start = Start(
                items[at]["content"], checked_history(items[:at]), paused.context, paused.user_id
            )
        self._conversation: Conversation | None = None
        self._started = time.time()
        self._blocked: int | None = None

    def begin(self) -> None:
        """In the caller's own thread: claim the agent, and choose the item."""
        agent, options, state = self._agent, self._options, self._state
        if agent._in_flight.setdefault("run", self) is not self:
            raise UserError(
                f"This {type(agent).__name__} already has a run in flight, and they would share its history. "
                f"Give each run an instance of its own: {type(agent).__name__}().run(...)."
            )
        try:
            if state is None:
                self._start = dataclasses.replace(self._start, history=checked_history(agent.history))
            run_id, frame = state.run_id if state else options.get("run_id"), context.current()
            self._has_id = run_id is not None
            self._joins = state is None and frame is not None and run_id in (None, frame.drive.id)
            if frame is not None and frame.item is not None and self._joins:
                self._item, self._scope = frame.item, frame.scope
                self._group = group_in(frame, agent, self._start, options.get("item_id"))
            else:
                self._item, self._group = self._own_item(run_id), OWN
        except BaseException:
            self.disown()
            raise

    def disown(self) -> None:
        """Free the agent for another run. Nothing that this one still does will touch it."""
        if self._agent._in_flight.get("run") is self:
            del self._agent._in_flight["run"]

    async def finish(self, channel: Channel | None = None) -> Run:
        output, error = None, None
        try:
            try:
                output = await (self._in_item(channel) if self._joins else self._as_item(channel))
            except (RunaError, ApprovalPending, ItemCancelled, StepLimitExceeded) as raised:
                if self._joins and not isinstance(raised, RunaError):
                    raise
                error = raised
                if self._joins:
                    self._keep_blame(raised)
            finally:
                usage = self._count()
            if error is None:
                self._remember()
            return self._result(output, error, usage)
        finally:
            self.disown()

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
        drive = self._item._drive
        with drive.lock:
            for name in failures.blamed_steps(error, drive.id):
                self._scope.failures.setdefault(name, Passing.NOTHING)

    def _own_item(self, run_id: str | None) -> Item:
        agent, start, options = self._agent, self._start, self._options
        config = DurableRunConfig(
            agent.name,
            run_id=run_id,
            item_id=options.get("item_id"),
            partition_key=options.get("partition_key"),
            input_snapshot=start.as_input,
        )
        self._hosting = hosting.current()
        for_workers = self._hooks is None and agent._is_as_declared()
        item = self._hosting.item(config, spec_for(agent), start.identity, for_workers=for_workers)
        item._drive.resuming = [each.call_id for each in self._state.pending] if self._state else []
        return item

    async def _in_item(self, channel: Channel | None) -> Any:
        drive = self._item._drive
        await drive.open(Waiter(is_async=True))
        if drive.limits.budget_nanos is None and (budget := self._agent.budget_usd) is not None:
            drive.limits = dataclasses.replace(drive.limits, budget_nanos=to_nanos("budget_usd", budget))
        known = self._state._known if self._state else 0
        self._conversation = _converse(
            self._agent,
            self._start,
            self._item,
            self._group,
            hooks=self._hooks,
            known=known,
            channel=channel,
            blocked=self._blocked,
        )
        return await turns.hold(self._conversation)

    async def _as_item(self, channel: Channel | None) -> Any:
        drive, output = self._item._drive, None

        async def body() -> Any:
            nonlocal output
            try:
                await self._send(self._state._rulings.values() if self._state else ())
                output = await self._in_item(channel)
            except asyncio.CancelledError:
                # With no id in its caller's hands, nobody could ever continue it.
                if drive.ending is None and (channel is not None or not self._has_id):
                    drive.stop(Ending(status="cancelled", reason="cancelled by its caller"))
                raise
            return storable(output)

        try:
            await run_async(lambda waiter: run_body(self._item, body, waiter))
        except ItemBusy:
            if self._state is None or self._conversation is not None:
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
        if agent._in_flight.get("run") is self:
            agent.last_usage = usage
            if self._conversation is not None:
                agent.usage.add(usage_since(total, agent._counted.get(key, before)))
                _keep(agent._counted, key, usage_of(counts_of(total)))
        return usage

    def _remember(self) -> None:
        agent, key = self._agent, (self._item.id, self._group)
        assert self._conversation is not None
        if agent._in_flight.get("run") is self and (key not in agent._remembered or not agent.history):
            new = self._conversation.items[len(self._start.history) :]
            agent.history = [*(agent.history or (self._start.history if self._state else ())), *new]
            _keep(agent._remembered, key, None)

    def _result(self, output: Any, error: Exception | None, usage: Usage) -> Run:
        conversation, is_paused = self._conversation, isinstance(error, ApprovalPending)
        entries = conversation.journal.entries if conversation else []
        message = None if error is None or is_paused else message_of(error)
        run = Run(
            output,
            self._trace(output, message),
            usage,
            "paused" if is_paused else "completed" if error is None else "error",
            message,
            guardrail_results=results_from(spans.verdicts_of(entries), guardrails_from(self._agent)),
            run_id=self._item.id,
            tool_calls=spans.tool_calls_of(entries),
        )
        if isinstance(error, ApprovalPending) and conversation is not None:
            run.interruptions = list(error.interruptions)
            run._state = RunState(
                run_id=run.run_id,
                agent=conversation.agent,
                pending=list(error.interruptions),
                transcript=Transcript(list(conversation.items), len(self._start.history)),
                ready_results=conversation.ready,
                run_context=conversation.shared.context,
                trace=run.trace,
                guardrail_results=run.guardrail_results.snapshot(),
                _starter=self._agent.name,
                _known=len(entries),
            )
        return run

    def _trace(self, output: Any, error: str | None) -> Trace:
        agent, conversation, now = self._agent, self._conversation, time.time()
        id = previews.digest([self._item.id, self._group])
        found = {span.id: span for span in spans.spans_of(conversation.journal, id)} if conversation else {}
        first, last = key_for(self._group, "agent"), conversation.place[-1][0] if conversation else None
        for span_id, name in ((first, agent.name), (last, conversation and conversation.agent.name)):
            if span_id and name:
                found.setdefault(span_id, Span(span_id, id, None, name, "agent", self._started, now))
        found[first].input = self._start.message
        found[first].start_time = min(found[first].start_time, self._started)
        ending = found[last or first]
        ending.output, ending.end_time = output, now
        spans.mark_failed(ending, error)
        ordered = sorted(found.values(), key=lambda span: span.start_time)
        return Trace(
            id, type(agent).__name__, ordered[0].start_time, now, None, ordered, {"run_id": self._item.id}
        )


def _keep(recent: dict[Any, Any], key: object, value: object) -> None:
    recent[key] = value
    if len(recent) > 1000:
        del recent[next(iter(recent))]
