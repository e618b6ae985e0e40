"""The turn loop: a model call, then its tool calls, until a reply calls no tool."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any

from papayya.agents import _user_code
from papayya.agents._json_data import storable
from papayya.agents._loop import compaction_step, retrieval_step, session_step, trace_builder
from papayya.agents._loop.approval_wait import Waiting
from papayya.agents._loop.conversation import Abandoned, Conversation
from papayya.agents._loop.guardrail_step import guard
from papayya.agents._loop.journal import key_for, notes_of
from papayya.agents._loop.model_step import ask, first_key
from papayya.agents._loop.tool_step import Call
from papayya.agents._setup.output_type import output_type_of
from papayya.agents.guardrails import Phase
from papayya.agents.run_stream import AgentUpdatedStreamEvent
from papayya.agents.subagents import Transfer, find_agent
from papayya.durable._records import failures
from papayya.durable.types import TaskEntry
from papayya.errors import (
    CreditExhausted,
    ItemBusy,
    ModelBehaviorError,
    RunaError,
    RunTimeout,
    WorkloadPaused,
    message_of,
)
from papayya.models.interface import ConversationItem
from papayya.models.reply_reader import is_unfinished

_GRACE_SECONDS = 5


async def hold(conversation: Conversation) -> Any:
    """A run's own conversation. Gives its output, raises a `RunaError`, or parks the item.

    The trace is exported while the item is still held, so that a later drive's comes after it.
    """
    try:
        return await _to_the_end(conversation)
    except Waiting as waiting:
        waits = waiting.waits
    except (Exception, asyncio.CancelledError) as error:
        if not isinstance(error, ItemBusy):
            is_paused = isinstance(error, WorkloadPaused | CreditExhausted)
            problem = None if is_paused else message_of(error) or "it was stopped before it finished"
            await trace_builder.export(conversation, "paused" if is_paused else "error", None, problem)
        raise
    await conversation.journal.keep_context(conversation.place)
    await trace_builder.export(conversation, "paused", None, None)
    return await conversation.shared.decisions.park(waits)


async def _to_the_end(conversation: Conversation) -> Any:
    journal, key = conversation.journal, key_for(conversation.key, "end")
    if entry := journal.find(key):
        journal.result(entry)
    try:
        return await _converse(conversation)
    except RunaError as error:
        failure = error

        async def fail() -> None:
            raise failure

        # No record would lead a later drive to this error, as with a timeout, so it gets one.
        if not failures.blamed_steps(error, journal.attempt.id):
            journal.restart_clock()
            await journal.note(key, conversation.place, "end", fail)
        raise


async def _converse(conversation: Conversation) -> Any:
    starter = conversation.starter
    left = starter.timeout and starter.timeout - conversation.journal.seconds_in(conversation.span)
    conversation.limit = asyncio.timeout(left)
    try:
        async with conversation.limit:
            with _user_code.named_errors():
                async with session_step.turn_on_session(conversation):
                    return await _take_turns(conversation)
    except TimeoutError:
        raise RunTimeout(
            f"Agent {starter.name} timed out after {starter.timeout:g} seconds. Raise timeout to allow more."
        ) from None
    except Abandoned:
        if conversation.failure is None or any(each.failure for each in conversation.lineage[1:]):
            raise
    raise conversation.failure


async def _take_turns(conversation: Conversation) -> Any:
    journal, key = conversation.journal, first_key(conversation)
    if not (is_closed := journal.find(key) is not None):
        await _begin(conversation)
        text = conversation.question
        guardrails = conversation.agent.bound_guardrails
        await guard(conversation, guardrails, Phase.INPUT, lambda: text, conversation.key, conversation.place)
    # After the guardrails, since a search sends the text to a provider.
    await retrieval_step.retrieve(conversation, is_closed=is_closed)
    while True:
        entry, is_news = await ask(conversation, key)
        message, turn = _message_in(conversation, entry), notes_of(entry)["turn"]
        conversation.items.append(message)
        conversation.turns += 1
        key = key_for(turn, "model" if message["tool_calls"] else "answer")
        is_closed = journal.find(key) is not None
        if not is_closed:
            conversation.check_tokens()
        if is_news:
            await conversation.show("message_output_created", message)
            for given in message["tool_calls"] or ():
                await conversation.show("tool_called", given)
        if not message["tool_calls"]:
            return await _answer(conversation, entry, key)
        calls = [Call(conversation, given, turn, index) for index, given in enumerate(message["tool_calls"])]
        if not (is_closed and all(call.entry for call in calls)):
            if not is_news:
                await _notice_resume(conversation, turn)
                await _drop_if_unfinished(conversation, entry, calls)
            await _make(conversation, calls)
        if await _fold_in(conversation, calls) and not is_closed:
            await _begin(conversation)
        await compaction_step.compact_input(conversation, entry, turn, is_closed=is_closed)


async def _begin(conversation: Conversation) -> None:
    await conversation.toolbox()
    await conversation.fire_once(conversation.place[-1][0], "on_agent_start", conversation.agent)


async def _notice_resume(conversation: Conversation, turn: str) -> None:
    requests = (await conversation.shared.decisions.asked()).values()
    if not all(request.taken for request in requests):
        key = key_for(turn, [(request.call_id, request.verdict) for request in requests])
        await conversation.fire_once(key, "on_agent_start", conversation.agent)


def _message_in(conversation: Conversation, entry: TaskEntry) -> ConversationItem:
    completion = conversation.journal.result(entry)
    if problem := notes_of(entry).get("problem"):
        raise _blamed(ModelBehaviorError(problem), conversation, entry)
    return dict(completion["choices"][0]["message"])


async def _drop_if_unfinished(conversation: Conversation, entry: TaskEntry, calls: Sequence[Call]) -> None:
    """Keep the calls of an unfinished reply from running. Version 0.1.0 recorded such a reply as usable.

    The model is not asked again in its place, because that could repeat the calls that have already run.
    """
    if is_unfinished(conversation.journal.result(entry)["choices"][0]["finish_reason"]):
        for call in calls:
            if call.entry is None:
                await call.drop()


def _blamed(error: Exception, conversation: Conversation, entry: TaskEntry) -> Exception:
    """If the item fails of it, starting it again asks the model again."""
    failures.blame(error, conversation.journal.attempt.id, entry.label)
    return error


async def _answer(conversation: Conversation, entry: TaskEntry, key: str) -> Any:
    """Once it is recorded, no later guardrail, ceiling or `output_type` can take it back."""
    journal, agent = conversation.journal, conversation.agent
    turn, text, is_root = (
        notes_of(entry)["turn"],
        conversation.items[-1]["content"],
        conversation.span is None,
    )
    if answered := journal.find(key):
        output = journal.result(answered, agent.output_type)
        if is_root:
            await compaction_step.compact_history(conversation, entry, turn, is_closed=True)
            conversation.trace = trace_builder.trace_of(
                conversation, "completed", output, None, notes_of(answered)["end"]
            )
        return output
    await guard(conversation, agent.bound_guardrails, Phase.OUTPUT, lambda: text, turn, conversation.place)
    try:
        output = declared.parse(text) if (declared := output_type_of(agent.output_type)) else text
    except ModelBehaviorError as error:
        raise _blamed(error, conversation, entry) from None

    async def end() -> Any:
        await conversation.fire("on_agent_end", agent, output)
        if is_root:  # Within the step, so that a crash cannot lose it and a later drive does not repeat it.
            conversation.limit.reschedule(None)
            await trace_builder.export(conversation, "completed", output, None)
        return storable(output)

    conversation.check()
    if is_root:
        await compaction_step.compact_history(
            conversation, entry, turn, is_closed=session_step.was_saved(conversation)
        )
        await session_step.save(conversation, entry)
    if conversation.starter.memory is not None and not conversation.shared.is_unattended:
        await _remember(conversation, turn)
    await journal.note(key, conversation.place, "answer", end)
    return output


async def _remember(conversation: Conversation, turn: str) -> None:
    """The turn is saved by now, so running out of time costs the memories and not the run."""
    limit, loop = conversation.limit, asyncio.get_running_loop()
    deadline = limit.when()
    limit.reschedule(None)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout_at(deadline):
            await retrieval_step.remember(conversation, conversation.items[-1], turn)
    limit.reschedule(deadline and max(deadline, loop.time() + _GRACE_SECONDS))


async def _make(conversation: Conversation, calls: Sequence[Call]) -> None:
    """Give every call its record, or raise. A handoff waits for the rest, which are still this agent's."""
    toolbox = await conversation.toolbox()
    transfers = {call: tool for call in calls if isinstance(tool := toolbox.get(call.name), Transfer)}
    others = [call for call in calls if call not in transfers]

    async def make(call: Call) -> BaseException | None:
        try:
            with _user_code.named_errors():
                await call.make(_converse)
        except RunaError as error:
            conversation.failure = conversation.failure or error
        except (Waiting, Abandoned, Exception) as error:
            return error
        return None

    if len(others) > 1 and conversation.agent.model_settings.parallel_tool_calls is not False:
        endings = await asyncio.gather(*(_contained(make(call)) for call in others))
    else:
        endings = [await make(call) for call in others]
    if stop := next((each for each in endings if each and not isinstance(each, Waiting | Abandoned)), None):
        raise stop
    conversation.check()
    waits = [wait for each in endings if isinstance(each, Waiting) for wait in each.waits]
    for number, (call, transfer) in enumerate({} if waits else transfers.items()):
        if call.entry is None:
            await call.hand_off(transfer, is_first=number == 0)
    for call in calls:
        if call.entry and call.is_news and conversation.channel:
            await conversation.show("tool_output", call.item)
    if waits:
        conversation.ready = [call.item for call in calls if call.entry]
        raise Waiting(waits)


async def _contained(work: Any) -> Any:
    """Out of a task, `SystemExit` would stop the whole loop, and the others would not be waited for."""
    try:
        return await work
    except BaseException as error:
        return error


async def _fold_in(conversation: Conversation, calls: Sequence[Call]) -> bool:
    """Add the results to the conversation. True if it has been handed off."""
    conversation.items[-1] = {**conversation.items[-1], "tool_calls": [call.as_made for call in calls]}
    conversation.items += [call.item for call in calls]
    conversation.has_called_a_tool = True
    if any(call.notes.get("decided") for call in calls):
        conversation.turns, conversation.was_decided = 0, True
    if (handoff := next((call for call in calls if "to" in call.notes), None)) is None:
        return False
    conversation.switch_to(find_agent(conversation.lineage[-1].starter, handoff.notes["to"]), handoff.key)
    if handoff.is_news and conversation.channel is not None:
        await conversation.channel.hand_over(AgentUpdatedStreamEvent(conversation.agent))
    return True
