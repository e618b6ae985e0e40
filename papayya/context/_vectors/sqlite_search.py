"""Searches SQLite's vectors exactly, in a copy that this process keeps in memory."""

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
from papayya._util.threads import in_thread, result_of

KEPT_BYTES = 2 * 2**30
"""The copies that were searched longest ago are dropped beyond this. The latest always stays."""

_KEPT_COPIES = 10_000
_SCANNED_IN_PLACE = 2**22
"""So few numbers take about a millisecond, and a thread would cost a good part of that."""
_PAGE = 1000
_SPARE = 3
"""The quick form of the distance rounds badly, so a few more are measured exactly."""


@dataclass(frozen=True)
class _Copy:
    revision: str | None
    ids: np.ndarray
    matrix: np.ndarray
    half_squares: np.ndarray

    def closest(self, query: np.ndarray, k: int) -> dict[int, float]:
        if len(self.ids) > k + _SPARE:
            ranks = self.matrix @ query
            rows = np.argpartition(np.subtract(self.half_squares, ranks, out=ranks), k + _SPARE)[: k + _SPARE]
        else:
            rows = np.arange(len(self.ids))
        distances = np.linalg.norm(self.matrix[rows] - query, axis=1)
        return dict(zip(self.ids[rows].tolist(), distances.tolist(), strict=True))


_copies: collections.OrderedDict[tuple[str, str], _Copy] = collections.OrderedDict()
_loading = threading.Lock()


async def nearest(ledger: Ledger, space: str, vector: bytes, k: int) -> list[tuple[Any, ...]]:
    """The one read that fetches the winners' texts also tells whether the copy was stale."""
    query, key = np.frombuffer(vector, "<f4"), (ledger.id, space)
    copy, is_fresh = _copies.get(key), False
    while True:
        if copy is not None:
            scan = functools.partial(copy.closest, query, k)
            is_small = copy.matrix.size <= _SCANNED_IN_PLACE
            distances = scan() if is_small else await result_of(in_thread(scan, name="papayya-scan"))
            found = await result_of(
                ledger.read_inline(_FETCH.format(",".join("?" * len(distances))), [*distances, space])
            )
            revision, rows = (
                found[0][0] if found else None,
                [row[1:5] for row in found if row[1] and row[5] != 0],
            )
            if revision == copy.revision or (is_fresh and len(rows) == len(distances)):
                with contextlib.suppress(KeyError):
                    _copies.move_to_end(key)
                return [(id, *map(unescaped, texts), distances[id]) for id, *texts in rows]
        load = functools.partial(_load, ledger, space, len(query))
        copy, is_fresh = await result_of(in_thread(load, name="papayya-scan")), True


def _load(ledger: Ledger, space: str, dimensions: int) -> _Copy:
    """Only vectors that the last copy lacks are read, a page at a time so that other reads get a turn."""
    with _loading:
        old = _copies.get(key := (ledger.id, space))
        if old is not None and old.revision == ledger.read(_revision, space).result():
            return old
        while True:
            revision, listed = ledger.read(_visible, space).result()
            ids = np.sort(np.array(listed, np.int64))
            matrix, is_known = (
                np.empty((len(ids), dimensions), np.float32),
                np.isin(ids, old.ids if old else []),
            )
            if old is not None:
                matrix[is_known] = old.matrix[np.searchsorted(old.ids, ids[is_known])]
            missing = np.flatnonzero(~is_known)
            for rows in (missing[start : start + _PAGE] for start in range(0, len(missing), _PAGE)):
                page = ledger.read(_embeddings, ids[rows].tolist()).result()
                if len(page) < len(rows):  # Some have gone since they were listed.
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
_REVISION = sa.select(spaces.c.revision).where(spaces.c.id == sa.bindparam("space"))
_AMONG = vectors.c.id.in_(sa.bindparam("ids", expanding=True))
_FETCH = (
    "SELECT s.revision, v.id, v.text, v.metadata, d.source, d.live FROM papayya_spaces s "
    "LEFT JOIN papayya_vectors v ON v.id IN ({}) "
    "LEFT JOIN papayya_documents d ON d.id = v.document WHERE s.id = ?"
)


def _revision(db: sa.Connection, space: str) -> str | None:
    revision: str | None = db.scalar(_REVISION, {"space": space})
    return revision


def _visible(db: sa.Connection, space: str) -> tuple[str | None, Any]:
    query = sa.select(vectors.c.id).select_from(_JOINED).where(vectors.c.space == space, _IS_VISIBLE)
    return _revision(db, space), db.scalars(query).all()


def _embeddings(db: sa.Connection, ids: list[int]) -> list[bytes]:
    return list(db.scalars(sa.select(vectors.c.embedding).where(_AMONG).order_by(vectors.c.id), {"ids": ids}))
