"""Measure scene matching among the 50 real previews and many simulated images of the same size.

Usage: python scripts/benchmarks/bench_scenes.py [PAIRS]...

A simulated scene is a collage of patches of the mirrored previews, so all scenes have the same real textures. It has
one to four views, each panned so that it overlaps the previous one by 35 to 80%.
"""

import resource
import sys
import time
from itertools import combinations, pairwise

import cv2
import numpy as np

from _bench import get_samples_directory
from udcsit_builder.analysis.scene_matching import find_overlapping_images, label_connected_scenes

HEIGHT = 448
WIDTH = 320
OVERLAPPING_PREVIEW_IDS = {
    (1193, 1195),
    (1240, 1242),
    (1248, 1249),
    (1329, 1330),
    (1374, 1375),
    (1448, 1450),
    (1485, 1486),
}


def generate_collage(rng, previews, width):
    """Paste rotated and scaled patches of the grayscale `previews` on a canvas with a 20 px margin."""
    collage = np.full((HEIGHT + 40, width + 40), 90, np.uint8)
    for _ in range(width // 3):
        side = rng.integers(30, 90)
        mirrored_preview = previews[rng.integers(len(previews))][:, ::-1]
        center = tuple(rng.uniform(60, 260, 2))
        transform = cv2.getRotationMatrix2D(center, angle=rng.uniform(0, 360), scale=rng.uniform(0.6, 1.4))
        transform[:, 2] -= rng.uniform(60, 200, 2)
        top, left = (rng.integers(length - side) for length in collage.shape)
        patch = cv2.warpAffine(mirrored_preview, transform, (side, side), borderMode=cv2.BORDER_REFLECT)
        collage[top : top + side, left : left + side] = patch
    return collage


def generate_views(rng, previews):
    """Yield the views of one new scene, each with its own perspective and exposure."""
    x_offsets = np.cumsum([0, *rng.uniform(0.2, 0.65, rng.integers(4)) * WIDTH])
    collage = generate_collage(rng, previews, int(x_offsets[-1]) + WIDTH)
    view_corners = np.array([[0, 0], [WIDTH, 0], [0, HEIGHT], [WIDTH, HEIGHT]], np.float32)
    for x_offset in x_offsets:
        collage_corners = view_corners + np.array([x_offset + 20, 20]) + rng.uniform(-20, 20, (4, 2))
        homography = cv2.getPerspectiveTransform(collage_corners.astype(np.float32), view_corners)
        view = cv2.warpPerspective(collage, homography, (WIDTH, HEIGHT))
        yield cv2.convertScaleAbs(view, alpha=rng.uniform(0.6, 1.2))


def encode_jpeg(image):
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes()


def benchmark_scene_matching(image_count):
    paths = sorted((get_samples_directory() / "previews/validation/GT").glob("*.png"))
    previews = [cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) for path in paths]
    preview_ids = [int(path.stem) for path in paths]
    real_links = {
        (i, j)
        for i, j in combinations(range(len(paths)), 2)
        if tuple(sorted((preview_ids[i], preview_ids[j]))) in OVERLAPPING_PREVIEW_IDS
    }

    rng = np.random.default_rng(image_count)
    jpegs = [encode_jpeg(preview) for preview in previews]
    scene_index_ranges = []
    while len(jpegs) < image_count:
        first_index = len(jpegs)
        views = [encode_jpeg(view) for view in generate_views(rng, previews)]
        jpegs += views[: image_count - first_index]
        scene_index_ranges.append(range(first_index, len(jpegs)))

    start = time.perf_counter()
    links = find_overlapping_images(jpegs)
    scene_labels = label_connected_scenes(links, image_count)
    duration = time.perf_counter() - start
    peak_memory_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    is_connected = [scene_labels[i] == scene_labels[j] for indices in scene_index_ranges for i, j in pairwise(indices)]
    simulated_links = {link for indices in scene_index_ranges for link in combinations(indices, 2)}
    false_links = set(links) - real_links - simulated_links
    print(
        f"{image_count} pairs: {duration:.0f} s, {peak_memory_mib:.0f} MB; "
        f"{len(real_links & set(links))} of {len(real_links)} real links, "
        f"{np.mean(is_connected):.1%} of {len(is_connected)} simulated ones, {len(false_links)} false"
    )


def main(*image_counts):
    for image_count in image_counts or (2340, 23400):
        benchmark_scene_matching(image_count)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
