"""One model call of a conversation, as a step."""

import asyncio
import contextlib
import dataclasses
from typing import Any

from papayya._fences import NANOS
from papayya._ledger.limits.run_budget import UNMADE
from papayya._serialization import digests
from papayya._util.introspection import signature_of
from papayya.agents import _user_code
from papayya.agents._loop import reply_validation
from papayya.agents._loop.compaction_step import model_input
from papayya.agents._loop.conversation import Conversation
from papayya.agents._loop.journal import key_for, new_key
from papayya.agents._setup.output_type import output_type_of
from papayya.agents.run_stream import RawResponsesStreamEvent, RunItemStreamEvent
from papayya.agents.subagents import Transfer
from papayya.durable import active_context
from papayya.durable._steps.metered_calls import RETRIES, TRY_SECONDS, as_run_error
from papayya.durable.decorators import mark_outcome
from papayya.durable.types import TaskEntry
from papayya.errors import (
    MaxTurnsExceeded,
    ModelBehaviorError,
    UserError,
    message_of,
)
from papayya.models._wire import request_cleanup
from papayya.models._wire.attachments import with_markers_only
from papayya.models._wire.stream_assembly import ResponseBuilder, as_completion, assistant_item
from papayya.models.interface import (
    Model,
    ModelRequest,
    ModelResponse,
    StreamDelta,
    ToolSchema,
    Usage,
    counts_of,
    forced_tool,
)
from papayya.models.provider_errors import (
    classify_provider_error,
    was_free,
)
from papayya.models.providers import NamedModel, accepts_attachments, cost_ceiling, name_of
from papayya.models.reply_reader import field, read_reply


async def ask(conversation: Conversation, key: str) -> tuple[TaskEntry, bool]:
    """The call's record, and whether it was made now.

    Its notes hold a `turn`, which the keys of the next steps come from, and the reply's `problem` if any.
    """
    journal, agent = conversation.journal, conversation.agent
    if entry := journal.find(key):
        return entry, False
    conversation.check_tokens()
    if (limit := conversation.starter.max_turns) is not None and conversation.turns >= limit:
        raise MaxTurnsExceeded(
            f"Agent {conversation.starter.name} reached its max turns of {limit} with no final answer. "
            "Raise max_turns, or have its instructions say when to stop."
        )
    model = conversation.shared.model or (
        NamedModel(agent.model) if isinstance(agent.model, str) else agent.model
    )
    request = await _request(conversation, model)
    variant = _variant(model, request, is_first=key == first_key(conversation))
    if entry := await journal.recall(key, variant):
        return entry, False

    attempt_key = key_for(key, journal.last_execution(key))
    await conversation.fire_once(
        attempt_key, "on_llm_start", agent, request.system_instructions, list(request.input)
    )
    conversation.check()
    call = _ModelCall(conversation, model, request)
    dollars = cost_ceiling(model, request) if journal.attempt.checkpoint.invocation_id else None
    latest, retries = request.input[-1], request.model_settings.max_retries
    entry = await journal.step(
        key,
        (*conversation.place, (new_key(), "llm", name_of(model))),
        conversation.label("model"),
        call.attempt,
        # A tool's result is on show in its own step.
        shown={
            "agent": agent.name,
            **({"message": request_cleanup.text_of(latest["content"])} if latest["role"] == "user" else {}),
        },
        notes=call.notes,
        variant=variant,
        ceiling_nanos=None if dollars is None else round(dollars * NANOS) + 1,
        kind="llm",
        retries=RETRIES if retries is None else retries,
    )
    if call.response is not None:
        await conversation.fire("on_llm_end", agent, call.response)
    return entry, True


def first_key(conversation: Conversation) -> str:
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
    if conversation.has_called_a_tool and (settings.tool_choice == "required" or forced_tool(settings)):
        settings = dataclasses.replace(settings, tool_choice=None)  # Or it could never answer.
    none = {"type": "object", "properties": {}}
    tools = [
        ToolSchema(name, tool.description, none if isinstance(tool, Transfer) else tool.params_json_schema)
        for name, tool in (await conversation.toolbox()).items()
    ]
    output = output_type_of(agent.output_type)
    input = model_input(conversation)
    input = input if accepts_attachments(model) else with_markers_only(input)
    return ModelRequest(input, instructions, settings, tools, output.schema if output else None)


def takes_agent(instructions: Any) -> bool:
    """Whether it is `(run_context, agent)`, and not `(context)`. Raises `TypeError` if it is neither."""
    signature = signature_of(instructions)
    with contextlib.suppress(TypeError):
        signature.bind(None)
        return False
    signature.bind(None, None)
    return True


def _variant(model: Model, request: ModelRequest, *, is_first: bool) -> str:
    """What a replay must find unchanged to reuse a reply. Earlier turns have vouched for themselves."""
    start = len(request.input)
    while start and (is_first or request.input[start - 1]["role"] != "assistant"):
        start -= 1
    asked = [request.system_instructions, vars(request.model_settings), request.output_schema]
    return digests.digest(
        [name_of(model), asked, [vars(tool) for tool in request.tools], request.input[start:]]
    )


class _ModelCall:
    def __init__(self, conversation: Conversation, model: Model, request: ModelRequest) -> None:
        self._conversation, self._model, self._request = conversation, model, request
        self._used = Usage()
        self.notes: dict[str, Any] = {"turn": new_key()}
        if isinstance(model, NamedModel):
            self.notes["provider"] = model.provider.name
        self.response: ModelResponse | None = None

    async def attempt(self) -> dict[str, Any]:
        assembly = ResponseBuilder()
        try:
            async with asyncio.timeout(TRY_SECONDS):
                response = await self._respond(assembly)
        except Exception as error:
            self._write_off(assembly.response, error)
            if isinstance(error, _user_code.PASS_THROUGH) or classify_provider_error(error) == "credit":
                raise
            if (named := as_run_error(error, self._model)) is not None:
                raise named from None  # The original may quote a key.
            with _user_code.named_errors():
                raise
        self._count(response.usage)
        return as_completion(self._checked(response), name_of(self._model))

    async def _respond(self, assembly: ResponseBuilder) -> ModelResponse:
        channel, stream = self._conversation.channel, getattr(self._model, "stream_response", None)
        if channel is None or stream is None:
            response = await self._model.get_response(self._request)
            if not (isinstance(response, ModelResponse) and isinstance(response.usage, Usage)):
                raise UserError(
                    f"{name_of(self._model)}.get_response must return a ModelResponse with a Usage."
                )
            if channel is not None and (
                text := request_cleanup.text_of(field(response, "output", 0, "content"))
            ):
                channel.put(RawResponsesStreamEvent(StreamDelta(text=text)))
            return response
        deltas = aiter(stream(self._request))
        try:
            async for delta in deltas:
                assembly.add(delta)
                channel.put(RawResponsesStreamEvent(delta))
        finally:
            if hasattr(deltas, "aclose"):
                await deltas.aclose()
        return assembly.response

    def _write_off(self, partial: ModelResponse, error: Exception) -> None:
        """Count what a failed attempt is known to have used, and have readers drop what it showed."""
        frame, [item] = active_context.current(), partial.output
        assert frame is not None and frame.scope.call is not None
        if partial.usage.input_tokens or partial.usage.output_tokens:
            self._count(partial.usage)
            frame.scope.call.broken_reply = read_reply(as_completion(partial, name_of(self._model)))
        elif was_free(error):
            frame.scope.call.bill = UNMADE
        if (channel := self._conversation.channel) is not None and (item["content"] or item["tool_calls"]):
            channel.put(RunItemStreamEvent("message_output_reset", item))

    def _count(self, usage: Usage) -> None:
        total = usage.total_tokens or usage.input_tokens + usage.output_tokens
        self._used.add(dataclasses.replace(usage, requests=usage.requests or 1, total_tokens=total))
        self.notes["usage"] = counts_of(self._used)

    def _checked(self, response: ModelResponse) -> ModelResponse:
        """An unusable reply has been paid for, so it is recorded like any other, with its problem."""
        conversation, names = self._conversation, [tool.name for tool in self._request.tools]
        try:
            message = reply_validation.checked_message(response, names, conversation.journal.claim_call_id)
        except ModelBehaviorError as error:
            self.notes["problem"] = error.message
            mark_outcome("failed", error.message)
            message = assistant_item(request_cleanup.text_of(field(response, "output", 0, "content")), [])
        else:
            self.notes["calls"] = [call["id"] for call in message["tool_calls"] or ()]
            if not message["tool_calls"] and (output := output_type_of(conversation.agent.output_type)):
                try:
                    output.parse(message["content"])
                except Exception as error:  # The turn loop meets it again, after the output guardrails.
                    mark_outcome("degraded", message_of(error))
        self.response = dataclasses.replace(response, output=[message])
        return self.response
