"""Repeating `papayya run` finds its run, from another process or after the project has moved."""

import shutil

from continuation_app import APP
from databases import on_one_database
from servers import until

COMMAND = ("run", "app.py", "--file", "rows.csv", "--out", "out.jsonl")


def write_rows(project, *texts):
    project.write(APP)
    (project.folder / "rows.csv").write_text("\n".join(("text", *texts, "")))


@on_one_database("sqlite")
def test_two_commands_that_start_together_share_one_run_and_one_budget(each_project):
    project = each_project
    write_rows(project, "wait", *"abcdef")
    command = ("-m", "papayya", *COMMAND, "--budget", "0.0009")
    both = [project.start(*command) for _ in range(2)]
    until(lambda: any("Waiting for that command" in each.output for each in both))
    project.open("model")

    assert [each.wait() for each in both] == [3, 3]
    [run] = project.client.runs.list()
    assert len(project.effects) == len(set(project.effects)) == 4 and run["cost_usd"] <= 0.0009


def test_a_run_continues_after_its_folder_or_its_file_is_renamed(project):
    write_rows(project, "a", "b", "break")
    project.cli(*COMMAND, expect=1)
    [run] = project.client.runs.list()

    renamed = project.folder.rename(project.folder.with_name("renamed"))
    project.folder, project.processes, project.settings["PAPAYYA_HOME"] = (
        renamed,
        [],
        str(renamed / ".papayya"),
    )
    assert f"Continuing run {run['id']}" in project.cli(*COMMAND, expect=1).stdout

    (renamed / "rows.csv").unlink()
    (renamed / "mended.csv").write_text("text\na\nb\nc\n")
    assert f"Continuing run {run['id']}" in project.cli("run", "app.py", "--file", "mended.csv").stdout
    assert sorted(project.effects) == ["a", "b", "break", "break", "c"]


def test_a_copy_of_a_stopped_project_continues_its_run(project, make_project):
    write_rows(project, "a", "break")
    project.cli(*COMMAND, expect=1)
    copy = make_project(project.temporal)
    shutil.copytree(project.folder, copy.folder, dirs_exist_ok=True)

    assert "Continuing run" in copy.cli(*COMMAND, expect=1).stdout and copy.effects.count("a") == 1
