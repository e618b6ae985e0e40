"""Reads the rate limits that a response's headers state."""

from collections.abc import Mapping
from typing import NamedTuple

from papayya._statuses import Label
from papayya._util.options import whole_number
from papayya.models._limits.durations import seconds_until


class Quota(Label):
    """A thing that is limited per minute. The ledger stores these names."""

    REQUESTS = "requests"
    TOKENS = "tokens"
    """Tokens as OpenAI counts them: the larger of the reply limit and the input."""
    PROJECT_TOKENS = "project tokens"
    INPUT_TOKENS = "input tokens"
    OUTPUT_TOKENS = "output tokens"
    TOTAL_TOKENS = "total tokens"
    OWN_REQUESTS = "own requests"
    """This and `OWN_TOKENS` come from `set_rate_limit`."""
    OWN_TOKENS = "own tokens"


class Reading(NamedTuple):
    """How one quota stood when the provider answered."""

    per_minute: int
    remaining: int | None = None
    rounding: int = 0
    """How far `remaining` may be from the truth, in either direction."""
    reset_seconds: float | None = None
    """How long it takes until the quota is whole again."""

    @property
    def has_short_window(self) -> bool:
        """Whether only a few seconds' worth can be saved up, as when the limit is enforced each second."""
        if self.remaining is None or self.reset_seconds is None:
            return False
        return (
            self.remaining + self.rounding + self.reset_seconds * self.per_minute / 60 < self.per_minute / 4
        )


_HEADERS = {
    Quota.REQUESTS: ("x-ratelimit-{}-requests", "anthropic-ratelimit-requests-{}"),
    Quota.TOKENS: ("x-ratelimit-{}-tokens",),
    Quota.PROJECT_TOKENS: ("x-ratelimit-{}-project-tokens",),
    Quota.INPUT_TOKENS: ("anthropic-ratelimit-input-tokens-{}",),
    Quota.OUTPUT_TOKENS: ("anthropic-ratelimit-output-tokens-{}",),
    Quota.TOTAL_TOKENS: ("anthropic-ratelimit-tokens-{}",),
}
_LONGEST_RESET_SECONDS = 90
"""A limit on requests that takes longer to reset is not one per minute. Groq's is per day."""


def read_limits(headers: Mapping[str, str]) -> dict[str, Reading]:
    """The limits by quota. The headers' names must be in lower case. A value such as -1 is ignored."""
    found: dict[str, Reading] = {}
    for quota, patterns in _HEADERS.items():
        for pattern in patterns:
            if limit := whole_number(headers.get(pattern.format("limit"), "")):
                remaining = whole_number(headers.get(pattern.format("remaining"), ""))
                is_rounded = pattern.startswith("anthropic") and quota != Quota.REQUESTS
                reset = seconds_until(headers.get(pattern.format("reset"), ""), headers)
                if quota != Quota.REQUESTS or (reset or 0) <= _LONGEST_RESET_SECONDS:
                    found[quota] = Reading(limit, remaining, 500 * is_rounded, reset)
    # Anthropic's `tokens` is a workspace's total, or else only repeats the stricter of the other two.
    split = [found[each].per_minute for each in (Quota.INPUT_TOKENS, Quota.OUTPUT_TOKENS) if each in found]
    if (total := found.get(Quota.TOTAL_TOKENS)) and total.per_minute in split:
        del found[Quota.TOTAL_TOKENS]
    return found
