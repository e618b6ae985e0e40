"""NumPy and pandas values are stored exactly, and read by people and models as data."""

import datetime as dt
import decimal
import json

import numpy as np
import pandas as pd
import polars as pl
import pytest

import papayya
from papayya._serialization import identities, previews, values
from papayya.agents._json_data import as_text
from papayya.durable import FileStore

FRAME = pd.DataFrame(
    {
        "text": ["a", None, "é\0"],
        "count": pd.array([1, None, 3], dtype="Int64"),
        "share": np.array([0.1, np.nan, 2], dtype="float32"),
        "kind": pd.Categorical(["x", "y", None], categories=["y", "x", "z"], ordered=True),
        "when": pd.to_datetime(["2026-03-29 01:00", None, "2026-10-25 00:30"]).tz_localize("Europe/Oslo"),
        "month": pd.period_range("2026-01", periods=3, freq="M"),
        "band": pd.interval_range(0, 3),
        "any": [[1, 2], {"a": decimal.Decimal("1.10")}, "1"],
    }
)


ARRAYS = [
    *(np.int64(9), np.True_, np.float32(0.1), np.float64(0.5), np.float64("nan"), np.uint8(255)),
    *(np.complex64(1j), np.str_("a"), np.datetime64("2026-01-01T00:00:00.000000001"), np.timedelta64(5, "m")),
    *(np.arange(6).reshape(2, 3).T, np.array(7), np.empty((0, 3)), np.array(["a", "bc"])),
    np.array([[1], [2, 3], None], dtype=object),
    np.array(["a", "bc"], dtype=np.dtypes.StringDType()),
    np.array([(1, 2.5)], dtype=[("id", "i4"), ("score", "f8")]),
]


TABLES = [
    *(FRAME, FRAME.iloc[::-1], FRAME.iloc[:0], FRAME[[]], FRAME.set_index(["text", "kind"])),
    *(
        FRAME.iloc[0],
        FRAME["kind"],
        FRAME["when"],
        FRAME["text"].astype(object),
        FRAME["text"].value_counts(),
    ),
    pd.DataFrame([[1, 2]], columns=["same", "same"]),
    pd.Series([1, 2], index=pd.date_range("2026-01-01", periods=2, freq="D", tz="UTC")),
    pd.Series([1, 2], index=pd.period_range("2026-01", periods=2, freq="M")),
]


SCALARS = [
    *(pd.NA, pd.NaT, pd.Timestamp("2026-01-01 00:00:00.000000001"), pd.Timestamp("2026-01-01T00:00+05:30")),
    *(pd.Timedelta(1), pd.Period("2026Q1"), pd.Interval(0, 1, "left")),
]


def recorded(value, folder):
    """The value as a resumed body gets it."""
    for fn in (lambda: value, pytest.fail):
        result = papayya.Papayya(store=FileStore(folder)).item("job", run_id="id").step("make", fn)()
    return result


@pytest.mark.parametrize("value", [*ARRAYS, *TABLES, *SCALARS], ids=lambda value: type(value).__name__)
def test_a_value_comes_back_exactly_and_is_the_same_argument(value, tmp_path):
    result = recorded(value, tmp_path)

    assert (type(result), repr(result)) == (type(value), repr(value))
    if isinstance(value, pd.DataFrame):
        pd.testing.assert_frame_equal(result, value, check_index_type=True, check_exact=True)
    elif isinstance(value, pd.Series):
        pd.testing.assert_series_equal(result, value, check_index_type=True, check_exact=True)
    elif isinstance(value, np.ndarray):
        assert result.dtype == value.dtype and result.flags.writeable
    assert identities.describe(result) == identities.describe(value)
    assert json.dumps(previews.preview(values.encode(value), "output"), allow_nan=False)


@pytest.mark.parametrize(
    ("value", "data"),
    [
        (
            {"total": np.int64(9), "any": np.True_, "share": np.float32(0.1)},
            {"total": 9, "any": True, "share": 0.1},
        ),
        (np.arange(2000), list(range(2000))),
        (np.array(["2026-01-01", "NaT"], dtype="M8[ns]"), ["2026-01-01T00:00:00.000000000", None]),
        (np.array([(1, 2.5)], dtype=[("id", "i4"), ("score", "f8")]), [{"id": 1, "score": 2.5}]),
        (np.ma.array([1, 2], mask=[0, 1]), [1, None]),
        ({np.int64(1): pd.NaT, "day": dt.date(2026, 1, 2)}, {"1": None, "day": "2026-01-02"}),
        (
            FRAME[["text", "count", "share"]][:2],
            [{"text": "a", "count": 1, "share": 0.1}, dict.fromkeys(["text", "count", "share"])],
        ),
        (
            pd.DataFrame({"n": [1, 2]}, index=pd.Index(["x", "y"], name="shop")),
            [{"shop": "x", "n": 1}, {"shop": "y", "n": 2}],
        ),
        (FRAME[["count", "share"]].dtypes, {"count": "Int64", "share": "float32"}),
        (
            pd.DataFrame({"file": [b"\xff"]}),
            [{"file": "[1 bytes of binary data, which cannot be shown as text]"}],
        ),
        (pd.Series({"x": 1, "y": 2}), {"x": 1, "y": 2}),
        (pd.Series([1, 2], index=["x", "x"]), [["x", 1], ["x", 2]]),
        (pd.DataFrame({"n": range(500)}), [{"n": n} for n in range(500)]),
        (pl.DataFrame({"n": range(500)}), [{"n": n} for n in range(500)]),
        (
            {"file": b"plain", "image": b"\x89PNG"},
            {"file": "plain", "image": "[4 bytes of binary data, which cannot be shown as text]"},
        ),
    ],
)
def test_a_model_reads_all_of_a_value_as_data(value, data):
    assert json.loads(as_text(value)) == data


@pytest.mark.parametrize(
    "frequency", [pd.DateOffset(months=1), pd.offsets.CustomBusinessDay(holidays=["2026-01-02"])]
)
def test_an_index_whose_frequency_has_no_name_keeps_its_dates(frequency, tmp_path):
    series = pd.Series(range(3), index=pd.date_range("2026-01-01", periods=3, freq=frequency))
    series.attrs["unit"] = "kg"
    result = recorded(series, tmp_path)
    assert result.equals(series) and result.attrs == {"unit": "kg"}


def test_a_table_that_is_too_large_is_refused_as_a_result_but_works_as_an_argument(tmp_path):
    large = np.zeros(values.MAX_ARRAY_SIZE + 1, dtype="uint8")
    item = papayya.Papayya(store=FileStore(tmp_path)).item("job")

    assert item.step("count", len)(large) == len(large)
    with pytest.raises(papayya.PapayyaError, match="10,000,001 values in one array or table, over the limit"):
        item.step("make", lambda: large)()
