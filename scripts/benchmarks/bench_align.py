"""Compare the default aligner with OpenCV and scikit-image on one core, and measure it under rotation and tilt.

The pairs are the previews enlarged to 2016×1512, with simulated shifts, blur and noise, and their real flare.
"""

import time
from collections import defaultdict

import cv2
import numpy as np
from skimage.registration import phase_cross_correlation

from _bench import FULL_SIZE, load_previews, use_one_core
from trials import CAPTURE_SHAPE, sample_homography, simulate_displaced_capture
from udcsit_builder import align
from udcsit_builder.alignment.crop import warp_gt_to_crop
from udcsit_datasets.image.bayer import UDCSIT_CELL

HANN_WINDOW = cv2.createHanningWindow(CAPTURE_SHAPE[::-1], cv2.CV_32F)
CROP_CORNERS = np.array([[[116, 112], [1395, 112], [116, 1903], [1395, 1903]]], float)
# The baselines receive one float32 plane per frame, which is prepared outside the timed region.
SHIFT_ESTIMATORS = {
    "udcsit": lambda pair, planes: align(*pair).shift,
    "OpenCV": lambda pair, planes: cv2.phaseCorrelate(planes[0].copy(), planes[1].copy(), HANN_WINDOW)[0][::-1],
    "scikit-image": lambda pair, planes: -phase_cross_correlation(*planes)[0],
}


def run_shift_trial(gt, lq, rng):
    """Yield (estimator name, error in px, duration) for one random shift."""
    homography = sample_homography(rng)
    true_shift = homography[1::-1, 2]
    pair = simulate_displaced_capture(gt, lq, homography, rng)
    planes = [frame.mean(axis=0, dtype=np.float32) for frame in pair]
    for name, estimate_shift in SHIFT_ESTIMATORS.items():
        start = time.perf_counter()
        shift = estimate_shift(pair, planes)
        duration = time.perf_counter() - start
        yield name, np.hypot(*(shift - true_shift)), duration


def run_homography_trial(gt, lq, rng):
    """Return the largest corner error in px, and the duration of aligning and warping, for one rotation and tilt."""
    homography = sample_homography(rng, max_rotation=0.5)
    gt, lq = simulate_displaced_capture(gt, lq, homography, rng)
    start = time.perf_counter()
    alignment = align(gt, lq, max_shift=30, thorough=True)
    warp_gt_to_crop(gt, FULL_SIZE, alignment, "homography", UDCSIT_CELL, 1023)
    duration = time.perf_counter() - start
    true_corners = cv2.perspectiveTransform(CROP_CORNERS, homography)
    estimated_corners = cv2.perspectiveTransform(CROP_CORNERS, alignment.homography)
    return np.linalg.norm(true_corners - estimated_corners, axis=-1).max(), duration


def main():
    use_one_core()
    rng = np.random.default_rng(2027)
    shift_results = defaultdict(list)
    homography_results = []
    for _, gt, lq in load_previews():
        for name, error, duration in run_shift_trial(gt, lq, rng):
            shift_results[name].append((error, duration))
        homography_results.append(run_homography_trial(gt, lq, rng))

    udcsit_duration = np.median([duration for _, duration in shift_results["udcsit"]])
    for name, results in shift_results.items():
        errors, durations = np.transpose(results)
        print(
            f"{name:13} {np.median(durations) * 1e3:5.1f} ms ({np.median(durations) / udcsit_duration:.1f}×)  "
            f"within 0.5 px: {(errors <= 0.5).mean():.0%}  "
            f"median {np.median(errors):.2f} px  worst {errors.max():.2f} px"
        )
    corner_errors, durations = np.transpose(homography_results)
    print(
        f"rotation and tilt: worst corner within 0.5 px on {(corner_errors <= 0.5).mean():.0%}, "
        f"median {np.median(corner_errors):.2f} px; {np.median(durations):.2f} s with the warp"
    )


if __name__ == "__main__":
    main()
