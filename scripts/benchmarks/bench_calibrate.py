"""Measure `udcsit calibrate`: its fit to held-out real previews, or its recovery of a known display.

    python scripts/benchmarks/bench_calibrate.py previews
    python scripts/benchmarks/bench_calibrate.py known --pairs 100

The pairs of `known` are simulated, at full size, by code that shares nothing with the fitted model.
"""

import argparse
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
from scipy import signal

from _bench import FULL_SIZE, build_preview_fold, load_previews
from udcsit_builder import build, calibrate
from udcsit_builder.calibration.run import CalibrationOptions, run_calibration
from udcsit_builder.calibration.samples import RawPair
from udcsit_builder.simulation.optics import compute_psf, make_default_pattern
from udcsit_datasets import Encoding, load_dataset

FOLD_COUNT = 3
STEP_COUNT = 300
RING_EDGES = (0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
SHOT_NOISE = 2.5e-4
READ_NOISE = 2e-3
PLANE_COLORS = [1, 0, 2, 1]


def measure_previews(directory):
    """Score each preview once, with a display that was fitted to the scenes of the other folds."""
    scores = []
    for fold in range(FOLD_COUNT):
        splits = load_dataset(build_preview_fold(directory, fold, FOLD_COUNT))
        readers = [
            [lambda row=row: RawPair(row["gt"], row["lq"], Encoding.from_row(row)) for row in splits[name]]
            for name in ("train", "validation")
        ]
        start = time.perf_counter()
        _, held_out_pairs = run_calibration(*readers, CalibrationOptions(STEP_COUNT))
        print(f"fold {fold}: {len(readers[0])} pairs fitted in {time.perf_counter() - start:.0f} s", flush=True)
        scores += [pair.psnr for pair in held_out_pairs]
    for name in scores[0]:
        print(f"{name:16} {np.mean([psnr[name] for psnr in scores]):.2f} dB on {len(scores)} held-out inputs")


def make_known_shading(size):
    y, x = np.meshgrid(*(np.linspace(-1, 1, length, dtype=np.float32) for length in size), indexing="ij")
    return 1 / (1 + 0.3 * (y + 0.15) ** 2 + 0.2 * (x + 0.1) ** 2 + 0.05 * x * y)


def draw_scene(preview, size, rng):
    """Enlarge a preview's GT, add sharp edges in all directions, and give its clipped lamps random energies."""
    height, width = size
    scene = np.stack([cv2.resize(plane / np.float32(1023), (width, height)) for plane in preview])
    scene *= np.float32(rng.uniform(0.3, 0.9))
    reflectance = np.ones(size, np.float32)
    for _ in range(600):
        center = rng.uniform(0, (width, height))
        vertices = center + rng.normal(0, max(size) / 80, (3, 2))
        cv2.fillPoly(reflectance, [vertices.astype(np.int32)], rng.uniform(0.3, 1.1))
    scene *= reflectance
    is_lamp = cv2.resize(preview[0].astype(np.float32), (width, height)) > 1020
    lamp_count, labels = cv2.connectedComponents(is_lamp.view(np.uint8))
    energies = (1 + rng.lognormal(2, 0.8, lamp_count)).astype(np.float32)
    return np.where(is_lamp, energies[labels], scene)


def simulate_pair(scene, psf, shading, rng):
    """Return 10-bit (gt, lq). The scene is mirrored outside the frame, without its lamps."""
    margin = psf.shape[-1] // 2
    lq = []
    for plane, color in zip(scene, PLANE_COLORS, strict=True):
        surround = np.pad(plane.clip(0, 1), margin, "symmetric")
        surround[margin:-margin, margin:-margin] = plane
        lq.append(signal.fftconvolve(surround, psf[color], "valid").clip(0))
    frames = []
    for light, noise_scale in ((scene, 0.2), (rng.uniform(0.5, 0.9) * shading * np.stack(lq), 1)):
        shot_noise = SHOT_NOISE * noise_scale**2
        noisy = rng.poisson(light / shot_noise) * shot_noise + rng.normal(0, READ_NOISE * noise_scale, light.shape)
        frames.append(np.rint(noisy * 1023).clip(0, 1023).astype(np.uint16))
    return frames


def write_known_pairs(directory, psf, shading, pair_count):
    previews = load_previews()
    for index in range(pair_count):
        rng = np.random.default_rng(index)
        scene = draw_scene(previews[index % len(previews)][1], shading.shape, rng)
        for role, frame in zip(("GT", "input"), simulate_pair(scene, psf, shading, rng), strict=True):
            (directory / role).mkdir(parents=True, exist_ok=True)
            np.save(directory / role / f"{index + 1}.npy", frame)


def compute_ring_energies(psf, edges):
    """Return the (rings, 3) light of a centered PSF between consecutive `edges`, in px."""
    distances = np.hypot(*(np.indices(psf.shape[1:]) - psf.shape[-1] // 2))
    return np.array([psf[:, (start <= distances) & (distances < stop)].sum(axis=1) for start, stop in pairwise(edges)])


def measure_known_display(directory, pair_count):
    psf = compute_psf(make_default_pattern(), max(FULL_SIZE))
    shading = make_known_shading(FULL_SIZE)
    dataset = directory / "known"
    if not dataset.exists():
        write_known_pairs(directory / "known-source", psf, shading, pair_count)
        build(directory / "known-source", dataset, align="none")
    start = time.perf_counter()
    display = calibrate(dataset, directory / "known.npz").display
    print(f"calibrated in {time.perf_counter() - start:.0f} s; curvature {display.curvature:.2f}, and truly 0")

    expected_energies = compute_ring_energies(psf, RING_EDGES)
    errors = compute_ring_energies(display.psf, RING_EDGES) / expected_energies - 1
    for (start, stop), expected, ring_errors in zip(pairwise(RING_EDGES), expected_energies, errors, strict=True):
        formatted_errors = ", ".join(f"{error:+.1%}" for error in ring_errors)
        print(f"ring {start:3} to {stop:3} px has {expected[1]:5.1%} of the light; R, G, B errors {formatted_errors}")
    ratios = display.render_shading(*FULL_SIZE) / shading
    shading_errors = np.abs(ratios / ratios.mean(axis=(1, 2), keepdims=True) - 1)
    print(f"shading error: mean {shading_errors.mean():.2%}, maximum {shading_errors.max():.2%}")
    print(
        f"shot noise {display.shot_noise / SHOT_NOISE - 1:+.1%}, read noise {display.read_noise / READ_NOISE - 1:+.1%}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", choices=("previews", "known"))
    parser.add_argument("--pairs", type=int, default=100, help="the number of simulated pairs")
    parser.add_argument("--directory", type=Path, help="where to keep the datasets; by default, a temporary directory")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = args.directory or Path(temporary_directory)
        if args.data == "previews":
            measure_previews(directory)
        else:
            measure_known_display(directory, args.pairs)


if __name__ == "__main__":
    main()
