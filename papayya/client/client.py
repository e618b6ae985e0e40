"""The client."""

import concurrent.futures
import weakref
from typing import Any, Self

import temporalio.client

from papayya._settings import Settings
from papayya._util.threads import result_of
from papayya.client.item_factory import host_item
from papayya.client.resources.agents import Agents, AsyncAgents
from papayya.client.resources.items import AsyncItems, Items
from papayya.client.resources.runs import AsyncRuns, Runs
from papayya.client.resources.schedules import AsyncSchedules, Schedules
from papayya.client.resources.triage import AsyncTriage, Triage
from papayya.durable.item import Item
from papayya.durable.types import CheckpointStore, DurableRunConfig
from papayya.worker.connections import Connections


class AsyncResources:
    """The client's resources, with coroutines for methods."""

    def __init__(self, settings: Settings) -> None:
        self.items = AsyncItems(settings)
        self.runs = AsyncRuns(settings)
        self.triage = AsyncTriage(settings)
        self.agents = AsyncAgents(settings)
        self.schedules = AsyncSchedules(settings)


class Papayya:
    """Opens items in this process, submits them to workers, and reads them. It connects on first use.

    `base_url` is Temporal's address and `api_key` its API key. Both default to Temporal's own
    settings, and then to the embedded server. With a `store`, `item` runs without Temporal.
    """

    def __init__(
        self, api_key: str | None = None, base_url: str | None = None, *, store: CheckpointStore | None = None
    ) -> None:
        self._settings = Settings.load(address=base_url, api_key=api_key)
        self._store = store
        self._opened: weakref.WeakSet[Item] = weakref.WeakSet()
        self.items = Items(self._settings)
        self.runs = Runs(self._settings)
        self.triage = Triage(self._settings)
        self.agents = Agents(self._settings)
        self.schedules = Schedules(self._settings)
        self.aio = AsyncResources(self._settings)

    def item(
        self,
        agent: str,
        *,
        run_id: str | None = None,
        metadata: dict[str, Any] | None = None,
        item_id: str | None = None,
        parent_run_id: str | None = None,
        store: CheckpointStore | None = None,
        partition_key: str | None = None,
    ) -> Item:
        """A handle on a new item, or on the one with this `run_id`. This process runs its steps."""
        store = self._store if store is None else store
        config = DurableRunConfig(agent, run_id, metadata, store, item_id, partition_key, parent_run_id)
        item = host_item(config, project=Connections.of(self._settings))
        if store is None:
            self._opened.add(item)
        return item

    run = item

    async def temporal(self) -> temporalio.client.Client:
        """The Temporal client that this one wraps."""
        project = Connections.of(self._settings)
        return (await result_of(project.background.submit(project.workflows()))).temporal

    def close(self) -> None:
        """Detach the items that this client opened and that have not finished.

        Connections are shared by the whole process, and close when it exits.
        """
        attempts = [item._attempt for item in self._opened]
        for attempt in attempts:
            attempt.detach()
        concurrent.futures.wait(
            [attempt.released for attempt in attempts if attempt.ending and not attempt.calls]
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


Client = Papayya


def papayya(
    *, api_key: str | None = None, base_url: str | None = None, store: CheckpointStore | None = None
) -> Papayya:
    """A `Papayya` client."""
    return Papayya(api_key, base_url, store=store)


class RunResult(str):
    """A string with an item's id and status. Kept for annotations; nothing returns it."""

    output: str
    run_id: str
    status: str

    def __new__(cls, output: str, run_id: str, status: str) -> Self:
        result = super().__new__(cls, output)
        result.output, result.run_id, result.status = output, run_id, status
        return result

    def __reduce__(self) -> tuple[type[Self], tuple[str, str, str]]:
        return type(self), (self.output, self.run_id, self.status)
