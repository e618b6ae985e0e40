"""`TrustedProxy`, the authentication hook for a proxy that signs people in."""

import ipaddress
import re
from collections.abc import Iterable, Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request

from papayya._util.log import logger
from papayya.errors import UserError
from papayya.serve.people import Person, Role, checked_role

_GROUP, _EVERYONE = "group:", "*"


class TrustedProxy:
    """An authentication hook that believes the identity headers of a proxy, such as oauth2-proxy.

    The proxy must replace these headers on every request, so that a caller cannot send their own.

    Args:
        user_header: The header that has the person's id.
        roles: For each role, who has it: a person's id, `"group:NAME"`, or `"*"` for everyone whom the
            proxy lets through. Names are compared exactly.
        groups_header: The header that has the person's groups.
        separator: What stands between two groups in that header.
        addresses: The IP addresses or networks that the proxy connects from. By default it is on this
            machine. The headers of any other connection are not believed.

    Raises:
        UserError: A header, a role or an address is invalid, nobody has a role, or `roles` names a group
            and there is no `groups_header`.

    Example:
        TrustedProxy("X-Forwarded-Email", roles={"viewer": "*", "approver": ["ann@example.com"]})
    """

    def __init__(
        self,
        user_header: str,
        *,
        roles: Mapping[Role, str | Iterable[str]],
        groups_header: str | None = None,
        separator: str = ",",
        addresses: str | Iterable[str] = ("127.0.0.1", "::1"),
    ) -> None:
        for header in (user_header, *([] if groups_header is None else [groups_header])):
            if not (isinstance(header, str) and re.fullmatch(r"[A-Za-z0-9_.-]+", header)):
                raise UserError(f"{header!r} is no header's name. Give one such as X-Forwarded-Email.")
        if not (isinstance(separator, str) and separator):
            raise UserError(f'separator must be text such as "," or "|", not {separator!r}.')
        self._user_header, self._groups_header, self._separator = user_header, groups_header, separator
        given = roles.items() if isinstance(roles, Mapping) else ()
        self._grants = [(checked_role(role), who) for role, all in given for who in _texts("roles", all)]
        if not self._grants:
            raise UserError('roles gives nobody a role. Say who has each, as in roles={"viewer": "*"}.')
        if groups_header is None and any(who.startswith(_GROUP) for _, who in self._grants):
            raise UserError("A role is given to a group, so also name the header that has the groups.")
        try:
            self._networks = [ipaddress.ip_network(each) for each in _texts("addresses", addresses)]
        except ValueError as error:
            raise UserError(
                f"{error}. Give the proxy's IP address, or a network such as 10.0.0.0/24."
            ) from None

    def __call__(self, request: Request) -> Person | None:
        if not (id := _header(request, self._user_header)):
            return None
        if doubt := self._doubt_about(request):
            logger.warning("Refused the header %s. %s", self._user_header, doubt)
            raise HTTPException(403, "This request did not come through the trusted proxy.")
        groups = _header(request, self._groups_header).split(self._separator) if self._groups_header else []
        names = {_EVERYONE, *(f"{_GROUP}{group.strip()}" for group in groups)}
        if not id.startswith(_GROUP):  # Or a person could take a group's role by their name alone.
            names.add(id)
        try:
            return Person(id, [role for role, who in self._grants if who in names])
        except UserError as error:
            raise HTTPException(400, str(error)) from None

    def _doubt_about(self, request: Request) -> str | None:
        """Why the request may not be the proxy's, or `None` if it is."""
        host, port = request.client or ("", None)
        # uvicorn can replace the peer's address with one from X-Forwarded-For, which any caller can write.
        # The port is then that header's, or 0.
        listed = (each.strip() for each in ",".join(request.headers.getlist("x-forwarded-for")).split(","))
        if port == 0 or any(each.startswith((f"{host}:", f"[{host}]:")) for each in listed):
            return "X-Forwarded-For hides who connected. Start uvicorn with --no-proxy-headers."
        if not self._is_proxy(host):
            return f"It came from {host!r}, which is not among the trusted proxy's addresses."
        return None

    def _is_proxy(self, peer: str) -> bool:
        try:
            address = ipaddress.ip_address(peer)
        except ValueError:
            return False
        address = getattr(address, "ipv4_mapped", None) or address
        return any(address in network for network in self._networks)


def _texts(option: str, given: object) -> list[str]:
    texts: list[Any] = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(each, str) and each.removeprefix(_GROUP).strip() for each in texts):
        raise UserError(f"{option} takes texts that are not blank, not {given!r}.")
    return texts


def _header(request: Request, name: str) -> str:
    """A header's text. A second value means that the proxy has kept the caller's own, so it is refused."""
    if len(values := request.headers.getlist(name)) > 1:
        raise HTTPException(400, f"The header {name} came more than once. The proxy must replace it.")
    try:
        return "".join(values).encode("latin-1").decode().strip()
    except UnicodeDecodeError:
        raise HTTPException(400, f"The header {name} must be in UTF-8.") from None
