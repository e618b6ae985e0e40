"""Checks what is submitted to workers, and turns it into the ledger's rows."""

import collections
import dataclasses
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.rows.run_rows import RunRow
from papayya._serialization import digests, values
from papayya._statuses import ItemStatus
from papayya.client.item_factory import describe_item
from papayya.client.resources.base import as_bad_request
from papayya.durable._records import ledger_rows
from papayya.durable.types import DurableRunConfig

_KEYS = ("input", "item_id", "partition_key", "metadata")
_LONGEST_DEADLINE = 366 * 86400
_PAGE_ITEMS = 500
_PAGE_CHARACTERS = 8 * 2**20

Deadline = float | timedelta | None
"""A time from now. A number is in seconds."""


def batch_fields(batch: object, deadline: object) -> dict[str, Any]:
    """Check the options `batch` and `batch_deadline`, and return a run's fields for them."""
    if not isinstance(batch, bool):
        raise ValueError(f"batch must be True or False, not {batch!r}.")
    if deadline is None:
        return {"batch": batch}
    seconds = deadline.total_seconds() if isinstance(deadline, timedelta) else deadline
    if (
        isinstance(seconds, bool)
        or not isinstance(seconds, int | float)
        or not 0 <= seconds <= _LONGEST_DEADLINE
    ):
        raise ValueError(
            f"batch_deadline must be a timedelta or seconds, from 0 to a year, not {deadline!r}."
        )
    if not batch:
        raise ValueError("batch_deadline says when to stop waiting for batches, so it needs batch=True.")
    return {"batch": True, "batch_seconds": float(seconds)}


def new_item(
    config: DurableRunConfig, input: Any, task_queue: str, **fields: Any
) -> tuple[ItemRow, str, Any]:
    """Describe a queued item. Return its row, its input as text, and its input as an encoded tree."""
    tree = values.encode(input, "The item's input")
    row = dataclasses.replace(
        ledger_rows.item_row(describe_item(config, None)),
        status=ItemStatus.QUEUED,
        submitted=True,
        call_style="input",
        task_queue=task_queue,
        input_fingerprint=digests.fingerprint(tree),
        **fields,
    )
    return row, values.write(tree, "The item's input"), tree


class SubmissionPages:
    """Gathers a run's items into pages of a bounded size.

    An item's queue position counts only its own tenant's items, so the run alternates between tenants
    whatever order their items came in.
    """

    def __init__(self, run: RunRow) -> None:
        self._run = run
        self._count = self._characters = 0
        self._per_tenant: collections.Counter[str | None] = collections.Counter()
        self._page: list[tuple[ItemRow, str | None]] = []

    def add(self, given: object) -> bool:
        """Check an item and add it to the page. Return whether the page is now full."""
        self._count += 1
        run = self._run
        with as_bad_request(f"Nothing was submitted, because of item {self._count:,}: "):
            if not isinstance(given, Mapping) or "input" not in given:
                raise ValueError('each item must be a dict like {"input": ..., "item_id": ...}.')
            if unknown := [key for key in given if key not in _KEYS]:
                raise ValueError(f"it has the key {unknown[0]!r}. An item takes only {', '.join(_KEYS)}.")
            config = DurableRunConfig(
                run.agent,
                run_id=digests.id_for(run.id, self._count),
                invocation_id=run.id,
                **{key: given.get(key) for key in _KEYS[1:]},
            )
            row, text, _ = new_item(config, given["input"], run.task_queue or "")
        self._per_tenant[row.partition_key] += 1
        position = self._per_tenant[row.partition_key]
        self._page.append((dataclasses.replace(row, queue_position=position), text))
        self._characters += len(text)
        return len(self._page) >= _PAGE_ITEMS or self._characters >= _PAGE_CHARACTERS

    def next_page(self) -> list[tuple[ItemRow, str | None]]:
        page, self._page, self._characters = self._page, [], 0
        return page
