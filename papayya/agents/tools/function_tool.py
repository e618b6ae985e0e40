"""`@tool`, which makes a Python function something that a model may call."""

import functools
import inspect
import json
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any, ParamSpec, TypedDict, Unpack, overload

from typing_extensions import TypeVar

from papayya._util.introspection import Generic, hints_of, name_of
from papayya._util.options import MustBe, check_value, refuse_unknown
from papayya.agents._run_context.run_context import RunContext
from papayya.agents._user_code import ToolTries
from papayya.agents.guardrails import BoundGuardrail, Guardrail, Guardrails, bind
from papayya.agents.tools.approval_rules import ApprovalRule
from papayya.agents.tools.parameters import Parameters
from papayya.errors import ServiceUnavailable, UserError

MAX_NAME_LENGTH = 64

_NAME = re.compile(rf"[a-zA-Z0-9_-]{{1,{MAX_NAME_LENGTH}}}")
_MAX_SECONDS = 100 * 365 * 86400

Seconds = Annotated[float | None, MustBe("a positive number of seconds, or None", gt=0, le=_MAX_SECONDS)]

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])
# A tool is generic in its whole function. With a `ParamSpec`, a list of unlike tools would be `list[object]`.
TFunction = TypeVar("TFunction", default=Any, covariant=True)


class ToolUnreachable(ServiceUnavailable):
    """A tool's server could not be reached, so the call was never made.

    Unlike a tool's other errors it ends the run, since the model can do nothing about it.
    """


@dataclass(eq=False)
class FunctionTool(Generic[TFunction]):
    """A tool's schema and the code that runs it, as `@tool` returns them.

    Calling the tool calls its plain function, with no validation, approval, guardrail or step.
    """

    name: str
    """What the model calls the tool: 1 to 64 ASCII letters, digits, `_` or `-`."""
    description: str
    """What the model reads about the tool."""
    params_json_schema: dict[str, Any]
    """The JSON schema of the arguments that the model gives."""
    on_invoke_tool: Callable[[RunContext[Any], Any, str, str], Awaitable[Any]] = field(repr=False)
    """Runs one call. It takes the `RunContext`, an opaque handle, the arguments as JSON and the call's id."""
    guardrails: Guardrails = field(default_factory=dict)
    """The checks of the tool's arguments and result, by phase."""
    needs_approval: bool | ApprovalRule = False
    """Whether a call waits for a person: always, never, or as a function under `@approval` decides."""
    delegate: Any = None
    """The agent that answers the tool's calls, or `None` for an ordinary tool."""
    _: KW_ONLY
    retries: int = 0
    """How many more times a call that raises is tried, before the model reads the error."""
    timeout: float | None = None
    """The most seconds that one try may take, or `None` for no limit."""
    repeatable: bool = True
    """If `False`, a crash during a call quarantines the item rather than running the call again."""
    allow_empty: bool = False
    """If `True`, an empty result does not make the item degraded."""
    approval_timeout: float | None = None
    """The seconds after which a call that nobody has decided is rejected, or `None` to wait for ever."""
    _func: Callable[..., Any] | None = field(default=None, repr=False)
    _parameters: Parameters | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_tool_name(self.name)
        check_tool_options(f"Tool {self.name}", vars(self))

    def __call__(self: "FunctionTool[Callable[P, R]]", /, *args: P.args, **kwargs: P.kwargs) -> R:
        func: Callable[P, R] | None = self._func
        if func is None:
            raise TypeError(f"Tool {self.name} has no plain function. Use its on_invoke_tool.")
        return func(*args, **kwargs)

    def _validate(self, arguments: str) -> dict[str, Any]:
        """Return the values that the tool would run with, or raise `BadArguments`."""
        return self._parameters.validate(arguments) if self._parameters else dict(json.loads(arguments))

    @functools.cached_property
    def _returns(self) -> Any:
        """The function's return annotation, or `None` if it has none."""
        return hints_of(self._func).get("return") if self._func else None


class ToolOptions(TypedDict, total=False):
    """The keyword options of `tool`, whose docstring describes them."""

    name_override: str | None
    description_override: str | None
    guardrails: Sequence[Guardrail | BoundGuardrail] | None
    needs_approval: bool | ApprovalRule
    approval_timeout: Seconds
    retries: Annotated[int, MustBe("a whole number, 0 or more", ge=0)]
    timeout: Seconds
    repeatable: bool
    allow_empty: bool


@overload
def tool(func: F, **options: Unpack[ToolOptions]) -> FunctionTool[F]: ...
@overload
def tool(func: None = None, **options: Unpack[ToolOptions]) -> Callable[[F], FunctionTool[F]]: ...
def tool(func: Any = None, **options: Unpack[ToolOptions]) -> Any:
    '''Make a sync or async function a tool. Use it as `@tool`, or as `@tool(...)` with options.

    The function's type hints become the schema, and its docstring becomes the description. The model does
    not see a parameter called `ctx` or annotated `RunContext`, or one called `call_id`: papayya fills those.
    If the function raises, the model reads the error as the call's result.

    Args:
        func: The function.
        name_override: The tool's name, in place of the function's.
        description_override: What the model reads about the tool, in place of the docstring.
        guardrails: Checks of the arguments (`check.input`), of the result (`check.output`), or of both.
        needs_approval: `True`, or a function under `@approval`, makes a call wait for a person.
        approval_timeout: Seconds after which an undecided call is rejected. By default it waits for ever.
        retries: How many more times a call that raises is tried. The default is 0.
        timeout: The most seconds that one try may take. By default there is no limit.
        repeatable: If `False`, a crash during a call quarantines the item rather than repeating the call.
        allow_empty: If `True`, an empty result does not make the item degraded.

    Raises:
        UserError: An option cannot work, or the function has a parameter that JSON cannot fill.

    Example:
        @tool(retries=2)
        def find_order(order: int) -> dict:
            """Look an order up."""
            return {"order": order, "status": "shipped"}
    '''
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
        tries = handle if isinstance(handle, ToolTries) else ToolTries()
        return await tries.call((id(func), arguments), functools.partial(func, *bound.args, **bound.kwargs))

    guardrails = bind(options.pop("guardrails", None), f"Tool {name}", on_tool=True)
    rest: dict[str, Any] = {**options, "_func": func, "_parameters": parameters}
    return FunctionTool(name, description, parameters.schema, invoke, guardrails, **rest)


def check_tool_name(name: object) -> None:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise UserError(
            f"Providers refuse the tool name {name!r}: it must be 1 to {MAX_NAME_LENGTH} ASCII letters, "
            "digits, _ or -. Give another with name_override=, or for a subagent with tool_name=."
        )


def check_tool_options(owner: str, options: dict[str, Any]) -> None:
    """Check the options that tools and MCP servers share. `owner` starts the message of the `UserError`."""
    if not isinstance(options.get("needs_approval", False), bool | ApprovalRule):
        raise UserError(f"{owner}: needs_approval takes True, False, or a function under @approval.")
    for name in ("retries", "timeout", "approval_timeout"):
        check_value(f"{owner}: {name}", options[name], ToolOptions.__annotations__[name], UserError)
