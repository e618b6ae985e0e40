"""Ends a dry run at the first point where its item would pay for something, or do what cannot be undone."""

from dataclasses import dataclass
from typing import Any, NoReturn

from papayya.models._protocols.readings import Request


class RehearsalOver(BaseException):
    """Unwinds the body. It is no `Exception`, so that SDKs and retry loops let it through."""


@dataclass
class Rehearsal:
    """What a dry run came to first. At most one of `request` and `obstacle` is set."""

    request: Request | None = None
    body: dict[str, Any] | None = None
    obstacle: str | None = None
    """Why the body was stopped before it made a request."""
    has_failed: bool = False
    """The obstacle is that the body raised an exception."""

    def stop_at(self, request: Request, body: dict[str, Any] | None) -> NoReturn:
        if not (self.request or self.obstacle):
            self.request, self.body = request, body
        raise RehearsalOver

    def stop_before(self, step: str) -> NoReturn:
        self.stop_because(f"step {step!r} comes first, and it needs approval or must not be repeated")

    def stop_because(self, obstacle: str) -> NoReturn:
        if not (self.request or self.obstacle):
            self.obstacle = obstacle
        raise RehearsalOver
