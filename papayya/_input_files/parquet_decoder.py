"""A program that decodes the Parquet file on its standard input, and writes a pickle for each batch of rows.

It is a process of its own so that a run does not carry Arrow's 90 MB for as long as it lasts. The first
pickle has the names of the columns, the number of rows and their size in bytes. Text is an error.
"""

import pickle
import signal
import sys
from collections.abc import Iterator
from typing import Any

_BATCH_ROWS, _BUFFER_BYTES = 200, 2**20


def _decode() -> Iterator[object]:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(sys.stdin.buffer, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    # pandas stores an index that has no name under such a name as this.
    names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
    groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
    yield names, file.metadata.num_rows, sum(group.total_byte_size for group in groups)
    for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
        yield [_values(pyarrow, batch.column(name)) for name in names]


def _values(arrow: Any, column: Any) -> Any:
    if arrow.types.is_timestamp(column.type) and column.type.unit == "ns":  # Python has no nanoseconds.
        column = column.cast(arrow.timestamp("us", column.type.tz), safe=False)
    elif arrow.types.is_float32(column.type):  # Otherwise 0.1 would become 0.10000000149.
        column = column.cast("string").cast("float64")
    return column.to_pylist(maps_as_pydicts="lossy")


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        for message in _decode():
            pickle.dump(message, sys.stdout.buffer)
        pickle.dump(None, sys.stdout.buffer)
    except Exception as error:  # A damaged file can break the decoder anywhere.
        pickle.dump(str(error), sys.stdout.buffer)
