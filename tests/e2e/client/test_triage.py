"""Replays on workers, and a submitted run from the command line."""

import json
import re
import shlex
import threading

import pytest
from batch_app import CALL_USD, rows, serve
from commands import cli, refusal
from databases import postgres_project
from provider import chat
from servers import until
from triage_app import APP

import papayya


@postgres_project
def test_replaying_the_bad_slice_of_half_a_run_calls_only_for_those_items(each_project, provider):
    project, client, halfway = each_project, each_project.client, threading.Event()
    bad = {f"row {n}" for n in (1, 2, 4)}

    def answer(text):
        if int(text.split()[1]) >= 5:
            halfway.wait()
        return chat(text, "length" if text in cut else "stop")

    cut, provider.answer = set(bad), answer
    serve(project, provider, 2, concurrency=4)
    id = client.runs.create("job", rows(10), concurrency_cap=3)["id"]
    until(lambda: len(provider.asked) == 8 and client.runs.get(id)["degraded_count"] == 3)

    cut -= {"row 1", "row 4"}
    report = client.runs.wait(client.runs.replay(id)["id"])
    assert sorted(provider.asked[8:]) == sorted(bad)
    assert [report[key] for key in ("recovered", "still_not_ok", "newly_broken", "still_ok")] == [2, 1, 0, 0]
    assert report["cost_usd"] == report["source_cost_usd"] == pytest.approx(3 * CALL_USD)
    assert [row["group_id"] for row in client.triage.iter()] == [report["id"]]
    assert client.runs.replay(id)["item_count"] == 0

    halfway.set()
    assert client.runs.wait(id)["status"] == "completed"
    cut.add("row 0")
    report = client.runs.wait(client.runs.replay(id, outcome="any", fresh=True)["id"])
    # A fresh replay takes all ten rows, the three that were replayed before included.
    assert [report[key] for key in ("recovered", "still_not_ok", "newly_broken", "still_ok")] == [0, 1, 1, 8]


def test_a_replay_reuses_the_good_steps_before_the_first_bad_one(project):
    project.write(APP)
    items = project.client.items
    first = project.worker(PAPAYYA_AGENT_VERSION="v1")
    source = items.wait(items.create("job", "long", item_id="key", partition_key="acme")["id"])
    first.stop()
    project.open("mended")
    project.worker(PAPAYYA_AGENT_VERSION="v2")

    def replayed(**options):
        (project.folder / "effects.log").unlink(missing_ok=True)
        answer = items.replay(source["id"], **options)
        return answer["reused_steps"], items.wait(answer["run_id"]), project.effects

    reused, record, effects = replayed()
    assert (reused, effects, record["outcome"], record["agent_version"]) == (1, ["ask long"], "ok", "v2")
    assert (record["replayed_from"], record["item_id"], record["partition_key"]) == (
        source["id"],
        "key",
        "acme",
    )
    assert [step["reused_from"] for step in items.steps(record["id"])] == [source["id"], None]
    assert items.get(source["id"])["dlq_disposition"] == "replayed"
    with pytest.raises(papayya.PapayyaAPIError, match="already replayed"):
        items.replay(source["id"])

    for options in ({"fresh": True}, {"from_step": 1}, {"from_step": "fetch"}):
        assert replayed(force=True, **options)[::2] == (0, ["fetch long", "ask long"])
    source = record
    reused, record, effects = replayed(force=True)
    assert (reused, effects, record["cost_usd"], record["output"]) == (2, [], 0, "long")


def test_a_replayed_step_whose_arguments_have_changed_runs(project):
    project.write(APP)
    items, first = project.client.items, project.worker()
    source = items.wait(items.create("job", "odd")["id"])
    first.stop()
    project.write(APP.replace("fetch(text))", "fetch(text.upper()))").replace('"odd" in', '"none" in'))
    project.worker()

    record = items.wait(items.replay(source["id"])["run_id"])
    assert (record["output"], [step["label"] for step in items.steps(record["id"])]) == (
        "ODD",
        ["fetch", "ask"],
    )


def test_a_submitted_run_from_the_command_line(project):
    project.write(APP)
    (project.folder / "rows.csv").write_text("id,text,who\n1,fine,a\n2,long,a\n3,good,b\n")
    submit = (
        "runs",
        "submit",
        "app.py",
        "--file",
        "rows.csv",
        "--tenant-column",
        "who",
        "--concurrency",
        "1",
    )
    id = json.loads(cli(project, *submit, "--budget", str(CALL_USD), "--json").stdout)["id"]
    assert cli(project, "triage", "quarantine", "3", "--reason", "ask legal").stdout.startswith("Quarantined")
    project.worker()

    shown = cli(project, "runs", "wait", id[:8], expect=3).stdout
    assert "budget_exceeded" in shown and re.search(r"\na +2 +0 +\$0.000210", shown) and "ask legal" in shown
    cli(project, *shlex.split(re.search("papayya (resume .*)", shown)[1])[:-1], "1")
    assert "Released 1 item" in cli(project, "triage", "retry", "3", "--wait").stdout
    assert re.search(r"rows.csv +completed +3 +1 +0 +\$0.000630", cli(project, "runs", "list").stdout)
    assert re.search(r"2 +job +completed +degraded", cli(project, "items", "list", "--run", id[:8]).stdout)
    assert "2  ask  degraded" in cli(project, "items", "stream", "2").stdout

    project.open("mended")
    assert "1 recovered" in cli(project, "replay", id[:8], "--wait").stdout


def test_a_run_whose_calls_were_not_stored_is_not_replayed_as_an_empty_one(project):
    project.write("""
        import contextlib

        @agent(ID)
        def job(handle):
            raise ValueError("no")

        with contextlib.suppress(ValueError):
            papayya.map(job, [sys.stdin], run_id=ID)
    """)
    project.python()
    assert "not stored whole" in refusal(project, "replay", project.id)
    with pytest.raises(papayya.PapayyaAPIError, match="Run their code again") as refused:
        project.client.runs.replay(project.id)
    assert refused.value.status == 409
    assert [run["id"] for run in project.client.runs.list(agent=project.id)] == [project.id]
