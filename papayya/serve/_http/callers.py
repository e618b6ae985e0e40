"""Finds out who made a request. The HTTP server and the dashboard both decide access with this."""

import inspect
from dataclasses import dataclass

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request

from papayya._redaction import credentials
from papayya._util.introspection import is_async
from papayya._util.log import logger
from papayya.errors import PapayyaAPIError, UserError
from papayya.serve.people import ROLES, Authenticate, Person, Role


@dataclass(frozen=True)
class Caller:
    """Whoever made a request, and what they may do."""

    id: str | None
    """`None` for a caller who has the key, or of whom none is asked."""
    roles: frozenset[Role]

    def require(self, *any_of: Role, to: str = "do that") -> None:
        """Raise a 403 unless the caller has one of these roles."""
        if self.roles.isdisjoint(any_of):
            raise PapayyaAPIError(403, f"{self.id} may not {to}. It takes the role {' or '.join(any_of)}.")

    def name_for(self, field: str, given: str | None) -> str | None:
        """The person that a request acts for. Only a caller who is not a person may name one."""
        if self.id is not None and given not in (None, "", self.id):
            raise PapayyaAPIError(
                403, f"You are signed in as {self.id}, and {field} is another. Leave it out."
            )
        return self.id or given or None


ANONYMOUS = Caller(None, frozenset(ROLES))


class HookRefusal(PapayyaAPIError):
    """An `HTTPException` that the hook raised. Its headers, such as a redirect's, go into the response."""

    def __init__(self, error: HTTPException) -> None:
        super().__init__(error.status_code, str(error.detail))
        self.headers = dict(error.headers or {})


@dataclass(frozen=True)
class Gate:
    """The ways in to an app: its key, its authentication hook, both or neither."""

    key: str | None
    hook: Authenticate | None

    def __post_init__(self) -> None:
        if self.key is not None and not (isinstance(self.key, str) and self.key.strip()):
            raise UserError("api_key must be text that is not blank, or None to ask for no key.")
        if self.hook is not None and (not callable(self.hook) or isinstance(self.hook, type)):
            raise UserError(
                f"authenticate takes a function of a request, or a TrustedProxy, not {self.hook!r}."
            )
        credentials.hide(self.key, lasting=True)

    @property
    def is_open(self) -> bool:
        return self.key is None and self.hook is None

    async def caller(self, request: Request, *, has_key: bool) -> Caller | None:
        """Who made the request, or `None` if that is unknown.

        The hook comes before the key. A proxy may add the key to every request, and the people that it
        names must still be held to their roles.
        """
        try:
            if self.hook is not None and (person := await _ask(self.hook, request)):
                return Caller(person.id, person.roles)
        except HTTPException as error:
            if not (has_key and error.status_code == 401):
                raise HookRefusal(error) from None
        except Exception:
            logger.exception("The authentication hook failed, so a request was refused")
            raise PapayyaAPIError(500, "The authentication hook failed. The server's log says why.") from None
        return ANONYMOUS if has_key or self.is_open else None


async def _ask(hook: Authenticate, request: Request) -> Person | None:
    # A sync hook may call a directory or a database, which would hold up every other request.
    answer = hook(request) if is_async(hook) else await run_in_threadpool(hook, request)
    person = await answer if inspect.isawaitable(answer) else answer
    if not isinstance(person, Person | None):
        raise TypeError(f"An authentication hook returns a Person or None, not a {type(person).__name__}.")
    return person


def is_from_own_site(request: Request) -> bool:
    """Whether a browser sent the request from one of this site's pages. No page can set these headers."""
    if (site := request.headers.get("sec-fetch-site")) is not None:
        return site == "same-origin"
    return request.headers.get("origin", "").partition("://")[2] == request.headers.get("host", "?")
