"""Prints how a run or an item stands."""

from rich.console import Console

from papayya.cli.terminal import brief, dollars, print_table, printable
from papayya.client.records import ItemRecord
from papayya.db import runs
from papayya.db.items import ItemRow
from papayya.db.runs import RunSummary
from papayya.worker.project import Project

_ORDER = ("completed", "degraded", "failed", "cancelled", "paused", "quarantine", "running", "queued")
_ALWAYS_SHOWN = _ORDER[:3]
_TROUBLES_SHOWN = 10


def print_run(out: Console, project: Project, run: RunSummary) -> None:
    total = sum(run.counts.values())
    out.print(printable(f"Run {run.id} of {run.agent}: {run.status}"))
    shown = [key for key in _ORDER if key in run.counts or key in _ALWAYS_SHOWN]
    lines = [
        ("", key, f"{run.counts.get(key, 0):>{len(str(total))}}", dollars(run.costs.get(key, 0)))
        for key in shown
    ]
    print_table(out, [*lines, ("", "total", str(total), f"{dollars(run.cost_usd, run.cost_priced)}")])
    if not run.cost_priced:
        models = ", ".join(project.read(runs.unpriced_models, run.id)) or "a response without usage"
        out.print(printable(f"No price is known for {models}. Give one with papayya.set_price()."))
    troubles = project.read(runs.troubles, run.id, _TROUBLES_SHOWN)
    if troubles:
        out.print()
        print_table(out, [_trouble(*each) for each in troubles], ("item", "item_id", "", "reason", "step"))
        if (more := total - run.counts.get("completed", 0) - _live(run) - len(troubles)) > 0:
            out.print(f"… and {more} more")


def print_item(out: Console, record: ItemRecord, *, with_values: bool = True) -> None:
    lines = {
        "item": record["id"],
        "item_id": record["item_id"],
        "agent": record["agent"]
        + (f" (version {record['agent_version']})" if record["agent_version"] else ""),
        "run": record["group_id"] if record["group_id"] != record["id"] else None,
        "tenant": record["partition_key"],
        "status": record["status"],
        "outcome": record["outcome"],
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


def _live(run: RunSummary) -> int:
    return run.counts.get("running", 0) + run.counts.get("queued", 0)


def _trouble(row: ItemRow, step: str | None) -> tuple[str, ...]:
    reason = row.reason or row.outcome_reason or ""
    blamed = step if row.outcome_reason and reason[:100] == row.outcome_reason[:100] else None
    status = "degraded" if row.status == "completed" else row.status
    return row.id[:8], printable(row.item_id or "", 30), status, printable(reason, 300), blamed or ""
