"""Losses that are a function of each value's error."""

import math

from torch import Tensor

from udcsit_datasets.errors import UdcsitError

from .base import MultiScaleLoss

_MIN_EPSILON = 1e-18
"""The square of a smaller value would be subnormal or 0 in float32."""


class L1Loss(MultiScaleLoss):
    """The mean absolute error. Call it as any `MultiScaleLoss`."""

    def compute_loss(self, prediction: Tensor, gt: Tensor, weight: Tensor | None) -> Tensor:
        """Return the loss of one scale."""
        return self.compute_weighted_mean((prediction - gt).abs(), weight)


class MSELoss(MultiScaleLoss):
    """The mean squared error, or L2 loss. Call it as any `MultiScaleLoss`."""

    def compute_loss(self, prediction: Tensor, gt: Tensor, weight: Tensor | None) -> Tensor:
        """Return the loss of one scale."""
        return self.compute_weighted_mean((prediction - gt).square(), weight)


class CharbonnierLoss(MultiScaleLoss):
    """The mean of sqrt(error² + eps²), which is a smooth L1 loss. Call it as any `MultiScaleLoss`.

    Args:
        eps: The error below which the loss is quadratic.

    Raises:
        UdcsitError: If `eps` is not positive.

    Example:
        >>> CharbonnierLoss(eps=0.4)(torch.full((1, 4, 8, 8), 0.3), torch.zeros(1, 4, 8, 8))
        tensor(0.5000)
    """

    def __init__(self, eps: float = 1e-3) -> None:
        super().__init__()
        if not _MIN_EPSILON <= eps < math.inf:
            raise UdcsitError(f"eps={eps} is not valid; it must be at least {_MIN_EPSILON}. For 0, use L1Loss")
        self.eps = eps

    def compute_loss(self, prediction: Tensor, gt: Tensor, weight: Tensor | None) -> Tensor:
        """Return the loss of one scale."""
        errors = prediction - gt
        return self.compute_weighted_mean((errors.square() + self.eps**2).sqrt(), weight)
