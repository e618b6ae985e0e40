"""Schedules under a payload codec, in a namespace that other teams use too."""

import asyncio
import base64
import dataclasses
import uuid

import pytest
from servers import until
from temporalio.api.common.v1 import Payload
from temporalio.client import Client, Schedule, ScheduleActionStartWorkflow, ScheduleSpec
from temporalio.converter import DataConverter, PayloadCodec, WithSerializationContext

import papayya
from papayya import _runtime
from papayya.durable.agent_spec import AgentSpec
from papayya.errors import SetupError
from papayya.worker import temporal_schedules
from papayya.worker.connections import Connections
from papayya.workflows.data_converter import adapted
from papayya.workflows.messages import SCHEDULE_WORKFLOW, ScheduleInput


@dataclasses.dataclass
class Keyed(PayloadCodec, WithSerializationContext):
    """Has a key for each workflow, and notes each payload that it lacks the key for."""

    team: str
    refused: list = dataclasses.field(default_factory=list)
    workflow: str = ""

    def with_context(self, context):
        return dataclasses.replace(self, workflow=context.workflow_id)

    @property
    def key(self):
        return f"{self.team}/{self.workflow}".encode()

    async def encode(self, payloads):
        metadata = {"encoding": b"binary/keyed", "key": self.key}
        return [Payload(metadata=metadata, data=base64.b64encode(p.SerializeToString())) for p in payloads]

    async def decode(self, payloads):
        return [self.open(each) if "key" in each.metadata else each for each in payloads]

    def open(self, payload):
        if payload.metadata["key"] != self.key:
            self.refused.append(payload)
            raise PermissionError("no such key")
        return Payload.FromString(base64.b64decode(payload.data))


@pytest.fixture
def store(temporal):
    """Stores a schedule with Temporal's own client. Each is deleted after the test."""
    made = []

    async def create(codec, input, memo):
        client = await Client.connect(
            temporal.address, data_converter=adapted(DataConverter(payload_codec=codec))
        )
        action = ScheduleActionStartWorkflow(SCHEDULE_WORKFLOW, input, id=input.schedule, task_queue="theirs")
        made.append(await client.create_schedule(input.schedule, Schedule(action, ScheduleSpec()), memo=memo))

    def store(codec, ledger, queue, **more):
        id = f"schedule-{uuid.uuid4()}"
        input = ScheduleInput(ledger=ledger, schedule=id, agent="job", cron="@daily", timezone="UTC")
        asyncio.run(
            create(codec, input, {"Ledger": ledger, "Queue": queue, "Agent": "job", "InCode": False, **more})
        )
        return id

    yield store
    for handle in made:
        asyncio.run(handle.delete())


def listed_by_temporal(connections):
    async def ids():
        return {each.id async for each in await (await connections.workflows()).temporal.list_schedules()}

    return connections.run(ids())


@pytest.mark.parametrize("codec", [None, Keyed("ours")], ids=["plain", "codec"])
def test_only_our_schedules_are_listed_or_decoded(project, monkeypatch, store, codec, caplog):
    project.set_env(monkeypatch)
    with _runtime.use(_runtime.Runtime()):
        papayya.configure(data_converter=DataConverter(payload_codec=codec))
        schedules, connections = papayya.Papayya().schedules, Connections.current()
        workflows = connections.run(connections.workflows())
        own = schedules.create("job", "30 1 1 1 *", timezone="Europe/Paris", input="first")["id"]
        from_earlier_release = store(None, workflows.ledger.id, project.queue)
        others = {
            store(Keyed("theirs"), "their ledger", "theirs"),
            store(None, workflows.ledger.id, "theirs"),
        }
        until(lambda: {own, from_earlier_release, *others} <= listed_by_temporal(connections))

        assert {each["id"] for each in schedules.list()} == {own, from_earlier_release}
        assert schedules.update(own, input="second")["input"] == "second"
        assert schedules.delete(own)["input"] == "second"
        assert not (codec and codec.refused)

        marked = {temporal_schedules._owner_key(workflows): True}
        lost = store(Keyed("a lost key"), workflows.ledger.id, project.queue, **marked)
        until(lambda: lost in listed_by_temporal(connections))
        with pytest.raises(SetupError, match=f"cannot decode the schedule '{lost}'.*papayya.configure"):
            schedules.list()
        job = AgentSpec(name="job", fn=print)
        connections.run(temporal_schedules.declare(workflows, [job]))  # So a worker still starts.
        assert f"cannot decode the schedule '{lost}'" in caplog.text
