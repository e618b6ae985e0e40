"""Reads the signals that operators send, whatever they hold."""

import json
from collections.abc import Collection
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from papayya._fences import (
    MAX_DOLLARS,
    MAX_EVENT_NAME_CHARACTERS,
    MAX_JSON_CHARACTERS,
    MAX_REJECTION_CHARACTERS,
)
from papayya.workflows.messages import Decision, Event, Ruling

ITEM_SIGNALS = {
    "approve": "Let a tool call run. It takes call_id, and optionally arguments or always.",
    "reject": "Refuse a tool call. It takes call_id, and optionally message or always.",
    "event": "Answer a wait_for. It takes name and data, and optionally question_id.",
    "resume": "Continue a paused item. It optionally takes budget_usd.",
    "quarantine": "Hold the item for a person. It optionally takes reason.",
    "release": "Continue a quarantined item.",
    "discard": "Cancel a quarantined item.",
}
RUN_SIGNALS = {"resume": "Continue a paused run. It optionally takes budget_usd, the run's new cap."}

_MAX_TEXT_CHARACTERS = 2000


class _Signal(BaseModel):
    """The fields of every signal. A field's description completes the refusal "NAME must be ..."."""

    # Nothing is converted or ignored, because a guess could approve the wrong thing.
    model_config = ConfigDict(strict=True, extra="forbid", defer_build=True)

    request_id: str | None = Field(None, description="text")
    reason: str | None = Field(None, description="text")
    by: str | None = Field(None, description="text")


class _Resume(_Signal):
    budget_usd: float | None = Field(None, gt=0, le=MAX_DOLLARS, description="a positive number of dollars")


class _Reject(_Signal):
    call_id: str | None = Field(None, description="text")
    always: bool = Field(False, description="true or false")
    message: str | None = Field(None, description="text")

    @field_validator("*")
    @classmethod
    def _limit_length(cls, value: object, info: Any) -> object:
        # Pydantic's own `max_length` would refuse text that has a lone surrogate.
        if isinstance(value, str) and len(value) > MAX_REJECTION_CHARACTERS:
            raise ValueError(f"{info.field_name} is longer than {MAX_REJECTION_CHARACTERS:,} characters")
        return value


class _Approve(_Reject):
    arguments: dict[Any, Any] | None = Field(None, description="a JSON object")

    @model_validator(mode="after")
    def _edit_one_call(self) -> Self:
        if self.always and self.arguments is not None:
            raise ValueError("an edit is for one call, so give arguments or always, not both")
        return self


class _Event(_Signal):
    name: str | None = Field(None, description="text")
    data: Any = None
    question_id: str | None = Field(None, description="text")


S = TypeVar("S", bound=_Signal)


def read_signal(
    name: str, arguments: list[Any] | None, fallback_id: str, names: Collection[str] = ITEM_SIGNALS
) -> Decision:
    """Turn a signal into a decision. It never raises: a bad signal gives a decision that is `malformed`.

    `arguments` is `None` if the signal's payloads could not be decoded.
    """
    body = arguments[0] if arguments and arguments[0] is not None else {}
    given = body if isinstance(body, dict) else {}
    # Even a malformed signal is recorded with its id and sender, if it has them.
    texts = {key: value[:_MAX_TEXT_CHARACTERS] for key, value in given.items() if isinstance(value, str)}
    request_id, reason, by = map(texts.get, ("request_id", "reason", "by"))
    decision = Decision(action=name[:100], request_id=request_id or fallback_id, reason=reason, by=by)
    try:
        if name not in names:
            raise ValueError(f"there is no such signal; use one of {', '.join(names)}")
        if arguments is None or len(arguments) > 1 or not isinstance(body, dict):
            raise ValueError("its input must be one JSON object, or nothing")
        if name in ("approve", "reject"):
            decision.ruling = read_ruling(name, body)
        elif name == "event":
            # A client's signal has only the id under which the ledger has the event.
            decision.event = None if body.keys() == {"request_id"} else read_event(body)
        elif name == "resume":
            decision.budget_usd = _validate(_Resume, body).budget_usd
        else:
            _validate(_Signal, body)
        if name == "quarantine" and not (decision.reason or "").strip():
            decision.reason = "quarantined by an operator"
    except ValueError as problem:
        decision.malformed = f"Signal {decision.action!r} was ignored: {problem}."
    return decision


def read_ruling(action: str, fields: dict[str, Any]) -> Ruling:
    """Check the fields of an approval or a rejection. Raises `ValueError` if one is unknown or wrong."""
    signal = _validate(_Approve if action == "approve" else _Reject, fields)
    arguments = signal.arguments if isinstance(signal, _Approve) else None
    edit = None if arguments is None else _as_json("arguments", arguments)
    approve, message = action == "approve", signal.message or signal.reason
    return Ruling(approve=approve, call_id=signal.call_id, always=signal.always, message=message, edit=edit)


def read_event(fields: dict[str, Any], *, is_answer: bool = False) -> Event:
    """Check the fields of an event. An answer may leave out the name. Raises `ValueError`."""
    signal = _validate(_Event, fields)
    needs_name, name = signal.name is not None or not (is_answer or signal.question_id), signal.name or ""
    if needs_name and not (name.strip() and len(name) <= MAX_EVENT_NAME_CHARACTERS):
        raise ValueError(f"name must be text of 1 to {MAX_EVENT_NAME_CHARACTERS} characters")
    return Event(name=signal.name, data=_as_json("data", signal.data), question_id=signal.question_id)


def _as_json(field: str, value: Any) -> str:
    try:
        text = json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        raise ValueError(f"{field} must hold only JSON values") from None
    if len(text) > MAX_JSON_CHARACTERS:
        raise ValueError(f"{field} is longer than {MAX_JSON_CHARACTERS:,} characters as JSON")
    return text


def _validate(model: type[S], fields: dict[str, Any]) -> S:
    """Read the fields that are not null. Raises `ValueError`, whose message quotes none of their values."""
    try:
        return model.model_validate({name: value for name, value in fields.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
    if problem["type"] == "value_error":
        raise problem["ctx"]["error"]
    name = str(problem["loc"][0] if problem["loc"] else problem["input"])
    if field := model.model_fields.get(name):
        raise ValueError(f"{name} must be {field.description}")
    raise ValueError(f"it takes only the fields {', '.join(model.model_fields)}; check {name[:50]!r}")
