"""Stored vectors, in the groups that are searched together."""

import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from papayya._ledger.ledger import Ledger
from papayya._ledger.store_tables import spaces, vectors
from papayya._ledger.tables import insert_new
from papayya._serialization import digests
from papayya._util.threads import result_of
from papayya.context._vectors import postgres_search
from papayya.context._vectors.embedder import Embedder, Vector
from papayya.errors import UserError

MAX_MATCHES = 1000


class Hit(NamedTuple):
    id: int
    text: str
    metadata: str | None
    source: str | None
    distance: float


@dataclass(frozen=True)
class VectorCollection:
    ledger: Ledger
    id: str
    owner: str
    """The same under every model."""
    title: str
    dimensions: int

    @classmethod
    def of(cls, ledger: Ledger, whose: Sequence[str | None], embedder: Embedder) -> "VectorCollection":
        name = [*whose, embedder.model, embedder.dimensions]
        return cls(ledger, digests.digest(name), digests.digest(whose), json.dumps(name), embedder.dimensions)

    async def prepare(self) -> None:
        """Before vectors are added."""
        if not self.ledger.is_sqlite:
            await postgres_search.prepare(self.ledger, self.dimensions)

    async def nearest(self, vector: Vector, k: int) -> list[Hit]:
        if self.ledger.is_sqlite:
            from papayya.context._vectors import sqlite_search  # NumPy is slow to import.

            found = await sqlite_search.nearest(self.ledger, self.id, vector, k)
        else:
            await self.prepare()
            found = await result_of(self.ledger.write(postgres_search.nearest, self.id, vector, k))
        return sorted(map(Hit._make, found), key=lambda hit: (hit.distance, hit.id))[:k]

    def create(self, db: sa.Connection) -> None:
        row = {"id": self.id, "owner": self.owner, "title": self.title, "revision": "", "size": 0}
        db.execute(insert_new(db, spaces), row)

    def insert(self, db: sa.Connection, rows: Sequence[dict[str, Any]]) -> list[int]:
        """Each has a `text` and an `embedding`, and either `metadata` or a `document` and a `position`."""
        shared = {"space": self.id, "dimensions": self.dimensions}
        if self.ledger.is_sqlite:
            table, given = vectors, [{**shared, **row} for row in rows]
        else:
            table, given = (
                postgres_search.vectors,
                [postgres_search.row_for({**shared, **row}) for row in rows],
            )
        return list(db.scalars(table.insert().returning(table.c.id), given))


def record_change(db: sa.Connection, space: str, growth: int) -> None:
    """What a search finds has changed, so copies in memory are stale."""
    db.execute(
        spaces.update().filter_by(id=space).values(revision=uuid.uuid4().hex, size=spaces.c.size + growth)
    )


def check_search(query: object, k: object) -> bool:
    """Whether there is anything to look for."""
    if not isinstance(query, str):
        raise UserError(f"A query must be a string, not a {type(query).__name__}.")
    if type(k) is not int or not 0 <= k <= MAX_MATCHES:
        raise UserError(f"k must be a whole number from 0 to {MAX_MATCHES:,}, not {k!r}.")
    return bool(k and query.strip())


def check_store(owner: str, store: object, db_path: object, methods: Sequence[str]) -> None:
    if store is not None and db_path is not None:
        raise UserError(f"{owner} takes store= or db_path=, not both.")
    if store is not None and (isinstance(store, type) or not all(hasattr(store, name) for name in methods)):
        raise UserError(
            f"{owner}: store takes an object with the async methods {', '.join(methods)}, not {store!r}."
        )
