"""Change-point detection against exhaustive dynamic programming, on simulated signals and on published data."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

import proxkit as pk
from proxkit.imaging.change_points_kernels import _run_forward_pass, partition_signal

LEVELS, POSITIONS = np.repeat([0.0, 4, 1, 6], [100, 50, 150, 100]), [100, 150, 300]
NOISES = {
    "normal": lambda rng, n: rng.standard_normal(n),
    "heavy tails": lambda rng, n: rng.standard_t(3, n) / 1.5,
    "outliers": lambda rng, n: rng.standard_normal(n) + 30 * rng.choice([-1, 0, 1], n, p=[0.02, 0.96, 0.02]),
    "autocorrelated": lambda rng, n: lfilter([0.6], [1, -0.6], rng.standard_normal(n)),
    "sparse counts": lambda rng, n: rng.poisson(0.2, n),
    "changing variance": lambda rng, n: rng.standard_normal(n) * np.where(np.arange(n) < 0.6 * n, 0.1, 1),
}


def compute_segment_cost(y, deviations, threshold):
    """The minimum over the level is at a breakpoint, or at the weighted mean of the points that are active there."""
    lower, upper = (np.rint(2 * (y / deviations + shift)) * deviations / 2 for shift in (-threshold, threshold))
    breakpoints = np.unique([lower, upper])
    midpoints = (breakpoints[1:] + breakpoints[:-1])[:, None] / 2
    weights = ((lower < midpoints) & (midpoints < upper)) / deviations**2
    levels = np.append(breakpoints, weights @ y / weights.sum(axis=1).clip(min=1e-9))[:, None]
    return np.sum(((y - levels.clip(lower, upper)) / deviations) ** 2, axis=1).min()


def test_partition_is_optimal(seed):
    rng = np.random.default_rng(seed)
    n, penalty = rng.integers(1, 22), 10 ** rng.uniform(-0.5, 1.5)
    y, deviations = (
        np.cumsum(5 * rng.standard_normal(n) * (rng.random(n) < 0.2)) + rng.standard_t(2, n),
        rng.choice([1, 1.7], n),
    )
    costs = {(a, b): compute_segment_cost(y[a:b], deviations[a:b], 3) for b in range(n + 1) for a in range(b)}
    optima = [0.0]
    for stop in range(1, n + 1):
        optima.append(min(optima[start] + costs[start, stop] + penalty for start in range(stop)))
    starts = partition_signal(y, deviations, 3.0, penalty)[0].tolist()
    assert sum(costs[pair] + penalty for pair in zip(starts, [*starts[1:], n], strict=True)) == pytest.approx(
        optima[-1]
    )


@pytest.mark.parametrize("name", NOISES)
def test_changes_are_found_and_pure_noise_has_none(name):
    rng = np.random.default_rng(0)
    noises = [NOISES[name](rng, len(LEVELS)) for _ in range(30)]
    assert sum(len(pk.change_points(noise).positions) > 0 for noise in noises) <= 2
    results = [pk.change_points(LEVELS + noise).positions for noise in noises]
    assert sum(len(found) == 3 and np.abs(found - POSITIONS).max() <= 3 for found in results) >= 27


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        ([1.5], []),
        ([0.1] * 9, []),
        ([0, 0, 1, 1], [2]),
        ([0] * 50 + [1] * 2 + [0] * 50, [50, 52]),
        ([0] * 20 + [900] + [0] * 20 + [1] * 20, [41]),
        (np.repeat([0.1, 1e9, 0.1 + 1e-6, 0.1], 30), [30, 60, 90]),
        ([np.nan, 0, 0, np.nan, np.nan, 1, 1, np.nan], [5]),
        ([False] * 5 + [True] * 5, [5]),
    ],
)
def test_noiseless_steps_are_exact(y, expected):
    result = pk.change_points(y)
    assert result.positions.tolist() == expected and result.noise == 0
    assert_array_equal(result.means[1:], np.asarray(y)[expected])


@pytest.mark.parametrize(("unit", "offset"), [(1e-8, 0), (-1e8, 0), (1, 1e9), (1e-150, 0), (1e150, 0)])
def test_result_is_invariant_to_units_and_offsets(unit, offset):
    y = LEVELS + NOISES["heavy tails"](np.random.default_rng(1), len(LEVELS))
    expected, result = pk.change_points(y), pk.change_points(unit * y + offset)
    assert_array_equal(result.positions, expected.positions)
    assert_allclose((result.fitted - offset) / unit, expected.fitted, atol=1e-6)


def test_series_keeps_its_labels_and_means_omit_outliers_and_missing_values():
    values = LEVELS + np.random.default_rng(0).uniform(-0.3, 0.3, len(LEVELS))
    values[[10, 20, 100]] = 1e300, np.nan, np.nan
    y = pd.Series(values, pd.date_range("2024", periods=len(values), tz="UTC"), name="load")
    result = pk.change_points(y)
    assert result.positions.tolist() == [101, 150, 300] and result.outliers.tolist() == [10]
    assert result.labels.equals(y.index[[101, 150, 300]]) and result.fitted.index.equals(y.index)
    assert result.fitted.iloc[20] == pytest.approx(np.nanmean(np.delete(values[:100], 10)))
    ax = pk.change_points(y.clip(upper=20)).plot()
    assert ax.get_ylabel() == "load" and np.allclose(ax.lines[-1].get_ydata()[:-1], result.means)
    plt.close("all")


def test_penalty_and_noise_override_the_estimates():
    y = LEVELS + np.random.default_rng(0).standard_normal(len(LEVELS))
    assert len(pk.change_points(y, 2.0).positions) > 20 and len(pk.change_points(y, 1e6).positions) == 0
    assert len(pk.change_points(y, noise=20).positions) == 0 and pk.change_points(y).noise == pytest.approx(1, rel=0.1)


def test_smooth_curve_keeps_few_candidates_and_a_nearly_optimal_partition():
    """Without merging, the number of pieces is proportional to the length of a segment."""
    y, deviations = np.linspace(0, 1, 6000), np.ones(6000)
    assert _run_forward_pass(y, deviations, 3.0, 20.0, np.empty((2, 600, 5)), np.empty(6000, np.intp), np.empty(6000))
    assert_allclose(partition_signal(y, deviations, 3.0, 20.0)[0], [0, 1500, 3000, 4500], atol=60)


def test_long_signal_has_only_its_one_change():
    y = np.random.default_rng(0).standard_normal(300_000) + 0.1 * (np.arange(300_000) >= 200_000)
    assert_allclose(pk.change_points(y).positions, [200_000], atol=2000)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([], {}, "at least one entry"),
        ([np.nan], {}, "no entry that is not NaN"),
        ([1, np.inf], {}, "infinity"),
        (np.eye(3), {}, "must be 1-D"),
        (pd.Series([1, 2], dtype="category"), {}, "categorical"),
        ([1, 2], {"penalty": 0}, "penalty must be"),
        ([1, 2], {"noise": -1}, "noise must be"),
    ],
)
def test_invalid_input_is_rejected(y, options, message):
    with pytest.raises(ValueError, match=message):
        pk.change_points(y, **options)


def test_copy_number_profiles(real_data):
    """Three amplifications around EGFR, and one long shallow loss."""
    amplified = pk.change_points(pd.read_csv(real_data / "cgh_gbm29_chr7.csv")["GBM29"])
    assert amplified.positions.tolist() == [81, 85, 89, 96, 123, 133]
    assert_allclose(pk.change_points(pd.read_csv(real_data / "cgh_gbm31_chr13.csv")["GBM31"]).positions, [540], atol=6)


def test_well_log_has_its_strata_and_not_its_outlier_bursts(real_data):
    result = pk.change_points(pd.read_csv(real_data / "well_log.csv")["response"])
    distances = np.abs(result.positions[:, None] - [1070, 1526, 1685, 1866, 2047, 2409, 2469, 2531, 2591, 1215, 1428])
    assert (distances.min(axis=0)[:9] <= 3).all() and (distances.min(axis=0)[9:] > 20).all()
    assert len(result.positions) < 30
