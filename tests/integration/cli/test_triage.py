"""`papayya triage` and `papayya replay --app`."""

import csv
import re
import shlex

import pytest
from batch_app import rows
from commands import cli, refusal, sharing
from triage_app import OWN_APP


@pytest.fixture
def project(here, make_project):
    return sharing(make_project(), here)


def test_triage_shows_the_problems_and_its_commands_deal_with_them(project):
    project.write(OWN_APP)
    texts = [
        f"{kind} {n}" for n in range(4) for kind in ("long", "fine", "good", "missing", "well", "nice")
    ] + ["odd"]
    (project.folder / "rows.csv").write_text("text\n" + "\n".join(texts))
    cli(
        project, "run", "app.py", "--file", "rows.csv", "--run-id", project.id, "--concurrency", "3", expect=1
    )

    shown = cli(project, "triage", "--agent", project.id).stdout
    assert re.match(r"9 items did not work: 3 problems, \$0.001\d spent\n", shown)
    assert f"4 degraded at ask in {project.id}, $0.000840: llm_stop_reason:length" in shown
    assert f"4 failed at fetch in {project.id}, $0.00: LookupError: no account <n> for <value>" in shown
    commands = [shlex.split(command) for command in re.findall("papayya (triage retry .*)", shown)]

    project.open("mended")
    (project.folder / "effects.log").unlink()
    for command in commands[:2]:
        assert "4 recovered, 0 still not ok" in cli(project, *command).stdout
    assert len(project.effects) == 4 + 2 * 4
    assert cli(project, "triage", "dismiss", commands[2][2]).stdout == "Dismissed 1 item.\n"
    assert cli(project, "triage", "--agent", project.id).stdout == "Nothing needs attention.\n"
    assert "any more" in refusal(project, *commands[2])

    assert "would overwrite" in refusal(project, "runs", "export", project.id, "--out", "rows.csv")
    assert "Since replayed: 8 items" in cli(project, "status", project.id).stdout
    cli(project, "runs", "export", project.id, "--out", "out.csv")
    with (project.folder / "out.csv").open(newline="") as file:
        assert sorted(row["outcome"] for row in csv.DictReader(file)) == ["failed"] + ["ok"] * 24


def test_a_replay_with_app_runs_only_its_own_items_and_only_on_that_code(project):
    project.write(OWN_APP)
    (project.folder / "rows.csv").write_text("text\nodd 1\nodd 2\nodd 3\nfine\n")
    command = ("run", "app.py", "--file", "rows.csv", "--run-id", project.id)
    assert "add --fresh" in cli(project, *command, expect=1).stdout
    assert "3 still not ok" in cli(project, "replay", project.id, "--app", "app.py", expect=1).stdout
    cli(project, *command, expect=1)
    assert project.client.triage.list(agent=project.id)["total"] == 3

    stale = project.worker()
    project.write(OWN_APP.replace('"odd" in', '"none" in'))
    assert "1 recovered" in cli(project, "replay", "1", "--app", "app.py").stdout
    assert "2 recovered" in cli(project, "replay", project.id, "--app", "app.py").stdout
    assert "Now ok: 3" in cli(project, *command).stdout and len(project.effects) == 8

    stale.stop()
    other = project.client.runs.create(project.id, rows(2))["id"]
    cli(project, "replay", "4", "--force", "--app", "app.py")
    assert (
        f"{other} of {project.id} has 2 items waiting for a worker"
        in cli(project, "triage", "--agent", project.id).stdout
    )


FAMILY = """
    @agent(ID + "-child")
    def child(n):
        if not os.path.exists("mended.open"):
            raise KeyError(n)
        return n

    @agent(ID)
    def parent(n):
        if os.path.exists("unset.open"):
            raise papayya.errors.SetupError("Install the driver.")
        return papayya.map(child, [n])
"""


def test_a_replay_with_app_of_a_child_replays_its_parent_and_reports_a_fault_of_setup(project):
    project.write(FAMILY)
    cli(project, "run", "app.py:parent", "7", "--run-id", project.id, expect=1)
    [parent] = project.client.items.list(run_id=project.id)
    [child] = project.client.items.list(parent_id=parent["id"])

    project.open("mended")
    assert "1 recovered" in cli(project, "replay", child["id"], "--app", "app.py:parent").stdout
    project.open("unset")
    assert "Install the driver." in refusal(project, "replay", parent["id"], "--force", "--app", "app.py")
