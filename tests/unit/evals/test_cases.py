"""Reading cases, and evaluating them without a server."""

import pytest
from judged_agent import GOOD, Helper, evaluate

from papayya import (
    Case,
    Dataset,
    UserError,
)
from papayya.testing import ScriptedModel, offline


@pytest.mark.parametrize(
    "line",
    ["{oops", "7", '{"expected": "x"}', '{"input": "a", "expect": 1}', '{"input": "a", "context": "b"}'],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, line):
    good = '\ufeff"one\u2028line"\r\n\r\n{"input": "two", "expected": 2}\r\n'
    (path := tmp_path / "cases.jsonl").write_bytes(good.encode())
    dataset = Dataset.from_jsonl(path)
    assert (len(dataset), dataset[1], next(iter(dataset)).input) == (2, Case("two", 2), "one\u2028line")
    path.write_bytes((good + line).encode())
    with pytest.raises(UserError, match=r"cases\.jsonl, line 4: "):
        Dataset.from_jsonl(path)


def test_a_file_is_read_in_the_encoding_that_is_given(tmp_path):
    (path := tmp_path / "cases.jsonl").write_bytes('"Привет"'.encode("koi8-r"))
    assert Dataset.from_jsonl(path, encoding="koi8-r")[0].input == "Привет"
    with pytest.raises(UserError, match="Cannot read"):
        Dataset.from_jsonl(path, encoding="no-such-encoding")


def test_misuse_is_refused_and_offline_needs_no_server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for agent, options in (
        (Helper(model=ScriptedModel()), {}),
        (Helper(), {"thresholds": {"tone": 1}}),
        (Helper(), {"threshold": 90}),
        (Helper(), {"run_id": " "}),
    ):
        with pytest.raises(UserError):
            evaluate(agent, [Case("hi")], **options)
    with offline(ScriptedModel("Hi.", GOOD["task_completion"], GOOD["answer_relevance"])):
        assert (evaluate(Helper(), [Case("hi")]).pass_rate, evaluate(Helper(), []).pass_rate) == (1, 0)
    assert list(tmp_path.iterdir()) == []
