"""Several datasets in one loader."""

import itertools

import numpy as np
import pytest

from support.downloads import make_feng_s
from support.pairs import generate_scene, make_source, save_frame
from udcsit_builder import build
from udcsit_datasets import UdcsitError, load_dataset
from udcsit_datasets.image.bayer import SENSOR_CELLS, pack, unpack
from udcsit_loaders import patch_loader


@pytest.mark.parametrize("worker_options", [{}, {"num_workers": 1, "multiprocessing_context": "spawn"}])
def test_loader_mixes_sources_by_weight(small_dataset, train_split, tmp_path, worker_options):
    scenes, _ = make_feng_s(tmp_path / "download", 1, 1)
    sources = {"real": train_split, "feng": build(tmp_path / "download", tmp_path / "feng").output}
    balance = {"source": {"real": 1, "feng": 3}}
    (batch,) = patch_loader(
        sources, size=20, batch_size=400, num_samples=400, balance=balance, maps=True, **worker_options
    )
    assert batch["source"].count("feng") == pytest.approx(300, abs=30)

    columns = [batch[key] for key in ("source", "id", "top", "left", "gt")]
    for source, pair_id, top, left, gt in zip(*columns, strict=True):
        if source == "real":
            raw_gt, _ = small_dataset.pairs[pair_id]
            np.testing.assert_array_equal(gt, raw_gt[:, top : top + 20, left : left + 20] / np.float32(1023))
        else:
            # The red plane samples the tone-mapped scene at an offset within the Bayer cell: the right column in GRBG.
            red = scenes[pair_id][0]
            candidates = [
                red[2 * top + dy :: 2, 2 * left + dx :: 2][:19, :19] for dy, dx in itertools.product(range(3), repeat=2)
            ]
            assert any(np.allclose(gt[1, :-1, :-1], radiance / (radiance + 0.25)) for radiance in candidates)


@pytest.mark.parametrize("pattern", SENSOR_CELLS)
def test_loader_converts_to_bayer_pattern_of_first_source(train_split, tmp_path, pattern):
    color_indices = np.tile(np.array(["RGB".index(color) for color in pattern]).reshape(2, 2), (24, 24))
    mosaic = 300 * color_indices + 4 * np.arange(48)[:, None] + np.arange(48) // 2
    for role in ("GT", "input"):
        save_frame(tmp_path / "source" / role / "1.npy", pack(mosaic, (0, 1, 2, 3)))
    directory = build(tmp_path / "source", tmp_path / "built", planes=pattern, black_level=0, align="none").output

    sources = {"first": train_split, "second": directory}
    (batch,) = patch_loader(sources, size=12, batch_size=1, num_samples=1, where={"source": "second"}, raw=True)
    patch_mosaic = unpack(batch["gt"][0].numpy(), SENSOR_CELLS["GRBG"])
    assert (patch_mosaic[:2, :2] // 300).tolist() == [[1, 0], [2, 1]]
    top = 2 * int(batch["top"])
    left = 2 * int(batch["left"])
    candidates = [mosaic[top + dy :, left + dx :][:23, :23] for dy in (0, 1) for dx in (0, 1)]
    assert any(np.array_equal(patch_mosaic[:-1, :-1], window) for window in candidates)


def test_loader_rejects_sources_with_different_channel_counts(train_split, tmp_path):
    make_source(tmp_path / "source", {"1": (generate_scene(1)[:1].round(),) * 2})
    grayscale_directory = build(tmp_path / "source", tmp_path / "built").output
    with pytest.raises(UdcsitError, match="'second' has one channel"):
        patch_loader({"first": train_split, "second": grayscale_directory}, size=16)


def test_loader_rejects_mix_of_sources_with_and_without_gt(train_split, tmp_path):
    save_frame(tmp_path / "source/test/input/1.npy", generate_scene(1).round())
    input_only_split = load_dataset(build(tmp_path / "source", tmp_path / "built").output, split="test")
    with pytest.raises(UdcsitError, match="'first' has a GT"):
        patch_loader({"first": train_split, "second": input_only_split}, size=16)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 128}, "does not fit frames of 96×80"),
        ({"size": None}, "batch_size=1"),
        ({"size": 16, "balance": {"source": {"twin": 1}}}, "names 'twin'"),
    ],
)
def test_loader_rejects_options_that_do_not_fit_sources(train_split, demo_directory, options, message):
    with pytest.raises(UdcsitError, match=message):
        patch_loader({"first": train_split, "second": demo_directory}, **options)


def test_loader_rejects_dataset_dict(demo_directory):
    with pytest.raises(UdcsitError, match="pass one split"):
        patch_loader(load_dataset(demo_directory))
