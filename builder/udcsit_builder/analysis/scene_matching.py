"""Detection of images that show the same scene, from their content alone.

Each image's keypoints vote for the images that have similar descriptors. A homography is then fitted to each of the
few best candidates, and is accepted only if the images' detail correlates under it. Locations that are merely similar,
such as two floors of a building, can pass the homography fit but fail the correlation test.
"""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from threadpoolctl import threadpool_limits

from udcsit_datasets.image.filters import (
    apply_gaussian_blur,
    compute_local_mean,
    disable_opencv_threading,
    resize_plane,
)
from udcsit_datasets.io.progress import iterate_with_progress

from ..concurrency import map_on_threads

_MAX_IMAGE_LENGTH = 448
_MAX_KEYPOINTS = 500
_DESCRIPTOR_NORM = 512
"""The L2 norm of a descriptor that is quantized to uint8. At this norm, its elements rarely exceed 255."""
_SQUARED_LOWE_RATIO = 0.64

_MAX_VOTING_KEYPOINTS = 250
_MAX_PCA_IMAGES = 100
_PCA_DIMENSIONS = 32
_VOTES_PER_KEYPOINT = 4
_CANDIDATES_PER_IMAGE = 8
_FLANN_INDEX_KDTREE = 1

_MIN_INLIERS = 12
_MIN_OVERLAP_FRACTION = 0.1
"""The fraction of each image that must overlap the other."""
_MIN_CORRELATION = 0.3
_MIN_INLIER_CORRELATION_PRODUCT = 10
"""Few inliers require a high correlation. Many inliers allow a low one, such as parallax causes."""

type IndexPair = tuple[int, int]
"""The indices of two images, in ascending order."""


@dataclass(frozen=True)
class _ImageFeatures:
    """An image and its N keypoints, in descending order of response."""

    jpeg: bytes
    points: np.ndarray
    """(N, 2): the keypoints' (x, y), in px of the downsampled image."""
    descriptors: np.ndarray
    """(N, 128): the RootSIFT descriptors, as uint8."""


@disable_opencv_threading()
@threadpool_limits.wrap(1, "blas")
def find_overlapping_images(jpegs: Sequence[bytes], progress: bool = False) -> list[IndexPair]:
    """Return the sorted index pairs of the JPEG images that overlap. A duplicate is paired with its first copy."""
    unique_jpegs = sorted(set(jpegs))  # sorting makes the result independent of the input order
    features = list(
        iterate_with_progress(
            map_on_threads(_extract_features, unique_jpegs), "Finding keypoints", len(unique_jpegs), progress
        )
    )
    candidate_pairs = _find_candidate_pairs(features, progress)
    results = map_on_threads(lambda pair: _is_overlapping(features[pair[0]], features[pair[1]]), candidate_pairs)
    overlap_flags = list(iterate_with_progress(results, "Comparing", len(candidate_pairs), progress))

    pairs = []
    first_indices: dict[bytes, int] = {}
    for index, jpeg in enumerate(jpegs):
        first_index = first_indices.setdefault(jpeg, index)
        if first_index != index:
            pairs.append((first_index, index))
    for (first, second), is_overlapping in zip(candidate_pairs, overlap_flags, strict=True):
        if is_overlapping:
            pairs.append(_sort_pair(first_indices[unique_jpegs[first]], first_indices[unique_jpegs[second]]))
    return sorted(pairs)


def label_connected_scenes(index_pairs: Sequence[tuple[int, int]], image_count: int) -> np.ndarray:
    """Return the (image_count,) index of each image's connected component, in the graph with edges `index_pairs`."""
    rows, columns = np.array(index_pairs, int).reshape(-1, 2).T
    graph = sparse.coo_array((np.ones(len(index_pairs)), (rows, columns)), (image_count, image_count))
    _, component_indices = connected_components(graph, directed=False)
    return component_indices


def _sort_pair(first: int, second: int) -> IndexPair:
    return min(first, second), max(first, second)


def _decode_grayscale(jpeg: bytes) -> np.ndarray:
    """Decode a JPEG image as (H, W) uint8, downsampled to at most `_MAX_IMAGE_LENGTH` px."""
    image = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_GRAYSCALE)
    scale = min(1, _MAX_IMAGE_LENGTH / max(image.shape))
    return resize_plane(image, tuple(max(1, round(scale * length)) for length in image.shape))


def _extract_features(jpeg: bytes) -> _ImageFeatures:
    """Detect an image's keypoints. An image with fewer than `_MIN_INLIERS` cannot be matched, and gets none."""
    equalized = cv2.createCLAHE(3, (4, 4)).apply(_decode_grayscale(jpeg))
    sift = cv2.SIFT_create(_MAX_KEYPOINTS, contrastThreshold=0.02)
    keypoints, descriptors = sift.detectAndCompute(equalized, None)
    if len(keypoints) < _MIN_INLIERS:
        return _ImageFeatures(jpeg, np.empty((0, 2), np.float32), np.empty((0, 128), np.uint8))
    order = np.argsort([-keypoint.response for keypoint in keypoints])[:_MAX_KEYPOINTS]
    l1_norms = descriptors.sum(axis=1, keepdims=True).clip(1)
    root_descriptors = np.sqrt(descriptors / l1_norms)
    quantized = np.rint(_DESCRIPTOR_NORM * root_descriptors[order]).clip(0, 255).astype(np.uint8)
    return _ImageFeatures(jpeg, cv2.KeyPoint_convert(keypoints)[order], quantized)


def _find_candidate_pairs(features: Sequence[_ImageFeatures], progress: bool) -> list[IndexPair]:
    """Pair each image with those that its keypoints vote for most.

    A forest of k-d trees finds each descriptor's neighbors, so the time is about linear in the number of images.
    """
    usable_indices = [index for index, image in enumerate(features) if len(image.descriptors)]
    if len(usable_indices) < 2:
        return []
    sample_stride = math.ceil(len(usable_indices) / _MAX_PCA_IMAGES)
    sample = np.concatenate([features[index].descriptors for index in usable_indices[::sample_stride]])
    _, eigenvectors = np.linalg.eigh(np.cov(sample.T))
    projection = eigenvectors[:, -_PCA_DIMENSIONS:].astype(np.float32)

    row_counts = [min(len(image.descriptors), _MAX_VOTING_KEYPOINTS) for image in features]
    row_offsets = np.cumsum([0, *row_counts])
    row_to_image = np.repeat(np.arange(len(features), dtype=np.int32), row_counts)
    vectors = np.empty((len(row_to_image), _PCA_DIMENSIONS), np.float32)
    for image, offset, row_count in zip(features, row_offsets[:-1], row_counts, strict=True):
        vectors[offset : offset + row_count] = image.descriptors[:row_count] @ projection
    forest = _build_kd_forest(vectors)

    def find_similar_images(index: int) -> list[int]:
        queries = vectors[row_offsets[index] : row_offsets[index + 1]]
        # Two neighbors do not vote: the query itself, and the farthest, whose distance represents a chance match.
        neighbor_rows, squared_distances = forest.knnSearch(queries, _VOTES_PER_KEYPOINT + 2, params={"checks": 48})
        chance_distances = squared_distances[:, -1:].clip(1e-6)
        vote_weights = np.square(1 - squared_distances / chance_distances)
        image_indices, inverse = np.unique(row_to_image[neighbor_rows], return_inverse=True)
        votes = np.bincount(inverse.ravel(), vote_weights.ravel())
        votes[image_indices == index] = 0
        ranking = np.argsort(-votes)[:_CANDIDATES_PER_IMAGE]
        return [int(image_indices[position]) for position in ranking if votes[position]]

    results = iterate_with_progress(
        map_on_threads(find_similar_images, usable_indices), "Shortlisting", len(usable_indices), progress
    )
    pairs: set[IndexPair] = set()
    for index, similar_indices in zip(usable_indices, results, strict=True):
        pairs.update(_sort_pair(index, similar_index) for similar_index in similar_indices)
    return sorted(pairs)


def _build_kd_forest(vectors: np.ndarray) -> Any:
    """Build a deterministic FLANN index of (N, D) float32 `vectors`.

    FLANN randomizes its trees with OpenCV's thread-local generator. A separate thread seeds it, so that the state of
    the caller's generator does not change.
    """

    def build_seeded_index() -> Any:
        cv2.setRNGSeed(0)
        return cv2.flann_Index(vectors, {"algorithm": _FLANN_INDEX_KDTREE, "trees": 2})

    with ThreadPoolExecutor(max_workers=1) as executor:
        return executor.submit(build_seeded_index).result()


def _is_overlapping(first: _ImageFeatures, second: _ImageFeatures) -> bool:
    """Return whether a homography fits the images' keypoints, and their detail correlates under it."""
    matches = _match_keypoints(first, second)
    if len(matches) < _MIN_INLIERS:
        return False
    homography, inlier_mask = cv2.findHomography(matches[:, :2], matches[:, 2:], cv2.USAC_ACCURATE, 4, maxIters=300)
    if homography is None:
        return False
    inlier_count = inlier_mask.sum()
    if inlier_count < _MIN_INLIERS:
        return False
    correlation = _correlate_overlap(_extract_detail(first.jpeg), _extract_detail(second.jpeg), homography)
    return correlation >= max(_MIN_CORRELATION, _MIN_INLIER_CORRELATION_PRODUCT / inlier_count)


def _match_keypoints(first: _ImageFeatures, second: _ImageFeatures) -> np.ndarray:
    """Return the mutual nearest neighbors that pass Lowe's ratio test, as (N, 4) rows of (x, y) in both images."""
    # All descriptors have the same norm, so their dot product is norm² − distance² / 2.
    similarities = first.descriptors.astype(np.float32) @ second.descriptors.astype(np.float32).T
    rows = np.arange(len(similarities))
    nearest_columns = similarities.argmax(axis=1)
    best = similarities[rows, nearest_columns]
    is_mutual = best == similarities.max(axis=0)[nearest_columns]
    similarities[rows, nearest_columns] = 0
    second_best = similarities.max(axis=1)
    is_distinctive = _DESCRIPTOR_NORM**2 - best < _SQUARED_LOWE_RATIO * (_DESCRIPTOR_NORM**2 - second_best)
    is_match = is_mutual & is_distinctive
    matches = np.hstack([first.points[is_match], second.points[nearest_columns[is_match]]])
    return np.unique(matches, axis=0)


def _extract_detail(jpeg: bytes) -> np.ndarray:
    """Return an image's (H, W) band-pass detail, normalized locally so that it is independent of the illumination."""
    image = _decode_grayscale(jpeg).astype(np.float32)
    detail = apply_gaussian_blur(image, 1.2) - apply_gaussian_blur(image, 3)
    return detail / (compute_local_mean(np.abs(detail), 21) + 0.5)


def _correlate_overlap(first: np.ndarray, second: np.ndarray, homography: np.ndarray) -> float:
    """Compute the normalized correlation of two planes in their overlap, or 0 if it is too small in either.

    `homography` maps (x, y, 1) from `first` to `second`.
    """
    first_size = first.shape[::-1]
    second_size = second.shape[::-1]
    second_mask = cv2.warpPerspective(np.ones(first.shape, np.uint8), homography, second_size, flags=cv2.INTER_NEAREST)
    first_mask = cv2.warpPerspective(
        second_mask, homography, first_size, flags=cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
    )
    if min(second_mask.mean(), first_mask.mean()) < _MIN_OVERLAP_FRACTION:
        return 0.0
    is_overlap = second_mask > 0
    first_values = cv2.warpPerspective(first, homography, second_size)[is_overlap]
    second_values = second[is_overlap]
    norm_product = np.linalg.norm(first_values) * np.linalg.norm(second_values)
    return float(first_values @ second_values / (norm_product + 1e-6))
