"""The exceptions that papayya raises, and those a step raises to steer it."""


class PapayyaError(Exception):
    """The root of papayya's own errors. The message names the cause and the remedy."""


class PapayyaAPIError(PapayyaError):
    """A client call was refused: `status` is 400 (bad argument), 404 (unknown id) or 409 (wrong state)."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.status = status
        self.message = message

    def __str__(self) -> str:
        return self.message


class SetupError(PapayyaError):
    """Temporal or the ledger is unreachable, misconfigured or not the right one."""


class InputError(PapayyaError, ValueError):
    """An input does not fit the agent, or a file of inputs cannot be read."""


class EncodingError(PapayyaError, TypeError):
    """A value cannot be stored."""


class ItemBusy(PapayyaAPIError):
    """Another host is running the item."""

    def __init__(self, message: str) -> None:
        super().__init__(409, message)
        self.args = (message,)


class ItemCancelled(PapayyaError):
    """The item was cancelled, so no further step runs."""


class RunCancelled(ItemCancelled):
    """The item's run was cancelled, so no further item starts."""


class StepLimitExceeded(PapayyaError):
    """The item asked for more LLM steps than `max_steps` allows."""


class Suspended(BaseException):
    """Unwinds a body whose item goes on later or elsewhere. `except Exception` does not catch it."""


class WorkloadPaused(Exception):
    """The item is parked until someone resumes it. Every later step raises this again."""

    def __init__(self, reason: str, run_id: str | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.run_id = run_id


class CreditExhausted(Exception):
    """The provider account is out of credit. The item pauses, and the step runs again on resume."""


class NonRetriable(Exception):
    """Raise this from a step to fail it without another attempt."""
