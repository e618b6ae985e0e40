"""Reads the name, signature and annotations of a user's function."""

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, get_type_hints

from typing_extensions import Format, get_annotations

if TYPE_CHECKING:
    from typing import Generic as Generic
else:

    class Generic:
        """Is `typing.Generic` for type checkers, and at run time only allows a subscript.

        Users may write `class Mine(typing.Generic[T], Agent)`. Python would refuse that order of bases if
        `Agent` really derived from `typing.Generic`.
        """

        __class_getitem__ = classmethod(types.GenericAlias)


def name_of(fn: Callable[..., Any]) -> str | None:
    """The function's name, or `None` for a lambda."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = getattr(fn, "__name__", type(fn).__name__)
    return None if name == "<lambda>" else name


def is_async(fn: Any) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def signature_of(fn: Callable[..., Any]) -> inspect.Signature:
    """`inspect.signature`, but an annotation that names something undefined is left unevaluated.

    Python 3.14 raises `NameError` for such a name, as when it is imported only under `TYPE_CHECKING`.
    """
    if sys.version_info >= (3, 14):
        return inspect.signature(fn, annotation_format=Format.FORWARDREF)
    return inspect.signature(fn)


def annotations_of(owner: Any) -> dict[str, Any]:
    """A function's or class's own annotations. One that names something undefined is left unevaluated."""
    return get_annotations(owner, format=Format.FORWARDREF)


def hints_of(fn: Callable[..., Any]) -> dict[str, Any]:
    """The function's type hints. Any that cannot be resolved is left out."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    if not (inspect.isroutine(fn) or isinstance(fn, type) or hasattr(fn, "__wrapped__")):
        fn = type(fn).__call__
    hints = {}
    for name, annotation in annotations_of(fn).items():
        holder = type("Holder", (), {"__annotations__": {name: annotation}})
        try:
            scope = getattr(inspect.unwrap(fn), "__globals__", {})
            hints.update(get_type_hints(holder, scope, {}, include_extras=True))
        except Exception:  # An annotation is an expression, and may raise anything.
            continue
    return hints
