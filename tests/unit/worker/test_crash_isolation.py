"""When the items that a crash cut off may start again."""

import virtual_time

from papayya._ledger.rows.item_rows import ItemRow
from papayya.worker.crash_isolation import ALONE_SECONDS, GROUP_SIZE, OVERLAP_SECONDS, CrashIsolator

GROUP_SECONDS = 10


class Item:
    def __init__(self, isolator, crashes, run="run", parent=None):
        self.row = ItemRow(id="item", run_id=run, agent="job", crashes=crashes, parent_run_id=parent)
        self.is_stopped = False
        self._permit = isolator.add(self)

    @property
    def started(self):
        return self._permit is None or self._permit.done()


async def started_after(seconds, items):
    await virtual_time.advance(seconds)
    return [item.started for item in items]


def test_suspects_start_in_groups_and_all_of_them_once_the_time_is_up():
    async def check():
        isolator = CrashIsolator(GROUP_SECONDS)
        group = [Item(isolator, 1) for _ in range(GROUP_SIZE)]
        rest = [Item(isolator, crashes) for crashes in (1, 1, 0)]
        assert await started_after(1, group + rest) == [True] * GROUP_SIZE + [False] * 3
        group[0].row.crashes = 0  # It has recorded a step.
        assert await started_after(1, rest) == [True, False, False]
        assert await started_after(GROUP_SECONDS, rest) == [True] * 3

    virtual_time.run(check())


def test_a_lone_suspect_waits_for_others_and_holds_them_back_but_never_for_good():
    async def check():
        isolator = CrashIsolator(GROUP_SECONDS)
        endless = Item(isolator, 0)
        items = [Item(isolator, crashes) for crashes in (2, 0, 1, 2, 2)]
        assert endless.started
        await virtual_time.advance()
        assert await started_after(OVERLAP_SECONDS, items) == [False] * 5
        assert await started_after(1, items) == [True, False, False, False, False]
        items[0].row.crashes = 0  # It has recorded a step, and then it ends.
        isolator.remove(items[0])
        assert await started_after(GROUP_SECONDS + 1, items) == [True, False, False, True, False]
        assert await started_after(OVERLAP_SECONDS + 1, items) == [True, True, True, True, False]
        assert await started_after(ALONE_SECONDS, items) == [True] * 5

    virtual_time.run(check())


def test_a_lone_suspect_runs_beside_its_parent_and_a_stopped_item_waits_no_longer():
    async def check():
        isolator = CrashIsolator(GROUP_SECONDS)
        items = [Item(isolator, 2, "parents"), Item(isolator, 2, "children", "parents"), Item(isolator, 0)]
        assert await started_after(1, items) == [True, True, False]
        items[2].is_stopped = True
        assert await started_after(1, items) == [True] * 3

    virtual_time.run(check())
