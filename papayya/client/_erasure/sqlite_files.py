"""Removes deleted text from the files of a SQLite ledger and of the embedded server. Each function blocks."""

import contextlib
import re
import sqlite3
import time
from collections.abc import Iterator, Set
from pathlib import Path

from papayya.errors import SetupError

_BUSY_SECONDS = 30
_TREE_NAME = re.compile(rb"[0-9a-f-]{36}:(.+):[0-9a-f-]{36}", re.DOTALL)
"""A history's row names its namespace's id, its workflow's id and its run's id."""


def delete_refused_starts(path: Path, workflow_ids: Set[str]) -> None:
    """Delete, from the embedded server's file, the histories with these ids that belong to no workflow.

    Temporal writes a workflow's first event, with its input, before it finds that the id is taken. No call
    can delete that event, and the server keeps it for 60 days.
    """
    unowned = "SELECT tree_id, data FROM history_tree WHERE tree_id NOT IN (SELECT run_id FROM executions)"
    with _opened(path) as db:
        for tree, data in db.execute(unowned).fetchall():
            if (named := _TREE_NAME.search(data)) and named[1].decode(errors="replace") in workflow_ids:
                db.execute("DELETE FROM history_node WHERE tree_id = ?", [tree])
                db.execute("DELETE FROM history_tree WHERE tree_id = ?", [tree])


def rewrite(path: Path) -> None:
    """Rebuild the file from its live rows, and empty its write-ahead log. Other writers wait meanwhile.

    SQLite leaves a deleted row in its page, and every earlier version of a row in pages that are now free.
    """
    with _opened(path) as db:
        db.execute("VACUUM")
        deadline = time.monotonic() + _BUSY_SECONDS
        # SQLite waits for readers and writers, but gives up at once if another checkpoint is under way.
        while db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
            if time.monotonic() > deadline:
                raise sqlite3.OperationalError("database is locked")
            time.sleep(0.05)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None)) as db:
            yield db
    except sqlite3.OperationalError as error:
        raise SetupError(
            f"The erasure is not finished, because {path} could not be rewritten: {error}. That needs free "
            "space for two copies of the file, and no other program may keep a transaction open in it. "
            "Correct that, and repeat the erasure."
        ) from None
