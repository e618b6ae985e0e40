"""Routes requests to pages and buttons, past the checks on access."""

import importlib.resources
import logging
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import quote, unquote

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

from papayya._ledger.open_databases import Database
from papayya._settings import Settings
from papayya._util import display_text
from papayya.client.client import AsyncResources
from papayya.dashboard import access, buttons
from papayya.dashboard.buttons import Notice
from papayya.dashboard.page_request import PageRequest, Sums, fields_in
from papayya.dashboard.pages import inbox, runs, stored_records
from papayya.dashboard.renderer import pretty, templates
from papayya.errors import PapayyaAPIError, SetupError
from papayya.serve._http import api_keys
from papayya.serve._http.bodies import read_body
from papayya.worker.connections import Connections

logger = logging.getLogger("papayya")

MAX_FORM_BYTES = 4 * 2**20

_PAGES: dict[str, tuple[str, Callable[[PageRequest], Awaitable[dict[str, Any]]]]] = {
    "/": ("runs", runs.overview),
    "/run": ("run", runs.run),
    "/item": ("item", runs.item),
    "/search": ("search", runs.search),
    "/agents": ("agents", runs.agents),
    "/inbox": ("inbox", inbox.page),
    "/cluster": ("cluster", inbox.cluster),
    "/sessions": ("sessions", stored_records.sessions),
    "/session": ("session", stored_records.session),
    "/traces": ("traces", stored_records.traces),
    "/trace": ("trace", stored_records.trace),
    "/evals": ("evals", stored_records.evaluations),
    "/eval": ("eval", stored_records.evaluation),
}
_BUTTONS = {
    "/do/approve": buttons.approve,
    "/do/reject": buttons.reject,
    "/do/resume-run": buttons.resume_run,
    "/do/cancel-run": buttons.cancel_run,
    "/do/resume-agent": buttons.resume_agent,
    "/do/item": buttons.act_on_item,
    "/do/cluster": buttons.act_on_cluster,
}
_STATIC = {"/style.css": "text/css", "/live.js": "text/javascript", "/icon.svg": "image/svg+xml"}
_NOTICE = "papayya_notice"


def create_dashboard(key: str | None) -> Starlette:
    """Without a key, it answers only requests that are addressed to loopback."""
    return Starlette(routes=[Route("/{path:path}", _Dashboard(key).respond, methods=["GET", "POST"])])


class _Dashboard:
    def __init__(self, key: str | None) -> None:
        self._key, self._sums, self._settings = key, Sums(), Settings.load()
        self._project = Connections.of(self._settings)

    async def respond(self, request: Request) -> Response:
        try:
            response = await self._route(request, request.scope["path"])
        except (PapayyaAPIError, SetupError) as error:
            status = error.status if isinstance(error, PapayyaAPIError) else 503
            response = self._render(request, "problem", {"status": status, "message": str(error)}, status)
        response.headers.update(access.HEADERS)
        return response

    async def _route(self, request: Request, path: str) -> Response:
        if path in _STATIC:
            return Response(
                (importlib.resources.files(__package__) / "static" / path[1:]).read_bytes(),
                media_type=_STATIC[path],
            )
        is_press = request.method == "POST"
        if self._key is None and not access.is_local(request):
            raise PapayyaAPIError(
                403,
                "Open it as localhost. For another name or a proxy, set PAPAYYA_API_KEY and --host 0.0.0.0.",
            )
        if is_press and not access.is_from_own_page(request):
            raise PapayyaAPIError(403, "Only the dashboard's own pages can press its buttons.")
        fields = fields_in(request.scope["query_string"])
        if is_press:
            fields |= fields_in(await read_body(request, MAX_FORM_BYTES))
        if self._key is not None and (path == "/sign-in" or not access.has_key(request, self._key)):
            return self._sign_in(request, self._key, fields)
        asking = PageRequest(
            self._project, await Database().open(), AsyncResources(self._settings), self._sums, fields
        )
        if is_press and path in _BUTTONS:
            return await self._press(request, asking, _BUTTONS[path])
        if not is_press and path == "/value":
            return PlainTextResponse(display_text.readable(pretty(await runs.value(asking))))
        if is_press or path not in _PAGES:
            raise PapayyaAPIError(404, "There is no such page.")
        name, page = _PAGES[path]
        return self._render(request, name, {**await page(asking), "waiting": await asking.sum(inbox.size)})

    async def _press(
        self, request: Request, asking: PageRequest, button: Callable[[PageRequest], Awaitable[Notice]]
    ) -> Response:
        """The page's script asks for JSON, and stays on its page. A plain form is sent back there."""
        try:
            notice = await button(asking)
        except (PapayyaAPIError, SetupError) as error:
            notice = Notice(str(error), "failed")
        self._sums.forget()
        text = display_text.printable(notice.text, 1000)
        if request.headers.get("accept") == "application/json":
            return JSONResponse({"text": text, "tone": notice.tone})
        response = RedirectResponse(_back(asking.fields), 303)
        cookie = quote(f"{notice.tone} {display_text.cut(text, 300)}", safe="")
        response.set_cookie(_NOTICE, cookie, 30, httponly=True, samesite="strict")
        return response

    def _sign_in(self, request: Request, key: str, fields: dict[str, str]) -> Response:
        given = fields.get("key") if request.method == "POST" else None
        if given is None or not api_keys.is_key(given.strip().encode(errors="replace"), key):
            back = _back(fields) if request.method == "POST" else _here(request)
            return self._render(request, "sign_in", {"back": back, "was_wrong": given is not None}, 401)
        response = RedirectResponse(_back(fields), 303)
        is_secure = request.headers.get("origin", "").startswith("https:")
        # Lax lets a link from a chat or a ticket open signed in. Buttons are guarded by their origin.
        response.set_cookie(
            access.COOKIE,
            access.new_cookie(key),
            access.SIGNED_IN_SECONDS,
            secure=is_secure,
            httponly=True,
            samesite="lax",
        )
        return response

    def _render(self, request: Request, name: str, shown: dict[str, Any], status: int = 200) -> Response:
        tone, _, notice = unquote(request.cookies.get(_NOTICE, "")).partition(" ")
        common = {"here": _here(request), "notice": notice, "tone": tone, "waiting": 0}
        temporal = self._project.ui_url if status == 200 else lambda **_: None
        response = HTMLResponse(
            templates.get_template(f"{name}.html").render({**common, **shown, "temporal": temporal}), status
        )
        if notice:
            response.delete_cookie(_NOTICE)
        return response


def _here(request: Request) -> str:
    query = request.scope["query_string"].decode("latin-1")
    return f"{request.scope['path']}?{query}" if query else str(request.scope["path"])


def _back(fields: dict[str, str]) -> str:
    """One of the dashboard's own pages."""
    back = fields.get("back", "")
    return back if back.partition("?")[0] in _PAGES and back.isascii() and back.isprintable() else "/"
