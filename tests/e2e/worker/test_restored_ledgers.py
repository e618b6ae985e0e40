"""An older ledger, restored beside the current Temporal."""

import contextlib
import sqlite3

import pytest
from servers import until
from temporalio.client import WorkflowFailureError

pytestmark = pytest.mark.usefixtures("short_timeouts")

APP = """
    @step
    def work(name): return did(name)

    @step
    def held(name):
        did(f"{name} held")
        wait_for("restored")
        return name

    @agent
    def job(kind):
        work(f"{kind} first")
        if kind.startswith("parked") and not os.path.exists("restored.open"):
            raise papayya.WorkloadPaused("not yet")
        if kind.startswith("running"):
            held(kind)
        return work(f"{kind} last")

    if __name__ == "__main__":
        with papayya.Papayya().item("script", run_id=f"{ID}-script"):
            work("script first"), held("script"), work("script last")
"""


def copy(source, target):
    with (
        contextlib.closing(sqlite3.connect(source)) as old,
        contextlib.closing(sqlite3.connect(target)) as new,
    ):
        old.backup(new)


@pytest.mark.soak_only
def test_items_and_runs_go_on_from_the_ledger_and_doctor_names_what_is_lost(project):
    project.write(APP)
    project.settings["PAPAYYA_SWEEP_SECONDS"] = "1"
    client = project.client
    ids = {kind: client.items.create("job", kind)["id"] for kind in ("running", "parked", "done")}
    run = client.runs.create("job", [{"input": f"{kind} row"} for kind in ids])["id"]
    caller = project.start("app.py")
    project.wait_for("script held")
    caller.crash()
    copy(project.folder / ".papayya/papayya.db", backup := project.folder / "backup.db")

    # Everything moves on, and more work is submitted.
    lost = {kind: client.items.create("job", f"{kind} lost")["id"] for kind in ("running", "parked")}
    lost_run = client.runs.create("job", [{"input": "running lost row"}])["id"]
    worker = project.worker()
    for times in (2, 3):
        caller = project.start("app.py")
        project.wait_for("script held", times)
        caller.crash()
    for kind in ("running", "running row", "running lost", "running lost row"):
        project.wait_for(f"{kind} held")
    parked = until(lambda: len(found := client.items.list(status="paused", agent="job")) == 3 and found)
    until(lambda: all(project.query(each["id"])["state"] == "paused" for each in parked))
    project.handle(ids["done"], lambda handle: handle.result())
    worker.crash()

    (project.folder / ".papayya").rename(project.folder / "damaged")
    project.settings["PAPAYYA_DATABASE_URL"] = f"sqlite:///{backup}"
    client = project.client
    said = project.cli("doctor", expect=1).output
    assert "it lacks the items or runs of 4 open workflows" in said
    assert "that Temporal saw finish" in said and ids["done"] in said

    project.open("restored")
    worker = project.worker("--concurrency", "1")
    for id in (lost["running"], lost_run):  # Before the script starts, as any host may be the one to notice.
        with pytest.raises(WorkflowFailureError):
            project.handle(id, lambda handle: handle.result())
        assert f"{id!r} has a workflow but is not in the ledger" in worker.output
    project.python()
    assert project.effects.count("script last") == 1
    assert [client.items.wait(id, timeout=90)["output"] for id in ids.values()] == [f"{k} last" for k in ids]
    assert client.runs.wait(run, timeout=90)["counts"] == {"completed": 3}
    assert project.handle(ids["parked"], lambda handle: handle.result()) == "parked last"
    assert "The ledger is older than the workflow" in worker.output and "Traceback" not in worker.output

    until(lambda: project.open_workflows() == 1, "only the parked workflow that was lost to stay open")
    assert lost["parked"] in project.cli("doctor", expect=1).output
    project.handle(lost["parked"], lambda handle: handle.terminate())
    until(lambda: project.open_workflows() == 0)
    assert "older than Temporal" not in project.cli("doctor").output
