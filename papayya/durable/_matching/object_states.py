"""Finds which attributes of the user's objects, among a call's arguments, do not identify the call.

An object's counters, caches and start time differ after a restart, and that must not make its recorded calls
look new. Such an attribute is called *incidental*. The attempt that records a call must see evidence of
that: the attribute changed while the step ran, or it held a time since the process had started.
"""

import datetime as dt
import time
from collections.abc import Sequence
from typing import Any

from papayya._serialization.identities import CHANGING, Described, Describer, attributes_of

_IMPORTED_AT = time.time()
_START_UP_SECONDS = 60


class ObjectStates:
    """The attributes of the user's objects in one call, as they were before the step ran."""

    def __init__(self, described: Sequence[Described]) -> None:
        self._objects = [each for each in described if "a" in each.tree]
        self.digests: list[dict[str, str]] = [_digests(each.tree) for each in self._objects]
        """For each object, a digest of each attribute, by `Class.attribute`."""
        before = [pair for each in self._objects for pair in _named(each.tree, attributes_of(each.value))]
        self._times = {name for name, value in before if _is_recent_time(value)}
        # A step that rewrites its document's text has not shown that the text is incidental.
        self._texts = {name for name, value in before if isinstance(value, str | bytes) and value}

    def incidental(self) -> list[str]:
        """The attributes that later attempts should ignore. Call this once the step has run."""
        found = set(self._times)
        for each, before in zip(self._objects, self.digests, strict=True):
            after = _digests(Describer().describe_object(each.value))
            changed = {name for name in before | after if before.get(name) != after.get(name)}
            found |= changed | {name for name, digest in before.items() if digest == CHANGING}
        return sorted(found - self._texts)


def _named(tree: dict[str, Any], by_attribute: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(f"{tree['v']}.{name}", part) for name, part in by_attribute.items()]


def _digests(tree: dict[str, Any]) -> dict[str, str]:
    return dict(_named(tree, tree.get("a", {})))


def _is_recent_time(value: Any) -> bool:
    if type(value) is dt.datetime and dt.MINYEAR < value.year < dt.MAXYEAR:
        value = value.timestamp()
    return type(value) is float and _IMPORTED_AT - _START_UP_SECONDS <= value <= time.time()
