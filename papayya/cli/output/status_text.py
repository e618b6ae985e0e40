"""Prints how a run or an item stands."""

import typer
from rich.console import Console

from papayya._ledger.reports import summaries, triage
from papayya._ledger.reports.summaries import RunSummary
from papayya._ledger.rows.item_rows import FINISHED
from papayya._util.display_text import dollars, printable
from papayya.cli.output import advice
from papayya.cli.output.terminal import brief, moment, print_table, shown_cost
from papayya.client._queries import run_facts
from papayya.durable._records.client_records import ItemRecord
from papayya.worker.connections import Connections

_CLUSTERS_SHOWN = 5
_TENANTS_SHOWN = 10
_ARGUMENTS_SHOWN = 4000


def print_run(out: Console, project: Connections, id: str) -> None:
    facts = project.read(run_facts.read, id, project.settings.task_queue)
    assert facts is not None
    summary, run = facts.summary, facts.summary.run
    name, reason = f" ({run.name})" if run.name else "", facts.reason
    why = f" ({reason})" if reason and summary.status != "budget_exceeded" else ""
    out.print(printable(f"Run {run.id}{name} of {run.agent}: {summary.status}{why}"))
    width = len(str(summary.size))
    print_table(out, [("", key, f"{count:>{width}}", cost) for key, count, cost in facts.lines])
    for note in facts.notes:
        out.print(printable(note))
    if (
        summary.replay
        and summary.replay.recovered
        and summary.status in summaries.FINISHED
        and run.task_queue
    ):
        source = advice.short(run.replayed_from or "")
        out.print(printable(f"For the results with these in place: papayya runs export {source} --out FILE"))
    _print_tenants(out, summary)
    clusters = project.read(triage.clusters, triage.Slice(run_id=id, kind="all"), _CLUSTERS_SHOWN + 1)
    shown = [each for each in clusters[:_CLUSTERS_SHOWN] if not each.example.detached]
    advice.print_clusters(out, project, shown, id)
    if len(clusters) > _CLUSTERS_SHOWN:
        out.print()
        out.print(printable(f"There are more: papayya triage --run {advice.short(id)}"))
    told = any(each.example.status == "paused" for each in shown)
    if run.fence and summary.status in ("paused", "budget_exceeded") and not told:
        out.print()
        out.print(printable(advice.resume_advice(summary)))


def exit_for(status: str, counts: dict[str, int]) -> None:
    """Exit 1 if an item failed or was cancelled, and 3 if work is left."""
    if status != "completed":
        raise typer.Exit(1 if status == "cancelled" or counts.keys() & {"failed", "cancelled"} else 3)


def _print_tenants(out: Console, summary: RunSummary) -> None:
    if summary.tenants.keys() - {None}:
        dearest = sorted(summary.tenants.items(), key=lambda pair: -pair[1].nanos)
        lines = [
            (name or "(none)", str(t.items), str(t.not_ok), shown_cost(t))
            for name, t in dearest[:_TENANTS_SHOWN]
        ]
        out.print()
        print_table(out, lines, ("tenant", "items", "not ok", "cost"))
        if len(dearest) > _TENANTS_SHOWN:
            out.print(f"… and {len(dearest) - _TENANTS_SHOWN:,} more, which --json lists")


def print_unpriced(out: Console, project: Connections, run_id: str) -> None:
    out.print(printable(project.read(run_facts.on_unpriced, run_id)))


def print_item(out: Console, record: ItemRecord, *, with_values: bool = True) -> None:
    lines = {
        "item": record["id"],
        "item_id": record["item_id"],
        "agent": record["agent"]
        + (
            f" (version {record['agent_version']})"
            if record["agent_version"] not in (None, "unknown")
            else ""
        ),
        "run": record["group_id"] if record["group_id"] != record["id"] else None,
        "tenant": record["partition_key"],
        "status": record["status"],
        "superseded": "its row has since been edited or removed" if record["superseded"] else None,
        "outcome": record["outcome"] if record["step_count"] or record["status"] in FINISHED else None,
        "reason": record["reason"],
        "error code": record["error_code"],
        "replay of": record["replayed_from"],
        "triaged": (record["replayed_by"] and f"replayed as {record['replayed_by']}")
        or record["dlq_disposition"],
        "callback": record["callback_status"],
        "steps": str(record["step_count"]),
        "cost": f"{dollars(record['cost_usd'], record['cost_priced'])}, {record['tokens']:,} tokens",
        "input": brief(record["input"], 300) if with_values and record["input"] is not None else None,
        "output": brief(record["output"], 300) if with_values and record["status"] == "completed" else None,
    }
    print_table(out, [(name, value) for name, value in lines.items() if value])
    print_interruptions(out, record)


def print_interruptions(out: Console, record: ItemRecord) -> None:
    for call in record["interruptions"]:
        target = f"{advice.short(record['id'])} {advice.word(call['call_id'])}"
        expiry = f", until {moment(call['expires_at'])}" if call["expires_at"] else ""
        cut = "  (cut short: --json shows it whole)" if len(call["arguments"]) > _ARGUMENTS_SHOWN else ""
        out.print()
        out.print(printable(f"{call['agent']} wants to call {call['name']}{expiry}:"), style="bold")
        out.print(f"  {printable(call['arguments'], _ARGUMENTS_SHOWN)}{cut}")
        answers = f"papayya reject {target}"
        if record["status"] == "quarantine":
            release = f"papayya triage retry {advice.short(record['id'])}"
            answers = f"It cannot be approved in quarantine ({record['reason']}). To release it: {release}"
        elif not record["superseded"]:
            answers = f"papayya approve {target}   or   {answers}"
        out.print(printable(f"  {answers}"))


def print_link(out: Console, project: Connections, url: str | None) -> None:
    if url is not None:
        out.print(f"Web UI: {url}" + ("  (up while `papayya dev` runs)" if project.embedded else ""))
