"""The selection of a file's reader by suffix, and the user's options for what a file does not state."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from udcsit_datasets.errors import UdcsitError, validate_choice, validate_minimum
from udcsit_datasets.format.encoding import Encoding
from udcsit_datasets.image import bayer

from ..model import Frame, FrameHeader, FrameReader, SourceFile, SourcePair
from ..official import OFFICIAL_ENCODING
from . import camera, images
from .npy import NpyReader

FRAME_SUFFIXES = (".npy", *images.IMAGE_SUFFIXES, *camera.RAW_SUFFIXES)


@dataclass(frozen=True)
class ReadOptions:
    """The settings that control how files are read. The manifest stores the fields by name.

    Attributes:
        dtype: The dtype in which arrays are stored.
        white_level: The maximum raw value. None uses the file's tag, or the default for its format.
        black_level: One raw value of black, or one per plane in the file's order. None uses the tag or the default.
        planes: The colors of a four-plane array, such as "RGGB". None means GRBG.
        psf: The number of the point spread function that generates Feng-S's inputs.
        mirrored: Whether four-plane arrays have UDC-SIT's Bayer cell and orientation, unless `planes` is set. The
            build detects this; it is not an option.
    """

    dtype: str = "uint16"
    white_level: float | None = None
    black_level: tuple[float, ...] | None = None
    planes: str | None = None
    psf: int = 5
    mirrored: bool = False

    def __post_init__(self) -> None:
        # The values are normalized, since 1 and 1.0 must give the same manifest and the same job keys.
        set_field = partial(object.__setattr__, self)
        validate_choice("dtype", self.dtype, ("uint16", "float32"))
        if self.white_level is not None:
            set_field("white_level", float(self.white_level))
            validate_minimum(1e-6, white_level=self.white_level)
        if self.black_level is not None:
            black_levels = tuple(map(float, np.ravel(self.black_level)))
            set_field("black_level", black_levels)
            if len(black_levels) not in (1, 4):
                raise UdcsitError(f"--black-level has {len(black_levels)} values; pass one value or four")
            validate_minimum(0, black_level=np.min(black_levels))
        if self.planes is not None:
            set_field("planes", self.planes.upper())
            if sorted(self.planes) != sorted("RGGB"):
                raise UdcsitError(f"--planes {self.planes} is not valid; pass the four planes' colors, such as RGGB")


@dataclass(frozen=True)
class ConfiguredReader:
    """A `FrameReader` that applies `options` to the frame that `wrapped_reader` returns."""

    wrapped_reader: FrameReader
    options: ReadOptions

    @property
    def source_file(self) -> SourceFile:
        """The source file of `wrapped_reader`."""
        return self.wrapped_reader.source_file

    def read_header(self) -> FrameHeader:
        """Return the header of `wrapped_reader`. Raise UdcsitError if it has fewer channels than black levels."""
        file_header = self.wrapped_reader.read_header()
        channel_count = file_header.shape[0]
        has_per_plane_levels = len(self.options.black_level or ()) == 4
        if has_per_plane_levels and channel_count != 4:
            raise self.source_file.make_error(
                f"--black-level has 4 values, and its channel count is {channel_count}; pass one"
            )
        return file_header

    def read_frame(self) -> Frame:
        """Read the frame, and apply the options to it."""
        return self.apply_options(self.wrapped_reader.read_frame())

    def apply_options(self, frame: Frame) -> Frame:
        """Return `frame`, as `wrapped_reader` decodes it, with the plane order and the levels that the options set."""
        pixels, encoding = frame
        options = self.options
        plane_order = list(range(len(pixels)))
        is_raw_file = isinstance(self.wrapped_reader, camera.CameraRawReader)
        is_four_plane_array = len(pixels) == 4 and not is_raw_file
        if is_four_plane_array and options.planes:
            plane_order, bayer_cell = bayer.find_plane_order(options.planes)
            pixels = pixels[plane_order]
            encoding = replace(encoding, bayer_cell=bayer_cell)
        elif is_four_plane_array and options.mirrored:
            encoding = replace(encoding, bayer_cell=bayer.UDCSIT_CELL, orientation=OFFICIAL_ENCODING.orientation)
        if options.black_level:
            level_count = len(options.black_level)
            black_levels = tuple(options.black_level[plane % level_count] for plane in plane_order)
            encoding = replace(encoding, black_level=black_levels)
        if options.white_level:
            encoding = replace(encoding, white_level=options.white_level)
        # In a raw file, a value above the white level means white. Normalization clips only if the range is not full.
        is_level_lowered = encoding.white_level < frame.encoding.white_level
        if is_raw_file and encoding.is_full_range and not is_level_lowered:
            pixels = pixels.clip(max=int(encoding.white_level))
        return Frame(pixels, encoding)


def create_frame_reader(source_file: SourceFile, dtype: str = "uint16") -> FrameReader:
    """Create the reader for the suffix of `source_file`. `dtype` is the dtype in which an array is stored."""
    if source_file.suffix == ".npy":
        return NpyReader(source_file, dtype)
    if source_file.suffix in images.IMAGE_SUFFIXES:
        return images.ImageReader(source_file, array_dtype=dtype)
    return camera.CameraRawReader(source_file)


def apply_read_options(pair: SourcePair, options: ReadOptions, is_official: bool = False) -> SourcePair:
    """Return `pair` with readers that apply `options` or, if `is_official`, UDC-SIT's encoding.

    A pair of a known dataset or of an export is returned unchanged, since its layout determines its readers.
    """
    if pair.is_aligned:
        return pair

    def configure_reader(reader: FrameReader) -> FrameReader:
        if is_official:
            return NpyReader(reader.source_file, options.dtype, OFFICIAL_ENCODING)
        return ConfiguredReader(create_frame_reader(reader.source_file, options.dtype), options)

    gt = configure_reader(pair.gt) if pair.gt else None
    return replace(pair, lq=configure_reader(pair.lq), gt=gt, is_aligned=is_official)


def read_with_stated_encoding(reader: FrameReader) -> tuple[Frame, Encoding | None]:
    """Read a frame. For a raw file, also return the encoding that it states, before any option is applied."""
    if isinstance(reader, ConfiguredReader) and isinstance(reader.wrapped_reader, camera.CameraRawReader):
        frame = reader.wrapped_reader.read_frame()
        return reader.apply_options(frame), frame.encoding
    return reader.read_frame(), None
