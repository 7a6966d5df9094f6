"""Compatibility with scikit-learn: its estimator checks, meta-estimators, and the results of its own estimators."""

import inspect
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context, linear_model
from sklearn.datasets import load_diabetes
from sklearn.feature_selection import SelectFromModel
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import proxkit as pk

SHARED_NAMES = ["Lasso", "ElasticNet", "LassoCV", "ElasticNetCV"]
X, y = load_diabetes(return_X_y=True)
TIGHT_TOLERANCE = {"tol": 1e-13, "max_iter": 100_000}


OTHER_NAMES = [
    "GroupLasso", "MultiTaskLasso", "LogisticLasso", "LogisticLassoCV", "PoissonLasso", "HuberLasso", "SparseGLM",
    "QuantileRegressor", "LinearSVC", "TweedieLasso",
]  # fmt: skip
OTHER_ESTIMATORS = [pk.PathCV(pk.Lasso()), pk.PathCV(pk.LogisticLasso(), alphas=10), pk.SparseGLM("logistic")]


class Imputer(pk.MatrixCompletion):
    """Its `predict` takes labels, which the checks would call with a matrix."""

    predict = property()


OTHER_ESTIMATORS += [pk.StabilitySelection(n_pairs=2), pk.Lasso(0.01, penalty="mcp")]
OTHER_ESTIMATORS += [Imputer(), pk.RobustPCA()]


def get_expected_failures(estimator):
    names = [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")]
    reason = "with more features than rows and no penalty, the minimizer is not unique"
    return dict.fromkeys(names, reason) if isinstance(estimator, pk.QuantileRegressor) else {}


@pytest.mark.filterwarnings("ignore:No features were selected")  # The correct result of a selector on noise.
@parametrize_with_checks(
    [getattr(pk, name)() for name in SHARED_NAMES + OTHER_NAMES] + OTHER_ESTIMATORS,
    expected_failed_checks=get_expected_failures,
)
def test_check_estimator(estimator, check):
    check(estimator)


@pytest.mark.parametrize("name", SHARED_NAMES)
def test_every_scikit_learn_parameter_is_accepted(name):
    defaults = {key: value.default for key, value in inspect.signature(getattr(linear_model, name)).parameters.items()}
    assert getattr(pk, name)(**defaults).fit(X, y).coef_.shape == (10,)


@pytest.mark.parametrize(
    ("name", "options", "target"),
    [
        ("Lasso", {}, y),
        ("Lasso", {"alpha": 0.1, "positive": True, "fit_intercept": False}, y),
        ("Lasso", {"alpha": 0.1}, y[:, None]),
        ("ElasticNet", {"alpha": 0.01}, np.c_[y, y[::-1], -y]),
        ("Lasso", {"fit_intercept": False}, np.c_[y, -y]),
        ("LassoCV", {"cv": 4, "alphas": [0.1]}, y[:, None]),
        ("LassoCV", {"cv": 4, "eps": 1e-3}, y),
        ("LassoCV", {"cv": 3, "alphas": [0.01, 1, 0.1]}, y),
        ("ElasticNetCV", {"cv": 4, "alphas": 20, "eps": 1e-3, "l1_ratio": [0.1, 0.9, 1]}, y),
        ("ElasticNetCV", {"cv": 4, "alphas": [0.01, 0.001], "l1_ratio": [0.1, 0.9]}, y),
    ],
)
# The folds have about equal total weights, since scikit-learn does not weight them.
@pytest.mark.parametrize("weights", [None, np.resize(np.linspace(0.1, 2, 10), len(y))])
@pytest.mark.filterwarnings("ignore:A column-vector y")
def test_fitted_attributes_match(name, options, target, weights):
    expected = getattr(linear_model, name)(**options, **TIGHT_TOLERANCE).fit(X, target, weights)
    actual = getattr(pk, name)(**options).fit(X, target, weights)
    for attribute in (key for key in vars(expected) if key.endswith("_")):
        assert np.shape(getattr(actual, attribute)) == np.shape(getattr(expected, attribute)), attribute
        if attribute not in ("n_iter_", "dual_gap_"):
            assert_allclose(getattr(actual, attribute), getattr(expected, attribute), rtol=1e-6, err_msg=attribute)
    assert_allclose(
        pickle.loads(pickle.dumps(actual)).predict(X), expected.predict(X), rtol=1e-6, atol=1e-6, strict=True
    )


def test_path_method_and_sparse_coef_match():
    actual, expected = (
        library.ElasticNet.path(X, y, alphas=7, l1_ratio=0.8, **TIGHT_TOLERANCE) for library in (pk, linear_model)
    )
    assert_allclose(actual[0], expected[0])
    assert_allclose(actual[1], expected[1], atol=1e-7)
    assert_allclose(
        *(library.Lasso(**TIGHT_TOLERANCE).fit(X, y).sparse_coef_.toarray() for library in (pk, linear_model))
    )


def test_inside_a_pipeline_and_a_search():
    def compute_search_scores(lasso):
        pipeline = make_pipeline(StandardScaler(), SelectFromModel(lasso(2)), lasso())
        return GridSearchCV(pipeline, {"lasso__alpha": [0.1, 1, 10]}).fit(X, y).cv_results_["mean_test_score"]

    assert_allclose(compute_search_scores(pk.Lasso), compute_search_scores(linear_model.Lasso), atol=1e-4)


@pytest.mark.parametrize(
    "model",
    [
        pk.PathCV(pk.Lasso()),
        pk.PathCV(pk.GroupLasso(2), alphas=5),
        pk.QuantileRegressor(alpha=1e-3),
        pk.OnlineRegressor(),
    ],
    ids=repr,
)
def test_select_from_model_keeps_the_selected_features(model):
    selector = SelectFromModel(model).fit(X, y)
    assert_array_equal(selector.get_support(indices=True), selector.estimator_.selected_)


@pytest.mark.parametrize(("name", "options"), [("LassoCV", {}), ("ElasticNet", {"l1_ratio": 0.9})])
def test_path_method_fits_several_targets_jointly(name, options):
    targets = np.c_[y, y[::-1]]
    actual, expected = (
        getattr(library, name).path(X, targets, alphas=5, **options, **TIGHT_TOLERANCE)
        for library in (pk, linear_model)
    )
    assert_allclose(actual[0], expected[0])
    assert_allclose(actual[1], expected[1], atol=0.02)  # What a gap of 3e-9 allows at a curvature of 2e-5.


def test_groups_are_routed_only_to_a_splitter_that_uses_them():
    groups = np.arange(len(y)) % 7
    expected = pk.LassoCV(cv=GroupKFold(3), alphas=3).fit(X, y, groups=groups).cv_mean_
    with config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(FunctionTransformer(), pk.LassoCV(cv=GroupKFold(3), alphas=3))
        assert_allclose(pipeline.fit(X, y, groups=groups)[-1].cv_mean_, expected)
        scores = cross_val_score(pk.LassoCV(alphas=3), X, y, cv=GroupKFold(3), params={"groups": groups})
    assert_allclose(scores, cross_val_score(pk.LassoCV(alphas=3), X, y, cv=GroupKFold(3), groups=groups))


@pytest.mark.parametrize("scoring", ["neg_max_error", lambda model, X, y: -np.abs(model.predict(X) - y).max()])
def test_scorer_without_sample_weight_warns_and_scores_unweighted(scoring):
    weights, train, test = 1 + np.arange(len(y)) % 5, np.arange(300), np.arange(300, len(y))
    with pytest.warns(UserWarning, match="takes no sample_weight"):
        search = pk.PathCV(pk.Lasso(), [(train, test)], scoring=scoring, alphas=[0.1]).fit(X, y, weights)
    predictions = pk.Lasso(0.1).fit(X[train], y[train], weights[train]).predict(X[test])
    assert_allclose(search.cv_mean_, -np.abs(predictions - y[test]).max())


@pytest.mark.parametrize("interface", ["sparray", "spmatrix"])
def test_sparse_coef_follows_sparse_interface(interface):
    with config_context(sparse_interface=interface):
        assert type(pk.Lasso().fit(X, y).sparse_coef_) is type(linear_model.Lasso().fit(X, y).sparse_coef_)
