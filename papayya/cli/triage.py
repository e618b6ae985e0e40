"""`papayya triage`."""

import contextlib
import re
import shlex
from typing import Annotated

import typer
from rich.console import Console

from papayya.cli import ids, problems, replaying, terminal, waiting
from papayya.cli.ids import Id, Json
from papayya.cli.terminal import as_json, print_table, shown_cost
from papayya.client.items import Items
from papayya.client.runs import Runs
from papayya.client.triage import MAX_PAGE, Triage
from papayya.db import hosts, items, runs, summaries, triage
from papayya.db.summaries import Tally
from papayya.db.triage import Slice
from papayya.durable.records import TriageRow, cluster_record, triage_row
from papayya.errors import PapayyaAPIError
from papayya.fences import CAP
from papayya.showing import counted, printable
from papayya.worker.project import Project
from papayya.workflows.messages import agent_queue

commands = terminal.group("Group what did not work by cause, and deal with it.", needs_command=False)

Target = Annotated[
    str, typer.Argument(metavar="ID", help="An item, or a problem as `papayya triage` names it.")
]


@commands.callback(invoke_without_command=True)
def overview(
    context: typer.Context,
    run: ids.Run = None,
    agent: ids.Agent = None,
    tenant: ids.Tenant = None,
    limit: Annotated[int, typer.Option(min=1, max=10**9, help="The most problems to show.")] = 10,
    json: Json = False,
) -> None:
    if context.invoked_subcommand is not None:
        if run or agent or tenant or json:
            raise typer.BadParameter(f"put the options after {context.invoked_subcommand}")
        return
    project, out = ids.existing_project(), terminal.console()
    run = run and ids.run_id(run)
    if (agent or tenant) and not project.read(items.search, agent=agent, partition_key=tenant, limit=1):
        raise PapayyaAPIError(404, "No item matches that --agent or --tenant. Check its spelling.")
    found, sizes = {}, {}
    for kind in ("dlq", "waiting"):
        slice = Slice(run_id=run, agent=agent, partition_key=tenant, kind=kind)
        found[kind], sizes[kind] = (
            project.read(triage.clusters, slice, limit),
            project.read(triage.size, slice),
        )
    if json:
        print(as_json([cluster_record(each) for clusters in found.values() for each in clusters], indent=2))
        return
    told = {each.example.run_id for each in found["waiting"] if each.example.fence and each.runs == 1}
    held = _held_runs(project, run, agent, told)
    if not (held or found["dlq"] or found["waiting"]):
        out.print("Nothing needs attention.")
    for kind, what in (("dlq", "did not work"), ("waiting", "waiting for a person")):
        if found[kind]:
            if kind == "waiting" and found["dlq"]:
                out.print()
            _print_headline(out, what, *sizes[kind])
            problems.print_clusters(out, project, found[kind], run)
            if (more := sizes[kind][0] - len(found[kind])) > 0:
                out.print(f"\n… and {counted(more, 'smaller problem')}. Raise --limit to see them.")
    for number, (heading, advice) in enumerate(held):
        if number or found["dlq"] or found["waiting"]:
            out.print()
        out.print(printable(heading), style="bold")
        out.print(printable(f"  {advice}"))


def _held_runs(
    project: Project, only: str | None, agent: str | None, told: set[str]
) -> list[tuple[str, str]]:
    """What is wrong with each run that is paused or has no worker, and the remedy."""
    queue, served = project.settings.task_queue, project.read(hosts.served_queues)
    unserved = (
        r for r in project.read(runs.with_workflows, queue) if agent_queue(queue, r.agent) not in served
    )
    held = []
    for run in {run.id: run for run in (*project.read(runs.paused), *unserved)}.values():
        if only not in (None, run.id) or agent not in (None, run.agent) or run.id in told:
            continue
        summary, name = project.read(summaries.summarise, run), f"Run {run.id} of {run.agent}"
        if run.fence and summary.status not in summaries.FINISHED:
            held.append((f"{name} is paused: {run.pause_reason}", problems.resume_advice(summary)))
        elif (queued := summary.counts.get("queued")) and not summary.fed:
            advice = f"To start one: papayya worker {shlex.quote(run.app or 'APP')}"
            held.append((f"{name} has {counted(queued, 'item')} waiting for a worker", advice))
    return held


def _print_headline(out: Console, what: str, clusters: int, total: Tally) -> None:
    cost = shown_cost(total)
    out.print(
        f"{counted(total.items, 'item')} {what}: {counted(clusters, 'problem')}, {cost} spent", style="bold"
    )


@commands.command("list")
def list_rows(
    problem: Annotated[str | None, typer.Argument(help="Only the items of this problem.")] = None,
    kind: Annotated[
        str, typer.Option(help="all, dlq (failed or degraded), quarantine, paused or approval.")
    ] = "all",
    run: ids.Run = None,
    agent: ids.Agent = None,
    tenant: ids.Tenant = None,
    limit: Annotated[int, typer.Option(min=0, max=MAX_PAGE, help="The size of the page.")] = 50,
    cursor: Annotated[str | None, typer.Option(help="Where the last page ended.")] = None,
    json: Json = False,
) -> None:
    """List the items that need a person, newest first."""
    page = Triage(ids.existing_project().settings).list(
        tenant=tenant,
        kind=kind,
        cursor=cursor,
        limit=limit,
        agent=agent,
        run_id=run and ids.run_id(run),
        cluster=problem,
    )
    if json:
        print(as_json(page, indent=2))
        return
    lines = [
        (
            problems.short(row["run_id"]),
            printable(row["item_id"] or "", 30),
            row["agent"],
            "degraded" if row["status"] == "completed" else row["status"],
            row["cluster"] or "",
            printable(row["reason"] or "", 100),
        )
        for row in page["items"]
    ]
    print_table(terminal.console(), lines, ("item", "item_id", "agent", "status", "problem", "reason"))
    following = f" For the next page, add: --cursor {page['next_cursor']}" if page["next_cursor"] else ""
    print(f"{len(lines)} of {page['total']:,}.{following}")


@commands.command()
def retry(
    id: Target,
    run: ids.Run = None,
    budget: Annotated[float | None, ids.budget_option("The new budget of what is paused by one.")] = None,
    fresh: replaying.Fresh = False,
    app: replaying.App = None,
    wait: waiting.Wait = False,
) -> None:
    """Release what is quarantined, resume what is paused, and replay the rest."""
    project = ids.existing_project()
    rows, cluster = _members(project, id, run)
    groups = list(dict.fromkeys(row["group_id"] for row in rows))
    if rows[0]["kind"] == "approval":
        example = problems.short(rows[0]["run_id"])
        raise PapayyaAPIError(409, f"That waits for an approval. To answer it: papayya status {example}")
    if rows[0]["kind"] in ("quarantine", "paused"):
        if app or fresh:
            raise typer.BadParameter("--app and --fresh are for a replay, and this goes on where it stopped")
        _let_go_on(project, rows, groups, budget)
        if wait:
            waiting.follow(project, groups)
        return
    singles = {
        row["group_id"]: row["run_id"] for row in rows if not cluster or row["group_id"] == row["run_id"]
    }
    requests = [
        replaying.Request(run=id, item=singles.get(id), cluster=cluster, fresh=fresh) for id in groups
    ]
    replaying.carry_out(project, requests, app=app, wait=wait)


def _let_go_on(project: Project, rows: list[TriageRow], groups: list[str], budget: float | None) -> None:
    client, first = Items(project.settings), project.read(items.get, rows[0]["run_id"])
    if first is not None and first.fence == CAP:
        for id in groups:
            Runs(project.settings).resume(id, budget_usd=budget)
    else:
        for row in rows:
            if row["kind"] == "quarantine":
                client.release(row["run_id"])
            else:
                client.resume(row["run_id"], budget_usd=budget)
    print(f"{'Released' if rows[0]['kind'] == 'quarantine' else 'Resumed'} {counted(len(rows), 'item')}.")


@commands.command()
def dismiss(id: Target, run: ids.Run = None) -> None:
    """Discard what is quarantined. Take what failed or is degraded off the list, as skipped."""
    _dispose(id, run, "skipped")


@commands.command()
def acknowledge(id: Target, run: ids.Run = None) -> None:
    """Take what failed or is degraded off the list, as acknowledged."""
    _dispose(id, run, "acknowledged")


def _dispose(id: str, run: str | None, disposition: str) -> None:
    project = ids.existing_project()
    rows, cluster = _members(project, id, run)
    if rows[0]["kind"] == "quarantine" and disposition == "skipped":
        for row in rows:
            with contextlib.suppress(PapayyaAPIError) if cluster else contextlib.nullcontext():
                Items(project.settings).discard(row["run_id"])
        print(f"Discarded {counted(len(rows), 'item')}.")
        return
    ledger = project.run(project.ledger())
    if cluster is None or rows[0]["kind"] != "dlq":
        ledger.write(triage.dispose, rows[0]["run_id"], disposition).result()
    else:
        slice = Slice(cluster=cluster, run_id=run and ids.run_id(run), kind="dlq")
        ledger.write(triage.dispose_all, slice, disposition).result()
    print(f"{'Dismissed' if disposition == 'skipped' else 'Acknowledged'} {counted(len(rows), 'item')}.")


@commands.command()
def quarantine(
    id: Id, reason: Annotated[str, typer.Option(help="Why it is held.")] = "quarantined by an operator"
) -> None:
    """Hold an unfinished item until it is retried or dismissed."""
    record = Items(ids.existing_project().settings).quarantine(ids.item_id(id), reason)
    print(printable(f"Quarantined {record['id']}."))


def _members(project: Project, id: str, run: str | None) -> tuple[list[TriageRow], str | None]:
    """The items that an ID stands for, and the cluster if it is one."""
    is_cluster = re.fullmatch("p[0-9a-f]{8}", id) is not None
    if is_cluster:
        slice = Slice(cluster=id, run_id=run and ids.run_id(run), kind="all")
        if found := project.read(triage.page, slice, limit=None):
            return [triage_row(row) for row in reversed(found)], id
    if row := project.read(items.find, ids.item_id(id)):
        return [triage_row(row)], None
    what = f"No item has the problem {id!r} any more" if is_cluster else f"There is no item or problem {id!r}"
    raise PapayyaAPIError(404, f"{what}. `papayya triage` shows what is left.")
