"""Interpreting stored frames: normalization, Bayer packing, orientation and previews."""

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from udcsit_builder.sources.official import OFFICIAL_ENCODING
from udcsit_datasets import preview
from udcsit_datasets.format.encoding import Encoding
from udcsit_datasets.image.bayer import UDCSIT_CELL, pack, unpack
from udcsit_datasets.image.visualization import apply_orientation


def test_preview_matches_the_official_image_without_its_mirroring(samples_directory, real_split):
    row = real_split[2]
    with Image.open(samples_directory / "previews/validation/input" / f"{row['id']}.png") as image:
        official_pixels = np.asarray(image.convert("RGB"), int)
    preview_pixels = np.asarray(preview(row | OFFICIAL_ENCODING.to_row(), "lq"), int)
    assert np.abs(preview_pixels - official_pixels[:, ::-1]).mean() < 0.5
    assert preview_pixels.min(axis=-1).max() == 255


def test_default_preview_shows_both_frames_side_by_side(real_split):
    assert preview(real_split[2]).size == (2 * 319, 446)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_apply_orientation_matches_pillow_exif_transpose(orientation):
    pixels = np.arange(6, dtype=np.uint8).reshape(2, 3)
    image = Image.fromarray(pixels)
    image.getexif()[ExifTags.Base.Orientation] = orientation
    np.testing.assert_array_equal(apply_orientation(pixels, orientation), ImageOps.exif_transpose(image))


def test_official_planes_are_a_transposed_grbg_mosaic():
    mosaic = np.arange(24).reshape(4, 6)
    sensor_planes = np.stack([mosaic[0::2, 0::2], mosaic[0::2, 1::2], mosaic[1::2, 0::2], mosaic[1::2, 1::2]])
    official_planes = sensor_planes.swapaxes(1, 2)
    np.testing.assert_array_equal(unpack(official_planes, UDCSIT_CELL), mosaic.T)
    np.testing.assert_array_equal(pack(mosaic.T, UDCSIT_CELL), official_planes)


def test_normalize_scales_and_clips_to_the_black_and_white_levels():
    raw_values = np.array([[[0, 64, 564, 1064, 2000]]], np.uint16)
    assert Encoding((64.0,), 1064).normalize(raw_values).tolist() == [[[0, 0, 0.5, 1, 1]]]
    assert Encoding((0.0,), 128).normalize(raw_values).tolist() == [[[0, 0.5, 1, 1, 1]]]


def test_normalize_applies_the_reinhard_tone_map():
    encoding = Encoding((0.0,), 500, tone_map="reinhard")
    assert encoding.normalize(np.float32([[[0, 0.25, 0.75]]])).tolist() == [[[0, 0.5, 0.75]]]


@pytest.mark.parametrize(
    ("dtype", "white_level"), [("u1", 255), ("u1", 1023), ("u2", 1023), ("u2", 65535), ("u2", 999.5)]
)
def test_normalize_equals_float32_division_for_every_raw_value(dtype, white_level):
    raw_values = (np.arange(3 * 301 * 299) % (int(white_level) + 1)).astype(dtype).reshape(3, 301, 299)
    normalized = Encoding.create_default(3, white_level).normalize(raw_values)
    np.testing.assert_array_equal(normalized, raw_values / np.float32(white_level), strict=True)
