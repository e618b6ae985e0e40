"""Draws a run's progress in a notebook's cell. It needs no widgets, so it works in every front end."""

import contextlib
import html
import sys
import threading
from collections.abc import Callable, Iterator

from papayya._util.threads import in_thread

_REDRAW_SECONDS = 0.5


def is_in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None) is not None


@contextlib.contextmanager
def drawn(title: str, total: int | None, state: Callable[[], tuple[int, str]]) -> Iterator[None]:
    """`state` gives how many items are done, and the text to show beside the bar."""
    has_ended = threading.Event()

    def content() -> dict[str, str]:
        done, text = state()
        line = f"{title}  {done:,}/{f'{total:,}' if total else '?'}  {text}".rstrip()
        amounts = f' value="{done}" max="{total}"' if total else ""
        return {"text/plain": line, "text/html": f"<progress{amounts}></progress> {html.escape(line)}"}

    def keep_drawing() -> None:
        while not has_ended.wait(_REDRAW_SECONDS):
            handle.update(content(), raw=True)

    handle = sys.modules["IPython"].display.display(content(), raw=True, display_id=True)
    drawing = in_thread(keep_drawing, name="papayya-progress")
    try:
        yield
    finally:
        has_ended.set()
        drawing.result()
        handle.update(content(), raw=True)
