"""Checks a request's caller, their role and the body's size before FastAPI reads that body."""

from collections.abc import Callable
from typing import Annotated, Any

from fastapi import Depends, Request, Response
from fastapi.routing import APIRoute

from papayya.errors import PapayyaAPIError
from papayya.serve._http import api_keys, bodies, refusals
from papayya.serve._http.callers import Caller, Gate, is_from_own_site
from papayya.serve.people import Role


def for_roles(*any_of: Role) -> dict[str, Any]:
    """The `openapi_extra` of a route, which says who may call it. Every guarded route needs one."""
    return {"x-roles": list(any_of)}


async def _caller(request: Request) -> Any:
    return request.state.papayya_caller


CurrentCaller = Annotated[Caller, Depends(_caller)]


def guarded_route(gate: Gate | None, max_body_bytes: int) -> type[APIRoute]:
    """A class of route that answers every refusal as JSON. With a `gate`, it also checks the caller."""

    class Guarded(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Any]:
            handle = super().get_route_handler()
            roles = (self.openapi_extra or {})["x-roles"] if gate else ()

            async def guarded(request: Request) -> Response:
                try:
                    if gate is not None:
                        request.state.papayya_caller = caller = await _identify(request, gate)
                        caller.require(*roles)
                    request._body = await bodies.read_body(request, max_body_bytes)  # Starlette's cache.
                    return await handle(request)
                except refusals.EXPECTED_ERRORS as error:
                    return refusals.response_for(error)

            return guarded

    return Guarded


async def _identify(request: Request, gate: Gate) -> Caller:
    token = api_keys.bearer_in(request.headers.get("authorization", ""))
    has_key = gate.key is not None and token is not None and api_keys.is_key(token, gate.key)
    if (caller := await gate.caller(request, has_key=has_key)) is None:
        if gate.hook is not None:
            raise PapayyaAPIError(
                401, "You are not signed in, or your sign-in has expired. Nothing was done."
            )
        if token is None:
            raise PapayyaAPIError(401, "Send the server's key, as Authorization: Bearer KEY.")
        raise PapayyaAPIError(403, "That is not the server's key.")
    if caller.id is not None and _may_be_forged(request):
        raise PapayyaAPIError(403, "A request from another site needs Content-Type: application/json.")
    return caller


def _may_be_forged(request: Request) -> bool:
    """Whether another site could have had a browser post this, with the person's cookies.

    A browser posts JSON to another site only if that site has allowed it.
    """
    is_json = request.headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json"
    is_from_browser = "sec-fetch-site" in request.headers or "origin" in request.headers
    return request.method == "POST" and is_from_browser and not (is_json or is_from_own_site(request))
