"""Writes the streams of all of a host's items to the ledger, in one transaction for each interval."""

import asyncio
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from papayya._ledger.ledger import Ledger
from papayya._ledger.ownership.leases import Lease
from papayya._ledger.rows import stream_rows
from papayya._util.threads import post, spawn

_INTERVAL_SECONDS = 0.05
_CLEAN_UP_SECONDS = 600


@dataclass
class _Backlog:
    events: list[dict[str, Any]] = field(default_factory=list)
    sent: int = 0
    """How many of those events a write has been tried for. They may no longer change."""
    written: int = 0
    """How many of the attempt's events the ledger has."""


class StreamWriter:
    """Build it on the host's loop. Any thread may call `add`."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._loop, self._lock = ledger, asyncio.get_running_loop(), threading.Lock()
        self._backlogs: dict[Lease, _Backlog] = {}
        self._is_due = False
        self._writing = asyncio.Lock()
        self._cleaned_at = -float(_CLEAN_UP_SECONDS)

    def add(self, lease: Lease, event: dict[str, Any]) -> None:
        """Queue an event. Tokens that follow one another within an interval become one event."""
        with self._lock:
            backlog = self._backlogs.setdefault(lease, _Backlog())
            last = backlog.events[-1] if len(backlog.events) > backlog.sent else {}
            if event["type"] == last.get("type") == "token" and event["message"] == last["message"]:
                last["text"] += event["text"]
            else:
                backlog.events.append(event)
            was_due, self._is_due = self._is_due, True
        if not was_due:
            post(self._loop, self._loop.call_later, _INTERVAL_SECONDS, lambda: spawn(self._write_due()))

    async def flush(self, lease: Lease) -> None:
        """Wait until the ledger has the events that an attempt has queued so far."""
        if (backlog := self._backlogs.get(lease)) is not None:
            with self._lock:
                total = backlog.written + len(backlog.events)
            while backlog.written < total and lease in self._backlogs:
                await self._write()

    async def close(self, lease: Lease) -> None:
        """Write an attempt's last events, and forget the attempt."""
        await self.flush(lease)
        with self._lock:
            self._backlogs.pop(lease, None)

    async def _write_due(self) -> None:
        while True:
            await self._write()
            if time.monotonic() - self._cleaned_at > _CLEAN_UP_SECONDS:
                self._cleaned_at = time.monotonic()
                spawn(self._delete_expired())
            await asyncio.sleep(_INTERVAL_SECONDS)
            with self._lock:
                self._is_due = any(backlog.events for backlog in self._backlogs.values())
                if not self._is_due:
                    return

    async def _write(self) -> None:
        async with self._writing:
            with self._lock:
                due = {lease: backlog for lease, backlog in self._backlogs.items() if backlog.events}
                for backlog in due.values():
                    backlog.sent = len(backlog.events)
                batches = {lease.item: (lease.epoch, b.written, list(b.events)) for lease, b in due.items()}
            if not batches:
                return
            locked = await self._ledger.write_with_retry(stream_rows.append_batches, batches)
            with self._lock:
                for backlog in (backlog for lease, backlog in due.items() if lease.item not in locked):
                    del backlog.events[: backlog.sent]
                    backlog.written, backlog.sent = backlog.written + backlog.sent, 0

    async def _delete_expired(self) -> None:
        while await self._ledger.write_with_retry(stream_rows.delete_expired):
            pass
