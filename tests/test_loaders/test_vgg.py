import huggingface_hub
import pytest
import torch
import torchvision
from safetensors import safe_open

from udcsit_datasets import UdcsitError
from udcsit_loaders.vgg import load_vgg16_features


def test_features_equal_those_of_torchvision(vgg16_weights):
    with torch.device("meta"):
        upstream = torchvision.models.vgg16().features
    with safe_open(vgg16_weights, "pt") as file:
        state = {name: file.get_tensor(f"features.{name}") for name in upstream.state_dict()}
    upstream.load_state_dict(state, assign=True)
    preset = torchvision.models.VGG16_Weights.IMAGENET1K_V1.transforms()
    srgb = torch.rand(2, 3, 20, 35, generator=torch.Generator().manual_seed(0))
    normalized = torchvision.transforms.functional.normalize(srgb, preset.mean, preset.std)
    expected = [upstream[:stop](normalized) for stop in (4, 9, 16, 23, 30)]
    torch.testing.assert_close(load_vgg16_features()(srgb), expected)


def test_gradients_reach_only_the_input_and_the_random_state_is_unchanged(vgg16_weights):
    srgb = torch.rand(1, 3, 16, 16, requires_grad=True)
    random_state = torch.get_rng_state()
    network = load_vgg16_features()
    network(srgb)[-1].sum().backward()
    assert srgb.grad.abs().sum() > 0
    assert all(parameter.grad is None for parameter in network.parameters())
    assert torch.equal(random_state, torch.get_rng_state())


def test_missing_weights_raise_an_error_that_names_the_download(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UdcsitError, match=r"hf download timm/vgg16\.tv_in1k"):
        load_vgg16_features()


def test_failed_xet_transfer_raises_an_error_that_names_the_download(monkeypatch):
    def fail_download(*_, **__):
        raise RuntimeError("Data processing error")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail_download)
    with pytest.raises(UdcsitError, match="hf download"):
        load_vgg16_features()
