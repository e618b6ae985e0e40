"""Opens the ledger and runs operations on it."""

import contextlib
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, TypeVar

from sqlalchemy import Connection

from papayya._ledger import migrator
from papayya._ledger.backends.sqlite import SQLite
from papayya._util.threads import done
from papayya.errors import SetupError

P = ParamSpec("P")
T = TypeVar("T")
Operation = Callable[Concatenate[Connection, P], T]
Access = Literal["read", "write", "ahead"]

logger = logging.getLogger("papayya")

_RETRY_SECONDS = 1.0


class DatabaseBackend(Protocol):
    location: str
    """Where it is, without credentials."""
    postgres_url: str | None

    def run(self, operation: Callable[[Connection], T], access: Access) -> Future[T]: ...

    def fault(self, error: BaseException) -> str | None:
        """A description of the error if the database, not the operation, is to blame."""

    def close(self) -> Future[Any]: ...


class LedgerUnavailable(SetupError):
    """The database did not answer, or could not write."""


class Ledger:
    """An open, up-to-date ledger. Opening blocks; everything else returns a future."""

    def __init__(self, database: DatabaseBackend) -> None:
        self._database = database
        self.location = database.location
        self.postgres_url = database.postgres_url
        """For a helper process to connect by. It may hold a password."""
        self.is_sqlite = isinstance(database, SQLite)
        self._troubled = False
        try:
            self.id = (
                self.read(migrator.current_id, self.location).result()
                or self.write(migrator.upgrade, self.location).result()
            )
        except BaseException as error:
            # The process may exit next, and a thread that is still closing can upset `weakref`'s exit hook.
            self.close(wait=isinstance(error, Exception))
            raise

    @classmethod
    def open(cls, url: str) -> "Ledger":
        scheme, _, rest = url.partition("://")
        scheme = scheme.partition("+")[0]
        if scheme == "sqlite" and len(rest) > 1 and rest.startswith("/"):
            return cls(SQLite(Path(rest[1:])))
        if scheme not in ("postgres", "postgresql") or not rest:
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
        return cls(Postgres(f"postgresql://{rest}"))

    def read(self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        return self._run(lambda db: operation(db, *args, **kwargs), "read", patient=False)

    def write(self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Run the operation in a transaction. The future resolves once that is durably committed."""
        return self._run(lambda db: operation(db, *args, **kwargs), "write", patient=False)

    def write_with_retry(self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Like `write`, but waits out an outage. The operation must be safe to repeat."""
        return self._run(lambda db: operation(db, *args, **kwargs), "write", patient=True)

    def write_lease_with_retry(
        self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]:
        """Like `insist`, for a lease. With Postgres it has a connection of its own, and no transaction."""
        return self._run(lambda db: operation(db, *args, **kwargs), "ahead", patient=True)

    def read_inline(self, statement: str, parameters: Sequence[Any]) -> Future[list[Any]]:
        """SQLite's raw rows, for a statement that takes less time than a switch of threads would."""
        if (
            isinstance(self._database, SQLite)
            and (rows := self._database.read_inline(statement, parameters)) is not None
        ):
            return done(rows)
        return self.read(lambda db: list(db.exec_driver_sql(statement, tuple(parameters))))

    def read_with_retry(self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        return self._run(lambda db: operation(db, *args, **kwargs), "read", patient=True)

    def close(self, *, wait: bool = True) -> None:
        closed = self._database.close()
        if wait:
            closed.result()

    def _run(self, operation: Callable[[Connection], T], access: Access, *, patient: bool) -> Future[T]:
        result: Future[T] = Future()
        result.set_running_or_notify_cancel()
        self._attempt(operation, result, access, patient)
        return result

    def _attempt(
        self, operation: Callable[[Connection], T], result: Future[T], access: Access, patient: bool
    ) -> None:
        # No closure here refers to itself, so a large argument is freed as soon as it has been written.
        def finish(tried: Future[T]) -> None:
            if (error := tried.exception()) is None:
                self._troubled = False
                result.set_result(tried.result())
            elif (fault := self._database.fault(error)) is None:
                result.set_exception(error)
            elif patient:
                self._retry(lambda: self._attempt(operation, result, access, patient), fault, access)
            else:
                result.set_exception(
                    LedgerUnavailable(
                        f"Cannot use the ledger at {self.location}: {fault}. "
                        "Check that database, or correct PAPAYYA_DATABASE_URL."
                    )
                )

        self._database.run(operation, access).add_done_callback(finish)

    def _retry(self, attempt: Callable[[], Any], fault: str, access: Access) -> None:
        if not self._troubled:
            self._troubled = True
            verb = "read" if access == "read" else "write to"
            logger.warning("Cannot %s the ledger at %s: %s. Waiting for it.", verb, self.location, fault)
        timer = threading.Timer(_RETRY_SECONDS, attempt)
        timer.daemon = True
        with contextlib.suppress(RuntimeError):  # No thread starts once the interpreter is exiting.
            timer.start()
