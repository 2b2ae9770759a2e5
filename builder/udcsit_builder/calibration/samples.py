"""The pairs that a display is fitted to, reduced to thumbnails of linear RGB light."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from udcsit_datasets.format.encoding import Encoding
from udcsit_datasets.image.bayer import convert_planes_to_rgb
from udcsit_datasets.image.lamps import Lamps, bin_channels, compute_clipping_mask, find_lamps

_INPUT_CLIPPING_THRESHOLD = 0.985
"""An input value counts as clipped from this fraction of its clipping level."""
_MIN_CLIPPED_FRAME_COUNT = 2


class RawPair(NamedTuple):
    """The (C, H, W) raw values of an aligned pair."""

    gt: np.ndarray
    lq: np.ndarray
    encoding: Encoding

    @property
    def is_hdr(self) -> bool:
        """Whether the frames hold the lamps' true intensity."""
        return self.encoding.tone_map != "none"

    def to_linear_rgb(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the (3, H, W) linear light of the GT and of the input."""
        gt = convert_planes_to_rgb(self.encoding.to_linear(self.gt))
        lq = convert_planes_to_rgb(self.encoding.to_linear(self.lq))
        return gt, lq

    def get_white_levels(self) -> np.ndarray:
        """Return the linear value of the white level for each color."""
        return np.full(3, self.encoding.white_level if self.is_hdr else 1, np.float32)


type PairReader = Callable[[], RawPair]
"""A function that reads one pair. Full frames are read again when they are needed, so that few are in memory."""


@dataclass(frozen=True)
class Thumbnails:
    """A pair, binned as its `lamps` are.

    Attributes:
        gt: The (3, h, w) light of the GT.
        lq: The (3, h, w) light of the input.
        is_input_clipped: The (3, h, w) mask of the values of `lq` that are only lower bounds.
        lamps: The GT's clipped light sources.
    """

    gt: np.ndarray
    lq: np.ndarray
    is_input_clipped: np.ndarray
    lamps: Lamps


def measure_color_maxima(pair: RawPair) -> np.ndarray:
    """Return the (3,) highest linear value of each color in a pair's GT."""
    plane_maxima = pair.encoding.to_linear(pair.gt.max(axis=(1, 2), keepdims=True))
    return convert_planes_to_rgb(plane_maxima).ravel()


def find_clip_levels(color_maxima: Iterable[np.ndarray], white_levels: np.ndarray) -> np.ndarray:
    """Return the (3,) levels at which frames are clipped, from each frame's `color_maxima`.

    That is the white level, unless green reaches it while several frames share a lower maximum in red or blue. Frames
    that were clipped after white balancing have such maxima.
    """
    maxima = np.array(list(color_maxima))
    highest_values = maxima.max(axis=0)
    is_shared = (maxima == highest_values).sum(axis=0) >= _MIN_CLIPPED_FRAME_COUNT
    return np.where(is_shared & (highest_values[1] >= white_levels[1]), highest_values, white_levels)


def detect_input_clipping(lq: np.ndarray, clip_levels: np.ndarray) -> np.ndarray:
    """Return the mask of the clipped values in (3, H, W) light."""
    return lq >= _INPUT_CLIPPING_THRESHOLD * clip_levels[:, None, None]


def create_thumbnails(pair: RawPair, clip_levels: np.ndarray) -> Thumbnails:
    """Bin a pair, and find its lamps."""
    gt, lq = pair.to_linear_rgb()
    lamps = find_lamps(gt, clip_levels, compute_clipping_mask(gt, clip_levels))
    is_clipped = detect_input_clipping(lq, clip_levels)
    clipped_fractions = bin_channels(is_clipped.astype(np.float32), lamps.bin_factor)
    return Thumbnails(
        bin_channels(gt, lamps.bin_factor), bin_channels(lq, lamps.bin_factor), clipped_fractions > 0, lamps
    )
