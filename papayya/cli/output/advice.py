"""Prints clusters of items, each with the command that deals with it."""

import shlex
from collections.abc import Sequence
from decimal import Decimal

from rich.console import Console
from rich.text import Text

from papayya._fences import APPROVAL, BUDGET, CAP, CREDIT, NANOS, RATE, STREAK, UNPRICED
from papayya._ledger.ownership import hosts
from papayya._ledger.reports import summaries
from papayya._ledger.reports.summaries import RunSummary
from papayya._ledger.reports.triage import Cluster
from papayya._ledger.rows import run_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.rows.run_rows import RunRow
from papayya._util.display_text import printable
from papayya.cli.output.terminal import COLOURS, shown_cost
from papayya.durable._records.entries import MARK
from papayya.worker.connections import Connections
from papayya.workflows.messages import agent_queue

_FIRST = {
    "provider_auth": "Correct the API key, then",
    "provider_rate_limit": "Lower the concurrency, then",
    "provider_overloaded": "Once the provider is back",
    "provider_server": "Once the provider is back",
    "provider_context": "Shorten the prompt, then",
    CREDIT: "Top up the provider's account, then",
    UNPRICED: "Once it can be priced",
    STREAK: "Fix the cause, then",
    RATE: "`papayya triage` shows what went wrong with this agent. Fix the cause, then",
}


def print_clusters(
    out: Console,
    project: Connections,
    clusters: Sequence[Cluster],
    run: str | None,
    tenant: str | None = None,
) -> None:
    """`run` and `tenant` are the filters that the items were counted under. The commands repeat them."""
    width = max((len(f"{cluster.tally.items:,}") for cluster in clusters), default=0)
    for cluster in clusters:
        row, tally = cluster.example, cluster.tally
        status = "degraded" if row.status == "completed" else row.status
        where = " in ".join(filter(None, [row.blamed_step, None if run else row.agent]))
        reason = row.reason or row.outcome_reason or ""
        cause = (reason if tally.items == 1 or row.fence else row.cause) or status
        heading = Text.assemble(
            (f"{tally.items:>{width},} {status}", COLOURS.get(status, "")),
            printable(f"{f' at {where}' if where else ''}, {shown_cost(tally)}: "),
            (printable(cause, 300), "bold"),
        )
        example = printable(row.item_id, 40) + " " if row.item_id else ""
        out.print()
        out.print(heading)
        out.print(f"{'':{width}} Example: {example}(papayya logs {printable(short(row.id))})")
        out.print(printable(f"{'':{width}} {_remedy(project, cluster, run, tenant)}"))
        if status in ("failed", "degraded") and row.step_count and row.blamed_step in (None, MARK):
            out.print(f"{'':{width}} That reuses its recorded steps. If a reply is to blame, add --fresh.")


def short(id: str) -> str:
    """As a word of a command. A UUID is cut to a start that is still unique among millions."""
    return id[:13] if len(id) == 36 and id.count("-") == 4 else shlex.quote(id)


def word(text: str) -> str:
    """As the last word of a command, whatever it starts with."""
    return f"{'-- ' * text.startswith('-')}{shlex.quote(text)}"


def who_continues(is_for_workers: bool) -> str:
    worker = "A worker that has its agent, the" if is_for_workers else "The"
    return f"{worker} same `papayya run`, or a call with its run_id, will continue it"


def resume_advice(summary: RunSummary) -> str:
    run = summary.run
    command = f"papayya resume {short(run.id)}"
    if run.fence == CAP and run.cap_nanos:
        finished = [summary.groups[key] for key in ("completed", "degraded") if key in summary.groups]
        each = sum(group.nanos for group in finished) / max(sum(group.items for group in finished), 1)
        likely = 1.2 * each * summary.size
        higher = f"{Decimal(f'{max(likely, 1.5 * run.cap_nanos) / NANOS:.2g}'):f}"
        again = "repeat its `papayya run` with" if run.source and not run.task_queue else command
        return f"To go on under a higher cap: {again} --budget {higher}"
    return f"{_FIRST.get(run.fence or '', 'To go on')}: {command}"


def item_advice(row: ItemRow, summary: RunSummary) -> str:
    if summary.run.fence:
        return resume_advice(summary)
    more = " --budget DOLLARS" if row.fence == BUDGET else ""
    return f"{_FIRST.get(row.fence or '', 'To go on')}: papayya resume {short(row.id)}{more}"


def _remedy(project: Connections, cluster: Cluster, only_run: str | None, tenant: str | None) -> str:
    row = cluster.example
    run = project.read(run_rows.get, row.run_id)
    problem = f"{row.cluster}" + (f" --run {short(only_run)}" if only_run else "")
    problem += f" --tenant {shlex.quote(tenant)}" if tenant else ""
    members = f"{problem} --shown {cluster.shown}"
    if row.detached:
        is_own = run is None  # Without its id, the same code would start another item.
        return (
            f"{who_continues(row.offered)}." if is_own else "Run the same command or code again to continue."
        )
    if row.status == "quarantine":
        return f"To release: papayya triage retry {members}   To discard: papayya triage dismiss {members}"
    if row.fence == APPROVAL:
        others = f"   The others: papayya triage list {problem}" if cluster.tally.items > 1 else ""
        return f"To see the call and answer it: papayya status {short(row.id)}{others}"
    if row.status == "paused":
        if run is not None and run.fence and cluster.runs == 1:
            return resume_advice(project.read(summaries.summarise, run))
        if row.fence in (BUDGET, CAP):
            whose = "each item" if row.fence == BUDGET else "each run"
            return f"To allow {whose} more: papayya triage retry {members} --budget DOLLARS"
        return f"{_FIRST.get(row.fence or '', 'To go on')}: papayya triage retry {members}"
    if row.replay_style is None or (row.reason or "").startswith("InputError"):
        return f"Correct it and run it again, then: papayya triage dismiss {members}"
    first = _FIRST.get(row.error_code or "", "Fix the cause, then")
    return f"{first}: papayya triage retry {members}{_hosting(project, row, run)}"


def _hosting(project: Connections, row: ItemRow, run: RunRow | None) -> str:
    if agent_queue(project.settings.task_queue, row.agent) in project.read(hosts.served_queues):
        return ""
    return f" --app {shlex.quote(run.app) if run and run.app else 'APP'}"
