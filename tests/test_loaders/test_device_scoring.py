"""`evaluate` with the torch backend. CPU tensors verify its values, and the "meta" device verifies its transfers."""

from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pytest
import torch
from PIL import Image
from skimage.metrics import structural_similarity
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support import networks
from support.pairs import make_pair, make_source, save_frame
from udcsit_builder import build
from udcsit_datasets import UdcsitError, load_dataset
from udcsit_datasets.scoring import PROTOCOLS
from udcsit_loaders import Metric, Predictor, evaluate, pair_evaluator
from udcsit_loaders.device_scoring import TorchBackend

SIZE = (70, 53)
"""Its map cells differ in height and in width."""
SSIM_OPTIONS = {"channel_axis": 0, "gaussian_weights": True, "use_sample_covariance": False, "full": True}
evaluate_quietly = partial(evaluate, progress=False)


@dataclass(frozen=True)
class Example:
    """A split of one pair, and that pair's normalized float32 frames."""

    ds: Any
    gt: np.ndarray
    lq: np.ndarray
    mask: np.ndarray | None = None


def stretch_contrast(lq):
    """A model whose output exceeds 0..1 at both ends."""
    return 2.5 * lq - 0.25


def build_split(directory, **options):
    output_directory = build(directory / "source", directory / "built", align="none", **options).output
    (ds,) = load_dataset(output_directory).values()
    return ds


def build_bayer_example(directory, gt, lq, black_level=0, white_level=1023):
    make_source(directory / "source", {"1": (gt, lq)})
    ds = build_split(directory, black_level=black_level, white_level=white_level, planes="GRBG", check_roles=False)
    frames = [(frame.astype(np.float32) - black_level) / (white_level - black_level) for frame in (gt, lq)]
    return Example(ds, *(frame.clip(0, 1) for frame in frames))


@pytest.fixture(scope="module")
def bayer(tmp_path_factory):
    return build_bayer_example(tmp_path_factory.mktemp("bayer"), *make_pair(3, SIZE))


@pytest.fixture(scope="module")
def bayer_16_bit(tmp_path_factory):
    """Raw values that exceed both levels, and the range of int16."""
    gt, lq = (64 * frame for frame in make_pair(3, SIZE))
    return build_bayer_example(tmp_path_factory.mktemp("16-bit"), gt, lq, black_level=4096, white_level=40000)


@pytest.fixture(scope="module")
def masked_rgb(tmp_path_factory):
    """8-bit frames in the layout of Feng-R."""
    directory = tmp_path_factory.mktemp("rgb")
    gt, lq = ((frame[:3] // 4).astype(np.uint8) for frame in make_pair(3, SIZE))
    mask = np.random.default_rng(0).random(SIZE) < 0.6
    images = {"AlignFormer": gt.transpose(1, 2, 0), "lq": lq.transpose(1, 2, 0), "mask": mask * np.uint8(255)}
    for role, image in images.items():
        (directory / "source" / role / "train").mkdir(parents=True)
        Image.fromarray(image).save(directory / "source" / role / "train/1.png")
    return Example(build_split(directory), gt / np.float32(255), lq / np.float32(255), mask)


@pytest.fixture(scope="module")
def hdr(tmp_path_factory):
    """Floating-point frames with a tone map, in the layout of MIPI."""
    directory = tmp_path_factory.mktemp("hdr")
    gt, lq = ((frame[:3] / np.float32(300)) ** 3 for frame in make_pair(3, SIZE))
    save_frame(directory / "source/training/GT/001.npy", gt)
    save_frame(directory / "source/training/input/001.npy", lq)
    return Example(build_split(directory), gt / (gt + 0.25), lq / (lq + 0.25))


@pytest.fixture(params=["bayer", "bayer_16_bit", "masked_rgb", "hdr"])
def example(request):
    return request.getfixturevalue(request.param)


def evaluate_with_torch(*arguments, **options):
    """Run `evaluate` as on a GPU, but on CPU tensors."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(pair_evaluator, "_NUMPY_DEVICE_TYPES", ())
        monkeypatch.setattr("cv2.sepFilter2D", None)
        return evaluate_quietly(*arguments, **options)


def assert_same_scores(scores, expected, tolerance=1e-4):
    assert scores.per_pair.keys() == expected.per_pair.keys()
    for model_name, expected_columns in expected.per_pair.items():
        assert list(scores.per_pair[model_name]) == list(expected_columns)
        for metric, values in expected_columns.items():
            np.testing.assert_allclose(scores.per_pair[model_name][metric], values, 0, tolerance, err_msg=metric)


def compute_expected_scores(prediction, example, protocol):
    """Return (PSNR, SSIM) in float64 with scikit-image, following the protocol table of the manual."""
    frames = np.stack([prediction, example.gt])
    mask = example.mask
    psnr_range = ssim_range = 1
    if protocol in ("ecfnet", "srgan"):
        psnr_range = np.ptp(example.gt)
        ssim_range = max(psnr_range, np.ptp(prediction))
    else:
        frames = frames.clip(0, 1)
    if protocol == "alignformer" and frames.shape[1] == 4:
        frames = np.stack([frames[:, 1], (frames[:, 0] + frames[:, 3]) / 2, frames[:, 2]], axis=1)
    psnr_frames = frames.astype(float)
    if protocol not in ("default", "ecfnet", "srgan"):
        psnr_frames = (np.floor if protocol == "sfim" else np.rint)(frames * 255).astype(float) / 255
    if protocol == "alignformer":
        psnr_frames = (np.einsum("c,nchw->nhw", [65.481, 128.553, 24.966], psnr_frames)[:, None] + 16) / 255
        mask = None
    ssim_frames = frames.astype(float) if protocol == "uformer" else psnr_frames
    if mask is None:
        mask = np.ones(frames.shape[-2:], bool)
    mse = np.square(psnr_frames[0] - psnr_frames[1])[:, mask].mean()
    _, ssim_map = structural_similarity(*ssim_frames, data_range=ssim_range, **SSIM_OPTIONS)
    return 10 * np.log10(psnr_range**2 / mse), ssim_map[:, 5:-5, 5:-5][:, mask[5:-5, 5:-5]].mean()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_torch_scores_match_numpy_and_scikit_image(example, protocol):
    models = {"input": None, "model": stretch_contrast}
    scores = evaluate_with_torch(models, example.ds, protocol=protocol)
    assert_same_scores(scores, evaluate_quietly(models, example.ds, protocol=protocol))
    for name, prediction in (("input", example.lq), ("model", stretch_contrast(example.lq))):
        actual = [scores.per_pair[name][metric][0] for metric in ("psnr", "ssim")]
        assert actual == pytest.approx(compute_expected_scores(prediction, example, protocol), abs=1e-4)


def test_region_psnr_covers_pixels_of_its_map_cells(bayer):
    flare_map = np.asarray(bayer.ds[0]["flare_map"])
    rows, columns = (np.arange(length) * count // length for length, count in zip(SIZE, flare_map.shape, strict=True))
    is_inside = flare_map[rows][:, columns] >= 128
    scores = evaluate_with_torch(None, bayer.ds).per_pair["input"]
    for metric, selection in (("psnr_in_flare", is_inside), ("psnr_outside_flare", ~is_inside)):
        expected = -10 * np.log10(np.square(bayer.gt - bayer.lq, dtype=float)[:, selection].mean())
        assert scores[metric][0] == pytest.approx(expected, abs=1e-4)


def test_ssim_of_flat_bright_area_is_precise_in_float32(tmp_path):
    gt = np.zeros((4, 200, 40), np.uint16)
    gt[:, :90] = 1000
    lq = gt + np.random.default_rng(0).integers(0, 23, gt.shape, np.uint16)
    example = build_bayer_example(tmp_path, gt, lq)
    _, expected_ssim = compute_expected_scores(example.lq, example, "default")
    assert evaluate_with_torch(None, example.ds).ssim == pytest.approx(expected_ssim, abs=1e-4)


def test_prediction_equal_to_gt_has_maximum_scores(example):
    scores = evaluate_with_torch(lambda lq: torch.from_numpy(example.gt)[None], example.ds, multiple=1)
    assert (scores.psnr, scores.ssim) == (np.inf, 1)


@contextmanager
def use_default_dtype(dtype):
    original_dtype = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(original_dtype)


GLOBAL_SETTINGS = {
    "autocast": partial(torch.autocast, "cpu", torch.bfloat16),
    "default dtype float64": partial(use_default_dtype, torch.float64),
    "default dtype bfloat16": partial(use_default_dtype, torch.bfloat16),
    "default device": partial(torch.device, "meta"),
    "inference mode": torch.inference_mode,
}


@pytest.mark.parametrize("run_evaluation", [evaluate_with_torch, evaluate_quietly], ids=["torch", "numpy"])
@pytest.mark.parametrize("protocol", ["default", "alignformer"])
@pytest.mark.parametrize("setting", GLOBAL_SETTINGS)
def test_scores_do_not_depend_on_global_torch_settings(masked_rgb, setting, protocol, run_evaluation):
    options = {"protocol": protocol, "tile": 48, "metrics": {"max": lambda prediction, gt: (prediction - gt).max()}}
    expected = run_evaluation(stretch_contrast, masked_rgb.ds, **options)
    with GLOBAL_SETTINGS[setting]():
        scores = run_evaluation(stretch_contrast, masked_rgb.ds, **options)
    assert_same_scores(scores, expected, tolerance=0)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda lq: lq[:, :3], r"its shape is \(3, 70, 53\), but the GT's is \(4, 70, 53\)"),
        (lambda lq: lq.index_fill(2, torch.tensor([1]), torch.nan), "NaN or infinite"),
        (lambda lq: 255 * lq, "it must be in 0..1"),
        (lambda lq: lq / 1023, "normalized twice"),
        (lambda lq: 2 * lq - 1, "appears to be in -1..1"),
    ],
)
def test_invalid_prediction_is_rejected(bayer, model, message):
    with pytest.raises(UdcsitError, match=message):
        evaluate_with_torch(model, bayer.ds)


def test_unavailable_device_is_rejected(bayer):
    with pytest.raises(UdcsitError, match="device='cuda:99' cannot be used"):
        evaluate_quietly(None, bayer.ds, device="cuda:99")


def test_models_that_modify_their_input_get_separate_copies(hdr):
    models = {"first": lambda lq: lq.mul_(0.5), "second": lambda lq: lq.mul_(0.5)}
    scores = evaluate_with_torch(models, hdr.ds, multiple=1)
    expected_psnr, _ = compute_expected_scores(0.5 * hdr.lq, hdr, "default")
    assert scores.per_pair["second"]["psnr"][0] == pytest.approx(expected_psnr, abs=1e-4)


def test_saved_predictions_and_custom_metrics_match_numpy(small_dataset, tmp_path):
    options = {"split": "test", "metrics": {"l1": Metric(torch.nn.functional.l1_loss, on="rgb")}}
    scores = evaluate_with_torch(stretch_contrast, small_dataset.directory, save_to=tmp_path, **options)
    assert_same_scores(scores, evaluate_quietly(stretch_contrast, small_dataset.directory, **options))
    expected = stretch_contrast(small_dataset.pairs["48"][1] / np.float32(1023))
    np.testing.assert_array_equal(np.load(tmp_path / "48.npy"), expected, strict=True)


def test_split_without_gt_is_saved(tmp_path):
    _, lq = make_pair(1)
    save_frame(tmp_path / "source/test/input/1.npy", lq)
    evaluate_with_torch(None, build_split(tmp_path), save_to=tmp_path / "results")
    np.testing.assert_array_equal(np.load(tmp_path / "results/1.npy"), lq / np.float32(1023), strict=True)


class DeviceRecorder(TorchDispatchMode):
    """A record of the operations that involve the "meta" device. Reading a value from that device raises an error."""

    def __init__(self):
        super().__init__()
        self.operator_names = set()
        self.mixed_device_operators = set()
        self.dtypes = set()
        self.uploads = []
        self.synchronization_count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **(kwargs or {}))
        tensors = [value for value in tree_leaves((args, kwargs, output)) if torch.is_tensor(value)]
        device_tensors = [tensor for tensor in tensors if tensor.is_meta]
        if device_tensors:
            self.operator_names.add(operator.overloadpacket.__name__)
            self.dtypes.update(tensor.dtype for tensor in device_tensors)
        if 0 < len(device_tensors) < len(tensors):
            if operator is torch.ops.aten._to_copy.default:
                self.uploads.append((tuple(output.shape), output.dtype))
            else:
                self.mixed_device_operators.add(operator)
        return output

    def read_scalars(self, scalars):
        assert all(scalar.is_meta for scalar in scalars)
        self.synchronization_count += 1
        return [0.5] * len(scalars)


@pytest.fixture
def recorder(monkeypatch):
    recorder = DeviceRecorder()
    monkeypatch.setattr(TorchBackend, "read_scalars", recorder.read_scalars)
    return recorder


@pytest.mark.parametrize(("protocol", "synchronization_count"), [("sfim", 2), ("ecfnet", 3), ("alignformer", 2)])
def test_scoring_stays_on_device_in_float32(masked_rgb, recorder, protocol, synchronization_count):
    with recorder:
        evaluate_quietly(None, masked_rgb.ds, protocol=protocol, device="meta")
    assert not recorder.mixed_device_operators
    assert torch.float64 not in recorder.dtypes
    assert not recorder.operator_names & {"convolution", "mm", "bmm", "addmm", "mv", "dot"}
    assert recorder.synchronization_count == synchronization_count


def test_frames_are_uploaded_once_as_integers(bayer, recorder):
    with recorder:
        evaluate_quietly(None, bayer.ds, device="meta")
    assert [dtype for shape, dtype in recorder.uploads if shape == bayer.gt.shape] == [torch.int16] * 2


def test_custom_metrics_get_tensors_on_device_of_each_model(bayer, recorder):
    device_types = []

    def record_devices(prediction, gt):
        device_types.append((prediction.device.type, gt.device.type))
        return 0

    models = {
        "input": None,
        "module": networks.AffineNetwork().to("meta"),
        "on the CPU": Predictor(stretch_contrast, device="cpu"),
    }
    evaluate_quietly(models, bayer.ds, metrics={"devices": record_devices})
    assert device_types == [("meta", "meta"), ("meta", "meta"), ("cpu", "cpu")]
