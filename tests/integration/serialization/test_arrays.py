"""NumPy and pandas values in items and agents on Temporal."""

import json
import threading

import numpy as np
import pandas as pd
from provider import calls, echo, play

import papayya
from papayya import Agent, tool
from papayya._serialization import values


def test_a_large_table_is_not_copied_into_the_record_of_each_item(here):
    @papayya.agent
    def count(table):
        return papayya.active_run_id(), papayya.step(len, item_id="row")(table)

    id, size = count(pd.DataFrame({"n": range(values.SMALL_ARRAY_SIZE + 1)}))
    items = papayya.Papayya().items
    assert (size, items.get(id)["input"], items.steps(id)[0]["input_snapshot"]) == (100_001, None, None)


def test_a_frame_whose_columns_are_named_like_a_replys_fields_is_an_ordinary_result(here):
    names = [
        "choices",
        "content",
        "usage",
        "model",
        "data",
        "output",
        "message",
        "text",
        "embeddings",
        "status",
    ]
    frame = pd.DataFrame([range(10)] * 2, columns=names)

    @papayya.agent
    def load():
        results = [
            papayya.step(lambda each=each: each, label="load")()
            for each in (frame, frame.iloc[0], frame.to_numpy())
        ]
        return papayya.active_run_id(), results[0]

    record = papayya.Papayya().items.get(load()[0])
    assert record["outcome"] == "ok" and record["output"][1].equals(frame)


def test_a_tool_gives_the_model_numbers_and_never_an_objects_str(here, model):
    class Report:
        def __init__(self):
            self.lock = threading.Lock()

    @tool
    def totals():
        return {"total": np.int64(9), "any": np.True_, "rows": pd.DataFrame({"n": np.arange(2000)})}

    @tool
    def report():
        return {"report": Report(), "pages": np.int64(3)}

    class Analyst(Agent):
        name, model, tools = "analyst", "gpt-4o-mini", [totals, report]

    model.respond = play(calls("totals"), echo)
    run = Analyst().run_sync("Count")
    assert json.loads(run.output) == {"total": 9, "any": True, "rows": [{"n": n} for n in range(2000)]}
    [step] = [step for step in papayya.Papayya().items.steps(run.run_id) if step["kind"] == "tool"]
    assert type(step["result"]["total"]) is np.int64 and step["result"]["rows"].shape == (2000, 1)

    model.respond = play(calls("report"), echo)
    run = Analyst().run_sync("Report")
    assert json.loads(run.output) == {
        "report": "[a value of type Report, which cannot be shown as text]",
        "pages": 3,
    }
    record = papayya.Papayya().items.get(run.run_id)
    assert record["outcome"] == "degraded" and "could not be shown the Report" in record["reason"]
