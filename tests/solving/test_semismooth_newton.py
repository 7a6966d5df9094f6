"""Sorted, fused, monotone and maximum penalties, on badly scaled columns, against CVXPY."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse as sp

import proxkit as pk
from tests.reference import solve_with_cvxpy


def draw_problem(seed):
    rng = np.random.default_rng([seed, 77])
    n, p = [(60, 12), (15, 30), (25, 25), (3, 4)][rng.integers(4)]
    A = rng.standard_normal((n, p)) + rng.choice([0, 3]) * rng.standard_normal((n, 1))
    A *= (rng.random(A.shape) < rng.choice([0.3, 1])) * 10 ** rng.uniform(-1, 1, p) ** rng.choice([1, 3])
    A[:, 0] = A[:, rng.choice([0, 1])] * rng.choice([1, 1, 0])
    b, u = A @ np.repeat(rng.standard_normal(p), 3)[:p] / 5 + rng.standard_normal(n), cp.Variable(p)
    scale, signs, weights = 10.0 ** rng.choice([0, -7, 7]), np.sign(b), np.sort(rng.random(p))[::-1]
    matrix = sp.csr_array(A / scale) if rng.random() < 0.3 else A / scale
    counts = rng.poisson(2, n)
    losses = [
        (pk.LeastSquares(matrix, b), cp.sum_squares(A @ u - b) / 2),
        (pk.Logistic(matrix, signs), cp.sum(cp.logistic(-(signs[:, None] * A) @ u))),
        (pk.Huber(0.5).compose(matrix, b), cp.sum(cp.huber(A @ u - b, 0.5)) / 2),
        (pk.SquaredHinge().compose(sp.diags_array(signs) @ matrix), cp.sum_squares(cp.pos(1 - signs[:, None] * A @ u))),
        (pk.LogPoisson(counts).compose(matrix), cp.sum(cp.exp(A @ u)) - counts @ A @ u),
    ]
    penalties = [
        (pk.SortedL1(weights), cp.dotsort(cp.abs(u), weights), []),
        (pk.L1() + pk.TotalVariation(), cp.norm1(u) + cp.tv(u), []),
        (pk.L1() + pk.TotalVariation() + pk.NonNegative(), cp.norm1(u) + cp.tv(u), [u >= 0]),
        (pk.LinfNorm(), cp.norm_inf(u), []),
        (pk.L1() + pk.MonotoneCone(), cp.norm1(u), [cp.diff(u) >= 0]),
        (pk.TotalVariation(), cp.tv(u), []),
    ]
    index = rng.integers(len(losses))
    (loss, formula), weight = losses[index], 10 ** rng.uniform(-2, 1)
    penalty, penalty_formula, constraints = penalties[
        rng.integers(len(penalties) - (index in (1, 3, 4)))
    ]  # Otherwise the data may be separable.

    def evaluate_reference(x):
        u.value = x / scale
        return (
            (formula + weight * penalty_formula).value
            if all(constraint.value() for constraint in constraints)
            else np.inf
        )

    solve_with_cvxpy(formula + weight * penalty_formula, constraints)
    # CVXPY's point may be slightly infeasible, with an objective below the optimum.
    feasible_point = (
        np.maximum.accumulate(u.value) if "Monotone" in repr(penalty) else u.value.clip(0 if constraints else None)
    )
    return loss + weight / scale * penalty, evaluate_reference(feasible_point * scale), evaluate_reference


def test_random_problems(seed):
    objective, optimum, evaluate_reference = draw_problem(seed)
    for method in {pk.explain(objective).method, "newton"}:
        result = pk.minimize(objective, method=method)
        assert method in ("clustered", "newton") and result.success
        value = evaluate_reference(result.x)
        assert value - optimum <= 1e-6 * abs(optimum) + 1e-9 and result.fun == pytest.approx(value, abs=1e-9, rel=1e-9)
        assert result.gap is None or result.fun - optimum <= result.gap + 1e-9 * abs(optimum)


def test_badly_scaled_correlated_columns_take_few_steps_and_cluster_exactly():
    rng = np.random.default_rng(0)
    A = (rng.standard_normal((200, 40)) + 3 * rng.standard_normal((200, 1))) * 10 ** rng.uniform(-1.5, 1.5, 40)
    objective = pk.LeastSquares(A, A @ np.repeat([0, 1, 0, -2], 10)) + 30 * (pk.L1() + pk.TotalVariation())
    result = pk.minimize(objective, method="newton", history=True)
    assert result.success and result.nit < 50 and len(set(result.x)) < 40
    fista_result = pk.minimize(objective, method="fista")
    assert fista_result.nit > 500 and fista_result.fun == pytest.approx(result.fun, rel=1e-6)


@pytest.mark.parametrize("shape", [(80, 10), (20, 40)])
def test_a_sorted_path_matches_cvxpy(shape):
    rng = np.random.default_rng(1)
    X = (rng.standard_normal(shape) + 2 * rng.standard_normal((shape[0], 1))) * 10 ** rng.uniform(-1, 1, shape[1])
    y, weights = X[:, 0] + rng.standard_normal(shape[0]), np.linspace(2, 1, shape[1])
    path = pk.fit_path(pk.SparseGLM("squared", pk.SortedL1(weights)), X, y, 30, 1e-4)
    w, b = cp.Variable(shape[1]), cp.Variable()
    for index in (3, 15, 29):
        formula = cp.sum_squares(y - X @ w - b) / (2 * len(y)) + path.alphas[index] * cp.dotsort(cp.abs(w), weights)
        optimum = solve_with_cvxpy(formula)
        w.value, b.value = path.coefs[[index]].toarray()[0], path.intercepts[index]
        assert formula.value - optimum - 1e-9 * optimum <= path.gaps[index] <= 1e-6 * optimum


@pytest.mark.parametrize(
    ("seed", "scales"), [(2, [1e4, 1, 1e-4]), (9, [1e4, 1, 1e-4]), (21, [1e4, 1, 1e-4]), (16, [1e6, 1, 1])]
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_large_column_does_not_hide_the_gradient_of_a_small_one(seed, scales):
    rng = np.random.default_rng(seed)
    A, b = rng.standard_normal((30, 3)) * scales, rng.standard_normal(30)
    reference = scipy.optimize.lsq_linear(A @ np.tri(3), b, ([-np.inf, 0, 0], np.inf), "bvls", tol=1e-15)
    for method in ("auto", "fista"):
        result = pk.minimize(pk.LeastSquares(A, b) + pk.MonotoneCone(), method=method, max_iter=1000)
        assert result.fun <= reference.cost * (1 + 1e-6) or not result.success


@pytest.mark.parametrize("method", ["auto", "fista"])
def test_exponential_loss_does_not_make_the_first_step_vanish(method):
    rng = np.random.default_rng(5)
    A = rng.standard_normal((200, 8)) + 100 * rng.standard_normal((200, 1))
    objective = pk.LogPoisson(rng.poisson(1000, 200)).compose(A) + 0.01 * pk.TotalVariation()
    reference = pk.minimize(objective, history=True)
    assert pk.minimize(objective, 0.999 * reference.x, method=method).fun == pytest.approx(reference.fun, rel=1e-6)
