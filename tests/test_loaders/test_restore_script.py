"""restore.py on raw files and images, and `read_frame`, which it uses to read them."""

import runpy
import sys
from dataclasses import asdict, replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import rawpy
import torch
from PIL import Image

from support.dng import write_dng
from support.pairs import generate_scene
from udcsit_builder import read_frame
from udcsit_datasets import Encoding, UdcsitError, render
from udcsit_datasets.image import bayer
from udcsit_loaders import Restorer

SCRIPTS_DIRECTORY = Path(__file__).parents[2] / "scripts"
TRAINING_ENCODINGS = {
    "planes": replace(Encoding.create_default(4), bayer_cell=bayer.UDCSIT_CELL, orientation=2),
    "rgb": replace(Encoding.create_default(3, 255), gamma=1.0),
    "hdr": replace(Encoding.create_default(3, 500), tone_map="reinhard"),
}


@pytest.fixture
def run_restore(tmp_path, monkeypatch):
    """A function that runs restore.py with the untrained baseline, which is the identity, and returns the image."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(SCRIPTS_DIRECTORY)

    def restore_photo(photo_path, encoding_name="planes", *options):
        encoding = TRAINING_ENCODINGS[encoding_name]
        checkpoint = {
            "model": Restorer(len(encoding.black_level)).state_dict(),
            "factory": None,
            "conditioned": False,
            "running": {"tile": None},
            "encoding": asdict(encoding),
        }
        torch.save(checkpoint, "identity.pt")
        monkeypatch.setattr(sys, "argv", ["restore.py", "identity.pt", str(photo_path), *options])
        runpy.run_path(str(SCRIPTS_DIRECTORY / "restore.py"), run_name="__main__")
        return np.asarray(Image.open(f"{Path(photo_path).stem}-restored.png"), float)

    return restore_photo


def render_with_libraw(path):
    with rawpy.imread(str(path)) as raw:
        return raw.postprocess(use_camera_wb=True)


@pytest.mark.parametrize("filename", ["CRW_0117.CRW", "colorchart.dng"])
def test_restored_real_raw_file_matches_libraw(run_restore, samples_directory, filename):
    path = samples_directory / "raw" / filename
    restored = run_restore(path)
    expected = render_with_libraw(path)
    assert restored.shape == expected.shape
    assert np.abs(cv2.blur(restored - expected, (5, 5))).mean() < 2


@pytest.mark.parametrize(("pattern", "orientation"), [("RGGB", 1), ("GRBG", 6), ("BGGR", 3), ("GBRG", 8)])
def test_restore_handles_every_bayer_pattern_and_orientation(run_restore, pattern, orientation):
    channels = {color: cv2.blur(generate_scene(seed, (120, 160))[0], (5, 5)) for seed, color in enumerate("RGB")}
    mosaic = np.empty((120, 160))
    for index, color in enumerate(pattern):
        y, x = divmod(index, 2)
        mosaic[y::2, x::2] = channels[color][y::2, x::2]
    write_dng(Path("photo.dng"), 3 * mosaic + 64, pattern, orientation=orientation)

    assert np.abs(run_restore("photo.dng") - render_with_libraw("photo.dng")).mean() < 3
    assert np.abs(run_restore("photo.dng", "rgb", "--keep-exposure") - render(*read_frame("photo.dng"))).max() <= 1


@pytest.mark.parametrize("encoding_name", TRAINING_ENCODINGS)
def test_png_round_trips_through_training_encoding(run_restore, encoding_name):
    image = np.stack([generate_scene(seed, (51, 77))[0] / 4 for seed in range(3)], axis=-1).astype(np.uint8)
    Image.fromarray(image).save("photo.png")
    assert np.abs(run_restore("photo.png", encoding_name) - image).max() <= 1


@pytest.mark.parametrize("encoding_name", ["planes", "rgb"])
def test_self_ensemble_of_the_identity_gives_the_same_image(run_restore, encoding_name):
    write_dng(Path("photo.dng"), 3 * generate_scene(0, (40, 60))[0] + 64)
    expected = run_restore("photo.dng", encoding_name)
    np.testing.assert_array_equal(run_restore("photo.dng", encoding_name, "--self-ensemble"), expected)


@pytest.fixture
def raw_planes():
    return np.rint(generate_scene(0))


@pytest.fixture
def rggb_file(raw_planes, tmp_path):
    """An .npy file of `raw_planes` in RGGB order."""
    path = tmp_path / "frame.npy"
    np.save(path, raw_planes[[1, 0, 3, 2]].transpose(1, 2, 0))
    return path


def test_read_frame_requires_plane_order(rggb_file):
    with pytest.raises(UdcsitError, match=r"frame\.npy: .*--planes RGGB"):
        read_frame(rggb_file)


def test_read_frame_reorders_planes(rggb_file, raw_planes):
    frame, encoding = read_frame(rggb_file, planes="RGGB", black_level=0)
    np.testing.assert_allclose(encoding.normalize(frame), raw_planes / 1023, atol=1e-6)


def test_render_gives_same_image_for_raw_and_normalized_frame(rggb_file):
    frame, encoding = read_frame(rggb_file, planes="RGGB", black_level=0)
    np.testing.assert_array_equal(render(frame, encoding), render(encoding.normalize(frame), encoding))
