"""Count correct alignments, failures and errors on simulated captures that can mislead the aligner.

Usage: python scripts/benchmarks/bench_doubt.py [TRIALS_PER_SCENARIO [SEED]]

The aligner was tuned on the other half of the previews, at other sizes, and on none of the raw or HDR scenes.
"""

import sys
from collections import Counter
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
import rawpy

from _bench import get_samples_directory, load_previews
from hard_trials import (
    DEGRADATIONS,
    REAL_PAIR_TOLERANCE,
    add_nothing,
    classify_alignment,
    compose_real_pairs,
    generate_trial,
)
from trials import CAPTURE_SHAPE
from udcsit_builder import align
from udcsit_builder.concurrency import map_on_threads
from udcsit_datasets.image.filters import disable_opencv_threading, resize_plane

FRAME_SHAPES = [(1792, 1280), (1512, 2016), (2304, 1728), (860, 1156), (1200, 1200), (600, 800)]
OUTCOME_TITLES = {
    "right": "correct",
    "alignment failure": "alignment failure",
    "wrong with a warning": "incorrect with a warning",
    "wrong without a warning": "incorrect without a warning",
}


class TrialResult(NamedTuple):
    outcome: str
    has_enough_detail: bool
    has_warning: bool


def load_held_out_scenes():
    """Return one green plane of every second preview, of each HDR scene and of one raw file."""
    scenes = [gt[0] for _, gt, _ in load_previews()[1::2]]
    for path in sorted(get_samples_directory().glob("hdr/*.hdr")):
        green = cv2.imread(str(path), cv2.IMREAD_UNCHANGED)[..., 1]
        scenes.append((200 * green / np.median(green)).clip(0, 1000))
    with rawpy.imread(str(get_samples_directory() / "raw" / "CRW_0117.CRW")) as raw:
        scenes.append(raw.raw_image_visible[::2, 1::2].clip(32) - 32)
    return [scene.astype(np.float32) for scene in scenes]


def run_simulated_trial(scenes, degradation, rng):
    shape = FRAME_SHAPES[rng.integers(len(FRAME_SHAPES))]
    scene_indices = rng.choice(len(scenes), 2, replace=False)
    background, foreground = (resize_plane(scenes[index], shape).clip(0) for index in scene_indices)
    gt, lq, true_shift, has_enough_detail = generate_trial(background, foreground, degradation, rng)
    alignment = align(gt, lq)
    return TrialResult(classify_alignment(alignment, true_shift), has_enough_detail, bool(alignment.doubt))


def run_real_trial(pairs, rng, *, is_centered):
    background, foreground = (pairs[index] for index in rng.choice(len(pairs), 2, replace=False))
    geometry = {}
    if not is_centered:
        geometry = {"side": rng.uniform(0.25, 0.6), "position": rng.random(2), "distance": rng.uniform(4, 20)}
    gt, lq, true_shift = compose_real_pairs(background, foreground, CAPTURE_SHAPE, rng, **geometry)
    alignment = align(gt, lq)
    outcome = classify_alignment(alignment, true_shift, REAL_PAIR_TOLERANCE)
    return TrialResult(outcome, has_enough_detail=True, has_warning=bool(alignment.doubt))


def main(trial_count=60, seed=2027):
    scenes = load_held_out_scenes()
    real_pairs = [(gt[0], lq[0]) for _, gt, lq in load_previews()[1::2]]

    # A scenario's index seeds its trials, so append new scenarios at the end.
    degradations = (*DEGRADATIONS[:5], add_nothing, *DEGRADATIONS[5:])
    scenarios = {
        degradation.__name__: partial(run_simulated_trial, scenes, degradation) for degradation in degradations
    }
    scenarios["real, centre"] = partial(run_real_trial, real_pairs, is_centered=True)
    scenarios["real, anywhere"] = partial(run_real_trial, real_pairs, is_centered=False)

    print(f"{'':22}", *OUTCOME_TITLES.values(), "correct, of those with enough detail", "warnings", sep=" | ")
    for scenario_index, (name, run_trial) in enumerate(scenarios.items()):
        rngs = (np.random.default_rng([seed, scenario_index, trial_index]) for trial_index in range(trial_count))
        with disable_opencv_threading():
            results = list(map_on_threads(run_trial, rngs))
        outcome_counts = Counter(result.outcome for result in results)
        correct_fraction = np.mean([result.outcome == "right" for result in results if result.has_enough_detail])
        warning_count = sum(result.has_warning for result in results)
        counts = [outcome_counts[outcome] for outcome in OUTCOME_TITLES]
        print(f"{name:22}", *counts, f"{correct_fraction:.0%}", warning_count, sep=" | ")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
