"""The graphical lasso against CVXPY, scikit-learn and its optimality conditions."""

import copy
import pickle

import cvxpy as cp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
import sklearn.covariance
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import GroupKFold
from sklearn.utils.estimator_checks import check_estimator

import proxkit as pk


def draw_samples(sample_count, feature_count, seed=0):
    rng = np.random.default_rng(seed)
    shape = (feature_count, feature_count)
    mixing = np.eye(feature_count) + rng.standard_normal(shape) * (rng.random(shape) < 1.5 / feature_count)
    return rng.standard_normal((sample_count, feature_count)) @ mixing


def compute_objective(precision, covariance, alpha):
    penalty = alpha * np.abs(precision - np.diag(precision.diagonal())).sum()
    return np.sum(covariance * precision) - np.linalg.slogdet(precision)[1] + penalty


def assert_optimal(model, covariance, tol):
    """Build a dual point from ``precision_`` alone, and check it against the reported gap."""
    precision, alpha, scales = model.precision_, model.alpha, np.sqrt(covariance.diagonal())
    units = np.outer(scales, scales)
    assert_array_equal(precision, precision.T)
    assert np.linalg.eigvalsh(precision * units).min() > 0
    inverse = np.linalg.inv(precision * units)
    assert_allclose(model.covariance_ / units, inverse, atol=1e-6)
    offsets = np.where(precision == 0, (inverse * units - covariance).clip(-alpha, alpha), alpha * np.sign(precision))
    np.fill_diagonal(offsets, 0)
    dual_eigenvalues = np.linalg.eigvalsh((covariance + offsets) / units)
    lower_bound = len(scales) + np.log(dual_eigenvalues).sum() + 2 * np.log(scales).sum()
    assert compute_objective(precision, covariance, alpha) - lower_bound <= tol * len(scales)
    assert 0 <= model.dual_gap_ <= model.tol * len(scales)


@pytest.mark.parametrize(("sample_count", "alpha"), [(30, 0.0), (30, 0.3), (4, 0.002)])
@pytest.mark.parametrize("max_iter", [1, 100])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_gap_bounds_the_error_against_cvxpy(sample_count, alpha, max_iter):
    X = draw_samples(sample_count, 6)
    covariance, variable = np.cov(X.T, bias=True), cp.Variable((6, 6), symmetric=True)
    penalty = alpha * cp.sum(cp.abs(cp.multiply(1 - np.eye(6), variable)))
    optimum = cp.Problem(cp.Minimize(cp.trace(covariance @ variable) - cp.log_det(variable) + penalty)).solve(
        "CLARABEL"
    )
    model = pk.GraphicalLasso(alpha, max_iter=max_iter).fit(X)
    error = compute_objective(model.precision_, covariance, alpha) - optimum
    assert -1e-6 <= error <= model.dual_gap_ + 1e-6
    assert max_iter == 1 or model.dual_gap_ < 1e-5


def test_gap_bounds_the_error_of_random_problems(seed):
    rng = np.random.default_rng(seed)
    X = draw_samples(rng.integers(3, 60), rng.integers(2, 45), seed)
    X *= 10 ** rng.uniform(-1, 1, X.shape[1])
    covariance, alpha = np.cov(X.T, bias=True), 10 ** rng.uniform(-2, 1)
    accurate, loose = pk.GraphicalLasso(alpha, tol=1e-9).fit(X), pk.GraphicalLasso(alpha, tol=0.1).fit(X)
    assert_optimal(accurate, covariance, 1e-5)
    loose_value, accurate_value = (compute_objective(m.precision_, covariance, alpha) for m in (loose, accurate))
    assert loose_value - accurate_value <= loose.dual_gap_ + 1e-10
    assert loose.costs_[-1][0] == pytest.approx(loose_value + 2 * X.shape[1] * np.log(2 * np.pi))


@pytest.mark.parametrize("options", [{}, {"assume_centered": True}, {"covariance": "precomputed"}])
def test_matches_scikit_learn(options):
    X = draw_samples(200, 8) + 0.2
    data = np.cov(X.T) if "covariance" in options else X
    data.flags.writeable = False
    expected = sklearn.covariance.GraphicalLasso(0.1, tol=1e-10, enet_tol=1e-12, **options).fit(data)
    model = pk.GraphicalLasso(0.1, tol=1e-10, **options).fit(data)
    assert_array_equal(model.precision_ == 0, expected.precision_ == 0)
    for name in ("precision_", "covariance_", "location_"):
        assert_allclose(getattr(model, name), getattr(expected, name), atol=1e-5)
    assert model.costs_[-1][0] == pytest.approx(expected.costs_[-1][0])
    assert model.score(X) == pytest.approx(expected.score(X))
    assert_allclose(model.mahalanobis(X), expected.mahalanobis(X), rtol=1e-5)


@pytest.mark.parametrize("name", ["GraphicalLasso", "GraphicalLassoCV"])
def test_estimator_follows_scikit_learn_conventions(name):
    estimator = getattr(pk, name)()
    assert estimator.get_params() == getattr(sklearn.covariance, name)().get_params()
    check_estimator(estimator if name == "GraphicalLasso" else estimator.set_params(alphas=[0.1], cv=2), on_skip=None)


@pytest.mark.parametrize("unit", [1e-8, 1e8])
def test_fit_is_invariant_to_units_and_offsets(unit):
    X = draw_samples(20, 25)
    expected, model = pk.GraphicalLasso(0.2).fit(X), pk.GraphicalLasso(0.2 * unit**2).fit((X + 1e4) * unit)
    assert_allclose(model.precision_ * unit**2, expected.precision_, atol=1e-7)
    assert model.dual_gap_ == pytest.approx(expected.dual_gap_, rel=1e-3)


HARD_INPUTS = {
    "tiny alpha": (lambda: draw_samples(10, 25), 1e-6),
    "duplicate columns": (lambda: np.tile(draw_samples(40, 8), 2), 1e-3),
    "uneven scales": (lambda: draw_samples(50, 13) * np.logspace(-6, 6, 13), 0.01),
    "raw measurements": (lambda: load_breast_cancer().data, 0.01),
    "two samples": (lambda: draw_samples(2, 10), 0.01),
    "many components": (lambda: np.hstack([draw_samples(400, 1 + i % 7, i) for i in range(50)]), 0.6),
}


@pytest.mark.parametrize("name", HARD_INPUTS)
def test_hard_input_is_solved(name):
    make_samples, alpha = HARD_INPUTS[name]
    X = make_samples()
    assert_optimal(pk.GraphicalLasso(alpha, tol=1e-8).fit(X), np.cov(X.T, bias=True), 1e-3)


@pytest.mark.parametrize("name", ["golub", "riboflavin"])
def test_gene_expression_is_solved(name, real_data):
    X = np.load(real_data / f"{name}.npz")["X"][:63, :200].astype(float)
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    assert_optimal(pk.GraphicalLasso(0.3, tol=1e-7).fit(X), np.corrcoef(X.T), 1e-5)


def test_constant_column_has_no_edges_and_changes_nothing_else():
    X = draw_samples(30, 5)
    model = pk.GraphicalLasso(0.05, tol=1e-10).fit(np.column_stack([X, np.full(30, 0.1)]))
    assert_allclose(model.precision_[:5, :5], pk.GraphicalLasso(0.05, tol=1e-10).fit(X).precision_, atol=1e-5)
    assert not model.precision_[5, :5].any() and model.covariance_[5, 5] == pytest.approx(1e-8 * X.var(axis=0).min())


def test_precision_is_diagonal_from_alpha_max_on():
    X = draw_samples(30, 5)
    alpha_max = np.abs(np.triu(np.cov(X.T, bias=True), 1)).max()
    for alpha in (alpha_max * (1 + 1e-12), np.inf):
        assert_allclose(pk.GraphicalLasso(alpha).fit(X).precision_, np.diag(1 / X.var(axis=0)))
    assert len(pk.GraphicalLasso(0.99 * alpha_max).fit(X).edges()["source"]) == 1


def test_indefinite_covariance_is_solved_if_alpha_allows():
    X = pd.DataFrame(draw_samples(25, 30))
    correlation = X.mask(np.random.default_rng(0).random(X.shape) < 0.3).corr().to_numpy()
    assert np.linalg.eigvalsh(correlation)[0] < -0.5
    assert_optimal(pk.GraphicalLasso(0.19, covariance="precomputed", tol=1e-8).fit(correlation), correlation, 1e-5)
    with pytest.raises(ValueError, match=r"alpha=0\.17 is too small"):  # A semidefinite program gives the limit 0.177.
        pk.GraphicalLasso(0.17, covariance="precomputed").fit(correlation)


@pytest.mark.parametrize("estimator", [pk.GraphicalLasso(max_iter=1), pk.GraphicalLassoCV(max_iter=1)])
def test_iteration_limit_warns_and_keeps_a_positive_definite_result(estimator):
    with pytest.warns(pk.ConvergenceWarning, match="raise max_iter"):
        model = sklearn.clone(estimator).fit(draw_samples(10, 20))
    assert np.linalg.eigvalsh(model.precision_).min() > 0


@pytest.mark.parametrize(
    ("estimator", "X", "message"),
    [
        (pk.GraphicalLasso(-1), np.eye(3), "alpha must be"),
        (pk.GraphicalLasso(0), draw_samples(4, 6), "alpha=0 is too small"),
        (pk.GraphicalLasso(covariance="exact"), np.eye(3), "covariance must be"),
        (pk.GraphicalLasso(covariance="precomputed"), np.ones((3, 2)), "must be square"),
        (pk.GraphicalLasso(covariance="precomputed"), [[1, 0.5], [0.2, 1]], "must be symmetric"),
        (pk.GraphicalLasso(covariance="precomputed"), [[1, 0], [0, -1]], "row 1 has the variance -1"),
        (
            pk.GraphicalLasso(covariance="precomputed"),
            pd.DataFrame(np.eye(2), ["b", "a"], ["a", "b"]),
            "different orders",
        ),
        (pk.GraphicalLasso(), pd.DataFrame({"a": [1, 2], "b": pd.Categorical([1, 2])}), "column 'b'"),
        (pk.GraphicalLasso(), 1e200 * np.eye(3), "overflows"),
        (pk.GraphicalLassoCV(alphas=[0.1, 0]), np.eye(6), "alphas must be"),
        (pk.GraphicalLassoCV(alphas=1), np.eye(6), "alphas must be"),
    ],
)
def test_invalid_input_is_rejected(estimator, X, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(X)


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_edges_name_the_columns(make_frame):
    a, b, c, d = np.random.default_rng(0).standard_normal((4, 2000))
    frame = make_frame({"a": a, "b": b + a, "c": c, "d": d - 3 * c})
    edges = pk.GraphicalLasso(0.1).fit(frame).edges()
    assert type(edges) is type(frame)
    assert [np.asarray(edges[name]).tolist() for name in ("source", "target")] == [["c", "a"], ["d", "b"]]
    assert_allclose(edges["partial_correlation"], [-0.92, 0.64], atol=0.03)


@pytest.mark.parametrize("method", ["score", "mahalanobis"])
def test_reordered_integer_labels_are_rejected(method):
    frame = pd.DataFrame(draw_samples(20, 3))
    with pytest.raises(ValueError, match="feature names should match"):
        getattr(pk.GraphicalLasso().fit(frame), method)(frame[[2, 1, 0]])


def test_cross_validation_matches_scikit_learn():
    X, options = draw_samples(80, 9, seed=3), {"tol": 1e-8, "n_refinements": 3, "cv": 3}
    expected = sklearn.covariance.GraphicalLassoCV(enet_tol=1e-10, max_iter=1000, **options).fit(X)
    model = pk.GraphicalLassoCV(**options).fit(X)
    assert model.alpha_ == pytest.approx(expected.alpha_) and model.cv_results_.keys() == expected.cv_results_.keys()
    for name, values in expected.cv_results_.items():
        assert_allclose(model.cv_results_[name], values, atol=1e-4)
    assert_allclose(model.precision_, expected.precision_, atol=1e-4)


def test_warm_started_scores_match_separate_fits_as_components_merge():
    X, train, test = draw_samples(60, 20), np.arange(40), np.arange(40, 60)
    alphas = np.geomspace(3, 0.05, 12)
    model = pk.GraphicalLassoCV(alphas=alphas, cv=[(train, test)], tol=1e-10).fit(X)
    precisions = [pk.GraphicalLasso(alpha, tol=1e-10).fit(X[train]).precision_ for alpha in alphas]
    expected = [sklearn.covariance.log_likelihood(np.cov(X[test].T, bias=True), P) for P in precisions]
    assert_allclose(model.cv_results_["split0_test_score"][:-1], expected, atol=1e-4)


def test_cross_validation_is_invariant_to_units_and_threads():
    X = np.column_stack([draw_samples(15, 20), np.arange(15) == 0])  # The last column is constant in one fold.
    expected, model = pk.GraphicalLassoCV().fit(X), pk.GraphicalLassoCV(n_jobs=2).fit(1e-6 * X)
    assert model.alpha_ == pytest.approx(1e-12 * expected.alpha_)
    scores = expected.cv_results_["mean_test_score"]
    assert np.isfinite(scores[:-1]).all() and scores[-1] == -np.inf


@pytest.mark.parametrize("is_routing_enabled", [False, True])
def test_groups_reach_the_splitter(is_routing_enabled):
    X, groups = draw_samples(30, 4), np.arange(30) % 3
    expected = pk.GraphicalLassoCV(cv=list(GroupKFold(3).split(X, groups=groups))).fit(X)
    with sklearn.config_context(enable_metadata_routing=is_routing_enabled):
        assert pk.GraphicalLassoCV(cv=GroupKFold(3)).fit(X, groups=groups).alpha_ == expected.alpha_


def test_groups_alone_give_grouped_folds():
    X, groups = draw_samples(40, 4), np.arange(40) % 8
    expected = pk.GraphicalLassoCV(alphas=[0.1, 0.3], cv=GroupKFold(5)).fit(X, groups=groups)
    model = pk.GraphicalLassoCV(alphas=[0.1, 0.3]).fit(X, groups=groups)
    assert_array_equal(model.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"])


def test_missing_values_are_rejected():
    X = draw_samples(40, 3)
    with pytest.raises(ValueError, match="masked entries"):
        pk.GraphicalLasso().fit(np.ma.masked_greater(X, 1))
    X[5, 1] = np.nan
    with pytest.raises(ValueError, match="column 'b' of X contains NaN"):
        pk.GraphicalLasso().fit(pd.DataFrame(X, columns=list("abc")))


def test_covariance_is_the_inverse_after_each_fit():
    X, model = np.random.default_rng(0).standard_normal((40, 70)), pk.GraphicalLasso()
    for alpha in (5.0, 0.45, 0.2):  # No edges, several components, and one component.
        model.set_params(alpha=alpha).fit(X)
        precision = model.precision_.copy()
        np.fill_diagonal(model.precision_, 0.0)  # As for a plot, before the first access to `covariance_`.
        for fitted in (copy.copy(model), pickle.loads(pickle.dumps(model)), model):
            assert_allclose(fitted.covariance_ @ precision, np.eye(70), atol=1e-12)
