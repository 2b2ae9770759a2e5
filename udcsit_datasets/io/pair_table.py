"""Zero-copy access to the pixels, maps and labels in a dataset's Arrow buffers."""

import json
import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import cached_property
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from ..errors import UdcsitError, validate_choice
from ..format.encoding import ENCODING_COLUMNS, REQUIRED_ENCODING_COLUMNS, Encoding, to_hashable_row
from ..format.scene_column import read_scenes
from ..format.schema import MAP_COLUMNS, PIXEL_COLUMNS, is_compact
from ..image import bayer
from ..labels import LABELS, read_label_indices
from .compression import CompactFrame
from .resources import allocate_pooled_array, prefetch_array
from .shards import attach_shard_locations, get_shard_locations

if TYPE_CHECKING:
    import datasets

AS_PLANES_COLUMN = "as_planes"
"""A column of comparison splits. If it is true, RGB frames are read as Bayer planes of half the height and width."""
_MAX_CACHED_VIEWS = 4096


class ArrayColumn:
    """A column of arrays. Indexing returns a row as a read-only NumPy view, a `CompactFrame`, or None.

    Attributes:
        shape: The shape of every row. Empty if the column's type declares none.
    """

    def __init__(self, column: pa.ChunkedArray, field: pa.Field) -> None:
        self.shape = _get_declared_shape(field)
        self._column = column
        self._shard_locations = get_shard_locations(field)
        self._chunk_starts = [0, *accumulate(len(chunk) for chunk in column.iterchunks())]
        self._views: dict[int, np.ndarray | CompactFrame | None] = {}

    def __getitem__(self, row: int) -> Any:
        if row in self._views:
            return self._views[row]
        chunk_index = bisect_right(self._chunk_starts, row) - 1
        view = self._create_view(self._column.chunk(chunk_index), row - self._chunk_starts[chunk_index])
        if len(self._views) < _MAX_CACHED_VIEWS:
            self._views[row] = view
        return view

    def _create_view(self, chunk: pa.Array, row: int) -> np.ndarray | CompactFrame | None:
        storage = getattr(chunk, "storage", chunk)
        if storage.null_count and not storage[row].is_valid:
            return None
        if is_compact(storage.type):
            return CompactFrame.from_arrow(storage, row, self._shard_locations)
        if self.shape:
            values = storage
            for _ in self.shape:
                values = values.values
            # If every row of the record batch has the declared size, the int32 offsets need not be read from the disk.
            batch_row_count = storage.buffers()[1].size // 4 - 1
            if len(values) == batch_row_count * math.prod(self.shape):
                return values.to_numpy().reshape(-1, *self.shape)[storage.offset + row]
        values = storage.slice(row, 1)
        lengths = [1]
        while pa.types.is_list(values.type):
            values = values.flatten()
            lengths.append(len(values))
        shape = [inner_length // outer_length for outer_length, inner_length in pairwise(lengths)]
        return values.to_numpy().reshape(shape)


def _get_declared_shape(field: pa.Field) -> tuple[int, ...]:
    # Until `datasets` is imported, its extension types are not registered, and Arrow leaves them as field metadata.
    field_metadata = field.metadata or {}
    if extension_metadata := field_metadata.get(b"ARROW:extension:metadata"):
        return tuple(json.loads(extension_metadata)[0])
    return tuple(getattr(field.type, "shape", ()))


def to_arrow_table(dataset: "datasets.Dataset") -> pa.Table:
    """Return the rows of `dataset` as an Arrow table, in the dataset's order and regardless of its output format.

    Raises:
        UdcsitError: If `dataset` is not one non-empty split with random access and all the required columns.
    """
    if isinstance(dataset, dict):
        raise UdcsitError(f"pass one split, such as ds[{next(iter(dataset))!r}], not all of them")
    if not hasattr(dataset, "__len__"):
        raise UdcsitError("this needs random access; load the dataset without streaming=True")
    if dataset.format["type"] == "custom":
        raise UdcsitError("`with_transform` would be skipped here; pass the loader a `transform` instead")
    required_columns = ("id", "lq", *REQUIRED_ENCODING_COLUMNS)
    if missing_columns := [name for name in required_columns if name not in dataset.column_names]:
        raise UdcsitError(
            f"the dataset lacks the columns {', '.join(missing_columns)}. Load the default config, and keep them"
        )
    if not len(dataset):
        raise UdcsitError("the dataset has no pairs; check the filter that produced it")
    table = dataset.with_format("arrow")[:]
    return attach_shard_locations(table, [file["filename"] for file in dataset.cache_files])


class PairTable:
    """An Arrow table of pairs, whose columns are read on first use.

    In every method, `name` is a column name, and a window's coordinates refer to the shape in `shapes`.

    Args:
        table: The columns.
        remote_frames: For each pixel column that is not in `table`, the `RemoteFrame` of each row.
    """

    def __init__(self, table: pa.Table, remote_frames: Mapping[str, Sequence[Any]] | None = None) -> None:
        self.table = table
        self.remote_frames = dict(remote_frames or {})
        self._array_columns: dict[str, Any] = dict(self.remote_frames)
        self._maps_by_row: dict[int, tuple[Any, ...]] = {}
        self._non_null_columns = {name for name in table.column_names if not table[name].null_count}
        self._non_null_columns.update(self.remote_frames)

    @classmethod
    def from_dataset(cls, dataset: "datasets.Dataset") -> "PairTable":
        """Wrap the rows of one split."""
        return cls(to_arrow_table(dataset))

    def __len__(self) -> int:
        return self.table.num_rows

    @property
    def column_names(self) -> list[str]:
        """The names of all columns."""
        return [*self.table.column_names, *self.remote_frames]

    @cached_property
    def as_planes(self) -> bool:
        """Whether the stored RGB frames are read as Bayer planes."""
        return self.has_column(AS_PLANES_COLUMN) and self.table[AS_PLANES_COLUMN][0].as_py()

    @cached_property
    def ids(self) -> list[str]:
        """The id of each row."""
        return self.table["id"].to_pylist()

    @cached_property
    def labels(self) -> dict[str, np.ndarray]:
        """For each label, the label index of every row."""
        return read_label_indices(self.table)

    @cached_property
    def label_indices_by_row(self) -> list[list[int]]:
        """For each row, its label indices in the order of `labels`."""
        return np.transpose(list(self.labels.values())).tolist()

    @cached_property
    def scenes(self) -> list[str | None]:
        """The scene of each row, or None where it is unknown."""
        return read_scenes(self.table)

    @cached_property
    def encodings(self) -> list[Encoding]:
        """The encoding of each row. Rows with equal values have the same object."""
        names = [name for name in ENCODING_COLUMNS if name in self.table.column_names]
        columns = [self.table[name].combine_chunks().to_pylist() for name in names]
        rows = [to_hashable_row(row) for row in zip(*columns, strict=True)]
        encodings_by_row = {row: Encoding(*row) for row in set(rows)}
        if self.as_planes:
            encodings_by_row = {row: encoding.to_planes() for row, encoding in encodings_by_row.items()}
        return [encodings_by_row[row] for row in rows]

    @cached_property
    def shapes(self) -> list[tuple[int, int, int]]:
        """The (C, H, W) shape of each row, as `read_frame` returns it."""
        lq = self.get_column("lq")
        declared_shape = getattr(lq, "shape", ())
        stored_shapes: list[Any] = [declared_shape or lq[row].shape for row in range(len(self))]
        if self.as_planes:
            return [(4, height // 2, width // 2) for _, height, width in stored_shapes]
        return stored_shapes

    @cached_property
    def dtype(self) -> np.dtype:
        """The dtype of the stored frames."""
        return self.get_column("lq")[0].dtype

    @cached_property
    def is_remote(self) -> bool:
        """Whether any frame is fetched from a server."""
        return bool(self.remote_frames)

    @cached_property
    def is_compact(self) -> bool:
        """Whether any frame in `table` must be decompressed."""
        return "lq" in self.table.column_names and is_compact(self.table.field("lq").type)

    def has_column(self, name: str) -> bool:
        """Return whether the column exists and has a value in every row."""
        return name in self._non_null_columns

    def get_column(self, name: str) -> ArrayColumn:
        """Return a pixel or map column."""
        if name not in self._array_columns:
            self._array_columns[name] = ArrayColumn(self.table[name], self.table.field(name))
        return self._array_columns[name]

    def get_values(self, name: str) -> list[Any]:
        """Return the values of a column other than pixels and maps. Labels are returned as label indices."""
        metadata_columns = [column for column in self.column_names if column not in (*PIXEL_COLUMNS, *MAP_COLUMNS)]
        validate_choice("column", name, metadata_columns)
        if name in LABELS:
            return self.labels[name].tolist()
        return self.table[name].to_pylist()

    def get_maps(self, row: int) -> tuple[Any, ...]:
        """Return a row's maps in the order of `MAP_COLUMNS`, with None for each map that it lacks."""
        if row not in self._maps_by_row:
            names = self.table.column_names
            self._maps_by_row[row] = tuple(
                self.get_column(name)[row] if name in names else None for name in MAP_COLUMNS
            )
        return self._maps_by_row[row]

    def prefetch_window(
        self, name: str, row: int, top: int, left: int, height: int, width: int, margin: int = 0
    ) -> Future[Any] | None:
        """Start reading a window and `margin` pixels around it. Return the future of a remote request, if any."""
        frame = self.get_column(name)[row]
        outer_top = max(top - margin, 0)
        outer_left = max(left - margin, 0)
        outer_height = top + height + margin - outer_top
        outer_width = left + width + margin - outer_left
        rows, columns = self._get_stored_slices(outer_top, outer_left, outer_height, outer_width)
        if not isinstance(frame, np.ndarray):
            return frame.prefetch_window(rows, columns)
        prefetch_array(frame[..., rows, columns])
        return None

    def read_window(self, name: str, row: int, top: int, left: int, height: int, width: int) -> np.ndarray:
        """Return the raw values in a window of a frame or mask."""
        if not self.as_planes:
            return self.get_column(name)[row][..., top : top + height, left : left + width]
        rows, columns = self._get_stored_slices(top, left, height, width)
        stored_window = self.get_column(name)[row][..., rows, columns]
        if name == "mask":
            return stored_window[::2, ::2]
        return bayer.sample_planes(stored_window)

    def read_window_with_margin(self, name: str, row: int, top: int, left: int, height: int, width: int) -> np.ndarray:
        """Return a window of planes with a margin of one pixel. Outside the frame, the margin repeats the edge."""
        _, frame_height, frame_width = self.shapes[row]
        if 0 < top < frame_height - height and 0 < left < frame_width - width:
            return self.read_window(name, row, top - 1, left - 1, height + 2, width + 2)
        pad_top = int(top == 0)
        pad_bottom = int(top + height == frame_height)
        pad_left = int(left == 0)
        pad_right = int(left + width == frame_width)
        inner_height = height + 2 - pad_top - pad_bottom
        inner_width = width + 2 - pad_left - pad_right
        inner_window = self.read_window(name, row, top - 1 + pad_top, left - 1 + pad_left, inner_height, inner_width)
        return np.pad(inner_window, [(0, 0), (pad_top, pad_bottom), (pad_left, pad_right)], "edge")

    def read_frame(self, name: str, row: int) -> np.ndarray:
        """Return the raw values of an entire frame or mask."""
        _, height, width = self.shapes[row]
        return self.read_window(name, row, 0, 0, height, width)

    def read_normalized_frame(self, name: str, row: int) -> np.ndarray:
        """Return an entire frame as float32 in 0..1."""
        raw_values = self.read_frame(name, row)
        return self.encodings[row].normalize(raw_values, allocate_pooled_array(self.shapes[row], np.float32))

    def _get_stored_slices(self, top: int, left: int, height: int, width: int) -> tuple[slice, slice]:
        """Return the rows and columns of the stored frame that a window covers."""
        scale = 2 if self.as_planes else 1
        return slice(scale * top, scale * (top + height)), slice(scale * left, scale * (left + width))
