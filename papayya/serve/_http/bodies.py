"""Reads a request's body up to a limit, and writes JSON whatever text it holds."""

import json
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse

from papayya._util.options import whole_number
from papayya.errors import PapayyaAPIError


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return json.dumps(content, separators=(",", ":")).encode()  # UTF-8 cannot carry a lone surrogate.


async def read_body(request: Request, limit: int) -> bytes:
    """A 413 as soon as it is known to be too long."""
    declared = request.headers.get("content-length", "0")
    size, parts = whole_number(declared) or 0, []
    if size <= limit:
        size = 0
        async for part in request.stream():
            parts.append(part)
            if (size := size + len(part)) > limit:
                break
    if size > limit:
        raise PapayyaAPIError(413, f"A request's body may take up to {limit:,} bytes. Send less.")
    return b"".join(parts)
