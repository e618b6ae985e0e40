"""A bad file or app is refused before anything is started."""

import re

import pytest
from commands import refusal
from echo_app import APP


@pytest.fixture
def project(make_project):
    return make_project()


@pytest.fixture
def app(project):
    project.write(APP)
    return project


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
    assert re.search(says, refusal(app, "run", "app.py", "--file", "rows.csv", *options))
    assert app.effects == []


def test_a_bad_app_is_one_line(project):
    project.write("x = 1\n1 / 0")
    assert "at app.py, line 7: ZeroDivisionError" in refusal(project, "worker", "app.py")
    assert "no file missing.py" in refusal(project, "worker", "missing.py")
    assert "has no agent" in refusal(project, "worker", "json")


@pytest.mark.parametrize(
    "command",
    [("run", "app.py", "--file"), ("runs", "submit", "app.py", "--file"), ("eval", "app.py")],
    ids=lambda command: command[0],
)
def test_every_command_that_reads_a_file_takes_its_encoding(app, command):
    (app.folder / "rows.jsonl").write_text('"é"\n', encoding="utf-8")
    assert "no-such-codec" in refusal(app, *command, "rows.jsonl", "--encoding", "no-such-codec")
