"""Where a run that is not inside an item gets its item. It keeps this package independent of Temporal."""

import importlib
from collections.abc import Sequence
from typing import Protocol

from papayya import _runtime
from papayya._ledger.rows.approval_rows import StateRuling
from papayya.durable.agent_spec import AgentSpec
from papayya.durable.item import Item
from papayya.durable.types import DurableRunConfig


class ItemSource(Protocol):
    """The client implements it on Temporal, and `testing.offline` implements it in memory."""

    def item(
        self,
        config: DurableRunConfig,
        agent: AgentSpec,
        identity: object,
        *,
        for_workers: bool,
        resuming: Sequence[str],
    ) -> Item:
        """Return an item that is not yet open.

        Args:
            config: The item's ids and input.
            agent: The agent whose run the item is.
            identity: The item's id may be used again only with an equal identity.
            for_workers: Whether a worker could continue the run from the item's input alone.
            resuming: The ids of the calls that the resumed `RunState` waits on.
        """

    async def decide(self, id: str, ruling: StateRuling) -> None:
        """Approve or reject one of the item's calls. Raises `PapayyaAPIError` if that has no effect."""


def current() -> ItemSource:
    """Return the runtime's item source. The default is imported by name, as its package is above this one."""
    source: ItemSource | None = _runtime.current().services.item_source
    return source or importlib.import_module("papayya.client.temporal_item_source").OnTemporal()
