"""The `.npz` file of a `DisplayModel`, which has one float32 array for each field."""

import io
import math
import os
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import UdcsitError
from ..io.files import expand_path, write_file
from .lamps import FEATURE_COUNT

_FILE_VERSION = 1
_VERSION_KEY = "udcsit_display_version"
_MAX_ARRAY_BYTES = 256 * 2**20
"""The limit on the total size of a file's arrays. Those of a calibration of UDC-SIT total about 1 MB."""
_SQUARE = "n"
_FIELD_SHAPES: dict[str, tuple[int | str | None, ...]] = {
    "frame_shape": (2,),
    "core": (3, _SQUARE, _SQUARE),
    "tail": (3, _SQUARE, _SQUARE),
    "veil": (3,),
    "shading": (3, None, None),
    "clip_levels": (3,),
    "lamp_coefficients": (FEATURE_COUNT,),
    "lamp_color": (3,),
    "exposure_mean": (5,),
    "exposure_covariance": (5, 5),
}
"""The shape of each field that is not a scalar. None is any length, and `_SQUARE` is one odd length."""
_FIELD_RANGES = {
    "frame_shape": (16, 2**16),
    "tail_step": (1, 2**10),
    "clip_levels": (1e-3, math.inf),
    "gamma": (0.1, 10),
    **dict.fromkeys(("core", "tail", "veil"), (0, 1)),
    **dict.fromkeys(("curvature", "shading", "lamp_spread", "shot_noise", "read_noise"), (0, math.inf)),
}


def write_display_file(path: str | os.PathLike[str], values: Mapping[str, Any]) -> None:
    """Write a display's `values`, by field name, atomically."""
    arrays = {name: np.asarray(value, np.float32) for name, value in values.items()}
    content = io.BytesIO()
    np.savez_compressed(content, allow_pickle=False, **arrays, **{_VERSION_KEY: np.array(_FILE_VERSION)})
    write_file(expand_path(path), content.getvalue())


def read_display_file(path: str | os.PathLike[str], field_types: Mapping[str, Any]) -> dict[str, Any]:
    """Return the value of each field of `field_types`. Raise UdcsitError if the file is missing or invalid."""
    path = expand_path(path)
    if not path.is_file():
        raise UdcsitError(f"{path}: no such file; `udcsit calibrate DATASET -o {path.name}` writes a display")
    try:
        return _read_fields(path, field_types)
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise UdcsitError(f"{path}: it is not a valid display from `udcsit calibrate`: {error}") from error


def _read_fields(path: os.PathLike[str], field_types: Mapping[str, Any]) -> dict[str, Any]:
    """Read the arguments of `DisplayModel` from a file. Raise ValueError if one is missing or invalid."""
    with zipfile.ZipFile(path) as archive:
        total_bytes = sum(member.file_size for member in archive.infolist())
    if total_bytes > _MAX_ARRAY_BYTES:
        raise ValueError(f"its arrays have {total_bytes} bytes, and the limit is {_MAX_ARRAY_BYTES}")
    with np.load(path, allow_pickle=False) as file:
        arrays = dict(file)
    if _VERSION_KEY in arrays and not np.array_equal(arrays[_VERSION_KEY], _FILE_VERSION):
        raise ValueError(f"it has version {arrays[_VERSION_KEY]}, not {_FILE_VERSION}; upgrade udcsit-datasets")
    values = {}
    for name, field_type in field_types.items():
        if name not in arrays:
            raise ValueError(f"it has no array {name!r}")
        array = arrays[name].astype(np.float32)
        if not _has_shape(array, _FIELD_SHAPES.get(name, ())):
            raise ValueError(f"{name!r} cannot have the shape {array.shape}")
        if not np.isfinite(array).all():
            raise ValueError(f"{name!r} has values that are not finite")
        minimum, maximum = _FIELD_RANGES.get(name, (-math.inf, math.inf))
        if ((array < minimum) | (array > maximum)).any():
            raise ValueError(f"{name!r} must be from {minimum} to {maximum}")
        values[name] = array if array.ndim else field_type(array)
    return values


def _has_shape(array: np.ndarray, expected_shape: tuple[int | str | None, ...]) -> bool:
    if array.ndim != len(expected_shape):
        return False
    odd_length = array.shape[-1] | 1 if array.ndim else None
    expected_lengths = [odd_length if length == _SQUARE else length for length in expected_shape]
    return all(expected in (None, actual) for expected, actual in zip(expected_lengths, array.shape, strict=True))
