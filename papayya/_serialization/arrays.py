"""Takes NumPy and pandas values apart into values that can be stored, and puts them together again.

Neither library is imported until a program uses one of its values. Only the libraries' own classes are
handled: a subclass, such as a masked array, may hold more than these parts.
"""

import datetime as dt
import numbers
import sys
import zoneinfo
from typing import Any

NUMPY, PANDAS = KINDS = ("numpy", "pandas")

_TABLE_CLASSES = (
    ("pandas", "DataFrame"),
    ("polars", "DataFrame"),
    ("polars", "LazyFrame"),
    ("pyarrow", "Table"),
)


def is_instance(value: Any, library: str, name: str) -> bool:
    """Like `isinstance`, for a class of a library that may not be imported."""
    return isinstance(value, getattr(sys.modules.get(library), name, ()))


def is_table(value: Any) -> bool:
    """Whether the value is a data frame. Iterating over a frame gives its columns, not its rows."""
    return any(is_instance(value, library, name) for library, name in _TABLE_CLASSES)


def _library_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def is_array_value(value: Any) -> bool:
    """Whether the value's class belongs to NumPy or pandas."""
    return _library_of(value) in KINDS


def size_of(value: Any) -> int:
    """How many values an array, a Series or a DataFrame holds. It is 0 for anything else."""
    size = getattr(value, "size", 0) if is_array_value(value) else 0
    return int(size) if isinstance(size, numbers.Integral) else 0


def take_apart(value: Any) -> tuple[str, dict[str, Any]] | None:
    """The name of the value's library and the value's parts, or `None` if it cannot be taken apart."""
    library = _library_of(value)
    parts = _numpy_parts(value) if library == NUMPY else _pandas_parts(value) if library == PANDAS else None
    return None if parts is None else (library, parts)


def put_together(kind: str, parts: dict[str, Any]) -> Any:
    """The reverse of `take_apart`. Raises `ImportError` if the library is not installed."""
    return _numpy_value(parts) if kind == NUMPY else _pandas_value(parts)


def _numpy_parts(value: Any) -> dict[str, Any] | None:
    import numpy as np

    if type(value) is not np.ndarray and not isinstance(value, np.generic):
        return None
    array = np.asarray(value)
    if array.dtype.hasobject and array.dtype.names:
        return None
    return {
        "dtype": array.dtype.char if array.dtype.hasobject else np.lib.format.dtype_to_descr(array.dtype),
        "shape": None if isinstance(value, np.generic) else list(array.shape),
        "data": list(array.flat) if array.dtype.hasobject else array.tobytes(),
    }


def _numpy_value(parts: dict[str, Any]) -> Any:
    import numpy as np

    dtype, data = np.lib.format.descr_to_dtype(parts["dtype"]), parts["data"]
    if isinstance(data, list):
        flat = np.empty(len(data), dtype)
        for position, element in enumerate(data):  # Assigning the whole list would unpack nested lists.
            flat[position] = element
    else:
        flat = np.frombuffer(data, dtype).copy()
    return flat[0] if parts["shape"] is None else flat.reshape(parts["shape"])


def _pandas_parts(value: Any) -> dict[str, Any] | None:
    import pandas as pd

    cls = type(value)
    parts: dict[str, Any]
    if value is pd.NA or value is pd.NaT:
        parts = {}
    elif cls is pd.DataFrame:
        data = [_column(column) for _, column in value.items()]
        parts = {"index": value.index, "columns": value.columns, "data": data, "attrs": value.attrs}
    elif cls is pd.Series:
        parts = {"index": value.index, "name": value.name, "data": _column(value), "attrs": value.attrs}
    elif cls is pd.RangeIndex:
        parts = {"range": [value.start, value.stop, value.step], "name": value.name}
    elif cls is pd.MultiIndex:
        parts = {"levels": [value.get_level_values(level) for level in range(value.nlevels)]}
    elif isinstance(value, pd.Index):
        frequency = _frequency_name(value) if cls in (pd.DatetimeIndex, pd.TimedeltaIndex) else None
        return {"type": "Index", "name": value.name, "data": _column(value), "freq": frequency}
    elif cls is pd.Categorical:
        parts = {"codes": value.codes, "categories": value.categories, "ordered": value.ordered}
    elif cls is pd.Timestamp:
        parts = {"utc": value.to_datetime64(), "zone": _zone_name(value)}
    elif cls is pd.Timedelta:
        parts = {"span": value.to_timedelta64()}
    elif cls is pd.Period:
        parts = {"ordinal": value.ordinal, "freq": value.freqstr}
    elif cls is pd.Interval:
        parts = {"left": value.left, "right": value.right, "closed": value.closed}
    elif isinstance(value, pd.api.extensions.ExtensionArray):
        return _extension_parts(value)
    else:
        return None
    return {"type": cls.__name__, **parts}


def _frequency_name(index: Any) -> str | None:
    """The name of the index's frequency, or `None` if no name describes it, as with custom holidays."""
    from pandas.tseries.frequencies import to_offset

    try:
        return str(index.freqstr) if index.freq and to_offset(index.freqstr) == index.freq else None
    except ValueError:
        return None


def _column(holder: Any) -> Any:
    """The values of a Series or an Index, as a NumPy array where their type is NumPy's."""
    import numpy as np

    return holder.to_numpy() if isinstance(holder.dtype, np.dtype) else holder.array


def _extension_parts(array: Any) -> dict[str, Any] | None:
    import pandas as pd

    if isinstance(array.dtype, pd.DatetimeTZDtype):
        zone = _zone_name(pd.Timestamp(0, tz=array.tz))
        if not isinstance(zone, str) and array.tz.utcoffset(None) is None:  # It has summer time, but no name.
            return None
        return {"type": "zoned", "utc": array.tz_convert(None).to_numpy(), "zone": zone}
    try:
        pd.api.types.pandas_dtype(str(array.dtype))
    except (TypeError, NotImplementedError):  # Its type cannot be made again from its name.
        return None
    return {"type": "extension", "dtype": str(array.dtype), "data": array.tolist()}


def _zone_name(moment: Any) -> str | float | None:
    """The name of a Timestamp's zone, or its offset in seconds if the zone has no name."""
    if moment.tz is None:
        return None
    name: str | None = getattr(moment.tz, "key", None) or getattr(moment.tz, "zone", None)
    return name or float(moment.utcoffset().total_seconds())


def _in_zone(utc: Any, zone: str | float | None) -> Any:
    if zone is None:
        return utc
    tz = zoneinfo.ZoneInfo(zone) if isinstance(zone, str) else dt.timezone(dt.timedelta(seconds=zone))
    return utc.tz_localize("UTC").tz_convert(tz)


def _pandas_value(parts: dict[str, Any]) -> Any:
    import pandas as pd

    data: Any = parts.get("data")
    match parts["type"]:
        case "NAType":
            return pd.NA
        case "NaTType":
            return pd.NaT
        case "DataFrame":
            columns = {number: pd.Series(column, dtype=column.dtype) for number, column in enumerate(data)}
            frame = pd.DataFrame(columns, index=pd.RangeIndex(len(parts["index"])))
            frame = frame.set_axis(parts["index"], axis=0).set_axis(parts["columns"], axis=1)
            frame.attrs = parts["attrs"]
            return frame
        case "Series":
            series = pd.Series(data, index=parts["index"], name=parts["name"], dtype=data.dtype)
            series.attrs = parts["attrs"]
            return series
        case "RangeIndex":
            return pd.RangeIndex(*parts["range"], name=parts["name"])
        case "MultiIndex":
            return pd.MultiIndex.from_arrays(parts["levels"])
        case "Index":
            index = pd.Index(data, name=parts["name"], dtype=data.dtype, tupleize_cols=False)
            return type(index)(index, freq=parts["freq"]) if parts["freq"] else index
        case "Categorical":
            return pd.Categorical.from_codes(parts["codes"], parts["categories"], parts["ordered"])
        case "Timestamp":
            return _in_zone(pd.Timestamp(parts["utc"]), parts["zone"])
        case "Timedelta":
            return pd.Timedelta(parts["span"])
        case "Period":
            return pd.Period(ordinal=parts["ordinal"], freq=parts["freq"])
        case "Interval":
            return pd.Interval(parts["left"], parts["right"], parts["closed"])
        case "zoned":
            return _in_zone(pd.array(parts["utc"]), parts["zone"])
    return pd.array(data, dtype=parts["dtype"])


def to_builtin(value: Any) -> Any:
    """A NumPy, pandas or Polars value as lists, dicts and scalars. Any other value is returned as it is.

    The result is for people and models to read. Its elements may need converting in turn.
    """
    if is_instance(value, NUMPY, "ndarray") or is_instance(value, NUMPY, "generic"):
        return _numpy_builtin(value)
    if is_instance(value, NUMPY, "dtype"):
        return str(value)
    if is_instance(value, "polars", "DataFrame"):
        return value.to_dicts()
    if is_instance(value, "polars", "Series"):
        return value.to_list()
    is_pandas = _library_of(value) == PANDAS or is_instance(value, PANDAS, "DataFrame")
    return _pandas_builtin(value) if is_pandas else value


def _numpy_builtin(value: Any) -> Any:
    dtype = value.dtype
    if value.ndim and (dtype.names or dtype.kind in "mM"):
        return [_numpy_builtin(part) for part in value]
    if dtype.names:
        return {name: value[name] for name in dtype.names}
    if dtype.kind in "mM":  # `tolist` would turn a time in nanoseconds into a bare number.
        return None if value.tolist() is None else str(value)
    if dtype.kind == "f" and dtype.itemsize != 8:  # A 32-bit 0.1 should read as 0.1, not 0.10000000149.
        return value.astype(str).astype(float).tolist()
    return value.tolist()


def _pandas_builtin(value: Any) -> Any:
    import pandas as pd

    if value is pd.NA or value is pd.NaT:
        return None
    if isinstance(value, pd.Timestamp | pd.Timedelta):
        return value.isoformat()
    if isinstance(value, pd.Period | pd.Interval | pd.api.extensions.ExtensionDtype):
        return str(value)
    if isinstance(value, pd.Index | pd.api.extensions.ExtensionArray):
        return [None if pd.isna(part) is True else part for part in value.tolist()]
    if isinstance(value, pd.Series):
        cells = _pandas_builtin(value.array)
        return cells if _is_numbered(value.index) else _labelled(value.index.tolist(), cells)
    if not isinstance(value, pd.DataFrame):
        return value
    table = value if _is_numbered(value.index) else value.reset_index(allow_duplicates=True)
    names, columns = table.columns.tolist(), [_pandas_builtin(column.array) for _, column in table.items()]
    return [_labelled(names, list(row)) for row in zip(*columns, strict=True)]


def _is_numbered(index: Any) -> bool:
    """Whether the index only counts the rows from 0, and so carries no information."""
    import pandas as pd

    return index.name is None and bool(index.equals(pd.RangeIndex(len(index))))


def _labelled(labels: list[Any], cells: list[Any]) -> Any:
    """A dict, or a list of pairs if a dict would lose the cells whose labels repeat."""
    pairs = list(zip(labels, cells, strict=True))
    by_label = {str(label): cell for label, cell in pairs}
    return by_label if len(by_label) == len(cells) else [list(pair) for pair in pairs]
