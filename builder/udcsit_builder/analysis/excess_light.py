"""The light in an input that its GT does not explain, in which the flare types are detected.

Intensities are from 0 to 1, and lengths are in px of a frame whose longer side is `ANALYSIS_LENGTH`.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from udcsit_datasets.image.filters import apply_gaussian_blur, compute_local_mean

from .planes import compute_quantile, dilate_mask
from .shading import Shading

_BLUR_SIGMAS = (1.0, 3.0)
"""The display's fine blur is modeled as a weighted sum of the GT and these Gaussian blurs of it."""
_MIN_TEXTURE_AMPLITUDE = 2e-3
"""Detail of lower amplitude is treated as noise."""
_MIN_NOISE = 1e-3
_EDGE_ERROR = 0.1
"""The model's error, relative to the strength of the GT's edges."""
_GAIN_ERROR = 0.015
"""The model's error, relative to the input."""


@dataclass(frozen=True)
class ExcessLight:
    """The light in the input that the GT does not explain. All arrays are (H, W)."""

    scene: np.ndarray
    """The shaded and hazy GT."""
    light: np.ndarray
    """The input minus the blurred `scene`."""
    detail: np.ndarray
    """The high-pass component of `light`, minus the part that is locally correlated with the GT's detail."""
    tolerance: np.ndarray
    """The amplitude of `detail` that noise, a slight misalignment and model error can cause."""
    is_valid: np.ndarray
    """True where neither frame is saturated."""

    def crop(self, window: tuple[slice, slice]) -> Self:
        """Return views of the rows and columns in `window`."""
        return type(self)(**{name: plane[window] for name, plane in vars(self).items()})


def estimate_excess_light(
    gt_gray: np.ndarray, lq_gray: np.ndarray, is_saturated: np.ndarray, shading: Shading
) -> ExcessLight:
    """Fit the display's fine blur to two (H, W) planes with a known `shading`, and return the residual."""
    is_valid = ~dilate_mask(is_saturated, 1)
    narrow_difference, wide_difference = (apply_gaussian_blur(gt_gray, sigma) - gt_gray for sigma in _BLUR_SIGMAS)
    scene = shading.gain * (gt_gray + shading.haze)
    light = lq_gray - scene
    components = [shading.gain * narrow_difference, shading.gain * wide_difference]
    for weight, component in zip(_fit_blur_weights(components, light, is_valid), components, strict=True):
        light -= weight * component

    detail = light - apply_gaussian_blur(light, _BLUR_SIGMAS[1])
    # The blur varies across the frame, so the GT's detail is also regressed out locally.
    gt_variance = compute_local_mean(np.square(wide_difference), 9) + _MIN_TEXTURE_AMPLITUDE**2
    local_weight = compute_local_mean(wide_difference * detail, 9) / gt_variance
    detail -= local_weight.clip(-0.5, 0.5) * wide_difference

    edge_strength = np.abs(narrow_difference) + np.abs(wide_difference) / 2
    model_error = apply_gaussian_blur(_EDGE_ERROR * edge_strength + _GAIN_ERROR * lq_gray, 1.0)
    noise = max(_MIN_NOISE, compute_quantile(np.abs(detail[::3, ::3]), 0.5))
    return ExcessLight(scene, light, detail * is_valid, noise + model_error, is_valid)


def _fit_blur_weights(components: list[np.ndarray], light: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
    """Fit `light` robustly as a weighted sum of N (H, W) `components`, and return the (N,) weights.

    The fit uses finite differences over 4 px, which contain little of the flare.
    """
    # No difference may reach the blur of a saturated pixel, which would absorb that light source's flare.
    is_usable = ~dilate_mask(~is_valid, 11)[::4, ::4]
    samples = np.stack([plane[::4, ::4] for plane in (*components, light)])
    origins = samples[:, :-1, :-1]
    differences = np.stack([samples[:, 1:, :-1] - origins, samples[:, :-1, 1:] - origins], axis=1)
    differences = (differences * is_usable[:-1, :-1]).reshape(len(samples), -1).astype(np.float64)
    design = differences[:-1]
    target = differences[-1]

    penalties = 1e-4 * np.eye(len(components))
    weights = np.zeros(len(components))
    for _ in range(3):
        normalized_residuals = (target - weights @ design) / (2 * _MIN_TEXTURE_AMPLITUDE)
        weighted_design = design / (1 + np.square(normalized_residuals))
        weights = np.linalg.solve(weighted_design @ design.T + penalties, weighted_design @ target)
    return weights.astype(np.float32)
