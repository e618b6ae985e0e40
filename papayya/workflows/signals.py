"""Reads operators' signals, whatever they hold."""

from collections.abc import Sequence
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue

from papayya.fences import to_nanos
from papayya.workflows.messages import Decision

ACTIONS = ("resume", "quarantine", "release", "discard")

_FIELDS = ("request_id", "reason", "by")
_TEXT_LIMIT = 2000


def decode(arguments: Sequence[RawValue]) -> list[Any] | None:
    try:
        return workflow.payload_converter().from_payloads([argument.payload for argument in arguments])
    except (KeyError, ValueError, RuntimeError):
        return None


def read_signal(
    name: str, arguments: list[Any] | None, fallback_id: str, actions: Sequence[str] = ACTIONS
) -> Decision:
    body = arguments[0] if arguments and arguments[0] is not None else {}
    given = dict(body) if isinstance(body, dict) else {}
    texts = {key: given[key][:_TEXT_LIMIT] for key in _FIELDS if isinstance(given.get(key), str)}
    budget = given.pop("budget_usd", None) if name == "resume" else None
    problem = None
    if name not in actions:
        problem = f"there is no such signal; use one of {', '.join(actions)}"
    elif arguments is None or len(arguments) > 1 or not isinstance(body, dict):
        problem = "its input must be one JSON object, or nothing"
    elif wrong := [key for key, value in given.items() if key not in texts and value is not None]:
        more = " and the number budget_usd" if name == "resume" else ""
        problem = f"it takes only the text fields {', '.join(_FIELDS)}{more}; check {wrong[0][:50]!r}"
    elif not _is_budget(budget):
        problem = "budget_usd must be a positive number of dollars"
    elif name == "quarantine" and not texts.get("reason", "").strip():
        texts["reason"] = "quarantined by an operator"
    return Decision(
        action=name[:100],
        request_id=texts.get("request_id") or fallback_id,
        reason=texts.get("reason"),
        by=texts.get("by"),
        budget_usd=None if problem else budget,
        malformed=problem and f"Signal {name[:100]!r} was ignored: {problem}.",
    )


def _is_budget(amount: object) -> bool:
    try:
        to_nanos("budget_usd", amount)
    except ValueError:
        return False
    return True
