"""Sorted and fused penalties on the clustered engine, against CVXPY and against optimality conditions in NumPy."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.special import expit
from scipy.stats import norm
from sklearn.exceptions import ConvergenceWarning

import proxkit as pk
import proxkit.cvxpy
from proxkit.engines.clustered import engine, fused, sorted_l1
from proxkit.engines.clustered.sorted_warm_start import approximate_minimizer
from tests.reference import H, h, solve_with_cvxpy

LOSSES = {
    "squared": lambda z, y: cp.square(z - y) / 2,
    "logistic": lambda z, y: cp.logistic(z) - cp.multiply(y, z),
    "poisson": lambda z, y: cp.exp(z) - cp.multiply(y, z) - (y - y * np.log(np.maximum(y, 1))),
    pk.Huber(0.5): lambda z, y: cp.huber(z - y, 0.5) / 2,
}


def make_bh_weights(count):
    return norm.ppf(1 - 0.1 * np.arange(1, count + 1) / (2 * count))


def make_data(n, p, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, p)) + 0.7 * rng.standard_normal((n, 1))
    coef = np.repeat(rng.standard_normal(p) * (rng.random(p) < 0.3), 5)[:p]
    return X, X @ coef + rng.standard_normal(n) + 3


def draw_penalty(rng, p, has_null_space):
    """A penalty, its formula, and its index: the first three are sorted, and the last two have a null space."""
    ranks, edges = np.sort(rng.random(p) * (rng.random(p) < 0.8))[::-1] + np.eye(p)[0] / 10, rng.random(p - 1)
    edges[rng.integers(p - 1)] *= rng.integers(2) if p > 2 else 1
    penalties = [
        (pk.SortedL1(ranks), lambda u: cp.dotsort(cp.abs(u), ranks)),
        (pk.SortedL1(ranks) + pk.L1(2), lambda u: cp.dotsort(cp.abs(u), ranks) + 2 * cp.norm1(u)),
        (pk.LinfNorm(), cp.norm_inf),
        (pk.L1() + 2 * pk.TotalVariation(), lambda u: cp.norm1(u) + 2 * cp.tv(u)),
        (pk.L1(0.1) + pk.TotalVariation(weights=edges), lambda u: 0.1 * cp.norm1(u) + edges @ cp.abs(cp.diff(u))),
        (pk.TotalVariation(), cp.tv),
        (pk.TotalVariation(weights=edges), lambda u: edges @ cp.abs(cp.diff(u))),
    ]
    index = rng.integers(len(penalties) if has_null_space else 5)
    return *penalties[index], index


def draw_model(seed):
    """An estimator, its data, and its objective in CVXPY as a function of alpha, the coefficients and the intercept."""
    rng = np.random.default_rng([seed, 5])
    n, p = [(50, 10), (12, 30), (20, 20), (6, 2)][rng.integers(4)]
    X = rng.standard_normal((n, p)) + rng.choice([0, 3]) * rng.standard_normal((n, 1))
    X *= (rng.random(X.shape) < rng.choice([0.4, 1])) * 10 ** rng.uniform(-1, 1, p)
    X[:, 0] = X[:, rng.choice([0, 1])] * rng.choice([1, 1, -1, 0])
    z = X @ np.repeat(rng.standard_normal(p), 3)[:p]
    z, loss = z / (z.std() or 1) + rng.standard_normal(n), list(LOSSES)[rng.integers(4)]
    y = {"logistic": z > np.median(z), "poisson": 1 + rng.poisson(np.exp(z / 2))}.get(loss, z) * 1.0
    weights = rng.integers(1, 4, n) * (np.arange(n) != rng.integers(2 * n)) if rng.random() < 0.5 else np.ones(n)
    can_be_free = loss != "logistic" and n > 6
    penalty, formula, index = draw_penalty(rng, p, can_be_free)
    ridge, positive = rng.choice([0, 0, 0.3]), index < 5 and rng.random() < 0.2
    factor = rng.uniform(0.5, 2, p) if rng.random() < 0.4 else np.ones(p)
    factor[-1] *= not (index < 3 and can_be_free and not positive and rng.random() < 0.3)
    options = {"fit_intercept": rng.random() < 0.7, "standardize": rng.random() < 0.4, "positive": positive}
    model = pk.SparseGLM(loss, penalty + pk.SquaredL2(ridge) if ridge else penalty, penalty_factor=factor, **options)
    deviations = np.sqrt(np.cov(X.T, aweights=weights, ddof=0).diagonal())
    scales = factor * (np.where(deviations > 0, deviations, 1.0) if model.standardize else 1.0)

    def build_objective(alpha, w, b):
        u, losses = cp.multiply(scales, w), LOSSES[loss](X @ w + model.fit_intercept * b, y)
        return weights @ losses / weights.sum() + alpha * (formula(u) + ridge * cp.sum_squares(u))

    return model, (sp.csr_array(X) if rng.random() < 0.3 else X, y, weights), build_objective, rng


def test_random_paths_match_cvxpy(seed, monkeypatch):
    model, (X, y, weights), build_objective, rng = draw_model(seed)
    if seed % 2:  # Small problems then take the code paths of large ones.
        monkeypatch.setattr(sorted_l1, "_MIN_SPARE_BLOCKS", 2)
        monkeypatch.setattr(sorted_l1, "_MIN_WARM_START_CLUSTERS", 2)
        monkeypatch.setattr(fused, "_MIN_SPARE_BLOCKS", 4)
    path = pk.fit_path(model, X, y, 3, 10 ** rng.uniform(-4, -1), sample_weight=weights)
    index, w, b = rng.choice([0, 1, 2, 2]), cp.Variable(X.shape[1]), cp.Variable()
    objective = build_objective(path.alphas[index], w, b)
    solve_with_cvxpy(objective, [w >= 0] * bool(model.positive))
    w.value = w.value.clip(0 if model.positive else None)
    upper_bound = objective.value
    w.value, b.value = path.coefs[[index]].toarray()[0], path.intercepts[index]
    assert objective.value - upper_bound <= path.gaps[index] + 1e-12
    assert path.gaps[index] <= 1e-6 * upper_bound + 1e-12 and (w.value.min() >= 0 or not model.positive)


def compute_sorted_gap(X, y, weights, coef, intercept):
    """The relative duality gap of least squares at the rescaled residual."""
    residual = y - X @ coef - intercept
    primal = residual @ residual / (2 * len(y)) + weights @ np.sort(abs(coef))[::-1]
    theta = residual - residual.mean()
    theta /= max(1, (np.sort(abs(theta @ X))[::-1].cumsum() / weights.cumsum()).max() / len(y))
    return 1 - (theta @ y - theta @ theta / 2) / len(y) / primal


@pytest.mark.parametrize("shape", [(40, 900), (300, 80)])
@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, sp.csc_array])
def test_sorted_path_is_accurate_down_to_tiny_alphas(shape, convert):
    (X, y), weights = make_data(*shape), make_bh_weights(shape[1])
    path = pk.fit_path(pk.SparseGLM("squared", pk.SortedL1(weights)), convert(X), y, 13, 1e-6)
    for alpha, coef, intercept in zip(path.alphas, path.coefs.toarray(), path.intercepts, strict=True):
        assert compute_sorted_gap(X, y, alpha * weights, coef, intercept) < 1e-6
        assert len(np.unique(abs(coef[coef != 0]))) < len(X)


@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize("kind", ["sorted", "fused", "variation"])
def test_fista_alone_agrees_with_the_active_set_method(loss, kind, monkeypatch):
    X, y = make_data(*{"squared": (150, 40), "logistic": (40, 90)}[loss])
    penalty = {"sorted": pk.SortedL1(make_bh_weights(X.shape[1])), "fused": pk.L1() + pk.TotalVariation()}
    model = pk.SparseGLM(loss, penalty.get(kind, pk.TotalVariation()))
    y = y if loss == "squared" else np.sin(5 * y) > 0
    expected = pk.fit_path(model, X, y, 3, 0.1)
    monkeypatch.setattr(engine, "MAX_GRAM_SIZE", 0)
    assert_allclose(pk.fit_path(model, X, y, 3, 0.1).coefs.toarray(), expected.coefs.toarray(), atol=2e-3)


@pytest.mark.parametrize("loss", ["squared", "logistic", "poisson"])
@pytest.mark.parametrize(
    "penalty", [pk.SortedL1(make_bh_weights(12)), pk.L1() + pk.TotalVariation(), pk.TotalVariation()]
)
def test_alpha_max_is_exact(loss, penalty):
    X, y = make_data(60, 12, seed=3)
    y = {"squared": y, "logistic": np.sin(y) > 0, "poisson": abs(y).round()}[loss]
    model = pk.SparseGLM(loss, penalty)
    alpha_max = pk.fit_path(model, X, y, 1).alphas[0]
    assert penalty(model.set_params(alpha=alpha_max * (1 - 1e-6), tol=1e-14).fit(X, y).coef_.ravel()) > 0
    for factor in (1, 1e16):
        model.set_params(alpha=factor * alpha_max, warm_start=True, tol=1e-6)
        assert penalty(model.fit(X, y).coef_.ravel()) == 0


@pytest.mark.parametrize("build_penalty", [lambda p: pk.SortedL1(make_bh_weights(p)), lambda p: pk.TotalVariation()])
class TestHardInputs:
    @pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
    def test_units_and_offsets(self, build_penalty, convert):
        (X, y), penalty = make_data(30, 60), build_penalty(60)
        X, y = X.round(2) * 4, y.round(2)
        expected = pk.fit_path(pk.SparseGLM("squared", penalty), X, y, 4, 1e-2).coefs.toarray()
        for x_scale, y_scale, offset in [(1e-8, 1e8, 0), (1e8, 1e-8, 0), (1, 1, 1e6)]:
            path = pk.fit_path(
                pk.SparseGLM("squared", penalty), convert(X * x_scale + offset), y * y_scale + offset, 4, 1e-2
            )
            assert_allclose(path.coefs.toarray() * x_scale / y_scale, expected, atol=1e-7)

    @pytest.mark.parametrize("loss", ["squared", "logistic"])
    def test_uneven_columns(self, build_penalty, loss):
        X, y = make_data(80, 13)
        y = y if loss == "squared" else np.sin(y) > 0
        model, X = (
            pk.SparseGLM(loss, build_penalty(13)),
            X * np.random.default_rng(0).permutation(np.logspace(-6, 6, 13)),
        )
        path = pk.fit_path(model, X, y, 8, 1e-20)  # It ends at the unpenalized fit.
        assert_allclose(
            path.coefs[[-1]].toarray()[0], model.set_params(alpha=0, tol=1e-12).fit(X, y).coef_.ravel(), 1e-2
        )

    def test_degenerate_data(self, build_penalty):
        for X, y in [(np.zeros((4, 3)), h), (np.c_[H, H], np.full(4, 0.1)), (H[:1], h[:1]), (np.full((4, 3), 0.1), h)]:
            for alpha in (None, 0.5):
                model = pk.SparseGLM("squared", build_penalty(X.shape[1]), alpha=alpha).fit(X, y)
                assert not model.coef_.any() and model.intercept_ == pytest.approx(y.mean())

    def test_relaxed_fit_and_cross_validation(self, build_penalty):
        X, y = make_data(90, 15, seed=4)
        model = pk.SparseGLM("squared", build_penalty(15), alpha=0.3, relax=True).fit(X, y)
        expected = np.linalg.lstsq(np.c_[X[:, model.coef_ != 0], np.ones(90)], y)[0]
        assert_allclose(np.r_[model.coef_[model.coef_ != 0], model.intercept_], expected, atol=1e-7)
        assert pk.PathCV(model.set_params(relax=False), 3, alphas=8).fit(X, y).score(X, y) > 0.5

    def test_iteration_limit_warns_with_a_valid_gap(self, build_penalty):
        (X, y), penalty = make_data(30, 300), build_penalty(300)
        objective = pk.LeastSquares(X, y) + 0.01 * penalty
        with pytest.warns(ConvergenceWarning, match="max_iter"):
            result = pk.minimize(objective, max_iter=1)
        assert result.method == "clustered" and 0 < result.fun - pk.minimize(objective).fun <= result.gap


@pytest.mark.parametrize(("weight", "is_nonnegative", "unit"), [(1, False, 1), (3, True, 1e40), (1e3, False, 1e-40)])
def test_small_sorted_problem_needs_no_active_set(weight, is_nonnegative, unit, monkeypatch):
    monkeypatch.delattr("proxkit.solvers.glm_solvers.ClusteredPathSolver")
    rng, x = np.random.default_rng(0), cp.Variable(8, nonneg=is_nonnegative)
    X, y, weights = rng.standard_normal((30, 8)), rng.standard_normal(30), weight * np.linspace(2, 1, 8)
    problem = cp.Problem(cp.Minimize(cp.sum_squares(X @ x - y) + cp.dotsort(cp.abs(x), weights)))
    objective = 2 * pk.LeastSquares(unit * X, y) + pk.SortedL1(unit * weights)
    result = pk.minimize(objective + pk.NonNegative() if is_nonnegative else objective)
    assert result.success and result.fun - result.gap - 1e-7 <= problem.solve(cp.CLARABEL) <= result.fun + 1e-6
    assert_allclose(unit * result.x, x.value, atol=1e-4)
    assert np.array_equal(result.x == 0, np.abs(x.value) < 1e-5)


@pytest.mark.parametrize("is_nonnegative", [False, True])
def test_sorted_warm_start_approaches_the_minimizer(is_nonnegative):
    rng, sizes, weights = np.random.default_rng(0), np.array([1, 3, 1, 2, 1, 1, 1, 4, 1, 1]), np.linspace(9, 2, 16)
    A, b, x, start = rng.standard_normal((40, 10)), 9 * rng.standard_normal(40), cp.Variable(10), rng.random(10)
    objective = cp.sum_squares(A @ x - b) / 2 + cp.dotsort(cp.abs(x[np.arange(10).repeat(sizes)]), weights)
    solve_with_cvxpy(objective, [x >= 0] * is_nonnegative)
    arguments = start, sizes, np.append(0.0, weights.cumsum()), is_nonnegative, 100
    assert_allclose(approximate_minimizer(A.T @ A, (b - A @ start) @ A, *arguments), x.value, atol=0.02)


def test_known_answers():
    sorted_model = pk.SparseGLM("squared", pk.SortedL1([3, 0.5]), alpha=1).fit(H, h)
    assert_allclose(sorted_model.coef_, [0.25, -0.25])
    assert sorted_model.coef_[0] == -sorted_model.coef_[1]
    assert_allclose(pk.SparseGLM("squared", pk.SortedL1([0.5]), alpha=1).fit(H[:, :1], h).coef_, [2.5])
    objective = pk.LeastSquares(np.eye(3), [0, 4, 10]) + pk.TotalVariation(weights=[1, 2])
    assert_allclose(pk.minimize(objective, method="clustered").x, [1, 5, 8])


def test_cvxpy_models_use_the_engine():
    (X, y), w, ranks = make_data(20, 30), cp.Variable(30), make_bh_weights(30)
    for penalty in (cp.dotsort(cp.abs(w), ranks[::-1]), 2 * cp.dotsort(cp.abs(w), ranks[:9]), cp.norm1(w) + cp.tv(w)):
        optimum = solve_with_cvxpy(objective := cp.sum_squares(X @ w - y) + penalty)
        (problem := cp.Problem(cp.Minimize(objective))).solve(method="proxkit")
        assert problem.solver_stats.extra_stats.method == "clustered"
        assert objective.value == pytest.approx(optimum, rel=1e-8)


def test_columns_that_sum_to_the_intercept():
    X, y = make_data(40, 9)
    X, w, b = abs(X) / abs(X).sum(axis=1, keepdims=True), cp.Variable(9), cp.Variable()
    optimum = solve_with_cvxpy(objective := cp.sum_squares(y - X @ w - b) / 80 + 0.002 * cp.tv(w))
    model = pk.SparseGLM("squared", pk.TotalVariation(), alpha=0.002).fit(X, y)
    w.value, b.value = model.coef_, model.intercept_
    assert objective.value == pytest.approx(optimum, rel=1e-8) and abs(model.coef_).max() < 1e3


def test_separation_along_the_null_space_warns():
    X, _ = make_data(30, 5)
    with pytest.warns(ConvergenceWarning, match="No optimum exists"):
        pk.SparseGLM("logistic", pk.TotalVariation(), alpha=0.1).fit(X, X.sum(axis=1) > 0)


def test_sorted_logistic_path_on_golub(real_data):
    data = np.load(real_data / "golub.npz")
    X, y, weights = data["X"] * 1.0, data["y"] == data["y"].max(), make_bh_weights(data["X"].shape[1])
    path = pk.fit_path(pk.SparseGLM("logistic", pk.SortedL1(weights), standardize=True, tol=1e-12), X, y, 8, 1e-3)
    for alpha, coef, intercept in zip(path.alphas, path.coefs.toarray(), path.intercepts, strict=True):
        u, correlation = coef * X.std(axis=0), (y - expit(X @ coef + intercept)) @ X / X.std(axis=0) / len(y)
        assert (np.sort(abs(correlation))[::-1].cumsum() <= alpha * weights.cumsum() * (1 + 1e-4)).all()
        assert correlation @ u == pytest.approx(alpha * weights @ np.sort(abs(u))[::-1], rel=1e-4)


@pytest.mark.parametrize("name", ["cgh_gbm29_chr7.csv", "cgh_gbm31_chr13.csv"])
def test_fused_path_of_a_cgh_profile_equals_the_prox(real_data, name):
    y = np.genfromtxt(real_data / name, delimiter=",", skip_header=1, ndmin=2)[:, -1]
    penalty = pk.L1(0.1) + pk.TotalVariation()
    path = pk.fit_path(pk.SparseGLM("squared", penalty, fit_intercept=False), sp.eye_array(len(y)).tocsc(), y, 8, 0.02)
    assert_allclose(path.coefs.toarray(), [penalty.prox(y, len(y) * alpha) for alpha in path.alphas], atol=2e-3)


@pytest.mark.parametrize("seed", range(3))
def test_ridge_bounds_a_fused_fit_whose_constant_direction_separates(seed):
    X, w, b = make_data(30, 8, seed)[0], cp.Variable(8), cp.Variable()
    y, z = X.sum(axis=1) > 0, X @ w + b
    objective = cp.sum(LOSSES["logistic"](z, 1.0 * y)) / 30 + 0.05 * (cp.tv(w) + cp.sum_squares(w))
    expected = cp.Problem(cp.Minimize(objective)).solve(cp.CLARABEL)
    model = pk.SparseGLM("logistic", pk.TotalVariation() + pk.SquaredL2(), alpha=0.05).fit(X, y)
    w.value, b.value = model.coef_[0], model.intercept_[0]
    assert objective.value == pytest.approx(expected, rel=1e-6)
    assert model.set_params(alpha=None).fit(X, y).score(X, y) > 0.9


def test_separated_null_model_has_a_finite_grid():
    X = make_data(20, 8)[0]
    with pytest.warns(ConvergenceWarning, match="No optimum exists"):
        path = pk.fit_path(pk.SparseGLM("logistic", pk.TotalVariation()), X, X.sum(axis=1) > 0, 3)
    assert_allclose(path.alphas, [1, 1e-3**0.5, 1e-3])
