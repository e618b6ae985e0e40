"""Checks a request's key and size before FastAPI reads anything, and words all refusals alike."""

import logging
from collections.abc import Callable
from typing import Any

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from papayya._redaction import credentials
from papayya.errors import PapayyaAPIError, SetupError
from papayya.serve._http import api_keys
from papayya.serve._http.bodies import Json, read_body
from papayya.serve.paused_runs import Conflict
from papayya.serve.requested_run import Interrupted

logger = logging.getLogger("papayya")


def guarded_route(key: str | None, limit: int) -> type[APIRoute]:
    class Guarded(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Any]:
            handle = super().get_route_handler()

            async def guarded(request: Request) -> Response:
                try:
                    _check_key(request, key)
                    request._body = await read_body(request, limit)
                    return await handle(request)
                except HTTPException:  # FastAPI's 400, for a body that its JSON reader cannot even decode.
                    return Json({"detail": "The body must be JSON, in UTF-8, and not nested so deep."}, 422)
                except (
                    PapayyaAPIError,
                    RequestValidationError,
                    SetupError,
                    Interrupted,
                    ClientDisconnect,
                ) as error:
                    return _refusal(error)

            return guarded

    return Guarded


def _check_key(request: Request, key: str | None) -> None:
    if key is not None:
        if (given := api_keys.bearer_in(request.headers.get("authorization", ""))) is None:
            raise PapayyaAPIError(401, "Send the server's key, as Authorization: Bearer KEY.")
        if not api_keys.is_key(given, key):
            raise PapayyaAPIError(403, "That is not the server's key.")


def _refusal(error: Exception) -> Response:
    if isinstance(error, Conflict):
        return Json({"detail": error.message, "run_id": error.run_id}, 409)
    if isinstance(error, PapayyaAPIError):
        return Json(
            {"detail": error.message},
            error.status,
            {"WWW-Authenticate": "Bearer"} if error.status == 401 else None,
        )
    if isinstance(error, RequestValidationError):
        if isinstance(error.body, bytes):
            return Json({"detail": "Send the body as JSON, with Content-Type: application/json."}, 422)
        problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:10])
        return Json({"detail": credentials.shorten("; ".join(problems), 2000)}, 422)
    if isinstance(error, Interrupted):
        return Json({"detail": str(error), "run_id": error.run_id}, 503)
    if isinstance(error, SetupError):
        logger.error("%s", error)  # It names addresses, which a caller need not learn.
    return Json({"detail": "Temporal or the database is unavailable. The server's log says which."}, 503)
