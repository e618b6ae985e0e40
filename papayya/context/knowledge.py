"""`Knowledge`: a directory of documents that can be searched by meaning."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from papayya import project
from papayya._ledger.open_databases import Database
from papayya._serialization import digests
from papayya._util import text_files
from papayya._util.threads import in_thread
from papayya.context._knowledge.folder_watcher import FileDigests, FolderWatcher
from papayya.context._knowledge.index_sync import KnowledgeIndex
from papayya.context._knowledge.ingestion import Chunk, ChunkBatcher, Ingestion, progress_line
from papayya.context._storage import locks
from papayya.context._vectors.collection import check_search, check_store
from papayya.context._vectors.embedder import DEFAULT_MODEL, Embedder, Vector, floats_of
from papayya.errors import UserError


@dataclass(frozen=True)
class KnowledgeMatch:
    """A chunk of a document that a search has found."""

    id: int
    """The chunk's id in its store."""
    text: str
    """The chunk, of up to 1,000 characters."""
    source: str
    """The absolute path of the file that the chunk is from."""
    distance: float
    """The L2 distance between the chunk's embedding and the query's. Smaller is nearer."""


class KnowledgeLike(Protocol):
    """The interface of an agent's `knowledge`. Implement it to use a search system of your own."""

    async def search(self, query: str, *, k: int = 5) -> Sequence[Any]:
        """Return up to `k` results, best first. Each has a `text` attribute, and may have a `source`."""


class KnowledgeStore(Protocol):
    """A vector store of your own for one directory, to pass as `Knowledge(store=...)`.

    Whenever a file changes, papayya resets the store and adds every chunk again.
    """

    async def add(self, *, text: str, source: str, embedding: list[float]) -> int:
        """Store a chunk with its file's path and its embedding, and return the chunk's id."""

    async def search(self, *, embedding: list[float], k: int) -> list[KnowledgeMatch]:
        """Return the `k` chunks that are nearest to the embedding, nearest first."""

    async def reset(self) -> None:
        """Remove every chunk."""

    async def stamp(self, version: str) -> None:
        """Store this text, which identifies the files and the model that the chunks were made from."""

    async def version(self) -> str | None:
        """Return the text that was last given to `stamp`, or `None` if there has been none."""


class Knowledge:
    """The Markdown, text, CSV and PDF files in a directory, at any depth, searchable by meaning.

    Example:
        ```python
        class Support(Agent):
            name = "support"
            knowledge = Knowledge("handbook")
        ```

    Args:
        directory: Where the files are. A relative path starts from the project's root.
        model: The embedding model, which is called through an OpenAI-style endpoint.
        dimensions: The size of the vectors. It is required, except for `text-embedding-3-small` and
            `text-embedding-3-large`.
        store: A vector store of your own. By default the chunks are in the configured database.
        db_path: A SQLite file to keep the chunks in. It cannot be combined with `store`.
        encoding: The encoding of the text files, such as `"cp1250"`. By default each file's is detected.

    Raises:
        UserError: An argument is not valid.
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
        """What the latest ingestion did and cost, whether `ingest` or a search started it."""
        self._embedded: dict[str, list[tuple[str, Vector]]] = {}
        """Each file's embedded chunks, by its digest, so that refilling a `store` does not pay again."""

    async def ingest(self) -> int:
        """Embed the files that are new or have changed, and return the number of chunks written.

        Call it when you deploy, so that the first search need not wait. A file that cannot be read is logged
        and left out. `last_ingestion` then has those files, the usage and the cost.
        """
        folder = self._folder()
        return await self._ingest(folder, await folder.scan_in_thread())

    async def search(self, query: str, *, k: int = 5) -> list[KnowledgeMatch]:
        """Return the `k` chunks that are nearest to the query, nearest first. `k` is at most 1,000.

        Files that have changed are ingested first. A blank query, or an empty directory, gives no matches.
        """
        if not check_search(query, k):
            return []
        folder = self._folder()
        files = folder.recent_scan or await folder.scan_in_thread()
        if not files:  # The directory may only be unmounted, so its stored chunks are kept.
            return []
        if self._store is not None:
            return await self._search_store(self._store, folder, files, query, k)
        index = KnowledgeIndex(await self._database.open(), folder, self._embedder)
        if not index.was_current(files):
            await self._ingest(folder, files)
        vector = await self._embedder.embed(query)
        # A process with another model, or without the files, may have emptied the index.
        if not (hits := await index.collection.nearest(vector, k)) and await self._ingest(folder, files):
            hits = await index.collection.nearest(vector, k)
        return [KnowledgeMatch(hit.id, hit.text, hit.source or "", hit.distance) for hit in hits]

    def _folder(self) -> FolderWatcher:
        return FolderWatcher.at(project.locate(self.directory).resolve(), self._encoding)

    async def _ingest(self, folder: FolderWatcher, files: FileDigests) -> int:
        self.last_ingestion = ingestion = Ingestion()
        if not folder.path.is_dir():
            return 0
        if self._store is None:
            await KnowledgeIndex(await self._database.open(), folder, self._embedder).update(files, ingestion)
        elif not await self._is_current(self._store, folder, files):
            name = ["store", str(folder.path)]
            async with locks.acquire(await self._database.open(), name, f"the ingest of {folder.path}"):
                if not await self._is_current(self._store, folder, files):
                    await self._refill(self._store, folder, files, ingestion)
        ingestion.unreadable = dict(folder.problems)
        return ingestion.chunks

    def _version(self, files: FileDigests) -> str:
        return digests.digest([files, self.model, self.dimensions])

    async def _is_current(self, store: KnowledgeStore, folder: FolderWatcher, files: FileDigests) -> bool:
        """Whether a user's store holds every file that can be read now.

        Its version is a digest, followed by the position in sorted order of each file that could not be read.
        """
        version, *lacking = str(await store.version()).split(" ")
        if version != self._version(files):
            return False
        for path in {sorted(files)[int(number)] for number in lacking} - folder.problems.keys():
            if await in_thread(partial(folder.read, path), name="papayya-read"):
                return False
        return True

    async def _search_store(
        self, store: KnowledgeStore, folder: FolderWatcher, files: FileDigests, query: str, k: int
    ) -> list[KnowledgeMatch]:
        while files:
            if not await self._is_current(store, folder, files):
                await self._ingest(folder, files)
            before = await store.version()
            found = await store.search(embedding=floats_of(await self._embedder.embed(query)), k=k)
            # An empty or changed version means that another process was refilling the store.
            if before != "" and await store.version() == before:
                return list(found)
            files = await folder.scan_in_thread()
        return []

    async def _refill(
        self, store: KnowledgeStore, folder: FolderWatcher, files: FileDigests, ingestion: Ingestion
    ) -> None:
        """Replace all that a user's store holds. Its version is empty for as long as it is incomplete."""
        embedded = {digest: self._embedded[digest] for digest in files.values() if digest in self._embedded}

        async def save(batch: Sequence[tuple[Chunk, Vector]]) -> None:
            for chunk, vector in batch:
                embedded[chunk.document].append((chunk.text, vector))

        changed = {digest: path for path, digest in files.items() if digest and digest not in embedded}
        with progress_line() as show:
            batcher = ChunkBatcher(folder, self._embedder, ingestion, len(changed), save, show)
            for digest, path in changed.items():
                if (read := await batcher.read(path)) is None:
                    continue
                embedded[digest] = []
                for position, text in enumerate(read[1]):
                    await batcher.add(Chunk(path, digest, position, text))
            await batcher.flush()
        self._embedded, ingestion.chunks = embedded, 0
        await store.stamp("")
        await store.reset()
        for path, digest in files.items():
            for text, vector in embedded.get(digest, ()):
                await store.add(text=text, source=path, embedding=floats_of(vector))
                ingestion.chunks += 1
        lacking = (n for n, path in enumerate(sorted(files)) if files[path] and files[path] not in embedded)
        await store.stamp(" ".join([self._version(files), *map(str, lacking)]))
