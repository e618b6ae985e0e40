"""What Temporal's own CLI and API see, and can do."""

import asyncio
import json

import pytest
from databases import on_one_database
from servers import Temporal, until
from temporalio.client import WorkflowExecutionStatus, WorkflowFailureError
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner

from papayya.workflows.data_converter import DATA_CONVERTER
from papayya.workflows.fence_interceptor import FenceInterceptor
from papayya.workflows.item_workflow import ItemWorkflow

pytestmark = pytest.mark.usefixtures("short_timeouts")

APP = """
    import pydantic
    from provider import chat

    class Question(pydantic.BaseModel):
        text: str

    @llm
    def ask(text, api_key=None): return chat(f"Answer to {did(text)}", "length")

    @agent
    def answer(question: Question):
        if question.text == "break":
            raise LookupError("no such thing")
        reply = ask(question.text, api_key=f"{os.getpid()}-hunter2")
        return {"answer": reply["choices"][0]["message"]["content"]}

    @step
    async def hang():
        did("began")
        try:
            await await_gate("hang")
        except asyncio.CancelledError:
            did("interrupted")
            raise
        return 1

    @agent
    async def waiter(n): return [await hang(), await step(asyncio.sleep)(0, did("after"))]
"""


def start(project, verb, agent, input, *options, check=True):
    where = ["--type", agent, "--task-queue", project.queue, "--workflow-id", project.id]
    return project.temporal.cli("workflow", verb, *where, "--input", json.dumps(input), *options, check=check)


def signal(project, id, name, *input):
    payloads = [part for each in input for part in ("--input", each)]
    project.temporal.cli("workflow", "signal", "--workflow-id", id, "--name", name, *payloads)


def closed(project, id):
    def status():
        found = project.handle(id, lambda handle: handle.describe()).status
        return found != WorkflowExecutionStatus.RUNNING and found

    return until(status, "the workflow to close")


@on_one_database("postgres")
def test_workflow_execute_alone_runs_an_item_and_prints_its_output(each_project):
    project = each_project
    project.write(APP)
    project.worker()
    shown = start(project, "execute", "answer", {"text": "why?"}, "--fairness-key", "acme").stdout

    assert '{"answer":"Answer to why?"}' in shown
    record = project.client.items.get(project.id)
    assert (record["status"], record["outcome"], record["partition_key"]) == ("completed", "degraded", "acme")


def test_history_shows_each_steps_input_result_and_cost_but_no_credential(project):
    project.write(APP)
    project.worker(SERVICE_API_KEY="correct-horse-battery")
    text = "correct-horse-battery sk-abcdefghijklmnopqrstuvwx why?"
    id = project.client.items.create("answer", {"text": "why?", "password": "open-sesame"})["run_id"]
    start(project, "execute", "answer", {"text": text})
    closed(project, id)

    history = project.history(id)
    for shown in (
        "activity_type: ask",
        "input.text: why?",
        "result: Answer to why?",
        "cost_usd: 0.00021",
    ):
        assert shown in history
    assert "tokens: 1100" in history and "llm_stop_reason:length" in history
    assert "hunter2" not in history and "open-sesame" not in history
    assert "input.text: [REDACTED] [REDACTED] why?" in project.history(project.id)


def test_search_attributes_memo_and_fairness_key(project):
    project.write(APP + "\n    papayya.map(len, ['a'], item_id=str, partition_key=lambda _: ID, run_id=ID)")
    project.python()
    query = f"PapayyaRun='{project.id}' AND PapayyaItemId='a' AND PapayyaTenant='{project.id}'"
    query += " AND PapayyaStatus='completed' AND PapayyaOutcome='ok' AND WorkflowType='len'"

    [found] = until(
        lambda: json.loads(project.temporal.cli("workflow", "list", "-q", query, "-o", "json").stdout)
    )
    described = project.handle(found["execution"]["workflowId"], lambda handle: handle.describe())
    assert described.raw_description.workflow_execution_info.priority.fairness_key == project.id
    assert asyncio.run(described.memo())["Cost"] == "$0.000000, 0 tokens, 0 steps"


def test_items_run_where_search_attributes_cannot_be_registered(make_project, tmp_path, request):
    taken = [part for n in range(10) for part in ("--search-attribute", f"Taken{n}=Keyword")]
    server = Temporal(tmp_path, *taken)
    request.addfinalizer(server.kill)
    project = make_project(server)
    project.write("print(papayya.map(abs, [-1, -2]))")

    output = project.python()
    assert output.count("Could not register search attributes") == 1 and "[1, 2]" in output


def test_a_failed_item_is_a_failed_workflow(project):
    project.write(APP)
    project.worker()
    shown = start(project, "execute", "answer", {"text": "break"}, check=False)
    assert shown.returncode == 1 and "LookupError: no such thing" in shown.stdout


def test_a_reused_workflow_id_needs_the_same_input(project):
    project.write(APP)
    project.worker()
    for _ in range(2):
        assert "Answer to one" in start(project, "execute", "answer", {"text": "one"}).stdout
    other = start(project, "execute", "answer", {"text": "two"}, check=False)

    assert other.returncode == 1 and "already used with a different input" in other.stdout
    assert project.effects == ["one"]


def test_while_no_worker_has_the_agent_the_item_says_so(project):
    project.write(APP)
    project.worker()
    start(project, "start", "misspelt", 1)

    assert "waiting for a worker that has agent 'misspelt'" in project.query(project.id)["reason"]
    assert "has agent 'misspelt'" in project.cli("status", project.id).stdout
    assert project.client.items.cancel(project.id)["status"] == "cancelled"
    assert closed(project, project.id) == WorkflowExecutionStatus.CANCELED


def test_signals_act_and_malformed_ones_are_recorded_and_ignored(project):
    project.write(APP)
    project.worker()
    id = project.client.items.create("waiter", 1)["run_id"]
    project.wait_for("began")
    for name, *input in (
        ["quarantine", "[1]"],
        ["resume", '{"by": 7}'],
        ["explode"],
        ["papayya.report", "7"],
        ["release"],
    ):
        signal(project, id, name, *input)

    ignored = until(lambda: len(found := project.query(id)["ignored_signals"]) == 5 and found)
    assert (
        "one JSON object" in ignored[0] and "no such signal" in ignored[2] and "not quarantine" in ignored[4]
    )
    assert project.query(id)["pending_steps"] == ["hang"]

    signal(project, id, "quarantine", '{"reason": "by signal", "request_id": "once"}')
    project.wait_until(id, status="quarantine", reason="by signal")
    signal(project, id, "release")
    signal(project, id, "quarantine", '{"reason": "by signal", "request_id": "once"}')
    project.open("hang")
    assert project.handle(id, lambda handle: handle.result()) == [1, "after"]
    assert project.effects.count("began") == 1


@pytest.mark.parametrize("how", ["client", "cancel", "terminate"])
def test_stopping_an_item_interrupts_its_step_and_the_ledger_agrees(make_project, temporal, how, request):
    on_postgres = how == "client"  # The three share the SQL that cancels an item.
    project = make_project(
        temporal, request.getfixturevalue("postgres").new_database() if on_postgres else None
    )
    project.write(APP)
    project.worker()
    id = project.client.items.create("waiter", 1)["run_id"]
    project.wait_for("began")
    if how == "client":
        project.client.items.cancel(id)
    else:
        project.temporal.cli("workflow", how, "--workflow-id", id)

    project.wait_for("interrupted")
    assert closed(project, id).name == ("TERMINATED" if how == "terminate" else "CANCELED")
    assert (project.client.items.get(id)["status"], project.effects) == (
        "cancelled",
        ["began", "interrupted"],
    )


def test_a_read_notices_a_termination_that_no_worker_saw(project):
    id = project.client.items.create("answer", 1)["run_id"]
    project.temporal.cli("workflow", "terminate", "--workflow-id", id)

    assert project.client.items.list(status="queued") == []
    assert project.client.items.get(id)["reason"] == "its workflow was terminated"
    with pytest.raises(WorkflowFailureError):
        project.handle(id, lambda handle: handle.result())


def test_a_reset_repeats_no_step(project):
    project.write(APP)
    project.worker()
    start(project, "execute", "answer", {"text": "once"})
    project.temporal.cli(
        "workflow", "reset", "-w", project.id, "--type", "FirstWorkflowTask", "--reason", "test"
    )

    assert project.handle(project.id, lambda handle: handle.result()) == {"answer": "Answer to once"}
    assert project.effects == ["once"]


def test_a_reset_in_mid_item_leaves_it_running(project):
    project.write(APP + "\n    @agent\n    async def two(n): return [ask('first')['id'], await hang()]")
    project.worker()
    start(project, "start", "two", 1)
    project.wait_for("began")
    project.temporal.cli(
        "workflow", "reset", "-w", project.id, "--type", "FirstWorkflowTask", "--reason", "test"
    )
    until(lambda: project.query(project.id)["pending_steps"] == ["hang"])
    project.open("hang")

    assert project.handle(project.id, lambda handle: handle.result()) == ["chatcmpl-1", 1]
    assert project.effects == ["first", "began"]


def test_histories_replay(project):
    project.write(APP)
    project.worker()
    items = project.client.items
    done, stopped = items.create("answer", {"text": "why?"})["id"], items.create("waiter", 1)["id"]
    project.wait_for("began")
    items.quarantine(stopped, "wait"), items.release(stopped), items.cancel(stopped)

    async def replay(handle):
        runner = UnsandboxedWorkflowRunner()
        replayer = Replayer(
            workflows=[ItemWorkflow],
            interceptors=[FenceInterceptor()],
            workflow_runner=runner,
            data_converter=DATA_CONVERTER,
        )
        return await replayer.replay_workflow(await handle.fetch_history())

    for id in (done, stopped):
        closed(project, id)
        assert project.handle(id, replay).replay_failure is None
