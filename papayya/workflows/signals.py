"""Reads operators' signals, whatever they hold."""

import json
from collections.abc import Sequence
from typing import Any

from papayya._fences import MAX_REJECTION_CHARACTERS, to_nanos
from papayya.workflows.messages import Decision, Ruling

ACTIONS = ("approve", "reject", "resume", "quarantine", "release", "discard")
MAX_EDIT_CHARACTERS = 500_000

_FIELDS = ("request_id", "reason", "by")
_TEXT_LIMIT = 2000
_KIND_NAMES = {str: "text", bool: "true or false", dict: "a JSON object"}


def read_signal(
    name: str, arguments: list[Any] | None, fallback_id: str, actions: Sequence[str] = ACTIONS
) -> Decision:
    body = arguments[0] if arguments and arguments[0] is not None else {}
    given = dict(body) if isinstance(body, dict) else {}
    texts = {key: given[key][:_TEXT_LIMIT] for key in _FIELDS if isinstance(given.get(key), str)}
    budget = given.pop("budget_usd", None) if name == "resume" else None
    problem, ruling = None, None
    if name not in actions:
        problem = f"there is no such signal; use one of {', '.join(actions)}"
    elif arguments is None or len(arguments) > 1 or not isinstance(body, dict):
        problem = "its input must be one JSON object, or nothing"
    elif name in ("approve", "reject"):
        try:
            ruling = read_ruling(name, given)
        except ValueError as error:
            problem = str(error)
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
        ruling=ruling,
        malformed=problem and f"Signal {name[:100]!r} was ignored: {problem}.",
    )


def read_ruling(action: str, fields: dict[str, Any]) -> Ruling:
    """Raises `ValueError` for a field that is unknown or wrong: a guess could approve the wrong thing."""
    own = {"arguments": dict} if action == "approve" else {}
    kinds = {"call_id": str, "always": bool, "message": str, **own, **dict.fromkeys(_FIELDS, str)}
    given = {name: value for name, value in fields.items() if value is not None}
    for name, value in given.items():
        if name not in kinds:
            raise ValueError(f"it takes only the fields {', '.join(kinds)}; check {name[:50]!r}")
        if not isinstance(value, kinds[name]):
            raise ValueError(f"{name} must be {_KIND_NAMES[kinds[name]]}")
        if isinstance(value, str) and len(value) > MAX_REJECTION_CHARACTERS:
            raise ValueError(f"{name} is longer than {MAX_REJECTION_CHARACTERS:,} characters")
    if given.get("always") and "arguments" in given:
        raise ValueError("an edit is for one call, so give arguments or always, not both")
    try:
        edit = json.dumps(given["arguments"], allow_nan=False) if "arguments" in given else None
    except (TypeError, ValueError, RecursionError):
        raise ValueError("arguments must hold only JSON values") from None
    if edit is not None and len(edit) > MAX_EDIT_CHARACTERS:
        raise ValueError(f"arguments is longer than {MAX_EDIT_CHARACTERS:,} characters as JSON")
    return Ruling(
        approve=action == "approve",
        call_id=given.get("call_id"),
        always=given.get("always", False),
        message=given.get("message") or given.get("reason"),
        edit=edit,
    )


def _is_budget(amount: object) -> bool:
    try:
        to_nanos("budget_usd", amount)
    except ValueError:
        return False
    return True
