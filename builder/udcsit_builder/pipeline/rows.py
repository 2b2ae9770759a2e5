"""The row algorithm, which reads, aligns, crops and measures one pair, or copies a stored row."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.format.encoding import Encoding
from udcsit_datasets.format.schema import MAP_COLUMNS, compute_map_shape
from udcsit_datasets.image.visualization import apply_orientation
from udcsit_datasets.io.integrity import compute_pixel_hash

from ..alignment.api import align
from ..alignment.crop import crop_center, warp_gt_to_crop
from ..alignment.result import Alignment
from ..analysis import flare_maps
from ..sources.model import Frame, FrameReader, map_collecting_errors
from ..sources.readers.dispatch import read_with_stated_encoding
from ..sources.readers.levels import unify_encodings, validate_levels
from ..storage.previews import Jpegs, create_thumbnails, encode_previews
from ..storage.reader import compute_row_digest, read_row
from .jobs import BuildRowJob, CopyRowJob

_MEASUREMENT_COLUMNS = ("shift", "applied_shift", "rotation", "residual", "confidence", "doubt", "contrast")


@dataclass(frozen=True)
class BuiltRow:
    """A row that is built or copied, and not yet written.

    Attributes:
        values: The value of every column except the id and the labels.
        jpegs: The preview images.
        alignment_failure: The exclusion reason, if the pair failed alignment.
    """

    values: dict[str, Any]
    jpegs: Jpegs
    alignment_failure: str | None = None


@dataclass(frozen=True)
class _CroppedPair:
    """A pair's frames by column name, after alignment and cropping, with the values of its alignment columns."""

    frames: dict[str, np.ndarray]
    encoding: Encoding
    measurements: dict[str, Any]
    alignment_failure: str | None = None


def build_row(job: BuildRowJob) -> BuiltRow:
    """Build a row from the source files of `job`."""
    pair = _read_cropped_pair(job)
    thumbnails = create_thumbnails(pair.frames, pair.encoding)
    values = {
        **dict.fromkeys(_MEASUREMENT_COLUMNS),
        **pair.measurements,
        **_compute_map_columns(thumbnails, pair.frames["lq"].shape),
        **pair.encoding.to_row(),
        **pair.frames,
        "pixel_hash": compute_pixel_hash(pair.frames),
    }
    return BuiltRow(values, encode_previews(thumbnails, pair.encoding), pair.alignment_failure)


def copy_row(job: CopyRowJob, table: pa.Table) -> BuiltRow:
    """Copy the row of `job` from `table`, which is its shard. Maps of another version are recomputed."""
    values, encoding = read_row(table, job.index, job.directory / job.shard.path)
    thumbnails = create_thumbnails(values, encoding)
    if not job.has_current_maps:
        values |= _compute_map_columns(thumbnails, values["lq"].shape)
    return BuiltRow(values, encode_previews(thumbnails, encoding))


def compute_row_content_hash(job: BuildRowJob) -> str:
    """Return the content hash of the row that `job` would build, without computing its maps or previews."""
    pair = _read_cropped_pair(job)
    return compute_row_digest(pair.encoding.to_row() | {"pixel_hash": compute_pixel_hash(pair.frames)})


def measure_row_alignment(job: BuildRowJob) -> dict[str, Any]:
    """Return the alignment columns of the row that `job` would build. The result is empty if alignment fails."""
    pair = _read_cropped_pair(job)
    return {} if pair.alignment_failure else pair.measurements


def _compute_map_columns(thumbnails: dict[str, np.ndarray], frame_shape: tuple[int, ...]) -> dict[str, Any]:
    """Return the maps and the contrast. A pair without a GT has only a saturation map."""
    grid_shape = compute_map_shape(*frame_shape[1:])
    if "gt" not in thumbnails:
        return {
            **dict.fromkeys(MAP_COLUMNS),
            "saturated_map": flare_maps.compute_saturation_map(thumbnails["lq"], grid_shape),
        }
    analysis = flare_maps.analyze_flare(thumbnails["gt"], thumbnails["lq"], grid_shape)
    return {**analysis.maps, "contrast": round(analysis.contrast, 3)}


def _read_cropped_pair(job: BuildRowJob) -> _CroppedPair:
    """Read the source files of `job`, and align and crop their frames. The returned frames are contiguous."""
    source_pair = job.source_pair
    output_size = job.schema.shape[1:]
    # The readers are in the order input, GT, mask. The last two are optional.
    results = map_collecting_errors(lambda reader: _read_validated_frame(reader, job), source_pair.frame_readers)
    lq, stated_lq = results[0]
    if source_pair.gt:
        gt, stated_gt = results[1]
        gt, lq = unify_encodings(source_pair.lq.source_file, gt, lq, stated_gt=stated_gt, stated_lq=stated_lq)
        pair = _align_and_crop(job, gt, lq)
    else:
        pair = _CroppedPair({"lq": crop_center(lq.pixels, output_size)}, lq.encoding, measurements={})
    frames = dict(pair.frames)
    if source_pair.mask:
        mask, _ = results[-1]
        binary_mask = mask.pixels[0] > mask.encoding.white_level / 2
        frames["mask"] = crop_center(binary_mask.view(np.uint8), output_size)
    return replace(pair, frames={name: np.ascontiguousarray(frame) for name, frame in frames.items()})


def _read_validated_frame(reader: FrameReader, job: BuildRowJob) -> tuple[Frame, Encoding | None]:
    """Return the frame of `reader`, rotated if `job` requires it, and the encoding that a raw file states."""
    try:
        frame, stated_encoding = read_with_stated_encoding(reader)
        validate_levels(reader.source_file, frame)
    finally:
        reader.source_file.verify_unchanged()  # a concurrent write takes precedence over any read error that it caused
    if job.is_rotated:
        frame = _rotate_frame(frame)
    return frame, stated_encoding


def _rotate_frame(frame: Frame) -> Frame:
    """Rotate `frame` by 90°, and update its orientation and Bayer cell so that its upright view is unchanged."""
    pixels, encoding = frame
    corners = np.arange(4).reshape(2, 2)
    rotated_corners = np.rot90(corners)
    upright_corners = apply_orientation(corners, encoding.orientation)
    orientation = next(
        candidate
        for candidate in range(1, 9)
        if np.array_equal(apply_orientation(rotated_corners, candidate), upright_corners)
    )
    bayer_cell = tuple(encoding.bayer_cell[index] for index in rotated_corners.ravel()) if encoding.bayer_cell else ()
    rotated_pixels = np.ascontiguousarray(np.rot90(pixels, axes=(1, 2)))
    return Frame(rotated_pixels, replace(encoding, orientation=orientation, bayer_cell=bayer_cell))


def _align_and_crop(job: BuildRowJob, gt: Frame, lq: Frame) -> _CroppedPair:
    """Crop the GT at its center and the input at its shift, and warp the GT if the settings require it.

    A shift override moves the input's window, and does not affect the GT's warp. A pair with an override never
    fails alignment.
    """
    output_size = job.schema.shape[1:]
    encoding = gt.encoding
    is_automatic = job.requires_alignment and job.shift is None
    should_warp = job.requires_alignment and job.settings.warp != "none"
    alignment = _estimate_alignment(job, gt, lq, is_automatic=is_automatic, should_warp=should_warp)
    failure_reason = alignment.reason if is_automatic else None

    if job.shift:
        shift = job.shift
    elif is_automatic and job.applies_measured_shift and alignment.ok:
        shift = alignment.whole_shift
    else:
        shift = (0, 0)
    _validate_shift(job, shift, gt.pixels.shape[1:])
    frames = {"gt": crop_center(gt.pixels, output_size), "lq": crop_center(lq.pixels, output_size, shift)}
    residual = alignment.compute_residual(shift, output_size)

    if should_warp and alignment.ok:
        warped_gt = warp_gt_to_crop(
            gt.pixels, output_size, alignment, job.settings.warp, encoding.bayer_cell, encoding.white_level
        )
        if warped_gt is not None:
            frames["gt"] = warped_gt
            residual = align(warped_gt, frames["lq"], max_shift=max(output_size)).compute_residual((0, 0))
        elif is_automatic:
            # The manifest stores this text, so it is part of the revision id.
            failure_reason = f"a rotation of {alignment.rotation:.2f}° would take the crop outside the frame"
    return _CroppedPair(frames, encoding, _create_alignment_columns(alignment, shift, residual), failure_reason)


def _estimate_alignment(job: BuildRowJob, gt: Frame, lq: Frame, *, is_automatic: bool, should_warp: bool) -> Alignment:
    """Align the frames with the settings of `job` if the result is applied, and otherwise with no shift limit.

    The unlimited search is also the fallback for a pair that has a shift override and fails the limited one.
    """
    if is_automatic or should_warp:
        settings = job.settings
        alignment = align(
            gt.pixels,
            lq.pixels,
            max_shift=settings.max_shift,
            method="paper" if settings.align == "paper" else "dft",
            thorough=should_warp,
            weights=settings.weights,
            crop=job.schema.shape[1:],
            max_rotation=settings.max_rotation,
            white_level=gt.encoding.white_level,
        )
        if is_automatic or alignment.ok:
            return alignment
    return align(gt.pixels, lq.pixels, max_shift=max(gt.pixels.shape), thorough=should_warp)


def _validate_shift(job: BuildRowJob, shift: tuple[int, int], source_size: tuple[int, ...]) -> None:
    """Raise UdcsitError if `shift` moves the input's window outside a frame of `source_size`."""
    for offset, source_length, output_length in zip(shift, source_size, job.schema.shape[1:], strict=True):
        if abs(offset) > (source_length - output_length) // 2:
            raise UdcsitError(
                f"{job.input_name}: the shift override {shift} moves the crop outside the frame; pass a smaller --crop"
            )


def _create_alignment_columns(alignment: Alignment, applied_shift: tuple[int, int], residual: float) -> dict[str, Any]:
    """Return the alignment columns, rounded to their significant digits. A failed alignment omits its estimates."""
    columns: dict[str, Any] = {
        "confidence": round(alignment.confidence, 3),
        "doubt": alignment.reason or alignment.doubt,
        "applied_shift": list(applied_shift),
    }
    if alignment.ok:
        # Adding 0.0 converts -0.0 to 0.0.
        columns["shift"] = [round(offset, 2) + 0.0 for offset in alignment.shift]
        columns["rotation"] = round(alignment.rotation, 3) + 0.0
        columns["residual"] = round(residual, 2)
    return columns
