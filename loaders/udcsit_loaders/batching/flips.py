"""The fast path for transforms that only flip and transpose, which are applied to raw values during the read."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import cv2
import numpy as np
import xxhash
from torchvision.transforms import v2

from udcsit_datasets.image.bayer import BayerCell
from udcsit_datasets.io.pair_table import PairTable

from ..sampling.patch import Patch
from ..symmetry import IDENTITY, Symmetry, compute_plane_sources
from ..transforms import RandomDihedral

type _Step = tuple[Symmetry, float]
"""A symmetry, and the probability that it is applied."""

_TRANSPOSE = Symmetry(transpose=True)
_VERTICAL_FLIP = Symmetry(vertical=True)
_HORIZONTAL_FLIP = Symmetry(horizontal=True)
_MAX_STEPS = 8
"""The number of 16-bit random values in one 128-bit digest."""

_compose_symmetries = cache(Symmetry.compose_with)


@dataclass(frozen=True)
class SymmetrySampler:
    """The equivalent of a transform that consists only of random flips and transposes."""

    steps: Sequence[_Step] = ()

    @classmethod
    def from_transform(cls, transform: Any) -> "SymmetrySampler | None":
        """Return the equivalent of `transform`, or None if it does anything else or has too many steps."""
        steps = [] if transform is None else _extract_steps(transform)
        if steps is None or len(steps) > _MAX_STEPS:
            return None
        return cls(steps)

    def sample_symmetry(self, patch: Patch) -> Symmetry:
        """Return the symmetry that `patch.seed` determines. A non-square patch is never transposed."""
        symmetry = IDENTITY
        if self.steps:
            random_values = struct.unpack("<8H", xxhash.xxh3_128_digest(b"", patch.seed))
            for (step, probability), random_value in zip(self.steps, random_values, strict=False):
                if random_value < probability * 2**16 and (not step.transpose or patch.height == patch.width):
                    symmetry = _compose_symmetries(symmetry, step)
        return symmetry


def _extract_steps(transform: Any) -> list[_Step] | None:
    """Return the steps of `transform`, or None if it is of any other class. A subclass may do anything."""
    transform_class = type(transform)
    if transform_class is v2.Compose:
        steps = []
        for child in transform.transforms:
            child_steps = _extract_steps(child)
            if child_steps is None:
                return None
            steps += child_steps
        return steps
    if transform_class is v2.RandomHorizontalFlip:
        return [(_HORIZONTAL_FLIP, transform.p)]
    if transform_class is v2.RandomVerticalFlip:
        return [(_VERTICAL_FLIP, transform.p)]
    if transform_class is RandomDihedral:
        return [(_TRANSPOSE, 0.5), (_VERTICAL_FLIP, 0.5), (_HORIZONTAL_FLIP, 0.5)]
    if transform_class is v2.Identity:
        return []
    return None


def read_patches(
    column: str, sources: Sequence[PairTable], patches: Sequence[Patch], symmetries: Sequence[Symmetry], out: np.ndarray
) -> None:
    """Fill the contiguous (N, C, H, W) array `out` with the raw values of `column`, each patch under its symmetry."""
    if symmetries.count(IDENTITY) == len(out):
        _stack_windows(
            [pairs.read_window(column, *patch[:5]) for pairs, patch in zip(sources, patches, strict=True)], out
        )
        return
    for pairs, patch, symmetry, planes in zip(sources, patches, symmetries, out, strict=True):
        _read_patch(pairs, column, patch, symmetry, planes)


def _stack_windows(windows: list[np.ndarray], out: np.ndarray) -> None:
    """Stack `windows` into `out`, like `np.stack`."""
    row_dtype = _get_row_dtype(out.shape[-1] * out.itemsize)
    rows = [window.astype(out.dtype, copy=False).view(row_dtype) for window in windows]
    np.concatenate(rows, out=out.reshape(-1, *out.shape[2:]).view(row_dtype))


@cache
def _get_row_dtype(row_bytes: int) -> np.dtype:
    """Return a dtype whose element is one pixel row. Short rows are copied faster so, as more memory loads overlap."""
    return np.dtype((np.void, row_bytes))


def _read_patch(pairs: PairTable, column: str, patch: Patch, symmetry: Symmetry, out: np.ndarray) -> None:
    """Fill the (C, H, W) array `out` with one patch under `symmetry`, preserving its Bayer cell."""
    row_dtype = _get_row_dtype(patch.width * out.itemsize)
    if symmetry == IDENTITY:
        window = pairs.read_window(column, *patch[:5]).astype(out.dtype, copy=False)
        out.view(row_dtype)[...] = window.view(row_dtype)
        return
    copies, reverses_columns = _plan_copies(pairs.encodings[patch.row].bayer_cell, symmetry, patch.height, patch.width)
    padded_window = pairs.read_window_with_margin(column, *patch[:5]).astype(out.dtype, copy=False)
    # NumPy reverses rows at full speed. OpenCV reverses columns and transposes, and the last step writes to `out`.
    planes = np.empty_like(out) if symmetry.transpose else out
    plane_rows = planes.view(row_dtype)
    for target_index, source_index in copies:
        plane_rows[target_index] = padded_window[source_index].view(row_dtype)
    if reverses_columns:
        rows = planes.reshape(-1, patch.width)
        cv2.flip(rows, 1, rows)
    if symmetry.transpose:
        for plane in range(len(out)):
            cv2.transpose(planes[plane], out[plane])


@cache
def _plan_copies(cell: BayerCell, symmetry: Symmetry, height: int, width: int) -> tuple[list[tuple[Any, Any]], bool]:
    """Plan how to apply `symmetry` to a window with a one-pixel margin, up to the final transpose.

    Returns:
        The (output index, window index) of each copy, which also reverses the rows if necessary, and whether the
        columns must then be reversed.
    """
    # The transpose is applied last here and first in `Symmetry`, so it swaps the axes of the flips and the offsets.
    reverses_rows, reverses_columns = symmetry.vertical, symmetry.horizontal
    if symmetry.transpose:
        reverses_rows, reverses_columns = reverses_columns, reverses_rows
    # Without a Bayer cell, one copy includes all channels.
    plane_sources: list[Any] = compute_plane_sources(cell, symmetry) if cell else [(slice(None), 0, 0)]
    copies = []
    for plane, (source_plane, dy, dx) in enumerate(plane_sources):
        if symmetry.transpose:
            dy, dx = dx, dy
        top = 1 - dy if reverses_rows else 1 + dy
        left = 1 - dx if reverses_columns else 1 + dx
        rows = slice(top, top + height)
        if reverses_rows:
            rows = slice(top + height - 1, top - 1 if top > 0 else None, -1)
        target_plane = plane if cell else slice(None)
        copies.append((target_plane, (source_plane, rows, slice(left, left + width))))
    return copies, reverses_columns
