"""What all losses have in common: multi-scale outputs, weight maps, float32 under autocast, and weighted sums."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, SupportsFloat

import torch
from torch import Tensor, nn
from torch.nn import functional

from udcsit_datasets.errors import UdcsitError, validate_type

from ..predicting import tensors_in

type ModelOutputs = Tensor | Sequence[Any] | Mapping[str, Any]

_CPU_CHUNK_VALUE_COUNT = 2**19
"""The intermediate results of a chunk of this size stay in the CPU cache."""
_MIN_CHUNK_PLANE_COUNT = 8
"""A depthwise convolution on a CPU vectorizes over the planes."""


class MultiScaleLoss(nn.Module, ABC):
    """The base class of the losses. To define your own, implement `compute_loss`.

    A loss is computed in at least float32, even under autocast.

    Example:
        >>> class HuberLoss(MultiScaleLoss):
        ...     def compute_loss(self, prediction, gt, weight):
        ...         errors = torch.nn.functional.huber_loss(prediction, gt, reduction="none")
        ...         return self.compute_weighted_mean(errors, weight)
        >>> HuberLoss()([torch.ones(1, 4, 4, 4), torch.ones(1, 4, 8, 8)], torch.zeros(1, 4, 8, 8))
        tensor(0.5000)
    """

    def forward(self, prediction: ModelOutputs, gt: Tensor, weight: Tensor | None = None) -> Tensor:
        """Compute the loss, averaged over the scales of the prediction.

        Args:
            prediction: A tensor with the shape of `gt`, or a list, tuple or dict that contains one. Every other
                (N, C, h, w) tensor in it is another scale, for which `gt` and `weight` are resized by area averaging.
            gt: (N, C, H, W) floats in 0..1.
            weight: The factor of each pixel's loss: a tensor that broadcasts to `gt`, such as a map, or an (N, H, W)
                mask. It is not normalized, so doubling it doubles the loss of a pixel.

        Returns:
            A scalar.

        Raises:
            UdcsitError: If the shapes do not match, or `gt` has raw integer values.
        """
        validate_type("gt", gt, Tensor, "a tensor, such as batch['gt']")
        if gt.ndim != 4 or gt.numel() == 0 or not gt.is_floating_point():
            raise UdcsitError(f"gt must be (N, C, H, W) floats in 0..1, not empty; got {tuple(gt.shape)} of {gt.dtype}")
        dtype = torch.promote_types(gt.dtype, torch.float32)
        gt = gt.as_subclass(Tensor).to(dtype)
        if weight is not None:
            weight = _expand_weight(weight, gt)
        device_type = gt.device.type
        has_autocast = torch.amp.is_autocast_available(device_type)
        losses = []
        with torch.autocast(device_type, enabled=False) if has_autocast else nullcontext():
            for scale in _select_scales(prediction, gt):
                scale_weight = None if weight is None else resize_like(weight, scale)
                losses.append(
                    self.compute_loss(scale.as_subclass(Tensor).to(dtype), resize_like(gt, scale), scale_weight)
                )
        return torch.stack(losses).mean()

    @abstractmethod
    def compute_loss(self, prediction: Tensor, gt: Tensor, weight: Tensor | None) -> Tensor:
        """Return the scalar loss of one scale. The frames are (N, C, H, W), and `weight` broadcasts to them."""

    @staticmethod
    def compute_weighted_mean(values: Tensor, weight: Tensor | None) -> Tensor:
        """Return the mean of `values * weight`, or of `values` if `weight` is None."""
        return (values if weight is None else values * weight).mean()


class PlanewiseLoss(MultiScaleLoss):
    """A loss that is a mean over the planes of a batch. On a CPU, it is computed in chunks of planes."""

    def compute_loss(self, prediction: Tensor, gt: Tensor, weight: Tensor | None) -> Tensor:
        """Return the loss of one scale."""
        predictions = _split_planes(prediction)
        weights = [None] * len(predictions) if weight is None else _split_planes(weight.expand_as(gt))
        chunks = zip(predictions, _split_planes(gt), weights, strict=True)
        weighted_losses = [self._compute_chunk_loss(*chunk) * (chunk[0].numel() / gt.numel()) for chunk in chunks]
        return torch.stack(weighted_losses).sum()

    @abstractmethod
    def _compute_chunk_loss(self, prediction: Tensor, gt: Tensor, weight: Tensor | None) -> Tensor:
        """Return the mean loss of some planes. Each tensor is (1, plane count, H, W)."""


class WeightedSumLoss(MultiScaleLoss):
    """A weighted sum of losses, which resizes the GT only once for all of them.

    Args:
        terms: The coefficient of each loss.
        clamp: Whether to clamp the prediction to 0..1 first. Values outside that range then have no gradient.

    Raises:
        UdcsitError: If a key is not a `MultiScaleLoss`, or a coefficient is negative, or all are 0.

    Example:
        >>> loss = WeightedSumLoss({CharbonnierLoss(): 1.0, FourierLoss(phase=0): 0.5})
        >>> loss(torch.rand(2, 4, 16, 16), torch.rand(2, 4, 16, 16)).shape
        torch.Size([])
    """

    def __init__(self, terms: Mapping[MultiScaleLoss, float], clamp: bool = False) -> None:
        super().__init__()
        validate_type("terms", terms, Mapping, "a dict of coefficients by loss")
        for term in terms:
            validate_type("terms", term, MultiScaleLoss, "keyed by instances of MultiScaleLoss, such as L1Loss()")
        validate_coefficients("the coefficients of the losses", list(terms.values()))
        self.terms = nn.ModuleList(terms.keys())
        self.coefficients = list(terms.values())
        self.clamp = clamp

    def compute_loss(self, prediction: Tensor, gt: Tensor, weight: Tensor | None) -> Tensor:
        """Return the weighted sum of the terms at one scale."""
        if self.clamp:
            prediction = prediction.clamp(0, 1)
        terms = zip(self.coefficients, self.terms, strict=True)
        losses = [coefficient * term(prediction, gt, weight) for coefficient, term in terms if coefficient]
        return torch.stack(losses).sum()


def validate_coefficients(description: str, coefficients: Sequence[float]) -> None:
    """Raise UdcsitError unless `coefficients` are finite, not negative, and not all 0."""
    is_in_range = all(isinstance(value, SupportsFloat) and 0 <= float(value) < math.inf for value in coefficients)
    if not is_in_range or not any(coefficients):
        raise UdcsitError(f"{description} must be finite numbers of 0 or more, not all 0; got {list(coefficients)}")


def resize_like(values: Tensor, reference: Tensor) -> Tensor:
    """Resize (N, C, H, W) `values` to the height and width of `reference`, by area averaging."""
    height, width = reference.shape[-2:]
    if values.shape[-2:] == (height, width):
        return values
    return functional.adaptive_avg_pool2d(values, (height, width))


def _split_planes(frames: Tensor) -> Sequence[Tensor]:
    """Split (N, C, H, W) `frames` into (1, plane count, H, W) chunks. On a GPU, one chunk has all planes."""
    height, width = frames.shape[-2:]
    planes = frames.reshape(1, -1, height, width)
    if not frames.is_cpu:
        return [planes]
    plane_count = max(_MIN_CHUNK_PLANE_COUNT, _CPU_CHUNK_VALUE_COUNT // (height * width))
    return planes.split(plane_count, dim=1)


def _select_scales(outputs: ModelOutputs, gt: Tensor) -> list[Tensor]:
    """Return the 4-D tensors in `outputs` that have the batch size and channel count of `gt`."""
    tensors = list(tensors_in(outputs))
    if not any(tensor.shape == gt.shape for tensor in tensors):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors) or f"type {type(outputs).__name__}"
        raise UdcsitError(
            f"prediction must be a tensor with the shape of gt, {tuple(gt.shape)}, or contain one; got {shapes}"
        )
    return [tensor for tensor in tensors if tensor.ndim == 4 and tensor.shape[:2] == gt.shape[:2]]


def _expand_weight(weight: Tensor, gt: Tensor) -> Tensor:
    """Return `weight` as a plain (N or 1, C or 1, H, W) tensor with the dtype and device of `gt`."""
    validate_type("weight", weight, Tensor, "a tensor, such as batch['flare_map']")
    values = weight.as_subclass(Tensor).to(gt)
    if values.ndim == 3:
        values = values[:, None]
    if values.ndim != 4 or any(length not in (1, limit) for length, limit in zip(values.shape, gt.shape, strict=True)):
        raise UdcsitError(
            f"weight must be (N, H, W), or be 4-D and broadcast to gt's {tuple(gt.shape)}; got {tuple(weight.shape)}"
        )
    return values.expand(-1, -1, *gt.shape[-2:])
