"""A generator of DNG files."""

import numpy as np
import tifffile

SERIAL_NUMBER = "SN-7431-PRIVATE"


def write_dng(
    path,
    active_mosaic,
    pattern="RGGB",
    margins=(0, 0),
    black_levels=(64,) * 4,
    white_level=4095,
    orientation=1,
    extra_tags=(),
    dtype="u2",
):
    """Write a DNG file whose active area is the mosaic `active_mosaic`, and return `path`.

    `pattern` and `black_levels` start at the active area's top left corner, as the DNG specification defines them.
    `margins` is the (top, left) size of the masked border.
    `extra_tags` lists additional tags as (code, type, count, value).
    """
    top, left = margins
    height, width = active_mosaic.shape
    mosaic = np.pad(active_mosaic.astype(dtype), ((top, 4), (left, 4)), constant_values=7)
    pattern_size = int(len(pattern) ** 0.5)
    black_level_rationals = [term for level in black_levels for term in (round(100 * level), 100)]
    tags = [
        (274, "H", 1, orientation),  # Orientation
        (271, "s", 0, "Generated"),  # Make
        (272, "s", 0, "Camera"),  # Model
        (33421, "H", 2, (pattern_size, pattern_size)),  # CFARepeatPatternDim
        (33422, "B", len(pattern), ["RGBCMY".index(color) for color in pattern]),  # CFAPattern
        (50706, "B", 4, (1, 4, 0, 0)),  # DNGVersion
        (50708, "s", 0, "Generated Camera"),  # UniqueCameraModel
        (50713, "H", 2, (2, 2)),  # BlackLevelRepeatDim
        (50714, "2I", 4, black_level_rationals),  # BlackLevel
        (50717, "H", 1, white_level),  # WhiteLevel
        (50728, "2I", 3, (1, 2, 1, 1, 2, 3)),  # AsShotNeutral
        (50735, "s", 0, SERIAL_NUMBER),  # CameraSerialNumber
        (50829, "I", 4, (top, left, top + height, left + width)),  # ActiveArea
        *extra_tags,
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, mosaic, photometric="cfa", extratags=[(*tag, True) for tag in tags], metadata=None)
    return path
