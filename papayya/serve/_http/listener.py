"""Serves an app until a signal stops it."""

import asyncio
import signal
import socket
import threading
from collections.abc import Callable
from typing import Any

import uvicorn

from papayya._util.log import logger
from papayya._util.threads import in_thread
from papayya.errors import SetupError
from papayya.worker.shutdown import hand_over_hosts

GRACE_SECONDS = 10
"""How long requests may go on once the server is stopping. Their runs then pass to workers."""

stopping = threading.Event()
"""Set once the server is stopping. A response that would never end by itself must end then."""


def listen(app: Any, host: str, port: int, ready: Callable[[str], None], *, has_hook: bool) -> None:
    """Serve the ASGI app until SIGINT or SIGTERM. Once it is listening, `ready` is called with its URL."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        why = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise SetupError(
            f"Cannot listen on {host}, port {port}: {why}. Choose another --host or --port."
        ) from None
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again once it has stopped.
        signal.signal(number, lambda *_: None)
    # uvicorn would replace the peer's address with X-Forwarded-For, but a hook must see the proxy's own.
    config = uvicorn.Config(
        app, log_config=None, access_log=False, server_header=False, proxy_headers=not has_hook
    )
    url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    _Server(config, lambda: ready(url)).run([listener])


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, ready: Callable[[], None]) -> None:
        super().__init__(config)
        self._ready = ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        stopping.set()
        loop = asyncio.get_running_loop()
        timer = loop.call_later(GRACE_SECONDS, _hand_over)
        await super().shutdown(sockets)
        timer.cancel()


def _hand_over() -> None:
    logger.info("Handing over the runs that are still going, once their steps in flight are recorded.")
    in_thread(hand_over_hosts, name="papayya-stop")
