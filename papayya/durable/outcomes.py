"""Inspects a step's result for signs that it ran but did not work."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from papayya.models.replies import Reply, field

SEVERITY = {"ok": 0, "degraded": 1, "failed": 2}

_BAD_STOP_REASONS = {
    *("length", "max_tokens", "max_output_tokens", "model_length", "token_limit", "incomplete"),
    *("model_context_window_exceeded", "schema_enforcement_failed", "insufficient_system_resource"),
    *("content_filter", "content_filtered", "guardrail_intervened", "safety", "image_safety", "recitation"),
    *("blocklist", "prohibited_content", "spii", "language", "malformed_function_call", "other"),
    *("error", "error_toxic", "error_limit", "failed", "cancelled", "abort"),
}


class Verdict(NamedTuple):
    status: str
    reason: str | None = None


OK = Verdict("ok")


@dataclass(frozen=True)
class CheckVerdict:
    """What a check says of a result: `ok`, `degraded` or `failed`, and why."""

    status: str
    reason: str

    def __post_init__(self) -> None:
        if self.status not in SEVERITY:
            raise ValueError(f"A verdict is 'ok', 'degraded' or 'failed', not {self.status!r}.")


def worst(statuses: Iterable[str]) -> str:
    return max(statuses, key=lambda status: SEVERITY.get(status, 0), default="ok")


def inspect_result(result: Any, reply: Reply, *, allow_empty: bool, allow_none: bool) -> Verdict:
    """The first inspector's objection, or `OK`."""
    reason = _reply_problem(reply, allow_empty)
    if not (reason or allow_empty or (allow_none and result is None)):
        reason = _emptiness(result)
    if not reason and _has_zero_vector(result):
        reason = "degenerate_embedding"
    return Verdict("degraded", reason) if reason else OK


def _reply_problem(reply: Reply, allow_empty: bool) -> str | None:
    stop = (reply.stop_reason or "").lower()
    if reply.refused or stop == "refusal":
        return "refusal"
    if stop in _BAD_STOP_REASONS:
        return f"llm_stop_reason:{reply.stop_reason}"
    return "llm_empty_content" if reply.empty and not allow_empty else None


def _emptiness(result: Any) -> str | None:
    if result is None:
        return "empty_none"
    if isinstance(result, str | bytes):
        return None if result.strip() else "empty_string"
    if isinstance(result, list | tuple):
        return None if len(result) else "empty_sequence"
    return "empty_dict" if isinstance(result, dict) and not len(result) else None


def _has_zero_vector(result: Any) -> bool:
    if isinstance(result, list | tuple):
        return _is_zero_vector(result) or any(_is_zero_vector(row) for row in result)
    rows = field(result, "data") or field(result, "embeddings") if type(result) not in (str, int) else None
    return isinstance(rows, list | tuple) and any(
        _is_zero_vector(vector)
        for row in rows
        for vector in (row, field(row, "embedding"), field(row, "values"))
    )


def _is_zero_vector(row: Any) -> bool:
    return (
        isinstance(row, list | tuple) and len(row) > 0 and all(isinstance(x, float) and x == 0 for x in row)
    )
