"""Reads sessions and traces a page at a time, which their public stores cannot do."""

import json
from typing import Any

from papayya._ledger.reports import listings
from papayya.client._dashboard.pagination import Page
from papayya.client.resources.base import Resource, as_bad_request
from papayya.context._storage.database_sessions import readable_message
from papayya.errors import NotFound
from papayya.models._wire.request_cleanup import text_of
from papayya.tracing import Trace, trace_store

_PAGE_SIZE, _MESSAGES_PER_PAGE = 50, 100


class StoreViews(Resource):
    """Each page starts with the newest row that is older than `before`."""

    async def sessions(self, before: str | None) -> Page[dict[str, Any]]:
        """Sessions, each with its `id`, `updated_at`, `size`, `agents` and the text of its `opening`."""
        found = await self._read(listings.newest_sessions, before, _PAGE_SIZE + 1)
        for session in found:
            session["opening"] = text_of(json.loads(session.pop("first_message") or "{}").get("content"))
        return Page(found, _PAGE_SIZE)

    async def messages(self, id: str, before: int | None) -> Page[tuple[int, Any]]:
        """A session's messages, each as its position and a `SessionMessage`."""
        rows = await self._read(listings.newest_messages, id, before, _MESSAGES_PER_PAGE + 1)
        if rows is None:
            raise NotFound(f"There is no session {id!r}.")
        found = [(row.position, readable_message(row.created_at, row.item)) for row in rows]
        return Page(found, _MESSAGES_PER_PAGE)

    async def traces(self, before: str | None, filters: dict[str, str | None]) -> Page[Trace]:
        """The traces that match the filters `agent`, `status` and `session`. `before` is a start time."""
        with as_bad_request():
            started = None if before is None else float(before)
            found = await self._read(trace_store.search, _PAGE_SIZE + 1, before=started, **filters)
        return Page(found, _PAGE_SIZE)
