"""The bodies of requests and responses.

The OpenAPI document is made from these models, so their names and class docstrings are part of it.
"""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictBool, model_validator

from papayya._fences import MAX_REJECTION_CHARACTERS


class Decision(BaseModel):
    """What a person decided about one interruption."""

    model_config = ConfigDict(extra="forbid")

    call_id: str
    """The `call_id` of one of the paused run's interruptions."""
    approve: StrictBool
    """True lets the tool call run, and false skips it."""
    always: StrictBool = False
    """Whether the decision also applies to the same tool's other calls in this run."""
    rejection_message: str | None = Field(None, max_length=MAX_REJECTION_CHARACTERS)
    """What the model reads as the result of a rejected call."""


class RunRequest(BaseModel):
    """Exactly one of `message`, to start a run, and `state` or `run_id`, to resume one."""

    model_config = ConfigDict(extra="forbid")

    message: str | list[str | dict[str, Any]] | None = None
    """The user's message, as text or as a list of content parts. It starts a new run."""
    state: dict[str, Any] | None = Field(None, description="As a paused run gave it. It only names the run.")
    """The `state` of a paused run's response. Only its ids are used; the rest is read from the ledger."""
    decisions: list[Decision] = []
    """Decisions on the calls that the paused run waits for."""
    session_id: str | None = Field(None, description="Without it, the turn is stateless.")
    """The session that holds the conversation. Without one, the agent sees only this message."""
    user_id: str | None = Field(None, description="Whose memories the agent uses.")
    """The user whose memories the agent uses."""
    run_id: str | None = None
    """The id of a paused run to resume."""

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if [self.message, self.state, self.run_id].count(None) != 2:
            raise ValueError("give exactly one of message, state and run_id")
        if self.decisions and self.message is not None:
            raise ValueError("decisions need the state or run_id of a paused run, not a message")
        if len({each.call_id for each in self.decisions}) < len(self.decisions):
            raise ValueError("a call_id has more than one decision")
        return self


class Usage(BaseModel):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    requests: int


class Interruption(BaseModel):
    name: str
    arguments: str = Field(description="As JSON.")
    call_id: str
    agent: str


class RunResponse(BaseModel):
    agent: str
    run_id: str
    status: Literal["completed", "paused", "error"]
    output: Any
    error: str | None = Field(description="Why it failed, or which fence paused it.")
    trace_id: str
    usage: Usage = Field(description="Of this request alone.")
    interruptions: list[Interruption]
    state: dict[str, Any] | None


class RunStanding(BaseModel):
    agent: str
    run_id: str
    status: Literal["queued", "running", "paused", "quarantine", "completed", "failed", "cancelled"]
    outcome: Literal["ok", "degraded", "failed"]
    reason: str | None
    output: Any
    error: str | None
    cost_usd: float | None
    replayed_by: str | None
    interruptions: list[Interruption]


class Delivery(BaseModel):
    agent: str
    run_id: str
    duplicate: bool = Field(description="The event had been delivered before, so nothing new was started.")


class Health(BaseModel):
    status: Literal["ok"]


class Agents(BaseModel):
    agents: list[str]


class Problem(BaseModel):
    detail: str
    run_id: str | None = Field(None, description="With a 409 or a 503, the run to look at or go on with.")
