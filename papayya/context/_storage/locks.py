"""Locks in a database, which every process that shares it takes in the order that it asked."""

import asyncio
import contextlib
import contextvars
import os
import uuid
from collections.abc import AsyncIterator, Iterator

import sqlalchemy as sa

from papayya._ledger.ledger import Ledger
from papayya._ledger.ownership import hosts
from papayya._ledger.ownership.hosts import LEASE_SECONDS
from papayya._ledger.store_tables import locks
from papayya._ledger.tables import insert_new, lock_name
from papayya._redaction import credentials
from papayya._serialization import digests
from papayya._util.processes import is_running, machine, process_mark
from papayya._util.threads import io_loop, result_of
from papayya.durable import active_context
from papayya.durable._steps.waiter import Waiter
from papayya.errors import UserError

_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.2

_enclosing: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar("papayya_locks", default=())
_held: dict[str, tuple[str, str]] = {}


@contextlib.asynccontextmanager
async def acquire(ledger: Ledger, name: object, title: str) -> AsyncIterator[None]:
    """A holder that dies loses it: at once on this machine, and elsewhere when its lease lapses.

    While it waits, the active item says that it is waiting for `title`.
    """
    key, token = digests.digest(name), uuid.uuid4().hex
    if any(_held.get(outer) == (ledger.id, key) for outer in _enclosing.get()):
        raise UserError(
            f"This would wait for {title}, which is waiting for it. Use another, or none, inside it."
        )
    joining = ledger.write_with_retry(_join, key, token)
    renewing, outer = io_loop().submit(_keep_renewing(ledger, token)), _enclosing.get()
    try:
        if not await result_of(joining):
            with _saying(f"waiting for {title}"):
                pause = _FIRST_PAUSE
                while not (is_first := await result_of(ledger.read_with_retry(_is_first, key, token))):
                    if is_first is None:  # This process was frozen for so long that it lost its place.
                        await result_of(joining := ledger.write_with_retry(_join, key, token))
                    await _stop_if_told()
                    await asyncio.sleep(pause := min(pause * 1.5, _LONGEST_PAUSE))
        _held[token] = ledger.id, key
        _enclosing.set((*outer, token))
        yield
    finally:
        _enclosing.set(outer)
        _held.pop(token, None)
        renewing.cancel()
        joining.add_done_callback(lambda _: ledger.write_with_retry(_leave, token))


@contextlib.contextmanager
def _saying(reason: str) -> Iterator[None]:
    if frame := active_context.current():
        frame.attempt.backend.show_waiting(credentials.shorten(reason))
    try:
        yield
    finally:
        if frame:
            frame.attempt.backend.show_waiting(None)


async def _stop_if_told() -> None:
    if (frame := active_context.current()) and frame.attempt.refuses(frame.scope):
        await frame.attempt.halt(frame.scope, Waiter(is_async=True))


async def _keep_renewing(ledger: Ledger, token: str) -> None:
    while True:
        await asyncio.sleep(LEASE_SECONDS / 4)
        await result_of(ledger.write_with_retry(_renew, token))


def _join(db: sa.Connection, name: str, token: str) -> bool | None:
    lock_name(db, name)  # Or a later number could be committed first, and both would see themselves in front.
    now = hosts.now(db)
    db.execute(locks.delete().where(locks.c.name == name, locks.c.lease_until <= now))
    holder = {"machine": machine(), "process": process_mark(os.getpid()), "lease_until": now + LEASE_SECONDS}
    db.execute(insert_new(db, locks), {"name": name, "token": token, **holder})
    return _is_first(db, name, token)


def _is_first(db: sa.Connection, name: str, token: str) -> bool | None:
    """`None` if it is not in line."""
    leased = sa.select(locks).where(locks.c.name == name, locks.c.lease_until > hosts.now(db))
    own = db.execute(leased.where(locks.c.token == token)).first()
    if own is None:
        return None
    ahead = leased.where(locks.c.number < own.number).with_only_columns(locks.c.machine, locks.c.process)
    return not any(
        each.machine != machine() or is_running(each.process) for each in db.execute(ahead.distinct()).all()
    )


def _renew(db: sa.Connection, token: str) -> None:
    now = hosts.now(db)
    db.execute(
        locks.update().where(locks.c.token == token, locks.c.lease_until > now),
        {"lease_until": now + LEASE_SECONDS},
    )


def _leave(db: sa.Connection, token: str) -> None:
    db.execute(locks.delete().where(locks.c.token == token))
