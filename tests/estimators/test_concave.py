"""MCP, SCAD and the adaptive lasso, against their definitions in NumPy, closed forms, CVXPY and statsmodels."""

import warnings

import cvxpy as cp
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax
from sklearn.base import clone
from sklearn.datasets import load_diabetes
from sklearn.model_selection import KFold

import proxkit as pk
from proxkit.engines.concave import engine, quadratic_model
from tests.reference import H, generate_correlated_data
from tests.survival.definitions import compute_gradient, draw_sample

each_concave_penalty = pytest.mark.parametrize("penalty", ["mcp", "scad"])
each_penalty = pytest.mark.parametrize("penalty", ["mcp", "scad", "adaptive"])
MODELS = {
    "squared": pk.ElasticNet(),
    "logistic": pk.LogisticLasso(),
    "multinomial": pk.LogisticLasso(),
    "poisson": pk.PoissonLasso(),
    "tweedie": pk.TweedieLasso(power=1.6),
    "huber": pk.HuberLasso(delta=0.7),
    "group": pk.GroupLasso(3),
}


def generate_targets(kind, signal, rng):
    if kind in ("logistic", "multinomial"):
        return np.digitize(signal + rng.logistic(size=len(signal)), [0.0] if kind == "logistic" else [-0.7, 0.7])
    counts = rng.poisson(3 * np.exp(signal.clip(-2, 2)))
    return {"poisson": counts, "tweedie": rng.gamma(counts, 50.0)}.get(kind, signal + rng.standard_normal(len(signal)))


def compute_residuals_and_curvature(kind, y, z, weights):
    """The negative derivative of each row's loss, and the divisor of ``gamma``."""
    if kind == "multinomial":
        return np.eye(3)[y] - softmax(z, axis=1), 1.0
    y, mean = y[:, None], weights @ y
    if kind == "logistic":
        return y - expit(z), 1.0
    if power := {"poisson": 1, "tweedie": 1.6}.get(kind):
        return (y - np.exp(z)) * np.exp((1 - power) * z), mean ** (2 - power)
    return (y - z).clip(-0.7, 0.7) if kind == "huber" else y - z, 1.0


def compute_slopes(penalty, magnitudes, alpha):
    """The derivative of the penalty, as its papers define it."""
    if penalty == "mcp":
        return np.maximum(alpha - magnitudes / 3, 0)
    return np.where(magnitudes <= alpha, alpha, np.maximum(3.7 * alpha - magnitudes, 0) / 2.7)


def compute_violation(kind, model, X, y, weights):
    """The largest violation of the first-order conditions, as a cosine between a column and the residual."""
    weights, coef = weights / weights.sum(), np.atleast_2d(model.coef_)
    residuals, curvature = compute_residuals_and_curvature(kind, y, X @ coef.T + model.intercept_, weights)
    deviations = np.sqrt(weights @ (X - weights @ X) ** 2)
    scales, factor = deviations if model.standardize else 1.0, model.alpha_ * model.penalty_factor
    centered = X - model.fit_intercept * (weights @ X)
    w, gradient = coef * scales, (residuals.T * weights) @ centered / scales
    has_groups, ratio = getattr(model, "groups", None) is not None, model.l1_ratio
    l1, group, l2 = (
        (ratio, 1 - ratio, 0) if kind == "group" else (0, ratio, 1 - ratio) if has_groups else (ratio, 0, 1 - ratio)
    )
    thresholds, group_alphas = compute_slopes(model.penalty, curvature * abs(w), l1 * factor), group * 3**0.5 * factor

    def compute_group_norms(values):
        return np.repeat(np.linalg.norm(values.T.reshape(len(factor) // 3, -1), axis=1), 3)

    norms = compute_group_norms(w)
    gradient -= l2 * factor * w + compute_slopes(model.penalty, curvature * norms, group_alphas) * w / (norms + 1e-300)
    lower = np.where(coef == model.bounds[0], -np.inf, np.where(w > 0, thresholds, -thresholds))
    upper = np.where(coef == model.bounds[1], np.inf, np.where(w < 0, -thresholds, thresholds))
    excess = gradient - gradient.clip(lower, upper)
    excess *= np.where(norms > 0, 1, (1 - group_alphas / (compute_group_norms(excess) + 1e-300)).clip(0))
    cosines = np.append(excess * scales / np.sqrt(weights @ centered**2), model.fit_intercept * weights @ residuals)
    return abs(cosines).max() / max(np.sqrt((weights @ residuals**2).sum()), 1e-3)  # An exact fit has no residual.


def create_random_problem(seed):
    rng = np.random.default_rng(seed)
    kind = list(MODELS)[seed % len(MODELS)]
    n, p = (40, 90) if kind in ("squared", "group", "huber") and rng.random() < 0.5 else (200, 12)
    X = (rng.standard_normal((n, p)) + rng.standard_normal((n, 1))) * (rng.random((n, p)) < 0.8)
    y = generate_targets(kind, X[:, :4] @ [0.8, -0.6, 0.3, -0.2], rng)
    model = clone(MODELS[kind]).set_params(
        penalty=rng.choice(["mcp", "scad"]).item(),
        l1_ratio=rng.choice([0.0, 0.4] if kind == "group" else [1.0, 1.0, 0.7]),
        standardize=bool(rng.random() < 0.7),
        fit_intercept=bool(rng.random() < 0.8),
        penalty_factor=np.repeat(np.append(rng.choice([0.0, 1.0]), rng.choice([0.5, 1.0, 2.0], p // 3 - 1)), 3),
        bounds=[(-np.inf, np.inf), (0.0, np.inf), (-0.1, 0.4), (-np.inf, np.inf)][rng.integers(4)],
        **({"groups": 3} if kind != "squared" and rng.random() < 0.4 else {}),
    )
    return kind, model, X * 10 ** rng.uniform(-1, 1, p), y, rng.integers(0, 3, n), 10 ** rng.uniform(-1.5, -0.1)


def test_random_fits_are_stationary_and_agree_with_their_paths(seed):
    kind, model, X, y, weights, fraction = create_random_problem(seed)
    path = pk.fit_path(model, X, y, 3, fraction, weights)
    model.set_params(alpha=path.alphas[-1]).fit(X, y, weights)
    assert model.dual_gap_ is None and np.isnan(path.gaps).all() and path.stationarity.max() <= 1e-6
    assert compute_violation(kind, model, X, y, weights) == pytest.approx(model.stationarity_, abs=1e-9)
    assert model.stationarity_ <= 1e-6
    assert not (path.coefs[[0]].toarray().reshape(-1, X.shape[1]) * model.penalty_factor).any()
    assert_allclose(model.coef_.ravel(), path.coefs[[2]].toarray()[0], rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("seed", [0, 1, 3, 6, 7, 13])
def test_sparse_columns_without_a_gram_matrix_are_stationary(seed, monkeypatch):
    monkeypatch.setattr(quadratic_model, "_MAX_GRAM_SIZE", 0)
    kind, model, X, y, weights, fraction = create_random_problem(seed)
    alpha = fraction * pk.fit_path(model, X, y, 1, sample_weight=weights).alphas[0]
    model.set_params(alpha=alpha).fit(sp.csr_array(X), y, weights)
    assert compute_violation(kind, model, X, y, weights) <= 1.001e-6


@pytest.mark.parametrize(
    ("penalty", "alpha", "expected"),
    [
        ("mcp", 0.5, [3, -0.75]),
        ("mcp", 2, [1.5, 0]),
        ("scad", 0.5, [3, -0.5]),
        ("scad", 1, [4.4 / 1.7, 0]),
        ("mcp", 0, [3, -1]),
    ],
)
def test_orthonormal_columns_give_the_thresholding_rule(penalty, alpha, expected):
    model = pk.Lasso(alpha, penalty=penalty, tol=1e-12).fit(H, H @ [3, -1] + 5)
    assert_allclose([*model.coef_, model.intercept_], [*expected, 5], atol=1e-10)


def test_orthonormal_group_gives_firm_thresholding_of_its_norm():
    model = pk.GroupLasso(2, alpha=1.0, penalty="mcp", tol=1e-12).fit(H, H @ [2.4, -1.8])
    assert_allclose(model.coef_, np.array([0.8, -0.6]) * (3 - 2**0.5) * 1.5)


@each_concave_penalty
def test_large_effects_equal_the_unpenalized_fit_of_their_support(penalty):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((500, 30))
    counts = rng.poisson(np.exp(1 + X[:, 0] / 2 - X[:, 1] / 2))
    model = pk.PoissonLasso(0.25, penalty=penalty, tol=1e-10).fit(X, counts)
    expected = sm.GLM(counts, sm.add_constant(X[:, :2]), sm.families.Poisson()).fit(tol=1e-13).params
    assert_allclose(np.append(model.intercept_, model.coef_), np.pad(expected, (0, 28)), atol=1e-8)
    times, events = rng.exponential(np.exp(X[:, 1] - X[:, 0])), rng.random(500) < 0.7
    model = pk.CoxLasso(0.12, penalty=penalty, tol=1e-10).fit(X, np.c_[times, events])
    assert_allclose(model.coef_, np.pad(sm.PHReg(times, X[:, :2], events).fit().params, (0, 28)), atol=1e-6)


def test_cox_fit_is_stationary_for_the_unscaled_penalty():
    sample, model = draw_sample(7, 200), pk.CoxLasso(0.1, penalty="mcp", gamma=20, standardize=False, tol=1e-10)
    coef = model.fit(sample.X, sample.y, strata=sample.strata).coef_
    gradient = compute_gradient(sample, "efron", sample.X @ coef) @ sample.X / 200
    assert 0 < coef[0] < 2  # Below the knot, gamma determines the slope.
    assert_allclose(-gradient[0], 0.1 - coef[0] / 20, atol=1e-8)


@each_penalty
@pytest.mark.parametrize("kind", ["squared", "tweedie"])
def test_fit_is_invariant_to_units_shifts_weights_and_storage(penalty, kind):
    rng = np.random.default_rng(0)
    X, weights, units = rng.integers(-9, 9, (80, 8)) / 8, rng.integers(0, 3, 80), np.geomspace(1e-8, 1e8, 8)
    y, rows = generate_targets(kind, X[:, 0] - X[:, 1] / 2, rng), np.repeat(np.arange(80), weights)
    model = clone(MODELS[kind]).set_params(penalty=penalty, l1_ratio=1.0, standardize=True, tol=1e-10)
    expected = pk.fit_path(model, X[rows], y[rows], 4, 0.05).coefs.toarray()
    transformed = np.c_[X * units, np.zeros(80), np.full(80, 0.1)]
    transformed[:, 7] += 1e12
    for matrix, unit in ((transformed, 1e-8), (sp.csc_array(transformed), 1e8)):
        actual = pk.fit_path(model, matrix, y * unit, 4, 0.05, weights).coefs.toarray()
        assert_allclose(actual[:, :8] * units / (unit if kind == "squared" else 1), expected, atol=2e-5)
        assert not actual[:, 8:].any()


@each_penalty
def test_degenerate_data_give_the_exact_answer(penalty):
    model = pk.Lasso(0.1, penalty=penalty)
    for X, y in ((H, np.full(4, 2.0)), (np.zeros((4, 2)), [1, 3, 1, 3]), (H[:1], [2.0])):
        assert not model.fit(X, y).coef_.any() and model.intercept_ == 2
    assert_allclose(model.set_params(alpha=1e-9).fit(np.c_[H, H], H @ [3, -1]).predict(np.c_[H, H]), H @ [3, -1], 1e-5)
    X, y = generate_correlated_data(20, 60)
    assert_allclose(model.set_params(alpha=1e-7).fit(X, y).predict(X), y, atol=1e-2)


@each_penalty
def test_several_targets_are_fitted_independently(penalty):
    X, y = generate_correlated_data(40, 10)
    model, targets = pk.Lasso(0.1, penalty=penalty, tol=1e-12), np.c_[y, 3 * X[:, 7] + y[::-1]]
    assert_allclose(clone(model).fit(X, targets).coef_, [clone(model).fit(X, y).coef_ for y in targets.T], atol=1e-6)
    joint = pk.MultiTaskLasso(0.3, penalty=penalty).fit(X, targets).coef_
    assert_array_equal(joint[0] != 0, joint[1] != 0)


@each_penalty
def test_cross_validation_fits_each_fold_on_its_own_rows(penalty):
    X, y = load_diabetes(return_X_y=True)
    options = {"penalty": penalty, "standardize": True, "tol": 1e-12}
    search = pk.LassoCV(alphas=[5.0, 0.5], cv=KFold(3), **options).fit(X, y)
    errors = [
        [np.mean((pk.Lasso(alpha, **options).fit(X[a], y[a]).predict(X[b]) - y[b]) ** 2) for a, b in KFold(3).split(X)]
        for alpha in (5.0, 0.5)
    ]
    assert_allclose(search.mse_path_, errors, rtol=1e-5)
    assert_allclose(search.coef_, pk.Lasso(search.alpha_, **options).fit(X, y).coef_, rtol=1e-5)


@each_penalty
def test_group_fit_does_not_depend_on_the_reference_level(penalty):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.choice(list("pqrs"), 100, p=[0.5, 0.3, 0.1, 0.1]), "b": rng.standard_normal(100)})
    y = frame["a"].map({"p": 0, "q": 0.8, "r": -0.5, "s": 0.2}) + frame["b"] + rng.standard_normal(100) / 2
    model, recoded = pk.GroupLasso("columns", alpha=0.05, penalty=penalty, tol=1e-12), frame.replace("p", "z")
    assert_allclose(clone(model).fit(recoded, y).predict(recoded), model.fit(frame, y).predict(frame), atol=1e-5)
    assert list(model.selected_) == ["a", "b"]


@pytest.mark.parametrize("gamma", [1.0, 2.0])
def test_adaptive_lasso_matches_cvxpy(gamma):
    X, y = load_diabetes(return_X_y=True)
    X, y, w = X / X.std(axis=0), y - y.mean(), cp.Variable(10)

    def solve_lasso(weights):
        problem = cp.Problem(cp.Minimize(cp.sum_squares(X @ w - y) / (2 * len(y)) + weights @ cp.abs(w)))
        problem.solve(solver=cp.CLARABEL, tol_gap_rel=1e-12, tol_gap_abs=1e-12)
        return w.value

    pilot = solve_lasso(np.full(10, 0.01 * abs(X.T @ y).max() / len(y)))
    magnitudes = np.hypot(pilot, 1e-3 * abs(pilot).max())
    expected = solve_lasso(0.5 * (magnitudes.max() / magnitudes) ** gamma)
    for matrix in (X, da.from_array(X, (200, -1))):
        model = pk.Lasso(0.5, penalty="adaptive", gamma=gamma, tol=1e-10).fit(matrix, y)
        assert_allclose(model.coef_, expected, atol=1e-3)
        assert model.dual_gap_ < 1e-6 and model.stationarity_ is None


@each_concave_penalty
def test_separable_classes_warn_unless_cross_validation_avoids_them(penalty):
    X, y = generate_correlated_data(60, 100)
    with pytest.warns(pk.ConvergenceWarning, match="did not converge"):
        path = pk.fit_path(pk.LogisticLasso(penalty=penalty), X, y > 0, 5)
    assert np.isfinite(path.coefs.data).all()
    assert 0 < len(pk.LogisticLassoCV(penalty=penalty, alphas=10, cv=3).fit(X, y > 0).selected_) < 20
    with warnings.catch_warnings(action="error"):
        pk.LogisticLasso(penalty=penalty, l1_ratio=0.9).fit(X, y > 0)  # A ridge term gives an optimum.


@pytest.mark.parametrize(
    "model", [pk.LogisticLasso(0.01, penalty="mcp"), pk.PoissonLasso(0.01, penalty="scad")], ids=repr
)
def test_partial_separation_warns_but_a_distant_optimum_does_not(model):
    rng = np.random.default_rng(0)
    X, y = np.c_[rng.standard_normal((300, 3)), np.arange(300) < 40], rng.integers(0, 2, 300) * (np.arange(300) >= 40)
    with pytest.warns(pk.ConvergenceWarning, match="No optimum exists.*MCP or SCAD"):
        model.fit(X, y)
    X[y.argmax(), 3] = 1e-5  # This row bounds the coefficient.
    assert model.fit(X, y).coef_.ravel()[3] < -10


def test_lookahead_only_lowers_the_objective(monkeypatch):
    """Two correlated features with opposite effects are worth their penalty before either enters alone."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((50, 4))
    X[:, 1] = X[:, 0] + 0.3 * X[:, 1]
    y = 3 * (X[:, 0] - X[:, 1]) + X[:, 2]

    def compute_objectives():
        path = pk.fit_path(pk.Lasso(penalty="mcp"), X, y, eps=0.02)
        magnitudes = np.minimum(abs(path.coefs.toarray()), 3 * path.alphas[:, None])
        penalties = (path.alphas[:, None] * magnitudes - magnitudes**2 / 6).sum(axis=1)
        return np.mean((path.predict(X) - y[:, None]) ** 2, axis=0) / 2 + penalties

    objectives = compute_objectives()
    monkeypatch.setattr(engine, "_LOOKAHEAD_FRACTION", 1.0)
    ratios = objectives / compute_objectives()
    assert ratios.max() < 1 + 1e-9 and ratios.min() < 0.999


@each_penalty
def test_relaxed_fit_is_least_squares_on_the_support(penalty):
    X, y = generate_correlated_data(40, 10)
    support = pk.Lasso(0.3, penalty=penalty).fit(X, y).selected_
    model = pk.Lasso(0.3, penalty=penalty, relax=True).fit(X, y)
    assert_allclose(model.predict(X), sm.OLS(y, sm.add_constant(X[:, support])).fit().fittedvalues, atol=1e-6)


def test_iteration_limit_warns():
    X, y = generate_correlated_data(200, 40)
    with pytest.warns(pk.ConvergenceWarning, match="max_iter"):
        model = pk.PoissonLasso(0.01, penalty="mcp", max_iter=1).fit(X, np.exp(y / y.std()))
    assert model.stationarity_ > 1e-6 and "not convex" in model.summary()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (pk.Lasso(penalty="l0"), "penalty must be"),
        (pk.Lasso(penalty="mcp", gamma=1), "gamma must be greater than 1"),
        (pk.LassoCV(penalty="scad", gamma=2), "gamma must be greater than 2"),
        (pk.Lasso(penalty="adaptive", gamma=np.nan), "gamma"),
        (pk.GroupLasso([[0, 1], [1]], penalty="mcp"), "must not overlap"),
    ],
)
def test_invalid_parameters_are_rejected(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(H, H[:, 0])


def test_partitioned_data_are_rejected():
    with pytest.raises(ValueError, match="penalty='mcp' needs X in memory"):
        pk.Lasso(penalty="mcp").fit(da.from_array(H), H[:, 0])
