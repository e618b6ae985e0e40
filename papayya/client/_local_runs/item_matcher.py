"""Matches all of a run's elements to the items that earlier passes left, without holding either in memory."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from papayya._ledger.commands import caller_runs
from papayya._ledger.commands.caller_runs import Standing
from papayya._ledger.ledger import Ledger
from papayya._util.scratch import Scratch
from papayya.durable._steps.waiter import Waiter

_PAGE = 2000
_SCHEMA = """
    CREATE TABLE items (id PRIMARY KEY, label, superseded, is_done, is_degraded, nanos) WITHOUT ROWID;
    CREATE TABLE matched (id PRIMARY KEY, label) WITHOUT ROWID;
"""


class Planned(NamedTuple):
    """An element that a run is to have: its place in the input, its item's id, and its `item_id`."""

    number: int
    id: str
    label: str | None


async def match_items(
    ledger: Ledger,
    run_id: str,
    planned: Iterable[Planned],
    waiter: Waiter,
    *,
    are_numbered: bool,
    on_match: Callable[[Planned, Standing], None] = lambda planned, standing: None,
) -> None:
    """Supersede every item that matches none of these elements, which are all that the run has.

    With `are_numbered`, each label is only a row's number, so the items are renumbered to match.
    """
    scratch, after = Scratch(_SCHEMA), 0
    while page := await waiter.result(ledger.read(caller_runs.standings, run_id, after, _PAGE)):
        rows = ((id, _packed(label), *rest) for _, id, label, *rest in page)
        scratch.execute_many("INSERT INTO items VALUES (?, ?, ?, ?, ?, ?)", rows)
        after = page[-1][0]

    def matched() -> Iterable[tuple[str, bytes | None]]:
        for each in planned:
            for found in scratch.execute(
                "SELECT is_done, is_degraded, nanos FROM items WHERE id = ?", each.id
            ):
                on_match(each, Standing(*found))
                yield each.id, _packed(each.label)

    scratch.execute_many("INSERT INTO matched VALUES (?, ?)", matched())
    label = "matched.label" if are_numbered else "coalesce(matched.label, items.label)"
    joined = f"SELECT id, {label} AS now, items.label AS before, superseded, matched.id IS NULL AS is_gone"
    joined += " FROM items LEFT JOIN matched USING (id)"
    for page in scratch.pages(f"SELECT id, now FROM ({joined}) WHERE now IS NOT before"):
        labels = {id: text and text.decode(errors="surrogatepass") for id, text in page}
        await waiter.result(ledger.write(caller_runs.relabel, labels))
    for page in scratch.pages(f"SELECT id, is_gone FROM ({joined}) WHERE is_gone != superseded"):
        await waiter.result(ledger.write(caller_runs.set_superseded, {id: bool(flag) for id, flag in page}))


def _packed(label: str | None) -> bytes | None:
    return None if label is None else label.encode(errors="surrogatepass")
