"""Non-convex terms against brute force, their solvers, and proximal gradient methods with an iterative prox."""

import itertools

import cvxpy as cp
import numpy as np
import pytest
import scipy.integrate

import proxkit as pk

GRID = np.linspace(0, 12, 24001)
SLOPES = {  # The derivative of each penalty, as its paper defines it.
    pk.MCP(0.8, 2.5): np.maximum(0.8 - GRID / 2.5, 0),
    pk.SCAD(0.8, 3.0): np.where(GRID <= 0.8, 0.8, np.maximum(2.4 - GRID, 0) / 2),
}
PENALTIES = {f: scipy.integrate.cumulative_trapezoid(s, GRID, initial=0) for f, s in SLOPES.items()}
PENALTIES[pk.L0(0.8)] = 0.8 * (GRID > 0)


def solve(objective, x0=None, **options):
    result = pk.minimize(objective, x0, **options)
    assert (result.success, result.status, result.gap) == (True, "stationary", None)
    return result


def make_regression(seed, shape=(30, 9), noise=0.5):
    rng = np.random.default_rng(seed)
    A = rng.standard_normal(shape) + rng.standard_normal((shape[0], 1))
    return A, A[:, :3] @ [3.0, -2.0, 2.0] + noise * rng.standard_normal(shape[0])


@pytest.mark.parametrize("f", PENALTIES, ids=repr)
@pytest.mark.parametrize("step", [0.3, 1.9, 2.0, 2.5, 2.7, 4.0, 30.0])
def test_prox_attains_the_minimum_on_a_grid(f, step):
    v = np.linspace(-9, 9, 73)
    p, values = f.prox(v, step), PENALTIES[f]
    minima = (step * values + (GRID - np.abs(v)[:, None]) ** 2 / 2).min(axis=1)
    np.testing.assert_allclose(step * np.interp(np.abs(p), GRID, values) + (p - v) ** 2 / 2, minima, atol=1e-5)
    assert f(v) == pytest.approx(np.interp(np.abs(v), GRID, values).sum())
    np.testing.assert_allclose((2 * f).prox(1j * v, np.full(73, step / 2)), 1j * p, atol=1e-12)
    np.testing.assert_allclose((f + pk.SquaredL2(0.5 / step)).prox(2 * v, 2 * step * 1.0), f.prox(v / 1.5, step / 1.5))


def test_convexity_propagates_and_convex_rules_do_not_apply():
    for f in (2 * pk.MCP().shift(1.0), pk.L1() + pk.L0(), pk.SeparableSum([pk.L1(), pk.SCAD()], [1, 1])):
        assert not f.traits.is_convex
    assert not (pk.MCP() + pk.Box(1, 2)).traits.has_prox and (pk.L1() + pk.Box(1, 2)).traits.is_convex


@pytest.mark.parametrize(
    "call",
    [
        lambda: pk.L0().conjugate(),
        lambda: pk.MCP().smoothed(1.0),
        lambda: pk.SCAD().subdifferential([0.0]),
        lambda: pk.L0() <= 2,
        lambda: pk.Distance(pk.Cardinality(1)),
        lambda: (pk.L0() + pk.TotalVariation()).prox([1.0, 2.0]),
        lambda: pk.minimize(pk.SquaredL2() + pk.L0(), [1.0], method="admm"),
        lambda: pk.minimize(pk.L1().compose([[1.0, 2.0]]) + pk.L0()),
        lambda: pk.minimize_network([pk.L0(), pk.L1()], [(0, 1)], [1.0]),
        lambda: pk.SparseGLM("squared", pk.MCP()).fit(np.eye(3), np.arange(3.0)),
    ],
)
def test_convex_operation_is_refused(call):
    with pytest.raises(ValueError, match="convex"):
        call()


@pytest.mark.parametrize("seed", range(5))
def test_best_subset_matches_enumeration(seed):
    A, b = make_regression(seed)
    A *= 10.0 ** np.arange(-4, 5)
    subsets = itertools.chain.from_iterable(itertools.combinations(range(9), k) for k in range(1, 6))
    losses = {s: np.linalg.lstsq(A[:, s], b)[1][0] / 2 for s in subsets}
    best_of_three = min(loss for s, loss in losses.items() if len(s) == 3)
    assert solve(pk.LeastSquares(A, b) + pk.Cardinality(3)).fun == pytest.approx(best_of_three)
    assert solve(pk.LeastSquares(A, b) + 2 * pk.L0()).fun == pytest.approx(
        min(v + 2 * len(s) for s, v in losses.items())
    )


@pytest.mark.parametrize("method", ["ista", "fista"])
@pytest.mark.parametrize("f", [pk.MCP(2.0, 0.5), pk.SCAD(1.0), pk.L0(0.5), pk.Cardinality(3)], ids=repr)
def test_steps_are_monotone_and_end_at_a_stationary_point(f, method):
    A, b = make_regression(0, (60, 20), noise=0.05)
    result = solve(pk.LeastSquares(A, b) + f, method=method, history=True)
    assert (np.diff(result.history.fun) <= 1e-9).all()
    gradient = A.T @ (A @ result.x - b)
    np.testing.assert_allclose(f.prox(result.x - 1e-4 * gradient, 1e-4), result.x, atol=1e-9)


def test_short_step_is_not_a_success():
    objective = pk.LeastSquares(*make_regression(0)) + pk.MCP()
    with pytest.warns(pk.ConvergenceWarning):
        assert not pk.minimize(objective, np.ones(9), method=pk.FISTA(step=1e-30)).success


def test_rank_constraint_completes_a_matrix():
    rng = np.random.default_rng(0)
    truth, is_observed = rng.standard_normal((30, 2)) @ rng.standard_normal((2, 25)), rng.random((30, 25)) < 0.45
    result = solve(pk.SquaredL2(1.0 * is_observed).shift(truth * is_observed) + pk.Rank(2))
    np.testing.assert_allclose(result.x, truth, atol=1e-6)


def test_prox_and_projection_oracles_match_the_convex_solution():
    loss = pk.LeastSquares(*make_regression(0))
    for oracle, f in [(pk.Prox(pk.L1(4.0).prox), pk.L1(4.0)), (pk.Indicator(pk.L2Ball().prox), pk.L2Ball())]:
        result = solve(loss + oracle)
        np.testing.assert_allclose(result.x, pk.minimize(loss + f, tol=1e-12).x, atol=1e-5)
        assert result.fun == loss(result.x)


@pytest.mark.parametrize("method", ["ista", "fista"])
def test_iterative_prox_has_a_valid_gap(method):
    rng = np.random.default_rng(0)
    A, x = rng.standard_normal((50, 36)), cp.Variable((6, 6))
    b = A @ np.kron(rng.random((2, 2)), np.ones((3, 3))).ravel() + 0.3 * rng.standard_normal(50)
    differences = cp.vstack([x[1:] - x[:-1], np.zeros((1, 6))]), cp.hstack([x[:, 1:] - x[:, :-1], np.zeros((6, 1))])
    variation = cp.sum(cp.norm(cp.vstack([cp.vec(d, "C") for d in differences]), axis=0))
    optimum = cp.Problem(cp.Minimize(cp.sum_squares(A @ cp.vec(x, "C") - b) / 2 + 2 * variation)).solve(cp.CLARABEL)
    result = pk.minimize(pk.LeastSquares(A, b) + 2 * pk.TotalVariation(), np.zeros((6, 6)), method=method)
    assert result.status == "converged" and result.gap <= 1e-6 * result.fun
    assert -1e-6 <= result.fun - optimum <= result.gap + 1e-7


def test_constraint_alone_projects_the_initial_point():
    result = pk.minimize(pk.Cardinality(1), [1.0, 2.0])
    assert (result.status, result.x.tolist()) == ("stationary", [0, 2])
