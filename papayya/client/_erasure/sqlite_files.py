"""Removes deleted text from a SQLite database's files."""

import contextlib
import sqlite3
from pathlib import Path

from papayya.errors import SetupError

_BUSY_SECONDS = 30


def rewrite(path: Path) -> None:
    """Rebuild the file from its live rows, and empty its write-ahead log. It blocks, and so do other writers.

    SQLite leaves a deleted row in its page, and every earlier version of a row in pages that are now free.
    """
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None)) as db:
            db.execute("VACUUM")
            is_blocked, *_ = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    except sqlite3.OperationalError as error:
        raise _unfinished(path, f"{error}. It needs free space for two copies of the file") from None
    if is_blocked:
        raise _unfinished(path, "another program keeps a transaction open there")


def _unfinished(path: Path, why: str) -> SetupError:
    return SetupError(
        f"The rows are deleted, but their text may still be in the free space of {path}, which could not be "
        f"rewritten: {why}. Correct that, and repeat the erasure."
    )
