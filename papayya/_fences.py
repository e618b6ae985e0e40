"""The rules that pause work before it wastes money. They are pure functions, so workflows can apply them."""

from dataclasses import dataclass

from papayya._statuses import Label

NANOS = 10**9
"""Money is counted in billionths of a dollar, so that sums are exact."""
MAX_DOLLARS = 10**9
MAX_REJECTION_CHARACTERS = 20_000
"""The longest message that a person may send with the rejection of a tool call."""
MAX_EVENT_NAME_CHARACTERS = 200
MAX_QUESTION_CHARACTERS = 20_000
MAX_JSON_CHARACTERS = 500_000
"""The longest that the data of an event, or the edited arguments of a call, may be as JSON."""


class Fence(Label):
    """What has paused an item or a run, or what an item is waiting for."""

    BUDGET = "budget"
    """The item has spent its own budget."""
    CAP = "cap"
    """The run's spending cap cannot cover another model call."""
    UNPRICED = "unpriced"
    """A budget or a cap applies, and a call's cost is unknown."""
    CREDIT = "credit"
    """The provider's account is out of credit."""
    STREAK = "streak"
    """Too many of the item's steps in a row were degraded."""
    RATE = "rate"
    """Too many of the agent's latest items failed or were degraded."""
    APPROVAL = "approval"
    """The item has parked itself until a person approves or rejects a tool call."""
    QUESTION = "question"
    """The item has parked itself until a person answers its question."""
    OUTAGE = "outage"
    """A provider has failed or refused every request for a long time."""
    BATCH = "batch"
    """The run's requests cannot go in providers' batches."""
    PARENT = "parent"
    """A limit of its parent, or of a further ancestor, has stopped the item. It goes on when they do."""

    # The rest do not pause the item. They clear without a person.
    WAIT = "wait"
    """The item has parked itself until a timer fires, an event comes or its children end."""
    RUN_FULL = "run_full"
    """The item's run is at its `concurrency_cap`."""
    TENANT_FULL = "tenant_full"
    """The item's tenant is at the agent's `concurrency_per_key`."""
    TENANT_RATE = "tenant_rate"
    """The item's tenant is at the agent's `rate_limit`."""
    NOT_STARTED = "not_started"
    """A host has claimed the item, but delays its body while it retries items after a crash."""


@dataclass(frozen=True)
class FenceViolation:
    """A fence's refusal to let work go on, with the reason that people are shown."""

    fence: Fence
    reason: str
    shared: bool = False
    """Whether the fence pauses the item's whole run or agent. The ledger has then recorded the pause."""


@dataclass(frozen=True, kw_only=True)
class FenceInputs:
    """The figures that the budget, unpriced and streak fences read for one item."""

    cost_nanos: int = 0
    budget_nanos: int | None = None
    unpriced: str | None = None
    """The reason to pause, if the item has a budget and one of its calls could not be priced."""
    streak: int = 0
    """How many of the latest steps in a row were degraded."""
    streak_limit: int = 0
    """The streak that pauses the item. 0 turns the fence off."""
    streak_reason: str | None = None


def find_violation(inputs: FenceInputs) -> FenceViolation | None:
    """Return the reason why the item's next step may not run, or `None` if it may."""
    if inputs.budget_nanos is not None and inputs.cost_nanos >= inputs.budget_nanos:
        return FenceViolation(Fence.BUDGET, "budget")
    if inputs.unpriced is not None:
        return FenceViolation(Fence.UNPRICED, inputs.unpriced)
    if 0 < inputs.streak_limit <= inputs.streak:
        reason = f"{inputs.streak_limit} consecutive degraded steps: {inputs.streak_reason}"
        return FenceViolation(Fence.STREAK, reason)
    return None


def unpriced_reason(step: str, model: str | None) -> str:
    """Explain why a step's cost is unknown. `model` is `None` if the step reported no usage at all."""
    if model is None:
        return (
            f"unpriced: step {step!r} reported no usage, so the budget cannot count it; "
            "have it return the provider's whole response, or read its stream to the end, then resume"
        )
    return (
        f"unpriced: no price is known for model {model!r}, so the budget cannot count it; "
        "give one with papayya.set_price(), then resume"
    )


@dataclass(frozen=True, kw_only=True)
class RateRule:
    """The rate fence's rule: pause an agent when too many of its latest items did not work."""

    window: int = 20
    """How many of the latest items count. 0 turns the fence off."""
    minimum: int = 5
    """The fewest bad items that can pause the agent."""
    percent: int = 50
    """The smallest share of bad items that can pause the agent."""

    def violation_reason(self, recent: str) -> str | None:
        """Return the reason to pause, if any. `recent` has a `1` for each bad item and a `0` for the rest."""
        bad = recent.count("1")
        if bad >= max(self.minimum, 1) and bad * 100 >= self.percent * len(recent):
            return f"{bad} of last {len(recent)} runs degraded"
        return None


def to_nanos(what: str, amount: object, *, per_dollar: int = 1) -> int | None:
    """Convert a budget in dollars, or in cents with `per_dollar=100`. `None` means no limit.

    Raises `ValueError`, naming the option `what`, unless the amount is a positive number.
    """
    if amount is None:
        return None
    try:
        dollars = -1.0 if isinstance(amount, bool | str) else float(amount) / per_dollar  # type: ignore[arg-type]
    except (TypeError, OverflowError):
        dollars = -1.0
    if not 0 < dollars <= MAX_DOLLARS:
        raise ValueError(
            f"{what} must be a positive number, up to a billion dollars, not {amount!r}. "
            "Leave it out for no limit."
        )
    return max(round(dollars * NANOS), 1)
