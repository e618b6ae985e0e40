"""The types that are sent to a model and returned by it, whoever provides the model."""

import json
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Annotated, Any, Protocol, runtime_checkable

from papayya._util.options import MustBe, check_value
from papayya.errors import UserError

ConversationItem = dict[str, Any]
"""One message in the form of OpenAI's chat completions, such as `{"role": "user", "content": "Hi"}`."""

TRY_SECONDS = 1800
"""The limit on one try of a model call that papayya makes."""

_Number = Annotated[float | None, MustBe("a number", allow_inf_nan=False)]
_EFFORTS = "^(none|minimal|low|medium|high|xhigh|max)$"


@dataclass
class InputTokensDetails:
    """The parts of `Usage.input_tokens` that involve the provider's prompt cache."""

    cached_tokens: int = 0
    """The tokens that were read from the cache."""
    cache_write_tokens: int = 0
    """The tokens that were written to the cache."""


@dataclass
class OutputTokensDetails:
    """The parts of `Usage.output_tokens` that are not visible text."""

    reasoning_tokens: int = 0
    """The tokens that the model spent on reasoning."""


@dataclass
class Usage:
    """The requests and tokens of one or more model calls."""

    requests: int = 0
    """The number of calls."""
    input_tokens: int = 0
    """The tokens that were sent, cached ones included."""
    output_tokens: int = 0
    """The tokens that were generated, reasoning included."""
    total_tokens: int = 0
    """The input and output tokens together."""
    input_tokens_details: InputTokensDetails = field(default_factory=InputTokensDetails)
    """How many of the input tokens involved the prompt cache."""
    output_tokens_details: OutputTokensDetails = field(default_factory=OutputTokensDetails)
    """How many of the output tokens were reasoning."""

    def add(self, other: "Usage") -> None:
        """Add each of `other`'s counts to this usage, in place."""
        sums = [own + more for own, more in zip(counts_of(self), counts_of(other), strict=True)]
        vars(self).update(vars(usage_of(sums)))


def counts_of(usage: Usage) -> list[int]:
    """The usage as a flat list, which is how it is stored. The order must never change."""
    read, written = usage.input_tokens_details.cached_tokens, usage.input_tokens_details.cache_write_tokens
    totals = [usage.requests, usage.input_tokens, usage.output_tokens, usage.total_tokens]
    return [*totals, read, written, usage.output_tokens_details.reasoning_tokens]


def usage_of(counts: Sequence[int]) -> Usage:
    """The inverse of `counts_of`."""
    requests, input, output, total, read, written, reasoning = counts
    details = InputTokensDetails(read, written), OutputTokensDetails(reasoning)
    return Usage(requests, input, output, total, *details)


def usage_since(usage: Usage, earlier: Usage) -> Usage:
    """What `usage` has gained since it was `earlier`."""
    pairs = zip(counts_of(usage), counts_of(earlier), strict=True)
    return usage_of([max(now - then, 0) for now, then in pairs])


@dataclass
class ModelSettings:
    """The settings for an agent's model calls. A setting that is `None` is left to the provider.

    If the provider refuses a setting, the run ends with the provider's error.

    Example:
        ```python
        Support(model_settings=ModelSettings(temperature=0, max_tokens=500))
        ```

    Raises:
        UserError: A setting has the wrong type, or is out of range.
    """

    temperature: _Number = None
    """How random the sampling is. Lower values give more repeatable responses."""
    top_p: _Number = None
    """Sample only from the most likely tokens that together have this probability."""
    max_tokens: Annotated[int | None, MustBe("a whole number, 1 or more", ge=1)] = None
    """The most tokens in one response. Anthropic requires a limit, and is sent 4,096 by default."""
    tool_choice: Annotated[str | None, MustBe("'auto', 'required', 'none' or a tool's name")] = None
    """`auto`, `required`, `none` or a tool's name. A forced choice lasts until the agent calls a tool."""
    parallel_tool_calls: Annotated[bool | None, MustBe("True or False")] = None
    """Whether one response may call several tools, which then run at the same time."""
    reasoning_effort: Annotated[str | None, MustBe("'low', 'medium' or 'high'", pattern=_EFFORTS)] = None
    """`none`, `minimal`, `low`, `medium`, `high`, `xhigh` or `max`. Not every model takes each."""
    max_retries: Annotated[int | None, MustBe("a whole number, 0 or more", ge=0)] = None
    """How often a call is retried after a connection error, 408, 409, 429 or 5xx. The default is 2."""
    _: KW_ONLY
    extra_body: Annotated[dict[str, Any] | None, MustBe("a dict")] = None
    """More fields for the request's JSON, in the provider's own terms, such as `{"service_tier": "flex"}`.

    A field replaces papayya's field of the same name, except that objects are merged and `tools` are added
    to the agent's own. That is how to give a model a hosted tool: `{"tools": [{"type": "web_search"}]}`.
    """
    extra_headers: dict[str, str] | None = field(default=None, repr=False)
    """More HTTP headers for the request. No record of the request has them."""

    def __post_init__(self) -> None:
        for setting in fields(ModelSettings):
            if (value := getattr(self, setting.name)) is not None:
                check_value(f"ModelSettings.{setting.name}", value, setting.type, UserError)
        try:
            json.dumps(self.extra_body, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise UserError(f"ModelSettings.extra_body must be JSON data: {error}.") from None
        if taken := [
            name for name in ("model", "messages", "input", "stream") if name in (self.extra_body or ())
        ]:
            raise UserError(
                f"ModelSettings.extra_body cannot set {taken[0]!r}, which papayya writes. Remove it."
            )
        headers = {} if self.extra_headers is None else self.extra_headers
        texts = [*headers, *headers.values()] if isinstance(headers, dict) else [None]
        if not all(isinstance(text, str) and text.isascii() and text.isprintable() for text in texts):
            # The value is not shown, since it may hold a key.
            raise UserError("ModelSettings.extra_headers must be a dict of names and values, in ASCII text.")


def settings_identity(settings: ModelSettings) -> dict[str, Any]:
    """The settings that decide what a model answers. Stored digests are made from this, so keep it stable."""
    unused = ("extra_headers",) if settings.extra_body else ("extra_headers", "extra_body")
    return {name: value for name, value in vars(settings).items() if name not in unused}


def forced_tool(settings: ModelSettings) -> str | None:
    """The tool that `tool_choice` names, if it names one."""
    return None if settings.tool_choice in ("auto", "required", "none") else settings.tool_choice


@dataclass
class ToolSchema:
    """A tool, as it is described to a model."""

    name: str
    """The name that the model calls the tool by."""
    description: str
    """What the tool does, and when to use it."""
    parameters: dict[str, Any]
    """The JSON schema of the tool's arguments."""


@dataclass
class ModelRequest:
    """Everything that a `Model` is given for one call."""

    input: list[ConversationItem]
    """The conversation, oldest message first, without the system prompt."""
    system_instructions: str | None = None
    """The system prompt."""
    model_settings: ModelSettings = field(default_factory=ModelSettings)
    """The settings for this call."""
    tools: list[ToolSchema] = field(default_factory=list)
    """The tools that the model may call."""
    output_schema: dict[str, Any] | None = None
    """The JSON schema that the final text must fit, if the agent has an `output_type`."""

    @property
    def messages(self) -> list[ConversationItem]:
        """A new list of the system prompt, if there is one, followed by `input`."""
        system = [{"role": "system", "content": self.system_instructions}] if self.system_instructions else []
        return [*system, *self.input]


@dataclass
class ModelResponse:
    """What a `Model` returns for one call."""

    output: list[ConversationItem]
    """The new messages. The first is the assistant's, with its `content` and `tool_calls`."""
    usage: Usage
    """The call's tokens."""
    response_id: str | None = None
    """The provider's id for the response."""
    _: KW_ONLY
    model: str | None = None
    """The model that answered, as the provider names it. The price is looked up by this name."""
    stop_reason: str | None = None
    """Why the model stopped, in the provider's words.

    Leave it out, or give a reason such as `stop` or `tool_calls`, if the response is whole. Any other reason
    makes the step degraded, and the response's tool calls are not run.
    """


@dataclass
class StreamDelta:
    """One piece of a streamed response. A piece sets only the fields that it has news of."""

    text: str | None = None
    """Text to append to the response."""
    tool_call_index: int | None = None
    """Which of the response's tool calls the other `tool_call_` fields are about, counting from 0."""
    tool_call_id: str | None = None
    """That call's id."""
    tool_call_name: str | None = None
    """The name of the tool that it calls."""
    tool_call_arguments: str | None = None
    """JSON text to append to that call's arguments."""
    usage: Usage | None = None
    """The usage so far. It replaces any earlier piece's."""
    provider_blocks: list[dict[str, Any]] | None = None
    """Data that the provider needs back with this message in later requests, such as signed reasoning."""
    _: KW_ONLY
    response_id: str | None = None
    """The provider's id for the response."""
    model: str | None = None
    """The model that answers, as the provider names it."""
    stop_reason: str | None = None
    """Why the model stopped, in the provider's words."""


@runtime_checkable
class Model(Protocol):
    """The interface of a language model. Implement it to use a provider that papayya does not know.

    To stream, also define `stream_response(request) -> AsyncIterator[StreamDelta]`. An optional `model`
    attribute names the model in traces and for `set_price`.
    """

    async def get_response(self, request: ModelRequest) -> ModelResponse:
        """Make one call, and return the whole response. Raise on failure: papayya does the retrying."""
