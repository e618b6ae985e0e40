"""Runs ledger operations on a SQLite file. One thread reads, and another writes and commits in groups."""

import contextlib
import os
import queue
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa

T = TypeVar("T")
_Job = tuple[Callable[[sa.Connection], Any], Future[Any]]

_BUSY_SECONDS = 30
_GROUP_SIZE = 100


class SQLite:
    """A `DatabaseBackend` whose threads start on first use, and again after `close` or a fork."""

    postgres_url: str | None = None

    def __init__(self, path: Path) -> None:
        self._path = path.expanduser().absolute()
        self.location = str(self._path)
        self._engine = sa.create_engine("sqlite://", creator=self._connect, poolclass=sa.NullPool)
        self._threads: dict[bool, _ConnectionThread] = {}

    def run(self, operation: Callable[[sa.Connection], T], access: str) -> Future[T]:
        writes = access != "read"
        future: Future[T] = Future()
        with _threads_lock:
            thread = self._threads.get(writes)
            if thread is None or thread not in _threads:
                thread = self._threads[writes] = _ConnectionThread(self._engine, writes)
            thread.jobs.put((operation, future))
        return future

    def read_inline(self, statement: str, parameters: Sequence[Any]) -> list[Any] | None:
        """Run a quick query on the caller's thread. Returns `None` if the reading connection is not free."""
        thread = self._threads.get(False)
        return thread.read_inline(statement, parameters) if thread and thread in _threads else None

    def fault(self, error: BaseException) -> str | None:
        cause = error.orig if isinstance(error, sa.exc.DBAPIError) else error
        broken = isinstance(cause, sqlite3.OperationalError | OSError) or type(cause) is sqlite3.DatabaseError
        return str(cause) if broken else None

    def close(self) -> Future[None]:
        """Stop the threads once their jobs are done. This takes no lock, so it is safe in a finalizer."""
        threads, self._threads = [thread for thread in self._threads.values() if thread in _threads], {}
        closed: Future[None] = Future()

        def close_next(_: object = None) -> None:
            if not threads:
                closed.set_result(None)
                return
            thread = threads.pop()
            thread.closed.add_done_callback(close_next)
            thread.jobs.put(None)

        close_next()
        return closed

    def _connect(self) -> sqlite3.Connection:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        db = sqlite3.connect(self._path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                db.execute("PRAGMA journal_mode=WAL")
                break
            except sqlite3.OperationalError as error:
                # Two processes that switch a new file at once are refused without the busy timeout.
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.02)
        db.execute("PRAGMA synchronous=FULL")
        db.execute("PRAGMA foreign_keys=ON")
        return db


class _ConnectionThread:
    """One connection and the thread that uses it."""

    def __init__(self, engine: sa.Engine, writes: bool) -> None:
        self.jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self.busy = threading.Lock()
        self.closed: Future[None] = Future()
        self._engine = engine
        self._writes = writes
        self._db: sa.Connection | None = None
        threading.Thread(target=self._serve, name="papayya-sqlite", daemon=True).start()
        _threads.add(self)

    def disconnect(self) -> None:
        if self._db is not None:
            self._db.close()
            self._db = None

    def read_inline(self, statement: str, parameters: Sequence[Any]) -> list[Any] | None:
        if not self.busy.acquire(blocking=False):
            return None
        try:
            raw: Any = self._db and self._db.connection.driver_connection
            return raw.execute(statement, parameters).fetchall() if raw else None
        except (sqlite3.Error, sa.exc.SQLAlchemyError):  # The fallback will report the error.
            return None
        finally:
            self.busy.release()

    def _serve(self) -> None:
        while self._serve_group():
            pass
        with _threads_lock, self.busy:
            _threads.discard(self)
            self.disconnect()
        while not self.jobs.empty():
            self._serve_group()
            self.disconnect()
        self.closed.set_result(None)

    def _serve_group(self) -> bool:
        """Wait for a job, and run it with any other writes that are waiting. Returns False once closed."""
        jobs = [self.jobs.get()]
        while self._writes and len(jobs) < _GROUP_SIZE and not self.jobs.empty():
            jobs.append(self.jobs.get())
        if group := [job for job in jobs if job]:
            self._run_group(group)
        return None not in jobs

    def _run_group(self, group: list[_Job]) -> None:
        try:
            with self.busy:
                results = self._transact(group)
        except Exception as error:
            if len(group) == 1:
                group[0][1].set_exception(error)
            else:  # Run each job alone, so that only the one that raised fails.
                for job in group:
                    self._run_group([job])
        else:
            for (_, future), result in zip(group, results, strict=True):
                future.set_result(result)

    def _transact(self, group: list[_Job]) -> list[Any]:
        db = self._db = self._db or self._engine.connect()
        try:
            db.exec_driver_sql("BEGIN IMMEDIATE" if self._writes else "BEGIN")
            results = [operation(db) for operation, _ in group]
            db.commit()
        except BaseException:
            with contextlib.suppress(sa.exc.SQLAlchemyError):
                db.rollback()
            raise
        return results


_threads: set[_ConnectionThread] = set()
_threads_lock = threading.Lock()


# A child that inherits an open connection believes it holds the parent's file locks, and can corrupt
# the file. So no connection is open across a fork; each side reconnects when it next needs to.
def _before_fork() -> None:
    _threads_lock.acquire()
    for thread in _threads:
        thread.busy.acquire()
        thread.disconnect()


def _after_fork_in_parent() -> None:
    for thread in _threads:
        thread.busy.release()
    _threads_lock.release()


def _after_fork_in_child() -> None:
    _threads.clear()
    _threads_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
    )
