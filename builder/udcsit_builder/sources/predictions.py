"""Reading of a directory of a model's predictions, which are named `<id>.npy`, `<id>.tif` or `<id>.png`."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import cv2
import numpy as np

from udcsit_datasets.errors import UdcsitError, format_truncated_list, validate_choice
from udcsit_datasets.format.encoding import Encoding
from udcsit_datasets.format.ids import get_file_stem, normalize_filename
from udcsit_datasets.image import bayer
from udcsit_datasets.image.visualization import apply_orientation
from udcsit_datasets.io.resources import allocate_pooled_array
from udcsit_datasets.scoring import Reference
from udcsit_datasets.scoring.pair import validate_prediction
from udcsit_datasets.scoring.records import read_flags, verify_input

from .model import SourceFile
from .readers.images import ImageReader
from .readers.npy import NpyReader, parse_planes
from .readers.tiff import open_tiff

Scale = Literal["unit", "codes"]
"""The range of predictions: "unit" for 0..1, or "codes" for the dataset's raw values."""

_SUFFIXES = (".npy", ".tif", ".tiff", ".png")
"""In order of preference. The most precise is first, because images beside arrays are often only for viewing."""
_MOSAIC_HINT = "A mosaic must not be mirrored, and needs the pair's Bayer cell: unpack(planes, row['bayer_cell'])"


def name_models(directories: Sequence[Path]) -> dict[str, Path]:
    """Return each directory by its name, or by its path if two directories have the same name."""
    models = [directory.resolve().name for directory in directories]
    if len(set(models)) < len(models):
        models = [str(directory) for directory in directories]
    return dict(zip(models, directories, strict=True))


def find_predictions(
    directories: Mapping[str, Path], ids: Sequence[str], shape: tuple[int, int, int], scale: Scale
) -> dict[str, list[SourceFile]]:
    """Return each model's files in the order of `ids`, given its directory."""
    validate_choice("scale", scale, ("unit", "codes"))
    return {model: _find_files(directory, ids, shape) for model, directory in directories.items()}


def read_prediction(file: SourceFile, reference: Reference, scale: Scale) -> np.ndarray:
    """Read the prediction for `reference` as (C, H, W) float32 in 0..1, and validate its scale and layout.

    A file that `evaluate` saved with raw values is read as such, regardless of `scale`.
    """
    verify_input(file.path, reference)
    pairs = reference.pairs
    encoding = pairs.encodings[reference.row]
    is_image = file.suffix != ".npy"
    if is_image:
        planes = _read_image_planes(file, pairs.shapes[reference.row], encoding)
    else:
        planes = parse_planes(file, file.read_bytes())
    prediction = allocate_pooled_array(planes.shape, np.float32)
    prediction[...] = planes
    expected = reference.gt if pairs.has_column("gt") else reference.read_normalized("lq")

    if read_flags(file.path).has_raw_values:
        prediction = encoding.normalize(prediction, clip=False)
    elif scale == "codes":
        prediction = _normalize_raw_values(file, prediction, expected, encoding)
    elif is_image and planes.dtype.kind in "ui":
        dtype_max = np.iinfo(planes.dtype).max
        _validate_full_range(file, prediction, expected, encoding, dtype_max)
        prediction /= dtype_max
    elif prediction[:, ::4, ::4].max() > 2:
        validate_prediction(prediction, expected, file.name, "For raw values, pass --scale codes")
    if is_image:
        _validate_channel_order(file, prediction, expected)
        _validate_orientation(file, prediction, expected, encoding.orientation)
    return prediction


def is_self_ensemble(files: Sequence[SourceFile]) -> bool:
    """Return whether `evaluate` saved one model's `files` from a self-ensemble. Raise UdcsitError if only some."""
    other_names = [file.path.name for file in files if not read_flags(file.path).is_self_ensemble]
    if 0 < len(other_names) < len(files):
        raise UdcsitError(
            f"{files[0].path.parent}: its predictions are self-ensembles, except {format_truncated_list(other_names)}; "
            "save all of them with the same self_ensemble"
        )
    return not other_names


def _find_files(directory: Path, ids: Sequence[str], shape: tuple[int, int, int]) -> list[SourceFile]:
    """Return the file for each of `ids`, with the suffix that covers the most ids. Validate `.npy` files' shapes."""
    if not directory.is_dir():
        raise UdcsitError(f"{directory}: no such directory")
    path_by_name = {normalize_filename(path.name): path for path in directory.iterdir()}
    stems = [get_file_stem(pair_id) for pair_id in ids]

    def count_files(suffix: str) -> int:
        return sum(normalize_filename(stem + suffix) in path_by_name for stem in stems)

    best_suffix = max(_SUFFIXES, key=count_files)
    names = [stem + best_suffix for stem in stems]
    if missing_names := [name for name in names if normalize_filename(name) not in path_by_name]:
        message = (
            f"{directory}: {len(missing_names)} of {len(ids)} predictions are missing: "
            f"{format_truncated_list(missing_names)}"
        )
        subdirectories = [
            path for path in path_by_name.values() if path.is_dir() and (path / missing_names[0]).exists()
        ]
        if subdirectories:
            message += f". Pass each model's own directory: {format_truncated_list(sorted(subdirectories))}"
        raise UdcsitError(message)

    files = [SourceFile.from_path(path_by_name[normalize_filename(name)]) for name in names]
    for file in files:
        if file.suffix == ".npy":
            file_shape = NpyReader(file).read_header().shape
            if file_shape != shape:
                raise file.make_error(f"its shape is {file_shape} as (C, H, W), but the GT's is {shape}")
    return files


def _read_image_planes(file: SourceFile, shape: tuple[int, int, int], encoding: Encoding) -> np.ndarray:
    """Decode an image to planes of `shape`. It has its channels first or last, or is the mosaic of Bayer planes."""
    channel_count, height, width = shape
    decode_image = _decode_png if file.suffix == ".png" else _decode_tiff
    pixels = decode_image(file, 4 * math.prod(shape))
    if channel_count == 4 and pixels.shape == (2 * height, 2 * width):
        return bayer.pack(pixels, encoding.bayer_cell)
    planes = pixels if pixels.shape == shape else np.moveaxis(np.atleast_3d(pixels), -1, 0)
    has_constant_alpha = channel_count == 3 and len(planes) == 4 and np.ptp(planes[3]) == 0
    if has_constant_alpha:
        planes = planes[:3]
    if planes.shape != shape:
        message = f"its shape is {pixels.shape}, but the GT's is {(height, width, channel_count)}"
        if channel_count == 4:
            message += ". A colour image cannot be scored; save the four planes, or their mosaic"
        raise file.make_error(message)
    return planes


def _decode_png(file: SourceFile, max_value_count: int) -> np.ndarray:
    """Return the pixels as (H, W), or as (H, W, C) in RGB or RGBA order."""
    _validate_size(file, ImageReader(file).read_header().shape, max_value_count)
    pixels = cv2.imdecode(file.read_bytes(), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise file.make_error("cannot be decoded as an image; it may be truncated")
    if pixels.ndim == 2:
        return pixels
    rgba_order = [2, 1, 0, 3]  # OpenCV decodes to BGR or BGRA.
    return pixels[..., rgba_order[: pixels.shape[2]]]


def _decode_tiff(file: SourceFile, max_value_count: int) -> np.ndarray:
    with open_tiff(file, file.path) as tiff:
        _validate_size(file, tiff.series[0].shape, max_value_count)
        return tiff.asarray()


def _validate_size(file: SourceFile, shape: Sequence[int], max_value_count: int) -> None:
    """Raise UdcsitError if the `shape` in an image's header is too large to be worth decoding."""
    if math.prod(shape) > max_value_count:
        raise file.make_error(f"its shape is {tuple(shape)}, which is far larger than the GT's")


def _normalize_raw_values(
    file: SourceFile, prediction: np.ndarray, expected: np.ndarray, encoding: Encoding
) -> np.ndarray:
    """Validate that `prediction` has raw values, and normalize it without clipping to 0..1."""
    is_hdr = encoding.tone_map != "none"
    expected_mean = 0 if is_hdr else float(expected[:, ::4, ::4].mean()) * encoding.white_level
    maximum = prediction.max()
    is_already_normalized = maximum <= 2 < expected_mean
    if is_already_normalized or prediction.mean() > 1.5 * encoding.white_level:
        raise file.make_error(
            f"wrong scale: its maximum is {maximum:g}, but --scale codes expects raw values up to "
            f"{encoding.white_level:g}"
        )
    if is_hdr:
        prediction = prediction.clip(0)
    return encoding.normalize(prediction, clip=False)


def _validate_full_range(
    file: SourceFile, prediction: np.ndarray, expected: np.ndarray, encoding: Encoding, dtype_max: int
) -> None:
    """Raise UdcsitError if an integer image has raw values instead of 0..`dtype_max`, as 16-bit images often do."""
    maximum = prediction.max()
    fits_raw_range = 0 < maximum <= 1.25 * encoding.white_level < dtype_max / 2
    # The threshold is the geometric mean of the levels that are expected at the two scales.
    threshold = float(expected[:, ::4, ::4].mean()) * math.sqrt(dtype_max * encoding.white_level)
    if fits_raw_range and float(prediction[:, ::4, ::4].mean()) < threshold:
        raise file.make_error(
            f"wrong scale: its maximum is {maximum:g} of {dtype_max}. For raw values, pass --scale codes"
        )


def _validate_channel_order(file: SourceFile, prediction: np.ndarray, expected: np.ndarray) -> None:
    """Raise UdcsitError if channels are swapped relative to `expected`, which image writers often do."""
    prediction = prediction[:, ::5, ::5]
    expected = expected[:, ::5, ::5]
    is_bayer = len(prediction) == 4
    if len(prediction) >= 3 and _is_anticorrelated(prediction[0] - prediction[2], expected[0] - expected[2]):
        message = "its first and third channels are swapped, as `cv2.imwrite` leaves them; save it in RGB order"
        raise file.make_error(f"{message}. {_MOSAIC_HINT}" if is_bayer else message)
    if is_bayer and _is_anticorrelated(_compute_red_blue_chroma(prediction), _compute_red_blue_chroma(expected)):
        raise file.make_error(f"its red and blue are swapped. {_MOSAIC_HINT}")


def _validate_orientation(file: SourceFile, prediction: np.ndarray, expected: np.ndarray, orientation: int) -> None:
    """Raise UdcsitError if `prediction` was saved upright for viewing, instead of in the stored orientation."""
    upright_expected = apply_orientation(expected, orientation)
    if upright_expected.shape != prediction.shape:
        return
    sample = prediction[:, ::5, ::5]
    upright_variance = np.var(sample - upright_expected[:, ::5, ::5])
    stored_variance = np.var(sample - expected[:, ::5, ::5])
    if upright_variance < 0.3 * stored_variance:
        raise file.make_error(
            "it is upright, but the dataset's frames are mirrored or rotated; save it as the model returned it"
        )


def _compute_red_blue_chroma(planes: np.ndarray) -> np.ndarray:
    """Return red minus blue, without the component that is proportional to green, which is only a colour cast."""
    green, red, blue, _ = planes
    difference = red - blue
    green_energy = np.vdot(green, green)
    if green_energy == 0:
        return difference
    return difference - green * (np.vdot(difference, green) / green_energy)


def _is_anticorrelated(x: np.ndarray, y: np.ndarray) -> bool:
    """Return whether the cosine similarity of `x` and `y` is below -0.7."""
    return bool(np.vdot(x, y) < -0.7 * np.linalg.norm(x) * np.linalg.norm(y))
