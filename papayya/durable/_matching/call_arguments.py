"""The arguments of one call of a step, and the fingerprints by which a later attempt recognises them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from papayya._serialization import digests, previews, values
from papayya._serialization.identities import Describer, is_user_object
from papayya.durable._matching.object_states import ObjectStates
from papayya.durable._steps.step_call import AUTO, Scope, Step


class Arguments:
    """Reads a call's arguments before the step runs, since the step may change them."""

    def __init__(
        self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any], item_id: str, scope: Scope
    ) -> None:
        self.item_id, self._scope = item_id, scope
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

        describer = Describer()
        # With a key, the arguments are only shown, so a large one need not be read.
        read = describer.describe if step.key is None else previews.outline
        by_position = [read(value) for value in args]
        by_name = {name: read(value) for name, value in sorted(kwargs.items(), key=lambda pair: pair[0])}
        described = [by_position, list(map(list, by_name.items()))]
        self._arguments = self._identity = described if step.key is None else [values.encode(step.key)]
        if step.key is None and inspect.ismethod(step.fn) and is_user_object(step.fn.__self__):
            self._identity = [*described, describer.describe_object(step.fn.__self__)]

        self.fingerprint = self._fingerprint(lambda part: False)
        self.states = ObjectStates(describer.objects)
        self.has_objects = any("d" in each.tree for each in describer.objects)
        self.anonymous = (
            step.key is None
            and not self.has_objects
            and all(map(_is_opaque, (*by_position, *by_name.values())))
        )
        """True if nothing tells this call from another call of the same step."""
        named = {names[n] if n < len(names) else f"arg{n + 1}": tree for n, tree in enumerate(by_position)}
        self.preview = previews.preview({**named, **{name: by_name[name] for name in kwargs}}, "input")

    @property
    def shape(self) -> str:
        """A fingerprint that leaves out the attributes of the user's objects, which are in `states`."""
        return self._fingerprint(lambda part: "a" in part)

    def _fingerprint(self, by_type: Callable[[dict[str, Any]], bool]) -> str:
        return digests.fingerprint(self._identity, ignore=self._is_issued_key, by_type=by_type)

    def _looks_like_key(self, text: str) -> bool:
        item = self.item_id
        return (
            text.startswith(f"{item}:")
            and text.count(":") > item.count(":") + 1
            and text.rpartition(":")[2].isdigit()
        )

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
