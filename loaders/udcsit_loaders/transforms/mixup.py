"""MixUp for restoration pairs, which blends the inputs, the GTs and the maps with the same weights."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.format.schema import MAP_COLUMNS

from ..sampling.coverage import COVERAGE_KEYS

_BLENDED_KEYS = ("lq", "gt", *MAP_COLUMNS, *COVERAGE_KEYS)


class RandomMixUp(torch.nn.Module):
    """A transform of a batch that blends each patch with another patch of that batch.

    The frames, maps and coverages of a patch are blended with the same weight, and its `mask` is valid where both are.
    The other patch's weight is at most 0.5, so `id`, the labels and all other entries describe the dominant patch. The
    result also has `mixup_index` and `mixup_weight`: the other patch's index in the batch, and its weight.

    Random values come from torch's global CPU generator, so `torch.manual_seed` gives the same result on any device.

    Args:
        alpha: The parameter of the Beta(alpha, alpha) distribution of the weights. A lower value blends less.
        p: The probability that a patch is blended.

    Raises:
        UdcsitError: If a number is out of range, or a call's argument is not a normalized batch.

    Example:
        >>> batch = transforms.RandomMixUp()(next(iter(patch_loader("udcsit", size=64, batch_size=4))))
        >>> batch["mixup_weight"].shape
        torch.Size([4])
    """

    def __init__(self, alpha: float = 1.2, p: float = 1.0) -> None:
        super().__init__()
        if not 0 < alpha < math.inf:
            raise UdcsitError(f"alpha={alpha} is not valid; it must be a finite number above 0")
        if not 0 <= p <= 1:
            raise UdcsitError(f"p={p} is not valid; it must be from 0 to 1")
        self.alpha = alpha
        self.p = p

    def forward(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Return a blended copy of `batch`."""
        _validate_batch(batch)
        indices, weights = self._sample_partners(len(batch["lq"]))
        device = batch["lq"].device
        output = dict(batch)
        output["mixup_index"] = indices = indices.to(device, non_blocking=True)
        output["mixup_weight"] = weights = weights.to(device, non_blocking=True)
        for name in batch.keys() & _BLENDED_KEYS:
            output[name] = _blend_samples(batch[name], indices, weights)
        if "mask" in batch:
            mask = batch["mask"]
            output["mask"] = torch.minimum(mask, mask[indices.to(mask.device)]).as_subclass(type(mask))
        return output

    def _sample_partners(self, batch_size: int) -> tuple[Tensor, Tensor]:
        """Return the index and the weight of each patch's partner. An unblended patch has its own index, and 0."""
        with torch.device("cpu"):
            own_indices = torch.arange(batch_size)
            offset = torch.randint(1, max(batch_size, 2), ())
            is_blended = torch.rand(batch_size) < (self.p if batch_size > 1 else 0)
            weights = torch.distributions.Beta(float(self.alpha), float(self.alpha)).sample([batch_size])
        indices = (own_indices + offset * is_blended) % batch_size
        return indices, torch.minimum(weights, 1 - weights) * is_blended


def _validate_batch(batch: Mapping[str, Any]) -> None:
    """Raise UdcsitError unless `batch` has (N, C, H, W) frames in 0..1."""
    if not isinstance(batch, Mapping) or not torch.is_tensor(batch.get("lq")) or batch["lq"].ndim != 4:
        raise UdcsitError(
            'RandomMixUp takes a batch whose "lq" is (N, C, H, W), but a loader\'s `transform` receives one patch. '
            "Apply it in the training loop: batch = mixup(batch)"
        )
    is_raw = "reinhard" in batch and bool((batch["reinhard"] | (batch["white_level"] != 1)).any())
    if is_raw or not batch["lq"].is_floating_point():
        raise UdcsitError("RandomMixUp got a batch of raw values; apply `transforms.normalize` first")


def _blend_samples(values: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """Interpolate along the first axis from `values` to `values[indices]`, keeping the class of `values`."""
    plain_values = values.as_subclass(Tensor)
    partners = plain_values.index_select(0, indices.to(values.device))
    sample_weights = weights.to(plain_values).view(-1, *[1] * (values.ndim - 1))
    return partners.lerp_(plain_values, 1 - sample_weights).as_subclass(type(values))
