"""The dashboard's pages. Each function parses a request, and returns the variables for its template."""

from typing import Any

from papayya._statuses import Outcome
from papayya.dashboard import downloads
from papayya.dashboard.page_request import PageRequest
from papayya.dashboard.reasons import reason_of
from papayya.errors import BadArgument, NotFound
from papayya.evals import report_store
from papayya.tracing import trace_store

_STEPS_PER_PAGE = 100
_REPORTS_SHOWN, _CASES_PER_PAGE = 50, 100


async def runs(request: PageRequest) -> dict[str, Any]:
    """The list of runs, at `/`."""
    agent = request.get("agent")
    return {"agent": agent, **vars(await request.client.run_views.newest(agent, request.get("before")))}


async def run(request: PageRequest) -> dict[str, Any]:
    """One run, at `/run`."""
    client, wanted, start = request.client, downloads.filter_of(request), request.number("from") or 0
    detail = await client.run_views.detail(request["id"])
    results = await client.result_views.page(request["id"], wanted, start)
    others = await client.result_views.comparable_runs(detail.facts.summary.run)
    shown = {"results": results, "wanted": wanted, "start": start, "others": others}
    return {**shown, "decisions": await client.runs.decisions(request["id"]), **vars(detail)}


async def diff(request: PageRequest) -> dict[str, Any]:
    """Two runs side by side, at `/diff`."""
    client, start, problem = request.client, request.number("from") or 0, None
    a, b = [await client.run_views.find(request[name]) for name in "ab"]
    expected, field = request.get("expected"), request.get("field")
    try:
        found = await client.result_views.diff(a.id, b.id, expected, field, start)
    except BadArgument as error:  # The page still has to offer the columns and fields that there are.
        found, problem = await client.result_views.diff(a.id, b.id, None, None, start), str(error)
    sides = [side for row in found["rows"] for side in (row["a"], row["b"]) if side["outcome"] != Outcome.OK]
    reasons = {side["id"]: reason_of(await client.item_views.row(side["id"])) for side in sides}
    columns, fields = await client.result_views.names_in(b.id)
    chosen = {"a": a, "b": b, "expected": expected, "field": field, "start": start, "problem": problem}
    return {"diff": found, "reasons": reasons, "columns": columns, "fields": fields, **chosen}


async def item(request: PageRequest) -> dict[str, Any]:
    """One item, at `/item`."""
    client = request.client
    record = await client.items.get(request["id"])
    detail = await client.item_views.detail(record["id"])
    steps = await client.item_views.steps(record["id"], request.number("after") or 0, _STEPS_PER_PAGE)
    decisions = await client.items.decisions(record["id"]) if detail.row else []
    return {"item": record, "steps": steps, "decisions": decisions, **vars(detail)}


async def search(request: PageRequest) -> dict[str, Any]:
    """The items and runs that match an id or a name, at `/search`."""
    text = request["q"].strip()
    return {"q": text, **vars(await request.client.search_views.find(text, request.number("from") or 0))}


async def tenants(request: PageRequest) -> dict[str, Any]:
    """The tenants of a run, of an agent or of the whole ledger, at `/tenants`."""
    agent, start = request.get("agent"), request.number("from") or 0
    name = (request.get("name") or "").strip() or None
    if (period := request.get("period")) not in (None, "all"):
        raise BadArgument(f"There is no period {period!r}.")
    found = await request.client.run_views.tenants(
        request.get("run"), agent, is_recent=period is None, name=name, start=start
    )
    return {"agent": agent, "name": name, "period": period, "start": start, **vars(found)}


async def agents(request: PageRequest) -> dict[str, Any]:
    """The list of agents, at `/agents`."""
    return vars(await request.client.run_views.agents())


async def inbox(request: PageRequest) -> dict[str, Any]:
    """Everything that waits for a person, at `/inbox`."""
    return vars(await request.client.inbox_views.contents(request.number("before")))


async def cluster(request: PageRequest) -> dict[str, Any]:
    """The items with one cause, at `/cluster`."""
    id, reads = request["id"], request.client.inbox_views
    items = await reads.cluster_items(id, request.number("before"))
    return {"id": id, "items": items, "cluster": await reads.cluster(id)}


async def sessions(request: PageRequest) -> dict[str, Any]:
    """The list of sessions, at `/sessions`."""
    return {"sessions": await request.client.store_views.sessions(request.get("before"))}


async def session(request: PageRequest) -> dict[str, Any]:
    """One session's turns, at `/session`."""
    id = request["id"]
    return {"id": id, **vars(await request.client.store_views.session(id, request.number("before")))}


async def traces(request: PageRequest) -> dict[str, Any]:
    """The list of traces, at `/traces`."""
    filters = {name: request.get(name) for name in ("agent", "status", "session")}
    found = await request.client.store_views.traces(request.get("before"), filters)
    return {"traces": found, "filters": filters}


async def trace(request: PageRequest) -> dict[str, Any]:
    """One trace, at `/trace`."""
    if (found := await trace_store.traces().get(request["id"])) is None:
        raise NotFound(f"There is no trace {request['id']!r}.")
    return {"trace": found}


async def reports(request: PageRequest) -> dict[str, Any]:
    """The list of evaluation reports, at `/evals`."""
    return {"reports": await report_store.evals().list(limit=_REPORTS_SHOWN, agent=request.get("agent"))}


async def report(request: PageRequest) -> dict[str, Any]:
    """One evaluation report, at `/eval`."""
    if (found := await report_store.evals().get(request["id"])) is None:
        raise NotFound(f"There is no report {request['id']!r}.")
    regressed, start = {each.index for each in found.regressions}, request.number("from") or 0
    ordered = sorted(found.cases, key=lambda each: (each.index not in regressed, each.passed))
    end = start + _CASES_PER_PAGE
    following = end if end < len(ordered) else None
    return {"report": found, "regressed": regressed, "cases": ordered[start:end], "following": following}
