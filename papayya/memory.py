"""Another name for the memory in `papayya.context`."""

from papayya.context import Memory, MemoryLike, MemoryMatch, MemoryStore

__all__ = ["Memory", "MemoryLike", "MemoryMatch", "MemoryStore"]
