"""The paired difference between two methods, with a confidence interval over scenes and seeds.

A bootstrap over three seeds gives an interval that is too narrow, so this one uses Student's t distribution.
"""

from typing import NamedTuple

import numpy as np

_UPPER_QUANTILE = 0.975


class Difference(NamedTuple):
    """A mean difference and its 95% interval, which is None if the pairs have fewer than two scenes."""

    mean: float
    interval: tuple[float, float] | None


def estimate_difference(scores: np.ndarray, baseline_scores: np.ndarray, scene_indices: np.ndarray) -> Difference:
    """Estimate the mean of `scores` minus that of `baseline_scores`, for new scenes and new seeds.

    The variance is the sum of three terms: the leave-one-scene-out jackknife variance of the per-pair differences,
    and the variance of each method's mean over its runs. The degrees of freedom are Welch-Satterthwaite's. Both
    kinds of term include the noise of one run on one scene, so the interval is conservative where that noise dominates.

    Args:
        scores: Finite (run, pair) scores. A method with one run adds no variance over seeds.
        baseline_scores: The same for the baseline. Its runs are treated as independent of those of `scores`.
        scene_indices: Each pair's scene.

    Returns:
        The difference of the means over all pairs and runs, and its interval.
    """
    from scipy.special import stdtrit

    pair_differences = scores.mean(axis=0) - baseline_scores.mean(axis=0)
    mean = float(pair_differences.mean())
    _, dense_indices, scene_sizes = np.unique(scene_indices, return_inverse=True, return_counts=True)
    scene_count = len(scene_sizes)
    if scene_count < 2:
        return Difference(mean, None)

    scene_sums = np.bincount(dense_indices, pair_differences)
    jackknife_means = (scene_sums.sum() - scene_sums) / (len(pair_differences) - scene_sizes)
    terms = [((scene_count - 1) * jackknife_means.var(), scene_count - 1)]
    for run_means in (scores.mean(axis=1), baseline_scores.mean(axis=1)):
        if len(run_means) > 1:
            terms.append((run_means.var(ddof=1) / len(run_means), len(run_means) - 1))
    variances, degrees_of_freedom = np.array(terms).T
    variance = variances.sum()
    if variance == 0:
        return Difference(mean, (mean, mean))
    effective_degrees = 1 / ((variances / variance) ** 2 / degrees_of_freedom).sum()
    half_width = float(stdtrit(effective_degrees, _UPPER_QUANTILE) * np.sqrt(variance))
    return Difference(mean, (mean - half_width, mean + half_width))
