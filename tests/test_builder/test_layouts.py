"""Builds from the directory layouts of other datasets."""

import shutil
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
from PIL import Image
from scipy import io, signal

from support.downloads import generate_hdr_scene, make_feng_s, save_png
from support.pairs import assert_contains_pairs, read_directory, save_frame
from udcsit_builder import build
from udcsit_datasets import UdcsitError, load_dataset
from udcsit_loaders import evaluate, patch_loader
from udcsit_loaders.transforms import RandomDihedral

MASK_WIDTH = 20


def build_and_load(directory, expected_credit_name, **options):
    """Build `directory`/download into `directory`/out, assert that its credit is detected, and load it."""
    manifest = build(directory / "download", directory / "out", **options).manifest
    assert [(credit.name, credit.rehostable) for credit in manifest.credits] == [(expected_credit_name, False)]
    return load_dataset(directory / "out")


@pytest.fixture(scope="module", params=[({}, 5), ({"psf": 1}, 1)], ids=["default_psf", "psf_1"])
def feng_s(request, tmp_path_factory):
    """A Feng-S dataset whose download has an input file for the first training scene only."""
    options, psf_number = request.param
    directory = tmp_path_factory.mktemp("feng_s")
    scenes, psfs = make_feng_s(directory / "download", 1, 2)
    first_id = next(iter(scenes))
    provided_input = scenes[first_id] / 3
    save_frame(directory / f"download/synthetic_data/input/ZTE_new_{psf_number}/train/{first_id}.npy", provided_input)
    ds = build_and_load(directory, "Feng-S", **options)
    return SimpleNamespace(ds=ds, scenes=scenes, psf=psfs[psf_number], provided_input=provided_input)


def test_feng_s_uses_provided_input(feng_s):
    np.testing.assert_array_equal(feng_s.ds["train"][0]["lq"], feng_s.provided_input)


def test_feng_s_missing_input_is_gt_convolved_with_psf(feng_s):
    row = feng_s.ds["test"][0]
    scene = feng_s.scenes[row["id"]]
    expected = np.stack(
        [signal.convolve2d(plane, kernel)[24:72, 24:72] for plane, kernel in zip(scene, feng_s.psf, strict=True)]
    )
    np.testing.assert_allclose(row["lq"], expected.clip(0, 500), atol=3e-4, rtol=1e-5)
    np.testing.assert_array_equal(row["gt"], scene, strict=True)


def test_feng_s_batch_is_tone_mapped_and_unlabelled(feng_s):
    gt = feng_s.ds["test"][0]["gt"]
    batch = next(iter(patch_loader(feng_s.ds["test"], size=None)))
    np.testing.assert_allclose(batch["gt"][0], gt / (gt + 0.25), rtol=1e-6)
    assert (batch["streak"] == -1).all()


def test_feng_s_build_reports_missing_psf(tmp_path):
    make_feng_s(tmp_path / "download", 1, 1)
    with pytest.raises(UdcsitError, match=r"needs PSF/ZTE_new/ZTE_new_psf_5\.npy"):
        build(tmp_path / "download" / "synthetic_data", tmp_path / "out")


@pytest.fixture(scope="module")
def mipi(tmp_path_factory):
    """A MIPI dataset whose test split has no GT."""
    directory = tmp_path_factory.mktemp("mipi")
    for seed, split in enumerate(("training", "validation", "test")):
        save_frame(directory / "download" / split / "input" / "001.npy", generate_hdr_scene(seed) * 0.9)
        if split != "test":
            save_frame(directory / "download" / split / "GT" / "001.npy", generate_hdr_scene(seed))
    return SimpleNamespace(ds=build_and_load(directory, "MIPI 2022 UDC"), directory=directory)


def test_mipi_stores_hdr_frames_and_tone_map(mipi):
    np.testing.assert_array_equal(mipi.ds["validation"][0]["gt"], generate_hdr_scene(1), strict=True)
    assert mipi.ds["test"][0]["tone_map"] == "reinhard"


def test_mipi_archive_builds_same_files_as_directory(mipi, tmp_path):
    archive = shutil.make_archive(tmp_path / "mipi", "gztar", mipi.directory / "download")
    expected_files = read_directory(mipi.directory / "out")
    for _ in range(2):  # A first build, then a rebuild.
        assert read_directory(build(archive, tmp_path / "out").output) == expected_files


def test_zhou_s_reads_png_and_mat_files(tmp_path):
    pairs = {}
    for seed, panel in enumerate(("Poled", "Toled")):
        panel_directory = tmp_path / "download" / "Train" / panel
        gt = save_png(panel_directory / "HQ/7.png", seed)
        lq = save_png(panel_directory / "LQ/7.png", seed, gain=0.5)
        pairs[f"{panel.lower()}_7"] = gt, lq
    gt_stack = np.stack([gt.transpose(1, 2, 0) for gt, _ in pairs.values()])
    io.savemat(tmp_path / "download/poled_val_gt.mat", {"val_gt": gt_stack})
    io.savemat(tmp_path / "download/poled_val_display.mat", {"val_display": gt_stack // 3})
    pairs |= {f"poled_{number}": (gt, gt // 3) for number, gt in enumerate(gt_stack.transpose(0, 3, 1, 2), start=1)}

    ds = build_and_load(tmp_path, "Zhou-S")
    assert_contains_pairs(ds, pairs)
    assert ds.num_rows == {"train": 2, "validation": 2}


@pytest.fixture(scope="module")
def feng_r(tmp_path_factory):
    """A Feng-R dataset whose splits have different sizes, and whose masks select the first MASK_WIDTH columns."""
    directory = tmp_path_factory.mktemp("feng_r")
    pairs = {}
    for seed, (split, size) in enumerate((("train", (32, 32)), ("test_sub", (64, 64)))):
        paths = {
            role: directory / "download" / role / split / f"{split}.png"
            for role in ("AlignFormer", "lq", "ref", "mask")
        }
        gt = save_png(paths["AlignFormer"], seed, size)
        lq = save_png(paths["lq"], seed, size, 0.7)
        pairs[split] = gt, lq
        save_png(paths["ref"], 9, size)
        mask = np.zeros(size, np.uint8)
        mask[:, :MASK_WIDTH] = 255
        paths["mask"].parent.mkdir(parents=True)
        Image.fromarray(mask).save(paths["mask"])
    return SimpleNamespace(ds=build_and_load(directory, "Feng-R"), directory=directory / "out", pairs=pairs)


def test_feng_r_loads_splits_of_different_sizes(feng_r):
    assert_contains_pairs(feng_r.ds, feng_r.pairs)
    assert_contains_pairs(datasets.load_dataset(str(feng_r.directory)), feng_r.pairs)


def test_feng_r_build_from_dataset_gives_same_files(feng_r, tmp_path):
    assert read_directory(build(feng_r.directory, tmp_path / "copy").output) == read_directory(feng_r.directory)


def test_feng_r_batch_has_mask(feng_r):
    batch = next(iter(patch_loader(feng_r.ds["test"], size=64, transform=RandomDihedral())))
    assert batch["mask"].shape == (1, 64, 64)
    assert batch["mask"].sum() == 64 * MASK_WIDTH


def test_feng_r_is_scored_inside_mask(feng_r):
    gt, lq = (frame[..., :MASK_WIDTH] / 255 for frame in feng_r.pairs["test_sub"])
    expected_psnr = -10 * np.log10(((gt - lq) ** 2).mean())
    assert evaluate(None, feng_r.ds["test"]).psnr == pytest.approx(expected_psnr, abs=1e-4)


def test_srudc_prefers_directories_with_new_suffix(tmp_path):
    pairs = {}
    for seed, (split, suffix) in enumerate((("train", ""), ("train", "_new"), ("test", ""))):
        split_directory = tmp_path / "download" / split
        gt = save_png(split_directory / f"HQ_syn{suffix}/{split}.png", seed)
        lq = save_png(split_directory / f"LQ_syn{suffix}/{split}.png", seed, gain=0.8)
        pairs[split] = gt, lq
    assert_contains_pairs(build_and_load(tmp_path, "SRUDC"), pairs)


def test_real_png_files_are_stored_losslessly(samples_directory, tmp_path):
    output_directory = build(samples_directory / "previews", tmp_path / "out", align="none").output
    row = load_dataset(output_directory)["validation"][0]
    expected = Image.open(samples_directory / "previews/validation/GT/20.png").convert("RGB")
    np.testing.assert_array_equal(row["gt"].transpose(1, 2, 0), expected)
