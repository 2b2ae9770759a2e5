"""Normalization of a batch of raw values, on any device."""

from typing import Any

import torch

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.format.encoding import reinhard


def normalize(batch: dict[str, Any], device: torch.device | str | None = None) -> dict[str, Any]:
    """Move a batch of raw values to a device, and normalize its frames to 0..1 there.

    This transfers half as many bytes as moving float32 frames.

    Args:
        batch: A batch from a loader with `raw=True`.
        device: The target device. By default, the batch is not moved.

    Returns:
        A new batch, whose `lq` and `gt` are float32. Its levels are 0 and 1, so a second call changes nothing.

    Raises:
        UdcsitError: If `batch` is not from a loader with `raw=True`.

    Example:
        >>> transforms.normalize(next(iter(patch_loader("udcsit", size=64, raw=True))))["lq"].dtype
        torch.float32
    """
    if "reinhard" not in batch:
        raise UdcsitError("batch is already in 0..1; omit `normalize`, or create the loader with raw=True")
    output = {
        name: value.to(device, non_blocking=True) if torch.is_tensor(value) else value for name, value in batch.items()
    }
    black_level = output["black_level"][..., None, None]
    white_level = output["white_level"][..., None, None, None]
    for name in output.keys() & {"lq", "gt"}:
        raw_values = output[name].float()
        values = ((raw_values - black_level) / (white_level - black_level)).clamp_(0, 1)
        if batch["reinhard"].any():
            is_tone_mapped = output["reinhard"][..., None, None, None]
            values = torch.where(is_tone_mapped, reinhard(raw_values.clamp(min=0)), values)
        output[name] = values.as_subclass(type(raw_values))
    for name, identity_value in (("black_level", 0), ("white_level", 1), ("reinhard", False)):
        output[name] = torch.full_like(output[name], identity_value)
    return output
