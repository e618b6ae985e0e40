"""`papayya run`, in the test's own process."""

import contextlib
import csv
import json
import os
import pty
import re
import threading

import pytest
from commands import cli, refusal, sharing, write_rows
from echo_app import OWN_APP


@pytest.fixture
def project(here, make_project):
    return sharing(make_project(), here)


@pytest.fixture
def app(project):
    project.write(OWN_APP)
    return project


def test_a_file_goes_in_and_results_come_out_in_order(each_here, make_project):
    project = sharing(make_project(), each_here)
    project.write(OWN_APP)
    command = (*write_rows(project, "fine", "long", "break", "good"), "--run-id", project.id)
    shown = cli(project, *command, expect=1).stdout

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
    cli(project, *command[:-2])
    assert sorted(project.effects) == ["break", "break", "fine", "good", "long"]
    assert json.loads(cli(project, "status", project.id, "--json").stdout)["counts"] == {
        "completed": 3,
        "degraded": 1,
    }


def test_the_same_command_pays_for_nothing_after_a_replay(app):
    command = (*write_rows(app, "fine", "long"), "--run-id", app.id)
    cli(app, *command)
    cli(app, "replay", app.id, "--app", "app.py")
    assert sorted(app.effects) == ["fine", "long", "long"]

    assert f"Continuing run {app.id}" in cli(app, *command[:-2]).stdout and len(app.effects) == 3


def test_a_cap_that_a_resume_raised_stays_raised(app):
    command = (*write_rows(app, *"abcdefgh"), "--budget", "0.0005", "--concurrency", "2", "--run-id", app.id)
    assert "--budget 0.002" in cli(app, *command, expect=3).stdout and len(app.effects) == 2
    assert re.search(r"not started +\d\n +total +8", cli(app, "status", app.id).stdout)

    cli(app, "resume", app.id, "--budget", "0.002")
    cli(app, *command)
    assert sorted(app.effects) == [*"abcdefgh"]


def test_edited_and_removed_rows_no_longer_count(app):
    cli(app, *write_rows(app, "break", "fine", "break"), "--run-id", app.id, expect=1)
    assert re.search(r"failed +0", cli(app, *write_rows(app, "mended", "fine"), "--run-id", app.id).stdout)


def test_one_input_prints_its_output_and_can_be_inspected(app):
    result = cli(app, "run", "app:echo", '{"text": "long", "times": 2}')
    assert result.stdout == "longlong\n"
    id = re.search(r"item +(\S+)", result.stderr)[1]

    assert re.search(r"outcome +degraded\nreason +llm_stop_reason:length", cli(app, "status", id[:6]).stdout)
    assert re.search(
        r'ask +degraded .*\$0.000210 +\{"text": "long"\} +llm_stop', cli(app, "logs", id[:6]).stdout
    )
    [step] = json.loads(cli(app, "logs", id, "--json").stdout)
    assert (step["label"], step["llm_total_tokens"]) == ("ask", 1100)
    assert "There is no item 'zzz'" in refusal(app, "status", "zzz")


def test_the_run_of_one_input_stands_for_its_item(app):
    cli(app, "run", "app.py", '{"text": "fine"}', "--run-id", app.id)
    assert json.loads(cli(app, "items", "get", app.id, "--json").stdout)["output"] == "fine"
    cli(app, *write_rows(app, "a", "b"), "--run-id", f"two-{app.id}")
    assert "is a run, not an item" in refusal(app, "items", "get", f"two-{app.id}")


def test_inputs_are_read_as_the_agent_declares_them(project):
    project.write("""
        @agent
        def text(words: str): return repr(words)

        @agent
        async def pair(name: str, age: int): return {"next": age + 1}
    """)
    assert cli(project, "run", "app.py:text", "007").stdout == "'007'\n"
    assert cli(project, "run", "app.py:text", "-", input="12").stdout == "'12'\n"
    assert json.loads(cli(project, "run", "app.py:pair", '{"name": "a", "age": "3"}').stdout) == {"next": 4}
    assert "several agents: text, pair" in refusal(project, "run", "app.py", "1")
    assert "no agent 'txt'. Use one of: text, pair" in refusal(project, "run", "app.py:txt", "1")
    (project.folder / "rows.csv").write_text("Wordz\na\n")
    assert "has no words (it has Wordz)" in refusal(project, "run", "app.py:text", "--file", "rows.csv")
    assert "not valid JSON" in refusal(project, "run", "app.py:pair", "{name: 1}")
    assert "needs an INPUT" in cli(project, "run", "app.py:text", expect=2).stderr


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
    cli(app, "run", "app.py", "--file", name, "--out", "out.jsonl")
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
        cli(project, "run", f"app.py:{agent}", "--file", "rows.csv", "--out", "out.jsonl")
        assert project.jsonl("out.jsonl")[0]["output"] == output


def test_csv_results_hold_no_formula(app):
    cli(app, *write_rows(app, "=1+1", "plain")[:-1], "out.csv", "--tenant-column", "text")
    with (app.folder / "out.csv").open(newline="") as file:
        assert [row["output"] for row in csv.DictReader(file)] == ["'=1+1", "plain"]
    assert app.client.items.get("r1")["partition_key"] == "plain"


def test_a_terminal_gets_a_progress_bar(app, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    (reader, writer), drawn = pty.openpty(), bytearray()

    def watch():
        with contextlib.suppress(OSError):
            while chunk := os.read(reader, 4096):
                drawn.extend(chunk)

    (watcher := threading.Thread(target=watch)).start()
    with os.fdopen(writer, "w") as terminal:
        cli(app, *write_rows(app, "a", "long"), terminal=terminal)
    watcher.join()
    os.close(reader)

    assert b"2/2" in drawn and b"1 completed, 1 degraded  $0.0004" in drawn
