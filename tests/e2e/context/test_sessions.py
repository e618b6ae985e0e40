"""Sessions that several processes share."""

import json
import threading
import uuid

import pytest
from databases import postgres_project
from provider import play

from papayya import Agent


class Talker(Agent):
    name, model = "talker", "gpt-4o-mini"


@pytest.fixture
def id():
    return f"session-{uuid.uuid4().hex}"


def count(request):
    return f"seen {len(request['messages'])}"


@postgres_project
def test_five_processes_run_one_at_a_time_even_when_one_dies_between_saving_and_recording(
    each_project, model
):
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

        def save(attempt, entry, *replies, save=ItemAttempt.save):
            if entry.label == "papayya.save" and attempt.id == f"{ID}-2-0":
                die_once("saved")
            return save(attempt, entry, *replies)

        class Talker(Agent):
            name, model = "talker", "gpt-4o-mini"

        ItemAttempt.save = save
        did("ready")
        for run in (f"{sys.argv[1]}-{n}" for n in range(2)):
            assert Talker().run_sync(run, session="shared", run_id=f"{ID}-{run}").status == "completed"
    """)
    started = [each_project.start("app.py", str(n)) for n in range(5)]
    for number, process in enumerate(started):
        process.finish(-9 if number == 2 else 0)
    each_project.python("app.py", "2")
    each_project.write(
        "import json; print(json.dumps(asyncio.run(papayya.db.session('shared').get_items())))"
    )
    said = [item["content"] for item in json.loads(each_project.python())]

    assert sorted(said[::2]) == [f"{process}-{run}" for process in range(5) for run in range(2)]
    assert said[1::2] == [f"seen {n}" for n in range(1, 20, 2)] and len(model.requests) == 10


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
    for run in "ab":
        project.python("app.py", run, expect=-9)
        assert project.python("app.py", run) == "Hello.\n"
    assert len(json.loads((project.folder / "session.json").read_text())) == 4


def test_workers_and_chat_share_a_session(project, model):
    model.respond = play(count)
    project.write('class Talker(Agent):\n    name, model = "talker", "gpt-4o-mini"')
    assert project.cli("chat", "app.py", "--session", "s", input="Hi").stdout == "seen 1\n"
    assert project.cli("run", "app.py", '{"message": "Hi", "session_id": "s"}').stdout == "seen 3\n"
    assert len(json.loads(project.cli("traces", "list", "--session", "s", "--json").stdout)) == 2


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
