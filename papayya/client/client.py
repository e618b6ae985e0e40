"""`Papayya`, the client that users make."""

import concurrent.futures
import weakref
from typing import Any, Self

import temporalio.client

from papayya._settings import Settings
from papayya._util.threads import result_of
from papayya.client._erasure.eraser import AsyncEraser, Eraser
from papayya.client.item_factory import host_item
from papayya.client.resources.agents import Agents, AsyncAgents
from papayya.client.resources.items import AsyncItems, Items
from papayya.client.resources.runs import AsyncRuns, Runs
from papayya.client.resources.schedules import AsyncSchedules, Schedules
from papayya.client.resources.triage import AsyncTriage, Triage
from papayya.durable.item import Item
from papayya.durable.types import CheckpointStore, DurableRunConfig
from papayya.worker.connections import Connections


class AsyncResources(AsyncEraser):
    """`client.aio`: the client's resources and `erase`, with coroutines and async iterators for methods."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.items = AsyncItems(settings)
        self.runs = AsyncRuns(settings)
        self.triage = AsyncTriage(settings)
        self.agents = AsyncAgents(settings)
        self.schedules = AsyncSchedules(settings)


class Papayya(Eraser):
    """The client. It submits work to workers, reads its results, and opens items in this process.

    It connects on first use. Its resources `items`, `runs`, `triage`, `agents` and `schedules` have methods
    that block. The same resources under `aio` have coroutines, and so does `aio.erase`.

    Args:
        api_key: Temporal's API key. It defaults to Temporal's own settings.
        base_url: Temporal's address. It defaults to Temporal's own settings, and then to the embedded server.
        store: A checkpoint store, on which `item` then runs without Temporal.

    Example:
        client = papayya.Papayya()
        item = client.items.create("summarise", "Some text")
        print(client.items.wait(item["id"])["output"])
    """

    def __init__(
        self, api_key: str | None = None, base_url: str | None = None, *, store: CheckpointStore | None = None
    ) -> None:
        self._settings = Settings.load(address=base_url, api_key=api_key)
        super().__init__(self._settings)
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
        """Open an item whose steps this process runs. Nothing is stored until its first step.

        Args:
            agent: The name to record the item under. No agent need be declared with that name.
            run_id: The item's id. If an item has this id, it is continued. The default is a new UUID.
            metadata: Values of your own, which are kept in the item's record.
            item_id: Your own key for the item, such as a ticket's number. It need not be unique.
            parent_run_id: The id of the item's parent. It defaults to that of the active item or its run.
            store: A checkpoint store to run on without Temporal. It defaults to the client's.
            partition_key: The tenant that the item belongs to.

        Example:
            item = client.item("enrich", run_id="acme")
            item.complete(item.step("fetch", fetch)("acme.com"))
        """
        store = self._store if store is None else store
        config = DurableRunConfig(agent, run_id, metadata, store, item_id, partition_key, parent_run_id)
        item = host_item(config, Connections.of(self._settings))
        if store is None:
            self._opened.add(item)
        return item

    run = item
    """Another name for `item`."""

    async def temporal(self) -> temporalio.client.Client:
        """Return the Temporal client that this one wraps, connecting first if need be."""
        connections = Connections.of(self._settings)
        return (await result_of(connections.background.submit(connections.workflows()))).temporal

    def close(self) -> None:
        """Detach the items that this client opened and that have not finished.

        Connections are shared by the whole process, and close when it exits.
        """
        attempts = [item._attempt for item in self._opened]
        for attempt in attempts:
            attempt.detach()
        idle = (each for each in attempts if each.ending and not each.has_open_calls)
        concurrent.futures.wait([each.released for each in idle])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


Client = Papayya


def papayya(
    *, api_key: str | None = None, base_url: str | None = None, store: CheckpointStore | None = None
) -> Papayya:
    """Make a `Papayya` client. The arguments are that class's."""
    return Papayya(api_key, base_url, store=store)


class RunResult(str):
    """A string that also has an item's id and status. Nothing returns one, but annotations may name it."""

    output: str
    """The string itself."""
    run_id: str
    """The item's id."""
    status: str
    """The item's status."""

    def __new__(cls, output: str, run_id: str, status: str) -> Self:
        result = super().__new__(cls, output)
        result.output, result.run_id, result.status = output, run_id, status
        return result

    def __reduce__(self) -> tuple[type[Self], tuple[str, str, str]]:
        return type(self), (self.output, self.run_id, self.status)
