"""Inspects a step's result for signs that the step ran but did not work."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from papayya._statuses import Outcome
from papayya.durable._outcomes.embedding_check import has_degenerate_embedding, is_empty_array
from papayya.models._protocols.readings import Reply, is_unfinished

SEVERITY: dict[str, int] = {Outcome.OK: 0, Outcome.DEGRADED: 1, Outcome.FAILED: 2}
EMPTY_NONE = "empty_none"
"""The reason of a step that is degraded because it returned `None`."""


class Verdict(NamedTuple):
    """A step's outcome, and the reason for it."""

    status: Outcome
    reason: str | None = None


OK = Verdict(Outcome.OK)


@dataclass(frozen=True)
class CheckVerdict:
    """What a custom check returns to judge a step's result. A check returns `None` to raise no objection.

    A verdict counts only if it is worse than the step's outcome so far.

    Raises:
        ValueError: `status` is not one of the three outcomes.
    """

    status: str
    """`"ok"`, `"degraded"` or `"failed"`."""
    reason: str
    """A short cause. It is stored with `user:` in front, and triage groups items by it."""

    def __post_init__(self) -> None:
        as_outcome(self.status, "A verdict")


Check = Callable[[Any], CheckVerdict | None]


def as_outcome(status: str, what: str) -> Outcome:
    """Check an outcome that a user gave. `what` begins the message of the `ValueError`."""
    if status not in SEVERITY:
        raise ValueError(f"{what} is 'ok', 'degraded' or 'failed', not {status!r}.")
    return Outcome(status)


def worst(statuses: Iterable[str]) -> str:
    return max(statuses, key=lambda status: SEVERITY.get(status, 0), default=Outcome.OK.value)


def inspect_result(result: Any, bad_reply: str | None, *, allow_empty: bool, allow_none: bool) -> Verdict:
    """Degraded if the model's reply is unusable, the result is empty, or an embedding in it is all zeros."""
    reason = bad_reply
    if not (reason or allow_empty or (allow_none and result is None)):
        reason = _emptiness(result)
    if not reason and has_degenerate_embedding(result):
        reason = "degenerate_embedding"
    return Verdict(Outcome.DEGRADED, reason) if reason else OK


def reply_problem(reply: Reply, *, allow_empty: bool) -> str | None:
    """The reason that a model's reply is unusable, if it is."""
    if reply.refused or (reply.stop_reason or "").lower() == "refusal":
        return "refusal"
    if is_unfinished(reply.stop_reason):
        return f"llm_stop_reason:{reply.stop_reason}"
    return "llm_empty_content" if reply.empty and not allow_empty else None


def _emptiness(result: Any) -> str | None:
    if result is None:
        return EMPTY_NONE
    if isinstance(result, str | bytes):
        return None if result.strip() else "empty_string"
    if isinstance(result, list | tuple):
        return None if len(result) else "empty_sequence"
    if isinstance(result, dict):
        return None if len(result) else "empty_dict"
    return "empty_sequence" if not isinstance(result, int | float) and is_empty_array(result) else None
