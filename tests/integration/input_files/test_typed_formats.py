"""Workbooks, Parquet files and folders give an agent what a clean CSV file does."""

import datetime as dt
import decimal
from pathlib import Path

import openpyxl
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from orders import CLEAN, EXPECTED, Order, loose, typed

import papayya
from papayya._input_files import workbook
from papayya.durable.agent_spec import spec_of

HEADER = ["ID", "Customer Name", "Total", "Units", "Day"]
ROWS = [
    [7, "Zoë Müller", 1234.5, 2000, dt.date(2026, 3, 4)],
    [8, "Señor Ávila", 0.25, 3, dt.date(2026, 3, 25)],
]


def save(sheets, formats=("000", None, "#,##0.00", "#,##0", "dd/mm/yyyy"), at=(0, 0), **options):
    with xlsxwriter.Workbook("rows.xlsx", options) as book:
        styles = [book.add_format({"num_format": each or "General"}) for each in formats]
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows, at[0]):
                for column, cell in enumerate(row):
                    sheet.write(
                        number, at[1] + column, cell, styles[column] if column < len(styles) else None
                    )


@pytest.mark.parametrize(
    ("sheets", "options"),
    [
        ({"Orders": [HEADER, *ROWS]}, {}),
        ({"Orders": [HEADER, *ROWS]}, {"at": (3, 2)}),
        ({"Orders": [HEADER, *ROWS]}, {"date_1904": True}),
        ({"Orders": [HEADER, *ROWS]}, {"constant_memory": True}),
        ({"Orders": [["Orders, March 2026"], ["Exported by", "the shop"], [], HEADER, *ROWS]}, {}),
        (
            {"Orders": [HEADER, ROWS[0], [None] * 5, HEADER, [*ROWS[1], None, "ask Zoë"], *[[None] * 5] * 9]},
            {},
        ),
        ({"Read me": [["About this export"]], "Empty": [], "Orders": [HEADER, *ROWS]}, {}),
        ({"Orders": [HEADER, ROWS[0], ["008", "Señor Ávila", "0,25", "3", "25.03.2026"]]}, {}),
    ],
    ids=["clean", "offset", "1904", "inline", "title", "gaps and notes", "sheets", "typed as text"],
)
def test_each_workbook_gives_what_the_clean_file_does(read, sheets, options):
    save(sheets, **options)
    assert read(None, "rows.xlsx") == EXPECTED and read.keys == ["007", "008"]


def test_a_cell_is_read_as_the_spreadsheet_shows_it(read):
    cells = {
        "zip": (2134, "00000", "02134"),
        "number": (12345678, "000\\-00\\-0000", "012-34-5678"),
        "sum": (0.1 + 0.2, None, "0.3"),
        "three places": (1.234, None, "1.234"),
        "long": (123456789012345, None, "123456789012345"),
        "moment": (dt.datetime(2026, 3, 4, 9, 30), "m/d/yy h:mm", "2026-03-04 09:30:00"),
        "flag": (True, None, "TRUE"),
        "text": ("a\r\nb _x0041_", None, "a\r\nb _x0041_"),
        "blank": (None, None, ""),
    }
    given, formats, shown = zip(*cells.values(), strict=True)
    save({"Sheet1": [list(cells), given]}, formats)
    assert read(None, "rows.xlsx", loose) == [dict(zip(cells, shown, strict=True))]


def test_a_sheet_is_chosen_only_if_that_is_clear(read):
    save({"March": [HEADER, ROWS[0]], "April": [HEADER, ROWS[1]]})
    assert "several sheets. Give --sheet one of: 'March', 'April'" in read(None, "rows.xlsx")
    assert read(None, "rows.xlsx", sheet="april") == EXPECTED[1:]
    assert "has no sheet 'May'" in read(None, "rows.xlsx", sheet="May")
    assert "--sheet is for a workbook" in read(CLEAN, sheet="May")


def test_a_workbook_that_cannot_be_trusted_is_refused_with_its_cause(read, monkeypatch):
    save({"Orders": [HEADER, *ROWS, ["Total", None, 1234.75]]})
    assert "sheet 'Orders', row 4: the last row is a total" in read(None, "rows.xlsx")
    save({"Orders": [HEADER, [7, "Zoë", "=1+2"]]})
    assert "cell C2: this formula has never been calculated" in read(None, "rows.xlsx")
    (book := openpyxl.Workbook()).active.append(["text"])
    book.active.append(["=UPPER(A1)"])
    book.save("rows.xlsx")
    assert "cell A2: this formula has never been calculated" in read(None, "rows.xlsx", loose)
    monkeypatch.setattr(workbook, "MAX_BYTES", 1000)
    assert "which is the limit" in read(None, "rows.xlsx")
    assert "has a password" in read(b"\xd0\xcf\x11\xe0" + bytes(600), "rows.xlsx")


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_parquet_file_gives_what_the_clean_file_does(read, library):
    columns = {
        "ID": ["007", "008"],
        "Customer Name": ["Zoë Müller", "Señor Ávila"],
        "total": [1234.5, 0.1],
        "units": [2000, None],
        "day": [dt.datetime(2026, 3, 4), None],
    }
    if library == "pandas":
        pd.DataFrame(columns, index=[5, 3]).astype({"total": "float32", "day": "M8[ns]"}).to_parquet(
            "r.parquet"
        )
    else:
        pl.DataFrame(columns, schema_overrides={"total": pl.Float32}).write_parquet("r.parquet")
    orders = [spec_of(typed).arguments(row, "input")[0][0] for row in read(None, "r.parquet")]
    assert orders == [
        Order(
            id="007",
            customer_name="Zoë Müller",
            total=decimal.Decimal("1234.5"),
            units=2000,
            day="2026-03-04",
        ),
        Order(id="008", customer_name="Señor Ávila", total=decimal.Decimal("0.1")),
    ]
    assert "cannot be read as Parquet" in read(Path("r.parquet").read_bytes()[:-20], "r.parquet")


@papayya.agent("texts")
def of_text(document: str): ...


@papayya.agent("paths")
def of_path(file: Path): ...


class Reader(papayya.Agent):
    name = "reader"


def test_a_number_or_a_gap_in_a_parquet_file_is_text_for_a_text_parameter(read):
    pd.DataFrame({"id": [1.0, 2.0], "document": [7.0, None]}).to_parquet("r.parquet")
    assert [row["document"] for row in read(None, "r.parquet", of_text)] == ["7", ""] and read.keys == [
        "1",
        "2",
    ]


@pytest.fixture
def folder(read):
    Path("docs/more").mkdir(parents=True)
    files = {"p10.txt": "Zoë".encode("utf-16"), "p2.txt": b"a\r\nb", "more/p1.md": b"c", ".DS_Store": b"\0\1"}
    for name, content in files.items():
        Path("docs", name).write_bytes(content)


def test_each_file_of_a_folder_or_a_pattern_is_an_item(read, folder):
    assert [row["document"] for row in read(None, "docs", of_text)] == ["c", "a\nb", "Zoë"]
    assert read.keys == ["more/p1.md", "p2.txt", "p10.txt"]
    assert read(None, "docs/**/*.md", loose) == [{"file": "more/p1.md", "text": "c"}]
    assert "There are no files in docs/*.pdf" in read(None, "docs/*.pdf", loose)


def test_a_file_that_is_not_text_is_given_as_a_path_or_an_image(read, folder):
    Path("docs/a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(range(32)))
    assert "Cannot read docs/a.png: it is not text" in read(None, "docs", of_text)
    assert read(None, "docs/*.png", Reader)[0]["message"][0]["image_url"]["url"].startswith("data:image/png;")
    [before] = read(None, "docs/*.png", of_path)
    Path("docs/a.png").write_bytes(b"edited")
    assert Path(before["file"]).read_bytes() == b"edited" and read.keys == ["a.png"]
    assert read(None, "docs/*.png", of_path) != [before]


def test_an_agent_is_told_which_columns_its_model_sees(read, capsys):
    read("id,text,label\n1,a,b\n", agent=Reader)
    read("id,Message,label\n1,a,b\n", agent=Reader)
    assert capsys.readouterr().err.splitlines() == [
        "The model sees every column: id, text, label. To keep any back, use --columns.",
        "The model sees the column Message, but not id, label.",
    ]
