"""The validation of black levels, white levels and plane order against a frame's values, and level conversion.

The `find_*_conflicts` functions test the defaults that are assumed for files that state no levels or plane order.
Each yields at most one message, which is a predicate such as "has its greens in ...", for the caller to add a subject.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, combinations

import numpy as np

from udcsit_datasets.format.encoding import Encoding
from udcsit_datasets.image.filters import bin_pixels, compute_bin_factor

from ..model import Frame, SourceFile

_MAX_OVERSHOOT = 1.25
"""As a multiple of the white level. Resampling and noise push floating-point values slightly above white."""
_MIN_RANGE_USAGE = 0.25
"""The fraction of an assumed white level that the maximum value must reach."""
_MAX_GREEN_DIFFERENCE = 0.02
"""Between the two green planes, as a fraction of their mean brightness."""
_MIN_COLOR_DIFFERENCE = 0.06
"""Between planes of different colors, as a fraction of their mean brightness."""
_MIN_BLACK_FRACTION = 0.015
_MAX_BLACK_FRACTION = 0.15
"""A sensor's black level is a power of two between these fractions of its white level."""
_LEVEL_TOLERANCE = 0.005
"""As a fraction of the white level. A camera's black level drifts this much from shot to shot."""


def validate_levels(source_file: SourceFile, frame: Frame) -> None:
    """Raise UdcsitError if the values of `frame` contradict its black level or its white level.

    Only a full-range white level is an upper bound, since many sensors saturate slightly below their maximum raw value.
    """
    pixels, encoding = frame
    white_level = encoding.white_level
    if max(encoding.black_level) >= white_level:
        raise source_file.make_error(
            f"its black level of {max(encoding.black_level):g} is not below its white level of {white_level:g}; "
            "correct --black-level or --white-level"
        )
    black_level = min(encoding.black_level)
    if black_level and pixels.max() < black_level:
        raise source_file.make_error(
            f"all its values are below the black level of {black_level:g}, so it would load as 0; "
            "pass the correct --black-level, or auto"
        )
    if not encoding.is_full_range:
        return
    max_value = float(pixels.max())
    if _is_above_white_level(max_value, encoding):
        raise source_file.make_error(f"it {_format_overflow(max_value, white_level)}")
    if pixels.dtype.kind != "f":
        return
    lower_bound = (1 - _MAX_OVERSHOOT) * white_level
    if pixels.min() < lower_bound:
        min_area_value = _downsample_planes(frame).min()  # noise pushes single pixels below the bound, but not areas
        if min_area_value < lower_bound:
            raise source_file.make_error(
                f"it has areas of {min_area_value:.3g}, far below black. If its range is -1..1, save (values + 1) / 2"
            )
    if white_level >= 255 and 0 < max_value < 1:
        raise source_file.make_error(
            f"it holds fractions in 0..1, but the white level is {white_level:g}; save all files in the same range"
        )


def has_unit_range(frames: Sequence[Frame]) -> bool:
    """Return whether the values of `frames` are normalized to 0..1, and are not all integers."""
    if not all(frame.pixels.max() <= _MAX_OVERSHOOT for frame in frames):
        return False
    return any((frame.pixels % 1).any() for frame in frames)


def find_white_level_conflicts(frames: Sequence[Frame], fallback_frames: Iterable[Frame]) -> Iterator[str]:
    """Yield a message if the maximum value is above the assumed white level, or far below it.

    `fallback_frames` is consumed only while the maximum value is too low.
    """
    encoding = frames[0].encoding
    white_level = encoding.white_level
    max_value = _compute_max_value(frames)
    for frame in chain(frames[:1], fallback_frames):
        max_value = max(max_value, float(frame.pixels.max()))
        if max_value >= _MIN_RANGE_USAGE * white_level:
            if _is_above_white_level(max_value, encoding):
                yield _format_overflow(max_value, white_level)
            return
    if max_value > _MAX_OVERSHOOT:
        fix = f"pass the sensor's, such as --white-level {_estimate_white_level(max_value)}"
    else:
        fix = "pass the sensor's as --white-level"
    yield (
        f"reaches only {max_value:g}, and the white level was assumed to be {white_level:g}; {fix}, "
        f"or --white-level {white_level:g} if the frames are that dark"
    )


def find_plane_order_conflicts(frames: Sequence[Frame]) -> Iterator[str]:
    """Yield a message if the green planes of `frames` are not the first and the last."""
    green_indices = find_misplaced_greens(frames)
    if green_indices:
        template = "".join("G" if index in green_indices else "{}" for index in range(4))
        yield (
            f"has its greens in planes {green_indices[0]} and {green_indices[1]}, not in the first and last; pass the "
            f"plane order, which is --planes {template.format('R', 'B')} or {template.format('B', 'R')}"
        )


def find_black_level_conflicts(frames: Sequence[Frame]) -> Iterator[str]:
    """Yield a message if `frames` appear to have a black level that is not subtracted.

    Shadows differ in color, so a minimum that all planes share comes from the sensor.
    """
    frame_minima = [_downsample_planes(frame).min(axis=(1, 2)) for frame in frames]
    plane_minima = np.min(frame_minima, axis=0)
    black_level = 2 ** round(math.log2(max(plane_minima.min(), 1)))
    max_value = _compute_max_value(frames)
    white_level = max(max_value, frames[0].encoding.white_level)
    is_typical = black_level > 1 and _MIN_BLACK_FRACTION < black_level / white_level < _MAX_BLACK_FRACTION
    has_signal = max_value > 2 * black_level
    tolerance = max(0.06 * black_level, 0.006 * white_level)
    is_shared_minimum = plane_minima.min() >= 0.95 * black_level and plane_minima.max() <= black_level + tolerance
    if is_typical and has_signal and is_shared_minimum:
        yield (
            f"has no area darker than about {black_level}; pass --black-level {black_level}, "
            "or 0 if the black level is already subtracted"
        )


def find_misplaced_greens(frames: Sequence[Frame]) -> tuple[int, int] | None:
    """Return the indices of the green planes if they are not 0 and 3. Only the two greens measure the same light."""
    differences = dict.fromkeys(combinations(range(4), 2), 0.0)
    for frame in frames:
        planes = _downsample_planes(frame)
        signal = planes - planes.min() + 1e-9
        for first, second in differences:
            absolute_difference = np.abs(signal[first] - signal[second]).sum()
            total_signal = (signal[first] + signal[second]).sum()
            differences[first, second] += 2 * absolute_difference / total_signal / len(frames)
    closest_indices = min(differences, key=lambda indices: differences[indices])
    min_difference = differences[closest_indices]
    if min_difference < _MAX_GREEN_DIFFERENCE and differences[0, 3] > max(_MIN_COLOR_DIFFERENCE, 4 * min_difference):
        return closest_indices
    return None


def _compute_max_value(frames: Sequence[Frame]) -> float:
    return max(float(frame.pixels.max()) for frame in frames)


def _is_above_white_level(value: float, encoding: Encoding) -> bool:
    """Return whether `value` exceeds a full-range white level. A white level of 1 allows some overshoot."""
    upper_bound = _MAX_OVERSHOOT if encoding.white_level == 1 else encoding.white_level
    return encoding.is_full_range and value > upper_bound


def _format_overflow(max_value: float, white_level: float) -> str:
    return (
        f"holds {max_value:g}, above the white level of {white_level:g}; pass the sensor's, "
        f"such as --white-level {_estimate_white_level(max_value)}"
    )


def _estimate_white_level(max_value: float) -> int:
    """Return the maximum raw value of the smallest even bit depth, 8 or more, that can represent `max_value`."""
    bit_depth = math.ceil(max_value).bit_length()
    return 2 ** max(8, bit_depth + bit_depth % 2) - 1


def _downsample_planes(frame: Frame) -> np.ndarray:
    """Bin the planes as float64, which removes noise and the fine detail in which the two greens differ."""
    shape = frame.pixels.shape
    min_factor = 4 if min(shape[1:]) >= 16 else 1
    factor = max(compute_bin_factor(shape, 128), min_factor)
    return np.stack([bin_pixels(plane, factor) for plane in frame.pixels]).astype(np.float64)


def unify_encodings(
    lq_file: SourceFile, gt: Frame, lq: Frame, stated_gt: Encoding | None, stated_lq: Encoding | None
) -> tuple[Frame, Frame]:
    """Return `gt` and `lq` with one encoding, since a row stores only one. Their normalized values are preserved.

    Args:
        lq_file: The input's source file, for error messages.
        gt: The GT, with the user's options applied.
        lq: The input, with the user's options applied.
        stated_gt: The GT's encoding without those options, if it is a raw file.
        stated_lq: The input's encoding without those options, if it is a raw file.

    Raises:
        UdcsitError: If the Bayer cells differ, if levels differ that were only assumed, or if an option overrides a
            level that differs between the two files.
    """
    gt_encoding = gt.encoding
    lq_encoding = lq.encoding
    has_stated_levels = False
    if stated_gt and stated_lq:
        gt_encoding = stated_gt
        lq_encoding = stated_lq
        has_stated_levels = True
    mismatch = f"it is {_format_encoding(lq_encoding)}, and its GT is {_format_encoding(gt_encoding)}"
    file_levels = np.array([_get_levels(gt_encoding), _get_levels(lq_encoding)])
    is_different = np.ptp(file_levels, axis=0) > _LEVEL_TOLERANCE * gt_encoding.white_level
    if gt.encoding.bayer_cell != lq.encoding.bayer_cell or (is_different.any() and not has_stated_levels):
        raise lq_file.make_error(f"{mismatch}; shoot and save both with the same camera settings")
    if not is_different.any():
        return gt, Frame(lq.pixels, gt.encoding)

    effective_levels = [_get_levels(gt.encoding), _get_levels(lq.encoding)]
    is_overridden = (file_levels != effective_levels).any(axis=0)
    if (is_different & is_overridden).any():
        raise lq_file.make_error(
            f"{mismatch}, so one level cannot describe both; pass --black-level auto --white-level auto "
            "to use each file's own"
        )
    # Mapping into the wider range keeps distinct values distinct.
    widest = max(gt.encoding, lq.encoding, key=lambda encoding: encoding.white_level - np.mean(encoding.black_level))
    common_encoding = replace(gt.encoding, black_level=widest.black_level, white_level=widest.white_level)
    return _convert_levels(gt, common_encoding), _convert_levels(lq, common_encoding)


def _convert_levels(frame: Frame, target: Encoding) -> Frame:
    """Map the values of `frame` linearly to the black and white levels of `target`, in the same dtype."""
    pixels, source = frame
    if _get_levels(source) == _get_levels(target):
        return Frame(pixels, target)
    source_black_level = np.array(source.black_level)[:, None, None]
    target_black_level = np.array(target.black_level)[:, None, None]
    gain = (target.white_level - target_black_level) / (source.white_level - source_black_level)
    values = (pixels - source_black_level) * gain + target_black_level
    if pixels.dtype.kind == "u":
        values = np.rint(values).clip(0, np.iinfo(pixels.dtype).max)
    if target.is_full_range:
        values = values.clip(max=target.white_level)
    return Frame(values.astype(pixels.dtype), target)


def _get_levels(encoding: Encoding) -> tuple[float, ...]:
    return *encoding.black_level, encoding.white_level


def _format_encoding(encoding: Encoding) -> str:
    return f"{encoding.to_row()['bayer_pattern']} black {encoding.black_level} white {encoding.white_level:g}"
