"""Makes one call of `Agent.run`: chooses its item, runs the turn loop there, and builds the `Run`."""

import asyncio
import concurrent.futures
import dataclasses
import threading
import time
from typing import Any

from papayya import _runtime, errors
from papayya._fences import to_nanos
from papayya._redaction import active_policy
from papayya._statuses import ItemStatus
from papayya._util.log import logger
from papayya._util.threads import in_thread, post, result_of, running_loop, shared_loop
from papayya.agents._json_data import storable
from papayya.agents._loop import trace_builder, turn_loop
from papayya.agents._loop.approval_wait import Decisions
from papayya.agents._loop.conversation import Conversation, SharedState
from papayya.agents._loop.journal import Journal, key_for
from papayya.agents._run import item_source
from papayya.agents._run.agent_claim import AgentClaim
from papayya.agents._run.record_groups import ROOT_GROUP, group_in
from papayya.agents._run.run_call import RunCall
from papayya.agents._run.run_input import ClassSpec, RunInput, checked_history, read_item_input
from papayya.agents._run_context.context_types import ContextType
from papayya.agents._run_context.run_context import RunContext
from papayya.agents._setup import setting_checks
from papayya.agents.approvals import ApprovalPending
from papayya.agents.definition import AgentDefinition
from papayya.agents.guardrails import results_from
from papayya.agents.hooks import LoggingHooks
from papayya.agents.run_result import Run
from papayya.agents.run_state import RunState, Transcript
from papayya.agents.stream_events import EventChannel
from papayya.agents.subagents import reachable_agents, reachable_guardrails
from papayya.context._storage.database_sessions import is_in_configured_database
from papayya.durable import active_context, item_links
from papayya.durable._attempt.backend import Ending
from papayya.durable._attempt.body_runner import run_body
from papayya.durable._records import failures
from papayya.durable._steps.waiter import Waiter, run_async
from papayya.durable.agent_spec import AgentSpec
from papayya.durable.decorators import active_item
from papayya.durable.item import Item
from papayya.durable.item_limits import Limits
from papayya.durable.types import DurableRunConfig
from papayya.models.interface import Usage, usage_since
from papayya.models.providers import models_in, name_of
from papayya.tracing.spans import Span, Trace

_CANCEL_SECONDS = 10
_CANCELLED = Ending(status=ItemStatus.CANCELLED, reason="cancelled by its caller")
_RETURNED_ERRORS = (errors.RunaError, ApprovalPending, errors.ItemCancelled, errors.StepLimitExceeded)
"""The exceptions that end a run as a paused or failed `Run`. Any other is raised to the caller."""


def spec_for(agent: AgentDefinition) -> AgentSpec:
    """Describe the agent for a host. Its body makes a new instance of the class for each item."""

    async def body(input: Any = None) -> Any:
        item = active_item()
        assert item is not None
        setting_checks.refresh(fresh := type(agent)())
        context_type = ContextType(fresh, has_begun=item._attempt.records.has_group(ROOT_GROUP))
        call = RunCall(fresh, read_item_input(input, context_type))
        conversation = _new_conversation(call, call.input, item, ROOT_GROUP, channel=None, thread=None)
        return storable(await turn_loop.run(conversation))

    setting_checks.refresh(agent)
    return ClassSpec(
        context_type=ContextType(agent),
        name=agent.name,
        fn=body,
        model=name_of(models_in(agent.model)[0]),
        limits=_limits_of(agent),
        agent_class=type(agent),
        subagents=[each.name for each in reachable_agents(agent)][1:],
    )


def _limits_of(agent: AgentDefinition) -> Limits:
    return Limits(budget_nanos=to_nanos("budget_usd", agent.budget_usd))


def _new_conversation(
    call: RunCall, input: RunInput, item: Item, group: str, channel: EventChannel | None, thread: int | None
) -> Conversation:
    """Read the run's records from its open item. `thread` identifies the thread that `run_sync` blocks."""
    hooks, model = call.hooks or LoggingHooks(), _runtime.current().services.model
    context = RunContext(input.context, input.user_id)
    journal = Journal(item, group, context, call.state._known if call.state else 0)
    decisions = Decisions(journal, thread, call.is_unattended)
    shared = SharedState(journal, context, hooks, decisions, model, call.is_unattended)
    items = [*input.history, {"role": "user", "content": input.message}]
    return Conversation(shared, call.agent, items, group, channel=channel, session=input.session)


class Runner:
    """One call of `Agent.run` that is under way. Call `finish` or `finish_sync` once to carry it out."""

    def __init__(self, call: RunCall) -> None:
        """Claim the agent and choose the item. This must run in the caller's own thread and task."""
        self._call, self._agent, self._state, self._input = call, call.agent, call.state, call.input
        self._conversation: Conversation | None = None
        """It stays `None` if the call is refused before it reads the run's records."""
        self._usage = Usage()
        self.error: Exception | None = None
        """The exception that `finish` turned into a paused or failed `Run`."""
        self._claim = AgentClaim(call.agent, uses_history=call.input.session is None)
        try:
            if call.state is None and call.input.session is None:
                self._input = dataclasses.replace(call.input, history=checked_history(call.agent.history))
            frame = active_context.current()
            self._joins = call.state is None and frame is not None and call.run_id in (None, frame.attempt.id)
            """Whether the run is part of the item that its caller is in, rather than an item of its own."""
            if frame is not None and self._joins and (item := active_item()) is not None:
                self._item, self._scope = item, frame.scope
                self._group = group_in(frame, call.agent, self._input, call.options.get("item_id"))
            else:
                self._item, self._group = self._new_item(), ROOT_GROUP
        except BaseException:
            self.release_agent()
            raise

    def release_agent(self) -> None:
        """Free the agent for another run. This run no longer changes its history or usage."""
        self._claim.release()

    async def finish(self, channel: EventChannel | None = None, thread: int | None = None) -> Run:
        """Carry the run out. A stream gives its `channel`, and `run_sync` the `thread` that it blocks."""
        output, attempt = None, self._item._attempt
        try:
            try:
                output = await (self._converse if self._joins else self._run_as_item)(channel, thread)
            except _RETURNED_ERRORS as error:
                if self._joins:
                    # What has stopped the enclosing item must also unwind that item's body.
                    parked_nothing = isinstance(error, ApprovalPending) and attempt.ending is None
                    if not (isinstance(error, errors.RunaError) or parked_nothing):
                        raise
                    # If the body now fails with an error of its own, the step to blame must still run again.
                    attempt.keep_failures(self._scope, failures.blamed_steps(error, attempt.id))
                self.error = error
            finally:
                self._count_usage()
            if self.error is None and self._input.session is None:
                self._claim.set_history((self._item.id, self._group), self._history_afterwards())
            return self._result(output, self.error)
        finally:
            self.release_agent()

    def paused_by(self, fence: Exception) -> Run:
        """Turn the fence that `finish` raised into a paused `Run`, for a caller that cannot raise it."""
        run = self._result(None, fence)
        run.status = "paused"
        return run

    def finish_sync(self) -> Run:
        """Carry the run out on a long-lived event loop, so that clients bound to a loop work in every run."""
        loop, thread = shared_loop("papayya-runs").loop, threading.get_ident()
        if running_loop() is loop:  # Waiting here would block the very loop that is to do the work.
            return in_thread(lambda: asyncio.run(self.finish(None, thread)), name="papayya-run").result()
        ended: concurrent.futures.Future[Run] = concurrent.futures.Future()
        tasks: list[asyncio.Task[None]] = []

        async def work() -> None:
            try:
                ended.set_result(await self.finish(None, thread))
            except BaseException as error:
                ended.set_exception(error)

        # The callback, and so the task, inherits this thread's context variables.
        loop.call_soon_threadsafe(lambda: tasks.append(loop.create_task(work())))
        try:
            concurrent.futures.wait([ended])
        except BaseException:  # Ctrl-C cancels the run.
            post(loop, lambda: tasks[0].cancel())
            concurrent.futures.wait([ended], _CANCEL_SECONDS)
            self.release_agent()
            raise
        return ended.result()

    def _new_item(self) -> Item:
        call, input = self._call, self._input
        config = DurableRunConfig(
            call.agent.name,
            run_id=call.run_id,
            item_id=call.options.get("item_id"),
            partition_key=call.options.get("partition_key"),
            input_snapshot=input.as_item_input,
        )
        # A worker would lack the run's hooks, this task's `observe` policy or a session of the user's own.
        has_own_session = not (input.session is None or is_in_configured_database(input.session))
        needs_caller = call.hooks is not None or active_policy.overrides.get() or has_own_session
        return item_source.current().item(
            config,
            spec_for(call.agent),
            input.identity,
            for_workers=not needs_caller and setting_checks.is_as_declared(call.agent),
            resuming=[each.call_id for each in call.state.pending] if call.state else (),
        )

    async def _converse(self, channel: EventChannel | None, thread: int | None) -> Any:
        """Open the item, and run the turn loop in it."""
        attempt, limits = self._item._attempt, _limits_of(self._agent)
        await attempt.open(Waiter(is_async=True))
        if attempt.limits.budget_nanos is None and limits.budget_nanos is not None:
            attempt.override_limits(budget_nanos=limits.budget_nanos)
        await self._link_to_item()
        conversation = _new_conversation(self._call, self._input, self._item, self._group, channel, thread)
        self._conversation = conversation
        if not self._joins:
            return await turn_loop.run(conversation)
        async with conversation.journal.as_nested_agent(self._agent.name, limits):
            return await turn_loop.run(conversation)

    async def _link_to_item(self) -> None:
        """Record the run's user and session, which an enclosing item's input may lack, for erasure."""
        user, session, item = self._input.user_id, self._input.session_id, self._item.id
        if (ledger := self._item._attempt.backend.ledger) and (user is not None or session is not None):
            turn = trace_builder.trace_id(item, self._group)
            await ledger.write_with_retry(
                item_links.add, item, {"user": user, "session": session, "turn": turn}
            )

    async def _run_as_item(self, channel: EventChannel | None, thread: int | None) -> Any:
        """Run the turn loop as the body of the run's own item."""
        attempt, output = self._item._attempt, None

        async def body() -> Any:
            nonlocal output
            await self._send_decisions()
            output = await self._converse(channel, thread)
            return storable(output)

        # A cancelled run stays open only if its caller has an id to continue it by.
        ending = _CANCELLED if channel is not None or self._call.run_id is None else None
        try:
            await run_async(lambda waiter: run_body(self._item, body, waiter, if_cancelled=ending))
        except asyncio.CancelledError:
            if channel is not None and attempt.ending is not None:  # Closing a stream waits for the end.
                await result_of(attempt.released)
            raise
        except errors.ItemBusy:
            if self._state is None or not self._state.pending or self._conversation is not None:
                raise
            first = self._state.pending[0]  # Another caller is resuming the same state.
            raise errors.DuplicateToolCallError(first.call_id, first.name) from None
        return output

    async def _send_decisions(self) -> None:
        """Apply the decisions that were made on the state that this call resumes."""
        rulings = self._state._rulings.values() if self._state else ()
        # A decision for `always` covers the tool's other open calls, so single rejections go before it.
        for ruling in sorted(rulings, key=lambda each: (each.approve or each.always, not each.always)):
            try:
                await item_source.current().decide(self._item.id, ruling)
            except errors.PapayyaAPIError as error:
                logger.warning("A decision had no effect. %s", error.message)

    def _count_usage(self) -> None:
        before = self._state.run_context.usage if self._state else Usage()
        total = self._conversation.journal.usage if self._conversation else None
        self._usage = usage_since(total or before, before)
        self._claim.add_usage((self._item.id, self._group), before, total)

    def _history_afterwards(self) -> list[Any]:
        """Return the agent's history with this completed run in it."""
        conversation = self._conversation
        assert conversation is not None
        earlier = self._agent.history or (self._input.history if self._state else [])
        if conversation.compacted_history is not None and earlier == self._input.history:
            return list(conversation.compacted_history)
        return [*earlier, *conversation.items[conversation.start :]]

    def _result(self, output: Any, error: Exception | None) -> Run:
        conversation, is_paused = self._conversation, isinstance(error, ApprovalPending)
        entries = conversation.journal.entries if conversation else []
        message = None if error is None or is_paused else errors.message_of(error)
        trace = (conversation.trace if conversation else None) or self._trace_of_refusal(message)
        results = results_from(trace_builder.guardrail_records_of(entries), reachable_guardrails(self._agent))
        state = None
        if isinstance(error, ApprovalPending) and conversation is not None:
            state = RunState(
                run_id=self._item.id,
                agent=conversation.agent,
                pending=list(error.interruptions),
                transcript=Transcript(list(conversation.items), conversation.start),
                ready_results=conversation.ready_results,
                run_context=conversation.shared.context,
                trace=trace,
                guardrail_results=results.snapshot(),
                _starter=self._agent.name,
                _known=len(entries),
                _session_id=self._input.session_id,
                _session_is_configured=is_in_configured_database(self._input.session),
            )
        return Run(
            output,
            trace,
            self._usage,
            "paused" if is_paused else "completed" if error is None else "error",
            message,
            list(state.pending) if state else [],
            results,
            run_id=self._item.id,
            tool_calls=trace_builder.tool_calls_of(entries),
            _state=state,
        )._ended_with(conversation.agent if conversation else self._agent)

    def _trace_of_refusal(self, error: str | None) -> Trace:
        """Return a trace for a call that was refused. It is not exported, so the run's real trace is kept."""
        id, agent, now = trace_builder.trace_id(self._item.id, self._group), self._agent, time.time()
        span_id, about = key_for(self._group, "agent"), {"run_id": self._item.id}
        span = Span(span_id, id, None, agent.name, "agent", now, now, "error", error=error)
        return Trace(id, type(agent).__name__, now, now, self._input.session_id, [span], about)
