"""Prints how a run or an item stands."""

import typer
from rich.console import Console

from papayya.cli import problems
from papayya.cli.terminal import brief, moment, print_table, shown_cost
from papayya.db import summaries, triage
from papayya.db.items import FINISHED
from papayya.db.summaries import RunSummary, Tally
from papayya.durable.records import ItemRecord
from papayya.fences import NANOS
from papayya.showing import counted, dollars, printable
from papayya.worker.project import Project

_WORKED_OR_NOT = ("completed", "degraded", "failed")
_ORDER = (*_WORKED_OR_NOT, "cancelled", "paused", "quarantine", "detached", "running", "queued")
_CLUSTERS_SHOWN = 5
_TENANTS_SHOWN = 10
_ARGUMENTS_SHOWN = 4000


def print_run(out: Console, project: Project, id: str, *, waiting: str | None = None) -> None:
    summary = project.read(summaries.summary, id)
    assert summary is not None
    run, total = summary.run, max(summary.total.items, summary.run.planned or 0)
    lines = [
        (key, summary.counts.get(key, 0), shown_cost(summary.groups.get(key, Tally())))
        for key in _ORDER
        if key in summary.counts or key in _WORKED_OR_NOT
    ]
    if unstarted := total - summary.total.items:
        lines.append(("not started", unstarted, ""))
    lines.append(("total", total, shown_cost(summary.total)))
    name, reason = f" ({run.name})" if run.name else "", summary.reason or waiting
    why = f" ({reason})" if reason and summary.status != "budget_exceeded" else ""
    out.print(printable(f"Run {run.id}{name} of {run.agent}: {summary.status}{why}"))
    print_table(out, [("", key, f"{count:>{len(str(total))}}", cost) for key, count, cost in lines])
    _print_money(out, project, summary)
    if summary.replay:
        _print_replay(out, summary)
    if (again := summary.replays.tally).items:
        worked = again.items - again.not_ok
        count, cost = counted(again.items, "item"), shown_cost(again)
        out.print(f"Since replayed: {count}, for {cost} more. Now ok: {worked:,}.")
    if run.callback_status:
        out.print(printable(f"Callback: {run.callback_status}"))
    clusters = project.read(triage.clusters, triage.Slice(run_id=id, kind="all"), _CLUSTERS_SHOWN + 1)
    shown = [each for each in clusters[:_CLUSTERS_SHOWN] if not each.example.detached]
    problems.print_clusters(out, project, shown, id)
    if len(clusters) > _CLUSTERS_SHOWN:
        out.print()
        out.print(printable(f"There are more: papayya triage --run {problems.short(id)}"))
    told = any(each.example.status == "paused" for each in shown)
    if run.fence and summary.status in ("paused", "budget_exceeded") and not told:
        out.print()
        out.print(printable(problems.resume_advice(summary)))


def exit_for(status: str, counts: dict[str, int]) -> None:
    """Exit 1 if an item failed or was cancelled, and 3 if work is left."""
    if status != "completed":
        raise typer.Exit(1 if status == "cancelled" or counts.keys() & {"failed", "cancelled"} else 3)


def _print_money(out: Console, project: Project, summary: RunSummary) -> None:
    if (replaced := summary.groups.get("superseded")) and replaced.nanos:
        out.print(
            f"The total includes {shown_cost(replaced)} for rows that have since been edited or removed."
        )
    if cap := summary.run.cap_nanos:
        held = summary.held
        lost = (
            f" It also counts {dollars(held.lost_nanos / NANOS)} for {counted(held.lost_calls, 'call')} "
            "that may have been billed, but reported no cost."
        )
        out.print(f"The cap is {dollars(cap / NANOS)}.{lost if held.lost_calls else ''}")
    if summary.total.unpriced_steps:
        print_unpriced(out, project, summary.run.id)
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


def _print_replay(out: Console, summary: RunSummary) -> None:
    report = summary.replay
    assert report is not None
    names = ("recovered", "still_not_ok", "newly_broken", "still_ok")
    moves = ", ".join(f"{getattr(report, name):,} {name.replace('_', ' ')}" for name in names)
    out.print(printable(f"Against {summary.run.replayed_from}: {moves}."))
    out.print(
        f"These items cost {shown_cost(report.source)} before, and {shown_cost(summary.total)} to replay."
    )
    if report.recovered and summary.status in summaries.FINISHED and summary.run.task_queue:
        source = problems.short(summary.run.replayed_from or "")
        out.print(printable(f"For the results with these in place: papayya runs export {source} --out FILE"))


def print_unpriced(out: Console, project: Project, run_id: str) -> None:
    if models := ", ".join(project.read(summaries.unpriced_models, run_id)):
        out.print(printable(f"No price is known for {models}. Give one with papayya.set_price()."))
    else:
        out.print(
            "An LLM step reported no usage. Have it return the provider's whole response, not its text."
        )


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
        target = f"{problems.short(record['id'])} {problems.word(call['call_id'])}"
        expiry = f", until {moment(call['expires_at'])}" if call["expires_at"] else ""
        cut = "  (cut short: --json shows it whole)" if len(call["arguments"]) > _ARGUMENTS_SHOWN else ""
        out.print()
        out.print(printable(f"{call['agent']} wants to call {call['name']}{expiry}:"), style="bold")
        out.print(f"  {printable(call['arguments'], _ARGUMENTS_SHOWN)}{cut}")
        out.print(printable(f"  papayya approve {target}   or   papayya reject {target}"))


def print_link(out: Console, project: Project, url: str | None) -> None:
    if url is not None:
        out.print(f"Web UI: {url}" + ("  (up while `papayya dev` runs)" if project.embedded else ""))
