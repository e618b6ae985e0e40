"""Decides which element a local run takes next: a new one, or one whose item has parked and can go on."""

import collections
from collections.abc import Iterable, Iterator

from papayya.client._local_runs.element_ids import Element

Turn = tuple[int, Element]
"""An element, with its position among the run's results."""


class ElementQueue:
    """Only the code that feeds the run uses it, from one thread at a time."""

    def __init__(self, elements: Iterable[Element]) -> None:
        self._new: Iterator[Turn] | None = enumerate(elements)
        self._due: collections.deque[Turn] = collections.deque()
        self._set_aside: list[Turn] = []
        self.waiting: dict[str, Turn] = {}
        """The elements whose items wait for a provider's batch, by the item's id."""
        self.returning: set[str] = set()
        """The ids of the items that have been opened before in this pass."""

    def has_new(self) -> bool:
        """Whether any element may be left that has not been started."""
        return self._new is not None

    def stop_starting(self) -> None:
        self._new = None

    def take(self) -> Turn | None:
        if self._due:
            return self._due.popleft()
        if self._new is not None and (turn := next(self._new, None)) is not None:
            return turn
        self._new = None
        self.note_ended()
        return self._due.popleft() if self._due else None

    def park(self, turn: Turn, *, is_set_aside: bool) -> None:
        self.returning.add(turn[1].id)
        if is_set_aside:
            self._set_aside.append(turn)
        else:
            self.waiting[turn[1].id] = turn

    def note_ended(self) -> None:
        """An item has ended, so those that made room for it get their turn."""
        self._due.extend(self._set_aside)
        self._set_aside.clear()

    def keep_waiting(self, asked: Iterable[str], still_waiting: set[str]) -> bool:
        """Make the others among `asked` due, and return whether there were any."""
        woken = [self.waiting.pop(id) for id in asked if id not in still_waiting]
        self._due.extend(woken)
        return bool(woken)
