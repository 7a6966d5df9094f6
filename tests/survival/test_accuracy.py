"""The partial likelihood, its derivatives and its duality gap against their definitions, and on hard inputs."""

import warnings

import cvxpy as cp
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning

import proxkit as pk
from proxkit.engines.quadratic.working_set import WorkingSet
from proxkit.estimators.cox_targets import read_survival_targets, validate_survival_rows
from proxkit.losses.cox import CoxDatafit
from proxkit.terms.datafit import add_coupling_product, compute_fenchel_young_gap, compute_hessian_weights
from tests.survival.definitions import compute_concordance, compute_gradient, compute_loss, draw_sample

LAYOUTS = range(16)
GROUPS = np.array([0, 0, 1, 1])


def evaluate_datafit(sample, ties, predictions):
    y = validate_survival_rows(read_survival_targets(sample.y, sample.strata), sample.weights)
    datafit = CoxDatafit(y, np.sqrt(sample.weights), None, ties == "efron")
    return datafit, datafit.evaluate_loss(datafit.scale_predictions(predictions), np.zeros(1))


def fit_sample(sample, **options):
    return pk.CoxLasso(**options).fit(sample.X, sample.y, **sample.fit_params)


@pytest.mark.parametrize("ties", ["efron", "breslow"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_value_and_derivatives_match_definition(layout, ties):
    sample, rng = draw_sample(layout), np.random.default_rng(layout)
    for scale in (3000.0, 40.0, 1.0):  # The risks span far more than the range of floats.
        predictions = scale * rng.standard_normal(30)
        datafit, point = evaluate_datafit(sample, ties, predictions)
        assert_allclose(point.value[0] + datafit.lower_bound, compute_loss(sample, ties, predictions), rtol=1e-12)
        gradient = compute_gradient(sample, ties, predictions)
        assert_allclose(-point.residual[0] * datafit.sqrt_weights, gradient, atol=1e-10)

    step, product = rng.standard_normal(30), np.zeros((1, 30))
    compute_hessian_weights(datafit.parameters, point, 0.0, curvatures := np.empty((1, 30)))
    step -= np.average(step, weights=curvatures[0] * sample.weights)  # The engine's intercept does this.
    add_coupling_product(datafit.parameters, point.workspace, datafit.scale_predictions(step), product)
    forward, backward = (compute_gradient(sample, ties, predictions + size * step) for size in (1e-5, -1e-5))
    actual = curvatures[0] * sample.weights * step - product[0] * datafit.sqrt_weights
    assert_allclose(actual, (forward - backward) / 2e-5, atol=1e-8)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gap_kernel_bounds_conjugate(layout):
    """The conjugate is found by minimization, at a feasible dual point and at one that the kernel has to move."""
    sample, rng = draw_sample(layout, 14), np.random.default_rng(layout)
    predictions = rng.standard_normal(14)
    datafit, point = evaluate_datafit(sample, "efron", predictions)
    nearby = predictions + 0.05 * rng.standard_normal(14)
    feasible = evaluate_datafit(sample, "efron", nearby)[1].residual
    for is_feasible in (True, False):
        theta = feasible + 0.002 * rng.standard_normal(14) * (sample.weights > 0) * (not is_feasible)
        bound = compute_fenchel_young_gap(datafit.parameters, point, theta)
        dual = theta[0] * datafit.sqrt_weights

        def evaluate_lagrangian(z, dual=dual):
            return compute_loss(sample, "efron", z) + dual @ z, compute_gradient(sample, "efron", z) + dual

        minimum = evaluate_lagrangian(nearby)[0]
        if not is_feasible:
            minimum = scipy.optimize.minimize(evaluate_lagrangian, predictions, jac=True, options={"maxiter": 8}).fun
        gap = evaluate_lagrangian(predictions)[0] - minimum
        assert 0 < gap <= bound < (4 * gap if is_feasible else np.inf)
        assert np.allclose(theta, feasible, atol=1e-12) == is_feasible


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gap_bounds_suboptimality(layout):
    sample, ties, w = draw_sample(layout), "breslow" if layout % 3 == 0 else "efron", cp.Variable(4)
    options, penalty, constraints = [
        ({}, cp.norm1(w), []),
        ({"l1_ratio": 0.3}, 0.3 * cp.norm1(w) + 0.35 * cp.sum_squares(w), []),
        ({"penalty_factor": [0, 1, 2, 1]}, np.array([0, 1, 2, 1]) @ cp.abs(w), []),
        ({"bounds": (-0.1, 0.4)}, cp.norm1(w), [w >= -0.1, w <= 0.4]),
        ({"groups": GROUPS}, 2**0.5 * (cp.norm2(w[:2]) + cp.norm2(w[2:])), []),
    ][layout % 5]
    objective = compute_loss(sample, ties, sample.X @ w + sample.offset) / sample.weights.sum() + 0.03 * penalty
    optimum = cp.Problem(cp.Minimize(objective), constraints).solve(cp.CLARABEL)
    for max_iter in (1, 2, 3, None):
        with warnings.catch_warnings(record=True, action="always") as caught:
            model = fit_sample(sample, alpha=0.03, ties=ties, standardize=False, max_iter=max_iter, **options)
        w.value = model.coef_
        assert objective.value - optimum <= model.dual_gap_ + 1e-7
        assert caught or model.dual_gap_ <= 1e-6 * abs(optimum)
        assert bool(caught) == (max_iter == 1) or max_iter in (2, 3)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_concordance_matches_definition(layout):
    sample = draw_sample(layout)
    model = fit_sample(sample._replace(offset=0), alpha=1e3)
    risks = np.random.default_rng(layout).integers(5, size=30) * 1.0
    actual = model.score(sample.X, sample.y, sample.weights, risks, sample.strata)
    assert_allclose(actual, compute_concordance(sample, risks))


def assert_stationary(sample, coef, alpha, rtol):
    """The KKT conditions of the lasso without standardization."""
    gradient = compute_gradient(sample, "efron", sample.X @ coef + sample.offset) @ sample.X / sample.weights.sum()
    assert np.abs(gradient).max() <= alpha * (1 + rtol)
    assert_allclose(gradient[coef != 0], -alpha * np.sign(coef[coef != 0]), rtol=rtol)


@pytest.mark.parametrize("layout", [0, 1, 2, 4, 15])
def test_tiny_penalty_with_more_columns_than_rows(layout):
    sample = draw_sample(layout, 60, 150)
    tol = 1e-6 if sample.start.any() else 1e-8  # At this alpha, rounding limits the gap for intervals to about 1e-8.
    model = pk.CoxLasso(standardize=False, tol=tol)
    path = pk.fit_path(model, sample.X, sample.y, 13, 1e-6, **sample.fit_params)
    cold = fit_sample(sample, alpha=path.alphas[-1], standardize=False, tol=tol)
    for coef in (path.coefs.toarray()[-1], cold.coef_):
        assert np.count_nonzero(coef) <= 60
        assert_stationary(sample, coef, path.alphas[-1], 100 * tol**0.5)


@pytest.mark.parametrize("penalty", ["mcp", "scad"])
def test_concave_penalty_leaves_large_coefficient_unshrunk(penalty):
    sample = draw_sample(15, 200)
    model = fit_sample(sample, alpha=0.18, penalty=penalty, tol=1e-9)
    expected = fit_sample(sample._replace(X=sample.X[:, :1]), alpha=0).coef_
    assert_allclose(model.coef_, [*expected, 0, 0, 0], atol=1e-6)
    assert model.dual_gap_ is None and model.intercept_ == 0


def test_adaptive_penalty_selects_relevant_feature():
    model = fit_sample(draw_sample(15, 200), alpha=0.06, penalty="adaptive")
    assert model.selected_.tolist() == [0] and model.dual_gap_ < 1e-6


@pytest.mark.parametrize("layout", [0, 5, 15])
def test_working_set_beyond_gram_capacity(layout, monkeypatch):
    monkeypatch.setattr(WorkingSet, "gram_capacity", 5)
    sample = draw_sample(layout, 200, 40)
    sample = sample._replace(X=sample.X * (np.abs(sample.X) > 1))
    model = pk.CoxLasso(0.01, standardize=False).fit(sp.csc_array(sample.X), sample.y, **sample.fit_params)
    assert_stationary(sample, model.coef_, 0.01, 5e-2)


@pytest.mark.parametrize("alpha", [0.0, 0.02])
@pytest.mark.parametrize("layout", [1, 15])
def test_fit_is_invariant(layout, alpha):
    sample = draw_sample(layout, 80)
    sample = sample._replace(X=np.round(4 * sample.X) * (np.abs(sample.X) > 0.5))
    model = fit_sample(sample, alpha=alpha)
    expected = model.predict_survival(sample.X, strata=sample.strata)
    scales, is_removed = np.array([1e-8, 1e8, 1e-3, 1.0]), sample.weights == 0
    variants = {
        "units": sample._replace(X=sample.X * scales, weights=1e9 * sample.weights),
        "means": sample._replace(X=sample.X + np.array([1e9, 2000, 0, 0])),
        "float32": sample._replace(X=np.asfortranarray(sample.X, np.float32)),
        "sparse": sample._replace(X=sp.coo_array(sample.X)),
        "sparse means": sample._replace(X=sp.csr_array(sample.X + np.array([1e9, 0, 0, 0]))),
        "times": sample._replace(start=1e-8 * sample.start - 1, stop=1e-8 * sample.stop - 1),
        "degenerate": sample._replace(X=np.c_[sample.X, np.zeros(80), np.full(80, 0.1), sample.X[:, 0]]),
        "stratum effect": sample._replace(X=np.c_[sample.X, sample.strata]),
    }
    for name, variant in variants.items():
        actual = fit_sample(variant, alpha=alpha).predict_survival(variant.X, strata=sample.strata)
        assert_allclose(actual, expected, atol=1e-6, err_msg=name)
    corrupted = sample._replace(X=np.where(is_removed[:, None], 1e100, sample.X), start=sample.start + 99 * is_removed)
    shifted = sample._replace(offset=sample.offset + 1e4 * sample.strata)
    for variant in (corrupted, shifted, sample.take(~is_removed), sample.take(np.arange(80)[::-1])):
        assert_allclose(fit_sample(variant, alpha=alpha).coef_, model.coef_, atol=1e-7)


def test_integer_weights_repeat_rows_under_breslow():
    sample, counts = draw_sample(7), np.arange(30) % 4
    weighted, repeated = sample._replace(weights=counts), sample.take(np.repeat(np.arange(30), counts))
    first, second = (fit_sample(variant, ties="breslow") for variant in (weighted, repeated))
    assert_allclose([first.alpha_, *first.coef_], [second.alpha_, *second.coef_], atol=1e-9)


def test_splitting_intervals_changes_nothing():
    """A common offset per period cancels in each risk set, though it makes running sums useless."""
    sample = draw_sample(1, 60)
    rows = np.repeat(np.arange(60), sample.stop.astype(int))
    stop = np.arange(len(rows)) - rows.searchsorted(rows) + 1.0
    split = sample.take(rows)._replace(start=stop - 1, stop=stop, offset=500 * np.sin(stop))
    split = split._replace(event=split.event & (stop == sample.stop[rows]))
    assert_allclose(fit_sample(split, alpha=0).coef_, fit_sample(sample, alpha=0).coef_, atol=1e-9)


@pytest.mark.parametrize("options", [{}, {"groups": GROUPS}, {"penalty_factor": [1, 0, 1, 1]}, {"positive": True}])
def test_alpha_max_is_tight(options):
    sample = draw_sample(15, 60)
    path = pk.fit_path(pk.CoxLasso(**options), sample.X, sample.y, 2, 0.99, **sample.fit_params)
    assert (path.coefs.count_nonzero(axis=1) > ("penalty_factor" in options)).tolist() == [False, True]
    assert not path.intercepts.any()


@pytest.mark.parametrize("layout", [0, 2, 5])
def test_monotone_likelihood_warns(layout):
    sample = draw_sample(layout)
    for column in (-sample.stop, ~sample.event):  # It orders all events, or marks rows without one.
        separated = sample._replace(X=np.c_[sample.X[:, :2], column])
        with pytest.warns(ConvergenceWarning, match="No optimum exists"):
            fit_sample(separated, alpha=0)
        assert fit_sample(separated, alpha=1e-4).dual_gap_ < 1e-6


@pytest.mark.parametrize("alpha", [None, 0.0, 0.1])
@pytest.mark.parametrize(
    ("X", "y"),
    [
        ([[1.0]], [[1, 1]]),
        ([[1.0], [2.0]], [[1, 0], [2, 1]]),
        ([[1.0], [2.0], [4.0]], [[0, 1, 1], [1, 2, 1], [2, 3, 1]]),
        ([[1.0], [2.0], [4.0]], [[1, 1], [1, 1], [1, 1]]),
        ([[0.0], [0.0], [0.0]], [[1, 1], [2, 1], [3, 0]]),
    ],
)
def test_data_without_information_give_zero(X, y, alpha):
    model = pk.CoxLasso(alpha).fit(X, y)
    assert model.coef_ == 0 and np.isfinite(model.predict_survival(X)).all()
