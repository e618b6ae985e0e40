"""Gives an `Agent`'s run its item, on Temporal."""

from collections.abc import Sequence

from papayya._control import operator_actions
from papayya._ledger.commands.decisions import Decision
from papayya._ledger.rows.approval_rows import StateRuling
from papayya.client.item_factory import host_item
from papayya.durable._steps.waiter import Waiter
from papayya.durable.agent_spec import AgentSpec, CallStyle
from papayya.durable.item import Item
from papayya.durable.types import DurableRunConfig
from papayya.worker.connections import Connections


class OnTemporal:
    """The `ItemSource` that an `Agent` uses, unless a test has replaced it."""

    def __init__(self) -> None:
        self._connections = Connections.current()

    def item(
        self,
        config: DurableRunConfig,
        agent: AgentSpec,
        identity: object,
        *,
        for_workers: bool,
        resuming: Sequence[str] = (),
    ) -> Item:
        style: CallStyle | None = "element" if for_workers else None
        return host_item(
            config, self._connections, agent=agent, call_style=style, identity=identity, resuming=resuming
        )

    async def decide(self, id: str, ruling: StateRuling) -> None:
        async def send() -> None:
            decision = Decision("approve" if ruling.approve else "reject", by=ruling.by, ruling=ruling)
            await operator_actions.apply_decision(await self._connections.workflows(), id, decision)

        await self._connections.call(send(), Waiter(is_async=True))
