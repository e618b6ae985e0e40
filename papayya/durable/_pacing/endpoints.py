"""The pacer and the outage watch that this process has for each model at each provider."""

import os
import threading
import time
from dataclasses import dataclass

from papayya._ledger.ledger import Ledger
from papayya._util.threads import shared_loop
from papayya.durable._pacing.allowance import Allowance
from papayya.durable._pacing.health import Health
from papayya.durable._pacing.outage_watch import OutageWatch
from papayya.durable._pacing.pacer import Pacer
from papayya.durable._pacing.shared_state import SharedState

_UNUSED_SECONDS = 2 * 86400


@dataclass(eq=False)
class Endpoint:
    name: str
    """What people are shown, such as `gpt-6-luna at api.openai.com`."""
    pacer: Pacer
    watch: OutageWatch
    used_at: float = 0


_endpoints: dict[tuple[int, Ledger | None, str], Endpoint] = {}
_lock = threading.Lock()


def endpoint_for(ledger: Ledger | None, id: str, name: str) -> Endpoint:
    """Without a ledger, the endpoint's state is shared only within this process."""
    key, now = (os.getpid(), ledger, id), time.monotonic()
    with _lock:
        if (endpoint := _endpoints.get(key)) is None:
            for unused in [each for each, old in _endpoints.items() if now - old.used_at > _UNUSED_SECONDS]:
                del _endpoints[unused]
            loop = shared_loop("papayya").loop
            pacer = Pacer(SharedState(Allowance, f"{id}/allowance", ledger, loop), loop)
            watch = OutageWatch(SharedState(Health, f"{id}/health", ledger, loop), loop)
            endpoint = _endpoints[key] = Endpoint(name, pacer, watch)
        endpoint.used_at = now
    return endpoint
