"""Claims, commits, releases, evictions and decisions in any order, checked against a simple model."""

import dataclasses
from dataclasses import dataclass, field

import hypothesis
import pytest
from hypothesis import stateful
from hypothesis import strategies as st
from memory_ledger import LEASE_SECONDS, MemoryLedger, lease_of

from papayya._ledger.commands import decisions
from papayya._ledger.ownership import eviction, hosts, leases
from papayya._ledger.rows import item_rows, step_rows
from papayya._statuses import ITEM_TRANSITIONS, ItemStatus, Outcome
from papayya.errors import ItemBusy, ItemCancelled, WorkloadPaused

HOSTS = ("a", "b", "c")
ENDINGS = [None, ItemStatus.COMPLETED, ItemStatus.FAILED, ItemStatus.PAUSED, ItemStatus.QUARANTINE]
ACCEPTED_FROM = {
    "resume": {"paused"},
    "quarantine": {"queued", "running", "paused"},
    "release": {"quarantine"},
    "discard": {"quarantine"},
    "cancel": {"queued", "running", "paused", "quarantine"},
}
host_ids = st.sampled_from(HOSTS)


@dataclass
class Model:
    """What the ledger should say about the item."""

    status: str
    holder: str | None = None
    epoch: int = 0
    crashes: int = 0
    steps: dict = field(default_factory=dict)
    """The label, outcome and cost of each committed execution, in order."""


class Ownership(stateful.RuleBasedStateMachine):
    """Three hosts compete for one item. An attempt keeps its lease until it releases, however stale."""

    def __init__(self):
        super().__init__()
        self.ledger = MemoryLedger()
        self.lease_ends = {}
        self.attempts = []

    def teardown(self):
        self.ledger.close()

    @stateful.initialize(submitted=st.booleans())
    def create(self, submitted):
        for host in HOSTS:
            self.renew(host)
        self.submitted = submitted
        self.unhosted = ItemStatus.QUEUED if submitted else ItemStatus.PAUSED
        if submitted:
            self.ledger.submit("item")
            self.model = Model(ItemStatus.QUEUED)
        else:
            self.model = Model(ItemStatus.RUNNING)
            self.expect_granted(self.ledger.call("item", "a", call_style="input"), "a")
        self.row = self.ledger.get("item")

    def is_alive(self, host):
        return self.lease_ends[host] > self.ledger.now

    def is_on_offer(self):
        return self.model.holder is None and (self.model.status == ItemStatus.QUEUED or self.row.detached)

    def expect_granted(self, row, host):
        self.model.status, self.model.holder = ItemStatus.RUNNING, host
        self.model.epoch += 1
        assert lease_of(row) == leases.Lease("item", host, self.model.epoch)
        self.attempts.append(lease_of(row))

    def expect_no_write(self):
        assert self.ledger.get("item") == self.row

    def expect_eviction(self):
        """Free the item in the model if its holder is dead. Returns whether that puts it on offer."""
        if self.model.holder is None or self.is_alive(self.model.holder):
            return False
        self.model.holder = None
        if self.model.status != ItemStatus.RUNNING:
            return False
        self.model.crashes += self.row.fence is None  # Its body had started.
        too_many = self.row.fence is None and self.model.crashes > (2 if self.submitted else 3)
        self.model.status = ItemStatus.QUARANTINE if too_many else self.unhosted
        return not too_many

    def may_write(self, lease):
        """Whether the attempt holds the item. One that was evicted gets it back if nobody else came."""
        if lease.epoch == self.model.epoch and self.is_on_offer():
            self.model.status, self.model.holder = ItemStatus.RUNNING, lease.host_id
            self.model.crashes = max(self.model.crashes - 1, 0)
        return (lease.epoch, lease.host_id) == (self.model.epoch, self.model.holder)

    @stateful.rule(host=host_ids)
    def renew(self, host):
        self.ledger.renew(host)
        self.lease_ends[host] = self.ledger.now + LEASE_SECONDS

    @stateful.rule(seconds=st.sampled_from([LEASE_SECONDS - 1, LEASE_SECONDS]))
    def let_time_pass(self, seconds):
        self.ledger.now += seconds

    @stateful.rule(host=host_ids, again=st.booleans())
    def claim_as_worker(self, host, again):
        row = self.ledger.claim("item", host, again=again)
        is_repeat = (self.model.holder, self.model.status) == (host, ItemStatus.RUNNING)
        is_retry = again and self.model.status == ItemStatus.FAILED
        if is_repeat or is_retry or self.is_on_offer() or self.expect_eviction():
            self.expect_granted(row, host)

    @stateful.rule(host=host_ids)
    def claim_as_caller(self, host):
        holder, status = self.model.holder, self.model.status
        if holder not in (None, host) and self.is_alive(holder):
            refusal = ItemBusy
        elif status == ItemStatus.CANCELLED:
            refusal = ItemCancelled
        elif status in (ItemStatus.PAUSED, ItemStatus.QUARANTINE) and not self.row.detached:
            refusal = WorkloadPaused
        else:
            self.model.crashes = 0
            return self.expect_granted(self.ledger.call("item", host, call_style="input"), host)
        with pytest.raises(refusal):
            self.ledger.call("item", host, call_style="input")
        return self.expect_no_write()

    @stateful.precondition(lambda self: self.attempts)
    @stateful.rule(
        data=st.data(),
        label=st.sampled_from("xy"),
        outcome=st.sampled_from(list(Outcome)),
        cost=st.sampled_from([1, 10, None]),
        times=st.sampled_from([1, 2]),
    )
    def commit(self, data, label, outcome, cost, times):
        """A commit is repeated if its answer is lost."""
        lease, execution = data.draw(st.sampled_from(self.attempts[::-1])), str(len(self.model.steps))
        if self.may_write(lease):
            for _ in range(times):
                self.ledger.commit(lease, label, outcome, cost, execution)
            self.model.steps[execution] = (label, outcome, cost)
            self.model.crashes = 0
        else:
            with pytest.raises(leases.LeaseLost):
                self.ledger.commit(lease, label, outcome, cost, execution)
            self.expect_no_write()

    @stateful.precondition(lambda self: self.attempts)
    @stateful.rule(data=st.data(), ending=st.sampled_from(ENDINGS))
    def release(self, data, ending):
        lease = data.draw(st.sampled_from(self.attempts[::-1]))
        self.attempts.remove(lease)
        self.ledger.release(lease, ending)
        if not self.may_write(lease):
            return self.expect_no_write()
        self.model.holder = None
        if self.model.status == ItemStatus.RUNNING:  # Otherwise an operator's decision stands.
            self.model.status = ending or self.unhosted
            self.model.crashes = 0 if ending else self.model.crashes
        return None

    @stateful.precondition(lambda self: self.attempts)
    @stateful.rule()
    def start_body(self):
        """After a crash, a claimed item is not blamed for another until its body starts."""
        if (lease := self.attempts[-1]).host_id == self.model.holder:
            self.ledger.run(leases.start_deferred, lease)

    @stateful.rule()
    def evict(self):
        self.ledger.run(eviction.evict_dead_host, "item")
        self.expect_eviction()

    @stateful.rule(action=st.sampled_from(["resume", "quarantine", "release"]))
    def decide(self, action):
        row, signal = self.ledger.decide("item", action)
        if self.model.status not in ACCEPTED_FROM[action]:
            assert isinstance(signal, str)
            return self.expect_no_write()
        if action in ("cancel", "discard"):
            self.model.status = ItemStatus.CANCELLED
        elif action == "quarantine":
            self.model.status = ItemStatus.QUARANTINE
        else:
            self.model.status = ItemStatus.RUNNING if self.model.holder else self.unhosted
            self.model.crashes = 0 if action == "release" else self.model.crashes
        # Its signal arrives afterwards, and must not apply it again.
        again = self.ledger.run(
            decisions.apply_from_signal, "item", decisions.Decision(action), signal.request_id
        )
        assert again == (row, None)
        return None

    @stateful.precondition(lambda self: self.model.epoch >= 3)  # Little can happen afterwards.
    @stateful.rule(action=st.sampled_from(["cancel", "discard"]))
    def decide_to_end(self, action):
        self.decide(action)

    @stateful.invariant()
    def the_ledger_agrees_with_the_model(self):
        before, row, model = self.row, self.ledger.get("item"), self.model
        self.row = row
        assert (row.status, row.host_id, row.epoch) == (model.status, model.holder, model.epoch)
        assert type(row.status) is ItemStatus and row.crashes == model.crashes
        assert sum(lease.covers(row) for lease in self.attempts) <= 1

        assert row.epoch >= before.epoch and row.revision >= before.revision
        if (row.status, row.host_id, row.epoch) != (before.status, before.host_id, before.epoch):
            assert row.revision > before.revision

        costs = [cost for _, _, cost in model.steps.values()]
        latest = list({label: outcome for label, outcome, _ in model.steps.values()}.values())
        assert row.step_count == row.tokens == len(costs) == len(self.ledger.run(step_rows.entries, "item"))
        assert (row.cost_nanos, row.unpriced_steps) == (sum(filter(None, costs)), costs.count(None))
        assert (row.degraded_steps, row.failed_steps) == (latest.count("degraded"), latest.count("failed"))

        assert all(new in ITEM_TRANSITIONS[old] for old, new in self.ledger.transitions())


def run_machine(**settings):
    stateful.run_state_machine_as_test(
        Ownership, settings=hypothesis.settings(stateful_step_count=40, **settings)
    )


def test_the_ledger_follows_the_model():
    run_machine()


def ignore_the_epoch(patch):
    patch.setattr(leases.Lease, "covers", lambda lease, row: row.host_id == lease.host_id)


def evict_live_hosts(patch):
    patch.setattr(hosts, "is_alive", lambda db, host_id: False)


def keep_the_revision(patch):
    patch.setattr(leases, "clear_host", lambda db, row: item_rows.update(db, row, host_id=None))


def count_a_repeated_commit(patch):
    patch.setattr(step_rows, "_amend", lambda db, row, *_: item_rows.update(db, row, tokens=row.tokens + 1))


def overrule_the_operator(patch):
    lock = leases.lock_for_lease
    patch.setattr(
        leases, "lock_for_lease", lambda *args: dataclasses.replace(lock(*args), status=ItemStatus.RUNNING)
    )


@pytest.mark.soak_only
@pytest.mark.parametrize(
    "plant",
    [ignore_the_epoch, evict_live_hosts, keep_the_revision, count_a_repeated_commit, overrule_the_operator],
)
def test_the_machine_finds_a_planted_fault(monkeypatch, plant):
    plant(monkeypatch)
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        run_machine(phases=[hypothesis.Phase.generate], max_examples=500, report_multiple_bugs=False)
