"""Chooses the key under which a call finds its record, or leaves a new one."""

import collections
from collections.abc import Iterable

from papayya.durable.arguments import Arguments
from papayya.durable.calls import Scope
from papayya.durable.digests import digest
from papayya.durable.entries import noted
from papayya.durable.types import TaskEntry

KEY_FORMAT = 2
"""Noted on each entry. One that lacks it has a key made from `Arguments.legacy_fingerprint`."""


class CallKeys:
    """A key is a digest of the call's scope, label and arguments, and of how many such calls came before.

    A call whose own key has no record may take that of one other record. The drive's lock guards this.
    """

    def __init__(self, recorded: Iterable[TaskEntry]) -> None:
        self._entries: dict[str, TaskEntry] = {}
        self._by_loose_key: dict[str, str] = {}
        self._ambiguous: set[str] = set()
        """Kinds of call that were made on several services, so that only their state tells them apart."""
        self._legacy_counts: collections.Counter[tuple[str, str]] = collections.Counter()
        for entry in recorded:
            self.add(entry)
            if noted(entry, "key") and not noted(entry, "key_format"):
                self._legacy_counts[noted(entry, "scope"), noted(entry, "label")] += 1

    def add(self, entry: TaskEntry) -> None:
        if key := noted(entry, "key"):
            self._entries[key] = entry
        if loose := noted(entry, "loose_key"):
            self._by_loose_key[loose] = key
        if kind := noted(entry, "ambiguous"):
            self._ambiguous.add(kind)

    def choose(self, scope: Scope, label: str, arguments: Arguments) -> tuple[str, dict[str, object]]:
        """The call's key, and what its entry must note for a later drive to find it."""
        key = _next_key(scope, label, arguments.fingerprint)
        notes: dict[str, object] = {"key_format": KEY_FORMAT}
        stand_in = None
        if arguments.loose_fingerprint != arguments.fingerprint:
            stand_in = self._despite_state(scope, label, arguments, notes)
        if key not in self._entries:
            if stand_in is not None and stand_in not in scope.keys:
                key = stand_in
            elif legacy := self._from_legacy(scope, label, arguments):
                key, notes = legacy, {}
        while key in scope.keys:  # Another call has taken its record as a stand-in.
            key = _next_key(scope, label, arguments.fingerprint)
        scope.keys.add(key)
        return key, notes

    def _despite_state(
        self, scope: Scope, label: str, arguments: Arguments, notes: dict[str, object]
    ) -> str | None:
        """The key of the same call on a service in another state, if there has only ever been one service."""
        kind = digest([scope.key, label, arguments.loose_fingerprint])
        first = scope.services.setdefault(kind, arguments.services)
        if list(map(id, first)) != list(map(id, arguments.services)):
            notes["ambiguous"] = kind
            self._ambiguous.add(kind)
        notes["loose_key"] = loose = _next_key(scope, label, f"loose {arguments.loose_fingerprint}")
        return None if kind in self._ambiguous else self._by_loose_key.get(loose)

    def _from_legacy(self, scope: Scope, label: str, arguments: Arguments) -> str | None:
        """The key of a record of 0.1.0, whose fingerprint was the same for calls that differ.

        Its preview shows the text that the fingerprint left out. Nothing shows the content of an object,
        so such a record is used only if it is the only one that fits.
        """
        count = self._legacy_counts[scope.key, label]
        if not count or arguments.legacy_fingerprint == arguments.fingerprint:
            return None
        fitting, wanted = [], arguments.key_lookalikes(arguments.preview)
        for number in range(1, count + 1):
            key = digest([scope.key, label, arguments.legacy_fingerprint, number])
            if (entry := self._entries.get(key)) is None or noted(entry, "key_format"):
                break
            if arguments.key_lookalikes(noted(entry, "arguments")) == wanted:
                fitting.append(key)
        if len(fitting) > 1 and not arguments.legacy_saw_all:
            return None
        return next((key for key in fitting if key not in scope.keys), None)


def _next_key(scope: Scope, label: str, fingerprint: str) -> str:
    scope.counts[label, fingerprint] += 1
    return digest([scope.key, label, fingerprint, scope.counts[label, fingerprint]])
