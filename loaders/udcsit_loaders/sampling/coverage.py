"""The coverage of patches by flare maps, and the locations at which a patch has sufficient coverage."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from udcsit_datasets.format.schema import MAP_COLUMNS
from udcsit_datasets.io.pair_table import PairTable

from .patch import Patch

COVERAGE_KEYS = tuple(name.replace("_map", "_cover") for name in MAP_COLUMNS)
"""The batch key for the coverage by each of `MAP_COLUMNS`."""
ADDED_COVERAGE_KEY = "added_coverage"
"""A transform that adds flare to a sample sets this key to the arguments of `add_coverage`, one for each map."""
TARGET_COVERAGE = {"flare": 0.15, "glare": 0.15, "shimmer": 0.08, "streak": 0.03}
"""For each focus, the coverage that is sufficient for a patch of any size."""
_REFERENCE_SIDE_FRACTION = 1 / 7
"""The side of a reference patch relative to the frame's longer side, which is 256 px for UDC-SIT.

A larger patch needs no greater area of flare than the reference patch.
"""


def compute_coverage(sources: Sequence[PairTable], patches: Sequence[Patch]) -> np.ndarray:
    """Return the mean of each map over each patch, as a (maps, patches) array with NaN for a missing map.

    Each map cell is weighted by its overlap with the patch. `patches[i]` is located in `sources[i]`.
    """
    maps_by_patch = [pairs.get_maps(patch.row) for pairs, patch in zip(sources, patches, strict=True)]
    geometry = np.array(
        [
            (patch.top, patch.left, patch.height, patch.width, *pairs.shapes[patch.row][1:], *maps[-1].shape)
            for pairs, patch, maps in zip(sources, patches, maps_by_patch, strict=True)
        ]
    )
    # Each of these has one (y, x) row per patch.
    patch_offset, patch_size, frame_size, map_size = geometry.reshape(-1, 4, 2).transpose(1, 0, 2)
    start = patch_offset * map_size / frame_size
    stop = (patch_offset + patch_size) * map_size / frame_size

    # One window size, in map cells, for all patches lets NumPy process the batch in one operation.
    max_extent = (stop - np.floor(start)).max(axis=0)
    window_size = np.ceil(max_extent).astype(int)
    if (window_size > map_size).any():
        return np.hstack([compute_coverage([pairs], [patch]) for pairs, patch in zip(sources, patches, strict=True)])
    window_offset = np.minimum(start.astype(int), map_size - window_size)
    height, width = window_size.tolist()
    missing_window = np.full((height, width), np.nan, np.float32)
    windows = []
    for maps, (top, left) in zip(maps_by_patch, window_offset.tolist(), strict=True):
        window_slices = slice(top, top + height), slice(left, left + width)
        windows += [missing_window if map_cells is None else map_cells[window_slices] for map_cells in maps]
    cell_values = np.concatenate(windows).astype(np.float32)
    cell_values = cell_values.reshape(len(patches), len(MAP_COLUMNS), -1)

    cell_edges = window_offset[..., None] + np.arange(max(height, width) + 1)
    cell_edges = np.maximum(cell_edges, start[..., None])
    cell_edges = np.minimum(cell_edges, stop[..., None])
    overlap_fractions = np.diff(cell_edges) / (stop - start)[..., None]
    row_fractions = overlap_fractions[:, 0, :height, None]
    column_fractions = overlap_fractions[:, 1, None, :width]
    cell_weights = (row_fractions * column_fractions / 255).astype(np.float32)
    coverage = cell_values @ cell_weights.reshape(len(patches), -1, 1)
    return coverage[..., 0].T.copy()


def add_coverage[Array: Any](coverage: Array, added_fractions: Array) -> Array:
    """Return `coverage` after `added_fractions` of the uncovered area have become covered."""
    return coverage + added_fractions * (1 - coverage)


def find_covered_locations(
    map_cells: np.ndarray | None, focus: str, frame_size: tuple[int, int], patch_size: tuple[int, int]
) -> np.ndarray:
    """Return the (y, x) of each map cell that is the top left of a sufficiently covered patch, in row-major order.

    The threshold is half of the frame's highest coverage, clipped to the range from the reference patch's area of
    flare to `TARGET_COVERAGE`.
    """
    import cv2

    if map_cells is None or not map_cells.any():
        return np.empty((0, 2), np.uint8)
    height, width = (
        max(1, round(cell_count * patch_length / frame_length))
        for cell_count, patch_length, frame_length in zip(map_cells.shape, patch_size, frame_size, strict=True)
    )
    integral = cv2.integral(map_cells)
    window_sums = (
        integral[height:, width:]
        - integral[:-height, width:]
        - integral[height:, :-width]
        + integral[:-height, :-width]
    )
    reference_area = (_REFERENCE_SIDE_FRACTION * max(frame_size)) ** 2
    max_threshold = TARGET_COVERAGE[focus] * 255 * height * width
    min_threshold = max_threshold * min(1, reference_area / (patch_size[0] * patch_size[1]))
    threshold = np.clip(window_sums.max() / 2, min_threshold, max_threshold)
    return np.argwhere(window_sums >= threshold).astype(np.uint8)
