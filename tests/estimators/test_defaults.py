"""The alphas, grids, fold weights and Huber delta that proxkit chooses do not depend on the units of the data."""

import functools

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn import datasets, linear_model, metrics
from sklearn.base import clone, is_classifier
from sklearn.model_selection import GroupKFold, KFold, RepeatedKFold, cross_val_predict, cross_val_score
from sklearn.preprocessing import scale

import proxkit as pk

DIABETES = datasets.load_diabetes(return_X_y=True)
L1_RATIOS = [0, 1e-4, 0.1, 0.5, 1]
UNITS = [(1e-8, 1e8), (1e8, 1e-8), (1e-8, 1e-8), (1e8, 1e8), (np.geomspace(1e-4, 1e4, 6), 1e3)]


def load_california(directory):
    table = pd.read_csv(directory / "california_housing.csv").dropna()
    y, regions = table.pop("median_house_value").to_numpy(), table.pop("ocean_proximity")
    return table, y, regions


def create_sample(model):
    """Four of six features are relevant, among them the first and the last."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((300, 6))
    y = X @ [1, 0, -1, 1, 0, 1] + 0.4 * rng.standard_normal(300)
    if is_classifier(model):
        return X, y > 0
    return X, rng.poisson(20 * np.exp(y / 4)) if model.__sklearn_tags__().target_tags.positive_only else y


@functools.cache
def compute_unscaled_score(model):
    X, y = create_sample(model)
    return clone(model).fit(X, y).score(X, y)


def assert_score_is_unit_invariant(model, x_unit, y_unit):
    X, y = create_sample(model)
    rescaled = X * x_unit, y if is_classifier(model) else y * y_unit
    expected, actual = compute_unscaled_score(model), clone(model).fit(*rescaled).score(*rescaled)
    assert expected > 0.7
    assert actual == pytest.approx(expected, abs=0.02)


DEFAULT_ALPHA_MODELS = [
    *(
        model_type(l1_ratio=l1_ratio, **options)
        for l1_ratio in L1_RATIOS
        for model_type in (pk.LogisticLasso, pk.PoissonLasso, pk.HuberLasso)
        for options in ({}, {"standardize": False})
    ),
    *(
        model_type(l1_ratio=l1_ratio, n_passes=3)
        for l1_ratio in (0, 0.5, 1)
        for model_type in (pk.OnlineRegressor, pk.OnlineClassifier)
    ),
    pk.HuberLasso(groups=2, l1_ratio=0.5),
    pk.GroupLasso(2, l1_ratio=0.5),
    pk.SparseGLM(),
    pk.SparseGLM("squared", pk.SquaredL2()),
    pk.SparseGLM("hinge", pk.SquaredL2()),
    pk.SparseGLM("squared", pk.SortedL1(np.linspace(2, 1, 6)) + pk.SquaredL2(), standardize=True),
]


@pytest.mark.parametrize("model", DEFAULT_ALPHA_MODELS, ids=repr)
def test_default_alpha_predicts_equally_well_in_any_units(model):
    for x_unit, y_unit in UNITS:
        assert_score_is_unit_invariant(model, x_unit, y_unit)


UNCERTIFIED = pytest.mark.xfail(raises=pk.ConvergenceWarning, reason="the ridge terms of the features span 16 decades")


@pytest.mark.parametrize("units", [*UNITS[:4], pytest.param(UNITS[4], marks=UNCERTIFIED)])
def test_default_alpha_of_a_quantile_elastic_net_in_any_units(units):
    assert_score_is_unit_invariant(pk.SparseGLM(pk.Pinball(0.7), pk.L1() + pk.SquaredL2()), *units)


CV_MODELS = [
    *(pk.ElasticNetCV(l1_ratio=l1_ratio, cv=3) for l1_ratio in L1_RATIOS),
    *(pk.LogisticLassoCV(l1_ratio=l1_ratio, cv=3) for l1_ratio in (0, 0.5)),
    *(pk.PathCV(model_type(l1_ratio=0.5), 3) for model_type in (pk.PoissonLasso, pk.HuberLasso)),
    pk.PathCV(pk.GroupLasso(2, standardize=False), 3),
    pk.ElasticNetCV(alphas=20, standardize=True),
]


@pytest.mark.parametrize("model", CV_MODELS, ids=repr)
def test_cross_validation_predicts_equally_well_in_any_units(model):
    for x_unit, y_unit in UNITS:
        assert_score_is_unit_invariant(model, x_unit, y_unit)


@pytest.mark.parametrize("l1_ratio", L1_RATIOS)
@pytest.mark.parametrize(("x_unit", "y_unit"), UNITS[:4])
def test_default_path_spans_the_empty_and_the_full_model(l1_ratio, x_unit, y_unit):
    X, y = create_sample(pk.Lasso())
    path = pk.fit_path(pk.ElasticNet(l1_ratio=l1_ratio), X * x_unit, y * y_unit, alphas=10)
    coefs, expected = path.coefs.toarray() * x_unit / y_unit, linear_model.LinearRegression().fit(X, y).coef_
    assert np.abs(coefs[0]).max() < 0.01
    assert_allclose(coefs[-1], expected, atol=0.03)


@pytest.mark.parametrize("model", [pk.LogisticLasso(), pk.PoissonLasso(), pk.HuberLasso(), pk.GroupLasso(2)], ids=repr)
@pytest.mark.parametrize("standardize", [True, False])
def test_default_alpha_of_an_l1_penalty_is_a_hundredth_of_alpha_max(model, standardize):
    assert model.standardize
    model, (X, y) = clone(model).set_params(standardize=standardize), create_sample(model)
    assert model.fit(X, y).alpha_ == pytest.approx(0.01 * pk.fit_path(model, X, y, alphas=1).alphas[0])


@pytest.mark.parametrize("model", [pk.HuberLasso(), pk.SparseGLM(), pk.OnlineRegressor()], ids=repr)
def test_default_fit_on_raw_california_housing(real_data, model):
    X, y, _ = load_california(real_data)
    assert clone(model).fit(X, y).score(X, y) > 0.55


@pytest.mark.parametrize(("l1_ratio", "y_unit"), [(0.1, 1), (0.5, 10)])
def test_elastic_net_cv_matches_ridge_on_a_target_in_large_units(real_data, l1_ratio, y_unit):
    X, y, _ = load_california(real_data)
    X, y = scale(X), y * y_unit
    expected = linear_model.RidgeCV().fit(X, y).score(X, y)
    assert pk.ElasticNetCV(l1_ratio=l1_ratio).fit(X, y).score(X, y) == pytest.approx(expected, abs=0.01)


def test_every_l1_ratio_candidate_reaches_its_minimum(real_data):
    (X, y, _), folds = load_california(real_data), KFold(5, shuffle=True, random_state=0)
    expected = -cross_val_score(linear_model.RidgeCV(), scale(X), y, cv=folds, scoring="neg_mean_squared_error").mean()
    model = pk.ElasticNetCV(l1_ratio=[0, 0.5, 1], cv=folds).fit(scale(X), y)
    assert_allclose(model.cv_mean_.min(axis=1), expected, rtol=0.01)


def test_default_ridge_classifier_matches_scikit_learn():
    X, y = datasets.load_breast_cancer(return_X_y=True)
    expected = linear_model.LogisticRegression().fit(scale(X), y).score(scale(X), y)
    assert pk.LogisticLasso(l1_ratio=0).fit(X, y).score(X, y) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("model", [pk.LassoCV(), pk.ElasticNetCV(l1_ratio=0)], ids=repr)
@pytest.mark.parametrize("large_columns", [[0, 1], [12, 13]], ids=["relevant", "irrelevant"])
def test_default_grid_extends_past_features_in_large_units(model, large_columns):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((1000, 14))
    y = X[:, :12].sum(axis=1) + 0.3 * rng.standard_normal(1000)
    X[:, large_columns] *= 3e4
    assert clone(model).fit(X, y).score(X, y) > 0.99


@pytest.mark.parametrize("seed", [1, 2])
def test_default_grid_extends_past_a_local_minimum(seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((150, 1500))
    X[:, 1:] = 0.85 * X[:, 1:] + 0.5 * X[:, :-1]
    counts = rng.poisson(np.exp(4.5 * X[:, 10] + 3 * X[:, 11] - 2 * X[:, 40]))
    assert_allclose(pk.PathCV(pk.PoissonLasso()).fit(X, counts).coef_[[10, 11, 40]], [4.5, 3, -2], atol=0.5)


@pytest.mark.parametrize("shape", [(100, 1000), (300, 100), (1000, 30), (20_000, 100)])
def test_default_grid_is_not_extended_past_a_final_minimum(shape):
    rng = np.random.default_rng(0)
    X = rng.standard_normal(shape)
    y = X[:, :10].sum(axis=1) + 2 * rng.standard_normal(len(X))
    assert len(pk.LassoCV().fit(X, y).alphas_) == 100


@pytest.mark.parametrize("to_storage", [np.array, sp.csr_array])
def test_rare_indicators_do_not_count_as_small_units(to_storage):
    rng = np.random.default_rng(0)
    X = 1.0 * (rng.random((4000, 60)) < np.geomspace(0.5, 5e-4, 60))
    y = X[:, :5].sum(axis=1) + 10 * X[:, 55] + rng.standard_normal(4000)
    alpha_max = pk.fit_path(pk.Lasso(), X, y, alphas=1).alphas[0]
    assert pk.SparseGLM().fit(to_storage(X), y).alpha_ == pytest.approx(0.01 * alpha_max)
    assert len(pk.ElasticNetCV().fit(to_storage(X), y - 10 * X[:, 55]).alphas_) == 100


def test_folds_are_weighted_by_their_row_count(real_data):
    X, y, regions = load_california(real_data)  # The smallest region has 5 rows, and the largest 9034.
    baseline = linear_model.Lasso(300, tol=1e-8, max_iter=100_000, precompute=True)
    predictions = cross_val_predict(baseline, scale(X), y, groups=regions, cv=GroupKFold(5))
    model = pk.LassoCV(alphas=[300], cv=GroupKFold(5)).fit(scale(X), y, groups=regions)
    assert model.cv_mean_[0] == pytest.approx(metrics.mean_squared_error(y, predictions), rel=1e-4)


@pytest.mark.parametrize(("scoring", "sign"), [(None, 1), ("neg_mean_squared_error", -1)])
def test_mean_and_standard_error_use_the_weight_of_each_fold(scoring, sign):
    X, y = DIABETES
    groups, weights = np.digitize(np.arange(len(y)), [3, 40, 200]), 1.0 + np.arange(len(y)) % 3
    model = pk.LassoCV(alphas=[0.5], cv=GroupKFold(4), scoring=scoring).fit(X, y, weights, groups)
    fold_weights = [weights[test].sum() for _, test in GroupKFold(4).split(X, y, groups)]
    mean = np.average(model.mse_path_, weights=fold_weights)
    assert_allclose(model.cv_mean_, sign * mean)
    assert_allclose(model.cv_se_**2, np.average((model.mse_path_ - mean) ** 2, weights=fold_weights) / 3)


def test_repeating_folds_does_not_shrink_the_standard_error():
    folds = list(KFold(5).split(DIABETES[0]))
    single, repeated = (pk.LassoCV(cv=folds * count, alphas=3).fit(*DIABETES).cv_se_ for count in (1, 4))
    assert_allclose(repeated, single)
    splitters = [RepeatedKFold(n_repeats=count, random_state=0) for count in (1, 25)]
    single, repeated = (pk.LassoCV(cv=splitter, alphas=1).fit(*DIABETES).cv_se_[0] for splitter in splitters)
    assert repeated > single / 2


def create_contaminated_sample(outlier_size=40.0, outlier_count=20):
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 100, (200, 1))
    y = 2 * X[:, 0] + rng.standard_normal(200)
    y[:outlier_count] += outlier_size
    return X, y


@pytest.mark.parametrize(
    "model", [pk.HuberLasso(0), pk.SparseGLM("huber", alpha=0), pk.OnlineRegressor("huber", alpha=0, n_passes=20)]
)
@pytest.mark.parametrize("outlier_size", [40, 1e5])
def test_default_delta_resists_outliers_under_a_strong_signal(model, outlier_size):
    X, y = create_contaminated_sample(outlier_size)
    expected = sm.RLM(y, sm.add_constant(X)).fit().params[0]
    assert clone(model).fit(X, y).intercept_ == pytest.approx(expected, abs=0.5)


@pytest.mark.parametrize("shape", [(2000, 5), (200, 40), (200, 1000)])
def test_default_delta_is_near_the_noise_level(shape):
    rng = np.random.default_rng(0)
    X = rng.standard_normal(shape)
    y = 30 * X[:, :4].sum(axis=1) + rng.standard_normal(len(X))
    assert 1.1 < pk.HuberLasso().fit(X, y).delta_ < 2.2  # 1.35 is efficient under normal noise.


def test_default_delta_on_data_that_fit_exactly():
    X, _ = create_contaminated_sample()
    assert_allclose(pk.HuberLasso(0.1).fit(X, 2 * X[:, 0]).coef_, 2, rtol=0.01)
    assert_allclose(pk.HuberLasso().fit(X, 2 * X[:, 0] + 40 * (np.arange(200) < 20)).coef_, 2, rtol=1e-4)


def test_default_delta_is_equivariant():
    X, y = create_contaminated_sample()
    expected, counts = pk.HuberLasso().fit(X, y).delta_, np.arange(200) % 3
    for unit in (1e-8, 1e8):
        assert pk.HuberLasso().fit(sp.csr_array(X / unit), (y + 1e6) * unit).delta_ == pytest.approx(expected * unit)
    repeated = pk.HuberLasso().fit(X.repeat(counts, axis=0), y.repeat(counts))
    assert pk.HuberLasso().fit(X, y, counts).delta_ == pytest.approx(repeated.delta_)


def test_default_delta_ignores_rounding_error_in_tied_targets():
    rng = np.random.default_rng(4)
    X = rng.uniform(5, 40, (60, 2))
    y = np.where(X[:, 0] > 30, X[:, 0], np.where(rng.random(60) < 0.5, 0.1 + 0.2, 0.3))
    model = pk.HuberLasso().fit(X, y)
    assert_allclose(model.coef_, pk.HuberLasso().fit(X, y.round(12)).coef_)
    assert model.score(X, y) > 0.5


@pytest.mark.parametrize(
    "model", [pk.HuberLasso(l1_ratio=0.5), pk.SparseGLM(), pk.ElasticNetCV(l1_ratio=0, alphas=5, cv=KFold(3))], ids=repr
)
def test_partitioned_data_have_the_same_defaults(model):
    X, y = create_sample(model)
    X, y = X[:290] * np.geomspace(0.01, 100, 6), y[:290] * 1e4
    expected = clone(model).fit(X, y)
    actual = pk.fit_sites(model, [(X[:130], y[:130]), (X[130:], y[130:])], min_count=0)
    for name in {"alpha_", "delta_", "cv_mean_", "cv_se_"} & vars(expected).keys():
        assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-4, err_msg=name)


@pytest.mark.parametrize("seed", [None, 2, 4, 9, 11])
def test_relaxed_cross_validation_keeps_the_penalty_on_separable_classes(seed):
    X, y = datasets.load_iris(return_X_y=True)
    model = pk.LogisticLassoCV(relax=True, alphas=20, random_state=seed).fit(X, y)
    assert model.score(X, y) > 0.95
    assert not model.estimator_.relax and "unpenalized" not in model.summary()
    assert_allclose(model.coef_, clone(model.estimator_).fit(X, y).coef_, atol=1e-2)


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [(pk.MonotoneCone(), [1, 2, 3]), (pk.Box(0, 2.5), [1, 2, 2.5]), (pk.Affine([[0, 0, 1.0]], [3.0]), [1, 2, 3])],
)
@pytest.mark.parametrize("penalty", [0, pk.L1(1e-4), pk.LinfNorm(1e-4)], ids=repr)
@pytest.mark.parametrize("options", [{"standardize": True}, {"penalty_factor": [9, 1, 0]}], ids=repr)
def test_constraints_apply_to_the_returned_coefficients(constraint, expected, penalty, options):
    levels = np.random.default_rng(0).choice(4, 1000, p=[0.3, 0.55, 0.13, 0.02])
    model = pk.SparseGLM("squared", constraint + penalty, alpha=1, **options).fit(np.eye(4)[levels, 1:], levels)
    assert_allclose(model.coef_, expected, atol=0.05)
    assert_allclose(constraint.prox(model.coef_), model.coef_, atol=1e-5)


@pytest.mark.parametrize(
    ("model", "tolerance"),
    [
        (pk.QuantileRegressor(0.95), 0.01),
        (pk.QuantileRegressor([0.95]), 0.01),
        (pk.SparseGLM(2 * pk.Pinball(0.95), alpha=0), 0.01),
        (pk.OnlineRegressor("quantile", quantile=0.95, alpha=0, n_passes=20), 0.02),
    ],
)
def test_score_of_a_quantile_model_is_the_pinball_d2(real_data, model, tolerance):
    table = pd.read_csv(real_data / "engel.csv")
    X, y = table[["income"]], table.foodexp
    expected = sm.QuantReg(y, sm.add_constant(X)).fit(0.95).prsquared
    assert clone(model).fit(X, y).score(X, y) == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("model", [pk.Lasso(0.01, standardize=True), pk.OnlineRegressor(), pk.LassoCV()], ids=repr)
def test_summary_ranks_features_by_standardized_coefficient(model):
    X = pd.DataFrame(np.random.default_rng(0).standard_normal((500, 40))).add_prefix("x")
    y = X.sum(axis=1) + 3 * X.x7
    lines = clone(model).fit(X.assign(x7=1e4 * X.x7), y).summary().splitlines()
    assert next(line.split()[0] for line in lines if line.startswith("x")) == "x7"
