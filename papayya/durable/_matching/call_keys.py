"""Chooses the key under which a call finds its record, or stores a new one."""

import collections
import itertools
from collections.abc import Iterable, Sequence

from papayya._serialization.digests import digest
from papayya._util.log import logger
from papayya.durable._matching.call_arguments import Arguments
from papayya.durable._records.call_notes import CallNotes, call_notes
from papayya.durable._steps.step_call import Scope
from papayya.durable.types import TaskEntry

KEY_FORMAT = 2
"""Stored on each entry. An entry without it has a key that was made from `Arguments.legacy_fingerprint`."""

State = Sequence[dict[str, str]]


class CallKeys:
    """A key is a digest of the call's scope, label and arguments, and of how many such calls came before.

    If no record has that key, the call may take the key of a record that differs only in incidental
    attributes (see `call_arguments`), or the key that an earlier version made for it. The caller holds
    the attempt's lock.
    """

    def __init__(self, recorded: Iterable[TaskEntry]) -> None:
        self._notes: dict[str, CallNotes] = {}
        self._incidental: set[str] = set()
        self._states: dict[str, dict[str, State]] = collections.defaultdict(dict)
        """By shape and then by key. Calls of one shape differ only in their objects' attributes."""
        self._alike: dict[str, dict[str, None]] = collections.defaultdict(dict)
        """The keys of calls that differ only in incidental attributes, by the digest that they share."""
        self._legacy_counts: collections.Counter[tuple[str, str]] = collections.Counter()
        self._warned: set[str] = set()
        for notes in map(call_notes, recorded):
            self.add(notes)
            if notes.key and not notes.key_format:
                self._legacy_counts[notes.scope, notes.label] += 1
        self._has_earlier_records = bool(self._notes)

    def add(self, notes: CallNotes) -> None:
        if not notes.key:
            return
        self._notes[notes.key] = notes
        if notes.shape:
            self._states[notes.shape][notes.key] = notes.state
            self._alike[self._shared_digest(notes.shape, notes.state)][notes.key] = None
        if not self._incidental.issuperset(notes.incidental):
            self._incidental.update(notes.incidental)
            self._alike.clear()
            for shape, states in self._states.items():
                for key, state in states.items():
                    self._alike[self._shared_digest(shape, state)][key] = None

    def choose(self, scope: Scope, label: str, arguments: Arguments) -> tuple[str, CallNotes]:
        """The call's key, and the notes that its entry needs for a later attempt to find it."""
        key, fingerprint = None, arguments.fingerprint
        while key is None or key in scope.keys:  # A call that is alike may have taken this key's record.
            key = digest([scope.key, label, fingerprint, scope.next_number(label, fingerprint)])
        notes = CallNotes(key_format=KEY_FORMAT)
        if state := arguments.states.digests:
            notes |= CallNotes(shape=digest([scope.key, label, arguments.shape]), state=state)
        if key not in self._notes:
            if legacy := self._legacy_key(scope, label, arguments):
                key, notes = legacy, CallNotes()
            elif coarse := self._coarse_key(scope, label, arguments):
                key = coarse
            elif notes.shape:
                key = self._alike_key(scope, label, notes.shape, state) or key
        scope.keys.add(key)
        return key, notes

    def _shared_digest(self, shape: str, state: State) -> str:
        return digest([shape, [sorted(self._essential(each)) for each in state]])

    def _essential(self, attributes: dict[str, str]) -> set[tuple[str, str]]:
        return {(name, part) for name, part in attributes.items() if name not in self._incidental}

    def _alike_key(self, scope: Scope, label: str, shape: str, state: State) -> str | None:
        """The key of an unclaimed record that differs from the call only in incidental attributes."""
        alike = self._alike.get(self._shared_digest(shape, state), ())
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

    def _coarse_key(self, scope: Scope, label: str, arguments: Arguments) -> str | None:
        """The key of an unclaimed record from before such calls were told apart. They are given in order."""
        if not self._has_earlier_records or (fingerprint := arguments.coarse_fingerprint()) is None:
            return None
        keys = (digest([scope.key, label, fingerprint, number]) for number in itertools.count(1))
        recorded = itertools.takewhile(self._notes.__contains__, keys)
        return next((key for key in recorded if key not in scope.keys), None)

    def _legacy_key(self, scope: Scope, label: str, arguments: Arguments) -> str | None:
        """The key of this call's record from papayya 0.1.0, which gave some different calls one fingerprint.

        That version left out text that looks like an idempotency key, but the record's preview shows it.
        It also left out the content of objects, which nothing shows. So such records go to their calls in
        order, as they did in that version.
        """
        count = self._legacy_counts[scope.key, label]
        if not count or arguments.legacy_fingerprint == arguments.fingerprint:
            return None
        wanted = arguments.key_lookalikes(arguments.preview)
        for number in range(1, count + 1):
            key = digest([scope.key, label, arguments.legacy_fingerprint, number])
            if (notes := self._notes.get(key)) is None or notes.key_format:
                break
            if key not in scope.keys and arguments.key_lookalikes(notes.arguments) == wanted:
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
