"""The bundle, smoothing and subgradient methods report success only at a minimizer."""

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import nnls

import proxkit as pk
from proxkit.solvers.least_distance import solve_least_distance
from tests.reference import solve_with_cvxpy
from tests.solving.black_box_problems import KINDS, draw_problem

ignore_convergence_warnings = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def make_regression(seed=0, shape=(100, 8)):
    rng = np.random.default_rng(seed)
    A = np.c_[np.ones(shape[0]), rng.standard_normal((shape[0], shape[1] - 1))]
    return A, A @ rng.standard_normal(shape[1]) + rng.standard_normal(shape[0])


def make_l1_oracle(A, b):
    return pk.Nonsmooth(lambda x: np.abs(A @ x - b).sum(), lambda x: A.T @ np.sign(A @ x - b))


def solve_l1_regression(A, b):
    return solve_with_cvxpy(cp.norm1(A @ cp.Variable(A.shape[1]) - b))


def assert_solved(result, objective, optimum):
    assert result.success and objective(result.x) <= optimum * (1 + 1e-6)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("unbounded", "scaled_constrained")])
@pytest.mark.parametrize("problem_seed", range(5))
def test_bundle_solves_transformed_problems(kind, problem_seed):
    problem = draw_problem(kind, problem_seed)
    result = pk.minimize(problem.objective, problem.x0)
    assert result.method == "bundle" and result.success and problem.is_solution(result.x), problem.description


# Draw 1 is omitted for time: its ellipsoid has only an iterated projection, which is slow in mixed units.
@pytest.mark.parametrize("problem_seed", [0, 2, 3, 4, 5, 12])
def test_bundle_solves_constrained_problems_in_mixed_units(problem_seed):
    problem = draw_problem("scaled_constrained", problem_seed)
    result = pk.minimize(problem.objective, problem.x0)
    assert result.success and problem.is_solution(result.x), problem.description


@pytest.mark.parametrize("problem_seed", [0, 1, 2, 3, 14])
def test_bundle_warns_on_an_unbounded_black_box(problem_seed):
    problem = draw_problem("unbounded", problem_seed)
    with pytest.warns(pk.ConvergenceWarning):
        assert not pk.minimize(problem.objective, problem.x0, max_iter=1000).success


def test_bundle_with_large_target_offset():
    A, b = make_regression()
    objective = make_l1_oracle(A, b + 1.7e9)
    assert_solved(pk.minimize(objective, np.zeros(8)), objective, solve_l1_regression(A, (b + 1.7e9) - 1.7e9))


def test_bundle_with_large_x0():
    (A, b), u = make_regression(), cp.Variable(8)
    objective = pk.Nonsmooth(lambda x: np.abs(A @ x - b).sum() + x @ x, lambda x: A.T @ np.sign(A @ x - b) + 2 * x)
    optimum = solve_with_cvxpy(cp.norm1(A @ u - b) + cp.sum_squares(u))
    assert_solved(pk.minimize(objective, np.full(8, 1e6)), objective, optimum)


@pytest.mark.parametrize("method", ["bundle", "smoothing"])
def test_uncentered_column(method):
    A, b = make_regression(1)
    optimum = solve_l1_regression(A, b)
    A[:, 1] += 1e5
    objective = make_l1_oracle(A, b) if method == "bundle" else pk.L1().compose(A, b)
    assert_solved(pk.minimize(objective, np.zeros(8), method=method), objective, optimum)


@pytest.mark.parametrize("method", ["interior-point", "smoothing"])
def test_max_with_large_minimizer(method):
    centers, weights = np.random.default_rng(0).standard_normal((6, 300)), cp.Variable(6, nonneg=True)
    # The dual of the smallest enclosing ball.
    optimum = -solve_with_cvxpy(
        cp.sum_squares(weights @ centers) - weights @ (centers**2).sum(axis=1), [cp.sum(weights) == 1]
    )
    objective = pk.Max([pk.SquaredL2().shift(center + 1e5) for center in centers])
    result = pk.minimize(objective, np.zeros(300), method=method)
    assert_solved(result, objective, optimum)


@pytest.mark.parametrize("problem_seed", range(3))
@pytest.mark.parametrize("offset", [0, 1e4])
def test_bundle_does_not_converge_at_a_nonstationary_point(problem_seed, offset):
    """Robust phase retrieval is weakly convex, so a distant cut can cross it at any point."""
    rng = np.random.default_rng(problem_seed)
    A, signal = rng.standard_normal((160, 20)), rng.standard_normal(20)
    b = (A @ signal) ** 2
    b[:16] = 50 * abs(rng.standard_normal(16))
    objective = pk.Nonsmooth(
        lambda x: abs((A @ x) ** 2 - b).sum(), lambda x: 2 * A.T @ (np.sign((A @ x) ** 2 - b) * (A @ x))
    ).shift(offset)
    with pytest.warns(pk.ConvergenceWarning):
        result = pk.minimize(objective, offset + signal + 0.3 * rng.standard_normal(20), max_iter=400)
    assert not result.success and (offset or result.status == "nonconvex")


@pytest.mark.parametrize(("offset", "tol", "max_residual"), [(0, 0, 1e-11), (1e12, 1e-6, 1)])
def test_bundle_stalls_when_tol_is_below_the_rounding_error(offset, tol, max_residual):
    A, b = make_regression()
    objective, optimum = make_l1_oracle(A, b + offset), solve_l1_regression(A, (b + offset) - offset)
    with pytest.warns(pk.ConvergenceWarning):
        result = pk.minimize(objective, np.zeros(8), tol=tol)
    assert result.status == "stalled" and tol < result.residual <= max_residual
    assert result.fun / optimum - 1 <= result.residual + 1e-11  # CVXPY's tolerance.


@pytest.mark.parametrize("curvature", [0, 1])
def test_bundle_from_a_minimizer_where_the_objective_and_x_are_zero(curvature):
    objective = pk.Nonsmooth(
        lambda x: np.abs(x).sum() + curvature * x @ x, lambda x: np.where(x >= 0, 1, -1) + 2 * curvature * x
    )
    assert_solved(pk.minimize(objective, np.zeros(8)), objective, 0)


@pytest.mark.parametrize("dimension", [100, 600])
def test_bundle_needs_fewer_cuts_than_variables_on_a_smooth_function(dimension):
    A, b = make_regression(shape=(4 * dimension, dimension))
    objective = pk.Nonsmooth(lambda x: np.sum((A @ x - b) ** 2), lambda x: 2 * A.T @ (A @ x - b))
    result = pk.minimize(objective, np.zeros(dimension), method=pk.Bundle(size=50), max_iter=200)
    assert_solved(result, objective, objective(np.linalg.solve(A.T @ A, A.T @ b)))


@ignore_convergence_warnings
@pytest.mark.parametrize(("optimum_factor", "start", "is_success"), [(1, 0, True), (1, 1e12, True), (1.5, 0, False)])
def test_subgradient_compares_with_the_given_optimum_on_its_own_scale(optimum_factor, start, is_success):
    A, b = make_regression(shape=(40, 2))
    objective, optimum = make_l1_oracle(A, b), solve_l1_regression(A, b)
    x0 = np.linalg.lstsq(A, b)[0] + start
    method = pk.Subgradient(step=pk.steps.Polyak(optimum=optimum_factor * optimum))
    result = pk.minimize(objective, x0, method=method, tol=1e-4, max_iter=2000)
    assert result.success == is_success == (objective(result.x) <= optimum * (1 + 1e-4))


@pytest.mark.parametrize("shape", [(12, 5), (120, 60), (50, 90)])
@pytest.mark.parametrize("active_fraction", [0, 0.5, 1])
def test_least_distance_is_independent_of_its_warm_start(shape, active_fraction):
    rng = np.random.default_rng(0)
    normals = rng.standard_normal(shape)
    normals[1] = normals[0]
    bounds = normals @ rng.standard_normal(shape[1]) - rng.random(shape[0])
    point, multipliers = solve_least_distance(normals, bounds, rng.random(shape[0]) < active_fraction)
    is_tight = normals @ point - bounds <= 1e-9
    assert (normals @ point >= bounds - 1e-9).all() and (multipliers[~is_tight] == 0).all()
    assert_allclose(nnls(normals[is_tight].T, point)[1], 0, atol=1e-9)  # The remaining optimality condition.
