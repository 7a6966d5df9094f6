"""Labels, mappings, categorical dtypes and offsets are used or rejected, never reinterpreted."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.datasets import load_iris
from sklearn.metrics import mean_poisson_deviance
from sklearn.model_selection import GroupKFold

import proxkit as pk

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.standard_normal((80, 4)), columns=list("dbca"))
COUNTS = pd.Series(RNG.poisson(np.exp(X @ [0.6, -0.5, 0.5, 0.4] + 1)))
MODELS = [
    pk.Lasso(0.1), pk.LassoCV(alphas=3), pk.GroupLasso(2), pk.LogisticLasso(), pk.PoissonLasso(), pk.HuberLasso(),
    pk.QuantileRegressor(alpha=0.05), pk.LinearSVC(), pk.SparseGLM(), pk.OnlineRegressor(), pk.OnlineClassifier(),
]  # fmt: skip
each_model = pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)


def get_target(model):
    return COUNTS > 2 if is_classifier(model) else COUNTS


def fit_coefficients(model, features=X, **parameters):
    return clone(model).set_params(**parameters).fit(features, get_target(model)).coef_


@each_model
def test_per_feature_options_are_aligned_by_column_name(model):
    factor, upper = pd.Series([0, 1, 30, 1], X.columns), pd.Series([0.1, np.inf, np.inf, 0.05], X.columns)
    expected = fit_coefficients(model, penalty_factor=factor.to_numpy(), bounds=(None, upper.to_numpy()))
    for options in (
        {"penalty_factor": factor.sort_index(), "bounds": (None, upper.sort_index())},
        {"penalty_factor": {"c": 30, "d": 0}, "bounds": ({}, {"a": 0.05, "d": 0.1})},
        {"penalty_factor": factor.reset_index(drop=True), "bounds": (None, upper.reset_index(drop=True))},
    ):
        assert_array_equal(fit_coefficients(model, **options), expected)


def test_integer_column_labels_are_not_positions():
    features, expected = X.set_axis([3, 2, 1, 0], axis=1), fit_coefficients(MODELS[0], penalty_factor=[9, 1, 1, 0])
    assert_array_equal(fit_coefficients(MODELS[0], features, penalty_factor=pd.Series([0, 1, 1, 9])), expected)
    assert_allclose(fit_coefficients(MODELS[0], X.to_numpy(), penalty_factor={0: 9, 3: 0}), expected)


@pytest.mark.parametrize(
    ("parameters", "features", "message"),
    [
        ({"penalty_factor": {"e": 0}}, X, "penalty_factor has the labels .'e'."),
        ({"penalty_factor": pd.Series(1.0, list("abc"))}, X, "penalty_factor has no entry for the columns .'d'."),
        ({"penalty_factor": pd.Series(1.0, list("abcc"))}, X, "penalty_factor has the duplicate labels"),
        ({"penalty_factor": pd.Series(1.0, list("abcd"))}, X.to_numpy(), "X has no column names"),
        ({"penalty_factor": pd.Series(1.0, [3, 0, 1, 2])}, X.to_numpy(), "unsorted integer index"),
        ({"bounds": {0: 1, 1: 2}}, X, "bounds must be a pair"),
        ({"bounds": ({"e": 0}, None)}, X, "bounds has the labels"),
        ({"groups": {"a": 0, "b": 0}}, X, "groups has no entry"),
        ({"groups": {"u": ["a", "b"], "v": ["c", "d"]}}, X, "groups has the labels"),
        ({"groups": set("uvwx")}, X, "groups must have one label per feature"),
        ({"groups": list("aabb"), "penalty_factor": {"a": 0}}, X, "both columns and groups"),
        ({"groups": pd.Categorical(list("uuvv"), list("vu")), "penalty_factor": [1, 2]}, X, "its categories"),
        ({"class_weight": pd.Series([1, 2], [True, False])}, X, "class_weight must be"),
    ],
)
def test_options_with_unmatched_labels_are_rejected(parameters, features, message):
    with pytest.raises(ValueError, match=message):
        fit_coefficients(pk.LogisticLasso(), features, **parameters)


@pytest.mark.parametrize("model", [pk.GroupLasso(), pk.LogisticLasso()], ids=repr)
def test_groups_and_their_factors_are_aligned_by_label(model):
    groups = pd.Series(list("uvvu"), X.columns)
    expected = fit_coefficients(model, groups=list(groups), penalty_factor=[1, 20])
    for labeled_groups in (groups.sort_index(), groups.sort_index().to_dict()):
        for factor in ({"v": 20}, pd.Series([20, 1], list("vu")), {"b": 20, "c": 20}):
            assert_array_equal(fit_coefficients(model, groups=labeled_groups, penalty_factor=factor), expected)


def test_birth_weight_groups_as_a_mapping(real_data):
    table, groups = (pd.read_csv(real_data / f"{name}.csv") for name in ("birthwt", "birthwt_groups"))
    model = pk.GroupLasso(dict(zip(groups.column, groups.group, strict=True)), alpha=0.05)
    is_selected = pd.Series(model.fit(table[groups.column], table.bwt).coef_ != 0)
    assert set(is_selected.groupby(groups.group).mean()) == {0, 1}


@each_model
@pytest.mark.parametrize("argument", ["y", "sample_weight"])
def test_rows_in_a_different_label_order_are_rejected(model, argument):
    arguments = {"X": X, "y": get_target(model), "sample_weight": COUNTS + 1}
    model = clone(model).fit(**arguments)
    for method in (clone(model).fit, model.score):
        with pytest.raises(ValueError, match=f"{argument} has the index labels of X in a different order"):
            method(**arguments | {argument: arguments[argument][::-1]})
    relabeled = arguments | {argument: arguments[argument].set_axis(X.index + 1)}
    assert_array_equal(clone(model).fit(**relabeled).coef_, model.coef_)


def test_offset_and_groups_in_a_different_label_order_are_rejected():
    values, model = (COUNTS % 3)[::-1], pk.PoissonLasso().fit(X, COUNTS)
    for call in (
        lambda: pk.PoissonLasso().fit(X, COUNTS, offset=values),
        lambda: pk.fit_path(model, X, COUNTS, offset=values),
        lambda: model.predict(X, values),
        lambda: model.score(X, COUNTS, offset=values),
        lambda: pk.LassoCV(cv=GroupKFold(3)).fit(X, COUNTS, groups=values),
    ):
        with pytest.raises(ValueError, match="in a different order"):
            call()


def test_score_rejects_reordered_target_columns():
    targets = pd.DataFrame({"u": COUNTS, "v": -COUNTS})
    with pytest.raises(ValueError, match="y has the columns"):
        pk.MultiTaskLasso().fit(X, targets).score(X, targets[["v", "u"]])


HOURS = np.arange(80) % 24
NON_NUMERIC_TABLES = {
    "pandas category": X.assign(c=pd.Categorical(HOURS)),
    "pandas text": X.assign(c=pd.array(HOURS.astype(str), "string")),
    "polars category": pl.from_pandas(X).with_columns(c=pl.Series(HOURS.astype(str), dtype=pl.Categorical)),
    "polars date": pl.from_pandas(X).with_columns(c=pl.Series(HOURS).cast(pl.Date)),
    "arrow dictionary": pa.Table.from_pandas(X.assign(c=pd.Categorical(HOURS))),
}


@each_model
@pytest.mark.parametrize("kind", NON_NUMERIC_TABLES)
def test_column_that_was_numeric_in_fit_is_rejected_by_name(model, kind):
    table, y = NON_NUMERIC_TABLES[kind], get_target(model)
    with pytest.raises(ValueError, match="column 'c' of X"):
        clone(model).fit(X, y).predict(table)


@pytest.mark.parametrize("argument", ["y", "sample_weight", "offset"])
def test_categorical_quantity_is_rejected(argument):
    arguments = {"X": X, "y": COUNTS, argument: COUNTS.astype("category")}
    for method in (pk.PoissonLasso().fit, pk.PoissonLasso().fit(X, COUNTS).score):
        with pytest.raises(ValueError, match=f"{argument} has a categorical dtype"):
            method(**arguments)


@pytest.mark.parametrize("model", [pk.PoissonLasso(), pk.SparseGLM("poisson"), pk.PathCV(pk.PoissonLasso(), alphas=3)])
def test_score_requires_an_offset_after_a_fit_with_one(model):
    model = clone(model).fit(X, COUNTS, offset=X.d / 2)
    with pytest.raises(ValueError, match="score needs the offset"):
        model.score(X, COUNTS)
    assert model.score(X, COUNTS, offset=X.d / 2) > model.score(X, COUNTS, offset=0)
    assert model.fit(X, COUNTS).score(X, COUNTS) > 0.5


def test_path_plot_names_the_outputs():
    iris = load_iris(as_frame=True)
    for model, y, expected in (
        (pk.LogisticLasso(), iris.target_names[iris.target], "(virginica)"),
        (pk.QuantileRegressor([0.1, 0.9]), iris.target, "(quantile 0.9)"),
        (pk.Lasso(), pd.DataFrame({"kind": iris.target, "parity": iris.target % 2}), "(parity)"),
    ):
        ax = pk.fit_path(model, iris.data, y, alphas=3).plot()
        assert any(label.endswith(expected) for label in ax.get_legend_handles_labels()[1])
        plt.close(ax.figure)


@pytest.mark.parametrize("model", [*MODELS, pk.PathCV(pk.Lasso(), alphas=3)], ids=lambda model: type(model).__name__)
@pytest.mark.parametrize("labels", [[0, 1, 2, 3], [2021, 2020, 2023, 2022]])
def test_reordered_integer_columns_are_rejected_after_fit(model, labels):
    frame = X.set_axis(labels, axis=1)
    fitted = clone(model).fit(frame, get_target(model))
    assert_allclose(fitted.predict(frame) * 1.0, fitted.predict(frame.to_numpy()) * 1.0)
    with pytest.raises(ValueError, match="same order"):
        fitted.predict(frame[labels[::-1]])
    if hasattr(fitted, "partial_fit"):
        with pytest.raises(ValueError, match="same order"):
            fitted.partial_fit(frame[labels[::-1]], get_target(model))


@pytest.mark.parametrize("scoring", ["neg_mean_poisson_deviance", lambda model, X, y: model.score(X, y)])
def test_scorer_receives_the_offset_of_the_test_rows(scoring):
    train, test, offset = np.arange(50), np.arange(50, 80), X.d / 2
    search = pk.PathCV(pk.PoissonLasso(), [(train, test)], scoring=scoring, alphas=[0.1]).fit(X, COUNTS, offset=offset)
    model = pk.PoissonLasso(0.1).fit(X[:50], COUNTS[:50], offset=offset[:50])
    deviance = mean_poisson_deviance(COUNTS[50:], model.predict(X[50:], offset[50:]))
    expected = model.score(X[50:], COUNTS[50:], offset=offset[50:]) if callable(scoring) else -deviance
    assert_allclose(search.cv_mean_, expected, rtol=1e-4)


def test_stored_pandas_index_of_an_arrow_table_is_refused():
    frame = pd.DataFrame({"x": [1.0, 2.0, 4.0, 3.0]}, index=[7, 2, 5, 1])
    with pytest.raises(ValueError, match="stored pandas index"):
        pk.Lasso(0.1).fit(pa.Table.from_pandas(frame), np.arange(4.0))
    assert pk.Lasso(0.1).fit(pa.Table.from_pandas(frame, preserve_index=False), np.arange(4.0)).n_features_in_ == 1
