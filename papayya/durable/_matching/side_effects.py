"""Tracks which recorded calls of unrepeatable steps the current attempt has not yet matched."""

import collections
import threading
from collections.abc import Iterable

from papayya.durable._records.call_notes import call_notes
from papayya.durable.types import TaskEntry


class SideEffects:
    """The unrepeatable calls of earlier attempts.

    If a resumed body takes another path, it may ask for the same payment with other arguments, inside
    another step, or from another run of an agent. The call's key then differs, and only its label shows
    that it may be a repeat.
    """

    def __init__(self, lock: threading.RLock, recorded: Iterable[TaskEntry]) -> None:
        """`recorded` holds the latest entry of each call."""
        self._lock = lock
        self._by_key = {call_notes(entry).key: entry for entry in recorded}
        self._unmatched: dict[str, list[TaskEntry]] = collections.defaultdict(list)
        self._called: set[str] = set()
        self._served: set[str] = set()
        self._groups: set[str] = set()
        for entry in self._by_key.values():
            notes = call_notes(entry)
            if notes.unrepeatable and not (notes.error or notes.disputed):
                self._unmatched[notes.label].append(entry)

    def note_call(self, name: str, *, served: bool) -> None:
        """Note that this attempt has made a call. A served call also accounts for the calls inside it."""
        (self._served if served else self._called).add(name)

    def note_run(self, group: str) -> None:
        """Note that this attempt has reached an `Agent` run, which accounts for all of its own calls."""
        with self._lock:
            self._groups.add(group)

    def unmatched(self, label: str) -> list[TaskEntry]:
        """The recorded calls with this label that nothing in this attempt accounts for yet."""
        with self._lock:
            self._unmatched[label] = [each for each in self._unmatched[label] if not self._is_matched(each)]
            return self._unmatched[label]

    def _is_matched(self, entry: TaskEntry) -> bool:
        if entry.label in self._called:
            return True
        enclosing: TaskEntry | None = entry
        while enclosing is not None:
            if enclosing.label in self._served or call_notes(enclosing).group in self._groups:
                return True
            enclosing = self._by_key.get(call_notes(enclosing).scope)
        return False
