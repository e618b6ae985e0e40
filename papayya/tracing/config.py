"""`observe`."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NoReturn, TypedDict, Unpack

from papayya import _runtime
from papayya._redaction import active_policy
from papayya._util.options import refuse_unknown
from papayya.errors import UserError
from papayya.tracing.exporters import TraceExporter


class ObserveOptions(TypedDict, total=False):
    capture_inputs: bool | None
    capture_outputs: bool | None
    redact: Collection[str] | None
    """Keys whose values are withheld, in any letter case and at any depth."""
    redactor: Callable[[Any], Any] | None
    """It gets each value as JSON data, before `redact` does, and gives what to show."""
    max_input_bytes: int | None
    max_output_bytes: int | None
    max_tool_result_bytes: int | None
    exporter: TraceExporter | Sequence[TraceExporter] | None
    """It replaces the current ones, the database included."""


class observe:
    """Set, for the whole process, what traces, logs and Temporal's history show, and where traces go.

    An option that is left out, or `None`, keeps its value.
    """

    def __init__(self, **options: Unpack[ObserveOptions]) -> None:
        runtime = _runtime.current()
        runtime.policy = dataclasses.replace(runtime.policy, **_checked(options))

    @staticmethod
    def scoped(**options: Unpack[ObserveOptions]) -> contextlib.AbstractContextManager[None]:
        """The same, for this task and those that it starts, within a `with` block."""
        return _overriding(_checked(options))

    def __enter__(self) -> NoReturn:
        raise TypeError("observe(...) sets the whole process's policy. For a block, use observe.scoped(...).")

    def __exit__(self, *details: object) -> None:
        """Without it, `with` would fail before `__enter__` could explain."""


@contextlib.contextmanager
def _overriding(options: dict[str, Any]) -> Iterator[None]:
    token = active_policy.overrides.set({**(active_policy.overrides.get() or {}), **options})
    try:
        yield
    finally:
        active_policy.overrides.reset(token)


def _checked(options: ObserveOptions) -> dict[str, Any]:
    refuse_unknown("observe", options, ObserveOptions)
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if name == "exporter":
            given[name] = listed = tuple(value) if type(value) in (list, tuple) else (value,)
            fits = all(
                callable(getattr(each, "export", None)) and not isinstance(each, type) for each in listed
            )
            wanted = "objects that have export(trace)"
        elif name == "redact":
            fits = isinstance(value, list | tuple | set | frozenset) and all(
                isinstance(k, str) and k for k in value
            )
            given[name], wanted = (
                fits and frozenset(key.casefold() for key in value),
                'a list of keys, such as ["ssn"]',
            )
        elif name == "redactor":
            fits, wanted = (
                callable(value) and not inspect.iscoroutinefunction(value),
                "a sync function of one value",
            )
        elif name.startswith("capture"):
            fits, wanted = isinstance(value, bool), "True or False"
        else:
            fits, wanted = type(value) is int and value >= 0, "a whole number of bytes"
        if not fits:
            raise UserError(f"observe: {name} takes {wanted}, not {value!r}.")
    return given
