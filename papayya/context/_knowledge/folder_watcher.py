"""Watches a directory of knowledge for what has changed."""

import hashlib
import os
import stat
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from papayya._util.log import logger
from papayya._util.threads import in_thread
from papayya.context._knowledge import chunker
from papayya.errors import message_of

_QUICK_SECONDS, _SLOW_SHARE = 0.01, 0.05
"""If a scan takes longer than `_QUICK_SECONDS`, scans may use only `_SLOW_SHARE` of the time."""
_CLOCK_TICK_NANOS = 2 * 10**9
"""The coarsest clock of a file system. A file newer than this can change without its times changing."""

FileDigests = dict[str, str]
"""The digest of each file's content, by its path. The digest is empty if the file cannot be opened."""

_folders: dict[tuple[int, Path, str | None], "FolderWatcher"] = {}


class FolderWatcher:
    """Finds and reads the documents in a directory. `scan` and `read` block."""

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
        """The last scan's result, if the directory is too large to be scanned again so soon."""
        return self._files if time.monotonic() < self._good_until else None

    def scan(self) -> FileDigests:
        """List the documents. While nothing changes, each call returns the same object."""
        with self._lock:
            started = time.thread_time()
            found = dict(self._walk(str(self.path), set()))
            took = time.thread_time() - started
            self._known = {path: self._identify(path, status) for path, status in found.items()}
            files = {path: digest for path, (_, digest) in sorted(self._known.items())}
            if self._files is None or files != self._files:
                self._files = files
                unopened = {path for path in self.problems if files.get(path) == "" or Path(path).is_dir()}
                self.problems = {path: why for path, why in self.problems.items() if path in unopened}
                if not files:
                    suffixes = ", ".join(chunker.SUFFIXES)
                    logger.warning("There is no knowledge in %s. Put %s files there.", self.path, suffixes)
            self._good_until = time.monotonic() + (took / _SLOW_SHARE if took > _QUICK_SECONDS else 0)
            return self._files

    async def scan_in_thread(self) -> FileDigests:
        return await in_thread(self.scan, name="papayya-read")

    def read(self, path: str) -> tuple[str, list[str]] | None:
        """The file's current digest and its chunks, or `None` if it cannot be read."""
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
                entries = [entry for entry in listing if not entry.name.startswith(".")]
        except OSError as error:
            if not isinstance(error, FileNotFoundError):
                self._record_problem(folder, error)
            return
        if (own.st_dev, own.st_ino) in seen:  # A symbolic link has led back to this folder.
            return
        seen.add((own.st_dev, own.st_ino))
        for entry in sorted(entries, key=lambda entry: entry.name):
            try:
                status = entry.stat()
            except OSError:
                status = None
            if status and stat.S_ISDIR(status.st_mode):
                yield from self._walk(entry.path, seen)
            elif entry.name.lower().endswith(chunker.SUFFIXES):
                yield entry.path, status

    def _identify(self, path: str, status: os.stat_result | None) -> tuple[object, str]:
        """The file's metadata, if that can be trusted to show the next change, and its digest."""
        mark = status and (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if mark and (known := self._known.get(path)) and known[0] == mark:
            return known
        is_old = status and abs(time.time_ns() - status.st_ctime_ns) > _CLOCK_TICK_NANOS
        try:
            return mark if is_old else None, self._digest(path, _content(path))
        except (OSError, ValueError) as error:
            self._record_problem(path, error)
            return None, ""

    def _digest(self, path: str, data: bytes) -> str:
        """Identify a file's content. The suffix and a named encoding count, as they change its chunks."""
        suffix = Path(path).suffix.lower()
        encoding = f" {self._encoding}" if self._encoding and suffix != ".pdf" else ""
        return f"{hashlib.blake2b(data, digest_size=16).hexdigest()}{suffix}{encoding}"

    def _record_problem(self, path: str, error: Exception) -> None:
        """Remember why a file is left out, and log it unless the same reason was logged before."""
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
