"""`papayya triage`."""

import collections
import contextlib
import re
from typing import Annotated

import typer
from rich.console import Console

from papayya._fences import CAP
from papayya._ledger.reports import summaries, triage
from papayya._ledger.reports.summaries import Tally
from papayya._ledger.reports.triage import Slice
from papayya._ledger.rows import item_rows, run_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._util.display_text import counted, printable
from papayya.cli import arguments
from papayya.cli.arguments import Id, Json
from papayya.cli.commands import replay
from papayya.cli.output import run_follower, terminal
from papayya.cli.output.advice import print_clusters, resume_advice, short
from papayya.cli.output.terminal import as_json, print_table, shown_cost
from papayya.client._queries import blocked_work
from papayya.client.resources.items import Items
from papayya.client.resources.runs import Runs
from papayya.client.resources.triage import MAX_PAGE, Triage
from papayya.durable._records.client_records import cluster_record
from papayya.errors import PapayyaAPIError
from papayya.worker.connections import Connections

commands = terminal.group("Group what did not work by cause, and deal with it.", needs_command=False)

_HEADINGS = {"dlq": "did not work", "waiting": "waiting for a person", "detached": "whose caller has gone"}

Target = Annotated[
    str, typer.Argument(metavar="ID", help="An item, or a problem as `papayya triage` names it.")
]
Shown = Annotated[
    str | None,
    typer.Option(metavar="MARK", help="Only the items that `papayya triage` showed beside this mark."),
]


@commands.callback(invoke_without_command=True)
def overview(
    context: typer.Context,
    run: arguments.Run = None,
    agent: arguments.Agent = None,
    tenant: arguments.Tenant = None,
    limit: Annotated[int, typer.Option(min=1, max=10**9, help="The most problems to show.")] = 10,
    json: Json = False,
) -> None:
    if context.invoked_subcommand is not None:
        if run or agent or tenant or json:
            raise typer.BadParameter(f"put the options after {context.invoked_subcommand}")
        return
    project, out = arguments.existing_project(), terminal.console()
    run = run and arguments.run_id(run)
    if (agent or tenant) and not project.read(item_rows.search, agent=agent, partition_key=tenant, limit=1):
        raise PapayyaAPIError(404, "No item matches that --agent or --tenant. Check its spelling.")
    found, sizes = {}, {}
    for kind in _HEADINGS:
        slice = Slice(run_id=run, agent=agent, partition_key=tenant, kind=kind)
        found[kind], sizes[kind] = (
            project.read(triage.clusters, slice, limit),
            project.read(triage.size, slice),
        )
    if json:
        print(as_json([cluster_record(each) for clusters in found.values() for each in clusters], indent=2))
        return
    told = {each.example.run_id for each in found["waiting"] if each.example.fence and each.runs == 1}
    held = _held_work(project, run, agent, told)
    if not (held or any(found.values())):
        out.print("Nothing needs attention.")
    kinds = [kind for kind in _HEADINGS if found[kind]]
    for kind in kinds:
        if kind != kinds[0]:
            out.print()
        _print_headline(out, _HEADINGS[kind], *sizes[kind])
        print_clusters(out, project, found[kind], run, tenant)
        if (more := sizes[kind][0] - len(found[kind])) > 0:
            out.print(f"\n… and {counted(more, 'smaller problem')}. Raise --limit to see them.")
    for number, (heading, advice) in enumerate(held[:limit]):
        if number or kinds:
            out.print()
        out.print(printable(heading), style="bold")
        out.print(printable(f"  {advice}"))
    if len(held) > limit:
        out.print(f"\n… and {len(held) - limit:,} more that cannot move. Raise --limit to see them.")


def _held_work(
    project: Connections, only: str | None, agent: str | None, told: set[str]
) -> list[tuple[str, str]]:
    """A heading and a remedy for each paused run, and for whatever else cannot move."""
    held = []
    for run in project.read(run_rows.paused):
        if only in (None, run.id) and agent in (None, run.agent) and run.id not in told:
            summary = project.read(summaries.summarise, run)
            if summary.status not in summaries.FINISHED:
                heading = f"Run {run.id} of {run.agent} is paused: {run.pause_reason}"
                held.append((heading, resume_advice(summary)))
    for each in project.read(blocked_work.find):
        if only in (None, each.run.id if each.run else each.example) and agent in (None, each.agent):
            example = f"   Example: papayya status {short(each.example)}" if each.example else ""
            held.append((each.heading, f"{each.advice} {each.command or ''}".rstrip() + example))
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
    run: arguments.Run = None,
    agent: arguments.Agent = None,
    tenant: arguments.Tenant = None,
    limit: Annotated[int, typer.Option(min=0, max=MAX_PAGE, help="The size of the page.")] = 50,
    cursor: Annotated[str | None, typer.Option(help="Where the last page ended.")] = None,
    json: Json = False,
) -> None:
    """List the items that need a person, newest first."""
    page = Triage(arguments.existing_project().settings).list(
        tenant=tenant,
        kind=kind,
        cursor=cursor,
        limit=limit,
        agent=agent,
        run_id=run and arguments.run_id(run),
        cluster=problem,
    )
    if json:
        print(as_json(page, indent=2))
        return
    lines = [
        (
            short(row["run_id"]),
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
    run: arguments.Run = None,
    budget: Annotated[
        float | None, arguments.budget_option("The new budget of what is paused by one.")
    ] = None,
    fresh: replay.Fresh = False,
    app: replay.App = None,
    wait: run_follower.Wait = False,
    tenant: arguments.Tenant = None,
    shown: Shown = None,
) -> None:
    """Release what is quarantined, resume what is paused, and replay the rest."""
    project = arguments.existing_project()
    rows, cluster = _members(project, id, run, tenant, shown)
    kind, by_run = triage.kind_of(rows[0]), collections.defaultdict(list)
    for row in rows:
        by_run[row.run_id].append(row)
    if kind == "approval":
        example = short(rows[0].id)
        raise PapayyaAPIError(409, f"That waits for an approval. To answer it: papayya status {example}")
    if kind in ("quarantine", "paused"):
        if app or fresh:
            raise typer.BadParameter("--app and --fresh are for a replay, and this goes on where it stopped")
        _let_go_on(project, rows, list(by_run), budget)
        if wait:
            run_follower.follow(project, list(by_run))
        return
    requests = [
        replay.Request(
            run=run_id,
            item=own[0].id if not cluster or own[0].id == run_id else None,
            cluster=cluster,
            numbers=tuple(row.number for row in own),
            fresh=fresh,
        )
        for run_id, own in by_run.items()
    ]
    replay.carry_out(project, requests, app=app, wait=wait)


def _let_go_on(project: Connections, rows: list[ItemRow], run_ids: list[str], budget: float | None) -> None:
    client, is_quarantine = Items(project.settings), rows[0].status == "quarantine"
    if rows[0].fence == CAP:
        for id in run_ids:
            Runs(project.settings).resume(id, budget_usd=budget)
    else:
        for row in rows:
            if is_quarantine:
                client.release(row.id)
            else:
                client.resume(row.id, budget_usd=budget)
    print(f"{'Released' if is_quarantine else 'Resumed'} {counted(len(rows), 'item')}.")


@commands.command()
def dismiss(
    id: Target, run: arguments.Run = None, tenant: arguments.Tenant = None, shown: Shown = None
) -> None:
    """Discard what is quarantined. Take what failed or is degraded off the list, as skipped."""
    project = arguments.existing_project()
    _dispose(project, *_members(project, id, run, tenant, shown), "skipped")


@commands.command()
def acknowledge(
    id: Target, run: arguments.Run = None, tenant: arguments.Tenant = None, shown: Shown = None
) -> None:
    """Take what failed or is degraded off the list, as acknowledged."""
    project = arguments.existing_project()
    _dispose(project, *_members(project, id, run, tenant, shown), "acknowledged")


def _dispose(project: Connections, rows: list[ItemRow], cluster: str | None, disposition: str) -> None:
    kind, count = triage.kind_of(rows[0]), 0
    if kind == "quarantine" and disposition == "skipped":
        for row in rows:
            with contextlib.suppress(PapayyaAPIError) if cluster else contextlib.nullcontext():
                Items(project.settings).discard(row.id)
                count += 1
        print(f"Discarded {counted(count, 'item')}.")
        return
    ledger = project.run(project.ledger())
    if cluster is None or kind != "dlq":
        ledger.write(triage.dispose, rows[0].id, disposition).result()
        count = 1
    else:
        members = Slice(cluster=cluster, kind="dlq", numbers=tuple(row.number for row in rows))
        count = ledger.write(triage.dispose_all, members, disposition).result()
    print(f"{'Dismissed' if disposition == 'skipped' else 'Acknowledged'} {counted(count, 'item')}.")


@commands.command()
def quarantine(
    id: Id, reason: Annotated[str, typer.Option(help="Why it is held.")] = "quarantined by an operator"
) -> None:
    """Hold an unfinished item until it is retried or dismissed."""
    record = Items(arguments.existing_project().settings).quarantine(arguments.item_id(id), reason)
    print(printable(f"Quarantined {record['id']}."))


def _members(
    project: Connections, id: str, run: str | None, tenant: str | None, shown: str | None
) -> tuple[list[ItemRow], str | None]:
    """The items that an ID stands for, and the cluster if it is one."""
    is_cluster = re.fullmatch("p[0-9a-f]{8}", id) is not None
    if is_cluster:
        members = Slice(cluster=id, run_id=run and arguments.run_id(run), partition_key=tenant, kind="all")
        if shown is not None:
            members = project.read(triage.as_shown, members, shown)
        if found := project.read(triage.page, members, limit=None):
            return found[::-1], id
    if row := project.read(item_rows.find, arguments.item_id(id)):
        if tenant not in (None, row.partition_key):
            raise PapayyaAPIError(404, f"Item {row.id!r} does not belong to tenant {tenant!r}.")
        return [row], None
    what = f"No item has the problem {id!r} any more" if is_cluster else f"There is no item or problem {id!r}"
    raise PapayyaAPIError(404, f"{what}. `papayya triage` shows what is left.")
