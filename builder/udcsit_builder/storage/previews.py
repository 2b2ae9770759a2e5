"""JPEG previews of a pair's frames, and the two structures that contain them.

A metadata table has the annotation columns and a preview of each frame. The `annotations` and `preview` configs are
written from it. A pair's review images are its previews and full-resolution close-ups, which the report shows.
"""

from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, Self

import cv2
import numpy as np
import pyarrow as pa
import pydantic

from udcsit_datasets.format.encoding import Encoding
from udcsit_datasets.format.manifest import ANNOTATIONS_CONFIG
from udcsit_datasets.format.schema import SplitSchema, build_arrow_schema, build_record_batch
from udcsit_datasets.image.visualization import apply_orientation, convert_frame_to_image

from ..analysis.close_ups import select_close_up_corners
from ..analysis.flare_maps import make_thumbnail
from .migrate_v1 import migrate_metadata_table

FRAME_COLUMNS = ("lq", "gt")
CLOSE_UP_SIZE = 192
MAX_CLOSE_UPS = 3
_PREVIEW_JPEG_QUALITY = 80
_CLOSE_UP_JPEG_QUALITY = 75
_CLOSE_UP_MEAN = 0.3
"""The mean normalized value to which a close-up is scaled."""
_INVERSE_ORIENTATIONS = {6: 8, 8: 6}
"""Every other EXIF orientation is its own inverse."""

type Jpegs = dict[str, bytes | None]
"""A JPEG for "lq" and for "gt", which is None if the pair has no GT."""
type WindowReader = Callable[[str, int, int, int, int], np.ndarray]
"""A function of (column, top, left, height, width) that returns the raw values of "lq" or "gt" in that window."""


def create_thumbnails(frames: Mapping[str, Any], encoding: Encoding) -> dict[str, np.ndarray]:
    """Downscale the input and, if `frames` has one, the GT."""
    return {column: make_thumbnail(frames[column], encoding) for column in FRAME_COLUMNS if column in frames}


def encode_previews(thumbnails: Mapping[str, np.ndarray], encoding: Encoding) -> Jpegs:
    """Render each thumbnail and encode it as a JPEG preview."""
    jpegs: Jpegs = {"gt": None}
    for column, frame in thumbnails.items():
        bgr_image = cv2.cvtColor(convert_frame_to_image(frame, encoding), cv2.COLOR_RGB2BGR)
        jpegs[column] = encode_jpeg(bgr_image, _PREVIEW_JPEG_QUALITY)
    return jpegs


def encode_jpeg(bgr_image: np.ndarray, quality: int) -> bytes:
    """Encode an (H, W, 3) image in OpenCV's channel order as a JPEG."""
    _, encoded = cv2.imencode(".jpg", bgr_image, [cv2.IMWRITE_JPEG_QUALITY, quality])
    return encoded.tobytes()


def decode_jpeg(jpeg: bytes, flags: int) -> np.ndarray:
    """Decode a JPEG with the `cv2.IMREAD_*` flags."""
    return cv2.imdecode(np.frombuffer(jpeg, np.uint8), flags)


def to_metadata_row(values: Mapping[str, Any], jpegs: Jpegs) -> dict[str, Any]:
    """Convert a row to a metadata row, in which previews replace the frames and the mask is None."""
    return {**values, "mask": None, **jpegs}


def build_metadata_table(metadata_rows: Sequence[Mapping[str, Any]], schema: SplitSchema) -> pa.Table:
    """Build a metadata table from metadata rows."""
    return pa.Table.from_batches([build_record_batch(metadata_rows, _build_metadata_schema(schema))])


@cache
def _build_metadata_schema(schema: SplitSchema) -> pa.Schema:
    preview_fields = [pa.field(column, pa.binary()) for column in FRAME_COLUMNS]
    return pa.schema([*build_arrow_schema(schema, ANNOTATIONS_CONFIG), *preview_fields])


def join_metadata_table(annotations: pa.Table, previews: pa.Table) -> pa.Table:
    """Join a split's `annotations` and `preview` tables into a metadata table."""
    table = migrate_metadata_table(annotations)
    for column in FRAME_COLUMNS:
        table = table.append_column(column, get_jpeg_column(previews, column))
    return table


def get_jpeg_column(previews: pa.Table, column: str) -> pa.ChunkedArray:
    """Return the `bytes` field of an image column of a `preview` table."""
    return previews[column].flatten()[0]


class ImagePair(pydantic.BaseModel, frozen=True):
    """Upright images of the same region of a pair's two frames.

    Attributes:
        lq: The input, as a Base64 JPEG.
        gt: The GT, as a Base64 JPEG, or None if the pair has none.
        height: The height of the upright region, in frame pixels.
        width: Its width.
    """

    lq: str
    gt: str | None
    height: int
    width: int

    @classmethod
    def from_jpegs(cls, jpegs: Jpegs, size: Sequence[int], orientation: int) -> Self:
        """Wrap the upright JPEGs of a region whose stored (height, width) is `size`."""
        images = {column: b64encode(jpeg).decode() if jpeg else None for column, jpeg in jpegs.items()}
        height, width = apply_orientation(np.broadcast_to(0, size), orientation).shape
        return cls.model_validate(images | {"height": height, "width": width})


class ReviewImages(pydantic.BaseModel, frozen=True):
    """The images with which a reviewer judges a pair. The workspace stores those of excluded pairs.

    Attributes:
        whole: The previews of the full frames.
        close_ups: Regions at full resolution.
        orientation: The EXIF orientation of the stored frames.
        applied_shift: The (dy, dx) by which the input's crop window was moved, if that is known.
    """

    whole: ImagePair
    close_ups: list[ImagePair] = []
    orientation: int
    applied_shift: tuple[int, int] | None


def render_review_images(values: Mapping[str, Any], jpegs: Jpegs) -> ReviewImages:
    """Render the review images of a row whose `values` include its frames."""
    encoding = Encoding.from_row(values)
    frame_size = values["lq"].shape[1:]

    def read_window(column: str, top: int, left: int, height: int, width: int) -> np.ndarray:
        return values[column][:, top : top + height, left : left + width]

    return ReviewImages(
        whole=ImagePair.from_jpegs(jpegs, frame_size, encoding.orientation),
        close_ups=render_close_ups(read_window, jpegs, frame_size, encoding, CLOSE_UP_SIZE, MAX_CLOSE_UPS),
        orientation=encoding.orientation,
        applied_shift=values["applied_shift"],
    )


def render_close_ups(
    read_window: WindowReader,
    jpegs: Jpegs,
    frame_size: Sequence[int],
    encoding: Encoding,
    close_up_size: int,
    max_count: int,
) -> list[ImagePair]:
    """Render up to `max_count` square regions that show misalignment, which are located in the previews `jpegs`.

    The brightness of each image is normalized independently, so the input and the GT differ mainly in position. A pair
    has no close-ups if it lacks a GT, or if a side of its frames is shorter than twice `close_up_size`.
    """
    if not jpegs["gt"] or min(frame_size) < 2 * close_up_size:
        return []
    inverse_orientation = _INVERSE_ORIENTATIONS.get(encoding.orientation, encoding.orientation)
    upright_images = [decode_jpeg(jpeg, cv2.IMREAD_REDUCED_GRAYSCALE_2) for jpeg in jpegs.values() if jpeg]
    gray_images = [np.ascontiguousarray(apply_orientation(image, inverse_orientation)) for image in upright_images]

    def render_window(column: str, top: int, left: int) -> bytes:
        values = encoding.normalize(read_window(column, top, left, close_up_size, close_up_size))
        gain = np.float32(_CLOSE_UP_MEAN / max(values.mean(), 0.01))
        rgb_image = convert_frame_to_image(values * gain, encoding)
        return encode_jpeg(rgb_image[..., ::-1], _CLOSE_UP_JPEG_QUALITY)

    close_ups = []
    for top, left in select_close_up_corners(gray_images, frame_size, close_up_size, max_count):
        close_up_jpegs: Jpegs = {column: render_window(column, top, left) for column in FRAME_COLUMNS}
        close_ups.append(ImagePair.from_jpegs(close_up_jpegs, (close_up_size, close_up_size), orientation=1))
    return close_ups
