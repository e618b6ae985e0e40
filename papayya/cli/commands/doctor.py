"""`papayya doctor`."""

import importlib.util
import os
import shutil
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import sqlalchemy as sa
import typer
from temporalio.service import RPCError

from papayya._ledger.ledger import Ledger
from papayya._ledger.limits import rate_fence
from papayya._ledger.ownership import hosts
from papayya._ledger.rows.item_rows import LEFT_TO_WORKERS
from papayya._ledger.tables import identity
from papayya._ledger.tables import items as items_table
from papayya._settings import Settings, rate_rule, streak_limit
from papayya._util.display_text import counted, printable
from papayya._util.threads import io_loop
from papayya.cli import app_loader, arguments
from papayya.cli.output.terminal import as_json
from papayya.durable.agent_spec import AgentSpec
from papayya.errors import PapayyaError, RunaError
from papayya.models.prices import cost_of
from papayya.models.providers import PROVIDERS, NamedModel, name_of
from papayya.models.reply_reader import Reply
from papayya.worker import temporal_connection
from papayya.worker._dev_server.binary import temporal_binary
from papayya.worker._upkeep.restore_audit import audit
from papayya.worker.connections import Connections
from papayya.workflows import messages

_LOW_DISK_BYTES = 2**30
_TROUBLE = (PapayyaError, RunaError, RPCError)


class Finding(NamedTuple):
    level: Literal["ok", "warning", "problem"]
    subject: str
    text: str


def doctor(
    apps: Annotated[
        list[str] | None, typer.Argument(metavar="[APP...]", help="Check these agents' needs too.")
    ] = None,
    json: arguments.Json = False,
) -> None:
    """Check Temporal, the ledger, workers and keys, and name the remedy for each problem. It exits 1 on one.

    No provider is called, so a key is only known to be there.
    """
    findings = list(dict.fromkeys(_examine(apps or [])))
    if json:
        print(as_json([each._asdict() for each in findings], indent=2))
    else:
        print(
            "\n".join(printable(f"{level:<9}{subject + ':':<11} {text}") for level, subject, text in findings)
        )
    raise typer.Exit(any(each.level == "problem" for each in findings))


def _examine(apps: list[str]) -> Iterator[Finding]:
    specs: list[AgentSpec] = []
    ledger = None
    try:
        specs = app_loader.load_all(apps)
        rate_rule(), streak_limit(None)
    except _TROUBLE as error:
        yield Finding("problem", "app", str(error))
    project = Connections.of(Settings.load())
    try:
        if arguments.is_unused(project):
            yield Finding(
                "ok", "temporal", f"the embedded server will start on first use, from {temporal_binary()}"
            )
            yield Finding("ok", "ledger", f"nothing has been run here; it will be in {project.settings.home}")
        else:
            ledger = yield from _ledger(project)
            yield from _temporal(project, ledger)
    except _TROUBLE as error:
        yield Finding("problem", "temporal", str(error))
    if ledger is not None:
        yield from _workers(project, specs)
    for spec in specs:
        yield from _needs(spec, ledger)
    if not apps:
        found = [
            each.variables + "_API_KEY" for each in PROVIDERS if os.environ.get(each.variables + "_API_KEY")
        ]
        yield Finding(
            "ok",
            "keys",
            f"{', '.join(found) or 'none'} set; to check what your agents need: papayya doctor APP",
        )


def _ledger(project: Connections) -> Generator[Finding, None, Ledger | None]:
    try:
        ledger = project.run(project.ledger())
        ledger.write(lambda db: db.execute(identity.update().values(id=identity.c.id))).result()
    except _TROUBLE as error:
        yield Finding("problem", "ledger", str(error))
        return None
    yield Finding("ok", "ledger", ledger.location)
    if ledger.is_sqlite and (free := shutil.disk_usage(Path(ledger.location).parent).free) < _LOW_DISK_BYTES:
        yield Finding(
            "warning", "ledger", f"its disk has {free // 2**20} MiB free. Make room, or see papayya prune."
        )
    if ledger.is_sqlite and not project.embedded and not project.address.startswith(("127.", "localhost")):
        yield Finding(
            "warning", "ledger", "other machines cannot share SQLite. Set PAPAYYA_DATABASE_URL to Postgres."
        )
    return ledger


def _temporal(project: Connections, ledger: Ledger | None) -> Iterator[Finding]:
    if ledger is None:
        if not project.embedded:
            project.run(
                temporal_connection.connect(
                    temporal_connection.temporal_options(project.settings), embedded=False
                )
            )
            yield Finding("ok", "temporal", project.address)
        return
    workflows = project.run(project.workflows())
    yield Finding(
        "ok",
        "temporal",
        f"{project.address}{' (embedded)' * project.embedded}, namespace {project.namespace}",
    )
    if not workflows.indexed:
        names = ", ".join(key.name for key in messages.SEARCH_ATTRIBUTES)
        yield Finding(
            "warning",
            "temporal",
            f"items cannot be filtered there. Add the Keyword search attributes {names}.",
        )
    found = project.run(audit(workflows))
    if found.foreign:
        yield Finding(
            "problem",
            "ledger",
            "open items on this task queue are in another ledger. Give every process the same "
            "PAPAYYA_DATABASE_URL, or this project a PAPAYYA_TASK_QUEUE of its own.",
        )
    restored = "it is older than Temporal, as after a restore from a backup"
    if found.unknown:
        yield Finding(
            "problem",
            "ledger",
            f"{restored}: it lacks the items or runs of {counted(len(found.unknown), 'open workflow')} "
            f"({_examples(found.unknown)}). Restore a newer backup, or submit that work again and end each "
            "of these workflows with: temporal workflow terminate --workflow-id ID",
        )
    if found.finished:
        yield Finding(
            "warning",
            "ledger",
            f"{restored}: it still has open {counted(len(found.finished), 'item')} that Temporal saw finish "
            f"({_examples(found.finished)}). A worker, or the item's caller, runs the steps that the ledger "
            "lacks again. To prevent that, restore a newer backup or cancel the items.",
        )


def _examples(ids: Sequence[str]) -> str:
    return ", ".join(ids[:3]) + (", ..." if len(ids) > 3 else "")


def _workers(project: Connections, specs: Sequence[AgentSpec]) -> Iterator[Finding]:
    slots = messages.slots_by_agent(project.settings.task_queue, project.read(hosts.served_queues))
    queued = project.read(_waiting, project.settings.task_queue, items_table.c.status == "queued")
    served = ", ".join(f"{name} ({counted(count, 'slot')})" for name, count in sorted(slots.items()))
    yield Finding("ok", "workers", served or "none is up, and code that calls an agent itself needs none")
    for name in sorted(queued.keys() - slots.keys()):
        text = f"no worker has {name}, which has {counted(queued[name], 'item')} queued."
        yield Finding("problem", "workers", f"{text} Start one: papayya worker APP")
    for name, count in sorted(project.read(_waiting, project.settings.task_queue, LEFT_TO_WORKERS).items()):
        if name not in slots:
            text = f"no worker has {name}, which has {counted(count, 'item')} left by callers."
            yield Finding("warning", "workers", f"{text} Call again, or start one: papayya worker APP")
    for spec in specs:
        if (spec.schedules or spec.triggers) and spec.name not in slots:
            yield Finding(
                "warning",
                "workers",
                f"{spec.name} has a schedule or a trigger, and no worker. Start one: papayya worker APP",
            )
    for name, reason in project.read(rate_fence.paused_agents).items():
        yield Finding(
            "warning", "fences", f"{name} is paused ({reason}). See the cause: papayya triage --agent {name}"
        )


def _waiting(db: sa.Connection, task_queue: str, which: sa.ColumnElement[bool]) -> dict[str, int]:
    query = sa.select(items_table.c.agent, sa.func.count()).filter_by(task_queue=task_queue).where(which)
    return dict(db.execute(query.group_by(items_table.c.agent)).all())


def _needs(spec: AgentSpec, ledger: Ledger | None) -> Iterator[Finding]:
    for trigger in spec.triggers:
        is_set = bool(os.environ.get(trigger.secret_env, "").strip())
        text = (
            f"{trigger.secret_env} is set"
            if is_set
            else f"the trigger {trigger.name} needs its secret. Set {trigger.secret_env}."
        )
        yield Finding("ok" if is_set else "problem", "keys", text)
    if spec.agent_class is None:
        return
    from papayya.agents.subagents import reachable_agents  # The other commands need no agents loaded.

    for agent in reachable_agents(spec.agent_class()):
        model = NamedModel(agent.model) if isinstance(agent.model, str) else agent.model
        try:
            if isinstance(model, NamedModel):
                io_loop().submit(model.connect()).result()
                yield Finding("ok", "keys", f"{agent.model} has what it needs")
            yield from _searches(agent, ledger)
        except _TROUBLE as error:
            yield Finding("problem", "keys" if isinstance(error, RunaError) else "ledger", str(error))
        if cost_of(Reply(model=name_of(model), total_tokens=0)) is None:
            yield Finding(
                "warning",
                "prices",
                f"{name_of(model)} has none, so a budget would pause it. Call papayya.set_price().",
            )
        for server in agent.mcp_servers:
            if (command := getattr(server, "_command", None)) and not (
                server._cwd or shutil.which(command[0])
            ):
                yield Finding(
                    "problem", "mcp", f"there is no program {command[0]!r}. Install it, or correct PATH."
                )


def _searches(agent: Any, ledger: Ledger | None) -> Iterator[Finding]:
    from papayya.context import Knowledge, Memory
    from papayya.context._vectors import embedder, postgres_search

    by_tool = {"search_memory": Memory, "search_knowledge": Knowledge}
    for used in (
        agent.memory,
        agent.knowledge,
        *(by_tool[each.name]() for each in agent._own_tools if each.name in by_tool),
    ):
        if not isinstance(used, Memory | Knowledge):
            continue
        embedder.client_for(used.model)
        if ledger and not ledger.is_sqlite and used._store is None and used._database.is_configured:
            io_loop().submit(postgres_search.prepare(ledger, used.dimensions)).result()
        if isinstance(used, Knowledge):
            if not (files := (folder := used._folder()).scan()):
                yield Finding(
                    "warning",
                    "knowledge",
                    f"{folder.path} has no files. Put them there, or correct the directory.",
                )
            elif any(path.lower().endswith(".pdf") for path in files) and not importlib.util.find_spec(
                "pypdf"
            ):
                yield Finding("problem", "knowledge", "its PDFs cannot be read. Run `pip install pypdf`.")
