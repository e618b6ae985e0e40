"""Brings a directory's chunks in papayya's own tables up to date.

A new version of a file is written unseen, so an ingest that is cut off loses nothing that it paid for.
One transaction then shows the new versions and hides the old.
"""

import logging
import weakref
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from papayya._ledger.ledger import Ledger
from papayya._ledger.store_tables import documents, spaces, vectors
from papayya._ledger.tables import insert_new
from papayya._serialization import digests
from papayya._util.threads import in_thread, result_of
from papayya.context._knowledge.folder_watcher import FileDigests, FolderWatcher
from papayya.context._knowledge.ingestion import Chunk, ChunkBatcher, Ingestion
from papayya.context._storage import locks
from papayya.context._vectors import postgres_search
from papayya.context._vectors.collection import VectorCollection, record_change
from papayya.context._vectors.embedder import Embedder, Vector

logger = logging.getLogger("papayya")

_PAGE = 256

_current: weakref.WeakKeyDictionary[Ledger, dict[str, FileDigests]] = weakref.WeakKeyDictionary()
"""By space, the look at its folder that it was last found to match."""


class KnowledgeIndex:
    def __init__(self, ledger: Ledger, folder: FolderWatcher, embedder: Embedder) -> None:
        self._ledger, self._folder, self._embedder = ledger, folder, embedder
        self.space = VectorCollection.of(ledger, ["knowledge", str(folder.path)], embedder)

    def was_current(self, files: FileDigests) -> bool:
        return _current.get(self._ledger, {}).get(self.space.id) is files

    async def update(self, files: FileDigests, done: Ingestion) -> None:
        if not await self._matches(files):
            async with locks.acquire(self._ledger, self.space.owner, f"the ingest of {self._folder.path}"):
                files = await result_of(in_thread(self._folder.scan, name="papayya-read"))
                if not await self._matches(files):  # Whoever held the lock may have seen to it.
                    await self._replace(files, done)
        _current.setdefault(self._ledger, {})[self.space.id] = files

    def _version(self, digest: str) -> str:
        return digests.digest([digest, self._embedder.model, self._embedder.dimensions])

    async def _matches(self, files: FileDigests) -> bool:
        live = await result_of(self._ledger.read(_live, self.space.id))
        return {row.source: row.digest for row in live} == {
            path: self._version(digest) for path, digest in files.items() if digest
        }

    async def _replace(self, files: FileDigests, done: Ingestion) -> None:
        ledger, space = self._ledger, self.space
        await space.prepare()
        live = {(row.source, row.digest): row.id for row in await result_of(ledger.read(_live, space.id))}
        wanted = {path: live.get((path, self._version(digest))) for path, digest in files.items() if digest}
        feed = ChunkBatcher(self._folder, self._embedder, self._keep, done)
        changed = [path for path, id in wanted.items() if id is None]
        with feed.progress(len(changed)):
            for path in changed:
                if (read := await feed.read(path)) is not None:
                    wanted[path] = await self._stage(path, *read, feed, done)
            await feed.flush()
        await result_of(ledger.write(_show_only, space, {id for id in wanted.values() if id is not None}))
        while await result_of(ledger.write(_sweep, space.owner)):
            pass

    async def _stage(
        self, path: str, digest: str, chunks: list[str], feed: ChunkBatcher, done: Ingestion
    ) -> int:
        ledger, version = self._ledger, self._version(digest)
        id, have = await result_of(ledger.write(_begin, self.space, path, version, len(chunks)))
        # The same content may be there under another name, or in the directory of an earlier deploy.
        while have < len(chunks):
            copied, have = await result_of(ledger.write(_copy, self.space, id, version, have))
            done.chunks += copied
            if not copied:
                break
        for position in range(have, len(chunks)):
            await feed.add(Chunk(path, id, position, chunks[position]))
        return id

    async def _keep(self, embedded: Sequence[tuple[Chunk, Vector]]) -> None:
        rows = [
            {"document": c.document, "position": c.position, "text": c.text, "embedding": v}
            for c, v in embedded
        ]
        await result_of(self._ledger.write(self.space.insert, rows))


def _live(db: sa.Connection, space: str) -> Sequence[Any]:
    return db.execute(documents.select().where(documents.c.space == space, documents.c.live)).all()


def _begin(
    db: sa.Connection, space: VectorCollection, source: str, digest: str, chunks: int
) -> tuple[int, int]:
    """The document's id, and how many of its chunks an earlier ingest has left."""
    space.create(db)
    row = {"space": space.id, "source": source, "digest": digest, "chunks": chunks}
    id = db.scalar(sa.select(documents.c.id).filter_by(**row))
    id = id or db.scalar(documents.insert().returning(documents.c.id), {**row, "live": False})
    return id, _reached(db, id)


def _reached(db: sa.Connection, id: int) -> int:
    return db.scalar(sa.select(sa.func.max(vectors.c.position) + 1).where(vectors.c.document == id)) or 0


def _copy(db: sa.Connection, space: VectorCollection, id: int, digest: str, start: int) -> tuple[int, int]:
    """How many chunks were copied, and the position to go on from."""
    table = vectors if space.ledger.is_sqlite else postgres_search.vectors
    other = db.scalar(
        sa.select(documents.c.id).where(documents.c.digest == digest, documents.c.live).limit(1)
    )
    names = [column.name for column in table.c if column.name not in ("id", "space", "document")]
    page = (
        sa.select(sa.literal(space.id), sa.literal(id), *(table.c[name] for name in names))
        .where(table.c.document == other, table.c.position.between(start, start + _PAGE - 1))
        .order_by(table.c.position)
    )
    copying = insert_new(db, table).from_select(["space", "document", *names], page)
    return (db.execute(copying).rowcount, _reached(db, id)) if other else (0, start)


def _show_only(db: sa.Connection, space: VectorCollection, ids: set[int]) -> None:
    """Under any other model, the directory is left with nothing."""
    for id in db.scalars(sa.select(spaces.c.id).filter_by(owner=space.owner)).all():
        rows = db.execute(documents.select().filter_by(space=id)).all()
        if id != space.id and any(row.live for row in rows):
            logger.warning(
                "%s replaces that directory's corpus under another model. Use one for it.", space.title
            )
        if flipped := [row for row in rows if row.live != (row.id in ids)]:
            flip = documents.update().where(documents.c.id == sa.bindparam("which"))
            db.execute(flip, [{"which": row.id, "live": not row.live} for row in flipped])
            record_change(db, id, sum(-row.chunks if row.live else row.chunks for row in flipped))


def _sweep(db: sa.Connection, owner: str) -> bool:
    """Delete some of what is hidden, from its end so that the rest can be resumed. False when done."""
    owned = documents.c.space.in_(sa.select(spaces.c.id).filter_by(owner=owner))
    hidden = sa.select(documents.c.id).where(owned, ~documents.c.live)
    last = (
        sa.select(vectors.c.id)
        .where(vectors.c.document.in_(hidden))
        .order_by(vectors.c.id.desc())
        .limit(8 * _PAGE)
    )
    if db.execute(vectors.delete().where(vectors.c.id.in_(last))).rowcount:
        return True
    db.execute(documents.delete().where(owned, ~documents.c.live))
    return False
