"""VGG-16 as a frozen, differentiable feature extractor."""

import torch
from torch import Tensor, nn

from udcsit_datasets.scoring.vgg_weights import INPUT_MEAN, INPUT_STD, Convolution, load_vgg16_stages


class Vgg16Features(nn.Module):
    """The convolutional stages of VGG-16. `load_vgg16_features` creates one with the ImageNet weights.

    Attributes:
        stages: One module for each feature map. Delete the last ones to skip their computation.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, stages: list[list[Convolution]]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(INPUT_MEAN).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(INPUT_STD).view(3, 1, 1), persistent=False)
        self.stages = nn.ModuleList()
        for stage_index, convolutions in enumerate(stages):
            layers: list[nn.Module] = [nn.MaxPool2d(2)] if stage_index else []
            for convolution in convolutions:
                layers += [_create_convolution(convolution), nn.ReLU(inplace=True)]
            self.stages.append(nn.Sequential(*layers))

    def forward(self, srgb: Tensor) -> list[Tensor]:
        """Return relu1_2, relu2_2, relu3_3, relu4_3 and relu5_3 of (N, 3, H, W) sRGB in 0..1, with H, W >= 16."""
        values = (srgb - self.mean) / self.std
        feature_maps = []
        for stage in self.stages:
            values = stage(values)
            feature_maps.append(values)
        return feature_maps


def load_vgg16_features() -> Vgg16Features:
    """Load VGG-16 with torchvision's ImageNet weights. The first use downloads 553 MB from the Hugging Face Hub.

    Returns:
        A frozen module on the CPU, in evaluation mode. Gradients flow to its input.

    Raises:
        UdcsitError: If the weights are not cached and cannot be downloaded.
    """
    with torch.device("cpu"):
        return Vgg16Features(load_vgg16_stages()).eval()


def _create_convolution(convolution: Convolution) -> nn.Conv2d:
    output_channels, input_channels, *_ = convolution.weight.shape
    # On the meta device, the initialization does not advance the global random number generator.
    layer = nn.Conv2d(input_channels, output_channels, 3, padding=1, device="meta")
    layer.weight = nn.Parameter(torch.from_numpy(convolution.weight), requires_grad=False)
    layer.bias = nn.Parameter(torch.from_numpy(convolution.bias), requires_grad=False)
    return layer
