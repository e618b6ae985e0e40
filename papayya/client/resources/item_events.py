"""The methods of `client.items` that send events to an item, and that read its stream."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any, TypedDict

import pydantic_core

from papayya._control import operator_actions
from papayya._ledger.commands import decisions
from papayya._ledger.rows import item_rows, wait_rows
from papayya._serialization import digests
from papayya._util.options import CountOrZero, check_value
from papayya.client._queries import stream_reader
from papayya.client.resources.base import as_bad_request
from papayya.client.resources.item_reads import AsyncItemReads
from papayya.errors import BadArgument
from papayya.workflows.signals import read_event

_RECONCILE_SECONDS = 10


class SentEvent(TypedDict):
    run_id: str
    """The item's id."""
    request_id: str
    """Identifies the event among the item's `decisions`, which say if it is refused later."""
    delivered: bool
    """Whether a wait has taken the event. If not, it is kept for the item's next wait of that name."""


class AsyncItemEvents(AsyncItemReads):
    async def send(
        self,
        run_id: str,
        name: str,
        data: Any = None,
        *,
        idempotency_key: str | None = None,
        by: str | None = None,
    ) -> SentEvent:
        """Send an event to an item, for its `wait_for` to return. It needs no worker to be up.

        Args:
            run_id: The item's id.
            name: The event's name.
            data: JSON data, or a value that Pydantic can write as JSON, of up to 500,000 characters.
            idempotency_key: An item takes one event for each key, however often it is sent.
            by: Who sent it, for the record.

        Raises:
            PapayyaAPIError: 400 if the data does not fit the `type` of the open wait, which then stays
                open, and 409 if the item has finished.

        Example:
            client.items.send(item["id"], "paid", {"amount": 20})
        """
        if not isinstance(name, str):
            raise BadArgument(f"An event's name is text, not {name!r}.")
        return await self._send_event(run_id, {"name": name, "data": data, "by": by}, idempotency_key)

    async def answer(
        self, run_id: str, data: Any, *, question_id: str | None = None, by: str | None = None
    ) -> SentEvent:
        """Answer a question that an item waits on. Unlike an event, an answer is never kept for later.

        Args:
            run_id: The item's id.
            data: The answer.
            question_id: The `id` of one of the record's `waits`. It may be left out while only one question
                is open.
            by: Who answered, for the record.

        Raises:
            PapayyaAPIError: 400 if the answer does not fit the question's `type`, and 409 if the question
                was already answered or has expired.
        """
        return await self._send_event(run_id, {"data": data, "question_id": question_id, "by": by}, None)

    async def events(self, run_id: str, *, after: int | None = None) -> AsyncIterator[dict[str, Any]]:
        """Yield the tokens, tool calls, approvals and questions of an item on a worker, as they happen.

        Each event is a dict with a `type`, and all but the last have an `id`. The stream stays open while the
        item waits for an approval or an answer. It ends with a `run` event once the item has finished, or a
        fence has paused it. It can be read again, from any process, until a day after the item's end.

        Args:
            run_id: The item's id.
            after: The `id` of the last event that you have. By default the stream starts at its beginning.

        Example:
            for event in client.items.events(item["id"]):
                if event["type"] == "token":
                    print(event["text"], end="")
        """
        check_value("after", after, CountOrZero, BadArgument)
        id, position, checked = (await self._stored(run_id)).id, after or 0, time.monotonic()
        while True:
            page = await self._read(stream_reader.read_page, id, position)
            for event in page.events:
                position = event.get("id", position)
                yield event
            if page.is_last:
                return
            await self._call(asyncio.sleep(page.pause_seconds))
            if time.monotonic() - checked > _RECONCILE_SECONDS:  # Its workflow may have been terminated.
                await self._find(id)
                checked = time.monotonic()

    async def _stored(self, key: str) -> item_rows.ItemRow:
        """Find an item that the ledger has. One that only Temporal has yet is waited for."""
        while not (found := await self._find(key)).in_ledger:
            await self._call(asyncio.sleep(1))
        return found.row

    async def _send_event(self, key: str, fields: dict[str, Any], idempotency_key: str | None) -> SentEvent:
        with as_bad_request("Cannot send the event: "):
            data = pydantic_core.to_jsonable_python(fields["data"])
            event = wait_rows.Event(**read_event({**fields, "data": data}, is_answer=True).model_dump())
        found, workflows = await self._find(key), await self._workflows()
        request_id = None if idempotency_key is None else digests.digest(idempotency_key)
        if not found.in_ledger:  # Its workflow has its input, and keeps the event until a worker comes.
            request_id = request_id or digests.id_for(time.time_ns())
            body = {**fields, "data": data, "request_id": request_id}
            await self._call(workflows.signal(found.row.id, "event", body))
            return SentEvent(run_id=found.row.id, request_id=request_id, delivered=False)
        row, signal, is_taken = await self._write(
            decisions.send_event, found.row.id, event, fields["by"], request_id
        )
        await self._call(operator_actions.send_or_leave(workflows, row, signal))
        if is_taken and row.run_id != row.id:
            await self._call(operator_actions.wake_run(workflows, row.run_id))
        return SentEvent(run_id=row.id, request_id=signal.request_id, delivered=is_taken)
