"""The dashboard's security headers, and the cookie of someone who has signed in with the key."""

import hmac
import time

from starlette.requests import Request
from starlette.responses import Response

from papayya._util.options import whole_number
from papayya.serve._http import api_keys
from papayya.serve._http.loopback import is_addressed_to_loopback

_COOKIE = "papayya_session"
_SIGNED_IN_SECONDS = 12 * 3600

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
"""The headers of every response. A page may load nothing from another site, and may not be framed."""
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")


def is_local(request: Request) -> bool:
    """Whether the request is addressed to loopback and came through no proxy, which could let anyone in."""
    return is_addressed_to_loopback(request) and not any(name in request.headers for name in _PROXY_HEADERS)


def has_key(request: Request, key: str) -> bool:
    """Whether the request has the key as a bearer token, or a session cookie that has not expired."""
    if given := api_keys.bearer_in(request.headers.get("authorization", "")):
        return api_keys.is_key(given, key)
    until = (cookie := request.cookies.get(_COOKIE, "")).partition(".")[0]
    is_current = (whole_number(until) or 0) > time.time()
    return is_current and hmac.compare_digest(cookie.encode(errors="replace"), _cookie(key, until).encode())


def set_session_cookie(request: Request, response: Response, key: str) -> None:
    cookie = _cookie(key, str(int(time.time()) + _SIGNED_IN_SECONDS))
    is_secure = request.headers.get("origin", "").startswith("https:")
    # With Lax, a link from a chat or a ticket opens signed in. `is_from_own_site` protects the buttons.
    response.set_cookie(_COOKIE, cookie, _SIGNED_IN_SECONDS, secure=is_secure, httponly=True, samesite="lax")


def delete_session_cookie(response: Response) -> None:
    response.delete_cookie(_COOKIE, httponly=True)


def _cookie(key: str, until: str) -> str:
    """An expiry time, signed with the key.

    The cookie does not hold the key itself, which also opens the HTTP server, because a browser sends
    cookies to every port of a host.
    """
    signature = hmac.digest(key.encode(errors="surrogateescape"), f"dashboard {until}".encode(), "sha256")
    return f"{until}.{signature.hex()}"
