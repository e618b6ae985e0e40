"""The dashboard's routes: checks access, and then sends each request to its page or its button."""

import importlib.resources
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import quote, unquote

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

from papayya._settings import Settings
from papayya._util import display_text
from papayya.dashboard import access, advice, buttons, downloads, pages
from papayya.dashboard.page_request import DashboardClient, PageRequest, parse_fields
from papayya.dashboard.renderer import templates
from papayya.dashboard.value_text import pretty
from papayya.errors import NotFound, PapayyaAPIError, SetupError
from papayya.serve._http import api_keys
from papayya.serve._http.bodies import read_body
from papayya.worker.connections import Connections

MAX_FORM_BYTES = 4 * 2**20

# Each page's path, with its template and the function that gives the template's variables.
_PAGES: dict[str, tuple[str, Callable[[PageRequest], Awaitable[dict[str, Any]]]]] = {
    "/": ("runs", pages.runs),
    "/run": ("run", pages.run),
    "/diff": ("diff", pages.diff),
    "/item": ("item", pages.item),
    "/search": ("search", pages.search),
    "/tenants": ("tenants", pages.tenants),
    "/agents": ("agents", pages.agents),
    "/inbox": ("inbox", pages.inbox),
    "/cluster": ("cluster", pages.cluster),
    "/sessions": ("sessions", pages.sessions),
    "/session": ("session", pages.session),
    "/traces": ("traces", pages.traces),
    "/trace": ("trace", pages.trace),
    "/evals": ("evals", pages.reports),
    "/eval": ("eval", pages.report),
}
_BUTTONS = {
    "/do/approve": buttons.approve,
    "/do/reject": buttons.reject,
    "/do/answer": buttons.answer,
    "/do/resume-run": buttons.resume_run,
    "/do/cancel-run": buttons.cancel_run,
    "/do/resume-agent": buttons.resume_agent,
    "/do/item": buttons.act_on_item,
    "/do/cluster": buttons.act_on_cluster,
}
_STATIC = {"/style.css": "text/css", "/live.js": "text/javascript", "/icon.svg": "image/svg+xml"}
_NOTICE_COOKIE = "papayya_notice"
_NOT_LOCAL = (
    "Open the dashboard as localhost. It answers under another name, or through a proxy, only if whoever "
    "starts it opens it to the network and gives it a key."
)


def create_dashboard(key: str | None) -> Starlette:
    """The dashboard as an ASGI app. Without a key, it answers only requests addressed to loopback."""
    return Starlette(routes=[Route("/{path:path}", _Dashboard(key).respond, methods=["GET", "POST"])])


class _Dashboard:
    def __init__(self, key: str | None) -> None:
        settings = Settings.load()
        self._key, self._client = key, DashboardClient(settings)
        self._temporal_url = Connections.of(settings).ui_url

    async def respond(self, request: Request) -> Response:
        try:
            response = await self._route(request, request.scope["path"])
        except (PapayyaAPIError, SetupError) as error:
            status = error.status if isinstance(error, PapayyaAPIError) else 503
            response = _render(request, "problem", {"status": status, "message": str(error)}, status)
        response.headers.update(access.HEADERS)
        return response

    async def _route(self, request: Request, path: str) -> Response:
        if path in _STATIC:
            file = importlib.resources.files(__package__) / "static" / path[1:]
            return Response(file.read_bytes(), media_type=_STATIC[path])
        is_press = request.method == "POST"
        if self._key is None and not access.is_local(request):
            raise PapayyaAPIError(403, _NOT_LOCAL)
        if is_press and not access.is_from_own_page(request):
            raise PapayyaAPIError(403, "Only the dashboard's own pages can press its buttons.")
        fields = parse_fields(request.scope["query_string"])
        if is_press:
            fields |= parse_fields(await read_body(request, MAX_FORM_BYTES))
        if self._key is not None and (path == "/sign-in" or not access.has_key(request, self._key)):
            return _sign_in(request, self._key, fields)
        parsed = PageRequest(self._client, fields)
        if is_press and path in _BUTTONS:
            return await self._press(request, path, parsed)
        if not is_press and path == "/value":
            return PlainTextResponse(display_text.readable(pretty(await pages.value(parsed))))
        if not is_press and path == "/results":
            return await downloads.results(parsed)
        if is_press or path not in _PAGES:
            raise NotFound("There is no such page.")
        template, page = _PAGES[path]
        variables = await page(parsed)
        waiting = await self._client.inbox_views.size()
        return _render(request, template, {**variables, "waiting": waiting, "temporal": self._temporal_url})

    async def _press(self, request: Request, path: str, parsed: PageRequest) -> Response:
        """Answer `live.js` with JSON. Without that script, redirect to the page, with a notice cookie."""
        try:
            notice = await _BUTTONS[path](parsed)
        except (PapayyaAPIError, SetupError) as error:
            notice = buttons.Notice(str(error), "failed")
        self._client.clear_caches()
        text = display_text.printable(advice.for_browser(notice.text), 1000)
        if request.headers.get("accept") == "application/json":
            return JSONResponse({"text": text, "tone": notice.tone})
        response = RedirectResponse(_return_address(parsed.fields), 303)
        cookie = quote(f"{notice.tone} {display_text.cut(text, 300)}", safe="")
        response.set_cookie(_NOTICE_COOKIE, cookie, 30, httponly=True, samesite="strict")
        return response


def _sign_in(request: Request, key: str, fields: dict[str, str]) -> Response:
    """Show the form that asks for the key or, if the right key was posted, set the session cookie."""
    given = fields.get("key") if request.method == "POST" else None
    if given is None or not api_keys.is_key(given.strip().encode(errors="replace"), key):
        back = _return_address(fields) if request.method == "POST" else _own_address(request)
        return _render(request, "sign_in", {"back": back, "was_wrong": given is not None}, 401)
    response = RedirectResponse(_return_address(fields), 303)
    access.set_session_cookie(request, response, key)
    return response


def _render(request: Request, template: str, variables: dict[str, Any], status: int = 200) -> Response:
    tone, _, notice = unquote(request.cookies.get(_NOTICE_COOKIE, "")).partition(" ")
    common = {"here": _own_address(request), "notice": notice, "tone": tone, "waiting": 0}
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
    return back if back.partition("?")[0] in _PAGES and back.isascii() and back.isprintable() else "/"
