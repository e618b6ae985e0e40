"""The list of evaluation reports at `/evals`, and one report at `/eval`."""

from typing import Any

from papayya.dashboard.page_request import PageRequest
from papayya.errors import NotFound
from papayya.evals import report_store

_REPORTS_SHOWN, _CASES_PER_PAGE = 50, 100


async def reports(request: PageRequest) -> dict[str, Any]:
    return {"reports": await report_store.evals().list(limit=_REPORTS_SHOWN, agent=request.get("agent"))}


async def report(request: PageRequest) -> dict[str, Any]:
    if (found := await report_store.evals().get(request["id"])) is None:
        raise NotFound(f"There is no report {request['id']!r}.")
    regressed, start = {each.index for each in found.regressions}, request.number("from") or 0
    ordered = sorted(found.cases, key=lambda each: (each.index not in regressed, each.passed))
    end = start + _CASES_PER_PAGE
    following = end if end < len(ordered) else None
    return {"report": found, "regressed": regressed, "cases": ordered[start:end], "following": following}
