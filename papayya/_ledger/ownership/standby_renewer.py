"""A small process that renews a host's lease in Postgres while the host is too busy to do so.

No thread of the host can run while one of its steps holds the GIL, so this has to be another process.
The host writes its settings to standard input as one line of JSON, and then a line after each renewal of
its own. Until those lines stop, this process only sleeps, and has no database driver or connection.

It is run as a script and imports nothing of papayya's until then, so that it starts in a few milliseconds.
"""

import _thread
import json
import os
import sys
import time

_ANSWER_SECONDS = 5
_RENEW = "UPDATE papayya_hosts SET lease_until = extract(epoch FROM clock_timestamp()) + $2 WHERE id = $1"


class Standby:
    def __init__(self, settings: bytes) -> None:
        self._settings, self._parent = json.loads(settings), os.getppid()
        self._allowed_silence = self._settings["lease"] * 3 / 8
        self._last_renewal = time.monotonic()

    @property
    def _silence(self) -> float:
        return time.monotonic() - self._last_renewal

    def listen(self) -> None:
        """Note each of the host's renewals, and exit as soon as the host closes the pipe or dies."""
        while sys.stdin.buffer.readline():
            self._last_renewal = time.monotonic()
        os._exit(0)

    def watch(self) -> None:
        while os.getppid() == self._parent:  # A forked child of the host may keep the pipe open.
            if self._silence > self._allowed_silence:
                self._renew_for_host()
            time.sleep(max(self._allowed_silence - self._silence, 0.01))
        os._exit(0)

    def _renew_for_host(self) -> None:
        """Renew the lease until the host does so again, unless it is stopped or has been silent too long."""
        import asyncio
        import dataclasses
        from pathlib import Path

        settings = self._settings
        # An editable install may find papayya by a hook, which this interpreter has not loaded.
        sys.path[:] = [*settings["path"], str(Path(__file__).parents[3])]
        import psutil

        from papayya._ledger.backends import postgres_address
        from papayya._ledger.backends.postgres_connector import Connection, Connector

        address = postgres_address.parse(settings["url"])
        connector = Connector(dataclasses.replace(address, application_name="papayya-standby"))

        def deserves_lease() -> bool:
            stopped = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE)
            is_within_limit = self._silence < settings["limit"]
            return is_within_limit and psutil.Process(settings["pid"]).status() not in stopped

        async def write(db: Connection) -> None:
            if connector.needs_transactions:
                await db.execute("BEGIN;")
            await db.execute(_RENEW, settings["host"], settings["lease"])
            if connector.needs_transactions:
                await db.execute("COMMIT")

        async def renew() -> None:
            db = None
            while self._silence > self._allowed_silence and os.getppid() == self._parent:
                try:
                    if deserves_lease():
                        async with asyncio.timeout(_ANSWER_SECONDS):
                            db = db or await connector.connect(f"{_ANSWER_SECONDS}s")
                        async with asyncio.timeout(_ANSWER_SECONDS):
                            await write(db)
                except Exception:  # The host reports an outage itself. Here, the lease just lapses.
                    if db is not None:
                        db.terminate()
                    db = None
                await asyncio.sleep(settings["lease"] / 8)
            if db is not None:
                db.terminate()

        asyncio.run(renew())


if __name__ == "__main__":
    standby = Standby(sys.stdin.buffer.readline() or sys.exit())
    _thread.start_new_thread(standby.listen, ())
    standby.watch()
