"""What a session is, wherever it is kept."""

import abc
from dataclasses import dataclass
from typing import Protocol

from papayya.models.interface import ConversationItem


class Session(abc.ABC):
    """A conversation that outlives its runs. To keep one elsewhere, write the four abstract methods."""

    session_id: str
    user_id: str | None = None
    """Whose memories its runs use."""

    @abc.abstractmethod
    async def get_items(self, limit: int | None = None) -> list[ConversationItem]:
        """Oldest first. `limit` keeps the newest."""

    @abc.abstractmethod
    async def add_items(self, items: list[ConversationItem]) -> None:
        """Append them."""

    @abc.abstractmethod
    async def pop_item(self) -> ConversationItem | None:
        """Remove the newest, and return it."""

    @abc.abstractmethod
    async def clear_session(self) -> None:
        """Delete the session."""

    async def set_items(self, items: list[ConversationItem]) -> None:
        """Replace everything, as compaction does. Override it if your store can do that atomically."""
        await self.clear_session()
        await self.add_items(items)


@dataclass(frozen=True)
class SessionSummary:
    id: str
    updated_at: str


@dataclass(frozen=True)
class SessionMessage:
    created_at: str
    role: str
    text: str


class SessionStore(Protocol):
    """Reads sessions, for people."""

    async def listing(self, *, agent: str | None = None) -> list[SessionSummary]:
        """Latest first. With `agent`, those that an agent of that name has had a turn on."""

    async def messages(self, session_id: str) -> list[SessionMessage]:
        """Oldest first. Raises `SessionNotFound`."""
