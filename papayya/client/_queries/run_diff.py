"""Compares two runs row by row, and grades each against a column of expected answers."""

import collections
from datetime import datetime
from typing import Any, TypedDict

import sqlalchemy as sa

from papayya._fences import NANOS
from papayya._input_files.columns import find_name
from papayya._input_files.native_values import as_text
from papayya._ledger.reports import summaries
from papayya._ledger.rows import reply_rows
from papayya._ledger.tables import items
from papayya._result_files.cells import as_json, fields_of, text_of
from papayya._statuses import RAN_TO_END, Outcome
from papayya.client._queries.grader import matches
from papayya.client._queries.row_pairs import RowResult
from papayya.client._queries.run_facts import find_run
from papayya.errors import BadArgument


class DiffRun(TypedDict):
    """One of the two runs."""

    id: str
    name: str | None
    agent: str
    status: str
    item_count: int
    cost_usd: float | None
    """What the whole run has cost, with its replays."""
    cost_priced: bool
    reused_usd: float
    """What other runs had paid for the replies that this one took from them."""
    seconds: float | None
    """The time from the start of its first item to the end of its last, with any pauses."""
    seconds_per_item: float | None
    """How long one of the compared rows ran for, on average."""
    outcomes: dict[str, int]
    """How many of the compared rows are `ok`, `degraded` and `failed`."""
    correct: int | None
    accuracy: float | None
    """The share of the graded rows that it got right, from 0 to 1. A row that failed is wrong."""


class DiffResult(TypedDict):
    """What one run made of a row."""

    id: str
    """The item's id."""
    outcome: str
    reason: str | None
    output: Any
    cost_usd: float | None
    correct: bool | None


class DiffRow(TypedDict):
    """A row whose result or outcome differs between the runs."""

    item_id: str | None
    input: Any
    """Its input in the second run."""
    input_changed: bool
    fields: list[str]
    """The fields of the result that differ, if both results have fields."""
    expected: Any
    a: DiffResult
    b: DiffResult


class RunDiff(TypedDict):
    a: DiffRun
    b: DiffRun
    compared: int
    """How many rows have completed or failed in both runs. All that follows is about these rows."""
    changed: int
    unfinished: int
    """How many rows were left out because one of the runs has yet to start or to end them."""
    only_in_a: int
    only_in_b: int
    changed_inputs: int
    changed_fields: dict[str, int]
    """For each field of the results, in how many rows it differs."""
    changed_outcomes: dict[str, int]
    """How many rows made each move, such as `ok to failed`."""
    graded: int | None
    """How many rows have an expected answer."""
    fixed: int | None
    """How many of those only the second run got right."""
    broken: int | None
    """How many of those only the first run got right."""
    rows: list[DiffRow]


def describe_run(db: sa.Connection, id: str) -> DiffRun:
    """The facts about a whole run. `Comparison` adds those about the rows that are compared."""
    summary = summaries.summarise(db, find_run(db, id))
    total, run = summaries.Tally.of([summaries.Tally(), summary.total, summary.replays.tally]), summary.run
    ended = items.c.run_id == id, items.c.status.in_(RAN_TO_END)
    first, last = db.execute(
        sa.select(sa.func.min(items.c.created_at), sa.func.max(items.c.updated_at)).where(*ended)
    ).one()
    return DiffRun(
        id=run.id,
        name=run.name,
        agent=run.agent,
        status=str(summary.status),
        item_count=summary.size,
        cost_usd=total.cost_usd,
        cost_priced=not total.unpriced_steps,
        reused_usd=reply_rows.reused_by(db, id)[1] / NANOS,
        seconds=(datetime.fromisoformat(last) - datetime.fromisoformat(first)).total_seconds()
        if first
        else None,
        seconds_per_item=None,
        outcomes={str(outcome): 0 for outcome in (Outcome.OK, Outcome.DEGRADED, Outcome.FAILED)},
        correct=None,
        accuracy=None,
    )


class Comparison:
    """Give `add` each pair of rows, and then call `result`. It lists the changed rows numbered in `shown`."""

    def __init__(self, a: DiffRun, b: DiffRun, expected: str | None, field: str | None, shown: range) -> None:
        self._runs, self._expected, self._field, self._shown = (a, b), expected, field, shown
        self._counts: collections.Counter[str] = collections.Counter()
        self._fields: collections.Counter[str] = collections.Counter()
        self._moves: collections.Counter[str] = collections.Counter()
        self._rows: list[DiffRow] = []
        self._columns: dict[str, None] = {}

    def add(self, a: RowResult, b: RowResult, *, has_same_input: bool) -> None:
        counts = self._counts
        if not (a.item.status in RAN_TO_END and b.item.status in RAN_TO_END):
            counts["unfinished"] += 1
            return
        # The second run's label counts for both, since it may have been corrected, unless the input differs.
        own_a, own_b = self._expected_in(a), self._expected_in(b)
        expected = own_a if own_b is None else own_b
        labels = expected if has_same_input or own_a is None else own_a, expected
        correct = [
            None if label is None else self._is_right(side, each, label)
            for side, each, label in zip("ab", (a, b), labels, strict=True)
        ]
        for run, name, each, is_right in zip(self._runs, "ab", (a, b), correct, strict=True):
            run["outcomes"][each.item.outcome] += 1
            counts.update({f"ms {name}": each.item.active_ms, f"correct {name}": bool(is_right)})
        counts.update(compared=1, graded=expected is not None, changed_inputs=not has_same_input)
        counts.update(fixed=correct == [False, True], broken=correct == [True, False])
        is_same_output = a.stored.output == b.stored.output or _comparable(a.output) == _comparable(b.output)
        if is_same_output and a.item.outcome == b.item.outcome:
            return
        if a.item.outcome != b.item.outcome:
            self._moves[f"{a.item.outcome} to {b.item.outcome}"] += 1
        self._fields.update(fields := _differing_fields(a.output, b.output))
        if counts["changed"] in self._shown:
            row = DiffRow(
                item_id=b.item.item_id,
                input=b.input,
                input_changed=not has_same_input,
                fields=fields,
                expected=expected,
                a=_shown_result(a, correct[0]),
                b=_shown_result(b, correct[1]),
            )
            self._rows.append(row)
        counts["changed"] += 1

    def result(self, only_in_a: int, only_in_b: int, unstarted: int = 0) -> RunDiff:
        counts, is_graded = self._counts, self._expected is not None
        if is_graded and counts["compared"] and not counts["has column"]:
            known = f" Their columns are {', '.join(self._columns)}." if self._columns else ""
            raise BadArgument(f"The rows of these runs have no column {self._expected!r}.{known}")
        for run, name in zip(self._runs, "ab", strict=True):
            run["seconds_per_item"] = (
                counts[f"ms {name}"] / 1000 / counts["compared"] if counts["compared"] else None
            )
            run["correct"] = int(counts[f"correct {name}"]) if is_graded else None
            run["accuracy"] = counts[f"correct {name}"] / counts["graded"] if counts["graded"] else None
        return RunDiff(
            a=self._runs[0],
            b=self._runs[1],
            compared=counts["compared"],
            changed=counts["changed"],
            unfinished=counts["unfinished"] + unstarted,
            only_in_a=only_in_a,
            only_in_b=only_in_b,
            changed_inputs=int(counts["changed_inputs"]),
            changed_fields=dict(self._fields.most_common()),
            changed_outcomes=dict(self._moves.most_common()),
            graded=int(counts["graded"]) if is_graded else None,
            fixed=int(counts["fixed"]) if is_graded else None,
            broken=int(counts["broken"]) if is_graded else None,
            rows=self._rows,
        )

    def _expected_in(self, result: RowResult) -> Any:
        if self._expected is None:
            return None
        cells = fields_of(result.cells) or {}
        if (name := find_name(self._expected, cells)) is None:
            self._columns = self._columns or dict.fromkeys(cells)
            return None
        self._counts["has column"] += 1
        return cells[name] if text_of(as_text(cells[name])).strip() else None

    def _is_right(self, side: str, result: RowResult, expected: Any) -> bool:
        answer = result.output
        if (fields := fields_of(answer)) is not None and (self._field or not isinstance(expected, dict)):
            name = find_name(self._field or self._expected or "", fields)
            if name is None and len(fields) == 1 and not self._field:
                [name] = fields
            if name is None and result.item.worked and not self._counts[f"has field {side}"]:
                wanted = self._field or self._expected
                raise BadArgument(
                    f"The results of run {side.upper()} have no field {wanted!r}. "
                    f"Set the field to grade to one of: {', '.join(fields)}."
                )
            self._counts[f"has field {side}"] += name is not None
            answer = None if name is None else fields[name]
        return answer is not None and matches(answer, expected)


def _comparable(output: Any) -> Any:
    """A result in a form that ignores its class and the order of its fields, but not `1` against `True`."""
    fields = fields_of(output)
    return as_json(output) if fields is None else {name: _comparable(cell) for name, cell in fields.items()}


def _differing_fields(a: Any, b: Any) -> list[str]:
    one, other = _comparable(a), _comparable(b)
    if not (isinstance(one, dict) and isinstance(other, dict)):
        return []
    return [name for name in one | other if one.get(name) != other.get(name)]


def _shown_result(result: RowResult, correct: bool | None) -> DiffResult:
    row = result.item
    return DiffResult(
        id=row.id,
        outcome=str(row.outcome),
        reason=row.full_reason,
        output=result.output,
        cost_usd=row.cost_usd,
        correct=correct,
    )
