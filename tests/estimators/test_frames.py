"""Frames with factors and missing values, against matrices that pandas encodes and against CVXPY."""

import json
import pickle

import cvxpy as cp
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.model_selection import GroupKFold, KFold

import proxkit as pk
from proxkit.tabular.encoder import ColumnEncoding, Encoder
from proxkit.tabular.frames import read_variables


def make_table(row_count=120, seed=0):
    rng = np.random.default_rng(seed)
    size = rng.choice(["small", "medium", "large"], row_count)
    table = pd.DataFrame(
        {
            "age": rng.normal(50, 10, row_count),
            "town": rng.choice(["west", "east", "north", "south"], row_count, p=[0.4, 0.3, 0.2, 0.1]),
            "smoker": rng.random(row_count) < 0.3,
            "size": pd.Categorical(size, ["small", "unused", "medium", "large"]),
            "dose": rng.standard_normal(row_count),
        }
    )
    signal = (table.age - 50) / 20 + (table.town == "north") - 0.5 * table.smoker + 0.7 * (size == "large")
    y = rng.poisson(np.exp(signal + 0.5)) + 0.0
    table.loc[rng.random(row_count) < 0.1, "age"] = np.nan
    table.loc[rng.random(row_count) < 0.1, "town"] = None
    return table, y


def encode_with_pandas(table):
    town, size = table.town.fillna("~"), table["size"].cat.remove_unused_categories()
    blocks = [table.age.fillna(table.age.mean()), pd.get_dummies(town, drop_first=True), table.smoker]
    return pd.concat([*blocks, pd.get_dummies(size, drop_first=True), table.dose], axis=1).to_numpy(float)


def convert_to_polars(table):
    return pl.from_pandas(table).with_columns(
        pl.col("size").cast(pl.String).cast(pl.Enum(table["size"].cat.categories))
    )


TABLE, Y = make_table()
MODELS = [
    pk.Lasso(0.05), pk.ElasticNet(0.05, standardize=True), pk.LogisticLasso(), pk.PoissonLasso(), pk.HuberLasso(),
    pk.QuantileRegressor(alpha=0.01), pk.LinearSVC(), pk.SparseGLM(alpha=0.05), pk.OnlineRegressor(),
    pk.OnlineClassifier(),
]  # fmt: skip
CONVERTERS = {
    "polars": convert_to_polars,
    "arrow": pa.Table.from_pandas,
    "chunked arrow": lambda table: pa.concat_tables(map(pa.Table.from_pandas, (table[:50], table[50:]))),
    "objects": lambda table: table.astype(dict.fromkeys(["age", "town", "smoker"], object)),
    "nullable": pd.DataFrame.convert_dtypes,
    "arrow dtypes": lambda table: pa.Table.from_pandas(table).to_pandas(types_mapper=pd.ArrowDtype),
}


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_frame_equals_its_encoded_matrix(model):
    y, X, original = Y > 1 if is_classifier(model) else Y, encode_with_pandas(TABLE), TABLE.copy()
    fitted, expected = clone(model).fit(TABLE, y), clone(model).fit(X, y)
    assert_allclose(fitted.coef_, expected.coef_, atol=1e-6)
    assert_allclose(fitted.predict(TABLE) * 1.0, expected.predict(X) * 1.0, atol=1e-5)
    assert pickle.loads(pickle.dumps(fitted)).score(TABLE, y) == pytest.approx(expected.score(X, y), abs=1e-6)
    assert fitted.n_features_in_ == 5 and "town" in fitted.selected_ and TABLE.equals(original)


@pytest.mark.parametrize("name", CONVERTERS)
def test_frame_libraries_agree(name):
    frame, expected = CONVERTERS[name](TABLE), pk.Lasso(0.01).fit(TABLE, Y)
    model = pk.Lasso(0.01).fit(frame, Y)
    assert_array_equal(model.coef_, expected.coef_)
    assert_array_equal(model.selected_, expected.selected_)
    assert_array_equal(expected.predict(frame), model.predict(TABLE))
    table = model.coefficients()
    assert type(table) is type(frame)
    assert pl.DataFrame(table).equals(pl.DataFrame(expected.coefficients()))


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize("values", [[True, False, None], [1, 0, None]])
def test_missing_booleans_and_integers_are_imputed(create_frame, values):
    model, expected = pk.Lasso(1e-3), pk.Lasso(1e-3).fit(np.c_[[1, 0, 0.5] * 40, TABLE.dose], Y)
    assert_allclose(model.fit(create_frame({"a": values * 40, "b": TABLE.dose.to_numpy()}), Y).coef_, expected.coef_)


def test_unordered_polars_categories_are_sorted():
    frame = convert_to_polars(TABLE).with_columns(pl.col("town").cast(pl.Categorical))
    assert_array_equal(pk.Lasso(0.01).fit(frame, Y).coef_, pk.Lasso(0.01).fit(TABLE, Y).coef_)


@pytest.mark.parametrize("model", [pk.Lasso(0.02, standardize=True, tol=1e-12), pk.GroupLasso(alpha=0.05, tol=1e-12)])
def test_integer_weights_repeat_and_remove_rows(model):
    weights = np.where(TABLE.town == "east", 0, np.arange(len(Y)) % 3)
    rows = np.repeat(np.arange(len(Y)), weights)
    table = TABLE.assign(age=TABLE.age.where(weights > 0, 1e100))
    assert_allclose(
        clone(model).fit(table, Y, weights).coef_, clone(model).fit(TABLE.iloc[rows], Y[rows]).coef_, atol=1e-5
    )


@pytest.mark.filterwarnings("ignore:column 'town' of X has")
@pytest.mark.parametrize("scoring", [None, "neg_mean_squared_error"])
@pytest.mark.parametrize(
    "model",
    [pk.Lasso(standardize=True), pk.Lasso(fit_intercept=False), pk.GroupLasso(), pk.GroupLasso(standardize=False)],
    ids=repr,
)
def test_folds_equal_separate_fits_on_their_training_rows(model, scoring):
    model, alphas = clone(model).set_params(tol=1e-10), [0.2, 0.02]
    masks = [TABLE.town == "east", TABLE.town.isin(["south", "west"]), TABLE.town.isna(), TABLE.age > 55]
    folds = [(np.flatnonzero(~mask), np.flatnonzero(mask)) for mask in masks]
    search = pk.PathCV(model, folds, alphas=alphas, scoring=scoring).fit(TABLE, Y)
    expected = np.zeros((2, len(folds)))
    for (row, fold), _ in np.ndenumerate(expected):
        train, test = folds[fold]
        predicted = model.set_params(alpha=alphas[row]).fit(TABLE.iloc[train], Y[train]).predict(TABLE.iloc[test])
        expected[row, fold] = np.mean((predicted - Y[test]) ** 2)
    assert_allclose(search.mse_path_, expected, rtol=1e-4)
    assert_allclose(abs(search.cv_mean_), np.average(expected, 1, [len(test) for _, test in folds]), rtol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_factor_groups_penalize_the_standard_deviation_of_each_effect(seed):
    (table, y), alpha = make_table(seed=seed), 0.1 * (seed + 1)
    X, w, b = encode_with_pandas(table), cp.Variable(9), cp.Variable()
    centered, groups = (X - X.mean(axis=0)) / len(y) ** 0.5, np.split(np.arange(9), [1, 5, 6, 8])
    penalty = sum(len(group) ** 0.5 * cp.norm2(centered[:, group] @ w[group]) for group in groups)
    objective = cp.sum_squares(y - X @ w - b) / (2 * len(y)) + alpha * penalty
    optimum = cp.Problem(cp.Minimize(objective)).solve(solver=cp.CLARABEL)
    model = pk.GroupLasso("columns", alpha=alpha).fit(table, y)
    w.value, b.value = model.coef_, model.intercept_
    assert -1e-7 <= objective.value - optimum <= model.dual_gap_ + 1e-7 <= 2e-6 * optimum


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (pk.GroupLasso("columns", alpha=0.1, l1_ratio=0.5), np.c_[Y, -Y]),
        (pk.GroupLasso({"age": 0, "town": 1, "smoker": 2, "size": 1, "dose": 0}, alpha=0.1, standardize=False), Y),
        (pk.GroupLasso([[0, 1], [1, 3], [2, 4]], alpha=0.1), Y),
        (pk.GroupLasso(alpha=0.2, relax=True, penalty_factor={"size": 0}), Y),
        (pk.GroupLasso(alpha=0.2, penalty="adaptive"), Y),
        (pk.GroupLasso(alpha=0.2, penalty="mcp"), Y),
        (pk.PoissonLasso(0.05, groups="columns", l1_ratio=0.5), Y),
        (pk.PoissonLasso(0.05, groups="columns", l1_ratio=0.0), Y),
        (pk.LogisticLasso(0.02, groups="columns"), np.minimum(Y, 2)),
    ],
)
def test_grouped_fit_does_not_depend_on_the_reference_levels(model, y):
    reordered = TABLE.assign(
        town=pd.Categorical(TABLE.town, ["south", "west", "north", "east"]), size=TABLE["size"].astype(str)
    )
    model = clone(model).set_params(tol=1e-10)
    first, second = (model.fit(table, y)._predict_linear(table) for table in (TABLE, reordered))
    assert np.ptp(first) > 0.5
    assert_allclose(first, second, atol=1e-3)


def test_grouped_survival_curves_do_not_depend_on_the_reference_levels():
    y = {"time": np.random.default_rng(0).exponential(1 / (1 + Y)), "event": np.arange(len(Y)) % 4 > 0}
    model, reordered = pk.CoxLasso(0.02, groups="columns", tol=1e-10), TABLE.astype({"size": str})
    first, second = (model.fit(table, y).predict_survival(table, [0.2, 1.0]) for table in (TABLE, reordered))
    assert_allclose(first, second, atol=1e-4)
    assert model.intercept_ == 0 and model.coefficients().hazard_ratio.max() > 1.2


def test_grouped_path_starts_at_the_empty_model():
    path = pk.fit_path(pk.GroupLasso(), TABLE, Y, alphas=2, eps=0.99)
    assert path.coefs[[0]].nnz == 0 < path.coefs[[1]].nnz


@pytest.mark.parametrize(
    "model", [pk.Lasso(0.01), pk.GroupLasso(), pk.PoissonLasso(), pk.QuantileRegressor(alpha=0.01)], ids=repr
)
def test_infinite_penalty_factor_equals_dropping_the_column(model):
    model, identifiers = clone(model).set_params(tol=1e-10), [f"row {index}" for index in range(len(Y))]
    table, expected = TABLE.assign(stamp=1e9 * Y, key=identifiers), clone(model).fit(TABLE, Y)
    model.set_params(penalty_factor={"stamp": np.inf, "key": np.inf}).fit(table, Y)
    assert_allclose(model.predict(table), expected.predict(TABLE), atol=1e-3)
    assert not model.coef_[9:].any()
    X = encode_with_pandas(TABLE)
    model.set_params(penalty_factor=[1] * 8 + [np.inf]).fit(X, Y)
    assert_allclose(model.coef_, np.append(expected.fit(X[:, :8], Y).coef_, 0), atol=1e-3)


def test_options_by_column_apply_to_all_its_levels():
    X, factor, upper = encode_with_pandas(TABLE), [1, 0, 0, 0, 0, 1, 3, 3, 1], [9] * 6 + [0.1, 0.1, 9]
    expected = pk.Lasso(0.05, penalty_factor=factor, bounds=(None, upper)).fit(X, Y).coef_
    for options in (({"town": 0, "size": 3}, {"size": 0.1}), ([1, 0, 1, 3, 1], [9, 9, 9, 0.1, 9]), (factor, upper)):
        model = pk.Lasso(0.05, penalty_factor=options[0], bounds=(None, options[1]))
        assert_allclose(model.fit(TABLE, Y).coef_, expected, atol=1e-5)
    assert pk.GroupLasso(bounds=(None, {"size": 0.1})).fit(TABLE, Y).coef_[6:8].max() == 0.1


def test_new_values_get_the_mean_effect_with_a_warning():
    model = pk.Lasso(1e-3).fit(TABLE, Y)
    for column, value, pattern in (
        ("town", "moon", "'moon' in 120"),
        ("size", None, "a missing"),
        ("dose", np.nan, "a"),
    ):
        with pytest.warns(UserWarning, match=f"column '{column}' of X has {pattern}") as caught:
            assert model.predict(TABLE.assign(**{column: value})).mean() == pytest.approx(Y.mean())
        assert caught[0].filename == __file__
    numeric = pk.Lasso(1e-3).fit(TABLE[["smoker", "dose"]], Y)
    with pytest.warns(UserWarning, match="column 'dose'"):
        assert numeric.predict(TABLE[["smoker"]].assign(dose=np.nan)).mean() == pytest.approx(Y.mean())
    assert_allclose(model.predict(TABLE[3:4].astype({"size": str})), model.predict(TABLE)[3])


@pytest.mark.parametrize("values", [np.arange(120) % 3 * 5, np.arange(120) % 2 == 0])
def test_numeric_categories_are_levels(values):
    table = TABLE.assign(dose=pd.Categorical(values))
    model = pk.Lasso(1e-3).fit(table, Y)
    assert model.coefficients().query("feature == 'dose'").level.tolist() == list(map(str, np.unique(values)))
    for other in (values, values * 1.0):
        assert_array_equal(model.predict(TABLE.assign(dose=other)), model.predict(table))


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pd.date_range("2020-01-01", periods=120), "has the dtype"),
        (pd.to_timedelta(np.arange(120), "s"), "has the dtype"),
        (pd.date_range("2020-01-01", periods=120).date, "has (date values|the dtype Date)"),
        ([[1, 2]] * 120, "has (mixed values|the dtype List)"),
        (np.append(np.ones(119), np.inf), "contains infinity"),
        (np.arange(120).astype(str), "has 120 different texts"),
    ],
)
@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_unusable_column_is_rejected_by_name(column, message, convert):
    with pytest.raises(ValueError, match=f"column 'dose' of X {message}"):
        pk.Lasso().fit(convert(TABLE[["smoker"]].assign(dose=column)), Y)


def test_mismatched_input_is_rejected():
    model = pk.Lasso(0.01).fit(TABLE, Y)
    for call, message in (
        (lambda: model.predict(encode_with_pandas(TABLE)), "must be a pandas, Polars or Arrow frame"),
        (lambda: model.predict(TABLE.iloc[:, ::-1]), "same order"),
        (lambda: model.predict(TABLE.assign(town=1)), "column 'town' of X has numbers"),
        (lambda: pk.Lasso().fit(TABLE.assign(dose=[1, "a"] * 60), Y), "column 'dose' of X has mixed"),
        (lambda: pk.Lasso().fit(TABLE, pd.Series(Y)[::-1]), "different order"),
        (lambda: pk.Lasso(penalty_factor=[1, 2]).fit(TABLE, Y), r"column of X \(5\) or per encoded column \(9\)"),
        (lambda: pk.Lasso(penalty_factor={"age": np.inf}, bounds=(1, 2)).fit(TABLE, Y), "excludes column 'age'"),
        (lambda: pk.Lasso().fit(convert_to_polars(TABLE).lazy(), Y), "collect"),
        (lambda: model.predict(dd.from_pandas(TABLE, 2)), "frame in memory"),
        (lambda: pk.GroupLasso("factors").fit(TABLE, Y), "or be 'columns'"),
        (lambda: pk.LassoCV().fit(TABLE, Y, groups=TABLE.town), "groups has missing labels"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("model", [pk.Lasso(0.01, standardize=True), pk.GroupLasso(alpha=0.01)], ids=repr)
def test_degenerate_columns_get_zero(model):
    table = TABLE.assign(one="a", empty=np.nan, none=None, constant=np.where(Y > 2, np.nan, 0.1))
    assert_allclose(clone(model).fit(table, Y).coef_, np.append(clone(model).fit(TABLE, Y).coef_, [0] * 4), atol=1e-4)
    assert_allclose(clone(model).fit(TABLE[:1], Y[:1]).predict(TABLE), Y[0])


@pytest.mark.parametrize("model", [pk.Lasso(standardize=True), pk.GroupLasso(), pk.PoissonLasso()], ids=repr)
def test_many_levels_stay_sparse_beside_columns_with_offsets(model):
    rng = np.random.default_rng(0)
    codes, x = rng.integers(150, size=2000), rng.standard_normal(2000).round(3)
    y = rng.poisson(np.exp(0.3 * x + rng.standard_normal(150)[codes] / 2))
    table = pd.DataFrame({"x": np.where(codes == 7, np.nan, x), "shop": pd.Categorical(codes)})
    shifted, model = table.assign(x=table.x + 1e9), clone(model).set_params(alpha=0.01, tol=1e-10)
    assert sp.issparse(model._prepare_data(table, y, None).X)
    expected = clone(model).fit(table, y)
    assert_allclose(model.fit(shifted, y).predict(shifted), expected.predict(table), atol=1e-3)
    assert_allclose(model.coef_, expected.coef_, atol=1e-3)


def test_partial_fit_keeps_the_encoding_of_the_first_batch():
    X = encode_with_pandas(TABLE.fillna({"age": TABLE.age[:60].mean()}))
    model = pk.OnlineRegressor().partial_fit(TABLE[:60], Y[:60]).partial_fit(TABLE[60:], Y[60:])
    assert_allclose(model.coef_, pk.OnlineRegressor().partial_fit(X[:60], Y[:60]).partial_fit(X[60:], Y[60:]).coef_)
    with pytest.raises(ValueError, match=r"column 'town' of X has 'moon'.*first batch"):
        model.partial_fit(TABLE.assign(town="moon"), Y)


def test_encoder_state_is_plain_data():
    variables = read_variables(TABLE)
    state = json.dumps([column._asdict() for column in Encoder.fit(variables, np.ones(len(Y))).columns])
    restored = Encoder([ColumnEncoding(**column) for column in json.loads(state)])
    assert_allclose(restored.encode(variables), encode_with_pandas(TABLE))


def test_groups_alone_give_grouped_folds():
    groups = np.arange(len(Y)) // 7
    for cv, splitter in ((None, GroupKFold(5)), (3, GroupKFold(3))):
        expected = pk.LassoCV(alphas=3, cv=splitter).fit(TABLE, Y, groups=groups).mse_path_
        assert_array_equal(pk.LassoCV(alphas=3, cv=cv).fit(TABLE, Y, groups=groups).mse_path_, expected)
    assert pk.LassoCV(alphas=3).fit(TABLE, Y, groups=groups % 3).n_splits_ == 3
    # The class is a function of the group, which a fold can learn only if it splits a group.
    frame, y = pd.DataFrame({"group": pd.Categorical(groups)}), groups % 2
    search = pk.LogisticLassoCV(alphas=[0.01], scoring="roc_auc")
    assert search.fit(frame, y, groups=groups).cv_mean_ == 0.5
    assert search.set_params(cv=KFold(3, shuffle=True, random_state=0)).fit(frame, y).cv_mean_ > 0.9


def test_groups_alone_give_the_same_folds_on_partitioned_rows():
    table = pd.DataFrame({"dose": TABLE.dose, "y": Y, "weight": np.arange(120) % 4 + 1, "group": np.arange(120) // 7})
    search = pk.LassoCV(alphas=[0.1])
    first, second = (
        search.fit(rows[["dose"]], rows.y, rows.weight, rows.group).mse_path_
        for rows in (table, dd.from_pandas(table, 2))
    )
    assert_allclose(first, second, rtol=1e-5)


def test_default_huber_delta_does_not_depend_on_the_reference_level():
    table, y = make_table(seed=1)
    towns = ["west", "east", "north", "south"]
    tables = [table.assign(town=pd.Categorical(table.town, np.roll(towns, shift))) for shift in range(4)]
    deltas = [pk.HuberLasso(groups="columns").fit(X, y + 3 * (table.town == "west")).delta_ for X in tables]
    assert_allclose(deltas, deltas[0])


def test_record_batch_and_wide_integers_are_read():
    frame = pl.from_pandas(TABLE).with_columns(pl.col("age").cast(pl.Int64))
    expected = pk.Lasso(0.05).fit(frame, Y)
    for X in frame.to_arrow().combine_chunks().to_batches()[0], frame.with_columns(pl.col("age").cast(pl.Int128)):
        assert_allclose(pk.Lasso(0.05).fit(X, Y).predict(X), expected.predict(frame))
    with pytest.raises(ValueError, match=r"pass X.collect"):
        expected.predict(frame.lazy())
    with pytest.raises(ValueError, match="groups has missing labels"):
        pk.LassoCV().fit(TABLE, Y, groups=TABLE.town.astype("string"))


def test_wide_frame_gets_the_weighted_mean_of_each_column():
    rng = np.random.default_rng(0)
    table, weights = pd.DataFrame(rng.standard_normal((50, 3000))), rng.integers(3, size=50) + 0.0
    table = table.mask(rng.random(table.shape) < 0.02)
    means = table.mul(weights, axis=0).sum() / table.notna().mul(weights, axis=0).sum()
    variables = read_variables(table)
    assert_allclose(Encoder.fit(variables, weights).encode(variables), table.fillna(means), atol=1e-14)
