"""Keeps and searches vectors on Postgres, with pgvector."""

import weakref
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from papayya._ledger import store_tables
from papayya._ledger.ledger import Ledger
from papayya._ledger.store_tables import documents, spaces
from papayya._ledger.tables import lock_name
from papayya._util.threads import result_of
from papayya.context._vectors.embedder import Vector, floats_of
from papayya.errors import SetupError

SCANNED_UP_TO = 2000
"""A space this small is searched exactly. In the index it would be lost among the others."""
CANDIDATES = 200
"""HNSW's `ef_search`."""

_OLDEST = (0, 8)


class _Floats(sa.TypeDecorator[list[float]]):
    """asyncpg sends an array in binary with no codec to register, and Postgres casts it on assignment."""

    impl = postgresql.ARRAY(sa.REAL, dimensions=1)
    cache_ok = True


vectors = sa.Table(
    store_tables.vectors.name,
    sa.MetaData(),
    *(sa.Column(each.name, each.type, primary_key=each.primary_key) for each in store_tables.vectors.c),
    sa.Column("vector", _Floats),
)

_prepared: weakref.WeakKeyDictionary[Ledger, set[int]] = weakref.WeakKeyDictionary()


def row_for(row: dict[str, Any]) -> dict[str, Any]:
    return {**row, "embedding": None, "vector": floats_of(row["embedding"])}


async def prepare(ledger: Ledger, dimensions: int) -> None:
    """It is no part of a migration, so that a ledger alone needs no extension."""
    if dimensions not in _prepared.setdefault(ledger, set()):
        await result_of(ledger.write(_prepare, dimensions, ledger.location))
        _prepared[ledger].add(dimensions)


def _prepare(db: sa.Connection, dimensions: int, location: str) -> None:
    lock_name(db, "pgvector")
    installed = sa.text("SELECT extversion FROM pg_extension WHERE extname = 'vector'")
    needs = f"Memory and knowledge at {location} need pgvector {'.'.join(map(str, _OLDEST))} or newer."
    if db.scalar(installed) is None:
        try:
            db.exec_driver_sql("CREATE EXTENSION vector")
        except sa.exc.DBAPIError as error:
            if error.connection_invalidated:
                raise
            raise SetupError(f"{needs} Install it, and as a superuser run: CREATE EXTENSION vector") from None
    if tuple(map(int, db.scalar(installed).split(".")[:2])) < _OLDEST:
        raise SetupError(f"{needs} Upgrade it, and run: ALTER EXTENSION vector UPDATE")
    # `IF NOT EXISTS` would wait for the table's lock even when there is nothing to do.
    has_column = (
        "SELECT 1 FROM pg_attribute WHERE attrelid = 'papayya_vectors'::regclass AND attname = 'vector'"
    )
    if not db.scalar(sa.text(has_column)):
        db.exec_driver_sql("ALTER TABLE papayya_vectors ADD COLUMN vector vector")
    index, kind = f"papayya_vectors_hnsw_{dimensions}", _indexed_as(dimensions)
    if kind and db.scalar(sa.text(f"SELECT to_regclass('{index}') IS NULL")):
        db.exec_driver_sql(
            f"CREATE INDEX {index} ON papayya_vectors USING hnsw "
            f"((vector::{kind}({dimensions})) {kind}_l2_ops) WHERE dimensions = {dimensions}"
        )


def _indexed_as(dimensions: int) -> str | None:
    return "vector" if dimensions <= 2000 else "halfvec" if dimensions <= 4000 else None


def nearest(db: sa.Connection, space: str, vector: Vector, k: int) -> Any:
    """It needs a transaction, for its settings."""
    floats, size = floats_of(vector), db.scalar(sa.select(spaces.c.size).filter_by(id=space)) or 0
    given, dimensions = {"space": space, "floats": floats, "k": k}, len(floats)
    if size > SCANNED_UP_TO and (kind := _indexed_as(dimensions)):
        settings = {
            "hnsw.ef_search": min(max(CANDIDATES, 2 * k), 1000),
            "hnsw.iterative_scan": "relaxed_order",
            "enable_sort": "off",
            "jit": "off",
        }
        _set(db, settings)
        indexed = f"vector::{kind}({dimensions}) <-> CAST(:floats AS real[])::{kind}({dimensions})"
        if len(found := db.execute(_search(indexed, dimensions), given).all()) >= k:
            return found
        _set(db, {"enable_sort": "on"})
    return db.execute(_search("distance", dimensions), given).all()


def _set(db: sa.Connection, settings: dict[str, Any]) -> None:
    db.execute(sa.select(*(sa.func.set_config(name, str(value), True) for name, value in settings.items())))


def _search(order: str, dimensions: int) -> Any:
    document = "FROM papayya_documents d WHERE d.id = document"
    return sa.text(
        f"SELECT id, text, metadata, (SELECT source {document}), "
        "vector <-> CAST(:floats AS real[])::vector AS distance "
        f"FROM papayya_vectors WHERE dimensions = {dimensions} AND space = :space "
        f"AND (document IS NULL OR (SELECT live {document})) ORDER BY {order} LIMIT :k"
    ).columns(vectors.c.id, vectors.c.text, vectors.c.metadata, documents.c.source, sa.column("distance"))
