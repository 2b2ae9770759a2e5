"""PSNR and SSIM, with scikit-image as the reference."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from support.pairs import make_pair
from udcsit_datasets import UdcsitError, metrics

METRICS = [metrics.psnr, metrics.ssim]
GRAY_FRAME = np.full((4, 16, 16), 0.5)


def compute_reference_ssim(prediction, gt):
    options = {"data_range": 1.0, "gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 0}
    return structural_similarity(prediction.astype(float), gt.astype(float), **options)


def make_masked_pair():
    """Return the raw values of a GT and an input, and a random mask of half their pixels."""
    gt, lq = make_pair(3)
    mask = np.random.default_rng(0).random(gt.shape[1:]) < 0.5
    return gt, lq, mask


@given(
    mean_level=st.sampled_from([0, 0.002, 0.5, 0.999]),
    texture_std=st.sampled_from([0, 1e-3, 0.2]),
    noise_std=st.sampled_from([1e-4, 0.01, 0.3]),
    shape=st.sampled_from([(1, 11, 11), (3, 40, 23), (4, 90, 3000)]),
    has_step_edge=st.booleans(),
)
def test_metrics_match_scikit_image(mean_level, texture_std, noise_std, shape, has_step_edge):
    rng = np.random.default_rng(0)
    gt = (mean_level + texture_std * rng.standard_normal(shape)).clip(0, 1).astype(np.float32)
    if has_step_edge:
        gt[..., : shape[2] // 2] = 1
    prediction = (gt + noise_std * rng.standard_normal(shape)).clip(0, 1).astype(np.float32)
    expected_ssim = compute_reference_ssim(prediction, gt)
    expected_psnr = peak_signal_noise_ratio(gt, prediction, data_range=1)
    assert metrics.ssim(prediction, gt) == pytest.approx(expected_ssim, abs=1e-4)
    assert metrics.psnr(prediction, gt) == pytest.approx(expected_psnr, abs=1e-4)


def test_ssim_matches_scikit_image_on_real_pairs(previews):
    for _, gt, lq in previews[::10]:
        expected = compute_reference_ssim(lq / 1023, gt / 1023)
        assert metrics.ssim(lq / 1023, gt / 1023) == pytest.approx(expected, abs=1e-5)


def test_identical_frames_have_the_maximum_scores():
    assert metrics.psnr(GRAY_FRAME, GRAY_FRAME) == np.inf
    assert metrics.ssim(GRAY_FRAME, GRAY_FRAME) == 1


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("prediction", "message"),
    [(GRAY_FRAME[:3], "shape"), (GRAY_FRAME.astype(np.uint16), "floats"), (GRAY_FRAME * np.nan, "NaN")],
)
def test_invalid_prediction_is_rejected(metric, prediction, message):
    with pytest.raises(UdcsitError, match=message):
        metric(prediction, GRAY_FRAME)


@pytest.mark.parametrize("metric", METRICS)
def test_raw_values_with_data_range_score_as_normalized_frames(metric):
    gt, lq, mask = make_masked_pair()
    expected = metric(lq / 1023, gt / 1023, mask=mask)
    assert metric(lq, gt, data_range=1023, mask=mask) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("metric", METRICS)
def test_tensor_batch_of_one_scores_as_its_frame(metric):
    gt, lq, mask = make_masked_pair()
    expected = metric(lq / 1023, gt / 1023, mask=mask)
    batch = torch.tensor(lq[None] / 1023, requires_grad=True)
    assert metric(batch, gt[None] / 1023, mask=torch.tensor(mask[None])) == pytest.approx(expected, abs=1e-4)


def make_batch():
    """Return three predictions, whose errors differ tenfold, and their GTs."""
    rng = np.random.default_rng(0)
    gt = rng.random((3, 4, 20, 24))
    return gt + np.reshape([0.001, 0.01, 0.1], (3, 1, 1, 1)) * rng.standard_normal(gt.shape), gt


def test_batch_score_is_the_mean_of_its_frames():
    predictions, gts = make_batch()
    expected_psnr = np.mean(
        [peak_signal_noise_ratio(*pair, data_range=1) for pair in zip(gts, predictions, strict=True)]
    )
    expected_ssim = np.mean([compute_reference_ssim(*pair) for pair in zip(predictions, gts, strict=True)])
    assert metrics.psnr(torch.tensor(predictions), gts) == pytest.approx(expected_psnr, abs=1e-4)
    assert metrics.ssim(torch.tensor(predictions), gts) == pytest.approx(expected_ssim, abs=1e-4)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("mask_shape", [(3, 20, 24), (3, 1, 20, 24)])
def test_batch_uses_the_mask_of_each_frame_and_omits_empty_masks(metric, mask_shape):
    predictions, gts = make_batch()
    masks = np.random.default_rng(1).random(mask_shape) < 0.5
    masks[1] = False
    expected = np.mean([metric(predictions[index], gts[index], mask=masks[index]) for index in (0, 2)])
    assert metric(predictions, gts, mask=masks) == pytest.approx(expected)


@pytest.mark.parametrize("mask_shape", [(2, 20, 24), (1, 3, 20, 24), (24, 20)])
def test_mask_that_does_not_fit_the_batch_is_rejected(mask_shape):
    with pytest.raises(UdcsitError, match="mask must have the shape"):
        metrics.psnr(*make_batch(), mask=np.ones(mask_shape))
