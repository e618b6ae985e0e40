"""A row that kills its process is found and held, and the rows beside it are not."""

import collections
import signal

import pytest
from servers import until

pytestmark = pytest.mark.usefixtures("short_timeouts")

POISONED = """
    @step
    def call(n):
        did(f"call {n}")
        if n == 3 and not os.path.exists("fixed.open"):
            wait_for("started")
            time.sleep(0.3)
            did("death")
            os.kill(os.getpid(), 9)
        wait_for("died")
        time.sleep(0.6 if open("effects.log").read().count("death") < 2 else 0)
        return n

    @agent
    def job(n: int): return call(n)
"""


def calls(project):
    return collections.Counter(effect for effect in project.effects if effect.startswith("call"))


def statuses(project):
    return collections.Counter(record["status"] for record in project.client.items.list())


def test_only_the_row_that_kills_its_worker_is_quarantined(project):
    project.write(POISONED)
    run = project.client.runs.create("job", [{"input": n} for n in range(25)])["id"]
    worker = project.worker()
    until(lambda: len(calls(project)) == 25, "every row to be in flight")
    project.open("started")
    worker.finish(-signal.SIGKILL)
    project.open("died")

    def settled():
        nonlocal worker
        if worker.poll() is not None:
            worker = project.start("-m", "papayya", "worker", "app.py")
        return statuses(project).keys() <= {"completed", "quarantine"}

    until(settled, "the run to settle", 200)
    [held] = project.client.items.list(run_id=run, status="quarantine")
    assert held["input"] == 3
    assert "died 3 times" in held["reason"] and "run alone" in held["reason"]
    assert (project.effects.count("death"), statuses(project)["completed"]) == (3, 24)
    # Every row was cut off by the first death, at most nine others by the second, and none by the third.
    assert calls(project).total() <= 2 * 24 + 9 + 3


@pytest.mark.soak_only
def test_repeating_a_command_gets_past_a_row_that_kills_it(make_project, temporal, postgres):
    project = make_project(temporal, postgres.new_database())
    project.write(POISONED)
    (project.folder / "rows.csv").write_text("n\n" + "".join(f"{n}\n" for n in range(6)))
    command = ("run", "app.py", "--file", "rows.csv")
    first = project.start("-m", "papayya", *command)
    until(lambda: len(calls(project)) == 6, "every row to be in flight")
    project.open("started")
    first.finish(-signal.SIGKILL)
    project.open("died")
    for _ in range(3):
        project.cli(*command, expect=-signal.SIGKILL)

    assert "died 4 times" in project.cli(*command, expect=3).output
    assert statuses(project) == {"completed": 5, "quarantine": 1}
    assert calls(project).pop("call 3") == 4 and calls(project).total() <= 4 + 5 * 3
    [held] = project.client.items.list(status="quarantine")
    project.open("fixed")
    project.client.items.release(held["id"])
    project.cli(*command)
    assert statuses(project) == {"completed": 6}


SLOW_ROWS = """
    import dataclasses
    from papayya import _runtime

    runtime = _runtime.current()
    runtime.timings = dataclasses.replace(runtime.timings, crash_group_seconds=float(sys.argv[1]))

    @step
    def call(n): did("call"); wait_for("answer")

    @agent
    def job(n): call(n)

    papayya.map(job, range(12), run_id=ID, concurrency=12)
"""


def restarted_after_a_crash(project, group_seconds):
    project.write(SLOW_ROWS)
    caller = project.start("app.py", group_seconds)
    project.wait_for("call", 12)
    caller.crash()
    return project.start("app.py", group_seconds)


def test_after_an_ordinary_crash_rows_start_in_groups_and_say_why_they_wait(project):
    caller = restarted_after_a_crash(project, "1000")
    project.wait_for("call", 12 + 10)

    def waiting():
        return [each for each in project.client.items.list() if "a few at a time" in (each["reason"] or "")]

    until(lambda: len(waiting()) == 2, "the other rows to say why they wait")
    assert project.effects.count("call") == 12 + 10
    project.open("answer")
    caller.finish()


def test_after_an_ordinary_crash_slow_rows_soon_all_run_together(project):
    caller = restarted_after_a_crash(project, "0.1")
    project.wait_for("call", 12 + 12)
    project.open("answer")
    caller.finish()


def test_a_parent_is_not_blamed_for_a_child_that_kills_the_process(project):
    project.write("""
        @agent
        def child(n):
            if n == 1:
                os.kill(os.getpid(), 9)
            return n

        @agent
        def parent(name):
            found = papayya.map(child, range(3), run_id=f"{ID}-children", on_error="continue")
            return [type(each).__name__ for each in found]

        print(papayya.map(parent, ["only"], run_id=ID))
    """)
    for _ in range(4):
        project.python(expect=-signal.SIGKILL)

    assert "[['int', 'WorkloadPaused', 'int']]" in project.python()
