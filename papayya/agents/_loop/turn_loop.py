"""The turn loop: it calls the model, then the tools that the model asked for, until a reply calls no tool.

Several functions here and in the step modules take `records_only`. It is true when a later step is already
recorded, so the run is retracing its path: they must use the records that exist, and start nothing new.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Sequence
from typing import Any

from papayya import errors
from papayya.agents import _user_code
from papayya.agents._json_data import storable
from papayya.agents._loop import (
    compaction_step,
    last_agent,
    retrieval_step,
    run_followers,
    session_step,
    trace_builder,
)
from papayya.agents._loop.approval_wait import NeedsApproval
from papayya.agents._loop.conversation import Abandoned, Conversation
from papayya.agents._loop.guardrail_step import run_guardrails
from papayya.agents._loop.journal import key_for
from papayya.agents._loop.model_step import call_model, first_key
from papayya.agents._loop.step_notes import notes_of
from papayya.agents._loop.tool_step import RequestedCall
from papayya.agents._setup.output_type import output_type_of
from papayya.agents.approvals import requires_named_approver
from papayya.agents.definition import Transfer
from papayya.agents.guardrails import Guardrails, Phase
from papayya.agents.stream_events import AgentUpdatedStreamEvent
from papayya.agents.subagents import find_agent
from papayya.durable._records import failures
from papayya.durable.types import TaskEntry
from papayya.models._protocols.readings import is_unfinished

_GRACE_SECONDS = 5
"""The least time that a run with a `timeout` gets for its last steps, after it has added to its memory."""


async def run(conversation: Conversation) -> Any:
    """Run the run's own conversation. Return its output, raise a `RunaError`, or park the item.

    The trace is exported before the item is released, so that it cannot overwrite a later attempt's trace.
    """
    if requires_named_approver(conversation.first_agent):
        conversation.journal.attempt.override_limits(require_named_approver=True)
    try:
        return await _converse_recording_failure(conversation)
    except NeedsApproval as needed:
        waiting = needed.calls
    except (Exception, asyncio.CancelledError) as error:
        if not isinstance(error, errors.ItemBusy):
            is_paused = isinstance(error, errors.WorkloadPaused | errors.CreditExhausted)
            problem = None if is_paused else errors.message_of(error) or trace_builder.STOPPED
            await trace_builder.export(conversation, "paused" if is_paused else "error", None, problem)
        raise
    await conversation.journal.record_context(conversation.place)
    await trace_builder.export(conversation, "paused", None, None)
    return await conversation.shared.decisions.park(waiting)


async def _converse_recording_failure(conversation: Conversation) -> Any:
    """Make a later attempt meet the same error, even one that no step caused, such as a timeout."""
    journal, key = conversation.journal, key_for(conversation.key, "end")
    if entry := journal.find(key):
        journal.result(entry)
    try:
        return await _converse(conversation)
    except errors.RunaError as error:
        failure = error

        async def fail() -> None:
            raise failure

        if not failures.blamed_steps(error, journal.attempt.id):
            journal.restart_clock()  # If the failed run is started again, it gets its whole timeout.
            await journal.internal_step(key, conversation.place, "end", fail)
        raise


async def _converse(conversation: Conversation) -> Any:
    """Run the run's own conversation or a delegate's, within its timeout, and return its output."""
    agent = conversation.first_agent
    try:
        async with conversation.time_limit:
            with _user_code.wrap_errors():
                async with session_step.lock_and_load(conversation) as session_revision:
                    return await _take_turns(conversation, session_revision)
    except TimeoutError:
        raise errors.RunTimeout(
            f"Agent {agent.name} timed out after {agent.timeout:g} seconds. Raise timeout to allow more."
        ) from None
    except Abandoned:
        if conversation.failure is None or any(each.failure for each in conversation.lineage[1:]):
            raise  # A caller has failed, and reports its own error.
    raise conversation.failure


async def _take_turns(conversation: Conversation, session_revision: int) -> Any:
    journal, key = conversation.journal, first_key(conversation)
    records_only = journal.find(key) is not None
    await run_followers.open_stream(conversation)
    if conversation.span_id is None:
        await last_agent.choose_starting_agent(conversation, records_only=records_only)
    if not records_only:
        await _start_agent(conversation)
        await _check_question(conversation)
    # This comes after the guardrails, since a search sends the text to a provider.
    await retrieval_step.retrieve(conversation, records_only=records_only)
    while True:
        reply, is_new = await call_model(conversation, key)
        choice, notes = journal.result(reply)["choices"][0], notes_of(reply)
        if notes.problem:
            raise journal.blamed(errors.ModelBehaviorError(notes.problem), reply)
        compaction_step.keep_overflow_compaction(conversation, reply)
        conversation.items.append(message := dict(choice["message"]))
        conversation.speakers.append(conversation.agent.name)
        run_followers.write_reply(conversation, key, message)
        conversation.turns += 1
        requested = message["tool_calls"] or ()
        key = key_for(notes.reply_id, "model" if requested else "answer")
        if not (records_only := journal.find(key) is not None):
            conversation.check_tokens()
        if is_new:
            await conversation.emit("message_output_created", message)
            for given in requested:
                await conversation.emit("tool_called", given)
        if not requested:
            return await _answer(conversation, reply, key, session_revision)
        calls = [RequestedCall(conversation, given, notes.reply_id, n) for n, given in enumerate(requested)]
        if not (records_only and all(call.entry for call in calls)):
            if not is_new:
                await _resume_calls(conversation, calls, notes.reply_id, choice["finish_reason"])
            await _make_calls(conversation, calls)
        run_followers.write_results(conversation, calls)
        if await _add_results(conversation, calls) and not records_only:
            await _start_agent(conversation)
        await compaction_step.compact_input(conversation, reply, records_only=records_only)


async def _start_agent(conversation: Conversation) -> None:
    await conversation.toolbox()  # An MCP server that is out of reach fails the run before any hook fires.
    await conversation.call_hooks_once(conversation.place[-1][0], "on_agent_start", conversation.agent)


async def _check_question(conversation: Conversation) -> None:
    """Run the first agent's input guardrails, and then those of an agent that continues in its place."""
    agents = conversation.first_agent, conversation.agent
    first, own = (agent.bound_guardrails.get(Phase.INPUT, []) for agent in agents)
    guardrails = {Phase.INPUT: [*first, *(each for each in own if each not in first)]}
    await _check_text(conversation, guardrails, Phase.INPUT, conversation.question, conversation.key)


async def _check_text(
    conversation: Conversation, guardrails: Guardrails, phase: Phase, text: str, key: str
) -> None:
    await run_guardrails(conversation, guardrails, phase, lambda: text, key, conversation.place)


async def _resume_calls(
    conversation: Conversation, calls: Sequence[RequestedCall], reply_id: str, finish_reason: str | None
) -> None:
    """Prepare to make the remaining calls of a reply that an earlier attempt recorded."""
    requests = (await conversation.shared.decisions.requests()).values()
    if not all(request.taken for request in requests):
        key = key_for(reply_id, [(request.call_id, request.verdict) for request in requests])
        await conversation.call_hooks_once(key, "on_agent_start", conversation.agent)
    # Version 0.1.0 recorded a reply that was cut off as usable. Its remaining calls must not run. The model
    # is not asked again in its place, because that could repeat the calls that have already run.
    if is_unfinished(finish_reason):
        for call in calls:
            if call.entry is None:
                await call.drop()


async def _answer(conversation: Conversation, reply: TaskEntry, key: str, session_revision: int) -> Any:
    """Check, parse, save and record the final answer.

    Once it is recorded, no later guardrail, ceiling or `output_type` can take it back.
    """
    journal, agent, is_root = conversation.journal, conversation.agent, conversation.span_id is None
    reply_id, text = notes_of(reply).reply_id, conversation.items[-1]["content"]
    if answered := journal.find(key):
        output = journal.result(answered, agent.output_type)
        if is_root:
            await compaction_step.compact_history(conversation, reply, records_only=True)
            last_agent.name_in_answer(conversation)
            ended = notes_of(answered).end
            conversation.trace = trace_builder.trace_of(conversation, "completed", output, None, ended)
        return output
    await _check_text(conversation, agent.bound_guardrails, Phase.OUTPUT, text, reply_id)
    try:
        output = declared.parse(text) if (declared := output_type_of(agent.output_type)) else text
    except errors.ModelBehaviorError as error:
        raise journal.blamed(error, reply) from None

    async def end() -> Any:
        await conversation.call_hooks("on_agent_end", agent, output)
        # The export is inside the step, so a crash cannot lose it and a later attempt does not repeat it.
        if is_root:
            conversation.time_limit.reschedule(None)
            await trace_builder.export(conversation, "completed", output, None)
        return storable(output)

    conversation.stop_if_failed()
    if is_root:
        was_saved = session_step.was_saved(conversation)
        await compaction_step.compact_history(conversation, reply, records_only=was_saved)
        last_agent.name_in_answer(conversation)
        await session_step.save(conversation, reply, session_revision)
    if conversation.first_agent.memory is not None and not conversation.shared.is_unattended:
        await _remember(conversation, reply_id)
    await journal.internal_step(key, conversation.place, "answer", end)
    return output


async def _remember(conversation: Conversation, reply_id: str) -> None:
    """Add to the agent's memory. The exchange is already saved, so a timeout here does not fail the run."""
    limit, loop = conversation.time_limit, asyncio.get_running_loop()
    deadline = limit.when()
    limit.reschedule(None)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout_at(deadline):
            await retrieval_step.remember(conversation, reply_id)
    limit.reschedule(deadline and max(deadline, loop.time() + _GRACE_SECONDS))


async def _make_calls(conversation: Conversation, calls: Sequence[RequestedCall]) -> None:
    """Give every call its record, or raise. A handoff goes last, since the other calls are this agent's."""
    toolbox = await conversation.toolbox()
    transfers = {call: tool for call in calls if isinstance(tool := toolbox.get(call.name), Transfer)}
    others = [call for call in calls if call not in transfers]

    async def make(call: RequestedCall) -> BaseException | None:
        try:
            with _user_code.wrap_errors():
                await call.make(_converse)
                run_followers.write_results(conversation, [call])
        except errors.RunaError as error:
            conversation.fail(error)
        except (NeedsApproval, Abandoned, Exception) as error:
            return error
        return None

    if len(others) > 1 and conversation.agent.model_settings.parallel_tool_calls is not False:
        raised = await asyncio.gather(*(_returning_exits(make(call)) for call in others))
    else:
        raised = [await make(call) for call in others]
    if stop := next((e for e in raised if e and not isinstance(e, NeedsApproval | Abandoned)), None):
        raise stop
    conversation.stop_if_failed()
    waiting = [call for each in raised if isinstance(each, NeedsApproval) for call in each.calls]
    for number, (call, transfer) in enumerate({} if waiting else transfers.items()):
        if call.entry is None:
            await call.hand_off(transfer, is_first=number == 0)
    for call in calls:
        if call.entry and call.is_new and conversation.channel:
            await conversation.emit("tool_output", call.result_message)
    if waiting:
        conversation.ready_results = [call.result_message for call in calls if call.entry]
        raise NeedsApproval(waiting)


async def _returning_exits(work: Awaitable[BaseException | None]) -> BaseException | None:
    """Return even a `SystemExit`, which would otherwise stop the event loop before the other calls end."""
    try:
        return await work
    except BaseException as error:
        return error


async def _add_results(conversation: Conversation, calls: Sequence[RequestedCall]) -> bool:
    """Add the calls' results to the conversation, and follow a handoff. Return whether there was one."""
    conversation.items[-1] = {**conversation.items[-1], "tool_calls": [call.as_made for call in calls]}
    conversation.items += [call.result_message for call in calls]
    conversation.has_called_a_tool = True
    if any(call.notes.decided for call in calls):
        conversation.turns, conversation.was_decided = 0, True
    for call in calls:
        if call.notes.to is not None:
            conversation.switch_to(find_agent(conversation.lineage[-1].first_agent, call.notes.to), call.key)
            if call.is_new and conversation.channel is not None:
                await conversation.channel.send_and_wait(AgentUpdatedStreamEvent(conversation.agent))
            return True
    return False
