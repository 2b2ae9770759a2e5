"""Algorithm 1 of the UDC-SIT paper: an exhaustive search for the integer shift and rotation that minimize Equation 5.

The loss is computed as in the authors' script. All candidates are first scored in float32, with intermediate results
shared between them. Those within rounding error of the minimum are then scored individually in float64, so the result
equals that of a naive loop.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, override

import cv2
import numpy as np

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.io.resources import allocate_pooled_array

from .crop import compute_crop_origin, compute_crop_size, crop_center
from .result import Alignment, make_rigid_homography

try:
    import torch
except ModuleNotFoundError:
    raise UdcsitError("the alignment method 'paper' requires torch; install udcsit-datasets[torch]") from None

type LossWeights = tuple[float, float, float]
"""The weights of the pixel, amplitude and phase terms of Equation 5."""

_MAX_PHASE_ERROR = 3.2e-4
"""The error bound of an approximate phase, in radians: OpenCV's arctangent, and three roundings to 16 bits."""
_PHASE_UNITS_PER_RADIAN = 2**16 / (2 * math.pi)
_FREQUENCIES_PER_BLOCK = 120_000
"""A CPU processes this many frequencies at a time through all shifts, to fit its cache. A GPU processes all."""
_MAX_EXACT_CANDIDATES = 32
_MAX_DISTANCE_FROM_DFT = 2.0
"""In px. Equation 5 has a minimum even for unrelated frames, so the default method must confirm the shift."""


@dataclass(frozen=True)
class SearchConfig:
    """The arguments of `align` that configure the exhaustive search."""

    max_shift: int
    weights: LossWeights
    crop: tuple[int, int] | None
    max_rotation: float
    rotation_step: float
    white_level: float
    device: str | None

    def __post_init__(self) -> None:
        if len(self.weights) != 3 or min(self.weights) < 0 or not any(self.weights):
            raise UdcsitError(
                f"weights={self.weights} is not valid; pass three non-negative numbers, of which at least one is not 0"
            )
        if not self.rotation_step > 0:
            raise UdcsitError(f"rotation_step={self.rotation_step} is not valid; it must be greater than 0")

    @property
    def angles(self) -> list[float]:
        """The rotations to search, in degrees, in ascending order."""
        step_count = math.floor(self.max_rotation / self.rotation_step + 1e-9)
        return [round(step * self.rotation_step, 9) for step in range(-step_count, step_count + 1)]


def align_by_exhaustive_search(
    gt: np.ndarray, lq: np.ndarray, config: SearchConfig, dft_alignment: Alignment
) -> Alignment:
    """Find the shift and rotation of (C, H, W) frames that minimize Equation 5, and compare with `dft_alignment`."""
    max_shift = config.max_shift
    angles = config.angles
    height, width = compute_crop_size(dft_alignment.shape, max_shift, config.crop)
    area_top, area_left = compute_crop_origin(dft_alignment.shape, (height, width), (-max_shift, -max_shift))
    area_rows = slice(area_top, area_top + height + 2 * max_shift)
    area_columns = slice(area_left, area_left + width + 2 * max_shift)
    device = config.device
    if not device:
        device = "cuda" if torch.cuda.is_available() else "cpu"

    def to_normalized_tensor(raw_values: np.ndarray) -> torch.Tensor:
        normalized = np.divide(raw_values, config.white_level, dtype=np.float64)
        return torch.from_numpy(normalized).to(device)

    def extract_search_area(angle: float) -> torch.Tensor:
        return to_normalized_tensor(_invert_rotation(lq, angle)[:, area_rows, area_columns])

    gt_crop = to_normalized_tensor(crop_center(gt, (height, width)))

    def compute_candidate_loss(candidate: tuple[np.intp, ...]) -> float:
        angle_index, left, top = candidate
        search_area = extract_search_area(angles[angle_index])
        return _compute_exact_loss(gt_crop, search_area[:, top : top + height, left : left + width], config.weights)

    # The axes are (angle, dx, dy). That is the order of the paper's loops, in which the first minimum wins a tie.
    losses = torch.stack(
        [compute_all_losses(gt_crop, extract_search_area(angle), config.weights).T for angle in angles]
    )
    candidates = _find_near_minima(losses.cpu().numpy(), config.weights[2], gt_crop.numel())
    best = min(candidates, key=compute_candidate_loss) if len(candidates) > 1 else candidates[0]
    angle_index, left, top = best
    shift = float(top - max_shift), float(left - max_shift)
    return _merge_with_dft_alignment(dft_alignment, shift, angles[angle_index])


def _invert_rotation(frame: np.ndarray, degrees: float) -> np.ndarray:
    """Rotate a (C, H, W) frame counterclockwise about its center, which inverts a clockwise rotation by `degrees`."""
    if not degrees:
        return frame
    height, width = frame.shape[1:]
    matrix = make_rigid_homography((height, width), (0, 0), degrees)[:2]
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    planes = [
        cv2.warpAffine(plane, matrix, (width, height), flags=flags, borderMode=cv2.BORDER_REFLECT)
        for plane in frame.astype(np.float32)
    ]
    return np.stack(planes)


def _find_near_minima(losses: np.ndarray, phase_weight: float, element_count: int) -> list[tuple[np.intp, ...]]:
    """Return the indices of the approximate `losses` within rounding error of the minimum, in row-major order."""
    lowest_indices = np.argsort(losses, axis=None, kind="stable")[:_MAX_EXACT_CANDIDATES]
    min_loss = losses.flat[lowest_indices[0]]
    # Rounding can also move a frequency across the branch cut at ±π, which changes its term by up to 2π.
    phase_tolerance = 2 * _MAX_PHASE_ERROR + 64 * math.pi / element_count
    tolerance = 1e-5 * min_loss + 1e-12 + phase_weight * phase_tolerance
    is_near_minimum = losses.flat[lowest_indices] <= min_loss + tolerance
    return [np.unravel_index(index, losses.shape) for index in sorted(lowest_indices[is_near_minimum])]


def _merge_with_dft_alignment(dft_alignment: Alignment, shift: tuple[float, float], degrees: float) -> Alignment:
    """Return `dft_alignment` with the search's shift and rotation, as a failure if the two shifts disagree."""
    reason = dft_alignment.reason
    if dft_alignment.ok and math.dist(shift, dft_alignment.shift) > _MAX_DISTANCE_FROM_DFT:
        dy, dx = dft_alignment.shift
        reason = f"Equation 5 is least at {shift}, but the frames match at ({dy:.1f}, {dx:.1f})"
    # The measured homography is kept, so that `residual` is the true misalignment after this shift.
    return replace(dft_alignment, shift=shift, rotation=degrees, reason=reason)


def _compute_exact_loss(gt: torch.Tensor, lq: torch.Tensor, weights: LossWeights) -> float:
    """Evaluate Equation 5 for two (C, h, w) tensors."""
    pixel_weight, amplitude_weight, phase_weight = weights
    loss = pixel_weight * (gt - lq).square().mean()
    if amplitude_weight or phase_weight:
        # Adding 0 converts −0 to 0, and therefore a phase of −π to π.
        gt_spectrum = torch.fft.fft2(gt) + 0
        lq_spectrum = torch.fft.fft2(lq) + 0
        amplitude_loss = (gt_spectrum.abs() - lq_spectrum.abs()).abs().mean()
        phase_loss = (gt_spectrum.angle() - lq_spectrum.angle()).abs().mean()
        loss += amplitude_weight * amplitude_loss + phase_weight * phase_loss
    return float(loss)


def compute_all_losses(gt: torch.Tensor, search_area: torch.Tensor, weights: LossWeights) -> torch.Tensor:
    """Approximate Equation 5 between the (C, h, w) `gt` and every h×w window of the (C, H, W) `search_area`.

    The result has the shape (H − h + 1, W − w + 1), and is indexed by the window's (top, left).
    """
    pixel_weight, amplitude_weight, phase_weight = weights
    losses = gt.new_zeros(search_area.shape[1] - gt.shape[1] + 1, search_area.shape[2] - gt.shape[2] + 1)
    for gt_plane, area_plane in zip(gt, search_area, strict=True):
        if pixel_weight:
            losses += pixel_weight * _sum_squared_errors(gt_plane, area_plane)
        if amplitude_weight or phase_weight:
            losses += _sum_spectral_errors(gt_plane.float(), area_plane.float(), amplitude_weight, phase_weight)
    return losses / gt.numel()


def _sum_squared_errors(gt: torch.Tensor, search_area: torch.Tensor) -> torch.Tensor:
    """Sum the squared differences between the (h, w) `gt` and each window of `search_area`, indexed by (top, left).

    Σ(a − b)² = Σa² + Σb² − 2Σab, which is a constant, a sliding sum and one cross-correlation.
    """
    height, width = gt.shape
    column_energy = _compute_sliding_sums(search_area.square(), height)
    window_energy = _compute_sliding_sums(column_energy.T, width).T
    fft_shape = [cv2.getOptimalDFTSize(length) for length in search_area.shape]
    cross_spectrum = torch.fft.rfft2(search_area, fft_shape) * torch.fft.rfft2(gt, fft_shape).conj()
    correlation = torch.fft.irfft2(cross_spectrum, fft_shape)
    top_count, left_count = window_energy.shape
    return gt.square().sum() + window_energy - 2 * correlation[:top_count, :left_count]


def _compute_sliding_sums(values: torch.Tensor, length: int) -> torch.Tensor:
    """Sum every `length` consecutive rows of an (H, W) tensor, as (H − length + 1, W)."""
    first_sum = values[:length].sum(0, keepdim=True)
    increments = values[length:] - values[:-length]
    return torch.cat([first_sum, increments]).cumsum(0)


def _sum_spectral_errors(
    gt: torch.Tensor, search_area: torch.Tensor, amplitude_weight: float, phase_weight: float
) -> torch.Tensor:
    """Sum the weighted spectral distances between the (h, w) `gt` and each window, indexed by (top, left).

    This is a sliding DFT. Moving the window by one pixel replaces one row or column, so it needs no new 2D FFT. It
    also advances the phase of each frequency by a known angle. For the many vertical steps, it is faster to add that
    angle to the phases than to multiply the spectrum by it. Spectra have the axes (horizontal, vertical).
    """
    height, width = gt.shape
    area = -search_area  # negation maps the phase range from [−π, π) to [0, 2π)
    top_count = area.shape[0] - height + 1
    left_count = area.shape[1] - width + 1
    errors = gt.new_zeros(top_count, left_count, dtype=torch.float64)
    vertical_phases = _compute_phase_ramps(top_count, height, gt.device)
    vertical_twiddles = torch.stack([vertical_phases.cos(), vertical_phases.sin()], dim=1).float().unbind()
    horizontal_phases = _compute_phase_ramps(2, width, gt.device)[1]
    gt_spectrum = _compute_half_spectrum(gt)
    origin_spectrum = _compute_half_spectrum(area[:height, :width])
    column_differences = area[:height, width:] - area[:height, :-width]
    column_updates = _transform_lines(column_differences.T)
    row_differences = area[height:] - area[:-height]
    row_updates = _transform_lines(row_differences.unfold(1, width, 1).transpose(0, 1))
    distance_class = DISTANCE_CLASS_BY_DEVICE.get(gt.device.type, TorchSpectralDistance)

    for block, multiplicity in _iterate_frequency_blocks(width, height, gt.device):
        distance = distance_class(
            gt_spectrum[block], vertical_phases, multiplicity * amplitude_weight, multiplicity * phase_weight
        )
        top_spectrum = origin_spectrum[block].contiguous()  # of the window at (0, left)
        horizontal_twiddle = torch.exp(1j * horizontal_phases[block, None]).to(origin_spectrum.dtype)
        block_updates = row_updates[..., : len(gt_spectrum)][..., block]
        real_updates = torch.cat([torch.view_as_real(block_updates), torch.view_as_real(-1j * block_updates)], dim=2)
        spectrum = gt.new_empty(2 * len(top_spectrum), height)
        measure_distance = distance.bind_spectrum(spectrum)
        distances = []
        for left in range(left_count):
            if left:
                top_spectrum.add_(column_updates[left - 1]).mul_(horizontal_twiddle)
            torch.cat([top_spectrum.real, top_spectrum.imag], out=spectrum)
            distances.append(measure_distance(0))
            for top, update in enumerate(real_updates[left]):
                spectrum.addmm_(update, vertical_twiddles[top])
                distances.append(measure_distance(top + 1))
        errors += distance.stack_distances(distances).view(-1, top_count).T
    return errors


def _compute_phase_ramps(shift_count: int, length: int, device: torch.device) -> torch.Tensor:
    """Compute the (shift_count, length) phase advance of each frequency at each shift, in radians from 0 to 2π."""
    phase_indices = torch.outer(torch.arange(shift_count), torch.arange(length)) % length
    return phase_indices.double().to(device) * (2 * math.pi / length)


def _compute_half_spectrum(plane: torch.Tensor) -> torch.Tensor:
    """Compute the (w // 2 + 1, h) spectrum of a real (h, w) plane, with −0 converted to 0."""
    return torch.fft.fft(torch.fft.rfft(plane).T) + 0


def _transform_lines(lines: torch.Tensor) -> torch.Tensor:
    """Compute the FFT along the last axis. torch rejects an empty tensor, which occurs if `max_shift` is 0."""
    return torch.fft.fft(lines) if lines.numel() else lines.to(torch.complex64)


def _iterate_frequency_blocks(width: int, height: int, device: torch.device) -> Iterator[tuple[slice, int]]:
    """Yield slices of the horizontal frequencies, each with its multiplicity in the full spectrum of a real plane."""
    # The zero frequency, and the Nyquist frequency of an even width, are their own conjugates.
    self_conjugate_stride = width if width % 2 else width // 2
    yield slice(0, width // 2 + 1, self_conjugate_stride), 1
    stop = (width + 1) // 2
    block_size = max(1, _FREQUENCIES_PER_BLOCK // height) if device.type == "cpu" else width
    for start in range(1, stop, block_size):
        yield slice(start, min(start + block_size, stop)), 2


class TorchSpectralDistance:
    """The weighted L1 distance in amplitude and phase between a block of the GT's spectrum and a window's.

    `gt_spectrum` is a complex (F, h) block, and `phase_ramps` is the (tops, h) phase advance at each vertical shift.
    This implementation runs on any device.
    """

    def __init__(
        self, gt_spectrum: torch.Tensor, phase_ramps: torch.Tensor, amplitude_weight: float, phase_weight: float
    ) -> None:
        self.gt_amplitudes = gt_spectrum.abs().contiguous()
        self.gt_phases = gt_spectrum.angle().contiguous() + math.pi
        self.phase_ramps = phase_ramps
        self.amplitude_weight = amplitude_weight
        self.phase_weight = phase_weight

    def bind_spectrum(self, spectrum: torch.Tensor) -> Callable[[int], Any]:
        """Return a function that measures the distance to the current contents of `spectrum`, given the window's top.

        `spectrum` is a (2F, h) buffer that the caller updates in place: the real parts, then the imaginary parts, of
        the negated window's spectrum, without the phase advance.
        """
        real, imaginary = spectrum.chunk(2)

        def measure_distance(top: int) -> torch.Tensor:
            total = real.new_zeros((), dtype=torch.float64)
            if self.amplitude_weight:
                amplitude_errors = real.hypot(imaginary).sub_(self.gt_amplitudes).abs_()
                total += self.amplitude_weight * amplitude_errors.sum(dtype=torch.float64)
            if self.phase_weight:
                phases = imaginary.atan2(real).add_(self.phase_ramps[top].float()).remainder_(2 * math.pi)
                phase_errors = phases.sub_(self.gt_phases).abs_()
                total += self.phase_weight * phase_errors.sum(dtype=torch.float64)
            return total

        return measure_distance

    def stack_distances(self, distances: list[Any]) -> torch.Tensor:
        """Convert the measured distances to a 1D float64 tensor."""
        return torch.stack(distances)


class OpenCvSpectralDistance(TorchSpectralDistance):
    """The same distance on the CPU, in fewer passes over memory.

    Phases are quantized to uint16, so that integer overflow wraps their sums modulo 2π.
    """

    def __init__(
        self, gt_spectrum: torch.Tensor, phase_ramps: torch.Tensor, amplitude_weight: float, phase_weight: float
    ) -> None:
        super().__init__(gt_spectrum, phase_ramps, amplitude_weight, phase_weight)
        self._quantized_gt_phases = _quantize_phases(self.gt_phases)
        self._quantized_ramps = _quantize_phases(phase_ramps)

    @override
    def bind_spectrum(self, spectrum: torch.Tensor) -> Callable[[int], Any]:
        real, imaginary = np.split(spectrum.numpy(), 2)
        gt_amplitudes = self.gt_amplitudes.numpy()
        # Pooled buffers are memory-aligned, which makes OpenCV faster.
        float_buffer = allocate_pooled_array(real.shape, np.float32)
        phases = allocate_pooled_array(real.shape, np.uint16)

        def measure_distance(top: int) -> float:
            total = 0.0
            if self.amplitude_weight:
                amplitudes = cv2.magnitude(real, imaginary, float_buffer)
                total += self.amplitude_weight * cv2.norm(amplitudes, gt_amplitudes, cv2.NORM_L1)
            if self.phase_weight:
                radians = cv2.phase(real, imaginary, float_buffer)
                cv2.multiply(radians, _PHASE_UNITS_PER_RADIAN, phases, 1, cv2.CV_16U)
                np.add(phases, self._quantized_ramps[top], out=phases)
                phase_error = cv2.norm(phases, self._quantized_gt_phases, cv2.NORM_L1)
                total += self.phase_weight / _PHASE_UNITS_PER_RADIAN * phase_error
            return total

        return measure_distance

    @override
    def stack_distances(self, distances: list[Any]) -> torch.Tensor:
        return torch.tensor(distances, dtype=torch.float64)


def _quantize_phases(radians: torch.Tensor) -> np.ndarray:
    """Convert phases from 0 to 2π to the range of uint16."""
    units = np.rint(radians.numpy() * _PHASE_UNITS_PER_RADIAN)
    return units.clip(0, 2**16 - 1).astype(np.uint16)


DISTANCE_CLASS_BY_DEVICE: dict[str, type[TorchSpectralDistance]] = {"cpu": OpenCvSpectralDistance}
"""The optimized implementation for each torch device type that has one."""
