"""The Jinja environment, and the functions and filters that the templates use.

Templates escape whatever they are given, and nothing here marks text as safe. A name that a template
uses and that does not exist is an error.
"""

import json
import time
from datetime import datetime
from typing import Any
from urllib.parse import urlencode

import jinja2

from papayya._fences import Fence
from papayya._util import display_text
from papayya._util.clock import timestamp
from papayya.agents._evaluation.cases import key_of
from papayya.client._dashboard.result_views import PAGE_SIZE
from papayya.client._queries import diff_facts
from papayya.client.ledger_values import ItemRow
from papayya.dashboard import advice, downloads, eval_scores, reasons, value_text
from papayya.durable._records.client_records import triage_row
from papayya.durable._steps.step_call import RESERVED_PREFIX
from papayya.tracing.spans import display_status, outcome_of

_SHOWN_CHARACTERS = 20_000
"""How much of a long value a page shows."""


def _url(path: str, /, **fields: object) -> str:
    """A page's address. Ids go in the query string, where no slash or dot in them can change the path."""
    given = {name: value for name, value in fields.items() if value is not None}
    return f"{path}?{urlencode(given, errors='surrogatepass')}" if given else path


def actions_for(row: ItemRow) -> list[str]:
    """What a person can do with an item that is in a cluster."""
    return triage_row(row)["available_actions"]


def short_id(id: str) -> str:
    """The first eight characters of a generated id. An id that a user chose is cut only if it is long."""
    is_generated = len(id) in (32, 36) and id.replace("-", "").isalnum() and id.count("-") in (0, 4)
    return id[:8] if is_generated else display_text.cut(id, 28)


def _stamp(when: str | float) -> str:
    return when if isinstance(when, str) else timestamp(when)


def _ago(when: str | float) -> str:
    seconds = time.time() - datetime.fromisoformat(_stamp(when)).timestamp()
    for size, unit in display_text.TIME_UNITS:
        if abs(seconds) >= size:
            return f"{seconds // size:.0f} {unit} ago" if seconds > 0 else f"in {-seconds // size:.0f} {unit}"
    return "just now" if seconds > -1 else "within a minute"


def _percent(part: float, whole: float = 1) -> str:
    """A share as a percentage. It is never rounded to 0% or 100%."""
    share = 100 * part / whole if whole else 0
    return f"{min(max(share, 1), 99) if 0 < share < 100 else share:.0f}%" if whole else "–"  # noqa: RUF001


def _visible(value: Any) -> Any:
    """Spell out control characters and characters that reorder text, in everything that a template prints."""
    is_text = isinstance(value, str) and not hasattr(value, "__html__")  # A macro's output is done already.
    return display_text.readable(value.replace("\r\n", "\n")) if is_text else value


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
    actions_for=actions_for,
    url=_url,
    outcome_of=outcome_of,
    key_of=key_of,
    reason_of=reasons.reason_of,
    reason_of_cluster=reasons.reason_of_cluster,
    reason_of_run=reasons.reason_of_run,
    reason_of_step=reasons.reason_of_step,
    reason_of_span=reasons.reason_of_span,
    reason_of_case=reasons.reason_of_case,
    reason_of_result=reasons.reason_of_result,
    advice_on=advice.for_blocked_work,
    overall_score=eval_scores.overall_score,
    metric_counts=eval_scores.metric_counts,
    display_status=display_status,
    dollars=display_text.dollars,
    counted=display_text.counted,
    percent=_percent,
    side_by_side=diff_facts.side_by_side,
    sentences=diff_facts.sentences,
    changed_part=diff_facts.changed_part,
    FORMATS=downloads.FORMATS,
    PAGE_SIZE=PAGE_SIZE,
    Fence=Fence,
    RESERVED_PREFIX=RESERVED_PREFIX,
    SHOWN=_SHOWN_CHARACTERS,
)
templates.filters.update(
    pretty=value_text.pretty,
    as_cell=value_text.as_cell,
    reason=reasons.reason_of,
    indented=value_text.indented,
    with_lines=value_text.with_lines,
    editable=lambda arguments: display_text.visible_json(json.loads(arguments), 2),
    explained=reasons.explain,
    for_browser=advice.for_browser,
    cut=lambda text, limit=120: display_text.cut(str(text), limit),
    short=short_id,
    duration=display_text.duration,
    stamp=_stamp,
    ago=_ago,
    n="{:,}".format,
    cost=lambda tally: display_text.dollars(tally.cost_usd, not tally.unpriced_steps),
)
