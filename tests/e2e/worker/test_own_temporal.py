"""Beside a team's own worker, and over TLS."""

import asyncio
import json
import ssl
import subprocess
from pathlib import Path

import pytest
from servers import free_port, until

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
    no_ledger = {"expect": 1, "PAPAYYA_DATABASE_URL": "mysql://db"}
    assert "not a SQLite or Postgres" in project.python(
        "app.py", project.temporal.address, "team-", **no_ledger
    )


TRACED = """
    import dataclasses, json
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from temporalio import activity, worker, workflow
    from temporalio.client import Client
    from temporalio.contrib.opentelemetry import TracingInterceptor
    from temporalio.contrib.pydantic import pydantic_data_converter
    from temporalio.plugin import SimplePlugin

    def trace_id():
        return str(trace.get_current_span().get_span_context().trace_id)

    @agent
    def in_thread(text: str):
        return step(trace_id)()

    @agent
    async def on_loop(text: str):
        assert not activity.in_activity()
        return trace_id()

    @workflow.defn(sandboxed=False)
    class Order:
        @workflow.run
        async def run(self, queue: str) -> list[str]:
            names = ("in_thread", "on_loop")
            return [await workflow.execute_child_workflow(name, "text", task_queue=queue) for name in names]

    class Audit(worker.Interceptor):
        def intercept_activity(self, next):
            did(activity.info().activity_type)
            return next

    async def main(way):
        from codec import Encryption

        trace.set_tracer_provider(TracerProvider())
        converter = dataclasses.replace(pydantic_data_converter, payload_codec=Encryption(bytes(32)))
        standard = SimplePlugin("standard", data_converter=converter, interceptors=[TracingInterceptor()])
        client = await Client.connect(os.environ.pop("TEMPORAL_ADDRESS"), plugins=[standard])
        queue = os.environ["PAPAYYA_TASK_QUEUE"]
        if way == "configure":
            papayya.configure(client=client, interceptors=[Audit()], database_url="sqlite:///own.db")
            await asyncio.to_thread(in_thread, "text")
        plugins = [papayya.WorkerPlugin([in_thread, on_loop])]
        audit = {"interceptors": [Audit()]} if way == "inherit" else {}
        async with worker.Worker(client, task_queue=ID, workflows=[Order], plugins=plugins, **audit):
            with trace.get_tracer("team").start_as_current_span("order"):
                found = await client.execute_workflow(Order.run, queue, id=ID, task_queue=ID)
                submitted = await papayya.Papayya().aio.items.create("on_loop", "text")
                found.append(await client.get_workflow_handle(submitted["id"]).result())
                found.append(await asyncio.to_thread(in_thread, "direct"))
                print(json.dumps([trace_id(), *found]))

    asyncio.run(main(sys.argv[1]))
"""


@pytest.mark.parametrize("way", ["inherit", "configure"])
def test_items_use_the_teams_client_and_interceptors_and_join_its_traces(project, way):
    source = (Path(__file__).parents[3] / "examples/typescript/encryption.py").read_text()
    (project.folder / "codec.py").write_text(source.partition("converter = ")[0])
    project.write(TRACED)
    parent, *inside = json.loads(project.python("app.py", way))
    assert parent != "0" and inside == [parent] * 4
    assert "trace_id" in project.effects
    assert not (project.folder / ".papayya/temporal").exists()
    assert (project.folder / "own.db").exists() == (way == "configure")


@pytest.fixture
def tls(tmp_path, temporal):
    """The settings for a proxy before Temporal, which demands a client's certificate."""

    def make(name, *options):
        command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={name}"]
        command += ["-keyout", f"{name}.key", "-out", f"{name}.pem", *options]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    make("ca", "-addext", "keyUsage=keyCertSign")  # Python 3.13 and later insist on it.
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


def test_commands_use_the_database_that_the_app_configures(make_project):
    project = make_project()
    project.write("""
        papayya.configure(database_url="sqlite:///own.db")

        @agent
        def divide(n: int):
            return n / len(os.environ["DIVISOR"])
    """)
    project.cli("run", "app.py", "6", "--run-id", "sums", expect=1, DIVISOR="")
    assert "PAPAYYA_CONFIG" in project.refusal("status", "sums")
    assert "ZeroDivisionError" in project.cli("triage", PAPAYYA_CONFIG="app").stdout
    assert "of divide: completed" in project.cli("replay", "sums", "--app", "app.py", DIVISOR="ab").stdout
    assert not (project.folder / ".papayya/papayya.db").exists()


def test_the_warnings_of_temporals_core_are_logged(project):
    project.write("""
        from papayya.workflows.item_workflow import ItemWorkflow

        def broken(self, *arguments):
            raise RuntimeError("a bug in the workflow")

        ItemWorkflow.__init__ = broken

        @agent
        def echo(text: str):
            return text
    """)
    worker = project.worker("--log-format", "json")
    project.client.items.create("echo", "Hello")
    line, *_ = until(lambda: [each for each in worker.output.splitlines() if "temporalio.core" in each])
    assert json.loads(line)["level"] == "WARNING" and "a bug in the workflow" in line
