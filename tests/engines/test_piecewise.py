"""The engine for piecewise-linear losses, compared with CVXPY and with published results."""

from typing import NamedTuple

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn.datasets import load_svmlight_file

import proxkit as pk
from proxkit.engines.piecewise_linear import solve as solve_module
from proxkit.engines.piecewise_linear import working_set
from proxkit.engines.piecewise_linear.engine import PiecewiseLinearModel, compute_alpha_max, solve_piecewise_path
from proxkit.engines.piecewise_linear.problem import PiecewiseLinearLoss
from proxkit.terms.penalty import Penalty
from tests.reference import generate_correlated_data, solve_with_cvxpy


def make_pinball_loss(y, q=0.5, weights=None):
    weights = np.full(len(y), 1 / len(y)) if weights is None else weights
    return PiecewiseLinearLoss(np.asarray(y, float), (q - 1) * weights, q * weights)


def make_hinge_loss(y, weights=None):
    weights = np.full(len(y), 1 / len(y)) if weights is None else weights
    return PiecewiseLinearLoss(
        np.where(y > 0, 1.0, -1.0), np.where(y > 0, 0.0, -weights), np.where(y > 0, weights, 0.0)
    )


def make_penalty(p, l1=0.0, l2=0.0, lower=-np.inf, upper=np.inf):
    return Penalty(*(np.broadcast_to(part, p).astype(float) for part in (l1, l2, lower, upper)))


class FitResult(NamedTuple):
    w: np.ndarray
    b: float
    fun: float
    gap: float
    rounding_error: float
    iteration_count: int
    finalized_count: int
    status: str


def generate_fits(X, loss, penalty, alphas, intercept=True, start=None, tol=1e-6, max_iter=10_000):
    model = PiecewiseLinearModel(X, loss, penalty, intercept)
    for batch in solve_piecewise_path(model, np.array(alphas, float), start, tol, max_iter):
        w = np.zeros(X.shape[1])
        w[batch.columns] = batch.coefs[0]
        scalars = batch.intercepts[0], batch.fun, batch.gap, batch.objective_rounding_error, batch.iteration_counts
        yield FitResult(w, *(part[0] for part in scalars), batch.finalized_count, batch.status)


def fit_alpha(X, loss, penalty, alpha, *args, **options):
    return list(generate_fits(X, loss, penalty, [alpha], *args, **options))[-1]


def compute_objective(X, loss, penalty, alpha, w, b):
    r = loss.target - X @ w - b
    return np.maximum(loss.min_slope * r, loss.max_slope * r).sum() + alpha * (
        penalty.l1 @ np.abs(w) + penalty.l2 @ w**2 / 2
    )


def solve_reference(X, loss, penalty, alpha, intercept):
    """Return the objective at CVXPY's solution of the rescaled problem, which is an upper bound on the optimum."""
    size = compute_objective(X, loss, penalty, alpha, penalty.project_zero_onto_bounds(), 0.0) or 1.0
    target_scale, norms = np.abs(loss.target).max() or 1.0, np.sqrt((X**2).mean(axis=0))
    scale = target_scale / np.where(norms > 0, norms, 1.0)
    u, c = cp.Variable(len(scale)), cp.Variable()
    r = loss.target / target_scale - (X * scale / target_scale) @ u - intercept * c
    l1, l2 = (np.minimum(alpha * part / size, 1e6) for part in (penalty.l1 * scale, penalty.l2 * scale**2))
    rows = (loss.max_slope * target_scale / size) @ cp.pos(r) - (loss.min_slope * target_scale / size) @ cp.neg(r)
    low, high = np.abs(penalty.lower / scale) < 1e6, np.abs(penalty.upper / scale) < 1e6
    bounds = [u[low] >= (penalty.lower / scale)[low], u[high] <= (penalty.upper / scale)[high]]
    solve_with_cvxpy(rows + l1 @ cp.abs(u) + l2 @ cp.square(u) / 2, bounds)
    w = np.clip(u.value * scale, penalty.lower, penalty.upper)
    return compute_objective(X, loss, penalty, alpha, w, intercept * target_scale * c.value)


def check_result(X, loss, penalty, alpha, result, reference_fun, tol=1e-6):
    objective = compute_objective(X, loss, penalty, alpha, result.w, result.b)
    rounding = 1e-12 * (
        objective + (loss.max_slope - loss.min_slope) @ (np.abs(loss.target) + abs(X) @ np.abs(result.w))
    )
    assert (penalty.lower <= result.w).all() and (result.w <= penalty.upper).all()
    assert abs(objective - result.fun) <= rounding
    assert objective - reference_fun <= result.gap + rounding
    if result.finalized_count:
        assert result.status == "converged"
        assert result.gap <= tol * objective + rounding


def draw_hard_problem(seed, rows=(1, 2, 5, 20, 60, 150), columns=(1, 2, 5, 15, 70)):
    """Draw a problem that combines degeneracy, ties, extreme scales and bounds."""
    rng = np.random.default_rng(seed)

    def draw_bool(probability=0.25):
        return rng.random() < probability

    n, p = rng.choice(rows), rng.choice(columns)
    X = rng.standard_normal((n, p)) + rng.choice([0, 1, 5]) * rng.standard_normal((n, 1))
    X = np.round(X) if draw_bool() else X
    X = X * (rng.random((n, p)) < 0.3) if draw_bool() else X
    if draw_bool():
        X[:, -1] = X[:, 0]
    if draw_bool(0.15):
        X[:, p // 2] = rng.choice([0.0, 0.1])
    X = X[rng.integers(n, size=n)] if draw_bool(0.15) else X
    y = X[:, :3] @ rng.standard_normal(min(p, 3)) + rng.choice([0, 0.1, 1, 1]) * rng.standard_t(2, n)
    y = np.round(y) if draw_bool() else np.full(n, 3.0) if draw_bool(0.05) else y
    weights = rng.integers(0, 4, n) + (np.arange(n) == 0) * 1.0 if draw_bool() else np.ones(n)
    target_scale = 10.0 ** rng.choice([0, 0, -8, 8])
    is_hinge = draw_bool(0.45)
    target_scale = 1.0 if is_hinge else target_scale
    q = rng.choice([0.5, 0.5, 0.1, 0.99, 0.0, 1.0], p=[0.3, 0.2, 0.25, 0.15, 0.05, 0.05])
    loss = make_hinge_loss(y, weights / n) if is_hinge else make_pinball_loss(y * target_scale, q, weights / n)
    scales = 10.0 ** rng.uniform(-6, 6, p) if draw_bool() else np.ones(p)
    factor = rng.choice([0.0, 0.5, 1.0, 2.0], p) if draw_bool() else np.ones(p)
    factor = factor * scales if draw_bool(0.5) else factor
    l1, l2 = [(1, 0), (1, 0), (0, 1), (0, 1), (0.5, 0.5)][rng.integers(5)]
    lower, upper = np.full(p, -np.inf), np.full(p, np.inf)
    if draw_bool():
        lower = rng.choice([-np.inf, -1e30, -0.3, 0.0, 0.0, 0.1], p) * target_scale / scales
        upper = np.maximum(lower, rng.choice([np.inf, np.inf, 0.5, 0.0], p) * target_scale / scales)
    return X * scales, loss, Penalty(l1 * factor, l2 * factor**2 / target_scale, lower, upper), not draw_bool(), rng


def test_random_hard_problems(seed):
    X, loss, penalty, intercept, rng = draw_hard_problem(seed)
    X_input = [X, np.asfortranarray(X), sp.csr_array(X), sp.coo_matrix(X)][rng.integers(4)]
    alphas = np.sort(rng.choice([10.0, 0.3, 0.03, 1e-3, 1e-6, 0.0], 2, replace=False))[::-1]
    reference_fun, finalized_count = [solve_reference(X, loss, penalty, alpha, intercept) for alpha in alphas], 0
    for result in generate_fits(X_input, loss, penalty, alphas, intercept):
        check_result(X, loss, penalty, alphas[finalized_count], result, reference_fun[finalized_count])
        finalized_count += result.finalized_count
    assert finalized_count == 2


def check_alpha_max(X, loss, penalty, intercept, _):
    is_penalized, null_coef = penalty.l1 > 0, penalty.project_zero_onto_bounds()
    alpha_max = compute_alpha_max(PiecewiseLinearModel(X, loss, penalty, intercept))
    if alpha_max * (penalty.l1 @ np.abs(null_coef) + penalty.l2 @ null_coef**2) > 1e8 * compute_objective(
        X, loss, penalty, 0, null_coef, 0
    ):
        return  # The bounds force a penalty so large that the loss is below its rounding error.
    if alpha_max > 0:
        above, at, below = (fit_alpha(X, loss, penalty, fraction * alpha_max, intercept) for fraction in (2, 1, 0.99))
        assert above.status == at.status == below.status == "converged"
        assert (above.w == null_coef)[is_penalized].all() and (at.w == null_coef)[is_penalized].all()
        assert (below.w != null_coef)[is_penalized].any()
    else:
        assert (fit_alpha(X, loss, penalty, 1e-4, intercept).w == null_coef)[is_penalized].all()


def test_alpha_max_is_where_the_first_column_enters(seed):
    check_alpha_max(*draw_hard_problem(seed))


@pytest.mark.parametrize("seed", range(185, 200))
def test_alpha_max_with_thousands_of_ties(seed):
    check_alpha_max(*draw_hard_problem(seed, rows=(3000,), columns=(2, 10, 60)))


def test_row_preprocessing_preserves_the_solution(seed, monkeypatch):
    X, loss, penalty, intercept, rng = draw_hard_problem(seed, rows=(3000, 6000), columns=(1, 3, 10))
    alphas, X_input = np.array([1.0, 0.5]) * rng.choice([0.1, 1e-3, 0.0]), sp.csr_array(X) if seed % 3 == 0 else X
    preprocessed = [
        result for result in generate_fits(X_input, loss, penalty, alphas, intercept) if result.finalized_count
    ]
    monkeypatch.setattr(working_set, "select_working_row_count", lambda rows, columns, is_predicted=False: rows)
    for alpha, result in zip(alphas, preprocessed, strict=True):
        check_result(X, loss, penalty, alpha, result, fit_alpha(X, loss, penalty, alpha, intercept).fun)


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("is_hinge", [False, True])
@pytest.mark.parametrize("kind", ["ridge", "factors", "positive", "elastic"])
def test_dual_ascent_without_interior_point_fallback(kind, is_hinge, intercept, monkeypatch):
    monkeypatch.setattr(solve_module, "_MAX_SPARSE_DIRECT_SIZE", 0)
    monkeypatch.setattr(solve_module, "MAX_FACTORIZATION_SIZE", 0)
    rng = np.random.default_rng(0)
    X = rng.poisson(1 / (1 + np.arange(120) / 4), (200, 120)) * 1.0
    y = X[:, :9] @ rng.standard_normal(9) + rng.standard_normal(200)
    loss = make_hinge_loss(y - np.median(y)) if is_hinge else make_pinball_loss(y, 0.3)
    penalty = {
        "ridge": make_penalty(120, l2=1),
        "factors": make_penalty(120, l2=np.r_[0, 0, rng.uniform(0.5, 2, 118)]),
        "positive": make_penalty(120, l2=1, lower=0),
        "elastic": make_penalty(120, l1=0.3, l2=1, upper=0.5),
    }[kind]
    alphas, finalized_count = [0.1, 0.01], 0
    reference_fun = [solve_reference(X, loss, penalty, alpha, intercept) for alpha in alphas]
    for result in generate_fits(sp.csr_array(X), loss, penalty, alphas, intercept):
        check_result(X, loss, penalty, alphas[finalized_count], result, reference_fun[finalized_count])
        finalized_count += result.finalized_count


def test_dual_ascent_finds_the_intercept_when_every_dual_is_at_a_bound(monkeypatch):
    monkeypatch.setattr(solve_module, "MAX_FACTORIZATION_SIZE", 0)
    rng = np.random.default_rng(0)
    X = sp.csr_array(rng.random((2000, 1000)) < 0.01)
    score = X @ rng.standard_normal(1000)
    result = fit_alpha(X, make_hinge_loss(score - np.median(score)), make_penalty(1000, l2=1), 10.0, max_iter=100)
    assert result.status == "converged"


@pytest.mark.parametrize("fraction", [0.3, 1e-6])
def test_wide_l1_fit_is_a_vertex(fraction):
    X, y = generate_correlated_data(30, 600)
    loss, penalty = make_pinball_loss(y), make_penalty(600, l1=1)
    alpha = fraction * compute_alpha_max(PiecewiseLinearModel(X, loss, penalty, True))
    result = fit_alpha(X, loss, penalty, alpha)
    check_result(X, loss, penalty, alpha, result, solve_reference(X, loss, penalty, alpha, True))
    assert 0 < np.count_nonzero(result.w) < 30


@pytest.mark.parametrize("max_iter", [1, 3, 5])
@pytest.mark.parametrize("penalty", [make_penalty(8), make_penalty(8, l1=1), make_penalty(8, l2=1, lower=0)])
def test_max_iter_is_reported_with_a_valid_gap(max_iter, penalty):
    X, y = generate_correlated_data(300, 8)
    loss = make_pinball_loss(y, 0.3)
    result = fit_alpha(X, loss, penalty, 0.01, max_iter=max_iter)
    assert (result.status, result.iteration_count, result.finalized_count) == ("max_iter", max_iter, 1)
    check_result(
        X, loss, penalty, 0.01, result._replace(finalized_count=0), solve_reference(X, loss, penalty, 0.01, True)
    )


def make_duplicate_coo(X):
    rows, columns = np.tile(np.indices(X.shape).reshape(2, -1), 3)
    return sp.coo_array((np.tile(X.ravel() / 3, 3), (rows, columns)), X.shape)


def make_unsorted_csr(X):
    n, p = X.shape
    return sp.csr_matrix((X[:, ::-1].ravel(), np.tile(np.arange(p)[::-1], n), np.arange(n + 1) * p), X.shape)


def make_readonly_copy(X):
    X = X.copy()
    X.setflags(write=False)
    return X


@pytest.mark.parametrize(
    "convert",
    [
        make_duplicate_coo,
        make_unsorted_csr,
        make_readonly_copy,
        sp.csc_array,
        np.float32,
        np.int8,
        lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    ],
)
def test_solution_is_independent_of_matrix_format(convert):
    X, y = generate_correlated_data(80, 5)
    X = 3 * np.round(4 * X)
    X_input, loss, penalty = convert(X), make_pinball_loss(y), make_penalty(5, l1=1)
    before = X_input.data.copy() if sp.issparse(X_input) else X_input.copy()
    np.testing.assert_allclose(fit_alpha(X_input, loss, penalty, 0.3).w, fit_alpha(X, loss, penalty, 0.3).w, rtol=1e-9)
    np.testing.assert_array_equal(X_input.data if sp.issparse(X_input) else X_input, before)


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_offsets_change_only_the_intercept(convert):
    X, y = (np.round(part * 1024) / 1024 for part in generate_correlated_data(81, 3))
    offset, penalty = np.array([1e9, 2000, 0]), make_penalty(3, l1=1)
    expected, shifted = (
        fit_alpha(X, make_pinball_loss(y), penalty, 0.01),
        fit_alpha(convert(X + offset), make_pinball_loss(y + 1e9), penalty, 0.01),
    )
    np.testing.assert_allclose(shifted.w, expected.w, rtol=1e-10)
    assert shifted.b == pytest.approx(expected.b + 1e9 - offset @ shifted.w, rel=1e-13)


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_zero_weight_rows_may_contain_any_finite_value(convert):
    X, y = generate_correlated_data(41, 3)
    weights, penalty = np.r_[0.0, np.ones(40)], make_penalty(3, l2=1)
    expected = fit_alpha(X[1:], make_pinball_loss(y[1:], 0.3, weights[1:]), penalty, 1.0)
    X[0], y[0] = 1e300, -1e300
    np.testing.assert_allclose(
        fit_alpha(convert(X), make_pinball_loss(y, 0.3, weights), penalty, 1.0).w, expected.w, rtol=1e-9
    )
    for row, invalid_value in [(0, np.nan), (1, np.nan), (1, np.inf), (1, 1e300)]:
        corrupted = X.copy()
        corrupted[row, 1] = invalid_value
        with pytest.raises(ValueError, match="X contains NaN"):
            fit_alpha(convert(corrupted), make_pinball_loss(y, 0.3, weights), penalty, 1.0)


def test_warm_start_preserves_the_solution_and_is_not_modified():
    X, y = generate_correlated_data(4000, 6)
    loss, penalty = make_hinge_loss(y - 2), make_penalty(6, l1=1, lower=-0.1)
    cold_start = fit_alpha(X, loss, penalty, 0.01)
    for start in (cold_start.w, np.zeros(6), np.full(6, -1e6), np.full(6, 1e6)):
        np.testing.assert_allclose(
            fit_alpha(X, loss, penalty, 0.01, start=make_readonly_copy(start)).w, cold_start.w, rtol=1e-8
        )


@pytest.mark.parametrize(
    ("name", "target", "expected"),
    [("engel", "foodexp", [81.482, 0.56018]), ("stackloss", "STACKLOSS", [-39.690, 0.832, 0.574, -0.061])],
)
def test_published_median_regressions(real_data, name, target, expected):
    frame = pd.read_csv(real_data / f"{name}.csv")
    X = frame.drop(columns=target).to_numpy()
    result = fit_alpha(X, make_pinball_loss(frame[target].to_numpy()), make_penalty(X.shape[1]), 0.0)
    np.testing.assert_allclose([result.b, *result.w], expected, atol=5e-4)
    assert result.gap <= result.rounding_error


@pytest.mark.parametrize("name", ["golub.npz", "arcene.npz", "a9a.svm.gz", "imdb_5000.svm.gz"])
def test_support_vector_machines_on_unscaled_data(real_data, name):
    path = real_data / name
    X, y = map(np.load(path).get, "Xy") if path.suffix == ".npz" else load_svmlight_file(str(path))
    loss, penalty = make_hinge_loss(y - y.mean(), np.ones(len(y))), make_penalty(X.shape[1], l2=1)
    result = fit_alpha(X, loss, penalty, 1.0)
    assert result.status == "converged" and result.gap <= 1e-6 * result.fun
    assert compute_objective(X, loss, penalty, 1.0, result.w, result.b) == pytest.approx(result.fun, rel=1e-7)


def test_tens_of_thousands_of_rows_tied_at_alpha_max():
    rng = np.random.default_rng(0)
    X = np.exp(rng.standard_normal((80_000, 12)) / 2)
    y = X[:, :6] @ rng.standard_normal(6) + rng.standard_normal(80_000)
    path = pk.fit_path(pk.LinearSVC(penalty="l1"), X, y > np.quantile(y, 0.6), 1)
    assert path.coefs.nnz == 0 and path.gaps[0] < 1e-9


@pytest.mark.parametrize("seed", range(30))
def test_linf_loss_is_solved_by_the_engine(seed):
    rng = np.random.default_rng(seed)
    (n, p), scale = [(8, 3), (60, 7), (3000, 4), (9, 14)][seed % 4], 10.0 ** rng.choice([0, -8, 8])
    l1, ridge = rng.random(2) * [seed % 4 > 1, seed % 3 == 0]
    A = rng.standard_normal((n, p)) * 10 ** rng.uniform(-2, 2, p) * (rng.random((n, p)) < 0.7)
    b, x = rng.standard_t(3, n) + rng.choice([0, 50]), cp.Variable(p)
    loss = 3 * pk.LinfNorm().compose(sp.csr_array(A) if seed % 5 == 0 else A, b * scale)
    result = pk.minimize(loss + pk.L1(l1) + pk.SquaredL2(ridge / scale) + pk.Box(-2 * scale))
    reference = 3 * cp.norm_inf(A @ x - b) + l1 * cp.norm1(x) + ridge * cp.sum_squares(x)
    optimum, x.value = solve_with_cvxpy(reference, [x >= -2]), result.x / scale
    assert result.method == "piecewise" and result.fun / scale == pytest.approx(reference.value, rel=1e-12)
    assert reference.value - optimum <= result.gap / scale + 1e-9 * optimum <= 1.01e-6 * optimum


def test_chunked_products_and_block_shuffling_preserve_the_solution(monkeypatch):
    """Both apply only to millions of entries."""
    rng = np.random.default_rng(0)
    X = sp.random_array((803, 700), density=0.02, format="csr", rng=rng)
    loss, penalty = make_hinge_loss(X @ rng.standard_normal(700)), make_penalty(700, l2=1)
    expected = fit_alpha(X, loss, penalty, 1e-3)
    monkeypatch.setattr("proxkit.engines.piecewise_linear.dual_coordinate_ascent._MAX_CACHED_ENTRIES", 0)
    monkeypatch.setattr(
        "proxkit.design.sparse.map_range_chunks", lambda function, n, _: [function(0, n // 3), function(n // 3, n)]
    )
    check_result(X, loss, penalty, 1e-3, fit_alpha(X, loss, penalty, 1e-3), expected.fun)


@pytest.mark.parametrize("noise", [1.0, 1e-5])
def test_float32_gram_keeps_the_solution_exact(noise, monkeypatch):
    """Nearly collinear columns must switch to float64."""
    rng = np.random.default_rng(0)
    X = (rng.standard_normal((300, 1)) + noise * rng.standard_normal((300, 8))) * 10.0 ** np.arange(-12, 12, 3)
    loss, penalty = make_pinball_loss(rng.standard_t(3, 300)), make_penalty(8)
    expected = fit_alpha(X, loss, penalty, 0.0)
    monkeypatch.setattr("proxkit.engines.piecewise_linear.kkt_system._MIN_FLOAT32_FLOPS", 0)
    check_result(X, loss, penalty, 0.0, fit_alpha(X, loss, penalty, 0.0), expected.fun, tol=1e-9)


@pytest.mark.parametrize(("l1", "l2"), [(1, 0), (0, 1)])
def test_path_with_predicted_rows_matches_a_single_fit(l1, l2, monkeypatch):
    monkeypatch.setattr("proxkit.engines.piecewise_linear.solve._MAX_SIMPLEX_ROWS_PER_ALPHA", 0)
    rng = np.random.default_rng(0)
    X = rng.standard_normal((2100, 4))
    loss = make_hinge_loss(X @ [1.0, -0.5, 0.1, 0.0] + rng.standard_normal(2100), np.ones(2100))
    penalty = make_penalty(4, l1=l1, l2=l2, upper=0.8)
    *_, result = generate_fits(X, loss, penalty, np.geomspace(100, 30, 10))
    check_result(X, loss, penalty, 30, result, fit_alpha(X, loss, penalty, 30).fun)
