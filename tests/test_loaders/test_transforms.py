"""Bayer-aware symmetries, the loader's `transform` option, tone mapping and RGB rendering."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms import v2

from support.pairs import make_pair, make_source
from udcsit_builder import build
from udcsit_datasets import UdcsitError, load_dataset, preview
from udcsit_datasets.image import bayer
from udcsit_datasets.io.pair_table import PairTable
from udcsit_loaders import Patch, patch_loader, transforms
from udcsit_loaders.batching.flips import read_patches
from udcsit_loaders.symmetry import Symmetry

BAYER_CELLS = [bayer.UDCSIT_CELL, *bayer.SENSOR_CELLS.values()]


@pytest.mark.parametrize("bayer_cell", BAYER_CELLS)
@pytest.mark.parametrize(("transpose", "vertical", "horizontal"), list(itertools.product([False, True], repeat=3)))
def test_symmetry_transforms_mosaic_and_preserves_bayer_pattern(bayer_cell, transpose, vertical, horizontal):
    def apply_symmetry(array):
        if transpose:
            array = array.T
        if vertical:
            array = array[::-1]
        if horizontal:
            array = array[:, ::-1]
        return array

    pattern = bayer.format_pattern(bayer_cell)
    mosaic = np.random.default_rng(0).random((12, 16))
    colors = apply_symmetry(np.tile(np.array(list(pattern)).reshape(2, 2), (6, 8)))
    # Exactly one offset of the transformed mosaic has the original pattern.
    ((top, left),) = [(y, x) for y in (0, 1) for x in (0, 1) if "".join(colors[y : y + 2, x : x + 2].flat) == pattern]
    expected = np.pad(apply_symmetry(mosaic), ((0, top), (0, left)), "reflect")[top:, left:]

    planes = transforms.bayer_image(transforms.pack(torch.from_numpy(mosaic), bayer_cell), bayer_cell)
    transformed = transforms.dihedral(planes, transpose, vertical, horizontal)
    np.testing.assert_array_equal(transforms.unpack(transformed, bayer_cell), expected)
    if not transpose:
        upstream_flips = v2.Compose(
            [v2.RandomVerticalFlip(int(vertical)), v2.Identity(), v2.RandomHorizontalFlip(int(horizontal))]
        )
        np.testing.assert_array_equal(transforms.unpack(upstream_flips(planes), bayer_cell), expected)


@given(
    st.sampled_from(BAYER_CELLS),
    st.builds(Symmetry, st.booleans(), st.booleans(), st.booleans()),
    st.sampled_from([0, 5, 76]),
    st.sampled_from([0, 9, 60]),
)
def test_read_patches_applies_symmetry_to_window_shifted_by_up_to_one_photosite(
    small_dataset, train_split, bayer_cell, symmetry, top, left
):
    table = PairTable.from_dataset(train_split)
    table.encodings = [SimpleNamespace(bayer_cell=bayer_cell)]
    actual = np.empty((4, 20, 20), np.uint16)
    read_patches("gt", [table], [Patch(0, top, left, 20, 20)], [symmetry], actual[None])

    # `dihedral` pads the last row and column, whereas `read_patches` reads them from outside the patch.
    planes = small_dataset.pairs["1"][0].astype(np.int32)
    patch = transforms.bayer_image(torch.from_numpy(planes[:, top : top + 20, left : left + 20]), bayer_cell)
    np.testing.assert_array_equal(actual[:, :-1, :-1], transforms.dihedral(patch, *symmetry)[:, :-1, :-1])

    padded_mosaic = np.pad(bayer.unpack(planes, bayer_cell), 2, "reflect")
    windows = (padded_mosaic[2 * top + dy :, 2 * left + dx :][:40, :40] for dy in (1, 2, 3) for dx in (1, 2, 3))
    assert any(np.array_equal(actual, bayer.pack(symmetry.apply(window), bayer_cell)) for window in windows)


def test_random_dihedral_produces_all_eight_symmetries():
    torch.manual_seed(0)
    image = transforms.bayer_image(torch.rand(4, 6, 6), bayer.UDCSIT_CELL)
    assert len({transforms.RandomDihedral()(image).numpy().tobytes() for _ in range(100)}) == 8


@pytest.fixture(scope="module")
def single_pair_dataset(tmp_path_factory):
    """A dataset of one 40×40 pair whose input equals its GT."""
    directory = tmp_path_factory.mktemp("single")
    make_source(directory / "source", {"1": (make_pair(0, (40, 40))[0],) * 2})
    return build(directory / "source", directory / "built", align="none").output


@pytest.mark.parametrize(
    ("transform", "expected_fractions"),
    [
        (v2.RandomHorizontalFlip(0.25), [0.25, 0.75]),
        (v2.Compose([v2.RandomVerticalFlip(), v2.Compose([v2.RandomHorizontalFlip()])]), [0.25] * 4),
        (transforms.RandomDihedral(), [0.125] * 8),
    ],
)
def test_random_flips_apply_to_both_frames_with_expected_probabilities(
    single_pair_dataset, transform, expected_fractions
):
    (batch,) = patch_loader(single_pair_dataset, size=40, batch_size=800, num_samples=800, transform=transform)
    _, counts = batch["lq"].unique(dim=0, return_counts=True)
    assert sorted(counts / 800) == pytest.approx(expected_fractions, abs=0.05)
    assert batch["lq"].equal(batch["gt"])


@pytest.fixture
def augmented_loader(train_split):
    """A loader that replaces the GT with a copy of the input, then applies random geometric transforms."""

    def copy_input(sample):
        assert type(sample["lq"]) is type(sample["gt"])
        assert isinstance(sample["lq"], transforms.BayerImage)
        return {"lq": sample["lq"], "gt": sample["lq"].clone()}

    transform = v2.Compose(
        [copy_input, v2.RandomCrop(24), v2.RandomHorizontalFlip(), transforms.RandomDihedral(), v2.RandomRotation(20)]
    )
    return patch_loader(train_split, size=32, transform=transform)


def test_upstream_transforms_keep_input_and_gt_aligned(augmented_loader):
    batch = next(iter(augmented_loader))
    assert batch["lq"].shape == (16, 4, 24, 24)
    assert batch["lq"].equal(batch["gt"])


def test_transform_preserves_global_random_state(augmented_loader):
    iterator = iter(augmented_loader)
    torch_state = torch.get_rng_state()
    python_state = random.getstate()
    next(iterator)
    assert torch.get_rng_state().equal(torch_state)
    assert random.getstate() == python_state


def test_stop_iteration_in_transform_raises_runtime_error(train_split):
    def raise_stop_iteration(sample):
        raise StopIteration

    with pytest.raises(RuntimeError, match="the transform raised StopIteration"):
        list(patch_loader(train_split, size=16, transform=raise_stop_iteration))


def test_raw_batch_preserves_fractional_and_negative_transform_output(train_split):
    def darken_input(sample):
        return sample | {"lq": sample["lq"] - 300.5}

    original = next(iter(patch_loader(train_split, size=16, raw=True)))
    darkened = next(iter(patch_loader(train_split, size=16, raw=True, transform=darken_input)))
    assert darkened["lq"].equal(original["lq"].float() - 300.5)
    assert darkened["gt"].equal(original["gt"])
    assert transforms.normalize(darkened)["lq"].min() == 0


@pytest.fixture(scope="module", params=[False, True], ids=["memory-mapped", "streaming"])
def train_split_or_stream(small_dataset, request):
    return load_dataset(small_dataset.directory, split="train", streaming=request.param)


def test_flipping_marked_batch_equals_flipping_in_loader(train_split_or_stream):
    flip = v2.RandomHorizontalFlip(1)
    loader = patch_loader(train_split_or_stream, size=None, maps=True)
    batch = next(iter(loader))
    flipped = flip(transforms.marked(batch, loader.dataset.encoding.bayer_cell))

    transform = v2.Compose([flip, lambda sample: sample])
    expected = next(iter(patch_loader(train_split_or_stream, size=None, maps=True, transform=transform)))
    for key in ("lq", "gt", "flare_map", "top"):
        assert flipped[key].equal(expected[key]), key
    assert not flipped["gt"].equal(batch["gt"])


def test_random_dihedral_rejects_unmarked_tensors(train_split_or_stream):
    batch = next(iter(patch_loader(train_split_or_stream, size=None, maps=True)))
    unmarked_batch = {key: batch[key].as_subclass(torch.Tensor) for key in ("lq", "gt")}
    with pytest.raises(UdcsitError, match="marked"):
        transforms.RandomDihedral()(unmarked_batch)


def test_reinhard_and_its_inverse_map_known_values():
    assert transforms.reinhard(torch.tensor([0, 0.25, 0.75])).tolist() == [0, 0.5, 0.75]
    assert transforms.inverse_reinhard(torch.tensor([0, 0.5, 0.75])).tolist() == [0, 0.25, 0.75]


def test_to_rgb_matches_preview_without_modifying_its_input(train_split):
    frames = next(iter(patch_loader(train_split, size=None)))["gt"]
    original_frames = frames.clone()
    image = transforms.to_rgb(frames)[3].permute(1, 2, 0) * 255
    np.testing.assert_allclose(image, np.asarray(preview(train_split[3], "gt")), atol=0.6)
    assert frames.equal(original_frames)
