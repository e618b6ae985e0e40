"""`papayya logs`."""

from papayya._statuses import ItemStatus
from papayya._util.display_text import dollars, printable
from papayya.cli.arguments import MESSAGE_CHARACTERS, Full, Id, Json
from papayya.cli.output.terminal import (
    as_json,
    brief,
    print_conversation,
    print_heading,
    print_json,
    print_table,
    say,
)
from papayya.client.operator_client import OperatorClient
from papayya.durable._records.call_notes import call_notes
from papayya.durable._records.entries import was_paid
from papayya.durable._records.transcript import conversation_of, requests_of
from papayya.durable.types import TaskEntry
from papayya.models._protocols.recognition import read_reply


def command(id: Id, json: Json = False, full: Full = False) -> None:
    """Show the steps and model calls of an item, or of every item of a run."""
    client = OperatorClient.existing()
    is_run, id = client.ids.identify(id)
    members = client.displays.item_ids(id) if is_run else [id]
    if json:
        print_json([{"run_id": item, **step} for item in members for step in client.items.steps(item)])
        return
    for record in map(client.items.get, members):
        key = f" ({record['item_id']})" if record["item_id"] else ""
        print_heading(f"Item {record['id']}{key} of {record['agent']}: {record['status']}")
        steps, unfinished = client.displays.steps(record["id"])
        if steps:
            print_table(map(_step_line, steps), ("step", "outcome", "time", "cost", "input", "result"))
        for entry in (*steps, *unfinished):
            if requests := requests_of(entry):
                name = f"{step} (not finished)" if (step := call_notes(entry).receipt_step) else entry.label
                heading = f"{name}, to {requests[0]['model'] or 'its model'}"
                print_conversation(
                    heading, conversation_of(requests), limit=None if full else MESSAGE_CHARACTERS
                )
        if record["status"] != ItemStatus.COMPLETED:
            for line in (record["traceback"] or record["reason"] or "").splitlines():
                say(line, limit=500)
        if is_run:
            say()


def _step_line(entry: TaskEntry) -> tuple[str, ...]:
    result = (_reply_summary(entry.result) if entry.kind == "llm" else None) or entry.result
    notes = [
        entry.outcome_reason and printable(entry.outcome_reason, 200),
        entry.retry_count and f"(retried {entry.retry_count}x)",
        entry.reused_from and "(reused)",
        entry.check_errors and f"({entry.check_errors} of its checks raised)",
        not call_notes(entry).error and brief(result, 120),
    ]
    cost = dollars(entry.cost_usd, entry.cost_priced) if was_paid(entry) else ""
    input = printable(as_json(call_notes(entry).arguments or {}), 80)
    seconds = f"{entry.duration_ms / 1000:.2f}s"
    return entry.label, entry.outcome_status, seconds, cost, input, " ".join(str(n) for n in notes if n)


def _reply_summary(response: object) -> str | None:
    """Name the tools that a model's reply calls, or else return its text."""
    reply = read_reply(response)
    names = [call.removeprefix("calls ").partition("(")[0] for call in reply.calls]
    return f"calls {', '.join(names)}" if names else reply.text
