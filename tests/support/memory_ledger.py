"""The ledger's real operations on SQLite in memory, with a clock that the test moves."""

import contextlib
import itertools
import types
from unittest import mock

import sqlalchemy as sa

from papayya import _runtime
from papayya._ledger import tables
from papayya._ledger.commands import decisions
from papayya._ledger.limits.capacity import TenantLimits
from papayya._ledger.ownership import claims, hosts, leases
from papayya._ledger.rows import item_rows, run_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.rows.step_rows import StepRow
from papayya._statuses import ItemStatus, Outcome
from papayya._timings import Timings

LEASE_SECONDS = Timings.lease_seconds
NO_LIMITS = TenantLimits()

# One engine serves every test, so that each statement is compiled only once.
_ENGINE = sa.create_engine("sqlite://", poolclass=sa.StaticPool)
tables.metadata.create_all(_ENGINE)
with _ENGINE.begin() as _db:
    # A trigger sees every change of status, including one that bypasses `change_status`.
    _db.exec_driver_sql("CREATE TABLE transitions (old TEXT, new TEXT)")
    _db.exec_driver_sql(
        "CREATE TRIGGER log AFTER UPDATE OF status ON papayya_items "
        "BEGIN INSERT INTO transitions VALUES (old.status, new.status); END"
    )


class MemoryLedger(contextlib.ExitStack):
    """An empty ledger. Closing it discards what was written."""

    def __init__(self):
        super().__init__()
        self.now = 1_000_000.0
        self._numbers = itertools.count()
        self.db = self.enter_context(_ENGINE.connect())
        self.db.exec_driver_sql("BEGIN")
        self.enter_context(mock.patch.object(hosts, "time", types.SimpleNamespace(time=lambda: self.now)))
        self.enter_context(_runtime.use(_runtime.Runtime())).timings = Timings()

    def run(self, operation, /, *args, **kwargs):
        """Run an operation as its own transaction would: if it raises, it has written nothing."""
        raw = self.db.connection.driver_connection
        raw.execute("SAVEPOINT operation")
        try:
            return operation(self.db, *args, **kwargs)
        except BaseException:
            raw.execute("ROLLBACK TO operation")
            raise
        finally:
            raw.execute("RELEASE operation")

    def transitions(self):
        return set(map(tuple, self.db.exec_driver_sql("SELECT DISTINCT old, new FROM transitions")))

    def renew(self, *host_ids, queues=None):
        """Renew these hosts' leases. They are on another machine, so only a lease shows that one lives."""
        with mock.patch.object(hosts, "machine", lambda: "another machine"):
            for host_id in host_ids:
                self.run(hosts.renew, host_id, queues or {})

    def add_run(self, id="run", **fields):
        self.run(run_rows.create, run_rows.RunRow(id=id, **{"agent": "job", **fields}))

    def get_run(self, id="run"):
        return self.run(run_rows.get, id)

    def submit(self, id, **fields):
        usual = {"run_id": id, "agent": "job", "call_style": "input", "submitted": True}
        self.run(item_rows.create, ItemRow(id=id, status=ItemStatus.QUEUED, **{**usual, **fields}), "null")

    def get(self, id):
        return self.run(item_rows.get, id)

    def claim(self, id, host_id="host", limits=NO_LIMITS, *, again=False):
        """Claim as a worker. Returns the item, or the fence's violation."""
        claim = self.run(claims.for_worker, id, host_id, "v1", limits, again=again)
        return claim.row if isinstance(claim, claims.Claim) else claim

    def call(self, id, host_id="host", limits=NO_LIMITS, **fields):
        """Claim as a caller. Returns the item, or why it may not start."""
        new = ItemRow(id=id, **{"run_id": id, "agent": "job", **fields})
        claim = self.run(claims.for_caller, new, "null", host_id, limits, ())
        return claim.row if isinstance(claim, claims.Claim) else claim

    def commit(self, lease, label="step", outcome=Outcome.OK, cost_nanos=0, execution=None, new_at=None):
        step = StepRow(
            label=label,
            execution=execution or str(next(self._numbers)),
            outcome=outcome,
            reason=None if outcome == Outcome.OK else "empty",
            model=None,
            tokens=1,
            cost_nanos=cost_nanos,
            entry="{}",
            item_id=None,
            new_at=new_at,
        )
        return self.run(leases.commit_step, lease, step, 0, ())

    def release(self, lease, status=None, **fields):
        return self.run(leases.release, lease, leases.Release(status=status, **fields))

    def decide(self, id, action, **fields):
        """Returns the item, and the signal to send or the refusal."""
        return self.run(decisions.apply_from_client, id, decisions.Decision(action, **fields))


def lease_of(row):
    return leases.Lease(row.id, row.host_id, row.epoch)
