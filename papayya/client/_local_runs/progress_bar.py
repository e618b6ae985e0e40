"""A run's progress bar, shown in a terminal or a notebook."""

import collections
import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from papayya._statuses import FINISHED, ItemStatus, Outcome
from papayya._util.display_text import printable
from papayya._util.threads import in_thread
from papayya.client._local_runs import notebook_bar
from papayya.errors import SetupError

_OUTLOOK_SECONDS = 1.5

_one_bar = threading.Lock()


class ProgressBar:
    """Counts a run's items by status, from any thread, and draws the counts while it is `shown`."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._counts: collections.Counter[str] = collections.Counter()
        self._cost, self._outlook = 0.0, ""
        self._lock = threading.Lock()
        self._show: Callable[[int, str], None] | None = None

    def add(self, status: str, outcome: str, cost: float) -> None:
        """Count one more item. Any that has not finished counts as parked."""
        if status not in FINISHED:
            status = "parked"
        with self._lock:
            is_degraded = status == ItemStatus.COMPLETED and outcome != Outcome.OK
            self._counts[Outcome.DEGRADED if is_degraded else status] += 1
            self._cost += cost
            self._redraw()

    def set(self, counts: dict[str, int], cost: float) -> None:
        with self._lock:
            self._counts, self._cost = collections.Counter(counts), cost
            self._redraw()

    @property
    def is_shown(self) -> bool:
        return self._show is not None

    def _redraw(self) -> None:
        if self._show is not None:
            self._show(*self._state())

    def _state(self) -> tuple[int, str]:
        tally = ", ".join(f"{count} {name}" for name, count in sorted(self._counts.items()))
        return self._counts.total(), f"{tally}  ${self._cost:.4f}" if self._cost else tally

    @contextlib.contextmanager
    def shown(self, total: int | None, outlook: Callable[[], str] | None = None) -> Iterator[None]:
        """Draw the bar in a terminal or a notebook, unless another run is drawing one.

        `outlook` gives a line to show under the bar. It is called now and then, on a thread of its own.
        """
        is_in_notebook = notebook_bar.is_in_notebook()
        if not (is_in_notebook or (sys.stderr and sys.stderr.isatty())) or not _one_bar.acquire(
            blocking=False
        ):
            yield
            return
        has_ended = threading.Event()

        def keep_asking() -> None:
            while outlook is not None and not has_ended.wait(_OUTLOOK_SECONDS):
                with contextlib.suppress(SetupError):
                    self._outlook = outlook()

        def state_with_outlook() -> tuple[int, str]:
            with self._lock:
                done, tally = self._state()
            return done, tally if has_ended.is_set() else f"{tally}  {self._outlook}"

        try:
            with contextlib.ExitStack() as cleanup:
                if is_in_notebook:
                    cleanup.enter_context(notebook_bar.drawn(self._title, total, state_with_outlook))
                else:
                    cleanup.enter_context(self._in_terminal(total, has_ended))
                cleanup.callback(has_ended.set)
                in_thread(keep_asking, name="papayya-progress")
                yield
        finally:
            self._show = None
            _one_bar.release()

    def _in_terminal(
        self, total: int | None, has_ended: threading.Event
    ) -> contextlib.AbstractContextManager[Any]:
        from rich import console, progress, text  # Only a terminal pays for the import.

        owner = self

        class Bar(progress.Progress):
            def get_renderables(self) -> Iterator[console.RenderableType]:
                yield from super().get_renderables()
                if owner._outlook and not has_ended.is_set():
                    yield text.Text(printable(owner._outlook), style="dim")

        bar = Bar(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=24),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.fields[tally]}", markup=False),
            console=console.Console(stderr=True),
            redirect_stdout=sys.stdout.isatty(),
        )
        task = bar.add_task(self._title, total=total, tally="")
        with self._lock:
            self._show = lambda done, tally: bar.update(task, completed=done, tally=tally)
            self._redraw()
        return bar
