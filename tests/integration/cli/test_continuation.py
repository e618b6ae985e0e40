"""Repeating `papayya run` pays for no row twice, and keeps each result with its row."""

import json
import re
import shutil

import pytest
from commands import cli, sharing
from continuation_app import OWN_APP

import papayya

COMMAND = ("run", "app.py", "--file", "rows.csv", "--out", "out.jsonl")


@pytest.fixture
def project(here, make_project):
    return sharing(make_project(), here)


def write_rows(project, *texts):
    project.write(OWN_APP)
    (project.folder / "rows.csv").write_text("\n".join(("text", *texts, "")))


def test_another_file_with_some_of_the_same_rows_gets_a_run_of_its_own_and_a_notice(project):
    write_rows(project, "a", "break")
    cli(project, *COMMAND, expect=1)
    [run] = project.client.runs.list(agent=project.id)
    (project.folder / "next").mkdir()
    shutil.copy(project.folder / "rows.csv", project.folder / "next")

    assert (
        f"--run-id {run['id']}" in cli(project, "run", "app.py", "--file", "next/rows.csv", expect=1).stdout
    )
    assert project.effects.count("a") == 2


def test_rows_without_ids_are_renumbered_everywhere_when_the_file_changes(each_here, make_project):
    project = sharing(make_project(), each_here)

    def run(*texts):
        write_rows(project, *texts)
        cli(project, *COMMAND, "--run-id", project.id)
        exported = map(json.loads, cli(project, "runs", "export", project.id).stdout.splitlines())
        expected = [(str(number), text) for number, text in enumerate(texts, 1)]
        for rows in (project.jsonl("out.jsonl"), exported):
            assert [(row["item_id"], row["output"]) for row in rows] == expected
        assert [(number, project.client.items.get(number)["output"]) for number, _ in expected] == expected

    run("apple", "banana")
    run("zebra", "apple", "banana")
    run("apple", "banana")
    assert sorted(project.effects) == ["apple", "banana", "zebra"]


def test_a_dismissed_row_stays_dismissed_and_is_not_paid_for_again(project):
    write_rows(project, "a", "break")
    cli(project, *COMMAND, expect=1)
    failed_at = project.client.items.get("2")["updated_at"]
    assert project.client.items.dismiss("2")["updated_at"] == failed_at

    shown = cli(project, *COMMAND, expect=1).stdout
    assert "Not tried again: 1 dismissed row" in shown and not re.search("retry what failed", shown)
    assert project.effects.count("break") == 1 and project.jsonl("out.jsonl")[1]["status"] == "failed"
    assert project.client.items.get("2")["dlq_disposition"] == "skipped"


def test_map_tries_a_dismissed_element_again_but_does_not_bring_it_back_to_triage(here, request):
    items, key = papayya.Papayya().items, f"{here.id}-{request.node.name}"
    for is_first in (True, False):
        with pytest.raises(ZeroDivisionError):
            papayya.map(lambda n: 1 / n, [0], item_id=lambda n: key, run_id=key + "-run")
        if is_first:
            items.dismiss(key)
    assert items.get(key)["dlq_disposition"] == "skipped"
