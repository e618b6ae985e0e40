"""What can be learnt about a user's function without calling it."""

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any


def name_of(fn: Callable[..., Any]) -> str | None:
    """The function's own name. A lambda has none."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = getattr(fn, "__name__", type(fn).__name__)
    return None if name == "<lambda>" else name


def is_async(fn: Any) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def hints_of(fn: Callable[..., Any]) -> dict[str, Any]:
    """The function's annotations, less any that cannot be resolved."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    if not (inspect.isroutine(fn) or isinstance(fn, type) or hasattr(fn, "__wrapped__")):
        fn = type(fn).__call__
    hints = {}
    for name, annotation in getattr(fn, "__annotations__", {}).items():
        holder = type("Holder", (), {"__annotations__": {name: annotation}})
        try:
            scope = getattr(inspect.unwrap(fn), "__globals__", {})
            hints.update(typing.get_type_hints(holder, scope, {}, include_extras=True))
        except Exception:  # An annotation is an expression, and may raise anything.
            continue
    return hints
