"""The rules that stop work before it wastes money. They are pure, so workflows can apply them."""

from dataclasses import dataclass

NANOS = 10**9
"""Money is counted in billionths of a dollar, so that sums are exact."""
MAX_DOLLARS = 10**9

BUDGET, CAP, UNPRICED, CREDIT, STREAK, RATE = "budget", "cap", "unpriced", "credit", "streak", "rate"
APPROVAL = "approval"
"""No rule trips this one: the item parks itself, until a person decides."""
MAX_REJECTION_CHARACTERS = 20_000


@dataclass(frozen=True)
class FenceViolation:
    """A fence's objection."""

    fence: str
    reason: str
    shared: bool = False
    """It holds the item's whole run, or its agent, and the ledger has it."""


@dataclass(frozen=True, kw_only=True)
class FenceInputs:
    """What the fences of one item go by."""

    cost_nanos: int = 0
    budget_nanos: int | None = None
    unpriced: str | None = None
    """Under a budget, what could not be priced."""
    streak: int = 0
    streak_limit: int = 0
    streak_reason: str | None = None


def find_violation(gauges: FenceInputs) -> FenceViolation | None:
    """Why the item's next step may not run."""
    if gauges.budget_nanos is not None and gauges.cost_nanos >= gauges.budget_nanos:
        return FenceViolation(BUDGET, "budget")
    if gauges.unpriced is not None:
        return FenceViolation(UNPRICED, gauges.unpriced)
    if 0 < gauges.streak_limit <= gauges.streak:
        return FenceViolation(
            STREAK, f"{gauges.streak_limit} consecutive degraded steps: {gauges.streak_reason}"
        )
    return None


def unpriced_reason(step: str, model: str | None) -> str:
    if model is None:
        return (
            f"unpriced: step {step!r} reported no usage, so the budget cannot count it; "
            "have it return the provider's whole response, then resume"
        )
    return (
        f"unpriced: no price is known for model {model!r}, so the budget cannot count it; "
        "give one with papayya.set_price(), then resume"
    )


@dataclass(frozen=True, kw_only=True)
class RateRule:
    """Trips when too many of an agent's latest items did not work."""

    window: int = 20
    """0 turns the fence off."""
    minimum: int = 5
    percent: int = 50

    def violation_reason(self, recent: str) -> str | None:
        """The reason, given a `1` for each item of the window that did not work and a `0` for the rest."""
        bad = recent.count("1")
        if bad >= max(self.minimum, 1) and bad * 100 >= self.percent * len(recent):
            return f"{bad} of last {len(recent)} runs degraded"
        return None


def to_nanos(what: str, amount: object, *, per_dollar: int = 1) -> int | None:
    """A budget in dollars, or with `per_dollar=100` in cents. Raises `ValueError` for a bad one."""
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
