"""Providers' batches through crashes, from the command line and on workers."""

import collections
import json
import os

import psutil
import pytest
from billing_batches import Drop
from billing_provider import PRICES
from commands import write_rows
from databases import postgres_project
from runs import replies, texts
from servers import FULL_SIZE, until
from short_timeouts import set_timings, short_timeouts  # noqa: F401

pytestmark = pytest.mark.usefixtures("short_timeouts")

APP = """
import {sdk}

client = {sdk}.{client}(api_key="a key that only the code has", max_retries=0)

@agent
def reply(text: str) -> str:
    messages = [{{"role": "user", "content": text}}]
    return {call}
"""
APPS = {
    "openai": APP.format(
        sdk="openai",
        client="OpenAI",
        call='client.chat.completions.create(model="gpt-5.5", messages=messages).choices[0].message.content',
    ),
    "anthropic": APP.format(
        sdk="anthropic",
        client="Anthropic",
        call='client.messages.create(model="claude-haiku-4-5", max_tokens=200, messages=messages)'
        ".content[1].text",
    ),
}
STAGES = {
    "openai": ["upload", "before create", "create", "poll", "download", "delete"],
    "anthropic": ["before create", "create", "poll", "download", "delete"],
}


@pytest.fixture
def billing(billing, set_timings):  # noqa: F811
    set_timings(batch_poll=2, lease=3)
    billing.brain = lambda turn: f"Re: {turn.prompt}"
    return billing


def live_cost(billing):
    prices = (PRICES[turn.model, "default"] for turn in billing.answered)
    sizes = (len(json.dumps(turn.body)) // 4 for turn in billing.answered)
    return (
        sum(size * input + 100 * output for size, (input, output, _) in zip(sizes, prices, strict=True)) / 1e6
    )


def assert_paid_once_at_half(project, billing, rows):
    [run] = project.client.runs.list()
    assert collections.Counter(turn.prompt for turn in billing.received) == dict.fromkeys(rows, 1)
    assert sorted(each["output"] for each in project.client.runs.results(run["id"])) == sorted(replies(rows))
    assert run["cost_usd"] == pytest.approx(billing.bill) == pytest.approx(live_cost(billing) / 2)
    assert run["cost_priced"] and billing.batches.leftovers == []
    assert not any(b"only the code has" in path.read_bytes() for path in project.folder.rglob("*.db*"))


def kill_at(billing, stages, victim):
    """Kill a process just before the provider answers at each of these stages, in turn."""

    def on(stage):
        if stages[:1] == [stage]:
            del stages[0]  # The test reads the list as soon as it sees the process die.
            victim().crash()
            raise Drop

    billing.batches.on = on


def peak_megabytes(process, what, until_done):
    """The largest of the process's resident sizes in MB, until the condition holds."""
    peak = 0

    def look():
        nonlocal peak
        try:
            peak = max(peak, psutil.Process(process.pid).memory_info().rss // 2**20)
        except psutil.NoSuchProcess:
            return True
        return until_done()

    until(look, what, 3000)
    return peak


@pytest.mark.soak
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("api", ["openai", pytest.param("anthropic", marks=pytest.mark.soak_only)])
def test_a_command_that_is_killed_at_each_stage_sends_no_row_twice(project, billing, api):
    rows = texts(int(os.environ.get("BATCH_ROWS", 5000)) if FULL_SIZE else 8)
    stages = list(STAGES[api]) if FULL_SIZE else ["create", "download"]
    project.write(APPS[api])
    command = "-m", "papayya", *write_rows(project, *rows), "--batch"
    kill_at(billing, stages, lambda: project.processes[-1])
    peaks = []

    def count(status):
        return sum(run["counts"].get(status, 0) for run in project.client.runs.list())

    if FULL_SIZE:  # It is also killed while it stores requests, and while it finishes rows.
        peaks.append(
            peak_megabytes(
                first := project.start(*command), "storing", lambda: count("running") > len(rows) / 5
            )
        )
        first.crash()
    while stages:
        process = project.start(*command)
        peaks.append(
            peak_megabytes(process, "the next kill", lambda process=process: process.poll() is not None)
        )
        assert process.poll() == -9, process.output
    if FULL_SIZE:
        peaks.append(
            peak_megabytes(
                last := project.start(*command), "finishing", lambda: count("completed") > len(rows) / 5
            )
        )
        last.crash()
    peaks.append(
        peak_megabytes(process := project.start(*command), "the end", lambda: process.poll() is not None)
    )
    process.finish()

    print("Peak megabytes of each process:", peaks)
    assert_paid_once_at_half(project, billing, rows)
    assert [each["output"] for each in project.jsonl("out.jsonl")] == replies(rows)
    assert max(peaks) < 1.4 * peaks[0] + 20


@postgres_project
def test_no_worker_needs_to_be_up_while_a_batch_is_out(each_project, billing):
    project, rows, billing.batches.is_held = each_project, texts(12), True
    project.write(APPS["anthropic"])
    write_rows(project, *rows)
    worker = project.worker("--concurrency", "2")
    id = project.cli(
        "runs", "submit", "app.py", "--file", "rows.csv", "--batch", "--budget", "1"
    ).stdout.split()[1]
    until(lambda: "waiting for a batch" in (project.client.runs.get(id)["reason"] or ""))
    worker.crash()

    assert "waiting for a batch at the provider: 12 requests" in project.cli("status", id).stdout
    run = project.client.runs.get(id)
    assert (run["reserved_calls"], run["uncertain_calls"]) == (12, 0)
    billing.batches.finish(*billing.batches.open)
    project.workers(2, "--concurrency", "2")

    assert project.client.runs.wait(id)["status"] == "completed"
    assert_paid_once_at_half(project, billing, rows)
    until(lambda: project.open_workflows() == 0, "every workflow to close")


@pytest.mark.soak_only
@pytest.mark.parametrize("host", ["command", "worker"])
def test_a_run_that_is_cancelled_while_nothing_is_up_keeps_what_was_finished(project, billing, host):
    rows, billing.batches.is_held = texts(5), True
    project.write(APPS["openai"].replace('api_key="a key that only the code has", ', ""))
    command = *write_rows(project, *rows), "--batch"
    if host == "worker":
        project.cli("runs", "submit", "app.py", "--file", "rows.csv", "--batch")
    process = project.worker() if host == "worker" else project.start("-m", "papayya", *command)
    [batch] = until(lambda: billing.batches.open)
    [run] = until(
        lambda: [each for each in project.client.runs.list() if "waiting for a" in (each["reason"] or "")]
    )
    until(lambda: billing.batches.open and project.client.runs.get(run["id"]))
    process.stop() if host == "worker" else process.crash()
    billing.batches.work(batch, 2)

    assert "cancelled" in project.cli("runs", "cancel", run["id"]).stdout
    if host == "worker":
        assert batch.state == "cancelling"
        project.worker()
    else:
        assert "Collecting what its batches had finished" in project.cli(*command, expect=1).stdout

    run = project.client.runs.wait(run["id"])
    assert run["counts"] == {"completed": 2, "cancelled": 3} and run["cost_usd"] == pytest.approx(
        billing.bill
    )
    assert len(billing.received) == 2 and billing.batches.leftovers == []


@pytest.mark.soak_only
def test_a_batch_that_another_key_cannot_see_is_not_sent_again(project, billing):
    rows, billing.batches.is_held = texts(3), True
    project.write(APPS["openai"])
    command = "-m", "papayya", *write_rows(project, *rows), "--batch"
    first = project.start(*command)
    until(lambda: "waiting for a batch" in first.output)
    first.crash()
    billing.batches.is_held = False

    project.write(APPS["openai"].replace("a key that", "another key that"))
    second = project.start(*command)
    until(lambda: "which the provider does not show to this key" in second.output)
    second.crash()
    project.write(APPS["openai"])
    project.start(*command).finish()

    assert_paid_once_at_half(project, billing, rows)


def test_a_command_sends_its_own_batches_beside_workers_that_lack_its_key(project, billing):
    project.write("@agent\ndef other(text: str): ...")
    project.worker()
    project.write(APPS["openai"])
    project.cli(*write_rows(project, *(rows := texts(2))), "--batch")
    assert_paid_once_at_half(project, billing, rows)
