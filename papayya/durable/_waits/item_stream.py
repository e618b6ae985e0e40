"""Keeps an item's stream true to its records, however often the item is interrupted."""

import collections
import threading
from collections.abc import Callable, Iterable
from typing import Any


class ItemStream:
    """Writes what the stream lacks. So an attempt may say again all that earlier attempts have said.

    A crash can leave the stream with the start of a reply that was lost, or without the end of one that was
    recorded. `set_text` corrects both.
    """

    def __init__(
        self, earlier: Iterable[dict[str, Any]], write: Callable[[dict[str, Any]], None], *, is_live: bool
    ) -> None:
        self.is_live = is_live
        """Whether models are asked to stream. Otherwise each reply is written whole."""
        self._write, self._lock = write, threading.RLock()
        self._texts: dict[str, str] = collections.defaultdict(str)
        self._said: set[tuple[str, str]] = set()
        for event in earlier:
            if event["type"] == "token":
                self._texts[event["message"]] += event["text"]
            elif event["type"] == "reset":
                self._texts[event["message"]] = ""
            elif "call_id" in event:
                self._said.add((event["type"], event["call_id"]))

    def add_text(self, message: str, text: str) -> None:
        """Add to the text of the message with this id."""
        with self._lock:
            if text:
                self._texts[message] += text
                self._write({"type": "token", "text": text, "message": message})

    def set_text(self, message: str, text: str) -> None:
        """Make this the whole text of the message, taking back what the stream has if that differs."""
        with self._lock:
            if not text.startswith(shown := self._texts[message]):
                self._write({"type": "reset", "text": shown, "message": message})
                self._texts[message] = shown = ""
            self.add_text(message, text[len(shown) :])

    def add_once(self, type: str, call_id: str, **fields: Any) -> None:
        """Add an event about a tool call, unless the stream has it."""
        with self._lock:
            if (type, call_id) not in self._said:
                self._said.add((type, call_id))
                self._write({"type": type, "call_id": call_id, **fields})
