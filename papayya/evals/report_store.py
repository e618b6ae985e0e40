"""Reports in papayya's own tables, and a `Run` as the plain data that they keep."""

import builtins
import dataclasses
import json
from typing import TYPE_CHECKING, Any, Protocol

import sqlalchemy as sa

from papayya._ledger import store_tables, tables
from papayya._ledger.open_databases import Database
from papayya._serialization import values
from papayya._util.options import check_count
from papayya._util.threads import result_of
from papayya.agents._evaluation.cases import Case, key_of
from papayya.agents._evaluation.reports import CaseReport, EvaluationResult, Report, Status
from papayya.agents._json_data import storable
from papayya.agents.approvals import Interruption, interruption_data
from papayya.agents.guardrails import records_of, results_from
from papayya.agents.run_result import Run, ToolCall
from papayya.agents.subagents import reachable_agents, reachable_guardrails
from papayya.models.interface import counts_of, usage_of
from papayya.tracing import trace_store as trace_stores

if TYPE_CHECKING:
    from papayya.agents.definition import AgentDefinition

_COLUMNS = store_tables.reports.c


class ReportStore(Protocol):
    """A stored case's run has its output, error and usage. Its spans are in `db.traces()`."""

    async def get(self, run_id: str) -> Report | None: ...

    async def list(self, *, limit: int = 20, agent: str | None = None) -> builtins.list[Report]:
        """Latest first."""


def evals() -> ReportStore:
    """The configured database's reports."""
    return _Reports()


class _Reports:
    async def get(self, run_id: str) -> Report | None:
        return next(iter(await self._read(1, id=run_id)), None)

    async def list(self, *, limit: int = 20, agent: str | None = None) -> builtins.list[Report]:
        check_count("limit", limit, 0)
        return await self._read(limit, **({} if agent is None else {"agent": agent}))

    async def _read(self, limit: int, **which: str) -> builtins.list[Report]:
        query = (
            sa.select(_COLUMNS.report).filter_by(**which).order_by(_COLUMNS.created_at.desc()).limit(limit)
        )
        texts = await result_of((await Database().open()).read(lambda db: db.scalars(query).all()))
        return [_report_from(values.loads(text)) for text in texts]


def save(db: sa.Connection, report: Report) -> None:
    """Store it, having given it its baseline."""
    earlier = sa.select(_COLUMNS.verdicts).where(
        _COLUMNS.agent == report.agent_name, _COLUMNS.id != report.run_id
    )
    report.baseline = json.loads(db.scalar(earlier.order_by(_COLUMNS.created_at.desc()).limit(1)) or "null")
    verdicts = {key_of(each.case): each.passed for each in (*report.passed, *report.failed)}
    cases = [
        {
            "case": {name: storable(value) for name, value in vars(each.case).items()},
            "run": run_data(
                dataclasses.replace(
                    each.run, trace=dataclasses.replace(each.run.trace, spans=[]), tool_calls=()
                )
            ),
            "results": [{**vars(result), "status": result.status.value} for result in each.results],
        }
        for each in report.cases
    ]
    row = {"id": report.run_id, "agent": report.agent_name, "created_at": report.created_at}
    whole = values.dumps({**vars(report), "cases": cases}, "The report")
    tables.upsert_row(
        db,
        store_tables.reports,
        {**row, "verdicts": json.dumps(verdicts, ensure_ascii=False), "report": whole},
    )


def _report_from(data: dict[str, Any]) -> Report:
    cases = [
        CaseReport(
            index,
            Case(**each["case"]),
            run_from(each["run"], None),
            [
                EvaluationResult(**{**result, "status": Status(result["status"])})
                for result in each["results"]
            ],
        )
        for index, each in enumerate(data["cases"])
    ]
    return Report(**{**data, "cases": cases})


def run_data(run: Run) -> dict[str, Any]:
    return {
        **{name: getattr(run, name) for name in ("run_id", "status", "error")},
        "output": storable(run.output),
        "usage": counts_of(run.usage),
        "trace": trace_stores.as_data(run.trace),
        "tool_calls": [dataclasses.asdict(call) for call in run.tool_calls],
        "guardrails": records_of(run.guardrail_results),
        "interruptions": [interruption_data(each) for each in run.interruptions],
    }


def run_from(data: dict[str, Any], agent: "AgentDefinition | None") -> Run:
    """Without its agent, it has no interruptions."""
    named = {each.name: each for each in reachable_agents(agent)} if agent else {}
    return Run(
        data["output"],
        trace_stores.from_data(data["trace"]),
        usage_of(data["usage"]),
        data["status"],
        data["error"],
        [
            Interruption(**{**each, "agent": named.get(each["agent"], agent)})
            for each in data["interruptions"]
            if agent
        ],
        results_from(data["guardrails"], reachable_guardrails(agent) if agent else ()),
        run_id=data["run_id"],
        tool_calls=tuple(map(_tool_call, data["tool_calls"])),
    )


def _tool_call(data: dict[str, Any]) -> ToolCall:
    return ToolCall(**{**data, "children": tuple(map(_tool_call, data["children"]))})
