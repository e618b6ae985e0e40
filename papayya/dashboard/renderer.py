"""Renders the templates. They escape whatever they are given, and nothing here marks text as safe."""

import contextlib
import json
import time
from datetime import datetime
from typing import Any
from urllib.parse import urlencode

import jinja2

from papayya._serialization import previews, values
from papayya._util import display_text
from papayya._util.clock import timestamp
from papayya._util.display_text import cut
from papayya.durable._records.client_records import triage_row
from papayya.tracing.spans import display_status, outcome_of

SHOWN_CHARACTERS = 20_000

_EXPLAINED = {
    "detached": "Its caller has gone. To continue, run the same command or code again.",
    "budget": "Its budget does not cover the next call. Raise it to go on.",
    "credit": "The provider's account is out of credit. Top it up, then resume.",
}


def url(path: str, /, **fields: object) -> str:
    """Ids go in the query, where no slash or dot in one can change the page."""
    given = {name: value for name, value in fields.items() if value is not None}
    return f"{path}?{urlencode(given, errors='surrogatepass')}" if given else path


def pretty(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(previews.plain(values.encode_lossy(value)), ensure_ascii=False, indent=2)


def _indented(text: str) -> str:
    """JSON text with line breaks, if that changes nothing else about it."""
    with contextlib.suppress(ValueError, RecursionError):
        data = json.loads(text)
        if "".join(json.dumps(data).split()) == "".join(text.split()) or "".join(
            json.dumps(data, ensure_ascii=False).split()
        ) == "".join(text.split()):
            return json.dumps(data, ensure_ascii=False, indent=2)
    return text


def short(id: str) -> str:
    return (
        id[:8]
        if len(id) in (32, 36) and id.replace("-", "").isalnum() and id.count("-") in (0, 4)
        else cut(id, 28)
    )


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    for size, unit in ((86400, "d"), (3600, "h"), (60, "min"), (1, "s")):
        if seconds >= size:
            return f"{seconds / size:.1f}".removesuffix(".0") + f" {unit}"
    return f"{seconds * 1000:.0f} ms"


def _stamp(when: str | float) -> str:
    return when if isinstance(when, str) else timestamp(when)


def _ago(when: str | float) -> str:
    seconds = time.time() - datetime.fromisoformat(_stamp(when)).timestamp()
    for size, unit in ((86400, "d"), (3600, "h"), (60, "min")):
        if abs(seconds) >= size:
            return f"{seconds // size:.0f} {unit} ago" if seconds > 0 else f"in {-seconds // size:.0f} {unit}"
    return "just now" if seconds > -1 else "within a minute"


def _percent(part: float, whole: float = 1) -> str:
    """It says 100% or 0% only when that is so."""
    share = 100 * part / whole if whole else 0
    return f"{min(max(share, 1), 99) if 0 < share < 100 else share:.0f}%" if whole else "–"  # noqa: RUF001


def _visible(value: Any) -> Any:
    """Spell out control characters, and those that reorder text. A macro's markup has been through it."""
    return (
        display_text.readable(value.replace("\r\n", "\n"))
        if isinstance(value, str) and not hasattr(value, "__html__")
        else value
    )


templates = jinja2.Environment(
    loader=jinja2.PackageLoader("papayya.dashboard"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=_visible,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.globals.update(
    actions_for=lambda row: triage_row(row)["available_actions"],
    url=url,
    outcome_of=outcome_of,
    standing_of=display_status,
    dollars=display_text.dollars,
    counted=display_text.counted,
    percent=_percent,
    SHOWN=SHOWN_CHARACTERS,
)
templates.filters.update(
    pretty=pretty,
    indented=_indented,
    editable=lambda arguments: display_text.visible_json(json.loads(arguments), 2),
    explained=lambda reason: _EXPLAINED.get(reason, reason),
    cut=lambda text, limit=120: cut(str(text), limit),
    short=short,
    duration=_duration,
    stamp=_stamp,
    ago=_ago,
    n="{:,}".format,
    cost=lambda tally: display_text.dollars(tally.cost_usd, not tally.unpriced_steps),
)
