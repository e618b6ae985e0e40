"""Checks, for `papayya doctor`, that a `Memory` or a `Knowledge` is ready to use. Both functions block."""

from pathlib import Path

from papayya._ledger.ledger import Ledger
from papayya._util.threads import io_loop
from papayya.context._vectors import embedder
from papayya.context._vectors.collection import VectorCollection
from papayya.context.knowledge import Knowledge
from papayya.context.memory import Memory


def check_embeddings(used: Memory | Knowledge, ledger: Ledger | None) -> None:
    """Raise `UserError` if the embedding model has no key, or `SetupError` if the ledger lacks pgvector."""
    embedder.client_for(used.model)
    if ledger and used._store is None and used._database.is_configured:
        io_loop().submit(VectorCollection.of(ledger, [], used._embedder).prepare()).result()


def knowledge_files(knowledge: Knowledge) -> tuple[Path, list[str]]:
    """The absolute directory, and the paths of the documents in it."""
    folder = knowledge._folder()
    return folder.path, list(folder.scan())
