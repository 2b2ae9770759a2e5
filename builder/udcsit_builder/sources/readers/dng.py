"""The DNG data that LibRaw does not report exactly: black levels and floating-point samples."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..model import SourceFile
from .tiff import open_tiff

_PHOTOMETRIC_CFA = 32803
_SAMPLE_FORMAT_FLOAT = 3


@dataclass(frozen=True)
class DngData:
    """The levels and the floating-point samples of a DNG's mosaic.

    Attributes:
        black_levels: The level at each position of the visible area's first Bayer cell. Empty if there is no tag.
        float_mosaic: The samples including the margins, if they are floating-point.
        float_white_level: The white level of `float_mosaic`.
    """

    black_levels: tuple[float, ...] = ()
    float_mosaic: np.ndarray | None = None
    float_white_level: float = 1.0


def has_float_samples(source_file: SourceFile) -> bool:
    """Return whether the raw file is a floating-point DNG."""
    if source_file.suffix != ".dng":
        return False
    with open_tiff(source_file, source_file.path) as tiff:
        return _is_float_page(_find_mosaic_page(tiff))


def read_dng_data(source_file: SourceFile) -> DngData:
    """Read the levels and any floating-point samples of a raw file. The result is empty unless it is a DNG.

    LibRaw truncates black levels to integers, and assigns them to the wrong positions after an odd margin. It also
    quantizes floating-point samples, with a scale that depends on the maximum sample.
    """
    if source_file.suffix != ".dng":
        return DngData()
    with open_tiff(source_file, source_file.path) as tiff:
        page = _find_mosaic_page(tiff)
        if _is_float_page(page):
            white_level = float(_read_tag_values(page, "WhiteLevel", [1])[0])
            return DngData(_compute_black_levels(page), page.asarray(maxworkers=1), white_level)
        if page is not None and "BlackLevel" in page.tags:
            return DngData(_compute_black_levels(page))
    return DngData()


def _find_mosaic_page(tiff: Any) -> Any:
    """Return the first page or subpage that holds a color filter array, or None."""
    for top_level_page in tiff.pages:
        for page in (top_level_page, *(top_level_page.pages or ())):
            if page.photometric == _PHOTOMETRIC_CFA:
                return page
    return None


def _is_float_page(page: Any) -> bool:
    return page is not None and page.sampleformat == _SAMPLE_FORMAT_FLOAT


def _compute_black_levels(page: Any) -> tuple[float, ...]:
    """Return the mean black level at each position of the visible area's first Bayer cell, in row-major order."""
    repeat_shape = _read_tag_values(page, "BlackLevelRepeatDim", [1, 1])
    pattern = _read_tag_values(page, "BlackLevel", [0] * repeat_shape.prod()).reshape(repeat_shape)
    pattern = np.tile(pattern, (2, 2))
    row_deltas = _read_tag_values(page, "BlackLevelDeltaV", [0, 0])
    column_deltas = _read_tag_values(page, "BlackLevelDeltaH", [0, 0])
    top, left = _read_tag_values(page, "ActiveArea", [0, 0])[:2] % 2  # LibRaw starts at the next even offset
    decimal_count = 7 if _is_float_page(page) else 4
    levels = []
    for y in (top, 1 - top):
        for x in (left, 1 - left):
            level = pattern[y::2, x::2].mean() + row_deltas[y::2].mean() + column_deltas[x::2].mean()
            levels.append(round(float(level), decimal_count))
    return tuple(levels)


def _read_tag_values(page: Any, name: str, default: list[int]) -> np.ndarray:
    """Read a numeric tag from the file. tifffile returns only half of a rational tag with over 1,024 values."""
    tag = page.tags.get(name)
    if tag is None:
        return np.array(default)
    tiff = page.parent
    tiff.filehandle.seek(tag.valueoffset)
    values = np.frombuffer(tiff.filehandle.read(tag.valuebytecount), tiff.byteorder + tag.dataformat[-1])
    if "RATIONAL" not in tag.dtype.name:
        return values
    numerators, denominators = values.reshape(-1, 2).T
    return numerators / np.where(denominators, denominators, np.inf)
