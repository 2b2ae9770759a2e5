"""Conversion of frames to RGB images: previews at the planes' resolution, and demosaiced renderings."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ..errors import UdcsitError, validate_choice, validate_type
from ..format.encoding import Encoding
from ..format.schema import validate_map_columns
from ..io.pair_table import AS_PLANES_COLUMN
from . import bayer

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from PIL import Image

MAP_COLORS = {"glare_map": (255, 160, 0), "shimmer_map": (255, 0, 255), "streak_map": (0, 255, 255)}
"""Orange, magenta and cyan, from the bottom layer to the top."""
_MAP_OPACITIES = (0.45, 0.8, 0.9)
_GRID_GAP = 4
_UINT16_MAX = 65535
_STRIP_PIXEL_COUNT = 2**15
_LIBRAW_CLIPPED_FRACTION = 0.01

_ORIENTATIONS = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
"""By EXIF orientation: whether to transpose, and then the row step and the column step."""
_OPENCV_FLIP_CODES = {(1, -1): 1, (-1, 1): 0, (-1, -1): -1}
"""The argument of `cv2.flip` for a row step and a column step."""


def preview(row: Mapping[str, Any], which: Literal["both", "lq", "gt"] = "both", maps: bool = False) -> "Image.Image":
    """Draw a pair in its upright orientation, or a batch as a grid.

    Args:
        row: A dataset's row, a slice of rows, or a loader's batch or sample. A loader's patches are drawn as the
            model receives them, which for UDC-SIT is mirrored.
        which: "lq", "gt", or "both" for the input with the GT on its right.
        maps: Whether to overlay glare in orange, shimmer in magenta and streaks in cyan on the input. A batch needs
            the loader's `maps=True`.

    Returns:
        An RGB image.

    Raises:
        UdcsitError: If `row` lacks the requested frame or maps.

    Example:
        >>> preview(load_dataset("udcsit", split="train")[0], maps=True).save("pair.png")
    """
    from PIL import Image

    validate_choice("which", which, ("both", "lq", "gt"))
    validate_type("row", row, Mapping, "a row or a batch, such as ds[0] (`render` takes one frame)")
    frames: Any = row.get("lq", row.get("gt"))
    if not hasattr(frames, "__getitem__"):
        raise UdcsitError('row has no frames; load the default config. Those of "preview" are images already')
    if maps:
        is_from_loader = "top" in row
        if is_from_loader and not MAP_COLORS.keys() <= row.keys():
            raise UdcsitError("the batch has no maps; create its loader with maps=True")
        validate_map_columns(row, MAP_COLORS)
    is_batch = np.ndim(frames[0][0]) >= 2
    if not is_batch:
        return Image.fromarray(_draw_pair(row, which, maps))
    images = []
    for index in range(len(frames)):
        sample = {name: values[index] for name, values in row.items()}
        images.append(_draw_pair(sample, which, maps))
    return Image.fromarray(_arrange_grid(images))


def render(frame: "ArrayLike", encoding: "Encoding | Mapping[str, Any]", *, like_libraw: bool = False) -> np.ndarray:
    """Render a frame as an upright colour image. Bayer planes are demosaiced, to twice their height and width.

    Args:
        frame: A (C, H, W) array or tensor. Floats in 0..1, such as a model's output, are taken as normalized.
            Integers, and floats far above 1, are taken as raw values.
        encoding: The frame's `Encoding`, or the dataset row that the frame belongs to.
        like_libraw: Whether to give Bayer planes LibRaw's default processing: brighten until 1% of the image is white,
            and apply the BT.709 curve. By default the exposure is unchanged, so that images can be compared.

    Returns:
        A (height, width, 3) uint8 RGB array, with the white balance and any colour matrix applied.

    Raises:
        UdcsitError: If the frame's channel count differs from the encoding's.

    Example:
        >>> row = load_dataset("udcsit", split="train")[0]
        >>> render(row["gt"], row).shape == (2 * row["gt"].shape[1], 2 * row["gt"].shape[2], 3)
        True
    """
    import cv2

    if not isinstance(encoding, Encoding):
        encoding = Encoding.from_row(encoding)
    values = to_numpy(frame)
    channel_count = len(encoding.black_level)
    if values.ndim != 3 or len(values) != channel_count:
        raise UdcsitError(f"frame must have the shape ({channel_count}, H, W); got {values.shape}")
    if _has_raw_values(values, encoding):
        values = encoding.normalize(values)

    is_bayer = channel_count == 4
    planes = _apply_white_balance(values, encoding)
    if is_bayer:
        conversion_code = getattr(cv2, f"COLOR_Bayer{bayer.format_pattern(encoding.bayer_cell)}2RGB_EA")
        linear_rgb = cv2.cvtColor(bayer.unpack(planes, encoding.bayer_cell), conversion_code)
    else:
        linear_rgb = cv2.merge(list(planes))
    if encoding.colour_matrix:
        linear_rgb = cv2.transform(linear_rgb, np.reshape(encoding.colour_matrix, (3, 3)))

    lookup_table = _create_libraw_table(linear_rgb) if like_libraw and is_bayer else _create_gamma_table(encoding.gamma)
    image = np.empty(linear_rgb.shape, np.uint8)
    for rows in _split_into_strips(linear_rgb.shape):
        lookup_table.take(linear_rgb[rows], out=image[rows], mode="clip")
    return _orient_image(image, encoding.orientation)


def to_rgb[Array: Any](frames: Array, white_balance: Iterable[float] | None = None, gamma: float = 2.2) -> Array:
    """Convert frames to display RGB of the same size and orientation. UDC-SIT's frames stay mirrored.

    Args:
        frames: A (..., C, H, W) array or tensor of floats in 0..1, with one, three or four channels.
        white_balance: The gains of red, green and blue. The default is UDC-SIT's for four planes, and otherwise 1.
        gamma: The display gamma. 1 leaves the values linear.

    Returns:
        (..., 3, H, W) RGB in 0..1.

    Raises:
        UdcsitError: If the frames are integers.

    Example:
        >>> transforms.to_rgb(torch.rand(2, 4, 8, 8)).shape
        torch.Size([2, 3, 8, 8])
    """
    rgb = compute_balanced_rgb(frames, white_balance).clip(0, 1)
    return rgb if gamma == 1 else rgb ** (1 / gamma)


def compute_balanced_rgb[Array: Any](frames: Array, white_balance: Iterable[float] | None) -> Array:
    """Return the white-balanced (..., 3, H, W) RGB of `frames`, without clipping. The arguments are as for `to_rgb`."""
    if "int" in str(frames.dtype):
        raise UdcsitError(f"frames must be floats in 0..1; got {frames.dtype}. For raw values, use `render`")
    channel_count = frames.shape[-3]
    rgb = bayer.convert_planes_to_rgb(frames)
    gains = (
        Encoding.create_default(channel_count).white_balance
        if white_balance is None
        else list(map(float, white_balance))
    )
    for channel, gain in enumerate(gains):
        rgb[..., channel, :, :] *= gain / min(gains)  # No gain is below 1, so saturated lights stay white.
    return rgb


def convert_frame_to_image(frame: np.ndarray, encoding: Encoding) -> np.ndarray:
    """Convert a (C, H, W) frame in 0..1 to an upright uint8 RGB image, without demosaicing."""
    color_matrix = np.reshape(encoding.colour_matrix, (-1, 3)).astype(np.float32)
    gamma_table = _create_gamma_table(encoding.gamma)
    image = np.empty((*frame.shape[1:], 3), np.uint8)
    for rows in _split_into_strips(frame.shape[1:]):
        linear_rgb = to_rgb(frame[:, rows], encoding.white_balance, gamma=1)
        if len(color_matrix):
            linear_rgb = np.tensordot(color_matrix, linear_rgb, 1).clip(0, 1)
        linear_rgb *= _UINT16_MAX
        channels = gamma_table.take(linear_rgb.astype(np.uint16))
        np.stack(list(channels), axis=-1, out=image[rows])
    return _orient_image(image, encoding.orientation)


def apply_orientation(planes: np.ndarray, orientation: int) -> np.ndarray:
    """Return an upright view of (..., H, W) frames or maps that are stored with the EXIF `orientation`."""
    is_transposed, row_step, column_step = _ORIENTATIONS[orientation]
    if is_transposed:
        planes = planes.swapaxes(-1, -2)
    return planes[..., ::row_step, ::column_step]


def to_numpy(values: Any) -> np.ndarray:
    """Convert an array-like or a tensor to an array. Integers keep their dtype, and other values become float32."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        if values.is_floating_point():
            values = values.float()  # NumPy has no bfloat16.
    array = np.asarray(values)
    return array if array.dtype.kind in "ui" else array.astype(np.float32, copy=False)


def _draw_pair(row: Mapping[str, Any], which: str, maps: bool) -> np.ndarray:
    """Return the requested frames of one row side by side, with any maps overlaid on the first."""
    frames = []
    for name in ("lq", "gt") if which == "both" else (which,):
        frame = to_numpy(row.get(name))
        # A missing GT is None or a frame of NaN, depending on the dataset's format.
        if frame.ndim == 3 and not np.isnan(frame[0, 0, 0]):
            frames.append(frame)
    if not frames:
        raise UdcsitError(f"pair {row.get('id')} has no {which!r} frame")
    encoding = _infer_encoding(row, len(frames[0]))
    images = []
    for frame in frames:
        if not _is_normalized(frame, row, encoding):
            frame = encoding.normalize(frame)
        images.append(convert_frame_to_image(frame, encoding))
    if maps:
        images[0] = _blend_overlay(images[0], _create_map_overlay(row, encoding.orientation))
    return np.hstack(images)


def _infer_encoding(row: Mapping[str, Any], channel_count: int) -> Encoding:
    """Return the encoding of a dataset's row, or the likely one of a loader's sample, which has at most the levels.

    A sample's Bayer planes are linear, and its other frames are nearly always gamma-encoded already.
    """
    if "orientation" in row:
        return Encoding.from_row(row)
    encoding = Encoding.create_default(channel_count)
    if channel_count != 4:
        encoding = replace(encoding, gamma=1.0)
    if "white_level" not in row:
        return encoding
    return replace(
        encoding,
        black_level=tuple(to_numpy(row["black_level"]).tolist()),
        white_level=float(row["white_level"]),
        tone_map="reinhard" if row["reinhard"] else "none",
    )


def _is_normalized(frame: np.ndarray, row: Mapping[str, Any], encoding: Encoding) -> bool:
    """Return whether a frame of `row` is in 0..1 already."""
    if AS_PLANES_COLUMN in row or "white_level" not in row:
        return True
    # A model's output may have replaced the frame in a row whose levels describe raw values.
    return frame.dtype.kind == "f" and encoding.tone_map == "none" and frame.max() < 2 < encoding.white_level


def _create_map_overlay(row: Mapping[str, Any], orientation: int) -> np.ndarray:
    """Composite a row's maps, in 0..255 or in 0..1, into an upright (H, W, 4) premultiplied RGBA image in 0..1."""
    overlay = np.zeros((1, 1, 4), np.float32)
    for (name, color), opacity in zip(MAP_COLORS.items(), _MAP_OPACITIES, strict=True):
        flare_map = to_numpy(row[name])
        if flare_map.ndim < 2:  # The map is null.
            continue
        max_value = 1 if flare_map.dtype.kind == "f" else 255
        fractions = np.nan_to_num(flare_map.reshape(flare_map.shape[-2:]) / max_value)
        alpha = opacity * apply_orientation(fractions, orientation)[..., None]
        overlay = overlay * (1 - alpha) + alpha * np.array([*color, 255]) / 255
    return overlay.astype(np.float32)


def _blend_overlay(image: np.ndarray, overlay: np.ndarray) -> np.ndarray:
    """Resize a premultiplied RGBA `overlay` to a uint8 RGB `image`, and composite it on top."""
    import cv2

    height, width, _ = image.shape
    overlay = cv2.resize(overlay, (width, height))
    blended = image * (1 - overlay[..., 3:]) + 255 * overlay[..., :3]
    return np.rint(blended).astype(np.uint8)


def _arrange_grid(images: list[np.ndarray]) -> np.ndarray:
    """Arrange `images` in row-major order in a roughly square grid with a white background."""
    row_height = max(image.shape[0] for image in images) + _GRID_GAP
    column_width = max(image.shape[1] for image in images) + _GRID_GAP
    column_count = min(len(images), math.ceil(math.sqrt(len(images) * row_height / column_width)))
    row_count = math.ceil(len(images) / column_count)
    grid = np.full((row_count * row_height - _GRID_GAP, column_count * column_width - _GRID_GAP, 3), 255, np.uint8)
    for index, image in enumerate(images):
        row, column = divmod(index, column_count)
        top, left = row * row_height, column * column_width
        grid[top : top + image.shape[0], left : left + image.shape[1]] = image
    return grid


def _has_raw_values(frame: np.ndarray, encoding: Encoding) -> bool:
    """Return whether `frame` needs normalizing. For HDR the maximum decides, since only highlights exceed 1."""
    if frame.dtype.kind != "f":
        return True
    level = frame.mean() if encoding.tone_map == "none" else frame.max()
    return bool(level > 2)


def _apply_white_balance(frame: np.ndarray, encoding: Encoding) -> np.ndarray:
    """Return a (C, H, W) frame in 0..1 as white-balanced, full-range uint16."""
    gains = np.array(encoding.white_balance, np.float32) / min(encoding.white_balance)
    if len(frame) == 4:
        gains = gains[list(bayer.PLANE_CHANNELS)]
    scale = _UINT16_MAX * gains[:, None, None]
    planes = np.empty(frame.shape, np.uint16)
    for rows in _split_into_strips(frame.shape[1:]):
        planes[:, rows] = (frame[:, rows] * scale).clip(0, _UINT16_MAX)
    return planes


@lru_cache(maxsize=8)
def _create_gamma_table(gamma: float) -> np.ndarray:
    """Return the lookup table from linear uint16 to gamma-encoded uint8."""
    levels = np.linspace(0, 1, _UINT16_MAX + 1)
    return np.rint(255 * levels ** (1 / gamma)).astype(np.uint8)


def _create_libraw_table(linear_rgb: np.ndarray) -> np.ndarray:
    """Return the lookup table from uint16 to uint8 for LibRaw's auto-brightness of `linear_rgb` and BT.709 curve."""
    white_level = np.quantile(linear_rgb[::3, ::3], 1 - _LIBRAW_CLIPPED_FRACTION, axis=(0, 1)).max()
    levels = np.linspace(0, 1, _UINT16_MAX + 1)
    levels = (levels * _UINT16_MAX / max(white_level, 256)).clip(0, 1)
    curve = np.where(levels < 0.018, 4.5 * levels, 1.099 * levels**0.45 - 0.099)
    return np.rint(255 * curve).astype(np.uint8)


def _split_into_strips(shape: tuple[int, ...]) -> list[slice]:
    """Return row slices of an (H, W, ...) `shape` that each fit the CPU cache."""
    height, width, *_ = shape
    strip_height = max(1, _STRIP_PIXEL_COUNT // width)
    return [slice(top, top + strip_height) for top in range(0, height, strip_height)]


def _orient_image(image: np.ndarray, orientation: int) -> np.ndarray:
    """Apply the EXIF `orientation` to an (H, W, 3) image, which OpenCV copies many times faster than NumPy."""
    import cv2

    is_transposed, row_step, column_step = _ORIENTATIONS[orientation]
    if is_transposed:
        image = cv2.transpose(image)
    flip_code = _OPENCV_FLIP_CODES.get((row_step, column_step))
    return image if flip_code is None else cv2.flip(image, flip_code)
