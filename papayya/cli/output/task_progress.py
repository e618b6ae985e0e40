"""Shows that a long task, such as checking a large file, is under way."""

import sys
import threading
import time
from typing import Self

from papayya._util.display_text import printable
from papayya._util.threads import in_thread

_QUIET_SECONDS = 1
_REDRAW_SECONDS, _LINE_SECONDS = 0.2, 5


class TaskProgress:
    """A context manager. A terminal gets one line that is redrawn, and a log gets a line now and then."""

    def __init__(self, title: str) -> None:
        self._title, self._share, self._rows = printable(title, 50), 0.0, 0
        self._has_ended = threading.Event()

    def update(self, share: float, rows: int = 0) -> None:
        """`share` is how much is done, from 0 to 1."""
        self._share, self._rows = share, rows

    def __enter__(self) -> Self:
        self._showing = in_thread(self._show, name="papayya-progress")
        return self

    def __exit__(self, *details: object) -> None:
        self._has_ended.set()
        self._showing.result()

    def _show(self) -> None:
        is_terminal, started, line = sys.stderr.isatty(), time.monotonic(), ""
        while not self._has_ended.wait(
            (_REDRAW_SECONDS if is_terminal else _LINE_SECONDS) if line else _QUIET_SECONDS
        ):
            facts = [f"{self._share:.0%}" * (self._share > 0), f"{self._rows:,} rows" * (self._rows > 0)]
            line = (
                f"{self._title}: {', '.join(filter(None, [*facts, f'{time.monotonic() - started:.0f} s']))}"
            )
            print(f"\r{line}\x1b[K" if is_terminal else f"{line}\n", end="", file=sys.stderr, flush=True)
        if line and is_terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
