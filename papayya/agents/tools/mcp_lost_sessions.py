"""Recognises a session that an MCP server over HTTP has forgotten, as it does when it restarts.

The protocol has the server answer 404, which the SDK reports. Many servers answer 400 instead, which is
also the answer to a bad request in a session that is alive.
"""

import re
import uuid

import httpx2

_SESSION_HEADER = "mcp-session-id"
_PROBE = "papayya_probe"
_ABOUT_THE_SESSION = re.compile(rb"session|not initiali[sz]ed", re.I)


async def notice_lost_session(client: httpx2.AsyncClient, response: httpx2.Response) -> None:
    """A response hook that turns the refusal of a forgotten session into the 404 that the SDK knows.

    A 404 says that the call never ran, so the call is sent again. If the session is gone but the response
    does not give that as its reason, this raises `ConnectionError`: the call may have run.
    """
    request, status = response.request, response.status_code
    in_session = request.method == "POST" and _SESSION_HEADER in request.headers
    may_mean_lost = response.is_client_error and status not in (401, 404, 429)
    if not (in_session and may_mean_lost) or _PROBE in request.extensions:
        return
    blames_session = _ABOUT_THE_SESSION.search(await response.aread())
    is_suspect = blames_session or status in (400, 410)
    if is_suspect and await _status_of_listing(client, request) in (status, 404):
        if not blames_session:
            raise ConnectionError("the server no longer accepts the session")
        response.status_code = 404


async def _status_of_listing(client: httpx2.AsyncClient, refused: httpx2.Request) -> int:
    """Ask for the tools in the same session. That is harmless, and worked when the session began."""
    headers = {name: value for name, value in refused.headers.items() if name != "content-length"}
    body = {"jsonrpc": "2.0", "id": uuid.uuid4().hex, "method": "tools/list"}
    probe = client.stream("POST", refused.url, json=body, headers=headers, extensions={_PROBE: True})
    async with probe as answer:
        return answer.status_code
