"""The stores in the database that `PAPAYYA_DATABASE_URL` names."""

from papayya._ledger.open_databases import sqlite_path
from papayya.context._storage.database_sessions import session, sessions
from papayya.context.caches import cache
from papayya.evals.report_store import evals
from papayya.tracing.trace_store import traces

__all__ = ["cache", "evals", "session", "sessions", "sqlite_path", "traces"]
