"""Invariants of the least-squares estimators on degenerate, badly scaled and invalid input."""

import functools
import itertools
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import KFold, PredefinedSplit

import proxkit as pk
from tests.reference import ElasticNetObjective, H, generate_correlated_data, h

MODELS = [pk.Lasso(0.05), pk.ElasticNet(0.05, standardize=True), pk.LassoCV(), pk.ElasticNetCV(l1_ratio=[0.5, 1])]
each_model = pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
each_storage = pytest.mark.parametrize("to_storage", [np.array, np.asfortranarray, sp.csr_array, sp.csc_matrix])
each_shape = pytest.mark.parametrize("shape", [(40, 6), (60, 800)], ids=["all features", "working set"])


def assert_same_fit(actual, expected, atol=1e-8):
    assert_allclose(actual.coef_, expected.coef_, atol=atol)
    assert_allclose(actual.intercept_, expected.intercept_, atol=atol)


@each_storage
@pytest.mark.parametrize(
    ("model", "X", "y", "weights", "coef", "intercept"),
    [
        (pk.Lasso(0.5), H, h, None, [2.5, -0.5], 5),
        (pk.Lasso(0.5e-8), H, h * 1e-8, None, [2.5e-8, -0.5e-8], 5e-8),
        (pk.Lasso(0.5), H + np.array([1e9, 0]), h, None, [2.5, -0.5], 5 - 2.5e9),
        (pk.Lasso(0.5), H, h + 1e9, None, [2.5, -0.5], 5 + 1e9),
        (pk.Lasso(0.5), H, h, [3, 1, 0, 2], [1.6875, 0], 5.4375),
        (pk.Lasso(0.5), np.c_[H, np.zeros(4), np.full(4, 0.1)], h, None, [2.5, -0.5, 0, 0], 5),
        (pk.Lasso(0), H, h, None, [3, -1], 5),
        (pk.Lasso(0.5, penalty_factor=[0, 1]), H, h, None, [3, -0.5], 5),
        (pk.Lasso(0.5, positive=True), H, h, None, [2.5, 0], 5),
        (pk.Lasso(0.5, bounds=(-0.25, [1, 2])), H, h, None, [1, -0.25], 5),
        (pk.Lasso(9, bounds=(1, None)), H, h, None, [1, 1], 5),
        (pk.ElasticNet(1, l1_ratio=0), H, h, None, [1.5, -0.5], 5),
        (pk.Lasso(1e-6, fit_intercept=False), [[1.0, 0, 1], [0, 1, 1]], [1, 1], None, [0, 0, 1 - 1e-6], 0),
        (pk.Lasso(0.5), H, np.full(4, 0.1), None, [0, 0], 0.1),
        (pk.Lasso(0), H[:1], h[:1], None, [0, 0], 7),
        (pk.Lasso(0.5), H[:, :1], h, None, [2.5], 5),
        (pk.Lasso(0, standardize=True), np.zeros((4, 2)), h, None, [0, 0], 5),
    ],
)
def test_known_answers(to_storage, model, X, y, weights, coef, intercept):
    model = clone(model).fit(to_storage(np.array(X)), y, weights)
    assert_allclose(model.coef_, coef, rtol=1e-12, atol=0)
    assert_allclose(model.intercept_, intercept, rtol=1e-12)


@each_model
@each_shape
def test_max_iter_warns_and_returns_a_valid_gap(model, shape):
    X, y = generate_correlated_data(*shape, support=20)
    with pytest.warns(pk.ConvergenceWarning, match="max_iter") as caught:
        fitted = clone(model).set_params(max_iter=1, **({"alphas": 3} if hasattr(model, "cv") else {})).fit(X, y)
    assert len(caught) == 1 and caught[0].filename == __file__
    fitted = getattr(fitted, "estimator_", fitted)
    ElasticNetObjective(fitted, X, y).check(fitted.alpha, fitted.coef_, fitted.dual_gap_, tol=1)


@each_storage
def test_tiny_penalty_on_wide_data(to_storage):
    X, y = generate_correlated_data(30, 900)
    alpha = 1e-6 * pk.fit_path(pk.Lasso(), X, y, alphas=1).alphas[0]
    model = pk.Lasso(alpha).fit(to_storage(X), y)
    ElasticNetObjective(model, X, y).check(alpha, model.coef_, model.dual_gap_)
    assert len(model.selected_) <= 29


@functools.cache
def fit_unscaled_lasso_cv(shape):
    return pk.LassoCV().fit(*generate_correlated_data(*shape))


@each_shape
@given(x_power=st.integers(-8, 8), y_power=st.integers(-8, 8))
def test_grid_alpha_and_coefficients_scale_with_the_units(shape, x_power, y_power):
    X, y = generate_correlated_data(*shape)
    x_unit, y_unit = 10.0**x_power, 10.0**y_power
    reference, scaled = fit_unscaled_lasso_cv(shape), pk.LassoCV().fit(X * x_unit, y * y_unit)
    assert_allclose(scaled.alphas_, reference.alphas_ * x_unit * y_unit, rtol=1e-10)
    assert_allclose(scaled.coef_ * x_unit / y_unit, reference.coef_, atol=1e-8)


@functools.cache
def fit_unshifted_model(model, shape):
    X, y = (np.round(part * 64) / 64 for part in generate_correlated_data(*shape))  # Makes the shift exact.
    return clone(model).set_params(tol=1e-13).fit(X, y), X, y


@each_model
@each_shape
@each_storage
@pytest.mark.parametrize("offset", [2000.0, 1e9])
def test_shifting_the_data_changes_only_the_intercept(model, shape, to_storage, offset):
    reference, X, y = fit_unshifted_model(model, shape)
    X_shifted = X.copy()
    X_shifted[:, :2] += offset
    shifted = clone(reference).fit(to_storage(X_shifted), y + offset)
    assert_allclose(shifted.coef_, reference.coef_, atol=1e-6)
    assert_allclose(shifted.predict(X_shifted) - offset, reference.predict(X), atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"l1_ratio": 0.3},
        {"standardize": True},
        {"positive": True},
        {"fit_intercept": False},
        {"penalty_factor": np.r_[0, 0, np.linspace(0.5, 2, 298)]},
        {"bounds": (-0.1, np.r_[0, np.full(299, 0.2)])},
    ],
)
@each_storage
def test_alpha_max_is_the_threshold(options, to_storage):
    X, y = generate_correlated_data(80, 300)
    weights = np.random.default_rng(1).integers(0, 4, 80)
    model = pk.ElasticNet(**{"l1_ratio": 1.0, **options})
    alpha_max = pk.fit_path(model, to_storage(X), y, alphas=1, sample_weight=weights).alphas[0]
    unpenalized_count = 2 if "penalty_factor" in options else 0
    for factor in (1, 3):
        model.set_params(alpha=alpha_max * factor).fit(to_storage(X), y, weights)
        assert not model.coef_[unpenalized_count:].any()
        columns = np.c_[X[:, :unpenalized_count], np.full(80, model.fit_intercept * 1.0)] * weights[:, None] ** 0.5
        unpenalized = np.linalg.lstsq(columns, y * weights**0.5)[0]
        assert_allclose([*model.coef_[:unpenalized_count], model.intercept_], unpenalized, atol=1e-10)
    assert model.set_params(alpha=0.99 * alpha_max).fit(to_storage(X), y, weights).coef_[unpenalized_count:].any()


def create_sparse_variants(X):
    n, p = X.shape
    rows, columns = np.tile(np.indices(X.shape).reshape(2, -1)[:, ::-1], 3)
    duplicated = sp.coo_array((X[rows, columns] / 3, (rows, columns)), shape=X.shape)
    unsorted = sp.csr_array(
        (np.tile(X[:, ::-1] / 3, 3).ravel(), np.tile(np.arange(p)[::-1], 3 * n), np.arange(n + 1) * 3 * p)
    )
    int64_indexed, read_only = sp.csc_array(X), sp.csc_array(unsorted)
    int64_indexed.indices, int64_indexed.indptr = (
        int64_indexed.indices.astype(np.int64),
        int64_indexed.indptr.astype(np.int64),
    )
    for part in (read_only.data, read_only.indices, read_only.indptr):
        part.flags.writeable = False
    return [duplicated, unsorted, int64_indexed, read_only, sp.lil_array(X), sp.dok_matrix(X), sp.bsr_array(X)]


@each_model
def test_sparse_formats_match_dense_and_are_not_modified(model):
    X, y = generate_correlated_data(30, 8)
    X[X < 0] = 0
    dense = clone(model).fit(X, y)
    for variant in create_sparse_variants(X):
        nonzero_count = variant.nnz
        assert_same_fit(clone(model).fit(variant, y), dense)
        assert variant.nnz == nonzero_count
        assert_allclose(variant.toarray(), X)


def test_duplicate_small_integers_add_without_overflow():
    X = sp.coo_array((np.array([200, 200, 1], np.uint8), ([0, 0, 1], [0, 0, 0])), shape=(3, 1))
    assert_allclose(pk.Lasso(0).fit(X, [400, 1, 0]).coef_, [1])
    assert_allclose(pk.minimize(pk.LeastSquares(X, [400, 1, 0])).x, [1])


@each_shape
@each_storage
def test_integer_weights_are_repeated_rows(shape, to_storage):
    X, y = generate_correlated_data(*shape)
    counts, folds = np.random.default_rng(2).integers(0, 4, len(y)), np.arange(len(y)) % 3
    repeated = [np.repeat(part, counts, axis=0) for part in (X, y, folds)]
    X[counts == 0], y[counts == 0] = 1e300, -1e300
    model = pk.ElasticNetCV(standardize=True, l1_ratio=0.9, tol=1e-12)
    weighted = clone(model).set_params(cv=PredefinedSplit(folds)).fit(to_storage(X), y, counts)
    reference = clone(model).set_params(cv=PredefinedSplit(repeated[2])).fit(*repeated[:2])
    assert_allclose(weighted.alphas_, reference.alphas_, rtol=1e-12)
    assert_allclose(weighted.mse_path_, reference.mse_path_, rtol=1e-5)
    assert_same_fit(weighted, reference, atol=1e-5)


def test_rows_of_zero_weight_do_not_change_the_default_folds():
    X, y = generate_correlated_data(50, 6)
    kept = np.arange(50) % 4 > 0
    assert_allclose(pk.LassoCV().fit(X, y, kept).mse_path_, pk.LassoCV().fit(X[kept], y[kept]).mse_path_)


def test_alpha_max_with_weights():
    assert_allclose(pk.fit_path(pk.Lasso(), H, h, sample_weight=[3, 1, 0, 2]).alphas[0], 2)


@each_model
@each_storage
@pytest.mark.parametrize("case", ["zero matrix", "constant y", "duplicates", "one column"])
def test_degenerate_data_give_the_exact_answer(model, to_storage, case):
    X, y = generate_correlated_data(20, 4)
    X, y = {
        "zero matrix": (0 * X, y),
        "constant y": (X, np.full(20, 0.1)),
        "duplicates": (np.c_[X, X, -X], y),
        "one column": (X[:, :1], y),
    }[case]
    fitted = clone(model).fit(to_storage(X), y)
    fitted = getattr(fitted, "estimator_", fitted)
    ElasticNetObjective(fitted, X, y).check(fitted.alpha, fitted.coef_, fitted.dual_gap_, tol=1e-10)


@pytest.mark.parametrize("degree", [5, 10, 14])
def test_least_squares_too_ill_conditioned_for_a_gram_matrix(degree):
    t = np.linspace(0, 1, 200)
    X, y = np.vander(t, degree + 1)[:, :-1], np.sin(20 * t)
    optimum = np.mean((np.polynomial.Legendre.fit(t, y, degree)(t) - y) ** 2) / 2
    assert_allclose(np.mean((pk.Lasso(0).fit(X, y).predict(X) - y) ** 2) / 2, optimum, rtol=1e-6)


def test_least_squares_with_a_full_set_of_dummies():
    rng = np.random.default_rng(0)
    X, y = np.c_[np.eye(4)[rng.integers(4, size=60)], rng.standard_normal(60)], rng.standard_normal(60)
    assert_allclose(pk.Lasso(0).fit(X, y).predict(X), X @ np.linalg.lstsq(X, y)[0], atol=1e-10)


@each_model
def test_dtypes_and_layouts_equal_the_float64_copy(model):
    rng = np.random.default_rng(0)
    X, y = rng.integers(0, 256, (30, 8)), rng.integers(0, 256, 30)
    read_only = X.astype(float)
    read_only.flags.writeable = False
    variants = [X, X.astype(np.uint8), X.astype(np.float32), X.astype(np.float16), X.astype(">f8"), X > 99, read_only]
    variants += [
        np.asfortranarray(read_only),
        read_only[::-1, ::-2],
        X.tolist(),
        X.astype(object),
        sp.csr_array(X > 99),
    ]
    for variant, target in zip(variants, itertools.cycle([y.astype(np.uint8), np.c_[y, y][:, 0], list(y)])):
        reference = np.array(variant.toarray() if sp.issparse(variant) else variant, dtype=float, order="C")
        fitted = clone(model).fit(variant, target)
        assert fitted.coef_.dtype == np.float64
        assert_same_fit(fitted, clone(model).fit(reference, y * 1.0))


def replace_last_entry(array, value):
    array = np.array(array, dtype=type(value))
    array.flat[-1] = value
    return array


@each_model
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("X", replace_last_entry(np.tile(H, (2, 1)), invalid)) for invalid in (np.nan, np.inf, 1e200, 1j)],
        *[("X", invalid) for invalid in (np.ones(8), np.ones((8, 0)), np.ones((8, 2, 2)), np.full((8, 2), "a"))],
        ("X", sp.csr_array(replace_last_entry(np.tile(H, (2, 1)), np.nan))),
        ("X", np.ma.masked_less(np.tile(H, (2, 1)), 0)),
        ("X", pd.DataFrame({"a": [1.0] * 7 + [np.inf]})),
        ("X", pd.DataFrame({"a": [*"abcdefg", 1]})),
        *[
            ("y", invalid)
            for invalid in (replace_last_entry(np.ones(8), np.nan), np.ones(7), np.ones((8, 0)), list("abcdefgh"), None)
        ],
        ("y", replace_last_entry(np.ones(8), 1e200)),
        *[("sample_weight", replace_last_entry(np.ones(8), invalid)) for invalid in (-1.0, np.nan, np.inf)],
        *[("sample_weight", invalid) for invalid in (np.zeros(8), np.ones(7), np.ones((8, 1)))],
    ],
)
def test_invalid_data_error_names_the_argument_and_keeps_the_previous_fit(model, name, value):
    valid_arguments = {"X": np.tile(H, (2, 1)), "y": np.tile(h, 2), "sample_weight": None}
    model = clone(model).fit(*generate_correlated_data(20, 3))
    previous_predictions = model.predict(np.eye(3))
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        model.fit(**valid_arguments | {name: value})
    assert_array_equal(model.predict(np.eye(3)), previous_predictions)


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "alpha": [-1, np.nan, np.inf, "1", None, [1, 2]],
        "l1_ratio": [-0.1, 1.1, np.nan, []],
        "tol": [-1, np.nan],
        "max_iter": [0, 1.5],
        "penalty_factor": [[1], [1, -1], [1, np.nan], [1, -np.inf]],
        "bounds": [3, (1, 0), (np.nan, 1), ([0, 0, 0], 1), (np.inf, np.inf), (0, 1, 2)],
        "fit_intercept": ["no"],
        "standardize": ["no"],
        "positive": [None],
        "alphas": [0, [], [1, -1], [np.nan], 0.5, 10**9, [[1]]],
        "eps": [0, 2, np.nan],
        "cv": [1, 99, "five", [], [([], [0])], [([0], [99])]],
        "rule": ["best"],
        "scoring": ["nothing"],
        "n_jobs": [0, 1.5],
    }.items(),
)
def test_invalid_parameter_error_names_the_parameter(name, values):
    models = [model for model in (pk.ElasticNet(), pk.ElasticNetCV()) if name in model.get_params()]
    assert models
    for model, value in itertools.product(models, values):
        with pytest.raises(ValueError, match=name):
            clone(model).set_params(**{name: value}).fit(np.tile(H, (2, 1)), np.tile(h, 2))


@each_model
@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_frame_and_array_give_the_same_fit(model, frame):
    X, y = generate_correlated_data(40, 4, support=2)
    X[:, 3] = 1
    table = frame({"a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "one": X[:, 3].astype(int)})
    frame_fit, reference = clone(model).fit(table, pd.Series(y)), clone(model).fit(X, y)
    assert_same_fit(frame_fit, reference)
    assert list(frame_fit.selected_) == ["abc"[j] for j in reference.selected_]
    assert_allclose(frame_fit.predict(table), reference.predict(X))
    with pytest.raises(ValueError, match="feature names"):
        frame_fit.predict(table[["b", "a", "c", "one"]])
    assert not hasattr(frame_fit.fit(X, y), "feature_names_in_")


def measure_peak_memory(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_sparse_input_is_not_densified():
    rng = np.random.default_rng(0)
    X = sp.random_array((100_000, 100_000), density=2e-5, format="csr", rng=rng)
    model, y = pk.LassoCV(cv=KFold(2), alphas=10, eps=0.2, standardize=True, n_jobs=1), rng.standard_normal(100_000)
    assert measure_peak_memory(lambda: model.fit(X, y)) < 256e6


def test_peak_memory_is_linear_in_the_row_count():
    small, large = (generate_correlated_data(n, 20) for n in (100_000, 200_000))
    pk.LassoCV(n_jobs=1).fit(*small)
    peaks = [measure_peak_memory(lambda data=data: pk.LassoCV(n_jobs=1).fit(*data)) for data in (small, large)]
    assert peaks[1] < 2.2 * peaks[0]
