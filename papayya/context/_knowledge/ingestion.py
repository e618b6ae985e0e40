"""Embeds the chunks of files in batches, and counts what that costs."""

import contextlib
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from papayya._util.display_text import dollars
from papayya._util.log import logger
from papayya._util.threads import in_thread
from papayya.context._knowledge.folder_watcher import FolderWatcher
from papayya.context._vectors.embedder import BATCH_BYTES, BATCH_TEXTS, Embedder, EmbeddingRequest, Vector
from papayya.durable._steps import metered_calls
from papayya.models._protocols.recognition import read_reply
from papayya.models._wire.stream_assembly import usage_in
from papayya.models.interface import Usage
from papayya.models.prices import cost_of


@dataclass(kw_only=True)
class Ingestion:
    """What one ingestion of a `Knowledge` did and cost. Read it from `knowledge.last_ingestion`."""

    chunks: int = 0
    """The number of chunks that were written."""
    usage: Usage = field(default_factory=Usage)
    """The embedding model's requests and tokens."""
    cost_usd: float | None = 0.0
    """The cost in dollars, or `None` if the model has no price."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """The reason why each file was left out, by its path."""


@dataclass(frozen=True)
class Chunk:
    """A piece of the file at `source`. `document` is the caller's own id for that version of the file."""

    source: str
    document: Any
    position: int
    text: str


@dataclass
class ChunkBatcher:
    """Reads files, and embeds their chunks in batches. It adds the usage and the cost to `ingestion`."""

    folder: FolderWatcher
    embedder: Embedder
    ingestion: Ingestion
    file_count: int
    save: Callable[[Sequence[tuple[Chunk, Vector]]], Awaitable[None]]
    """Receives each batch of chunks with their vectors, in order."""
    show_progress: Callable[[str], object]
    _batch: list[Chunk] = field(default_factory=list)
    _bytes: int = 0
    _files_read: int = 0

    async def read(self, path: str) -> tuple[str, list[str]] | None:
        """The file's digest and chunks, or `None` if it cannot be read."""
        read = await in_thread(partial(self.folder.read, path), name="papayya-read")
        self._files_read += 1
        return read

    async def add(self, chunk: Chunk) -> None:
        """Add a chunk to the batch. If the batch is full, it is embedded first."""
        size = len(chunk.text.encode(errors="replace")) + 2
        if len(self._batch) == BATCH_TEXTS or self._bytes + size > BATCH_BYTES:
            await self.flush()
        self._batch.append(chunk)
        self._bytes += size

    async def flush(self) -> None:
        """Embed and save the chunks that are waiting."""
        batch, self._batch, self._bytes, total = self._batch, [], 0, self.ingestion
        if not batch:
            return
        request = EmbeddingRequest(self.embedder, [chunk.text for chunk in batch], may_skip=True)
        # The step records only the usage. The vectors go to the store.
        result = await metered_calls.call_metered("embed", self.embedder, None, request.send)
        embedded = []
        for chunk, vector in zip(batch, request.vectors, strict=True):
            if vector:
                embedded.append((chunk, vector))
            else:
                message = "Chunk %d of %r is left out: the embedding model refuses it."
                logger.warning(message, chunk.position + 1, chunk.source)
        if embedded:
            await self.save(embedded)
        total.chunks += len(embedded)
        total.usage.add(usage_in(result))
        cost = cost_of(read_reply(result))
        total.cost_usd = None if cost is None or total.cost_usd is None else total.cost_usd + cost
        price = dollars(total.cost_usd)
        self.show_progress(
            f"Embedding {self.folder.path.name}: file {self._files_read:,} of {self.file_count:,}, "
            f"{total.chunks:,} chunks, {total.usage.total_tokens:,} tokens, {price}"
        )


@contextlib.contextmanager
def progress_line() -> Iterator[Callable[[str], object]]:
    """Give a function that shows progress: as one updating line on a terminal, and otherwise in the log."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield partial(logger.info, "%s")
        return
    from rich import console, live, text  # Only a terminal pays for the import.

    with live.Live(console=console.Console(stderr=True), redirect_stdout=sys.stdout.isatty()) as line:
        yield lambda shown: line.update(text.Text(shown))
