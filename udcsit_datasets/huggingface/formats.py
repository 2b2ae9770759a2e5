"""This package's output formats, and their entries in the format registry of `datasets`.

`datasets` has no public way to add a format. `with_transform` is no substitute: it converts frames to Python lists,
and `save_to_disk` rejects it. So importing this module adds two entries to the private registry. It changes no
existing entry, and a dataset uses the new ones only if this package set its format.

A worker process that is not forked gets the entries when it unpickles a dataset, because the pickle of either format
refers to a class in this module: `_NumpyFormatKey` or `ConstantColumns`.
"""

from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from datasets.formatting import NumpyFormatter, _register_formatter

from ..errors import UdcsitError
from ..format.encoding import REQUIRED_ENCODING_COLUMNS, Encoding
from ..io.pair_table import AS_PLANES_COLUMN, PairTable
from ..labels import FLARES


class _NumpyFormatKey(str):
    """A format name that equals "numpy" and serializes as "numpy", but is a separate registry key.

    `save_to_disk` writes the name to JSON, where it must be one that upstream knows. `concatenate_datasets` resets the
    format unless all names are equal. So only the hash differs from that of "numpy", which deliberately departs from
    the rule that equal objects have equal hashes: a dict matches a key only if the hashes match too.
    """

    def __hash__(self) -> int:
        return hash(("udcsit", str(self)))


STORED_TYPES_FORMAT = _NumpyFormatKey("numpy")
_MODEL_INPUT_FORMAT = "udcsit-model-input"


class StoredTypesFormatter(NumpyFormatter):
    """A NumPy formatter that keeps each column's stored type, so that `map` can write its rows back unchanged.

    Upstream's formatter returns a bool as a 0-d array, which `map` writes as a list, and a null number as NaN. It also
    widens integers to int64 unless it gets `dtype=None`, which a stream cannot pass.

    Only rows of pairs are treated in this way. A selection of other columns, such as `ds["environment"][:]`, is
    formatted as upstream does with `dtype=None`, so that it stays one array even if it has a null.
    """

    def __init__(self, features: Any = None, token_per_repo_id: Any = None, dtype: Any = None, **options: Any) -> None:
        super().__init__(features, token_per_repo_id, dtype=dtype, **options)

    def format_row(self, pa_table: pa.Table) -> Any:
        """Return the row with None for each null, and a NumPy scalar in place of each 0-d array."""
        if not self._has_pair_columns():
            return super().format_row(pa_table)
        values = super().format_row(pa_table.drop_columns(_find_columns_with_nulls(pa_table)))
        row = dict.fromkeys(pa_table.column_names)
        for name, value in values.items():
            row[name] = value[()] if isinstance(value, np.ndarray) else value
        return row

    def format_batch(self, pa_table: pa.Table) -> Any:
        """Return each column as an array, or as a list if it has a null."""
        if not self._has_pair_columns():
            return super().format_batch(pa_table)
        columns_with_nulls = _find_columns_with_nulls(pa_table)
        batch = dict(super().format_batch(pa_table.drop_columns(columns_with_nulls)))
        for name in columns_with_nulls:
            batch[name] = pa_table[name].to_pylist()
        return {name: batch[name] for name in pa_table.column_names}

    def _has_pair_columns(self) -> bool:
        columns = set(self.features or ())
        return {"pixel_hash", "bayer_cell"} <= columns or {"id", *FLARES} <= columns


def _find_columns_with_nulls(table: pa.Table) -> list[str]:
    return [name for name in table.column_names if table[name].null_count]


class ConstantColumns:
    """The column values that are the same in every row. For `ds["lq"]`, a formatter receives no other column."""

    def __init__(self, encoding: Encoding | None = None, as_planes: bool = False) -> None:
        self._values = dict(encoding.to_row()) if encoding else {}
        if as_planes:
            self._values[AS_PLANES_COLUMN] = True

    def __eq__(self, other: object) -> bool:
        # `concatenate_datasets` keeps the format only if its arguments are equal.
        return isinstance(other, ConstantColumns) and self._values == other._values

    def add_missing_columns(self, table: pa.Table) -> pa.Table:
        """Return `table` with the columns that `PairTable` needs to normalize its frames."""
        if "lq" not in table.column_names:  # `PairTable` reads the frames' shape from this column.
            table = table.append_column("lq", table["gt"])
        for name, value in self._values.items():
            if name not in table.column_names:
                table = table.append_column(name, pa.array([value] * len(table)))
        if not set(REQUIRED_ENCODING_COLUMNS) <= set(table.column_names):
            raise UdcsitError(
                "cannot normalize a frame column alone, because the pairs differ in their encoding; "
                "read full rows, as in ds[i]['lq']"
            )
        return table


class ModelInputFormatter(StoredTypesFormatter):
    """A formatter that returns `lq` and `gt` as the loaders do, as float32 in 0..1."""

    def __init__(self, features: Any = None, constant_columns: ConstantColumns | None = None) -> None:
        super().__init__(features)
        self._constant_columns = constant_columns or ConstantColumns()

    def format_batch(self, pa_table: pa.Table) -> Any:
        """Return the batch with its frames normalized. A frame column that has a null is omitted."""
        frame_columns = [name for name in ("lq", "gt") if name in pa_table.column_names]
        batch = dict(super().format_batch(pa_table.drop_columns(frame_columns)))
        if frame_columns:
            pairs = PairTable(self._constant_columns.add_missing_columns(pa_table))
            for name in filter(pairs.has_column, frame_columns):
                batch[name] = self._consolidate([pairs.read_normalized_frame(name, row) for row in range(len(pairs))])
        return batch

    def format_row(self, pa_table: pa.Table) -> Any:
        """Return the table's first row, formatted as in `format_batch`."""
        return {name: values[0] for name, values in self.format_batch(pa_table).items()}

    def format_column(self, pa_table: pa.Table) -> Any:
        """Return the table's first column, formatted as in `format_batch`."""
        return self.format_batch(pa_table)[pa_table.column_names[0]]


def apply_model_input_format(dataset: datasets.Dataset, encoding: Encoding | None, as_planes: bool) -> datasets.Dataset:
    """Return `dataset` formatted by `ModelInputFormatter`. `encoding` is that of all rows, or None if they differ."""
    return dataset.with_format(_MODEL_INPUT_FORMAT, constant_columns=ConstantColumns(encoding, as_planes))


_register_formatter(StoredTypesFormatter, STORED_TYPES_FORMAT)
_register_formatter(ModelInputFormatter, _MODEL_INPUT_FORMAT)
