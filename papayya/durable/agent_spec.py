"""Describes an agent to hosts: its name, limits and version, and how a stored input becomes a call."""

import contextlib
import functools
import inspect
import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, cast

import pydantic

from papayya._ledger.limits.capacity import TenantLimits
from papayya._redaction.credentials import shorten
from papayya._util.introspection import hints_of, signature_of
from papayya.durable.cron_schedule import Cron
from papayya.durable.item_limits import Limits
from papayya.errors import InputError

CallStyle = Literal["input", "element", "arguments"]
"""How a stored input reaches the function.

An `input` is validated against the parameters. An `element` is the only argument, unchanged. `arguments`
are a direct call's, by name.
"""

_MAX_PROBLEMS = 5


def default_version() -> str:
    """The version of an agent that declares none: `PAPAYYA_AGENT_VERSION`, git's short hash, or `unknown`."""
    return os.environ.get("PAPAYYA_AGENT_VERSION") or _git_hash() or "unknown"


@functools.cache
def _git_hash() -> str | None:
    try:
        command = ["git", "rev-parse", "--short", "HEAD"]
        git = subprocess.run(command, capture_output=True, text=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return git.stdout.strip() if git.returncode == 0 else None


@dataclass(frozen=True)
class Trigger:
    """A webhook that submits items, and the environment variable that holds its signing secret."""

    name: str
    secret_env: str


@dataclass(kw_only=True, eq=False)
class AgentSpec:
    """An agent that a host can run: an `@agent` function, an `Agent` class, or a function given to `map`."""

    name: str
    fn: Callable[..., Any]
    model: str = ""
    limits: Limits = field(default_factory=Limits)
    tenant_limits: TenantLimits = field(default_factory=TenantLimits)
    schedules: list[Cron] = field(default_factory=list)
    triggers: list[Trigger] = field(default_factory=list)
    declared_version: str | None = None
    is_declared: bool = True
    """False for a plain function given to `map`, whose `run` parameter means nothing special."""
    agent_class: Any = None
    """The `Agent` subclass that the spec describes, or `None` for a function."""
    subagents: list[str] = field(default_factory=list)

    @property
    def version(self) -> str:
        return self.declared_version or default_version()

    @functools.cached_property
    def hints(self) -> dict[str, Any]:
        return hints_of(self.fn)

    @functools.cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        try:
            return list(signature_of(self.fn).parameters.values())
        except (TypeError, ValueError):
            return [inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)]

    @functools.cached_property
    def takes_item(self) -> bool:
        """Whether the function's first parameter is called `run`, and so receives the `Item`."""
        first = next(iter(self._parameters), None) if self.is_declared else None
        return first is not None and first.name == "run" and first.kind <= first.POSITIONAL_OR_KEYWORD

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        """The signature that callers see, which leaves out `run`."""
        return inspect.Signature(self._parameters[self.takes_item :])

    def body(self, item: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
        """The function with its arguments bound, ready to run as the body of `item`."""
        return functools.partial(self.fn, *([item] if self.takes_item else []), *args, **kwargs)

    def arguments(self, input: Any, style: str | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and keyword arguments for an input. Raises `InputError` if it does not fit."""
        if style == "element":
            return (input,), {}
        if style == "arguments":
            named = {name: value for name, value in input.items() if name in self.signature.parameters}
        else:
            named = self._validate(input)
        bound = inspect.BoundArguments(self.signature, named)
        return bound.args, bound.kwargs

    def _validate(self, input: Any) -> dict[str, Any]:
        """Give an input to the first parameter or, if it is a dict, spread it over the parameters by name."""
        parameters = [p for p in self.signature.parameters.values() if p.kind != p.VAR_KEYWORD]
        if not parameters and isinstance(input, dict):
            return dict.fromkeys(self.signature.parameters, input)  # It takes `**row`, or nothing.
        if not parameters or (input is None and parameters[0].default is not inspect.Parameter.empty):
            return {}
        first = parameters[0]
        if first.kind == first.VAR_POSITIONAL:
            return {first.name: (input,)}
        names = [p.name for p in parameters if p.kind != p.VAR_POSITIONAL]
        required = [name for name in names if self.signature.parameters[name].default is first.empty]
        if required in ([], [first.name]):
            try:
                if not (isinstance(input, dict) and self.hints.get(first.name) in (str, int, float, bool)):
                    return {first.name: self._convert(first.name, input)}
            except InputError:
                if not (isinstance(input, dict) and first.name in input):
                    raise
            required = required or ([] if first.name in input else [first.name])
        # An object whose keys are the parameters' names, such as a row of a file, is spread over them.
        if missing := [name for name in required if not isinstance(input, dict) or name not in input]:
            keys = ", ".join(map(str, input)) if isinstance(input, dict) else ""
            has = f" (it has {shorten(keys, 200)})" if keys else ""
            raise InputError(
                f"The input does not fit agent {self.name!r}: it has no {', '.join(missing)}{has}. "
                f"Give it the keys or columns {', '.join(required)}."
            )
        given = [name for name in names if name in input]
        kept = (name for name in given if name in required or not self._is_gap(name, input[name]))
        return {name: self._convert(name, input[name]) for name in kept}

    def _is_gap(self, name: str, value: Any) -> bool:
        """Whether the value is a blank cell for a parameter that takes no text, and so means no value."""
        try:
            if _is_blank(value) and name in self._adapters:
                self._adapters[name].validate_python(value)
        except pydantic.ValidationError:
            return True
        return False

    def _convert(self, name: str, value: Any) -> Any:
        adapter = self._adapters.get(name)
        try:
            return adapter.validate_python(value) if adapter else value
        except pydantic.ValidationError as error:
            for meant in _without_blanks(value, error):
                with contextlib.suppress(pydantic.ValidationError):
                    return self._adapters[name].validate_python(meant)
            problems = [
                f"{'.'.join(map(str, (name, *problem['loc'])))}: {problem['msg']}"
                + ("" if problem["type"] == "missing" else f", got {shorten(repr(problem['input']), 60)}")
                for problem in error.errors()[:_MAX_PROBLEMS]
            ]
            raise InputError(
                f"The input does not fit agent {self.name!r} ({'; '.join(problems)}). "
                f"Correct the input, or the annotation of {name!r}."
            ) from None

    @functools.cached_property
    def _adapters(self) -> dict[str, pydantic.TypeAdapter[Any]]:
        adapters = {}
        for name, hint in self.hints.items():
            if name in self.signature.parameters:
                try:
                    adapters[name] = pydantic.TypeAdapter(hint)
                except pydantic.PydanticSchemaGenerationError:
                    continue  # No stored input can be of a class that Pydantic does not know.
        return adapters


def _is_blank(value: Any) -> bool:
    return isinstance(value, str) and not value.strip()


def _without_blanks(value: Any, error: pydantic.ValidationError) -> list[Any]:
    """Other readings of a value whose blank cells failed validation: with them left out, or as `None`."""
    if not isinstance(value, dict):
        return [None] if _is_blank(value) else []
    misfits = {problem["loc"][0] for problem in error.errors() if problem["loc"]}
    gaps = [key for key in misfits if _is_blank(value.get(key))]
    return (
        [{k: v for k, v in value.items() if k not in gaps}, {**value, **dict.fromkeys(gaps)}] if gaps else []
    )


def spec_of(fn: object) -> AgentSpec | None:
    """The spec of an `Agent` class or an `@agent` function, or `None` for anything else.

    An `@agent` function that was later wrapped or bound has none, as the spec would skip that layer.
    """
    if isinstance(fn, type) and hasattr(fn, "_papayya_spec"):
        return cast(AgentSpec, fn._papayya_spec())
    if hasattr(type(fn), "_papayya_spec"):
        name = type(fn).__name__
        raise TypeError(f"Each item needs an agent of its own, so pass the class {name}, not {name}().")
    spec, wrapper = getattr(fn, "__dict__", {}).get("_papayya_agent", (None, None))
    return spec if wrapper is fn else None
