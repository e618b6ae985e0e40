"""Opens the ledger and runs operations on it."""

import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, TypeVar

from sqlalchemy import Connection

from papayya._ledger import migrator
from papayya._ledger.backends import postgres_address
from papayya._ledger.backends.sqlite import SQLite
from papayya._util.log import logger
from papayya._util.processes import clean_ups
from papayya._util.threads import AwaitableFuture, done
from papayya.errors import SetupError

P = ParamSpec("P")
T = TypeVar("T")
Operation = Callable[Concatenate[Connection, P], T]
Access = Literal["read", "write", "statements", "lease"]
"""`statements` is a write that needs no transaction. `lease` is one that should also not have to queue."""


_RETRY_SECONDS = 1.0
_EXIT_SECONDS = 5

_writes_under_way: set[Future[Any]] = set()


def _finish_writes() -> None:
    """Give the writes that nobody awaits, such as the release of a lock, time to commit before an exit."""
    with contextlib.suppress(KeyboardInterrupt):
        concurrent.futures.wait(_writes_under_way.copy(), _EXIT_SECONDS)


clean_ups.append(_finish_writes)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_writes_under_way.clear)


class DatabaseBackend(Protocol):
    """Runs operations on one kind of database, in the background."""

    location: str
    """The database's address, without credentials."""
    postgres_url: str | None

    def run(self, operation: Callable[[Connection], T], access: Access) -> Future[T]: ...

    def fault(self, error: BaseException) -> str | None:
        """Describe the error if the database is to blame for it. Returns `None` if the operation is."""

    def close(self) -> Future[Any]: ...


class LedgerUnavailable(SetupError):
    """The database did not answer, or could not write."""


class Ledger:
    """An open ledger whose schema is up to date. Opening and closing block, and the rest return futures."""

    def __init__(self, database: DatabaseBackend) -> None:
        self._database = database
        self.location = database.location
        self.postgres_url = database.postgres_url
        """The address that the standby renewer connects to. It may contain a password."""
        self.is_sqlite = isinstance(database, SQLite)
        self._has_warned = False
        try:
            existing_id = self.read(migrator.current_id, self.location).result()
            self.id = existing_id or self.write(migrator.upgrade, self.location).result()
        except BaseException as error:
            # The process may exit next, and a thread that is still closing can upset `weakref`'s exit hook.
            self.close(wait=isinstance(error, Exception))
            raise

    @classmethod
    def open(cls, url: str) -> "Ledger":
        """Open the ledger at a SQLite or Postgres address, creating or upgrading its tables if need be."""
        scheme, _, rest = url.partition("://")
        scheme = scheme.partition("+")[0]
        if scheme == "sqlite" and len(rest) > 1 and rest.startswith("/"):
            return cls(SQLite(Path(rest[1:])))
        if not postgres_address.is_postgres(url):
            raise SetupError(
                "PAPAYYA_DATABASE_URL is not a SQLite or Postgres address. Use sqlite:///relative.db, "
                "sqlite:////absolute.db or postgresql://user:password@host/database."
            )
        try:
            from papayya._ledger.backends.postgres import Postgres
        except ModuleNotFoundError as error:
            raise SetupError(
                f"PAPAYYA_DATABASE_URL names Postgres, which needs {error.name}. Run `pip install asyncpg`."
            ) from error
        return cls(Postgres(url))

    def read(self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs) -> AwaitableFuture[T]:
        """Run an operation that only reads. In an outage, the future fails with `LedgerUnavailable`."""
        return self._run(lambda db: operation(db, *args, **kwargs), "read", retry=False)

    def write(self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs) -> AwaitableFuture[T]:
        """Run the operation in a transaction. The future resolves once that is durably committed."""
        return self._run(lambda db: operation(db, *args, **kwargs), "write", retry=False)

    def write_with_retry(
        self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> AwaitableFuture[T]:
        """Like `write`, but retries until an outage ends. The operation must be safe to repeat."""
        return self._run(lambda db: operation(db, *args, **kwargs), "write", retry=True)

    def write_statements_with_retry(
        self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> AwaitableFuture[T]:
        """Like `write_with_retry`. With Postgres each statement may commit alone, which frees its locks."""
        return self._run(lambda db: operation(db, *args, **kwargs), "statements", retry=True)

    def write_lease_with_retry(
        self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> AwaitableFuture[T]:
        """Like `write_with_retry`. With Postgres it has a connection of its own, and may not be atomic."""
        return self._run(lambda db: operation(db, *args, **kwargs), "lease", retry=True)

    def read_inline(self, statement: str, parameters: Sequence[Any]) -> AwaitableFuture[list[Any]]:
        """Read SQLite's raw rows on this thread if possible, for a query quicker than a thread switch."""
        database = self._database
        rows = database.read_inline(statement, parameters) if isinstance(database, SQLite) else None
        if rows is not None:
            return done(rows)
        return self.read(lambda db: list(db.exec_driver_sql(statement, tuple(parameters))))

    def read_with_retry(
        self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> AwaitableFuture[T]:
        """Like `read`, but retries until an outage ends."""
        return self._run(lambda db: operation(db, *args, **kwargs), "read", retry=True)

    def close(self, *, wait: bool = True) -> None:
        closed = self._database.close()
        if wait:
            closed.result()

    def _run(
        self, operation: Callable[[Connection], T], access: Access, *, retry: bool
    ) -> AwaitableFuture[T]:
        result: AwaitableFuture[T] = AwaitableFuture()
        result.set_running_or_notify_cancel()
        self._try(operation, result, access, retry)
        return result

    def _try(self, work: Callable[[Connection], T], result: Future[T], access: Access, retry: bool) -> None:
        # No closure here refers to itself, so a large argument is freed as soon as it has been written.
        def finish(tried: Future[T]) -> None:
            _writes_under_way.discard(tried)
            if (error := tried.exception()) is None:
                self._has_warned = False
                result.set_result(tried.result())
            elif (fault := self._database.fault(error)) is None:
                result.set_exception(error)
            elif retry:
                self._retry(lambda: self._try(work, result, access, retry), fault, access)
            else:
                problem = f"Cannot use the ledger at {self.location}: {fault}."
                remedy = "Check that database, or correct PAPAYYA_DATABASE_URL."
                result.set_exception(LedgerUnavailable(f"{problem} {remedy}"))

        trying = self._database.run(work, access)
        if access != "read":
            _writes_under_way.add(trying)
        trying.add_done_callback(finish)

    def _retry(self, again: Callable[[], Any], fault: str, access: Access) -> None:
        if not self._has_warned:
            self._has_warned = True
            verb = "read" if access == "read" else "write to"
            logger.warning("Cannot %s the ledger at %s: %s. Waiting for it.", verb, self.location, fault)
        timer = threading.Timer(_RETRY_SECONDS, again)
        timer.daemon = True
        with contextlib.suppress(RuntimeError):  # No thread starts once the interpreter is exiting.
            timer.start()
