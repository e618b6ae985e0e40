"""Every address of the dashboard that needs a sign-in, with the role that it takes."""

from collections.abc import Awaitable, Callable
from typing import Any

from starlette.responses import Response

from papayya.dashboard import buttons, downloads, pages
from papayya.dashboard.page_request import PageRequest
from papayya.serve.people import Role

READING_ROLE: Role = "viewer"
"""The role that every page and download takes."""

# Each page's path, with its template and the function that gives the template's variables.
PAGES: dict[str, tuple[str, Callable[[PageRequest], Awaitable[dict[str, Any]]]]] = {
    "/": ("runs", pages.runs),
    "/run": ("run", pages.run),
    "/diff": ("diff", pages.diff),
    "/item": ("item", pages.item),
    "/search": ("search", pages.search),
    "/tenants": ("tenants", pages.tenants),
    "/agents": ("agents", pages.agents),
    "/inbox": ("inbox", pages.inbox),
    "/cluster": ("cluster", pages.cluster),
    "/sessions": ("sessions", pages.sessions),
    "/session": ("session", pages.session),
    "/traces": ("traces", pages.traces),
    "/trace": ("trace", pages.trace),
    "/evals": ("evals", pages.reports),
    "/eval": ("eval", pages.report),
}
DOWNLOADS: dict[str, Callable[[PageRequest], Awaitable[Response]]] = {
    "/value": downloads.value,
    "/results": downloads.results,
}
BUTTONS: dict[str, tuple[Role, Callable[[PageRequest], Awaitable[buttons.Notice]]]] = {
    "/do/approve": ("approver", buttons.approve),
    "/do/reject": ("approver", buttons.reject),
    "/do/answer": ("approver", buttons.answer),
    "/do/resume-run": ("operator", buttons.resume_run),
    "/do/cancel-run": ("operator", buttons.cancel_run),
    "/do/resume-agent": ("operator", buttons.resume_agent),
    "/do/item": ("operator", buttons.act_on_item),
    "/do/cluster": ("operator", buttons.act_on_cluster),
}
