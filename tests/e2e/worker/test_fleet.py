"""Callers beside workers, and workers of two versions."""

import shutil
from pathlib import Path

from servers import until

import papayya
from papayya._ledger.migrator import HEAD

APP = """
    @agent
    def double(n: int):
        return step(lambda: n * 2, label="double")()
"""
CALLER = """
    import itertools

    for number in itertools.count():
        wait_for(f"call-{number}")
        with papayya.Papayya().item("own", run_id=f"{ID}-{number}") as item:
            item.step("work", lambda: 1)()
        did(f"done-{number}")
"""
NEWER = """
    from temporalio import workflow
    from papayya.worker import shared_queues
    from papayya.workflows.item_display import ItemDisplay

    if os.environ.get("IS_NEWER"):
        shared_queues.PATCHES |= {"from-the-future"}
        update = ItemDisplay.update_history
        ItemDisplay.update_history = lambda *given: (workflow.patched("from-the-future"), update(*given))
"""


def ran_workflow_tasks(project, id):
    """The ids of the processes that ran a workflow's tasks."""
    done = (event.workflow_task_completed_event_attributes for event in project.events(id))
    return {int(each.identity.partition("@")[0]) for each in done if each.identity}


def test_a_caller_runs_workflows_only_while_no_worker_is_up(project):
    project.write(APP)
    project.write(CALLER, "caller.py")
    caller = project.start("caller.py")

    def call():
        number = len(project.effects)
        project.open(f"call-{number}")
        project.wait_for(f"done-{number}")
        return ran_workflow_tasks(project, f"{project.id}-{number}")

    assert call() == {caller.pid}
    worker = project.worker()
    until(lambda: call() == {worker.pid}, "the caller to leave the workflows to the worker")
    submitted = [project.client.items.create("double", n)["id"] for n in range(5)]
    assert [project.client.items.wait(id)["output"] for id in submitted] == [0, 2, 4, 6, 8]
    assert {pid for id in submitted for pid in ran_workflow_tasks(project, id)} == {worker.pid}

    worker.terminate()
    worker.finish(0)
    assert call() == {caller.pid}
    assert caller.output == ""


def test_a_patch_is_used_only_once_every_worker_knows_it(project):
    project.write(NEWER + APP)
    older = project.worker()
    project.worker(IS_NEWER="1")

    def is_patched():
        id = project.client.items.create("double", 2)["id"]
        assert project.client.items.wait(id)["output"] == 4
        return any(b"from-the-future" in event.SerializeToString() for event in project.events(id))

    assert not any(is_patched() for _ in range(8))
    older.terminate()
    older.finish(0)
    until(is_patched, "the newer worker to use its patch")
    assert "ondetermin" not in older.output


NEXT_MIGRATION = f"""
import sqlalchemy as sa
from alembic import op

revision, down_revision = "9000", {HEAD!r}

def upgrade():
    for table in ("papayya_steps", "papayya_runs", "papayya_items", "papayya_hosts"):
        op.add_column(table, sa.Column("future", sa.Text()))
"""
NEXT_RELEASE = """
    from papayya._ledger import migrator

    migrator.HEAD, migrator.__file__ = "9000", os.path.abspath("next/migrator.py")
    migrator.OLDEST_READER = os.environ.get("OLDEST_READER", migrator.OLDEST_READER)
"""
STEPS = """
    @agent
    def count(n: int):
        for index in range(4):
            step(lambda: (did(f"{n}.{index}"), index == 2 and wait_for("upgraded")), label=f"step-{index}")()
        return n
"""


def write_next_release(project):
    migrations = project.folder / "next/migrations"
    shutil.copytree(Path(papayya.__file__).parent / "_ledger/migrations", migrations)
    (migrations / "versions/9000_next.py").write_text(NEXT_MIGRATION)
    project.write(NEXT_RELEASE + STEPS, "next_app.py")


def test_an_older_worker_carries_on_while_a_newer_one_migrates_the_ledger(each_project):
    project = each_project
    project.write(STEPS)
    write_next_release(project)
    older = project.worker()
    ids = [project.client.items.create("count", n)["id"] for n in range(3)]
    project.wait_for("2.2")

    newer = project.start("-m", "papayya", "worker", "next_app.py")
    until(lambda: "Ready" in newer.output, "the newer worker to start")
    project.open("upgraded")
    assert [project.client.items.wait(id)["output"] for id in ids] == [0, 1, 2]
    older.terminate()
    assert "rror" not in older.finish(0)
    assert project.cli("run", "app.py:count", "3").stdout.strip() == "3"  # An older script still opens it.
    assert sorted(project.effects) == [f"{n}.{index}" for n in range(4) for index in range(4)]


def test_a_newer_ledger_that_does_not_allow_this_version_is_refused(project):
    write_next_release(project)
    project.open("upgraded")
    project.cli("run", "next_app.py:count", "1", OLDEST_READER="9000")

    assert "written by a newer papayya" in project.refusal("runs", "list")


def test_an_idle_run_sleeps_for_a_day_and_is_woken_when_its_items_move(project):
    project.write("""
        from papayya.workflows import run_workflow

        run_workflow._SETTLING_SECONDS = 1

        @agent
        def pay(n: int):
            return papayya.wait_for("paid")
    """)
    project.worker(PAPAYYA_SWEEP_SECONDS="1")
    run = project.client.runs.create("pay", [{"input": 1}])["id"]
    [item] = project.client.items.list(run_id=run)

    def sleeps():
        *_, last = project.events(run)
        return last.timer_started_event_attributes.start_to_fire_timeout.seconds == 86_400

    project.wait_until(item["id"], reason="waiting for event")
    until(sleeps, "the run's workflow to sleep")
    # No signal tells the run's workflow of this, as none does when an item's own timer fires.
    project.handle(item["id"], lambda handle: handle.cancel())
    assert project.handle(run, lambda handle: handle.result())["counts"] == {"cancelled": 1}
    signals = [e for e in project.events(run) if e.HasField("workflow_execution_signaled_event_attributes")]
    assert len(signals) <= 3
