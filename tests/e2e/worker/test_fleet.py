"""Callers beside workers, and workers of two versions."""

from servers import until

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
        update = ItemDisplay.update
        ItemDisplay.update = lambda self, state: (workflow.patched("from-the-future"), update(self, state))
"""


def events(project, id):
    return project.handle(id, lambda handle: handle.fetch_history()).events


def ran_workflow_tasks(project, id):
    """The ids of the processes that ran a workflow's tasks."""
    done = (event.workflow_task_completed_event_attributes for event in events(project, id))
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
        return any(b"from-the-future" in event.SerializeToString() for event in events(project, id))

    assert not any(is_patched() for _ in range(8))
    older.terminate()
    older.finish(0)
    until(is_patched, "the newer worker to use its patch")
    assert "ondetermin" not in older.output
