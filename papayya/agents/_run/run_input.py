"""What a run starts from, as a caller of `Agent.run` gives it or as an item's input holds it."""

import json
import os
from dataclasses import dataclass
from typing import Any, cast

from papayya._util.message_key import is_message_key
from papayya.agents import content
from papayya.agents._json_data import as_text
from papayya.agents._run_context.context_types import ContextType
from papayya.context._storage import database_sessions
from papayya.context.sessions import Session
from papayya.durable.agent_spec import AgentSpec
from papayya.errors import InputError, UserError
from papayya.models.interface import ConversationItem

_NO_INPUT = "Follow your instructions."
_IDS = ("user_id", "session_id")


@dataclass(frozen=True)
class RunInput:
    """A run's message, with the history before it and whatever else the run was started with."""

    message: str | list[dict[str, Any]]
    history: list[ConversationItem]
    context: Any = None
    user_id: str | None = None
    session: Session | None = None

    @property
    def session_id(self) -> str | None:
        id = getattr(self.session, "session_id", None)
        return None if id is None else str(id)

    @property
    def identity(self) -> Any:
        """What two calls with the same id must share in order to be one run."""
        return [self.message, self.user_id, self.session_id] if self.user_id or self.session else self.message

    @property
    def as_item_input(self) -> dict[str, Any]:
        """The form in which the item stores it, and from which `read_item_input` reads it."""
        given = {
            "history": self.history or None,
            "context": self.context,
            "user_id": self.user_id,
            "session_id": self.session_id,
        }
        return {"message": self.message} | {name: each for name, each in given.items() if each is not None}


@dataclass(kw_only=True, eq=False)
class ClassSpec(AgentSpec):
    """The spec of an `Agent` class. It refuses a context that does not fit before any item is made."""

    context_type: ContextType

    def arguments(self, input: Any, style: str | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if style == "input":
            _context_from(input, self.context_type)
        return super().arguments(input, style)


def checked_message(message: Any) -> str | list[dict[str, Any]]:
    """Return the message as plain text or as JSON parts. Raises `TypeError` or `ValueError`."""
    if isinstance(message, str):
        return str.__str__(message)
    parts = content.parts(message)
    try:
        return list(json.loads(json.dumps(parts)))
    except (TypeError, ValueError) as error:
        raise TypeError(f"A part of a message may hold only JSON data: {error}") from None


def is_message(item: object) -> bool:
    return isinstance(item, dict) and "role" in item


def checked_history(history: Any) -> list[ConversationItem]:
    if not (isinstance(history, list) and all(map(is_message, history))):
        raise UserError('history must be a list of messages, each like {"role": "user", "content": "Hi"}.')
    return list(history)


def checked_session(session: Any, user_id: str | None) -> Session | None:
    """Return the session that was given, or that a string names. Raises `UserError`."""
    if isinstance(session, str):
        return database_sessions.session(session, user_id=user_id)
    if session is not None and (isinstance(session, type) or not hasattr(session, "get_items")):
        raise UserError(f"session takes a Session, or the id of one as a string, not {session!r}.")
    if user_id is not None and (owner := getattr(session, "user_id", None)) not in (None, user_id):
        raise UserError(f"The session belongs to user {owner!r}, not {user_id!r}. Leave user_id out.")
    return cast(Session | None, session)


def read_item_input(input: Any, context_type: ContextType) -> RunInput:
    """Read an item's input as the input of a run, or raise `InputError`.

    Text or a list of parts is the message. So is the `message` of an object, and any other value's JSON.
    Beside `message`, an object may have `context`, `user_id`, and `session_id` or `history`. Without
    `context`, its other keys are the context.
    """
    input = _with_message_key(input)
    context = _context_from(input, context_type)
    try:
        if isinstance(input, dict) and "message" in input:
            message, ids = input["message"], [input.get(name) for name in _IDS]
            history = input["history"] if isinstance(input.get("history"), list) else []
            user, session_id = (None if id in (None, "") else str(id) for id in ids)
            if isinstance(message, str | None) and not (message or "").strip():
                raise ValueError("its message is blank")
            if session_id is not None and history:
                raise ValueError("it has both a session_id and a history")
            message, history = _as_message(message), checked_history(history)
            return RunInput(message, history, context, user, checked_session(session_id, user))
        return RunInput(_as_message(_NO_INPUT if input is None else input), [])
    except (ValueError, OSError, UserError) as error:
        raise InputError(f"The input is no message for an agent: {error}") from None


def _context_from(input: Any, context_type: ContextType) -> Any:
    """Return the context in an item's input. Raises `InputError` if it does not fit its type."""
    if not (isinstance(input := _with_message_key(input), dict) and "message" in input):
        return None
    taken = ("message", *_IDS, *(["history"] if isinstance(input.get("history"), list) else []))
    rest = {key: part for key, part in input.items() if key not in taken}
    if "context" in rest:
        return context_type.from_input(rest["context"])
    # A column such as `user_id` goes to the run, and also to the context if that has such a field.
    ids = {name: input[name] for name in _IDS if name in input and context_type.has_field(name)}
    try:
        return context_type.from_input({**rest, **ids} or None)
    except InputError:
        if rest:
            raise
        return None  # The ids were meant for the run alone.


def _with_message_key(input: Any) -> Any:
    """Rename a key such as `Message`, which a spreadsheet's column may have, to `message`."""
    if not isinstance(input, dict) or "message" in input:
        return input
    return {"message" if is_message_key(key) else key: part for key, part in input.items()}


def _as_message(value: Any) -> str | list[dict[str, Any]]:
    try:
        return checked_message([value] if isinstance(value, os.PathLike) else value)
    except TypeError:
        return as_text(value)
