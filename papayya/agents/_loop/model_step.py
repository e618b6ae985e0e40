"""One model call of a conversation, as a step."""

import asyncio
import dataclasses
from typing import Any

from papayya._fences import NANOS
from papayya._ledger.limits.run_budget import UNMADE
from papayya._serialization import digests
from papayya._statuses import Outcome
from papayya.agents import _user_code
from papayya.agents._loop import reply_validation
from papayya.agents._loop.compaction_step import model_input
from papayya.agents._loop.conversation import Conversation
from papayya.agents._loop.journal import key_for, new_key
from papayya.agents._loop.step_notes import StepNotes
from papayya.agents._setup.output_type import output_type_of
from papayya.agents.definition import Transfer, takes_agent
from papayya.agents.stream_events import RawResponsesStreamEvent, RunItemStreamEvent
from papayya.durable import active_context
from papayya.durable._steps.metered_calls import RETRIES, TRY_SECONDS, as_run_error
from papayya.durable.decorators import mark_degraded, mark_outcome
from papayya.durable.types import TaskEntry
from papayya.errors import MaxTurnsExceeded, ModelBehaviorError, UserError, message_of
from papayya.models import interface
from papayya.models._wire.attachments import with_markers_only
from papayya.models._wire.request_cleanup import text_of
from papayya.models._wire.stream_assembly import ResponseBuilder, as_completion, assistant_item
from papayya.models.interface import Model, ModelRequest, ModelResponse, StreamDelta, ToolSchema, Usage
from papayya.models.provider_errors import classify_provider_error, was_free
from papayya.models.providers import NamedModel, accepts_attachments, cost_ceiling, name_of
from papayya.models.reply_reader import field, read_reply


async def call_model(conversation: Conversation, key: str) -> tuple[TaskEntry, bool]:
    """Return the record of the model's next reply, and whether the model was called now.

    A reply that cannot be used is recorded too, with its `problem` in the notes.
    """
    journal, agent, first_agent = conversation.journal, conversation.agent, conversation.first_agent
    if entry := journal.find(key):
        return entry, False
    conversation.check_tokens()
    if (limit := first_agent.max_turns) is not None and conversation.turns >= limit:
        raise MaxTurnsExceeded(
            f"Agent {first_agent.name} reached its max turns of {limit} with no final answer. "
            "Raise max_turns, or have its instructions say when to stop."
        )
    chosen = conversation.shared.model or agent.model
    model = NamedModel(chosen) if isinstance(chosen, str) else chosen
    request = await _request(conversation, model)
    variant = _variant(model, request, is_first=key == first_key(conversation))
    if entry := await journal.find_or_reuse(key, variant):
        return entry, False

    hook_key, prompt = key_for(key, journal.last_execution(key)), request.system_instructions
    await conversation.call_hooks_once(hook_key, "on_llm_start", agent, prompt, list(request.input))
    conversation.stop_if_failed()
    call = _ModelCall(conversation, model, request)
    # Only an item of a run of items can have a cap to reserve against.
    dollars = cost_ceiling(model, request) if journal.attempt.checkpoint.invocation_id else None
    latest, retries = request.input[-1], request.model_settings.max_retries
    # A tool's result is not shown here, because its own step shows it.
    message = {"message": text_of(latest["content"])} if latest["role"] == "user" else {}
    entry = await journal.step(
        key,
        (*conversation.place, (new_key(), "llm", name_of(model))),
        conversation.label("model"),
        call.run_try,
        shown={"agent": agent.name, **message},
        notes=lambda: call.notes,
        variant=variant,
        ceiling_nanos=None if dollars is None else round(dollars * NANOS) + 1,
        kind="llm",
        retries=RETRIES if retries is None else retries,
    )
    if call.response is not None:
        await conversation.call_hooks("on_llm_end", agent, call.response)
    return entry, True


def first_key(conversation: Conversation) -> str:
    """Return the key of the conversation's first model call. Later keys derive from the reply before."""
    return key_for(conversation.key, "model")


async def _request(conversation: Conversation, model: Model) -> ModelRequest:
    agent, shared = conversation.agent, conversation.shared
    instructions: Any = agent.instructions
    if callable(instructions):
        given = (shared.context, agent) if takes_agent(instructions) else (shared.context.context,)
        instructions = await _user_code.call(instructions, *given)
    if not (instructions is None or isinstance(instructions, str)):
        raise UserError(
            f"The instructions of {agent.name} gave a {type(instructions).__name__}. Return a string."
        )
    settings = agent.model_settings
    is_forced = settings.tool_choice == "required" or interface.forced_tool(settings)
    if is_forced and conversation.has_called_a_tool:
        settings = dataclasses.replace(settings, tool_choice=None)  # Otherwise the model could never answer.
    empty = {"type": "object", "properties": {}}
    tools = [
        ToolSchema(name, tool.description, empty if isinstance(tool, Transfer) else tool.params_json_schema)
        for name, tool in (await conversation.toolbox()).items()
    ]
    output = output_type_of(agent.output_type)
    input = model_input(conversation)
    input = input if accepts_attachments(model) else with_markers_only(input)
    return ModelRequest(input, instructions, settings, tools, output.schema if output else None)


def _variant(model: Model, request: ModelRequest, *, is_first: bool) -> str:
    """Hash what a replay must find unchanged in order to reuse a reply.

    Only messages since the last reply are hashed. Earlier ones were checked when their own steps were reused.
    """
    start = len(request.input)
    while start and (is_first or request.input[start - 1]["role"] != "assistant"):
        start -= 1
    asked = [request.system_instructions, vars(request.model_settings), request.output_schema]
    tools = [vars(tool) for tool in request.tools]
    return digests.digest([name_of(model), asked, tools, request.input[start:]])


class _ModelCall:
    """One request to a model, across its tries."""

    def __init__(self, conversation: Conversation, model: Model, request: ModelRequest) -> None:
        self._conversation, self._model, self._request = conversation, model, request
        self._used = Usage()
        self.notes = StepNotes(turn=new_key())
        if isinstance(model, NamedModel):
            self.notes |= StepNotes(provider=model.provider.name)
        self.response: ModelResponse | None = None

    async def run_try(self) -> dict[str, Any]:
        """Ask the model once, and return its reply as a chat completion."""
        streamed = ResponseBuilder()
        try:
            async with asyncio.timeout(TRY_SECONDS):
                response = await self._respond(streamed)
        except Exception as error:
            self._report_failed_try(streamed.response, error)
            if isinstance(error, _user_code.ITEM_ERRORS) or classify_provider_error(error) == "credit":
                raise
            if (run_error := as_run_error(error, self._model)) is not None:
                raise run_error from None  # The original may quote an API key.
            with _user_code.wrap_errors():
                raise
        self._count(response.usage)
        self.response = self._checked(response)
        return as_completion(self.response, name_of(self._model))

    async def _respond(self, streamed: ResponseBuilder) -> ModelResponse:
        channel, stream = self._conversation.channel, getattr(self._model, "stream_response", None)
        if channel is None or stream is None:
            response = await self._model.get_response(self._request)
            if not (isinstance(response, ModelResponse) and isinstance(response.usage, Usage)):
                name = name_of(self._model)
                raise UserError(f"{name}.get_response must return a ModelResponse with a Usage.")
            if channel is not None and (text := text_of(field(response, "output", 0, "content"))):
                channel.send(RawResponsesStreamEvent(StreamDelta(text=text)))
            return response
        deltas = aiter(stream(self._request))
        try:
            async for delta in deltas:
                streamed.add(delta)
                channel.send(RawResponsesStreamEvent(delta))
        finally:
            if hasattr(deltas, "aclose"):
                await deltas.aclose()
        return streamed.response

    def _report_failed_try(self, partial: ModelResponse, error: Exception) -> None:
        """Count what a failed try is known to have used, and tell a stream's reader to drop its text."""
        frame, [item] = active_context.current(), partial.output
        assert frame is not None and frame.scope.call is not None
        if partial.usage.input_tokens or partial.usage.output_tokens:
            self._count(partial.usage)
            frame.scope.call.broken_reply = read_reply(as_completion(partial, name_of(self._model)))
        elif was_free(error):
            frame.scope.call.bill = UNMADE
        if (channel := self._conversation.channel) is not None and (item["content"] or item["tool_calls"]):
            channel.send(RunItemStreamEvent("message_output_reset", item))

    def _count(self, usage: Usage) -> None:
        total = usage.total_tokens or usage.input_tokens + usage.output_tokens
        self._used.add(dataclasses.replace(usage, requests=usage.requests or 1, total_tokens=total))
        self.notes |= StepNotes(usage=interface.counts_of(self._used))

    def _checked(self, response: ModelResponse) -> ModelResponse:
        """Normalise the reply. An unusable one was paid for, so its problem is recorded and not raised."""
        conversation, names = self._conversation, [tool.name for tool in self._request.tools]
        try:
            message = reply_validation.checked_message(response, names, conversation.journal.claim_call_id)
        except ModelBehaviorError as error:
            self.notes |= StepNotes(problem=error.message)
            mark_outcome(Outcome.FAILED, error.message)
            message = assistant_item(text_of(field(response, "output", 0, "content")), [])
        else:
            self.notes |= StepNotes(calls=[call["id"] for call in message["tool_calls"] or ()])
            if not message["tool_calls"] and (output := output_type_of(conversation.agent.output_type)):
                try:
                    output.parse(message["content"])
                except Exception as error:  # The turn loop raises it later, after the output guardrails.
                    mark_degraded(message_of(error))
        return dataclasses.replace(response, output=[message])
