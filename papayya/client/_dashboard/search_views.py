"""Reads for the search."""

from dataclasses import dataclass

from papayya._ledger.reports import search
from papayya.client._dashboard.pagination import Page
from papayya.client.ledger_values import ItemRow, RunRow
from papayya.client.resources.base import Resource

_PAGE_SIZE = 25


@dataclass(frozen=True)
class SearchResults:
    items: Page[search.Hit[ItemRow]]
    runs: Page[search.Hit[RunRow]]
    runs_of_items: dict[str, RunRow]
    """The runs that the items belong to, by id."""
    following: int
    """Where the next page starts."""


class SearchViews(Resource):
    async def find(self, text: str, start: int) -> SearchResults:
        """A page of the items and of the runs that match the text. `start` counts from 0."""
        items = await self._read(search.find_items, text, start, _PAGE_SIZE + 1) if text else []
        runs = await self._read(search.find_runs, text, start, _PAGE_SIZE + 1) if text else []
        runs_of_items = await self._read(search.runs_of, [hit.row for hit in items])
        return SearchResults(
            Page(items, _PAGE_SIZE), Page(runs, _PAGE_SIZE), runs_of_items, start + _PAGE_SIZE
        )
