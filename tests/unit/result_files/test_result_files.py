"""Results are written whole, in every format, and users' text stays text."""

import csv
import dataclasses
import datetime as dt
import enum
import json
from decimal import Decimal

import openpyxl
import polars
import pyarrow.parquet
import pydantic
import pytest

from papayya._result_files import frames, result_file, tables
from papayya.errors import InputError


class Topic(enum.Enum):
    BUG = "bug"


class Label(pydantic.BaseModel):
    label: Topic
    reason: str
    due: dt.date
    tags: list[str]


@dataclasses.dataclass
class Score:
    score: float


def result(output, **fields):
    usual = {"item_id": "1", "status": "completed", "outcome": "ok", "reason": None, "output": output}
    return usual | {"error": None, "cost_usd": 0.5} | fields


def read(path):
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    if path.suffix == ".xlsx":
        names, *rows = openpyxl.load_workbook(path).active.values
        return [dict(zip(names, row, strict=True)) for row in rows]
    with path.open(newline="") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


@pytest.fixture
def written(tmp_path):
    def write(suffix, rows, *, join=True):
        write.path = tmp_path / f"out{suffix}"
        write.notices = result_file.write(write.path, rows, join=join)
        return read(write.path)

    return write


@pytest.mark.parametrize(
    ("suffix", "due", "tags", "cost", "blank"),
    [
        (".csv", "2026-03-04", '["a", "é"]', "0.5", ""),
        (".jsonl", "2026-03-04", ["a", "é"], 0.5, None),
        (".xlsx", dt.datetime(2026, 3, 4), '["a", "é"]', 0.5, None),
        (".parquet", dt.date(2026, 3, 4), ["a", "é"], 0.5, None),
    ],
)
def test_a_joined_row_has_its_input_its_fields_and_its_outcome(written, suffix, due, tags, cost, blank):
    label = Label(label=Topic.BUG, reason="It crashes.", due="2026-03-04", tags=["a", "é"])
    failed = result(None, status="failed", outcome="failed", reason="ValueError: no")
    inputs = {"id": "007", "Label": "gold", "outcome": "-12.5"}
    first, second = written(suffix, [(inputs, failed), (inputs, result(label))])

    assert list(second.items()) == [
        *inputs.items(),
        *{"output_label": "bug", "output_reason": "It crashes.", "due": due, "tags": tags}.items(),
        *{"papayya_outcome": "ok", "reason": blank, "cost_usd": cost}.items(),
    ]
    assert (first["due"], first["papayya_outcome"], first["reason"]) == (blank, "failed", "ValueError: no")


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet"])
def test_without_join_the_columns_are_the_usual_ones(written, suffix):
    [row] = written(suffix, [({"id": "x"}, result("fine"))], join=False)
    assert row == result("fine") and written(suffix, [], join=False) == []


def test_results_of_different_shapes_each_keep_their_cells(written, monkeypatch):
    rows = [("a", result(Score(1.5))), ("b", result("text")), ("c", result({"output": 1, "Score": 2}))]
    assert [[*row.values()][:5] for row in written(".jsonl", rows)] == [
        ["a", 1.5, None, None, None],
        ["b", None, "text", None, None],
        ["c", None, None, 1, 2],
    ]
    monkeypatch.setattr(tables, "MAX_FIELDS", 2)
    assert [row["output"] for row in written(".jsonl", rows)] == [
        {"score": 1.5},
        "text",
        {"output": 1, "Score": 2},
    ]


def test_text_stays_text_in_a_spreadsheet(written):
    texts = [
        "=1+1",
        "{=A1}",
        "007",
        "1e5",
        "https://example.com",
        "<r><t>rich</t></r>",
        "#N/A",
        "a & <b>",
        " x ",
    ]
    rows = [({"=name": text}, result(text)) for text in texts]
    assert [(row["=name"], row["output"]) for row in written(".xlsx", rows)] == [
        (text, text) for text in texts
    ]
    sheet = openpyxl.load_workbook(written.path).active
    assert {cell.data_type for row in sheet.iter_rows(max_col=2) for cell in row} == {"s"}
    assert [*written(".csv", [({"=name": "-1+cmd"}, result("'-5"))])[0].items()][:2] == [
        ("'=name", "'-1+cmd"),
        ("output", "'-5"),
    ]


def test_what_a_spreadsheet_would_round_or_drop_is_written_as_text(written):
    zoned = dt.datetime(2026, 3, 4, tzinfo=dt.UTC)
    cells = {2**60: str(2**60), Decimal("0.12345678901234567"): "0.12345678901234567", float("inf"): "inf"}
    cells |= {zoned: zoned.isoformat(), dt.date(1850, 1, 1): "1850-01-01", "\ud800": "\\ud800"}
    assert [row["output"] for row in written(".xlsx", [(1, result(cell)) for cell in cells])] == [
        *cells.values()
    ]

    [row] = written(".xlsx", [(1, result("x" * 40_000))])
    assert len(row["output"]) == 32_767 and row["output"].endswith("[cut]") and "1 cell" in written.notices[0]
    with pytest.raises(InputError, match="1,048,575 rows"):
        result_file.check_writable(written.path, None, 2**20)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([1, None, 2.5], [1.0, None, 2.5]),
        ([1, True], ["1", "true"]),
        ([2**60 + 1, 0.5], [str(2**60 + 1), "0.5"]),
        ([2**70, 1], [str(2**70), "1"]),
        ([dt.date(2026, 3, 4), dt.datetime(2026, 3, 4, 9)], ["2026-03-04", "2026-03-04T09:00:00"]),
        ([Decimal("1.5"), Decimal("100.25")], [Decimal("1.5"), Decimal("100.25")]),
        ([[{"a": 1}], []], [[{"a": 1}], []]),
        ([[1, "a"], [{}]], ['[1, "a"]', "[{}]"]),
        ([{}], ["{}"]),
        ([[True], [1.5]], ["[true]", "[1.5]"]),
    ],
    ids=repr,
)
def test_a_parquet_column_is_typed_unless_that_would_lose_something(written, cells, expected):
    assert [row["x"] for row in written(".parquet", [(1, result({"x": cell})) for cell in cells])] == expected


def test_a_negative_decimal_is_a_number_in_a_csv_file(written):
    assert written(".csv", [({}, result(Decimal("-1.50")))], join=False)[0]["output"] == "-1.50"


def test_a_field_may_be_called_keys(written):
    output = pydantic.create_model("Song", keys=str)(keys="C, G")
    assert written(".csv", [({}, result(output))])[0]["keys"] == "C, G"


def test_decimals_that_polars_cannot_hold_become_text():
    cells = [Decimal("1e37"), Decimal("0.0001")]
    table = tables.JoinedTable([({}, result(cell)) for cell in cells], ["n"])
    assert list(map(Decimal, frames.with_columns(polars.DataFrame({"n": [1, 2]}), table)["output"])) == cells
