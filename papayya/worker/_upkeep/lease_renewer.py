"""Keeps a host's lease alive, however busy the process and its ledger connections are."""

import asyncio
import contextlib
import json
import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

from papayya._ledger.ledger import Ledger
from papayya._ledger.ownership import hosts
from papayya._timings import Timings
from papayya._util.log import logger
from papayya._util.threads import spawn

_STANDBY = Path(hosts.__file__).with_name("standby_renewer.py")


class LeaseRenewer:
    """Renews the lease from the host's loop. With Postgres, a standby process does so while that stalls.

    SQLite needs no standby, because every process that shares the file can see whether the host is running.
    """

    def __init__(self, ledger: Ledger, host_id: str, timings: Timings) -> None:
        self._ledger, self._host_id, self._timings = ledger, host_id, timings
        self._slots: Mapping[str, int] = {}
        self._standby: Popen[bytes] | None = None
        self._lock = asyncio.Lock()
        self._renewing_since: float | None = None

    @property
    def is_cut_off(self) -> bool:
        """Whether the ledger has not answered a renewal for as long as a lease lasts."""
        since = self._renewing_since
        return since is not None and time.monotonic() - since > self._timings.lease_seconds

    async def start(self) -> None:
        await self._ledger.write(hosts.renew, self._host_id, {})
        self._notify_standby()

    def advertise(self, slots: Mapping[str, int]) -> None:
        """Have each later renewal say that the host has these slots, by agent queue."""
        self._slots = slots

    async def keep_renewing(self) -> None:
        # As a task of its own, the watch also sees a stall that begins during a renewal.
        watch = spawn(_warn_of_stalls(self._timings.lease_seconds))
        try:
            while True:
                await asyncio.sleep(self._timings.lease_seconds / 4)
                await self.renew()
        finally:
            watch.cancel()

    async def renew(self) -> None:
        async with self._lock:  # An earlier renewal that is being retried must not overwrite newer slots.
            self._renewing_since = time.monotonic()
            await self._ledger.write_lease_with_retry(hosts.renew, self._host_id, self._slots)
            self._renewing_since = None
        self._notify_standby()

    def stop_standby(self) -> None:
        if (standby := self._standby) is not None:
            self._standby = None
            with standby:
                standby.kill()

    def _notify_standby(self) -> None:
        """Tell the standby that the lease has been renewed. Start a standby if none is running."""
        if (url := self._ledger.postgres_url) is None:
            return
        line = ""
        if self._standby is None or self._standby.poll() is not None:
            self.stop_standby()
            try:
                self._standby = _start_standby()
            except OSError as error:  # The host still renews for itself, and tries this again next time.
                logger.debug("Could not start the lease's standby process: %s", error)
                return
            limits = {"lease": self._timings.lease_seconds, "limit": self._timings.stall_seconds}
            path = [str(folder) for folder in sys.path]
            line = json.dumps({"url": url, "host": self._host_id, "pid": os.getpid(), "path": path, **limits})
        assert self._standby.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._standby.stdin.write(f"{line}\n".encode())


async def _warn_of_stalls(lease_seconds: float) -> None:
    interval, woken = lease_seconds / 4, time.monotonic()
    while True:
        await asyncio.sleep(interval)
        before, woken = woken, time.monotonic()
        if (late := woken - before - interval) > lease_seconds:
            logger.warning(
                "None of this process's items could move for %.0f seconds. It was suspended, or a step "
                "held the GIL. Run such a step in a process of its own.",
                late,
            )


def _start_standby() -> Popen[bytes]:
    # In a session of its own, the standby gets neither Ctrl-C nor a signal to the host's group.
    command = [sys.executable, "-P", "-S", str(_STANDBY)]
    return Popen(command, stdin=PIPE, stdout=DEVNULL, bufsize=0, start_new_session=True)
