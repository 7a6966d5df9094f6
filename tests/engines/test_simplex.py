"""The simplex method of the piecewise-linear engine, without its fallback, compared with SciPy's HiGHS."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from scipy.optimize import linprog
from sklearn.datasets import load_svmlight_file

import proxkit as pk
from proxkit.engines.piecewise_linear import simplex_vertex, solve
from proxkit.engines.piecewise_linear.basis_factorization import BasisFactorization
from proxkit.engines.piecewise_linear.sparse_vectors import CompressedLines
from tests.engines.test_piecewise import (
    check_result,
    compute_objective,
    fit_alpha,
    generate_fits,
    make_hinge_loss,
    make_penalty,
    make_pinball_loss,
)


@pytest.fixture(autouse=True)
def disable_interior_point(monkeypatch):
    monkeypatch.setattr(solve, "_can_factorize", lambda problem, start: False)
    monkeypatch.setattr(solve, "_MAX_SPARSE_COLD_START_SIZE", 0)


def encode_factors(*factors):
    codes = [np.unique(factor, return_inverse=True)[1] for factor in factors]
    return sp.hstack([sp.eye_array(code.max() + 1, format="csr")[code] for code in codes], format="csr")


def solve_with_highs(X, loss, penalty, alpha, intercept=True):
    """Return the objective at HiGHS's solution of ``X (u - v) + b + r - s = target``."""
    (n, p), X, (l1, _, lower, upper) = X.shape, sp.csr_array(X), penalty
    matrix = sp.hstack([X, -X, np.full((n, 1), float(intercept)), sp.eye_array(n), -sp.eye_array(n)])
    cost = np.r_[alpha * l1, alpha * l1, 0.0, loss.max_slope, -loss.min_slope] / loss.slope_range.mean()
    bounds = np.r_[
        np.c_[lower, upper].clip(0), np.c_[-upper, -lower].clip(0), [[-np.inf, np.inf]], [[0, np.inf]] * 2 * n
    ]
    x = linprog(cost, A_eq=matrix, b_eq=loss.target, bounds=bounds).x
    w = np.clip(x[:p] - x[p : 2 * p], lower, upper)
    return compute_objective(X, loss, penalty, alpha, w, intercept * x[2 * p])


def draw_sparse_program(rng):
    """Draw factors or word counts, with numeric columns, ties, weights, unpenalized columns and bounds."""
    n, level_count = rng.choice([3, 40, 250]), rng.choice([2, 15, 60])
    X = encode_factors(*rng.integers(level_count, size=(rng.integers(1, 5), n)))
    X = (
        sp.csr_array(rng.poisson(2 / (4 + np.arange(5 * level_count)), (n, 5 * level_count)) * 1.0)
        if rng.random() < 0.3
        else X
    )
    numeric = rng.standard_normal((n, rng.choice([0, 0, 3])))
    X = sp.hstack([X, numeric * 10 ** rng.uniform(-2, 2, numeric.shape[1]), X[:, :1]], format="csr")
    p, weights = X.shape[1], rng.choice([[1.0, 1.0], [1.0, 3.0]])[rng.integers(2, size=n)]
    y = X @ rng.standard_normal(p) + rng.choice([0, 1, 1]) * rng.standard_t(3, n)
    y = np.round(y) if rng.random() < 0.4 else y
    is_hinge = rng.random() < 0.4
    loss = (
        make_hinge_loss(y - np.median(y), weights)
        if is_hinge
        else make_pinball_loss(y, rng.choice([0.5, 0.9]), weights)
    )
    l1, lower, upper = rng.choice([0.0, 1.0, 1.0, 2.5], p) if rng.random() < 0.3 else 1.0, -np.inf, np.inf
    if rng.random() < 0.4:
        lower = rng.choice([-np.inf, -0.5, 0.0, 0.25], p)
        upper = np.maximum(lower, rng.choice([np.inf, np.inf, 1.0, 0.0], p))
    return X, loss, make_penalty(p, l1=l1, lower=lower, upper=upper), bool(rng.random() < 0.8)


def test_random_paths_match_highs(seed):
    rng = np.random.default_rng(seed)
    X, loss, penalty, intercept = draw_sparse_program(rng)
    alphas, finalized_count = [4.0, 1.5, 1.0, 0.3, rng.choice([1e-2, 1e-6, 0.0])], 0
    start = rng.standard_normal(X.shape[1]) if seed % 3 == 0 else None
    reference_fun = [solve_with_highs(X, loss, penalty, alpha, intercept) for alpha in alphas]
    for result in generate_fits(X, loss, penalty, alphas, intercept, start):
        check_result(X, loss, penalty, alphas[finalized_count], result, reference_fun[finalized_count])
        finalized_count += result.finalized_count
    assert finalized_count == len(alphas)


@pytest.mark.parametrize("is_hinge", [False, True])
def test_screened_rows_preserve_the_solution(is_hinge, monkeypatch):
    rng, selections, select_rows = np.random.default_rng(0), [], simplex_vertex.RowScreening.select_rows
    monkeypatch.setattr(simplex_vertex, "_MIN_SCREENED_COUNT", 2)
    monkeypatch.setattr(
        simplex_vertex.RowScreening,
        "select_rows",
        lambda *args: selections.append(select_rows(*args)) or selections[-1],
    )
    X = encode_factors(*rng.zipf(1.5, (8, 1200)) % 15)
    y = X @ rng.standard_normal(X.shape[1]) + 2 * rng.standard_t(3, 1200)
    loss = make_hinge_loss(y - np.median(y), np.ones(1200)) if is_hinge else make_pinball_loss(y, 0.5, np.ones(1200))
    penalty = make_penalty(X.shape[1], l1=1)
    *_, result = generate_fits(X, loss, penalty, np.geomspace(20, 0.5, 20))
    check_result(X, loss, penalty, 0.5, result, solve_with_highs(X, loss, penalty, 0.5))
    assert sum(rows is not None for rows in selections) > 5


@pytest.mark.parametrize("max_iter", [1, 4])
def test_max_iter_is_reported_with_a_valid_gap(max_iter):
    rng = np.random.default_rng(0)
    X, penalty = encode_factors(*rng.integers(40, size=(2, 300))), make_penalty(80, l1=1)
    loss = make_pinball_loss(X @ rng.standard_normal(80) + rng.standard_normal(300))
    result = fit_alpha(X, loss, penalty, 1e-3, max_iter=max_iter)
    assert (result.status, result.iteration_count) == ("max_iter", max_iter)
    check_result(X, loss, penalty, 1e-3, result._replace(finalized_count=0), solve_with_highs(X, loss, penalty, 1e-3))


@pytest.mark.parametrize("alpha", [0.0, 1e-6])
def test_memory_is_linear_in_the_number_of_free_coefficients(alpha):
    """The solution is the median of each level. A dense factorization would take 650 MB."""
    y = np.random.default_rng(0).standard_normal((9000, 3))
    X = encode_factors(np.repeat(np.arange(9000), 3))
    pk.QuantileRegressor(alpha=alpha).fit(X[:30], y.ravel()[:30])  # Compiles outside the measurement.
    tracemalloc.start()
    coef = pk.QuantileRegressor(alpha=alpha, fit_intercept=False).fit(X, y.ravel()).coef_
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(coef, np.median(y, axis=1), atol=1e-12)
    assert peak_bytes < 30e6
    result = pk.minimize(pk.L1().compose(X, y.ravel()) + pk.L1(alpha), method="piecewise")
    assert result.success
    np.testing.assert_allclose(result.x, coef, atol=1e-12)


def test_minimize_factorizes_a_band_and_pivots_on_factors():
    rng = np.random.default_rng(0)
    band = sp.vstack([sp.eye_array(4000), sp.diags_array([1.0, -2.0, 1.0], offsets=[0, 1, 2], shape=(3998, 4000))])
    for A, expected in (band, "interior-point"), (encode_factors(*rng.integers(2000, size=(2, 15_000))), "piecewise"):
        assert pk.explain(pk.L1().compose(A.tocsr(), rng.standard_normal(A.shape[0]))).method == expected


@pytest.mark.parametrize("model", [pk.QuantileRegressor(0.3), pk.LinearSVC(penalty="l1")])
@pytest.mark.parametrize("shape", [(200, 12), (30, 400)])
def test_dense_cross_validation_matches_highs(model, shape):
    rng = np.random.default_rng(0)
    X, is_hinge = rng.standard_normal(shape), isinstance(model, pk.LinearSVC)
    y = X[:, :3].sum(axis=1) + rng.standard_t(3, shape[0])
    search = pk.PathCV(model, alphas=20, cv=3).fit(X, y > 0 if is_hinge else y)
    loss, penalty = make_hinge_loss(y) if is_hinge else make_pinball_loss(y, 0.3), make_penalty(shape[1], l1=1)
    objective = compute_objective(X, loss, penalty, search.alpha_, search.coef_.ravel(), search.intercept_)
    assert objective == pytest.approx(solve_with_highs(X, loss, penalty, search.alpha_), rel=1e-9)


def test_tied_ratings_have_exact_zeros(real_data):
    frame = pd.read_csv(real_data / "insteval.csv", nrows=2000)
    X, y = encode_factors(frame.student, frame.lecturer), frame.rating.to_numpy(float)
    path, penalty = pk.fit_path(pk.QuantileRegressor(), X, y, 20, eps=0.02), make_penalty(X.shape[1], l1=1)
    coef, loss, alpha = path.coefs.toarray()[-1], make_pinball_loss(y), path.alphas[-1]
    objective = compute_objective(X, loss, penalty, alpha, coef, path.intercepts[-1])
    assert objective == pytest.approx(solve_with_highs(X, loss, penalty, alpha), rel=1e-10)
    assert path.coefs[[0]].nnz == 0 < path.coefs[[1]].nnz and np.abs(path.coefs.data).min() > 0.1


def test_l1_svm_on_wide_text(real_data):
    X, y = load_svmlight_file(str(real_data / "news20_basehock.svm.gz"))
    X, loss, penalty = X[::6], make_hinge_loss((y - y.mean())[::6]), make_penalty(X.shape[1], l1=1)
    *_, result = generate_fits(X, loss, penalty, np.geomspace(0.3, 1e-3, 10))
    check_result(X, loss, penalty, 1e-3, result, solve_with_highs(X, loss, penalty, 1e-3))


def compress_rows(matrix):
    matrix = sp.csr_array(matrix)
    return CompressedLines(matrix.indptr.astype(np.intp), matrix.indices.astype(np.uint32), matrix.data)


def test_factorization_solves_both_systems(seed):
    rng = np.random.default_rng(seed)
    size = rng.choice([1, 2, 17, 90])
    matrix = rng.standard_normal((size, size)) * (rng.random((size, size)) < rng.choice([0.02, 0.1, 1]))
    matrix, rhs, basis = matrix + np.diag(rng.uniform(1, 2, size)), rng.standard_normal(size), rng.permutation(size)
    factorization, error_bound = BasisFactorization(compress_rows(matrix), basis), 1e-13 * np.linalg.cond(matrix)
    for system, is_transposed in (matrix[basis], False), (matrix[basis].T, True):
        assert np.abs(system @ factorization.solve_system(rhs, is_transposed) - rhs).max() <= error_bound


def test_factorization_avoids_exponential_growth():
    """Eliminating this cycle along its singletons would triple the error at each of 200 steps."""
    matrix, rhs = np.eye(200) + 3 * np.roll(np.eye(200), 1, axis=0), np.cos(np.arange(200))
    for oriented in matrix, matrix.T:
        solution = BasisFactorization(compress_rows(oriented), np.arange(200)).solve_system(rhs)
        np.testing.assert_allclose(oriented @ solution, rhs, atol=1e-12)


@pytest.mark.parametrize("uses_simplex", [True, False])
def test_tall_fine_path_matches_highs_with_either_method(uses_simplex, monkeypatch):
    if not uses_simplex:
        monkeypatch.undo()
        monkeypatch.setattr(solve, "_MAX_SIMPLEX_ROWS_PER_ALPHA", 0)
    rng = np.random.default_rng(0)
    X = rng.standard_normal((2100, 4))
    y = X @ [1.0, -0.5, 0.1, 0.0] + rng.standard_t(3, 2100)
    path = pk.fit_path(pk.QuantileRegressor(0.7), X, y, 12, eps=0.1)
    loss, penalty, alpha = make_pinball_loss(y, 0.7), make_penalty(4, l1=1.0), path.alphas[-1]
    actual = compute_objective(X, loss, penalty, alpha, path.coefs.toarray()[-1], path.intercepts[-1])
    assert actual == pytest.approx(solve_with_highs(X, loss, penalty, alpha), rel=1e-6)
