"""Keeps a directory's chunks in papayya's own tables up to date with its files.

A new version of a file is written hidden from searches, so an interrupted ingestion can resume without paying
again. One transaction then shows the new versions and hides the old ones.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from papayya._ledger.ledger import Ledger
from papayya._ledger.store_tables import documents, spaces, vectors
from papayya._ledger.tables import insert_new
from papayya._serialization import digests
from papayya._util.log import logger
from papayya.context._knowledge.folder_watcher import FileDigests, FolderWatcher
from papayya.context._knowledge.ingestion import Chunk, ChunkBatcher, Ingestion, progress_line
from papayya.context._storage import locks
from papayya.context._vectors.collection import VectorCollection, record_change
from papayya.context._vectors.embedder import Embedder, Vector

_PAGE = 256

_current: weakref.WeakKeyDictionary[Ledger, dict[str, FileDigests]] = weakref.WeakKeyDictionary()
"""For each collection's id, the files that it last held. If they are unchanged, a search skips the update."""


class KnowledgeIndex:
    """The stored chunks of one directory, under one embedding model."""

    def __init__(self, ledger: Ledger, folder: FolderWatcher, embedder: Embedder) -> None:
        self._ledger, self._folder, self._embedder = ledger, folder, embedder
        self.collection = VectorCollection.of(ledger, ["knowledge", str(folder.path)], embedder)

    def was_current(self, files: FileDigests) -> bool:
        """Whether this process has already found the index to match this very scan of the directory."""
        return _current.get(self._ledger, {}).get(self.collection.id) is files

    async def update(self, files: FileDigests, ingestion: Ingestion) -> None:
        """Make the index match the files. Only one process at a time changes a directory's index."""
        if not await self._matches(files):
            title = f"the ingest of {self._folder.path}"
            async with locks.acquire(self._ledger, self.collection.owner, title):
                files = await self._folder.scan_in_thread()
                if not await self._matches(files):  # The lock's last owner may have done the work.
                    await self._replace(files, ingestion)
        _current.setdefault(self._ledger, {})[self.collection.id] = files

    def _version(self, digest: str) -> str:
        return digests.digest([digest, self._embedder.model, self._embedder.dimensions])

    async def _matches(self, files: FileDigests) -> bool:
        live = await self._ledger.read(_live, self.collection.id)
        wanted = {path: self._version(digest) for path, digest in files.items() if digest}
        return {row.source: row.digest for row in live} == wanted

    async def _replace(self, files: FileDigests, ingestion: Ingestion) -> None:
        ledger, collection = self._ledger, self.collection
        await collection.prepare()
        live = {(row.source, row.digest): row.id for row in await ledger.read(_live, collection.id)}
        wanted = {path: live.get((path, self._version(digest))) for path, digest in files.items() if digest}
        changed = [path for path, id in wanted.items() if id is None]
        with progress_line() as show:
            batcher = ChunkBatcher(self._folder, self._embedder, ingestion, len(changed), self._save, show)
            for path in changed:
                if (read := await batcher.read(path)) is not None:
                    wanted[path] = await self._stage(path, *read, batcher)
            await batcher.flush()
        await ledger.write(_show_only, collection, {id for id in wanted.values() if id is not None})
        while await ledger.write(_sweep, collection.owner):
            pass

    async def _stage(self, path: str, digest: str, chunks: list[str], batcher: ChunkBatcher) -> int:
        """Start a hidden version of a file, and return its id. Its missing chunks go to the batcher."""
        ledger, version = self._ledger, self._version(digest)
        id, stored = await ledger.write(_begin, self.collection, path, version, len(chunks))
        # The same content may be stored under another name, or for the directory of an earlier deployment.
        while stored < len(chunks):
            copied, stored = await ledger.write(_copy, self.collection, id, version, stored)
            batcher.ingestion.chunks += copied
            if not copied:
                break
        for position in range(stored, len(chunks)):
            await batcher.add(Chunk(path, id, position, chunks[position]))
        return id

    async def _save(self, embedded: Sequence[tuple[Chunk, Vector]]) -> None:
        rows = [
            {"document": chunk.document, "position": chunk.position, "text": chunk.text, "embedding": vector}
            for chunk, vector in embedded
        ]
        await self._ledger.write(self.collection.insert, rows)


def _live(db: sa.Connection, collection: str) -> Sequence[Any]:
    return db.execute(documents.select().where(documents.c.space == collection, documents.c.live)).all()


def _begin(db: sa.Connection, into: VectorCollection, path: str, digest: str, chunks: int) -> tuple[int, int]:
    """Find or create a version of a file. Returns its id, and the position of its first missing chunk."""
    into.create(db)
    row = {"space": into.id, "source": path, "digest": digest, "chunks": chunks}
    id = db.scalar(sa.select(documents.c.id).filter_by(**row))
    id = id or db.scalar(documents.insert().returning(documents.c.id), {**row, "live": False})
    return id, _next_position(db, id)


def _next_position(db: sa.Connection, id: int) -> int:
    return db.scalar(sa.select(sa.func.max(vectors.c.position) + 1).where(vectors.c.document == id)) or 0


def _copy(db: sa.Connection, into: VectorCollection, id: int, digest: str, start: int) -> tuple[int, int]:
    """Copy a page of chunks from a live document with the same digest.

    Returns how many were copied, and the position to continue from.
    """
    table = into.table
    other = db.scalar(sa.select(documents.c.id).filter_by(digest=digest, live=True).limit(1))
    names = [column.key for column in table.c if column.key not in ("id", "space", "document")]
    page = (
        sa.select(sa.literal(into.id), sa.literal(id), *(table.c[name] for name in names))
        .where(table.c.document == other, table.c.position.between(start, start + _PAGE - 1))
        .order_by(table.c.position)
    )
    copying = insert_new(db, table).from_select(["space", "document", *names], page)
    return (db.execute(copying).rowcount, _next_position(db, id)) if other else (0, start)


def _show_only(db: sa.Connection, collection: VectorCollection, ids: set[int]) -> None:
    """Make these documents the directory's only live ones, under this model or any other."""
    for id in db.scalars(sa.select(spaces.c.id).filter_by(owner=collection.owner)).all():
        rows = db.execute(documents.select().filter_by(space=id)).all()
        if id != collection.id and any(row.live for row in rows):
            message = "%s replaces that directory's corpus under another model. Use one for it."
            logger.warning(message, collection.title)
        if flipped := [row for row in rows if row.live != (row.id in ids)]:
            flip = documents.update().where(documents.c.id == sa.bindparam("which"))
            db.execute(flip, [{"which": row.id, "live": not row.live} for row in flipped])
            record_change(db, id, sum(-row.chunks if row.live else row.chunks for row in flipped))


def _sweep(db: sa.Connection, owner: str) -> bool:
    """Delete a page of hidden chunks, and say whether there may be more.

    A document's last chunks go first, so that what remains of it can still be resumed.
    """
    owned = documents.c.space.in_(sa.select(spaces.c.id).filter_by(owner=owner))
    hidden = sa.select(documents.c.id).where(owned, ~documents.c.live)
    newest_first = sa.select(vectors.c.id).where(vectors.c.document.in_(hidden)).order_by(vectors.c.id.desc())
    if db.execute(vectors.delete().where(vectors.c.id.in_(newest_first.limit(8 * _PAGE)))).rowcount:
        return True
    db.execute(documents.delete().where(owned, ~documents.c.live))
    return False
