"""Who may see the dashboard, and who may press its buttons."""

import hmac
import time

from starlette.requests import Request

from papayya._util.options import whole_number
from papayya.serve._http import api_keys
from papayya.serve._http.loopback import is_addressed_to_loopback

COOKIE = "papayya_session"
SIGNED_IN_SECONDS = 12 * 3600

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def is_local(request: Request) -> bool:
    """A proxy brings in anyone at all."""
    return is_addressed_to_loopback(request) and not any(
        name in request.headers for name in ("forwarded", "x-forwarded-for", "x-real-ip")
    )


def is_from_own_page(request: Request) -> bool:
    """A browser says where a form was, and no page can make it lie."""
    if (site := request.headers.get("sec-fetch-site")) is not None:
        return site == "same-origin"
    return request.headers.get("origin", "").partition("://")[2] == request.headers.get("host", "?")


def has_key(request: Request, key: str) -> bool:
    if given := api_keys.bearer_in(request.headers.get("authorization", "")):
        return api_keys.is_key(given, key)
    until = (cookie := request.cookies.get(COOKIE, "")).partition(".")[0]
    is_current = (whole_number(until) or 0) > time.time()
    return is_current and hmac.compare_digest(cookie.encode(errors="replace"), _cookie(key, until).encode())


def new_cookie(key: str) -> str:
    return _cookie(key, str(int(time.time()) + SIGNED_IN_SECONDS))


def _cookie(key: str, until: str) -> str:
    """It is not the key, which also opens the API: a browser sends cookies to every port of a host."""
    signature = hmac.digest(key.encode(errors="surrogateescape"), f"dashboard {until}".encode(), "sha256")
    return f"{until}.{signature.hex()}"
