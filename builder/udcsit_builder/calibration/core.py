"""Refinement of the PSF's core on full-resolution windows, for frames that are larger than their thumbnails."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from udcsit_datasets.image.lamps import compute_clipping_mask
from udcsit_datasets.image.psf import rescale_kernel

from .model import (
    CORE_RADIUS,
    TAIL_STEP,
    LampModel,
    Optics,
    PairState,
    compute_distant_flare,
    compute_outside_light,
    resize_shading,
    restore_scenes,
)
from .operators import (
    PolarField,
    ProgressCallback,
    Tensor,
    attenuate_color,
    compress_light,
    compute_distances,
    compute_loss,
    convolve_images,
    create_parameter,
    functional,
    minimize_loss,
    torch,
)
from .samples import RawPair, detect_input_clipping

_WINDOW_SIZE = 160
"""In frame pixels, without the margin that the core needs."""
_WINDOWS_PER_PAIR = 4
_LEARNING_RATE = 0.04


class Window(NamedTuple):
    """A window of a pair, in which the input is (core ∗ `scene` + `flare`) · `gains`. Only `scene` has a margin."""

    scene: Tensor
    flare: Tensor
    gains: Tensor
    compressed_lq: Tensor
    is_input_clipped: Tensor


@torch.no_grad()
def extract_windows(
    raw_pair: RawPair,
    pair: PairState,
    optics: Optics,
    lamp_model: LampModel,
    clip_levels: np.ndarray,
    rng: np.random.Generator,
) -> Iterator[Window]:
    """Yield windows of a fitted pair. Their centers are drawn in proportion to the GT's gradient."""
    gt, lq = raw_pair.to_linear_rgb()
    bin_factor = pair.lamps.bin_factor
    energies = lamp_model(pair)
    clipping_mask = compute_clipping_mask(gt, clip_levels).mean(axis=0)
    scene = gt + pair.lamps.compute_lost_light(energies.cpu().numpy(), clipping_mask)
    coarse_flare = compute_distant_flare(optics, restore_scenes([pair], [energies]), compute_outside_light([pair]))
    flare = functional.interpolate(coarse_flare, scale_factor=TAIL_STEP * bin_factor, mode="bilinear")[0]
    gains = resize_shading(optics.shading, gt.shape[1:]) * pair.log_gains.exp()[:, None, None]

    margin = CORE_RADIUS * bin_factor
    padded_scene = np.pad(scene, [(0, 0), (margin, margin), (margin, margin)], "reflect")
    binned_size = bin_factor * np.array(pair.lamps.thumbnail_shape)
    window_size = np.minimum(_WINDOW_SIZE, binned_size)
    gradients = np.hypot(*np.gradient(compress_light(pair.gt[1]).cpu().numpy().astype(float))) + 1e-9
    for index in rng.choice(gradients.size, _WINDOWS_PER_PAIR, p=gradients.ravel() / gradients.sum()):
        center = bin_factor * np.array(np.unravel_index(index, gradients.shape))
        top, left = (center - window_size // 2).clip(0, binned_size - window_size)
        bottom, right = np.add((top, left), window_size)
        window_scene = padded_scene[:, top : bottom + 2 * margin, left : right + 2 * margin]
        window_lq = lq[:, top:bottom, left:right]
        yield Window(
            scene=torch.tensor(window_scene, device=flare.device),
            flare=flare[:, top:bottom, left:right].clone(),
            gains=gains[:, top:bottom, left:right].clone(),
            compressed_lq=compress_light(torch.tensor(window_lq, device=flare.device)),
            is_input_clipped=torch.tensor(detect_input_clipping(window_lq, clip_levels), device=flare.device),
        )


def refine_core(
    thumbnail_core: Tensor,
    bin_factor: int,
    windows: Sequence[Window],
    step_count: int,
    rng: np.random.Generator,
    advance_progress: ProgressCallback,
) -> Tensor:
    """Fit the core in frame pixels to `windows`, starting from `thumbnail_core`, whose sums it keeps."""
    device = thumbnail_core.device
    radius = CORE_RADIUS * bin_factor
    magnified_core = rescale_kernel(thumbnail_core.cpu().numpy(), bin_factor)
    center = magnified_core.shape[-1] // 2
    support = slice(center - radius, center + radius + 1)
    initial_core = torch.tensor(magnified_core[:, support, support], device=device)
    sums = thumbnail_core.sum(dim=(1, 2), keepdim=True)
    field = PolarField(radius).to(device)
    coordinates = field.get_coordinates(*compute_distances(radius)).to(device)
    center_radius = 2 * bin_factor
    center_detail = create_parameter(3, 2 * center_radius + 1, 2 * center_radius + 1, device=device)

    def compute_core() -> Tensor:
        log_factors = field(coordinates)[0] + functional.pad(
            attenuate_color(center_detail), (radius - center_radius,) * 4
        )
        core = initial_core * log_factors.exp()
        return core * (sums / core.sum(dim=(1, 2), keepdim=True))

    def compute_batch_loss(batch: list[Window]) -> Tensor:
        scenes, flare, gains, compressed_lq, is_clipped = map(torch.stack, zip(*batch, strict=True))
        predictions = (convolve_images(scenes, compute_core(), margin=radius) + flare) * gains
        return compute_loss(predictions, compressed_lq, is_clipped) + 3e-4 * field.compute_roughness()

    parameter_groups = [([*field.parameters(), center_detail], _LEARNING_RATE)]
    minimize_loss(compute_batch_loss, windows, parameter_groups, step_count, rng, advance_progress)
    return compute_core().detach()
