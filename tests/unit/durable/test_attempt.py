"""How an attempt opens, stops and releases its item, against a backend that the test controls."""

import contextlib
import time
from concurrent.futures import Future

import pytest

from papayya._fences import Fence, FenceViolation
from papayya._statuses import ItemStatus
from papayya._util.threads import done
from papayya.durable import DurableRunConfig, Item, MemoryStore
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._attempt.backend import AttemptStatus, Ending, OpenedItem
from papayya.durable._attempt.local_backend import LocalBackend
from papayya.durable._steps.waiter import Waiter, run_sync
from papayya.durable.item_creation import new_checkpoint
from papayya.durable.item_limits import Limits
from papayya.errors import ItemBusy

RELEASED, LOST = Ending(status=AttemptStatus.RELEASED), Ending(status=AttemptStatus.LOST)
CANCELLED = Ending(status=ItemStatus.CANCELLED)
FENCED = Ending.paused_by(FenceViolation(Fence.BUDGET, "budget"))


class Recording(LocalBackend):
    """Notes each write, in order."""

    def __init__(self, attempt, events):
        super().__init__(attempt, MemoryStore())
        self.events = events

    def save(self, entry, active_ms, replies=()):
        self.events.append(entry.label)
        return done(None)

    def close(self, ending, active_ms):
        self.events.append(ending.status)
        self.active_ms = active_ms
        return done(ending)


def attempt_with(opener, **options):
    return ItemAttempt(new_checkpoint(DurableRunConfig("job", "id"), None), opener, **options)


@pytest.fixture
def events():
    return []


@pytest.fixture
def item(events):
    return Item._on(attempt_with(lambda attempt: Recording(attempt, events).open()))


def test_a_stop_lets_the_running_step_be_recorded_before_the_item_is_released(item, events):
    def work():
        assert item._attempt.stop(RELEASED) and not item._attempt.released.done()
        return item.step("inner", abs)(-1)

    assert item.step(work)() == 1
    assert events == ["work", "work/inner", "work", "released"]  # The first only says that it has started.


def test_a_stop_that_does_not_wait_leaves_nothing_after_the_ending(item, events):
    with pytest.raises(ItemBusy):
        item.step("work", lambda: item._attempt.stop(LOST, now=True))()
    assert events == ["lost"]


@pytest.mark.parametrize(
    ("first", "second", "stored"),
    [
        (RELEASED, FENCED, FENCED),
        (RELEASED, CANCELLED, CANCELLED),
        (FENCED, LOST, LOST),
        (FENCED, RELEASED, FENCED),
        (CANCELLED, FENCED, CANCELLED),
    ],
)
def test_which_of_two_endings_is_stored(item, events, first, second, stored):
    assert item.step("work", lambda: [item._attempt.stop(first), item._attempt.stop(second)])() == [
        True,
        False,
    ]
    assert events == ["work", stored.status]


def test_an_ending_that_is_stored_is_not_replaced(item, events):
    item.complete()

    assert not item._attempt.stop(CANCELLED)
    assert (item._attempt.ending.status, events) == ("completed", ["completed"])


def test_an_attempt_that_is_stopped_before_it_opens_never_claims_its_item():
    attempt = attempt_with(pytest.fail)
    attempt.stop(LOST)

    assert attempt.released.result(0).status == "lost"
    with pytest.raises(ItemBusy):
        run_sync(attempt.open)


def test_a_claim_that_succeeds_after_its_caller_gave_up_is_released_with_its_earlier_time(events):
    class Interrupted(Waiter):
        async def result(self, future):
            raise KeyboardInterrupt

    claim = Future()
    attempt = attempt_with(lambda attempt: claim)
    with contextlib.suppress(KeyboardInterrupt):
        attempt.open(Interrupted(is_async=False)).send(None)
    attempt.stop(RELEASED)
    assert not attempt.released.done()

    backend = Recording(attempt, events)
    claim.set_result(OpenedItem(backend, attempt.checkpoint, earlier_ms=60_000))
    assert attempt.released.done() and events == ["released"] and backend.active_ms >= 60_000


def test_a_failed_opening_is_tried_again():
    refused = Future()
    refused.set_exception(ItemBusy("busy"))
    openers = [LocalBackend.opener(MemoryStore()), lambda attempt: refused]
    item = Item._on(attempt_with(lambda attempt: openers.pop()(attempt)))

    with pytest.raises(ItemBusy):
        item.init()
    assert item.complete().status == "completed"


def test_the_duration_limit_counts_earlier_attempts_but_not_sleep(events, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    attempt = attempt_with(
        lambda attempt: done(OpenedItem(Recording(attempt, events), attempt.checkpoint, earlier_ms=8000)),
        limits=Limits(max_duration_seconds=10),
    )
    run_sync(attempt.open)

    now[0] += 1
    with attempt.clock.paused(), attempt.clock.paused():
        now[0] += 50
        assert attempt.clock.item_ms == 9000
    attempt.check_duration()
    assert attempt.ending is None

    now[0] += 2
    attempt.check_duration()
    assert events == ["failed"] and isinstance(attempt.ending.error("id"), TimeoutError)
