"""`papayya status` and `logs`."""

from papayya._ledger.rows import item_rows
from papayya._util.display_text import dollars, printable
from papayya.cli import arguments
from papayya.cli.arguments import Id, Json
from papayya.cli.output import status_text, terminal
from papayya.cli.output.terminal import as_json, print_table
from papayya.client.resources.items import Items
from papayya.client.resources.runs import Runs
from papayya.durable._records import entries, ledger_rows
from papayya.durable._records.entries import noted
from papayya.durable.types import TaskEntry
from papayya.models.reply_reader import field, read_reply
from papayya.worker.connections import Connections


def status(id: Id, json: Json = False) -> None:
    """Show how a run or an item stands, and what it is waiting for."""
    project = arguments.existing_project()
    is_run, id = arguments.identify(project, id)
    (show_run if is_run else show_item)(project, id, json)


def show_run(project: Connections, id: str, json: bool) -> None:
    record, url, out = Runs(project.settings).get(id), project.ui_url(run=id), terminal.console()
    if json:
        print(as_json({**record, "url": url}, indent=2))
        return
    status_text.print_run(out, project, id)
    out.print()
    status_text.print_link(out, project, url)


def show_item(project: Connections, id: str, json: bool) -> None:
    record, out = Items(project.settings).get(id), terminal.console()
    url = project.ui_url(item=record["id"])
    if json:
        print(as_json({**record, "url": url}, indent=2))
        return
    status_text.print_item(out, record)
    if record["status"] not in item_rows.FINISHED:
        for decision in Items(project.settings).decisions(record["id"])[-1:]:
            if decision["refusal"]:
                out.print(printable(f"Its latest signal had no effect: {decision['refusal']}", 500))
    status_text.print_link(out, project, url)


def logs(id: Id, json: Json = False) -> None:
    """Show the steps of an item, or of every item of a run."""
    project, out = arguments.existing_project(), terminal.console()
    is_run, id = arguments.identify(project, id)
    client = Items(project.settings)
    members = [row.id for row in reversed(project.read(item_rows.search, run_id=id))] if is_run else [id]
    if json:
        print(
            as_json([{"run_id": item, **step} for item in members for step in client.steps(item)], indent=2)
        )
        return
    for item in members:
        record = client.get(item)
        key = f" ({record['item_id']})" if record["item_id"] else ""
        out.print(
            printable(f"Item {record['id']}{key} of {record['agent']}: {record['status']}"), style="bold"
        )
        recorded = entries.split(project.read(ledger_rows.load_entries, record["id"]))[0]
        if recorded:
            print_table(
                out, map(_step_line, recorded), ("step", "outcome", "time", "cost", "input", "result")
            )
        if record["status"] != "completed":
            for line in (record["traceback"] or record["reason"] or "").splitlines():
                out.print(printable(line, 500))
        if is_run:
            out.print()


def _step_line(entry: TaskEntry) -> tuple[str, ...]:
    result = (_gist(entry.result) if entry.kind == "llm" else None) or entry.result
    notes = [
        entry.outcome_reason and printable(entry.outcome_reason, 200),
        entry.retry_count and f"(retried {entry.retry_count}x)",
        entry.reused_from and "(reused)",
        entry.check_errors and f"({entry.check_errors} of its checks raised)",
        not noted(entry, "error") and terminal.brief(result, 120),
    ]
    cost = dollars(entry.cost_usd) if entries.was_paid(entry) else ""
    shown = printable(as_json(noted(entry, "arguments") or {}), 80)
    seconds = f"{entry.duration_ms / 1000:.2f}s"
    return entry.label, entry.outcome_status, seconds, cost, shown, " ".join(str(n) for n in notes if n)


def _gist(response: object) -> str | None:
    calls = field(response, "choices", 0, "message", "tool_calls")
    names = [str(field(call, "function", "name")) for call in calls] if isinstance(calls, list) else []
    return f"calls {', '.join(names)}" if names else read_reply(response).text
