"""The dashboard's app: checks access, and then sends each request to its page or its button."""

import importlib.resources
from typing import Any
from urllib.parse import quote, unquote

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.routing import Route

from papayya._settings import Settings
from papayya._util import display_text
from papayya.dashboard import access, advice, routes
from papayya.dashboard.buttons import Notice
from papayya.dashboard.page_request import DashboardClient, PageRequest, parse_fields
from papayya.dashboard.renderer import templates
from papayya.errors import NotFound, PapayyaAPIError, SetupError, UserError
from papayya.serve._http import api_keys
from papayya.serve._http.bodies import read_body
from papayya.serve._http.callers import Caller, Gate, HookRefusal, is_from_own_site
from papayya.serve.people import Authenticate
from papayya.worker.connections import Connections

MAX_FORM_BYTES = 4 * 2**20

_STATIC = {"/style.css": "text/css", "/live.js": "text/javascript", "/icon.svg": "image/svg+xml"}
_NOTICE_COOKIE = "papayya_notice"
_NOT_LOCAL = (
    "Open the dashboard as localhost. It answers under another name, or through a proxy, only if whoever "
    "starts it opens it to the network and gives it a key, or tells it how people sign in."
)
_SIGNED_OUT = "You are not signed in. Sign in, and then open this page again."
_LOST = "Nothing was done, because your sign-in had expired."


def create_dashboard(
    api_key: str | None = None, *, authenticate: Authenticate | None = None, sign_out_url: str | None = None
) -> Starlette:
    """Make the ASGI app that `papayya ui` runs. It must be served at the root of its host.

    With neither `api_key` nor `authenticate`, it answers only requests that are addressed to loopback.

    Args:
        api_key: The key with which anyone can sign in, and then do everything.
        authenticate: The same hook as `papayya.serve.create_app` takes. People are held to their roles.
        sign_out_url: Where "Sign out" leads for the hook's people, such as `"/oauth2/sign_out"`.

    Raises:
        UserError: `api_key` is blank, `authenticate` is not callable, or `sign_out_url` is not a path or a
            web address, or is given without `authenticate`.
    """
    if sign_out_url is not None and authenticate is None:
        raise UserError("A sign-out address is for the people of a hook or a proxy. Give one of those too.")
    if sign_out_url is not None and not str(sign_out_url).startswith(("/", "https://", "http://")):
        raise UserError(f"The sign-out address must be a path or a web address, not {sign_out_url!r}.")
    dashboard = _Dashboard(Gate(api_key, authenticate), sign_out_url)
    return Starlette(routes=[Route("/{path:path}", dashboard.respond, methods=["GET", "POST"])])


class _Dashboard:
    def __init__(self, gate: Gate, sign_out_url: str | None) -> None:
        settings = Settings.load()
        self._gate, self._sign_out_url, self._client = gate, sign_out_url, DashboardClient(settings)
        self._temporal_url = Connections.of(settings).ui_url

    async def respond(self, request: Request) -> Response:
        try:
            response = await self._route(request, request.scope["path"])
        except (PapayyaAPIError, SetupError) as error:
            response = _refusal(request, error)
        response.headers.update(access.HEADERS)
        return response

    async def _route(self, request: Request, path: str) -> Response:
        if path in _STATIC:
            file = importlib.resources.files(__package__) / "static" / path[1:]
            return Response(file.read_bytes(), media_type=_STATIC[path])
        gate, is_press = self._gate, request.method == "POST"
        if gate.is_open and not access.is_local(request):
            raise PapayyaAPIError(403, _NOT_LOCAL)
        if is_press and not is_from_own_site(request):
            raise PapayyaAPIError(403, "Only the dashboard's own pages can press its buttons.")
        fields = parse_fields(request.scope["query_string"])
        if is_press:
            request._body = await read_body(request, MAX_FORM_BYTES)  # Starlette's cache, for the hook.
            fields |= parse_fields(request._body)
        if gate.key is not None and path == "/sign-in":
            return _sign_in(request, gate.key, fields)
        if gate.key is not None and is_press and path == "/sign-out":
            return _sign_out()
        caller = await gate.caller(
            request, has_key=gate.key is not None and access.has_key(request, gate.key)
        )
        if caller is None and gate.key is not None and not _wants_json(request):
            return _sign_in_page(request, fields, was_lost=is_press)
        if caller is None:
            raise PapayyaAPIError(401, f"{_LOST} Sign in, and then do it again." if is_press else _SIGNED_OUT)
        self._show_as(request, caller)
        return await self._serve(request, path, PageRequest(self._client, fields, caller))

    def _show_as(self, request: Request, caller: Caller) -> None:
        """Tell every page, including a refusal's, who is signed in and which buttons are theirs."""
        request.state.papayya_shown = {
            "visitor": caller,
            "pressable": {path for path, (role, _) in routes.BUTTONS.items() if role in caller.roles},
            "has_key": caller.id is None and self._gate.key is not None,
            "sign_out_url": self._sign_out_url,
        }

    async def _serve(self, request: Request, path: str, parsed: PageRequest) -> Response:
        parsed.caller.require(routes.READING_ROLE, to="open the dashboard")
        is_press = request.method == "POST"
        if is_press and path in routes.BUTTONS:
            return await self._press(request, path, parsed)
        if not is_press and path in routes.DOWNLOADS:
            return await routes.DOWNLOADS[path](parsed)
        if is_press or path not in routes.PAGES:
            raise NotFound("There is no such page.")
        template, page = routes.PAGES[path]
        variables = await page(parsed)
        waiting = await self._client.inbox_views.size()
        return _render(request, template, {**variables, "waiting": waiting, "temporal": self._temporal_url})

    async def _press(self, request: Request, path: str, parsed: PageRequest) -> Response:
        """Answer `live.js` with JSON. Without that script, redirect to the page, with a notice cookie."""
        role, button = routes.BUTTONS[path]
        parsed.caller.require(role)
        try:
            notice = await button(parsed)
        except (PapayyaAPIError, SetupError) as error:
            notice = Notice(str(error), "failed")
        self._client.clear_caches()
        text = display_text.printable(advice.for_browser(notice.text), 1000)
        if _wants_json(request):
            return JSONResponse({"text": text, "tone": notice.tone})
        return _redirect(_return_address(parsed.fields), Notice(text, notice.tone))


def _sign_in(request: Request, key: str, fields: dict[str, str]) -> Response:
    """Set the session cookie if the right key was posted, and otherwise ask for the key."""
    given, was_lost = fields.get("key") if request.method == "POST" else None, "lost" in fields
    if given is None or not api_keys.is_key(given.strip().encode(errors="replace"), key):
        return _sign_in_page(request, fields, was_lost=was_lost, was_wrong=given is not None)
    notice = Notice(f"{_LOST} You are signed in now, so do it again.", "failed") if was_lost else None
    response = _redirect(_return_address(fields), notice)
    access.set_session_cookie(request, response, key)
    return response


def _sign_in_page(
    request: Request, fields: dict[str, str], *, was_lost: bool, was_wrong: bool = False
) -> Response:
    back = _return_address(fields) if request.method == "POST" else _own_address(request)
    variables = {"back": back, "was_wrong": was_wrong, "lost": _LOST if was_lost else None}
    return _render(request, "sign_in", variables, 401)


def _sign_out() -> Response:
    response = _redirect("/", Notice("You have signed out."))
    access.delete_session_cookie(response)
    return response


def _refusal(request: Request, error: PapayyaAPIError | SetupError) -> Response:
    status = error.status if isinstance(error, PapayyaAPIError) else 503
    response: Response
    if _wants_json(request):
        response = JSONResponse({"text": display_text.printable(str(error), 1000), "tone": "failed"}, status)
    else:
        response = _render(request, "problem", {"status": status, "message": str(error)}, status)
    if isinstance(error, HookRefusal):
        response.headers.update(error.headers)
    return response


def _wants_json(request: Request) -> bool:
    return request.method == "POST" and request.headers.get("accept") == "application/json"


def _redirect(address: str, notice: Notice | None) -> Response:
    response = RedirectResponse(address, 303)
    if notice is not None:
        cookie = quote(f"{notice.tone} {display_text.cut(notice.text, 300)}", safe="")
        response.set_cookie(_NOTICE_COOKIE, cookie, 30, httponly=True, samesite="strict")
    return response


def _render(request: Request, template: str, variables: dict[str, Any], status: int = 200) -> Response:
    tone, _, notice = unquote(request.cookies.get(_NOTICE_COOKIE, "")).partition(" ")
    common = {"here": _own_address(request), "notice": notice, "tone": tone, "waiting": 0}
    common |= getattr(request.state, "papayya_shown", {})
    response = HTMLResponse(templates.get_template(f"{template}.html").render(common | variables), status)
    if notice:
        response.delete_cookie(_NOTICE_COOKIE)
    return response


def _own_address(request: Request) -> str:
    query = request.scope["query_string"].decode("latin-1")
    return f"{request.scope['path']}?{query}" if query else str(request.scope["path"])


def _return_address(fields: dict[str, str]) -> str:
    """The page that a form came from. Anything but one of the dashboard's own pages becomes `/`."""
    back = fields.get("back", "")
    return back if back.partition("?")[0] in routes.PAGES and back.isascii() and back.isprintable() else "/"
