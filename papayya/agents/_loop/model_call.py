"""The function of an agent's model step: it asks the model, and asks again where that can help."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from papayya._statuses import Outcome
from papayya.agents import _user_code
from papayya.agents._loop import compaction_step, reply_validation
from papayya.agents._loop.conversation import Conversation
from papayya.agents._loop.journal import new_key
from papayya.agents._loop.step_notes import StepNotes
from papayya.agents._setup.output_type import output_type_of
from papayya.agents.stream_events import RawResponsesStreamEvent, RunItemStreamEvent
from papayya.durable import active_context
from papayya.durable._metering.call_meter import CallMeter
from papayya.durable._steps.metered_calls import as_run_error
from papayya.durable._steps.waiter import Waiter
from papayya.durable.decorators import mark_degraded, mark_outcome
from papayya.errors import ModelBehaviorError, UserError, message_of
from papayya.models import interface, provider_errors
from papayya.models._protocols import chat
from papayya.models._protocols.fields import field
from papayya.models._protocols.readings import is_unfinished
from papayya.models._protocols.recognition import read_reply
from papayya.models._wire import attachments
from papayya.models._wire.request_cleanup import text_of
from papayya.models._wire.stream_assembly import ResponseBuilder, as_completion, assistant_item
from papayya.models.interface import ConversationItem, Model, ModelRequest, ModelResponse, StreamDelta, Usage
from papayya.models.providers import accepts_attachments, is_built_in, name_of, provider_of

_OF_ONE_MODEL = ("provider", "problem", "calls")
"""The notes that a fallback does not take over from the model before it."""
_ASK_AGAIN = "{problem}\nAnswer again, with only the corrected JSON."


def request_for(model: Model, request: ModelRequest) -> ModelRequest:
    """The request without any attachments that this model cannot be sent."""
    return request if accepts_attachments(model) else attachments.left_out_of(request)


class ModelCall:
    """One turn's request, across its tries and across the agent's models."""

    def __init__(self, conversation: Conversation, key: str, request: ModelRequest) -> None:
        self._conversation, self._key, self._request = conversation, key, request
        self._used = Usage()
        self._streamed: ConversationItem | None = None
        """What a stream's reader has been sent of the latest reply."""
        self.notes = StepNotes(turn=new_key())
        self.response: ModelResponse | None = None

    async def run_try(self, model: Model) -> dict[str, Any]:
        """Get an answer from this model, and return it as a chat completion."""
        meter, agent = active_context.meter(), self._conversation.agent
        assert meter is not None
        self.notes = StepNotes.view({k: v for k, v in vars(self.notes).items() if k not in _OF_ONE_MODEL})
        if provider := provider_of(model):
            self.notes |= StepNotes(provider=provider)
        corrections: list[ConversationItem] = []
        while True:
            self.response = self._checked(await self._ask_within_window(model, meter, corrections))
            completion = as_completion(self.response, name_of(model))
            if (misfit := self._misfit(self.response)) is None:
                return completion
            if len(corrections) // 2 >= agent.output_retries:
                if not is_unfinished(self.response.stop_reason):  # That would be the root cause.
                    mark_degraded(misfit)  # The turn loop raises it later, after the output guardrails.
                return completion
            meter.note_result(completion)
            corrections += [
                self.response.output[0],
                {"role": "user", "content": _ASK_AGAIN.format(problem=misfit)},
            ]
            await meter.ask_again(Waiter(is_async=True))

    async def _ask_within_window(
        self, model: Model, meter: CallMeter, corrections: Sequence[ConversationItem]
    ) -> ModelResponse:
        """Ask the model. If the conversation does not fit its window, compact it and ask once more."""
        while True:
            request = dataclasses.replace(self._request, input=[*self._request.input, *corrections])
            try:
                return await self._ask(model, request_for(model, request), meter)
            except Exception as error:
                if isinstance(error, _user_code.ITEM_ERRORS) or meter.call.blocked:
                    raise
                if not (provider_errors.exceeds_context(error) and await self._compact(model)):
                    raise self._as_reported(error, model) from None
            await meter.ask_again(Waiter(is_async=True))

    async def _compact(self, model: Model) -> bool:
        """Shorten the request, unless that has been done already. Returns whether it is shorter now."""
        if self.notes.compacted is not None:
            return False
        with _user_code.wrap_errors():
            record = await compaction_step.compact_overflow(self._conversation, name_of(model))
        if record is not None:
            self.notes |= StepNotes(compacted=record)
            input = compaction_step.model_input(self._conversation, compacted=record)
            self._request = dataclasses.replace(self._request, input=input)
        return record is not None

    def _as_reported(self, error: Exception, model: Model) -> Exception:
        """The error that the run reports. It is not chained to the original, which may quote an API key."""
        if provider_errors.classify_provider_error(error) == "credit":
            return error
        if (run_error := as_run_error(error, model)) is not None:
            return run_error
        with _user_code.wrap_errors():
            raise error

    async def _ask(self, model: Model, request: ModelRequest, meter: CallMeter) -> ModelResponse:
        self._withdraw_stream()
        meter.unseen_messages = None if is_built_in(model) else chat.read_messages(request.messages)
        streamed = ResponseBuilder()
        try:
            response = await self._respond(model, request, streamed)
        except Exception as error:
            partial = streamed.response
            if partial.usage.input_tokens or partial.usage.output_tokens:
                self._count(partial.usage)
                meter.partial_reply = read_reply(as_completion(partial, name_of(model)))
            meter.note_error(error)
            self._streamed = partial.output[0]
            self._withdraw_stream()
            raise
        self._count(response.usage)
        return response

    async def _respond(self, model: Model, request: ModelRequest, streamed: ResponseBuilder) -> ModelResponse:
        channel, stream = self._conversation.channel, getattr(model, "stream_response", None)
        followed = self._conversation.stream
        if stream is None or not (channel or (followed and followed.is_live)):
            response = await model.get_response(request)
            if not (isinstance(response, ModelResponse) and isinstance(response.usage, Usage)):
                raise UserError(f"{name_of(model)}.get_response must return a ModelResponse with a Usage.")
            self._stream_text(text_of(field(response, "output", 0, "content")))
            return response
        deltas = aiter(stream(request))
        try:
            async for delta in deltas:
                streamed.add(delta)
                if channel is not None:
                    channel.send(RawResponsesStreamEvent(delta))
                if followed is not None:
                    followed.add_text(self._key, delta.text or "")
        finally:
            if hasattr(deltas, "aclose"):
                await deltas.aclose()
        response = streamed.response
        self._streamed = said = response.output[0]
        # Without an opening tag, only the closing one shows that what was streamed so far was reasoning.
        if is_built_in(model) and (answer := chat.without_thinking(text := said["content"] or "")) != text:
            self._withdraw_stream()
            self._stream_text(answer)
            response.output = [{**said, "content": answer or None}]
        return response

    def _stream_text(self, text: str) -> None:
        if (channel := self._conversation.channel) is not None and text:
            channel.send(RawResponsesStreamEvent(StreamDelta(text=text)))
            self._streamed = assistant_item(text, [])

    def _withdraw_stream(self) -> None:
        """Tell a stream's reader to drop what it has of a reply that is being replaced."""
        item, self._streamed = self._streamed, None
        if self._conversation.stream is not None:
            self._conversation.stream.set_text(self._key, "")
        if (channel := self._conversation.channel) and item and (item["content"] or item["tool_calls"]):
            channel.send(RunItemStreamEvent("message_output_reset", item))

    def _count(self, usage: Usage) -> None:
        total = usage.total_tokens or usage.input_tokens + usage.output_tokens
        self._used.add(dataclasses.replace(usage, requests=usage.requests or 1, total_tokens=total))
        self.notes |= StepNotes(usage=interface.counts_of(self._used))
        if total != self._used.total_tokens:
            self.notes |= StepNotes(last_tokens=total)

    def _checked(self, response: ModelResponse) -> ModelResponse:
        """Normalise the reply. An unusable one was paid for, so its problem is recorded and not raised."""
        claim = self._conversation.journal.claim_call_id
        try:
            message = reply_validation.checked_message(response, self._request.tools, claim)
        except ModelBehaviorError as error:
            self.notes |= StepNotes(problem=error.message)
            mark_outcome(Outcome.FAILED, error.message)
            message = assistant_item(text_of(field(response, "output", 0, "content")), [])
        else:
            self.notes |= StepNotes(calls=[call["id"] for call in message["tool_calls"] or ()])
            if response.stop_reason == "pause_turn" and not message["tool_calls"]:
                mark_degraded("llm_stop_reason:pause_turn")  # A hosted tool's work is not finished.
        return dataclasses.replace(response, output=[message])

    def _misfit(self, response: ModelResponse) -> str | None:
        """Why a final answer does not fit the agent's `output_type`, if it does not."""
        [message], output = response.output, output_type_of(self._conversation.agent.output_type)
        if output is not None and not (message["tool_calls"] or self.notes.problem):
            try:
                output.parse(message["content"])
            except Exception as error:  # A validator of the user's may raise anything.
                return message_of(error)
        return None
