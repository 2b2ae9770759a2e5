"""The stages of a calibration: the optics, the core at full resolution, and the prediction of the lamps' energies."""

import math
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from udcsit_datasets.image.display import DisplayModel, measure_brightness
from udcsit_datasets.image.visualization import to_numpy

from .core import extract_windows, refine_core
from .model import TAIL_STEP, LampModel, Optics, OpticsModel, PairState, predict_inputs, update_outside_light
from .noise import Noise
from .operators import BATCH_SIZE, ProgressCallback, Tensor, compute_loss, minimize_loss, torch
from .samples import PairReader, Thumbnails

_MAX_WINDOW_PAIRS = 32
_OUTSIDE_LIGHT_UPDATE_COUNT = 3
_DISPLAY_LEARNING_RATE = 0.03
_LIGHT_LEARNING_RATE = 0.13
_GAIN_LEARNING_RATE = 0.025
_LAMP_MODEL_LEARNING_RATE = 0.08
_PAIR_PENALTY_WEIGHT = 2e-6
_LAMP_MODEL_PENALTY_WEIGHT = 0.28
"""A prior against the sum of the pairs' losses, so it matters less with more pairs."""
_FAINT_LAMP_ENERGY = 0.02
"""Lamps with less than this fraction of a white frame's light cause little flare, and count for less."""
_DEFAULT_LAMP_ENERGY = 20.0
"""The typical energy of a lamp, if the pairs have no clipped lamp."""
_AUTO_EXPOSURE_DAMPING = 0.02
"""A ridge term that keeps the regression at 0 if all pairs have about the same flare."""


class _Gains(NamedTuple):
    """The fields of `DisplayModel` that describe auto exposure, and the (N, 3) log gains without its effect."""

    log_gains: np.ndarray
    auto_exposure: float
    mean_brightness: float


class DisplayFitter:
    """A calibration in progress. Call `fit_display` once, and then `predict_with_fitted_lamps`.

    Args:
        pairs: The thumbnails to fit the display to.
        readers: The readers of the same pairs.
        clip_levels: The (3,) values at which their frames are clipped.
        step_count: The number of steps that fit the optics. The other stages take proportional numbers.
        seed: The seed for the order of the pairs and the choice of windows.
        device: The torch device.
    """

    def __init__(
        self,
        pairs: Sequence[Thumbnails],
        readers: Sequence[PairReader],
        clip_levels: np.ndarray,
        step_count: int,
        seed: int,
        device: torch.device,
    ) -> None:
        self._pairs = [PairState(pair).to(device) for pair in pairs]
        self._readers = readers
        self._clip_levels = clip_levels
        self._rng = np.random.default_rng(seed)
        self._device = device
        self._bin_factor = pairs[0].lamps.bin_factor
        self._optics_model = OpticsModel(pairs[0].lamps.thumbnail_shape).to(device)
        self._lamp_model = LampModel(pairs).to(device)
        self._optics_step_count = step_count
        self._lamp_step_count = math.ceil(step_count / 3)
        self._core_step_count = 4 * step_count if self._bin_factor > 1 else 0

    @property
    def display_step_count(self) -> int:
        """The number of steps that `fit_display` reports."""
        return self._optics_step_count + self._core_step_count + self._lamp_step_count

    def count_lamp_steps(self, pair_count: int) -> int:
        """Return the number of steps that `predict_with_fitted_lamps` reports for `pair_count` pairs."""
        visits_per_pair = min(20, math.ceil(self._optics_step_count / 10))
        return visits_per_pair * math.ceil(pair_count / BATCH_SIZE)

    def fit_display(self, frame_shape: Sequence[int], noise: Noise, advance_progress: ProgressCallback) -> DisplayModel:
        """Run all stages, and return the display for frames of `frame_shape` (height, width)."""
        self._fit_optics(advance_progress)
        with torch.no_grad():
            optics = self._optics_model()
            fitted_energies = [self._lamp_model(pair)[1] for pair in self._pairs]
            shading = to_numpy(optics.shading)
            center_shading = shading[:, shading.shape[1] // 2, shading.shape[2] // 2, None, None]
            gains = _fit_gains(self._pairs, optics, self._lamp_model, center_shading)
        core = self._fit_core(optics, advance_progress) if self._core_step_count else optics.core
        self._fit_lamp_model(optics, advance_progress)

        with torch.no_grad():
            lamp_offsets, lamp_spread = self._compare_lamp_energies(fitted_energies)
            outside_offsets = [pair.log_outside_light.item() for pair in self._pairs]
            exposures = np.column_stack([gains.log_gains, lamp_offsets, outside_offsets])
            return DisplayModel(
                frame_shape=np.array(frame_shape, np.float32),
                core=to_numpy(core),
                tail=to_numpy(optics.tail),
                tail_step=TAIL_STEP * self._bin_factor,
                veil=to_numpy(optics.veil).ravel(),
                curvature=optics.curvature.item(),
                shading=shading / center_shading,
                outside_brightness=optics.outside_brightness.item(),
                clip_levels=self._clip_levels,
                lamp_coefficients=to_numpy(self._lamp_model.coefficients),
                lamp_color=to_numpy(self._lamp_model.log_color),
                lamp_color_exponent=self._lamp_model.color_exponent.item(),
                lamp_spread=lamp_spread,
                typical_lamp_energy=self._compute_typical_energy(fitted_energies),
                exposure_mean=exposures.mean(axis=0),
                exposure_covariance=np.cov(exposures.T, bias=True),
                auto_exposure=gains.auto_exposure,
                mean_brightness=gains.mean_brightness,
                shot_noise=noise.shot,
                read_noise=noise.read,
            )

    def predict_with_fitted_lamps(
        self, thumbnails: Sequence[Thumbnails], advance_progress: ProgressCallback
    ) -> list[np.ndarray]:
        """Fit only the gains and lights of other pairs, and return their (3, h, w) predicted inputs."""
        pairs = [PairState(pair).to(self._device) for pair in thumbnails]
        self._lamp_model.requires_grad_(False)
        optics = self._optics_model()
        update_outside_light(pairs, optics.tail)

        def compute_batch_loss(batch: list[PairState]) -> Tensor:
            return self._compute_pair_loss(optics, batch)

        step_count = self.count_lamp_steps(len(pairs))
        minimize_loss(compute_batch_loss, pairs, _group_pair_parameters(pairs), step_count, self._rng, advance_progress)
        with torch.no_grad():
            return [to_numpy(predict_inputs(optics, self._lamp_model, [pair], use_offsets=True)[0]) for pair in pairs]

    def _compute_pair_loss(self, optics: Optics, batch: list[PairState]) -> Tensor:
        predictions = predict_inputs(optics, self._lamp_model, batch, use_offsets=True)
        compressed_inputs = torch.stack([pair.compressed_lq for pair in batch])
        is_input_clipped = torch.stack([pair.is_input_clipped for pair in batch])
        penalty = torch.stack([pair.compute_penalty() for pair in batch]).sum()
        return compute_loss(predictions, compressed_inputs, is_input_clipped) + _PAIR_PENALTY_WEIGHT * penalty

    def _fit_optics(self, advance_progress: ProgressCallback) -> None:
        """Fit the optics, together with the gains and lights of every pair."""
        step_indices = count()
        update_interval = math.ceil(self._optics_step_count / _OUTSIDE_LIGHT_UPDATE_COUNT)

        def compute_batch_loss(batch: list[PairState]) -> Tensor:
            optics = self._optics_model()
            if next(step_indices) % update_interval == 0:
                update_outside_light(self._pairs, optics.tail)
            return self._compute_pair_loss(optics, batch) + self._optics_model.compute_penalty()

        shared_parameters = [*self._optics_model.parameters(), *self._lamp_model.parameters()]
        groups = [(shared_parameters, _DISPLAY_LEARNING_RATE), *_group_pair_parameters(self._pairs)]
        minimize_loss(compute_batch_loss, self._pairs, groups, self._optics_step_count, self._rng, advance_progress)
        self._optics_model.requires_grad_(False)

    def _fit_core(self, optics: Optics, advance_progress: ProgressCallback) -> Tensor:
        indices = self._rng.permutation(len(self._pairs))[:_MAX_WINDOW_PAIRS].tolist()
        windows = [
            window
            for index in indices
            for window in extract_windows(
                self._readers[index](), self._pairs[index], optics, self._lamp_model, self._clip_levels, self._rng
            )
        ]
        return refine_core(optics.core, self._bin_factor, windows, self._core_step_count, self._rng, advance_progress)

    def _fit_lamp_model(self, optics: Optics, advance_progress: ProgressCallback) -> None:
        """Fit the prediction of the lamps' energies from a GT alone, for the highest mean PSNR of the inputs."""
        clip_levels = torch.from_numpy(self._clip_levels).to(self._device)[:, None, None]
        weights = self._lamp_model.weights
        penalty_weight = _LAMP_MODEL_PENALTY_WEIGHT / len(self._pairs)

        def compute_batch_loss(batch: list[PairState]) -> Tensor:
            predictions = predict_inputs(optics, self._lamp_model, batch, use_offsets=False)
            errors = predictions.clamp(max=clip_levels) - torch.stack([pair.lq for pair in batch])
            log_errors = (errors.square().mean(dim=(1, 2, 3)) + 1e-10).log()
            return log_errors.mean() + penalty_weight * weights[1:].square().sum()

        gains = [pair.log_gains for pair in self._pairs]
        groups = [([weights], _LAMP_MODEL_LEARNING_RATE), (gains, _GAIN_LEARNING_RATE)]
        minimize_loss(compute_batch_loss, self._pairs, groups, self._lamp_step_count, self._rng, advance_progress)

    def _compare_lamp_energies(self, fitted_energies: Sequence[Tensor]) -> tuple[np.ndarray, float]:
        """Return each pair's log ratio of fitted to predicted energy, and the spread of that ratio within a pair."""
        pair_offsets = np.zeros(len(self._pairs))
        squared_deviation = 0.0
        degrees_of_freedom = 0.0
        for index, (pair, energies) in enumerate(zip(self._pairs, fitted_energies, strict=True)):
            if not pair.lamps.lamp_count:
                continue
            # With the unclipped light, a reflection that lost almost nothing does not give an extreme ratio.
            fitted = _sum_by_lamp(pair, 1 + energies)
            predicted = _sum_by_lamp(pair, 1 + self._lamp_model(pair, use_offsets=False)[1])
            pair_offsets[index] = math.log((fitted.sum() + _FAINT_LAMP_ENERGY) / (predicted.sum() + _FAINT_LAMP_ENERGY))
            magnitudes = np.sqrt(fitted * predicted)
            weights = magnitudes / (magnitudes + _FAINT_LAMP_ENERGY)
            fractions = weights / weights.sum()
            log_ratios = np.log(fitted / predicted)
            squared_deviation += weights @ np.square(log_ratios - fractions @ log_ratios)
            degrees_of_freedom += weights.sum() * (1 - fractions @ fractions)
        return pair_offsets, math.sqrt(squared_deviation / (degrees_of_freedom + 1))

    def _compute_typical_energy(self, fitted_energies: Sequence[Tensor]) -> float:
        """Return the median over pairs of the mean energy in the pair's brightest lamp."""
        brightest_energies = []
        for pair, energies in zip(self._pairs, fitted_energies, strict=True):
            totals = _sum_by_lamp(pair, energies)
            if len(totals):
                areas = _sum_by_lamp(pair, torch.ones_like(energies))
                brightest_energies.append((totals / areas)[totals.argmax()])
        return float(np.median(brightest_energies)) if brightest_energies else _DEFAULT_LAMP_ENERGY


def _fit_gains(pairs: Sequence[PairState], optics: Optics, lamp_model: LampModel, center_shading: np.ndarray) -> _Gains:
    """Regress the fitted gains at the frame's center on the brightness that the camera would have metered."""
    gains = np.stack([to_numpy(pair.log_gains.exp())[:, None, None] * center_shading for pair in pairs])
    brightness = np.zeros(len(pairs))
    for index, pair in enumerate(pairs):
        prediction = to_numpy(predict_inputs(optics, lamp_model, [pair], use_offsets=True)[0])
        brightness[index] = measure_brightness(prediction / gains[index], to_numpy(pair.gt))
    log_gains = np.log(gains[..., 0, 0])
    deviations = brightness - brightness.mean()
    slope = -deviations @ log_gains.mean(axis=1) / (deviations @ deviations + _AUTO_EXPOSURE_DAMPING)
    auto_exposure = float(np.clip(slope, 0, 1))
    return _Gains(log_gains + auto_exposure * deviations[:, None], auto_exposure, float(brightness.mean()))


def _group_pair_parameters(pairs: Sequence[PairState]) -> list[tuple[list[Any], float]]:
    lights = [parameter for pair in pairs for parameter in pair.light_parameters]
    return [(lights, _LIGHT_LEARNING_RATE), ([pair.log_gains for pair in pairs], _GAIN_LEARNING_RATE)]


def _sum_by_lamp(pair: PairState, energies: Tensor) -> np.ndarray:
    """Return each lamp's total light for (N,) `energies`, as a fraction of the light of a white frame."""
    lamps = pair.lamps
    light = to_numpy(energies) * lamps.clipped_fractions + 1e-20
    return np.bincount(lamps.lamp_indices, light) / math.prod(lamps.thumbnail_shape)
