"""Stability selection: its error bound by simulation, its subsamples, and its input."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from sklearn.linear_model import lars_path
from sklearn.pipeline import make_pipeline

import proxkit as pk
from proxkit.estimators.stability import _draw_halves
from proxkit.glm.data import read_data, read_labels


def generate_data(seed, row_count=80, column_count=50):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((row_count, column_count))
    return X, 2 * X[:, 0] - 2 * X[:, 1] + rng.standard_normal(row_count)


@pytest.mark.parametrize("signal", [0.0, 1.0])
def test_simulated_false_selections_are_within_the_bound(signal):
    """The units differ, and a third of the columns are constant: neither may inflate the error."""
    false_counts, true_counts = [], []
    for seed in range(20):
        X, y = generate_data(seed)
        y = signal * y + (1 - signal) * np.random.default_rng(-seed % 99).laplace(size=80)
        selector = pk.StabilitySelection(max_false_selections=0.7, n_pairs=4)
        support = selector.fit(np.c_[X * np.geomspace(1, 1e6, 50), np.ones((80, 25))], y).get_support()
        false_counts.append(support[2 * int(signal) :].sum())
        true_counts.append(support[:2].sum())
        assert selector.selection_frequency_.sum() == pytest.approx(4)
    assert (selector.n_features_per_fit_, selector.false_selection_bound_) == (4, pytest.approx(16 / 25))
    assert np.mean(false_counts) <= selector.false_selection_bound_
    assert not signal or np.mean(true_counts) > 1.9


def test_each_half_selects_the_first_features_of_its_lars_path():
    X, y = generate_data(0, column_count=20)
    expected = np.zeros(20)
    for rows in _draw_halves(read_data(X, y, None), None, 3, None):
        standardized = (X[rows] - X[rows].mean(axis=0)) / X[rows].std(axis=0)
        expected[lars_path(standardized, y[rows] - y[rows].mean(), max_iter=3)[1]] += 1 / 6
    for matrix, n_jobs in ((X, 1), (sp.csr_array(X), 2)):
        assert pk.StabilitySelection(n_pairs=3, n_jobs=n_jobs).fit(matrix, y).selection_frequency_ == pytest.approx(
            expected
        )


def test_halves_are_disjoint_stratified_and_keep_groups_whole():
    labels, weights, groups = np.arange(41) < 7, np.arange(41) != 20, np.arange(41) // 3
    data = read_labels(np.zeros((41, 1)), labels, weights, None)
    halves = np.array(_draw_halves(data, None, 5, 1))
    assert not (halves[::2] & halves[1::2]).any() and not halves[:, 20].any() and len(np.unique(halves, axis=0)) == 10
    assert set(halves[:, labels].sum(axis=1)) == {3} and set(halves[:, ~labels].sum(axis=1)) == {16}
    assert not np.array_equal(halves, _draw_halves(data, None, 5, 2))
    first, second = _draw_halves(data, groups, 1, None)
    assert not set(groups[first]) & set(groups[second]) and (first | second).sum() == 40


@pytest.mark.parametrize(
    "estimator", [pk.LogisticLasso(), pk.CoxLasso(), pk.HuberLasso(), pk.Lasso(penalty="mcp")], ids=repr
)
def test_other_models_find_the_relevant_features(estimator):
    X, y = generate_data(1, 200, 20)
    y = {pk.LogisticLasso: y > 0, pk.CoxLasso: np.c_[np.exp(y), np.arange(200) % 3 > 0]}.get(type(estimator), y)
    assert pk.StabilitySelection(estimator, threshold=0.9, n_pairs=5).fit(X, y).selected_[:2].tolist() == [0, 1]


def test_offset_reaches_the_estimator():
    X, y = generate_data(0)
    frequencies = pk.StabilitySelection(n_pairs=3).fit(X, y, offset=2 * X[:, 0]).selection_frequency_
    assert frequencies[1] == 1 and frequencies[0] < 0.75


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.DataFrame, pa.table])
def test_frame_keeps_its_factors_and_a_factor_is_one_feature(convert):
    X, y = generate_data(0, 200, 14)
    rng = np.random.default_rng(1)
    levels = rng.integers(0, 4, 200)
    columns = {f"x{j}": X[:, j] for j in range(14)} | {"site": [f"s{k}" for k in levels]}
    columns |= {f"noise{j}": [f"n{k}" for k in rng.integers(0, 20, 200)] for j in range(3)}
    columns["x5"] = np.where(levels == 0, np.nan, X[:, 5]) if convert is pd.DataFrame else X[:, 5]
    selector = pk.StabilitySelection(pk.Lasso(penalty_factor={"x9": 0}), n_pairs=3, threshold=1)
    pipeline = make_pipeline(selector, pk.Lasso(0.01)).fit(frame := convert(columns), y + 3 * (levels == 2))
    assert {"x0", "x1", "x9", "site"} <= set(selector.selected_) and len(selector.selection_frequency_) == 18
    assert selector.selection_frequency_[-3:].max() < 0.5
    assert_array_equal(pipeline[-1].feature_names_in_, selector.selected_)
    assert type(selector.transform(frame)) is type(frame)


def test_plot_shows_the_highest_frequencies():
    selector = pk.StabilitySelection(n_pairs=2).fit(*generate_data(0))
    ax = selector.plot(max_features=4)
    assert [bar.get_width() for bar in ax.patches] == sorted(selector.selection_frequency_)[:-5:-1]
    assert ax.get_yticklabels()[0].get_text() == "x0" and ax.lines[0].get_xdata()[0] == 0.75


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"threshold": 0.5}, "threshold must be above 0.5"),
        ({"n_pairs": 0}, "n_pairs"),
        ({"max_false_selections": 0.01}, "at least 0.04 for 50"),
        ({"estimator": pk.ElasticNet(l1_ratio=0)}, "sets coefficients to zero"),
        ({"estimator": pk.LassoCV()}, "proxkit model with an alpha"),
        ({"estimator": pk.LogisticLasso()}, "class True of y has 1 sample"),
    ],
)
def test_invalid_parameters_are_rejected(parameters, message):
    with pytest.raises(ValueError, match=message):
        pk.StabilitySelection(**parameters).fit(generate_data(0)[0], np.arange(80) == 0)
