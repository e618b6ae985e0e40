"""Where a run that has no item yet gets one. The turn loop knows nothing of Temporal, so it asks here."""

import importlib
from typing import Protocol

from papayya._ledger.rows.approval_rows import Ruling
from papayya.durable.agent_spec import AgentSpec
from papayya.durable.item import Item
from papayya.durable.types import DurableRunConfig
from papayya.models.interface import Model


class Hosting(Protocol):
    model: Model | None
    """It stands in for every agent's own."""

    def item(
        self, config: DurableRunConfig, agent: AgentSpec, identity: object, *, for_workers: bool
    ) -> Item:
        """An unopened item. With `for_workers`, its input is all that a worker needs to go on with it.

        Its id may be used again only with the same `identity`.
        """

    async def decide(self, id: str, ruling: Ruling) -> None:
        """Raises `PapayyaAPIError` if the ruling has no effect."""


overrides: list[Hosting] = []


def current() -> Hosting:
    if overrides:
        return overrides[-1]
    hosting: Hosting = importlib.import_module("papayya.client.temporal_item_source").OnTemporal()
    return hosting


def stand_in_model() -> Model | None:
    return overrides[-1].model if overrides else None
