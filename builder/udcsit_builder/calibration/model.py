"""The differentiable form of `DisplayModel`, at the resolution of thumbnails, and the unknowns of each pair."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

from udcsit_datasets.image.lamps import FEATURE_COUNT
from udcsit_datasets.image.optics import OutsideLight
from udcsit_datasets.image.psf import convert_to_directions, convert_to_positions, make_position_grid
from udcsit_datasets.image.visualization import to_numpy

from .operators import (
    PolarField,
    Tensor,
    attenuate_color,
    compress_light,
    compute_distances,
    convolve_images,
    create_parameter,
    functional,
    nn,
    torch,
)
from .samples import Thumbnails

CORE_RADIUS = 12
"""In thumbnail pixels. The PSF changes from the core to the tail over the outer half of this radius."""
TAIL_STEP = 2
"""The side of a cell of the tail, in thumbnail pixels."""
_TAIL_RADIUS = 0.65
"""As a fraction of the frame's longer side."""
_TAIL_TAPER = 0.2
"""The tail falls to 0 over this outer fraction of its radius."""
_INITIAL_FALLOFF_EXPONENT = 2.4
_INITIAL_VEIL = 0.03
_INITIAL_CURVATURE = 0.6
_MAX_CURVATURE = 2.5
_SHADING_DEGREE = 4
"""The logarithm of the shading is a polynomial of this degree."""
_SHADING_SHAPE = (33, 25)
_LAMP_CELL_FRACTION = 0.054
"""A large lamp has its own energy in each square whose side is this fraction of the frame's longer side."""
_OUTSIDE_PENALTY = 100
_SLOW_PARAMETER_SCALE = 0.3
"""A factor on the parameters that need smaller steps than the others of their group."""


class Optics(NamedTuple):
    """The fields of `DisplayModel` with these names, as tensors. `shading` is not yet relative to the center."""

    core: Tensor
    tail: Tensor
    veil: Tensor
    shading: Tensor
    curvature: Tensor
    outside_brightness: Tensor


class PairState(nn.Module):
    """A pair's thumbnails as tensors, and its gains, the offsets of its lamps' log energies and the light around it."""

    gt: Tensor
    lq: Tensor
    compressed_lq: Tensor
    is_input_clipped: Tensor
    pixel_indices: Tensor
    clipped_fractions: Tensor
    lamp_indices: Tensor
    cell_indices: Tensor
    features: Tensor
    log_scene_color: Tensor
    outside_light: Tensor

    def __init__(self, thumbnails: Thumbnails) -> None:
        super().__init__()
        lamps = thumbnails.lamps
        self.lamps = lamps
        cell_size = max(1, round(_LAMP_CELL_FRACTION * max(lamps.thumbnail_shape)))
        rows, columns = np.unravel_index(lamps.pixel_indices, lamps.thumbnail_shape)
        cells = np.ravel_multi_index((rows // cell_size, columns // cell_size), lamps.thumbnail_shape)
        distinct_cells, cell_indices = np.unique(cells, return_inverse=True)
        arrays = {name: getattr(thumbnails, name) for name in ("gt", "lq", "is_input_clipped")}
        for name in ("pixel_indices", "clipped_fractions", "lamp_indices", "features", "log_scene_color"):
            arrays[name] = getattr(lamps, name)
        arrays["cell_indices"] = cell_indices
        tail_shape = tuple(math.ceil(length / TAIL_STEP) for length in lamps.thumbnail_shape)
        arrays["outside_light"] = np.zeros((3, *tail_shape), np.float32)  # See `update_outside_light`.
        for name, array in arrays.items():
            self.register_buffer(name, torch.from_numpy(array))
        self.register_buffer("compressed_lq", compress_light(self.lq))

        log_gains = [_estimate_log_gain(gt, lq) for gt, lq in zip(thumbnails.gt, thumbnails.lq, strict=True)]
        self.log_gains = nn.Parameter(torch.tensor(log_gains))
        self.lamp_offsets = create_parameter(lamps.lamp_count)
        self.cell_offsets = create_parameter(len(distinct_cells))
        self.color_offsets = create_parameter(3)
        self.log_outside_light = create_parameter()

    @property
    def light_parameters(self) -> list[Tensor]:
        """All parameters but the gains."""
        return [self.lamp_offsets, self.cell_offsets, self.color_offsets, self.log_outside_light]

    def compute_energy_offsets(self) -> Tensor:
        """Return the (3, N) logarithm of the factor by which each lamp pixel differs from its predicted energy."""
        green_offset = self.color_offsets[1]
        color_offsets = green_offset + _SLOW_PARAMETER_SCALE * (self.color_offsets - green_offset)
        return self.lamp_offsets[self.lamp_indices] + self.cell_offsets[self.cell_indices] + color_offsets[:, None]

    def compute_penalty(self) -> Tensor:
        """Return a penalty that keeps at 0 the offsets that the input does not determine."""
        energy_penalty = 0.1 * self.lamp_offsets.square().sum() + self.cell_offsets.square().sum()
        return (
            energy_penalty + 10 * self.color_offsets.square().sum() + _OUTSIDE_PENALTY * self.log_outside_light.square()
        )


def _estimate_log_gain(gt: np.ndarray, lq: np.ndarray) -> float:
    """Estimate an (h, w) plane's gain from its brighter half, where flare adds the least in proportion."""
    is_bright = gt >= np.median(gt)
    ratios = (lq[is_bright] + 1e-3) / (gt[is_bright] + 1e-3)
    return math.log(np.quantile(ratios, 0.3))


class LampModel(nn.Module):
    """The prediction of the light that clipping removed from a GT. Its weights apply to standardized features."""

    feature_means: Tensor
    feature_scales: Tensor

    def __init__(self, pairs: Sequence[Thumbnails]) -> None:
        super().__init__()
        # Each pair contributes about equally, whatever the area of its lamps.
        samples = [pair.lamps.features[:: 1 + len(pair.lamps.features) // 200] for pair in pairs]
        features = np.concatenate(samples)
        means = np.zeros(FEATURE_COUNT, np.float32)
        scales = np.ones(FEATURE_COUNT, np.float32)
        if len(features):
            means[1:] = features[:, 1:].mean(axis=0)
            scales[1:] = features[:, 1:].std(axis=0).clip(0.1)
        self.register_buffer("feature_means", torch.from_numpy(means))
        self.register_buffer("feature_scales", torch.from_numpy(scales))
        self.weights = create_parameter(FEATURE_COUNT)
        self.color = create_parameter(3)
        self.color_exponent = nn.Parameter(torch.tensor(1.0))

    @property
    def coefficients(self) -> Tensor:
        """The weights of the features as `find_lamps` gives them. The initial energy is e² times white."""
        coefficients = self.weights / self.feature_scales
        intercept = coefficients[:1] - coefficients @ self.feature_means + 2
        return torch.cat([intercept, coefficients[1:]])

    @property
    def log_color(self) -> Tensor:
        """The (3,) logarithms of a lamp's color in a gray scene."""
        return self.color - self.color[1]

    def forward(self, pair: PairState, use_offsets: bool = True) -> Tensor:
        """Return the (3, N) lost energy of a pair's lamp pixels, with or without the pair's own offsets."""
        log_color = self.log_color + self.color_exponent * pair.log_scene_color
        log_energies = pair.features @ self.coefficients + log_color[:, None]
        if use_offsets:
            log_energies = log_energies + pair.compute_energy_offsets()
        return log_energies.exp()


class OpticsModel(nn.Module):
    """The PSF, its curvature and the shading, for thumbnails of `shape` (height, width)."""

    core_coordinates: Tensor
    tail_coordinates: Tensor
    core_envelope: Tensor
    tail_envelope: Tensor
    shading_basis: Tensor

    def __init__(self, shape: tuple[int, int]) -> None:
        super().__init__()
        tail_radius = max(CORE_RADIUS, round(_TAIL_RADIUS * max(shape) / TAIL_STEP))
        max_distance = tail_radius * TAIL_STEP
        self.field = PolarField(max_distance)
        core_distances, core_angles = compute_distances(CORE_RADIUS)
        tail_distances, tail_angles = compute_distances(tail_radius, TAIL_STEP)
        taper = ((1 - tail_distances / max_distance) / _TAIL_TAPER).clamp(0, 1)
        core_weights = _compute_core_window(core_distances / CORE_RADIUS)
        tail_weights = (1 - _compute_core_window(tail_distances / CORE_RADIUS)) * taper * TAIL_STEP**2
        self.register_buffer("core_coordinates", self.field.get_coordinates(core_distances, core_angles))
        self.register_buffer("tail_coordinates", self.field.get_coordinates(tail_distances, tail_angles))
        self.register_buffer("core_envelope", core_weights * _compute_initial_falloff(core_distances))
        self.register_buffer("tail_envelope", tail_weights * _compute_initial_falloff(tail_distances))

        self.core_detail = create_parameter(3, *core_distances.shape)
        self.log_veil = create_parameter()
        self.register_buffer("shading_basis", _create_shading_basis())
        self.shading_weights = create_parameter(3, len(self.shading_basis))
        self.curvature = nn.Parameter(torch.tensor(_INITIAL_CURVATURE))
        self.outside_offset = create_parameter()

    def forward(self) -> Optics:
        """Compute the optics from the parameters, after clamping those that have a valid range."""
        self.curvature.data.clamp_(0, _MAX_CURVATURE)
        self.outside_offset.data.clamp_(min=-1 / _SLOW_PARAMETER_SCALE)
        outside_brightness = (1 + _SLOW_PARAMETER_SCALE * self.outside_offset).clamp(min=0)
        core_field, tail_field = self.field(self.core_coordinates, self.tail_coordinates)
        core = (core_field + attenuate_color(self.core_detail)).exp() * self.core_envelope
        tail = tail_field.exp() * self.tail_envelope
        core_sums = core.sum(dim=(1, 2), keepdim=True)
        veil = _INITIAL_VEIL * (self.log_veil / _SLOW_PARAMETER_SCALE).exp() * core_sums
        sums = core_sums + tail.sum(dim=(1, 2), keepdim=True) + veil
        return Optics(
            core / sums, tail / sums, veil / sums, self._compute_shading(), self.curvature, outside_brightness
        )

    def compute_penalty(self) -> Tensor:
        """Return a penalty on the fine detail of the PSF."""
        return 3e-4 * self.field.compute_roughness() + 1e-6 * self.core_detail.square().sum()

    def _compute_shading(self) -> Tensor:
        log_shading = attenuate_color(torch.tensordot(self.shading_weights, self.shading_basis, dims=1))
        return (_SLOW_PARAMETER_SCALE * log_shading).exp()


def _create_shading_basis() -> Tensor:
    """Return (n, h, w) products of Legendre polynomials, with smaller amplitudes at higher degrees.

    The constant is omitted, since the pairs' gains represent it.
    """
    rows, columns = (legendre.legvander(np.linspace(-1, 1, length), _SHADING_DEGREE).T for length in _SHADING_SHAPE)
    degrees = [(i, j) for i in range(_SHADING_DEGREE + 1) for j in range(_SHADING_DEGREE + 1 - i) if i + j]
    return torch.tensor(
        np.array([np.outer(rows[i], columns[j]) / max(1, (i + j) / 2) ** 3 for i, j in degrees]), dtype=torch.float32
    )


def _compute_core_window(relative_distances: Tensor) -> Tensor:
    """Return the fraction of the PSF that belongs to the core, at distances relative to the core's radius."""
    ramp = (2 - 2 * relative_distances).clamp(0, 1)
    return ramp * ramp * (3 - 2 * ramp)


def _compute_initial_falloff(distances: Tensor) -> Tensor:
    return (distances.square() + 0.4) ** (-_INITIAL_FALLOFF_EXPONENT / 2)


def restore_scenes(pairs: Sequence[PairState], energies: Sequence[Tensor]) -> Tensor:
    """Return the (N, 3, h, w) GTs of `pairs`, with the (3, n) `energies` added to their lamps."""
    scenes = [
        pair.gt.flatten(1).index_add(1, pair.pixel_indices, pair_energies * pair.clipped_fractions)
        for pair, pair_energies in zip(pairs, energies, strict=True)
    ]
    return torch.stack(scenes).view(len(pairs), *pairs[0].gt.shape)


def compute_distant_flare(optics: Optics, scenes: Tensor, outside_light: Tensor) -> Tensor:
    """Return the light of the tail and the veil, in cells of the tail, as `outside_light` is."""
    coarse_scenes = functional.avg_pool2d(scenes, TAIL_STEP, ceil_mode=True)
    height, width = coarse_scenes.shape[-2:]
    x, y = (torch.from_numpy(axis).to(scenes.device) for axis in make_position_grid(height, width))
    grid_scale = scenes.new_tensor([2 * max(height, width) / length for length in (width, height)])

    def resample(images: Tensor, positions: tuple[Tensor, Tensor], padding_mode: str) -> Tensor:
        grid = torch.stack(positions, dim=-1)[None] * grid_scale
        channels = images.reshape(1, -1, height, width)
        return functional.grid_sample(channels, grid, padding_mode=padding_mode, align_corners=False).view(images.shape)

    # The extra white scene gives the fraction of the tail that lies inside the frame.
    sources = torch.cat([coarse_scenes, torch.ones_like(coarse_scenes[:1])])
    warped_sources = resample(sources, convert_to_positions(x, y, optics.curvature), "zeros")
    warped_flare = convolve_images(warped_sources, optics.tail)
    flare = resample(warped_flare, convert_to_directions(x, y, optics.curvature), "border")
    inside_flare, inside_fractions = flare.split([len(scenes), 1])
    outside_fractions = optics.tail.sum(dim=(1, 2), keepdim=True) - inside_fractions
    veil = optics.veil * coarse_scenes.mean(dim=(2, 3), keepdim=True)
    return inside_flare + optics.outside_brightness * outside_fractions * outside_light + veil


def update_outside_light(pairs: Sequence[PairState], tail: Tensor) -> None:
    """Estimate the light around each frame of `pairs` for the present `tail`. No gradient passes through it."""
    outside_light = OutsideLight(to_numpy(tail), pairs[0].outside_light.shape[1:])
    for pair in pairs:
        pair.outside_light.copy_(torch.from_numpy(outside_light.estimate(to_numpy(pair.gt))))


def compute_outside_light(pairs: Sequence[PairState], use_offsets: bool = True) -> Tensor:
    """Return the light around the frames of `pairs`, before the factor `Optics.outside_brightness`."""
    return torch.stack([pair.outside_light * (pair.log_outside_light.exp() if use_offsets else 1) for pair in pairs])


def resize_shading(shading: Tensor, shape: Sequence[int]) -> Tensor:
    """Interpolate a (3, h, w) `shading` to a frame of `shape` (height, width)."""
    return functional.interpolate(shading[None], tuple(shape), mode="bilinear", align_corners=True)[0]


def predict_inputs(optics: Optics, lamp_model: LampModel, pairs: Sequence[PairState], use_offsets: bool) -> Tensor:
    """Return the (N, 3, h, w) unclipped inputs. Without `use_offsets`, only the pairs' own gains are used."""
    scenes = restore_scenes(pairs, [lamp_model(pair, use_offsets) for pair in pairs])
    height, width = scenes.shape[-2:]
    padded_scenes = functional.pad(scenes, (CORE_RADIUS,) * 4, mode="reflect")
    near_light = convolve_images(padded_scenes, optics.core, margin=CORE_RADIUS)
    coarse_flare = compute_distant_flare(optics, scenes, compute_outside_light(pairs, use_offsets))
    flare = functional.interpolate(coarse_flare, scale_factor=TAIL_STEP, mode="bilinear")[..., :height, :width]
    gains = torch.stack([pair.log_gains for pair in pairs]).exp()[..., None, None]
    return (near_light + flare) * resize_shading(optics.shading, (height, width)) * gains
