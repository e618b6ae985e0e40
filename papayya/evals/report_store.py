"""Stores evaluation reports in papayya's own tables, and converts a `Run` to and from plain data."""

import builtins
import dataclasses
import json
from typing import Any, Protocol

import sqlalchemy as sa

from papayya._ledger import store_tables, tables
from papayya._ledger.open_databases import Database
from papayya._serialization import values
from papayya._util.options import CountOrZero, check_value
from papayya.agents._evaluation.cases import Case, key_of
from papayya.agents._evaluation.reports import CaseReport, EvaluationResult, Report, Status
from papayya.agents._json_data import storable
from papayya.agents.approvals import Interruption, interruption_data
from papayya.agents.definition import AgentDefinition
from papayya.agents.guardrails import records_of, results_from
from papayya.agents.run_result import Run, ToolCall
from papayya.agents.subagents import reachable_agents, reachable_guardrails
from papayya.models.interface import counts_of, usage_of
from papayya.tracing import trace_store

_COLUMNS = store_tables.reports.c
_NEWEST_FIRST = _COLUMNS.created_at.desc()


class ReportStore(Protocol):
    """Reads the reports of past evaluations. `papayya.db.evals()` returns one.

    In a stored report, each case's `run` has its output, error and usage, but no spans, tool calls or
    interruptions. To see the spans, pass `run.trace.id` to `db.traces().get`.
    """

    async def get(self, run_id: str) -> Report | None:
        """The report whose `run_id` this is, or `None` if there is none."""

    async def list(self, *, limit: int = 20, agent: str | None = None) -> builtins.list[Report]:
        """Up to `limit` reports, latest first. With `agent`, only those of the agent with that name."""


def evals() -> ReportStore:
    """The store of evaluation reports in the configured database.

    Example:
        ```python
        [latest] = await papayya.db.evals().list(agent="support", limit=1)
        ```
    """
    return _Reports()


class _Reports:
    async def get(self, run_id: str) -> Report | None:
        return next(iter(await self._read(1, id=run_id)), None)

    async def list(self, *, limit: int = 20, agent: str | None = None) -> builtins.list[Report]:
        check_value("limit", limit, CountOrZero)
        return await self._read(limit, **({} if agent is None else {"agent": agent}))

    async def _read(self, limit: int, **which: str) -> builtins.list[Report]:
        query = sa.select(_COLUMNS.report).filter_by(**which).order_by(_NEWEST_FIRST).limit(limit)
        texts = await (await Database().open()).read(lambda db: db.scalars(query).all())
        return [_report_from(values.loads(text)) for text in texts]


def latest_verdicts(db: sa.Connection, agent: str, *, other_than: str) -> dict[str, bool] | None:
    """Whether each input passed in the agent's latest report, leaving out the report with this run id."""
    query = sa.select(_COLUMNS.verdicts).where(_COLUMNS.agent == agent, _COLUMNS.id != other_than)
    stored = db.scalar(query.order_by(_NEWEST_FIRST).limit(1))
    return json.loads(stored) if stored else None


def save(db: sa.Connection, report: Report) -> None:
    """Store a report. It replaces any report of the same run."""
    # If cases share an input, that input has passed only if all of them have.
    verdicts = {key_of(each.case): each.passed for each in (*report.passed, *report.failed)}
    row = {"id": report.run_id, "agent": report.agent_name, "created_at": report.created_at}
    row["verdicts"] = json.dumps(verdicts, ensure_ascii=False)
    row["report"] = values.dumps({**vars(report), "cases": list(map(_case_data, report.cases))}, "The report")
    tables.upsert_row(db, store_tables.reports, row)


def _case_data(graded: CaseReport) -> dict[str, Any]:
    without_spans = dataclasses.replace(graded.run.trace, spans=[])
    return {
        "case": {name: storable(value) for name, value in vars(graded.case).items()},
        "run": run_data(dataclasses.replace(graded.run, trace=without_spans, tool_calls=())),
        "results": [{**vars(result), "status": result.status.value} for result in graded.results],
    }


def _report_from(data: dict[str, Any]) -> Report:
    return Report(**{**data, "cases": [_case_from(n, each) for n, each in enumerate(data["cases"])]})


def _case_from(index: int, data: dict[str, Any]) -> CaseReport:
    results = [EvaluationResult(**{**each, "status": Status(each["status"])}) for each in data["results"]]
    return CaseReport(index, Case(**data["case"]), run_from(data["run"], None), results)


def run_data(run: Run) -> dict[str, Any]:
    """A run as plain data, for the output of a case's item and for a stored report."""
    return {
        **{name: getattr(run, name) for name in ("run_id", "status", "error")},
        "output": storable(run.output),
        "usage": counts_of(run.usage),
        "trace": trace_store.as_data(run.trace),
        "tool_calls": [dataclasses.asdict(call) for call in run.tool_calls],
        "guardrails": records_of(run.guardrail_results),
        "interruptions": [interruption_data(each) for each in run.interruptions],
    }


def run_from(data: dict[str, Any], agent: AgentDefinition | None) -> Run:
    """The reverse of `run_data`. An interruption needs its agent, so without `agent` the run has none."""
    named = {each.name: each for each in reachable_agents(agent)} if agent else {}
    interruptions = data["interruptions"] if agent else []
    return Run(
        data["output"],
        trace_store.from_data(data["trace"]),
        usage_of(data["usage"]),
        data["status"],
        data["error"],
        [Interruption(**{**each, "agent": named.get(each["agent"], agent)}) for each in interruptions],
        results_from(data["guardrails"], reachable_guardrails(agent) if agent else ()),
        run_id=data["run_id"],
        tool_calls=tuple(map(_tool_call, data["tool_calls"])),
    )


def _tool_call(data: dict[str, Any]) -> ToolCall:
    return ToolCall(**{**data, "children": tuple(map(_tool_call, data["children"]))})
