"""Functions that a model may call."""

import functools
import inspect
import json
import math
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypedDict, Unpack, overload

from papayya._util.introspection import hints_of, name_of
from papayya._util.options import refuse_unknown
from papayya.agents import _user_code
from papayya.agents._run_context.run_context import RunContext
from papayya.agents.approvals import ApprovalRule, check_rule
from papayya.agents.guardrails import BoundGuardrail, Guardrail, Guardrails, bind
from papayya.agents.tools.parameters import Parameters
from papayya.errors import ServiceUnavailable, UserError

MAX_NAME_LENGTH = 64

_NAME = re.compile(rf"[a-zA-Z0-9_-]{{1,{MAX_NAME_LENGTH}}}")
_MAX_SECONDS = 100 * 365 * 86400


class ToolUnreachable(ServiceUnavailable):
    """The call was never made. It ends the run, since the model can do nothing about it."""


@dataclass(eq=False)
class FunctionTool:
    """A tool's schema, and what runs it. Calling the tool itself calls its plain function."""

    name: str
    description: str
    params_json_schema: dict[str, Any]
    on_invoke_tool: Callable[[RunContext[Any], Any, str, str], Awaitable[Any]] = field(repr=False)
    """It takes the `RunContext`, an opaque handle, the arguments as JSON and the call's id."""
    guardrails: Guardrails = field(default_factory=dict)
    needs_approval: bool | ApprovalRule = False
    delegate: Any = None
    """The agent that answers its calls, if one does."""
    _: KW_ONLY
    retries: int = 0
    timeout: float | None = None
    repeatable: bool = True
    allow_empty: bool = False
    approval_timeout: float | None = None
    _func: Callable[..., Any] | None = field(default=None, repr=False)
    _parameters: Parameters | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_tool_name(self.name)
        check_options(f"Tool {self.name}", vars(self))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._func is None:
            raise TypeError(f"Tool {self.name} has no plain function. Use its on_invoke_tool.")
        return self._func(*args, **kwargs)

    def _validate(self, arguments: str) -> dict[str, Any]:
        """The values that it would run with. Raises `BadArguments`."""
        return self._parameters.validate(arguments) if self._parameters else dict(json.loads(arguments))

    @functools.cached_property
    def _returns(self) -> Any:
        return hints_of(self._func).get("return") if self._func else None


class ToolOptions(TypedDict, total=False):
    name_override: str | None
    description_override: str | None
    guardrails: Sequence[Guardrail | BoundGuardrail] | None
    needs_approval: bool | ApprovalRule
    approval_timeout: float | None
    """Seconds after which a call that nobody has decided is rejected."""
    retries: int
    """Extra attempts before the model is told of an exception; 0 by default."""
    timeout: float | None
    """Seconds for one attempt."""
    repeatable: bool
    """`False` quarantines the item, instead of calling the tool again, after a crash in mid-call."""
    allow_empty: bool
    """An empty result does not make the item degraded."""


@overload
def tool(func: Callable[..., Any], **options: Unpack[ToolOptions]) -> FunctionTool: ...
@overload
def tool(
    func: None = None, **options: Unpack[ToolOptions]
) -> Callable[[Callable[..., Any]], FunctionTool]: ...
def tool(func: Any = None, **options: Unpack[ToolOptions]) -> Any:
    """Make a sync or async function a tool. Its hints are the schema, and its docstring the description."""
    refuse_unknown("@tool", options, ToolOptions)
    if func is None:
        return functools.partial(tool, **options)
    if not callable(func) or isinstance(func, FunctionTool):
        raise UserError(f"@tool goes above a plain function, not {func!r}. To name it, use name_override=.")
    if inspect.isgeneratorfunction(func) or inspect.isasyncgenfunction(func):
        raise UserError(f"Tool {name_of(func)} is a generator. Have it return its whole result.")
    name = options.pop("name_override", None) or name_of(func) or "<lambda>"
    description = options.pop("description_override", None)
    if description is None:
        description = inspect.getdoc(func.func if isinstance(func, functools.partial) else func) or ""
    parameters, rule = Parameters(func, name), options.get("needs_approval")
    if isinstance(rule, ApprovalRule) and (missing := rule.missing_from(parameters.names)):
        raise UserError(
            f"The approval predicate {rule.name} asks for {missing[0]!r}, which tool {name} does not take. "
            f"Use any of: {', '.join([*parameters.names, 'ctx', 'call_id'])}."
        )

    async def invoke(ctx: RunContext[Any], handle: object, arguments: str, call_id: str) -> Any:
        bound = parameters.bind(arguments, ctx, call_id)
        attempts = handle if isinstance(handle, _user_code.Attempts) else _user_code.Attempts()
        return await attempts.call(
            (id(func), arguments), functools.partial(func, *bound.args, **bound.kwargs)
        )

    rest: dict[str, Any] = {
        **options,
        "guardrails": bind(options.get("guardrails"), f"Tool {name}", on_tool=True),
    }
    return FunctionTool(
        name, description, parameters.schema, invoke, _func=func, _parameters=parameters, **rest
    )


def check_tool_name(name: object) -> None:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise UserError(
            f"Providers refuse the tool name {name!r}: it must be 1 to {MAX_NAME_LENGTH} ASCII letters, "
            "digits, _ or -. Give another with name_override=, or for a subagent with tool_name=."
        )


def check_options(owner: str, options: dict[str, Any]) -> None:
    check_rule(options["needs_approval"], owner)
    if type(options["retries"]) is not int or options["retries"] < 0:
        raise UserError(f"{owner}: retries must be a whole number, 0 or more, not {options['retries']!r}.")
    for name in ("timeout", "approval_timeout"):
        check_seconds(owner, name, options[name])


def check_seconds(owner: str, name: str, value: Any) -> None:
    is_number = type(value) in (int, float) and math.isfinite(value)
    if value is not None and not (is_number and 0 < value <= _MAX_SECONDS):
        raise UserError(f"{owner}: {name} must be a positive number of seconds, or None, not {value!r}.")
