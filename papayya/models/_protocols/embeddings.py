"""OpenAI's embeddings API."""

from collections.abc import Sequence
from typing import Any

from papayya.models._protocols.fields import as_dict, count, field, items, label
from papayya.models._protocols.readings import Message, Reply, Request, Unbounded

_TEXTS_SHOWN = 3


def is_request(path: str, body: dict[str, Any] | None) -> bool:
    if body is None:
        return path.endswith("/v1/embeddings")
    # Azure names the model in the path.
    return path.endswith("/embeddings") and "input" in body and ("model" in body or "/deployments/" in path)


def read_request(path: str, body: dict[str, Any]) -> Request:
    given = body["input"]
    inputs = [given] if isinstance(given, str) or count(field(given, 0)) is not None else items(given)
    shown = [each if isinstance(each, str) else "[tokens]" for each in inputs[:_TEXTS_SHOWN]]
    if len(inputs) > _TEXTS_SHOWN:
        shown.append(f"[{len(inputs) - _TEXTS_SHOWN:,} more]")
    return Request(
        model=label(body, "model"),
        messages=[Message("user", "\n".join(shown))],
        is_embedding=True,
        reply_limit=0,
        unbounded=Unbounded.MEDIA if any(isinstance(each, dict) for each in inputs) else None,
    )


def read_reply(response: Any) -> Reply:
    usage = field(response, "usage")
    tokens = count(usage, "prompt_tokens") or count(usage, "total_tokens")
    return Reply(
        shape="openai",
        model=label(response, "model"),
        prompt_tokens=tokens,
        total_tokens=tokens,
        usage=as_dict(usage),
        calls=[f"[embeddings: {len(items(response, 'data')):,}]"],
    )


def ends_reply(event: Any) -> bool:
    return False


def new_text(event: Any) -> Any:
    return None


def assemble(events: Sequence[Any]) -> dict[str, Any]:
    return as_dict(field(events, -1))
