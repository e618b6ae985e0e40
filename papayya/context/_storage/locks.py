"""Locks that are kept in the database, so that they work across processes. Waiters are served in order."""

import asyncio
import contextlib
import contextvars
import os
import uuid
from collections.abc import AsyncIterator, Iterator

import sqlalchemy as sa

from papayya import _runtime
from papayya._ledger.ledger import Ledger
from papayya._ledger.ownership import hosts
from papayya._ledger.store_tables import locks
from papayya._ledger.tables import insert_new, lock_name
from papayya._redaction import credentials
from papayya._serialization import digests
from papayya._util.processes import is_running, machine, process_mark
from papayya._util.threads import io_loop
from papayya.durable import active_context
from papayya.durable._steps.waiter import Waiter
from papayya.errors import UserError

_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.2

_enclosing: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar("papayya_locks", default=())
"""The tokens of the `acquire` blocks that the running code is inside."""
_acquired: dict[str, tuple[str, str]] = {}
"""The ledger id and key of each lock that this process has, by token."""


@contextlib.asynccontextmanager
async def acquire(ledger: Ledger, name: object, title: str) -> AsyncIterator[None]:
    """Wait for the lock called `name`, and keep it until the block ends.

    A process that dies loses the lock: at once for waiters on the same machine, and for others when its lease
    expires. During the wait, the active item shows that it is waiting for `title`, and can be cancelled.

    Raises:
        UserError: The caller is inside a block that has the same lock, so waiting would deadlock.
    """
    key, token = digests.digest(name), uuid.uuid4().hex
    if any(_acquired.get(outer) == (ledger.id, key) for outer in _enclosing.get()):
        raise UserError(
            f"This would wait for {title}, which is waiting for it. Use another, or none, inside it."
        )
    joining = ledger.write_with_retry(_join, key, token)
    renewing, outer = io_loop().submit(_keep_renewing(ledger, token)), _enclosing.get()
    try:
        if not await joining:
            with _shown_as_waiting(f"waiting for {title}"):
                pause = _FIRST_PAUSE
                while not (is_first := await ledger.read_with_retry(_is_first, key, token)):
                    if is_first is None:  # This process was frozen until its lease expired.
                        await (joining := ledger.write_with_retry(_join, key, token))
                    if frame := active_context.current():
                        await frame.attempt.raise_if_stopped(frame.scope, Waiter(is_async=True))
                    await asyncio.sleep(pause := min(pause * 1.5, _LONGEST_PAUSE))
        _acquired[token] = ledger.id, key
        _enclosing.set((*outer, token))
        yield
    finally:
        _enclosing.set(outer)
        _acquired.pop(token, None)
        renewing.cancel()
        joining.add_done_callback(lambda _: ledger.write_with_retry(_leave, token))


@contextlib.contextmanager
def _shown_as_waiting(reason: str) -> Iterator[None]:
    if frame := active_context.current():
        frame.attempt.backend.show_waiting(credentials.shorten(reason))
    try:
        yield
    finally:
        if frame:
            frame.attempt.backend.show_waiting(None)


def _lease_seconds() -> int:
    return _runtime.current().timings.lease_seconds


async def _keep_renewing(ledger: Ledger, token: str) -> None:
    while True:
        await asyncio.sleep(_lease_seconds() / 4)
        await ledger.write_with_retry(_renew, token)


def _join(db: sa.Connection, name: str, token: str) -> bool | None:
    """Join the lock's queue, and say whether the caller is first in it."""
    # Without this, a later number could be committed first, and two callers would both be at the front.
    lock_name(db, name)
    now = hosts.now(db)
    db.execute(locks.delete().where(locks.c.name == name, locks.c.lease_until <= now))
    holder = {"token": token, "machine": machine(), "process": process_mark(os.getpid())}
    db.execute(insert_new(db, locks), {"name": name, "lease_until": now + _lease_seconds(), **holder})
    return _is_first(db, name, token)


def _is_first(db: sa.Connection, name: str, token: str) -> bool | None:
    """Whether no live process is ahead of the token in the queue. `None` if the token is not queued."""
    leased = sa.select(locks).where(locks.c.name == name, locks.c.lease_until > hosts.now(db))
    own = db.execute(leased.where(locks.c.token == token)).first()
    if own is None:
        return None
    ahead = leased.where(locks.c.number < own.number).with_only_columns(locks.c.machine, locks.c.process)
    owners = db.execute(ahead.distinct()).all()
    return not any(owner.machine != machine() or is_running(owner.process) for owner in owners)


def _renew(db: sa.Connection, token: str) -> None:
    now = hosts.now(db)
    unexpired = locks.update().where(locks.c.token == token, locks.c.lease_until > now)
    db.execute(unexpired, {"lease_until": now + _lease_seconds()})


def _leave(db: sa.Connection, token: str) -> None:
    db.execute(locks.delete().where(locks.c.token == token))
