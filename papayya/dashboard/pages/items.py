"""One item at `/item`, and one of its values in full at `/value`."""

from typing import Any

from papayya.dashboard.page_request import PageRequest
from papayya.errors import NotFound

_STEPS_PER_PAGE = 100


async def item(request: PageRequest) -> dict[str, Any]:
    client = request.client
    record = await client.items.get(request["id"])
    detail = await client.item_views.detail(record["id"])
    steps = await client.item_views.steps(record["id"], request.number("after") or 0, _STEPS_PER_PAGE)
    decisions = await client.items.decisions(record["id"]) if detail.row else []
    return {"item": record, "steps": steps, "decisions": decisions, **vars(detail)}


async def value(request: PageRequest) -> Any:
    """The value that the field `part` names, of the item or of one of its steps. It has no template."""
    id, part = request["id"], request["part"]
    if (position := request.number("step")) is not None:
        steps = await request.client.item_views.steps(id, position - 1, 1)
        parts = {name: getattr(step, name) for step in steps for name in ("input", "output")}
    else:
        record: Any = await request.client.items.get(id)
        parts = {name: record[name] for name in ("input", "output", "traceback")}
        parts |= {f"call {each['call_id']}": each["arguments"] for each in record["interruptions"]}
    if part not in parts:
        raise NotFound(f"Item {id!r} has no such value.")
    return parts[part]
