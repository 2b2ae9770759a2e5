"""`read_frame`, which reads a single file as a build does."""

from collections.abc import Sequence
from dataclasses import replace

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.io.files import expand_path

from ..sources.model import Frame, SourceFile
from ..sources.readers import camera, dispatch, levels
from ..sources.readers.dispatch import ConfiguredReader, ReadOptions, create_frame_reader
from .build import StrPath


def read_frame(
    path: StrPath,
    *,
    white_level: float | None = None,
    black_level: float | Sequence[float] | None = None,
    planes: str | None = None,
) -> Frame:
    """Read a camera raw file, an image or a `.npy` array.

    Args:
        path: The file.
        white_level: The sensor's maximum raw value. It overrides a raw file's tag, or the default for other files.
        black_level: The raw value of black, for all planes or per plane. It overrides the tag or default likewise.
        planes: The colors of an array's or a TIFF's four planes, such as "RGGB". By default GRBG.

    Returns:
        The (C, H, W) `pixels` and their `encoding`. The pixels of a raw file are the Bayer planes G, R, B, G.

    Raises:
        UdcsitError: If the file cannot be read, has no Bayer mosaic, or its values contradict the assumed levels.

    Example:
        >>> pixels, encoding = read_frame("captures/IMG_0001.dng")
        >>> encoding.normalize(pixels).dtype
        dtype('float32')
    """
    path = expand_path(path)
    if not path.is_file():
        raise UdcsitError(f"{path}: no such file")
    source_file = SourceFile.from_path(path)
    if source_file.suffix not in dispatch.FRAME_SUFFIXES:
        raise source_file.make_error("its suffix is not supported; pass a camera raw, PNG, TIFF, JPEG or .npy file")

    # ReadOptions converts `black_level` to a tuple.
    options = ReadOptions("float32", white_level, black_level, planes)  # type: ignore[arg-type]
    frame = _read_with_options(source_file, options)
    if source_file.suffix not in camera.RAW_SUFFIXES:  # only a raw file states its levels and its plane order
        if white_level is None and levels.has_unit_range([frame]):
            options = replace(options, white_level=1.0)
            frame = _read_with_options(source_file, options)
        _validate_assumed_options(source_file, frame, options)
    levels.validate_levels(source_file, frame)
    return frame


def _read_with_options(source_file: SourceFile, options: ReadOptions) -> Frame:
    reader = ConfiguredReader(create_frame_reader(source_file, options.dtype), options)
    reader.read_header()  # validates the header against the options
    return reader.read_frame()


def _validate_assumed_options(source_file: SourceFile, frame: Frame, options: ReadOptions) -> None:
    """Raise UdcsitError if the values of `frame` contradict the default of an option that is None."""
    conflicts: list[str] = []
    if options.white_level is None and frame.encoding.white_level > 255:
        conflicts += levels.find_white_level_conflicts([frame], ())
    is_bayer = len(frame.pixels) == 4
    if is_bayer and options.planes is None:
        conflicts += levels.find_plane_order_conflicts([frame])
    if is_bayer and options.black_level is None:
        conflicts += levels.find_black_level_conflicts([frame])
    if conflicts:
        raise source_file.make_error("; ".join(f"it {conflict}" for conflict in conflicts))
