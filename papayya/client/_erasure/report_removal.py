"""Takes a subject's cases out of the stored reports of evaluations."""

import json
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from papayya._ledger.store_tables import reports
from papayya._serialization import previews, values
from papayya.agents._evaluation.cases import Case, key_of
from papayya.client._erasure.subject import Subject, owners_of


def count(db: sa.Connection, subject: Subject, items: set[str]) -> int:
    return sum(_is_theirs(case, subject, items) for _, report in _each(db) for case in report["cases"])


def delete(db: sa.Connection, subject: Subject, items: set[str]) -> None:
    """A case's input is also a key of its report's verdicts, and of the next report's baseline."""
    inputs = {
        (report["agent_name"], key_of(Case(**case["case"])))
        for _, report in _each(db)
        for case in report["cases"]
        if _is_theirs(case, subject, items)
    }
    for row, report in _each(db) if inputs else ():
        cases = [case for case in report["cases"] if not _is_theirs(case, subject, items)]
        gone = {key for agent, key in inputs if agent == row.agent}
        verdicts, baseline = (
            each and {key: passed for key, passed in each.items() if key not in gone}
            for each in (json.loads(row.verdicts), report["baseline"])
        )
        if (kept := {**report, "cases": cases, "baseline": baseline}) != report:
            changes = {"report": values.dumps(kept), "verdicts": json.dumps(verdicts, ensure_ascii=False)}
            db.execute(reports.update().filter_by(id=row.id), changes)


def _each(db: sa.Connection) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield each report's row and its data. Reports are large, so they are read one at a time."""
    for id in db.scalars(sa.select(reports.c.id)).all():
        if row := db.execute(sa.select(reports).filter_by(id=id)).first():
            yield row, values.loads(row.report)


def _is_theirs(case: dict[str, Any], subject: Subject, items: set[str]) -> bool:
    """A report outlives its items, so the case itself is looked at too."""
    id, users = case["run"]["run_id"], owners_of(previews.plain(values.encode_lossy(case["case"])))
    return id in items or subject.owns(users, None, set(), {id})
