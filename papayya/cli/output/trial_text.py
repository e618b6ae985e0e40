"""Prints what a dry run would send, and what a sample shows of the whole file."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from papayya._input_files.inputs import InputRow
from papayya._redaction.credentials import without_secrets
from papayya._result_files.cells import text_of
from papayya._util.display_text import counted, cut, dollars, duration
from papayya.cli.output.terminal import as_json, print_conversation, print_heading, print_table, say
from papayya.client._queries.item_results import ItemResult
from papayya.client._queries.projection import Estimate, Projection
from papayya.durable._attempt.rehearsal import Rehearsal
from papayya.models.prices import cost_ceiling

_ROWS_SHOWN, _INPUT_CHARACTERS, _RESULT_CHARACTERS = 50, 50, 70
_MESSAGE_CHARACTERS = 20_000
_SHOWN_ELSEWHERE = ("model", "messages", "input", "contents", "system", "instructions", "systemInstruction")


def print_rehearsal(rehearsal: Rehearsal, what: str, rows: int) -> None:
    """`what` names the input that was rehearsed, and `rows` is how many there are."""
    if (request := rehearsal.request) is None:
        why = rehearsal.obstacle or "it finished without making one"
        say(f"There is no request to show for {what}: {why}.")
        return
    say(f"The first request for {what} would go to {without_secrets(request.endpoint or '')}")
    messages = [{"role": each.role, "text": each.text[:_MESSAGE_CHARACTERS]} for each in request.messages]
    for message, each in zip(messages, request.messages, strict=True):
        message["text"] += f"… ({len(each.text):,} characters)" * (len(each.text) > _MESSAGE_CHARACTERS)
    print_conversation(request.model or "(no model)", messages, limit=None)
    shown = _SHOWN_ELSEWHERE if messages else ()
    for name, value in (rehearsal.body or {}).items():
        if name not in shown:
            say(f"  {name}: {without_secrets(as_json(value))}", limit=_MESSAGE_CHARACTERS)
    say()
    if (most := cost_ceiling(request).dollars) is not None:
        whole = f", and {rows:,} like it at most {dollars(most * rows)}" * (rows > 1)
        say(f"It could cost at most {dollars(most)}{whole}.")
    say("Nothing was sent, and nothing was paid.")


def print_rows(
    results: Iterable[tuple[InputRow, ItemResult]], size: int, given: Callable[[Any], Any]
) -> None:
    """`given` picks the part of an input that its agent uses."""
    lines = [
        (
            cut(result["item_id"] or "", 30),
            cut(text_of(given(row.value)), _INPUT_CHARACTERS),
            cut("" if result["output"] is None else text_of(result["output"]), _RESULT_CHARACTERS),
            result["outcome"] or result["status"],
            cut(result["reason"] or "", 40),
        )
        for row, result in itertools.islice(results, _ROWS_SHOWN)
    ]
    header = ("row", "input", "result", "outcome", "reason" * any(line[-1] for line in lines))
    print_table(lines, header)
    if size > _ROWS_SHOWN:
        say(f"… and {size - _ROWS_SHOWN:,} more, which --out writes")
    say()


def print_projection(projection: Projection, rows: int, concurrency: int) -> None:
    say()
    print_heading(f"All {counted(rows, 'row')}, going by these {projection.sampled:,}:")
    time = projection.seconds and _range(projection.seconds, lambda seconds: duration(max(round(seconds), 1)))
    lines = [
        ("", "live", _cost(projection.live_usd), f"{time} at --concurrency {concurrency}" if time else ""),
    ]
    if projection.batch_usd is not None:
        rounds = "up to 24 h" + " for each request that waits for another" * (projection.requests_per_row > 1)
        lines.append(("", "--batch", _cost(projection.batch_usd), rounds))
    print_table(lines)
    if projection.live_usd and projection.live_usd.likely and projection.batch_usd is None:
        say("These calls cannot go through a provider's batch API.")
    if projection.seconds and projection.requests_per_row:
        per_minute = 60 * rows / max(projection.seconds.likely, 60)
        requests, tokens = per_minute * projection.requests_per_row, per_minute * projection.tokens_per_row
        needed = f"{_round(requests)} requests and {_round(tokens)} tokens a minute"
        say(f"That time needs a rate limit of {needed}.")


def _cost(estimate: Estimate | None) -> str:
    return "unknown, as some calls have no price" if estimate is None else _range(estimate, dollars)


def _range(estimate: Estimate, shown: Callable[[float], str]) -> str:
    if estimate.low is None or estimate.high is None:
        return f"about {shown(estimate.likely)} (one row gives no range)"
    return f"about {shown(estimate.likely)} ({shown(estimate.low)} to {shown(estimate.high)})"


def _round(amount: float) -> str:
    return f"{float(f'{amount:.2g}'):,.0f}"
