"""What `client.erase` removes from the ledger, and what it leaves. The e2e tests look in Temporal's store."""

import asyncio
import contextlib
import json
import threading
import uuid

import pytest
from commands import cli, refusal
from erasing import Chat, Person, Support, ask_for_refund, counts, found_in, ledger_of, respond
from people import as_
from runs import run_map, start_map
from servers import until
from starlette.testclient import TestClient

import papayya
from papayya._ledger.ledger import Ledger
from papayya._ledger.rows import notification_rows
from papayya._util.threads import in_thread
from papayya.serve import Person as Caller
from papayya.serve import create_app

CALL_USD = 0.00021
soak_only = pytest.mark.soak_only


@pytest.fixture
def ann():
    return Person()


@pytest.fixture
def bob():
    return Person()


@pytest.fixture
def name():
    """A name for an agent or a run that no other test has."""
    return str(uuid.uuid4())


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=soak_only)])
def project(request, hosted_on, model):
    model.respond = respond
    return hosted_on(request.param)


@pytest.fixture
def left(project, request):
    """Which of some texts the database still has."""
    return lambda *texts: found_in(ledger_of(project, request), *texts)


def erase(**ids):
    """It does not wait for Temporal, which takes up to a minute to delete a workflow."""
    return counts(papayya.Papayya().erase(**ids, timeout=0))


def said_in(session):
    return [each["content"] for each in asyncio.run(papayya.db.session(session).get_items())]


def remembered(person):
    return [each.text for each in asyncio.run(papayya.Memory().search(person.secret, user_id=person.id))]


def everything_of(person, id):
    items = papayya.Papayya().items
    records = items.get(id), items.steps(id), items.decisions(id)
    return records, said_in(person.session), remembered(person)


def answer(row):
    return Chat().run_sync(row["text"]).output


@pytest.mark.parametrize(
    ("project", "by"),
    [
        ("postgres", "user_id"),
        ("sqlite", "partition_key"),
        pytest.param("sqlite", "user_id", marks=soak_only),
        pytest.param("postgres", "partition_key", marks=soak_only),
    ],
    indirect=["project"],
)
def test_nothing_is_left_of_a_conversation_and_others_are_intact(project, by, left, ann, bob):
    anns, bobs = ask_for_refund(ann), ask_for_refund(bob)
    before = everything_of(ann, anns), everything_of(bob, bobs)
    expected = {"items": 1, "steps": before[0][0][0]["step_count"], "traces": 1, "workflows": 1}
    expected |= {"sessions": 1, "messages": 6, "memories": 1}

    assert erase(**{by: ann.ids[by]}, dry_run=True) == expected
    assert everything_of(ann, anns) == before[0]
    assert erase(**{by: ann.ids[by]}) == expected

    assert left(anns, *vars(ann).values(), bob.secret) == [bob.secret]
    assert everything_of(bob, bobs) == before[1]


def test_one_item_takes_its_turn_and_its_memories_with_it(project, left, ann):
    class Remembering(Chat):
        memory = "auto"

    kept = Person().secret
    Remembering().run_sync(kept, session=ann.session, user_id=ann.id)
    Remembering().run_sync(ann.secret, session=ann.session, **ann.ids)

    report = erase(item_id=ann.key)

    assert (report["messages"], report["memories"], report["shared_sessions"]) == (2, 1, [ann.session])
    assert left(ann.secret, ann.key) == []
    assert (said_in(ann.session), remembered(ann)) == ([kept, f"You said {kept}."], [kept])


def test_an_item_that_recalled_an_erased_memory_is_reported(project, left, ann):
    class Remembering(Chat):
        memory = "auto"

    Remembering().run_sync(ann.secret, **ann.ids)
    later = Remembering().run_sync(Person().secret, user_id=ann.id).run_id

    assert erase(item_id=ann.key)["shared_items"] == [later]
    erase(item_id=later)
    assert left(ann.secret) == []


@pytest.mark.parametrize("by", ["user_id", "session_id"])
def test_clearing_a_session_leaves_its_text_until_it_is_erased(project, left, ann, by):
    Chat().run_sync(ann.secret, session=ann.session, user_id=ann.id)
    asyncio.run(papayya.db.session(ann.session).clear_session())
    assert left(ann.secret)

    erase(**{by: ann.id if by == "user_id" else ann.session})

    assert left(ann.secret, ann.session, ann.id) == []


def test_a_shared_session_loses_only_that_users_turns(project, left, ann, bob):
    runs = [Chat().run_sync(each.secret, session=bob.session, user_id=each.id) for each in (ann, bob)]

    assert erase(user_id=ann.id)["shared_sessions"] == [bob.session]

    assert left(ann.secret, ann.id) == []
    assert said_in(bob.session) == [bob.secret, f"You said {bob.secret}."]
    [request] = project.client.items.steps(runs[1].run_id)[0]["requests"]
    assert [each["text"] for each in request["messages"]] == ["Chat.", "earlier messages, erased", bob.secret]


def test_several_ids_narrow_each_other(project, left, ann, bob):
    Chat().run_sync(ann.secret, session=ann.session, user_id=ann.id, partition_key=ann.tenant)
    Chat().run_sync(bob.secret, session=bob.session, user_id=ann.id, partition_key=bob.tenant)

    assert erase(user_id=ann.id[:-1]) == erase(user_id=bob.id, partition_key=ann.tenant) == {}
    assert erase(user_id=ann.id, partition_key=ann.tenant)["items"] == 1

    assert left(ann.secret) == []
    assert said_in(bob.session)[0] == bob.secret


def test_a_session_that_a_hook_gave_to_the_user_has_no_owner_afterwards(project, left, ann):
    app = create_app(
        [Chat], api_key=None, authenticate=lambda request: Caller(request.headers["x-name"], "user")
    )
    with TestClient(app) as http:

        def post(who):
            body = {"message": ann.secret, "session_id": ann.session}
            return http.post("/agents/chat/runs", json=body, headers=as_(who)).status_code

        assert (post(ann.id), post("other")) == (200, 403)
        erase(user_id=ann.id)
        assert left(ann.id, ann.session, ann.secret) == []
        assert post("other") == 200


def test_what_a_function_writes_for_a_user_is_found_without_its_input(project, left, ann, name):
    @papayya.agent(name)
    async def handle(text):
        await papayya.db.cache().set(name, text)
        await papayya.Memory().remember(text)
        return (await Chat().run(text, session=ann.session, user_id=ann.id)).output

    asyncio.run(handle(ann.secret))

    report = erase(user_id=ann.id)

    assert [report[each] for each in ("items", "cache_entries", "memories", "sessions")] == [1] * 4
    assert left(ann.secret, ann.id, ann.session) == []


def test_a_waiting_item_is_cancelled_and_goes_with_its_events_and_notifications(
    project, left, ann, monkeypatch
):
    monkeypatch.setattr(notification_rows, "has_webhook", lambda: True)
    id = Support().run_sync(ann.secret, session=ann.session, user_id=ann.id).run_id
    project.client.items.send(id, "note", ann.secret, by=ann.id)

    assert left("approval.waiting")

    report = erase(user_id=ann.id)

    assert (report["open_items"], report["events"]) == (1, 1)
    assert left(id, ann.secret, ann.id, ann.session) == []
    with pytest.raises(papayya.PapayyaAPIError) as raised:
        project.client.items.approve(id)
    assert raised.value.status == 404


def test_a_running_step_cannot_put_the_text_back(project, left, ann, name):
    began, may_end = threading.Event(), threading.Event()

    @papayya.step
    def slow(text):
        began.set()
        may_end.wait()
        return text

    running = in_thread(
        lambda: papayya.agent(name)(lambda user_id, text: slow(slow(text)))(**ann.row), name="item"
    )
    began.wait()
    try:
        with pytest.raises(papayya.PapayyaAPIError, match="a step is still running") as raised:
            erase(user_id=ann.id)
    finally:
        may_end.set()
    assert raised.value.status == 409
    assert isinstance(running.exception(), papayya.ItemCancelled)

    assert erase(user_id=ann.id)["items"] == 1
    assert left(ann.secret, ann.id) == []


def test_a_run_keeps_its_cost_and_its_cap_still_holds(project, left, model, ann, bob, name):
    rows = [ann.row, bob.row, Person().row]
    runs = project.client.runs

    def run_to_the_cap():
        with pytest.raises(papayya.WorkloadPaused, match="budget"):
            run_map(answer, rows, name, concurrency=1, budget_usd=CALL_USD * 2.5)

    run_to_the_cap()
    before = runs.get(name)
    assert (before["status"], before["cost_usd"]) == ("budget_exceeded", pytest.approx(2 * CALL_USD))

    erase(user_id=ann.id)

    after = runs.get(name)
    assert (after["cost_usd"], after["item_count"]) == (before["cost_usd"], before["item_count"] - 1)
    assert left(ann.secret, ann.id) == []
    assert next(runs.results(name))["output"] == f"You said {bob.secret}."
    del rows[0]
    run_to_the_cap()
    assert (len(model.requests), runs.get(name)["status"]) == (2, "budget_exceeded")


def test_an_agent_keeps_one_anonymous_total_for_each_day(project, ann, bob, name):
    for person in (ann, bob):
        papayya.agent(name)(lambda user_id, text: answer({"text": text}))(**person.row)
        erase(user_id=person.id)

    totals = project.client.items.list(agent=name)

    assert sum(each["cost_usd"] for each in totals) == pytest.approx(2 * CALL_USD)
    assert len({each["created_at"] for each in totals}) == len(totals)
    for total in totals:
        assert total["created_at"][10:].startswith("T00:00:00.0")
        assert [total[key] for key in ("reason", "input", "output", "item_id")] == ["erased", *[None] * 3]


def test_children_go_with_their_parent_and_a_shared_parent_is_reported(project, left, ann, bob, name):
    @papayya.agent(name)
    def family(user_id, rows):
        return papayya.map(answer, rows, agent=name)

    family(ann.id, [{"text": ann.secret}])
    assert erase(user_id=ann.id)["items"] == 2
    assert left(ann.secret) == []

    family(None, [ann.row, bob.row])
    [parent] = erase(user_id=ann.id)["shared_items"]
    assert project.client.items.get(parent)["cost_usd"] == pytest.approx(2 * CALL_USD)
    assert erase(item_id=parent)["items"] == 2
    assert left(ann.secret, bob.secret) == []


def test_a_submitted_run_and_a_schedule(project, left, ann, bob, name):
    client = project.client
    own, shared = (
        client.runs.create(name, [{"input": each.row} for each in people])["id"]
        for people in ([ann], [ann, bob])
    )
    schedules = [client.schedules.create(name, "0 0 1 1 *", input=each.row)["id"] for each in (ann, bob)]
    until(lambda: len(client.schedules.list(name)) == 2)

    report = erase(user_id=ann.id)

    assert [report[each] for each in ("items", "open_items", "runs", "schedules")] == [2, 2, 1, 1]
    assert left(ann.secret, own) == []
    assert client.runs.cancel(shared)["item_count"] == 1
    with pytest.raises(papayya.PapayyaAPIError, match="no schedule"):
        client.schedules.get(schedules[0])
    client.schedules.delete(schedules[1])


def test_a_files_rows_and_the_replies_that_another_run_reused(project, left, model, ann, bob, name, tmp_path):
    rows = tmp_path / "rows.csv"
    rows.write_text("user_id,text,city\n" + "".join(f"{p.id},{p.secret},{p.key}\n" for p in (ann, bob)))
    (tmp_path / "app.py").write_text(
        f"import papayya, erasing\n@papayya.agent({name!r})\n"
        "def answer(text: str): return erasing.Chat().run_sync(text).output"
    )
    command = "run", str(tmp_path / "app.py"), "--file", str(rows), "--out"
    cli(project, *command, str(tmp_path / "1.csv"), "--run-id", name)
    cli(project, *command, str(tmp_path / "2.csv"), "--run-id", f"{name}-2", "--reuse", name)
    assert len(model.requests) == 2 and left(ann.key)

    assert erase(user_id=ann.id)["items"] == 2

    assert left(ann.id, ann.secret, ann.key, bob.key) == [bob.key]
    assert [each["output"] for each in project.client.runs.results(name)] == [f"You said {bob.secret}."]


def test_a_run_that_is_under_way_goes_on_without_the_row(project, left, ann, bob, name):
    began, may_end, seen = threading.Event(), threading.Event(), []

    def work(row):
        seen.append(row["user_id"])
        if row["user_id"] == bob.id:
            began.set()
            may_end.wait()
        return answer(row)

    running = start_map(work, [ann.row, bob.row], name, concurrency=1)
    began.wait()
    try:
        erase(user_id=ann.id)
    finally:
        may_end.set()

    assert running.result()[1] == f"You said {bob.secret}." and seen == [ann.id, bob.id]
    assert project.client.runs.get(name)["cost_usd"] == pytest.approx(2 * CALL_USD)
    assert left(ann.id, ann.secret) == []


def test_an_agent_that_is_in_a_tool_is_stopped_and_saves_nothing(project, left, ann):
    began = threading.Event()

    @papayya.tool
    async def find_order(note: str) -> str:
        began.set()
        await asyncio.Event().wait()

    agent = Support(tools=[find_order])
    running = in_thread(lambda: agent.run_sync(ann.secret, session=ann.session, **ann.ids), name="run")
    began.wait()

    with contextlib.suppress(papayya.PapayyaAPIError):  # It does not wait for the host to let go.
        erase(user_id=ann.id)
    assert running.result().error.endswith("was stopped: erased.")
    erase(user_id=ann.id)

    assert left(*vars(ann).values()) == []


def test_a_tenants_rate_limit_forgets_the_tenant(project, left, ann, name):
    limited = papayya.agent(name, rate_limit="10/min")(lambda text: text)
    papayya.map(limited, [ann.secret], partition_key=lambda text: ann.tenant)

    erase(partition_key=ann.tenant)

    assert left(ann.tenant, ann.secret) == []


def test_an_evaluations_report_loses_the_case(project, left, ann, bob, name):
    cases = [papayya.Case(each.secret, metadata={"user_id": each.id}) for each in (ann, bob)]
    for _ in range(2):  # The second report has the first as its baseline.
        asyncio.run(type("Graded", (Chat,), {"name": name})().evaluate(cases))

    assert erase(user_id=ann.id)["eval_cases"] == 2

    assert left(ann.secret, bob.secret) == [bob.secret]


class Interrupted(BaseException):
    pass


@pytest.mark.parametrize("writes", [5, *(pytest.param(n, marks=soak_only) for n in (1, 2, 3, 4, 6))])
def test_it_can_be_repeated_after_an_interruption(project, left, ann, writes, monkeypatch):
    """Only the session ties the second item to the tenant, and the session is deleted before it."""
    Chat().run_sync(ann.secret, session=ann.session, user_id=ann.id, partition_key=ann.tenant)
    Chat().run_sync(ann.secret, session=ann.session)
    asyncio.run(papayya.Memory().remember(ann.secret, user_id=ann.id))
    write, allowed, eraser = Ledger.write, iter(range(writes)), threading.current_thread()

    def write_until_interrupted(*arguments, **options):
        if threading.current_thread() is eraser and next(allowed, None) is None:
            raise Interrupted
        return write(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Ledger, "write", write_until_interrupted)
        erase(partition_key=ann.tenant)

    assert erase(partition_key=ann.tenant)["items"] == 2
    assert left(*vars(ann).values()) == []


def test_the_command_counts_unless_it_is_told_to_erase(project, left, ann):
    Chat().run_sync(ann.secret, user_id=ann.id)
    command = "erase", "--user", ann.id, "--timeout", "0s"

    counted = cli(project, *command).stdout
    assert counted == "This would erase 1 item, 2 steps, 1 trace, 1 workflow. To do so, add --yes.\n"
    assert json.loads(cli(project, *command, "--json").stdout)["items"] == 1
    assert cli(project, *command, "--yes").stdout.startswith("Erased 1 item, ")
    assert left(ann.secret) == []
    assert cli(project, *command).stdout == "There is nothing to erase.\n"
    assert "Give --user, --tenant" in refusal(project, "erase", "--yes")
    assert "blank" in refusal(project, "erase", "--user", "", "--yes")
