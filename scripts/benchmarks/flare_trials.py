"""Simulated pairs with known flare layers, and scores of the flare maps against them, for tests and benchmarks."""

from collections.abc import Callable, Iterable, Iterator
from itertools import compress, product

import cv2
import numpy as np
from numpy.typing import ArrayLike
from scipy.signal import fftconvolve
from scipy.stats import mannwhitneyu

from udcsit_builder.analysis.flare_maps import analyze_flare, make_thumbnail
from udcsit_builder.simulation.display import Display
from udcsit_datasets.format.encoding import Encoding
from udcsit_datasets.format.schema import compute_map_shape
from udcsit_datasets.image.display import add_sensor_noise
from udcsit_datasets.image.filters import apply_gaussian_blur, resize_plane
from udcsit_datasets.labels import FLARES

type FlareTrial = tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]
"""(gt, lq, the (H, W) layer of each flare type that was added)."""
type LayeredLight = tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]
"""A `FlareTrial` in linear light, before shading and quantization."""
type LayerFunction = Callable[[np.ndarray, tuple[str, ...], np.random.Generator], LayeredLight]

SHADING_FAMILIES = ("cosine", "cone", "plateau", "ramp", "grid")
"""The shading fit was tuned on none of these. The detectors were tuned on layers with these and other seeds."""
ENCODING = Encoding.create_default(4)
VISIBILITY_THRESHOLD = 0.005
"""A layer is visible where it adds more than this fraction of the white level."""


def compute_pair_maps(gt: np.ndarray, lq: np.ndarray) -> dict[str, np.ndarray]:
    """Return the flare maps of a pair of 10-bit (4, H, W) frames, by column name."""
    map_shape = compute_map_shape(*gt.shape[1:])
    return analyze_flare(make_thumbnail(gt, ENCODING), make_thumbnail(lq, ENCODING), map_shape).maps


def add_lamp(gt: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the normalized frame with a random elliptical light source of five times the white level."""
    light = gt / np.float32(1023)
    _, height, width = gt.shape
    center = (rng.uniform(0.15, 0.85, 2) * (width, height)).astype(int)
    semi_axes = np.ceil(rng.uniform(0.008, 0.025, 2) * max(height, width)).astype(int)
    for plane in light:
        cv2.ellipse(plane, tuple(center.tolist()), tuple(semi_axes.tolist()), 0, 0, 360, 5, cv2.FILLED)
    return light


def add_simulator_layers(scene: np.ndarray, flare_types: tuple[str, ...], rng: np.random.Generator) -> LayeredLight:
    """Add a lamp to the 10-bit (4, H, W) `scene`, and degrade it with the simulator's layers of `flare_types`."""
    light = add_lamp(scene, rng)
    return light, *Display(flares=flare_types).degrade_light_with_layers(light, ENCODING, rng)


def add_convolved_layers(scene: np.ndarray, flare_types: tuple[str, ...], rng: np.random.Generator) -> LayeredLight:
    """Add a bulb or a tube to the 10-bit (4, H, W) `scene`, and convolve it with a kernel for each of `flare_types`.

    These shapes share no code with the simulator's, and depend on the shape of the lamp.
    """
    light = scene / np.float32(1023)
    _, height, width = scene.shape
    length = max(height, width)
    start = rng.uniform(0.15, 0.85, 2) * (width, height)
    stop = start + rng.choice([0, 0, 0.08]) * length * rng.uniform(-1, 1, 2)
    thickness = round(rng.uniform(0.012, 0.025) * length)
    lamp = cv2.line(np.zeros((height, width), np.float32), start.astype(int), stop.astype(int), 1, thickness)
    light = np.maximum(light, 2 * lamp)

    offsets = np.arange(-length // 2, length // 2 + 1) / length
    layers = {}
    for flare_type in flare_types:
        layer = fftconvolve(lamp, _KERNEL_FUNCTIONS[flare_type](offsets[:, None], offsets, rng), mode="same")
        peak = rng.uniform(0.1, 0.35) if flare_type == "streak" else rng.uniform(0.25, 0.6)
        layers[flare_type] = (peak * layer / layer[lamp == 0].max()).astype(np.float32)
    blurs = [np.stack([apply_gaussian_blur(plane, sigma * length) for plane in light]) for sigma in (0.002, 0.02)]
    degraded_light = 0.8 * blurs[0] + 0.15 * blurs[1] + 0.05 * light.mean() + sum(layers.values())
    return (
        light,
        add_sensor_noise(rng.uniform(0.6, 0.95) * degraded_light, Display.shot_noise, Display.read_noise, rng),
        layers,
    )


def _make_glare_kernel(y: np.ndarray, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return an elliptical power law at the offsets `y` and `x`, which are fractions of the frame's longer side."""
    radii = rng.uniform(0.04, 0.09, 2)
    return (1 + np.hypot(y / radii[0], x / radii[1]) ** 2) ** -rng.uniform(1.5, 2)


def _make_shimmer_kernel(y: np.ndarray, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return short rays of irregular lengths, modulated by rings."""
    radius = np.hypot(y, x)
    sector_count = 2 * rng.integers(7, 14)
    sector_lengths = rng.uniform(0.06, 0.1, sector_count)
    position = (np.arctan2(y, x) / (2 * np.pi) + rng.random()) % 1 * sector_count
    rays = np.exp(-np.square((position % 1 - 0.5) / 0.12)) * (radius < sector_lengths[position.astype(int)])
    return rays * (1 + 0.6 * np.cos(2 * np.pi * radius / rng.uniform(0.025, 0.04)))


def _make_streak_kernel(y: np.ndarray, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return one or two bent lines whose brightness oscillates along their length."""
    kernel = np.zeros(np.broadcast_shapes(y.shape, x.shape))
    for angle in rng.uniform(0, np.pi) + np.array([0, np.pi / 2])[: rng.integers(1, 3)]:
        along = x * np.cos(angle) + y * np.sin(angle)
        across = y * np.cos(angle) - x * np.sin(angle) - rng.uniform(-0.15, 0.15) * along**2
        falloff = (1 - np.abs(along) / rng.uniform(0.3, 0.5)).clip(0)
        oscillation = 1 + 0.3 * np.cos(2 * np.pi * along / rng.uniform(0.04, 0.1))
        kernel += falloff * oscillation * np.exp(-np.abs(across) / 0.002)
    return kernel


_KERNEL_FUNCTIONS = {"glare": _make_glare_kernel, "shimmer": _make_shimmer_kernel, "streak": _make_streak_kernel}


def make_shading(shape: tuple[int, ...], family: str, rng: np.random.Generator) -> np.ndarray:
    """Return a random (H, W) gain of one of `SHADING_FAMILIES`, which falls from 1 to between 0.45 and 0.65."""
    y = np.linspace(-1, 1, shape[0])[:, None] - rng.uniform(-0.3, 0.3)
    x = np.linspace(-1, 1, shape[1]) - rng.uniform(-0.3, 0.3)
    radius = np.hypot(y, x * shape[1] / shape[0])
    match family:
        case "cosine":
            surface = np.cos(np.arctan(0.7 * radius)) ** 4
        case "cone":
            surface = -radius
        case "plateau":
            surface = 1 / (1 + (radius / 0.8) ** 6)
        case "ramp":
            surface = rng.normal() * y + rng.normal() * x
        case "grid":
            irregularity = cv2.resize(rng.normal(0, 0.06, (7, 5)), shape[::-1], interpolation=cv2.INTER_LINEAR)
            surface = irregularity - radius**2
        case _:
            raise ValueError(f"family={family!r} is not one of {SHADING_FAMILIES}")
    return np.interp(surface, (surface.min(), surface.max()), (rng.uniform(0.45, 0.65), 1)).astype(np.float32)


def generate_layer_combinations(
    scenes: Iterable[np.ndarray], seed: int, add_layers: LayerFunction = add_simulator_layers
) -> Iterator[FlareTrial]:
    """Yield a trial for each scene and each of the eight subsets of flare types, with random shapes and shading."""
    selectors = product((False, True), repeat=len(FLARES))
    for index, (scene, selector) in enumerate(product(scenes, selectors)):
        rng = np.random.default_rng([seed, index])
        light, degraded_light, layers = add_layers(scene, tuple(compress(FLARES, selector)), rng)
        shading = make_shading(scene.shape[1:], rng.choice(SHADING_FAMILIES), rng)
        gt = ENCODING.from_linear(light, np.dtype(np.uint16))
        lq = ENCODING.from_linear(shading * degraded_light, np.dtype(np.uint16))
        yield gt, lq, layers


def compute_auc(scores: ArrayLike, labels: ArrayLike) -> float:
    """Return the area under the ROC curve of `scores` as a predictor of the boolean `labels`."""
    is_positive = np.asarray(labels, bool)
    positive_scores = np.asarray(scores)[is_positive]
    negative_scores = np.asarray(scores)[~is_positive]
    return mannwhitneyu(positive_scores, negative_scores).statistic / len(positive_scores) / len(negative_scores)


def score_maps(trials: Iterable[FlareTrial]) -> dict[str, tuple[float, float]]:
    """Return, by flare type, the AUC of its map's mass, and the fraction of the total mass that is on its layer."""
    measurements: dict[str, list] = {flare_type: [] for flare_type in FLARES}
    for gt, lq, layers in trials:
        maps = compute_pair_maps(gt, lq)
        for flare_type in FLARES:
            flare_map = maps[f"{flare_type}_map"].astype(float)
            mass_on_layer = 0.0
            if flare_type in layers:
                is_visible = layers[flare_type] > VISIBILITY_THRESHOLD
                layer_mask = resize_plane(is_visible.astype(np.float32), flare_map.shape) > 0
                mass_on_layer = (flare_map * layer_mask).sum()
            measurements[flare_type].append((flare_map.sum(), flare_type in layers, mass_on_layer))

    scores = {}
    for flare_type, rows in measurements.items():
        masses, has_layer, masses_on_layer = np.transpose(rows)
        scores[flare_type] = (compute_auc(masses, has_layer), masses_on_layer.sum() / masses.sum())
    return scores
