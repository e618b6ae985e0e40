"""A company's payload codec: what Temporal's store may hold, and what a process without the codec does."""

import asyncio
import json
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
from provider import calls, echo, play
from servers import until
from temporalio.client import Client

from papayya import _runtime

EXAMPLE = Path(__file__).parents[3] / "examples/typescript"
KEY, SECRET = "ab" * 32, "marker7f3a"

SUPPORT = f"""
    import encryption

    @tool
    def find_order(note: str) -> str:
        "Look an order up."
        raise LookupError(f"no order for {{note}}")

    @tool(needs_approval=True)
    def refund(note: str) -> str:
        "Pay an order back."
        return f"refunded {{note}}"

    class Support(Agent):
        name, model, tools, memory = "support", "gpt-4o-mini", [find_order, refund], "auto"

    @agent
    def crash(text: str):
        @step(retries=1)
        def fail(text):
            raise ValueError(text)
        fail(text)

    if __name__ == "__main__":
        text, client = "I am {SECRET}", papayya.Papayya()
        session = papayya.SQLiteSession("chat", user_id="user-1")
        run = Support().run_sync(text, session=session, run_id=ID)

        async def approve():
            handle = (await client.temporal()).get_workflow_handle(ID)
            await handle.signal("approve", {{"arguments": {{"note": f"edited {{text}}"}}, "by": text}})

        asyncio.run(approve())
        print(Support().run_sync(run.to_state(), session=session).output)
        try:
            crash(text)
        except ValueError:
            print("crashed")
        client.schedules.create("crash", "0 0 1 1 *", input=text)
"""


@pytest.fixture
def sealed(make_project, monkeypatch):
    def make(temporal):
        monkeypatch.setenv("PAYLOAD_KEY", KEY)
        project = make_project(temporal)
        for name in ("encryption.py", "app.py"):
            shutil.copy(EXAMPLE / name, project.folder)
        return project

    return make


def example_converter():
    with _runtime.use(_runtime.Runtime()):
        return runpy.run_path(EXAMPLE / "encryption.py")["converter"]


def stored_by(temporal):
    return b"".join(file.read_bytes() for file in temporal.folder.glob("temporal.db*"))


def test_no_text_is_readable_in_temporals_store_and_commands_need_the_codec(sealed, own_temporal, model):
    project, note = sealed(own_temporal), {"note": SECRET}
    model.respond = play(calls(("find_order", note)), calls(("refund", note)), echo)
    project.write(SUPPORT)
    printed = project.python()
    assert f"no order for {SECRET}" in printed and f"refunded edited I am {SECRET}" in printed
    assert "crashed" in printed
    stored = stored_by(own_temporal)
    assert all(
        each.encode() in stored for each in (project.id, "find_order", "PapayyaStatus", "Encoded failure")
    )
    assert SECRET.encode() not in stored

    assert "this process has none. Give papayya.configure" in project.refusal("schedules", "list")
    configured = {"PAPAYYA_CONFIG": "encryption"}
    assert "has another codec or key" in project.refusal(
        "schedules", "list", **configured, PAYLOAD_KEY="cd" * 32
    )
    assert "0 0 1 1 *" in project.cli("schedules", "list", **configured).stdout
    assert "PAPAYYA_CONFIG cannot be loaded" in project.refusal("status", project.id, PAPAYYA_CONFIG="no.py")


def test_a_worker_without_the_codec_says_so_and_leaves_the_signal_for_one_that_has_it(sealed, temporal):
    project = sealed(temporal)
    shutil.move(project.folder / "app.py", project.folder / "sealed.py")
    project.write((project.folder / "sealed.py").read_text().replace("import encryption", "pass"))
    worker = project.worker()
    id = project.client.items.create("refund", {"customer": "c", "order": 1, "dollars": 2})["id"]
    project.wait_until(id, status="paused")

    async def answer():
        client = await Client.connect(temporal.address, data_converter=example_converter())
        await client.get_workflow_handle(id).signal("approve", {"by": "approver"})
        await client.get_workflow_handle(id).signal(
            "event", {"name": "returned", "data": {"condition": "new"}}
        )

    asyncio.run(answer())
    until(lambda: "'binary/encrypted', because it lacks the payload codec" in worker.output)
    project.write("import sealed; sealed.refund({})", "caller.py")
    assert "the workers of the task queue" in project.python("caller.py", expect=1)
    worker.crash()
    project.worker(PAPAYYA_CONFIG="encryption.py")
    assert project.wait_until(id, status="completed")["output"]["condition"] == "new"


@pytest.mark.soak_only
def test_the_typescript_example(sealed, own_temporal):
    project = sealed(own_temporal)
    for file in (*EXAMPLE.glob("*.ts"), EXAMPLE / "package.json"):
        shutil.copy(file, project.folder)
    project.worker()
    options = {"cwd": project.folder, "env": project.env(), "capture_output": True, "text": True}
    for command in (["npm", "install", "--no-audit", "--no-fund"], ["npm", "start"]):
        ended = subprocess.run(command, timeout=200, **options)
        assert ended.returncode == 0, ended.stdout + ended.stderr
    result = json.loads(ended.stdout.partition("Result ")[2])
    assert result == {"customer": "customer@example.com", "refunded": 240, "condition": "dented"}
    stored = stored_by(own_temporal)
    assert b"pay_back" in stored and b"@example.com" not in stored and b"dented" not in stored
