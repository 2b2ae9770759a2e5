"""Frames in PNG, JPEG and TIFF images, and in MATLAB image stacks."""

import re
import struct
import threading
import zlib
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

import cv2
import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from udcsit_datasets.format.encoding import Encoding
from udcsit_datasets.image.visualization import apply_orientation

from ..model import Frame, FrameHeader, SourceFile, validate_frame_shape
from .tiff import TiffReader, is_tiff

IMAGE_SUFFIXES = (".png", ".tif", ".tiff", ".jpg", ".jpeg")
_PILLOW_ERRORS = (OSError, SyntaxError, ValueError, IndexError, struct.error, Image.DecompressionBombError)
_PNG_SIGNATURE_LENGTH = 8
_PNG_CRC_LENGTH = 4
_PNG_METADATA_CHUNKS = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")
_JPEG_START_MARKER = b"\xff\xd8"
_JPEG_END_MARKER = b"\xff\xd9"
_JPEG_MARKER_PATTERN = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
"""Matches the end-of-image marker, and every marker that is followed by a segment length."""
_mat_load_lock = threading.Lock()
"""Prevents concurrent threads from each loading a MATLAB file that is not yet cached."""


@dataclass(frozen=True)
class ImageReader:
    """A reader for a PNG, JPEG or TIFF image, which applies its orientation. `TiffReader` documents the attributes."""

    source_file: SourceFile
    linear: bool = False
    array_dtype: str = "float32"

    def read_header(self) -> FrameHeader:
        """Return the upright shape and the dtype, without decoding any pixels."""
        if is_tiff(self.source_file):
            return self._create_tiff_reader().read_header()
        file_header, _ = self._read_header_and_orientation()
        return file_header

    def read_frame(self) -> Frame:
        """Decode the image into one or three upright planes. An opaque alpha channel is discarded."""
        if is_tiff(self.source_file):
            return self._create_tiff_reader().read_frame()
        _, orientation = self._read_header_and_orientation()
        content = self.source_file.read_bytes()
        is_jpeg = content[:2].tobytes() == _JPEG_START_MARKER
        if is_jpeg and not _has_jpeg_end_marker(content.data):
            raise self.source_file.make_error(
                "it is truncated: the JPEG has no end-of-image marker; copy or download it again"
            )
        pixels = cv2.imdecode(content, cv2.IMREAD_UNCHANGED)
        if pixels is None or pixels.dtype.kind != "u":
            raise self.source_file.make_error(
                "cannot be decoded as an 8-bit or 16-bit image, and may be truncated; copy or save it again"
            )
        if pixels.ndim == 2:
            planes = pixels[None]
        else:
            alpha = pixels[..., 3:]
            if (alpha != np.iinfo(pixels.dtype).max).any():
                raise self.source_file.make_error("it has transparency; save four-plane frames as .npy")
            planes = pixels[..., 2::-1].transpose(2, 0, 1)
        return _create_frame(apply_orientation(planes, orientation), self.linear)

    def _create_tiff_reader(self) -> TiffReader:
        return TiffReader(self.source_file, self.linear, self.array_dtype)

    def _read_header_and_orientation(self) -> tuple[FrameHeader, int]:
        """Return the upright header and the EXIF orientation of a PNG or JPEG, without decoding any pixels."""
        try:
            with Image.open(self.source_file.path) as image:
                is_grayscale = image.mode in ("1", "L") or image.mode.startswith("I")
                # Pillow reads 16-bit color as 8-bit. Only the decoder's arguments in `tile` show the bit depth.
                is_16_bit = ";16" in f"{image.mode}{image.tile}"
                if image.format == "PNG":
                    image.info |= _read_png_metadata(self.source_file)
                # The PNG subclass's `getexif` would decode the pixels.
                tag_value = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
                width, height = image.size
        except _PILLOW_ERRORS as error:
            raise self.source_file.make_error(f"cannot be read as an image: {self._format_read_error(error)}") from None
        orientation = tag_value if tag_value in range(1, 9) else 1
        if orientation > 4:  # orientations 5 to 8 transpose the image
            height, width = width, height
        shape = validate_frame_shape(self.source_file, (1 if is_grayscale else 3, height, width))
        return FrameHeader(shape, "uint16" if is_16_bit else "uint8"), orientation

    def _format_read_error(self, error: Exception) -> str:
        if self.source_file.path.stat().st_size == 0:
            return "it is empty"
        if isinstance(error, OSError) and error.strerror:
            return error.strerror
        return "it is corrupt, too large or in another format"


def _create_frame(planes: np.ndarray, linear: bool) -> Frame:
    """Return a contiguous frame whose white level is the maximum of its dtype. Unless `linear`, it needs no gamma."""
    encoding = Encoding.create_default(len(planes), float(np.iinfo(planes.dtype).max))
    if not linear:
        encoding = replace(encoding, gamma=1.0)
    return Frame(np.ascontiguousarray(planes), encoding)


def _read_png_metadata(source_file: SourceFile) -> dict[Any, Any]:
    """Read the EXIF and text chunks. `Image.open` stops at the pixel data, and they may follow it."""
    with source_file.path.open("rb") as file:
        file.seek(_PNG_SIGNATURE_LENGTH)
        stream = PngImagePlugin.PngStream(file)
        while file.peek(1):
            chunk_type, offset, length = stream.read()
            if chunk_type == b"IEND":
                break
            if chunk_type in _PNG_METADATA_CHUNKS:
                stream.call(chunk_type, offset, length)
            file.seek(offset + length + _PNG_CRC_LENGTH)
    return stream.im_info


def _has_jpeg_end_marker(content: memoryview) -> bool:
    """Return whether the main image ends. Segments are skipped, since a thumbnail in one has its own end marker."""
    offset = 0
    while marker := _JPEG_MARKER_PATTERN.search(content, offset):
        if marker[0] == _JPEG_END_MARKER:
            return True
        segment_length = int.from_bytes(content[marker.end() : marker.end() + 2])
        offset = marker.end() + segment_length
    return False


@dataclass(frozen=True)
class MatStackReader:
    """A reader for the image at `index` in a MATLAB file's (N, H, W, 3) array of linear uint8 values."""

    source_file: SourceFile
    index: int
    shape: tuple[int, int, int]

    @classmethod
    def create_readers(cls, source_file: SourceFile) -> list[Self]:
        """Create a reader for each image in `source_file`."""
        image_count, height, width, _ = _load_mat_stack(source_file).shape
        return [
            cls(source_file, index, validate_frame_shape(source_file, (3, height, width)))
            for index in range(image_count)
        ]

    def read_header(self) -> FrameHeader:
        """Return the shape and dtype."""
        return FrameHeader(self.shape, "uint8")

    def read_frame(self) -> Frame:
        """Return the image as RGB planes."""
        with _mat_load_lock:
            stack = _load_mat_stack(self.source_file)
        return _create_frame(stack[self.index].transpose(2, 0, 1), linear=True)


@lru_cache(maxsize=4)
def _load_mat_stack(source_file: SourceFile) -> np.ndarray:
    from scipy.io import loadmat, matlab

    try:
        variables = loadmat(source_file.path)
    except (ValueError, OSError, NotImplementedError, zlib.error, matlab.MatReadError) as error:
        raise source_file.make_error(f"cannot be read as a MATLAB file ({error})") from None
    arrays = [array for name, array in variables.items() if not name.startswith("__")]
    if len(arrays) != 1 or arrays[0].dtype != np.uint8 or arrays[0].shape[3:] != (3,):
        raise source_file.make_error("it must hold exactly one uint8 array, of shape (N, H, W, 3)")
    return arrays[0]
