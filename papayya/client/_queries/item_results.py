"""Reads the results of items, as `client.runs.results` and the result files give them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypedDict, cast

from sqlalchemy import Connection

from papayya._statuses import RAN_TO_END
from papayya.client._queries import row_pairs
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


NOT_STARTED = ItemResult(
    item_id=None, status="queued", outcome=None, reason="not started", output=None, error=None, cost_usd=None
)


def read(db: Connection, ids: Sequence[str]) -> dict[str, ItemResult]:
    """Return the result of each of these items that exists. A replay stands in for its source."""
    return {id: _result_of(found) for id, found in row_pairs.read(db, ids).items()}


def with_rows(read: Callable[..., Any], ids: Sequence[str]) -> Iterator[tuple[Any, ItemResult]]:
    """Yield each item's whole row of its run's file, or else its input, with its result.

    `read` is the ledger's blocking read. It is called once for each page of items.
    """
    for start in range(0, len(ids), PAGE):
        for found in read(row_pairs.read, ids[start : start + PAGE]).values():
            yield found.cells, _result_of(found)


def _result_of(found: row_pairs.RowResult) -> ItemResult:
    record = dict(item_record(found.item, found.stored))
    if found.item.status not in RAN_TO_END:
        record["outcome"] = None
    return cast(ItemResult, {name: record[name] for name in NOT_STARTED})
