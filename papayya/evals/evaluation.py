"""Carries out `Agent.evaluate`, as a local run with one item for each case."""

import contextlib
import dataclasses
import inspect
import time
from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from papayya import _runtime
from papayya._fences import Fence
from papayya._ledger.open_databases import Database
from papayya._ledger.ownership import hosts
from papayya._ledger.reports import summaries
from papayya._ledger.rows import item_rows, run_rows
from papayya._serialization import digests, values
from papayya._settings import Settings
from papayya._statuses import OPEN
from papayya._util.clock import timestamp
from papayya._util.options import Concurrency, check_value
from papayya.agents._evaluation.cases import Case, Dataset
from papayya.agents._evaluation.reports import CaseReport, Report
from papayya.agents._json_data import as_data
from papayya.agents._loop.trace_builder import trace_id
from papayya.agents._run.record_groups import ROOT_GROUP
from papayya.agents._run.run_call import RunCall
from papayya.agents._run.run_input import checked_message
from papayya.agents._run.runner import Runner
from papayya.agents._setup import setting_checks
from papayya.agents.definition import AgentDefinition
from papayya.agents.run_result import Run
from papayya.agents.subagents import reachable_agents, reachable_guardrails
from papayya.client._local_runs.local_run import LocalRun, new_run
from papayya.client.client import AsyncResources
from papayya.client.submission import Deadline, batch_fields
from papayya.context import Knowledge, Memory
from papayya.durable import active_context
from papayya.durable._steps.metered_calls import MeteredModel
from papayya.durable.agent_spec import AgentSpec
from papayya.durable.item_creation import check_id
from papayya.durable.item_limits import Limits
from papayya.durable.stores.memory_store import MemoryStore
from papayya.errors import OperatorError, PapayyaAPIError, UserError, message_of
from papayya.evals import metrics, report_store
from papayya.models.interface import Model, Usage, settings_identity
from papayya.models.providers import models_in, name_of
from papayya.tracing import Trace, trace_store


class Evaluation:
    """One call of `Agent.evaluate`, whose docstring explains the arguments. A bad one raises `UserError`."""

    def __init__(
        self,
        agent: AgentDefinition,
        dataset: Iterable[Case],
        *,
        judge: str | Model | None,
        threshold: float | None,
        thresholds: dict[str, float] | None,
    ) -> None:
        setting_checks.refresh(agent)
        judge = judge or _runtime.current().services.model
        first, *_ = models_in(agent.model)
        if judge is None and not isinstance(first, str):
            raise UserError(f"The model of {agent.name} is an object, so name a model to grade it: judge=...")
        self._agent, self._judge = agent, MeteredModel(judge or first, "judge")
        self._cases = list(Dataset(dataset))
        self._thresholds = metrics.checked_thresholds(threshold, thresholds or {})
        self._inputs = [_as_input(case) for case in self._cases]

    async def run(
        self,
        *,
        concurrency: int,
        budget_usd: float | None,
        run_id: str | None,
        batch: bool,
        batch_deadline: Deadline,
    ) -> Report:
        check_value("concurrency", concurrency, Concurrency, UserError)
        if run_id:
            check_id("run_id", run_id, UserError)
        try:
            batching = batch_fields(batch, batch_deadline)
        except ValueError as error:
            raise UserError(str(error)) from None
        # With a name of its own and `direct`, its failures count toward no fence, not even the agent's.
        limits = Limits(pause_after_degraded=0)
        spec = AgentSpec(name=f"{self._agent.name}.eval", fn=self._grade, limits=limits)
        source = f"evaluation {digests.digest([_describe(self._agent), self._judge.model, self._inputs])}"
        ledger, is_offline = await Database().open(), not _runtime.current().services.is_durable
        id = run_id or await ledger.read(_interrupted_run, spec.name, source)
        cap, size = None if is_offline else budget_usd, len(self._cases)
        row = new_run(spec, run_id=id, budget_usd=cap, source=source, name="evaluation", planned=size)
        row = row if is_offline else dataclasses.replace(row, **batching)
        local_run = LocalRun(spec, row, store=MemoryStore() if is_offline else None, direct=True)
        # Evaluating again resumes a run that paused for credit or a price. A cap needs a higher budget.
        earlier = None if is_offline else await ledger.read(run_rows.get, local_run.id)
        if earlier is not None and earlier.fence != Fence.CAP:
            with contextlib.suppress(PapayyaAPIError):
                await AsyncResources(Settings.load()).runs.resume(earlier.id)
        elements = local_run.plan((each, None, None, f"case_{n}") for n, each in enumerate(self._inputs))
        with local_run.progress.shown(len(elements), local_run.outlook):
            outputs = await local_run.run_async(elements, concurrency=concurrency, keep_going=True)
        cases = [await self._case_report(n, each.id, outputs[n]) for n, each in enumerate(elements)]
        return await ledger.write(_finish, self._agent.name, cases, local_run.id)

    async def _grade(self, given: dict[str, Any]) -> dict[str, Any]:
        """The body of a case's item: run the agent, and then measure its run."""
        frame, case = active_context.current(), Case(**given)
        assert frame is not None
        run = await Runner(RunCall(self._agent._fresh_copy(), case.input, is_unattended=True)).finish()
        frame.attempt.override_limits(budget_nanos=None)  # The agent's budget does not apply to the judge.
        return {"run": report_store.run_data(run), "measures": await metrics.measure(case, run, self._judge)}

    async def _case_report(self, index: int, id: str, output: Any) -> CaseReport:
        """`output` is what `_grade` returned, or the exception that ended the case's item."""
        if isinstance(output, OperatorError):
            raise output
        if isinstance(output, Exception):
            run = await self._unfinished_run(id, output)
            measures = [metrics.unfinished(run.error or "")]
        else:
            run, measures = report_store.run_from(output["run"], self._agent), output["measures"]
        results = [metrics.result_for(each, self._thresholds) for each in measures]
        return CaseReport(index, self._cases[index], run, results)

    async def _unfinished_run(self, id: str, error: Exception) -> Run:
        """A failed `Run` for a case whose item did not complete.

        If the item was paused for a reason outside the case, such as a lack of credit, this raises `error`.
        """
        ledger, why = await Database().open(), message_of(error)
        if (row := await ledger.read(item_rows.get, id)) and row.status in OPEN:
            if row.fence not in (Fence.BUDGET, Fence.APPROVAL, Fence.STREAK):
                raise error
            why = "it reached the agent's budget_usd" if row.fence == Fence.BUDGET else why
            with contextlib.suppress(PapayyaAPIError):  # Nobody would ever resume the item.
                await AsyncResources(Settings.load()).items.cancel(id)
        found = await ledger.read(trace_store.of_item, id)
        trace = next(iter(found), Trace(trace_id(id, ROOT_GROUP), type(self._agent).__name__, time.time()))
        return Run(None, trace, Usage(total_tokens=row.tokens if row else 0), "error", why, run_id=id)


def _as_input(case: Case) -> dict[str, Any]:
    fields = {name: as_data(value) for name, value in vars(case).items()}
    return fields | {"input": checked_message(case.input)}


def _interrupted_run(db: sa.Connection, agent: str, source: str) -> str | None:
    """The id of this evaluation's latest run, if that gave no report and no live process is running it."""
    last = run_rows.latest(db, agent, source)
    if last is None or last.delivered or last.cancelled:
        return None
    return None if last.host_id and hosts.is_alive(db, last.host_id) else last.id


def _finish(db: sa.Connection, agent: str, cases: list[CaseReport], run_id: str) -> Report:
    """Store the report and mark the run as delivered, in one transaction."""
    cost_usd = summary.total.cost_usd if (summary := summaries.summary(db, run_id)) else None
    baseline = report_store.latest_verdicts(db, agent, other_than=run_id)
    report = Report(agent, cases, baseline, run_id=run_id, cost_usd=cost_usd, created_at=timestamp())
    report_store.save(db, report)
    run_rows.update(db, run_id, delivered=True)
    return report


def _describe(root: AgentDefinition) -> Any:
    """Everything about an agent and its subagents that a grade depends on, as plain data.

    Its digest is stored with the evaluation's run. If its layout changes, interrupted evaluations start over.
    """
    guardrails = [[each.phase, _code(each.predicate)] for each in reachable_guardrails(root)]
    return [[_settings(agent) for agent in reachable_agents(root)], guardrails]


def _settings(agent: AgentDefinition) -> Any:
    instructions, output_type = _code(agent.instructions), _code(agent.output_type)
    return [
        [
            name_of(models_in(agent.model)[0]),
            instructions,
            output_type,
            settings_identity(agent.model_settings),
        ],
        [agent.name, agent.max_turns, agent.max_tokens, agent.timeout, agent.budget_usd],
        [_code(each) for each in (agent.memory, agent.knowledge, agent.compactor)],
        [[tool.name, tool.description, _code(tool._func), _code(_approval(tool))] for tool in agent.tools],
        [each for server in agent.mcp_servers for each in (server._key, *server._choice.filters)],
    ]


def _approval(tool: Any) -> Any:
    return getattr(tool.needs_approval, "_func", tool.needs_approval)


def _code(value: Any) -> Any:
    """A function's or class's source, with the strings that it refers to. Otherwise, a value's digest."""
    if isinstance(value, Memory | Knowledge):
        return [value.model, value.dimensions, str(getattr(value, "directory", ""))]
    with contextlib.suppress(TypeError, OSError, ValueError):
        used = inspect.getclosurevars(value) if inspect.isfunction(value) else None
        variables = {**used.globals, **used.nonlocals} if used else {}
        # A string may be a prompt. Other values may be state, which differs from one start to the next.
        return [inspect.getsource(value), {name: v for name, v in variables.items() if isinstance(v, str)}]
    return digests.fingerprint(values.encode_lossy(value))
