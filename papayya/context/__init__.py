"""What an agent knows beyond its prompt: sessions, memory, knowledge, compaction, and a cache for tools."""

from papayya.context._knowledge.ingestion import Ingestion
from papayya.context._storage.database_sessions import SQLiteSession
from papayya.context.caches import Cache, MemoryCache, SQLiteCache
from papayya.context.compaction import DEFAULT_COMPACTION_TOKENS, Compactor, default_compactor
from papayya.context.knowledge import Knowledge, KnowledgeLike, KnowledgeMatch, KnowledgeStore
from papayya.context.memory import Memory, MemoryLike, MemoryMatch, MemoryStore
from papayya.context.sessions import Session, SessionMessage, SessionStore, SessionSummary
from papayya.errors import SessionNotFound

__all__ = [
    "DEFAULT_COMPACTION_TOKENS",
    "Cache",
    "Compactor",
    "Ingestion",
    "Knowledge",
    "KnowledgeLike",
    "KnowledgeMatch",
    "KnowledgeStore",
    "Memory",
    "MemoryCache",
    "MemoryLike",
    "MemoryMatch",
    "MemoryStore",
    "SQLiteCache",
    "SQLiteSession",
    "Session",
    "SessionMessage",
    "SessionNotFound",
    "SessionStore",
    "SessionSummary",
    "default_compactor",
]
