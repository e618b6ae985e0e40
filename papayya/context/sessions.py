"""The interfaces of sessions, wherever they are stored."""

import abc
from dataclasses import dataclass
from typing import Protocol

from papayya.models.interface import ConversationItem


class Session(abc.ABC):
    """A conversation that outlives its runs. Pass one to `Agent.run` as `session`.

    `db.session(id)` and `SQLiteSession` are built in. To store a conversation elsewhere, subclass this, set
    `session_id`, and write the four abstract methods.
    """

    session_id: str
    """The conversation's id. Runs that have the same one take place one at a time."""
    user_id: str | None = None
    """The user whose memories the session's runs use."""

    @abc.abstractmethod
    async def get_items(self, limit: int | None = None) -> list[ConversationItem]:
        """Return the messages, oldest first. With `limit`, return only that many of the newest."""

    @abc.abstractmethod
    async def add_items(self, items: list[ConversationItem]) -> None:
        """Append messages to the conversation."""

    @abc.abstractmethod
    async def pop_item(self) -> ConversationItem | None:
        """Remove the newest message and return it, or return `None` if there is none."""

    @abc.abstractmethod
    async def clear_session(self) -> None:
        """Delete the session and its messages."""

    async def set_items(self, items: list[ConversationItem]) -> None:
        """Replace all the messages, as compaction does. Override it if your store can do so atomically."""
        await self.clear_session()
        await self.add_items(items)


@dataclass(frozen=True)
class SessionSummary:
    """A session, as `SessionStore.listing` lists it."""

    id: str
    """The session's id."""
    updated_at: str
    """When the session last changed, in ISO 8601 form."""


@dataclass(frozen=True)
class SessionMessage:
    """A session's message, in a form for people to read."""

    created_at: str
    """When the message was saved, in ISO 8601 form."""
    role: str
    """Who it is from, such as `user`, `assistant` or `tool`."""
    text: str
    """Its text, and then a line for each tool call that it makes."""


class SessionStore(Protocol):
    """Lists and reads stored sessions for display. `db.sessions()` returns one."""

    async def listing(self, *, agent: str | None = None) -> list[SessionSummary]:
        """Return the sessions, most recently changed first. With `agent`, only those that it has run in."""

    async def messages(self, session_id: str) -> list[SessionMessage]:
        """Return a session's messages, oldest first. Raises `SessionNotFound` if it does not exist."""
