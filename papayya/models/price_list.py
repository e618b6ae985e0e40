"""Looks up models in the price list that the genai-prices package bundles."""

import contextlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from papayya.models._protocols.fields import MAX_COUNT
from papayya.models._protocols.readings import Reply

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

STANDARD_TIERS = (None, "default", "standard", "auto", "on_demand", "unspecified")
BATCH = "batch"
BATCH_SHARE = 0.5
_HALF_PRICE_BATCHES = ("openai", "anthropic", "azure")
"""These charge half for every batch, although the list lacks that price for some of their models."""

_EXTRACTORS = {
    "openai": ("openai", "chat"),
    "dict-openai": ("openai", "chat"),
    "openai-responses": ("openai", "responses"),
    "anthropic": ("anthropic", "default"),
    "dict-anthropic": ("anthropic", "default"),
    "gemini": ("google", "default"),
}
"""For each shape of reply, the provider that defined it, and the price list's name for that shape."""


@dataclass(frozen=True)
class Listing:
    """A model, as one provider sells it."""

    provider: "Provider"
    model: "ModelInfo"

    def cost(self, units: dict[str, Any], tier: str | None) -> float | None:
        """The cost in dollars, or `None` if the list lacks the tier's prices, or those of a hosted tool."""
        import genai_prices

        context = {"service_tier": "default" if tier in STANDARD_TIERS else str(tier)}
        if tier not in STANDARD_TIERS:
            context |= {"processing": "batch"} if tier == BATCH else {"speed": str(tier)}
            # The list would silently give its standard prices. It has no tiers for a model that is resold.
            is_own = any(self.model is each for each in self.provider.models)
            variants = self.model.price_variants or () if is_own else ()
            if not any(variant.when.items() <= context.items() for variant in variants):
                is_half = tier == BATCH and self.provider.id in _HALF_PRICE_BATCHES
                standard = self.cost(units, None) if is_half else None
                return None if standard is None else standard * BATCH_SHARE
        tools = {unit for unit in units if not unit.endswith(("_tokens", "_seconds"))}
        try:
            usage = genai_prices.Usage(**{u: n for u, n in units.items() if u != "image_generations"})
            found = self.model.calc_price(usage, self.provider, price_context=context)
        except ValueError:  # The counts contradict each other.
            return None
        has_prices = all(getattr(found.model_price, f"{unit}_kcount", None) is not None for unit in tools)
        return float(found.total_price) if has_prices else None

    def units(self, reply: Reply) -> dict[str, Any]:
        """Everything that the reply used, by the list's names for the units."""
        units: dict[str, Any] = {}
        maker, flavour = _EXTRACTORS.get(reply.shape, ("openai", "chat"))
        own = [flavour, "default"] if flavour == "chat" else ["anthropic"] if maker == "anthropic" else []
        body = {"usage": reply.usage, "usageMetadata": reply.usage}
        for provider, name in [*((self.provider, name) for name in own), (_provider(maker, None), flavour)]:
            with contextlib.suppress(ValueError):
                if provider is not None and reply.usage:
                    extracted = vars(provider.extract_usage(body, api_flavor=name)[1])
                    units = {unit: n for unit, n in extracted.items() if n is not None and n < MAX_COUNT}
                    break
        counted = {
            "input_tokens": reply.input_tokens,
            "output_tokens": reply.output_tokens,
            "cache_read_tokens": reply.cache_read_tokens,
            "cache_write_tokens": reply.cache_write_tokens,
            **reply.tool_uses,
        }
        units |= {unit: max(count, units.get(unit, 0)) for unit, count in counted.items()}
        return {unit: count for unit, count in units.items() if count or unit.endswith("_tokens")}


def find(model: str, endpoint: str | None) -> Listing | None:
    """The model as the provider at this URL sells it. At an unknown address, it is as its maker sells it."""
    seller = _provider(None, endpoint) if endpoint else None
    # Gateways put the maker in front: "openai/gpt-6-luna", "models/gemini-2.5-flash".
    for name in dict.fromkeys([model, model.rpartition("/")[2]]):
        # The list cannot tell from an embedding model's name that OpenAI makes it.
        maker = "openai" if name.startswith("text-embedding-") else None
        with contextlib.suppress(LookupError):
            return Listing(*_snapshot().find_provider_model(name, seller, maker, None))
    return None


def context_window(model: str) -> int | None:
    """The most tokens that the model can be sent, if the list says."""
    listing = find(model, None)
    return listing.model.context_window if listing else None


def _provider(id: str | None, endpoint: str | None) -> "Provider | None":
    try:
        found: Provider = _snapshot().find_provider(None, id, endpoint)
    except LookupError:
        return None
    return found


def _snapshot() -> Any:
    from genai_prices import data_snapshot  # Its price list takes a fifth of a second to load.

    return data_snapshot.get_snapshot()
