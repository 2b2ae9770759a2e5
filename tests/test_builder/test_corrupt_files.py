"""Corrupt, truncated and oversized files are rejected with a message that names them."""

import io
import struct
import zipfile

import cv2
import numpy as np
import pytest
from PIL import Image

from udcsit_builder import build, read_frame
from udcsit_builder.sources.model import SourceFile
from udcsit_builder.sources.readers.hdr import HdrReader
from udcsit_datasets import UdcsitError

PIXELS = np.random.default_rng(0).integers(0, 256, (64, 80, 3), np.uint8)


def encode_jpeg(pixels=PIXELS, **options):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "JPEG", **options)
    return stream.getvalue()


@pytest.mark.parametrize("intact_fraction", [0.6, 0.99])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"exif": b"Exif\0\0" + encode_jpeg(PIXELS[:8, :8])}])
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_jpeg_with_zeroed_tail_is_rejected(tmp_path, options, intact_fraction):
    content = encode_jpeg(**options)
    intact_length = int(intact_fraction * len(content))
    (tmp_path / "a.jpg").write_bytes(content[:intact_length].ljust(len(content), b"\0"))
    with pytest.raises(UdcsitError, match=r"a\.jpg: it is truncated"):
        read_frame(tmp_path / "a.jpg")


@pytest.mark.parametrize("trailer", [bytes(5000), b"ftypmp42\xff\xe1\xff\xff"])
@pytest.mark.parametrize("options", [{"progressive": True}, {"restart_marker_blocks": 2}])
def test_data_after_a_complete_jpeg_is_ignored(tmp_path, options, trailer):
    content = encode_jpeg(**options)
    (tmp_path / "a.jpg").write_bytes(content + trailer)
    expected = np.asarray(Image.open(io.BytesIO(content))).transpose(2, 0, 1)
    np.testing.assert_array_equal(read_frame(tmp_path / "a.jpg").pixels, expected)


@pytest.mark.parametrize(
    ("descr", "shape"),
    [("'<,4'", "(4, 4)"), ("()", "(4, 4)"), ("[(1,)]", "(4, 4)"), ("'<f4'", "{[]: 1}"), ("'<f4'", "(True, 4)")],
)
def test_invalid_npy_header_is_rejected(tmp_path, descr, shape):
    header = f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}\n".encode()
    (tmp_path / "a.npy").write_bytes(b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + bytes(64))
    with pytest.raises(UdcsitError, match=r"a\.npy: not a NumPy array file"):
        read_frame(tmp_path / "a.npy")


@pytest.mark.parametrize("offset", [0, 5, 12, 300])
@pytest.mark.parametrize(
    "compression", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA, zipfile.ZIP_ZSTANDARD]
)
def test_corrupt_zip_member_is_rejected(tmp_path, compression, offset):
    path = tmp_path / "a.zip"
    member_name = "GT/1.jpg"
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr(member_name, encode_jpeg())
    content = bytearray(path.read_bytes())
    start = content.index(member_name.encode()) + len(member_name) + offset
    content[start : start + 8] = b"\xff" * 8
    path.write_bytes(content)
    with pytest.raises(UdcsitError, match=r"a\.zip: the archive is corrupt"):
        build(path, tmp_path / "out")


@pytest.mark.parametrize("read_method", [HdrReader.read_header, HdrReader.read_frame])
def test_oversized_hdr_is_rejected_before_decoding(tmp_path, monkeypatch, read_method):
    (tmp_path / "a.hdr").write_bytes(b"#?RADIANCE\nFORMAT=32-bit_rle_rgbe\n\n-Y 20000 +X 20000\n")
    monkeypatch.delattr(cv2, "imread")
    with pytest.raises(UdcsitError, match=r"a\.hdr: it declares the shape \(3, 20000, 20000\)"):
        read_method(HdrReader(SourceFile.from_path(tmp_path / "a.hdr")))


def test_hdr_header_gives_the_decoded_shape(tmp_path):
    cv2.imwrite(str(tmp_path / "a.hdr"), np.float32(PIXELS))
    reader = HdrReader(SourceFile.from_path(tmp_path / "a.hdr"))
    assert reader.read_header().shape == reader.read_frame().pixels.shape == (3, 64, 80)
