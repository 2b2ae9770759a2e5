"""The percentage of correct keypoints (PCK), from matchers that are independent of the aligner."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from scipy.spatial import KDTree

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.image.filters import apply_gaussian_blur, bin_pixels, compute_bin_factor, compute_local_mean

PCK_ALPHAS = (0.002, 0.01, 0.03, 0.10)
"""The PCK thresholds, as fractions of `PCK_REFERENCE_LENGTH`."""
PCK_REFERENCE_LENGTH = 1024
"""The value, in px, that the paper uses for max(H, W) in every dataset."""

_MAX_SIFT_LENGTH = 512
_LOWE_RATIO = 0.75
# A match is an inlier if this many of its nearest neighbors have the same displacement, to within this distance.
_NEIGHBOR_COUNT = 6
_MIN_CONSISTENT_NEIGHBORS = 3
_MAX_DISPLACEMENT_DIFFERENCE = 8

type Matcher = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""A function from two (H, W) grayscale images in 0..1 to the (N, 2) matched points (x, y) in each, in px."""


def compute_pck(distances: np.ndarray) -> dict[float, float]:
    """Compute, for each of `PCK_ALPHAS`, the percentage of the (N,) `distances`, in px, below its threshold."""
    return {alpha: 100 * float((distances < alpha * PCK_REFERENCE_LENGTH).mean()) for alpha in PCK_ALPHAS}


def match_sift_keypoints(gt: np.ndarray, lq: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Match SIFT keypoints of two (H, W) images in 0..1, and return the (N, 2) points (x, y) in each.

    The displacement is not limited. A match is rejected as an outlier unless its neighbors have a similar one.
    """
    bin_factor = compute_bin_factor(gt.shape, _MAX_SIFT_LENGTH)
    matches = _match_descriptors(bin_pixels(gt, bin_factor), bin_pixels(lq, bin_factor))
    matches = _remove_outliers(matches)
    if not len(matches):
        return np.empty((0, 2)), np.empty((0, 2))
    # SIFT is accurate only to half a pixel of the binned image, so each match is refined at full resolution.
    full_resolution_matches = bin_factor * (matches + 0.5) - 0.5
    gt_points = full_resolution_matches[:, :2].astype(np.float32)
    initial_lq_points = full_resolution_matches[:, 2:].astype(np.float32)
    lq_points, status, _ = cv2.calcOpticalFlowPyrLK(
        _normalize_illumination(gt),
        _normalize_illumination(lq),
        gt_points,
        initial_lq_points,
        maxLevel=0,
        flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
    )
    is_tracked = status[:, 0] == 1
    return gt_points[is_tracked], lq_points[is_tracked]


def _match_descriptors(gt: np.ndarray, lq: np.ndarray) -> np.ndarray:
    """Return the distinct SIFT matches that pass Lowe's ratio test, as (N, 4) rows of (GT x, GT y, lq x, lq y)."""
    sift = cv2.SIFT_create(nfeatures=1500, contrastThreshold=0.03)
    gt_keypoints, gt_descriptors = sift.detectAndCompute(_normalize_illumination(gt), None)
    lq_keypoints, lq_descriptors = sift.detectAndCompute(_normalize_illumination(lq), None)
    if min(len(gt_keypoints), len(lq_keypoints)) < 2:
        return np.empty((0, 4))
    matches = {
        gt_keypoints[best.queryIdx].pt + lq_keypoints[best.trainIdx].pt
        for best, second_best in cv2.BFMatcher().knnMatch(gt_descriptors, lq_descriptors, k=2)
        if best.distance < _LOWE_RATIO * second_best.distance
    }
    return np.array(sorted(matches)).reshape(-1, 4)


def _remove_outliers(matches: np.ndarray) -> np.ndarray:
    """Return the rows of (N, 4) `matches` whose displacement is consistent with that of their neighbors in the GT."""
    if len(matches) <= _NEIGHBOR_COUNT:
        return np.empty((0, 4))
    gt_points, lq_points = np.hsplit(matches, 2)
    displacements = lq_points - gt_points
    _, nearest_indices = KDTree(gt_points).query(gt_points, k=_NEIGHBOR_COUNT + 1)
    neighbor_indices = nearest_indices[:, 1:]  # the nearest point is the query itself
    differences = np.linalg.norm(displacements[neighbor_indices] - displacements[:, None], axis=-1)
    consistent_counts = (differences < _MAX_DISPLACEMENT_DIFFERENCE).sum(axis=1)
    return matches[consistent_counts >= _MIN_CONSISTENT_NEIGHBORS]


def _normalize_illumination(image: np.ndarray) -> np.ndarray:
    """Convert an (H, W) image to uint8 with uniform local contrast, which compensates for haze.

    A median filter first removes hot pixels, which would match themselves at zero shift.
    """
    denoised = cv2.medianBlur(image, 3)
    detail = denoised - apply_gaussian_blur(denoised, 6)
    amplitude = compute_local_mean(np.abs(detail), 27)
    normalized = 128 + 64 * detail / (amplitude + amplitude.mean() + 1e-4)
    return normalized.clip(0, 255).astype(np.uint8)


def load_loftr_matcher() -> Matcher:
    """Load LoFTR, the matcher that the paper used.

    Raises:
        UdcsitError: If kornia is not installed, or the pretrained weights cannot be loaded.
    """
    try:
        import kornia
        import torch
    except ModuleNotFoundError:
        raise UdcsitError("--matcher loftr requires kornia; install udcsit-datasets[loftr]") from None
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        model = kornia.feature.LoFTR(pretrained="outdoor").eval().to(device)
    except (OSError, RuntimeError) as error:
        raise UdcsitError(f"cannot load the weights for --matcher loftr ({error}); use --matcher sift") from None

    def match_loftr(gt: np.ndarray, lq: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        height, width = (length // 8 * 8 for length in gt.shape)
        gt_batch, lq_batch = (torch.from_numpy(image[None, None, :height, :width]).to(device) for image in (gt, lq))
        with torch.inference_mode():
            output: dict[str, Any] = model({"image0": gt_batch, "image1": lq_batch})
        return output["keypoints0"].cpu().numpy(), output["keypoints1"].cpu().numpy()

    return match_loftr
