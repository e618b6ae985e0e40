"""The database: one schema and one set of operations for SQLite and Postgres.

An operation is a plain function of a SQLAlchemy connection. `Ledger.read` and `Ledger.write` run it
in the background and return a future, so threads and event loops share the same code.

The names here give the stores in the database that `PAPAYYA_DATABASE_URL` names.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from papayya.context.caches import cache
    from papayya.context.stored_sessions import session, sessions
    from papayya.db.opening import sqlite_path
    from papayya.evals.stores import evals
    from papayya.tracing.stores import traces

__all__ = ["cache", "evals", "session", "sessions", "sqlite_path", "traces"]

# Each store lives with its topic, above this package, so it is loaded on first use.
_HOMES = {
    "cache": "context.caches",
    "evals": "evals.stores",
    "session": "context.stored_sessions",
    "sessions": "context.stored_sessions",
    "sqlite_path": "db.opening",
    "traces": "tracing.stores",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'papayya.db' has no attribute {name!r}")
        return getattr(importlib.import_module(f"papayya.{_HOMES[name]}"), name)
