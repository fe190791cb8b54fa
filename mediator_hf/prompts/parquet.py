"""Stream the rows of a Parquet file, unless its footer shows that it would fill the memory."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mediator_hf.notes import one_line
from mediator_hf.runtime.errors import DataError

from .lines import Rows, most_rows, open_file, too_repetitive

BATCH_ROWS = 64
# Real text packs to about a fifth. These are allowed beyond the ratio.
MAX_RATIO = 1000
FREE_BYTES = 64_000_000
FREE_VALUES = 2_000_000
FREE_COPIED_BYTES = 1_000_000_000


def without_padding(value: Any) -> Any:
    """Drop the keys that Arrow gives each nested mapping because another one has them."""
    if isinstance(value, list):
        return [without_padding(item) for item in value] if _is_nested(value) else value
    if not isinstance(value, dict):
        return value
    kept = (key for key in value if value[key] is not None or key in ("content", "value"))
    return {key: without_padding(value[key]) for key in kept}


def unpadded_row(row: dict[str, Any]) -> dict[str, Any]:
    """Apply `without_padding` to each cell. The row keeps even its empty columns."""
    return {name: without_padding(cell) for name, cell in row.items()}


def _is_nested(values: list[Any]) -> bool:
    return bool(values) and isinstance(values[0], dict | list)


def _batch_rows(path: Path, footer: Any) -> int:
    """Refuse a file whose footer shows too much data, or return how many rows to read at once."""
    groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
    if sum(group.num_rows for group in groups) > most_rows(path):
        raise too_repetitive(path)
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    size, unpacked = path.stat().st_size, sum(chunk.total_uncompressed_size for chunk in chunks)
    values = max((chunk.num_values for chunk in chunks), default=0)
    if unpacked > FREE_BYTES + MAX_RATIO * size or values > FREE_VALUES + 10 * size:
        raise DataError(
            f"{path} has {size:,} bytes, but unpacks to {unpacked:,}, with {values:,} values in "
            "one column; remove the repeats"
        )
    # One huge value in a dictionary is copied for every row of a batch.
    return 1 if unpacked > 10 * size else BATCH_ROWS


def _rows(path: Path, table: Any) -> Iterator[dict[str, Any]]:
    """Yield the rows, and count their bytes, since the footer counts a repeated value once."""
    left = FREE_COPIED_BYTES + MAX_RATIO * path.stat().st_size
    for batch in table.iter_batches(_batch_rows(path, table.metadata), use_threads=False):
        if (left := left - batch.nbytes) < 0:
            raise DataError(f"{path} unpacks to over {MAX_RATIO:,} times its size; remove repeats")
        yield from batch.to_pylist()


def parquet_rows(path: Path) -> Rows:
    import pyarrow.parquet

    with open_file(path, "rb") as file:
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            for number, row in enumerate(_rows(path, table), 1):
                yield f"{path}, row {number}", unpadded_row(row)
        except DataError:
            raise
        except Exception as error:
            # Damage surfaces in Thrift, in Arrow or in a value's conversion.
            cause = one_line(str(error)[:1000], 300)
            raise DataError(f"{path} is not a readable Parquet file: {cause}") from error
