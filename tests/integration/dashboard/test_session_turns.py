"""Which turns a session's page shows, on each database and without a browser."""

import asyncio
import html
import re
import runpy
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from alembic.migration import MigrationContext
from alembic.operations import Operations
from provider import calls, chat, error, play
from servers import until
from starlette.testclient import TestClient

import papayya
from papayya import Agent, db, tool
from papayya._ledger.open_databases import Database
from papayya.dashboard.app import create_dashboard


@tool(needs_approval=True)
def pay():
    return "paid"


class Talker(Agent):
    name, tools = "talker", (pay,)


@pytest.fixture
def id():
    return f'Séance 100% "{uuid.uuid4().hex}"'


@pytest.fixture
def http(each_here, model):
    replies = {"Fail": error(400, "No good."), "Pay": calls("pay")}
    model.respond = play(lambda request: replies.get(request["messages"][-1]["content"], "Hello."))
    with TestClient(create_dashboard(None), "http://localhost") as http:
        yield http


def turns_on(http, **query):
    """The text of each turn on the page, without its age."""
    found = re.findall(
        r'<section class="turn">(.*?)</section>', http.get("/session", params=query).text, re.S
    )
    return [" ".join(html.unescape(re.sub(r"<time.*?</time>|<[^>]*>", " ", turn)).split()) for turn in found]


@pytest.fixture
def turns(http, id):
    return lambda **more: turns_on(http, id=id, **more)


def test_waiting_turns_come_last_and_outlive_a_clearing(turns, http, id, each_here):
    runs = [Talker().run_sync(text, session=id) for text in ("Pay", "Hi", "Fail", "Pay", "Bye")]
    each_here.client.items.cancel(runs[3].run_id)
    hi, failed, cancelled, bye, waiting = turns()

    assert (hi, bye) == tuple(f"talker its trace user {text} talker Hello." for text in ("Hi", "Bye"))
    assert failed.startswith("failed talker its trace its item user Fail") and "No good." in failed
    assert cancelled.startswith("cancelled talker")
    assert waiting == "waiting talker its trace its item user Pay It is waiting for approval of pay."
    linked = re.findall(r"/trace\?id=(\w+)", http.get("/session", params={"id": id}).text)
    assert linked == [run.trace.id for run in (*runs[1:], runs[0])]

    asyncio.run(db.session(id).clear_session())
    assert turns() == [waiting]
    each_here.client.items.cancel(runs[0].run_id)
    asyncio.run(db.session(id).clear_session())
    assert http.get("/session", params={"id": id}).status_code == 404


def test_running_queued_and_quarantined_turns_wait_and_say_why(turns, id, model, each_here):
    go, items = threading.Event(), each_here.client.items
    model.respond = play(lambda request: go.wait() and "Hello.")
    with ThreadPoolExecutor() as threads:
        try:
            threads.submit(Talker().run_sync, "A", session=id)
            until(lambda: model.requests, "the first turn")
            threads.submit(Talker().run_sync, "B", session=id)
            until(lambda: "waiting for another turn on session" in turns()[-1], "the second turn to wait")
            first = until(lambda: "It is running quick steps" not in (shown := turns()[0]) and shown)
            assert first.startswith("waiting talker its item user A It is in step model")
        finally:
            go.set()
    queued = items.create("unserved", {"Message": "C", "session_id": id})["id"]
    assert [turn.split()[0] for turn in turns()] == ["talker", "talker", "waiting"]
    assert "waiting for a worker that has agent 'unserved'" in turns()[-1]
    items.quarantine(queued, "It looks odd.")
    assert turns()[-1].startswith("waiting unserved its item user C") and "It looks odd." in turns()[-1]
    items.cancel(queued)


def test_a_failed_turn_that_is_continued_is_shown_once(turns, id, model):
    run = Talker().run_sync("Fail", session=id)
    model.respond = play("Better.")
    Talker().run_sync("Fail", session=id, run_id=run.run_id)
    assert turns() == ["talker its trace user Fail talker Better."]


def test_a_turn_that_failed_inside_an_item_that_completed_is_shown(turns, id):
    @papayya.agent(name=f"job-{uuid.uuid4().hex}")
    def job(text):
        return Talker().run_sync(text, session=id).status

    assert job("Fail") == "error"
    [turn] = turns()
    assert turn.startswith("failed talker its trace its item user Fail") and "No good." in turn


def test_turns_are_shown_without_links_when_traces_go_elsewhere(turns, id):
    with papayya.observe.scoped(exporter=papayya.tracing.ConsoleExporter()):
        for text in ("Hi", "Fail"):
            Talker().run_sync(text, session=id)
    saved, failed = turns()
    assert saved == "talker user Hi talker Hello." and failed.startswith("failed talker its item user Fail")


def test_messages_that_compaction_keeps_keep_their_agent_and_trace(turns, id):
    for text in "ABC":
        Talker(compact=lambda items, tokens: items[-4:]).run_sync(text, session=id)
    assert turns() == [f"talker its trace user {text} talker Hello." for text in "BC"]


def test_a_failed_turn_is_on_one_page_and_a_result_is_named_across_pages(turns, id):
    call = {"id": "c", "type": "function", "function": {"name": "find", "arguments": "{}"}}
    Talker().run_sync("Fail", session=id)
    messages = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "7"},
    ]
    asyncio.run(db.session(id).add_items([*messages, *[{"role": "user", "content": "Hi"}] * 99]))

    assert turns() == ["tool find 7", *["user Hi"] * 99]
    failed, earlier = turns(before=2)
    assert failed.startswith("failed") and earlier == "assistant find({})"


def test_turns_from_before_the_migration_are_shown(each_project, model, monkeypatch):
    def migrate_again(connection):
        connection.exec_driver_sql("DROP TABLE papayya_unsaved_turns")
        for column in ("agent", "trace"):
            connection.exec_driver_sql(f"ALTER TABLE papayya_messages DROP COLUMN {column}")
        [path] = Path(papayya.__file__).parent.glob("_ledger/migrations/versions/*_last_agent.py")
        with Operations.context(MigrationContext.configure(connection)):
            runpy.run_path(str(path))["upgrade"]()

    model.script = [chat("Hello."), error(400, "No good.")]
    each_project.write("""
        class Talker(Agent):
            name = "talker"

        for text in ("Hi", "Fail"):
            Talker().run_sync(text, session="old")
    """)
    each_project.python()
    each_project.set_env(monkeypatch)
    Database().opening().result().write(migrate_again).result()
    with TestClient(create_dashboard(None), "http://localhost") as http:
        saved, failed = turns_on(http, id="old")
    assert saved == "user Hi assistant Hello." and failed.startswith(
        "failed talker its trace its item user Fail"
    )
