"""The eight symmetries of a square, and the shifts that preserve a Bayer cell under them."""

from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from udcsit_datasets.image import bayer

_RED_PLANE = 1


class Symmetry(NamedTuple):
    """An optional transpose, followed by optional vertical and horizontal flips."""

    transpose: bool = False
    vertical: bool = False
    horizontal: bool = False

    def compose_with(self, second: "Symmetry") -> "Symmetry":
        """Return the symmetry that applies `self` and then `second`."""
        vertical, horizontal = self.vertical, self.horizontal
        if second.transpose:
            vertical, horizontal = horizontal, vertical
        return Symmetry(
            self.transpose != second.transpose, vertical != second.vertical, horizontal != second.horizontal
        )

    def invert(self) -> "Symmetry":
        """Return the symmetry that undoes `self`."""
        return Symmetry(True, self.horizontal, self.vertical) if self.transpose else self

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Return a transposed and flipped view of (..., H, W) `values`, without preserving a Bayer cell."""
        if self.transpose:
            values = values.swapaxes(-1, -2)
        row_step = -1 if self.vertical else 1
        column_step = -1 if self.horizontal else 1
        return values[..., ::row_step, ::column_step]


IDENTITY = Symmetry()
SYMMETRIES = tuple(Symmetry(*flags) for flags in product((False, True), repeat=3))


@cache
def compute_plane_sources(
    cell: bayer.BayerCell, symmetry: Symmetry, target_cell: bayer.BayerCell = ()
) -> list[tuple[int, int, int]]:
    """Return (plane, dy, dx) for each output plane: the transformed plane to read, and the offset to read it at.

    A flipped or transposed mosaic has a different Bayer cell. Reading it at an offset of up to one photosite per axis
    gives `target_cell`, which defaults to `cell`.
    """
    transformed_cell = symmetry.apply(np.reshape(cell, (2, 2)))
    transformed_offsets = bayer.get_plane_offsets(tuple(transformed_cell.ravel().tolist()))
    target_offsets = bayer.get_plane_offsets(target_cell or cell)
    shift_y = transformed_offsets[_RED_PLANE][0] ^ target_offsets[_RED_PLANE][0]
    shift_x = transformed_offsets[_RED_PLANE][1] ^ target_offsets[_RED_PLANE][1]
    plane_sources = []
    for y, x in target_offsets:
        dy, cell_y = divmod(y + shift_y, 2)
        dx, cell_x = divmod(x + shift_x, 2)
        plane_sources.append((int(transformed_cell[cell_y, cell_x]), dy, dx))
    return plane_sources
