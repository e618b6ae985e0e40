"""Keeps this process's open databases. The ledger and all stores at one address share one `Ledger`."""

import os
import threading
from pathlib import Path

from papayya import _runtime, project
from papayya._ledger.ledger import Ledger
from papayya._settings import Settings
from papayya._util.threads import AwaitableFuture, in_thread

_opened: dict[tuple[int, str], AwaitableFuture[Ledger]] = {}
_lock = threading.Lock()


def opening(url: str, settings: Settings) -> AwaitableFuture[Ledger]:
    """Open a database in the background, once for each process. After a failure, the next call retries."""

    def make() -> Ledger:
        if str(settings.home) in url:
            settings.make_home()
        return Ledger.open(url)

    with _lock:
        future = _opened.get(key := (os.getpid(), url))
        if future is None or (future.done() and future.exception() is not None):
            future = _opened[key] = in_thread(make, name="papayya-open")
        return future


def close(path: Path) -> None:
    """Close the SQLite file at this path, if it is open."""
    if (future := _opened.pop((os.getpid(), f"sqlite:///{path}"), None)) and not future.exception():
        future.result().close()


def sqlite_path() -> Path:
    """Return the SQLite file that `PAPAYYA_DATABASE_URL` names, or else the one in the home folder."""
    settings = Settings.load()
    scheme, _, path = settings.database_url.partition(":///")
    configured = Path(path) if scheme == "sqlite" else settings.home / "papayya.db"
    return _runtime.current().services.database_file or configured


class Database:
    """A store's database. It is looked up on each use, so a store can be made before the settings are."""

    def __init__(self, path: str | os.PathLike[str] | None = None, *, sqlite: bool = False) -> None:
        """Use the SQLite file at `path`, or else the configured database. `sqlite` rules out Postgres."""
        self._path, self._sqlite = path, sqlite

    @property
    def is_configured(self) -> bool:
        return self._path is None and not self._sqlite

    def opening(self) -> AwaitableFuture[Ledger]:
        settings = Settings.load()
        if self.is_configured and _runtime.current().services.database_file is None:
            return opening(settings.database_url, settings)
        path = sqlite_path() if self._path is None else project.locate(self._path)
        return opening(f"sqlite:///{path}", settings)

    async def open(self) -> Ledger:
        return await self.opening()


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
