"""Embeds the chunks of files in batches, and keeps count."""

import contextlib
import logging
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from papayya._util.threads import in_thread, result_of
from papayya.context._knowledge.folder_watcher import FolderWatcher
from papayya.context._vectors.embedder import BATCH_BYTES, BATCH_TEXTS, Embedder, EmbeddingRequest, Vector
from papayya.durable._steps import metered_calls
from papayya.models._wire.stream_assembly import usage_in
from papayya.models.interface import Usage
from papayya.models.prices import cost_of
from papayya.models.reply_reader import read_reply

logger = logging.getLogger("papayya")


@dataclass(kw_only=True)
class Ingestion:
    """What one ingest did."""

    chunks: int = 0
    """Those that it wrote."""
    usage: Usage = field(default_factory=Usage)
    cost_usd: float | None = 0.0
    """`None` if the model has no price."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """The files that are left out, and why."""


@dataclass(frozen=True)
class Chunk:
    source: str
    document: Any
    position: int
    text: str


Keep = Callable[[Sequence[tuple[Chunk, Vector]]], Awaitable[None]]


class ChunkBatcher:
    """Chunks go in, and `keep` gets each batch of them with its vectors, in order."""

    def __init__(self, folder: FolderWatcher, embedder: Embedder, keep: Keep, done: Ingestion) -> None:
        self._folder, self._embedder, self._keep, self._done = folder, embedder, keep, done
        self._batch: list[Chunk] = []
        self._bytes = self._files_read = self._files = 0
        self._draw: Callable[[str], object] = partial(logger.info, "%s")

    async def read(self, path: str) -> tuple[str, list[str]] | None:
        read = await result_of(in_thread(partial(self._folder.read, path), name="papayya-read"))
        self._files_read += 1
        return read

    async def add(self, chunk: Chunk) -> None:
        size = len(chunk.text.encode(errors="replace")) + 2
        if len(self._batch) == BATCH_TEXTS or self._bytes + size > BATCH_BYTES:
            await self.flush()
        self._batch.append(chunk)
        self._bytes += size

    async def flush(self) -> None:
        batch, self._batch, self._bytes, done = self._batch, [], 0, self._done
        if not batch:
            return
        request = EmbeddingRequest(self._embedder, [chunk.text for chunk in batch], may_skip=True)
        # The vectors are kept by the store, and only the usage by the step.
        paid = await metered_calls.call_metered("embed", self._embedder, None, request.send)
        for chunk, vector in zip(batch, request.vectors, strict=True):
            if not vector:
                logger.warning(
                    "Chunk %d of %r is left out: the embedding model refuses it.",
                    chunk.position + 1,
                    chunk.source,
                )
        if kept := [(chunk, vector) for chunk, vector in zip(batch, request.vectors, strict=True) if vector]:
            await self._keep(kept)
        done.chunks += len(kept)
        done.usage.add(usage_in(paid))
        cost = cost_of(read_reply(paid))
        done.cost_usd = None if cost is None or done.cost_usd is None else done.cost_usd + cost
        price = "unpriced" if done.cost_usd is None else f"${done.cost_usd:.4f}"
        self._draw(
            f"Embedding {self._folder.path.name}: file {self._files_read:,} of {self._files:,}, "
            f"{done.chunks:,} chunks, {done.usage.total_tokens:,} tokens, {price}"
        )

    @contextlib.contextmanager
    def progress(self, files: int) -> Iterator[None]:
        """One line that updates on a terminal, and otherwise a log record for each batch."""
        self._files = files
        if sys.stderr is None or not sys.stderr.isatty():
            yield
            return
        from rich import console, live, text  # Only a terminal pays for the import.

        with live.Live(console=console.Console(stderr=True), redirect_stdout=sys.stdout.isatty()) as line:
            self._draw = lambda shown: line.update(text.Text(shown))
            yield
