"""Input files as people save them."""

import gzip
import json
import re

import pytest
from orders import CLEAN, EXPECTED, GERMAN, loose

from papayya._input_files import json_files, source

SAME = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16 tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 unmarked": CLEAN.encode("utf-16-le"),
    "windows": CLEAN.encode("cp1252"),
    "german": GERMAN.encode("cp1252"),
    "sep line": "sep=;\n" + GERMAN,
    "blank rows": "\n,,,,\n" + CLEAN.replace("\n", "\n\n , ,,,\n"),
    "title": "Orders, March 2026\nExported by the shop,,,,\n\n" + CLEAN,
    "headers": CLEAN.replace("id,customer_name,total", " ID ,Customer Name, TOTAL"),
    "spaces": CLEAN.replace(",", ", "),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "kept zeros": CLEAN.replace("007", '="007"'),
    "american": CLEAN.replace("1234.5,2000,2026-03-04", '"1,234.5","2,000",3/4/26').replace(
        "2026-03-25", "3/25/26"
    ),
    "british": CLEAN.replace("2026-03-04", "04/03/2026").replace("2026-03-25", "25/03/2026"),
    "named months": CLEAN.replace("2026-03-04", "4-Mar-26").replace("2026-03-25", '"March 25, 2026"'),
}


@pytest.mark.parametrize("name", SAME)
def test_each_gives_what_the_clean_file_does(read, name):
    assert read(SAME[name]) == EXPECTED and read.keys == ["007", "008"]


def test_negatives_as_accountants_write_them_and_choices_in_any_case(read):
    rows = read("id,customer_name,total,size\n1,a,(12.5), Small\n2,b,3-,SMALL\n")
    assert [(row["total"], row["size"]) for row in rows] == [("-12.5", "small"), ("-3", "small")]


@pytest.mark.parametrize("encoding", [None, "utf-8"])
def test_a_stray_byte_in_utf8_is_refused_with_its_row(read, encoding):
    content = CLEAN.encode() + "9,Zoë,1,1,\n".encode("cp1252")
    assert "line 4: this is not utf-8" in read(content, encoding=encoding)


def test_one_column_is_never_split(read):
    rows = read('text\n"Hello, there"\nsecond, one\nthird; one\n', agent=loose)
    assert [row["text"] for row in rows] == ["Hello, there", "second, one", "third; one"]


def test_a_row_of_one_column_may_equal_its_header(read):
    assert read("word\nnoun\nword\n", agent=loose) == [{"word": "noun"}, {"word": "word"}]


def test_an_agent_that_declares_no_columns_gets_them_as_they_are(read):
    text = "Report\n\nName;Total\nИван Петров;1,5\nМария Соколова;2\n"  # noqa: RUF001
    assert read(text.encode("cp1251"), agent=loose) == [
        {"Name": "Иван Петров", "Total": "1,5"},
        {"Name": "Мария Соколова", "Total": "2"},
    ]


@pytest.mark.parametrize(
    ("content", "says", "option", "field", "meant"),
    [
        (
            "1,a,1,03/04/2026",
            r"line 2: day is '03/04/2026'.*--dates",
            {"dates": "dmy"},
            "day",
            "2026-04-03",
        ),
        *(
            (f"1,a,1,{day}", "either part may be the day", {"dates": "dmy"}, "day", "2026-04-03")
            for day in ("Fri 03/04/2026", "00:00 03/04/2026", "03 04 2026", "03 / 04 / 2026")
        ),
        ('1,a,"1,234",', r"line 2: total is '1,234'.*--decimal", {"decimal": ","}, "total", "1.234"),
    ],
)
def test_what_is_ambiguous_is_named_and_an_option_resolves_it(read, content, says, option, field, meant):
    content = f"id,customer_name,total,day\n{content}\n"
    assert re.search(says, read(content))
    assert read(content, **option)[0][field] == meant


@pytest.mark.parametrize(
    ("file", "content", "says"),
    [
        (
            "rows.csv",
            CLEAN + "007,a,1,1,\n008,b,1,1,\n",
            "line 4: The id '007' is also at rows.csv, line 2. Also repeated: '008'",
        ),
        ("rows.csv", CLEAN + "9,a,1,1,46085\n", "line 4: day is '46085', a number and not a date"),
        ("rows.csv", CLEAN + "9,a,1,1,March 2026\n", "line 4: .*order.day"),
        ("rows.csv", CLEAN + "Total: 2 orders\n", "line 4: one cell under 5 column names"),
        ("rows.csv", CLEAN + "Total,,1234.75,2003,\n", "line 4: the last row is a total"),
        ("rows.csv", b"PK\x03\x04\x14\0\x06\0", "is a workbook"),
        ("rows.jsonl", "\n" + "[" * 100_000, "line 2: a row may be nested 100 deep"),
        ("rows.jsonl", "[" * 101 + "]" * 101, "line 1: .*100"),
        ("rows.jsonl", lambda: '"' + "x" * 2**26 + '"', "line 1: a row is limited to 64"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_with_its_row(read, file, content, says):
    assert re.search(says, read(content() if callable(content) else content, file=file))


def test_a_guessed_code_page_is_announced_once_and_can_be_overridden(read, capsys):
    content = "name\nZwrot jest bezpłatny\n".encode("cp1250")
    assert read(content, agent=loose, encoding="cp1250") == [{"name": "Zwrot jest bezpłatny"}]
    read(content, agent=loose)
    assert [line for line in capsys.readouterr().err.splitlines() if "is given" not in line] == [
        "rows.csv is not UTF-8, and is read as cp1252, as in 'bezp³atny'. If that is wrong, give --encoding."
    ]
    assert "no encoding 'hex'" in read(content, encoding="hex")
    assert "give --encoding" in read(bytes(range(32)))


def test_a_stray_byte_far_into_a_utf8_file_is_refused_with_its_row(read):
    content = ("name\n" + "Zoë Müller\n" * 1000).encode() + "Zoë\n".encode("cp1252")
    assert "line 1002: this is not utf-8" in read(content, agent=loose)


def texts(rows):
    return [row["text"] for row in rows]


@pytest.mark.parametrize(
    "cells",
    [
        ['" We are pleased , " she said .', "plain"],
        ['"Unclosed', "plain", 'closed"'],  # Read as quoted, these three rows would be one.
        ['"Whole"', 'a 5" nail'],
        ['"', '""x'],
    ],
)
@pytest.mark.parametrize(
    "line", ["{n}\t{text}\t1", "{n}\t1\t{text}", "{text}"], ids=["middle", "last", "alone"]
)
def test_in_a_plain_tsv_a_quotation_mark_is_only_text(read, cells, line):
    if line == "{text}" and cells[0] in ('"Unclosed', '"'):
        cells = [*cells, '" and " more']  # With one column, nothing else tells these from a quoted cell.
    header = line.format(n="id", text="text").replace("1", "label")
    content = "\n".join([header, *(line.format(n=n, text=text) for n, text in enumerate(cells)), ""])
    assert texts(read(content, "rows.tsv", loose)) == cells


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        ('"She said ""no""."', 'She said "no".'),
        ('"two\nlines"', "two\nlines"),
        ('"a\tb"', "a\tb"),
        ('"a, b"', "a, b"),
    ],
)
@pytest.mark.parametrize("line", ["{n}\t{text}\t1", "{n}\t1\t{text}"], ids=["middle", "last"])
def test_a_quoted_tsv_from_a_spreadsheet_loses_its_quotes(read, cell, text, line):
    header = line.format(n="id", text="text").replace("1", "label")
    content = "\n".join([header, line.format(n=7, text=cell), line.format(n=8, text="plain"), ""])
    assert texts(read(content, "rows.tsv", loose)) == [text, "plain"]


def test_an_odd_line_does_not_change_how_a_tsv_is_quoted(read):
    assert texts(read('id\ttext\n1\t" open\t\n2\tb\n3\tclose "\n', "rows.tsv", loose)) == [
        '" open',
        "b",
        'close "',
    ]
    assert texts(read('id\ttext\n1\t"a, ""b"""\n2\t5" disk\n', "rows.tsv", loose)) == ['a, "b"', '5" disk']
    assert "Check the quotation marks" in read('"id"\t"text"\n"1"\t"a \\"b\\" c"\n', "rows.tsv", loose)


def test_a_tsv_that_could_be_either_says_so_and_takes_an_option(read, capsys):
    content = 'id\ttext\n1\t"Whole"\n'
    assert texts(read(content, "rows.tsv", loose)) == ["Whole"] and "--no-quoted" in capsys.readouterr().err
    assert texts(read(content, "rows.tsv", loose, quoted=False)) == ['"Whole"']


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("rows.csv.gz", GERMAN.encode("cp1252")),
        ("ROWS.TSV.GZ", CLEAN.replace(",", "\t").encode("utf-16")),
        ("rows.jsonl.gz", "\n".join(map(json.dumps, EXPECTED)).encode()),
        ("rows.json.gz", json.dumps(EXPECTED, indent=2).encode()),
    ],
    ids=["csv", "tsv", "jsonl", "json"],
)
def test_a_gzipped_file_gives_what_the_clean_file_does(read, file, content):
    assert read(gzip.compress(content), file) == EXPECTED
    assert "not a whole gzip file" in read(gzip.compress(content)[:-9], file)


def test_a_file_beyond_a_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(source, "MAX_BYTES", 2**20)
    assert "uncompressed, which is the limit" in read(gzip.compress(b"text\n" + b"x" * 2**21), "rows.csv.gz")
    monkeypatch.setattr(source, "MAX_ROWS", 3)
    assert "more than 3 rows" in read(gzip.compress(b"\n" * 100), "rows.csv.gz")
    assert "more than 3 rows" in read("text\na\nb\nc\nd\n", agent=loose)
    assert "Add .gz" in read(gzip.compress(CLEAN.encode()))


@pytest.mark.parametrize("block", [1, 2, 3, 7, 1000])
def test_a_json_array_is_read_the_same_wherever_its_blocks_end(read, monkeypatch, block):
    monkeypatch.setattr(json_files, "_BLOCK_CHARACTERS", block)
    rows = [12345, -1.5e-10, 1e300, "é \U0001f600 ] , " * 5, True, None, {"a": [1, {"b": "c"}]}, [], 2**80]
    for text in (json.dumps(rows), "\ufeff" + json.dumps(rows, indent=1, ensure_ascii=False) + "\n"):
        assert read(text, "rows.json", None) == rows
    for text, says in (
        ("[1,\n2\n3]", "line 3"),
        ("[1,\n2,]", "line 2"),
        ("[1]\n[2]", "line 2"),
        ("[1", "line 1"),
    ):
        assert f"{says}: this is not valid JSON" in read(text, "rows.json", None)
    assert "has no rows" in read(" [ ] ", "rows.json", None) and "one JSON array" in read(
        "{}", "rows.json", None
    )


def test_only_the_chosen_columns_go_in_the_input_and_the_key_still_counts(read, capsys):
    content = "ID,Review Text,label\n7,good,pos\n"
    assert read(content, agent=loose, columns=("review_text",)) == [
        {"Review Text": "good"}
    ] and read.keys == ["7"]
    assert "is given the column Review Text, but not ID, label." in capsys.readouterr().err
    assert "no column 'txt' for --columns. Its columns are ID" in read(content, agent=loose, columns=("txt",))
