"""Simulated captures that can mislead an aligner, with their true shifts, for tests and benchmarks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from udcsit_builder import Alignment
from udcsit_datasets.image.filters import apply_gaussian_blur, resize_plane

type Shape = tuple[int, int]
type Degradation = Callable[[SimulatedCapture, np.ndarray, np.random.Generator], None]
"""A function that modifies a capture in place. Its second argument is a scene from which it may cut an object."""

REAL_PAIR_TOLERANCE = 2.5
"""The tolerance in px. The previews are aligned to about half a pixel, and are enlarged up to five times."""


@dataclass
class SimulatedCapture:
    """One plane of each frame in raw values, before the input is shifted and sensor noise is added."""

    gt: np.ndarray
    lq: np.ndarray
    column_noise_sigma: float = 0.0
    has_enough_detail: bool = True
    """False if the degradation may leave too little detail that is static, sharp and not periodic."""


def generate_drawn_scene(seed: int, shape: Shape) -> np.ndarray:
    """Draw overlapping discs and rectangles of all sizes below an empty sky, to mimic a photograph's statistics."""
    rng = np.random.default_rng(seed)
    scene = np.full(shape, 200, np.uint8)
    radii = max(shape) * 0.004 * rng.pareto(1.1, 500).clip(0.6, 50)
    for radius in np.sort(radii)[::-1].astype(int) + 1:
        x = int(rng.integers(shape[1]))
        y = int(rng.uniform(0.3, 1) * shape[0])
        level = int(rng.integers(20, 230))
        if rng.random() < 0.5:
            cv2.circle(scene, (x, y), int(radius), level, cv2.FILLED, cv2.LINE_AA)
        else:
            cv2.rectangle(scene, (x - radius, y - radius // 2), (x + radius, y + radius // 2), level, cv2.FILLED)
    return apply_gaussian_blur(np.square(scene / np.float32(255)) * 700, 1.0)


def shift_plane(plane: np.ndarray, shift: Sequence[float] | np.ndarray) -> np.ndarray:
    dy, dx = shift
    matrix = np.array([[1, 0, dx], [0, 1, dy]], float)
    return cv2.warpAffine(plane, matrix, plane.shape[::-1], borderMode=cv2.BORDER_REFLECT)


def add_nothing(capture: SimulatedCapture, foreground: np.ndarray, rng: np.random.Generator) -> None:
    """Leave the capture unchanged, so that only the display's blur degrades it."""


def add_moving_center(capture: SimulatedCapture, foreground: np.ndarray, rng: np.random.Generator) -> None:
    """Cover the central quarter with an object that moves by 4 px."""
    _paste_moving_object(capture, foreground, corner=np.array([0.25, 0.25]), side=0.5, distance=4, rng=rng)


def add_moving_object(capture: SimulatedCapture, foreground: np.ndarray, rng: np.random.Generator) -> None:
    """Add an object at a random position, which moves by 2 to 20 px."""
    side = rng.uniform(0.25, 0.55)
    corner = rng.uniform(0, 1 - side, 2)
    distance = rng.uniform(2, 20)
    _paste_moving_object(capture, foreground, corner, side, distance, rng)


def add_column_noise(capture: SimulatedCapture, foreground: np.ndarray, rng: np.random.Generator) -> None:
    """Darken to a mean raw value of 2 to 12, and add column noise of σ = 1 that all planes of both frames share."""
    gain = rng.uniform(2, 12) / capture.gt.mean()
    capture.gt = gain * capture.gt
    capture.lq = gain * capture.lq
    capture.column_noise_sigma = 1.0


def add_blinds(capture: SimulatedCapture, foreground: np.ndarray, rng: np.random.Generator) -> None:
    """Cover at least half of the frame with periodic stripes that are horizontal, vertical or slanted."""
    y, x = np.indices(capture.gt.shape, np.float32)
    angle = rng.choice([0, np.pi / 2]) + rng.choice([0, 0.02, 0.3])
    period = rng.uniform(8, 48)
    stripes = 250 + 200 * np.tanh(3 * np.sin(2 * np.pi * (y * np.cos(angle) + x * np.sin(angle)) / period))
    covered_fraction = rng.choice([0.5, 0.7, 0.9, 1.0])
    height, width = capture.gt.shape
    is_covered = x < covered_fraction * width if rng.random() < 0.5 else y < covered_fraction * height
    capture.gt = np.where(is_covered, stripes, capture.gt).astype(np.float32)
    capture.lq = np.where(is_covered, stripes, capture.lq).astype(np.float32)
    capture.has_enough_detail = bool(covered_fraction <= 0.7)


def add_defocus(capture: SimulatedCapture, foreground: np.ndarray, rng: np.random.Generator) -> None:
    """Blur the input, or both frames, with a disc kernel that may be smoothed by a Gaussian."""
    radius = rng.uniform(0.003, 0.015) * max(capture.gt.shape)
    kernel_size = 2 * int(radius) + 1
    dy, dx = np.indices((kernel_size, kernel_size)) - int(radius)
    disc = (np.hypot(dy, dx) <= radius).astype(np.float32)
    kernel = disc if rng.random() < 0.5 else apply_gaussian_blur(np.pad(disc, int(radius)), radius / 3)
    kernel = kernel / kernel.sum()
    capture.lq = cv2.filter2D(capture.lq, -1, kernel)
    if rng.random() < 0.5:
        capture.gt = cv2.filter2D(capture.gt, -1, kernel)
    capture.has_enough_detail = bool(radius <= 10)


def add_object_on_blurred_background(
    capture: SimulatedCapture, foreground: np.ndarray, rng: np.random.Generator
) -> None:
    """Blur the input's background, and add a sharp object near the centre that moves by 3 to 8 px."""
    capture.lq = apply_gaussian_blur(capture.lq, rng.uniform(0.001, 0.003) * max(capture.gt.shape))
    side = rng.uniform(0.4, 0.55)
    corner = (1 - side) * rng.uniform(0.25, 0.75, 2)
    distance = rng.uniform(3, 8)
    _paste_moving_object(capture, foreground, corner, side, distance, rng)


DEGRADATIONS = (
    add_moving_center,
    add_moving_object,
    add_column_noise,
    add_blinds,
    add_defocus,
    add_object_on_blurred_background,
)


def generate_trial(
    background: np.ndarray, foreground: np.ndarray, degradation: Degradation, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray, bool]:
    """Return (gt, lq, true shift, has enough detail) for two linear (H, W) scenes of the same shape."""
    capture = SimulatedCapture(background, background.copy())
    shift = rng.uniform(-20, 20, 2)
    degradation(capture, foreground, rng)
    blurred_lq = apply_gaussian_blur(capture.lq, rng.uniform(1, 2))
    shifted_lq = shift_plane(0.75 * blurred_lq + 0.05 * capture.gt.mean(), shift)
    column_noise = capture.column_noise_sigma * rng.standard_normal(background.shape[1], np.float32)
    fixed_pattern = 8 + column_noise + rng.standard_normal((2, *background.shape), np.float32)

    def simulate_sensor(light: np.ndarray, gain: float) -> np.ndarray:
        shot_noise = np.sqrt(gain * (light.clip(0) + 4)) * rng.standard_normal(fixed_pattern.shape, np.float32)
        return _quantize_green_planes(light + shot_noise + fixed_pattern)

    gt = simulate_sensor(capture.gt, gain=0.3)
    lq = simulate_sensor(shifted_lq, gain=1.0)
    return gt, lq, shift, capture.has_enough_detail


def compose_real_pairs(
    background: Sequence[np.ndarray],
    foreground: Sequence[np.ndarray],
    shape: Shape,
    rng: np.random.Generator,
    side: float = 0.5,
    position: Sequence[float] = (0.5, 0.5),
    distance: float = 4,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Simulate a moving object by pasting one enlarged real pair over another.

    The inputs keep the display's own blur and flare. They also keep their own misalignment, so the returned shift is
    true only to within `REAL_PAIR_TOLERANCE`.

    Args:
        background: The (gt, lq) planes of the static scene.
        foreground: The (gt, lq) planes of the object.
        shape: The (height, width) of the result.
        rng: The source of the shift, the direction of the object's motion and the noise.
        side: The object's height and width, as a fraction of the frame's.
        position: The object's (y, x), from 0 at the top left of the frame to 1 at the bottom right.
        distance: The object's motion, in px.

    Returns:
        (gt, lq, the background's shift).
    """
    size = (np.array(shape) * side).astype(int)
    top, left = ((shape - size) * position).astype(int)
    region = np.s_[top : top + size[0], left : left + size[1]]
    object_shift = _sample_shift(distance, rng)
    shift = rng.uniform(-20, 20, 2)
    noise_level = rng.uniform(1, 12)

    def render_frame(role_index: int, object_shift: Sequence[float], shift: Sequence[float] | np.ndarray) -> np.ndarray:
        mask, layer = np.zeros((2, *shape), np.float32)
        mask[region] = 1
        layer[region] = resize_plane(foreground[role_index].astype(np.float32), size)
        light = resize_plane(background[role_index].astype(np.float32), shape)
        light = light * (1 - shift_plane(mask, object_shift)) + shift_plane(layer, object_shift)
        greens = shift_plane(light, shift) + noise_level * rng.standard_normal((2, *shape), np.float32)
        return _quantize_green_planes(greens)

    gt = render_frame(0, (0, 0), (0, 0))
    lq = render_frame(1, object_shift, shift)
    return gt, lq, shift


def classify_alignment(alignment: Alignment, true_shift: np.ndarray, tolerance: float = 1) -> str:
    """Classify an alignment by its error.

    Returns:
        "alignment failure", or "right" for an error of at most `tolerance` px. A larger error is
        "wrong with a warning" if there is an alignment warning, and otherwise "wrong without a warning".
    """
    if not alignment.ok:
        return "alignment failure"
    if np.hypot(*(alignment.shift - true_shift)) <= tolerance:
        return "right"
    return "wrong with a warning" if alignment.doubt else "wrong without a warning"


def _sample_shift(distance: float, rng: np.random.Generator) -> tuple[float, float]:
    """Return a (dy, dx) of length `distance` in a random direction."""
    angle = rng.uniform(0, 2 * np.pi)
    return distance * np.sin(angle), distance * np.cos(angle)


def _quantize_green_planes(greens: np.ndarray) -> np.ndarray:
    """Convert two green planes to a 10-bit frame. The aligner reads only the greens, so red and blue repeat them."""
    return np.rint(greens).clip(0, 1023).astype(np.uint16)[[0, 0, 1, 1]]


def _paste_moving_object(
    capture: SimulatedCapture,
    foreground: np.ndarray,
    corner: np.ndarray,
    side: float,
    distance: float,
    rng: np.random.Generator,
) -> None:
    """Paste `foreground`, resized or cropped, into both frames, `distance` px apart.

    `corner`, which is the object's top left (y, x), and `side` are fractions of the frame's size.
    """
    shape = np.array(capture.gt.shape)
    object_shift = _sample_shift(distance, rng)
    top, left = (shape * corner).astype(int)
    height, width = (shape * side).astype(int)
    region = np.s_[top : top + height, left : left + width]
    mask, layer = np.zeros((2, *shape), np.float32)
    mask[region] = 1
    layer[region] = resize_plane(foreground, (height, width)) if rng.random() < 0.5 else foreground[-height:, -width:]
    capture.gt = capture.gt * (1 - mask) + layer
    capture.lq = capture.lq * (1 - shift_plane(mask, object_shift)) + shift_plane(layer, object_shift)
