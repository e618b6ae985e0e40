"""When a task that a host needs ends, its items are released, and whoever depends on it is told."""

import pytest

pytestmark = pytest.mark.usefixtures("short_timeouts")

FAULTS = """
    from temporalio.bridge.worker import Worker as Core
    from papayya.worker.claimed_items import ClaimedItems

    def break_on_cue(owner, name):
        usual = getattr(owner, name)

        async def breaking(self):
            if not os.path.exists("broken.open"):
                work = asyncio.ensure_future(usual(self))
                cue = asyncio.ensure_future(await_gate("break"))
                await asyncio.wait([work, cue], return_when=asyncio.FIRST_COMPLETED)
                cue.cancel()
                if not work.done() and not os.path.exists("broken.open"):
                    work.cancel()
                    open("broken.open", "w").close()
                    raise RuntimeError("permission denied")
                return await work
            return await usual(self)

        setattr(owner, name, breaking)

    if os.environ.get("FAULT") == "poller":
        break_on_cue(Core, "poll_workflow_activation")
    elif os.environ.get("FAULT") == "watch":
        break_on_cue(ClaimedItems, "watch")

    @step
    def first(n):
        did(f"first {n}")
        open("break.open", "w").close()
        wait_for("broken")
        time.sleep(0.5)

    @step
    def second(n): return did(f"second {n}")

    @agent
    def job(n: int):
        try:
            return first(n) or second(n)
        except Exception as error:
            did(f"the body saw {type(error).__name__}")
            raise
"""


@pytest.mark.parametrize(("fault", "cause"), [("poller", "its Temporal worker"), ("watch", "the watch")])
def test_a_worker_records_its_steps_releases_its_items_and_exits(project, fault, cause):
    project.write(FAULTS)
    worker = project.worker(FAULT=fault)
    id = project.client.items.create("job", 1)["run_id"]

    said = worker.finish(1).splitlines()[-1]
    assert said.startswith(f"error: This process can run no more items, because {cause}")
    assert "permission denied" in said
    assert project.client.items.get(id)["status"] == "queued"
    project.worker()
    assert project.client.items.wait(id)["output"] == "second 1"
    assert project.effects == ["first 1", "second 1"]


@pytest.mark.soak_only
def test_papayya_run_exits_and_can_be_repeated(project):
    project.write(FAULTS)
    (project.folder / "rows.csv").write_text("n\n1\n2\n")
    command = ("run", "app.py", "--file", "rows.csv", "--concurrency", "1")

    assert "error: This process can run no more" in project.cli(*command, expect=1, FAULT="poller").stderr
    project.cli(*command)
    assert project.effects == ["first 1", "the body saw HostFailed", "second 1", "first 2", "second 2"]


def test_a_programs_calls_raise_and_a_plugins_worker_stops(project):
    project.write(
        FAULTS
        + """
    from temporalio import activity
    from temporalio.worker import Worker

    @activity.defn
    async def own(): pass

    async def beside_a_worker():
        client = papayya.Papayya()
        client.items.create("job", 7)
        plugins = [papayya.WorkerPlugin([job])]
        await Worker(await client.temporal(), task_queue=ID, activities=[own], plugins=plugins).run()

    for attempt in sys.argv[1:]:
        try:
            asyncio.run(beside_a_worker()) if attempt == "plugin" else job(1)
        except papayya.PapayyaError as error:
            print("raised:", error)
    """
    )

    called = project.python("app.py", "call", "call", FAULT="poller")
    assert called.count("raised: This process can run no more items") == 2
    [record] = project.client.items.list()
    assert record["pause_reason"] == "detached"
    project.client.items.cancel(record["id"])

    for gate in ("break", "broken"):
        (project.folder / f"{gate}.open").unlink()
    assert "raised: This process can run no more items" in project.python("app.py", "plugin", FAULT="poller")
    assert [record["input"] for record in project.client.items.list(status="queued")] == [7]


def test_papayya_serve_exits(project, model):
    project.write(
        FAULTS
        + """
    class Support(Agent):
        name = "support"
        model = "gpt-4o-mini"
    """
    )
    server = project.listening("serve", "app.py", "--no-auth", FAULT="poller")
    project.open("break")

    assert "error: This process can run no more items" in server.finish(1)


def test_an_item_whose_thread_cannot_start_is_released_and_tried_again(project):
    project.write("""
        import threading
        start = threading.Thread.start

        def start_unless_first(thread):
            if thread.name == "papayya-job" and not os.path.exists("effects.log"):
                did("refused")
                raise RuntimeError("can't start new thread")
            start(thread)

        threading.Thread.start = start_unless_first

        @agent
        def job(n): return did("ran")
    """)
    worker = project.worker()

    assert project.client.items.wait(project.client.items.create("job", 1)["run_id"])["output"] == "ran"
    assert project.effects == ["refused", "ran"]
    assert "can't start new thread" in worker.output
