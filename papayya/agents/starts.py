"""What a run starts from, whether a caller gives it or an item's input does."""

import json
import os
from dataclasses import dataclass
from typing import Any

from papayya.agents import content
from papayya.agents.tools import as_text
from papayya.errors import InputError, UserError
from papayya.models.types import ConversationItem

_NO_INPUT = "Follow your instructions."


@dataclass(frozen=True)
class Start:
    message: str | list[dict[str, Any]]
    history: list[ConversationItem]
    context: Any = None
    user_id: str | None = None

    @property
    def items(self) -> list[ConversationItem]:
        return [*self.history, {"role": "user", "content": self.message}]

    @property
    def identity(self) -> Any:
        """What must be the same for two calls to be one run."""
        return self.message if self.user_id is None else [self.message, self.user_id]

    @property
    def as_input(self) -> dict[str, Any]:
        given = {"history": self.history or None, "context": self.context, "user_id": self.user_id}
        return {
            "message": self.message,
            **{name: value for name, value in given.items() if value is not None},
        }


def checked_message(message: Any) -> str | list[dict[str, Any]]:
    if isinstance(message, str):
        return str.__str__(message)
    parts = content.parts(message)
    try:
        return list(json.loads(json.dumps(parts)))
    except (TypeError, ValueError) as error:
        raise TypeError(f"A part of a message may hold only JSON data: {error}") from None


def checked_history(history: Any) -> list[ConversationItem]:
    if not (isinstance(history, list) and all(isinstance(item, dict) and "role" in item for item in history)):
        raise UserError('history must be a list of messages, each like {"role": "user", "content": "Hi"}.')
    return list(history)


def start_from(input: Any) -> Start:
    """Text or a list of parts is the message. So is the `message` of an object, and any other value's JSON.

    Beside `message`, an object may have `context`, `user_id` and `history`. Without `context`, its other
    keys are the context.
    """
    try:
        if isinstance(input, dict) and "message" in input:
            rest = dict(input)
            message, user_id = rest.pop("message"), rest.pop("user_id", None)
            history = rest.pop("history") if isinstance(rest.get("history"), list) else []
            context = rest.get("context", rest or None)
            user = None if user_id in (None, "") else str(user_id)
            return Start(_as_message(message), checked_history(history), context, user)
        return Start(_as_message(_NO_INPUT if input is None else input), [])
    except (ValueError, OSError, UserError) as error:
        raise InputError(f"The input is no message for an agent: {error}") from None


def _as_message(value: Any) -> str | list[dict[str, Any]]:
    try:
        return checked_message([value] if isinstance(value, os.PathLike) else value)
    except TypeError:
        return as_text(value)
