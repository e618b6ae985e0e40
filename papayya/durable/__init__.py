"""Items, their steps and their checkpoint stores. Calling this package is the same as calling `agent`."""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from papayya.client.client import papayya
    from papayya.durable.item import Item, PapayyaRun
    from papayya.durable.stores.file_store import FileStore
    from papayya.durable.stores.memory_store import MemoryStore
    from papayya.durable.stores.sqlite_store import SQLiteStore
    from papayya.durable.types import (
        CheckpointStore,
        DurableRunConfig,
        DurableRunResult,
        RunCheckpoint,
        TaskEntry,
    )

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

_HOMES = {
    "FileStore": "papayya.durable.stores.file_store",
    "Item": "papayya.durable.item",
    "MemoryStore": "papayya.durable.stores.memory_store",
    "PapayyaRun": "papayya.durable.item",
    "SQLiteStore": "papayya.durable.stores.sqlite_store",
    "papayya": "papayya.client.client",
}


class _Package(ModuleType):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return importlib.import_module("papayya").agent(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES.get(name, "papayya.durable.types")), name)


sys.modules[__name__].__class__ = _Package
