"""The arguments of one call of a step, and the fingerprints by which a later attempt recognises them.

An object's counters, caches and start time differ after a restart, and that must not make its recorded calls
look new. Such an attribute is called *incidental*. The attempt that records a call must see evidence of
that: the attribute changed while the step ran, or it held a time since the process had started.
"""

import datetime as dt
import functools
import inspect
import time
from collections.abc import Callable, Sequence
from typing import Any

from papayya._serialization import digests, previews, values
from papayya._serialization.framework_objects import essentials, is_context
from papayya._serialization.identities import CHANGING, Described, Describer, attributes_of, is_user_object
from papayya.durable._steps.step_call import AUTO, Scope, Step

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


class Arguments:
    """Reads a call's arguments before the step runs, since the step may change them."""

    def __init__(
        self,
        step: Step,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        item_id: str,
        scope: Scope,
        *,
        is_coarse: bool = False,
    ) -> None:
        self.item_id, self._scope = item_id, scope
        self._call = step, args, kwargs
        if isinstance(fn := step.fn, functools.partial):
            args, kwargs = (*fn.args, *args), {**fn.keywords, **kwargs}
            fn = fn.func
        self.contexts = list(filter(is_context, (*args, *kwargs.values())))
        """The arguments that are another framework's context objects."""
        args, kwargs = tuple(map(essentials, args)), {name: essentials(v) for name, v in kwargs.items()}
        try:
            self._bound = step.signature.bind(*args, **kwargs) if step.signature else None
        except TypeError:
            self._bound = None
        # Binding makes f(1) and f(x=1) the same call, and lets a parameter be renamed.
        if self._bound:
            args, kwargs = self._bound.args, self._bound.kwargs
        parameters = step.signature.parameters.values() if self._bound and step.signature else ()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]

        describer = Describer(is_coarse=is_coarse)
        # With a key, the arguments are only shown, so a large one need not be read.
        read = describer.describe if step.key is None else previews.outline
        by_position = [read(value) for value in args]
        by_name = {name: read(value) for name, value in sorted(kwargs.items(), key=lambda pair: pair[0])}
        described = [by_position, list(map(list, by_name.items()))]
        key = step.coarse_key if is_coarse and step.coarse_key else step.key
        self._arguments = self._identity = described if key is None else [values.encode(key)]
        owner = getattr(fn, "__self__", None) if inspect.ismethod(step.fn if is_coarse else fn) else None
        if has_owner := step.key is None and is_user_object(owner):
            self._identity = [*described, describer.describe_object(owner)]
        is_bound_in_partial = has_owner and fn is not step.fn
        self._is_finer = describer.has_told_repeats_apart or is_bound_in_partial or bool(step.coarse_key)

        self.fingerprint = self._fingerprint(lambda part: False)
        self.states = ObjectStates(describer.objects)
        self.has_objects = any("d" in each.tree for each in describer.objects)
        given = (*by_position, *by_name.values())
        self.anonymous = step.key is None and not self.has_objects and all(map(_is_opaque, given))
        """True if nothing tells this call from another call of the same step."""
        named = {names[n] if n < len(names) else f"arg{n + 1}": tree for n, tree in enumerate(by_position)}
        self.preview = previews.preview({**named, **{name: by_name[name] for name in kwargs}}, "input")

    def coarse_fingerprint(self) -> str | None:
        """The call's fingerprint in older records, if it differs.

        They left out the object of a method in a `partial`, and which of several objects was held twice.
        """
        if not self._is_finer:
            return None
        return Arguments(*self._call, self.item_id, self._scope, is_coarse=True).fingerprint

    @property
    def shape(self) -> str:
        """A fingerprint that leaves out the attributes of the user's objects, which are in `states`."""
        return self._fingerprint(lambda part: "a" in part)

    def _fingerprint(self, by_type: Callable[[dict[str, Any]], bool]) -> str:
        return digests.fingerprint(self._identity, ignore=self._is_issued_key, by_type=by_type)

    def _looks_like_key(self, text: str) -> bool:
        if not text.startswith(prefix := f"{self.item_id}:"):
            return False
        return text.count(":") > prefix.count(":") and text.rpartition(":")[2].isdigit()

    def _is_issued_key(self, text: str) -> bool:
        """Whether the text is one of the item's idempotency keys.

        Those depend on the order of the calls, so they must not count towards a call's identity.
        """
        if not self._looks_like_key(text):
            return False
        return self._scope.has_issued_key(text[len(self.item_id) + 1 :].rpartition(":")[0])

    @functools.cached_property
    def legacy_fingerprint(self) -> str:
        """The fingerprint of 0.1.0, which ignores objects' content and all text that looks like a key."""
        return digests.fingerprint(self._arguments, ignore=self._looks_like_key, by_type=lambda part: True)

    def key_lookalikes(self, preview: Any) -> list[str]:
        """The strings in a preview that the legacy fingerprint wrongly takes for idempotency keys."""
        if isinstance(preview, str):
            return [preview] if self._looks_like_key(preview) and not self._is_issued_key(preview) else []
        parts = (
            preview.values() if isinstance(preview, dict) else preview if isinstance(preview, list) else ()
        )
        return [text for part in parts for text in self.key_lookalikes(part)]

    def snapshot(self, choice: Any) -> Any:
        """The input snapshot to store. `choice` is the step's `snapshot` option."""
        if choice is not AUTO:
            return None if choice is False else previews.snapshot(choice)
        if (bound := self._bound) is None:
            return None
        bound.apply_defaults()
        return previews.snapshot(dict(bound.arguments))


def _is_opaque(tree: Any) -> bool:
    return isinstance(tree, dict) and tree.get("$") == "opaque"


def _named(tree: dict[str, Any], by_attribute: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(f"{tree['v']}.{name}", part) for name, part in by_attribute.items()]


def _digests(tree: dict[str, Any]) -> dict[str, str]:
    return dict(_named(tree, tree.get("a", {})))


def _is_recent_time(value: Any) -> bool:
    if type(value) is dt.datetime and dt.MINYEAR < value.year < dt.MAXYEAR:
        value = value.timestamp()
    return type(value) is float and _IMPORTED_AT - _START_UP_SECONDS <= value <= time.time()
