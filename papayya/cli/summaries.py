"""Prints how a run or an item stands."""

from rich.console import Console

from papayya.cli.terminal import brief, dollars, print_table, printable
from papayya.client.records import ItemRecord
from papayya.db import runs
from papayya.db.items import FINISHED, ItemRow
from papayya.db.runs import RunSummary
from papayya.worker.project import Project

_WORKED_OR_NOT = ("completed", "degraded", "failed")
_TROUBLED = ("degraded", "failed", "cancelled", "paused", "quarantine")
_ORDER = ("completed", *_TROUBLED, "detached", "running", "queued")
_TROUBLES_SHOWN = 10


def print_run(out: Console, project: Project, run: RunSummary, rows: int = 0) -> None:
    """`rows` is how many items the run is meant to have, where that is known."""
    total = max(sum(run.counts.values()), rows)
    lines = [
        (key, run.counts.get(key, 0), dollars(run.costs.get(key, 0)))
        for key in _ORDER
        if key in run.counts or key in _WORKED_OR_NOT
    ]
    if unstarted := total - sum(run.counts.values()):
        lines.append(("not started", unstarted, ""))
    lines.append(("total", total, dollars(run.cost_usd, run.cost_priced)))
    out.print(printable(f"Run {run.id} of {run.agent}: {run.status}"))
    print_table(out, [("", key, f"{count:>{len(str(total))}}", cost) for key, count, cost in lines])
    if replaced := run.costs.get("superseded"):
        out.print(f"The total includes {dollars(replaced)} for rows that have since been edited or removed.")
    if not run.cost_priced:
        print_unpriced(out, project, run.id)
    if troubles := project.read(runs.troubles, run.id, _TROUBLES_SHOWN):
        out.print()
        print_table(out, [_trouble(*each) for each in troubles], ("item", "item_id", "", "reason", "step"))
        if (more := sum(run.counts.get(key, 0) for key in _TROUBLED) - len(troubles)) > 0:
            out.print(f"… and {more} more")


def print_unpriced(out: Console, project: Project, run_id: str) -> None:
    if models := ", ".join(project.read(runs.unpriced_models, run_id)):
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
        + (f" (version {record['agent_version']})" if record["agent_version"] else ""),
        "run": record["group_id"] if record["group_id"] != record["id"] else None,
        "tenant": record["partition_key"],
        "status": record["status"],
        "outcome": record["outcome"] if record["step_count"] or record["status"] in FINISHED else None,
        "reason": record["reason"],
        "error code": record["error_code"],
        "steps": str(record["step_count"]),
        "cost": f"{dollars(record['cost_usd'], record['cost_priced'])}, {record['tokens']:,} tokens",
        "input": brief(record["input"], 300) if with_values and record["input"] is not None else None,
        "output": brief(record["output"], 300) if with_values and record["status"] == "completed" else None,
    }
    print_table(out, [(name, value) for name, value in lines.items() if value])


def print_link(out: Console, project: Project, url: str | None) -> None:
    if url is not None:
        out.print(f"Web UI: {url}" + ("  (up while `papayya dev` runs)" if project.embedded else ""))


def _trouble(row: ItemRow, step: str | None) -> tuple[str, ...]:
    reason = row.reason or row.outcome_reason or ""
    blamed = step if row.outcome_reason and reason[:100] == row.outcome_reason[:100] else None
    status = "degraded" if row.status == "completed" else row.status
    return row.id[:8], printable(row.item_id or "", 30), status, printable(reason, 300), blamed or ""
