"""One evaluation: a run with an item for each case."""

import contextlib
import dataclasses
import inspect
import time
from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from papayya import _runtime
from papayya._fences import APPROVAL, BUDGET, CAP, STREAK
from papayya._ledger.open_databases import Database
from papayya._ledger.ownership import hosts
from papayya._ledger.reports import summaries
from papayya._ledger.rows import item_rows, run_rows
from papayya._serialization import digests, values
from papayya._settings import Settings
from papayya._util.clock import timestamp
from papayya._util.threads import result_of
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
from papayya.client._local_runs.element_ids import Element
from papayya.client._local_runs.local_run import LocalRun
from papayya.client.resources.items import AsyncItems
from papayya.client.resources.runs import AsyncRuns
from papayya.context import Knowledge, Memory
from papayya.durable import active_context
from papayya.durable._steps.metered_calls import MeteredModel
from papayya.durable.agent_spec import AgentSpec
from papayya.durable.item_creation import check_id
from papayya.durable.item_limits import Limits
from papayya.durable.stores.memory_store import MemoryStore
from papayya.errors import OperatorError, PapayyaAPIError, UserError, message_of
from papayya.evals import metrics, report_store
from papayya.evals.metrics import DEFAULT_THRESHOLDS
from papayya.models.interface import Model, Usage
from papayya.models.providers import name_of
from papayya.tracing import trace_store as trace_stores
from papayya.tracing.spans import Trace


class Evaluation:
    """Constructing it checks the call."""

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
        if judge is None and not isinstance(agent.model, str):
            raise UserError(f"The model of {agent.name} is an object, so name a model to grade it: judge=...")
        self._agent, self._judge = agent, MeteredModel(judge or agent.model, "judge")
        self._cases, self._thresholds = list(Dataset(dataset)), _thresholds(threshold, thresholds or {})
        self._inputs = [
            {
                **{name: as_data(value) for name, value in vars(case).items()},
                "input": checked_message(case.input),
            }
            for case in self._cases
        ]

    async def run(self, *, concurrency: int, budget_usd: float | None, run_id: str | None) -> Report:
        if type(concurrency) is not int or concurrency < 1:
            raise UserError(f"concurrency must be a whole number, 1 or more, not {concurrency!r}.")
        if run_id:
            try:
                check_id("run_id", run_id)
            except ValueError as error:
                raise UserError(str(error)) from None
        # Under a name of its own, and `direct`, its failures trip no fence: neither its own nor the agent's.
        spec = AgentSpec(
            name=f"{self._agent.name}.eval", fn=self._grade, limits=Limits(pause_after_degraded=0)
        )
        source = f"evaluation {digests.digest([_definition(self._agent), self._judge.model, self._inputs])}"
        ledger, is_offline = await Database().open(), not _runtime.current().services.is_durable
        batch = LocalRun(
            spec,
            run_id=run_id or await result_of(ledger.read(_cut_off, spec.name, source)),
            store=MemoryStore() if is_offline else None,
            budget_usd=None if is_offline else budget_usd,
            source=source,
            name="evaluation",
            planned=len(self._cases),
            direct=True,
        )
        run = None if is_offline else await result_of(ledger.read(run_rows.get, batch.id))
        if run is not None and run.fence != CAP:  # Starting it again is the resume after a top-up or a price.
            with contextlib.suppress(PapayyaAPIError):
                await AsyncRuns(Settings.load()).resume(run.id)
        elements = batch.plan((each, None, None, f"case_{n}") for n, each in enumerate(self._inputs))
        with batch.progress.shown(len(elements)):
            outputs = await batch.run_async(elements, concurrency=concurrency, keep_going=True)
        cases = [
            await self._reported(n, element, output)
            for n, (element, output) in enumerate(zip(elements, outputs, strict=True))
        ]
        summary = await result_of(ledger.read(summaries.summary, batch.id))
        report = Report(
            self._agent.name,
            cases,
            run_id=batch.id,
            cost_usd=summary.total.cost_usd if summary else None,
            created_at=timestamp(),
        )
        await result_of(ledger.write(_deliver, report))
        return report

    async def _grade(self, given: dict[str, Any]) -> dict[str, Any]:
        """The body of a case's item."""
        frame, case = active_context.current(), Case(**given)
        assert frame is not None
        run = await Runner(RunCall(self._agent._fresh_copy(), case.input, is_unattended=True)).finish()
        frame.attempt.limits = dataclasses.replace(
            frame.attempt.limits, budget_nanos=None
        )  # It was the agent's.
        return {"run": report_store.run_data(run), "measures": await metrics.measure(case, run, self._judge)}

    async def _reported(self, index: int, element: Element, output: Any) -> CaseReport:
        if isinstance(output, OperatorError):
            raise output
        if isinstance(output, Exception):
            run = await self._stopped(element.id, output)
            measures = [metrics.unfinished(run.error or "")]
        else:
            run, measures = report_store.run_from(output["run"], self._agent), output["measures"]
        return CaseReport(
            index, self._cases[index], run, [metrics.result_for(each, self._thresholds) for each in measures]
        )

    async def _stopped(self, id: str, error: Exception) -> Run:
        """The run of a case whose item did not complete. A pause that is not its own doing is raised."""
        row, why = await result_of((await Database().open()).read(item_rows.get, id)), message_of(error)
        if row is not None and row.status in item_rows.OPEN:
            if row.fence not in (BUDGET, APPROVAL, STREAK):
                raise error
            why = "it reached the agent's budget_usd" if row.fence == BUDGET else why
            with contextlib.suppress(PapayyaAPIError):  # Nobody would ever resume it.
                await AsyncItems(Settings.load()).cancel(id)
        found = await result_of((await Database().open()).read(trace_stores.of_item, id))
        trace = next(iter(found), Trace(trace_id(id, ROOT_GROUP), type(self._agent).__name__, time.time()))
        return Run(None, trace, Usage(total_tokens=row.tokens if row else 0), "error", why, run_id=id)


def _thresholds(threshold: float | None, by_name: dict[str, float]) -> dict[str, float]:
    if unknown := [name for name in by_name if name not in DEFAULT_THRESHOLDS]:
        raise UserError(
            f"{unknown[0]!r} has no threshold. Those that do are {', '.join(DEFAULT_THRESHOLDS)}."
        )
    usual = DEFAULT_THRESHOLDS if threshold is None else dict.fromkeys(DEFAULT_THRESHOLDS, threshold)
    if wrong := [
        each
        for each in (*usual.values(), *by_name.values())
        if type(each) not in (int, float) or not 0 <= each <= 1
    ]:
        raise UserError(f"A threshold is a number from 0 to 1, not {wrong[0]!r}.")
    return {**usual, **by_name}


def _definition(root: AgentDefinition) -> Any:
    """Cases that were graded before a change to any of this would not speak for the agent as it is."""

    def code(value: Any) -> Any:
        if isinstance(value, Memory | Knowledge):
            return [value.model, value.dimensions, str(getattr(value, "directory", ""))]
        with contextlib.suppress(TypeError, OSError, ValueError):
            used = inspect.getclosurevars(value) if inspect.isfunction(value) else None
            # Other values may be state, which differs from one start to the next.
            texts = (
                {n: v for n, v in {**used.globals, **used.nonlocals}.items() if isinstance(v, str)}
                if used
                else {}
            )
            return [inspect.getsource(value), texts]
        return digests.fingerprint(values.encode_lossy(value))

    agents = [
        [
            [
                name_of(agent.model),
                code(agent.instructions),
                code(agent.output_type),
                vars(agent.model_settings),
            ],
            [agent.name, agent.max_turns, agent.max_tokens, agent.timeout, agent.budget_usd],
            [code(each) for each in (agent.memory, agent.knowledge, agent.compactor)],
            [
                [
                    each.name,
                    each.description,
                    code(each._func),
                    code(getattr(each.needs_approval, "_func", each.needs_approval)),
                ]
                for each in agent.tools
            ],
            [server._key for server in agent.mcp_servers],
        ]
        for agent in reachable_agents(root)
    ]
    return [agents, [[each.phase, code(each.predicate)] for each in reachable_guardrails(root)]]


def _cut_off(db: sa.Connection, agent: str, source: str) -> str | None:
    """The same evaluation's last run, if it gave no report and nobody is at it."""
    last = run_rows.latest(db, agent, source)
    if (
        last is None
        or last.delivered
        or last.cancelled
        or (last.host_id and hosts.is_alive(db, last.host_id))
    ):
        return None
    return last.id


def _deliver(db: sa.Connection, report: Report) -> None:
    report_store.save(db, report)
    run_rows.update(db, report.run_id or "", delivered=True)
