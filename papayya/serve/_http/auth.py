"""Checks a request's key and size before FastAPI reads its body."""

from collections.abc import Callable
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute

from papayya.errors import PapayyaAPIError
from papayya.serve._http import api_keys, bodies, refusals


def guarded_route(key: str | None, max_body_bytes: int) -> type[APIRoute]:
    """A class of route that requires `key` unless that is `None`, and answers every refusal as JSON."""

    class Guarded(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Any]:
            handle = super().get_route_handler()

            async def guarded(request: Request) -> Response:
                try:
                    _check_key(request, key)
                    request._body = await bodies.read_body(request, max_body_bytes)  # Starlette's cache.
                    return await handle(request)
                except refusals.EXPECTED_ERRORS as error:
                    return refusals.response_for(error)

            return guarded

    return Guarded


def _check_key(request: Request, key: str | None) -> None:
    if key is not None:
        if (given := api_keys.bearer_in(request.headers.get("authorization", ""))) is None:
            raise PapayyaAPIError(401, "Send the server's key, as Authorization: Bearer KEY.")
        if not api_keys.is_key(given, key):
            raise PapayyaAPIError(403, "That is not the server's key.")
