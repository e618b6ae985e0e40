"""Works out what a reply cost, and the most that a request can cost."""

import contextlib
import functools
import math
import re
import time
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from papayya import _runtime
from papayya._fences import MAX_DOLLARS
from papayya._runtime import Price
from papayya.models import price_list
from papayya.models._protocols.fields import count, field
from papayya.models._protocols.readings import Reply, Request, Unbounded
from papayya.models._provider_names import resolve

BATCH = price_list.BATCH

_PROVIDERS_OWN_TOKENS = 1000
"""A margin for what a provider adds to a prompt, such as its instructions about tools."""
_VERSION = re.compile(r"[-@][0-9][0-9-]{2,}$")
_REASONS_BEYOND_LIMIT = re.compile(r"(^|/)grok-(?!.*non-reasoning)", re.I)
_ALWAYS_SEARCHES = re.compile(r"search|(^|/)sonar|:online$|(^|/)compound", re.I)


def set_price(
    model: str, *, input: float, output: float, cached_input: float | None = None, tier: str | None = None
) -> None:
    """Set a model's price for this process, in place of the one in the bundled price list.

    Call it in the module that defines the agent, so that every process that runs the agent knows the price.

    Example:
        ```python
        papayya.set_price("my-local-model", input=0.10, output=0.40)
        ```

    Args:
        model: The model's name, as its requests or its responses give it, or as `provider:model`.
        input: Dollars per million input tokens.
        output: Dollars per million output tokens.
        cached_input: Dollars per million input tokens that are read from the prompt cache. The default is
            `input`.
        tier: The service tier that the price is for, such as `"priority"`. By default it is for every tier
            that has no price of its own from this function, and the tier `"batch"` costs half of it.

    Raises:
        ValueError: A price is negative or not finite.
    """
    price = Price(input, output, input if cached_input is None else cached_input)
    if not all(math.isfinite(dollars) and dollars >= 0 for dollars in vars(price).values()):
        raise ValueError(f"Prices for {model!r} must be zero or more dollars per million tokens.")
    names = {model}
    with contextlib.suppress(ValueError):  # Requests and responses leave out the provider's name.
        names.add(resolve(model)[1])
    for name in names:
        _runtime.current().prices.setdefault(name, {})[_tier(tier)] = price


def cost_of(reply: Reply, prices: Mapping[str, Mapping[str | None, Price]] | None = None) -> float | None:
    """The reply's cost in dollars, or `None` if it reports no usage, or if something it used has no price.

    `prices` takes the place of what this process has given to `set_price`.
    """
    if reply.total_tokens is None or _has_garbled_count(reply.usage):
        return None
    names, tier = [name for name in (reply.model, reply.asked_model) if name], _tier(reply.tier)
    prices = _runtime.current().prices if prices is None else prices
    for own in (prices.get(name, {}) for name in names):
        if price := _own_price(own, tier):
            cached = reply.cache_read_tokens
            input_cost = (reply.input_tokens - cached) * price.input + cached * price.cached_input
            return (input_cost + reply.output_tokens * price.output) / 1e6
    if (reported := _reported_cost(reply)) is not None:
        return reported
    listing = next(filter(None, (price_list.find(name, reply.endpoint) for name in names)), None)
    return listing.cost(listing.units(reply), tier) if listing else None


def _has_garbled_count(usage: Mapping[str, Any]) -> bool:
    """Whether a number of tokens is given, but is no count. Taking it for zero would understate the cost."""
    names = (name for name in usage if str(name).endswith(("_tokens", "TokenCount")))
    return any(usage[name] is not None and count(usage, name) is None for name in names)


def _own_price(own: Mapping[str | None, Price], tier: str | None) -> Price | None:
    if tier == BATCH and tier not in own and None in own:
        return Price(*(dollars * price_list.BATCH_SHARE for dollars in vars(own[None]).values()))
    return own.get(tier) or own.get(None)


def has_price(model: str) -> bool:
    return cost_of(Reply(model=model, total_tokens=0)) is not None


def missing_price(reply: Reply) -> str | None:
    """Name what an unpriced reply needs a price for. It is `None` if the reply has no usage to price."""
    model = reply.model or reply.asked_model
    if reply.total_tokens is None or model is None:
        return None
    if _tier(reply.tier) is not None:
        return f"{model} on the {reply.tier} tier"
    return f"{model} with {', '.join(reply.tool_uses)}" if reply.tool_uses and has_price(model) else model


def _reported_cost(reply: Reply) -> float | None:
    """The cost that OpenRouter and xAI state in each reply. It covers whatever they charged for."""
    usage, host = reply.usage, urlsplit(reply.endpoint or "").hostname or ""
    if host.endswith("openrouter.ai"):
        upstream = field(usage, "cost_details", "upstream_inference_cost") if usage.get("is_byok") else 0
        parts, per_dollar = [usage.get("cost"), upstream], 1
    else:
        parts, per_dollar = [usage.get("cost_in_usd_ticks")], 10**10
    amounts = [
        part for part in parts if isinstance(part, int | float) and 0 <= part < MAX_DOLLARS * per_dollar
    ]
    return sum(amounts) / per_dollar if len(amounts) == len(parts) else None


def _tier(name: str | None) -> str | None:
    """The tier's name in lower case, or `None` for the standard tier."""
    name = name and name.lower()
    return None if name in price_list.STANDARD_TIERS else name


class Ceiling(NamedTuple):
    """The most that a request can cost, or the reason that nobody can know."""

    dollars: float | None = None
    unbounded: str | None = None


def cost_ceiling(request: Request) -> Ceiling:
    """The most that the provider can bill for this request."""
    model = request.model or ""
    reasons = {
        Unbounded.NO_LIMIT: request.reply_limit is None,
        Unbounded.MEDIA: any(message.has_media for message in request.messages),
        Unbounded.REASONING: _REASONS_BEYOND_LIMIT.search(model),
        Unbounded.HOSTED_TOOL: _ALWAYS_SEARCHES.search(model),
    }
    if why := request.unbounded or next((reason for reason, applies in reasons.items() if applies), None):
        return Ceiling(unbounded=why)
    # No token is shorter than a byte. Rounding up lets requests of about one size share a cached price.
    tokens_in = math.ceil(request.size / 100) * 100 + (0 if request.is_embedding else _PROVIDERS_OWN_TOKENS)
    tokens_out, set_prices = request.reply_limit or 0, _runtime.current().prices

    def costs_at(own: Mapping[str | None, Price]) -> list[float]:
        applicable = filter(None, [_own_price(own, BATCH)]) if request.tier == BATCH else own.values()
        return [(tokens_in * max(p.input, p.cached_input) + tokens_out * p.output) / 1e6 for p in applicable]

    costs = costs_at(own := set_prices.get(model, {}))
    if None not in own:
        minute = time.time() // 60  # Some prices depend on the time of day.
        listed = _listed_ceiling(model, request.endpoint, request.tier, tokens_in, tokens_out, minute)
        costs = [] if listed is None and _tier(request.tier) not in own else [*costs, listed or 0]
    if costs:  # The reply may name a dated version of the model, whose own price then applies.
        versions = [name for name in list(set_prices) if _VERSION.sub("", name) == model]
        costs += [cost for name in versions for cost in costs_at(set_prices[name])]
    return Ceiling(max(costs)) if costs else Ceiling(unbounded=Unbounded.UNPRICED)


@functools.lru_cache(maxsize=4096)
def _listed_ceiling(
    model: str, endpoint: str | None, tier: str | None, tokens_in: int, tokens_out: int, minute: float
) -> float | None:
    if (listing := price_list.find(model, endpoint)) is None:
        return None
    plain = {"input_tokens": tokens_in, "output_tokens": tokens_out}
    if listing.cost(plain, _tier(tier)) is None:
        return None
    # A provider may fall back to its standard tier. If OpenAI is told no tier, a project's setting decides.
    is_left_open = tier in (None, "auto") and listing.provider.id == "openai"
    tiers = {BATCH} if tier == BATCH else {None, _tier(tier), *(("priority", "fast") if is_left_open else ())}
    written = {**plain, "cache_write_tokens": tokens_in}
    uses = plain, written, {**written, "cache_write_1h_tokens": tokens_in}
    return max(listing.cost(units, each) or 0 for each in tiers for units in uses)
