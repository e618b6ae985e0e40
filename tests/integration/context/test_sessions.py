"""Sessions, on both databases."""

import asyncio
import json
import threading
import uuid

import pytest
from provider import calls, echo, play
from servers import until

from papayya import Agent, RunState, Session, SessionNotFound, SQLiteSession, UserError, db, guardrail, tool
from papayya.testing import ScriptedModel, offline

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


def test_a_run_saves_its_whole_turn_and_leaves_history_alone(each_here, model, id):
    model.respond = play(calls("odd"), count)
    agent = Talker(name=id, tools=[tool(lambda: ODD, name_override="odd")])
    first, second = agent.run_sync(ODD, session=id), agent.run_sync("Again", session=db.session(id))

    assert texts(db.session(id)) == [ODD, None, ODD, "seen 3", "Again", None, ODD, "seen 7"]
    assert (agent.history, agent.usage.requests, first.trace.session_id) == ([], 4, id)
    assert [each.id for each in asyncio.run(db.sessions().listing(agent=id))] == [id]
    assert asyncio.run(db.traces().get(first.trace.id)) == first.trace
    assert agent.run_sync("Again", session=id, run_id=second.run_id).output == "seen 7"
    assert len(texts(db.session(id))) == 8


def test_five_processes_take_turns_even_when_one_dies_between_saving_and_recording(each_project, model):
    at_once = threading.Lock()

    def reply(request):
        assert at_once.acquire(blocking=False)
        try:
            each_project.wait_for("ready", 5)
            return count(request)
        finally:
            at_once.release()

    model.respond = play(reply)
    each_project.write("""
        from papayya.durable._attempt.attempt import ItemAttempt

        def save(drive, entry, save=ItemAttempt.save):
            if entry.label == "papayya.save" and drive.id == f"{ID}-2-0":
                die_once("saved")
            return save(drive, entry)

        class Talker(Agent):
            name, model = "talker", "gpt-4o-mini"

        ItemAttempt.save = save
        did("ready")
        for turn in (f"{sys.argv[1]}-{n}" for n in range(3)):
            assert Talker().run_sync(turn, session="shared", run_id=f"{ID}-{turn}").status == "completed"
    """)
    started = [each_project.start("app.py", str(n)) for n in range(5)]
    for number, process in enumerate(started):
        process.finish(-9 if number == 2 else 0)
    each_project.python("app.py", "2")
    each_project.write(
        "import json; print(json.dumps(asyncio.run(papayya.db.session('shared').get_items())))"
    )
    said = [item["content"] for item in json.loads(each_project.python())]

    assert sorted(said[::2]) == [f"{process}-{turn}" for process in range(5) for turn in range(3)]
    assert said[1::2] == [f"seen {n}" for n in range(1, 30, 2)] and len(model.requests) == 15


def test_one_instance_serves_many_turns_and_a_waiting_one_says_why(each_here, model, id):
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


def test_a_paused_turn_saves_nothing_and_lets_others_by(each_here, model, id):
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


@pytest.mark.parametrize("side", ["input", "output", "tool", "delegate"])
def test_text_that_a_guardrail_blocked_never_enters_a_session(each_here, model, id, side):
    check = guardrail(lambda value: "secret" in str(value))

    class Inner(Agent):
        name, model, guardrails = "inner", "gpt-4o-mini", [check.input]

    leak = tool(lambda: "a secret", name_override="leak", guardrails=[check.output])
    script = {"tool": [calls("leak"), echo], "delegate": [calls(("inner", {"input": "a secret"})), "Fine."]}
    model.respond = play(*script.get(side, ["a secret"]))
    agent = Talker(guardrails=[check], tools=[leak], subagents=[Inner.delegate])
    run = agent.run_sync("a secret" if side == "input" else "Hi", session=id)

    saved = asyncio.run(db.session(id).get_items())
    assert "secret" not in json.dumps(saved)
    assert (run.status, len(saved)) == (("completed", 4) if side == "delegate" else ("error", 0))


def test_a_session_of_the_users_own_is_saved_once_across_a_crash(project, model):
    project.write("""
        import json, pathlib

        class InFile(papayya.Session):
            session_id, file = "mine", pathlib.Path("session.json")
            async def get_items(self, limit=None):
                return json.loads(self.file.read_text()) if self.file.exists() else []
            async def add_items(self, items):
                self.file.write_text(json.dumps(await self.get_items() + items))
                die_once(sys.argv[1])
            async def pop_item(self): ...
            async def clear_session(self): ...

        class Talker(Agent):
            name, model = "talker", "gpt-4o-mini"

        print(Talker().run_sync("Hi", session=InFile(), run_id=ID + sys.argv[1]).output)
    """)
    for turn in "ab":
        project.python("app.py", turn, expect=-9)
        assert project.python("app.py", turn) == "Hello.\n"
    assert len(json.loads((project.folder / "session.json").read_text())) == 4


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


def test_workers_and_chat_share_a_session(each_project, model):
    model.respond = play(count)
    each_project.write('class Talker(Agent):\n    name, model = "talker", "gpt-4o-mini"')
    assert each_project.cli("chat", "app.py", "--session", "s", input="Hi").stdout == "seen 1\n"
    assert each_project.cli("run", "app.py", '{"message": "Hi", "session_id": "s"}').stdout == "seen 3\n"
    assert len(json.loads(each_project.cli("traces", "list", "--session", "s", "--json").stdout)) == 2


def test_the_projects_root_anchors_relative_paths(project):
    (project.folder / "root").mkdir()
    project.write("""
        papayya.project.use("root"), papayya.project.use(os.path.abspath("root"))
        asyncio.run(papayya.db.session("s").add_items([{"role": "user", "content": "Hi"}]))
        papayya.project.use(".")
    """)
    assert "already has the project root" in project.python(
        expect=1, PAPAYYA_DATABASE_URL="sqlite:///db/my.db"
    )
    assert (project.folder / "root" / "db" / "my.db").exists()
    assert "SQLite or Postgres" in project.python(expect=1, PAPAYYA_DATABASE_URL="mysql://x/y")


def test_offline_keeps_sessions_for_the_block_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        with offline(ScriptedModel("One.", "Two.")):
            for message in "ab":
                Talker().run_sync(message, session="s")
            assert texts(db.session("s")) == ["a", "One.", "b", "Two."]
    assert list(tmp_path.iterdir()) == []
