"""Reads a request's body up to a limit, and writes JSON whatever text it holds."""

import json
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse

from papayya._util.options import whole_number
from papayya.errors import PapayyaAPIError


class Json(JSONResponse):
    """A JSON response in ASCII, since UTF-8 cannot encode the lone surrogates that a text may hold."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content, separators=(",", ":")).encode()


async def read_body(request: Request, limit: int) -> bytes:
    """Read the body, and raise a 413 as soon as it is known to be longer than `limit` bytes."""
    size, parts = whole_number(request.headers.get("content-length", "0")) or 0, []
    if size <= limit:
        size = 0
        async for part in request.stream():
            parts.append(part)
            if (size := size + len(part)) > limit:
                break
    if size > limit:
        raise PapayyaAPIError(413, f"A request's body may take up to {limit:,} bytes. Send less.")
    return b"".join(parts)
