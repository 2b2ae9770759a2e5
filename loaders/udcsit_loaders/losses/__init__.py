"""Training losses for Bayer planes and RGB. Each is a module that is called as `loss(prediction, gt, weight=None)`."""

from .base import MultiScaleLoss, WeightedSumLoss
from .fourier import FourierLoss
from .perceptual import PerceptualLoss
from .pixel import CharbonnierLoss, L1Loss, MSELoss
from .ssim import SSIMLoss

__all__ = [
    "CharbonnierLoss",
    "FourierLoss",
    "L1Loss",
    "MSELoss",
    "MultiScaleLoss",
    "PerceptualLoss",
    "SSIMLoss",
    "WeightedSumLoss",
]
