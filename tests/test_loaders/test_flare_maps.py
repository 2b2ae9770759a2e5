"""Flare maps in batches, previews and scores, and sampling with `focus`."""

from collections import Counter

import numpy as np
import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader
from torchvision.transforms import v2

from udcsit_datasets import UdcsitError, load_dataset, preview
from udcsit_datasets.format.schema import MAP_COLUMNS
from udcsit_datasets.labels import FLARES
from udcsit_loaders import RandomPatchSampler, evaluate, patch_loader
from udcsit_loaders.transforms import RandomDihedral

FOCUS_WEIGHTS = {"streak": 3, "glare": 4, "uniform": 3}


def sample_batch(ds, batch_size=16, **options):
    (batch,) = patch_loader(ds, batch_size=batch_size, num_samples=batch_size, **options)
    return batch


def assert_matches_focus_weights(focus_names, tolerance):
    """Assert that the counts in `focus_names`, scaled to the total of `FOCUS_WEIGHTS`, equal those weights."""
    scale = sum(FOCUS_WEIGHTS.values()) / len(focus_names)
    weights = {name: count * scale for name, count in Counter(focus_names).items()}
    assert weights == pytest.approx(FOCUS_WEIGHTS, abs=tolerance)


@pytest.mark.parametrize("flare_type", FLARES)
def test_focused_patches_contain_requested_flare_type(demo_directory, flare_type):
    """The labels of the demo dataset record which flare layers were rendered."""

    def compute_covered_fraction(batch):
        return (batch[f"{flare_type}_cover"] > 0.01).float().mean()

    focused = sample_batch(demo_directory, 400, size=64, focus=flare_type)
    uniform = sample_batch(demo_directory, 400, size=64, focus=None)
    assert focused[flare_type].float().mean() > 0.9
    assert set(focused["focus"]) == {flare_type}
    assert compute_covered_fraction(focused) > 0.9
    assert compute_covered_fraction(uniform) < 0.45


def test_batch_maps_are_stored_maps_upsampled_to_patch_resolution(demo_directory):
    ds = load_dataset(demo_directory, split="train")
    batch = sample_batch(ds, size=(50, 70), focus="shimmer", maps=True, num_workers=1)
    for index, (pair_id, top, left) in enumerate(zip(batch["id"], batch["top"], batch["left"], strict=True)):
        row = ds[list(ds["id"]).index(pair_id)]
        for column in MAP_COLUMNS:
            upsampled_map = np.kron(row[column], np.ones((4, 4))) / 255
            expected = upsampled_map[None, top : top + 50, left : left + 70]
            np.testing.assert_allclose(batch[column][index], expected, atol=1e-6)


@pytest.mark.parametrize(
    "transform",
    [
        RandomDihedral(),
        v2.RandomVerticalFlip(),
        v2.Compose([RandomDihedral(), v2.RandomCrop(56), v2.RandomRotation(40)]),
    ],
)
@pytest.mark.parametrize(("raw", "white_level"), [(False, 1), (True, 1023)])
def test_transform_keeps_maps_aligned_with_frames(demo_directory, transform, raw, white_level):
    batch = sample_batch(demo_directory, 64, size=64, focus="streak", maps=True, transform=transform, raw=raw)
    lq, gt = (batch[key].float().mean(1, keepdim=True) / white_level for key in ("lq", "gt"))
    map_mask = batch["flare_map"] > 0.5
    flare_mask = lq - 0.8 * gt > 0.1
    intersection_over_union = (map_mask & flare_mask).sum() / (map_mask | flare_mask).sum()
    assert intersection_over_union > 0.7
    assert batch["flare_map"].dtype == torch.float32


def test_sampler_follows_focus_weights(demo_directory):
    sampler = RandomPatchSampler(demo_directory, 64, num_samples=4000, focus=FOCUS_WEIGHTS)
    assert_matches_focus_weights([patch.focus for patch in sampler], tolerance=0.25)


def test_stream_follows_focus_weights(demo_directory):
    stream = load_dataset(demo_directory, split="train", streaming=True)
    batch = sample_batch(stream, 600, size=32, focus=FOCUS_WEIGHTS, maps=True)
    assert_matches_focus_weights(batch["focus"], tolerance=0.6)


def test_set_epoch_changes_focus(demo_directory):
    sampler = RandomPatchSampler(demo_directory, 64, num_samples=4000, focus=FOCUS_WEIGHTS)
    list(sampler)  # Complete an epoch with the initial focus.

    sampler.set_epoch(3, focus="shimmer")
    shimmer_sampler = RandomPatchSampler(demo_directory, 64, num_samples=4000, focus="shimmer")
    shimmer_sampler.set_epoch(3)
    assert list(sampler) == list(shimmer_sampler)
    assert {patch.focus for patch in sampler} == {"shimmer"}

    sampler.set_epoch(0, focus="uniform")
    assert list(sampler) == list(RandomPatchSampler(demo_directory, 64, num_samples=4000))


@pytest.fixture(scope="module")
def mixed_focus_epoch(demo_directory):
    """The 60 patches of epoch 0 under `FOCUS_WEIGHTS`."""
    return list(RandomPatchSampler(demo_directory, 64, num_samples=60, focus=FOCUS_WEIGHTS))


def test_rank_resumes_its_partition_regardless_of_focus_key_order(demo_directory, mixed_focus_epoch):
    sampler = RandomPatchSampler(demo_directory, 64, num_samples=60, num_replicas=3, rank=1)
    sampler.set_epoch(0, start=12, focus=dict(reversed(FOCUS_WEIGHTS.items())))
    assert list(sampler) == mixed_focus_epoch[13::3]


def test_state_dict_restores_focus_weights(demo_directory, mixed_focus_epoch):
    options = {"size": 64, "num_samples": 60, "loader_class": StatefulDataLoader}
    original = patch_loader(demo_directory, **options)
    resumed = patch_loader(demo_directory, **options)
    original.sampler.set_epoch(0, focus=FOCUS_WEIGHTS)
    next(iter(original))
    resumed.load_state_dict(original.state_dict())
    focus_names = [name for batch in resumed for name in batch["focus"]]
    assert focus_names == [patch.focus for patch in mixed_focus_epoch[16:]]


@pytest.mark.parametrize("orientation", [1, 2, 6])
def test_preview_aligns_map_overlay_with_frame(train_split, orientation):
    empty_maps = {column: np.zeros((24, 20), np.uint8) for column in MAP_COLUMNS}
    row = train_split[0] | empty_maps | {"orientation": orientation}
    row["streak_map"][2:5, 1:4] = 255
    black_frame = np.zeros_like(row["lq"])
    flare_frame = black_frame.copy()
    flare_frame[:, 8:20, 4:16] = 1023

    flare_mask = np.asarray(preview(row | {"lq": flare_frame}, "lq"))[..., 0] > 128
    overlay = np.asarray(preview(row | {"lq": black_frame}, "lq", maps=True))
    # Streaks are drawn in cyan, which has green and no red.
    assert ((overlay[..., 1] > 115) != flare_mask).sum() < 10
    assert not overlay[..., 0].any()


def test_preview_accepts_normalized_frame(train_split):
    row = train_split[0]
    np.testing.assert_array_equal(preview(row | {"lq": row["lq"] / np.float32(1023)}), preview(row))


def test_preview_arranges_batch_in_grid(train_split):
    loader_batches = [next(iter(patch_loader(train_split, size=None, batch_size=5, raw=raw))) for raw in (False, True)]
    for batch in (*loader_batches, train_split[:5]):
        grid = np.asarray(preview(batch))
        assert grid.shape == (3 * 100 - 4, 2 * 164 - 4, 3)
        np.testing.assert_array_equal(grid[100:196, 164:], preview(train_split[3]))


def test_preview_of_maps_requires_batch_with_maps(train_split):
    with pytest.raises(UdcsitError, match="maps=True"):
        preview(sample_batch(train_split, size=16), maps=True)
    assert preview(sample_batch(train_split, size=16, maps=True), "lq", maps=True).size == (76, 76)


def test_evaluate_computes_psnr_inside_each_flare_type(demo_directory):
    ds = load_dataset(demo_directory, split="test")
    scores = evaluate(None, ds).per_pair["input"]
    for index, row in enumerate(ds):
        squared_errors = np.square(row["lq"] / 1023 - row["gt"] / 1023).mean(axis=0)
        for flare_type, threshold in (("glare", 128), ("shimmer", 64), ("streak", 64)):
            mask = np.kron(row[f"{flare_type}_map"] >= threshold, np.ones((4, 4), bool))
            if mask.any():
                expected = -10 * np.log10(squared_errors[mask].mean())
                assert scores[f"psnr_in_{flare_type}"][index] == pytest.approx(expected, abs=1e-3)
