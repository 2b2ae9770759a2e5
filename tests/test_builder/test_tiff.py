"""The TIFF reader returns exactly the samples that were written, in every storage layout."""

import contextlib

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from support.pairs import make_pair
from udcsit_builder import build, read_frame
from udcsit_builder.sources.model import SourceFile
from udcsit_builder.sources.readers.dispatch import create_frame_reader
from udcsit_datasets import UdcsitError, load_dataset


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


def generate_planes(channel_count, bit_depth=16):
    dtype = np.uint8 if bit_depth <= 8 else np.uint16
    return np.random.default_rng(0).integers(0, 2**bit_depth, (channel_count, 20, 24), dtype)


def read_tiff(path):
    """Read the frame at `path`, and assert that the header describes it."""
    reader = create_frame_reader(SourceFile.from_path(path))
    header = reader.read_header()
    frame = reader.read_frame()
    assert header == (frame.pixels.shape, frame.pixels.dtype.name)
    return frame


def write_tiff_pair(directory, frames, **options):
    for role, frame in zip(("GT", "input"), frames, strict=True):
        (directory / role).mkdir(parents=True)
        tifffile.imwrite(directory / role / "1.tif", frame, **options)
    return directory


@given(
    photometric_and_channel_count=st.sampled_from([("rgb", 3), ("minisblack", 3), ("minisblack", 4)]),
    bit_depth=st.sampled_from([8, 16]),
    planarconfig=st.sampled_from(["contig", "separate"]),
    options=st.fixed_dictionaries(
        {
            "compression": st.sampled_from([None, "zstd", "lzw", "zlib", "packbits"]),
            "byteorder": st.sampled_from("<>"),
            "bigtiff": st.booleans(),
            "tile": st.sampled_from([None, (16, 16)]),
        }
    ),
)
def test_storage_layout_does_not_change_samples(
    tmp_path_factory, photometric_and_channel_count, bit_depth, planarconfig, options
):
    photometric, channel_count = photometric_and_channel_count
    planes = generate_planes(channel_count, bit_depth)
    samples = planes if planarconfig == "separate" else planes.transpose(1, 2, 0)
    path = tmp_path_factory.mktemp("tiff") / "a.tif"
    tifffile.imwrite(path, samples, photometric=photometric, planarconfig=planarconfig, **options)
    np.testing.assert_array_equal(read_tiff(path).pixels, planes, strict=True)


@pytest.mark.parametrize("options", [{}, {"metadata": None}, {"imagej": True}, {"ome": True}])
def test_pages_are_read_as_planes(path, options):
    tifffile.imwrite(path, generate_planes(4), photometric="minisblack", **options)
    np.testing.assert_array_equal(read_tiff(path).pixels, generate_planes(4))


def test_appended_pages_are_read_as_planes(path):
    for plane in generate_planes(4):
        tifffile.imwrite(path, plane, append=True)
    np.testing.assert_array_equal(read_tiff(path).pixels, generate_planes(4))


def test_channels_last_array_saved_as_pages_is_read_as_four_planes(path):
    tifffile.imwrite(path, generate_planes(4).transpose(1, 2, 0), photometric="minisblack")
    np.testing.assert_array_equal(read_tiff(path).pixels, generate_planes(4))


@pytest.mark.parametrize("subfiletype", [0, 1])
def test_thumbnail_is_skipped(path, subfiletype):
    with tifffile.TiffWriter(path) as writer:
        writer.write(np.zeros((5, 6, 3), np.uint8), subfiletype=subfiletype)
        writer.write(generate_planes(1)[0])
    np.testing.assert_array_equal(read_tiff(path).pixels, generate_planes(1))


@pytest.mark.parametrize("bit_depth", [10, 12, 14])
def test_white_level_follows_bit_depth(path, bit_depth):
    planes = generate_planes(3, bit_depth)
    tifffile.imwrite(path, planes.transpose(1, 2, 0), photometric="rgb", bitspersample=bit_depth)
    pixels, encoding = read_tiff(path)
    np.testing.assert_allclose(encoding.normalize(pixels), planes / (2**bit_depth - 1), rtol=1e-6)


@pytest.mark.parametrize("bit_depth", [8, 12, 16])
def test_miniswhite_samples_are_inverted(path, bit_depth):
    planes = generate_planes(1, bit_depth)
    tifffile.imwrite(path, 2**bit_depth - 1 - planes[0], photometric="miniswhite", bitspersample=bit_depth)
    np.testing.assert_array_equal(read_tiff(path).pixels, planes)


@pytest.mark.parametrize(
    ("mode", "expected_mode", "compression"),
    [("P", "RGB", None), ("1", "L", None), ("RGBA", "RGB", None), ("LA", "L", None), ("YCbCr", "RGB", "jpeg")],
)
def test_image_modes_match_pillow(path, mode, expected_mode, compression):
    Image.fromarray(generate_planes(3, 8).transpose(1, 2, 0)).convert(mode).save(path, compression=compression)
    with Image.open(path) as image:
        expected = np.atleast_3d(image.convert(expected_mode)).transpose(2, 0, 1)
    np.testing.assert_array_equal(read_tiff(path).pixels, expected)


def test_bayer_planes_keep_their_orientation_in_the_encoding(path):
    orientation_tag = (274, "H", 1, 6)  # (tag, type, count, value)
    tifffile.imwrite(path, generate_planes(4), photometric="minisblack", extratags=[orientation_tag])
    pixels, encoding = read_tiff(path)
    assert pixels.tolist() == generate_planes(4).tolist()
    assert encoding.orientation == 6


def test_float_samples_are_stored_unchanged_with_white_level_1(tmp_path):
    frames = [np.float32(frame[:3] / 1023) for frame in make_pair(1)]
    source = write_tiff_pair(tmp_path / "source", frames, photometric="rgb", planarconfig="separate")
    summary = build(source, tmp_path / "out", align="none")
    row = load_dataset(summary.output)["train"][0]
    np.testing.assert_array_equal(row["gt"], frames[0], strict=True)
    assert row["white_level"] == 1


def test_read_frame_gives_float_samples_white_level_1(path):
    tifffile.imwrite(path, np.float32(generate_planes(1)[0] / 65535))
    assert read_frame(path).encoding.white_level == 1


@pytest.mark.parametrize(("dtype", "gain"), [(np.uint8, 0.25), (np.uint16, 64)])
def test_rggb_plane_order_requires_the_planes_option(tmp_path, dtype, gain):
    frames = [(frame * gain).astype(dtype) for frame in make_pair(1)]
    rggb_frames = [frame[[1, 0, 3, 2]] for frame in frames]
    source = write_tiff_pair(tmp_path / "source", rggb_frames, photometric="minisblack")
    with pytest.raises(UdcsitError, match="--planes RGGB"):
        build(source, tmp_path / "out", align="none")
    summary = build(source, tmp_path / "out", align="none", planes="RGGB")
    row = load_dataset(summary.output)["train"][0]
    np.testing.assert_array_equal(row["gt"], frames[0])


@pytest.mark.parametrize(
    ("samples", "photometric", "message"),
    [
        (np.ones((5, 20, 24), np.uint8), "minisblack", "1, 3 or 4 channels"),
        (np.ones((3, 20, 24, 3), np.uint8), "rgb", "3 pages"),
        (np.ones((20, 24, 4), np.uint8), "rgb", "transparency"),
        (np.ones((20, 24, 4), np.uint8), "separated", "save it as RGB"),
        (np.ones((20, 24), np.complex64), "minisblack", "sample format"),
        (np.full((20, 24), np.nan, np.float32), "minisblack", "NaN"),
    ],
)
def test_file_that_is_not_one_frame_is_rejected(path, samples, photometric, message):
    tifffile.imwrite(path, samples, photometric=photometric)
    with pytest.raises(UdcsitError, match=rf"a\.tif: .*{message}"):
        read_tiff(path)


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_truncated_file_never_gives_fewer_planes(path, compression):
    tifffile.imwrite(path, generate_planes(4), photometric="minisblack", compression=compression, metadata=None)
    content = path.read_bytes()
    for length in range(4, len(content), 61):
        path.write_bytes(content[:length])
        with contextlib.suppress(UdcsitError):
            np.testing.assert_array_equal(read_tiff(path).pixels, generate_planes(4))


@settings(max_examples=100)
@given(offset=st.integers(4, 220), value=st.integers(0, 255))
def test_corrupt_tag_raises_only_udcsit_error(tmp_path_factory, offset, value):
    path = tmp_path_factory.mktemp("tiff") / "a.tif"
    tifffile.imwrite(path, generate_planes(3).transpose(1, 2, 0), photometric="rgb", compression="zlib")
    content = bytearray(path.read_bytes())
    content[offset] = value
    path.write_bytes(content)
    with contextlib.suppress(UdcsitError):
        read_tiff(path)
