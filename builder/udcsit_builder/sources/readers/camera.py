"""Camera raw files, decoded by LibRaw. Only the raw values and the tags that are needed to render them are kept."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from udcsit_datasets.format.encoding import Encoding
from udcsit_datasets.image import bayer

from ..model import Frame, FrameHeader, SourceFile, validate_frame_shape
from .dng import has_float_samples, read_dng_data
from .levels import find_misplaced_greens
from .npy import convert_planes

RAW_SUFFIXES = (
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".fff", ".gpr", ".iiq", ".kdc", ".mef"),
    *(".mos", ".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".rwl", ".sr2", ".srf", ".srw"),
    ".x3f",
)
_EXIF_ORIENTATIONS = (1, 2, 4, 3, 5, 8, 6, 7)
"""Indexed by LibRaw's `flip`."""
_XYZ_FROM_SRGB = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])

_NON_BAYER_PERIODS = (3, 4)
"""In packed pixels. Filters of 2×2 and 4×4 sensor pixels repeat every 4; those of 3×3, and X-Trans, every 3."""
_MAX_BLOCKS_PER_AXIS = 64
_MIN_BLOCK_COUNT = 16
_MIN_RELATIVE_AMPLITUDE = 0.03
_MIN_Z_SCORE = 6
_MIN_MEAN_SIGNAL = 0.02
"""As a fraction of the range. Below it, black-level errors dominate the differences between planes."""


@dataclass(frozen=True)
class CameraRawReader:
    """A reader for a camera raw file with a Bayer mosaic."""

    source_file: SourceFile

    def read_header(self) -> FrameHeader:
        """Return the shape and dtype of the four planes, without decoding any pixels."""
        with self._open_raw() as raw:
            shape = (4, raw.sizes.height // 2, raw.sizes.width // 2)
        return FrameHeader(
            validate_frame_shape(self.source_file, shape),
            "float32" if has_float_samples(self.source_file) else "uint16",
        )

    def read_frame(self) -> Frame:
        """Decode the visible area into the planes G, R, B, G, and validate them against the file's CFA pattern."""
        with self._open_raw() as raw:
            raw.unpack()
            frame = self._extract_frame(raw)
        _validate_mosaic(self.source_file, frame)
        return frame

    @contextmanager
    def _open_raw(self) -> Iterator[Any]:
        """Open the file with rawpy, and convert any LibRaw error to a UdcsitError."""
        import rawpy

        try:
            with rawpy.RawPy() as raw:
                raw.open_file(str(self.source_file.path))
                yield raw
        except (rawpy.LibRawError, rawpy.NotSupportedError) as error:
            cause = error.args[0].decode() if isinstance(error.args[0], bytes) else error
            raise self.source_file.make_error(f"LibRaw cannot decode it ({cause}); convert it to a Bayer DNG") from None

    def _extract_frame(self, raw: Any) -> Frame:
        """Pack the mosaic of the unpacked `raw` into planes, and read their encoding."""
        color_indices = self._get_color_indices(raw)
        bayer_cell = bayer.SENSOR_CELLS["".join("RGBG"[index] for index in color_indices)]
        dng_data = read_dng_data(self.source_file)
        if dng_data.float_mosaic is None:
            planes = bayer.pack(raw.raw_image_visible, bayer_cell)
            white_level = _get_white_level(raw)
        else:
            sizes = raw.sizes
            visible_area = dng_data.float_mosaic[sizes.top_margin :, sizes.left_margin :][: sizes.height, : sizes.width]
            planes = convert_planes(self.source_file, bayer.pack(visible_area, bayer_cell), "float32")
            white_level = dng_data.float_white_level
        black_levels = dng_data.black_levels
        if not black_levels:
            black_levels = tuple(float(raw.black_level_per_channel[index]) for index in color_indices)
        encoding = Encoding(
            black_level=tuple(black_levels[bayer_cell.index(plane)] for plane in range(4)),
            white_level=white_level,
            white_balance=_get_white_balance(raw),
            bayer_cell=bayer_cell,
            orientation=_EXIF_ORIENTATIONS[raw.sizes.flip],
            colour_matrix=_get_color_matrix(raw),
        )
        return Frame(planes, encoding)

    def _get_color_indices(self, raw: Any) -> list[int]:
        """Return LibRaw's color index at each position of the visible area's first Bayer cell.

        Raises:
            UdcsitError: If the file has no Bayer mosaic.
        """
        color_names = raw.color_desc.decode()
        if raw.raw_type.name != "Flat":
            cause = "it is LinearRaw, which is already demosaiced"
        elif color_names != "RGBG":
            cause = f"its color filters are {color_names}"
        elif raw.raw_pattern.shape != (2, 2):
            height, width = raw.raw_pattern.shape
            cause = f"its CFA pattern is {height}×{width}, as on X-Trans or monochrome sensors"
        else:
            # `raw_pattern` starts in the margin, so an odd margin shifts it.
            shift = (-raw.sizes.top_margin, -raw.sizes.left_margin)
            color_indices = np.roll(raw.raw_pattern, shift, axis=(0, 1)).ravel().tolist()
            pattern = "".join(color_names[index] for index in color_indices)
            if pattern in bayer.SENSOR_CELLS:
                return color_indices
            cause = f"its CFA pattern is {pattern}"
        raise self.source_file.make_error(f"it has no Bayer mosaic: {cause}")


def _get_white_level(raw: Any) -> float:
    """Return the lowest level at which a channel clips. LibRaw's `white_level` is often just the maximum raw value."""
    black_level = max(raw.black_level_per_channel)
    clip_levels = [level for level in raw.camera_white_level_per_channel or () if level > black_level]
    return float(min([raw.white_level, *clip_levels]))


def _get_white_balance(raw: Any) -> tuple[float, ...]:
    """Return the R, G and B gains relative to green: the as-shot gains, or else the daylight gains, or else 1."""
    for gains in (raw.camera_whitebalance[:3], raw.daylight_whitebalance[:3]):
        if min(gains) > 0:
            return tuple(round(gain / gains[1], 4) for gain in gains)
    return (1.0, 1.0, 1.0)


def _get_color_matrix(raw: Any) -> tuple[float, ...]:
    """Return the flattened camera-to-sRGB matrix: the file's, or else LibRaw's for the camera model, or else ()."""
    matrix = raw.color_matrix[:, :3]
    if not matrix.any():
        camera_from_srgb = raw.rgb_xyz_matrix[:3] @ _XYZ_FROM_SRGB
        row_sums = camera_from_srgb.sum(axis=1, keepdims=True)
        if row_sums.all():
            matrix = np.linalg.pinv(camera_from_srgb / row_sums)
    if not matrix.any():
        return ()
    return tuple(round(float(value), 4) for value in matrix.ravel())


def _validate_mosaic(source_file: SourceFile, frame: Frame) -> None:
    """Raise UdcsitError unless each plane of `frame` holds one color, and the greens are the first and the last."""
    pixels, encoding = frame
    planes_and_levels = list(zip(pixels, encoding.black_level, strict=True))
    for period in _NON_BAYER_PERIODS:
        if all(_has_periodic_pattern(plane, black_level, period) for plane, black_level in planes_and_levels):
            raise source_file.make_error(
                "its samples contradict its 2×2 CFA pattern: every plane mixes colors, as on a Quad Bayer sensor; "
                "shoot in the camera's binned mode, or remosaic it to Bayer"
            )
    mean_signal = encoding.normalize(pixels[:, ::8, ::8]).mean()
    green_indices = find_misplaced_greens([frame]) if mean_signal > _MIN_MEAN_SIGNAL else None
    if green_indices:
        raise source_file.make_error(
            f"its samples contradict its CFA pattern: planes {green_indices[0]} and {green_indices[1]} match as "
            "greens do, and the stated greens differ; correct its CFAPattern tag"
        )


def _has_periodic_pattern(plane: np.ndarray, black_level: float, period: int) -> bool:
    """Return whether one two-dimensional pattern repeats in the plane's blocks of `period` × `period` pixels."""
    row_count, column_count = (length // period for length in plane.shape)
    if row_count * column_count < _MIN_BLOCK_COUNT:
        return False
    grid = plane[: row_count * period, : column_count * period].reshape(row_count, period, column_count, period)
    row_step = max(1, row_count // _MAX_BLOCKS_PER_AXIS)
    column_step = max(1, column_count // _MAX_BLOCKS_PER_AXIS)
    sampled_grid = grid[::row_step, :, ::column_step]
    blocks = sampled_grid.swapaxes(1, 2).reshape(-1, period, period).astype(np.float64)
    signal = blocks.mean() - black_level
    # Subtracting each block's row and column means removes gradients and stripes.
    blocks -= blocks.mean(axis=1, keepdims=True)
    blocks -= blocks.mean(axis=2, keepdims=True)
    mean_block = blocks.mean(axis=0)
    amplitude = np.sqrt(np.square(mean_block).mean())
    standard_error = np.sqrt(blocks.var(axis=0).mean() / len(blocks))
    return bool(signal > 0 and amplitude > max(_MIN_RELATIVE_AMPLITUDE * signal, _MIN_Z_SCORE * standard_error))
