"""Finds the items that an action of triage applies to."""

import re
import shlex
from dataclasses import dataclass
from functools import partial
from typing import Annotated, TypedDict

from sqlalchemy import Connection

from papayya._ledger.reports import triage
from papayya._ledger.rows import item_rows
from papayya._util.options import MustBe
from papayya.client.replay_runs import ReplayRequest
from papayya.errors import BadArgument, NotFound, WrongState

# An empty filter would match every item, which is the opposite of what its caller can have meant.
_Filter = Annotated[str | None, MustBe("a text that is not empty", min_length=1)]


class Selection(TypedDict, total=False):
    """Narrows an action to some of a cluster's items."""

    shown: _Filter
    """The `shown` of the cluster's record. It leaves out items that have joined since that was read."""
    run_id: _Filter
    """Only the items of this run."""
    tenant: _Filter
    """Only the items with this `partition_key`."""
    limit: Annotated[int | None, MustBe("a whole number, 1 or more", ge=1)]
    """The most items to act on. The oldest come first."""


@dataclass(frozen=True)
class Targets:
    """One item, or the selected items of a cluster, which all have the same status and fence."""

    example: item_rows.ItemRow
    by_run: dict[str, dict[str, int]]
    """For each run, the ids of the items to act on, and their numbers in the ledger."""
    size: int = 1
    """How many items were selected, including those beyond the `limit`."""
    cluster: str | None = None
    """`None` if a single item was named."""

    @property
    def kind(self) -> triage.Kind | None:
        return triage.kind_of(self.example)

    def refuse_approvals(self) -> None:
        """A tool call has to be decided, and a question answered. Retrying its item would do neither."""
        if self.kind in ("approval", "question"):
            example = shlex.quote(self.example.id)
            what = "approval" if self.kind == "approval" else "answer"
            raise WrongState(f"That waits for an {what}. To answer it: papayya status {example}")

    def replay_requests(self, *, fresh: bool, by: str | None) -> list[ReplayRequest]:
        """A run's finished items are replayed together, so that its cap applies. Others go one by one."""
        self.refuse_approvals()
        requests, request = [], partial(ReplayRequest, fresh=fresh, by=by)
        for run_id, own in self.by_run.items():
            if self.cluster and self.kind == "dlq" and run_id not in own:
                numbers = tuple(own.values())
                requests += [request(run_id=run_id, cluster=self.cluster, numbers=numbers)]
            else:
                requests += [request(run_id=run_id, item=id) for id in own]
        return requests


def is_cluster_id(id: str) -> bool:
    return re.fullmatch("p[0-9a-f]{8}", id) is not None


def find(db: Connection, id: str, selection: Selection) -> Targets:
    """Find the selected items of the cluster with this id, or else the item with this id or key."""
    tenant, run_id, shown = selection.get("tenant"), selection.get("run_id"), selection.get("shown")
    if is_cluster_id(id):
        members = triage.Slice(cluster=id, run_id=run_id, partition_key=tenant, kind="all")
        if shown is not None:
            members = triage.as_shown(db, members, shown)
        by_run = triage.members_by_run(db, members, selection.get("limit"))
        if by_run and (newest := triage.page(db, members, limit=1)):
            return Targets(newest[0], by_run, triage.total(db, members), id)
    if row := item_rows.find(db, id, run_id):
        if shown is not None:
            raise BadArgument(f"shown is for a cluster, and {id!r} is one item. Leave it out.")
        if run_id not in (None, row.run_id):
            raise NotFound(f"Item {row.id!r} does not belong to run {run_id!r}.")
        if tenant not in (None, row.partition_key):
            raise NotFound(f"Item {row.id!r} does not belong to tenant {tenant!r}.")
        return Targets(row, {row.run_id: {row.id: row.number}})
    if is_cluster_id(id):
        raise NotFound(f"No item has the problem {id!r} any more. `papayya triage` shows what is left.")
    raise NotFound(f"There is no item or problem {id!r}. `papayya triage` shows what is left.")
