"""A display with known values, and simulated pairs whose inputs are computed without the package's display model."""

from dataclasses import replace

import numpy as np
from scipy import signal

from udcsit_datasets import DisplayModel
from udcsit_datasets.image.lamps import FEATURE_COUNT

from .pairs import generate_scene


def make_psf(radius, streak_fraction=0.06):
    """Return a (2 · radius + 1)² PSF with a peak, a halo and a horizontal streak, which sums to 1."""
    y, x = np.indices((2 * radius + 1, 2 * radius + 1)) - radius
    distance = np.hypot(y, x)
    taper = np.cos(np.pi / 2 * (distance / radius).clip(0, 1)) ** 2
    halo = taper / (distance**2 + 2) ** 1.1
    streak = taper * np.exp(-(y**2) / 2) * (distance > 2)
    psf = (0.7 - streak_fraction) * halo / halo.sum() + streak_fraction * streak / streak.sum()
    psf[radius, radius] += 0.3
    return psf.astype(np.float32)


def make_display(frame_shape=(160, 128), **changes):
    """Return a noiseless display with the PSF `make_psf(80)`, a gain of 1, and lamps that lost 10 times white."""
    psf = make_psf(80)
    core = psf[76:85, 76:85].copy()
    psf[76:85, 76:85] = 0
    display = DisplayModel(
        frame_shape=np.array(frame_shape, np.float32),
        core=np.stack([core] * 3),
        tail=np.stack([psf] * 3),
        tail_step=1,
        veil=np.zeros(3, np.float32),
        curvature=0,
        shading=np.ones((3, 2, 2), np.float32),
        outside_brightness=0,
        clip_levels=np.ones(3, np.float32),
        lamp_coefficients=np.log(10) * np.eye(FEATURE_COUNT, dtype=np.float32)[0],
        lamp_color=np.zeros(3, np.float32),
        lamp_color_exponent=0,
        lamp_spread=0,
        typical_lamp_energy=60,
        exposure_mean=np.zeros(5, np.float32),
        exposure_covariance=np.zeros((5, 5), np.float32),
        auto_exposure=0,
        mean_brightness=0,
        shot_noise=0,
        read_noise=0,
    )
    return replace(display, **changes)


def make_shading(size):
    y, x = np.meshgrid(*(np.linspace(-1, 1, length) for length in size), indexing="ij")
    return 1 - 0.2 * (y + 0.1) ** 2 - 0.1 * x**2


def simulate_known_pair(seed, size, psf):
    """Return 10-bit (gt, lq) with one clipped lamp, seen through `psf` and `make_shading`."""
    rng = np.random.default_rng(seed)
    scene = (generate_scene(seed, size) / 1023) ** 2 * 1.2
    scene *= rng.uniform(0.4, 1, (size[0] // 4, size[1] // 4)).repeat(4, axis=0).repeat(4, axis=1)
    top, left = rng.integers(8, np.subtract(size, 16))
    margin = len(psf) // 2
    surround = np.pad(scene, [(0, 0), (margin, margin), (margin, margin)], "symmetric")
    scene[:, top : top + 6, left : left + 6] = rng.uniform(20, 40)
    surround[:, margin:-margin, margin:-margin] = scene
    lq = rng.uniform(0.6, 0.8) * make_shading(size) * signal.fftconvolve(surround, psf[None], "valid", axes=(1, 2))
    return tuple(np.rint(frame * 1023).clip(0, 1023).astype(np.uint16) for frame in (scene, lq))
