"""`patch_loader(device=...)`. The tests run on the CPU, and also on CUDA where it is available."""

import numpy as np
import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from support.downloads import make_feng_s
from udcsit_builder import build
from udcsit_datasets import UdcsitError, load_dataset
from udcsit_loaders import patch_loader
from udcsit_loaders.transforms import RandomDihedral

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
OPTIONS = {"size": 32, "batch_size": 4, "num_samples": 10}


def assert_same_batches(actual_loader, expected_loader, device):
    for actual, expected in zip(actual_loader, expected_loader, strict=True):
        assert type(actual) is dict
        assert actual.keys() == expected.keys()
        for name, expected_value in expected.items():
            assert type(actual[name]) is type(expected_value)
            if torch.is_tensor(expected_value):
                assert actual[name].device.type == device
                np.testing.assert_array_equal(actual[name].cpu(), expected_value, strict=True)
            else:
                assert actual[name] == expected_value


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"transform": RandomDihedral(), "maps": True},
        {"transform": lambda sample: sample | {"lq": sample["lq"] / 2}},
        {"raw": True},
        {"columns": ["white_level", "confidence"]},
        {"num_workers": 1, "pin_memory": True},
        {"num_workers": 1, "loader_class": StatefulDataLoader},
        {"collate_fn": torch.utils.data.default_collate},
    ],
    ids=lambda options: "-".join(options) or "default",
)
def test_batches_equal_those_without_a_device(small_dataset, device, options):
    actual_loader = patch_loader(small_dataset.directory, device=device, **OPTIONS, **options)
    expected_loader = patch_loader(small_dataset.directory, **OPTIONS, **(options | {"pin_memory": False}))
    assert_same_batches(actual_loader, expected_loader, device)


@pytest.mark.parametrize("device", DEVICES)
def test_mixture_of_black_levels_and_tone_maps_is_normalized_per_patch(small_dataset, tmp_path, device):
    make_feng_s(tmp_path / "Feng-S", 1, 2, size=(80, 80))
    sources = {
        "black level": build(small_dataset.source, tmp_path / "black", black_level=16, align="none", limit=4).output,
        "tone map": build(tmp_path / "Feng-S", tmp_path / "feng").output,
    }
    assert_same_batches(patch_loader(sources, device=device, **OPTIONS), patch_loader(sources, **OPTIONS), device)


@pytest.mark.parametrize("device", DEVICES)
def test_stream_is_moved_to_the_device(small_dataset, device):
    stream = load_dataset(small_dataset.directory, split="validation", streaming=True)
    assert_same_batches(patch_loader(stream, device=device, **OPTIONS), patch_loader(stream, **OPTIONS), device)


@pytest.mark.parametrize("worker_count", [0, 1])
def test_no_tensor_stays_on_the_cpu(small_dataset, worker_count):
    loader = patch_loader(small_dataset.directory, device="meta", maps=True, num_workers=worker_count, **OPTIONS)
    batch = next(iter(loader))
    assert {value.device.type for value in batch.values() if torch.is_tensor(value)} == {"meta"}
    assert batch["lq"].dtype == torch.float32


@pytest.mark.parametrize("device", ["gpu", "cuda:99"])
def test_unusable_device_is_rejected(small_dataset, device):
    with pytest.raises(UdcsitError, match=f"device='{device}' cannot be used"):
        patch_loader(small_dataset.directory, device=device, **OPTIONS)


def test_custom_collate_function_in_a_worker_is_rejected(small_dataset):
    loader = patch_loader(small_dataset.directory, device="cpu", num_workers=1, collate_fn=list, **OPTIONS)
    with pytest.raises(UdcsitError, match="with `device` and workers, collate_fn must be"):
        next(iter(loader))
