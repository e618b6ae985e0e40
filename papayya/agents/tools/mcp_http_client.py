"""The HTTP client of one connection to an MCP server. It renews credentials that the server refuses."""

import asyncio
import functools
from typing import Any

import httpx2

from papayya.agents.tools.mcp_connection import NO_CREDENTIALS
from papayya.agents.tools.mcp_headers import HeaderSource, RenewalFailed
from papayya.agents.tools.mcp_lost_sessions import notice_lost_session


class ServerClient(httpx2.AsyncClient):
    """Keeps the headers that the user's functions gave, until the server refuses them."""

    def __init__(self, source: HeaderSource, server: str) -> None:
        timeout, limits = httpx2.Timeout(30, read=None, pool=None), httpx2.Limits(max_connections=None)
        # With redirects, the headers could be sent to another host. The SDK follows the safe ones itself.
        super().__init__(headers=source.fixed, timeout=timeout, limits=limits, follow_redirects=False)
        self.event_hooks["response"].append(functools.partial(notice_lost_session, self))
        self._source, self._server = source, server
        self._renewed: dict[str, str] | None = None
        self._renewing = asyncio.Lock()

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        """Send a request. One that is refused has not run, so it is sent once more with new headers."""
        try:
            request.headers.update(sent := await self._headers_other_than(None))
            response = await super().send(request, **options)
            # Only a message is worth a renewal. The other requests listen to the server, or say goodbye.
            if response.status_code in (401, 403) and request.method == "POST" and self._source.functions:
                await response.aclose()
                for name in sent:
                    request.headers.pop(name, None)
                request.headers.update(await self._headers_other_than(sent))
                response = await super().send(request, **options)
        except RenewalFailed as problem:
            cause = f"Cannot get the headers for MCP server {self._server}: their function {problem}."
            return _refusal(request, f"{cause} Call the function yourself to see why.")
        if response.status_code != 401:
            return response
        await response.aclose()
        remedy = (
            "It also refused renewed headers, so check what their function returns."
            if self._source.functions
            else "Check its headers. If they expire, give headers= a function that renews them."
        )
        return _refusal(request, f"MCP server {self._server} refused the credentials (HTTP 401). {remedy}")

    async def _headers_other_than(self, refused: dict[str, str] | None) -> dict[str, str]:
        """Return the current headers. Requests that were refused together share one renewal."""
        async with self._renewing:
            if self._renewed is None or self._renewed is refused:
                self._renewed = await self._source.renew()
            return self._renewed


def _refusal(request: httpx2.Request, message: str) -> httpx2.Response:
    """Make a response that fails this one request with our own code, since the SDK hides the status.

    It also keeps out the server's own text, which may quote the credentials.
    """
    body = {"jsonrpc": "2.0", "id": None, "error": {"code": NO_CREDENTIALS, "message": message}}
    return httpx2.Response(401, json=body, request=request)
