"""The exceptions that papayya raises, and those that a step raises to control retries and pauses."""

from typing import Any, Self


class PapayyaError(Exception):
    """The base class of papayya's own errors. The message names the cause and the remedy.

    Errors that end an `Agent`'s run derive from `RunaError` instead.
    """


class OperatorError(Exception):
    """A mistake in operating papayya, such as an unknown id or an unreachable database.

    `Agent.run` raises these errors, whereas it returns other failures as a `Run` whose status is `error`.
    """


class PapayyaAPIError(PapayyaError, OperatorError):
    """A call to the client was refused.

    Attributes:
        status: 400 for a bad argument, 404 for an unknown id, or 409 if the item or run is in the
            wrong state for the call.
        message: What was wrong, and what to do about it.

    Example:
        ```python
        try:
            client.items.resume(item_id)
        except papayya.PapayyaAPIError as error:
            if error.status != 409:  # 409 means that it cannot be resumed now.
                raise
        ```
    """

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.status = status
        self.message = message

    def __str__(self) -> str:
        return self.message


class Refusal(PapayyaAPIError):
    """A `PapayyaAPIError` that is raised by its meaning, so that the raiser need not know an HTTP code.

    Raise one of `BadArgument`, `NotFound` and `WrongState`, or a subclass. `problem` is the message
    as it was raised, without any remedy that a higher layer has added.
    """

    def __init__(self, problem: str) -> None:
        super().__init__(self.status, problem)
        self.problem = problem

    def __reduce__(self) -> tuple[Any, ...]:
        return _reduce(self)

    def with_remedy(self, remedy: str) -> Self:
        """Add a remedy that names an argument, a flag or a button. It replaces an earlier remedy."""
        self.message = f"{self.problem} {remedy}"
        self.args = (self.status, self.message)
        return self


class BadArgument(Refusal):
    """An argument is invalid, whatever state the ledger is in."""

    status = 400


class NotFound(Refusal):
    """Nothing has the given id."""

    status = 404


class WrongState(Refusal):
    """The item or run exists, but its present state does not allow the operation."""

    status = 409


class UnknownItem(NotFound):
    """The ledger has no item with this id."""

    def __init__(self, item_id: str) -> None:
        super().__init__(f"There is no item {item_id!r} in this ledger.")
        self.item_id = item_id


class UnknownRun(NotFound):
    """The ledger has no run with this id."""

    def __init__(self, run_id: str) -> None:
        super().__init__(f"There is no run {run_id!r} in this ledger.")
        self.run_id = run_id


class ItemBusy(PapayyaAPIError):
    """Another host is running the item."""

    def __init__(self, message: str) -> None:
        super().__init__(409, message)
        self.args = (message,)


class CapReached(WrongState):
    """The run can be resumed only with a higher cap. The caller says how to give one."""

    def __init__(self, run_id: str, cap_usd: float) -> None:
        super().__init__(f"Run {run_id!r} has reached its cap of ${cap_usd:,.12g}.")
        self.run_id, self.cap_usd = run_id, cap_usd


class ItemWorked(WrongState):
    """The item completed and is ok, so only a forced replay runs it again. The caller says how to force."""

    def __init__(self, item_id: str) -> None:
        super().__init__(f"Item {item_id!r} worked.")
        self.item_id = item_id


class CallsNotStored(WrongState):
    """None of the chosen items can be replayed, because no worker could rebuild their calls."""

    def __init__(self) -> None:
        super().__init__(
            "These items cannot be replayed, since their calls were not stored whole. Run their code again."
        )


class SetupError(PapayyaError, OperatorError):
    """Temporal or the ledger is unreachable or misconfigured, or the two do not belong together."""


class SessionNotFound(PapayyaError, OperatorError):
    """No stored session has the given id."""


class InputError(PapayyaError, ValueError):
    """An input does not fit the agent, or a file of inputs cannot be read."""


class EncodingError(PapayyaError, TypeError):
    """A step's result, or an item's input or output, cannot be converted to JSON for the ledger."""


class ItemCancelled(PapayyaError):
    """The item was cancelled, so none of its further steps runs. Use a new id to do its work again."""


class RunCancelled(ItemCancelled):
    """The item's run was cancelled, so no further item starts."""


class StepLimitExceeded(PapayyaError):
    """The item asked for more LLM steps than `max_steps` allows."""


class TooDeep(PapayyaError):
    """A call of `map` would nest child items deeper than the limit."""


class CannotWait(PapayyaError):
    """The code waits for an event or an approval where nobody could send one."""


class WaitExpired(TimeoutError):
    """No event came before the deadline of `wait_for`. It does not count against the item's outcome."""


class ApprovalRejected(PapayyaError):
    """A step that needs approval did not run, because a person rejected it or nobody answered in time.

    Its text is the person's message, if they gave one.
    """


class Suspended(BaseException):
    """Unwinds a body whose item will continue later or on another host.

    It is a `BaseException`, so that `except Exception` in the body does not catch it.
    """


class WorkloadPaused(Exception):
    """The item or its run is paused until someone resumes it.

    A fence raises this from a step, and a body may raise it to pause its own item. Catching it does
    not end the pause: every later step raises it again.

    Attributes:
        reason: Why the work is paused, such as `"budget"`.
        run_id: The id of the item or run to resume, if it is known.
    """

    def __init__(self, reason: str, run_id: str | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.run_id = run_id


class CreditExhausted(Exception):
    """The provider's account is out of credit.

    When a step raises this, the item and its run pause. The step runs again once they are resumed.
    """


class NonRetriable(Exception):
    """Raise this from a step to fail the step at once, without a retry."""


class RunaError(Exception):
    """The base class of the errors that can end an `Agent`'s run.

    Attributes:
        message: What went wrong. A run that ends with this error has the same text in `Run.error`.
    """

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message

    def __reduce__(self) -> tuple[Any, ...]:
        return _reduce(self)


class MaxTurnsExceeded(RunaError):
    """The model was still calling tools after the agent's `max_turns` calls to it."""


class MaxTokensExceeded(RunaError):
    """The run used more tokens than the agent's `max_tokens`."""


class RunTimeout(RunaError):
    """The run took longer than the agent's `timeout`."""


class ModelBehaviorError(RunaError):
    """The model's response is empty or unusable, or the provider refused the request."""


class UserError(RunaError):
    """An agent is misconfigured or misused, or its credentials are missing or wrong."""


class ServiceUnavailable(RunaError):
    """A provider or an MCP server could not be reached, or kept failing."""


class UnexpectedError(RunaError):
    """Wraps an exception from a hook, a predicate or other code of yours. That is its `__cause__`."""

    def __init__(self, exc: BaseException) -> None:
        super().__init__(f"{type(exc).__name__}: {message_of(exc)}")
        self.__cause__ = exc


class GuardrailTripwireTriggered(RunaError):
    """A guardrail's predicate returned true, which ends the run.

    Attributes:
        guardrail_result: The result of the check.
        guardrail: The guardrail that was triggered.
        phase: What it was checking: the input or output of the agent, or of a tool.
        output: The `output` of `guardrail_result`.
    """

    def __init__(self, guardrail_result: Any) -> None:
        self.guardrail_result = guardrail_result
        self.phase, self.guardrail = guardrail_result.phase, guardrail_result.guardrail
        self.output = guardrail_result.output
        super().__init__(f"{self.phase.title} {self.guardrail.get_name()} triggered its tripwire.")


class DuplicateToolCallError(RunaError):
    """A paused run's state was resumed a second time, which could have run a tool call twice.

    Attributes:
        call_id: The id of the tool call.
        tool_name: The name of its tool.
    """

    def __init__(self, call_id: str, tool_name: str) -> None:
        self.call_id, self.tool_name = call_id, tool_name
        super().__init__(
            f"Call {call_id!r} of tool {tool_name!r} has already been resumed, and a call executes only "
            "once. For the run as it stands, send its first message again with its run_id."
        )


def message_of(exc: BaseException) -> str:
    """Return `str(exc)`, or a placeholder if that raises."""
    try:
        return str(exc)
    except Exception:  # A broken __str__ must not hide the failure it describes.
        return "<unprintable>"


def _reduce(error: Exception) -> tuple[Any, ...]:
    """Pickle an error so that its constructor is not called again, as that takes other arguments."""
    return Exception.__new__, (type(error), *error.args), {**vars(error), "args": error.args}
