"""Scoring of one prediction, and the protocols by which the published tables were scored."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Literal

import numpy as np

from ..errors import UdcsitError, validate_choice
from ..format.schema import compute_map_shape
from ..image.visualization import to_rgb
from ..io.pair_table import PairTable
from ..io.resources import allocate_pooled_array
from . import formulas
from .backend import NUMPY_BACKEND, Array, ArrayBackend
from .lpips import Lpips

Protocol = Literal["default", "discnet", "udc-unet", "uformer", "ecfnet", "srgan", "sfim", "alignformer"]
METRIC_NAMES = ("psnr", "ssim", "lpips")
"""The built-in metrics of full frames. LPIPS is computed only on request."""

_LUMA_WEIGHTS = np.array([65.481, 128.553, 24.966], np.float32) / 255
"""ITU-R BT.601, for a Y from 16 to 235."""
_REGION_THRESHOLDS = {"flare": 128, "glare": 128, "shimmer": 64, "streak": 64}
"""The minimum value of a map cell that is inside each region. A shimmer ray or a streak is thinner than a map cell."""
REGION_TITLES = {
    "psnr_in_flare": "Inside flare",
    "psnr_outside_flare": "Outside flare",
    "psnr_in_glare": "Inside glare",
    "psnr_outside_glare": "Outside glare",
    "psnr_in_shimmer": "Inside shimmer",
    "psnr_outside_shimmer": "Outside shimmer",
    "psnr_in_streak": "Inside streaks",
    "psnr_outside_streak": "Outside streaks",
}
"""The title of the table row for each region metric."""
REGION_METRICS = {title: metric for metric, title in REGION_TITLES.items()}


def _keep_frame(frame: Array, backend: ArrayBackend) -> Array:
    return frame


def _quantize_to_8_bits(frame: Array, backend: ArrayBackend, truncate: bool = False) -> Array:
    """Return `frame` quantized to multiples of 1/255."""
    round_levels = backend.namespace.floor if truncate else backend.namespace.round
    levels = frame * 255
    round_levels(levels, out=levels)
    levels /= 255
    return levels


def _truncate_to_8_bits(frame: Array, backend: ArrayBackend) -> Array:
    return _quantize_to_8_bits(frame, backend, truncate=True)


def _compute_luma(frame: Array, backend: ArrayBackend) -> Array:
    """Return the (1, H, W) luma. AlignFormer defines it for RGB; Bayer planes give R, the mean of the greens, and B."""
    rgb = _quantize_to_8_bits(to_rgb(frame, white_balance=(1, 1, 1), gamma=1), backend)
    return backend.sum_weighted_planes(rgb, _LUMA_WEIGHTS)[None] + 16 / 255


@dataclass(frozen=True)
class ScoringRules:
    """The definition of a protocol.

    Attributes:
        psnr_transform: Applied to the prediction and the GT before PSNR.
        ssim_transform: Applied to the prediction and the GT before SSIM.
        clamps_prediction: Whether the prediction is first clamped to 0..1.
        infers_data_range: Whether the data range is measured on the frames, instead of being 1. Such a range cancels
            any common factor, so dividing by 1024 or by 1023 gives the same scores.
        uses_mask: Whether a pair that has a `mask` is scored only where it is nonzero.
    """

    psnr_transform: Callable[[Array, ArrayBackend], Array] = _keep_frame
    ssim_transform: Callable[[Array, ArrayBackend], Array] = _keep_frame
    clamps_prediction: bool = True
    infers_data_range: bool = False
    uses_mask: bool = True


PROTOCOLS = {
    "default": ScoringRules(),
    "discnet": ScoringRules(_quantize_to_8_bits, _quantize_to_8_bits),
    "udc-unet": ScoringRules(_quantize_to_8_bits, _quantize_to_8_bits),
    "uformer": ScoringRules(psnr_transform=_quantize_to_8_bits),
    "ecfnet": ScoringRules(clamps_prediction=False, infers_data_range=True),
    "srgan": ScoringRules(clamps_prediction=False, infers_data_range=True),
    "sfim": ScoringRules(_truncate_to_8_bits, _truncate_to_8_bits),
    "alignformer": ScoringRules(_compute_luma, _compute_luma, uses_mask=False),
}


def get_scoring_rules(protocol: str) -> ScoringRules:
    """Return the rules of a protocol.

    Args:
        protocol: A key of `PROTOCOLS`.

    Returns:
        The rules to pass to `score_pair`.

    Raises:
        UdcsitError: If `protocol` is not known.
    """
    validate_choice("protocol", protocol, PROTOCOLS)
    return PROTOCOLS[protocol]


@dataclass(frozen=True)
class Reference:
    """The pair against which predictions are scored.

    Attributes:
        pairs: The table that contains the pair.
        row: The pair's index in `pairs`.
        stored_frames: The raw frames by column name, as they were built. None if those of `pairs` differ from them.
        backend: The backend of the normalized frames, and of the predictions.
    """

    pairs: PairTable
    row: int
    stored_frames: Mapping[str, np.ndarray] | None
    backend: ArrayBackend = NUMPY_BACKEND

    @property
    def id(self) -> str:
        """The pair's id."""
        return self.pairs.ids[self.row]

    @cached_property
    def gt(self) -> Array:
        """The GT frame in 0..1."""
        return self.read_normalized("gt")

    def read_raw_values(self, column: str) -> np.ndarray:
        """Return the raw values of the frame "lq" or "gt"."""
        return self.pairs.read_frame(column, self.row) if self.stored_frames is None else self.stored_frames[column]

    def read_normalized(self, column: str) -> Array:
        """Return a new copy of the frame "lq" or "gt", as float32 in 0..1."""
        frame = self.read_raw_values(column)
        return self.pairs.encodings[self.row].normalize(frame, allocate_pooled_array(frame.shape, np.float32))


def validate_has_gt(pairs: PairTable) -> None:
    """Validate that every pair has a GT.

    Args:
        pairs: The pairs to be scored.

    Raises:
        UdcsitError: If a pair has no GT.
    """
    if not pairs.has_column("gt"):
        raise UdcsitError("these pairs have no GT to score against; choose another split")


def validate_prediction(
    prediction: Array,
    gt: Array,
    prediction_name: str,
    scale_hint: str = "Divide it by its white level",
    backend: ArrayBackend = NUMPY_BACKEND,
) -> None:
    """Raise UdcsitError unless `prediction` is finite and has the shape and the scale of `gt`.

    The message starts with `prediction_name`. It ends with `scale_hint` if the values are too large.
    """
    if prediction.shape != gt.shape:
        raise UdcsitError(
            f"{prediction_name}: its shape is {tuple(prediction.shape)}, but the GT's is {tuple(gt.shape)}"
        )
    prediction_sample = prediction[:, ::4, ::4]
    gt_sample = gt[:, ::4, ::4]
    statistics = [prediction.min(), prediction.max(), abs(prediction_sample).mean(), abs(gt_sample).mean()]
    minimum, maximum, level, expected_level = backend.read_scalars(statistics)
    if not math.isfinite(maximum - minimum):
        raise UdcsitError(f"{prediction_name}: it contains NaN or infinite values")

    # No model's output is 30 times too bright or too dark, whereas a wrong scale is off by a factor of 255 or more.
    if maximum > 2 and level > min(30 * expected_level, 2):
        raise UdcsitError(
            f"{prediction_name}: wrong scale: its maximum is {maximum:g}, but it must be in 0..1. {scale_hint}"
        )
    if 0 < max(maximum, -minimum) < 1.5 / 255 and 30 * level < expected_level:
        raise UdcsitError(f"{prediction_name}: wrong scale: its maximum is only {maximum:g}, as if normalized twice")
    if minimum < -0.5:
        errors = [(prediction_sample + 1) / 2 - gt_sample, prediction_sample - gt_sample]
        rescaled_mse, mse = backend.read_scalars([(error * error).mean() for error in errors])
        if 10 * rescaled_mse < mse:
            raise UdcsitError(f"{prediction_name}: wrong scale: it appears to be in -1..1, but must be in 0..1")


def score_pair(
    reference: Reference,
    prediction: Array | None,
    rules: ScoringRules,
    prediction_name: str,
    lpips: Lpips | None = None,
) -> dict[str, float]:
    """Score one prediction against its pair's GT.

    Args:
        reference: The pair.
        prediction: A (C, H, W) float32 frame in 0..1 of the reference's backend, or None to score the pair's input.
        rules: The protocol's rules.
        prediction_name: The prediction's name in error messages.
        lpips: The LPIPS network on the reference's backend, or None to omit that metric. `rules` do not affect it.

    Returns:
        "psnr", "ssim", any "lpips", and the metrics of `REGION_TITLES` for which the pair has a map. An empty region
        scores NaN.

    Raises:
        UdcsitError: If the prediction has the wrong shape or scale or is not finite, or if the protocol infers the
            data range and the GT is constant.
    """
    backend = reference.backend
    gt = reference.gt
    if prediction is None:
        prediction = reference.read_normalized("lq")
    else:
        validate_prediction(prediction, gt, prediction_name, backend=backend)
        if rules.clamps_prediction:
            prediction = backend.namespace.clip(prediction, 0, 1, out=backend.allocate_like(gt))

    psnr_range = ssim_range = 1.0
    if rules.infers_data_range:
        psnr_range, prediction_range = backend.read_scalars([frame.max() - frame.min() for frame in (gt, prediction)])
        ssim_range = max(psnr_range, prediction_range)
        if psnr_range == 0:
            raise UdcsitError(f"pair {reference.id}: its GT is constant, so its data range is 0; use another protocol")

    transforms = {rules.psnr_transform, rules.ssim_transform}  # A set, so that a common transform runs once.
    frames = {transform: (transform(prediction, backend), transform(gt, backend)) for transform in transforms}
    mask = None
    if rules.uses_mask and reference.pairs.has_column("mask"):
        mask = backend.from_numpy(reference.pairs.read_frame("mask", reference.row)) != 0
    squared_errors = formulas.compute_squared_errors(*frames[rules.psnr_transform], backend)
    sums = _sum_errors_by_region(reference, squared_errors, mask)
    strip_sums, value_count = formulas.compute_ssim_sums(*frames[rules.ssim_transform], ssim_range, mask, backend)
    sums["ssim"] = [*strip_sums, value_count]

    totals = _read_scalar_lists(sums, backend)
    *strip_totals, value_count = totals.pop("ssim")
    psnrs = {
        metric: formulas.convert_mse_to_psnr(error_sum / pixel_count, psnr_range) if pixel_count else math.nan
        for metric, (error_sum, pixel_count) in totals.items()
    }
    scores = {"psnr": psnrs.pop("psnr"), "ssim": formulas.compute_mean_ssim(strip_totals, value_count)}
    if lpips is not None:
        scores["lpips"] = lpips.compute_distance(prediction, gt, reference.pairs.encodings[reference.row])
    return scores | psnrs


def _sum_errors_by_region(reference: Reference, squared_errors: Array, mask: Array | None) -> dict[str, list[Array]]:
    """Return the error sum and the pixel count for "psnr", and for each region metric that has a map."""
    pairs = reference.pairs
    backend = reference.backend
    xp = backend.namespace
    weights = xp.broadcast_to(xp.ones((), dtype=xp.float32, device=squared_errors.device), squared_errors.shape)
    if mask is not None:
        weights = weights * mask
        squared_errors = squared_errors * mask
    map_size = compute_map_shape(*pairs.get_column("gt")[reference.row].shape[1:])
    cell_sums = [_sum_map_cells(values, map_size, backend) for values in (squared_errors, weights)]

    sums = {"psnr": [values.sum() for values in cell_sums]}
    for region, threshold in _REGION_THRESHOLDS.items():
        if pairs.has_column(f"{region}_map"):
            is_inside = backend.from_numpy(pairs.get_column(f"{region}_map")[reference.row]) >= threshold
            for metric, selection in ((f"psnr_in_{region}", is_inside), (f"psnr_outside_{region}", ~is_inside)):
                sums[metric] = [backend.sum_selected(values, selection) for values in cell_sums]
    return sums


def _sum_map_cells(values: Array, map_size: tuple[int, int], backend: ArrayBackend) -> Array:
    """Return the sum of the (H, W) `values` within each map cell of a map of `map_size`."""
    height, width = values.shape
    map_height, map_width = map_size
    tops = np.ceil(np.arange(map_height) * height / map_height).astype(int)
    lefts = np.ceil(np.arange(map_width) * width / map_width).astype(int)
    return backend.sum_blocks(values, tops, lefts)


def _read_scalar_lists(scalars_by_name: Mapping[str, list[Array]], backend: ArrayBackend) -> dict[str, list[float]]:
    """Return the values of all lists of scalars, which are read in one transfer."""
    values = iter(backend.read_scalars(list(chain.from_iterable(scalars_by_name.values()))))
    return {name: list(islice(values, len(scalars))) for name, scalars in scalars_by_name.items()}
