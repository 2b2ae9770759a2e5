"""torchvision transforms applied to loaded batches and to Bayer planes."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from support.pairs import make_pair, make_source
from udcsit_builder import build
from udcsit_datasets import Encoding, UdcsitError, metrics
from udcsit_datasets.image.bayer import BAYER_CELLS, SENSOR_CELLS
from udcsit_loaders import PatchDataset, RandomPatchSampler, Restorer, patch_loader, transforms

BILINEAR = v2.InterpolationMode.BILINEAR
GRBG = SENSOR_CELLS["GRBG"]
GEOMETRIC_TRANSFORMS = {
    "flip": v2.RandomHorizontalFlip(1),
    "dihedral": transforms.RandomDihedral(),
    "crop": v2.RandomCrop(20),
    "rotation": v2.RandomRotation((30, 60), BILINEAR),
    "expanded rotation": v2.RandomRotation((30, 60), expand=True),
    "resize": v2.Resize(21),
    "resized crop": v2.RandomResizedCrop(24),
    "affine": v2.RandomAffine(10, translate=(0.2, 0.2), scale=(1.2, 1.4)),
    "perspective": v2.RandomPerspective(p=1),
    "elastic": v2.ElasticTransform(200.0),
}
TENSOR_OPERATIONS = {
    "to": lambda tensor: tensor.to("cpu", torch.float64),
    "cpu": lambda tensor: tensor.cpu().contiguous(),
    "half": lambda tensor: tensor.half().float(),
    "arithmetic": lambda tensor: (0.5 * tensor + torch.zeros(tensor.shape)).clamp(0, 1),
    "pointwise": lambda tensor: torch.where(tensor > 0.3, tensor.sqrt(), torch.log1p(tensor)).clip(0, 0.9),
    "shot noise": lambda tensor: torch.poisson(100 * tensor) / 100,
    "indexing": lambda tensor: tensor[[0, 2]][..., 2:30, :28],
    "concatenation": lambda tensor: torch.cat([tensor, tensor]),
}
# `scale` is 1 for Bayer planes and 2 for the full-resolution scene.
RESAMPLING_TRANSFORMS = {
    "resize": lambda image, scale: v2.functional.resize(image, [16 * scale, 60 * scale]),
    "rotate": lambda image, scale: v2.functional.rotate(image, 25, BILINEAR, center=[18 * scale, 22 * scale]),
    "rotate by 90 degrees": lambda image, scale: v2.functional.rotate(image, 90),
    "affine": lambda image, scale: v2.functional.affine(image, 10, [2 * scale, -scale], 1.3, [5, 0], BILINEAR),
    "resized crop": lambda image, scale: v2.functional.resized_crop(
        image, 3 * scale, 4 * scale, 30 * scale, 30 * scale, [44 * scale, 52 * scale]
    ),
    "perspective": lambda image, scale: v2.functional.perspective(
        image, None, None, coefficients=[0.9, 0.1, scale, 0, 0.9, 2 * scale, 0.002 / scale, 0]
    ),
}


@pytest.fixture(scope="module")
def identical_pairs(tmp_path_factory):
    """A dataset whose inputs equal their GTs, which reveals a transform that is applied to only one of them."""
    directory = tmp_path_factory.mktemp("identical")
    make_source(directory / "source", {str(seed): (make_pair(seed)[0],) * 2 for seed in range(4)})
    return build(directory / "source", directory / "built", align="none").output


@pytest.fixture(scope="module")
def mixed_orientations(tmp_path_factory):
    """A dataset with one portrait pair and one landscape pair."""
    directory = tmp_path_factory.mktemp("orientations")
    make_source(directory / "source", {"1": make_pair(1, (96, 80)), "2": make_pair(2, (80, 96))})
    return build(directory / "source", directory / "built", align="none").output


def load_first_batch(ds, **options):
    return next(iter(patch_loader(ds, **options)))


def assert_transforms_both_frames(transform, batch):
    """Assert that `transform` changes "lq" and "gt" identically and preserves "top". Return the transformed batch."""
    torch.manual_seed(0)
    transformed = transform(batch)
    assert transformed["lq"].equal(transformed["gt"])
    assert not transformed["gt"].equal(batch["gt"])
    assert transformed["top"].equal(batch["top"])
    return transformed


@pytest.mark.parametrize("transform_name", GEOMETRIC_TRANSFORMS)
def test_geometric_transform_keeps_frames_and_maps_aligned(identical_pairs, transform_name):
    batch = load_first_batch(identical_pairs, size=32, maps=True)
    for key in ("lq", "gt", "flare_map"):
        batch[key][...] = 0
        batch[key][..., 6:20, 12:26] = 1
    transformed = assert_transforms_both_frames(GEOMETRIC_TRANSFORMS[transform_name], batch)
    channel_mean = transformed["gt"].mean(1, keepdim=True)
    assert (channel_mean - transformed["flare_map"]).abs().mean() < 0.05


@pytest.mark.parametrize("operation_name", TENSOR_OPERATIONS)
def test_frame_is_still_transformed_after_tensor_operation(identical_pairs, operation_name):
    batch = load_first_batch(identical_pairs, size=32)
    frames = TENSOR_OPERATIONS[operation_name](batch["lq"])
    batch |= {"lq": frames, "gt": transforms.bayer_image(frames, GRBG)}
    assert_transforms_both_frames(v2.RandomHorizontalFlip(1), batch)


@pytest.mark.parametrize("options", [{"num_workers": 1}, {"raw": True}, {"transform": v2.RandomCrop(24)}])
def test_flip_applies_to_both_frames_with_any_loader_options(identical_pairs, options):
    batch = load_first_batch(identical_pairs, size=32, **options)
    assert_transforms_both_frames(v2.RandomHorizontalFlip(1), batch)


@pytest.mark.parametrize(("num_workers", "start_method"), [(0, None), (1, "fork")])
def test_flip_applies_to_both_frames_after_default_collate(identical_pairs, num_workers, start_method):
    dataset = PatchDataset(identical_pairs)
    sampler = RandomPatchSampler(dataset, 32)
    loader = DataLoader(dataset, 4, sampler=sampler, num_workers=num_workers, multiprocessing_context=start_method)
    assert_transforms_both_frames(v2.RandomHorizontalFlip(1), next(iter(loader)))


def test_flip_applies_to_both_frames_after_save_and_load(identical_pairs):
    buffer = io.BytesIO()
    torch.save(load_first_batch(identical_pairs, size=32), buffer)
    buffer.seek(0)
    assert_transforms_both_frames(v2.RandomVerticalFlip(1), torch.load(buffer, weights_only=True))


def test_arithmetic_on_frames_and_maps_is_differentiable(train_split):
    batch = load_first_batch(train_split, size=32, maps=True)
    gain = torch.ones((), requires_grad=True)
    loss = ((1 + batch["flare_map"]) * (gain * batch["lq"] - batch["gt"])).sum()
    loss.backward()
    assert type(loss) is torch.Tensor
    expected_gradient = ((1 + batch["flare_map"].numpy()) * batch["lq"].numpy()).sum()
    assert gain.grad.item() == pytest.approx(expected_gradient, rel=1e-4)


def test_training_step_compiles_to_one_graph(train_split):
    model = Restorer(width=4)

    def compute_loss(batch):
        errors = model(batch["lq"]) - batch["gt"]
        return ((1 + batch["flare_map"]) * errors.abs()).sum() / batch["lq"].shape[0]

    compiled = torch.compile(compute_loss, fullgraph=True, backend="eager")
    for batch in patch_loader(train_split, size=32, batch_size=2, num_samples=4, maps=True):
        assert compiled(batch).item() == pytest.approx(compute_loss(batch).item(), rel=1e-5)


@given(st.sampled_from(BAYER_CELLS), st.sampled_from(list(RESAMPLING_TRANSFORMS)))
def test_resampling_commutes_with_bayer_sampling(bayer_cell, transform_name):
    def sample_planes(rgb):
        color_channels = (1, 0, 2, 1)
        planes = [transforms.pack(rgb[channel], bayer_cell)[index] for index, channel in enumerate(color_channels)]
        return torch.stack(planes)

    resample = RESAMPLING_TRANSFORMS[transform_name]
    y, x = torch.meshgrid(torch.arange(80.0), torch.arange(80.0), indexing="ij")
    scene = torch.stack([3 * y + x, y - 2 * x + 200, 400 - y - x])
    actual = resample(transforms.bayer_image(sample_planes(scene), bayer_cell), 1)
    expected = sample_planes(resample(scene, 2))
    assert actual.cell == bayer_cell
    np.testing.assert_allclose(v2.CenterCrop(10)(actual), v2.CenterCrop(10)(expected), atol=0.01)


def test_ten_crop_flips_the_mosaic():
    image = transforms.bayer_image(torch.rand(4, 12, 12), GRBG)
    assert v2.TenCrop(8)(image)[5].equal(transforms.dihedral(image, horizontal=True)[:, :8, :8])


def test_loader_transform_crops_portrait_and_landscape_pairs(mixed_orientations):
    uncropped = load_first_batch(mixed_orientations, size=32)
    transform = v2.Compose([v2.RandomCrop(32), v2.CenterCrop(16)])
    cropped = load_first_batch(mixed_orientations, size=32, transform=transform)
    assert cropped["gt"].equal(uncropped["gt"][..., 8:24, 8:24])


def test_flip_rejects_batch_with_mixed_bayer_cells(mixed_orientations):
    batch = load_first_batch(mixed_orientations, size=32)
    with pytest.raises(UdcsitError, match="differ in bayer_cell"):
        v2.RandomHorizontalFlip(1)(batch)


def test_normalize_is_idempotent(train_split):
    normalized = transforms.normalize(load_first_batch(train_split, size=16, raw=True))
    expected = load_first_batch(train_split, size=16)
    assert transforms.normalize(normalized)["lq"].equal(expected["lq"])


def test_normalize_preserves_bayer_cell(train_split):
    normalized = transforms.normalize(load_first_batch(train_split, size=16, raw=True))
    assert normalized["lq"].cell == GRBG


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.float32])
def test_encoding_clips_values_of_any_dtype(dtype):
    raw_values = np.array([[[0, 1023, 2046]]], dtype)
    encoding = Encoding.create_default(1)
    assert encoding.normalize(raw_values).ravel().tolist() == [0, 1, 1]
    assert encoding.normalize(raw_values, clip=False).ravel().tolist() == [0, 1, 2]


@pytest.mark.parametrize("function", [transforms.pack, transforms.unpack, transforms.bayer_image])
def test_plain_tensor_requires_explicit_bayer_cell(function):
    with pytest.raises(UdcsitError, match=r"row\['bayer_cell'\]"):
        function(torch.rand(4, 8, 8))


def test_unpack_uses_bayer_cell_of_loaded_frame(small_dataset, train_split):
    batch = load_first_batch(train_split, size=None, raw=True)
    mosaic = transforms.unpack(batch["gt"][0])
    gt, _ = small_dataset.pairs["1"]
    np.testing.assert_array_equal(mosaic[::2, 1::2], gt[1])  # GRBG has red at (0, 1).


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, list])
def test_to_rgb_accepts_white_balance_of_any_sequence_type(convert):
    rgb = transforms.to_rgb(torch.full((4, 1, 1), 0.25), convert([2.0, 1.0, 3.0]), gamma=1)
    assert rgb.flatten().tolist() == [0.5, 0.25, 0.75]


def test_metrics_accept_bfloat16():
    prediction = torch.full((4, 16, 16), 0.5, dtype=torch.bfloat16)
    assert metrics.psnr(prediction, prediction / 2) == pytest.approx(10 * np.log10(16))
    assert metrics.ssim(prediction, prediction) == pytest.approx(1)
