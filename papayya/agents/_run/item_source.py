"""Where a run that has no item yet gets one. The turn loop knows nothing of Temporal, so it asks here."""

import importlib
from typing import Protocol

from papayya import _runtime
from papayya._ledger.rows.approval_rows import Ruling
from papayya.durable.agent_spec import AgentSpec
from papayya.durable.item import Item
from papayya.durable.types import DurableRunConfig


class ItemSource(Protocol):
    def item(
        self, config: DurableRunConfig, agent: AgentSpec, identity: object, *, for_workers: bool
    ) -> Item:
        """An unopened item. With `for_workers`, its input is all that a worker needs to go on with it.

        Its id may be used again only with the same `identity`.
        """

    async def decide(self, id: str, ruling: Ruling) -> None:
        """Raises `PapayyaAPIError` if the ruling has no effect."""


def current() -> ItemSource:
    """The runtime's item source. The default one is imported by name, as its package is above this one."""
    source: ItemSource = (
        _runtime.current().services.item_source
        or importlib.import_module("papayya.client.temporal_item_source").OnTemporal()
    )
    return source
