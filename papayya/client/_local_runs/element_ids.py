"""Gives each element of a run the id of its item, so that a later pass finds that item again."""

import collections
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from papayya._serialization import arrays, digests
from papayya._serialization.identities import Described, Describer

KeyOf = Callable[[Any], object] | None


@dataclass(frozen=True)
class Element:
    """One value that a run goes over, with the ids of its item."""

    id: str
    """The item's id, which is derived from the run's id, the element's key and its content."""
    value: Any
    item_id: str | None
    partition_key: str | None
    call_style: str | None = None
    """How to pass the value to the agent, if that differs from the rest of the run."""
    legacy_id: str | None = None
    """The id that papayya 0.1.0 gave the element, if that differs. It did not read inside objects."""


class _Content:
    """The fingerprint of one element, and the parts of it that could not be read."""

    def __init__(self, value: Any, previous: "_Content | None" = None) -> None:
        """Read the value, but reuse the description of any object that it shares with the previous element.

        Work on that element may since have changed the shared object. An array is always read again,
        because a generator may refill one buffer for every element.
        """
        describer = Describer(_shared(previous.objects if previous else (), value))
        tree = describer.describe(value)
        self._value = value
        self.objects: list[Described] = describer.objects
        self.unreadable = [part for each in self.objects for part in each.unreadable]
        self.fingerprint = self.legacy_fingerprint = digests.fingerprint(tree)
        if self.objects:
            self.legacy_fingerprint = digests.fingerprint(tree, by_type=lambda part: True)
        self.coarse_fingerprint: str | None = None
        """The fingerprint in older runs, if it differs. They did not say which object was held twice."""
        self._coarse_objects: list[Described] = self.objects
        if describer.has_told_repeats_apart:
            coarse = Describer(_shared(previous._coarse_objects if previous else (), value), is_coarse=True)
            self.coarse_fingerprint = digests.fingerprint(coarse.describe(value))
            self._coarse_objects = coarse.objects

    def hidden_parts(self, neighbour: "_Content | None") -> list[Any]:
        """Return the unreadable parts that may be all that distinguishes this element from another.

        A part is harmless if the neighbouring element shares it or, with no neighbour, if it looks like a
        client. It is also harmless inside an object whose readable attributes differ from the neighbour's.
        """
        clients = (part for part in self.unreadable if part is not self._value and _is_client(part))
        shared = set(map(id, neighbour.unreadable if neighbour else clients))
        is_alike = neighbour is not None and neighbour.fingerprint == self.fingerprint
        suspects = [each for each in self.objects if is_alike or "d" not in each.tree]
        return [part for each in suspects for part in each.unreadable if id(part) not in shared]


class ElementIdentifier:
    """Identifies the elements of one pass over a run, in the order that they come."""

    def __init__(self, run_id: str) -> None:
        self._run_id = run_id
        self._repeats: collections.Counter[tuple[str | None, str]] = collections.Counter()
        self.keys: set[str] = set()

    def of_data(self, value: Any, key: object, tenant: object, *, label: str | None = None) -> Element:
        """Identify the next element, which is plain data. Without a key, its `item_id` is `label`."""
        element = self._element(value, _Content(value), key, tenant)
        return element if element.item_id else replace(element, item_id=label)

    def of_values(
        self,
        given: Iterable[Any],
        key_of: KeyOf,
        tenant_of: KeyOf,
        *,
        may_continue: bool,
        has_item: Callable[[str], bool],
    ) -> Iterator[Element]:
        """Identify elements of any type. One that cannot be recognised gets a new item in each pass.

        `has_item` says whether an earlier pass left an item for an element with that id. An element whose
        item is stored under its `coarse_fingerprint` keeps that item's id.
        """
        previous: _Content | None = None
        for value in given:
            content = _Content(_without_position(value) if key_of else value, previous)
            # Only a sequence is read ahead. Advancing an iterator such as `groupby` spoils this element.
            if previous is None and content.unreadable and isinstance(given, Sequence) and len(given) > 1:
                previous = _Content(given[1])
            key, tenant = (each(value) if each else None for each in (key_of, tenant_of))
            element = self._element(value, content, key, tenant)
            if content.coarse_fingerprint:
                older_id = self._next_id(element.item_id, content.coarse_fingerprint)
                if has_item(older_id) and not has_item(element.id):
                    element = replace(element, id=older_id)
            if hidden := content.hidden_parts(previous):
                element = replace(element, id=str(uuid.uuid4()))
                if may_continue:
                    self._warn_of(hidden[0])
            previous = content
            yield element

    def _element(self, value: Any, content: _Content, key: object, tenant: object) -> Element:
        item_id = None if key is None else str(key)
        if item_id is not None:
            self.keys.add(item_id)
        is_changed = content.legacy_fingerprint != content.fingerprint
        return Element(
            self._next_id(item_id, content.fingerprint),
            value,
            item_id,
            None if tenant is None else str(tenant),
            legacy_id=self._next_id(item_id, content.legacy_fingerprint) if is_changed else None,
        )

    def _next_id(self, item_id: str | None, fingerprint: str) -> str:
        self._repeats[item_id, fingerprint] += 1
        return id_of_element(self._run_id, item_id, fingerprint, self._repeats[item_id, fingerprint])

    def _warn_of(self, part: Any) -> None:
        warnings.warn(
            f"Elements of run {self._run_id!r} hold a {type(part).__name__}, whose content cannot be read. "
            "They cannot be recognised, so each call with this run_id runs them again. "
            "To have them kept, pass plain data, such as an id or a path, in its place.",
            stacklevel=1,
        )


def id_of_element(run_id: str, key: str | None, fingerprint: str, repeat: int) -> str:
    """The id of an element's item. `repeat` counts the elements with that key and content, from 1."""
    return digests.id_for(digests.digest([run_id, key, fingerprint]), repeat)


def _shared(earlier: Iterable[Described], value: Any) -> dict[int, Described]:
    """The previous element's objects whose descriptions hold for this value too, by their `id`."""
    return {
        id(each.value): each
        for each in earlier
        if each.value is not value and not arrays.is_instance(each.value, "numpy", "ndarray")
    }


def _is_client(part: Any) -> bool:
    return (hasattr(part, "close") or hasattr(part, "acquire")) and not isinstance(part, Iterable)


def _without_position(value: Any) -> Any:
    """Drop a pandas row's number from it, since that number changes when a row is added above."""
    is_numbered_row = arrays.is_instance(value, "pandas", "Series") and (
        isinstance(value.name, int) or arrays.is_instance(value.name, "numpy", "integer")
    )
    return value.rename(None) if is_numbered_row else value
