"""The cells of a Parquet file."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from fastcl._errors import one_line
from fastcl.data._files import LARGEST_TEXT, check_size
from fastcl.data.samples import DataError, NoTable
from fastcl.data.tables.cells import Cells, cells_of_columns


def cells_of_parquet(path: Path) -> Cells:
    """Those that pandas would write to a CSV file, with the index unless that only counts."""
    path.stat()  # A missing file then gets the usual message.
    with pa.OSFile(str(path)) as file:
        try:
            facts = pyarrow.parquet.read_metadata(file)
            check_size("it", 8 * facts.num_rows * facts.num_columns, LARGEST_TEXT)
            groups = map(facts.row_group, range(facts.num_row_groups))
            check_size("it", sum(group.total_byte_size for group in groups), LARGEST_TEXT)
            frame = pd.read_parquet(file, use_threads=False)
            levels = [] if isinstance(frame.index, pd.RangeIndex) else frame.index.names
            header = ["" if name is None else str(name) for name in (*levels, *frame.columns)]
            columns = [frame.index.get_level_values(level) for level in range(len(levels))]
            texts = [*map(_texts_of, [*columns, *(column for _, column in frame.items())])]
        except DataError:
            raise
        except Exception as error:  # Damaged metadata can raise nearly anything in pandas.
            raise DataError(f"is no Parquet file, or a damaged one ({one_line(error)})") from None
    if frame.empty:
        raise NoTable("has no rows of data")
    lines = 1 + np.arange(len(frame))
    return cells_of_columns(header, texts, lines, np.zeros_like(lines), ",")


def _texts_of(values: Any) -> Any:
    if values.dtype.kind in "iuf":  # Arrow writes the shortest text that gives the number back.
        return pa.array(values, from_pandas=True).cast(pa.string()).fill_null("")
    return pa.array(np.where(values.isna(), "", values.astype(str).to_numpy(object)), pa.string())
