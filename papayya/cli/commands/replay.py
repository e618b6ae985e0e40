"""`papayya replay`."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import typer

from papayya._ledger.commands import replays, submissions
from papayya._ledger.reports import summaries as ledger_summaries
from papayya._ledger.reports import triage
from papayya._ledger.reports.triage import Slice
from papayya._ledger.rows import item_rows, run_rows
from papayya._util.display_text import counted, printable
from papayya.cli import app_loader, arguments
from papayya.cli.arguments import Id, Json
from papayya.cli.commands.run import stopping_gently
from papayya.cli.output import advice, run_follower, status_text, terminal
from papayya.cli.output.terminal import as_json
from papayya.client import replay_runs
from papayya.client.resources.base import check_choice
from papayya.client.resources.items import Items
from papayya.client.resources.runs import Runs, replay_slice
from papayya.durable._records.client_records import RunRecord
from papayya.durable.agent_spec import AgentSpec
from papayya.errors import CreditExhausted, InputError, PapayyaAPIError, RunCancelled, WorkloadPaused
from papayya.worker.connections import Connections

Fresh = Annotated[bool, typer.Option("--fresh", help="Reuse no recorded step.")]
App = Annotated[
    str | None,
    typer.Option("--app", metavar="APP", help="Run the replay here, with this code, and not on workers."),
]

_CONCURRENCY = 10


@dataclass(frozen=True, kw_only=True)
class Request:
    """A replay of one item, or else of a slice of a run."""

    run: str
    item: str | None = None
    from_step: str | int | None = None
    force: bool = False
    fresh: bool = False
    tenant: str | None = None
    outcome: str = "not_ok"
    cluster: str | None = None
    numbers: tuple[int, ...] | None = None

    @property
    def slice(self) -> Slice:
        return Slice(
            run_id=self.run,
            partition_key=self.tenant,
            outcome=self.outcome,
            cluster=self.cluster,
            numbers=self.numbers,
            finished=True,
        )


def replay(
    id: Id,
    from_step: Annotated[
        str | None, typer.Option(help="Of an item: the first step to run again, by label or position from 1.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replay what worked, too.")] = False,
    fresh: Fresh = False,
    tenant: arguments.Tenant = None,
    outcome: Annotated[
        str | None, typer.Option(help="Of a run: not_ok (the default), degraded, failed, cancelled or any.")
    ] = None,
    app: App = None,
    wait: run_follower.Wait = False,
    json: Json = False,
) -> None:
    """Run an item, or a run's items that did not work, again under today's code.

    Steps that worked before the first that did not are reused, and not paid for again.
    """
    project = arguments.existing_project()
    is_run, id = arguments.identify(project, id)
    if from_step is not None and (is_run or fresh):
        raise typer.BadParameter("--from-step is for one item, and cannot be combined with --fresh")
    if not is_run and (tenant or outcome):
        raise typer.BadParameter("--tenant and --outcome are for a run, and this is an item")
    if is_run:
        request = Request(
            run=id, fresh=fresh, tenant=tenant, outcome=outcome or ("any" if force else "not_ok")
        )
        check_choice("outcome", request.outcome, triage.OUTCOMES)
        if not project.read(triage.total, request.slice):
            left = project.read(triage.total, Slice(run_id=id, outcome="cancelled"))
            hint = f" To run the {counted(left, 'cancelled item')}, add --outcome cancelled." if left else ""
            print(
                "null" if json else f"There is nothing to replay: no finished, untriaged item matches.{hint}"
            )
            return
    else:
        step = int(from_step) if from_step and from_step.isdecimal() else from_step
        record = Items(project.settings).get(id)
        request = Request(run=record["group_id"], item=record["id"], from_step=step, force=force, fresh=fresh)
    carry_out(project, [request], app=app, wait=wait, json=json)


def carry_out(
    project: Connections, requests: Sequence[Request], *, app: str | None, wait: bool, json: bool = False
) -> None:
    if app is not None:
        _host(project, requests, app, json)
        return
    started = [_submit(project, request) for request in requests]
    for run in started:
        if not json:
            print(printable(f"Replaying {counted(run['item_count'], 'item')} as {run['id']}."), flush=True)
        if wait:
            continue
        if json:
            print(as_json(run, indent=2))
        else:
            if run["reason"]:
                print(printable(f"It is {run['reason']}"))
            print(f"For the report: papayya runs wait {advice.short(run['id'])}")
    if wait:
        run_follower.follow(project, [run["id"] for run in started], json=json)


def _submit(project: Connections, request: Request) -> RunRecord:
    their_runs, fresh = Runs(project.settings), request.fresh
    if request.item is None:
        run = asyncio.run(replay_slice(project.settings, request.slice, fresh=fresh))
        if not run["item_count"]:
            raise PapayyaAPIError(409, replays.NOT_STORED)
        return run
    replayed = Items(project.settings).replay(
        request.item, from_step=request.from_step, force=request.force, fresh=fresh
    )
    return their_runs.get(replayed["run_id"])


def _host(project: Connections, requests: Sequence[Request], app: str, json: bool) -> None:
    agents, ended = {spec.name: spec for spec in app_loader.load_agents(app)}, []
    for request in requests:
        source = project.read(ledger_summaries.find, request.run)
        assert source is not None
        if source.agent not in agents:
            raise InputError(f"{app} has no agent {source.agent!r}. Give --app the file that defines it.")
        host = project.run(project.host())
        run = replay_runs.run_for(source, host.workflows.task_queue, app=app, host_id=host.id)
        interrupted = _store_and_run(project, request, run, agents[source.agent])
        ended.append(record := Runs(project.settings).get(run.id))
        if json:
            print(as_json(record, indent=2))
        else:
            status_text.print_run(terminal.console(), project, run.id)
            if record["status"] not in ledger_summaries.FINISHED:
                print(printable(f"What is left of it needs a worker: papayya worker {app}"))
        if interrupted:
            break
    run_follower.exit_for_all(ended)


def _store_and_run(project: Connections, request: Request, run: run_rows.RunRow, agent: AgentSpec) -> bool:
    """True if it was interrupted. Whatever is left of the run then goes to workers."""
    workflows, batch = project.run(project.workflows()), replay_runs.HostedReplay(agent, run)
    workflows.ledger.write(run_rows.create, run).result()
    try:
        if request.item is None:
            project.run(replay_runs.add_slice(workflows.ledger, run, request.slice, fresh=request.fresh))
        else:
            source = project.read(item_rows.get, request.item)
            workflows.ledger.write(
                replays.replay,
                request.item,
                task_queue=workflows.task_queue,
                run_id=run.id,
                turn=1,
                from_step=request.from_step,
                fresh=request.fresh,
                force=request.force,
            ).result()
            assert source is not None
            project.run(replay_runs.close_source(workflows, source))
    finally:
        if count := project.read(triage.total, Slice(run_id=run.id)):
            workflows.ledger.write(run_rows.update, run.id, exhausted=True).result()
        else:
            workflows.ledger.write(submissions.withdraw, run.id).result()
    if not count:
        raise PapayyaAPIError(409, replays.NOT_STORED)
    with (
        stopping_gently(batch),
        batch.progress.shown(count),
        contextlib.suppress(WorkloadPaused, CreditExhausted, RunCancelled),
    ):
        batch.run(
            batch.elements(), concurrency=min(run.concurrency_cap or _CONCURRENCY, count), keep_going=True
        )
    project.run(workflows.start_run(run))
    return batch.interrupted.done()
