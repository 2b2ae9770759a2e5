"""A wrapper that restricts a transform to the input frame."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from udcsit_datasets.errors import UdcsitError, validate_type


class InputOnly(torch.nn.Module):
    """A transform that applies another to `lq` only. Without it, `v2.GaussianNoise` adds noise to the GT too.

    It takes and returns a sample or a batch, so it can be the loader's `transform`, or a step of a `v2.Compose`.

    Args:
        transform: A function that takes and returns one (..., C, H, W) tensor, such as a v2 transform.

    Raises:
        UdcsitError: If `transform` is a class or is not callable, or a call's argument is not a dict with `lq`.

    Example:
        >>> add_noise = transforms.InputOnly(lambda lq: lq + 0.01 * torch.randn_like(lq))
        >>> loader = patch_loader("udcsit", size=64, transform=add_noise)
    """

    def __init__(self, transform: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        if isinstance(transform, type) or not callable(transform):
            raise UdcsitError(f"transform={transform!r} is not valid; pass one instance, such as v2.GaussianNoise()")
        self.transform = transform

    def forward(self, *inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Return a copy of the sample or batch in which `lq` is transformed."""
        if len(inputs) != 1 or not isinstance(inputs[0], Mapping) or "lq" not in inputs[0]:
            raise UdcsitError('InputOnly takes one dict with the key "lq", such as a loader\'s batch')
        batch = inputs[0]
        lq = batch["lq"]
        output = self.transform(lq)
        validate_type("transform(lq)", output, torch.Tensor, "a tensor")
        if output.shape[-3:-2] == lq.shape[-3:-2]:
            output = output.as_subclass(type(lq))  # A later v2 transform would skip a plain tensor.
        return {**batch, "lq": output}
