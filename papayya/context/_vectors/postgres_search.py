"""Stores and searches vectors on Postgres. Import it only for a Postgres ledger, as it needs that extra."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from papayya._ledger import store_tables
from papayya._ledger.ledger import Ledger
from papayya._ledger.tables import lock_name
from papayya.context._vectors.embedder import Vector, floats_of
from papayya.errors import SetupError

try:
    from pgvector.sqlalchemy import HALFVEC, VECTOR
except ModuleNotFoundError:
    raise SetupError("Memory and knowledge on Postgres need a package. Run `pip install pgvector`.") from None

SCANNED_UP_TO = 2000
"""The largest collection that is searched exactly. The shared index would miss a small one's vectors."""
CANDIDATES = 200
"""The least `hnsw.ef_search`: how many candidates a search of the index considers."""

_OLDEST_EXTENSION = (0, 8)
_EXTENSION = "FROM pg_extension WHERE extname = 'vector'"
_SCHEMA = sa.text(
    f"SELECT extnamespace::regnamespace::text, has_schema_privilege(extnamespace, 'USAGE') {_EXTENSION}"
)
_REACH_EXTENSION = sa.literal_column(
    "(SELECT set_config('search_path', concat_ws(', ', nullif(current_setting('search_path'), ''), "
    f"extnamespace::regnamespace), true) {_EXTENSION})",
    sa.Text,
)
"""Puts pgvector's schema, and so its types and operators, last on the search path for this transaction."""
_IS_OWNER = sa.text(
    "SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = 'papayya_vectors'::regclass"
)


class _PackedVector(sa.TypeDecorator[Vector]):
    """pgvector's type, for the packed floats that the rest of papayya passes around."""

    impl = VECTOR
    cache_ok = True

    def process_bind_param(self, value: Vector | None, dialect: sa.Dialect) -> list[float] | None:
        return None if value is None else floats_of(value)


_SHARED = [column for column in store_tables.vectors.c if column.name != "embedding"]
vectors = sa.Table(
    store_tables.vectors.name,
    sa.MetaData(),
    *(sa.Column(column.name, column.type, primary_key=column.primary_key) for column in _SHARED),
    sa.Column("vector", _PackedVector, key="embedding"),
)
"""The table of vectors, whose `embedding` is here the column `vector`."""

_prepared: weakref.WeakKeyDictionary[Ledger, set[int]] = weakref.WeakKeyDictionary()


async def prepare(ledger: Ledger, dimensions: int) -> None:
    """Create the extension, the column and the index for vectors of this size, where they are missing.

    No migration does this, so that a ledger without memory or knowledge needs no extension.
    """
    if dimensions not in _prepared.setdefault(ledger, set()):
        await ledger.write(_prepare, dimensions, ledger.location)
        _prepared[ledger].add(dimensions)


def _prepare(db: sa.Connection, dimensions: int, location: str) -> None:
    lock_name(db, "pgvector")
    installed = sa.text(f"SELECT extversion {_EXTENSION}")
    oldest = ".".join(map(str, _OLDEST_EXTENSION))
    needs = f"Memory and knowledge at {location} need pgvector {oldest} or newer."
    if db.scalar(installed) is None:
        try:
            db.exec_driver_sql("CREATE EXTENSION vector")
        except sa.exc.DBAPIError as error:
            if error.connection_invalidated:
                raise
            raise SetupError(f"{needs} Install it, and as a superuser run: CREATE EXTENSION vector") from None
    if tuple(map(int, db.scalar(installed).split(".")[:2])) < _OLDEST_EXTENSION:
        raise SetupError(f"{needs} Upgrade it, and run: ALTER EXTENSION vector UPDATE")
    schema, may_use = db.execute(_SCHEMA).one()
    if not may_use:
        raise SetupError(
            f"Memory and knowledge at {location} need pgvector, which is in a schema that this role may not "
            f"use. As that schema's owner, run: GRANT USAGE ON SCHEMA {schema} TO {_role(db)}"
        )
    db.execute(sa.select(_REACH_EXTENSION))
    # `IF NOT EXISTS` would wait for the table's lock even when there is nothing to do.
    if all(column["name"] != "vector" for column in sa.inspect(db).get_columns(vectors.name)):
        _check_owner(db, location)
        db.exec_driver_sql("ALTER TABLE papayya_vectors ADD COLUMN vector vector")
    name = f"papayya_vectors_hnsw_{dimensions}"
    if (kind := _indexed_type(dimensions)) and not sa.inspect(db).has_index(vectors.name, name):
        _check_owner(db, location)
        sa.Index(
            name,
            sa.cast(vectors.c.embedding, kind).label("indexed"),
            postgresql_using="hnsw",
            postgresql_ops={"indexed": "vector_l2_ops" if isinstance(kind, VECTOR) else "halfvec_l2_ops"},
            postgresql_where=vectors.c.dimensions == dimensions,
        ).create(db)


def _check_owner(db: sa.Connection, location: str) -> None:
    if not db.scalar(_IS_OWNER):
        raise SetupError(
            f"Memory and knowledge at {location} need an index for vectors of this size, which only the "
            "table's owner can add. Use them once as the owner, or run: "
            f"ALTER TABLE papayya_vectors OWNER TO {_role(db)}"
        )


def _role(db: sa.Connection) -> str:
    return str(db.scalar(sa.text("SELECT quote_ident(current_user)")))


def _indexed_type(dimensions: int) -> VECTOR | HALFVEC | None:
    """The most precise type that HNSW can index at this size, if there is one."""
    return VECTOR(dimensions) if dimensions <= 2000 else HALFVEC(dimensions) if dimensions <= 4000 else None


def nearest(db: sa.Connection, collection: str, vector: Vector, k: int) -> Sequence[Any]:
    """The `k` nearest rows, in the form of `Hit`. It needs a transaction, for its settings."""
    stored_size = sa.select(store_tables.spaces.c.size).filter_by(id=collection).scalar_subquery()
    size = db.scalar(sa.select(stored_size, _REACH_EXTENSION)) or 0
    floats = floats_of(vector)
    given, dimensions = {"collection": collection, "query": floats, "k": k}, len(floats)
    if size > SCANNED_UP_TO and _indexed_type(dimensions):
        candidates = min(max(CANDIDATES, 2 * k), 1000)
        hnsw = {"hnsw.ef_search": candidates, "hnsw.iterative_scan": "relaxed_order"}
        _set(db, {**hnsw, "enable_sort": "off", "jit": "off"})
        if len(found := db.execute(_search(dimensions, use_index=True), given).all()) >= k:
            return found
        _set(db, {"enable_sort": "on"})
    return db.execute(_search(dimensions, use_index=False), given).all()


def _set(db: sa.Connection, settings: dict[str, Any]) -> None:
    db.execute(sa.select(*(sa.func.set_config(name, str(value), True) for name, value in settings.items())))


@functools.cache
def _search(dimensions: int, *, use_index: bool) -> sa.Select[Any]:
    row, kind = vectors.c, _indexed_type(dimensions)
    query = sa.cast(sa.bindparam("query", type_=VECTOR()), VECTOR())
    order = distance = row.embedding.l2_distance(query).label("distance")
    if use_index and kind:
        order = sa.cast(row.embedding, kind).l2_distance(sa.cast(query, kind))
    source = sa.select(store_tables.documents.c.source).filter_by(id=row.document).scalar_subquery()
    is_live = sa.select(store_tables.documents.c.live).filter_by(id=row.document).scalar_subquery()
    # Postgres uses a partial index only if the size is a constant in the statement.
    has_size = row.dimensions == sa.literal_column(str(dimensions))
    return (
        sa.select(row.id, row.text, row["metadata"], source, distance)
        .where(has_size, row.space == sa.bindparam("collection"), row.document.is_(None) | is_live)
        .order_by(order)
        .limit(sa.bindparam("k"))
    )
