"""The arguments of one call of a step, and the fingerprints by which a later drive recognises them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from papayya.durable import digests, previews, values
from papayya.durable.calls import AUTO, Scope, Step
from papayya.durable.identities import Describer, describe, is_users


class Arguments:
    """The arguments of one call, as they were before it ran.

    `fingerprint` covers everything about them that can be read. `loose_fingerprint` leaves out the state
    of *services*: the `self` of a method, and objects that hold a client or the like, in a call that has
    other arguments to go by. A service's counters and caches differ after a restart, and that must not
    make its recorded calls look new.
    """

    def __init__(
        self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any], item: str, scope: Scope
    ) -> None:
        self._item, self._scope = item, scope
        if isinstance(step.fn, functools.partial):
            args, kwargs = (*step.fn.args, *args), {**step.fn.keywords, **kwargs}
        try:
            self._bound = step.signature.bind(*args, **kwargs) if step.signature else None
        except TypeError:
            self._bound = None
        # Binding makes f(1) and f(x=1) the same call, and lets a parameter be renamed.
        if self._bound:
            args, kwargs = self._bound.args, self._bound.kwargs
        parameters = step.signature.parameters.values() if self._bound and step.signature else ()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]

        describer, has_self = Describer(), names[:1] == ["self"] and bool(args)
        read: Callable[[Any], Any] = describer.describe
        if step.key is not None:  # The arguments are only shown, so a large one need not be read.
            read, has_self = functools.partial(values.sketch, substitute=values.opaque), False
        by_position = [read(value) for value in args[has_self:]]
        by_name = {name: read(value) for name, value in kwargs.items()}
        others = [*by_position, *by_name.values()]
        if has_self:
            by_position.insert(0, self._describe_self(args[0]))
        described = [by_position, list(map(list, sorted(by_name.items())))]
        self._identity = described if step.key is None else [values.encode(step.key)]

        self.services = [*args[:has_self], *describer.live]
        self.fingerprint = self.loose_fingerprint = self._fingerprint(lambda part: False)
        if self.services and not all(_is_opaque(tree) and _is_live(tree) for tree in others):
            self.loose_fingerprint = self._fingerprint(
                lambda part: _is_live(part) or (has_self and part is by_position[0])
            )
        if step.key is None and inspect.ismethod(step.fn) and is_users(owner := step.fn.__self__):
            self.services.append(owner)
            self.fingerprint = digests.fingerprint([self.fingerprint, self._describe_once(owner)])
        self.anonymous = step.key is None and all(
            _is_opaque(tree) and "d" not in tree for tree in (*by_position, *by_name.values())
        )
        """Nothing tells this call from another of the same step."""
        named = {names[n] if n < len(names) else f"arg{n + 1}": tree for n, tree in enumerate(by_position)}
        self.preview = previews.preview({**named, **by_name}, "input")

    def _describe_self(self, owner: Any) -> Any:
        first_seen = self._describe_once(owner)
        return first_seen if _is_opaque(first_seen) else describe(owner)

    def _describe_once(self, owner: Any) -> Any:
        """A method's object counts as it was at its first call. Its steps may have changed it since."""
        if id(owner) not in self._scope.owners:
            self._scope.owners[id(owner)] = owner, describe(owner)
        return self._scope.owners[id(owner)][1]

    def _fingerprint(self, by_type: Callable[[dict[str, Any]], bool]) -> str:
        return digests.fingerprint(self._identity, ignore=self._is_issued_key, by_type=by_type)

    def _looks_like_key(self, text: str) -> bool:
        item = self._item
        return (
            text.startswith(f"{item}:")
            and text.count(":") > item.count(":") + 1
            and text.rpartition(":")[2].isdigit()
        )

    def _is_issued_key(self, text: str) -> bool:
        """The item's own idempotency keys follow from the order of calls, so they cannot identify one."""
        if not self._looks_like_key(text):
            return False
        return self._scope.has_issued_key(text[len(self._item) + 1 :].rpartition(":")[0])

    @functools.cached_property
    def legacy_fingerprint(self) -> str:
        """As 0.1.0 made it: objects count only by type, and text that looks like a key does not count."""
        return digests.fingerprint(self._identity, ignore=self._looks_like_key, by_type=lambda part: True)

    @functools.cached_property
    def legacy_saw_all(self) -> bool:
        """Whether the legacy fingerprint leaves out the content of no object but a service."""
        return self._fingerprint(lambda part: True) == self.loose_fingerprint

    def key_lookalikes(self, preview: Any) -> list[str]:
        """The strings in a preview that the legacy fingerprint wrongly takes for idempotency keys."""
        if isinstance(preview, str):
            return [preview] if self._looks_like_key(preview) and not self._is_issued_key(preview) else []
        parts = (
            preview.values() if isinstance(preview, dict) else preview if isinstance(preview, list) else ()
        )
        return [text for part in parts for text in self.key_lookalikes(part)]

    def snapshot(self, choice: Any) -> Any:
        if choice is not AUTO:
            return None if choice is False else previews.snapshot(choice)
        bound: inspect.BoundArguments | None = self._bound
        if bound is None:
            return None
        bound.apply_defaults()
        return previews.snapshot(dict(bound.arguments))


def _is_opaque(tree: Any) -> bool:
    return isinstance(tree, dict) and tree.get("$") == "opaque"


def _is_live(part: dict[str, Any]) -> bool:
    return "live" in part or "d" not in part
