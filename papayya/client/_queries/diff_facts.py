"""Words a comparison of two runs. `papayya runs diff` and the dashboard both show these words."""

from collections.abc import Iterator
from typing import Any

from papayya._result_files.cells import fields_of, text_of
from papayya._util.display_text import counted, dollars, duration
from papayya.client._queries.run_diff import DiffRow, DiffRun, RunDiff

_LISTED = 10


def side_by_side(diff: RunDiff) -> list[tuple[str, str, str]]:
    """Each figure's name, and its value in the first and in the second run."""
    a, b = (_figures(run, diff["graded"]) for run in (diff["a"], diff["b"]))
    return [(name, a[name], b[name]) for name in a if a[name] or b[name]]


def _figures(run: DiffRun, graded: int | None) -> dict[str, str]:
    accuracy = (
        "" if run["accuracy"] is None else f"{_percent(run['accuracy'])} ({run['correct']:,} of {graded:,})"
    )
    return {
        "accuracy": accuracy,
        **{outcome: f"{count:,}" for outcome, count in run["outcomes"].items()},
        "rows in all": f"{run['item_count']:,}",
        "cost": dollars(run["cost_usd"], run["cost_priced"]),
        "saved by reuse": dollars(run["reused_usd"]) if run["reused_usd"] else "",
        "time": duration(run["seconds"]),
        "time for a row": duration(run["seconds_per_item"]),
    }


def _percent(share: float) -> str:
    return f"{min(max(share, 0.001), 0.999) if 0 < share < 1 else share:.1%}"


def sentences(diff: RunDiff) -> Iterator[str]:
    if not diff["compared"]:
        yield "No row has ended in both runs, so there is nothing to compare."
    else:
        yield f"{diff['changed']:,} of the {counted(diff['compared'], 'row')} in both runs changed."
    if diff["graded"]:
        fixed, broken = counted(diff["fixed"] or 0, "row"), diff["broken"]
        yield f"B gets {fixed} right that A got wrong, and {broken:,} wrong that A got right."
    if diff["graded"] is not None and (blank := diff["compared"] - diff["graded"]):
        yield f"Not graded: {counted(blank, 'row')} with no expected answer."
    for title, counts in (("Fields", diff["changed_fields"]), ("Outcomes", diff["changed_outcomes"])):
        if counts:
            listed = [f"{name} ({count:,})" for name, count in list(counts.items())[:_LISTED]]
            yield f"{title} that changed: {', '.join(listed)}{', and more' * (len(counts) > _LISTED)}."
    if diff["changed_inputs"]:
        yield f"The input itself differs in {counted(diff['changed_inputs'], 'row')}."
    left_out = {
        "only in A": diff["only_in_a"],
        "only in B": diff["only_in_b"],
        "unfinished": diff["unfinished"],
    }
    if parts := [f"{counted(count, 'row')} {why}" for why, count in left_out.items() if count]:
        yield f"Not compared: {', '.join(parts)}."


def changed_part(row: DiffRow, output: Any) -> str:
    """One run's result for a row as text. Of a result with fields, only those that changed are given."""
    if (fields := fields_of(output)) is None or not row["fields"]:
        return "" if output is None else text_of(output)
    shown = (f"{name}: {text_of(fields[name]) if name in fields else '(missing)'}" for name in row["fields"])
    return "\n".join(shown)
