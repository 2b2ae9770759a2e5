"""A frame's levels, plane order, orientation and size come from the file, the user or a measurement."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from support.downloads import save_png
from support.pairs import assert_contains_pairs, make_pair, make_source, read_stored_columns, save_frame, write_lines
from udcsit_builder import build
from udcsit_builder.sources.model import SourceFile
from udcsit_builder.sources.readers.images import ImageReader
from udcsit_datasets import UdcsitError, load_dataset, preview
from udcsit_datasets.image.bayer import SENSOR_CELLS, pack, unpack
from udcsit_datasets.io.pair_table import PairTable

FRAME_SIZE = (160, 130)
TRANSPOSED_FRAME_SIZE = FRAME_SIZE[::-1]
RGGB_PLANE_INDICES = [1, 0, 3, 2]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_npy_pairs(directory, pair_ids=(1, 2, 3), size=FRAME_SIZE, transform=None):
    """Save generated pairs as (C, H, W) arrays, after applying `transform` to each frame. Return the pairs by id."""
    pairs = {}
    for pair_id in pair_ids:
        frames = make_pair(pair_id, size)
        if transform is not None:
            frames = tuple(map(transform, frames))
        for role, frame in zip(("GT", "input"), frames, strict=True):
            role_directory = Path(directory, role)
            role_directory.mkdir(parents=True, exist_ok=True)
            np.save(role_directory / f"{pair_id}.npy", frame)
        pairs[str(pair_id)] = frames
    return pairs


def read_normalized_gt():
    """Return the first training GT of the dataset `udcsit`, as a model receives it."""
    return PairTable.from_dataset(load_dataset("udcsit", split="train")).read_normalized_frame("gt", 0)


def darken_frame(frame):
    return frame // 5


def make_orientation_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


@pytest.mark.parametrize("options", [{}, {"dtype": "float32"}, {"white_level": 1}])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_normalized_floats_build_with_or_without_options(dtype, options):
    pairs = write_npy_pairs("source", transform=lambda frame: (frame / 1023).astype(dtype))
    build("source", **options)
    gt, _ = pairs["1"]
    np.testing.assert_allclose(read_normalized_gt(), gt, rtol=1e-7)
    assert build("source", **options).shards_written == 0


def test_normalized_frame_among_raw_values_is_rejected():
    pairs = write_npy_pairs("source")
    _, lq = pairs["2"]
    save_frame(Path("source/input/2.npy"), lq / 1023)
    for options in ({}, {"dtype": "float32"}):
        with pytest.raises(UdcsitError, match=r"input/2\.npy: it holds"):
            build("source", **options)


@pytest.mark.parametrize("options", [{}, {"dtype": "float32", "white_level": 1}])
def test_floats_from_minus_one_to_one_are_rejected(options):
    make_source(Path("source"), {"1": [frame / 511.5 - 1 for frame in make_pair(1, FRAME_SIZE)]})
    with pytest.raises(UdcsitError, match=r"1\.npy.*far below black"):
        build("source", **options)


def test_noise_below_the_black_level_is_kept():
    gt = make_pair(1, FRAME_SIZE)[0] / 1023
    gt[..., :61] = 0
    lq = gt + np.random.default_rng(0).normal(0, 0.1, gt.shape)
    make_source(Path("source"), {"1": (gt, lq)})
    build("source", align="none")
    assert load_dataset("udcsit", split="train")[0]["lq"].min() < -0.3


def test_10_bit_values_in_16_bit_images_require_a_white_level():
    gt, lq = make_pair(1, FRAME_SIZE)
    for role, frame in (("GT", gt), ("input", lq)):
        Path("source", role).mkdir(parents=True)
        cv2.imwrite(f"source/{role}/1.png", frame[:3].transpose(1, 2, 0))
    with pytest.raises(UdcsitError, match="such as --white-level 1023"):
        build("source")
    build("source", white_level=1023)
    np.testing.assert_allclose(read_normalized_gt(), gt[2::-1] / 1023, rtol=1e-6)


def test_dark_frames_require_a_white_level_or_one_bright_frame():
    write_npy_pairs("source", range(1, 12), transform=darken_frame)
    with pytest.raises(UdcsitError, match="--white-level 1023 if the frames are that dark"):
        build("source")
    assert build("source", "explicit-level", white_level=1023).pairs == {"train": 11}

    write_npy_pairs("source", [2])  # The initial sample of the frames skips this pair.
    assert build("source").pairs == {"train": 11}

    write_npy_pairs("source", [12], transform=darken_frame)
    assert build("source").pairs == {"train": 12}


def test_official_dataset_uses_its_known_levels_without_checks():
    write_npy_pairs("source", [7], (1792, 1280), transform=lambda frame: darken_frame(frame[RGGB_PLANE_INDICES]))
    write_lines(Path("source/annotation_udc_sit.csv"), "Filename,Streak", "7,1")
    build("source", black_level=9)
    assert read_stored_columns("udcsit", "white_level", "black_level") == {"train/7": (1023, [0] * 4)}


def test_14_bit_rggb_is_rejected_until_levels_and_planes_are_given(run_udcsit):
    def scale_to_14_bits(frame):
        return (frame.clip(100) - 100) * 15

    write_npy_pairs("source", transform=lambda frame: scale_to_14_bits(frame)[RGGB_PLANE_INDICES] + 512)
    arguments = []
    for suggested_option in ("--white-level 16383", "--planes RGGB", "--black-level 512"):
        message, _ = run_udcsit("build", "source", *arguments)
        assert suggested_option in message
        arguments += suggested_option.split()
    status, _ = run_udcsit("build", "source", *arguments)
    assert status == 0
    gt, _ = make_pair(1, FRAME_SIZE)
    np.testing.assert_allclose(read_normalized_gt(), scale_to_14_bits(gt) / (16383 - 512), rtol=1e-6)


@pytest.mark.parametrize(
    ("planes", "bayer_cell", "expected_pattern"),
    [*((pattern, (0, 1, 2, 3), pattern) for pattern in SENSOR_CELLS), ("rgbg", (0, 1, 3, 2), "RGGB")],
)
def test_planes_and_black_levels_keep_their_mosaic_positions(planes, bayer_cell, expected_pattern):
    mosaic = np.random.default_rng(0).integers(9, 1000, (64, 64))
    save_frame(Path("source/test/input/1.npy"), pack(mosaic, bayer_cell))
    black_levels = (1, 2, 3, 4)
    build("source", planes=planes, black_level=black_levels)
    row = load_dataset("udcsit")["test"][0]
    assert row["bayer_pattern"] == expected_pattern
    assert row["orientation"] == 1
    np.testing.assert_array_equal(unpack(row["lq"], tuple(row["bayer_cell"])), mosaic)
    assert row["black_level"][row["bayer_cell"]].tolist() == [black_levels[index] for index in bayer_cell]


@pytest.mark.parametrize(
    ("option", "expected_message"),
    [("--planes RGB", "such as RGGB"), ("--black-level 2000", "not below"), ("--black-level=-1", "at least 0")],
)
def test_invalid_planes_or_black_level_is_rejected(run_udcsit, option, expected_message):
    write_npy_pairs("source")
    message, _ = run_udcsit("build", "source", *option.split())
    assert expected_message in message


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_image_reader_applies_the_exif_orientation(tmp_path, orientation, suffix):
    exif = make_orientation_exif(orientation)
    pixels = save_png(tmp_path / "untagged.png", 0).transpose(1, 2, 0)
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(pixels).save(path, exif=exif, quality=100, subsampling=0)
    tagged_image = Image.fromarray(pixels)
    tagged_image.info["exif"] = exif.tobytes()
    expected = np.asarray(ImageOps.exif_transpose(tagged_image)).transpose(2, 0, 1)

    reader = ImageReader(SourceFile.from_path(path))
    assert reader.read_header().shape == expected.shape
    np.testing.assert_allclose(reader.read_frame().pixels, expected.astype(int), atol=4)


@pytest.mark.parametrize("chunk_type", [b"eXIf", b"iTXt"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_png_orientation_after_the_pixel_data_is_applied(tmp_path, orientation, chunk_type):
    if chunk_type == b"eXIf":
        chunk_data = make_orientation_exif(orientation).tobytes().removeprefix(b"Exif\0\0")
    else:
        chunk_data = f'XML:com.adobe.xmp\0\0\0\0\0<rdf:Description tiff:Orientation="{orientation}"/>'.encode()
    path = tmp_path / "a.png"
    save_png(path, 0)
    content = path.read_bytes()
    end_chunk_offset = len(content) - 12  # The IEND chunk has 12 bytes.
    with path.open("wb") as output:
        output.write(content[:end_chunk_offset])
        PngImagePlugin.putchunk(output, chunk_type, chunk_data)
        output.write(content[end_chunk_offset:])
    with Image.open(path) as image:
        expected = np.asarray(ImageOps.exif_transpose(image)).transpose(2, 0, 1)

    reader = ImageReader(SourceFile.from_path(path))
    assert reader.read_header().shape == expected.shape
    np.testing.assert_array_equal(reader.read_frame().pixels, expected)


@pytest.mark.parametrize("options", [{}, {"crop": (150, 120), "align": "none"}])
def test_portrait_and_landscape_frames_build_into_one_split(options):
    pairs = write_npy_pairs("source", (1, 2))
    pairs |= write_npy_pairs("source", [3], TRANSPOSED_FRAME_SIZE)
    build("source", **options)
    pairs |= write_npy_pairs("added", (4, 5, 6, 7), TRANSPOSED_FRAME_SIZE)
    build(["udcsit", "added"])
    for row in load_dataset("udcsit")["train"]:
        source_gt, _ = pairs[row["id"]]
        if "crop" in options:
            source_gt = source_gt[:, 5:-5, 5:-5]
        unrotated_row = row | {"gt": source_gt, "orientation": 1}
        np.testing.assert_array_equal(preview(row, "gt"), preview(unrotated_row, "gt"))
        mosaic = unpack(row["gt"], tuple(row["bayer_cell"]))
        if row["orientation"] != 1:
            mosaic = np.rot90(mosaic, -1)
        np.testing.assert_array_equal(mosaic, unpack(source_gt, SENSOR_CELLS["GRBG"]))


def test_aligned_frames_stay_uncropped_when_a_mismatched_pair_is_excluded():
    pairs = write_npy_pairs("source/train")
    gt, _ = make_pair(4, FRAME_SIZE)
    _, unrelated_lq = make_pair(5, FRAME_SIZE)
    make_source(Path("source/train"), {"4": (gt, unrelated_lq)})
    _, test_lq = make_pair(9, (200, 200))
    save_frame(Path("source/test/input/9.npy"), test_lq)

    summary = build("source")
    assert [excluded_pair.id for excluded_pair in summary.left_out] == ["4"]
    assert_contains_pairs({"train": load_dataset(split="train")}, pairs)
    assert load_dataset(split="test")[0]["lq"].shape == (4, 200, 200)


@settings(max_examples=6)
@given(shifted_id=st.integers(1, 9), is_added_later=st.booleans())
def test_one_shifted_pair_at_any_index_causes_all_pairs_to_be_cropped(tmp_path_factory, shifted_id, is_added_later):
    directory = tmp_path_factory.mktemp("shifted")
    source = directory / "source"
    output_directory = directory / "out"
    aligned_ids = [pair_id for pair_id in range(1, 10) if pair_id != shifted_id]
    aligned_pairs = make_source(source, aligned_ids, FRAME_SIZE)
    if is_added_later:
        build(source, output_directory)
    gt, lq = make_pair(shifted_id, FRAME_SIZE, (0, 2))
    make_source(source, {str(shifted_id): (gt, lq)})
    expected = {pair_id: [frame[:, 32:128, 33:97] for frame in pair] for pair_id, pair in aligned_pairs.items()}
    expected[str(shifted_id)] = [gt[:, 32:128, 33:97], lq[:, 32:128, 35:99]]

    build(source, output_directory)
    assert_contains_pairs(load_dataset(output_directory), expected)
    assert build(source, output_directory).shards_written == 0


@pytest.mark.parametrize(("split", "expected_shape"), [("train", (4, 96, 64)), ("test", (4, *FRAME_SIZE))])
def test_aligned_source_is_cropped_only_in_a_split_with_shifted_pairs(split, expected_shape):
    make_source(Path("shifted"), {"9": make_pair(9, FRAME_SIZE, (3, 3))})
    write_npy_pairs(split)
    assert build(["shifted", split]).manifest.splits[split].shape == expected_shape
