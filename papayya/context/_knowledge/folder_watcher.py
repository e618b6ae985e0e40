"""Watches a directory of knowledge for what has changed."""

import hashlib
import logging
import os
import stat
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from papayya.context._knowledge import chunker
from papayya.errors import message_of

logger = logging.getLogger("papayya")

_QUICK_SECONDS, _SLOW_SHARE = 0.01, 0.05
"""A walk that takes longer than the first is repeated for at most the second's share of the time."""
_CLOCK_TICK_NANOS = 2 * 10**9
"""A file that changed this lately may change again without its times showing it."""

FileDigests = dict[str, str]
"""The digest of each file's content, by its path. It is empty for a file that cannot be opened."""

_folders: dict[tuple[int, Path, str | None], "FolderWatcher"] = {}


class FolderWatcher:
    """Its methods block."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self._encoding = path, encoding
        self.problems: dict[str, str] = {}
        """Why each file that was left out could not be read."""
        self._known: dict[str, tuple[object, str]] = {}
        self._files: FileDigests | None = None
        self._good_until = 0.0
        self._lock = threading.Lock()

    @classmethod
    def at(cls, path: Path, encoding: str | None) -> "FolderWatcher":
        """This process's watcher of the directory, which reads text files in `encoding` if one is given."""
        key = os.getpid(), path, encoding
        return _folders.get(key) or _folders.setdefault(key, cls(path, encoding))

    @property
    def recent_scan(self) -> FileDigests | None:
        """The last look, if the folder is too large to be walked again so soon."""
        return self._files if time.monotonic() < self._good_until else None

    def scan(self) -> FileDigests:
        """The same object, for as long as nothing has changed."""
        with self._lock:
            started = time.thread_time()
            found = dict(self._walk(str(self.path), set()))
            took = time.thread_time() - started
            self._known = {path: self._identify(path, status) for path, status in found.items()}
            files = {path: digest for path, (_, digest) in sorted(self._known.items())}
            if self._files is None or files != self._files:
                self._files = files
                self.problems = {
                    path: why
                    for path, why in self.problems.items()
                    if files.get(path) == "" or Path(path).is_dir()
                }
                if not files:
                    logger.warning(
                        "There is no knowledge in %s. Put %s files there.",
                        self.path,
                        ", ".join(chunker.SUFFIXES),
                    )
            self._good_until = time.monotonic() + (took / _SLOW_SHARE if took > _QUICK_SECONDS else 0)
            return self._files

    def read(self, path: str) -> tuple[str, list[str]] | None:
        """The digest of what the file holds now, and its chunks. `None` if it cannot be read."""
        try:
            data = _content(path)
            chunks = chunker.chunks_of(Path(path), data, self._encoding)
        except (OSError, ValueError) as error:
            self._record_problem(path, error)
            return None
        self.problems.pop(path, None)
        return self._digest(path, data), chunks

    def _walk(self, folder: str, seen: set[tuple[int, int]]) -> Iterator[tuple[str, os.stat_result | None]]:
        try:
            own = Path(folder).stat()
            with os.scandir(folder) as listing:
                entries = sorted(
                    (each for each in listing if not each.name.startswith(".")), key=lambda each: each.name
                )
        except OSError as error:
            if not isinstance(error, FileNotFoundError):
                self._record_problem(folder, error)
            return
        if (own.st_dev, own.st_ino) in seen:  # A link has led here again.
            return
        seen.add((own.st_dev, own.st_ino))
        for entry in entries:
            try:
                status = entry.stat()
            except OSError:
                status = None
            if status and stat.S_ISDIR(status.st_mode):
                yield from self._walk(entry.path, seen)
            elif entry.name.lower().endswith(chunker.SUFFIXES):
                yield entry.path, status

    def _identify(self, path: str, status: os.stat_result | None) -> tuple[object, str]:
        mark = status and (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if mark and (known := self._known.get(path)) and known[0] == mark:
            return known
        is_settled = status and abs(time.time_ns() - status.st_ctime_ns) > _CLOCK_TICK_NANOS
        try:
            return mark if is_settled else None, self._digest(path, _content(path))
        except (OSError, ValueError) as error:
            self._record_problem(path, error)
            return None, ""

    def _digest(self, path: str, data: bytes) -> str:
        """Identify a file's content. The suffix and a named encoding count, as they change its chunks."""
        suffix = Path(path).suffix.lower()
        encoding = f" {self._encoding}" if self._encoding and suffix != ".pdf" else ""
        return f"{hashlib.blake2b(data, digest_size=16).hexdigest()}{suffix}{encoding}"

    def _record_problem(self, path: str, error: Exception) -> None:
        why = getattr(error, "strerror", None) or message_of(error)
        if self.problems.get(path) != why:
            self.problems[path] = why
            logger.warning("%r is left out of the knowledge: %s.", path, why)


def _content(path: str) -> bytes:
    status = Path(path).stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a regular file")
    if status.st_size > chunker.MAX_FILE_BYTES:
        raise ValueError(f"it is larger than {chunker.MAX_FILE_BYTES // 2**20} MiB, so split it")
    return Path(path).read_bytes()
