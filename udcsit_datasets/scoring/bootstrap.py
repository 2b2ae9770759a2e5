"""Means over pairs, with bootstrap confidence intervals that resample scenes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_RESAMPLE_COUNT = 1000
_RESAMPLES_PER_BATCH = 50

Estimate = dict[str, Any]
"""The `count` of values, their `mean`, and its 95% `interval`, which is None if it cannot be estimated."""


def assign_scene_indices(scenes: Sequence[str | None], ids: Sequence[str]) -> np.ndarray:
    """Return each pair's scene index, independent of the pairs' order. A pair without a scene gets its own index."""
    keys = []
    for row, (scene, pair_id) in enumerate(zip(scenes, ids, strict=True)):
        keys.append((0, scene, 0) if scene else (1, pair_id, row))  # Named scenes sort first.
    index_by_key = {key: index for index, key in enumerate(sorted(set(keys)))}
    return np.array([index_by_key[key] for key in keys])


def estimate_means[Key](series: Mapping[Key, np.ndarray], scene_indices: np.ndarray) -> dict[Key, Estimate]:
    """Return the estimate of each series of per-pair values, ignoring NaN. All series use the same resamples."""
    values = np.stack(list(series.values()), axis=1)
    is_present = ~np.isnan(values)
    unique_scenes, dense_indices = np.unique(scene_indices, return_inverse=True)
    scene_sums = np.zeros((len(unique_scenes), len(series)))
    scene_counts = np.zeros_like(scene_sums)
    np.add.at(scene_sums, dense_indices, np.where(np.isfinite(values), values, 0))
    np.add.at(scene_counts, dense_indices, is_present)
    resampled_means = _resample_means(scene_sums, scene_counts)

    estimates = {}
    for column, key in enumerate(series):
        present_values = values[is_present[:, column], column]
        mean = float(present_values.mean()) if len(present_values) else math.nan
        interval = None
        if math.isfinite(mean) and np.count_nonzero(scene_counts[:, column]) > 1:
            means = resampled_means[:, column]
            interval = np.percentile(means[~np.isnan(means)], [2.5, 97.5]).tolist()
        estimates[key] = {"count": len(present_values), "mean": mean, "interval": interval}
    return estimates


def _resample_means(scene_sums: np.ndarray, scene_counts: np.ndarray) -> np.ndarray:
    """Return the (resample, series) means from (scene, series) sums and counts. A mean without values is NaN."""
    scene_count = len(scene_sums)
    rng = np.random.default_rng(0)
    # Each resample has its own range of bins, so that one `bincount` counts the draws of a batch.
    bin_offsets = scene_count * np.arange(_RESAMPLES_PER_BATCH)[:, None]
    batches = []
    for _ in range(_RESAMPLE_COUNT // _RESAMPLES_PER_BATCH):
        bins = rng.integers(scene_count, size=(_RESAMPLES_PER_BATCH, scene_count)) + bin_offsets
        draw_counts = np.bincount(bins.ravel(), minlength=bins.size)
        weights = draw_counts.reshape(bins.shape).astype(float)
        with np.errstate(invalid="ignore"):
            batches.append(weights @ scene_sums / (weights @ scene_counts))
    return np.vstack(batches)
