"""A row that kills its process is found and held, and the rows beside it are not."""

import asyncio
import collections
import signal
from types import SimpleNamespace

from servers import until

from papayya._ledger.rows.item_rows import ItemRow
from papayya.worker import crash_isolation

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


def test_repeating_a_command_gets_past_a_row_that_kills_it(each_project):
    project = each_project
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


def test_after_an_ordinary_crash_slow_rows_all_run_again_together_and_say_why_they_wait(project):
    project.write("""
        from papayya.worker import crash_isolation
        crash_isolation.GROUP_SIZE = 2

        @step
        def call(n): did("call"); wait_for("answer")

        @agent
        def job(n): call(n)

        def tell_suspects_to_hurry():
            wait_for("hurry")
            crash_isolation.GROUP_SECONDS = 0.1

        import threading
        crash_isolation.GROUP_SECONDS = 1000
        threading.Thread(target=tell_suspects_to_hurry, daemon=True).start()
        papayya.map(job, range(6), run_id=ID, concurrency=6)
    """)
    caller = project.start("app.py")
    project.wait_for("call", 6)
    caller.crash()
    caller = project.start("app.py")
    project.wait_for("call", 8)

    def waiting():
        return [each for each in project.client.items.list() if "a few at a time" in (each["reason"] or "")]

    until(lambda: len(waiting()) == 4, "the other rows to say why they wait")
    assert project.effects.count("call") == 8
    project.open("hurry")
    project.wait_for("call", 12)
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


class Claimed:
    """The little that a lineup reads of a link."""

    def __init__(self, lineup, crashes):
        row = ItemRow(id="item", run_id="run", agent="job", crashes=crashes)
        self.reports, self.attempt = SimpleNamespace(row=row), SimpleNamespace(ending=None)
        self._turn = lineup.join(self, row)

    @property
    def started(self):
        return self._turn is None or self._turn.done()


def test_a_lone_suspect_waits_for_others_and_holds_them_back_but_never_for_good(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(crash_isolation, "time", clock)
    lineup = crash_isolation.Lineup()

    def after(seconds, *items):
        clock.now += seconds
        lineup.look()
        return [item.started for item in items]

    async def check():
        endless = Claimed(lineup, 0)
        items = [Claimed(lineup, crashes) for crashes in (2, 0, 1, 2, 2)]
        assert endless.started
        assert after(crash_isolation.COMPANY_SECONDS, *items) == [False] * 5
        assert after(1, *items) == [True, False, False, False, False]
        items[0].reports.row.crashes = 0  # It has recorded a step, and then it ends.
        lineup.leave(items[0])
        assert after(crash_isolation.GROUP_SECONDS + 1, *items) == [True, False, False, True, False]
        assert after(crash_isolation.COMPANY_SECONDS + 1, *items) == [True, True, True, True, False]
        assert after(crash_isolation.ALONE_SECONDS, *items) == [True] * 5

    asyncio.run(check())
