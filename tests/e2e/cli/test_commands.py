import contextlib
import csv
import json
import os
import pty
import re
import signal
import subprocess
import sys

import pytest
from servers import until

APP = """
    import pydantic
    from provider import chat

    class Row(pydantic.BaseModel):
        text: str
        times: int = 1

    @llm
    def ask(text):
        did(text)
        if text == "wait":
            wait_for("model")
        if text == "break" and not os.path.exists("mended.open"):
            raise ValueError("bad \\x1b[31m [bold]row")
        if text == "broke" and not os.path.exists("mended.open"):
            while "fine" not in open("effects.log").read():  # Or the run's pause would hold that row too.
                time.sleep(0.05)
            raise papayya.CreditExhausted("top up")
        return chat(text, "length" if text == "long" else "stop")

    @agent
    def echo(row: Row): return ask(row.text)["choices"][0]["message"]["content"] * row.times
"""


@pytest.fixture
def app(project):
    project.write(APP)
    return project


def rows(project, *texts):
    (project.folder / "rows.csv").write_text(
        "id,text\n" + "".join(f"r{n},{t}\n" for n, t in enumerate(texts))
    )
    return "run", "app.py", "--file", "rows.csv", "--out", "out.jsonl"


def test_a_file_goes_in_and_results_come_out_in_order(each_project):
    project = each_project
    project.write(APP)
    command = (*rows(project, "fine", "long", "break", "good"), "--run-id", project.id)
    shown = project.cli(*command, expect=1).stdout

    for line in (
        r"completed +2 +\$0.000420",
        r"degraded +1 +\$0.000210",
        r"failed +1",
        r"total +4 +\$0.000630",
    ):
        assert re.search(line, shown)
    assert (
        re.search(r"1 degraded at ask, .*: llm_stop_reason:length\n +Example: r1 ", shown)
        and "bad \\x1b[31m [bold]row" in shown
    )
    fine, long, broken, good = project.jsonl("out.jsonl")
    assert fine == {
        "item_id": "r0", "status": "completed", "outcome": "ok", "reason": None, "output": "fine",
        "error": None, "cost_usd": 0.00021,
    }  # fmt: skip
    assert (long["outcome"], broken["status"], good["output"]) == ("degraded", "failed", "good")

    project.open("mended")
    project.cli(*command[:-2])
    assert sorted(project.effects) == ["break", "break", "fine", "good", "long"]
    assert json.loads(project.cli("status", project.id, "--json").stdout)["counts"] == {
        "completed": 3,
        "degraded": 1,
    }


def test_the_same_command_continues_after_a_kill_and_starts_afresh_once_finished(app):
    command = (*rows(app, "a", "b", "wait", "c"), "--concurrency", "1")
    first = app.start("-m", "papayya", *command)
    app.wait_for("wait")
    first.crash()
    app.open("model")
    [run] = until(lambda: [run for run in app.client.runs.list() if run["status"] != "running"])
    assert "Left out: 1 row" in app.cli("runs", "export", run["id"]).stderr

    assert f"Continuing run {run['id']}. It keeps 2 results" in app.cli(*command).stdout
    assert app.effects == ["a", "b", "wait", "wait", "c"]
    assert [row["output"] for row in app.jsonl("out.jsonl")] == ["a", "b", "wait", "c"]
    assert "Running every row again" in app.cli(*command).stdout and len(app.effects) == 9


def test_the_same_command_pays_for_nothing_after_a_replay(app):
    command = (*rows(app, "fine", "long"), "--run-id", app.id)
    app.cli(*command)
    app.cli("replay", app.id, "--app", "app.py")
    assert sorted(app.effects) == ["fine", "long", "long"]

    assert f"Continuing run {app.id}" in app.cli(*command[:-2]).stdout and len(app.effects) == 3


def test_a_run_waits_for_the_worker_that_took_its_item_over(app):
    command = rows(app, "wait")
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
    command = (*rows(app, "wait", "wait", "later"), "--concurrency", concurrency)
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
    command = rows(app, "broke", "fine")
    shown = app.cli(*command, expect=3).stdout
    assert (
        re.search("1 paused, .*: credit\n +Example: r0 ", shown)
        and app.jsonl("out.jsonl")[0]["outcome"] is None
    )
    app.open("mended")
    app.cli(*command, expect=3)

    app.worker()
    assert "Resumed" in app.cli("resume", re.search(r"papayya resume (\S+)", shown)[1]).stdout
    assert app.client.items.wait("r0")["status"] == "completed"
    app.cli(*command)
    assert sorted(app.effects) == ["broke", "broke", "fine"]


def test_a_cap_that_a_resume_raised_stays_raised(app):
    command = (*rows(app, *"abcdefgh"), "--budget", "0.0005", "--concurrency", "2", "--run-id", app.id)
    assert "--budget 0.002" in app.cli(*command, expect=3).stdout and len(app.effects) == 2
    assert re.search(r"not started +\d\n +total +8", app.cli("status", app.id).stdout)

    app.cli("resume", app.id, "--budget", "0.002")
    app.cli(*command)
    assert sorted(app.effects) == [*"abcdefgh"]


def test_edited_and_removed_rows_no_longer_count(app):
    app.cli(*rows(app, "break", "fine", "break"), "--run-id", app.id, expect=1)
    assert re.search(r"failed +0", app.cli(*rows(app, "mended", "fine"), "--run-id", app.id).stdout)


def test_one_input_prints_its_output_and_can_be_inspected(app):
    result = app.cli("run", "app:echo", '{"text": "long", "times": 2}')
    assert result.stdout == "longlong\n"
    id = re.search(r"item +(\S+)", result.stderr)[1]

    assert re.search(r"outcome +degraded\nreason +llm_stop_reason:length", app.cli("status", id[:6]).stdout)
    assert re.search(
        r'ask +degraded .*\$0.000210 +\{"text": "long"\} +llm_stop', app.cli("logs", id[:6]).stdout
    )
    [step] = json.loads(app.cli("logs", id, "--json").stdout)
    assert (step["label"], step["llm_total_tokens"]) == ("ask", 1100)
    assert "There is no item 'zzz'" in app.refusal("status", "zzz")


def test_the_run_of_one_input_stands_for_its_item(app):
    app.cli("run", "app.py", '{"text": "fine"}', "--run-id", app.id)
    assert json.loads(app.cli("items", "get", app.id, "--json").stdout)["output"] == "fine"
    app.cli(*rows(app, "a", "b"), "--run-id", f"two-{app.id}")
    assert "is a run, not an item" in app.refusal("items", "get", f"two-{app.id}")


def test_inputs_are_read_as_the_agent_declares_them(project):
    project.write("""
        @agent
        def text(words: str): return repr(words)

        @agent
        async def pair(name: str, age: int): return {"next": age + 1}
    """)
    assert project.cli("run", "app.py:text", "007").stdout == "'007'\n"
    assert project.cli("run", "app.py:text", "-", input="12").stdout == "'12'\n"
    assert json.loads(project.cli("run", "app.py:pair", '{"name": "a", "age": "3"}').stdout) == {"next": 4}
    assert "several agents: text, pair" in project.refusal("run", "app.py", "1")
    assert "no agent 'txt'. Use one of: text, pair" in project.refusal("run", "app.py:txt", "1")
    (project.folder / "rows.csv").write_text("Wordz\na\n")
    assert "has no words (it has Wordz)" in project.refusal("run", "app.py:text", "--file", "rows.csv")
    assert "not valid JSON" in project.refusal("run", "app.py:pair", "{name: 1}")
    assert "needs an INPUT" in project.cli("run", "app.py:text", expect=2).stderr


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.csv", '\ufefftext;times\r\n\r\n"a;\r\né";2\r\n'.encode()),
        ("rows.tsv", 'text\ttimes\n"a;\r\né"\t2\n'.encode("utf-16")),
        ("rows.json", b'[{"text": "a;\\r\\n\\u00e9", "times": 2}]'),
        ("rows.jsonl", b'\n{"text": "a;\\r\\n\\u00e9", "times": 2}\n'),
    ],
    ids=["csv", "tsv", "json", "jsonl"],
)
def test_file_formats(app, name, content):
    (app.folder / name).write_bytes(content)
    app.cli("run", "app.py", "--file", name, "--out", "out.jsonl")
    assert [(row["item_id"], row["output"]) for row in app.jsonl("out.jsonl")] == [("1", "a;\r\né" * 2)]


def test_a_blank_cell_where_no_text_fits_means_no_value(project):
    project.write("""
        import pydantic

        class Review(pydantic.BaseModel):
            text: str
            stars: int = 3

        @agent
        def whole(review: Review): return [review.text, review.stars]

        @agent
        def spread(text: str, note: str, weight: float | None, stars: int = 3): return [text, weight, stars]
    """)
    (project.folder / "rows.csv").write_text("text,stars,weight,note\n,,,x\n")
    for agent, output in (("whole", ["", 3]), ("spread", ["", None, 3])):
        project.cli("run", f"app.py:{agent}", "--file", "rows.csv", "--out", "out.jsonl")
        assert project.jsonl("out.jsonl")[0]["output"] == output


def test_csv_results_hold_no_formula(app):
    app.cli(*rows(app, "=1+1", "plain")[:-1], "out.csv", "--tenant-column", "text")
    with (app.folder / "out.csv").open(newline="") as file:
        assert [row["output"] for row in csv.DictReader(file)] == ["'=1+1", "plain"]
    assert app.client.items.get("r1")["partition_key"] == "plain"


@pytest.mark.parametrize(
    ("content", "options", "says"),
    [
        ("text,times\na,1\nb,many\n", [], "line 3: The input does not fit agent 'echo' .row.times.*'many'"),
        ("id,text\n1,a\n1,b\n", [], "line 3: The id '1' is also at rows.csv, line 2"),
        ("text\na\n", ["--id-column", "key"], "no column 'key'.*Its columns are text"),
        ("text,times\na,1,2\n", [], "line 2: 3 cells under 2"),
        ('text\n"a\n', [], "line 2: .*quotation marks"),
        ("text\n", [], "has no rows"),
        ("text\na\n", ["--out", "rows.csv"], "would overwrite"),
        ("text\na\n", ["--out", "missing/out.csv"], "folder that exists"),
    ],
)
def test_a_bad_file_is_refused_before_anything_runs(app, content, options, says):
    (app.folder / "rows.csv").write_text(content)
    assert re.search(says, app.refusal("run", "app.py", "--file", "rows.csv", *options))
    assert app.effects == []


def test_a_bad_app_is_one_line(project):
    project.write("x = 1\n1 / 0")
    assert "at app.py, line 7: ZeroDivisionError" in project.refusal("worker", "app.py")
    assert "no file missing.py" in project.refusal("worker", "missing.py")
    assert "has no agent" in project.refusal("worker", "json")


def test_a_terminal_gets_a_progress_bar(app):
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "papayya", *rows(app, "a", "long")]
    env = app.env(TERM="xterm", COLUMNS="120")
    with subprocess.Popen(command, cwd=app.folder, env=env, stdout=subprocess.DEVNULL, stderr=terminal):
        os.close(terminal)
        drawn = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(reader, 4096):
                drawn += chunk
    os.close(reader)

    assert b"2/2" in drawn and b"1 completed, 1 degraded  $0.0004" in drawn
