"""Triage and replay."""

import csv
import json
import re
import shlex
import threading
import uuid

import pytest
from batch_app import CALL_USD, rows, serve
from provider import chat
from servers import until

import papayya

APP = """
    from provider import chat

    @step
    def fetch(text):
        did(f"fetch {text}")
        if "missing" in text and not os.path.exists("mended.open"):
            raise LookupError(f"no account {int(time.time() * 1e6)} for '{text}'")
        return text

    @llm
    def ask(text):
        did(f"ask {text}")
        return chat(text, "length" if "long" in text and not os.path.exists("mended.open") else "stop")

    @agent
    def job(text: str):
        reply = ask(fetch(text))["choices"][0]["message"]["content"]
        if "odd" in text:
            raise KeyError("topic")
        return reply
"""


@pytest.fixture
def troubled(client, monkeypatch):
    """An agent whose nine items have three problems, and one more that is quarantined."""
    monkeypatch.setenv("PAPAYYA_WORKLOAD_PAUSE_WINDOW", "0")
    name = str(uuid.uuid4())

    @papayya.agent(name)
    def job(run, n):
        run.llm_step("ask", lambda: chat("" if n < 4 else "fine"))()
        if n in (4, 5, 6):
            raise ValueError(f"order {n * 37} of {uuid.uuid4()} has no lines")
        if n == 7:
            run.step("ship", lambda: {}["address"])()

    papayya.map(
        job,
        range(9),
        run_id=name,
        item_id=str,
        partition_key=lambda n: f"{name}-{n % 2}",
        on_error="continue",
    )
    held = client.item(name)
    held.init()
    client.items.quarantine(held.id, "looks odd")
    return name


def test_clusters_fold_ids_and_numbers(client, troubled):
    found = client.triage.clusters(agent=troubled)
    assert [(c["count"], c["status"], c["step"], c["cause"]) for c in found] == [
        (4, "degraded", "ask", "llm_empty_content"),
        (3, "failed", None, "ValueError: order <n> of <id> has no lines"),
        (1, "failed", "ship", "KeyError: 'address'"),
        (1, "quarantine", None, "looks odd"),
    ]
    assert (found[1]["cost_usd"], found[1]["example"]["item_id"]) == (pytest.approx(3 * CALL_USD), "4")


def test_rows_come_in_pages_and_leave_once_dealt_with(client, troubled):
    triage, items = client.triage, client.items
    assert triage.list(agent=troubled, limit=0) == {"items": [], "next_cursor": None, "total": 9}
    assert [triage.list(agent=troubled, kind=kind)["total"] for kind in ("dlq", "quarantine", "paused")] == [
        8,
        1,
        0,
    ]
    assert [row["item_id"] for row in triage.iter(tenant=f"{troubled}-1", page_size=3)] == [
        "7",
        "5",
        "3",
        "1",
    ]
    held, failed = triage.list(agent=troubled, limit=2)["items"]
    assert (held["available_actions"], failed["available_actions"]) == (
        ["release", "discard"], ["replay", "dismiss", "acknowledge"],
    )  # fmt: skip

    record = items.dismiss(failed["run_id"])
    assert (record["status"], record["dlq_disposition"]) == ("failed", "skipped")
    for row in triage.iter(tenant=f"{troubled}-0", page_size=1):
        assert items.acknowledge(row["run_id"])["dlq_disposition"] == "acknowledged"
    assert triage.list(agent=troubled, kind="dlq")["total"] == 3

    def total(**filters):
        return items.cohort(run_id=troubled, **filters)["total"]

    assert [total(outcome=outcome) for outcome in (None, "degraded", "failed", "any")] == [3, 2, 1, 4]
    assert (
        total(include_triaged=True),
        total(since="2999-01-01T00:00:00Z"),
        total(until="2999-01-01T00:00:00Z"),
    ) == (8, 0, 3)
    assert items.cohort(run_id=troubled, limit=2)["truncated"]

    fine = items.list(run_id=troubled, item_id="8")[0]["id"]
    for status, refused in (
        (409, lambda: items.dismiss(failed["run_id"])),
        (409, lambda: items.acknowledge(fine)),
        (409, lambda: items.replay(fine)),
        (400, lambda: items.replay(fine, force=True, from_step="nowhere")),
        (400, lambda: triage.list(limit=201)),
        (400, lambda: triage.list(cursor="next")),
        (400, lambda: triage.list(kind="broken")),
        (400, lambda: items.cohort(since="yesterday")),
        (404, lambda: client.runs.replay("nothing")),
    ):
        with pytest.raises(papayya.PapayyaAPIError) as refusal:
            refused()
        assert refusal.value.status == status


def test_replaying_the_bad_slice_of_half_a_run_calls_only_for_those_items(each_project, provider):
    project, client, halfway = each_project, each_project.client, threading.Event()
    bad = {f"row {n}" for n in (1, 4, 7)}

    def answer(text):
        if int(text.split()[1]) >= 10:
            halfway.wait()
        return chat(text, "length" if text in cut else "stop")

    cut, provider.answer = set(bad), answer
    serve(project, provider, 2, concurrency=4)
    id = client.runs.create("job", rows(20), concurrency_cap=3)["id"]
    until(lambda: len(provider.asked) == 13 and client.runs.get(id)["degraded_count"] == 3)

    cut -= {"row 1", "row 4"}
    report = client.runs.wait(client.runs.replay(id)["id"])
    assert sorted(provider.asked[13:]) == sorted(bad)
    assert [report[key] for key in ("recovered", "still_not_ok", "newly_broken", "still_ok")] == [2, 1, 0, 0]
    assert report["cost_usd"] == report["source_cost_usd"] == pytest.approx(3 * CALL_USD)
    assert [row["group_id"] for row in client.triage.iter()] == [report["id"]]
    assert client.runs.replay(id)["item_count"] == 0

    halfway.set()
    assert client.runs.wait(id)["status"] == "completed"
    cut.add("row 0")
    report = client.runs.wait(client.runs.replay(id, outcome="any", fresh=True)["id"])
    assert (report["newly_broken"], report["still_ok"]) == (1, 16)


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


def test_no_work_is_done_by_both_an_item_and_its_replay(here):
    client, name, ran = papayya.Papayya(), str(uuid.uuid4()), []

    @papayya.agent(name)
    def job(run, text):
        ran.append(text)
        papayya.mark_degraded("odd")
        if text == "fails":
            raise ValueError("no")
        client.items.quarantine(run.id, "look at this")

    def run():
        return papayya.map(
            job,
            ["fails", "replayed", "discarded", "held"],
            run_id=name,
            item_id=f"{name}-{{}}".format,
            on_error="continue",
        )

    run()
    client.items.replay(f"{name}-replayed")
    client.items.discard(f"{name}-discarded")
    replay = client.runs.replay(name)

    assert [item["input"] for item in client.items.list(run_id=replay["id"])] == ["fails"]
    assert client.runs.get(name)["counts"] == {"failed": 1, "cancelled": 2, "quarantine": 1}
    assert "is being replayed" in str(run()[0]) and len(ran) == 4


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


def test_triage_shows_the_problems_and_its_commands_deal_with_them(project):
    project.write(APP)
    texts = [
        f"{kind} {n}" for n in range(4) for kind in ("long", "fine", "good", "missing", "well", "nice")
    ] + ["odd"]
    (project.folder / "rows.csv").write_text("text\n" + "\n".join(texts))
    project.cli("run", "app.py", "--file", "rows.csv", "--run-id", project.id, "--concurrency", "3", expect=1)

    shown = project.cli("triage").stdout
    assert re.match(r"9 items did not work: 3 problems, \$0.001\d spent\n", shown)
    assert "4 degraded at ask in job, $0.000840: llm_stop_reason:length" in shown
    assert "4 failed at fetch in job, $0.00: LookupError: no account <n> for <value>" in shown
    commands = [shlex.split(command) for command in re.findall("papayya (triage retry .*)", shown)]

    project.open("mended")
    (project.folder / "effects.log").unlink()
    for command in commands[:2]:
        assert "4 recovered, 0 still not ok" in project.cli(*command).stdout
    assert len(project.effects) == 4 + 2 * 4
    assert project.cli("triage", "dismiss", commands[2][2]).stdout == "Dismissed 1 item.\n"
    assert project.cli("triage").stdout == "Nothing needs attention.\n"
    assert "any more" in project.refusal(*commands[2])

    assert "would overwrite" in project.refusal("runs", "export", project.id, "--out", "rows.csv")
    assert "Since replayed: 8 items" in project.cli("status", project.id).stdout
    project.cli("runs", "export", project.id, "--out", "out.csv")
    with (project.folder / "out.csv").open(newline="") as file:
        assert sorted(row["outcome"] for row in csv.DictReader(file)) == ["failed"] + ["ok"] * 24


def test_a_replay_with_app_runs_only_its_own_items_and_only_on_that_code(project):
    project.write(APP)
    (project.folder / "rows.csv").write_text("text\nodd 1\nodd 2\nodd 3\nfine\n")
    command = ("run", "app.py", "--file", "rows.csv", "--run-id", project.id)
    assert "add --fresh" in project.cli(*command, expect=1).stdout
    assert "3 still not ok" in project.cli("replay", project.id, "--app", "app.py", expect=1).stdout
    project.cli(*command, expect=1)
    assert project.client.triage.list()["total"] == 3

    stale = project.worker()
    project.write(APP.replace('"odd" in', '"none" in'))
    assert "1 recovered" in project.cli("replay", "1", "--app", "app.py").stdout
    assert "2 recovered" in project.cli("replay", project.id, "--app", "app.py").stdout
    assert "Now ok: 3" in project.cli(*command).stdout and len(project.effects) == 8

    stale.stop()
    other = project.client.runs.create("job", rows(2))["id"]
    project.cli("replay", "4", "--force", "--app", "app.py")
    assert f"{other} of job has 2 items waiting for a worker" in project.cli("triage").stdout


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
    id = json.loads(project.cli(*submit, "--budget", str(CALL_USD), "--json").stdout)["id"]
    assert project.cli("triage", "quarantine", "3", "--reason", "ask legal").stdout.startswith("Quarantined")
    project.worker()

    shown = project.cli("runs", "wait", id[:8], expect=3).stdout
    assert "budget_exceeded" in shown and re.search(r"\na +2 +0 +\$0.000210", shown) and "ask legal" in shown
    project.cli(*shlex.split(re.search("papayya (resume .*)", shown)[1])[:-1], "1")
    assert "Released 1 item" in project.cli("triage", "retry", "3", "--wait").stdout
    assert re.search(r"rows.csv +completed +3 +1 +0 +\$0.000630", project.cli("runs", "list").stdout)
    assert re.search(r"2 +job +completed +degraded", project.cli("items", "list", "--run", id[:8]).stdout)
    assert "2  ask  degraded" in project.cli("items", "stream", "2").stdout

    project.open("mended")
    assert "1 recovered" in project.cli("replay", id[:8], "--wait").stdout


def test_a_run_whose_calls_were_not_stored_is_not_replayed_as_an_empty_one(project):
    project.write("""
        import contextlib

        @agent
        def job(handle):
            raise ValueError("no")

        with contextlib.suppress(ValueError):
            papayya.map(job, [sys.stdin], run_id=ID)
    """)
    project.python()
    assert "not stored whole" in project.refusal("replay", project.id)
    with pytest.raises(papayya.PapayyaAPIError, match="Run their code again") as refused:
        project.client.runs.replay(project.id)
    assert refused.value.status == 409
    assert [run["id"] for run in project.client.runs.list()] == [project.id]
