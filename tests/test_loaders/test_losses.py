"""The training losses, compared with NumPy, scikit-image, OpenCV and torchvision."""

import cv2
import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from skimage.metrics import structural_similarity

from udcsit_datasets import Encoding, UdcsitError, metrics
from udcsit_loaders import patch_loader
from udcsit_loaders.losses import (
    CharbonnierLoss,
    FourierLoss,
    L1Loss,
    MSELoss,
    PerceptualLoss,
    SSIMLoss,
    WeightedSumLoss,
)
from udcsit_loaders.transforms import to_unclipped_srgb

LOSS_CLASSES = [L1Loss, MSELoss, CharbonnierLoss, FourierLoss, SSIMLoss]
SKIMAGE_OPTIONS = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 0, "data_range": 1}


def create_frames(channel_count=4, size=(24, 20), seed=0):
    """Return a noisy prediction, its GT and a weight map, for two samples."""
    generator = torch.Generator().manual_seed(seed)
    gt = torch.rand(2, channel_count, *size, generator=generator)
    prediction = gt + 0.2 * torch.randn(gt.shape, generator=generator)
    return prediction, gt, 2 * torch.rand(2, 1, *size, generator=generator)


def encode_srgb(linear):
    """The transfer function of IEC 61966-2-1."""
    return np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * np.abs(linear) ** (1 / 2.4) - 0.055)


@pytest.fixture(scope="module")
def perceptual_loss(vgg16_weights):
    return PerceptualLoss()


@pytest.fixture(params=[*LOSS_CLASSES, PerceptualLoss], ids=lambda loss_class: loss_class.__name__)
def loss(request):
    return request.getfixturevalue("perceptual_loss") if request.param is PerceptualLoss else request.param()


@pytest.mark.parametrize("channel_count", [3, 4])
@pytest.mark.parametrize(
    ("loss", "function"),
    [(L1Loss(), np.abs), (MSELoss(), np.square), (CharbonnierLoss(0.05), lambda errors: np.hypot(errors, 0.05))],
)
def test_pixel_losses_match_numpy(loss, function, channel_count):
    prediction, gt, weight = create_frames(channel_count)
    expected = np.mean(function((prediction - gt).numpy()) * weight.numpy())
    assert loss(prediction, gt, weight).item() == pytest.approx(expected, rel=1e-5)


@given(st.integers(3, 4), st.tuples(st.integers(1, 17), st.integers(1, 17)), st.sampled_from(["backward", "ortho"]))
def test_fourier_loss_matches_full_numpy_spectrum(channel_count, size, norm):
    prediction, gt, weight = create_frames(channel_count, size)
    spectrum = np.fft.fft2((gt + weight * (prediction - gt)).double().numpy(), norm=norm)
    gt_spectrum = np.fft.fft2(gt.double().numpy(), norm=norm)
    amplitude_term = np.abs(np.abs(spectrum) - np.abs(gt_spectrum)).mean()
    phase_term = np.abs(np.angle(spectrum / gt_spectrum)).mean()
    actual = FourierLoss(0.3, 2, norm)(prediction, gt, weight)
    assert actual.item() == pytest.approx(0.3 * amplitude_term + 2 * phase_term, rel=1e-4)


@pytest.mark.parametrize("channel_count", [3, 4])
def test_ssim_loss_matches_weighted_scikit_image_map(channel_count):
    prediction, gt, weight = create_frames(channel_count)
    pairs = zip(prediction.double().numpy(), gt.double().numpy(), strict=True)
    ssim_maps = np.stack([structural_similarity(*pair, full=True, **SKIMAGE_OPTIONS)[1] for pair in pairs])
    expected = ((1 - ssim_maps) * weight.numpy())[..., 5:-5, 5:-5].mean()
    assert SSIMLoss()(prediction, gt, weight).item() == pytest.approx(expected, rel=1e-4)


def test_ssim_loss_of_loader_batch_is_complement_of_score(train_split):
    batch = next(iter(patch_loader(train_split, size=32, batch_size=3)))
    expected = 1 - np.mean(list(map(metrics.ssim, batch["lq"], batch["gt"], strict=True)))
    actual = SSIMLoss()(batch["lq"], batch["gt"])
    assert type(actual) is torch.Tensor
    assert actual.item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("channel_count", [3, 4])
def test_perceptual_loss_matches_torchvision_vgg16(perceptual_loss, vgg16_weights, channel_count):
    with torch.device("meta"):
        vgg = torchvision.models.vgg16()
    vgg.load_state_dict(load_file(vgg16_weights), strict=False, assign=True)
    normalize = torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])

    def render(frames):
        if channel_count == 3:
            return normalize(frames)
        green, red, blue, second_green = frames.numpy().swapaxes(0, 1)
        linear = np.stack([1.9 * red, (green + second_green) / 2, 1.9 * blue], axis=1)
        return normalize(torch.from_numpy(encode_srgb(linear)))

    prediction, gt, weight = create_frames(channel_count, (16, 32))
    terms = []
    for level, layer_count in enumerate([4, 9, 16, 23, 30]):
        differences = vgg.features[:layer_count](render(prediction)) - vgg.features[:layer_count](render(gt))
        terms.append((differences.abs() * torch.nn.functional.avg_pool2d(weight, 2**level)).mean().item())
    assert perceptual_loss(prediction, gt, weight).item() == pytest.approx(np.mean(terms), rel=1e-4)
    two_layer_loss = PerceptualLoss(layer_weights=[0, 3])
    assert two_layer_loss(prediction, gt, weight).item() == pytest.approx(3 * terms[1], rel=1e-4)


def test_rendering_has_bounded_nonzero_gradient_at_every_level():
    planes = (torch.arange(-50, 151) / 100).repeat(4, 1, 1).requires_grad_()
    to_unclipped_srgb(planes).sum().backward()
    assert planes.grad.min() > 0.1
    assert planes.grad.max() == pytest.approx(1.9 * 12.92)


@pytest.mark.parametrize(("gamma", "curve"), [(2.2, encode_srgb), (1, np.asarray)])
def test_rendering_follows_encoding(gamma, curve):
    _, frames, _ = create_frames(3)
    encoding = Encoding((0, 0, 0), 255, white_balance=(2, 1, 1.5), gamma=gamma)
    expected = curve(frames.numpy() * np.reshape([2, 1, 1.5], (3, 1, 1)))
    np.testing.assert_allclose(to_unclipped_srgb(frames, encoding), expected, atol=1e-6)


def test_scales_are_averaged_against_area_resized_gt(loss):
    prediction, gt, weight = create_frames(size=(32, 32))

    def shrink(frames):
        planes = [cv2.resize(plane, (8, 8), interpolation=cv2.INTER_AREA) for plane in frames.flatten(0, 1).numpy()]
        return torch.from_numpy(np.stack(planes)).unflatten(0, frames.shape[:2])

    coarse_prediction = shrink(prediction) + 0.1
    expected = (loss(prediction, gt, weight) + loss(coarse_prediction, shrink(gt), shrink(weight))) / 2
    outputs = {"scales": [coarse_prediction, prediction], "features": torch.zeros(2, 7, 32, 32), "step": 3}
    torch.testing.assert_close(loss(outputs, gt, weight), expected, rtol=1e-4, atol=0)


def test_mask_removes_invalid_region_from_loss_and_gradient(loss):
    prediction, gt, _ = create_frames()
    mask = torch.ones(2, 24, 20, dtype=torch.uint8)
    mask[1] = 0
    actual = loss(prediction.requires_grad_(), gt, mask)
    actual.backward()
    torch.testing.assert_close(actual, loss(prediction[:1], gt[:1]) / 2, rtol=1e-4, atol=0)
    assert prediction.grad[0].any()
    assert not prediction.grad[1].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_does_not_reduce_precision(loss, dtype):
    prediction, gt, weight = create_frames()
    expected = loss(prediction.to(dtype).float(), gt, weight)
    with torch.autocast("cpu", dtype):
        assert loss(prediction.to(dtype), gt, weight).equal(expected)


def test_gradient_is_finite_for_flat_equal_and_out_of_range_frames(loss):
    _, noise, _ = create_frames(size=(17, 18))
    frames = [torch.zeros(4, 17, 18), torch.ones(4, 17, 18), noise[0], 1e-6 * noise[0], 8 * noise[1] - 4]
    prediction = torch.stack([frame for frame in frames for _ in frames]).requires_grad_()
    value = loss([prediction[..., :1, :1], prediction], torch.stack(frames * len(frames)))
    value.backward()
    assert value.isfinite()
    assert prediction.grad.isfinite().all()


def test_exact_prediction_has_no_gradient(loss):
    _, gt, _ = create_frames()
    prediction = gt.clone().requires_grad_()
    loss(prediction, gt).backward()
    assert not prediction.grad.any()


@pytest.mark.parametrize("loss_class", LOSS_CLASSES)
def test_gradient_matches_finite_differences(loss_class):
    prediction, gt, weight = (tensor.double() for tensor in create_frames(size=(12, 13)))
    assert torch.autograd.gradcheck(lambda x: loss_class()(x, gt, weight), prediction.requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("size", [(6, 8), (7, 5), (4, 1), (1, 2)])
def test_fourier_loss_has_correct_first_and_second_derivatives(size):
    prediction, gt, _ = (tensor[:1, :1].double().requires_grad_() for tensor in create_frames(size=size))
    loss = FourierLoss(phase=0)
    assert torch.autograd.gradcheck(loss, (prediction, gt))
    assert torch.autograd.gradgradcheck(loss, (prediction, gt), fast_mode=True)


@pytest.mark.parametrize("loss_class", [FourierLoss, SSIMLoss])
def test_loss_of_batch_with_unequal_chunks_is_mean_of_its_samples(loss_class):
    prediction, gt, weight = create_frames(5, (256, 260))
    prediction[1] = gt[1] + 0.1 * prediction[1]
    loss = loss_class()
    sample_losses = [loss(*sample) for sample in zip(prediction[:, None], gt[:, None], weight[:, None], strict=True)]
    torch.testing.assert_close(loss(prediction, gt, weight), torch.stack(sample_losses).mean(), rtol=1e-4, atol=0)


@pytest.mark.parametrize("loss_class", LOSS_CLASSES)
def test_loss_stays_on_device_of_frames(loss_class):
    prediction, gt, weight = create_frames()
    assert loss_class()(prediction.to("meta"), gt.to("meta"), weight).is_meta


def test_weighted_sum_clamps_prediction_and_adds_terms():
    prediction, gt, _ = create_frames()
    errors = (prediction.numpy().clip(0, 1) - gt.numpy()).ravel()
    actual = WeightedSumLoss({L1Loss(): 2, MSELoss(): 0.5, SSIMLoss(): 0}, clamp=True)(prediction, gt)
    assert actual.item() == pytest.approx(2 * np.abs(errors).mean() + 0.5 * np.square(errors).mean(), rel=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda frames: L1Loss()(frames[..., 1:], frames), "shape of gt"),
        (lambda frames: L1Loss()(None, frames), "type NoneType"),
        (lambda frames: L1Loss()(frames[0], frames[0]), r"gt must be \(N, C, H, W\)"),
        (lambda frames: L1Loss()(frames, frames.numpy()), "`gt` must be a tensor"),
        (lambda frames: SSIMLoss()(frames[:0], frames[:0]), "not empty"),
        (lambda frames: L1Loss()(frames, frames.long()), "torch.int64"),
        (lambda frames: L1Loss()(frames, frames, torch.ones(20)), "weight must be"),
        (lambda frames: to_unclipped_srgb(frames, Encoding.create_default(3)), "must have 3 channels"),
        (lambda _: CharbonnierLoss(0), "eps=0"),
        (lambda _: FourierLoss(0, 0), "amplitude and phase"),
        (lambda _: FourierLoss(norm="forward"), "norm='forward'"),
        (lambda _: PerceptualLoss(layer_weights=[1] * 6), "at most 5"),
        (lambda _: WeightedSumLoss({L1Loss(): -1}), "coefficients"),
        (lambda _: WeightedSumLoss({torch.nn.L1Loss(): 1}), "instances of MultiScaleLoss"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(UdcsitError, match=message):
        call(torch.zeros(2, 4, 24, 20))
