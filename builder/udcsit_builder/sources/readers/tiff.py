"""Frames in TIFF files, read with tifffile."""

import io
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.format.encoding import Encoding
from udcsit_datasets.image.visualization import apply_orientation

from ..model import Frame, FrameHeader, SourceFile, validate_frame_shape
from .npy import CHANNEL_COUNTS, convert_planes, find_channel_axis

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_DECODE_ERRORS = (ValueError, RuntimeError, LookupError, TypeError, ArithmeticError, OSError, struct.error)
"""tifffile does not validate tags, so a corrupt tag can raise any of these when it is first used."""
_JPEG_COMPRESSIONS = (6, 7)
_PLANAR_CONFIG_CONTIGUOUS = 1
_EXTRA_SAMPLE_UNSPECIFIED = 0


def is_tiff(source_file: SourceFile) -> bool:
    """Return whether the file starts with a TIFF or BigTIFF signature, regardless of its suffix."""
    with source_file.path.open("rb") as file:
        return file.read(4) in _SIGNATURES


@contextmanager
def open_tiff(source_file: SourceFile, path_or_stream: Path | io.BytesIO) -> Iterator[Any]:
    """Open `path_or_stream` with tifffile, and convert any decoding error to a UdcsitError about `source_file`."""
    import tifffile

    try:
        # OME metadata may refer to other files, which the source hash would not cover.
        with tifffile.TiffFile(path_or_stream, is_ome=False) as tiff:
            yield tiff
    except UdcsitError:
        raise
    except _DECODE_ERRORS as error:
        raise source_file.make_error(f"cannot be decoded as a TIFF ({error}); copy or save it again") from None


@dataclass(frozen=True)
class TiffReader:
    """A reader for a TIFF whose channels are samples or pages.

    Attributes:
        source_file: The file.
        linear: Whether unsigned samples are proportional to light. Float samples and Bayer planes always are.
        array_dtype: The stored dtype for samples that are read as a `.npy` array's: float, signed, or over 16 bits.
    """

    source_file: SourceFile
    linear: bool
    array_dtype: str

    def read_header(self) -> FrameHeader:
        """Return the stored shape and dtype, without decoding any pixels."""
        with open_tiff(self.source_file, self.source_file.path) as tiff:
            layout = _TiffLayout(self.source_file, tiff)
            channel_count, height, width = layout.frame_shape
            is_transposed = layout.orientation > 4 and channel_count != 4
            shape = (channel_count, width, height) if is_transposed else layout.frame_shape
            return FrameHeader(shape, layout.unsigned_dtype or self.array_dtype)

    def read_frame(self) -> Frame:
        """Decode the frame. Images are rotated upright; Bayer planes keep their orientation in the encoding."""
        stream = io.BytesIO(self.source_file.read_bytes().data)
        with open_tiff(self.source_file, stream) as tiff:
            layout = _TiffLayout(self.source_file, tiff)
            planes = layout.decode_planes()
        encoding = Encoding.create_default(len(planes))
        if layout.unsigned_dtype:
            encoding = replace(encoding, white_level=float(layout.white_level))
        if len(planes) == 4:
            encoding = replace(encoding, orientation=layout.orientation)
        else:
            planes = apply_orientation(planes, layout.orientation)
            if layout.unsigned_dtype and not self.linear:
                encoding = replace(encoding, gamma=1.0)
        return Frame(convert_planes(self.source_file, planes, layout.unsigned_dtype or self.array_dtype), encoding)


class _TiffLayout:
    """The mapping from an open TIFF's pages and samples to (C, H, W) planes.

    Attributes:
        frame_shape: The shape of the decoded planes, before `orientation` is applied.
        orientation: The EXIF orientation.
        white_level: The maximum value of the decoded bit depth.
        unsigned_dtype: "uint8" or "uint16" for unsigned samples of up to 16 bits, and otherwise None.
    """

    def __init__(self, source_file: SourceFile, tiff: Any) -> None:
        _validate_page_chain(tiff)
        self._source_file = source_file
        self._series = _select_series(source_file, tiff)
        page = self._series[0].keyframe
        self._page = page
        self._photometric = _get_decoded_photometric(page)
        self._validate_pixel_format()
        self._array_shape, self._channel_axis = self._find_array_layout()

        size = list(self._array_shape)
        self._sample_count = size.pop(self._channel_axis)
        self._color_count = self._count_color_samples()
        is_palette = self._photometric == "PALETTE"
        self.frame_shape = validate_frame_shape(source_file, (3 if is_palette else self._color_count, *size))

        orientation = page.tags.valueof("Orientation", 1)
        self.orientation = int(orientation) if orientation in range(1, 9) else 1
        bit_depth = 8 if is_palette else max(page.bitspersample, 8)
        self.white_level = 2**bit_depth - 1
        is_unsigned = page.dtype.kind in "ub" and bit_depth <= 16
        self.unsigned_dtype = np.min_scalar_type(self.white_level).name if is_unsigned else None

    def decode_planes(self) -> np.ndarray:
        """Return the (C, H, W) color planes, with black at 0."""
        page = self._page
        samples = np.stack([series.asarray(maxworkers=1) for series in self._series])
        planes = np.moveaxis(samples.reshape(self._array_shape), self._channel_axis, 0)
        full_scale = 1 if page.dtype.kind == "f" else 2**page.bitspersample - 1
        planes, alpha = np.split(planes, [self._color_count])
        if (alpha != full_scale).any():
            raise self._source_file.make_error(
                "it has transparency; remove the alpha channel, or save four Bayer planes with "
                "photometric='minisblack' or as .npy"
            )
        if self._photometric == "PALETTE":
            palette = page.colormap >> 8 if page.colormap.max() > 255 else page.colormap
            return palette.astype(np.uint8)[:, planes[0].astype(np.intp)]
        if page.bitspersample < 8:
            planes = np.rint(planes * (255 / full_scale)).astype(np.uint8)
            full_scale = 255
        return full_scale - planes if self._photometric == "MINISWHITE" else planes

    def _validate_pixel_format(self) -> None:
        """Raise UdcsitError unless the photometric interpretation and the sample format are supported."""
        page = self._page
        if self._photometric not in ("MINISBLACK", "MINISWHITE", "RGB", "PALETTE"):
            fix = "rename it with its raw suffix, such as .dng" if self._photometric == "CFA" else "save it as RGB"
            raise self._source_file.make_error(f"its PhotometricInterpretation is {self._photometric}; {fix}")
        if self._photometric == "PALETTE" and page.colormap is None:
            raise self._source_file.make_error("its ColorMap tag is missing; copy or save it again")
        if page.dtype is None or page.dtype.kind not in "buif" or not isinstance(page.bitspersample, int):
            raise self._source_file.make_error(
                "its sample format is not supported; save it as uint8, uint16 or float32"
            )

    def _find_array_layout(self) -> tuple[tuple[int, ...], int]:
        """Return the three-dimensional shape of all the samples, and the index of its channel axis."""
        page = self._page
        shape = (len(self._series), *self._series[0].shape)
        while len(shape) > 3 and shape[0] == 1:
            shape = shape[1:]
        if math.prod(shape) == page.size:
            size = (page.imagelength, page.imagewidth)
            if page.planarconfig == _PLANAR_CONFIG_CONTIGUOUS:
                return (*size, page.samplesperpixel), 2
            return (page.samplesperpixel, *size), 0
        if len(shape) == 3 and page.samplesperpixel == 1 and self._photometric != "PALETTE":
            return shape, find_channel_axis(self._source_file, shape)
        page_count = math.prod(shape) // page.size
        raise self._source_file.make_error(
            f"it has {page_count} pages of shape {page.shape}; save one frame in each file"
        )

    def _count_color_samples(self) -> int:
        if self._photometric == "RGB":
            return 3
        alpha_count = sum(sample_type != _EXTRA_SAMPLE_UNSPECIFIED for sample_type in self._page.extrasamples)
        color_count = self._sample_count - alpha_count
        if color_count not in CHANNEL_COUNTS:
            raise self._source_file.make_error(f"it has {color_count} channels; save a frame with 1, 3 or 4")
        return color_count


def _get_decoded_photometric(page: Any) -> str:
    """Return the photometric interpretation of the decoded samples. The JPEG decoder converts YCbCr to RGB."""
    photometric = getattr(page.photometric, "name", str(page.photometric))
    is_interleaved_jpeg = page.compression in _JPEG_COMPRESSIONS and page.planarconfig == _PLANAR_CONFIG_CONTIGUOUS
    return "RGB" if photometric == "YCBCR" and is_interleaved_jpeg else photometric


def _select_series(source_file: SourceFile, tiff: Any) -> list[Any]:
    """Return the series that hold the frame. Thumbnails, pyramid levels and masks are skipped."""
    candidates = [series for series in tiff.series if not (series.keyframe.is_reduced or series.keyframe.is_mask)]
    if not candidates:
        raise source_file.make_error("it has no full-resolution image; copy or save it again")
    pixel_counts = [series.keyframe.imagelength * series.keyframe.imagewidth for series in candidates]
    max_pixel_count = max(pixel_counts)
    selected = [series for series, count in zip(candidates, pixel_counts, strict=True) if count == max_pixel_count]
    formats = {(series.shape, series.dtype, series.keyframe.bitspersample) for series in selected}
    if len(formats) > 1:
        raise source_file.make_error("its pages differ in shape or sample format; save one frame in each file")
    return selected


def _validate_page_chain(tiff: Any) -> None:
    """Raise ValueError if a page is missing. tifffile only logs that, and returns the pages before it."""
    file = tiff.filehandle
    file.seek(tiff.pages.next_page_offset)
    has_unread_page = any(file.read(tiff.tiff.offsetsize))  # the offset after the last page must be 0
    if has_unread_page or not all(page.tags and page.dataoffsets for page in tiff.pages):
        raise ValueError("it is truncated before its last page")
