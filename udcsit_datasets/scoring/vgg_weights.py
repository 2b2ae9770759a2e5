"""The layout and the ImageNet weights of VGG-16's convolutions, which LPIPS and the perceptual loss both use."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import UdcsitError

REPO = "timm/vgg16.tv_in1k"
"""torchvision's `VGG16_Weights.IMAGENET1K_V1`, on the Hugging Face Hub."""
FILENAME = "model.safetensors"
REVISION = "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f"
"""A commit, so that scores never change and a cached file needs no request."""

INPUT_MEAN = (0.485, 0.456, 0.406)
INPUT_STD = (0.229, 0.224, 0.225)
_LAYER_INDICES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))
"""Each stage's convolutions. A ReLU follows each convolution, and a 2×2 max pooling separates the stages."""


class Convolution(NamedTuple):
    """The (output channels, input channels, 3, 3) weight and the bias of a convolution, as float32."""

    weight: np.ndarray
    bias: np.ndarray


def load_vgg16_stages() -> list[list[Convolution]]:
    """Return the convolutions of each of the five stages. The first use downloads 553 MB to the Hub's cache.

    Raises:
        UdcsitError: If the weights are not cached and cannot be downloaded, or the cached file is corrupt.
    """
    from safetensors import SafetensorError, safe_open

    path = fetch_vgg16_weights()
    stages = []
    try:
        with safe_open(path, "numpy") as file:
            for indices in _LAYER_INDICES:
                names = [(f"features.{index}.weight", f"features.{index}.bias") for index in indices]
                stages.append([Convolution(file.get_tensor(weight), file.get_tensor(bias)) for weight, bias in names])
    except SafetensorError as error:
        raise UdcsitError(
            f"{path.resolve()}: corrupt VGG-16 weights ({error}); delete the file to download it again"
        ) from None
    return stages


def fetch_vgg16_weights() -> Path:
    """Return the path of the weights in the Hub's cache, and download them if they are not there."""
    import httpx2
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(REPO, FILENAME, revision=REVISION))
    except (OSError, RuntimeError, httpx2.HTTPError) as error:  # Xet raises RuntimeError.
        raise UdcsitError(
            f"{REPO}: the VGG-16 weights are not in the Hub's cache, and the download failed "
            f"({type(error).__name__}). Where the Hub is reachable, run `hf download {REPO} {FILENAME} "
            f"--revision {REVISION}`, and set HF_HUB_CACHE to that cache or a copy of it"
        ) from None
