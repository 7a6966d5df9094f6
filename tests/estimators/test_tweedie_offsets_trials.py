"""The Tweedie loss, offsets and binomial trials, against glmnet, glum, statsmodels and CVXPY."""

import json
import warnings

import cvxpy as cp
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize_scalar
from sklearn import metrics
from sklearn.base import clone
from sklearn.model_selection import KFold, PredefinedSplit

import proxkit as pk
from proxkit.losses.tweedie import TweedieDatafit
from proxkit.terms.datafit import compute_fenchel_young_gap
from tests.r_references.glm_cases import ALPHA_FRACTIONS, L1_RATIO, REFERENCE_PATH, load_case


def generate_amounts(power, row_count=80, seed=0):
    rng = np.random.default_rng(seed)
    X, offset = rng.standard_normal((row_count, 6)), rng.standard_normal(row_count) / 2
    y = rng.gamma(1.0, np.exp(X[:, 0] - X[:, 1] / 2 + offset))
    return X, y * (rng.random(row_count) < 0.6) if power < 2 else y, offset


def generate_trials(row_count=60):
    rng = np.random.default_rng(0)
    X, offset, trials = (
        rng.standard_normal((row_count, 4)),
        rng.standard_normal(row_count),
        rng.integers(0, 7, row_count),
    )
    return X, rng.binomial(trials, 1 / (1 + np.exp(-X[:, 0] - offset))), offset, trials


def get_parameters(model):
    return np.append(model.intercept_, model.coef_)


@pytest.mark.parametrize("name", ["gamma", "tweedie", "binomial"])
def test_real_data_match_glmnet_glum_and_statsmodels(name):
    X, y, offset, trials, power, alpha_scale = load_case(name)
    model = pk.TweedieLasso(power=power) if power else pk.LogisticLasso()
    arguments = {"offset": offset} if power else {"offset": offset, "trials": trials}
    model.set_params(l1_ratio=L1_RATIO, tol=1e-12)
    path = pk.fit_path(model, X, y, np.multiply(ALPHA_FRACTIONS, alpha_scale), **arguments)
    scales, references = np.append(1.0, X.std(axis=0)), json.loads(REFERENCE_PATH.read_text())
    actual = np.column_stack([path.intercepts, path.coefs.toarray()])
    for package in ("glmnet", "glum"):
        expected = np.reshape(references[f"{name} {package}"], actual.shape)
        assert_allclose(actual * scales, expected * scales, atol=1e-5)
        assert_array_equal(actual != 0, expected != 0)
    family = sm.families.Tweedie(var_power=power) if power else sm.families.Binomial()
    expected = sm.GLM(y if power else np.c_[y, trials - y], sm.add_constant(X), family, offset=offset).fit(tol=1e-13)
    assert_allclose(get_parameters(model.set_params(alpha=0).fit(X, y, **arguments)), expected.params, rtol=1e-5)
    if power:
        null = sm.GLM(y, np.ones(len(y)), family, offset=offset).fit(tol=1e-13)
        assert model.score(X, y, offset=offset) == pytest.approx(1 - expected.deviance / null.deviance)


@pytest.mark.parametrize("power", [1.2, 1.9, 2.0])
@pytest.mark.parametrize("groups", [None, 2])
def test_gap_bounds_the_error_against_cvxpy(power, groups):
    X, y, offset = generate_amounts(power)
    w, b = cp.Variable(6), cp.Variable()
    z = X @ w + b + offset
    increasing = z if power == 2 else cp.exp((2 - power) * z) / (2 - power)
    loss = cp.mean(increasing + cp.multiply(y, cp.exp((1 - power) * z)) / (power - 1))
    penalty = cp.norm1(w) if groups is None else 2**0.5 * sum(cp.norm(w[j : j + 2]) for j in (0, 2, 4))
    problem = cp.Problem(cp.Minimize(loss + 0.05 * penalty))
    optimum = problem.solve(solver=cp.CLARABEL)
    for max_iter in (1, 2, 3, 100):
        model = pk.TweedieLasso(0.05, power=power, groups=groups, standardize=False, max_iter=max_iter)
        with warnings.catch_warnings(action="ignore" if max_iter < 100 else "error"):
            model.fit(X, y, offset=offset)
        w.value, b.value = model.coef_, model.intercept_
        assert problem.objective.value - optimum <= model.dual_gap_ + 1e-7
    assert model.dual_gap_ < 2e-6


def test_gap_kernel_and_conjugate_match_a_numerical_supremum(seed):
    rng = np.random.default_rng(seed)
    power = rng.choice([1.001, 1.4, 1.999, 2.0])
    y, z = rng.lognormal(0, 2) * (power == 2 or rng.random() < 0.7), rng.normal(0, 2)

    def compute_loss(value):
        return metrics.mean_tweedie_deviance([y], [np.exp(value)], power=power) / 2

    # The derivative at another point is in the conjugate's domain, and that point attains the supremum.
    other = z + rng.normal() * 10 ** rng.uniform(-1.5, 0.5)
    u = np.exp((2 - power) * other) - y * np.exp((1 - power) * other)
    conjugate = u * other - compute_loss(other)
    assert pk.Tweedie.compute_conjugate(u, y, np.array([power])) == pytest.approx(conjugate, rel=1e-6, abs=1e-8)
    datafit = TweedieDatafit(np.array([y]), np.array([0.5]), None, power)
    point = datafit.evaluate_loss(np.array([[0.5 * z]]), np.zeros(1))
    assert point.value[0] == pytest.approx(compute_loss(z) / 4, rel=1e-8)
    gap = compute_fenchel_young_gap(datafit.parameters, point, np.array([[-0.5 * u]]))
    assert 1 - 1e-5 <= 4 * gap / (compute_loss(z) + conjugate - u * z) < (2 if abs(other - z) < 0.3 else np.inf)


@pytest.mark.parametrize(("power", "limit"), [(1 + 1e-12, pk.PoissonLasso()), (2 - 1e-12, pk.TweedieLasso(power=2))])
def test_power_is_continuous_at_its_limits(power, limit):
    X, y, _ = generate_amounts(2.0)
    assert_allclose(pk.TweedieLasso(power=power).fit(X, y).coef_, limit.fit(X, y).coef_, atol=1e-8)


@pytest.mark.parametrize("power", [1.0, 1.5, 2.0])
@pytest.mark.parametrize("unit", [1e-8, 1e8])
def test_tweedie_fit_is_invariant_to_units_and_weights(power, unit):
    X, y, offset = generate_amounts(power)
    weights = np.arange(80) % 3
    model, rows = pk.TweedieLasso(power=power, l1_ratio=0.5), np.repeat(np.arange(80), weights)
    expected = clone(model).fit(X[rows], y[rows], offset=offset[rows]).predict(X)
    model.fit(X / unit, np.where(weights > 0, y * unit, -1.0), weights, offset + 50)
    assert_allclose(model.predict(X / unit, offset=50) / unit, expected, rtol=1e-6)


def test_sparse_glm_accepts_tweedie_losses():
    X, y, offset = generate_amounts(2.0)
    for loss, power in (("gamma", 2), ("tweedie", 1.5), (pk.Tweedie, 1.5), (pk.Tweedie(1.2), 1.2)):
        expected = pk.TweedieLasso(0.05, power=power, standardize=False).fit(X, y, offset=offset)
        assert_allclose(pk.SparseGLM(loss, alpha=0.05).fit(X, y, offset=offset).coef_, expected.coef_, atol=1e-10)
    generic = pk.SparseGLM(pk.Tweedie(1.2), pk.SumLargest(1).compose(np.r_[np.eye(6), -np.eye(6)]), alpha=0.0)
    assert_allclose(generic.fit(X, y).coef_, expected.set_params(alpha=0).fit(X, y).coef_, atol=3e-3)


@pytest.mark.parametrize(
    ("power", "y", "message"),
    [
        (0.5, [1, 2], "power must be between"),
        (np.nan, [1, 2], "power"),
        (1.5, [1, -2], "must not be negative"),
        (1.5, [0, 0], "all zeros"),
        (2, [0, 1], "must be positive"),
    ],
)
def test_invalid_tweedie_input_is_rejected(power, y, message):
    with pytest.raises(ValueError, match=message):
        pk.TweedieLasso(power=power).fit([[0.0], [1.0]], y)


def test_zeros_that_a_feature_separates_have_no_optimum():
    with pytest.warns(pk.ConvergenceWarning):
        pk.TweedieLasso(0).fit([[0.0], [0.0], [1.0], [1.0]], [0.0, 0.0, 1.0, 2.0])


@pytest.mark.parametrize("model", [pk.Lasso(0.1), pk.HuberLasso(), pk.QuantileRegressor(0.3, alpha=0.01)], ids=repr)
def test_regression_offset_is_subtracted_from_the_target(model):
    X, y, offset = generate_amounts(2.0, 81)
    expected, actual = clone(model).fit(X, y), clone(model).fit(X, y + offset, offset=offset)
    assert_allclose(actual.predict(X, offset), expected.predict(X) + offset, atol=1e-5)
    assert actual.score(X, y + offset, offset=offset) == pytest.approx(expected.score(X, y), abs=1e-5)
    search = pk.PathCV(model, KFold(3), scoring="neg_mean_absolute_error", alphas=[0.1])
    assert_allclose(clone(search).fit(X, y + offset, offset=offset).cv_mean_, search.fit(X, y).cv_mean_, rtol=1e-5)
    with pytest.raises(ValueError, match="score needs the offset"):
        actual.score(X, y)


def test_logistic_offset_has_an_exact_alpha_max_and_reaches_scorers():
    X, successes, offset, _ = generate_trials()
    y, offset = successes > 1, 4 * offset
    intercept = minimize_scalar(lambda b: np.logaddexp(0, (1 - 2 * y) * (b + offset)).sum(), tol=1e-12).x
    alpha_max = abs(X.T @ (y - 1 / (1 + np.exp(-intercept - offset))) / X.std(axis=0)).max() / 60
    assert pk.fit_path(pk.LogisticLasso(), X, y, 1, offset=offset).alphas[0] == pytest.approx(alpha_max, rel=1e-7)
    model = pk.LogisticLasso(0.02)
    losses = [
        metrics.log_loss(y[b], clone(model).fit(X[a], y[a], offset=offset[a]).predict_proba(X[b], offset[b]))
        for a, b in KFold(3).split(X)
    ]
    for scoring in (None, "neg_log_loss"):
        search = pk.PathCV(model, KFold(3), scoring=scoring, alphas=[0.02]).fit(X, y, offset=offset)
        assert_allclose(abs(search.cv_mean_), np.mean(losses), rtol=1e-6)
    assert_array_equal(search.predict(X, offset), search.decision_function(X) + offset > 0)


def test_offset_without_a_meaning_is_rejected():
    X, y, offset, _ = generate_trials()
    with pytest.raises(ValueError, match="offset needs two classes"):
        pk.LogisticLasso().fit(X, y % 3, offset=offset)
    with pytest.raises(ValueError, match="hinge loss"):
        pk.LinearSVC().fit(X, y % 2, offset=offset)


@pytest.mark.parametrize("groups", [None, [[0, 1], [1, 2, 3]]], ids=["engine", "overlapping groups"])
def test_trials_equal_one_row_per_trial(groups):
    X, y, offset, trials = generate_trials()
    rows = np.repeat(np.arange(60), trials)
    labels = (np.arange(len(rows)) - (trials.cumsum() - trials)[rows] < y[rows]) * 1
    model = pk.LogisticLasso(0.02, groups=groups, tol=1e-9)
    actual = clone(model).fit(X, y, offset=offset, trials=trials)
    expected = clone(model).fit(X[rows], labels, offset=offset[rows])
    assert_allclose(actual.predict_proba(X, offset), expected.predict_proba(X, offset), atol=1e-4)
    assert actual.coef_.shape == (1, 4) and actual.classes_.tolist() == [0, 1]
    assert actual.score(X, y, None, offset, trials) == pytest.approx(
        expected.score(X[rows], labels, None, offset[rows])
    )
    folds = np.arange(60) % 3
    for scoring in (None, "roc_auc") if groups is None else ():
        actual = pk.LogisticLassoCV(cv=PredefinedSplit(folds), alphas=4, scoring=scoring, tol=1e-10)
        expected = clone(actual).set_params(cv=PredefinedSplit(folds[rows]))
        actual.fit(X, y, offset=offset, trials=trials), expected.fit(X[rows], labels, offset=offset[rows])
        assert_allclose([actual.alphas_, actual.cv_mean_], [expected.alphas_, expected.cv_mean_], rtol=1e-5)


@pytest.mark.parametrize(
    ("y", "trials", "message"),
    [
        ([1, 3], [2, 2], "between 0 and trials, got 3 of 2 in row 1"),
        ([0.5, 1], 2, "multiply it by trials"),
        ([1, 1], [2, -2], "trials"),
        ([1, 1], [2, 2, 2], "trials"),
        ([0, 0], 0, "trials must be positive"),
        ([2, 3], [2, 3], "both a success and a failure"),
    ],
)
def test_invalid_trials_are_rejected(y, trials, message):
    with pytest.raises(ValueError, match=message):
        pk.LogisticLasso().fit([[0.0], [1.0]], y, trials=trials)


@pytest.mark.parametrize("model", [pk.TweedieLasso(), pk.LogisticLasso(), pk.Lasso(0.1), pk.HuberLasso()], ids=repr)
def test_dask_and_sparse_input_match_dense_input(model):
    X, y, offset, trials = generate_trials()
    arguments = {"offset": offset, "trials": trials} if isinstance(model, pk.LogisticLasso) else {"offset": offset}
    model = clone(model).set_params(tol=1e-10)
    expected = clone(model).fit(X, y, **arguments)
    assert_allclose(get_parameters(model.fit(sp.csr_array(X), y, **arguments)), get_parameters(expected), atol=1e-4)
    model.fit(lazy := da.from_array(X, (25, -1)), y, **arguments)
    assert_allclose(get_parameters(model), get_parameters(expected), atol=1e-4)
    assert model.score(lazy, y, **arguments) == pytest.approx(expected.score(X, y, **arguments), abs=1e-4)
