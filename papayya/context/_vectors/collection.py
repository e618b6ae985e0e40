"""Collections of stored vectors, and checks of the arguments that `Memory` and `Knowledge` share."""

import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import sqlalchemy as sa

from papayya._ledger.ledger import Ledger
from papayya._ledger.store_tables import spaces, vectors
from papayya._ledger.tables import insert_new
from papayya._serialization import digests
from papayya._util.options import MustBe, check_value
from papayya.context._vectors.embedder import Embedder, Vector
from papayya.errors import UserError

_MatchCount = Annotated[int, MustBe("a whole number from 0 to 1,000", ge=0, le=1000)]


class Hit(NamedTuple):
    """A stored text that a search has found. A memory has `metadata`, and a chunk has a `source`."""

    id: int
    text: str
    metadata: str | None
    source: str | None
    distance: float


@dataclass(frozen=True)
class VectorCollection:
    """The vectors that are searched together: one user's or one directory's, under one embedding model.

    In the database a collection is a row of `papayya_spaces`, and other tables refer to it as `space`.
    """

    ledger: Ledger
    id: str
    owner: str
    """A digest of the user or the directory, which is the same under every model."""
    title: str
    """The owner, the model and the dimensions, for people to read."""
    dimensions: int

    @classmethod
    def of(cls, ledger: Ledger, owner: Sequence[str | None], embedder: Embedder) -> "VectorCollection":
        name = [*owner, embedder.model, embedder.dimensions]
        return cls(ledger, digests.digest(name), digests.digest(owner), json.dumps(name), embedder.dimensions)

    @property
    def table(self) -> sa.Table:
        """The table of vectors, as this ledger's kind of database has it."""
        return vectors if self.ledger.is_sqlite else _postgres_search().vectors

    async def prepare(self) -> None:
        """Make the database ready for these vectors. Await it before any are inserted."""
        if not self.ledger.is_sqlite:
            await _postgres_search().prepare(self.ledger, self.dimensions)

    async def nearest(self, vector: Vector, k: int) -> list[Hit]:
        """The `k` visible vectors with the smallest L2 distance, nearest first."""
        if self.ledger.is_sqlite:
            from papayya.context._vectors import sqlite_search  # NumPy is slow to import.

            found = await sqlite_search.nearest(self.ledger, self.id, vector, k)
        else:
            await self.prepare()
            found = await self.ledger.write(_postgres_search().nearest, self.id, vector, k)
        return sorted(map(Hit._make, found), key=lambda hit: (hit.distance, hit.id))[:k]

    def create(self, db: sa.Connection) -> None:
        """Add the collection's own row, unless it exists."""
        row = {"id": self.id, "owner": self.owner, "title": self.title, "revision": "", "size": 0}
        db.execute(insert_new(db, spaces), row)

    def insert(self, db: sa.Connection, rows: Sequence[dict[str, Any]]) -> list[int]:
        """Add vectors, and return their ids.

        Each row has a `text` and an `embedding`, and either `metadata` or a `document` and a `position`.
        """
        given = [{"space": self.id, "dimensions": self.dimensions, **row} for row in rows]
        return list(db.scalars(self.table.insert().returning(self.table.c.id), given))


def _postgres_search() -> Any:
    from papayya.context._vectors import postgres_search  # It needs the `postgres` extra.

    return postgres_search


def record_change(db: sa.Connection, collection: str, growth: int) -> None:
    """Give the collection a new revision and size, so that processes reload their copies of it."""
    change = {"revision": uuid.uuid4().hex, "size": spaces.c.size + growth}
    db.execute(spaces.update().filter_by(id=collection).values(change))


def check_search(query: object, k: object) -> bool:
    """Raise `UserError` for bad arguments. Otherwise say whether there is anything to search for."""
    if not isinstance(query, str):
        raise UserError(f"A query must be a string, not a {type(query).__name__}.")
    check_value("k", k, _MatchCount, UserError)
    return bool(k and query.strip())


def check_store(owner: str, store: object, db_path: object, methods: Sequence[str]) -> None:
    """Raise `UserError` unless `store` is `None`, or has the methods and comes without a `db_path`."""
    if store is not None and db_path is not None:
        raise UserError(f"{owner} takes store= or db_path=, not both.")
    if store is not None and (isinstance(store, type) or not all(hasattr(store, name) for name in methods)):
        listed = ", ".join(methods)
        raise UserError(f"{owner}: store takes an object with the async methods {listed}, not {store!r}.")
