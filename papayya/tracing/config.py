"""`observe`: the options that say what traces may show, and where they go."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Annotated, Any, NoReturn, TypedDict, Unpack

from papayya import _runtime
from papayya._redaction import active_policy
from papayya._util.options import MustBe, check_value, refuse_unknown
from papayya._util.threads import set_within
from papayya.errors import UserError
from papayya.tracing.exporters import TraceExporter

_Flag = Annotated[bool | None, MustBe("True or False")]
_Bytes = Annotated[int | None, MustBe("a whole number of bytes", ge=0)]


class ObserveOptions(TypedDict, total=False):
    """The keyword options of `observe` and `observe.scoped`."""

    capture_inputs: _Flag
    capture_outputs: _Flag
    redact: Collection[str] | None
    redactor: Callable[[Any], Any] | None
    max_input_bytes: _Bytes
    max_output_bytes: _Bytes
    max_tool_result_bytes: _Bytes
    exporter: TraceExporter | Sequence[TraceExporter] | None


class observe:
    """Set what traces, logs and Temporal's history may show, and where traces go, for the whole process.

    An option that is left out, or is `None`, keeps its current value. The ledger's records of steps are not
    affected, since resuming needs them whole.

    Example:
        ```python
        papayya.observe(redact=["ssn", "password"], max_output_bytes=2000)
        ```

    Args:
        capture_inputs: Whether inputs are shown. At first they are.
        capture_outputs: Whether outputs are shown. At first they are.
        redact: Keys whose values are withheld, in any letter case and at any depth.
        redactor: A sync function that takes each value as JSON data, and returns what to show. It runs before
            `redact` is applied.
        max_input_bytes: The size at which a span's input is truncated. At first it is 32,000.
        max_output_bytes: The same for a span's output or error.
        max_tool_result_bytes: The same for a tool's result.
        exporter: A `TraceExporter`, or a list of them. They replace the current ones, including the default
            that saves traces in the database.

    Raises:
        TypeError: An option is unknown.
        UserError: An option's value is not valid.
    """

    def __init__(self, **options: Unpack[ObserveOptions]) -> None:
        runtime = _runtime.current()
        runtime.policy = dataclasses.replace(runtime.policy, **_checked(options))

    @staticmethod
    def scoped(**options: Unpack[ObserveOptions]) -> contextlib.AbstractContextManager[None]:
        """Apply the same options as `observe`, but only inside a `with` block.

        They affect the current task, and the tasks that it starts.
        """
        return _overriding(_checked(options))

    def __enter__(self) -> NoReturn:
        raise TypeError("observe(...) sets the whole process's policy. For a block, use observe.scoped(...).")

    def __exit__(self, *details: object) -> None:
        """Never called. Without it, `with` would fail before `__enter__` could explain the mistake."""


@contextlib.contextmanager
def _overriding(options: dict[str, Any]) -> Iterator[None]:
    with set_within(active_policy.overrides, {**(active_policy.overrides.get() or {}), **options}):
        yield


def _checked(options: ObserveOptions) -> dict[str, Any]:
    """The options that are set, checked and in the form that `Policy` holds them."""
    refuse_unknown("observe", options, ObserveOptions)
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        check_value(f"observe: {name}", value, ObserveOptions.__annotations__[name], UserError)
    if (keys := given.get("redact")) is not None:
        is_list = isinstance(keys, list | tuple | set | frozenset)
        if not (is_list and all(isinstance(key, str) and key for key in keys)):
            raise UserError(f'observe: redact takes a list of keys, such as ["ssn"], not {keys!r}.')
        given["redact"] = frozenset(key.casefold() for key in keys)
    if "redactor" in given and (not callable(fn := given["redactor"]) or inspect.iscoroutinefunction(fn)):
        raise UserError(f"observe: redactor takes a sync function of one value, not {fn!r}.")
    if (value := given.get("exporter")) is not None:
        given["exporter"] = listed = tuple(value) if type(value) in (list, tuple) else (value,)
        if any(isinstance(each, type) or not callable(getattr(each, "export", None)) for each in listed):
            raise UserError(f"observe: exporter takes objects that have export(trace), not {value!r}.")
    return given
