"""Chooses the key under which a call finds its record, or leaves a new one."""

import collections
import logging
from collections.abc import Iterable
from typing import Any

from papayya._serialization.digests import digest
from papayya.durable._matching.call_arguments import Arguments
from papayya.durable._records.entries import noted
from papayya.durable._steps.step_call import Scope
from papayya.durable.types import TaskEntry

logger = logging.getLogger("papayya")

KEY_FORMAT = 2
"""Noted on each entry. One that lacks it has a key made from `Arguments.legacy_fingerprint`."""

State = list[dict[str, str]]


class CallKeys:
    """A key is a digest of the call's scope, label and arguments, and of how many such calls came before.

    A call whose own key has no record may take the key of a record that differs only in incidental attributes
    (see `object_states`), or that 0.1.0 made for it. The drive's lock guards this.
    """

    def __init__(self, recorded: Iterable[TaskEntry]) -> None:
        self._entries: dict[str, TaskEntry] = {}
        self._incidental: set[str] = set()
        self._states: dict[str, dict[str, State]] = collections.defaultdict(dict)
        """By shape and then by key. Calls of one shape differ only in their objects' attributes."""
        self._alike: dict[str, dict[str, None]] = collections.defaultdict(dict)
        """The keys of the calls that differ only in incidental attributes."""
        self._legacy_counts: collections.Counter[tuple[str, str]] = collections.Counter()
        self._warned: set[str] = set()
        for entry in recorded:
            self.add(entry)
            if noted(entry, "key") and not noted(entry, "key_format"):
                self._legacy_counts[noted(entry, "scope"), noted(entry, "label")] += 1

    def add(self, entry: TaskEntry) -> None:
        if key := noted(entry, "key"):
            self._entries[key] = entry
        if shape := noted(entry, "shape"):
            self._states[shape][key] = state = noted(entry, "state")
            self._alike[self._essence(shape, state)][key] = None
        if not self._incidental.issuperset(incidental := noted(entry, "incidental") or ()):
            self._incidental.update(incidental)
            self._alike.clear()
            for shape, states in self._states.items():
                for key, state in states.items():
                    self._alike[self._essence(shape, state)][key] = None

    def choose(self, scope: Scope, label: str, arguments: Arguments) -> tuple[str, dict[str, Any]]:
        """The call's key, and what its entry must note for a later drive to find it."""
        key = _next_key(scope, label, arguments.fingerprint)
        while key in scope.keys:  # A call that is alike has taken its record.
            key = _next_key(scope, label, arguments.fingerprint)
        notes: dict[str, Any] = {"key_format": KEY_FORMAT}
        if state := arguments.states.digests:
            notes.update(shape=digest([scope.key, label, arguments.shape]), state=state)
        if key not in self._entries:
            if legacy := self._from_legacy(scope, label, arguments):
                key, notes = legacy, {}
            elif state:
                key = self._from_alike(scope, label, notes["shape"], state) or key
        scope.keys.add(key)
        return key, notes

    def _essence(self, shape: str, state: State) -> str:
        return digest([shape, [sorted(self._essential(each)) for each in state]])

    def _essential(self, attributes: dict[str, str]) -> set[tuple[str, str]]:
        return {(name, part) for name, part in attributes.items() if name not in self._incidental}

    def _from_alike(self, scope: Scope, label: str, shape: str, state: State) -> str | None:
        alike = self._alike.get(self._essence(shape, state), ())
        if key := next((key for key in alike if key not in scope.keys), None):
            return key
        recorded = self._states.get(shape, {})
        if recorded and (last := next(reversed(recorded))) not in scope.keys:
            pairs = zip(recorded[last], state, strict=False)
            names = {name for old, new in pairs for name, _ in self._essential(old) ^ self._essential(new)}
            self._warn(
                f"Step {label!r} is recorded with another {', '.join(sorted(names))}, so this call is new. "
                "If that attribute does not matter to the result, give the step a key=."
            )
        return None

    def _from_legacy(self, scope: Scope, label: str, arguments: Arguments) -> str | None:
        """The key of a record of 0.1.0, whose fingerprint was the same for calls that differ.

        Its preview shows the text that the fingerprint left out. Nothing shows the content of an object,
        so such records go to their calls in order, as they did in that version.
        """
        count = self._legacy_counts[scope.key, label]
        if not count or arguments.legacy_fingerprint == arguments.fingerprint:
            return None
        wanted = arguments.key_lookalikes(arguments.preview)
        for number in range(1, count + 1):
            key = digest([scope.key, label, arguments.legacy_fingerprint, number])
            if (entry := self._entries.get(key)) is None or noted(entry, "key_format"):
                break
            if key not in scope.keys and arguments.key_lookalikes(noted(entry, "arguments")) == wanted:
                if arguments.has_objects:
                    self._warn(
                        f"Step {label!r} was recorded by papayya 0.1.0, without the content of its objects, "
                        "so its calls are matched in order. If they have changed, replay the item afresh."
                    )
                return key
        return None

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)


def _next_key(scope: Scope, label: str, fingerprint: str) -> str:
    scope.counts[label, fingerprint] += 1
    return digest([scope.key, label, fingerprint, scope.counts[label, fingerprint]])
