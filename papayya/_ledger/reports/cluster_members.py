"""Lists the items of a cluster without loading their rows, since there may be very many."""

import collections

import sqlalchemy as sa

from papayya._ledger.reports.triage import Slice
from papayya._ledger.tables import items


def by_run(db: sa.Connection, cluster: Slice) -> dict[str, dict[str, int]]:
    """Map each run's id to its items in the cluster, as each item's id and number, oldest first."""
    query = sa.select(items.c.run_id, items.c.id, items.c.number).where(*cluster.conditions)
    found: dict[str, dict[str, int]] = collections.defaultdict(dict)
    for run_id, id, number in db.execute(query.order_by(items.c.number)):
        found[run_id][id] = number
    return dict(found)
