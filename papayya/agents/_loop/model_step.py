"""One model call of a conversation, as a step."""

import dataclasses
import functools
from typing import Any

from papayya._redaction import credentials
from papayya._serialization import digests
from papayya.agents import _user_code
from papayya.agents._loop.compaction_step import model_input
from papayya.agents._loop.conversation import Conversation
from papayya.agents._loop.journal import key_for, new_key
from papayya.agents._loop.model_call import ModelCall, request_for
from papayya.agents._setup.output_type import output_type_of
from papayya.agents.definition import Transfer, takes_agent
from papayya.durable._steps.metered_calls import RETRIES
from papayya.durable.types import TaskEntry
from papayya.errors import MaxTurnsExceeded, UserError
from papayya.models import interface
from papayya.models._wire.request_cleanup import text_of
from papayya.models.interface import (
    TRY_SECONDS,
    Model,
    ModelRequest,
    ToolSchema,
)
from papayya.models.providers import NamedModel, is_built_in, models_in, name_of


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
    chosen = models_in(conversation.shared.model or agent.model)
    model, *fallbacks = models = [NamedModel(each) if isinstance(each, str) else each for each in chosen]
    whole_request = await _request(conversation)
    request = request_for(model, whole_request)
    variant = _variant(model, request, is_first=key == first_key(conversation))
    if entry := await journal.find_or_reuse(key, variant):
        return entry, False

    hook_key, prompt = key_for(key, journal.last_execution(key)), request.system_instructions
    await conversation.call_hooks_once(hook_key, "on_llm_start", agent, prompt, list(request.input))
    conversation.stop_if_failed()
    call = ModelCall(conversation, key, whole_request)
    credentials.hide_named(request.model_settings.extra_headers or {})
    latest, retries = request.input[-1], request.model_settings.max_retries
    # A tool's result is not shown here, because its own step shows it.
    message = {"message": text_of(latest["content"])} if latest["role"] == "user" else {}
    entry = await journal.step(
        key,
        (*conversation.place, (new_key(), "llm", name_of(model))),
        conversation.label("model"),
        functools.partial(call.run_try, model),
        fallbacks=[functools.partial(call.run_try, each) for each in fallbacks],
        shown={"agent": agent.name, **message},
        notes=lambda: call.notes,
        variant=variant,
        kind="llm",
        retries=RETRIES if retries is None else retries,
        has_own_retries=retries is not None,
        timeout=TRY_SECONDS,
        is_visible=all(map(is_built_in, models)),
        returns_reply=True,
    )
    if call.response is not None:
        await conversation.call_hooks("on_llm_end", agent, call.response)
    return entry, True


def first_key(conversation: Conversation) -> str:
    """Return the key of the conversation's first model call. Later keys derive from the reply before."""
    return key_for(conversation.key, "model")


async def _request(conversation: Conversation) -> ModelRequest:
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
    return ModelRequest(
        model_input(conversation), instructions, settings, tools, output.schema if output else None
    )


def _variant(model: Model, request: ModelRequest, *, is_first: bool) -> str:
    """Hash what a replay must find unchanged in order to reuse a reply.

    Only messages since the last reply are hashed. Earlier ones were checked when their own steps were reused.
    """
    start = len(request.input)
    while start and (is_first or request.input[start - 1]["role"] != "assistant"):
        start -= 1
    asked = [
        request.system_instructions,
        interface.settings_identity(request.model_settings),
        request.output_schema,
    ]
    tools = [vars(tool) for tool in request.tools]
    return digests.digest([name_of(model), asked, tools, request.input[start:]])
