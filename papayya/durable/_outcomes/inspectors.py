"""Inspects a step's result for signs that it ran but did not work."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from papayya.durable._outcomes.embedding_check import has_degenerate_embedding, is_empty_array
from papayya.models.reply_reader import Reply, is_unfinished

SEVERITY = {"ok": 0, "degraded": 1, "failed": 2}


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
    if not reason and has_degenerate_embedding(result):
        reason = "degenerate_embedding"
    return Verdict("degraded", reason) if reason else OK


def _reply_problem(reply: Reply, allow_empty: bool) -> str | None:
    if reply.refused or (reply.stop_reason or "").lower() == "refusal":
        return "refusal"
    if is_unfinished(reply.stop_reason):
        return f"llm_stop_reason:{reply.stop_reason}"
    return "llm_empty_content" if reply.empty and not allow_empty else None


def _emptiness(result: Any) -> str | None:
    if result is None:
        return "empty_none"
    if isinstance(result, str | bytes):
        return None if result.strip() else "empty_string"
    if isinstance(result, list | tuple):
        return None if len(result) else "empty_sequence"
    if is_empty_array(result):
        return "empty_sequence"
    return "empty_dict" if isinstance(result, dict) and not len(result) else None
