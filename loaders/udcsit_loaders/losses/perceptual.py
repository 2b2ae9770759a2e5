"""The loss on the VGG-16 features of an sRGB rendering."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from udcsit_datasets.errors import UdcsitError, validate_type
from udcsit_datasets.format.encoding import Encoding

from ..transforms import to_unclipped_srgb
from ..vgg import load_vgg16_features
from .base import MultiScaleLoss, resize_like, validate_coefficients

_STAGE_COUNT = 5


class PerceptualLoss(MultiScaleLoss):
    """The mean absolute difference between the VGG-16 features of the prediction and of the GT.

    Call it as any `MultiScaleLoss`, after moving it to their device. Frames are rendered with
    `transforms.to_unclipped_srgb`, and `weight` is resized to each feature map. The first use downloads 553 MB of
    ImageNet weights from the Hugging Face Hub.

    Args:
        encoding: The frames' encoding, which is `loader.dataset.encoding`. By default, Bayer planes get UDC-SIT's
            white balance, and other frames are taken as gamma-encoded already.
        layer_weights: The coefficients of relu1_2, relu2_2, relu3_3, relu4_3 and relu5_3. With fewer than five, the
            later layers are not computed.

    Raises:
        UdcsitError: If `layer_weights` is not valid, or the weights are not cached and cannot be downloaded.
    """

    def __init__(
        self, encoding: Encoding | None = None, layer_weights: Sequence[float] = (0.2, 0.2, 0.2, 0.2, 0.2)
    ) -> None:
        super().__init__()
        validate_type("encoding", encoding, Encoding | None, "an `Encoding`, such as loader.dataset.encoding")
        validate_coefficients("layer_weights", layer_weights)
        if len(layer_weights) > _STAGE_COUNT:
            raise UdcsitError(f"layer_weights has {len(layer_weights)} values; pass at most {_STAGE_COUNT}")
        self.encoding = encoding
        self.layer_weights = tuple(layer_weights)
        self.features = load_vgg16_features()
        del self.features.stages[len(layer_weights) :]
        self.features.to(memory_format=torch.channels_last)

    def compute_loss(self, prediction: Tensor, gt: Tensor, weight: Tensor | None) -> Tensor:
        """Return the loss of one scale."""
        if weight is not None:
            weight = weight.mean(1, keepdim=True)
        layers = zip(self.layer_weights, self._extract_features(prediction), self._extract_features(gt), strict=True)
        loss = gt.new_zeros(())
        for layer_weight, prediction_features, gt_features in layers:
            distances = (prediction_features - gt_features).abs().mean(1, keepdim=True, dtype=gt.dtype)
            feature_weight = None if weight is None else resize_like(weight, distances)
            loss = loss + layer_weight * self.compute_weighted_mean(distances, feature_weight)
        return loss

    def _extract_features(self, frames: Tensor) -> list[Tensor]:
        """Return the feature maps of `frames`, which are upsampled if they are too small for the last layer."""
        srgb = to_unclipped_srgb(frames, self.encoding)
        min_length = 2 ** (len(self.layer_weights) - 1)
        if min(srgb.shape[-2:]) < min_length:
            srgb = functional.interpolate(srgb, [max(length, min_length) for length in srgb.shape[-2:]])
        return self.features(srgb.to(self.features.mean.dtype, memory_format=torch.channels_last))
