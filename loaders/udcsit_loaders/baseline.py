"""A small two-branch restoration network, based on the supplement of the SRUDC paper.

The names of the submodules are the state-dict keys in users' checkpoints, so they must not change.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from udcsit_datasets.labels import LABELS

_NEGATIVE_SLOPE = 0.1


def _create_conv_block(in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2)
    return nn.Sequential(convolution, nn.LeakyReLU(_NEGATIVE_SLOPE, inplace=True))


def _zero_parameters[Module: nn.Module](module: Module) -> Module:
    """Set every parameter of `module` to 0, and return `module`."""
    for parameter in module.parameters():
        nn.init.zeros_(parameter)
    return module


def _create_projection(in_channels: int, out_channels: int) -> nn.Sequential:
    """Create two 1×1 convolutions whose initial output is 0."""
    hidden_layer = _create_conv_block(in_channels, in_channels, kernel_size=1)
    output_layer = _zero_parameters(nn.Conv2d(in_channels, out_channels, kernel_size=1))
    return nn.Sequential(hidden_layer, output_layer)


class ChannelAttention(nn.Module):
    """A residual convolution block whose output is gated per channel."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.body = _create_conv_block(channels, channels)
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            _create_conv_block(channels, channels, kernel_size=1),
            nn.Conv2d(channels, channels, kernel_size=1),
            nn.Sigmoid(),
        )

    def forward(self, features: Tensor) -> Tensor:
        """Add the gated residual to (N, C, H, W) `features`."""
        residual = self.body(features)
        return features + residual * self.gate(residual)


class FeatureFusion(nn.Module):
    """The affine modulation (1 + v) ⊙ F + w, where two 1×1 convolutions each give v and w from the global branch."""

    def __init__(self, context_channels: int, feature_channels: int) -> None:
        super().__init__()
        self.v = _create_projection(context_channels, feature_channels)
        self.w = _create_projection(context_channels, feature_channels)

    def forward(self, features: Tensor, context: Tensor) -> Tensor:
        """Modulate `features` by projections of `context` that are upsampled to their size."""
        size = features.shape[-2:]
        v = functional.interpolate(self.v(context), size, mode="bilinear")
        w = functional.interpolate(self.w(context), size, mode="bilinear")
        return torch.addcmul(features + w, v, features)  # In bfloat16, 1 + v would lose the low bits of v.


class Restorer(nn.Module):
    """The baseline model: a small network that accepts inputs of any size, and is initialized to the identity.

    A global branch estimates haze and glare at 1/8 resolution, and modulates a small U-Net.

    Args:
        channels: The number of input and output channels.
        width: The number of feature channels at full resolution.
        conditioned: Whether the network also takes the pair's labels. If so, call it as `model(batch["lq"], batch)`.

    Example:
        >>> Restorer()(torch.rand(1, 4, 37, 50)).shape
        torch.Size([1, 4, 37, 50])
    """

    def __init__(self, channels: int = 4, width: int = 16, conditioned: bool = False) -> None:
        super().__init__()
        self.conditioned = conditioned
        context_channels = 2 * width
        level_channels = [width, 2 * width, 3 * width]
        self.overview = _create_conv_block(channels, context_channels)
        self.attention = nn.Sequential(ChannelAttention(context_channels), ChannelAttention(context_channels))
        self.labels = nn.ModuleDict()
        if conditioned:
            for name, label_values in LABELS.items():
                # Index 0 of each embedding represents an unknown label.
                self.labels[name] = _zero_parameters(nn.Embedding(len(label_values) + 1, context_channels))
        encoder_levels = zip([channels, *level_channels[:-1]], level_channels, (1, 2, 2), strict=True)
        self.encoders = nn.ModuleList(
            nn.Sequential(
                _create_conv_block(in_channels, out_channels, stride=stride),
                _create_conv_block(out_channels, out_channels),
            )
            for in_channels, out_channels, stride in encoder_levels
        )
        self.fusions = nn.ModuleList(FeatureFusion(context_channels, out_channels) for out_channels in level_channels)
        self.decoders = nn.ModuleList(
            _create_conv_block(level_channels[level + 1], level_channels[level]) for level in (1, 0)
        )
        self.head = _zero_parameters(nn.Conv2d(width, channels, kernel_size=3, padding=1))
        self.tone = FeatureFusion(context_channels, channels)

    def forward(self, lq: Tensor, labels: Mapping[str, Tensor] | None = None) -> Tensor:
        """Restore a batch of frames.

        Args:
            lq: (N, C, H, W) floats in 0..1.
            labels: For a conditioned model, the label indices by name, as in a batch. By default, all are unknown.

        Returns:
            The restored frames, with the shape of `lq`.
        """
        lq = lq.contiguous(memory_format=torch.channels_last)  # This nearly halves a training step on a CPU.
        context = self.overview(functional.avg_pool2d(lq, 8, ceil_mode=True))
        for name, embedding in self.labels.items():
            embedding_indices = labels[name] + 1 if labels else torch.zeros(len(lq), dtype=torch.long)
            context = context + embedding(embedding_indices.to(lq.device))[..., None, None]
        context = self.attention(context)
        features = lq
        skip_features = []
        for encoder, fusion in zip(self.encoders, self.fusions, strict=True):
            features = fusion(encoder(features), context)
            skip_features.append(features)
        for decoder, skip in zip(self.decoders, reversed(skip_features[:-1]), strict=True):
            features = skip + functional.interpolate(decoder(features), skip.shape[-2:], mode="bilinear")
        return (self.tone(lq, context) + self.head(features)).contiguous()
