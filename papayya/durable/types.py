"""The records of an item and its steps, and the protocol for storing them.

In this module, `run_id` is the id of one item.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from papayya.durable._records.call_notes import call_notes

__all__ = ["CheckpointStore", "DurableRunConfig", "DurableRunResult", "RunCheckpoint", "TaskEntry"]


@dataclass
class TaskEntry:
    """The record of one execution of a step, which covers all of its retries."""

    label: str
    """The step's label, numbered from its second call (`fetch#2`) and prefixed if nested (`report/fetch`)."""
    result: Any
    """What the step returned, or `None` if it failed."""
    duration_ms: int
    """How long the function ran over all its tries, without the waits between them."""
    completed_at: str
    """When the step ended, as an ISO 8601 time in UTC."""
    item_id: str | None = None
    """Your own key for the item, or the one that the step was given."""
    input_snapshot: Any = None
    """A copy of the arguments, shortened past 64 KiB. It is kept only if there is an `item_id`."""
    output_snapshot: Any = None
    """A copy of the result, shortened past 64 KiB. It is kept only if there is an `item_id`."""
    kind: str | None = None
    """`"llm"` for a model call. An agent's other steps have kinds of their own, and a plain step has none."""
    llm_prompt_tokens: int | None = None
    """The input tokens that the provider reported, summed over the tries."""
    llm_completion_tokens: int | None = None
    """The output tokens that the provider reported, summed over the tries."""
    llm_total_tokens: int | None = None
    """All tokens that the provider reported, summed over the tries."""
    llm_model: str | None = None
    """The model that the last response named."""
    llm_stop_reason: str | None = None
    """Why the model stopped, in the provider's own words, such as `"length"`."""
    llm_provider_shape: str | None = None
    """The format that the response was recognised as, such as `"openai"`."""
    partition_key: str | None = None
    """The item's tenant."""
    metadata: dict[str, Any] | None = None
    """The item's metadata."""
    outcome_status: str = "ok"
    """Whether the step worked: `"ok"`, `"degraded"` or `"failed"`."""
    outcome_reason: str | None = None
    """Why the outcome is not `ok`."""
    agent_version: str | None = None
    """The version of the item's agent."""
    attempt: int = 1
    """It rises only when a recorded result is deliberately run again, and not with a retry or a crash."""
    retry_count: int = 0
    """How many tries failed before the last one."""
    retry_reason: str | None = None
    """The error that caused the last retry."""
    reused_from: str | None = None
    """In a replay, the id of the item whose result this step took over without running."""
    cost_usd: float | None = None
    """The known cost in dollars, its judges included. `None` if it made no call that has a known cost."""
    check_errors: int = field(default=0, kw_only=True)
    """How many checks raised an exception instead of giving a verdict."""
    call: dict[str, Any] | None = field(default=None, kw_only=True, repr=False)
    """Opaque JSON data by which a resumed item matches this entry to its call. A store should keep it."""

    @property
    def cost_priced(self) -> bool:
        """False if the step made a model call whose cost is unknown, and so is not in `cost_usd`."""
        notes = call_notes(self)
        return not (notes.usage or notes.uncertain) and (
            self.cost_usd is not None or not self.llm_provider_shape
        )


@dataclass
class RunCheckpoint:
    """Everything that a `CheckpointStore` keeps about one item."""

    run_id: str
    """The item's id."""
    agent: str
    """The name of the item's agent."""
    tasks: list[TaskEntry]
    """The executions of its steps, in the order that they ended."""
    status: str
    """`"running"`, which includes parked, `"completed"` or `"failed"`."""
    created_at: str = ""
    """When the item was created, as an ISO 8601 time in UTC."""
    updated_at: str = ""
    """When the item last changed, in the same form."""
    item_id: str | None = None
    """Your own key for the item, such as an order number."""
    input_snapshot: Any = None
    """The item's input."""
    agent_version: str | None = None
    """The version of the item's agent."""
    metadata: dict[str, Any] | None = None
    """Your own data about the item."""
    partition_key: str | None = None
    """The item's tenant."""
    parent_run_id: str | None = None
    """The id of the run that this item was started from."""
    worst_outcome_status: str = "ok"
    """The worst outcome among the latest executions of its steps."""
    degraded_count: int = 0
    """How many of its steps are not `ok`."""
    invocation_id: str | None = None
    """The id of the run of items that it belongs to, or `None` for an item on its own."""
    output: Any = field(default=None, kw_only=True)
    """What `set_status` was last given: the output, or the error of a failed item."""
    started: list[TaskEntry] = field(default_factory=list, kw_only=True, repr=False)
    """The entries of steps that began and have no result yet. A custom store may leave them in `tasks`."""


@runtime_checkable
class CheckpointStore(Protocol):
    """Where an item that runs without Temporal keeps its steps. Implement it to use storage of your own."""

    def load(self, run_id: str) -> RunCheckpoint | None:
        """Return the item's checkpoint, or `None` if there is no such item."""

    def save_task(self, run_id: str, entry: TaskEntry) -> None:
        """Store a step's entry. One execution may be saved more than once, and appending each is correct."""

    def set_status(self, run_id: str, status: str, output: Any = None) -> None:
        """Store the item's status, with its output or its error."""

    def create(self, checkpoint: RunCheckpoint) -> None:
        """Store a new item."""


@dataclass
class DurableRunConfig:
    """Describes the item that `Item(config)` opens. A resumed item keeps the details it was created with."""

    agent: str
    """The name of the item's agent."""
    run_id: str | None = None
    """The item's id. Give the id of an earlier item to resume it. The default is a new UUID."""
    metadata: dict[str, Any] | None = None
    """Your own data about the item."""
    store: CheckpointStore | None = None
    """Where to keep the item. The default is a new `MemoryStore`."""
    item_id: str | None = None
    """Your own key for the item, such as an order number. It also turns on the steps' snapshots."""
    partition_key: str | None = None
    """The item's tenant. It defaults to `metadata["partition_key"]`."""
    parent_run_id: str | None = None
    """The id of the run that this item was started from."""
    invocation_id: str | None = None
    """The id of the run of items that it belongs to."""
    input_snapshot: Any = None
    """The input to store with the item."""
    pause_after_degraded: int | None = None
    """How many steps in a row that are not `ok` pause the item: 3 by default, and 0 for no such limit."""
    checks: Sequence[Callable[[Any], Any]] | None = None
    """Functions that each take a step's result, and return a `CheckVerdict` or `None`."""


@dataclass
class DurableRunResult:
    """What `Item.complete` and `Item.fail` return."""

    run_id: str
    """The item's id."""
    agent: str
    """The name of the item's agent."""
    status: str
    """`"completed"` or `"failed"`, or `"running"` if the item had already been parked or released."""
    tasks: list[TaskEntry]
    """The executions of its steps, those before a resume included."""
    total_duration_ms: int
    """The sum of the steps' durations."""
