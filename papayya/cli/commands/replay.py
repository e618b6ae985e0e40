"""`papayya replay`."""

import dataclasses
from typing import Annotated, Any

from typer import BadParameter, Option

from papayya._util.display_text import counted
from papayya.cli import arguments
from papayya.cli.hosting.foreground_replay import replay_here
from papayya.cli.output import advice, run_follower
from papayya.client.operator_client import OperatorClient
from papayya.client.replay_runs import ReplayRequest
from papayya.errors import CallsNotStored

_FROM_STEP_HELP = "Of an item: the first step to run again, by label or position from 1."
_OUTCOME_HELP = "Of a run: not_ok (the default), degraded, failed, cancelled or any."
_REASON_HELP = "Of a run: only the items whose reason has this text in it."
_CONCURRENCY_HELP = "Of a run: how many items run at once."


def command(
    id: arguments.Id,
    from_step: Annotated[str | None, Option(help=_FROM_STEP_HELP)] = None,
    force: Annotated[bool, Option("--force", help="Replay what worked, too.")] = False,
    fresh: arguments.Fresh = False,
    tenant: arguments.Tenant = None,
    outcome: Annotated[str | None, Option(help=_OUTCOME_HELP)] = None,
    reason: Annotated[str | None, Option(metavar="TEXT", help=_REASON_HELP)] = None,
    concurrency: Annotated[int | None, Option(min=1, max=10**9, help=_CONCURRENCY_HELP)] = None,
    app: arguments.ReplayApp = None,
    wait: arguments.Wait = False,
    by: arguments.By = None,
    json: arguments.Json = False,
) -> None:
    """Run an item, or a run's items that did not work, again under today's code.

    Steps that worked before the first that did not are reused, and not paid for again.
    """
    client = OperatorClient.existing()
    is_run, id = client.ids.identify(id)
    if from_step is not None and (is_run or fresh):
        raise BadParameter("--from-step is for one item, and cannot be combined with --fresh")
    if not is_run and (tenant or outcome or reason or concurrency):
        raise BadParameter(
            "--tenant, --outcome, --reason and --concurrency are for a run, and this is an item"
        )
    if reason is not None and not reason.strip():
        raise BadParameter("--reason takes a part of a reason that `papayya triage` shows")
    outcome = outcome or ("any" if force else "not_ok")
    step = int(from_step) if from_step and from_step.isdecimal() else from_step
    if is_run:
        request = ReplayRequest(
            run_id=id, fresh=fresh, tenant=tenant, outcome=outcome, reason=reason, concurrency=concurrency
        )
        if not client.displays.count_replayable(request):
            print("null" if json else _nothing_to_replay(client, request))
            return
    else:
        run_id = client.items.get(id)["group_id"]
        request = ReplayRequest(run_id=run_id, item=id, from_step=step, force=force, fresh=fresh)
    if app is not None:
        replay_here(client, [dataclasses.replace(request, by=by)], app, json=json)
        return
    if is_run:
        run = client.runs.replay(
            id, tenant=tenant, outcome=outcome, fresh=fresh, reason=reason, concurrency_cap=concurrency, by=by
        )
    else:
        replayed = client.items.replay(id, from_step=step, force=force, fresh=fresh, by=by)
        run = client.runs.get(replayed["run_id"])
    if not run["item_count"]:
        raise CallsNotStored
    run_follower.report_replays(client, [run], wait=wait, json=json)


def _nothing_to_replay(client: OperatorClient, request: ReplayRequest) -> str:
    def count(**changes: Any) -> int:
        return client.displays.count_replayable(dataclasses.replace(request, **changes))

    hint = ""
    if again := count(fresh=True):
        hint = f" To run {counted(again, 'replayed item')} once more, add --fresh."
    elif request.reason and count(reason=None):
        hint = f" To see the reasons: papayya triage --run {advice.short(request.run_id)}"
    elif left := count(outcome="cancelled"):
        hint = f" To run the {counted(left, 'cancelled item')}, add --outcome cancelled."
    elif worked := count(outcome="any"):
        hint = f" To replay the {counted(worked, 'item')} that worked, add --outcome any."
    return f"There is nothing to replay: no finished, untriaged item matches.{hint}"
