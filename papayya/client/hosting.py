"""Gives an `Agent`'s run its item, on Temporal."""

from papayya.activities import steering
from papayya.client.opening import host_item
from papayya.db.approvals import Ruling
from papayya.durable.agents import AgentSpec, CallStyle
from papayya.durable.item import Item
from papayya.durable.types import DurableRunConfig
from papayya.durable.waiting import Waiter
from papayya.settings import Settings
from papayya.worker.project import Project


class OnTemporal:
    model = None

    def __init__(self) -> None:
        self._project = Project.of(Settings.load())

    def item(
        self, config: DurableRunConfig, agent: AgentSpec, identity: object, *, for_workers: bool
    ) -> Item:
        style: CallStyle | None = "element" if for_workers else None
        return host_item(config, project=self._project, agent=agent, call_style=style, identity=identity)

    async def decide(self, id: str, ruling: Ruling) -> None:
        async def send() -> None:
            action = "approve" if ruling.approve else "reject"
            await steering.decide(await self._project.site(), id, action, ruling=ruling)

        await self._project.call(send(), Waiter(is_async=True))
