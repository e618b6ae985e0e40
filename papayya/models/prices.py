"""Turns a reply's tokens into dollars."""

import functools
import math
import time

from papayya import _runtime
from papayya.models.reply_reader import Reply


def set_price(model: str, *, input: float, output: float, cached_input: float | None = None) -> None:
    """Set a model's price for this process, in place of the one in the bundled price list.

    Call it in the module that defines the agent, so that every process that runs the agent knows the price.

    Example:
        ```python
        papayya.set_price("my-local-model", input=0.10, output=0.40)
        ```

    Args:
        model: The model's name, as its responses give it.
        input: Dollars per million input tokens.
        output: Dollars per million output tokens.
        cached_input: Dollars per million input tokens that are read from the prompt cache. The default is
            `input`.

    Raises:
        ValueError: A price is negative or not finite.
    """
    price = _runtime.Price(input, output, input if cached_input is None else cached_input)
    if not all(math.isfinite(dollars) and dollars >= 0 for dollars in vars(price).values()):
        raise ValueError(f"Prices for {model!r} must be zero or more dollars per million tokens.")
    _runtime.current().prices[model] = price


def cost_of(reply: Reply) -> float | None:
    """The reply's cost in dollars, or `None` when its model has no price or it reports no usage."""
    if reply.model is None or reply.total_tokens is None:
        return None
    cached = reply.cache_read_tokens + reply.cache_write_tokens
    tokens_in = max((reply.prompt_tokens or 0) + reply.extra_input_tokens, cached)
    tokens_out = (reply.completion_tokens or 0) + reply.extra_output_tokens
    if own := _runtime.current().prices.get(reply.model):
        fresh = tokens_in - reply.cache_read_tokens
        input_cost = fresh * own.input + reply.cache_read_tokens * own.cached_input
        return (input_cost + tokens_out * own.output) / 1e6
    counts = tokens_in, tokens_out, reply.cache_read_tokens, reply.cache_write_tokens
    return _listed_cost(reply.model, *counts, minute=time.time() // 60)


@functools.lru_cache(maxsize=1024)
def _listed_cost(
    model: str, tokens_in: int, tokens_out: int, read: int, written: int, *, minute: float
) -> float | None:
    """The cost by the bundled price list.

    It is cached because a reply is priced twice, for its run's cap and for its record. `minute` expires the
    cache, since some prices depend on the time of day.
    """
    import genai_prices  # Its price list takes a fifth of a second to load.

    usage = genai_prices.Usage(
        input_tokens=tokens_in, output_tokens=tokens_out, cache_read_tokens=read, cache_write_tokens=written
    )
    # Gateways put the maker in front: "openai/gpt-4o", "models/gemini-2.5-flash".
    for name in dict.fromkeys([model, model.rpartition("/")[2]]):
        try:
            # The price list cannot tell from an embedding model's name that OpenAI makes it.
            maker = "openai" if name.startswith("text-embedding-") else None
            return float(genai_prices.calc_price(usage, name, provider_id=maker).total_price)
        except (LookupError, ValueError):
            continue
    return None
