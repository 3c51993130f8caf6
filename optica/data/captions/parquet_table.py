"""Reader of Parquet caption tables."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optica.data.captions.table_columns import RawTableRecord, select_columns
from optica.errors import DataError

MAX_ROW_COUNT = 1_000_000_000

_BATCH_ROW_COUNT = 128  # small, because a value's length is known only once it is decoded


def read_parquet_records(path: Path) -> Iterator[RawTableRecord]:
    """Yield the rows of a Parquet file. Only the selected columns and text columns are loaded."""
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            yield from _read_rows(pyarrow.parquet.ParquetFile(file), path)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise DataError(f"{path} cannot be read as Parquet ({error})") from None


def _read_rows(table: Any, path: Path) -> Iterator[RawTableRecord]:
    if table.metadata.num_rows > MAX_ROW_COUNT:
        raise DataError(
            f"{path} has {table.metadata.num_rows:,} rows, and the limit is {MAX_ROW_COUNT:,}"
        )
    schema = table.schema_arrow
    unread_indices = set(select_columns(tuple(schema.names), str(path)).unread_indices)
    # Unread text columns are loaded so that they can be reported.
    names = [
        field.name
        for index, field in enumerate(schema)
        if index not in unread_indices or _is_text_type(field.type)
    ]
    row_number = 0
    for batch in table.iter_batches(_BATCH_ROW_COUNT, columns=names):
        columns = select_columns(tuple(batch.schema.names), str(path))
        for values in zip(*(column.to_pylist() for column in batch.columns), strict=True):
            row_number += 1
            yield RawTableRecord(f"{path}, row {row_number}", columns, values)


def _is_text_type(data_type: Any) -> bool:
    """Return whether an Arrow type is a string, or a list or dictionary of strings."""
    value_type = getattr(data_type, "value_type", data_type)
    return str(value_type) in ("string", "large_string", "string_view")
