"""The entries of a batch other than its frames: locations, labels, coverage, maps and requested columns."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from udcsit_datasets.io.pair_table import PairTable
from udcsit_datasets.labels import LABELS

from ..sampling.coverage import COVERAGE_KEYS, add_coverage, compute_coverage
from ..sampling.patch import Patch
from ..symmetry import Symmetry

_UINT8_TO_FRACTION = np.arange(256, dtype=np.float32) / 255

_column_cache: WeakKeyDictionary[PairTable, dict[str, np.ndarray | list[Any]]] = WeakKeyDictionary()


def collect_metadata(
    sources: Sequence[PairTable],
    patches: Sequence[Patch],
    columns: Sequence[str],
    raw: bool,
    added_coverage: Sequence[np.ndarray | None] = (),
) -> dict[str, Any]:
    """Return a tensor or list with one value per patch for each metadata key.

    `raw` adds the keys of the encoding. `added_coverage` has what a transform added to each patch, if anything.
    """
    source_rows = [(pairs, patch.row) for pairs, patch in zip(sources, patches, strict=True)]
    integer_rows = [
        (patch.top, patch.left, *pairs.label_indices_by_row[patch.row])
        for pairs, patch in zip(sources, patches, strict=True)
    ]
    integer_columns = np.array(integer_rows).T.copy()
    metadata: dict[str, Any] = {
        "id": [pairs.ids[row] for pairs, row in source_rows],
        "focus": [patch.focus for patch in patches],
    }
    metadata.update(zip(("top", "left", *LABELS), integer_columns, strict=True))
    coverage = compute_coverage(sources, patches)
    for index, added_fractions in enumerate(added_coverage):
        if added_fractions is not None:
            coverage[:, index] = add_coverage(coverage[:, index], added_fractions)
    metadata.update(zip(COVERAGE_KEYS, coverage, strict=True))
    if raw:
        encodings = [pairs.encodings[row] for pairs, row in source_rows]
        metadata["black_level"] = np.array([encoding.black_level for encoding in encodings], np.float32)
        metadata["white_level"] = np.array([encoding.white_level for encoding in encodings], np.float32)
        metadata["reinhard"] = np.array([encoding.tone_map == "reinhard" for encoding in encodings])
    for name in columns:
        if name not in metadata:
            values = [load_column(pairs, name)[row] for pairs, row in source_rows]
            metadata[name] = np.stack(values) if isinstance(values[0], np.generic | np.ndarray) else values
    return {
        name: torch.from_numpy(value) if isinstance(value, np.ndarray) else value for name, value in metadata.items()
    }


def load_column(pairs: PairTable, name: str) -> Any:
    """Return a cached metadata column: an array if it is numeric with one shape, and otherwise a list."""
    columns = _column_cache.setdefault(pairs, {})
    if name not in columns:
        columns[name] = _convert_numeric_column(pairs.get_values(name))
    return columns[name]


def _convert_numeric_column(values: list[Any]) -> np.ndarray | list[Any]:
    """Convert numbers, or lists of numbers of one length, to an array with NaN for None. Return others unchanged."""
    non_null_values = [value for value in values if value is not None]
    shapes = {np.shape(value) for value in non_null_values if not isinstance(value, dict)}
    if len(shapes) != 1:
        return values
    dtype = np.array(non_null_values).dtype
    if dtype.kind not in "biuf":
        return values
    if dtype.kind != "f" and len(non_null_values) == len(values):
        return np.array(values)
    nan_value = np.full(shapes.pop(), np.nan)
    return np.array([nan_value if value is None else value for value in values], np.float32)


def read_maps(pairs: PairTable, patch: Patch, symmetry: Symmetry, outputs: Sequence[np.ndarray]) -> None:
    """Fill each (H, W) array of `outputs` with one of the patch's maps in 0..1, or with NaN if that map is missing.

    Each pixel gets the value of its map cell, which is consistent with `compute_coverage`.
    """
    maps = pairs.get_maps(patch.row)
    _, frame_height, frame_width = pairs.shapes[patch.row]
    map_height, map_width = maps[-1].shape
    row_indices = _compute_cell_indices(frame_height, map_height)[patch.top : patch.top + patch.height]
    column_indices = _compute_cell_indices(frame_width, map_width)[patch.left : patch.left + patch.width]
    window_slices = slice(row_indices[0], row_indices[-1] + 1), slice(column_indices[0], column_indices[-1] + 1)
    # From here on the indices are relative to the window. They are views of cached arrays, so `-=` is not an option.
    row_indices = row_indices - row_indices[0]
    column_indices = column_indices - column_indices[0]
    if symmetry.transpose:
        row_indices, column_indices = column_indices, row_indices
    if symmetry.vertical:
        row_indices = row_indices[::-1]
    if symmetry.horizontal:
        column_indices = column_indices[::-1]
    for map_cells, output in zip(maps, outputs, strict=True):
        if map_cells is None:
            output.fill(np.nan)
            continue
        window = map_cells[window_slices]
        if not np.count_nonzero(window):
            output.fill(0)
            continue
        fractions = _UINT8_TO_FRACTION.take(window.T if symmetry.transpose else window)
        upsampled_rows = fractions.take(column_indices, 1)
        upsampled_rows.take(row_indices, 0, output, "clip")  # The default mode would buffer the output.


@lru_cache(maxsize=64)
def _compute_cell_indices(pixel_count: int, cell_count: int) -> np.ndarray:
    """Return the index of the map cell that contains the center of each pixel along one axis."""
    return (2 * np.arange(pixel_count) + 1) * cell_count // (2 * pixel_count)
