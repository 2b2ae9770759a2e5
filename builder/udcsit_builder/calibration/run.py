"""A whole calibration: reading the sample, fitting the display, and scoring it on held-out pairs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import optimize

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.format.encoding import DISPLAY_GAMMA, reinhard
from udcsit_datasets.image.bayer import convert_planes_to_rgb
from udcsit_datasets.image.display import DisplayModel
from udcsit_datasets.image.lamps import bin_channels
from udcsit_datasets.io.progress import iterate_with_progress, track_progress

from ..concurrency import map_on_threads, raise_allocator_thresholds
from ..simulation.display import Display
from .fitting import DisplayFitter
from .noise import Noise, estimate_noise, measure_blocks
from .operators import torch
from .samples import PairReader, RawPair, Thumbnails, create_thumbnails, find_clip_levels, measure_color_maxima

_MAX_READER_THREADS = 4
_COLOR_WEIGHTS = (0.25, 0.5, 0.25)
"""The fraction of a Bayer frame's values that each color has."""
_MAX_LOG_GAIN = 5


class HeldOutPair(NamedTuple):
    """A pair that the display was not fitted to.

    Attributes:
        thumbnails: Its frames.
        predictions: By method, a (3, h, w) prediction of its input, with the best gain for each color.
        psnr: By method, the PSNR of that prediction in dB.
    """

    thumbnails: Thumbnails
    predictions: dict[str, np.ndarray]
    psnr: dict[str, float]


@dataclass(frozen=True)
class CalibrationOptions:
    """The arguments of `calibrate` that do not select pairs."""

    steps: int
    seed: int = 0
    device: str | None = None
    progress: bool = False


def run_calibration(
    training_readers: Sequence[PairReader], held_out_readers: Sequence[PairReader], options: CalibrationOptions
) -> tuple[DisplayModel, list[HeldOutPair]]:
    """Fit a display to the training pairs, and score it on the held-out ones. All frames have the same shape."""
    device = _resolve_device(options.device)
    raise_allocator_thresholds()

    def map_pairs[Result](
        function: Callable[[RawPair], Result], readers: Sequence[PairReader], description: str
    ) -> list[Result]:
        results = map_on_threads(lambda read_pair: function(read_pair()), readers, _MAX_READER_THREADS)
        return list(iterate_with_progress(results, description, len(readers), options.progress, transient=True))

    first_pair = training_readers[0]()
    measurements = map_pairs(_measure_pair, training_readers, "Measuring noise")
    clip_levels = find_clip_levels((maxima for maxima, _ in measurements), first_pair.get_white_levels())
    noise = estimate_noise(blocks for _, blocks in measurements) or Noise(0, 0)
    thumbnails = map_pairs(lambda pair: create_thumbnails(pair, clip_levels), training_readers, "Finding lamps")
    held_out = map_pairs(lambda pair: create_thumbnails(pair, clip_levels), held_out_readers, "Finding lamps")

    fitter = DisplayFitter(thumbnails, training_readers, clip_levels, options.steps, options.seed, device)
    total_steps = fitter.display_step_count + fitter.count_lamp_steps(len(held_out))
    with track_progress("Fitting", total_steps, options.progress) as advance_progress, torch.enable_grad():
        display = fitter.fit_display(first_pair.gt.shape[1:], noise, advance_progress)
        fitted_predictions = fitter.predict_with_fitted_lamps(held_out, advance_progress)
    display = replace(display, gamma=DISPLAY_GAMMA / first_pair.encoding.gamma, is_tone_mapped=first_pair.is_hdr)

    bin_factor = thumbnails[0].lamps.bin_factor
    simulated_inputs = map_pairs(lambda pair: _simulate_inputs(pair, display, bin_factor), held_out_readers, "Scoring")
    results = []
    for pair, inputs, fitted_prediction in zip(held_out, simulated_inputs, fitted_predictions, strict=True):
        predictions = {"gt": pair.gt, **inputs, "fitted_lamps": fitted_prediction}
        results.append(_score_predictions(pair, predictions, clip_levels, first_pair.is_hdr))
    return display, results


def _resolve_device(name: str | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).cpu().to(name).device
    except (RuntimeError, AssertionError) as error:
        raise UdcsitError(f"device={name!r} cannot be used; pass 'cpu', or omit it") from error


def _measure_pair(pair: RawPair) -> tuple[np.ndarray, np.ndarray]:
    return measure_color_maxima(pair), measure_blocks(pair)


def _simulate_inputs(pair: RawPair, display: DisplayModel, bin_factor: int) -> dict[str, np.ndarray]:
    """Return the binned, noiseless inputs that the default display and `display` give for a pair's GT."""
    gt = pair.encoding.to_linear(pair.gt)
    default_display = Display(shot_noise=0, read_noise=0)
    inputs = {
        "default_display": default_display.simulate_input(gt, pair.encoding, np.random.default_rng(0)),
        "calibrated": display.simulate_input(gt, is_clipped=not pair.is_hdr),
    }
    return {name: bin_channels(convert_planes_to_rgb(light), bin_factor) for name, light in inputs.items()}


def _score_predictions(
    pair: Thumbnails, predictions: dict[str, np.ndarray], clip_levels: np.ndarray, is_hdr: bool
) -> HeldOutPair:
    """Give each prediction the gain for each color that has the least error after clipping, and compute its PSNR."""
    scaled_predictions = {}
    psnr = {}
    for name, prediction in predictions.items():
        fits = [_fit_gain(*planes, is_hdr) for planes in zip(prediction, pair.lq, clip_levels, strict=True)]
        scaled_predictions[name] = np.stack([plane for plane, _ in fits])
        mean_error = np.dot([error for _, error in fits], _COLOR_WEIGHTS)
        psnr[name] = float(-10 * np.log10(mean_error + 1e-10))
    return HeldOutPair(pair, scaled_predictions, psnr)


def _fit_gain(prediction: np.ndarray, lq: np.ndarray, clip_level: float, is_hdr: bool) -> tuple[np.ndarray, float]:
    """Return an (h, w) `prediction` with the best gain, and its mean squared error. HDR planes are tone-mapped."""

    def apply_gain(log_gain: float) -> np.ndarray:
        return (prediction * np.float32(np.exp(log_gain))).clip(0, clip_level)

    def compute_error(log_gain: float) -> float:
        errors = reinhard(apply_gain(log_gain)) - reinhard(lq) if is_hdr else apply_gain(log_gain) - lq
        return float(np.square(errors).mean())

    result = optimize.minimize_scalar(compute_error, bounds=(-_MAX_LOG_GAIN, _MAX_LOG_GAIN), options={"xatol": 1e-3})
    return apply_gain(result.x), result.fun
