"""Every sum of catalog functions has a gap under the first-order methods, and it bounds the error that CVXPY shows."""

import warnings

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import aslinearoperator

import proxkit as pk
from tests.functions.cases import CASES
from tests.reference import solve_with_cvxpy

# A user's callables are not known to be convex, and a maximum of smooth functions has no exact prox.
GAP_CASES = {name: case for name, case in CASES.items() if name not in ("own-smooth", "own-prox", "max")}
VECTOR_CASES = [case for case in GAP_CASES.values() if case.shape == (6,)]


def assert_gap_bounds_error(objective, x0, optimum, method="primal-dual"):
    """Check the gap at the solution, and the lower bound of a run that is stopped early."""
    slack = 3e-8 * max(abs(optimum), 1)
    result = pk.minimize(objective, x0, method=method, max_iter=20_000)
    assert result.success and result.gap is not None
    assert result.fun - result.gap <= optimum + slack
    assert result.fun == pytest.approx(optimum, rel=1e-5, abs=slack)
    with warnings.catch_warnings(action="ignore", category=pk.ConvergenceWarning):
        result = pk.minimize(objective, x0, method=method, max_iter=12)
    assert result.gap is None or result.fun - result.gap <= optimum + slack


@pytest.mark.parametrize("name", GAP_CASES)
def test_each_function_with_a_data_term(name):
    f, formula, constraints, shape = GAP_CASES[name]
    rng, u = np.random.default_rng(1), cp.Variable(shape)
    A, b = rng.standard_normal((20, u.size)), 3 * rng.standard_normal(20)
    optimum = solve_with_cvxpy(cp.norm2(A @ cp.vec(u, order="C") - b) + formula(u) / 3, constraints(u))
    assert_gap_bounds_error(pk.L2Norm().compose(aslinearoperator(A), b) + f / 3, np.zeros(shape), optimum)


@pytest.mark.parametrize("seed", range(10))
def test_random_sums_of_composed_functions(seed):
    rng, u = np.random.default_rng(seed), cp.Variable(7)
    A, b, center = rng.standard_normal((10, 7)), 3 * rng.standard_normal(10), rng.standard_normal(7)
    objective, cost, constraints = pk.Huber(1.0).compose(A, b), cp.sum(cp.huber(A @ u - b, 1.0)) / 2, []
    if rng.random() < 0.5:
        objective, cost = pk.LeastSquares(A, b), cp.sum_squares(A @ u - b) / 2
    for index in rng.choice(len(VECTOR_CASES), 3):
        f, formula, constrain, _ = VECTOR_CASES[index]
        B, weight = rng.standard_normal((6, 7)), rng.uniform(0.05, 0.3)
        c = B @ center - f.prox(rng.random(6), 0.1)  # The center is feasible.
        objective += weight * f.compose([B, sp.csr_array(B), aslinearoperator(B)][rng.integers(3)], c)
        cost, constraints = cost + weight * formula(B @ u - c), constraints + constrain(B @ u - c)
    objective, constraints = objective + pk.L2Ball(5).shift(center), [*constraints, cp.norm2(u - center) <= 5]
    assert_gap_bounds_error(objective, None, solve_with_cvxpy(cost, constraints), ["admm", "primal-dual"][seed % 2])


@pytest.mark.parametrize("method", ["fista", "ista", "davis-yin", "douglas-rachford", "admm"])
def test_quadratic_program_with_a_singular_hessian(method):
    rng, u = np.random.default_rng(0), cp.Variable(8)
    F, q, E = rng.standard_normal((4, 8)), rng.uniform(0.5, 1, 8), rng.uniform(0.5, 1, 8)
    optimum = solve_with_cvxpy(cp.sum_squares(F @ u) / 2 + q @ u, [u >= 0, E @ u == 1])
    assert_gap_bounds_error(pk.Quadratic(F.T @ F, q) + pk.NonNegative() + pk.Hyperplane(E, 1), None, optimum, method)


@pytest.mark.parametrize("weights", [1.0, np.arange(6.0)])
def test_smooth_black_box_with_a_lower_bound(weights):
    rng, u = np.random.default_rng(0), cp.Variable(6)
    A, b = rng.standard_normal((20, 6)), rng.standard_normal(20)
    oracles = lambda z: np.sum(np.logaddexp(0, z)), lambda z: 1 / (1 + np.exp(-z))
    optimum = solve_with_cvxpy(2 * cp.sum(cp.logistic(A @ u - b)) + cp.norm1(cp.multiply(weights, u)))
    objective = 2 * pk.Smooth(*oracles, lower_bound=0).compose(A, b) + pk.L1(weights)
    if np.all(weights):
        assert_gap_bounds_error(objective, None, optimum, "auto")
    result = pk.minimize(objective)  # With an unpenalized entry, scaling gives no bound and the residual decides.
    assert result.success and result.fun == pytest.approx(optimum, rel=1e-6)
    assert pk.minimize(pk.Smooth(*oracles).compose(A, b) + pk.L1(weights)).gap is None


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_negligible_rows_distant_bounds_and_units(scale):
    rng, u = np.random.default_rng(0), cp.Variable(8)
    A, b, G = rng.standard_normal((12, 8)), rng.standard_normal(12), rng.standard_normal((5, 8))
    A[:2] *= 1e-17
    optimum = solve_with_cvxpy(cp.sum_squares(A @ u - b) / 2 + cp.norm1(G @ u), [u >= 0])
    units = scale * np.logspace(-2, 2, 8)
    objective = pk.LeastSquares(A * units, b) + pk.L1().compose(G * units) + pk.NonNegative()
    assert_gap_bounds_error(objective + pk.NonNegative().compose(G * units, -1e15), None, optimum, "admm")


def test_complex_data():
    rng, u = np.random.default_rng(0), cp.Variable(6, complex=True)
    A, D = (rng.standard_normal((rows, 6, 2)) @ [1, 1j] for rows in (4, 8))
    b = rng.standard_normal((4, 2)) @ [1, 1j]
    optimum = solve_with_cvxpy(cp.norm1(D @ u), [cp.norm2(A @ u - b) <= 0.5])
    assert_gap_bounds_error(pk.L1().compose(D) + pk.L2Ball(0.5).compose(A, b), None, optimum)


def test_total_generalized_variation_stops_soon_after_it_is_accurate():
    rng, n = np.random.default_rng(0), 150
    y, u, w = abs(np.linspace(-1, 2, n)) + 0.1 * rng.standard_normal(n), cp.Variable(n), cp.Variable(n - 1)
    cost = cp.sum_squares(u - y) / 2 + 0.2 * cp.norm1(cp.diff(u) - w) + 0.6 * cp.norm1(cp.diff(w))
    D, E = (sp.eye_array(size - 1, size, k=1) - sp.eye_array(size - 1, size) for size in (n, n - 1))
    objective = pk.LeastSquares(sp.eye_array(n, 2 * n - 1), y) + pk.L1(0.2).compose(
        sp.hstack([D, -sp.eye_array(n - 1)])
    )
    objective += pk.L1(0.6).compose(sp.hstack([sp.csr_array((n - 2, n)), E]))
    result = pk.minimize(objective, method="primal-dual", tol=1e-4, history=True)
    errors = result.history.fun / solve_with_cvxpy(cost) - 1
    assert result.success and errors[-1] * result.fun <= result.gap + 1e-8
    assert result.nit <= 2 * np.argmax(errors <= 1e-4)


@pytest.mark.parametrize("scale", [1e-8, 1.0, 1e8])
def test_barriers_need_no_initial_point(scale):
    rng, u = np.random.default_rng(0), cp.Variable(5)
    G, center = rng.standard_normal((20, 5)), 10 * rng.standard_normal(5)
    h, counts = G @ center + rng.uniform(0.1, 1, 20), rng.poisson(3, 20) + 1.0
    optimum = solve_with_cvxpy(-cp.sum(cp.log(h - G @ u)))
    result = pk.minimize(pk.LogBarrier().compose(-G, -scale * h), method="fista", tol=1e-9)
    assert result.success and result.fun + 20 * np.log(scale) == pytest.approx(optimum, abs=1e-5)
    optimum = solve_with_cvxpy(cp.sum(cp.kl_div(h - G @ u, counts)))
    result = pk.minimize(pk.KullbackLeibler(scale * counts).compose(-G, -scale * h), method="fista")
    assert result.success and result.fun == pytest.approx(scale * optimum, rel=1e-5)
    S = np.cov(G.T)
    result = pk.minimize(pk.NegativeLogDet() + pk.Linear(scale * S), method="fista", tol=1e-9)
    assert result.success
    np.testing.assert_allclose(scale * result.x, np.linalg.inv(S), atol=5e-3)


def test_initial_point_outside_a_composed_barrier_is_moved_inside():
    objective = pk.LogBarrier().compose(np.array([[1.0, 1.0], [-1.0, 0.0], [0.0, -1.0]]), [9, -6, -6])
    np.testing.assert_allclose(pk.minimize(objective, [0.0, 0.0], method="fista", tol=1e-9).x, [5, 5], atol=1e-3)


def build_unsolvable_problems():
    rng = np.random.default_rng(0)
    A, G, c = rng.standard_normal((3, 8)), rng.standard_normal((5, 8)), rng.standard_normal(8)
    operator, identity = aslinearoperator(G), np.eye(3)
    return [
        (pk.L1() + pk.Box(None, -1).compose(np.vstack([G, -G.sum(axis=0)])), "infeasible"),
        (pk.L2Ball(1e-2) + pk.LinfBall(0.1).compose(operator, 1.0), "infeasible"),
        (pk.NegativeEntropy() + pk.Box(None, -1).compose(abs(G)), "infeasible"),
        (pk.PSDCone() + pk.L2Ball(0.5).shift(-identity), "infeasible"),
        (pk.Linear(c) + pk.Box(1, 2).compose(A) + pk.Box(-2, -1).compose(A), "infeasible"),
        (pk.Linear(c) + pk.LeastSquares(A, 1.0) + pk.Box(1, 2).compose(G[:2]), "unbounded"),
        (pk.Quadratic(aslinearoperator(A.T @ A), c) + pk.L1(0.01), "unbounded"),
        (pk.Linear(c) + pk.L2Norm(0.1) + pk.Affine(A, 1.0), "unbounded"),
        (pk.SumLargest().compose(operator, 1.0), "unbounded"),
        (pk.Linear(np.diag([1.0, 1.0, -1.0])) + pk.PSDCone(), "unbounded"),
    ]


@pytest.mark.parametrize(("objective", "status"), build_unsolvable_problems())
def test_certificates_of_unsolvable_problems(objective, status):
    problem = pk.CompositeProblem(objective, np.zeros(objective.domain.shape))
    for method in ["primal-dual", "admm", *["fista"] * (problem.smooth_prox_split is not None)]:
        with pytest.warns(pk.ConvergenceWarning, match=status):
            assert pk.minimize(objective, method=method, max_iter=2000).status == status


@pytest.mark.parametrize(
    "objective",
    [
        pk.Linear([1.0, -1.0]) + pk.SquaredL2(1e-9),
        pk.Linear([1.0, -1.0]) + pk.Box(-1e9, 1e9).compose(np.array([[1.0, 2.0], [3.0, 1.0]])),
        pk.L1() + pk.Box([1, -np.inf], [np.inf, 0]).compose(np.array([[1.0, 1 + 1e-6], [1.0, 1.0]])),
    ],
)
def test_distant_solution_gives_no_certificate(objective):
    for method in ("primal-dual", "admm"):
        with warnings.catch_warnings(action="ignore", category=pk.ConvergenceWarning):
            assert pk.minimize(objective, method=method, max_iter=600).status in ("converged", "max_iter")
