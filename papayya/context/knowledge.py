"""An application's documents, found by meaning."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from papayya import project
from papayya._ledger.open_databases import Database
from papayya._serialization import digests
from papayya._util import text_files
from papayya._util.threads import in_thread, result_of
from papayya.context._knowledge.folder_watcher import FileDigests, FolderWatcher
from papayya.context._knowledge.index_sync import KnowledgeIndex
from papayya.context._knowledge.ingestion import Chunk, ChunkBatcher, Ingestion
from papayya.context._storage import locks
from papayya.context._vectors.collection import check_search, check_store
from papayya.context._vectors.embedder import DEFAULT_MODEL, Embedder, Vector, floats_of
from papayya.errors import UserError


@dataclass(frozen=True)
class KnowledgeMatch:
    id: int
    text: str
    source: str
    """The file's path."""
    distance: float


class KnowledgeLike(Protocol):
    """What an agent's `knowledge` needs."""

    async def search(self, query: str, *, k: int = 5) -> Sequence[Any]:
        """Each result has a `text`, and may have a `source`."""


class KnowledgeStore(Protocol):
    """Keeps one directory's vectors elsewhere."""

    async def add(self, *, text: str, source: str, embedding: list[float]) -> int: ...

    async def search(self, *, embedding: list[float], k: int) -> list[KnowledgeMatch]:
        """Nearest first."""

    async def reset(self) -> None:
        """Remove every chunk."""

    async def stamp(self, version: str) -> None:
        """Keep this text, which says what the chunks were made from."""

    async def version(self) -> str | None:
        """The latest stamp."""


class Knowledge:
    """The Markdown, text, CSV and PDF files in a directory. A relative one starts from the project's root.

    Their chunks are in the configured database, or the SQLite file `db_path`, or a `store` of your own.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] = "app/knowledge",
        *,
        model: str = DEFAULT_MODEL,
        dimensions: int | None = None,
        store: KnowledgeStore | None = None,
        db_path: str | os.PathLike[str] | None = None,
        encoding: str | None = None,
    ) -> None:
        if not isinstance(directory, str | os.PathLike):
            raise UserError(f"Knowledge takes the path of one directory, not {directory!r}.")
        check_store("Knowledge", store, db_path, ("add", "search", "reset", "stamp", "version"))
        try:
            self._encoding = None if encoding is None else text_files.codec_name(encoding)
        except ValueError as error:
            raise UserError(f"Knowledge: {error}.") from None
        self._embedder, self._store, self._database = Embedder(model, dimensions), store, Database(db_path)
        self.directory, self.model, self.dimensions = directory, model, self._embedder.dimensions
        self.last_ingestion: Ingestion | None = None
        """What `ingest` did and cost, the last time that it was called or that a search needed it."""
        self._embedded: dict[str, list[tuple[str, Vector]]] = {}
        """For a `store`, which can only be filled afresh: the chunks of each file, by its digest."""

    async def ingest(self) -> int:
        """Embed the files that are new or have changed, and give the number of chunks written."""
        folder = self._folder()
        return await self._ingest(folder, await _look(folder))

    async def search(self, query: str, *, k: int = 5) -> list[KnowledgeMatch]:
        """Nearest first. It ingests first, if it has to."""
        if not check_search(query, k):
            return []
        folder = self._folder()
        files = folder.recent_scan or await _look(folder)
        if not files:  # It may only be unmounted, so what was paid for is kept.
            return []
        if self._store is not None:
            return await self._search_store(self._store, folder, files, query, k)
        corpus = KnowledgeIndex(await self._database.open(), folder, self._embedder)
        if not corpus.was_current(files):
            await self._ingest(folder, files)
        vector = await self._embedder.embed(query)
        # A process with another model, or without the files, may have emptied it.
        if not (hits := await corpus.space.nearest(vector, k)) and await self._ingest(folder, files):
            hits = await corpus.space.nearest(vector, k)
        return [KnowledgeMatch(hit.id, hit.text, hit.source or "", hit.distance) for hit in hits]

    def _folder(self) -> FolderWatcher:
        return FolderWatcher.at(project.locate(self.directory).resolve(), self._encoding)

    async def _ingest(self, folder: FolderWatcher, files: FileDigests) -> int:
        self.last_ingestion = done = Ingestion()
        if not folder.path.is_dir():
            return 0
        if self._store is None:
            await KnowledgeIndex(await self._database.open(), folder, self._embedder).update(files, done)
        elif await self._store.version() != self._version(files):
            name = ["store", str(folder.path)]
            async with locks.acquire(await self._database.open(), name, f"the ingest of {folder.path}"):
                if await self._store.version() != self._version(files):
                    await self._refill(self._store, folder, files, done)
        done.unreadable = dict(folder.problems)
        return done.chunks

    def _version(self, files: FileDigests) -> str:
        return digests.digest([files, self.model, self.dimensions])

    async def _search_store(
        self, store: KnowledgeStore, folder: FolderWatcher, files: FileDigests, query: str, k: int
    ) -> list[KnowledgeMatch]:
        while files:
            if await store.version() != self._version(files):
                await self._ingest(folder, files)
            before = await store.version()
            found = await store.search(embedding=floats_of(await self._embedder.embed(query)), k=k)
            if before != "" and await store.version() == before:  # Or it was being refilled.
                return list(found)
            files = await _look(folder)
        return []

    async def _refill(
        self, store: KnowledgeStore, folder: FolderWatcher, files: FileDigests, done: Ingestion
    ) -> None:
        embedded = {digest: self._embedded[digest] for digest in files.values() if digest in self._embedded}

        async def keep(batch: Sequence[tuple[Chunk, Vector]]) -> None:
            for chunk, vector in batch:
                embedded[chunk.document].append((chunk.text, vector))

        feed = ChunkBatcher(folder, self._embedder, keep, done)
        changed = {digest: path for path, digest in files.items() if digest and digest not in embedded}
        with feed.progress(len(changed)):
            for digest, path in changed.items():
                embedded[digest], read = [], await feed.read(path)
                for position, text in enumerate(read[1] if read else ()):
                    await feed.add(Chunk(path, digest, position, text))
            await feed.flush()
        self._embedded, done.chunks = embedded, 0
        await store.stamp("")
        await store.reset()
        for path, digest in files.items():
            for text, vector in embedded.get(digest, ()):
                await store.add(text=text, source=path, embedding=floats_of(vector))
                done.chunks += 1
        await store.stamp(self._version(files))


async def _look(folder: FolderWatcher) -> FileDigests:
    return await result_of(in_thread(folder.scan, name="papayya-read"))
