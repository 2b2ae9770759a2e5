"""Tests of reading camera RAW files, and of builds from them."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import rawpy

from support.dng import SERIAL_NUMBER, write_dng
from support.pairs import generate_scene
from udcsit_builder import build
from udcsit_builder.sources.model import SourceFile
from udcsit_builder.sources.readers.camera import CameraRawReader
from udcsit_datasets import UdcsitError, load_dataset, preview
from udcsit_datasets.image.bayer import unpack

# DNG tag numbers.
BLACK_LEVEL_DELTA_V = 50716
COLOR_MATRIX_1 = 50721
CALIBRATION_ILLUMINANT_1 = 50778


def read_raw_frame(path):
    return CameraRawReader(SourceFile.from_path(path)).read_frame()


def build_first_row(source, output_directory, **options):
    """Build a dataset, and return the first row of its train split."""
    return load_dataset(build(source, output_directory, **options).output)["train"][0]


@pytest.mark.parametrize("margins", [(0, 0), (4, 6), (3, 0), (0, 5), (1, 1)])
@pytest.mark.parametrize("pattern", ["RGGB", "GRBG", "GBRG", "BGGR"])
def test_planes_are_in_grbg_order_with_per_plane_black_levels(tmp_path, pattern, margins):
    # XOR with the position of red maps each position in the Bayer cell to the equivalent position in RGGB.
    rggb_plane_indices = np.array([1, 0, 3, 2])
    plane_indices = rggb_plane_indices[np.arange(4) ^ pattern.index("R")]
    # The thousands digit of a raw value is the index of its expected plane.
    mosaic = np.tile(1000 * plane_indices.reshape(2, 2), (32, 40))
    mosaic += np.random.default_rng(0).integers(100, 900, (64, 80))
    path = write_dng(tmp_path / "a.dng", mosaic, pattern, margins, black_levels=(60 + plane_indices).tolist())
    pixels, encoding = read_raw_frame(path)
    assert [set(np.unique(plane // 1000)) for plane in pixels] == [{0}, {1}, {2}, {3}]
    assert encoding.black_level == (60, 61, 62, 63)
    assert encoding.white_level == 4095
    assert CameraRawReader(SourceFile.from_path(path)).read_header().shape == pixels.shape
    unpacked_mosaic = unpack(pixels, encoding.bayer_cell)
    height, width = unpacked_mosaic.shape
    top, left = (margin % 2 for margin in margins)  # LibRaw starts the visible area at an even offset.
    np.testing.assert_array_equal(unpacked_mosaic, mosaic[top : top + height, left : left + width])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_preview_orientation_matches_libraw(tmp_path, orientation):
    mosaic = np.full((64, 96), 64)
    mosaic[:32:2, :48:2] = 2000  # The top-left quadrant is red.
    for role in ("GT", "input"):
        write_dng(tmp_path / "source" / role / "a.dng", mosaic, orientation=orientation)
    row = build_first_row(tmp_path / "source", tmp_path / "out", align="none")
    with rawpy.imread(str(tmp_path / "source" / "input" / "a.dng")) as raw:
        expected_image = raw.postprocess(half_size=True, use_camera_wb=True, output_color=rawpy.ColorSpace.raw)
    np.testing.assert_array_equal(np.asarray(preview(row, "gt")) > 128, expected_image > 128)


@pytest.mark.parametrize(
    ("file_name", "shape", "black_level", "white_level"),
    [("CRW_0117.CRW", (4, 860, 1156), 32, 1023), ("colorchart.dng", (4, 578, 867), 2056, 15000)],
)
def test_real_raw_file_is_decoded_with_its_levels(samples_directory, file_name, shape, black_level, white_level):
    path = samples_directory / "raw" / file_name
    pixels, encoding = read_raw_frame(path)
    assert pixels.shape == shape
    assert encoding.white_level == white_level
    assert encoding.black_level == pytest.approx([black_level] * 4, abs=1)
    with rawpy.imread(str(path)) as raw:
        for plane_index, libraw_color_index in ((1, 0), (2, 2)):  # Red and blue.
            expected_values = raw.raw_image_visible[raw.raw_colors_visible == libraw_color_index]
            np.testing.assert_array_equal(pixels[plane_index].ravel(), expected_values)


@pytest.mark.parametrize(("file_name", "message"), [("sample_1mp.dng", "LinearRaw"), ("GOPR0024.GPR", "cannot decode")])
def test_build_rejects_unsupported_real_raw_file(samples_directory, tmp_path, file_name, message):
    for role in ("GT", "input"):
        (tmp_path / "source" / role).mkdir(parents=True)
        shutil.copy(samples_directory / "raw" / file_name, tmp_path / "source" / role)
    with pytest.raises(UdcsitError, match=f"{file_name}: .*{message}"):
        build(tmp_path / "source", tmp_path / "out")


@pytest.mark.parametrize("pattern", ["GGRGGBGGBGGRBRGRBGGGBGGRGGRGGBRBGBRG", "CMYG", "RGBB"])
def test_non_bayer_mosaic_is_rejected(tmp_path, pattern):
    path = write_dng(tmp_path / "a.dng", np.full((96, 96), 99), pattern)
    with pytest.raises(UdcsitError, match=r"a\.dng: it has no Bayer mosaic"):
        read_raw_frame(path)


def write_numbered_captures(directory):
    """Write a GT and an input, shifted by (3, -5), with the directory layout and file names of a camera."""
    mosaic = generate_scene(0, (400, 340))[0]
    write_dng(directory / "100" / "IMG_0001.DNG", mosaic[20:-20, 20:-20] + 64)
    write_dng(directory / "100" / "IMG_0002.DNG", 0.6 * mosaic[14:-26, 30:-10] + 90)


@pytest.fixture(scope="module")
def pair_list_build(tmp_path_factory):
    """A build whose source is a pair list: the `root` of all its files, its `output` directory and its only `row`."""
    root = tmp_path_factory.mktemp("pair-list")
    write_numbered_captures(root / "DCIM")
    pair_list = root / "DCIM" / "shots.csv"
    pair_list.write_text("Name;Ground truth;Input;Streak\nhall;100\\img_0001.dng;IMG_0002;yes\n")
    return SimpleNamespace(root=root, output=root / "out", row=build_first_row(pair_list, root / "out"))


def test_pair_list_pairs_numbered_files(pair_list_build):
    row = pair_list_build.row
    assert (row["id"], row["streak"], row["bayer_pattern"]) == ("hall", True, "RGGB")
    assert row["shift"] == pytest.approx([3, -5], abs=0.1)


def test_output_contains_no_serial_number_or_local_path(pair_list_build):
    content = b"".join(path.read_bytes() for path in pair_list_build.output.rglob("*") if path.is_file())
    assert SERIAL_NUMBER.encode() not in content
    assert str(pair_list_build.root).encode() not in content


def test_build_rejects_pair_list_that_names_a_missing_file(tmp_path):
    write_numbered_captures(tmp_path / "DCIM")
    pair_list = tmp_path / "DCIM" / "shots.csv"
    pair_list.write_text("gt,input\nIMG_0001,IMG_0003\n")
    with pytest.raises(UdcsitError, match="row 2: no file is named 'IMG_0003'"):
        build(tmp_path / "DCIM", tmp_path / "out", pairs=pair_list)


@pytest.mark.parametrize(("white_level", "max_value"), [(None, 1023), (1100, 1100), (2047, 2047)])
def test_raw_values_are_clipped_only_to_the_effective_white_level(tmp_path, white_level, max_value):
    mosaic = np.random.default_rng(0).integers(0, 1100, (64, 80))
    for role in ("GT", "input"):
        write_dng(tmp_path / "source" / role / "a.dng", mosaic, black_levels=(0,) * 4, white_level=1023)
    row = build_first_row(tmp_path / "source", tmp_path / "out", align="none", white_level=white_level)
    np.testing.assert_array_equal(unpack(row["gt"], tuple(row["bayer_cell"])), mosaic.clip(0, max_value))


def test_black_levels_include_fractional_parts_and_row_deltas(tmp_path):
    delta_tag = (BLACK_LEVEL_DELTA_V, "2i", 64, [1, 2, -1, 4] * 32)
    path = write_dng(
        tmp_path / "a.dng", np.full((64, 80), 900), black_levels=(63.75, 64.5, 64.25, 65), extra_tags=[delta_tag]
    )
    assert read_raw_frame(path).encoding.black_level == (65, 64.25, 64.75, 64)


def write_dng_with_color_matrix(path):
    rationals = [term for numerator in (67, -6, -10, -43, 124, 20, -9, 21, 57) for term in (numerator, 100)]
    tags = [(COLOR_MATRIX_1, "2i", 9, rationals), (CALIBRATION_ILLUMINANT_1, "H", 1, 21)]
    mosaic = np.tile([[900, 700], [700, 300]], (32, 40))
    return write_dng(path, mosaic, extra_tags=tags)


@pytest.mark.parametrize("sample_name", ["generated", "CRW_0117.CRW", "colorchart.dng"])
def test_preview_colors_match_libraw(sample_name, request, tmp_path):
    if sample_name == "generated":
        path = write_dng_with_color_matrix(tmp_path / "a.dng")
    else:
        path = request.getfixturevalue("samples_directory") / "raw" / sample_name
    pixels, encoding = read_raw_frame(path)
    image = np.asarray(preview({"gt": pixels, **encoding.to_row()}, "gt"), float)
    with rawpy.imread(str(path)) as raw:
        linear_image = raw.postprocess(
            half_size=True, use_camera_wb=True, no_auto_bright=True, adjust_maximum_thr=0, gamma=(1, 1), output_bps=16
        )
    expected_image = (linear_image / 65535) ** (1 / 2.2) * 255
    assert len(encoding.colour_matrix) == 9
    assert np.abs(image - expected_image).mean() < 1
