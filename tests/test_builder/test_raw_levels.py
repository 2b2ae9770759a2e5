"""A raw file is read with the levels and Bayer pattern in its tags, or is rejected."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.dng import write_dng
from support.pairs import generate_scene
from udcsit_builder import build, read_frame
from udcsit_datasets import UdcsitError, load_dataset
from udcsit_datasets.format.encoding import Encoding
from udcsit_datasets.image.bayer import unpack

IRRADIANCE = generate_scene(0, (96, 128))[0] / 900
TEN_BIT_LEVELS = (64, 1023)
FOURTEEN_BIT_LEVELS = (1024, 16368)
BLACK_LEVEL_DELTA_H_TAG = 50715
BLACK_LEVEL_DELTA_V_TAG = 50716
LINEAR_RESPONSE_LIMIT_TAG = 50734


def write_scaled_dng(path, irradiance, levels, **options):
    """Write a DNG file that maps `irradiance` from 0..1 to `levels`, which is (black level, white level)."""
    black_level, white_level = levels
    raw_values = black_level + irradiance * (white_level - black_level)
    if "dtype" not in options:
        raw_values = np.rint(raw_values)
    return write_dng(path, raw_values, black_levels=(black_level,) * 4, white_level=white_level, **options)


def build_row(directory, **options):
    """Build `directory`/source without alignment, and return the first row."""
    output = build(directory / "source", directory / "out", align="none", **options).output
    return load_dataset(output)["train"][0]


def normalize_mosaic(pixels, encoding):
    return unpack(encoding.normalize(pixels), encoding.bayer_cell)


def apply_color_filters(irradiance, filter_size, offset=0):
    """Return `irradiance` behind an RGGB filter array in which one filter covers `filter_size`×`filter_size` pixels."""
    rows, columns = (np.indices(irradiance.shape) + offset) // filter_size % 2
    return irradiance * np.array([0.5, 1, 0.6])[rows + columns]


@pytest.mark.parametrize(
    ("tag", "shape"), [(BLACK_LEVEL_DELTA_H_TAG, (32, 1200)), (BLACK_LEVEL_DELTA_V_TAG, (1200, 32))]
)
def test_black_level_includes_over_1024_deltas(tmp_path, tag, shape):
    deltas = (tag, "2i", 1200, (0, 1) * 600 + (8, 1) * 600)
    path = write_dng(tmp_path / "a.dng", np.full(shape, 900), extra_tags=[deltas])
    assert read_frame(path).encoding.black_level == (68,) * 4


@pytest.mark.parametrize("margins", [(0, 0), (4, 6)])
@pytest.mark.parametrize("peak", [1, 2])
@pytest.mark.parametrize("levels", [(0, 1), (0.05, 1), (64, 1023), (1024, 65535)])
def test_float_dng_normalizes_by_its_own_levels(tmp_path, levels, peak, margins):
    path = write_scaled_dng(tmp_path / "a.dng", peak * IRRADIANCE, levels, dtype="f4", margins=margins)
    np.testing.assert_allclose(normalize_mosaic(*read_frame(path)), (peak * IRRADIANCE).clip(0, 1), atol=1e-6)


def test_float_dng_builds_without_quantization(tmp_path):
    for role in ("GT", "input"):
        write_scaled_dng(tmp_path / "source" / role / "a.dng", IRRADIANCE, (0, 1), dtype="f4")
    row = build_row(tmp_path)
    np.testing.assert_array_equal(unpack(row["gt"], tuple(row["bayer_cell"])), np.float32(IRRADIANCE), strict=True)


def test_linear_response_limit_sets_the_saturation_threshold(tmp_path):
    mosaic = np.full((128, 128), 900)
    mosaic[:64] = 3685
    linear_response_limit = (LINEAR_RESPONSE_LIMIT_TAG, "2I", 1, (9, 10))
    for role in ("GT", "input"):
        write_dng(
            tmp_path / "source" / role / "a.dng", mosaic, black_levels=(0,) * 4, extra_tags=[linear_response_limit]
        )
    assert build_row(tmp_path)["saturated_map"].mean() == pytest.approx(255 / 2)


@pytest.mark.parametrize(
    ("gt_levels", "input_levels"),
    [(FOURTEEN_BIT_LEVELS, TEN_BIT_LEVELS), (TEN_BIT_LEVELS, FOURTEEN_BIT_LEVELS), ((256, 4095), (0, 4095))],
)
def test_each_frame_normalizes_by_its_own_levels(tmp_path, gt_levels, input_levels):
    paths = {
        "gt": write_scaled_dng(tmp_path / "source/GT/a.dng", IRRADIANCE, gt_levels),
        "lq": write_scaled_dng(tmp_path / "source/input/a.dng", 0.7 * IRRADIANCE, input_levels),
    }
    row = build_row(tmp_path)
    encoding = Encoding.from_row(row)
    half_step = 0.501 / (encoding.white_level - encoding.black_level[0])
    for column, path in paths.items():
        expected = normalize_mosaic(*read_frame(path))
        np.testing.assert_allclose(normalize_mosaic(row[column], encoding), expected, atol=half_step)
        assert len(np.unique(row[column])) == len(np.unique(expected))


@pytest.mark.parametrize(
    "options",
    [{"black_level": 1024, "white_level": 16368}, {"black_level": 64}, {"white_level": 16368}, {"black_level": 0}],
)
def test_one_option_cannot_override_two_different_levels(tmp_path, options):
    write_scaled_dng(tmp_path / "source/GT/a.dng", IRRADIANCE, FOURTEEN_BIT_LEVELS)
    write_scaled_dng(tmp_path / "source/input/a.dng", IRRADIANCE, TEN_BIT_LEVELS)
    with pytest.raises(UdcsitError, match=r"input/a\.dng: .*--black-level"):
        build_row(tmp_path, **options)


def test_black_level_above_every_value_is_rejected(tmp_path):
    path = write_scaled_dng(tmp_path / "a.dng", IRRADIANCE, TEN_BIT_LEVELS)
    with pytest.raises(UdcsitError, match="would load as 0"):
        read_frame(path, black_level=1024, white_level=16368)


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("filter_size", [2, 3, 4])
def test_filters_that_cover_several_pixels_are_rejected(tmp_path, filter_size, offset):
    path = write_scaled_dng(tmp_path / "a.dng", apply_color_filters(IRRADIANCE, filter_size, offset), TEN_BIT_LEVELS)
    with pytest.raises(UdcsitError, match=r"a\.dng: its samples contradict .* Quad Bayer"):
        read_frame(path)


def test_pattern_with_wrong_green_positions_is_rejected(tmp_path):
    irradiance = apply_color_filters(IRRADIANCE[::2, ::2].repeat(2, 0).repeat(2, 1), 1)
    path = write_scaled_dng(tmp_path / "a.dng", irradiance, TEN_BIT_LEVELS, pattern="GRBG")
    with pytest.raises(UdcsitError, match="correct its CFAPattern"):
        read_frame(path)


@given(
    seed=st.integers(0, 99),
    exposure=st.sampled_from([0, 0.01, 0.3, 1]),
    noise=st.sampled_from([0, 0.002, 0.03]),
    stripe_period=st.integers(1, 9),
)
def test_bayer_mosaic_is_accepted(tmp_path_factory, seed, exposure, noise, stripe_period):
    stripes = np.where(np.arange(128) % stripe_period, 0.5, 1)
    irradiance = apply_color_filters(generate_scene(seed, (96, 128))[0] / 900 * stripes * exposure, 1)
    irradiance += np.random.default_rng(seed).normal(0, noise, irradiance.shape)
    path = write_scaled_dng(tmp_path_factory.mktemp("raw") / "a.dng", irradiance.clip(-0.06, 1), FOURTEEN_BIT_LEVELS)
    assert read_frame(path).pixels.shape == (4, 48, 64)
