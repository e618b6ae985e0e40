"""Reads the results of items, as `client.runs.results` and the result files give them."""

from collections.abc import Sequence
from typing import Any, TypedDict

from sqlalchemy import Connection

from papayya._ledger.commands import replays
from papayya._ledger.rows import item_rows
from papayya._statuses import RAN_TO_END
from papayya.durable._records.client_records import item_record

PAGE = 200
"""How many results to read at once."""


class ItemResult(TypedDict):
    item_id: str | None
    status: str
    outcome: str | None
    """`None` unless the item completed or failed."""
    reason: str | None
    output: Any
    error: str | None
    cost_usd: float | None


COLUMNS = tuple(ItemResult.__annotations__)


def read(db: Connection, ids: Sequence[str]) -> dict[str, ItemResult]:
    """Return the result of each of these items that exists. A replay stands in for its source."""
    found: dict[str, Any] = {}
    for row, stored in item_rows.with_values(db, ids):
        latest = replays.current_version(db, row)
        record = dict(item_record(latest, stored if latest is row else item_rows.values_of(db, latest.id)))
        if latest.status not in RAN_TO_END:
            record["outcome"] = None
        found[row.id] = {name: record[name] for name in COLUMNS}
    return found
