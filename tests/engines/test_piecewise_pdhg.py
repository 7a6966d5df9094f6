"""PDHG in the piecewise-linear engine, compared with SciPy's HiGHS."""

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from proxkit.engines.piecewise_linear import pdhg, solve
from proxkit.engines.piecewise_linear.pdhg import PDHGSolver
from proxkit.engines.piecewise_linear.simplex import SimplexSolver
from tests.engines.test_piecewise import (
    check_result,
    compute_objective,
    generate_fits,
    make_hinge_loss,
    make_penalty,
    make_pinball_loss,
)
from tests.engines.test_simplex import draw_sparse_program, encode_factors, solve_with_highs


@pytest.fixture(autouse=True)
def prefer_pdhg(monkeypatch):
    monkeypatch.setattr(solve, "_MIN_PDHG_ENTRIES", 0)
    monkeypatch.setattr(solve, "_MAX_SPARSE_COLD_START_SIZE", 0)
    monkeypatch.setattr(SimplexSolver, "estimate_cost", lambda self, point: np.inf)


def disable_fallbacks(monkeypatch):
    monkeypatch.setattr(solve, "_can_factorize", lambda problem, start: False)
    monkeypatch.setattr(SimplexSolver, "generate_points", lambda *args: iter(()))


def make_factor_problem(is_hinge):
    rng = np.random.default_rng(0)
    X, weights = encode_factors(*rng.zipf(1.3, (8, 700)) % 40), rng.choice([1.0, 2.5], 700)
    y = X @ rng.standard_normal(X.shape[1]) + 2 * rng.standard_t(3, 700)
    loss = make_hinge_loss(y - np.median(y), weights) if is_hinge else make_pinball_loss(y, 0.3, weights)
    return X, loss, make_penalty(X.shape[1], l1=1)


def test_random_paths_match_highs(seed):
    X, loss, penalty, intercept = draw_sparse_program(np.random.default_rng(seed))
    alphas, finalized_count = [4.0, 1.0, 0.3], 0
    reference_fun = [solve_with_highs(X, loss, penalty, alpha, intercept) for alpha in alphas]
    for result in generate_fits(X, loss, penalty, alphas, intercept, tol=1e-6):
        check_result(X, loss, penalty, alphas[finalized_count], result, reference_fun[finalized_count], tol=1e-6)
        finalized_count += result.finalized_count
    assert finalized_count == len(alphas)


@pytest.mark.parametrize(("is_hinge", "intercept"), [(False, True), (True, True), (False, False)])
def test_pdhg_alone_certifies_a_path_with_exact_zeros(is_hinge, intercept, monkeypatch):
    disable_fallbacks(monkeypatch)
    X, loss, penalty = make_factor_problem(is_hinge)
    *_, result = generate_fits(X, loss, penalty, np.geomspace(4, 1.3, 6), intercept, tol=1e-6)
    check_result(X, loss, penalty, 1.3, result, solve_with_highs(X, loss, penalty, 1.3, intercept), tol=1e-6)
    assert (result.w == 0).any() and np.abs(result.w[result.w != 0]).min() > 1e-5


def test_result_is_independent_of_units_and_threads(monkeypatch):
    disable_fallbacks(monkeypatch)
    X, loss, penalty = make_factor_problem(False)
    with threadpool_limits(2):
        *_, expected = generate_fits(X, loss, penalty, [1.3], tol=1e-6)
    with threadpool_limits(1):
        scaled_loss = loss._replace(target=loss.target * 2.0**40)
        *_, actual = generate_fits(X * 2.0**-60, scaled_loss, penalty, [1.3 * 2.0**-60], tol=1e-6)
    np.testing.assert_allclose(actual.w * 2.0**-100, expected.w, atol=1e-9)


@pytest.mark.parametrize("distance", [1e5, 1e9])
def test_outliers_do_not_loosen_the_tolerance(distance):
    X, loss, penalty = make_factor_problem(False)
    is_outlier = np.arange(X.shape[0]) % 100 == 0
    near_loss, far_loss = (loss._replace(target=loss.target + shift * is_outlier) for shift in (300.0, distance))
    *_, result = generate_fits(X, far_loss, penalty, [4.0], tol=1e-6)
    fun = compute_objective(X, near_loss, penalty, 4.0, result.w, result.b)
    assert fun == pytest.approx(solve_with_highs(X, near_loss, penalty, 4.0), rel=2e-6)


def test_iteration_count_does_not_exceed_max_iter():
    X, loss, penalty = make_factor_problem(False)
    *_, result = generate_fits(X, loss, penalty, [1.3], tol=1e-8, max_iter=2)
    assert result.iteration_count == 2


def test_simplex_finishes_if_pdhg_fails(monkeypatch):
    monkeypatch.setattr(solve, "_can_factorize", lambda problem, start: False)
    monkeypatch.setattr(PDHGSolver, "generate_points", lambda self, problem, point, tol: iter([(point, 1)]))
    X, loss, penalty = make_factor_problem(False)
    *_, result = generate_fits(X, loss, penalty, [4.0], tol=1e-6)
    check_result(X, loss, penalty, 4.0, result, solve_with_highs(X, loss, penalty, 4.0))


def test_column_limit_grows_from_a_cold_start(monkeypatch):
    disable_fallbacks(monkeypatch)
    monkeypatch.setattr(pdhg, "_get_column_limit", lambda point: 2 * np.count_nonzero(point.w) + 5)
    X, loss, penalty = make_factor_problem(False)
    *_, result = generate_fits(X, loss, penalty, [3.0])
    check_result(X, loss, penalty, 3.0, result, solve_with_highs(X, loss, penalty, 3.0))


def test_unpenalized_fit_switches_to_interior_points(monkeypatch):
    monkeypatch.setattr(SimplexSolver, "generate_points", lambda *args: pytest.fail("expected no pivots"))
    X, loss, penalty = make_factor_problem(False)
    *_, result = generate_fits(X, loss, penalty, [0.0])
    check_result(X, loss, penalty, 0.0, result, solve_with_highs(X, loss, penalty, 0.0))
