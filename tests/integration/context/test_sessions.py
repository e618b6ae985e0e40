"""Sessions, on both databases."""

import asyncio
import threading
import uuid

import pytest
from provider import calls, echo, play
from servers import until

from papayya import Agent, RunState, Session, SessionNotFound, SQLiteSession, UserError, db, guardrail, tool

ODD = "nul \0, lone \ud800, adjacent \ud83d\ude00, real 😀, escape \uffff0000"


class Talker(Agent):
    name, model = "talker", "gpt-4o-mini"


@tool(needs_approval=True)
def pay():
    return "paid"


@pytest.fixture
def id():
    return f"session-{uuid.uuid4().hex}"


def say(text):
    return {"role": "user", "content": text}


def texts(session):
    return [item["content"] for item in asyncio.run(session.get_items())]


def count(request):
    return f"seen {len(request['messages'])}"


def test_the_methods_keep_any_text(each_here, id):
    async def use(session):
        assert (await session.get_items(), await session.pop_item()) == ([], None)
        await session.add_items([say("a"), say(ODD), {**say("c"), ODD: 1}])
        assert await session.get_items(2) == [say(ODD), {**say("c"), ODD: 1}]
        assert await session.get_items(0) == [] and (await session.pop_item())["content"] == "c"
        before = await db.sessions().messages(session.session_id)
        with pytest.raises(TypeError, match="JSON"):
            await session.set_items([say(object())])
        await session.set_items([say(ODD), say("d")])
        kept, new = await db.sessions().messages(session.session_id)
        assert (kept, new.role, new.text) == (before[1], "user", "d")
        assert (await db.sessions().listing())[0].id == session.session_id
        await session.clear_session()
        with pytest.raises(SessionNotFound):
            await db.sessions().messages(session.session_id)

    asyncio.run(use(db.session(f"{id}'; --{ODD}")))


def test_a_run_saves_its_whole_exchange_and_leaves_history_alone(each_here, model, id):
    model.respond = play(calls("odd"), count)
    agent = Talker(name=id, tools=[tool(lambda: ODD, name_override="odd")])
    first, second = agent.run_sync(ODD, session=id), agent.run_sync("Again", session=db.session(id))

    assert texts(db.session(id)) == [ODD, None, ODD, "seen 3", "Again", None, ODD, "seen 7"]
    assert (agent.history, agent.usage.requests, first.trace.session_id) == ([], 4, id)
    assert [each.id for each in asyncio.run(db.sessions().listing(agent=id))] == [id]
    assert asyncio.run(db.traces().get(first.trace.id)) == first.trace
    assert agent.run_sync("Again", session=id, run_id=second.run_id).output == "seen 7"
    assert len(texts(db.session(id))) == 8


def test_one_instance_serves_many_runs_and_a_waiting_one_says_why(each_here, model, id):
    go, agent = threading.Event(), Talker()
    model.respond = play(lambda request: go.wait() and count(request))

    async def talk():
        first = asyncio.create_task(agent.run("a", session=id))
        await asyncio.to_thread(until, lambda: model.requests)
        second = asyncio.create_task(agent.run("b", session=id, run_id=id))
        doomed = asyncio.create_task(agent.run("c", session=id, run_id=f"{id}-c"))
        for each in (id, f"{id}-c"):
            await asyncio.to_thread(until, lambda each=each: waits(each))
        await asyncio.to_thread(each_here.client.items.cancel, f"{id}-c")
        assert (await doomed).status == "error"
        go.set()
        return [(await run).output for run in (first, second)]

    def waits(item):
        found = each_here.client.items.list(run_id=item)  # It may not have been created yet.
        return found and "another turn on session" in (found[0]["reason"] or "")

    try:
        assert asyncio.run(talk()) == ["seen 1", "seen 3"] and agent.usage.requests == 2
    finally:
        go.set()


def test_a_paused_run_saves_nothing_and_lets_others_by(each_here, model, id):
    model.respond = lambda r: play(*([calls("pay")] if len(model.requests) == 1 else []), count)(r)
    agent = Talker(tools=[pay])
    state = agent.run_sync("Pay", session=id, user_id="ann").to_state()
    assert texts(db.session(id)) == [] and agent.run_sync("Hi", session=id).output == "seen 1"
    state = RunState.from_string(agent, state.to_string())
    state.approve(state.pending[0])
    with pytest.raises(UserError, match="Resume it with the same"):
        agent.run_sync(state, session="another")

    assert agent.run_sync(state, session=id).output == "seen 5"
    assert texts(db.session(id)) == ["Hi", "seen 1", "Pay", None, "paid", "seen 5"]


def test_a_broken_or_misused_session_ends_the_run_by_name(here, model, id, tmp_path):
    class Broken(Session):
        session_id = id
        add_items = pop_item = clear_session = None

        async def get_items(self, limit=None):
            raise OSError("disk gone")

    @tool
    async def nested():
        return (await Talker().run("Inner", session=id)).error

    (tmp_path / "junk.db").write_text("not a database" * 100)
    assert Talker().run_sync("Hi", session=Broken()).error == "OSError: disk gone"
    assert "junk.db" in Talker().run_sync("Hi", session=SQLiteSession(id, tmp_path / "junk.db")).error
    model.respond = play(calls("nested"), echo)
    assert "which is waiting for it" in Talker(tools=[nested]).run_sync("Hi", session=id).output
    for wrong in (7, "", db.session(id, user_id="bob")):
        with pytest.raises(UserError):
            Talker().run_sync("Hi", session=wrong, user_id="ann")


def test_a_sqlite_session_has_its_own_file_whatever_is_configured(each_here, model, id, tmp_path):
    for path in (None, tmp_path / "new" / "chat.db"):
        Talker().run_sync("Hi", session=SQLiteSession(id, path))
        assert texts(SQLiteSession(id, path)) == ["Hi", "Hello."] and (path or db.sqlite_path()).exists()
    assert len(texts(db.session(id))) == (0 if "PAPAYYA_DATABASE_URL" in each_here.settings else 2)


def test_an_answer_that_a_guardrail_blocked_is_not_saved(here, model, id):
    model.respond = play("a secret")
    run = Talker(guardrails=[guardrail(lambda value: "secret" in str(value))]).run_sync("Hi", session=id)
    assert (run.status, texts(db.session(id))) == ("error", [])
