"""Measure how well the maps detect each flare type: under shading, in simulated layers and against real labels."""

import tempfile
import time
import timeit
from collections import Counter
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from _bench import (
    FULL_SIZE,
    build_preview_dataset,
    enlarge_frame,
    get_samples_directory,
    load_previews,
    use_one_core,
    write_pairs,
)
from flare_trials import (
    ENCODING,
    SHADING_FAMILIES,
    VISIBILITY_THRESHOLD,
    add_convolved_layers,
    add_simulator_layers,
    compute_auc,
    compute_pair_maps,
    generate_layer_combinations,
    make_shading,
    score_maps,
)
from udcsit_builder import build
from udcsit_builder.analysis.flare_maps import analyze_flare, make_thumbnail
from udcsit_datasets import load_dataset
from udcsit_datasets.image.filters import resize_plane
from udcsit_datasets.labels import FLARES
from udcsit_loaders import RandomPatchSampler

SEED = 2027
"""The maps were tuned on other seeds, with layers on the other previews and on drawn scenes."""
PATCH_SIZE = 64
PATCH_COUNT = 5000


def load_held_out_scenes():
    """Return the GT of every second preview, and then the HDR scenes, as uint16 Bayer planes."""
    scenes = [gt for _, gt, _ in load_previews()[1::2]]
    plane_gains = np.array([1, 1.9, 1.9, 1])[:, None, None]
    for path in sorted(get_samples_directory().glob("hdr/*.hdr")):
        bgr = cv2.imread(str(path), cv2.IMREAD_UNCHANGED)
        planes = np.stack([resize_plane(bgr[..., channel], (320, 448)) for channel in (1, 2, 0, 1)])
        raw_values = 120 * planes / np.median(planes) / plane_gains
        scenes.append(raw_values.clip(0, 1023).astype(np.uint16))
    return scenes


def compute_hit_rate(patches, masks, min_coverage):
    """Return the fraction of `patches` in which the mask of their row has a coverage above `min_coverage`."""
    coverages = [
        masks[patch.row][patch.top : patch.top + PATCH_SIZE, patch.left : patch.left + PATCH_SIZE].mean()
        for patch in patches
    ]
    return np.mean(np.array(coverages) > min_coverage)


def compute_flare_mask(row):
    """Mark the 8×8 blocks in which the input exceeds the attenuated GT by 0.1. This is independent of the maps."""
    gt, lq = (row[name].mean(0)[:440, :312].reshape(55, 8, 39, 8).mean((1, 3)) / 1023 for name in ("gt", "lq"))
    transmittance = np.median(lq / gt)
    return np.kron(lq - transmittance * gt > 0.1, np.ones((8, 8)))


def simulate_full_size_capture(planes, seed, noise_gain, rng):
    """Enlarge a preview to full size, and add shot noise."""
    frame = enlarge_frame(planes, seed).transpose(2, 0, 1)
    noise = np.sqrt(noise_gain * (frame + 4)) * rng.standard_normal(frame.shape, np.float32)
    return np.ascontiguousarray((frame + noise).round().clip(0, 1023), np.uint16)


def benchmark_shading():
    """Count the pairs that get over 1% of glare or flare, although the input is only the GT times a shading."""
    rng = np.random.default_rng(SEED)
    scenes = [gt for _, gt, _ in load_previews()]
    for family in SHADING_FAMILIES:
        counts = Counter()
        for gt in scenes:
            gain = rng.uniform(0.6, 1) * make_shading(gt.shape[1:], family, rng)
            maps = compute_pair_maps(gt, np.rint(gain * gt).astype(np.uint16))
            counts.update(name for name, values in maps.items() if values.mean() > 0.01 * 255)
        results = ", ".join(f"{name} {counts[f'{name}_map']}" for name in ("flare", *FLARES))
        print(f"simulated {family} shading, pairs of {len(scenes)} with over 1% coverage: {results}")


def benchmark_simulated_layers(directory, add_layers):
    print(add_layers.__name__)
    trials = list(generate_layer_combinations(load_held_out_scenes(), SEED, add_layers))
    for flare_type, (auc, mass_fraction) in score_maps(trials).items():
        print(
            f"{flare_type}, {len(trials)} simulated pairs: AUC {auc:.3f}, {mass_fraction:.1%} of the mass on its layer"
        )

    trials = trials[:200]  # Only these have the previews' size.
    source = write_pairs(directory / "source", ((index, gt, lq) for index, (gt, lq, _) in enumerate(trials)))
    dataset_directory = build(source, directory / "simulated", align="none", check_roles=False, black_level=0).output
    for flare_type in FLARES:
        has_layer = [flare_type in layers for _, _, layers in trials]
        masks = [
            layers[flare_type] > VISIBILITY_THRESHOLD if flare_type in layers else np.zeros(gt.shape[1:])
            for gt, _, layers in trials
        ]
        for focus in (None, flare_type):
            patches = list(RandomPatchSampler(dataset_directory, PATCH_SIZE, num_samples=PATCH_COUNT, focus=focus))
            hit_rate = compute_hit_rate(patches, masks, min_coverage=0.01)
            precision = np.mean([has_layer[patch.row] for patch in patches])
            recall = sum(has_layer[row] for row in {patch.row for patch in patches}) / sum(has_layer)
            print(
                f"  focus={focus}: {hit_rate:.0%} of {PATCH_SIZE} px patches contain {flare_type}, "
                f"{precision:.1%} come from pairs that have it, and {recall:.0%} of those pairs are sampled"
            )


def benchmark_real_labels(ds):
    auc = compute_auc(ds["streak_map"][:].mean(axis=(1, 2)), ds["streak"][:])
    print(f"streak AUC against the authors' labels {auc:.3f}")
    masks = [compute_flare_mask(row) for row in ds]
    for focus in (None, "flare"):
        patches = RandomPatchSampler(ds, PATCH_SIZE, num_samples=PATCH_COUNT, where={"streak": True}, focus=focus)
        hit_rate = compute_hit_rate(patches, masks, min_coverage=0.1)
        print(f"  focus={focus}: {hit_rate:.0%} of {PATCH_SIZE} px patches contain flare")


def benchmark_full_size(streak_labels):
    rng = np.random.default_rng(SEED)
    preview_maps = []
    full_size_maps = []
    durations = []
    for index, (_, preview_gt, preview_lq) in enumerate(load_previews()):
        gt = simulate_full_size_capture(preview_gt, seed=index, noise_gain=0.3, rng=rng)
        lq = simulate_full_size_capture(preview_lq, seed=index, noise_gain=1, rng=rng)
        preview_maps.append(compute_pair_maps(preview_gt, preview_lq))
        full_size_maps.append(compute_pair_maps(gt, lq))
        thumbnails = [make_thumbnail(frame, ENCODING) for frame in (gt, lq)]
        analyze = partial(analyze_flare, *thumbnails, map_shape=(112, 80))
        durations.append(min(timeit.repeat(analyze, timer=time.thread_time, repeat=5, number=1)))

    for flare_type in FLARES:
        preview_values = np.array([maps[f"{flare_type}_map"] for maps in preview_maps], float)
        full_size_values = np.array([maps[f"{flare_type}_map"] for maps in full_size_maps], float)
        correlation = np.corrcoef(preview_values.ravel(), full_size_values.ravel())[0, 1]
        mass_ratio = full_size_values.sum() / preview_values.sum()
        print(f"{flare_type} at {FULL_SIZE}, with noise: correlation {correlation:.2f}, mass ×{mass_ratio:.2f}")
    auc = compute_auc([maps["streak_map"].mean() for maps in full_size_maps], streak_labels)
    print(f"streak AUC at full size {auc:.3f}")
    print(f"all five maps take {np.median(durations) * 1e3:.1f} ms of CPU time per pair")


def main():
    use_one_core()
    with tempfile.TemporaryDirectory() as directory:
        benchmark_shading()
        for add_layers in (add_simulator_layers, add_convolved_layers):
            benchmark_simulated_layers(Path(directory, add_layers.__name__), add_layers)
        ds = load_dataset(build_preview_dataset(Path(directory, "real")), split="validation")
        benchmark_real_labels(ds)
        benchmark_full_size(ds["streak"][:])


if __name__ == "__main__":
    main()
