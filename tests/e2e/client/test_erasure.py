"""After `papayya erase`, no file of a project has the person's text. That includes Temporal's store."""

import asyncio
import json
import shutil
import signal
from datetime import timedelta
from pathlib import Path

import pytest
from erasing import Person, contents, found_in, respond
from servers import until

ENCRYPTION = Path(__file__).parents[3] / "examples/typescript/encryption.py"

APP = """
    import json, types
    from erasing import ask_for_refund

    people = [types.SimpleNamespace(**json.loads(each)) for each in sys.argv[1:]]
    for person in people:
        person.ids = {"user_id": person.id, "partition_key": person.tenant, "item_id": person.key}
        print(ask_for_refund(person))
"""


@pytest.fixture
def converse(make_project, model):
    """Give two people a conversation each, in a project that has the embedded server."""

    def run(source=APP, **env):
        project, ann, bob = make_project(), Person(), Person()
        model.respond = respond
        shutil.copy(ENCRYPTION, project.folder)
        project.write(source)
        printed = project.python("app.py", json.dumps(vars(ann)), json.dumps(vars(bob)), **env)
        ann.item, bob.item = printed.split()[-2:]
        return project, ann, bob

    return run


def files_of(project, pattern="*"):
    return contents(path for path in (project.folder / ".papayya").rglob(pattern) if path.is_file())


def assert_only_bob_is_left(project, ann, bob):
    """Temporal's internal queues may keep the id of Ann's item, and her tenant's key."""
    stored = files_of(project)
    assert found_in(stored, ann.id, ann.key, ann.session, ann.secret) == []
    assert found_in(stored, *vars(bob).values()) == list(vars(bob).values())
    assert found_in(files_of(project, "papayya.db*"), ann.item, ann.tenant) == []
    assert found_in(files_of(project, "temporal.db*"), bob.tenant)


def test_no_file_has_the_text_afterwards(converse):
    project, ann, bob = converse()
    assert found_in(files_of(project, "temporal.db*"), ann.secret, ann.key) == [ann.secret, ann.key]

    report = json.loads(project.cli("erase", "--user", ann.id, "--yes", "--json").stdout)

    assert (report["items"], report["workflows"], report["workflows_pending"]) == (1, 1, 0)
    assert_only_bob_is_left(project, ann, bob)


@pytest.mark.soak_only
def test_under_a_codec(converse):
    key = {"PAYLOAD_KEY": "ab" * 32}
    project, ann, bob = converse(f"\n    import encryption{APP}", **key)
    assert found_in(files_of(project, "temporal.db*"), ann.secret, ann.key, ann.id) == []

    assert "uses a payload codec" in project.refusal("erase", "--user", ann.id, "--yes")
    project.cli("erase", "--user", ann.id, "--yes", PAPAYYA_CONFIG="encryption", **key)

    assert_only_bob_is_left(project, ann, bob)


@pytest.mark.soak_only
def test_a_command_that_is_killed_can_be_repeated(converse):
    project, ann, bob = converse()
    command, session = ("erase", "--user", ann.id, "--yes"), ("erase", "--session", ann.session, "--json")
    erasing = project.start("-m", "papayya", *command)
    until(lambda: not json.loads(project.cli(*session).stdout)["messages"], "the session to be deleted")
    erasing.send_signal(signal.SIGKILL)

    project.cli(*command)

    assert_only_bob_is_left(project, ann, bob)


JOBS = """
    @agent
    def family(rows: list):
        return [str(each) for each in papayya.map(nap, rows, concurrency=1, on_error="continue")]

    @agent
    def nap(row: dict):
        papayya.sleep(row["seconds"])
        return row["text"]
"""


def workflow_ids(project):
    async def listed():
        workflows = (await project.client.temporal()).list_workflows(f"TaskQueue = '{project.queue}'")
        return {each.id async for each in workflows}

    return asyncio.run(listed())


@pytest.mark.soak_only
def test_a_submitted_run_and_a_parent_go_on_without_the_erased_items(each_project):
    project, client, ann, bob = each_project, each_project.client, Person(), Person()
    project.write(JOBS)
    project.worker()
    rows = [ann.row | {"seconds": 3600}, bob.row | {"seconds": 0}]
    run = client.runs.create("nap", [{"input": row} for row in rows], concurrency_cap=1)["id"]
    parent = client.items.create("family", {"rows": rows})["id"]

    def asleep():
        return {each["id"] for each in client.items.list(agent="nap") if "sleep" in (each["reason"] or "")}

    anns = until(lambda: len(found := asleep()) == 2 and found, "Ann's items to sleep")

    report = client.erase(user_id=ann.id)

    assert [report[each] for each in ("open_items", "workflows", "workflows_pending")] == [2, 2, 0]
    assert report["shared_items"] == [parent]
    assert project.wait_until(parent, status="completed")["output"][1] == bob.secret
    until(lambda: client.runs.get(run)["status"] == "completed", "the run to end")
    assert [each["output"] for each in client.runs.results(run)] == [bob.secret]
    assert {parent, run} <= workflow_ids(project) and not anns & workflow_ids(project)


@pytest.mark.soak_only
def test_a_tenants_workflows_are_deleted_after_their_items_were_pruned(project):
    client, people = project.client, [Person(), Person()]
    project.write(JOBS)
    project.worker()
    anns, bobs = (
        client.items.create("nap", each.row | {"seconds": 0}, partition_key=each.tenant)["id"]
        for each in people
    )
    until(lambda: not project.open_workflows() and workflow_ids(project) == {anns, bobs}, "both to end")
    client.runs.prune(older_than=timedelta(0), dry_run=False)

    report = client.erase(partition_key=people[0].tenant)

    assert (report["items"], report["workflows"], workflow_ids(project)) == (0, 1, {bobs})
