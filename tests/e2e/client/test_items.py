"""`client.items` with workers, and the errors of a wrong set-up."""

import re
import sqlite3

import pytest
from servers import free_port, until

from papayya._ledger.migrator import HEAD

APP = """
    import datetime, pydantic

    class Order(pydantic.BaseModel):
        quantity: int
        due: datetime.date | None = None

    @agent(agent_version="v1")
    def order(order: Order): return step(lambda n: did(n) * 2, label="double")(order.quantity)

    @agent
    def chatty(n: int): return [llm(str, label="ask")(i) for i in range(n)]

    @agent
    def sleeper(name): did(name); wait_for("all"); return name

    @agent
    async def quitter(n):
        async def leave(): sys.exit(3)
        await asyncio.gather(step(leave)())
"""


def test_submit_wait_get_list_and_steps(each_project):
    project, items = each_project, each_project.client.items
    project.write(APP)
    first = items.create("order", {"quantity": "2", "due": "2026-01-02"}, item_id="co_1")
    assert (first["status"], items.steps(first["run_id"])) == ("queued", [])
    project.worker()
    second, other = (
        items.create("order", {"quantity": 3}, item_id="co_1"),
        items.create("chatty", 1, item_id="CO_2"),
    )

    record = items.wait(first["run_id"])
    assert (record["status"], record["output"], record["agent_version"]) == ("completed", 4, "v1")
    assert [(step["label"], step["result"], step["item_id"]) for step in items.steps(record["id"])] == [
        ("double", 4, "co_1")
    ]
    assert items.wait("co_1")["id"] == second["run_id"] and items.wait("CO_2")["output"] == ["0"]

    def ids(**filters):
        return [found["id"] for found in items.list(**filters)]

    assert ids() == [other["id"], second["id"], first["id"]]
    assert ids(item_id_prefix="co_") == ids(agent="order", status="completed") == [second["id"], first["id"]]
    assert [found["id"] for found in items.resolve("co_1")] == ids(item_id="co_1")
    assert ids(run_id=first["id"]) == [first["id"]] and ids(agent="order", item_id="CO_2") == []


def test_bad_items_fail_alone(project):
    project.write(APP)
    project.worker()
    items = project.client.items
    submitted = [
        items.create("order", {"quantity": "many"}),
        items.create("chatty", 3, max_steps=2),
        items.create("quitter", 1),
        items.create("order", {"quantity": 1}),
    ]

    mistyped, limited, quitter, good = (items.wait(record["id"]) for record in submitted)
    assert (
        "order.quantity: Input should be a valid integer" in mistyped["error"]
        and "'many'" in mistyped["error"]
    )
    assert (mistyped["input"], limited["error_code"]) == ({"quantity": "many"}, "budget_exceeded")
    assert (quitter["error"], good["output"]) == ("SystemExit: 3", 2)


def test_an_unknown_agent_waits_and_says_why(project):
    project.write(APP)
    project.worker()
    id = project.client.items.create("ordr", {"quantity": 1})["run_id"]

    with pytest.raises(
        TimeoutError, match=r"has agent 'ordr'.*papayya worker APP.*workers have: chatty, order"
    ):
        project.client.items.wait(id, timeout=0.2)
    project.write(APP.replace("agent_version=", '"ordr", agent_version='))
    project.worker()
    assert project.client.items.wait(id)["output"] == 2


def test_a_worker_takes_no_more_items_than_it_has_room_for(project):
    project.write(APP)
    project.worker("--concurrency", "2")
    items = project.client.items
    ids = [items.create("sleeper", name)["id"] for name in "abcd"]
    until(lambda: len(project.effects) == 2)
    for running in items.list(status="running"):
        until(lambda id=running["id"]: project.query(id)["state"] == "running")

    assert [record["reason"] for record in items.list(status="queued")] == [
        "waiting for a worker to have room"
    ] * 2
    project.worker("--concurrency", "2")
    until(lambda: len(project.effects) == 4)
    project.open("all")
    assert [items.wait(id)["output"] for id in ids] == list("abcd")


def test_a_worker_on_another_ledger_refuses_the_item(project):
    project.write(APP)
    stranger = project.worker(PAPAYYA_DATABASE_URL="sqlite:///other.db")
    id = project.client.items.create("order", {"quantity": 1})["run_id"]

    project.wait_until(id, status="queued", reason="the same PAPAYYA_DATABASE_URL")
    assert "different ledger" in stranger.output and project.effects == []
    project.worker()
    assert project.client.items.wait(id)["output"] == 2


def test_a_caller_on_another_ledger_is_refused_an_open_workflows_id(project):
    project.write('papayya.Papayya().item("job", run_id=ID).step("work", did)("work")')
    project.python()

    assert "correct PAPAYYA_DATABASE_URL" in project.python(
        expect=1, PAPAYYA_DATABASE_URL="sqlite:///other.db"
    )
    assert project.effects == ["work"]


@pytest.mark.parametrize(
    ("setting", "says"),
    [
        ("TEMPORAL_ADDRESS=127.0.0.1:{port}", "Cannot reach Temporal at 127.0.0.1:.*TEMPORAL_ADDRESS"),
        ("TEMPORAL_NAMESPACE=missing", "has no namespace 'missing'.*TEMPORAL_NAMESPACE"),
        (
            "PAPAYYA_DATABASE_URL=postgres://me:hunter2@127.0.0.1:{port}/db",
            "Cannot use the ledger.*DATABASE_URL",
        ),
        ("PAPAYYA_DATABASE_URL=postgres://me:hunter2/x@127.0.0.1:{port}/db", "Cannot use the ledger"),
        ("PAPAYYA_DATABASE_URL=mysql://me:hunter2@127.0.0.1/db", "not a SQLite or Postgres address"),
        ("PAPAYYA_DATABASE_URL=sqlite:///app.py", "not a database"),
    ],
)
def test_a_wrong_setting_is_one_line_that_names_the_remedy(project, setting, says):
    project.write(APP)
    name, _, value = setting.format(port=free_port()).partition("=")
    line = project.refusal("run", "app.py:order", '{"quantity": 1}', **{name: value})

    assert re.search(says, line) and "hunter2" not in line
    assert project.effects == []


def test_a_ledger_from_a_newer_version_is_refused_and_left_alone(each_project, request):
    project = each_project
    project.write(APP)
    project.cli("run", "app.py:order", '{"quantity": 1}', "--run-id", "first")

    def set_version(version):
        statement = f"UPDATE papayya_version SET version_num = '{version}'"
        if url := project.settings.get("PAPAYYA_DATABASE_URL"):
            request.getfixturevalue("postgres").sql(url.rpartition("/")[2], statement)
        else:
            with sqlite3.connect(project.folder / ".papayya" / "papayya.db") as db:
                db.execute(statement)

    set_version("9999")
    assert re.search("newer papayya.*Upgrade", project.refusal("status", "first"))
    set_version(HEAD)
    assert "completed" in project.cli("status", "first").stdout


def test_processes_that_start_at_once_agree_on_one_new_ledger(each_project):
    each_project.write("print(papayya.Papayya().items.create('job', 1)['status'])")
    processes = [each_project.start("app.py") for _ in range(4)]

    assert [process.finish() for process in processes] == ["queued\n"] * 4
    assert len(each_project.client.items.list()) == 4
