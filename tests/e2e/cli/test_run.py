"""`papayya run` as a process: killed, signalled, and beside a worker."""

import re
import signal

import pytest
from commands import cli, write_rows
from echo_app import APP
from servers import until


@pytest.fixture
def app(project):
    project.write(APP)
    return project


def test_the_same_command_continues_after_a_kill_and_starts_afresh_once_finished(app):
    command = (*write_rows(app, "a", "b", "wait", "c"), "--concurrency", "1")
    first = app.start("-m", "papayya", *command)
    app.wait_for("wait")
    first.crash()
    app.open("model")
    [run] = until(lambda: [run for run in app.client.runs.list() if run["status"] != "running"])
    assert "Left out: 1 row" in cli(app, "runs", "export", run["id"]).stderr

    assert f"Continuing run {run['id']}. It keeps 2 results" in app.cli(*command).stdout
    assert app.effects == ["a", "b", "wait", "wait", "c"]
    assert [row["output"] for row in app.jsonl("out.jsonl")] == ["a", "b", "wait", "c"]
    assert "Running every row again" in app.cli(*command).stdout and len(app.effects) == 9


def test_a_run_waits_for_the_worker_that_took_its_item_over(app):
    app.settings.update(PAPAYYA_HEARTBEAT_SECONDS="3", PAPAYYA_PICKUP_SECONDS="2", PAPAYYA_SWEEP_SECONDS="1")
    command = write_rows(app, "wait")
    first = app.start("-m", "papayya", *command)
    app.wait_for("wait")
    first.crash()
    app.worker()
    app.wait_for("wait", times=2)
    second = app.start("-m", "papayya", *command)
    until(lambda: "Continuing run" in second.output)
    app.open("model")

    second.finish()
    assert app.effects == ["wait", "wait"] and app.jsonl("out.jsonl")[0]["output"] == "wait"


@pytest.mark.parametrize(("number", "concurrency"), [(signal.SIGINT, "1"), (signal.SIGTERM, "2")])
def test_a_signal_stops_a_run_without_repeating_anything(app, number, concurrency):
    command = (*write_rows(app, "wait", "wait", "later"), "--concurrency", concurrency)
    first = app.start("-m", "papayya", *command)
    app.wait_for("wait", times=int(concurrency))
    first.send_signal(number)
    until(lambda: "Stopping" in first.output)
    app.open("model")

    assert re.search(r"not started +\d\n +total +3 .*Run this command again", first.finish(expect=3), re.S)
    assert app.jsonl("out.jsonl")[-1]["reason"] == "not started"
    app.cli(*command)
    assert sorted(app.effects) == ["later", "wait", "wait"]


def test_paused_work_exits_3_and_can_be_resumed(app):
    command = write_rows(app, "broke", "fine")
    shown = app.cli(*command, expect=3).stdout
    assert (
        re.search("1 paused, .*: credit\n +Example: r0 ", shown)
        and app.jsonl("out.jsonl")[0]["outcome"] is None
    )
    app.open("mended")
    app.cli(*command, expect=3)

    app.worker()
    assert "Resumed" in cli(app, "resume", re.search(r"papayya resume (\S+)", shown)[1]).stdout
    assert app.client.items.wait("r0")["status"] == "completed"
    app.cli(*command)
    assert sorted(app.effects) == ["broke", "broke", "fine"]
