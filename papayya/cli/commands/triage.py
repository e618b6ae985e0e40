"""`papayya triage` and its subcommands."""

from typing import Annotated

from typer import Argument, BadParameter, Context, Exit, Option

from papayya._statuses import ItemStatus, Outcome
from papayya._util.display_text import counted, printable
from papayya.cli import arguments
from papayya.cli.arguments import Agent, By, Id, Json, Run, Tenant
from papayya.cli.hosting.foreground_replay import replay_here
from papayya.cli.output import run_follower, terminal
from papayya.cli.output.advice import print_problems, resume_advice, short
from papayya.cli.output.terminal import print_heading, print_json, print_table, say, shown_cost
from papayya.client._queries.triage_targets import Selection, is_cluster_id
from papayya.client.operator_client import OperatorClient
from papayya.client.resources.triage import MAX_PAGE, TriageResult
from papayya.durable._records.client_records import cluster_record

commands = terminal.group("Group what did not work by cause, and deal with it.", needs_command=False)

_HEADINGS = {"dlq": "did not work", "waiting": "waiting for a person", "detached": "whose caller has gone"}
_SHOWN_HELP = "Only the items that `papayya triage` showed beside this mark."

Target = Annotated[str, Argument(metavar="ID", help="An item, or a problem as `papayya triage` names it.")]
Shown = Annotated[str | None, Option(metavar="MARK", help=_SHOWN_HELP)]
Budget = Annotated[float | None, arguments.budget_option("The new budget of what is paused by one.")]
Kind = Annotated[str, Option(help="all, dlq (failed or degraded), quarantine, paused, approval or question.")]
Reason = Annotated[str, Option(help="Why it is held.")]


@commands.callback(invoke_without_command=True)
def overview(
    context: Context,
    run: Run = None,
    agent: Agent = None,
    tenant: Tenant = None,
    limit: Annotated[int, Option(min=1, max=10**9, help="The most problems to show.")] = 10,
    json: Json = False,
) -> None:
    if context.invoked_subcommand is not None:
        if run or agent or tenant or json:
            raise BadParameter(f"put the options after {context.invoked_subcommand}")
        return
    client = OperatorClient.existing()
    run = run and client.ids.run(run)
    sections = client.displays.triage_sections(run_id=run, agent=agent, tenant=tenant, limit=limit)
    clusters = [problem.cluster for section in sections.values() for problem in section.problems]
    if json:
        print_json([cluster_record(cluster) for cluster in clusters])
        return
    for number, (kind, section) in enumerate(sections.items()):
        if number:
            say()
        items, problems = counted(section.total.items, "item"), counted(section.problem_count, "problem")
        print_heading(f"{items} {_HEADINGS[kind]}: {problems}, {shown_cost(section.total)} spent")
        print_problems(section.problems, run, tenant)
        if (more := section.problem_count - len(section.problems)) > 0:
            print(f"\n… and {counted(more, 'smaller problem')}. Raise --limit to see them.")
    waiting = [each.cluster for each in sections["waiting"].problems] if "waiting" in sections else []
    advised = {each.example.run_id for each in waiting if each.example.fence and each.runs == 1}
    blocked = _blocked_work(client, run, agent, advised)
    for number, (heading, advice) in enumerate(blocked[:limit]):
        if number or sections:
            say()
        print_heading(heading)
        say(f"  {advice}")
    if len(blocked) > limit:
        print(f"\n… and {len(blocked) - limit:,} more that cannot move. Raise --limit to see them.")
    if not (blocked or sections):
        say("Nothing needs attention.")


def _blocked_work(
    client: OperatorClient, run_id: str | None, agent: str | None, advised: set[str]
) -> list[tuple[str, str]]:
    """Give a heading and a remedy for all that cannot move, but for the runs that already have advice."""
    found = []
    for summary in client.displays.paused_runs(run_id=run_id, agent=agent):
        if (run := summary.run).id not in advised:
            heading = f"Run {run.id} of {run.agent} is paused: {run.pause_reason}"
            found.append((heading, resume_advice(summary)))
    for each in client.displays.blocked(run_id=run_id, agent=agent):
        example = f"   Example: papayya status {short(each.example)}" if each.example else ""
        found.append((each.heading, f"{each.advice} {each.command or ''}".rstrip() + example))
    return found


@commands.command("list")
def list_rows(
    problem: Annotated[str | None, Argument(help="Only the items of this problem.")] = None,
    kind: Kind = "all",
    run: Run = None,
    agent: Agent = None,
    tenant: Tenant = None,
    limit: Annotated[int, Option(min=0, max=MAX_PAGE, help="The size of the page.")] = 50,
    cursor: Annotated[str | None, Option(help="Where the last page ended.")] = None,
    json: Json = False,
) -> None:
    """List the items that need a person, newest first."""
    client = OperatorClient.existing()
    run = run and client.ids.run(run)
    page = client.triage.list(
        tenant=tenant, kind=kind, cursor=cursor, limit=limit, agent=agent, run_id=run, cluster=problem
    )
    if json:
        print_json(page)
        return
    lines = [
        (
            short(row["run_id"]),
            printable(row["item_id"] or "", 30),
            row["agent"],
            Outcome.DEGRADED if row["status"] == ItemStatus.COMPLETED else row["status"],
            row["cluster"] or "",
            printable(row["reason"] or "", 100),
        )
        for row in page["items"]
    ]
    print_table(lines, ("item", "item_id", "agent", "status", "problem", "reason"))
    following = f" For the next page, add: --cursor {page['next_cursor']}" if page["next_cursor"] else ""
    print(f"{len(lines)} of {page['total']:,}.{following}")


@commands.command()
def retry(
    id: Target,
    run: Run = None,
    budget: Budget = None,
    fresh: arguments.Fresh = False,
    app: arguments.ReplayApp = None,
    wait: arguments.Wait = False,
    tenant: Tenant = None,
    shown: Shown = None,
    by: By = None,
) -> None:
    """Release what is quarantined, resume what is paused, and replay the rest."""
    client, id, selection = _select(id, run, tenant, shown)
    if app is not None or fresh:
        targets = client.displays.targets(id, selection)
        if targets.kind in ("quarantine", "paused"):
            raise BadParameter("--app and --fresh are for a replay, and this goes on where it stopped")
        if app is not None:
            replay_here(client, targets.replay_requests(fresh=fresh, by=by), app, json=False)
            return
        result = client.triage.replay(id, fresh=True, by=by, **selection)
    else:
        is_for_paused = budget is not None and client.displays.targets(id, selection).kind == "paused"
        result = client.triage.retry(id, budget_usd=budget if is_for_paused else None, by=by, **selection)
    _print_refusals(result)
    if result["action"] == "replayed":
        run_follower.report_replays(client, [*map(client.runs.get, result["run_ids"])], wait=wait, json=False)
    else:
        _print_count(result)
        if wait:
            run_follower.follow(client, result["run_ids"], json=False)
    if result["refusals"]:
        raise Exit(1)


@commands.command()
def dismiss(id: Target, run: Run = None, tenant: Tenant = None, shown: Shown = None, by: By = None) -> None:
    """Discard what is quarantined. Take what failed or is degraded off the list, as skipped."""
    client, id, selection = _select(id, run, tenant, shown)
    _print_refusals(result := client.triage.dismiss(id, by=by, **selection))
    _print_count(result)


@commands.command()
def acknowledge(
    id: Target, run: Run = None, tenant: Tenant = None, shown: Shown = None, by: By = None
) -> None:
    """Take what failed or is degraded off the list, as acknowledged."""
    client, id, selection = _select(id, run, tenant, shown)
    _print_count(client.triage.acknowledge(id, by=by, **selection))


@commands.command()
def quarantine(id: Id, reason: Reason = "quarantined by an operator", by: By = None) -> None:
    """Hold an unfinished item until it is retried or dismissed."""
    client = OperatorClient.existing()
    say(f"Quarantined {client.items.quarantine(client.ids.item(id), reason, by=by)['id']}.")


def _select(
    id: str, run: str | None, tenant: str | None, shown: str | None
) -> tuple[OperatorClient, str, Selection]:
    """Make a client, and write out in full any id that was given as a prefix."""
    client = OperatorClient.existing()
    if not is_cluster_id(id):
        return client, client.ids.item(id, run and client.ids.run(run)), Selection(tenant=tenant)
    return client, id, Selection(run_id=run and client.ids.run(run), tenant=tenant, shown=shown)


def _print_count(result: TriageResult) -> None:
    say(f"{result['action'].capitalize()} {counted(result['count'], 'item')}.")


def _print_refusals(result: TriageResult) -> None:
    if result["refusals"]:
        say(f"error: {counted(result['remaining'], 'item')} left. {result['refusals'][0]}", stderr=True)
