"""Assignment of pairs to splits of given sizes, with each scene in one split and the labels stratified."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

_TRAIN_SPLIT = 0
_SWAP_PASSES = 4
_SWAP_CANDIDATE_COUNT = 256


def assign_stratified_splits(
    scene_ids: np.ndarray, indicators: np.ndarray, split_sizes: Sequence[int], is_held_out: np.ndarray, seed: int
) -> np.ndarray:
    """Assign each of N pairs to a split, keeping the pairs of a scene together.

    A split deviates from its requested size only if no combination of the remaining scenes has that size.

    Args:
        scene_ids: The (N,) integer that identifies each pair's scene.
        indicators: An (N, K) array of 0 and 1. Each column should have the same mean in every split.
        split_sizes: The requested pair count of each split. The first is the training split.
        is_held_out: An (N,) mask of the pairs to keep out of the training split, as far as the other sizes allow.
        seed: The seed of all random choices.

    Returns:
        The (N,) indices into `split_sizes`.
    """
    rng = np.random.default_rng(seed)
    _, scene_indices, scene_sizes = np.unique(scene_ids, return_inverse=True, return_counts=True)
    is_scene_held_out = np.bincount(scene_indices, is_held_out) > 0
    scene_splits = np.full(len(scene_sizes), _TRAIN_SPLIT)
    for split, split_size in enumerate(split_sizes[1:], start=1):
        candidates = rng.permutation(np.flatnonzero(scene_splits == _TRAIN_SPLIT))
        # Prefer held-out scenes. Use a scene that would dominate the split only if the others cannot fill it.
        is_oversized = scene_sizes[candidates] > max(1, split_size / 4)
        candidates = candidates[np.lexsort([~is_scene_held_out[candidates], is_oversized])]
        selected_indices = _solve_subset_sum(split_size, scene_sizes[candidates].tolist())
        scene_splits[candidates[selected_indices]] = split

    scene_totals = np.zeros((len(scene_sizes), indicators.shape[1]))
    np.add.at(scene_totals, scene_indices, indicators)
    _stratify_splits(scene_splits, scene_totals, scene_sizes, ~is_scene_held_out, rng)
    return scene_splits[scene_indices]


def _solve_subset_sum(target: int, sizes: Sequence[int]) -> list[int]:
    """Return the indices of a proper subset of `sizes` whose sum is nearest to `target`, preferring low indices."""
    max_sum = min(2 * target, sum(sizes) - 1)
    # Bit n of suffix_sums[i] is set if a subset of sizes[i:] has the sum n.
    suffix_sums = [1]
    for size in reversed(sizes):
        sums = suffix_sums[-1] | (suffix_sums[-1] << size)
        suffix_sums.append(sums & ((2 << max_sum) - 1))
    suffix_sums.reverse()

    def is_reachable(total: int, start_index: int) -> bool:
        return bool((suffix_sums[start_index] >> total) & 1)

    reachable_totals = (total for total in range(1, max_sum + 1) if is_reachable(total, 0))
    remainder = min(reachable_totals, key=lambda total: abs(total - target), default=0)
    selected_indices = []
    for index, size in enumerate(sizes):
        if size <= remainder and is_reachable(remainder - size, index + 1):
            selected_indices.append(index)
            remainder -= size
    return selected_indices


def _stratify_splits(
    scene_splits: np.ndarray,
    scene_totals: np.ndarray,
    scene_sizes: np.ndarray,
    is_swappable: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Swap scenes of equal size between splits, to bring each split's indicator means nearer to the overall means.

    For S scenes, `scene_totals` holds the (S, K) sums of the indicators, and the other arrays are (S,).
    `scene_splits` is modified in place.
    """
    split_sizes = np.bincount(scene_splits, scene_sizes)
    split_totals = np.stack([scene_totals[scene_splits == split].sum(axis=0) for split in range(len(split_sizes))])
    expected_totals = np.outer(split_sizes / split_sizes.sum(), scene_totals.sum(axis=0))
    deviations = split_totals - expected_totals
    split_weights = 1 / split_sizes.clip(1) ** 2

    scene_lists = defaultdict(list)
    for scene in np.flatnonzero(is_swappable):
        scene_lists[scene_sizes[scene]].append(scene)
    scenes_by_size = {size: np.array(scenes) for size, scenes in scene_lists.items()}

    for _ in range(_SWAP_PASSES):
        for scene in rng.permutation(np.flatnonzero(is_swappable & (scene_splits != _TRAIN_SPLIT))):
            split = scene_splits[scene]
            candidates = rng.choice(scenes_by_size[scene_sizes[scene]], _SWAP_CANDIDATE_COUNT)
            candidate_splits = scene_splits[candidates]
            # The cost is the weighted sum of the squared deviations. A swap changes those of two splits by ±delta.
            deltas = scene_totals[candidates] - scene_totals[scene]
            own_changes = (deltas * (deltas + 2 * deviations[split])).sum(axis=1)
            other_changes = (deltas * (deltas - 2 * deviations[candidate_splits])).sum(axis=1)
            cost_changes = split_weights[split] * own_changes + split_weights[candidate_splits] * other_changes
            best = cost_changes.argmin()
            if cost_changes[best] < 0:
                deviations[split] += deltas[best]
                deviations[candidate_splits[best]] -= deltas[best]
                scene_splits[scene] = candidate_splits[best]
                scene_splits[candidates[best]] = split
