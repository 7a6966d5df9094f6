"""The Cholesky kernels and the group-norm Newton method, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import proxkit as pk
from proxkit.engines.quadratic.group_norm_newton import GroupNormNewtonSolver
from proxkit.linalg.cholesky import append_cholesky_rows, remove_cholesky_row, solve_cholesky


@pytest.mark.parametrize("size", [1, 2, 5, 6, 7, 12, 23, 301])
def test_cholesky_updates_match_a_new_factorization(size):
    rng = np.random.default_rng(size)
    A, rhs, order = rng.standard_normal((2 * size + 3, size)), rng.standard_normal(size), rng.permutation(size)
    gram, factor, solution = A.T @ A, np.full((size, size), np.nan), np.empty(size)
    for start, stop in (0, 7 * size // 8), (7 * size // 8, size):
        append_cholesky_rows(factor, start, stop, order, gram, np.zeros(size))
    solve_cholesky(factor, rhs, solution)
    assert_allclose(gram[np.ix_(order, order)] @ solution, rhs, atol=1e-9)
    for index in range(0, size, 1 + size // 25):
        reduced, remaining = factor.copy(), order.copy()
        remove_cholesky_row(reduced, size, index, remaining, rhs.copy(), np.empty((2, size)))
        assert remaining[:-1].tolist() == np.delete(order, index).tolist()
        expected = np.linalg.cholesky(gram[np.ix_(remaining[:-1], remaining[:-1])])
        assert_allclose(np.tril(reduced[:-1, :-1]), expected, atol=1e-9)


@pytest.mark.parametrize("task_count", [1, 3])
def test_wide_group_path_has_valid_gaps(task_count, monkeypatch):
    rng, n, p, step_counts, solve = np.random.default_rng(0), 90, 1200, [], GroupNormNewtonSolver.solve
    X, weights = rng.standard_normal((n, p)) + 5, rng.integers(0, 4, n) * 1.0
    Y, size = X[:, :12] @ rng.standard_normal((12, task_count)) + 3 * rng.standard_normal((n, task_count)), 4
    model = pk.GroupLasso(size, standardize=False) if task_count == 1 else pk.MultiTaskLasso()
    size = size if task_count == 1 else 1

    def record_solve(*arguments):
        step_counts.append(solve(*arguments))
        return step_counts[-1]

    def compute_bounds(path, index):
        """The objective, and the dual objective at the rescaled residual."""
        W, scale = path.coefs[[index]].toarray().reshape(task_count, p).T, weights[:, None] / weights.sum()
        residual, alpha = Y - X @ W - path.intercepts[index], path.alphas[index] * size**0.5
        primal = (scale * residual**2).sum() / 2 + alpha * np.linalg.norm(W.reshape(p // size, -1), axis=1).sum()
        theta = residual - (scale * residual).sum(axis=0)
        theta /= max(np.linalg.norm((X.T @ (scale * theta)).reshape(p // size, -1), axis=1).max() / alpha, 1)
        return primal, (scale * theta * (Y - theta / 2)).sum()

    monkeypatch.setattr(GroupNormNewtonSolver, "solve", record_solve)
    path, precise = (pk.fit_path(model.set_params(tol=tol), X, Y.squeeze(), 40, 0.02, weights) for tol in (1e-6, 1e-12))
    assert len(step_counts) > 20 and None not in step_counts
    for index in range(40):
        primal, lower_bound = compute_bounds(path, index)[0], compute_bounds(precise, index)[1]
        assert primal - lower_bound <= path.gaps[index] + 5e-9 * primal <= 1.005e-6 * primal


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e12, 1e12), (1e-12, 1e12), (1e30, 1.0), (1.0, 1e45)])
def test_wide_group_path_is_independent_of_units(x_unit, y_unit):
    rng, model = np.random.default_rng(0), pk.GroupLasso(4, standardize=False)
    X = rng.standard_normal((90, 1200))
    y = X[:, :12].sum(axis=1) + 3 * rng.standard_normal(90)
    expected, scaled = (pk.fit_path(model, a * X, b * y, 20, 0.02) for a, b in [(1.0, 1.0), (x_unit, y_unit)])
    assert_allclose(scaled.coefs.toarray() * (x_unit / y_unit), expected.coefs.toarray(), atol=1e-3)
