"""Notices when a new call of an unrepeatable step may be a recorded one that has lost its record."""

import collections
from collections.abc import Iterable

from papayya.durable._records.entries import noted
from papayya.durable.types import TaskEntry


class SideEffects:
    """The unrepeatable calls of earlier drives that this drive has not yet met again.

    If the body takes another path, the same payment may be asked for with other arguments, inside another
    step or by another run of an agent. Only the label is then left to go by. The drive's lock guards this.
    """

    def __init__(self, recorded: Iterable[TaskEntry] = ()) -> None:
        """`recorded` is the latest entry of each call."""
        self._by_key = {noted(entry, "key"): entry for entry in recorded}
        self._unmet: dict[str, list[TaskEntry]] = collections.defaultdict(list)
        self._called: set[str] = set()
        self._served: set[str] = set()
        self._groups: set[str] = set()
        for entry in self._by_key.values():
            if noted(entry, "unrepeatable") and not (noted(entry, "error") or noted(entry, "disputed")):
                self._unmet[noted(entry, "label")].append(entry)

    def note_call(self, name: str, *, served: bool) -> None:
        """This drive has made the call. If it was served its record, that covers the calls inside it."""
        (self._served if served else self._called).add(name)

    def note_run(self, group: str) -> None:
        """This drive has come to an agent's run, which finds all of its own records."""
        self._groups.add(group)

    def unmet(self, label: str) -> list[TaskEntry]:
        self._unmet[label] = [entry for entry in self._unmet[label] if not self._is_met(entry)]
        return self._unmet[label]

    def _is_met(self, entry: TaskEntry) -> bool:
        if entry.label in self._called:
            return True
        enclosing: TaskEntry | None = entry
        while enclosing is not None:
            if enclosing.label in self._served or noted(enclosing, "group") in self._groups:
                return True
            enclosing = self._by_key.get(noted(enclosing, "scope") or "")
        return False
