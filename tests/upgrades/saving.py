"""Saves this version's ledgers, histories and public names in `releases/VERSION`, beside its app.py."""

import asyncio
import contextlib
import gzip
import importlib.metadata
import json
import os
import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path

from billing_provider import BillingProvider
from projects import Project
from provider import Provider, calls, chat, echo, play
from servers import Postgres, Temporal, postgres_programs, until
from surface import surface

RELEASES = Path(__file__).parent / "releases"
HOWS = ("completed", "degraded", "failed", "running", "caught", "quarantined", "cancelled", "sleeping")


def answer(request):
    asked = [message["content"] for message in request["messages"] if message["role"] == "user"][-1]
    return play(calls(("refund", {"order": 7})), echo)(request) if asked == "Refund" else chat()


def stored(client):
    """What must read the same in every later release."""
    kept = ("agent", "group_id", "item_id", "input", "output", "error", "outcome", "tokens", "cost_usd")
    steps = ("label", "result", "outcome_status", "cost_usd", "completed_at")
    found = {}
    for item in client.items.list():
        recorded = [[step[name] for name in steps] for step in client.items.steps(item["id"])]
        found[item["id"]] = [*(item[name] for name in kept), recorded]
    return json.loads(json.dumps(found, default=lambda value: ascii(getattr(value, "__dict__", value))))


def fill(project):
    """Leave an item in each state, and kill their worker."""
    client, worker = project.client, project.worker()
    project.python("app.py", "before")
    client.runs.wait(client.runs.create("batched", [{"input": "Hello"}], batch=True)["id"])
    asyncio.run(fire_a_schedule(client))
    until(lambda: [item["status"] for item in client.items.list(agent="part")].count("completed") == 2)
    capped = client.runs.create("support", [{"input": "Hello"}] * 3, name="capped", budget_cents_cap=0.03)
    client.runs.wait(capped["id"])
    for name in ("approved", "waiting"):
        client.items.wait(client.items.create("support", "Refund", item_id=name)["id"])
    project.handle(client.items.get("approved")["id"], lambda handle: handle.signal("approve"))
    project.wait_until("approved", status="completed")
    rows = [{"input": "running" if how == "cancelled" else how, "item_id": how} for how in HOWS]
    client.runs.create("job", rows, name="mixed")
    project.wait_for("waits running", 3)
    project.wait_for("waits quarantined")
    client.items.cancel("cancelled")
    client.items.quarantine("quarantined", "It looks odd.")
    for how, status in (("completed", "completed"), ("degraded", "completed"), ("failed", "failed")):
        project.wait_until(how, status=status)
    project.wait_until("sleeping", reason="sleeping until")
    finished = [item["id"] for item in client.items.list() if item["status"] in ("completed", "failed")]
    for id in finished:
        project.wait_for_close(id)
    until(lambda: project.pending_activities(client.items.get("running")["id"]))
    worker.crash()
    client.items.create("job", "queued", item_id="queued")


async def fire_a_schedule(client):
    schedule = client.schedules.create("part", "0 0 29 2 *", input="scheduled")
    await (await client.temporal()).get_schedule_handle(schedule["id"]).trigger()


async def histories(project):
    listed = (await project.client.temporal()).list_workflows()
    return {history.workflow_id: history.to_json_dict() async for history in listed.map_histories()}


def main(folder, scratch):
    def save(name, text):
        for path in (str(scratch), str(RELEASES.parents[2]), sys.base_prefix):  # Tracebacks have them.
            text = text.replace(path, "/somewhere")
        (folder / f"{name}.gz").write_bytes(gzip.compress(text.encode(), mtime=0))

    with contextlib.ExitStack() as stack:
        stack.callback((postgres := Postgres(postgres_programs())).remove)
        (provider := Provider()).respond = answer
        (webhook := Provider()).respond = lambda notification: {}
        (batches := BillingProvider()).brain = lambda turn: "Hello."
        os.environ.update(
            OPENAI_BASE_URL=provider.url,
            OPENAI_API_KEY="a-key-for-the-tests",
            BATCHES_URL=f"{batches.url}/v1",
            PAPAYYA_BATCH_POLL_SECONDS="1",
            PAPAYYA_WEBHOOK_URL=webhook.url,
            PAPAYYA_WEBHOOK_SECRET=f"whsec_{'a' * 32}",
        )
        for database, url in (("sqlite", None), ("postgres", postgres.new_database())):
            (scratch / database).mkdir()
            stack.callback((temporal := Temporal(scratch / database)).kill)
            stack.callback((project := Project(scratch / database, temporal, url)).close)
            shutil.copy(folder / "app.py", project.folder)
            fill(project)
            expected = stored(project.client)
            if url:
                dump = postgres.dump(url)
            else:
                dump = "\n".join(sqlite3.connect(project.folder / ".papayya/papayya.db").iterdump())
            names = ("state.json", "checkpoints/filed.json")
            files = {name: (project.folder / name).read_text() for name in names}
            save(f"{database}.sql", dump)
            save(f"{database}.json", json.dumps({"queue": project.queue, "items": expected, "files": files}))
        until(lambda: len(asyncio.run(histories(project))) >= len(expected))
        save("histories.json", json.dumps(asyncio.run(histories(project))))
    lines = (f"{json.dumps(name)}: {json.dumps(parameters)}" for name, parameters in surface().items())
    (folder / "surface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    release = RELEASES / importlib.metadata.version("papayya")
    if (release / "surface.json").exists() or not (release / "app.py").exists():
        sys.exit(f"{release} must hold only an app.py. A release that was saved is never saved again.")
    with tempfile.TemporaryDirectory() as temporary:
        main(release, Path(temporary))
