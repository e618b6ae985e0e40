"""Puts the capture of model requests in front of the transports of every `httpx2` and `httpx` client.

A client asks itself which transport to use for each request. Answering that question differently leaves the
transports alone, so mock transports and OpenTelemetry's wrappers work as before, underneath the capture.
"""

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from papayya import _runtime
from papayya._util.log import logger
from papayya._util.threads import running_loop
from papayya.durable import active_context
from papayya.durable._capture import pipeline
from papayya.durable._capture.http_call import HttpCall, is_sending
from papayya.durable._steps.waiter import run_async, run_sync
from papayya.models._protocols.recognition import may_ask_model

_HOOKED = "_transport_for_url"
_OFF = ("0", "false", "no", "off")

_hooked: set[type] = set()


@functools.cache
def install() -> None:
    """Hook each library now if it has been imported, and otherwise when it is. Importing them is slow."""
    for name in ("httpx2", "httpx"):
        wrapt.register_post_import_hook(_hook, name)


def _hook(library: ModuleType) -> None:
    for name in ("Client", "AsyncClient"):
        client: Any = getattr(library, name, None)
        if not hasattr(client, _HOOKED):
            logger.warning("papayya cannot see the model requests of this version of %s.", library.__name__)
        elif client not in _hooked:  # One library can be made an alias of the other.
            _hooked.add(client)
            setattr(client, _HOOKED, _choosing(library, getattr(client, _HOOKED)))


def _choosing(library: ModuleType, choose: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @functools.wraps(choose)
    def choose_transport(client: Any, url: Any) -> Any:
        transport, frame, meter = choose(client, url), active_context.current(), active_context.meter()
        if _runtime.current().services.rehearsal and may_ask_model(url.path):
            return _Capturing(library, transport)
        if (frame is None and meter is None) or not may_ask_model(url.path) or is_sending.get():
            return transport
        is_off = os.environ.get("PAPAYYA_CAPTURE", "").strip().lower() in _OFF
        if is_off and not (meter and meter.step.is_visible and not meter.is_checking):
            return transport
        return _Capturing(library, transport)

    return choose_transport


class _Capturing:
    """Stands in for a client's transport, for one request that may be a model's."""

    def __init__(self, library: ModuleType, transport: Any) -> None:
        self._library, self._transport = library, transport

    def handle_request(self, request: Any) -> Any:
        if request.method == "POST":
            request.read()
            if call := HttpCall.recognise(self._library, self._transport, request, is_async=False):
                return run_sync(functools.partial(pipeline.send, call))
        return self._transport.handle_request(request)

    async def handle_async_request(self, request: Any) -> Any:
        if request.method == "POST" and running_loop():  # Steps cannot wait under Trio.
            await request.aread()
            if call := HttpCall.recognise(self._library, self._transport, request, is_async=True):
                return await run_async(functools.partial(pipeline.send, call))
        return await self._transport.handle_async_request(request)
