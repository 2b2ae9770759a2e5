"""Tests of the paired difference's interval, on simulated scores."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from bench_table import SCENARIOS, measure_coverage
from udcsit_datasets.scoring.differences import estimate_difference


def test_single_runs_give_the_paired_t_interval():
    scores, baseline = np.random.default_rng(0).normal(25, 2, (2, 1, 12))
    expected = stats.ttest_rel(scores[0], baseline[0]).confidence_interval()
    assert estimate_difference(scores, baseline, np.arange(12)).interval == pytest.approx(tuple(expected))


def test_variation_over_seeds_alone_gives_welchs_interval():
    means, baseline_means = np.array([25.1, 25.6, 25.2]), np.array([24.0, 24.9, 24.3, 24.4])
    scene_levels = np.linspace(-3, 3, 8)
    difference = estimate_difference(means[:, None] + scene_levels, baseline_means[:, None] + scene_levels, range(8))
    expected = stats.ttest_ind(means, baseline_means, equal_var=False).confidence_interval()
    assert difference.interval == pytest.approx(tuple(expected))


def test_repeating_the_pairs_of_each_scene_does_not_narrow_the_interval():
    scores, baseline = np.random.default_rng(1).normal(25, 2, (2, 3, 6))
    rows = np.repeat(np.arange(6), 4)
    expected = estimate_difference(scores, baseline, np.arange(6)).interval
    assert estimate_difference(scores[:, rows], baseline[:, rows], rows).interval == pytest.approx(expected)


def test_one_scene_has_no_interval():
    assert estimate_difference(np.array([[3.0, 5.0]]), np.array([[1.0, 1.0]]), np.zeros(2)) == (3, None)


@given(st.integers(0, 1000), st.integers(1, 4), st.integers(1, 4))
def test_swapping_the_methods_negates_the_interval(seed, run_count, baseline_run_count):
    rng = np.random.default_rng(seed)
    scores, baseline = rng.normal(size=(run_count, 9)), rng.normal(size=(baseline_run_count, 9))
    scenes = np.arange(9) // 2
    low, high = estimate_difference(scores, baseline, scenes).interval
    assert estimate_difference(baseline, scores, scenes).interval == pytest.approx((-high, -low))


@pytest.mark.parametrize("name", ["typical", "seeds dominate", "10 scenes"])
def test_interval_covers_the_true_difference_in_95_percent_of_experiments(name):
    # The tolerance is three standard errors.
    assert measure_coverage(SCENARIOS[name], 1000) == pytest.approx(0.95, abs=0.021)
