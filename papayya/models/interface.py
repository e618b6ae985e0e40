"""What is sent to a model, and what comes back, whoever provides it."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Protocol, runtime_checkable

from papayya.errors import UserError

ConversationItem = dict[str, Any]
"""One message, as JSON data in the form of chat completions."""

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


@dataclass
class InputTokensDetails:
    cached_tokens: int = 0
    cache_write_tokens: int = 0


@dataclass
class OutputTokensDetails:
    reasoning_tokens: int = 0


@dataclass
class Usage:
    """The tokens of one or more model calls. The details are parts of the counts, not additions to them."""

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0
    input_tokens_details: InputTokensDetails = field(default_factory=InputTokensDetails)
    output_tokens_details: OutputTokensDetails = field(default_factory=OutputTokensDetails)

    def add(self, other: "Usage") -> None:
        """Sum every field, in place."""
        sums = [own + more for own, more in zip(counts_of(self), counts_of(other), strict=True)]
        vars(self).update(vars(usage_of(sums)))


def counts_of(usage: Usage) -> list[int]:
    """As usage is stored."""
    read, written = usage.input_tokens_details.cached_tokens, usage.input_tokens_details.cache_write_tokens
    totals = [usage.requests, usage.input_tokens, usage.output_tokens, usage.total_tokens]
    return [*totals, read, written, usage.output_tokens_details.reasoning_tokens]


def usage_of(counts: Sequence[int]) -> Usage:
    requests, input, output, total, read, written, reasoning = counts
    return Usage(
        requests, input, output, total, InputTokensDetails(read, written), OutputTokensDetails(reasoning)
    )


def usage_since(usage: Usage, earlier: Usage) -> Usage:
    return usage_of(
        [max(now - then, 0) for now, then in zip(counts_of(usage), counts_of(earlier), strict=True)]
    )


@dataclass
class ModelSettings:
    """`None` leaves a setting to the provider. One that the provider refuses ends the run with its error."""

    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None
    """The length of one response. Anthropic needs one, and gets 4096 by default."""
    tool_choice: str | None = None
    """`auto`, `required`, `none` or a tool's name. A forced choice holds until the agent calls a tool."""
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    max_retries: int | None = None
    """Extra attempts after a connection error, 408, 409, 429 or 5xx; 2 by default."""

    def __post_init__(self) -> None:
        for name in ("temperature", "top_p"):
            self._check(name, "a number", lambda value: type(value) in (int, float) and math.isfinite(value))
        self._check("max_tokens", "a whole number, 1 or more", lambda value: type(value) is int and value > 0)
        self._check(
            "max_retries", "a whole number, 0 or more", lambda value: type(value) is int and value >= 0
        )
        self._check(
            "tool_choice", "'auto', 'required', 'none' or a tool's name", lambda v: isinstance(v, str)
        )
        self._check("parallel_tool_calls", "True or False", lambda value: isinstance(value, bool))
        self._check("reasoning_effort", "'low', 'medium' or 'high'", lambda value: value in _EFFORTS)

    def _check(self, name: str, wanted: str, fits: Any) -> None:
        if (value := getattr(self, name)) is not None and not fits(value):
            raise UserError(f"ModelSettings.{name} must be {wanted}, not {value!r}.")


def forced_tool(settings: ModelSettings) -> str | None:
    """The tool that `tool_choice` names, if it names one."""
    return None if settings.tool_choice in ("auto", "required", "none") else settings.tool_choice


@dataclass
class ToolSchema:
    name: str
    description: str
    parameters: dict[str, Any]


@dataclass
class ModelRequest:
    input: list[ConversationItem]
    system_instructions: str | None = None
    model_settings: ModelSettings = field(default_factory=ModelSettings)
    tools: list[ToolSchema] = field(default_factory=list)
    output_schema: dict[str, Any] | None = None
    """The JSON schema that the final text must fit."""

    @property
    def messages(self) -> list[ConversationItem]:
        """The input, after the system prompt."""
        system = [{"role": "system", "content": self.system_instructions}] if self.system_instructions else []
        return [*system, *self.input]


@dataclass
class ModelResponse:
    output: list[ConversationItem]
    """The assistant's message comes first."""
    usage: Usage
    response_id: str | None = None
    _: KW_ONLY
    model: str | None = None
    """As the provider names it, for its price."""
    stop_reason: str | None = None
    """In the provider's words. One such as `length` makes the step degraded, and its tool calls never run."""


@dataclass
class StreamDelta:
    """A piece of a response. Text concatenates, and so do arguments for each index. The last usage counts."""

    text: str | None = None
    tool_call_index: int | None = None
    tool_call_id: str | None = None
    tool_call_name: str | None = None
    tool_call_arguments: str | None = None
    usage: Usage | None = None
    provider_blocks: list[dict[str, Any]] | None = None
    _: KW_ONLY
    response_id: str | None = None
    model: str | None = None
    stop_reason: str | None = None


@runtime_checkable
class Model(Protocol):
    """Answers requests. To stream, it also has `stream_response(request) -> AsyncIterator[StreamDelta]`.

    An attribute `model`, if it has one, names it in traces and in `set_price`.
    """

    async def get_response(self, request: ModelRequest) -> ModelResponse: ...
