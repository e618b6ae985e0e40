"""Searches SQLite's vectors exactly, using a copy of each collection that this process keeps in memory."""

import collections
import contextlib
import functools
import threading
from dataclasses import dataclass
from typing import Any

import numpy as np
import sqlalchemy as sa

from papayya._ledger.ledger import Ledger
from papayya._ledger.store_tables import documents, spaces, vectors
from papayya._ledger.tables import unescaped
from papayya._util.threads import in_thread

KEPT_BYTES = 2 * 2**30
"""Above this total, the least recently searched copies are dropped. The newest copy always stays."""

_KEPT_COPIES = 10_000
_SCANNED_IN_PLACE = 2**22
"""Scanning this many numbers takes about a millisecond, which is too short to be worth a thread."""
_PAGE = 1000
_SPARE = 3
"""How many extra candidates are measured exactly, because the fast ranking has rounding errors."""


@dataclass(frozen=True)
class _Copy:
    """A collection's visible vectors at one revision. `half_squares` is half of each row's squared length."""

    revision: str | None
    ids: np.ndarray
    matrix: np.ndarray
    half_squares: np.ndarray

    def closest(self, query: np.ndarray, k: int) -> dict[int, float]:
        """The exact distance, by id, of the `k` nearest vectors and a few more."""
        if len(self.ids) > k + _SPARE:
            ranks = self.matrix @ query
            rows = np.argpartition(np.subtract(self.half_squares, ranks, out=ranks), k + _SPARE)[: k + _SPARE]
        else:
            rows = np.arange(len(self.ids))
        distances = np.linalg.norm(self.matrix[rows] - query, axis=1)
        return dict(zip(self.ids[rows].tolist(), distances.tolist(), strict=True))


_copies: collections.OrderedDict[tuple[str, str], _Copy] = collections.OrderedDict()
_loading = threading.Lock()


async def nearest(ledger: Ledger, collection: str, vector: bytes, k: int) -> list[tuple[Any, ...]]:
    """The nearest rows, in the form of `Hit`, unsorted. There may be a few more than `k`.

    The query that fetches their texts also returns the collection's revision. If that shows the copy to be
    stale, the copy is reloaded and the search repeated.
    """
    query, key = np.frombuffer(vector, "<f4"), (ledger.id, collection)
    copy, is_fresh = _copies.get(key), False
    while True:
        if copy is not None:
            scan = functools.partial(copy.closest, query, k)
            is_small = copy.matrix.size <= _SCANNED_IN_PLACE
            distances = scan() if is_small else await in_thread(scan, name="papayya-scan")
            fetch = _FETCH.format(",".join("?" * len(distances)))
            found = await ledger.read_inline(fetch, [*distances, collection])
            revision = found[0][0] if found else None
            rows = [(id, *texts) for _, id, *texts, is_live in found if id and is_live != 0]
            if revision == copy.revision or (is_fresh and len(rows) == len(distances)):
                with contextlib.suppress(KeyError):
                    _copies.move_to_end(key)
                return [(id, *map(unescaped, texts), distances[id]) for id, *texts in rows]
        load = functools.partial(_load, ledger, collection, len(query))
        copy, is_fresh = await in_thread(load, name="papayya-scan"), True


def _load(ledger: Ledger, collection: str, dimensions: int) -> _Copy:
    """Bring the copy up to date. Only new vectors are read, in pages, so that other reads are not blocked."""
    with _loading:
        old = _copies.get(key := (ledger.id, collection))
        if old is not None and old.revision == ledger.read(_revision, collection).result():
            return old
        while True:
            revision, listed = ledger.read(_visible, collection).result()
            ids = np.sort(np.array(listed, np.int64))
            matrix = np.empty((len(ids), dimensions), np.float32)
            is_known = np.isin(ids, old.ids if old else [])
            if old is not None:
                matrix[is_known] = old.matrix[np.searchsorted(old.ids, ids[is_known])]
            missing = np.flatnonzero(~is_known)
            for rows in (missing[start : start + _PAGE] for start in range(0, len(missing), _PAGE)):
                page = ledger.read(_embeddings, ids[rows].tolist()).result()
                if len(page) < len(rows):  # Some were deleted after they were listed, so start again.
                    break
                matrix[rows] = np.frombuffer(b"".join(page), "<f4").reshape(len(rows), dimensions)
            else:
                break
        _copies.pop(key, None)
        size = matrix.nbytes + sum(each.matrix.nbytes for each in list(_copies.copy().values()))
        while _copies and (size > KEPT_BYTES or len(_copies) >= _KEPT_COPIES):
            size -= _copies.popitem(last=False)[1].matrix.nbytes
        copy = _copies[key] = _Copy(revision, ids, matrix, np.einsum("ij,ij->i", matrix, matrix) / 2)
        return copy


_JOINED = vectors.outerjoin(documents, documents.c.id == vectors.c.document)
_IS_VISIBLE = vectors.c.document.is_(None) | documents.c.live
_FETCH = (
    "SELECT s.revision, v.id, v.text, v.metadata, d.source, d.live FROM papayya_spaces s "
    "LEFT JOIN papayya_vectors v ON v.id IN ({}) "
    "LEFT JOIN papayya_documents d ON d.id = v.document WHERE s.id = ?"
)


def _revision(db: sa.Connection, collection: str) -> str | None:
    revision: str | None = db.scalar(sa.select(spaces.c.revision).filter_by(id=collection))
    return revision


def _visible(db: sa.Connection, collection: str) -> tuple[str | None, Any]:
    query = sa.select(vectors.c.id).select_from(_JOINED).where(vectors.c.space == collection, _IS_VISIBLE)
    return _revision(db, collection), db.scalars(query).all()


def _embeddings(db: sa.Connection, ids: list[int]) -> list[bytes]:
    query = sa.select(vectors.c.embedding).where(vectors.c.id.in_(ids))
    return list(db.scalars(query.order_by(vectors.c.id)))
