"""Ties what a body writes to sessions, memories, caches and traces to its item, so that erasure can find it.

Such a write needs no lease. It is refused here once its item has been erased, because a host that was frozen
meanwhile would otherwise put the text back.
"""

from collections.abc import Callable, Mapping
from typing import Concatenate, Literal, ParamSpec, TypeVar

import sqlalchemy as sa

from papayya._ledger.ledger import Ledger, Operation
from papayya._ledger.store_tables import item_links
from papayya._ledger.tables import insert_new, items
from papayya._serialization import digests
from papayya.durable import active_context
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.errors import ItemCancelled

P = ParamSpec("P")
T = TypeVar("T")

Kind = Literal["user", "session", "turn", "memory", "cache"]
"""What a link points to: a user's, session's, trace's or vector's id, or the digest of a cache's key."""
Links = Mapping[Kind, object]


def tied(
    ledger: Ledger, operation: Operation[P, T], links: Callable[[T], Links] = lambda result: {}
) -> Callable[Concatenate[sa.Connection, P], T]:
    """Wrap a write so that it also stores the active item's `links`, which are given the write's result.

    The write raises `ItemCancelled` if the item has been erased. It is returned as it is if no item is
    active, or if the item is not in this ledger.
    """
    frame = active_context.current()
    if frame is None or not is_in(frame.attempt, ledger):
        return operation
    item = frame.attempt.id

    def write(db: sa.Connection, /, *args: P.args, **kwargs: P.kwargs) -> T:
        _keep(db, item)
        result = operation(db, *args, **kwargs)
        _insert(db, item, links(result))
        return result

    return write


def is_in(attempt: ItemAttempt, ledger: Ledger) -> bool:
    own = attempt.backend.ledger if attempt.is_open else None
    return own is not None and own.id == ledger.id


def add(db: sa.Connection, item: str, links: Links) -> None:
    """Store an item's links, leaving out those that are `None`. It is safe to repeat."""
    _keep(db, item)
    _insert(db, item, links)


def _keep(db: sa.Connection, item: str) -> None:
    """Keep the item from being deleted until the transaction ends. This lock blocks no other write."""
    found = sa.select(items.c.id).filter_by(id=item).with_for_update(read=True, key_share=True)
    if db.scalar(found) is None:
        raise ItemCancelled(f"Item {item!r} has been erased, so nothing more is stored for it.")


def _insert(db: sa.Connection, item: str, links: Links) -> None:
    pairs = [(kind, str(target)) for kind, target in links.items() if target is not None]
    rows = [{"item": item, "id": digests.digest(pair), "kind": pair[0], "target": pair[1]} for pair in pairs]
    if rows:
        db.execute(insert_new(db, item_links), rows)
