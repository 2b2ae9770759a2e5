"""The built-in LPIPS with real weights, against torchmetrics."""

import json
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bench_lpips import load_upstream_lpips
from support.pairs import make_pair
from udcsit_datasets import Encoding, UdcsitError, load_dataset
from udcsit_datasets.scoring.backend import NUMPY_BACKEND
from udcsit_datasets.scoring.lpips import Lpips
from udcsit_datasets.scoring.vgg_weights import Convolution
from udcsit_loaders import Metric, evaluate, pair_evaluator
from udcsit_loaders.device_scoring import TorchBackend

BAYER_ENCODING = Encoding.create_default(4)


@pytest.fixture(scope="module")
def upstream(vgg16_weights):
    return load_upstream_lpips(vgg16_weights)


@pytest.fixture(scope="module")
def lpips(vgg16_weights):
    return Lpips(NUMPY_BACKEND)


def render_planes(planes):
    """Return the rendering that the manual states for UDC-SIT, as a batch."""
    first_green, red, blue, second_green = torch.tensor(planes, dtype=torch.float32).clamp(0, 1)
    linear = torch.stack([1.9 * red, (first_green + second_green) / 2, 1.9 * blue])
    return linear.clamp(0, 1)[None] ** (1 / 2.2)


def make_normalized_pair(size):
    gt, lq = make_pair(3, (80, 80))
    return [frame[:, : size[0], : size[1]] / np.float32(1023) for frame in (lq, gt)]


@given(st.integers(1, 11), st.integers(1, 11), st.integers(1, 5), st.integers(1, 5))
def test_numpy_convolution_matches_torch(height, width, input_channels, output_channels):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((2, height + 2, width, input_channels), np.float32)
    weight = rng.standard_normal((output_channels, input_channels, 3, 3), np.float32)
    bias = rng.standard_normal(output_channels, np.float32)
    tensors = map(torch.from_numpy, (rows.transpose(0, 3, 1, 2), weight, bias))
    expected = torch.nn.functional.conv2d(*tensors, padding=(0, 1)).relu().movedim(1, -1)
    np.testing.assert_allclose(NUMPY_BACKEND.create_convolution(weight, bias)(rows), expected, atol=1e-4)


@pytest.mark.parametrize(("size", "strip_pixel_count"), [((16, 16), 4096), ((77, 19), 1), ((37, 50), 400)])
def test_lpips_matches_torchmetrics_for_any_strip_size(lpips, upstream, monkeypatch, size, strip_pixel_count):
    monkeypatch.setattr(NUMPY_BACKEND, "feature_strip_pixel_count", strip_pixel_count)
    lq, gt = make_normalized_pair(size)
    prediction = 2.5 * lq - 0.25
    expected = upstream(render_planes(prediction), render_planes(gt)).item()
    assert lpips.compute_distance(prediction, gt, BAYER_ENCODING) == pytest.approx(expected, abs=1e-5)


def test_gamma_encoded_rgb_is_scored_unchanged(lpips, upstream):
    frames = [frame[:3] for frame in make_normalized_pair((20, 24))]
    expected = upstream(*(torch.tensor(frame[None]) for frame in frames)).item()
    assert lpips.compute_distance(*frames, Encoding((0, 0, 0), 255, gamma=1)) == pytest.approx(expected, abs=1e-5)


def test_lpips_matches_torchmetrics_on_a_real_pair(lpips, upstream, previews):
    _, gt, lq = previews[0]
    frames = [frame[:, 100:196, 100:196] / np.float32(1023) for frame in (lq, gt)]
    expected = upstream(*map(render_planes, frames)).item()
    assert lpips.compute_distance(*frames, BAYER_ENCODING) == pytest.approx(expected, abs=1e-5)


def test_memory_does_not_grow_with_the_height(monkeypatch):
    """The network has two channels in each layer, so that tall frames are quick."""
    stages = [[Convolution(np.ones((2, count, 3, 3), np.float32), np.ones(2, np.float32))] for count in (3, 2, 2, 2, 2)]
    monkeypatch.setattr("udcsit_datasets.scoring.lpips.load_vgg16_stages", lambda: stages)
    monkeypatch.setattr("udcsit_datasets.scoring.lpips._read_channel_weights", lambda: np.ones((5, 2), np.float32))
    monkeypatch.setattr(NUMPY_BACKEND, "feature_strip_pixel_count", 256)
    network = Lpips(NUMPY_BACKEND)
    peak_sizes = []
    for height in (512, 1536):
        frame = np.ones((4, height, 64), np.float32)
        tracemalloc.start()
        network.compute_distance(frame, frame, BAYER_ENCODING)
        peak_sizes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_sizes[1] < 1.2 * peak_sizes[0]


def test_frames_below_16_pixels_are_rejected(lpips):
    with pytest.raises(UdcsitError, match="at least 16×16; got 15×40"):
        lpips.compute_distance(*make_normalized_pair((15, 40)), BAYER_ENCODING)


def test_torch_backend_keeps_all_tensors_on_its_device(vgg16_weights, monkeypatch):
    monkeypatch.setattr(TorchBackend, "read_scalars", lambda self, scalars: [not scalar.is_meta for scalar in scalars])
    frame = torch.empty(4, 16, 16, device="meta")
    assert Lpips(TorchBackend(frame.device)).compute_distance(frame, frame, BAYER_ENCODING) == 0


@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))],
)
def test_torch_convolution_has_float32_precision(device):
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(2, 34, 32, 64, generator=generator)
    weight = torch.randn(64, 64, 3, 3, generator=generator)
    convolve = TorchBackend(torch.device(device)).create_convolution(weight.numpy(), np.zeros(64, np.float32))
    expected = torch.nn.functional.conv2d(rows.movedim(-1, 1).double(), weight.double(), padding=(0, 1)).relu()
    # TF32 would give errors of about 1e-2.
    np.testing.assert_allclose(convolve(rows.to(device)).movedim(-1, 1).cpu(), expected, atol=1e-3)


def test_evaluate_with_torch_backend_matches_torchmetrics_under_autocast(small_dataset, upstream, monkeypatch):
    monkeypatch.setattr(pair_evaluator, "_NUMPY_DEVICE_TYPES", ())
    monkeypatch.setattr(TorchBackend, "feature_strip_pixel_count", 1000)
    ds = load_dataset(small_dataset.directory, split="test").select([0])
    with torch.autocast("cpu"):
        scores = evaluate(None, ds, metrics=["lpips"], progress=False)
    expected = evaluate(None, ds, metrics={"lpips": Metric(upstream, on="rgb")}, progress=False)
    assert scores.mean("lpips") == pytest.approx(expected.mean("lpips"), abs=1e-5)
    assert (scores.lpips_network, expected.lpips_network) == ("VGG-16", None)


def test_lower_lpips_wins_and_custom_metrics_can_be_added(small_dataset, vgg16_weights):
    ds = load_dataset(small_dataset.directory, split="test").select([0])
    models = {"black": torch.zeros_like, "input": None}
    scores = evaluate(models, ds, metrics=["lpips", {"l2": torch.dist}], progress=False)
    difference = scores.summary["input"]["All"]["lpips"]["difference"]
    assert difference["mean"] < 0
    assert difference["won"] == 1
    assert scores.mean("l2") > 0
    assert "input LPIPS" in str(scores)


def test_command_line_lpips_matches_torchmetrics(small_dataset, upstream, run_udcsit):
    _, output = run_udcsit("evaluate", small_dataset.directory, "--split", "test", "--metric", "lpips", "--json")
    pairs = [small_dataset.pairs[pair_id] for pair_id in ("47", "48")]
    expected = np.mean([upstream(render_planes(lq / 1023), render_planes(gt / 1023)).item() for gt, lq in pairs])
    assert json.loads(output)["scores"]["input"]["All"]["lpips"]["mean"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("metrics", "message"), [(["fid"], "choose from psnr, ssim, lpips"), (["lpips", {"lpips": torch.dist}], "rename")]
)
def test_invalid_metrics_are_rejected(small_dataset, metrics, message):
    with pytest.raises(UdcsitError, match=message):
        evaluate(None, small_dataset.directory, metrics=metrics)
