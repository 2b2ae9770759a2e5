"""Measure the coverage of the intervals of `udcsit table`, and its CPU time, on simulated scores.

The alternative reads the same files, and resamples scenes and seeds with `scipy.stats.bootstrap`.

Usage: python scripts/benchmarks/bench_table.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from udcsit_datasets import Scores
from udcsit_datasets.labels import LABELS
from udcsit_datasets.scoring.differences import estimate_difference
from udcsit_datasets.scoring.pair import REGION_TITLES

METHOD_COUNT = 12
SEED_COUNT = 3
PAIR_COUNT = 238
SCIPY_SCRIPT = """
import glob, json, sys
import numpy as np
from scipy import stats

def compute_difference(runs, baseline_runs, pairs):
    return values[runs][:, pairs].mean() - baseline[baseline_runs][:, pairs].mean()

paths = [sorted(glob.glob(argument.partition("=")[2])) for argument in sys.argv[1:]]
methods = [[json.load(open(path))["pairs"]["scores"]["model"] for path in method] for method in paths]
for metric in ("psnr", "psnr_in_flare"):
    baseline, *others = [np.array([run[metric] for run in runs]) for runs in methods]
    for values in others:
        samples = [np.arange(len(values)), np.arange(len(baseline)), np.arange(values.shape[1])]
        result = stats.bootstrap(samples, compute_difference, n_resamples=1000, method="percentile")
        print(values.mean(), values.mean(axis=1).std(ddof=1), result.confidence_interval)
"""


class Scenario(NamedTuple):
    """The size of an experiment, and the standard deviations of a method's effects in dB."""

    scene_count: int = 30
    run_count: int = 3
    scene_deviation: float = 0.5
    seed_deviation: float = 0.1
    interaction_deviation: float = 0.2


SCENARIOS = {
    "typical": Scenario(),
    "5 scenes": Scenario(scene_count=5),
    "10 scenes": Scenario(scene_count=10),
    "150 scenes": Scenario(scene_count=150),
    "2 seeds": Scenario(run_count=2),
    "seeds dominate": Scenario(scene_deviation=0.05, seed_deviation=0.3, interaction_deviation=0.1),
    "interaction dominates": Scenario(scene_deviation=0.05, seed_deviation=0.01, interaction_deviation=0.5),
}


def simulate_method(scenario, scenes, rng):
    """Return (run, pair) scores whose expected value is 0."""
    scene_effects = rng.normal(0, scenario.scene_deviation, scenario.scene_count)
    seed_effects = rng.normal(0, scenario.seed_deviation, (scenario.run_count, 1))
    interactions = rng.normal(0, scenario.interaction_deviation, (scenario.run_count, scenario.scene_count))
    pair_effects = rng.normal(0, 0.05, (scenario.run_count, len(scenes)))
    return (scene_effects + seed_effects + interactions)[:, scenes] + pair_effects


def measure_coverage(scenario, experiment_count):
    """Return the fraction of simulated experiments whose interval contains the true difference."""
    rng = np.random.default_rng(0)
    covered_count = 0
    for _ in range(experiment_count):
        scenes = np.repeat(np.arange(scenario.scene_count), rng.geometric(0.6, scenario.scene_count))
        scores, baseline = (simulate_method(scenario, scenes, rng) for _ in range(2))
        low, high = estimate_difference(scores, baseline, scenes).interval
        covered_count += low < 0 < high
    return covered_count / experiment_count


def write_runs(directory):
    """Write a scores JSON for each method and seed, and return the `NAME=GLOB` arguments."""
    rng = np.random.default_rng(0)
    ids = [str(row) for row in range(PAIR_COUNT)]
    labels = {label: rng.integers(len(values), size=PAIR_COUNT) for label, values in LABELS.items()}
    for method, seed in np.ndindex(METHOD_COUNT, SEED_COUNT):
        values = {metric: rng.normal(25, 2, PAIR_COUNT) for metric in ("psnr", "ssim", *REGION_TITLES)}
        scores = Scores(ids, labels, [None] * PAIR_COUNT, {"model": values}, "default", "simulated", "test")
        (directory / f"m{method}-{seed}.json").write_text(scores.to_json())
    return [f"m{method}={directory}/m{method}-*.json" for method in range(METHOD_COUNT)]


def measure_cpu_time(arguments):
    """Return the CPU seconds of one Python process."""
    start = os.times()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    end = os.times()
    return end.children_user + end.children_system - start.children_user - start.children_system


def main():
    for name, scenario in SCENARIOS.items():
        print(f"{name:24} {measure_coverage(scenario, 4000):.1%} coverage")
    with tempfile.TemporaryDirectory() as directory:
        runs = write_runs(Path(directory))
        table_command = ["-m", "udcsit_builder", "table", *runs, "--metric", "psnr,psnr_in_flare"]
        commands = {
            "udcsit table": table_command,
            "udcsit table --baseline": [*table_command, "--baseline", "m0"],
            "scipy.stats.bootstrap": ["-c", SCIPY_SCRIPT, *runs],
        }
        rounds = [{name: measure_cpu_time(command) for name, command in commands.items()} for _ in range(3)]
    for name in commands:
        print(f"{name:24} {statistics.median(times[name] for times in rounds):.2f} s of CPU time")


if __name__ == "__main__":
    main()
