"""Prints a comparison of two runs."""

from papayya._result_files.cells import fields_of, text_of
from papayya._util.display_text import cut
from papayya.cli.output.advice import short
from papayya.cli.output.terminal import print_table, say
from papayya.client._queries import diff_facts
from papayya.client._queries.run_diff import DiffRow, RunDiff

_CHARACTERS, _LEAD = 50, 15


def print_diff(diff: RunDiff) -> None:
    print_table(
        diff_facts.side_by_side(diff), ("", f"A: {short(diff['a']['id'])}", f"B: {short(diff['b']['id'])}")
    )
    say()
    for sentence in diff_facts.sentences(diff):
        say(sentence)
    if rows := diff["rows"]:
        say()
        is_graded = diff["graded"] is not None
        lines = [
            (
                cut(row["item_id"] or "", 30),
                _input_of(row),
                *[_expected_of(row)] * is_graded,
                *_results_of(row),
            )
            for row in rows
        ]
        print_table(lines, ("row", "input", *["expected"] * is_graded, "A", "B"))
    if (more := diff["changed"] - len(rows)) > 0:
        say(f"… and {more:,} more. Raise --limit to see them.")


def _input_of(row: DiffRow) -> str:
    """An input is best recognised by its longest cell."""
    cells = (fields_of(row["input"]) or {"": row["input"]}).values()
    return cut(max(map(text_of, cells), key=len), _CHARACTERS)


def _expected_of(row: DiffRow) -> str:
    return "" if row["expected"] is None else cut(text_of(row["expected"]), 30)


def _results_of(row: DiffRow) -> list[str]:
    """Long texts are shown from just before the place where they begin to differ."""
    results = row["a"], row["b"]
    texts = [diff_facts.changed_part(row, each["output"]).replace("\n", "; ") for each in results]
    shared = next((n for n, (one, other) in enumerate(zip(*texts, strict=False)) if one != other), None)
    shared = min(map(len, texts)) * (texts[0] != texts[1]) if shared is None else shared
    start = shared - _LEAD if shared > _CHARACTERS - _LEAD else 0
    shown = []
    for text, result in zip(texts, results, strict=True):
        outcome = (
            "" if result["outcome"] == "ok" else f"({result['outcome']}: {cut(result['reason'] or '', 40)})"
        )
        shown.append(" ".join(filter(None, [cut("…" * bool(start) + text[start:], _CHARACTERS), outcome])))
    return shown
