"""An input file, submitted with the command and read back from the ledger."""

import json
import re
import sys
import uuid

import pytest

import papayya
from papayya.cli import main

APP = """
import datetime, decimal, enum
import pydantic, papayya

class Size(enum.Enum):
    SMALL = "small"

class Order(pydantic.BaseModel):
    id: str
    customer_name: str
    total: decimal.Decimal
    units: int = 1
    day: datetime.date | None = None
    size: Size = Size.SMALL

@papayya.agent("{name}")
def typed(order: Order): ...

@papayya.agent("{name}-loose")
def loose(row: dict): ...
"""
EXPECTED = [
    {"id": "007", "customer_name": "Zoë Müller", "total": "1234.5", "units": "2000", "day": "2026-03-04"},
    {"id": "008", "customer_name": "Señor Ávila", "total": "0.25", "units": "3", "day": "2026-03-25"},
]
GERMAN = """\
id;customer_name;total;units;day
007;Zoë Müller;1.234,5;2.000;04.03.2026
008;Señor Ávila;0,25;3;25.03.2026
"""


@pytest.fixture
def submit(here, tmp_path, monkeypatch, capsys):
    """Gives the inputs that were submitted, or the line of the refusal."""
    name = f"app_{uuid.uuid4().hex}"
    (tmp_path / f"{name}.py").write_text(APP.format(name=name))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(content, *options, file="rows.csv", agent="typed"):
        (tmp_path / file).write_bytes(content if isinstance(content, bytes) else content.encode())
        command = ["papayya", "runs", "submit", f"{name}.py:{agent}", "--file", file, "--json", *options]
        monkeypatch.setattr(sys, "argv", command)
        with pytest.raises(SystemExit) as exit:
            main()
        shown, client = capsys.readouterr(), papayya.Papayya()
        if exit.value.code:
            assert client.runs.list(agent=name) == []
            [line] = shown.err.splitlines()
            return line
        id = json.loads(shown.out)["id"]
        client.runs.cancel(id)
        records = client.items.list(run_id=id)[::-1]
        run.keys = [record["item_id"] for record in records]
        return [record["input"] for record in records]

    return run


def test_a_spreadsheets_rows_are_submitted_as_the_agent_takes_them(submit):
    assert submit(GERMAN.encode("cp1252")) == EXPECTED and submit.keys == ["007", "008"]


def test_a_refusal_submits_nothing_and_the_options_resolve_it(submit):
    content = 'id,customer_name,total,day\n1,Łoś,"1,234",03/04/2026\n'.encode("cp1250")
    assert re.search(r"line 2: total is '1,234'.*--decimal", submit(content))
    assert submit(content, "--dates", "dmy", "--decimal", ",", "--encoding", "cp1250") == [
        {"id": "1", "customer_name": "Łoś", "total": "1.234", "day": "2026-04-03"}
    ]
