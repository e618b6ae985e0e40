"""`papayya.configure`, and the check of a task queue's codec."""

import asyncio
from types import SimpleNamespace

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.client import Interceptor
from temporalio.converter import DataConverter, PayloadCodec

import papayya
from papayya import _runtime
from papayya._ledger.ledger import Ledger
from papayya._ledger.ownership import fleet
from papayya._settings import Settings
from papayya.errors import SetupError
from papayya.worker import codec_check
from papayya.worker.plugin import WorkerPlugin


@pytest.fixture
def runtime(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with _runtime.use(_runtime.Runtime()) as runtime:
        yield runtime


class Keys(PayloadCodec):
    """It encodes under the key `writes`, if there is one, and decodes under any of `reads`."""

    def __init__(self, writes, *reads):
        self.writes, self.reads = writes, (writes, *reads)

    async def encode(self, payloads):
        sealed = (Payload(metadata={"key": self.writes or b""}, data=p.SerializeToString()) for p in payloads)
        return list(sealed if self.writes else payloads)

    async def decode(self, payloads):
        assert all(each.metadata.get("key") in (None, *self.reads) for each in payloads)
        return [Payload.FromString(each.data) if "key" in each.metadata else each for each in payloads]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"client": "localhost:7233"}, "client takes a connected client, .* not a str"),
        ({"data_converter": Keys(b"1")}, r"takes `DataConverter\(payload_codec=...\)`, not a Keys"),
        ({"interceptors": Interceptor()}, "takes a list of instances"),
        ({"interceptors": [Interceptor]}, "not the class Interceptor"),
        ({"plugins": [Interceptor()]}, "Temporal's plugins"),
        ({"database_url": ""}, "is empty"),
    ],
)
def test_a_wrong_argument_is_refused(runtime, arguments, message):
    with pytest.raises(papayya.UserError, match=message):
        papayya.configure(**arguments)


def test_calls_add_up_and_reach_a_client_that_was_made_earlier(runtime, tmp_path, monkeypatch):
    monkeypatch.setenv("PAPAYYA_DATABASE_URL", "postgresql://elsewhere/db")
    earlier, converter = Settings.load(), DataConverter(payload_codec=Keys(b"1"))
    papayya.configure(data_converter=converter)
    papayya.configure(database_url="sqlite:///own.db")
    assert earlier.database_url == f"sqlite:///{tmp_path / 'own.db'}"
    assert runtime.temporal.data_converter is converter


def test_a_change_after_connecting_is_refused(runtime):
    papayya.configure(database_url="sqlite:///own.db")
    assert papayya.Papayya().runs.list() == []
    papayya.configure(database_url="sqlite:///own.db")
    with pytest.raises(papayya.UserError, match="already connected"):
        papayya.configure(data_converter=DataConverter(payload_codec=Keys(b"1")))


def test_a_key_can_be_rotated_and_a_codec_retired(tmp_path):
    ledger = Ledger.open(f"sqlite:///{tmp_path}/ledger.db")

    def start(codec):
        client = SimpleNamespace(namespace="default", data_converter=DataConverter(payload_codec=codec))
        asyncio.run(codec_check.check(client, ledger, "queue"))
        ledger.write(fleet.set_codec_sample, "queue", asyncio.run(codec_check.sample_of(client))).result()

    start(Keys(b"old"))
    with pytest.raises(SetupError, match="another codec or key"):
        start(Keys(b"new"))
    start(Keys(b"new", b"old"))
    start(Keys(b"new"))
    with pytest.raises(SetupError, match="this process has none"):
        start(None)
    start(Keys(None, b"new"))
    start(None)
    ledger.close()


def test_a_plugin_refuses_two_agents_with_one_name():
    with pytest.raises(papayya.UserError, match="Two agents are called 'job'"):
        WorkerPlugin([papayya.agent("job")(lambda n: n) for _ in range(2)])
