"""Trend filtering with unsorted and tied positions, and with a weight selected from the data."""

import datetime

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import proxkit as pk
from proxkit.engines.total_variation.trend_system import TrendSystem
from tests.imaging.test_variation import build_difference_matrix
from tests.reference import solve_with_cvxpy


def test_tied_and_unsorted_positions_match_cvxpy(seed):
    rng, order = np.random.default_rng(seed), seed % 4
    x = rng.choice(np.cumsum(rng.uniform(0.2, 2, rng.integers(8, 30))), rng.integers(20, 80))
    y, weight = np.abs(x - x.mean()) / 5 + rng.standard_normal(len(x)), 10 ** rng.uniform(-2, 2 + order)
    observed_mask = rng.random(len(x)) < rng.choice([0.7, 1])
    u, result = pk.trend_filter(np.where(observed_mask, y, np.nan), weight, order, x=x, full_output=True)

    positions, first_indices, inverse = np.unique(x, return_index=True, return_inverse=True)
    v, rows = cp.Variable(len(positions)), build_difference_matrix(positions, order)
    objective = cp.sum_squares(v[inverse[observed_mask]] - y[observed_mask]) / 2 + weight * cp.norm1(rows @ v)
    optimum, v.value, rounding = solve_with_cvxpy(objective), u[first_indices], 1e-12 * weight * len(x) + 1e-9
    assert_array_equal(u, v.value[inverse])
    assert objective.value == pytest.approx(result.fun)
    assert objective.value - optimum <= result.gap + rounding and result.gap <= 1e-6 * result.fun
    knots = positions[np.flatnonzero(np.abs(rows @ v.value) > 1e-7) + 1 + order // 2]
    assert set(knots) <= set(x[result.change_points])


@pytest.mark.parametrize("order", range(4))
@pytest.mark.parametrize("weight", [0.0, None])
def test_few_distinct_positions_give_their_means(order, weight):
    assert_allclose(pk.trend_filter([1, 2, 6], weight, order, x=[5, 5, 5]), 3)
    if order or weight == 0:
        assert_allclose(pk.trend_filter([1, 7, 3, 9], weight, order, x=[2, 0, 2, 0]), [2, 8, 2, 8])


@pytest.mark.parametrize("order", range(4))
def test_selected_weight_is_accurate_and_invariant_to_units(order):
    rng = np.random.default_rng(order)
    x = rng.random(300).round(2)
    clean = np.sin(10 * x)
    y = clean + 0.3 * rng.standard_normal(300)
    u, result = pk.trend_filter(y, order=order, x=x, full_output=True)
    errors = [np.std(pk.trend_filter(y, factor * result.weight, order, x=x) - clean) for factor in (0.03, 0.2, 5, 30)]
    assert np.std(u - clean) < min(1.25 * min(errors), 0.13)
    assert_array_equal(pk.trend_filter(y, result.weight, order, x=x), u)
    assert_allclose(pk.trend_filter(1e-6 * (y + 100), order=order, x=1e5 * x + 2000) * 1e6 - 100, u, atol=1e-5)


def test_selected_weight_follows_a_fast_signal_and_ignores_pure_noise():
    clean, noise = np.sin(np.arange(600) / 4), np.random.default_rng(0).normal(0, 0.2, 600)
    assert np.std(pk.trend_filter(clean + noise) - clean) < 0.13
    assert np.std(pk.trend_filter(noise)) < 0.03


@pytest.mark.parametrize("order", range(4))
@pytest.mark.parametrize(
    "y", [np.ones(9), 0.1 * np.arange(20), np.abs(np.arange(41.0) - 20), np.sin(np.arange(80) / 9)]
)
def test_selected_weight_keeps_a_noiseless_signal(y, order):
    """To a piecewise constant model, a slope is noise of the size of its steps."""
    max_error = 0.01 * np.std(y) if order else np.abs(np.diff(y)).max()
    assert np.std(pk.trend_filter(y, order=order) - y) <= max_error


@pytest.mark.parametrize("order", [1, 2])
def test_positions_that_differ_by_rounding_are_tied(order):
    rng = np.random.default_rng(0)
    x = 0.1 * rng.integers(0, 50, 200) + 0.1 * rng.integers(0, 3, 200)
    y = np.sin(x) + rng.normal(0, 0.3, 200)
    assert len(np.unique(x)) > len(np.unique(x.round(1)))
    assert_allclose(pk.trend_filter(y, 1.0, order, x=x), pk.trend_filter(y, 1.0, order, x=x.round(1)), atol=1e-4)


def test_date_objects_and_large_offsets_keep_their_spacing():
    y, days = [1.0, 3.0, 2.0, 5.0], np.array([1, 2, 4, 8])
    for x in [datetime.date(2024, 1, day) for day in days], days + 2.0**52:
        assert_allclose(pk.trend_filter(y, 0.3, x=x), pk.trend_filter(y, 0.3, x=days), atol=1e-6)


def test_newton_system_matches_a_dense_solve(seed):
    rng, order = np.random.default_rng(seed), 1 + seed % 3
    x, curvatures = np.cumsum(rng.uniform(0.2, 2, 30)), rng.choice([0.0, 1.0, 3.0], 30)
    compliances, rhs = rng.choice([0.0, 1e-3, 1e3], 29 - order), rng.standard_normal(59 - order)
    D, system = build_difference_matrix(x, order) @ np.eye(30), TrendSystem(x, order)
    system.factorize(curvatures, compliances)
    expected = np.linalg.solve(np.block([[np.diag(curvatures), D.T], [D, -np.diag(compliances)]]), rhs)
    assert_allclose(np.concatenate(system.solve_system(rhs[:30], rhs[30:])), expected, atol=1e-8 * abs(expected).max())
