"""Turns an error into the JSON response that refuses a request."""

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from papayya._redaction import credentials
from papayya._util.log import logger
from papayya.errors import PapayyaAPIError, SetupError
from papayya.serve._http.bodies import Json
from papayya.serve._http.callers import HookRefusal

UNAVAILABLE = "Temporal or the database is unavailable. The server's log says which."
EXPECTED_ERRORS = (PapayyaAPIError, HTTPException, RequestValidationError, SetupError, ClientDisconnect)
"""The errors that `response_for` takes. Any other is a fault of the server's, and a 500."""


class RunRefusal(PapayyaAPIError):
    """A refusal whose response also names the run that the caller should look at, or go on with."""

    def __init__(self, status: int, run_id: str, message: str) -> None:
        super().__init__(status, message)
        self.run_id = run_id


def response_for(error: Exception) -> Json:
    if isinstance(error, RunRefusal):
        return Json({"detail": error.message, "run_id": error.run_id}, error.status)
    if isinstance(error, HookRefusal):
        return Json({"detail": error.message}, error.status, error.headers)
    if isinstance(error, PapayyaAPIError):  # The client's `BadArgument`, `NotFound` and `WrongState` too.
        headers = {"WWW-Authenticate": "Bearer"} if error.status == 401 else None
        return Json({"detail": error.message}, error.status, headers)
    if isinstance(error, HTTPException):  # FastAPI raises this for a body that it cannot even decode.
        return Json({"detail": "The body must be JSON, in UTF-8, and not nested so deep."}, 422)
    if isinstance(error, RequestValidationError):
        if isinstance(error.body, bytes):
            return Json({"detail": "Send the body as JSON, with Content-Type: application/json."}, 422)
        problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:10])
        return Json({"detail": credentials.shorten("; ".join(problems), 2000)}, 422)
    if isinstance(error, SetupError):
        logger.error("%s", error)  # The message names addresses, which a caller need not learn.
    return Json({"detail": UNAVAILABLE}, 503)
