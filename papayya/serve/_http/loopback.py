"""Keeps a server that has no key from being called by web sites that are open on its machine."""

import ipaddress
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from papayya.serve._http.bodies import Json


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_addressed_to_loopback(request: Request) -> bool:
    """Whether the `Host` header names loopback.

    Listening on loopback is not enough. A site can point its own name at 127.0.0.1 (DNS rebinding), and
    then call the server from a browser on this machine.
    """
    try:
        return is_loopback(urlsplit(f"//{request.headers.get('host', '')}").hostname or "")
    except ValueError:
        return False


class LoopbackOnly:
    """Middleware that refuses the `/agents` routes unless they are addressed to loopback.

    Triggers are exempt, because their deliveries are signed and may come through a tunnel.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope.get("path", "").startswith("/agents") and not is_addressed_to_loopback(Request(scope)):
            app = Json({"detail": "With --no-auth, call it as localhost, or give --host 0.0.0.0."}, 403)
        await app(scope, receive, send)
