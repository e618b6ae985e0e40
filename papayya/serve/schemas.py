"""The bodies of requests and responses.

The OpenAPI document is made from these models, so their names and class docstrings are part of it.
"""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictBool, model_validator

from papayya._fences import MAX_REJECTION_CHARACTERS

MAX_BY_CHARACTERS = 2000
BY = "With the key: the person to record. Someone who is signed in cannot name another."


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
    by: str | None = Field(None, max_length=MAX_BY_CHARACTERS, description=BY)
    """Who decided. Under an authentication hook, it is the person who is signed in."""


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
    context: Any = Field(None, description="With a message: the run's context, as JSON.")
    """What the agent's tools and instructions get as the context. It is checked against their annotation."""
    background: StrictBool = Field(False, description="Answer 202 at once, and have a worker make the run.")
    """Whether a worker makes the run, so that it does not depend on this connection."""

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if [self.message, self.state, self.run_id].count(None) != 2:
            raise ValueError("give exactly one of message, state and run_id")
        if self.decisions and self.message is not None:
            raise ValueError("decisions need the state or run_id of a paused run, not a message")
        if self.context is not None and self.message is None:
            raise ValueError("a run keeps the context that it started with, so give it only with a message")
        if self.background and self.message is None and not (self.run_id and self.decisions):
            raise ValueError("in the background, give a message, or else a run_id with decisions")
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
    last_agent: str | None = Field(description="The agent that had the conversation at the end.")


class Accepted(BaseModel):
    agent: str
    run_id: str


class EventRequest(BaseModel):
    """An event for a `wait_for`. With a `question_id` in place of the name, it answers that question."""

    model_config = ConfigDict(extra="forbid")

    name: str | None = None
    """The name that the run's `wait_for` gives."""
    question_id: str | None = None
    """The id of an open question."""
    data: Any = None
    """What `wait_for` returns."""
    by: str | None = Field(None, max_length=MAX_BY_CHARACTERS, description=BY)
    """Who sent it."""

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if (self.name is None) == (self.question_id is None):
            raise ValueError("give exactly one of name and question_id")
        return self


class EventReceipt(BaseModel):
    run_id: str
    request_id: str
    delivered: bool = Field(description="A wait has taken the event. If not, it is kept for the next one.")


class Wait(BaseModel):
    id: str
    name: str
    question: str | None
    json_schema: dict[str, Any] | None = Field(alias="schema", description="What the data must fit.")
    expires_at: str | None
    refusal: str | None = Field(description="Why the data of the latest event did not fit.")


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
    waits: list[Wait]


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
