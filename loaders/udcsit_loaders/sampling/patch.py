"""The location of a patch, and the locations of a regular grid of patches."""

from typing import NamedTuple

UNIFORM = "uniform"
"""The focus of a patch that is sampled without regard to flare."""


class Patch(NamedTuple):
    """The location of a patch, which a sampler yields and a `PatchDataset` reads.

    Attributes:
        row: The index of the pair in the dataset.
        top: The offset from the top of the stored frame, in pixels.
        left: The offset from the left of the stored frame, in pixels.
        height: The height in pixels.
        width: The width in pixels.
        seed: The seed of the patch's augmentation.
        focus: The flare type that the patch was sampled for, or "uniform".
    """

    # The first five fields are in the parameter order of `PairTable.read_window`, which receives `*patch[:5]`.
    row: int
    top: int
    left: int
    height: int
    width: int
    seed: int = 0
    focus: str = UNIFORM


def compute_grid_offsets(frame_length: int, patch_length: int, stride: int) -> list[int]:
    """Return the offsets of a grid's patches along one axis. The last patch is shifted to end at the border."""
    last_offset = frame_length - patch_length
    return [*range(0, last_offset, stride), last_offset]
