"""`map_frame`, with pandas and with Polars."""

import asyncio
import datetime as dt
import signal
import threading
import uuid

import pandas as pd
import polars as pl
import pydantic
import pytest
from model_clients import ask
from polars.testing import assert_frame_equal

import papayya
from papayya.errors import InputError

COLUMNS = {
    "Text": ["a", None, "boom"],
    "stars": [1, None, 3],
    "day": [dt.datetime(2026, 3, 4)] * 3,
    "size": [*"xyz"],
}


class Verdict(pydantic.BaseModel):
    size: int
    tags: list[str]


def judge(text: str, day: dt.date, stars: int = 9) -> Verdict:
    if text == "boom":
        raise ValueError("no")
    return Verdict(size=len(text) + stars, tags=[day.isoformat()])


@pytest.fixture
def name(here):
    return f"frames-{uuid.uuid4().hex[:8]}"


def test_a_pandas_frame_comes_back_with_its_index_its_types_and_the_results(name):
    frame = pd.DataFrame(COLUMNS, index=[7, 7, 2]).astype({"size": "category"})
    joined = papayya.map_frame(judge, frame, agent=name)

    pd.testing.assert_frame_equal(joined[[*COLUMNS]], frame)
    assert [*joined.columns[4:]] == ["output_size", "tags", "outcome", "reason", "cost_usd", "run_id"]
    assert joined["output_size"].tolist() == [2, 9, pd.NA] and joined["tags"].iloc[0] == ["2026-03-04"]
    assert (
        joined["outcome"].tolist() == ["ok", "ok", "failed"] and joined["reason"].iloc[2] == "ValueError: no"
    )
    assert papayya.Papayya().runs.get(joined["run_id"].iloc[0])["item_count"] == 3
    assert [*papayya.map_frame(judge, frame[:0]).columns[4:]][-1] == "run_id"


def test_a_polars_frame_does_too(name):
    joined = papayya.map_frame(judge, frame := pl.DataFrame(COLUMNS), agent=name, run_id=name)
    assert_frame_equal(joined.select(*COLUMNS), frame)
    assert joined.select("output_size", "tags", "outcome", "run_id").rows() == [
        (2, ["2026-03-04"], "ok", name),
        (9, ["2026-03-04"], "ok", name),
        (None, None, "failed", name),
    ]


def test_a_bad_frame_is_refused_before_anything_runs(name):
    frame = pd.DataFrame(COLUMNS)
    with pytest.raises(InputError, match=r"row at position 0: .* it has no day"):
        papayya.map_frame(judge, frame, columns=["text"], agent=name)
    with pytest.raises(InputError, match="choose another id_column="):
        papayya.map_frame(judge, frame.set_index("day", drop=False), id_column="day", agent=name)
    with pytest.raises(ValueError, match="columns must be a list"):
        papayya.map_frame(judge, frame, columns="text")
    assert papayya.Papayya().runs.list(agent=name) == []


def test_an_interrupted_cell_stops_its_run_and_the_same_call_continues_it(name, billing):
    frame, stopped = pl.DataFrame({"text": [*"abcd"]}), []

    def classify(text: str):
        if text == "b" and not stopped:
            stopped.append(papayya.active_item())
            signal.pthread_kill(main, signal.SIGINT)
            stopped[0]._attempt.calls.stopped.result(60)
        return ask(text)

    async def cell():  # A notebook runs each cell inside its event loop.
        return papayya.map_frame(classify, frame, agent=name, concurrency=2)

    main, loop = threading.main_thread().ident, asyncio.new_event_loop()
    with pytest.raises(KeyboardInterrupt):
        loop.run_until_complete(cell())
    [run] = papayya.Papayya().runs.list(agent=name)
    joined = loop.run_until_complete(cell())
    loop.close()

    assert run["status"] == "paused" and set(joined["run_id"]) == {run["id"]}
    assert sorted(turn.prompt for turn in billing.answered) == [*"abcd"]
    again = papayya.map_frame(classify, frame, agent=name, reuse=run["id"])
    assert again["run_id"][0] != run["id"] and again["cost_usd"].sum() == 0 and len(billing.answered) == 4
