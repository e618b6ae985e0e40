"""Work that outlasts a worker, or Temporal's memory of it."""

import asyncio
from datetime import timedelta

import pytest
from servers import Temporal, until
from temporalio.api.namespace.v1 import NamespaceConfig
from temporalio.api.workflowservice.v1 import UpdateNamespaceRequest

from papayya.worker._dev_server.supervisor import TUNING

pytestmark = pytest.mark.soak_only


@pytest.mark.parametrize("how", ["stopped", "killed"])
def test_a_worker_that_holds_200_long_items_is_restarted(each_project, how):
    project, count = each_project, 200
    project.write("""
        @step
        async def before(n): return did(f"before {n}")

        @step
        async def long(n): did(f"long {n}"); await await_gate("long"); return papayya.idempotency_key()

        @agent
        async def job(n): return [await before(n), await long(n)]
    """)

    def begun():
        return sum(each.startswith("long") for each in project.effects)

    first = project.worker("--concurrency", str(count))
    run_id = project.client.runs.create("job", [{"input": n} for n in range(count)])["id"]
    until(lambda: begun() == count, "every item to be in its long step")
    if how == "stopped":
        first.terminate()
        until(lambda: "Stopping" in first.output)
        first.terminate()  # The second signal gives up the steps in flight.
        first.wait()
    else:
        first.crash()
    project.worker("--concurrency", str(count))
    until(lambda: begun() == 2 * count, "every long step to be running again", 120)
    project.open("long")

    assert project.client.runs.wait(run_id)["counts"] == {"completed": count}
    assert sorted(project.effects) == sorted(
        f"{name} {n}" for n in range(count) for name in ("before", "long", "long")
    )


def test_a_run_goes_on_after_temporal_has_forgotten_its_finished_items(make_project, tmp_path, request):
    settings = ('system.namespaceMinRetentionLocal="1s"', 'history.retentionTimerJitterDuration="1s"')
    temporal = Temporal(tmp_path, *TUNING, *(f"--dynamic-config-value={each}" for each in settings))
    request.addfinalizer(temporal.kill)
    project = make_project(temporal)
    project.write("""
        @step
        def work(name):
            did(name)
            if name == "fails" and not os.path.exists("fixed.open"):
                raise papayya.NonRetriable("not yet")
            return name

        @step(needs_approval=True)
        def pay(): return did("paid")

        @agent
        def job(name): return [work(name), pay()][0] if name == "waits" else work(name)
    """)
    client, names = project.client, ["works", "fails", "waits"]

    async def shorten_retention():
        config = NamespaceConfig(workflow_execution_retention_ttl=timedelta(seconds=2))
        request = UpdateNamespaceRequest(namespace="default", config=config)
        await (await client.temporal()).workflow_service.update_namespace(request)

    def is_forgotten(name):
        return temporal.cli(
            "workflow", "describe", "-w", client.items.get(name)["id"], check=False
        ).returncode

    asyncio.run(shorten_retention())
    temporal.kill()  # Otherwise the server would go on with its cached retention for a while.
    temporal.start()
    project.worker(PAPAYYA_SWEEP_SECONDS="1")
    rows = [{"input": name, "item_id": name} for name in names]
    run_id = client.runs.create("job", rows, idempotency_key="once")["id"]
    project.wait_until("waits", pause_reason="approval")
    project.wait_until("works", status="completed")
    project.wait_until("fails", status="failed")
    until(lambda: is_forgotten("works") and is_forgotten("fails"), "retention to pass", 200)

    assert client.runs.get(run_id)["counts"] == {"completed": 1, "failed": 1, "paused": 1}
    assert "works" in project.cli("logs", "works").stdout
    assert "completed" in project.cli("status", "works").stdout
    assert client.runs.create("job", rows, idempotency_key="once")["id"] == run_id
    project.open("fixed")
    replayed = client.items.replay(client.items.get("fails")["id"])
    client.items.approve("waits")

    assert client.items.wait(replayed["run_id"])["output"] == "fails"
    project.wait_until("waits", status="completed")
    assert sorted(project.effects) == ["fails", "fails", "paid", "waits", "works"]
    until(lambda: project.open_workflows() == 0, "every workflow to close")
