"""What each release wrote still opens, and what it offered is still there."""

import asyncio
import contextlib
import gzip
import json
import shutil
import sqlite3

import pytest
import surface
from saving import RELEASES, answer, stored
from servers import until
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner

from papayya.workflows.batch_workflow import BatchWorkflow
from papayya.workflows.data_converter import DATA_CONVERTER
from papayya.workflows.fence_interceptor import FenceInterceptor
from papayya.workflows.item_workflow import ItemWorkflow
from papayya.workflows.notification_workflow import NotificationWorkflow
from papayya.workflows.run_workflow import RunWorkflow, ScheduleWorkflow
from papayya.workflows.signal_menu import MenuInterceptor

each_release = pytest.mark.parametrize("release", sorted(RELEASES.glob("[0-9]*")), ids=lambda path: path.name)


def read(release, name):
    return gzip.decompress((release / f"{name}.gz").read_bytes()).decode()


@each_release
def test_its_workflows_replay(release):
    histories = json.loads(read(release, "histories.json"))
    last_events = {history["events"][-1]["eventType"] for history in histories.values()}
    assert {"EVENT_TYPE_WORKFLOW_EXECUTION_COMPLETED", "EVENT_TYPE_TIMER_STARTED"} <= last_events

    async def replay():
        replayer = Replayer(
            workflows=[ItemWorkflow, RunWorkflow, ScheduleWorkflow, BatchWorkflow, NotificationWorkflow],
            interceptors=[FenceInterceptor(), MenuInterceptor()],
            workflow_runner=UnsandboxedWorkflowRunner(),
            build_id="papayya",
            data_converter=DATA_CONVERTER,
        )
        for id, history in histories.items():
            await replayer.replay_workflow(WorkflowHistory.from_json(id, history))

    asyncio.run(replay())


# `make test` runs this on SQLite from an installed wheel, in tests/e2e/test_package.py.
@pytest.mark.parametrize(
    "database_url", ["postgres", pytest.param("sqlite", marks=pytest.mark.soak_only)], indirect=True
)
@each_release
def test_its_ledger_opens_whole_and_its_items_go_on(
    release, make_project, own_temporal, database_url, model, request
):
    project, database = make_project(own_temporal, database_url), "postgres" if database_url else "sqlite"
    saved, model.respond = json.loads(read(release, f"{database}.json")), answer
    project.settings["PAPAYYA_TASK_QUEUE"] = saved["queue"]
    for name in (".papayya", "checkpoints"):
        (project.folder / name).mkdir()
    for name, text in saved["files"].items():
        (project.folder / name).write_text(text)
    if database_url:
        request.getfixturevalue("postgres").load(database_url, read(release, "postgres.sql"))
    else:
        with contextlib.closing(sqlite3.connect(project.folder / ".papayya/papayya.db")) as db:
            db.executescript(read(release, "sqlite.sql"))
    shutil.copy(release / "app.py", project.folder)
    client = project.client
    assert stored(client) == saved["items"]

    project.open("upgraded")
    project.worker()
    project.python("app.py", "after")
    client.items.approve("waiting")
    client.items.release("quarantined")
    client.items.replay("failed")
    [capped] = [run for run in client.runs.list() if run["name"] == "capped"]
    client.runs.resume(capped["id"], budget_usd=1)
    until(lambda: {item["status"] for item in client.items.list()} == {"completed", "failed", "cancelled"})

    assert [len(client.items.list(status=status)) for status in ("failed", "cancelled")] == [1, 1]
    finished = ("failed", "quarantined", "queued", "running", "running", "sleeping")
    done = [effect for effect in project.effects if not effect.startswith("waits")]
    assert sorted(done) == ["first queued", *(f"last {how}" for how in finished), *["refunded 7"] * 2]
    assert len(model.requests) == 2 + 2


@each_release
@pytest.mark.parametrize("api", ["openai-chat", "openai-responses"])
def test_its_sessions_go_on_with_either_api(release, api, make_project, billing):
    project = make_project()
    (project.folder / ".papayya").mkdir()
    with contextlib.closing(sqlite3.connect(project.folder / ".papayya/papayya.db")) as db:
        db.executescript(read(release, "sqlite.sql"))
    (project.folder / "ask.py").write_text(
        "import papayya\n"
        f"class Chat(papayya.Agent): name, model = 'chat', '{api}:gpt-5.5'\n"
        "print(Chat().run_sync('And then?', session='chat').output)"
    )
    billing.brain = lambda turn: "Nothing more."

    assert project.python("ask.py", **billing.env).strip() == "Nothing more."
    [sent] = [turn.body for turn in billing.received]
    said = sent["input" if api == "openai-responses" else "messages"]
    assert [each["role"] for each in said][-3:] == ["user", "assistant", "user"]
    assert "Hello" in json.dumps(said[-3])


def positional(parameters):
    return parameters[: next((n for n, each in enumerate(parameters) if each[0] == "*"), len(parameters))]


@each_release
def test_its_names_and_signatures_still_hold(release):
    today = surface.surface()
    for name, then in json.loads((release / "surface.json").read_text()).items():
        assert name in today
        then, now = then or [], today[name] or []
        assert set(then) - {"*"} <= set(now), name
        assert positional(now)[: len(positional(then))] == positional(then), name
        assert all("=" in new or new[0] == "*" for new in set(now) - set(then)), name


def test_the_api_reference_is_current():
    assert surface.PAGE.read_text() == surface.page(), "Run `make api`."
