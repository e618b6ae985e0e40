"""What papayya reads from a request to a model and from its reply, in one form for every protocol."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from papayya.models._protocols import fields

_HEALTHY = {
    *("stop", "stop_sequence", "stop_word", "end_turn", "end", "end_of_text", "eos", "eos_token", "normal"),
    *("complete", "completed", "done", "finished", "success", "finish_reason_stop", "null", "none"),
    *("tool_calls", "tool_call", "tool_use", "function_call", "requires_action"),
    # After these the caller asks the model to go on, or fetches the reply later.
    *("pause_turn", "compaction", "queued", "in_progress"),
}
_REFUSALS = {
    *("refusal", "content_filter", "content_filtered", "guardrail_intervened", "sensitive", "error_toxic"),
    *("safety", "image_safety", "recitation", "blocklist", "prohibited_content", "spii"),
}
_HIDDEN_PARTS = ("thinking", "redacted_thinking", "reasoning")

CUT_OFF = "stream_cut_off"
"""The stop reason that papayya gives to a stream that ended before the provider gave one."""

Shape = Literal[
    "unknown", "openai", "openai-responses", "anthropic", "gemini", "dict-openai", "dict-anthropic"
]
"""The API that a response has the form of. `dict-` marks a plain dict, as opposed to an SDK's object."""


class Message(NamedTuple):
    """One message of a conversation, as a person would read it."""

    role: str
    """`system`, `user`, `assistant` or `tool`."""
    text: str
    has_media: bool = False
    """It holds an image, a file or audio, which `text` only names."""


class Unbounded:
    """The reasons that a request's cost can have no upper bound. Each follows the words "the request"."""

    NO_LIMIT = "sets no limit on its reply"
    MEDIA = "has an image, a file or audio"
    HOSTED_TOOL = "uses a tool that the provider runs"
    STORED_INPUT = "refers to input that the provider has stored"
    REASONING = "goes to a model whose reasoning does not count towards the reply limit"
    UNREADABLE = "is in a form that papayya cannot read"
    UNPRICED = "names a model or a service tier that has no price"


@dataclass(frozen=True, kw_only=True)
class Request:
    """What a request asks of a model."""

    model: str | None = None
    endpoint: str | None = None
    """The URL, without its query or credentials."""
    messages: Sequence[Message] = ()
    size: int = 0
    """The length of the body, in bytes."""
    is_stream: bool = False
    is_embedding: bool = False
    reply_limit: int | None = None
    """The most tokens that the model may generate, over all the replies that are asked for."""
    replies: int = 1
    tier: str | None = None
    """The service tier that is asked for, such as `flex`."""
    unbounded: str | None = None
    """A reason from `Unbounded` that only the protocol can see."""


@dataclass(frozen=True, kw_only=True)
class Reply:
    """What a model's response reports about itself. The ledger stores some fields, so names never change."""

    shape: Shape = "unknown"
    id: str | None = None
    model: str | None = None
    asked_model: str | None = None
    """The model that the request named. A deployment or a gateway may answer under another name."""
    endpoint: str | None = None
    tier: str | None = None
    """The service tier that the provider used, such as `priority`."""
    stop_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    extra_input_tokens: int = 0
    """Billed as input, but left out of `prompt_tokens` by the provider."""
    extra_output_tokens: int = 0
    """Billed as output, but left out of `completion_tokens` by the provider."""
    usage: Mapping[str, Any] = field(default_factory=dict)
    """The provider's own report, which may have further units, such as audio tokens."""
    tool_uses: Mapping[str, int] = field(default_factory=dict)
    """How often the provider ran each tool that it charges for, by the price list's name for that unit."""
    text: str = ""
    calls: Sequence[str] = ()
    """The tool calls, as `call_text` writes them."""
    refused: bool = False
    empty: bool = False
    """Whether the response has a field for content, but neither text nor a tool call in it."""

    @property
    def input_tokens(self) -> int:
        """Every token that is billed as input, cached ones included."""
        cached = self.cache_read_tokens + self.cache_write_tokens
        return max((self.prompt_tokens or 0) + self.extra_input_tokens, cached)

    @property
    def output_tokens(self) -> int:
        """Every token that is billed as output, reasoning included."""
        return (self.completion_tokens or 0) + self.extra_output_tokens

    @property
    def was_declined(self) -> bool:
        """Whether the model or a filter declined to answer."""
        return self.refused or (self.stop_reason or "").lower() in _REFUSALS

    @property
    def message(self) -> Message:
        return Message("assistant", lines([self.text, *self.calls]))


class WireProtocol(Protocol):
    """The functions that each protocol's module has. They take data of any shape."""

    def is_request(self, path: str, body: dict[str, Any] | None) -> bool:
        """Whether a POST to this path asks a model something. `body` is `None` if it is no JSON object."""

    def read_request(self, path: str, body: dict[str, Any]) -> Request: ...

    def read_reply(self, response: Any) -> Reply: ...

    def ends_reply(self, event: Any) -> bool:
        """Whether this event of a stream tells its reader that the reply is over."""

    def new_text(self, event: Any) -> Any:
        """The text that an event of a stream adds to the reply, if it adds any."""

    def assemble(self, events: Sequence[Any]) -> dict[str, Any]:
        """The response that a stream's events add up to, as far as they go."""


def is_unfinished(stop_reason: object) -> bool:
    """Whether a stop reason fails to say that the reply is whole. Giving no reason at all is healthy."""
    # Gemini's chat endpoint joins two reasons, as in "function_call_filter: MALFORMED_FUNCTION_CALL".
    parts = (fields.label(stop_reason) or "").lower().split(":")
    return any(part.strip() not in _HEALTHY for part in parts if part.strip())


def worst_reason(reasons: Sequence[str | None]) -> str | None:
    """The stop reason for a response that holds several replies: the first bad one, or else the first."""
    return next(filter(is_unfinished, reasons), reasons[0] if reasons else None)


def lines(texts: Sequence[str]) -> str:
    return "\n".join(filter(None, texts))


def call_text(name: Any, arguments: Any) -> str:
    """A tool call as a line of text. It is the same however the arguments' JSON was spaced."""
    try:
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
        return f"calls {name}({json.dumps(parsed, ensure_ascii=False)})"
    except (TypeError, ValueError, RecursionError):
        return f"calls {name}({arguments})"


def message_of(role: Any, content: Any, calls: Sequence[str] = ()) -> Message:
    """A message from its content, which is text or a list of typed parts."""
    texts, has_media = [content] if isinstance(content, str) else [], False
    for part in fields.items(content):
        kind = fields.label(part, "type")
        text = (
            part if isinstance(part, str) else fields.field(part, "refusal" if kind == "refusal" else "text")
        )
        if isinstance(text, str):
            texts.append(text)
        elif kind not in _HIDDEN_PARTS:
            texts.append(f"[{kind or 'attachment'}]")
            has_media = True
    return Message("system" if role == "developer" else str(role), lines([*texts, *calls]), has_media)


def text_in(parts: Sequence[Any]) -> str:
    """The text of a reply's parts."""
    return "".join(text for part in parts if isinstance(text := fields.field(part, "text"), str))
