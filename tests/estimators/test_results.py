"""Tables of coefficients, and results at any alpha of a path or at either rule of cross-validation."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import proxkit as pk
from tests.estimators.test_frames import TABLE, Y, encode_with_pandas

PATH_CASES = [
    (pk.Lasso(standardize=True), Y),
    (pk.Lasso(fit_intercept=False), np.c_[Y, -Y]),
    (pk.GroupLasso(), Y[:, None]),
    (pk.PoissonLasso(groups="columns"), Y),
    (pk.LogisticLasso(), np.where(Y > 1, "many", "few")),
    (pk.LogisticLasso(), np.minimum(Y, 2)),
]


@pytest.mark.parametrize(
    ("model", "y", "fit_formula", "ratio_name"),
    [(pk.PoissonLasso(0.0), Y, smf.poisson, "rate_ratio"), (pk.LogisticLasso(0.0), Y > 1, smf.logit, "odds_ratio")],
)
def test_unpenalized_table_matches_statsmodels(model, y, fit_formula, ratio_name):
    frame = TABLE[["size", "dose"]].assign(size=TABLE["size"].cat.remove_unused_categories())
    expected = fit_formula("y ~ size + dose", frame.assign(y=y * 1.0)).fit(disp=0).params.to_numpy()
    table = clone(model).set_params(tol=1e-12).fit(frame, y).coefficients(include_intercept=True)
    assert table.feature.tolist() == ["(intercept)", "size", "size", "size", "dose"]
    assert table.level.fillna("").tolist() == ["", "small", "medium", "large", ""]
    assert table.is_reference.tolist() == [False, True, False, False, False]
    assert_allclose(table[ratio_name], np.exp(np.insert(expected, 1, 0.0)), rtol=1e-5)
    assert table.standardized_coefficient[4] == pytest.approx(expected[3] * frame.dose.std(ddof=0), rel=1e-4)


def test_table_lists_the_selected_columns_of_each_output():
    model = pk.LogisticLasso(0.08).fit(TABLE, np.minimum(Y, 2).astype(int))
    table = model.coefficients(selected_only=True)
    assert list(table.feature.unique()) == list(model.selected_) and len(model.selected_) < 5
    assert list(table.output.unique()) == ["0", "1", "2"] and "odds_ratio" not in table
    assert_array_equal(model.coefficients().query("not is_reference").coefficient, model.coef_.ravel())


@pytest.mark.parametrize("model", [pk.Lasso(0.05), pk.OnlineRegressor(), pk.OnlineClassifier()], ids=repr)
def test_table_of_an_array_has_a_row_per_column(model):
    table = clone(model).fit(encode_with_pandas(TABLE), Y > 1).coefficients()
    assert isinstance(table, pd.DataFrame) and table.feature.tolist() == [f"x{j}" for j in range(9)]
    assert table.level.isna().all() and ("odds_ratio" in table) == isinstance(model, pk.OnlineClassifier)


@pytest.mark.parametrize(("model", "y"), PATH_CASES)
def test_path_results_equal_single_fits_on_and_off_the_grid(model, y):
    model = clone(model).set_params(tol=1e-11)
    path = pk.fit_path(model, TABLE, y, alphas=4, eps=0.01)
    method = "predict_proba" if hasattr(model, "predict_proba") else "predict"
    for alpha in (2 * path.alphas[0], path.alphas[1] / 2, path.alphas[3] / 2, path.alphas[2]):
        expected = clone(model).set_params(alpha=alpha).fit(TABLE, y)
        assert_allclose(getattr(path, method)(TABLE, alpha), getattr(expected, method)(TABLE), atol=1e-3, strict=True)
        assert_allclose(path.coefficients(alpha).coefficient, expected.coefficients().coefficient, atol=1e-3)
    assert_allclose(getattr(path, method)(TABLE)[..., 2], getattr(path, method)(TABLE, alpha), strict=True)
    assert path.predict(TABLE).shape == (*expected.predict(TABLE).shape, 4) and not hasattr(model, "coef_")
    options = {"selected_only": True, "include_intercept": True}
    rows = path.to_frame(**options).query("alpha == @alpha").drop(columns="alpha").reset_index(drop=True)
    pd.testing.assert_frame_equal(rows, path.coefficients(alpha, **options))


def test_path_predicts_with_an_offset():
    path = pk.fit_path(pk.PoissonLasso(), TABLE, Y, alphas=3, offset=TABLE.dose / 5)
    assert_allclose(path.predict(TABLE, offset=np.log(2)), 2 * path.predict(TABLE))
    expected = pk.PoissonLasso(0.05, tol=1e-10).fit(TABLE, Y, offset=TABLE.dose / 5)
    assert_allclose(path.refit(0.05).coef_, expected.coef_, atol=1e-3)


def test_path_refuses_to_refit_without_its_data():
    X = encode_with_pandas(TABLE)
    path = pk.fit_path(pk.Lasso(), X, Y, alphas=[0.5, 0.1])
    restored = pickle.loads(pickle.dumps(path))
    assert_array_equal(restored.predict(X, 0.1), path.predict(X, 0.1))
    assert len(pickle.dumps(path)) < X.nbytes / 2
    with pytest.raises(ValueError, match="needs the training data"):
        restored.predict(X, 0.2)
    X *= 2
    with pytest.raises(ValueError, match="X was modified"):
        path.predict(X, 0.2)


@pytest.mark.parametrize("convert", [np.asarray, np.float32, sp.csc_array])
@pytest.mark.parametrize("change", ["center", "negate", "swap rows", "swap columns", "edit"])
def test_path_detects_changes_of_X_that_keep_its_scales(change, convert):
    X = np.random.default_rng(0).standard_normal((len(Y), 3))
    X = convert((X - X.mean(axis=0)) / X.std(axis=0) + 1)
    path = pk.fit_path(pk.Lasso(), X, Y, alphas=[0.5, 0.1])
    path.refit(0.2)
    values = X.data.reshape(3, -1).T if sp.issparse(X) else X
    values[:] = {
        "center": values - 1,
        "negate": 2 - values,
        "swap rows": values[[1, 0, *range(2, len(Y))]],
        "swap columns": values[:, ::-1],
        "edit": values + 1e-5 * np.eye(*X.shape),
    }[change]
    with pytest.raises(ValueError, match="X was modified"):
        path.refit(0.2)


def test_path_does_not_refer_to_other_arguments():
    X, rng = encode_with_pandas(TABLE), np.random.default_rng(0)
    arrays = y, weights, offset, factor, upper = Y.copy(), *rng.random((2, len(Y))), *rng.random((2, X.shape[1])) / 9
    model = pk.PoissonLasso(penalty_factor=factor, bounds=(None, upper))
    path = pk.fit_path(model, X, y, [0.5, 0.1], sample_weight=weights, offset=offset)
    expected = np.column_stack([path.predict(X, 0.2), path.predict(X, 0.1)])
    for array in arrays:
        array[::2] *= 2
    assert_array_equal(path.predict(X, [0.2, 0.1]), expected)


def test_path_plot_does_not_depend_on_units():
    curves = []
    for table in (TABLE, TABLE.assign(age=TABLE.age * 1e6)):
        ax = pk.fit_path(pk.Lasso(standardize=True), table, Y, alphas=5).plot()
        curves.append({line.get_label(): line.get_ydata() for line in ax.get_legend_handles_labels()[0]})
        plt.close(ax.figure)
    assert "town=north" in curves[0] and ax.get_ylabel() == "standardized coefficient"
    assert_allclose(curves[0]["age"], curves[1]["age"], atol=1e-3)


@pytest.mark.parametrize(("rule", "other_rule"), [("min", "1se"), ("1se", "min")])
def test_either_rule_is_available_after_one_fit(rule, other_rule):
    search, expected = (pk.LassoCV(standardize=True, alphas=20, rule=name).fit(TABLE, Y) for name in (rule, other_rule))
    assert search.alpha_ != expected.alpha_ == search.get_estimator(other_rule).alpha_
    assert_allclose(search.get_estimator(other_rule).predict(TABLE), expected.predict(TABLE))
    pd.testing.assert_frame_equal(search.coefficients(other_rule), expected.coefficients())
    assert_array_equal(search.coefficients().selection_frequency.dropna(), search.selection_frequency_)


def test_summary_names_levels_and_references():
    text = pk.Lasso(1e-3).fit(TABLE, Y).summary()
    assert "selected 5 of 5 features" in text and "town=(missing)" in text
    assert "Reference levels: town=east, size=small." in text
