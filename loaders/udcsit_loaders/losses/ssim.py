"""The SSIM loss. It has the window and constants of the score, whose in-place code cannot be differentiated."""

import torch
from torch import Tensor
from torch.nn import functional

from udcsit_datasets.scoring.formulas import CONTRAST_CONSTANT, LUMINANCE_CONSTANT, WINDOW_RADIUS, WINDOW_SIGMA

from .base import PlanewiseLoss


class SSIMLoss(PlanewiseLoss):
    """1 − SSIM, with the definition of `metrics.ssim`: an 11×11 Gaussian window inside the frame, in each channel.

    Call it as any `MultiScaleLoss`. Each window has the `weight` of its central pixel. For a scale with a side below
    11 pixels, the window is truncated to fit.

    Example:
        >>> gt = torch.rand(2, 4, 32, 32)
        >>> SSIMLoss()(gt, gt)
        tensor(0.)
    """

    def _compute_chunk_loss(self, prediction: Tensor, gt: Tensor, weight: Tensor | None) -> Tensor:
        """Return the mean of 1 − SSIM. In terms of the sum and the difference, it takes four filters, not five."""
        height, width = gt.shape[-2:]
        radius = min(WINDOW_RADIUS, (min(height, width) - 1) // 2)
        # Channels-last halves the time on a CPU. On CUDA it would select a kernel that rounds to TF32.
        memory_format = torch.channels_last if gt.is_cpu else torch.contiguous_format
        prediction = prediction.contiguous(memory_format=memory_format)
        gt = gt.contiguous(memory_format=memory_format)
        offsets = torch.arange(-radius, radius + 1, dtype=gt.dtype, device=gt.device)
        kernel = (-0.5 * (offsets / WINDOW_SIGMA).square()).softmax(0)
        sum_squared_mean, sum_variance = _compute_local_moments(prediction + gt, kernel)
        difference_squared_mean, difference_variance = _compute_local_moments(prediction - gt, kernel)
        luminance_loss = _compute_difference_fraction(difference_squared_mean, sum_squared_mean, LUMINANCE_CONSTANT)
        contrast_loss = _compute_difference_fraction(difference_variance, sum_variance, CONTRAST_CONSTANT)
        # SSIM is (1 − 2 · luminance_loss) · (1 − 2 · contrast_loss).
        half_losses = torch.addcmul(luminance_loss + contrast_loss, luminance_loss, contrast_loss, value=-2)
        if weight is not None:
            weight = weight[..., radius : height - radius, radius : width - radius]
        return 2 * self.compute_weighted_mean(half_losses, weight)


def _compute_difference_fraction(difference_moment: Tensor, sum_moment: Tensor, constant: float) -> Tensor:
    """Return the difference's fraction of both moments. The backward pass of a division would be slower."""
    return difference_moment * (sum_moment + difference_moment + 2 * constant**2).reciprocal()


def _compute_local_moments(values: Tensor, kernel: Tensor) -> tuple[Tensor, Tensor]:
    """Return the squared mean and the variance of each window."""
    # Without this offset, float32 cancellation loses the variance of flat, bright areas.
    offset = values.detach()[..., ::8, ::8].mean((-2, -1), keepdim=True)
    values = values - offset
    mean = _filter_planes(values, kernel)
    variance = _filter_planes(values.square(), kernel) - mean.square()
    return (mean + offset).square(), variance


def _filter_planes(values: Tensor, kernel: Tensor) -> Tensor:
    """Filter the rows and the columns of (N, C, H, W) `values` with a 1-D `kernel`, without padding."""
    channel_count = values.shape[1]
    kernels = kernel.expand(channel_count, 1, 1, -1)
    values = functional.conv2d(values, kernels, groups=channel_count)
    return functional.conv2d(values, kernels.mT, groups=channel_count)
