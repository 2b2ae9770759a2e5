"""The paper's alignment method agrees with a direct implementation of its equation 5."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from support.pairs import generate_scene, make_pair, make_source
from udcsit_builder import align, build
from udcsit_builder.alignment import paper
from udcsit_datasets import load_dataset

LOSS_WEIGHTS = st.sampled_from([(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0), (1, 0, 1), (1, 1, 1), (1, 0.1, 0.1)])
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def compute_reference_loss(gt, lq, weights):
    """Return equation 5: the weighted sum of the spatial, amplitude and phase distances."""
    gt_spectrum = np.fft.fft2(gt / 1023)
    lq_spectrum = np.fft.fft2(lq / 1023)
    distances = (
        (gt / 1023 - lq / 1023) ** 2,
        np.abs(np.abs(gt_spectrum) - np.abs(lq_spectrum)),
        np.abs(np.angle(gt_spectrum) - np.angle(lq_spectrum)),
    )
    return sum(weight * distance.mean() for weight, distance in zip(weights, distances, strict=True))


def compute_reference_losses(gt, lq, crop, max_shift, weights):
    """Return the loss by (dy, dx) for every shift up to `max_shift`, with dy varying fastest."""
    height, width = crop
    top = (gt.shape[1] - height) // 2
    left = (gt.shape[2] - width) // 2

    def crop_frame(frame, dy, dx):
        return frame[:, top + dy : top + dy + height, left + dx : left + dx + width]

    offsets = range(-max_shift, max_shift + 1)
    return {
        (dy, dx): compute_reference_loss(crop_frame(gt, 0, 0), crop_frame(lq, dy, dx), weights)
        for dx, dy in itertools.product(offsets, offsets)
    }


@pytest.mark.parametrize("device", DEVICES)
@given(
    weights=LOSS_WEIGHTS,
    crop=st.sampled_from([(32, 32), (31, 24), (24, 35)]),
    seed=st.integers(0, 999),
    is_same_scene=st.booleans(),
)
def test_shift_minimizes_the_reference_loss(device, weights, crop, seed, is_same_scene):
    gt, _ = make_pair(seed, (48, 50), (2, -3))
    _, lq = make_pair(seed if is_same_scene else seed + 1, (48, 50), (2, -3))
    losses = compute_reference_losses(gt, lq, crop, 4, weights)
    alignment = align(gt, lq, method="paper", weights=weights, crop=crop, max_shift=4, device=device)
    assert alignment.shift == min(losses, key=losses.get)


@pytest.mark.parametrize("distance_class", [paper.OpenCvSpectralDistance, paper.TorchSpectralDistance])
def test_loss_of_every_shift_equals_the_reference_loss(monkeypatch, distance_class):
    monkeypatch.setitem(paper.DISTANCE_CLASS_BY_DEVICE, "cpu", distance_class)
    gt, lq = make_pair(1, (122, 101), (1, 1))
    weights = (2, 0.5, 1)
    expected = compute_reference_losses(gt, lq, (110, 89), 6, weights)
    losses = paper.compute_all_losses(torch.tensor(gt[:, 6:-6, 6:-6] / 1023), torch.tensor(lq / 1023), weights)
    np.testing.assert_allclose([losses[dy + 6, dx + 6] for dy, dx in expected], list(expected.values()), atol=1e-3)


def test_tied_losses_give_the_first_shift_and_an_alignment_failure():
    constant_frame = np.full((4, 40, 40), 100)
    alignment = align(constant_frame, constant_frame, method="paper", weights=(1, 0, 0), crop=(32, 32), max_shift=2)
    assert alignment.shift == (-2, -2)
    assert not alignment.ok


def test_rotation_search_recovers_shift_and_rotation():
    gt = generate_scene(2, (300, 300))
    rotated = ndimage.rotate(gt, -0.2, axes=(1, 2), reshape=False, mode="mirror")
    lq = np.roll(rotated, (2, -1), axis=(1, 2))
    alignment = align(gt, lq, method="paper", weights=(1, 0, 0), max_shift=3, max_rotation=0.3)
    assert alignment.shift == (2, -1)
    assert alignment.rotation == 0.2
    assert alignment.ok is True


def test_build_crops_by_the_shift_of_the_paper_method(tmp_path):
    gt, lq = make_pair(1, (140, 110), (3, -4))
    make_source(tmp_path / "source", {"1": (gt, lq)})
    output = build(tmp_path / "source", tmp_path / "out", align="paper", max_shift=5).output
    row = load_dataset(output)["train"][0]
    assert row["shift"].tolist() == [3, -4]
    np.testing.assert_array_equal(row["lq"], lq[:, 9:137, 3:99])
    np.testing.assert_array_equal(row["gt"], gt[:, 6:134, 7:103])


def test_zero_max_shift_gives_zero_shift():
    assert align(*make_pair(1, (40, 40)), method="paper", max_shift=0).shift == (0, 0)
