"""The checks of `papayya doctor`: Temporal, the ledger, the workers, and what some agents need."""

import ast
import datetime
import inspect
import os
import shutil
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple

from temporalio.service import RPCError

from papayya._ledger import migrator
from papayya._ledger.ledger import Ledger
from papayya._ledger.limits import rate_fence
from papayya._ledger.ownership import hosts
from papayya._ledger.reports import waiting_work
from papayya._settings import rate_rule, streak_limit
from papayya._util.display_text import counted
from papayya._util.threads import io_loop
from papayya.client.operator_client import OperatorClient
from papayya.durable.agent_spec import AgentSpec
from papayya.errors import PapayyaError, RunaError
from papayya.models._provider_names import PROVIDERS
from papayya.models.interface import Model
from papayya.models.prices import has_price
from papayya.models.providers import NamedModel, models_in, name_of, read_endpoint
from papayya.models.shutdowns import shutdown_date
from papayya.worker import temporal_connection
from papayya.worker._dev_server.binary import temporal_binary
from papayya.worker._upkeep.restore_audit import audit
from papayya.worker.connections import Connections
from papayya.workflows import messages

SETUP_ERRORS = (PapayyaError, RunaError, RPCError)
"""The errors that become findings. Any other is a bug, and is raised."""

_LOW_DISK_BYTES = 2**30
_WORKER = "papayya worker APP"


class Finding(NamedTuple):
    level: Literal["ok", "warning", "problem"]
    subject: str
    text: str


ok, warning, problem = partial(Finding, "ok"), partial(Finding, "warning"), partial(Finding, "problem")


def examine(specs: Sequence[AgentSpec]) -> Iterator[Finding]:
    """Check the services, and then these agents' needs. In a folder that is unused, nothing is started."""
    try:
        rate_rule(), streak_limit(None)
    except SETUP_ERRORS as error:
        yield problem("app", str(error))
    client, ledger = OperatorClient(), None
    connections = Connections.of(client.settings)
    try:
        if client.is_unused:
            yield ok("temporal", f"the embedded server will start on first use, from {temporal_binary()}")
            yield ok("ledger", f"nothing has been run here; it will be in {client.settings.home}")
        elif (ledger := (yield from _check_ledger(connections))) is not None:
            yield from _check_temporal(connections)
        elif not connections.embedded:
            connections.run(
                temporal_connection.connect(connections.options, connections.setup, embedded=False)
            )
            yield ok("temporal", connections.address)
    except SETUP_ERRORS as error:
        yield problem("temporal", str(error))
    if ledger is not None:
        yield from _check_workers(connections, specs)
    yield from dict.fromkeys(finding for spec in specs for finding in _check_agent(spec, ledger))


def provider_keys() -> Finding:
    """Say which providers' keys are set, for when there are no agents to check."""
    found = ", ".join(name for each in PROVIDERS if os.environ.get(name := f"{each.variables}_API_KEY"))
    return ok("keys", f"{found or 'none'} set; to check what your agents need: papayya doctor APP")


def _check_ledger(connections: Connections) -> Generator[Finding, None, Ledger | None]:
    """Yield the findings, and return the ledger if it can be written to."""
    try:
        ledger = connections.run(connections.ledger())
        ledger.write(migrator.probe_write).result()
    except SETUP_ERRORS as error:
        yield problem("ledger", str(error))
        return None
    yield ok("ledger", ledger.location)
    if not ledger.is_sqlite:
        return ledger
    if (free := shutil.disk_usage(Path(ledger.location).parent).free) < _LOW_DISK_BYTES:
        yield warning("ledger", f"its disk has {free // 2**20} MiB free. Make room, or see papayya prune.")
    if not connections.embedded and not connections.address.startswith(("127.", "localhost")):
        yield warning("ledger", "other machines cannot share SQLite. Set PAPAYYA_DATABASE_URL to Postgres.")
    return ledger


def _check_temporal(connections: Connections) -> Iterator[Finding]:
    """Check that Temporal answers, and that its open workflows agree with the ledger."""
    workflows, embedded = connections.run(connections.workflows()), " (embedded)" * connections.embedded
    yield ok("temporal", f"{connections.address}{embedded}, namespace {connections.namespace}")
    if not workflows.indexed:
        remedy = f"Add the Keyword search attributes {', '.join(k.name for k in messages.SEARCH_ATTRIBUTES)}."
        yield warning("temporal", f"items cannot be filtered there. {remedy}")
    found = connections.run(audit(workflows))
    if found.foreign:
        yield problem(
            "ledger",
            "open items on this task queue are in another ledger. Give every process the same "
            "PAPAYYA_DATABASE_URL, or this project a PAPAYYA_TASK_QUEUE of its own.",
        )
    restored = "it is older than Temporal, as after a restore from a backup"
    if found.unknown:
        yield problem(
            "ledger",
            f"{restored}: it lacks the items or runs of {counted(len(found.unknown), 'open workflow')} "
            f"({_examples(found.unknown)}). Restore a newer backup, or submit that work again and end each "
            "of these workflows with: temporal workflow terminate --workflow-id ID",
        )
    if found.finished:
        yield warning(
            "ledger",
            f"{restored}: it still has open {counted(len(found.finished), 'item')} that Temporal saw finish "
            f"({_examples(found.finished)}). A worker, or the item's caller, runs the steps that the ledger "
            "lacks again. To prevent that, restore a newer backup or cancel the items.",
        )


def _examples(ids: Sequence[str]) -> str:
    return ", ".join(ids[:3]) + (", ..." if len(ids) > 3 else "")


def _check_workers(connections: Connections, specs: Sequence[AgentSpec]) -> Iterator[Finding]:
    read, queue = connections.read, connections.settings.task_queue
    slots = messages.slots_by_agent(queue, read(hosts.served_queues))
    served = ", ".join(f"{name} ({counted(count, 'slot')})" for name, count in sorted(slots.items()))
    yield ok("workers", served or "none is up, and code that calls an agent itself needs none")
    for left_by_callers in (False, True):
        counts = read(waiting_work.count_by_agent, queue, left_by_callers=left_by_callers)
        for name in sorted(counts.keys() - slots.keys()):
            text = f"no worker has {name}, which has {counted(counts[name], 'item')}"
            if left_by_callers:
                yield warning("workers", f"{text} left by callers. Call again, or start one: {_WORKER}")
            else:
                yield problem("workers", f"{text} queued. Start one: {_WORKER}")
    for spec in specs:
        if (spec.schedules or spec.triggers) and spec.name not in slots:
            text = f"{spec.name} has a schedule or a trigger, and no worker. Start one: {_WORKER}"
            yield warning("workers", text)
    for name, reason in read(rate_fence.paused_agents).items():
        yield warning("fences", f"{name} is paused ({reason}). See the cause: papayya triage --agent {name}")


def _check_agent(spec: AgentSpec, ledger: Ledger | None) -> Iterator[Finding]:
    for trigger in spec.triggers:
        if os.environ.get(trigger.secret_env, "").strip():
            yield ok("keys", f"{trigger.secret_env} is set")
        else:
            yield problem("keys", f"the trigger {trigger.name} needs its secret. Set {trigger.secret_env}.")
    if spec.agent_class is None:
        for name in sorted(_named_in_source(spec)):
            yield from _check_shutdown(name)
        return
    from papayya.agents.subagents import reachable_agents  # These are slow to import, and often not needed.
    from papayya.agents.tools.mcp_servers import missing_program

    for agent in reachable_agents(spec.agent_class()):
        for model in models_in(agent.model):
            yield from _check_model(model)
        try:
            yield from _check_searches(agent, ledger)
        except SETUP_ERRORS as error:
            yield problem("keys" if isinstance(error, RunaError) else "ledger", str(error))
        for server in agent.mcp_servers:
            if program := missing_program(server):
                yield problem("mcp", f"there is no program {program!r}. Install it, or correct PATH.")


def _check_model(given: str | Model) -> Iterator[Finding]:
    model, address = NamedModel(given) if isinstance(given, str) else given, ""
    if isinstance(model, NamedModel):
        try:
            io_loop().submit(model.connect()).result()
            address = read_endpoint(model.provider.variables)[0] or model.provider.base_url
            yield ok("keys", f"{given} has what it needs")
        except SETUP_ERRORS as error:
            yield problem("keys", str(error))
    if not has_price(name := name_of(model)):
        yield warning("prices", f"{name} has none, so a budget would pause it. Call papayya.set_price().")
    yield from _check_shutdown(name, address)


def _check_shutdown(model: str, address: str = "") -> Iterator[Finding]:
    if day := shutdown_date(model, address):
        when = "shuts down" if day > datetime.date.today() else "was shut down"
        yield warning("models", f"{model} {when} on {day}. Move to a current model, such as gpt-6-luna.")


def _named_in_source(spec: AgentSpec) -> set[str]:
    """The strings in the module of an agent's function. Any model that its own code calls is among them."""
    try:
        tree = ast.parse(inspect.getsource(inspect.getmodule(spec.fn) or spec.fn))
    except (OSError, TypeError, SyntaxError):
        return {spec.model}
    texts = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    # A name without a dash, such as "o1", may as well be an order's number.
    return {spec.model, *(text.rpartition(":")[2] for text in texts if isinstance(text, str) and "-" in text)}


def _check_searches(agent: Any, ledger: Ledger | None) -> Iterator[Finding]:
    """Check the memory and the knowledge that the agent searches, by itself or through a tool."""
    from papayya.agents._loop.retrieval_step import searched_by  # These are slow to import too.
    from papayya.context import Knowledge, setup_checks

    for used in searched_by(agent):
        setup_checks.check_embeddings(used, ledger)
        if isinstance(used, Knowledge):
            path, files = setup_checks.knowledge_files(used)
            if not files:
                yield warning("knowledge", f"{path} has no files. Put them there, or correct the directory.")
            elif any(name.lower().endswith(".pdf") for name in files) and not find_spec("pypdf"):
                yield problem("knowledge", "its PDFs cannot be read. Run `pip install pypdf`.")
