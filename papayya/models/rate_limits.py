"""The rate limits that a program sets for itself."""

from typing import Annotated

from papayya import _runtime
from papayya._util.options import MustBe, check_value
from papayya.models._limits.limit_headers import Quota

_Rate = Annotated[float | None, MustBe("a number above 0", gt=0, allow_inf_nan=False)]


def set_rate_limit(
    model: str, *, requests_per_minute: float | None = None, tokens_per_minute: float | None = None
) -> None:
    """Limit how fast items call a model, across all the processes that make this call.

    papayya keeps to the limits in a provider's headers by itself. Use this to stay below those, or for a
    provider that sends none. Call it in the module that defines the agent. Calling it again replaces both
    limits, so a call with neither removes them.

    Example:
        ```python
        papayya.set_rate_limit("gemini-2.5-flash", requests_per_minute=1000, tokens_per_minute=1_000_000)
        ```

    Args:
        model: The model's name, as its requests give it.
        requests_per_minute: The most requests to send in a minute.
        tokens_per_minute: The most tokens to use in a minute. A request counts its input and its reply, or
            its reply limit if that is larger. For Claude the reply limit is ignored, as Anthropic does.

    Raises:
        ValueError: The name is empty, or a limit is not a positive number.
    """
    if not isinstance(model, str) or not model.strip():
        raise ValueError(f"set_rate_limit takes a model's name first, not {model!r}.")
    check_value("requests_per_minute", requests_per_minute, _Rate)
    check_value("tokens_per_minute", tokens_per_minute, _Rate)
    given = {Quota.OWN_REQUESTS: requests_per_minute, Quota.OWN_TOKENS: tokens_per_minute}
    _runtime.current().rate_limits[model] = {quota: limit for quota, limit in given.items() if limit}


def own_limits(model: str | None) -> dict[str, float]:
    """What `set_rate_limit` was given for this model, by quota. It may have been given `provider:model`."""
    limits = _runtime.current().rate_limits
    prefixed = (found for name, found in limits.items() if name.partition(":")[2] == model)
    return limits.get(model or "") or next(prefixed, {})
