"""The differentiable parts of a fit: smooth fields, FFT convolution, the loss and the optimization loop."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from scipy.fft import next_fast_len

from udcsit_datasets.errors import UdcsitError

try:
    import torch
    from torch import Tensor, nn
    from torch.nn import functional
    from torch.optim.adam import adam
except ModuleNotFoundError:
    raise UdcsitError("calibration requires torch; install udcsit-datasets[torch]") from None

type ProgressCallback = Callable[[float], None]

BATCH_SIZE = 4

_ADAM_OPTIONS: dict[str, Any] = {"beta1": 0.8, "beta2": 0.95, "eps": 1e-9, "weight_decay": 0, "amsgrad": False}
_DARK_OFFSET = 0.01
"""This is added to light before its square root, to bound the slope at black."""
_COLOR_SCALE = 0.25
_DETAIL_WEIGHT = 3.0
_DETAIL_WINDOW = 9
_RADIAL_GRIDS = ((1, 3, 1), (1, 6, 1), (1, 12, 1), (1, 24, 1), (3, 12, 1))
"""The (colors, radii, angles) of the grids of a `PolarField` that are equal in all directions."""
_ANGULAR_GRIDS = ((1, 6, 12), (1, 8, 45), (1, 10, 180), (1, 24, 90), (1, 48, 180), (3, 24, 24))
"""The same for those that span half a turn. The diffraction pattern of an aperture has that symmetry."""
_ASYMMETRIC_GRID = (1, 8, 12)
_FIELD_SHAPE = (48, 180)
"""The radii, and the angles per half turn, at which the grids are summed."""


def create_parameter(*shape: int, device: torch.device | None = None) -> nn.Parameter:
    """Create a parameter of zeros."""
    return nn.Parameter(torch.zeros(shape, device=device))


def attenuate_color(values: Tensor) -> Tensor:
    """Shrink the differences between the colors of (..., C, h, w) parameters, so that Adam changes those slowly.

    A display treats colors alike to first order. Otherwise, errors in the lamps' colors would move into its optics.
    """
    gray = values.mean(dim=-3, keepdim=True)
    return gray + _COLOR_SCALE * (values - gray)


def compute_distances(radius: int, step: float = 1) -> tuple[Tensor, Tensor]:
    """Return the distance and the angle from the center for a square kernel whose cells are `step` px wide."""
    offsets = torch.arange(-radius, radius + 1) * float(step)
    return torch.hypot(offsets[:, None], offsets), torch.atan2(offsets[:, None], offsets)


class PolarField(nn.Module):
    """A function of color, log radius and angle that is the sum of grids from coarse to fine.

    The coarse grids let Adam move large areas quickly, and the fine ones resolve rays and streaks.
    """

    def __init__(self, max_distance: float) -> None:
        super().__init__()
        self._max_distance = max_distance
        self.radial_grids = nn.ParameterList(create_parameter(1, *shape) for shape in _RADIAL_GRIDS)
        self.angular_grids = nn.ParameterList(create_parameter(1, *shape) for shape in _ANGULAR_GRIDS)
        self.asymmetric_grid = create_parameter(1, *_ASYMMETRIC_GRID)

    def get_coordinates(self, distances: Tensor, angles: Tensor) -> Tensor:
        """Convert (h, w) `distances` and `angles` to an argument of `forward`."""
        log_distances = distances.log1p() / math.log1p(self._max_distance)
        return torch.stack([angles / math.pi, 2 * log_distances - 1], dim=-1)[None]

    def forward(self, *coordinates: Tensor) -> list[Tensor]:
        """Evaluate the field at each of `coordinates`, as a (3, h, w) tensor."""
        radius_count, angle_count = _FIELD_SHAPE

        def upsample_periodically(grid: Tensor, column_count: int) -> Tensor:
            closed_grid = torch.cat([grid, grid[..., :1]], dim=-1)
            size = (radius_count, column_count + 1)
            return functional.interpolate(closed_grid, size, mode="bilinear", align_corners=True)

        grids = [*self.radial_grids, *self.angular_grids]
        half_turn: Any = sum(upsample_periodically(grid, angle_count) for grid in grids)
        table = torch.cat([half_turn[..., :-1], half_turn], dim=-1)
        table = table + upsample_periodically(self.asymmetric_grid, 2 * angle_count)
        return [
            functional.grid_sample(attenuate_color(table), points, padding_mode="border", align_corners=True)[0]
            for points in coordinates
        ]

    def compute_roughness(self) -> Tensor:
        """Return a penalty that keeps the fine grids at 0 where the pairs do not determine them."""
        return torch.stack([grid.square().mean() for grid in self.angular_grids[1:]]).sum()


class _CircularConvolution(torch.autograd.Function):
    """The convolution of (N, C, H, W) images with a (C, h, w) kernel, both padded with zeros to `size`.

    Its backward pass uses real FFTs, where autograd would use complex ones that take twice as long.
    """

    @staticmethod
    def forward(context: Any, images: Tensor, kernel: Tensor, size: tuple[int, int]) -> Tensor:
        image_spectra = torch.fft.rfft2(images, size)
        kernel_spectrum = torch.fft.rfft2(kernel, size)
        context.save_for_backward(image_spectra, kernel_spectrum)
        context.shapes = images.shape, kernel.shape
        return torch.fft.irfft2(image_spectra * kernel_spectrum, size)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        image_spectra, kernel_spectrum = context.saved_tensors
        image_shape, kernel_shape = context.shapes
        spectra = torch.fft.rfft2(gradient)

        def invert_and_crop(spectrum: Tensor, shape: torch.Size) -> Tensor:
            return torch.fft.irfft2(spectrum, gradient.shape[-2:])[..., : shape[-2], : shape[-1]]

        image_gradient = None
        kernel_gradient = None
        if context.needs_input_grad[0]:
            image_gradient = invert_and_crop(spectra * kernel_spectrum.conj(), image_shape)
        if context.needs_input_grad[1]:
            kernel_gradient = invert_and_crop((spectra * image_spectra.conj()).sum(dim=0), kernel_shape)
        return image_gradient, kernel_gradient, None


def convolve_images(images: Tensor, kernel: Tensor, margin: int = 0) -> Tensor:
    """Convolve (N, C, H, W) `images` with a centered (C, n, n) `kernel`, and remove `margin` px from each side.

    Values outside the images are zero.
    """
    radius = kernel.shape[-1] // 2
    height, width = images.shape[-2:]
    fft_size = [next_fast_len(max(length + radius - margin, 2 * radius + 1), real=True) for length in (height, width)]
    convolved = _CircularConvolution.apply(images, kernel, tuple(fft_size))
    start = radius + margin
    return convolved[..., start : start + height - 2 * margin, start : start + width - 2 * margin]


def compress_light(light: Tensor) -> Tensor:
    """Map light to the scale of the loss, on which faint flare in dark scenes counts too."""
    return (light + _DARK_OFFSET).sqrt()


def compute_loss(predictions: Tensor, compressed_inputs: Tensor, is_input_clipped: Tensor) -> Tensor:
    """Return a robust loss of (N, 3, H, W) `predictions`, which may exceed an input where that is clipped.

    A second term on the error's fine detail sharpens rays and streaks, which hold little of the light.
    """
    errors = compress_light(predictions.clamp(min=0)) - compressed_inputs
    errors = errors * ~(is_input_clipped & (errors > 0))
    binned_errors = functional.avg_pool2d(errors, 2)
    local_errors = _compute_box_mean(_compute_box_mean(binned_errors, (_DETAIL_WINDOW, 1)), (1, _DETAIL_WINDOW))
    level_loss = functional.smooth_l1_loss(errors, errors.new_zeros(()).expand_as(errors), beta=0.015)
    return level_loss + _DETAIL_WEIGHT * functional.smooth_l1_loss(binned_errors, local_errors, beta=0.005)


def _compute_box_mean(images: Tensor, window: tuple[int, int]) -> Tensor:
    padding = (window[0] // 2, window[1] // 2)
    return functional.avg_pool2d(images, window, stride=1, padding=padding, count_include_pad=False)


class _AdamGroup:
    """Adam's state for some parameters. `torch.optim.Adam` would import torch's compiler, which takes seconds."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._states = []
        for parameter in parameters:
            parameter.grad = None
            moments = torch.zeros_like(parameter), torch.zeros_like(parameter)
            self._states.append((parameter, *moments, torch.zeros((), device="cpu")))

    @torch.no_grad()
    def apply_gradients(self, learning_rate: float) -> None:
        """Update the parameters that have a gradient, and clear it."""
        if states := [(state[0].grad, *state) for state in self._states if state[0].grad is not None]:
            gradients, parameters, means, mean_squares, steps = map(list, zip(*states, strict=True))
            adam(
                parameters, gradients, means, mean_squares, [], steps, lr=learning_rate, maximize=False, **_ADAM_OPTIONS
            )
            for parameter in parameters:
                parameter.grad = None


def minimize_loss[Item](
    compute_batch_loss: Callable[[list[Item]], Tensor],
    items: Sequence[Item],
    parameter_groups: Iterable[tuple[Iterable[Tensor], float]],
    step_count: int,
    rng: np.random.Generator,
    advance_progress: ProgressCallback,
) -> None:
    """Run Adam on batches of `items`. Each of `parameter_groups` has a learning rate, which falls to 0 at the end.

    A parameter of an item is updated only by the batches that contain the item.
    """
    groups = [(_AdamGroup(parameters), learning_rate) for parameters, learning_rate in parameter_groups]
    indices = _iterate_shuffled_indices(len(items), rng)
    for step in range(step_count):
        batch = [items[next(indices)] for _ in range(min(BATCH_SIZE, len(items)))]
        compute_batch_loss(batch).backward()
        for group, learning_rate in groups:
            group.apply_gradients(learning_rate * min(1, 2 * (1 - step / step_count)))
        advance_progress(1)


def _iterate_shuffled_indices(count: int, rng: np.random.Generator) -> Iterator[int]:
    while True:
        yield from rng.permutation(count).tolist()
