"""`client.schedules`, and the schedules that code declares."""

import pytest
from commands import cli
from servers import until

import papayya


def fire(project, id):
    project.temporal.cli("schedule", "trigger", "--schedule-id", id)


def test_each_fire_is_one_run_and_a_schedule_can_be_changed(project):
    project.write("@agent\ndef job(text: str): return did(text)")
    client = project.client
    schedules = client.schedules
    project.worker()
    made = schedules.create("job", "30 6 1 1 *", timezone="Asia/Tokyo", input="first", budget_cents=5)
    assert made["next_run_at"][5:19] == "12-31T21:30:00" and made["enabled"]

    fire(project, made["id"])
    project.wait_for("first")
    assert schedules.update(made["id"], input="second", cron="@yearly")["budget_cents"] == 5
    until(lambda: project.open_workflows() == 0)
    fire(project, made["id"])
    project.wait_for("second")
    assert [client.runs.wait(run["id"])["status"] for run in client.runs.list()] == ["completed"] * 2
    assert client.items.list()[0]["metadata"] == {"schedule_id": made["id"]}

    assert (schedules.disable(made["id"])["next_run_at"], schedules.enable(made["id"])["enabled"]) == (
        None,
        True,
    )
    assert until(lambda: schedules.list("job"))[0]["input"] == "second" and not schedules.list("other")
    for status, refused in (
        (400, lambda: schedules.update(made["id"], crom="* * * * *")),
        (400, lambda: schedules.create("job", "61 * * * *")),
        (404, lambda: schedules.delete(made["id"]) and schedules.get(made["id"])),
    ):
        with pytest.raises(papayya.PapayyaAPIError) as raised:
            refused()
        assert raised.value.status == status


def test_a_workers_start_replaces_only_the_schedules_that_code_declares(project):
    app = '@papayya.schedule("0 0 1 1 *")\n@papayya.schedule("{}")\n@agent\ndef job(): did("fired")'
    schedules = project.client.schedules
    project.write(app.format("0 0 13 * FRI"))
    cli(project, "schedules", "create", "app.py", "0 0 2 2 *")
    first = project.worker()

    def listed():
        return {each["cron"]: each for each in schedules.list()}

    until(lambda: len(listed()) == 3)
    fire(project, listed()["0 0 13 * FRI"]["id"])
    project.wait_for("fired")
    assert "disabled" in cli(project, "schedules", "disable", listed()["0 0 1 1 *"]["id"][9:15]).stdout
    first.stop()
    project.write(app.format("0 0 3 3 *"))
    project.worker()

    until(lambda: listed().keys() == {"0 0 1 1 *", "0 0 2 2 *", "0 0 3 3 *"})
    assert not listed()["0 0 1 1 *"]["enabled"]
