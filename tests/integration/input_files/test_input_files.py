"""An input file, submitted with the command and read back from the ledger."""

import json
import re
import sys
import uuid

import pytest
from orders import EXPECTED, GERMAN

import papayya
from papayya.cli import main

APP = """
import papayya
from orders import Order

@papayya.agent("{name}")
def typed(order: Order): ...
"""


@pytest.fixture
def submit(here, tmp_path, monkeypatch, capsys):
    """Gives the inputs that were submitted, or the line of the refusal."""
    name = f"app_{uuid.uuid4().hex}"
    (tmp_path / f"{name}.py").write_text(APP.format(name=name))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(content, *options):
        (tmp_path / "rows.csv").write_bytes(content)
        command = ["papayya", "runs", "submit", f"{name}.py:typed", "--file", "rows.csv", "--json", *options]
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
