"""Worked examples, and the theoretical convergence rates."""

import itertools
from fractions import Fraction

import cvxpy as cp
import numpy as np
import pylops
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize as scipy_minimize
from scipy.special import expit

import proxkit as pk
from tests.reference import solve_with_cvxpy

TEXTBOOK_LOSS = pk.LeastSquares(np.diag([1.0, 2.0]), [3, -2])
FIRST_ORDER_METHODS = [
    "ista",
    "fista",
    pk.ProximalGradient(backtracking=False),
    pk.ProximalGradient(backtracking=False, precondition=False),
    *(pk.FISTA(momentum=m, restart=r, monotone=o) for m, r, o in itertools.product("tk", [True, False], [True, False])),
]


def make_seeded_lasso():
    rng = np.random.RandomState(42)
    A, x = rng.randn(100, 50), np.zeros(50)
    x[:10] = rng.randn(10)
    return pk.LeastSquares(A, A @ x + 0.1 * rng.randn(100)), 282.5186356


def record_history(objective, x0, method, max_iter):
    with pytest.warns(pk.ConvergenceWarning):
        return pk.minimize(objective, x0, method=method, max_iter=max_iter, tol=0, history=True).history


def test_textbook_problem_iterates():
    history = record_history(TEXTBOOK_LOSS + pk.L1(), [0, 0], pk.ProximalGradient(step=0.25), 2)
    assert_array_equal(history.x, [[0, 0], [0.5, -0.75], [0.875, -0.75]])
    assert_allclose(history.fun, [6.5, 4.5, 4.0078125], rtol=1e-15)


@pytest.mark.parametrize("method", ["auto", "coordinate", *FIRST_ORDER_METHODS])
@pytest.mark.parametrize("weight", [0, 0.5, 1, 3, 3.5, 4, 7])
def test_textbook_problem_for_any_weight(method, weight):
    optimum = np.array([max(3 - weight, 0), -max(1 - weight / 4, 0)])
    for smooth in (TEXTBOOK_LOSS, pk.Quadratic(np.diag([1, 4]), [-3, 4])):
        x = pk.minimize(smooth + weight * pk.L1(), method=method, tol=1e-13).x
        assert_allclose(x, optimum, atol=1e-5)
        assert_array_equal(x == 0, optimum == 0)


@pytest.mark.parametrize("method", ["auto", *FIRST_ORDER_METHODS])
def test_seeded_lasso(method):
    result = pk.minimize(make_seeded_lasso()[0] + 0.1 * pk.L1(), method=method)
    assert -1e-10 <= result.fun - 1.0432145707 <= result.gap + 1e-10 <= 1.1e-6
    assert np.count_nonzero(result.x) == 47


def test_power_iteration_bounds_the_lipschitz_constant_from_above():
    loss, lipschitz = make_seeded_lasso()
    assert lipschitz <= loss.get_gradient_lipschitz_constant() <= 1.03 * lipschitz


@pytest.mark.parametrize("fraction", [0.3, 1, 1.9])
def test_each_step_has_sufficient_decrease(fraction):
    loss, lipschitz = make_seeded_lasso()
    history = record_history(loss + 0.1 * pk.L1(), None, pk.ProximalGradient(step=fraction / lipschitz), 60)
    guaranteed_decrease = (lipschitz / fraction - lipschitz / 2) * np.sum(np.diff(history.x, axis=0) ** 2, axis=1)
    assert (-np.diff(history.fun) >= guaranteed_decrease - 1e-12).all()


@pytest.mark.parametrize(("momentum", "monotone"), [(None, False), *itertools.product("tk", [False, True])])
def test_rates_hold_at_every_iteration(momentum, monotone):
    # A chain is the worst case, so a method without working momentum violates the faster bound.
    A = (np.eye(401, 400) - np.eye(401, 400, -1)) / 2
    objective, k = pk.LeastSquares(A, np.eye(401)[0]) + 1e-6 * pk.L1(), np.arange(1, 2001)
    reference = pk.minimize(objective, tol=1e-12)
    method = (
        pk.FISTA(step=1, momentum=momentum, restart=False, monotone=monotone)
        if momentum
        else pk.ProximalGradient(step=1)
    )
    errors = record_history(objective, None, method, 2000).fun[1:] - reference.fun
    fista_bound, ista_bound = 2 * reference.x @ reference.x / (k + 1) ** 2, reference.x @ reference.x / (2 * k)
    assert (errors <= (fista_bound if momentum else ista_bound)).all()
    assert momentum or (errors > fista_bound).any()


@pytest.mark.parametrize("momentum", ["t", "k"])
def test_momentum_follows_its_rule(momentum):
    x = y = t = 1.0
    expected = [x]
    for k in range(1, 8):
        previous, x, t, previous_t = x, 0.9 * y, (1 + (1 + 4 * t * t) ** 0.5) / 2, t
        y = x + ((previous_t - 1) / t if momentum == "t" else (k - 1) / (k + 2)) * (x - previous)
        expected.append(x)
    history = record_history(0.5 * pk.SquaredL2(), [1.0], pk.FISTA(step=0.1, momentum=momentum, restart=False), 7)
    assert_allclose(history.x[:, 0], expected)


def test_monotone_never_increases_and_restart_saves_iterations():
    loss, lipschitz = make_seeded_lasso()

    def solve_with_options(**options):
        return pk.minimize(loss + 0.1 * pk.L1(), method=pk.FISTA(step=1 / lipschitz, **options), history=True)

    assert np.diff(solve_with_options(restart=False).history.fun).max() > 1e-6
    assert np.diff(solve_with_options(restart=False, monotone=True).history.fun).max() < 1e-14
    assert solve_with_options().nit < 0.7 * solve_with_options(restart=False).nit


def test_preconditioning_solves_badly_scaled_columns():
    rng = np.random.default_rng(0)
    objective = pk.LeastSquares(rng.standard_normal((60, 20)) * np.logspace(-3, 3, 20), rng.standard_normal(60))
    assert pk.minimize(objective, method="fista", max_iter=100).success
    with pytest.warns(pk.ConvergenceWarning):
        pk.minimize(objective, method=pk.FISTA(precondition=False), max_iter=1000)


def test_proximal_point():
    history = pk.minimize(pk.L1(), [2.5, -1], method=pk.ProximalPoint(step=1), history=True).history
    assert_array_equal(history.x, [[2.5, -1], [1.5, 0], [0.5, 0], [0, 0]])
    result = pk.minimize(TEXTBOOK_LOSS + pk.SquaredL2(0.5), method="proximal-point", tol=1e-14)
    assert_allclose(result.x, [1.5, -0.8], atol=1e-6)


@pytest.mark.parametrize("lipschitz", [None, 1e-3, 1e9])
@pytest.mark.parametrize("method", ["ista", "fista"])
def test_user_logistic_loss_with_any_declared_lipschitz_constant(method, lipschitz):
    rng = np.random.default_rng(0)
    A = rng.standard_normal((80, 10))
    A *= np.sign(A[:, :1] + rng.standard_normal((80, 1)))
    loss = pk.Smooth(lambda x: np.logaddexp(0, -A @ x).sum(), lambda x: -A.T @ expit(-A @ x), lipschitz)
    result = pk.minimize(loss + 2 * pk.L1() + pk.Box(-0.1, 0.8), np.zeros(10), method=method)
    u = cp.Variable(10)
    assert_allclose(
        result.fun, solve_with_cvxpy(cp.sum(cp.logistic(-A @ u)) + 2 * cp.norm1(u), [u >= -0.1, u <= 0.8]), rtol=1e-8
    )
    assert result.x.max() == 0.8 and result.violation == 0


@pytest.mark.parametrize(
    ("fun", "grad", "x0", "optimum"),
    [
        (lambda x: np.sum(np.exp(x) - 2 * x), lambda x: np.exp(x) - 2, [40.0, -30], np.log(2)),
        (lambda x: np.sum(x - np.log(x)), lambda x: 1 - 1 / x, [50.0, 1e-3], 1),
        (lambda x: np.sum(x**4), lambda x: 4 * x**3, [1.0, -3], 0),
        (lambda x: np.sum(np.hypot(1, x - 5)), lambda x: (x - 5) / np.hypot(1, x - 5), [1e4, 0], 5),
        (lambda x: np.sum((x - 1) ** 2) + 1e15, lambda x: 2 * (x - 1), [0.0, 9], 1),
        (lambda x: np.sum((x - 1e9) ** 2), lambda x: 2 * (x - 1e9), [1e9 - 3, 1e9], 1e9),
        (lambda x: np.sum((x - 1) ** 2), lambda x: 2 * (x - 1), [1.0, 1], 1),
    ],
)
def test_gradient_descent_far_from_quadratic(fun, grad, x0, optimum):
    for method in ("ista", "fista"):
        assert_allclose(pk.minimize(pk.Smooth(fun, grad), x0, method=method).x, optimum, atol=2e-5, rtol=0)


@pytest.mark.parametrize("size", [1e4, 1e7])
def test_a_large_solution_does_not_loosen_the_test_of_a_black_box(size):
    rng = np.random.default_rng(0)
    A, noise = rng.standard_normal((50, 20)), rng.standard_normal(50)
    b = A @ np.full(20, size) + noise
    result = pk.minimize(pk.Smooth(lambda x: np.sum((A @ x - b) ** 2) / 2, lambda x: A.T @ (A @ x - b)), np.zeros(20))
    assert_allclose(result.fun, np.linalg.lstsq(A, noise)[1][0] / 2, rtol=1e-6)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_black_box_with_a_timestamp_column_is_solved_or_reports_failure():
    A, b = np.c_[np.ones(200), 1.7e9 + np.linspace(0, 3600, 200)], np.linspace(0, 10, 200)
    loss = pk.Smooth(lambda x: np.sum((A @ x - b) ** 2) / 2, lambda x: A.T @ (A @ x - b))
    result = pk.minimize(loss, np.zeros(2), max_iter=3000)
    assert result.fun < 1e-6 or not result.success


@pytest.mark.parametrize("method", ["coordinate", "fista"])
def test_gap_of_an_ill_conditioned_quadratic_covers_its_rounding(method):
    A, b = np.vander(np.linspace(0, 1, 100), 10), np.random.default_rng(0).standard_normal(100)
    Q, q = A.T @ A, -A.T @ b
    with pytest.warns(pk.ConvergenceWarning, match="certified gap"):  # Its rounding error exceeds tol.
        x0 = pk.minimize(pk.Quadratic(Q, q)).x
        result = pk.minimize(pk.Quadratic(Q, q), x0, method=method, max_iter=1000)
    exact, x = np.vectorize(Fraction), np.vectorize(Fraction)(result.x)
    gradient = (exact(Q) @ x + exact(q)).astype(float)  # The exact gradient gives the exact error.
    assert gradient @ np.linalg.solve(Q, gradient) / 2 <= result.gap


def test_complex_data_use_the_modulus():
    rng = np.random.default_rng(0)
    A, b = rng.standard_normal((20, 8, 2)) @ [1, 1j], rng.standard_normal((20, 2)) @ [1, 1j]
    weights, z, u = np.r_[0, np.full(7, 6.0)], cp.Variable(8, complex=True), cp.Variable(8)
    result = pk.minimize(pk.LeastSquares(A, b) + pk.L1(weights))
    assert (
        -1e-8 <= result.fun - solve_with_cvxpy(cp.sum_squares(A @ z - b) / 2 + weights @ cp.abs(z)) <= result.gap + 1e-8
    )
    result = pk.minimize(pk.LeastSquares(A, b) + pk.NonNegative(), np.full(8, 1j))
    assert result.x.dtype == float
    assert -1e-8 <= result.fun - solve_with_cvxpy(cp.sum_squares(A @ u - b) / 2, [u >= 0]) <= result.gap + 1e-8


def test_shape_comes_from_x0_else_the_operator():
    blur = pylops.Diagonal(np.arange(1.0, 7).reshape(2, 3))
    assert_allclose(pk.minimize(pk.LeastSquares(blur, np.ones((2, 3))), tol=1e-14).x, 1 / blur.diag, rtol=1e-6)
    result = pk.minimize(pk.LeastSquares(np.eye(6), np.ones(6)) + pk.L1(np.ones((3, 2))), np.zeros((3, 2)))
    assert result.x.shape == (3, 2)


def test_several_squares_and_shifts():
    rng = np.random.default_rng(0)
    A, B, b, c = (
        rng.standard_normal((9, 4)),
        rng.standard_normal((3, 4)),
        rng.standard_normal(9),
        rng.standard_normal(4),
    )
    u = cp.Variable(4)
    smooth = 3 * pk.LeastSquares(A, b) + pk.SquaredL2().compose(B, 1) + 0.2 * pk.SquaredL2().shift(c)
    formula = 1.5 * cp.sum_squares(A @ u - b) + cp.sum_squares(B @ u - 1) + 0.2 * cp.sum_squares(u - c)
    for penalty, term, method in (
        (pk.L1(), cp.norm1(u), "coordinate"),
        (pk.L1(9).shift(c), 9 * cp.norm1(u - c), "interior-point"),
    ):
        result = pk.minimize(smooth + penalty)
        assert result.method == method
        assert -1e-8 <= result.fun - solve_with_cvxpy(formula + term) <= result.gap + 1e-8


def test_singular_quadratic_that_is_bounded_by_its_penalty():
    Q, q = np.diag([1.0, 0, 0]), np.array([-2, 0.5, -3])
    result = pk.minimize(pk.Quadratic(Q, q) + pk.L1() + pk.Box(None, 4))
    assert_allclose(result.x, [1, 0, 4], atol=1e-5)
    split = scipy_minimize(lambda x: x @ Q @ x / 2 + q @ x + x.sum(), np.ones(3), bounds=[(0, 4)] * 3)
    assert_allclose(result.fun, split.fun)
