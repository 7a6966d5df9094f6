"""Paths, cross-validation, and the engine's methods for large problems."""

import csv
from concurrent.futures import ThreadPoolExecutor

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.datasets import load_svmlight_file
from sklearn.model_selection import GroupKFold, KFold, cross_val_score
from threadpoolctl import threadpool_info

import proxkit as pk
from proxkit.design.dense import DenseDesign
from tests.reference import ElasticNetObjective, generate_correlated_data


def assert_certified(path, X, y, l1_ratio=1.0):
    """Each gap is small, and the optimality conditions, computed independently here, agree."""
    coefs = path.coefs.toarray()
    residuals = y - (X @ coefs.T).T - path.intercepts[:, None]
    l1, l2 = path.alphas * l1_ratio, path.alphas * (1 - l1_ratio)
    objectives = np.mean(residuals**2, axis=1) / 2 + l1 * np.abs(coefs).sum(axis=1) + l2 * (coefs**2).sum(axis=1) / 2
    assert (path.gaps <= 1e-6 * objectives).all()
    assert_allclose(residuals.mean(axis=1), 0, atol=1e-9 * np.abs(y).max())
    correlations = np.abs(X.T @ residuals.T).T / len(y)
    scale = np.minimum(1, l1 / correlations.max(axis=1)) if l1_ratio == 1 else np.ones(len(l1))
    duals = scale * (residuals @ y) / len(y) - scale**2 * np.mean(residuals**2, axis=1) / 2
    if l1_ratio < 1:
        duals -= (np.maximum(correlations - l1[:, None], 0) ** 2).sum(axis=1) / (2 * l2)
    rounding = 1e-10 + 1e-14 * np.abs(X.T @ (y - y.mean())).max() / len(y) / l1  # Relative to alpha.
    assert (objectives - duals <= path.gaps + rounding * objectives).all()


@pytest.mark.parametrize(("shape", "eps"), [((50, 20), 1e-3), ((20, 50), 1e-2)])
def test_default_grid(shape, eps):
    X, y = generate_correlated_data(*shape)
    model = pk.Lasso()
    path = pk.fit_path(model, X, y)
    alpha_max = np.abs(X.T @ (y - y.mean())).max() / len(y)
    assert_allclose(path.alphas, np.geomspace(alpha_max, alpha_max * eps, 100))
    assert sp.issparse(path.coefs) and path.coefs.shape == (100, shape[1]) and path.coefs[[0]].nnz == 0
    assert not hasattr(model, "coef_")
    assert_certified(path, X, y)


def test_given_alphas_are_sorted_and_may_repeat_or_be_zero():
    X, y = generate_correlated_data(300, 200)
    path = pk.fit_path(pk.Lasso(), X, y, alphas=[0.1, 0, 1, 0.1])
    assert_array_equal(path.alphas, [1, 0.1, 0.1, 0])
    for alpha, coef, gap in zip(path.alphas, path.coefs.toarray(), path.gaps, strict=True):
        ElasticNetObjective(pk.Lasso(), X, y).check(alpha, coef, gap)


def test_several_targets_are_fitted_independently():
    X, y = generate_correlated_data(40, 300)
    Y = np.c_[y, X[:, 7] - y]
    path = pk.fit_path(pk.Lasso(), X, Y, alphas=5)
    model = pk.Lasso(path.alphas[3]).fit(X, Y)
    assert_allclose(path.coefs[[3]].toarray()[0], model.coef_.ravel(), atol=1e-10)
    assert_allclose(path.intercepts[3], model.intercept_)
    assert_allclose(model.coef_[1], pk.Lasso(path.alphas[3]).fit(X, Y[:, 1]).coef_, atol=1e-10)
    joint = pk.LassoCV(alphas=path.alphas).fit(X, Y)
    separate = [pk.LassoCV(alphas=path.alphas).fit(X, t) for t in Y.T]
    assert_allclose(joint.mse_path_, (separate[0].mse_path_ + separate[1].mse_path_) / 2)


def test_warm_start_reduces_iterations_and_does_not_mutate_previous_coef():
    X, y = generate_correlated_data(100, 400, support=30)
    model = pk.Lasso(0.02, warm_start=True).fit(X, y)
    cold_n_iter, previous_coef, expected_coef = model.n_iter_, model.coef_, model.coef_.copy()
    model.set_params(alpha=0.019).fit(X, y)
    assert model.n_iter_ < cold_n_iter / 2
    assert_array_equal(previous_coef, expected_coef)
    assert_allclose(model.coef_, pk.Lasso(0.019).fit(X, y).coef_, atol=1e-9)
    assert model.fit(X[:, :9], y).coef_.shape == (9,)


@pytest.mark.parametrize("l1_ratio", [1.0, 0.3])
def test_tall_path_on_a_single_precision_gram(l1_ratio, monkeypatch):
    grams, compute = [], DenseDesign.compute_float32_gram
    monkeypatch.setattr(DenseDesign, "compute_float32_gram", lambda self: grams.append(compute(self)) or grams[-1])
    X, y = generate_correlated_data(2500, 1000, noise=3)
    assert_certified(pk.fit_path(pk.ElasticNet(l1_ratio=l1_ratio), X, y), X, y, l1_ratio)
    assert grams[0] is not None


def test_single_precision_gram_falls_back_on_nearly_collinear_columns():
    X, y = generate_correlated_data(2500, 1000, noise=3)
    X[:, 500:] = X[:, :500] + 1e-4 * X[:, 500:]
    assert_certified(pk.fit_path(pk.Lasso(tol=1e-9), X, y, alphas=30, eps=1e-4), X, y)


@pytest.mark.parametrize("l1_ratio", [1.0, 0.3])
def test_thousands_of_active_sparse_columns(l1_ratio):
    rng = np.random.default_rng(0)
    X, y = sp.random_array((8000, 20_000), density=2e-3, format="csr", rng=rng), rng.standard_normal(8000)
    path = pk.fit_path(pk.ElasticNet(l1_ratio=l1_ratio), X, y, alphas=30, eps=0.15)
    assert path.coefs[[29]].nnz > 3000
    assert_certified(path, X, y, l1_ratio)


def test_tiny_penalty_on_text_whose_working_set_exceeds_the_gram_capacity(real_data):
    X, y = load_svmlight_file(str(real_data / "news20_basehock.svm.gz"))
    alpha = 1e-6 * pk.fit_path(pk.Lasso(), X, y, alphas=1).alphas
    assert_certified(pk.fit_path(pk.Lasso(), X, y, alpha), X, y)


@pytest.mark.parametrize("order", ["C", "F"])
def test_wide_ridge_matches_its_closed_form(order):
    X, y = generate_correlated_data(60, 4000)
    model = pk.ElasticNet(0.5, l1_ratio=0, tol=1e-12).fit(np.asarray(X, order=order), y)
    assert_allclose(model.coef_, linear_model.Ridge(0.5 * 60).fit(X, y).coef_, atol=1e-7)


@pytest.mark.parametrize("shape", [(80, 10), (80, 2000), (3000, 200)])
@pytest.mark.parametrize("to_storage", [np.array, sp.csr_array])
def test_folds_with_shared_computation_equal_separate_fits(shape, to_storage):
    X, y = generate_correlated_data(*shape)
    X[0, 1], X[:, 2] = 1e7, np.arange(len(y)) == 5  # Each column is dominated by a row of one fold.
    folds, model = list(KFold(4).split(X)), pk.Lasso(standardize=True, tol=1e-10)
    shared = pk.PathCV(model, cv=folds, alphas=25, n_jobs=2).fit(to_storage(X), y)
    selected = []
    for fold, (train, test) in enumerate(folds):
        path = pk.fit_path(model, X[train], y[train], shared.alphas_)
        errors = np.mean((X[test] @ path.coefs.T + path.intercepts - y[test, None]) ** 2, axis=0)
        assert_allclose(shared.mse_path_[:, fold], errors, rtol=1e-6)
        selected.append(path.coefs.toarray()[shared.alphas_ == shared.alpha_][0] != 0)
    assert_array_equal(shared.selection_frequency_, np.mean(selected, axis=0))


def test_one_standard_error_rule():
    X, y = generate_correlated_data(60, 30, noise=2)
    model = pk.LassoCV(rule="1se").fit(X, y)
    mean, error = model.mse_path_.mean(axis=1), model.mse_path_.std(axis=1, ddof=1) / 5**0.5
    assert_allclose([model.cv_mean_, model.cv_se_], [mean, error])
    assert model.alpha_min_ == model.alphas_[mean.argmin()]
    assert model.alpha_ == model.alpha_1se_ == model.alphas_[mean <= mean.min() + error[mean.argmin()]].max()
    assert model.alpha_ > model.alpha_min_
    assert_allclose(model.coef_, pk.Lasso(model.alpha_).fit(X, y).coef_, atol=1e-10)


def test_default_folds_are_shuffled_and_seeded():
    X, y = generate_correlated_data(60, 5)
    for seed in (None, 7):
        explicit = pk.LassoCV(cv=KFold(5, shuffle=True, random_state=seed or 0)).fit(X, y)
        assert_array_equal(pk.LassoCV(random_state=seed).fit(X, y).mse_path_, explicit.mse_path_)


def test_only_a_default_grid_is_extended():
    X, y = generate_correlated_data(100, 10, noise=1e-4)
    fixed, extended = pk.LassoCV(alphas=100).fit(X, y), pk.LassoCV().fit(X, y)
    assert fixed.alpha_ == fixed.alphas_[-1] and len(fixed.alphas_) == 100
    assert extended.cv_mean_.min() < 0.01 * fixed.cv_mean_.min()
    assert_allclose(extended.mse_path_, pk.LassoCV(alphas=extended.alphas_).fit(X, y).mse_path_, rtol=1e-6)


def test_scorers_and_groups_match_scikit_learn():
    X, y = generate_correlated_data(60, 8)
    options, groups = {"cv": GroupKFold(3), "scoring": "neg_mean_absolute_error"}, np.arange(60) // 7
    model = pk.PathCV(pk.Lasso(), alphas=4, **options).fit(pd.DataFrame(X, columns=list("abcdefgh")), y, groups=groups)
    scores = [cross_val_score(pk.Lasso(alpha), X, y, groups=groups, **options) for alpha in model.alphas_]
    expected = np.average(scores, axis=1, weights=[len(test) for _, test in GroupKFold(3).split(X, y, groups)])
    assert_allclose(model.cv_mean_, expected)
    assert model.alpha_ == model.alphas_[np.argmax(expected)]
    with pytest.raises(ValueError, match="groups"):
        pk.LassoCV().fit(X, y, groups=groups[1:])


def test_concurrent_fits_agree_and_restore_the_blas_threads():
    X, y = generate_correlated_data(200, 2000)
    before = threadpool_info()
    with ThreadPoolExecutor(3) as pool:
        fits = list(pool.map(lambda jobs: pk.LassoCV(n_jobs=jobs, alphas=30).fit(X, y), [1, 2, -1]))
    assert threadpool_info() == before
    for other in fits[1:]:
        assert_allclose(other.coef_, fits[0].coef_, atol=1e-10)


def test_verbose_reports_fold_progress(capsys):
    pk.LassoCV(verbose=1, alphas=3).fit(*generate_correlated_data(20, 3))
    assert "5/5" in capsys.readouterr().err


def test_plots_show_the_fitted_values():
    X, y = generate_correlated_data(50, 3, support=3)
    frame = pd.DataFrame(X, columns=["price $ in $", "_b", "c"])
    path, model = pk.fit_path(pk.Lasso(), frame, y), pk.ElasticNetCV(l1_ratio=[0.2, 1]).fit(frame, y)
    ax = path.plot(standardize=False)
    ax.figure.canvas.draw()
    assert {text.get_text().replace("\\", "") for text in ax.get_legend().get_texts()} == set(frame.columns)
    assert sorted(line.get_ydata()[-1] for line in ax.lines) == sorted(path.coefs[[99]].data)
    assert min(model.plot().lines[0].get_ydata()) == model.cv_mean_.min()
    assert pk.fit_path(pk.Lasso(), X, y, alphas=[1e9, 0]).plot().get_xscale() == "symlog"
    plt.close("all")


def test_prostate_matches_the_elements_of_statistical_learning(real_data):
    with open(real_data / "prostate.csv") as file:
        rows = list(csv.DictReader(file))
    names = ["lcavol", "lweight", "age", "lbph", "svi", "lcp", "gleason", "pgg45", "lpsa"]
    table = np.array([[float(row[name]) for name in names] for row in rows])
    train = np.array([row["train"] == "True" for row in rows])
    X, y = (table[:, :8] - table[:, :8].mean(axis=0)) / table[:, :8].std(axis=0, ddof=1), table[:, 8]
    model = pk.Lasso(0.209, standardize=True).fit(X[train], y[train])
    assert_allclose([model.intercept_, *model.coef_], [2.468, 0.533, 0.169, 0, 0.002, 0.094, 0, 0, 0], atol=1e-3)
    assert_allclose(np.mean((model.predict(X[~train]) - y[~train]) ** 2), 0.479, atol=1e-3)


@pytest.mark.parametrize("name", ["riboflavin.npz", "eyedata.npz", "imdb_5000.svm.gz"])
def test_real_data_are_certified_at_every_alpha(real_data, name):
    if name.endswith(".npz"):
        with np.load(real_data / name) as archive:
            X, y = archive["X"], archive["y"].astype(float)
    else:
        X, y = load_svmlight_file(str(real_data / name))
    assert_certified(pk.fit_path(pk.Lasso(), X, y), X, y)
    model = pk.LassoCV().fit(X, y)  # Any uncertified fold would warn.
    assert model.cv_mean_.min() < 0.7 * y.var()
