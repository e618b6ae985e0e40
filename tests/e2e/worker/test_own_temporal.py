"""Beside a team's own worker, and over TLS."""

import asyncio
import json
import ssl
import subprocess

import pytest
from servers import free_port

from papayya._util.threads import BackgroundLoop

TEAM = """
    from temporalio import workflow
    from temporalio.client import Client
    from temporalio.exceptions import ChildWorkflowError
    from temporalio.worker import Worker

    @agent
    def double(n: int):
        return step(lambda: 100 // n * 2, label="double", retries=0)()

    @workflow.defn
    class Order:
        @workflow.run
        async def run(self, queue: str, n: int) -> str:
            try:
                return f"got {await workflow.execute_child_workflow('double', n, task_queue=queue)}"
            except ChildWorkflowError as error:
                return str(error.cause)

    async def main():
        client, queue = await Client.connect(sys.argv[1]), os.environ["PAPAYYA_TASK_QUEUE"]
        own, plugin = sys.argv[2] + queue, papayya.WorkerPlugin([double])
        async with Worker(client, task_queue=own, workflows=[Order], plugins=[plugin]):
            for n in (5, 0):
                print(await client.execute_workflow(Order.run, args=[queue, n], id=ID, task_queue=own))

    if __name__ == "__main__":
        asyncio.run(main())
"""


def test_a_teams_worker_hosts_items_and_calls_them_as_children(project):
    project.write(TEAM)
    printed = project.python("app.py", project.temporal.address, "team-")
    assert "got 40\n" in printed and "ZeroDivisionError" in printed
    assert sorted(item["status"] for item in project.client.items.list()) == ["completed", "failed"]
    assert "Give your worker another" in project.python("app.py", project.temporal.address, "", expect=1)
    elsewhere = project.python("app.py", project.temporal.address, "team-", expect=1, TEMPORAL_NAMESPACE="x")
    assert "Set TEMPORAL_NAMESPACE=default" in elsewhere


@pytest.fixture
def tls(tmp_path, temporal):
    """The settings for a proxy before Temporal, which demands a client's certificate."""

    def make(name, *options):
        command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={name}"]
        command += ["-keyout", f"{name}.key", "-out", f"{name}.pem", *options]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    make("ca")
    leaf = ["-addext", "basicConstraints=CA:FALSE", "-addext", "subjectAltName=DNS:temporal.test"]
    make("leaf", "-CA", "ca.pem", "-CAkey", "ca.key", *leaf)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tmp_path / "ca.pem")
    context.load_cert_chain(tmp_path / "leaf.pem", tmp_path / "leaf.key")
    context.verify_mode = ssl.CERT_REQUIRED
    context.set_alpn_protocols(["h2"])

    async def copy(reader, writer):
        try:
            while data := await reader.read(65536):
                writer.write(data)
        finally:
            writer.close()

    async def relay(reader, writer):
        back, forth = await asyncio.open_connection(*temporal.address.split(":"))
        await asyncio.gather(copy(reader, forth), copy(back, writer), return_exceptions=True)

    loop, port = BackgroundLoop("tls-proxy"), free_port()
    server = loop.submit(asyncio.start_server(relay, "127.0.0.1", port, ssl=context)).result()
    yield {
        "TEMPORAL_ADDRESS": f"127.0.0.1:{port}",
        "TEMPORAL_API_KEY": "a-key-for-temporal-cloud",
        "TEMPORAL_TLS_SERVER_NAME": "temporal.test",
        "TEMPORAL_TLS_SERVER_CA_CERT_PATH": str(tmp_path / "ca.pem"),
        "TEMPORAL_TLS_CLIENT_CERT_PATH": str(tmp_path / "leaf.pem"),
        "TEMPORAL_TLS_CLIENT_KEY_PATH": str(tmp_path / "leaf.key"),
    }
    server.get_loop().call_soon_threadsafe(server.close)


def test_temporals_own_tls_settings_apply(project, tls):
    project.write("@agent\ndef double(n: int): return step(lambda: n * 2, label='double')()")
    assert json.loads(project.cli("run", "app.py", "21", **tls).stdout) == 42
    refusal = project.refusal("run", "app.py", "21", **{**tls, "TEMPORAL_TLS_SERVER_NAME": "other.test"})
    assert "certificate" in refusal.lower() and tls["TEMPORAL_API_KEY"] not in refusal
