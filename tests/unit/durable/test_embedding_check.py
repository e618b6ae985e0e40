"""Which results count as a degenerate embedding, or as empty."""

import collections
import math
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pydantic
import pytest

import papayya
from papayya.durable import MemoryStore
from papayya.durable._outcomes.inspectors import inspect_result

ZEROS, GOOD = [0.0] * 4, [0.0, 0.5, 0.0, 0.1]


@dataclass
class Chunk:
    embedding: object


class Document(pydantic.BaseModel):
    vector: list[float]


def reason(result, allow_empty=False):
    return inspect_result(result, None, allow_empty=allow_empty, allow_none=False).reason


SHAPES = {
    "bare": lambda v: v,
    "ollama": lambda v: {"embedding": v},
    "batch": lambda v: {"embeddings": [GOOD, v]},
    "gemini": lambda v: {"embedding": {"values": v}},
    "gemini batch": lambda v: SimpleNamespace(embeddings=[SimpleNamespace(values=v)]),
    "cohere": lambda v: {"embeddings": {"float": [GOOD, v]}},
    "vertex": lambda v: {"predictions": [{"embeddings": {"values": v}}]},
    "pinecone": lambda v: {"vectors": [{"id": "a", "values": v}]},
    "data": lambda v: {"data": [GOOD, v]},
    "records": lambda v: [{"id": 1, "embedding": GOOD}, {"id": 2, "titleEmbedding": v}],
    "whole numbers": lambda v: {"embedding": [x or 0 for x in v]},
    "dataclass": Chunk,
    "named tuple": collections.namedtuple("Row", "embedding"),
    "model": lambda v: Document(vector=v),
    "array": lambda v: np.array(v, "float32"),
    "matrix": lambda v: np.array([GOOD, v]),
    "arrays": lambda v: [np.array(GOOD), np.array(v)],
    "numpy floats": lambda v: list(np.array(v, "float32")),
    "named array": lambda v: {"embedding": np.array(v)},
    "named matrix": lambda v: {"embeddings": np.array([GOOD, v])},
    "column": lambda v: pd.DataFrame({"data": [1, 2], "embedding": [GOOD, v]}),
    "row": lambda v: pd.Series({"id": 1, "embedding": v}),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_zero_vector_is_found_in_each_usual_shape(shape):
    assert (reason(SHAPES[shape](ZEROS)), reason(SHAPES[shape](GOOD))) == ("degenerate_embedding", None)


def test_a_zero_vector_that_was_normalised_is_found():
    assert (
        reason({"embedding": [math.nan] * 3}) == reason(Chunk(np.full(3, np.nan))) == "degenerate_embedding"
    )


def test_ordinary_data_is_left_alone():
    loop = {"totals": ZEROS}
    loop["self"] = [loop] * 50
    ordinary = [
        *({"counts": [0, 0]}, {"totals": ZEROS}, {"values": ZEROS}, {"count_vector": [0, 0]}),
        *({"embedding": [False]}, {"embedding": None}, {"embedding_cost": ZEROS}, [math.nan], loop),
        {"embedding": {"values": GOOD, "offsets": [0, 0]}},
        *(np.zeros(3, int), np.zeros((2, 2), bool), np.array(0.0), np.float32(0), np.array(["a"])),
        *(pd.Series(ZEROS), pd.DataFrame({"data": ZEROS, "embedding": ZEROS}), {"data": pd.Series([1, 2])}),
    ]
    assert [reason(each) for each in ordinary] == [None] * len(ordinary)


def test_an_empty_array_or_table_is_empty():
    for empty in (np.array([]), np.zeros((0, 3)), pd.Series([]), pd.DataFrame({"a": []}), pd.Index([])):
        assert (reason(empty), reason(empty, allow_empty=True)) == ("empty_sequence", None)


def test_a_step_that_returns_a_zero_vector_is_degraded():
    store = MemoryStore()
    with papayya.Papayya(store=store) as client:
        client.item("embedder", run_id="a").step("embed", lambda: {"embedding": ZEROS})()
    [entry] = store.load("a").tasks
    assert (entry.outcome_status, entry.outcome_reason) == ("degraded", "degenerate_embedding")
