"""Reads operators' signals, whatever they hold."""

from typing import Any

from papayya.workflows.messages import Decision

ACTIONS = ("resume", "quarantine", "release", "discard")

_FIELDS = ("request_id", "reason", "by")
_TEXT_LIMIT = 2000


def read_signal(name: str, arguments: list[Any], fallback_id: str) -> Decision:
    body = arguments[0] if arguments and arguments[0] is not None else {}
    given = body if isinstance(body, dict) else {}
    texts = {key: given[key][:_TEXT_LIMIT] for key in _FIELDS if isinstance(given.get(key), str)}
    problem = None
    if name not in ACTIONS:
        problem = f"there is no such signal; use one of {', '.join(ACTIONS)}"
    elif len(arguments) > 1 or not isinstance(body, dict):
        problem = "its input must be one JSON object, or nothing"
    elif wrong := [key for key, value in body.items() if key not in texts and value is not None]:
        problem = f"it takes only the text fields {', '.join(_FIELDS)}; check {wrong[0][:50]!r}"
    elif name == "quarantine" and not texts.get("reason", "").strip():
        texts["reason"] = "quarantined by an operator"
    return Decision(
        action=name[:100],
        request_id=texts.get("request_id") or fallback_id,
        reason=texts.get("reason"),
        by=texts.get("by"),
        malformed=problem and f"Signal {name[:100]!r} was ignored: {problem}.",
    )
