# The names that `papayya.durable` exports. Type checkers read this file, and so does `__init__.py`.

import papayya.client.client as _client

from .item import Item, PapayyaRun
from .stores.file_store import FileStore
from .stores.memory_store import MemoryStore
from .stores.sqlite_store import SQLiteStore
from .types import CheckpointStore, DurableRunConfig, DurableRunResult, RunCheckpoint, TaskEntry

papayya = _client.papayya

__all__ = [
    "CheckpointStore",
    "DurableRunConfig",
    "DurableRunResult",
    "FileStore",
    "Item",
    "MemoryStore",
    "PapayyaRun",
    "RunCheckpoint",
    "SQLiteStore",
    "TaskEntry",
    "papayya",
]
