"""The loss on the amplitude and the phase of the 2-D Fourier transform."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from udcsit_datasets.errors import validate_choice

from .base import PlanewiseLoss, validate_coefficients

_MIN_AMPLITUDE = 1e-6
"""The orthonormal amplitude below which a phase is rounding noise. 10-bit quantization alone gives about 3e-4."""
_SQUARED_AMPLITUDE_OFFSET = 1e-30
"""It makes the gradient of the square root finite at 0."""


class FourierLoss(PlanewiseLoss):
    """The mean absolute difference of the amplitudes, plus that of the phases, of each channel's 2-D spectrum.

    Call it as any `MultiScaleLoss`. A spectrum has no pixels, so `weight` scales each pixel's error before the
    transform. Phase differences are wrapped to 0..π. The phase of a coefficient near 0 is taken as 0, with no gradient.

    Args:
        amplitude: The coefficient of the amplitude term.
        phase: The coefficient of the phase term.
        norm: The normalization, as in `torch.fft`. With "backward", as in the published models, the amplitude term
            grows in proportion to the patch's side length. With "ortho", it has the magnitude of a pixel loss.

    Raises:
        UdcsitError: If a coefficient is negative, both are 0, or `norm` is not one of those values.

    Example:
        >>> gt = torch.rand(2, 4, 16, 16)
        >>> bool(FourierLoss(phase=0)(gt.roll(3, -1), gt) < 1e-4)
        True
    """

    def __init__(
        self, amplitude: float = 1.0, phase: float = 1.0, norm: Literal["backward", "ortho"] = "backward"
    ) -> None:
        super().__init__()
        validate_coefficients("amplitude and phase", [amplitude, phase])
        validate_choice("norm", norm, ("backward", "ortho"))
        self.amplitude = amplitude
        self.phase = phase
        self.norm = norm

    def _compute_chunk_loss(self, prediction: Tensor, gt: Tensor, weight: Tensor | None) -> Tensor:
        if weight is not None:
            prediction = torch.lerp(gt, prediction, weight)
        height, width = gt.shape[-2:]
        prediction_spectrum = _Spectrum(prediction)
        gt_spectrum = _Spectrum(gt)
        loss = gt.new_zeros(())
        if self.amplitude:
            scale = math.sqrt(height * width) if self.norm == "backward" else 1
            differences = prediction_spectrum.amplitudes - gt_spectrum.amplitudes
            loss = loss + self.amplitude * scale * _compute_spectrum_mean(differences.abs(), width)
        if self.phase:
            differences = _compute_phase_differences(prediction_spectrum, gt_spectrum)
            loss = loss + self.phase * _compute_spectrum_mean(differences.abs(), width)
        return loss


class _RealFourierTransform(torch.autograd.Function):
    """The real and imaginary parts of the orthonormal `rfft2`, whose own backward pass transforms a full spectrum."""

    generate_vmap_rule = True

    @staticmethod
    def forward(frames: Tensor) -> tuple[Tensor, Tensor]:
        spectrum = torch.fft.rfft2(frames, norm="ortho")
        return spectrum.real.clone(), spectrum.imag.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: tuple[Tensor, Tensor]) -> None:
        ctx.frame_size = inputs[0].shape[-2:]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        spectrum = torch.complex(*gradients)
        spectrum[..., _get_mirrored_columns(ctx.frame_size[1])] *= 0.5  # `irfft2` counts these twice.
        return torch.fft.irfft2(spectrum, ctx.frame_size, norm="ortho")


class _Spectrum:
    """The orthonormal half spectrum of real frames, in real tensors, whose kernels are faster than complex ones."""

    def __init__(self, frames: Tensor) -> None:
        self.real, self.imaginary = _RealFourierTransform.apply(frames)
        self.amplitudes = (self.real.square() + self.imaginary.square() + _SQUARED_AMPLITUDE_OFFSET).sqrt()

    def compute_phase_vectors(self) -> tuple[Tensor, Tensor]:
        """Return the real and imaginary parts, with 1 + 0i in place of each coefficient that has no defined phase."""
        has_phase = (self.amplitudes > _MIN_AMPLITUDE).to(self.real.dtype)  # Products are faster than `where`.
        return torch.addcmul(1 - has_phase, self.real, has_phase), self.imaginary * has_phase


def _compute_phase_differences(first: _Spectrum, second: _Spectrum) -> Tensor:
    """Return the angle in −π..π between the coefficients of two spectra."""
    x1, y1 = first.compute_phase_vectors()
    x2, y2 = second.compute_phase_vectors()
    return torch.atan2(y1 * x2 - x1 * y2, x1 * x2 + y1 * y2)


def _compute_spectrum_mean(values: Tensor, width: int) -> Tensor:
    """Return the mean over a full spectrum of `width` columns, given `values` for its non-redundant half."""
    column_means = values.flatten(0, -2).mean(0)
    return (column_means.sum() + column_means[_get_mirrored_columns(width)].sum()) / width


def _get_mirrored_columns(width: int) -> slice:
    """Return the columns of a half spectrum that the full one also has as their complex conjugates."""
    return slice(1, (width + 1) // 2)
