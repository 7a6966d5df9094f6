"""The online models come close to the batch optimum in one pass, whatever the units and however the rows arrive."""

import pickle
import tracemalloc

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp
from sklearn import linear_model
from sklearn.base import clone, is_classifier
from sklearn.datasets import load_svmlight_file
from sklearn.metrics import log_loss
from sklearn.utils.estimator_checks import parametrize_with_checks

import proxkit as pk
from tests.reference import solve_with_cvxpy

MODELS = {
    "squared": pk.OnlineRegressor(),
    "huber": pk.OnlineRegressor("huber"),
    "quantile": pk.OnlineRegressor("quantile", quantile=0.8),
    "logistic": pk.OnlineClassifier(),
    "hinge": pk.OnlineClassifier("hinge"),
}
every_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
regressor_and_classifier = pytest.mark.parametrize(
    "model", [MODELS["squared"], MODELS["logistic"]], ids=["regressor", "classifier"]
)
TRUE_COEF = np.array([2, -1, 0, 0, 1, 0])


def make_data(model, n, noise=1.0):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, 6)) + 0.7 * rng.standard_normal((n, 1))
    y = X @ TRUE_COEF + 1 + noise * rng.standard_normal(n)
    return X, (y > 0).astype(int) if is_classifier(model) else y


def fit_clone(model, X, y, sample_weight=None, **parameters):
    return clone(model).set_params(**parameters).fit(X, y, sample_weight)


def fit_stream(model, X, y, size, sample_weight=None):
    model, options = clone(model), {"classes": np.unique(y)} if is_classifier(model) else {}
    for start in range(0, len(y), size):
        rows = slice(start, start + size)
        model.partial_fit(
            X[rows], y[rows], sample_weight=None if sample_weight is None else sample_weight[rows], **options
        )
    return model


def predict_linear(model, X):
    return X @ model.coef_.T + model.intercept_


def compute_lasso_objective(model, X, y, alpha):
    return np.mean((y - predict_linear(model, X)) ** 2) / 2 + alpha * np.abs(model.coef_).sum()


@parametrize_with_checks(
    [pk.OnlineRegressor(), pk.OnlineClassifier()],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{kind}_data": "one pass is not exact" for kind in ("dense", "sparse")
    },
)
def test_check_estimator(estimator, check):
    check(estimator)


FORMULAS = {
    "squared": lambda s, y: cp.square(y - s) / 2,
    "huber": lambda s, y: cp.huber(y - s, 0.7) / 2,
    "quantile": lambda s, y: cp.maximum(0.8 * (y - s), -0.2 * (y - s)),
    "logistic": lambda s, y: cp.logistic(cp.multiply(1 - 2 * y, s)),
    "hinge": lambda s, y: cp.pos(1 + cp.multiply(1 - 2 * y, s)),
}


@every_model
@pytest.mark.parametrize("is_default", [True, False])
def test_each_loss_approaches_its_stated_objective(model, is_default):
    X, y = make_data(model, 1000)
    X, weights = X * [1, 30, 1, 0.1, 1, 1] + is_default * 50, np.arange(1000) % (1 if is_default else 4) + is_default
    factor, upper = np.array([1, 0, 1, 2, 5, 1]), np.array([1.5, 1, 1, -0.5, 9, 9])
    options = {"l1_ratio": 0.5, "penalty_factor": factor, "bounds": (None, upper), "fit_intercept": False}
    model = clone(model).set_params(alpha=0.02, n_passes=15, **({} if is_default else options))
    model.set_params(**{"delta": 0.7} if model.loss == "huber" else {}).fit(X, y, weights)
    w, b = cp.Variable(6), cp.Variable()
    penalty = cp.norm1(w) if is_default else factor @ (cp.abs(w) / 2 + cp.square(w) / 4)
    objective = weights @ FORMULAS[model.loss](X @ w + b, y) / weights.sum() + 0.02 * penalty
    optimum = solve_with_cvxpy(objective, [] if is_default else [w <= upper, b == 0])
    w.value, b.value = model.coef_.ravel(), np.ravel(model.intercept_)[0]
    assert objective.value == pytest.approx(optimum, rel=5e-3)
    assert is_default or ((w.value <= upper).all() and b.value == 0)


def test_one_pass_over_badly_scaled_columns_recovers_the_support():
    X, y = make_data(MODELS["squared"], 100_000)
    X = X * (scale := np.geomspace(1e-6, 1e6, 6)) + [0, 0, 2000, 1e9, 0, 1e9]
    reference = linear_model.Lasso(0.05).fit(standard := (X - X.mean(axis=0)) / scale, y)
    model = fit_stream(pk.OnlineRegressor(alpha=0.05, penalty_factor=scale), X, y, 5000)
    assert_array_equal(model.selected_, np.flatnonzero(reference.coef_))
    assert_allclose(model.coef_ * scale, reference.coef_, atol=0.01)
    assert np.abs(model.predict(X) - reference.predict(standard)).mean() < 0.02
    assert not hasattr(model, "dual_gap_")


def test_softmax_and_one_versus_rest_with_text_labels():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((20_000, 5))
    codes = (X[:, :3] @ rng.standard_normal((3, 4)) + [0, 1, -2, 0] + rng.gumbel(size=(20_000, 4))).argmax(axis=1)
    labels = np.array(list("abcd"))[codes]
    model, reference = (
        fit_stream(pk.OnlineClassifier(alpha=0), X, labels, 1000),
        linear_model.LogisticRegression(alpha=0),
    )
    assert log_loss(labels, model.predict_proba(X)) < 1.003 * log_loss(
        labels, reference.fit(X, labels).predict_proba(X)
    )
    assert_allclose(
        np.log(model.predict_proba(X)), predict_linear(model, X) - logsumexp(predict_linear(model, X), 1, keepdims=True)
    )
    hinge = pk.OnlineClassifier("hinge", alpha=0.01).fit(X, labels)
    assert_allclose(hinge.coef_[1], fit_clone(hinge, X, labels == "b").coef_[0], atol=0.02)
    assert list(hinge.selected_) == [0, 1, 2] and not hasattr(hinge, "predict_proba")


@pytest.mark.parametrize(("size", "is_shuffled", "excess"), [(1000, True, 0.005), (500, False, 0.01)])
def test_california_housing_as_stored(real_data, size, is_shuffled, excess):
    table = pd.read_csv(real_data / "california_housing.csv").dropna().drop(columns="ocean_proximity")
    table = table.sample(frac=1, random_state=0) if is_shuffled else table  # The file is sorted by county.
    y, X = table.pop("median_house_value").to_numpy(), table.to_numpy()
    model, reference = fit_stream(pk.OnlineRegressor(alpha=100), X, y, size), linear_model.Lasso(100).fit(X, y)
    assert compute_lasso_objective(model, X, y, 100) < (1 + excess) * compute_lasso_objective(reference, X, y, 100)


def test_a9a(real_data):
    X, y = load_svmlight_file(str(real_data / "a9a.svm.gz"))
    model, reference = pk.OnlineClassifier(alpha=1e-3).fit(X, y), pk.LogisticLasso(1e-3, standardize=False).fit(X, y)
    value, optimum = (log_loss(y, m.predict_proba(X)) + 1e-3 * np.abs(m.coef_).sum() for m in (model, reference))
    assert value < 1.005 * optimum and len(model.selected_) < 55


@every_model
def test_units_and_offsets_only_rescale_the_solution(model):
    X, y = make_data(model, 300)
    baseline, y_unit = fit_clone(model, X, y), 1 if is_classifier(model) else 1e-8
    rescaled = fit_clone(model, X * 1e8 + [1e12, 0, 0, 0, 0, 0], y * y_unit + (0 if is_classifier(model) else 1e-5))
    assert_allclose(rescaled.coef_ * 1e8 / y_unit, baseline.coef_, atol=1e-6)


@regressor_and_classifier
def test_containers_dtypes_and_layouts_equal_the_dense_copy(model):
    X, y = make_data(model, 300)
    X = np.c_[np.round(4 * X).clip(0), np.zeros(300), np.full(300, 7)]
    expected, coo = fit_stream(model, X, y, 20), sp.coo_array(X)
    csr = coo.tocsr()
    halves = sp.csr_array((np.repeat(csr.data / 2, 2), np.repeat(csr.indices, 2), 2 * csr.indptr), X.shape)
    for form in (csr, sp.csc_matrix(X), halves, X.astype(np.uint8), np.asfortranarray(X, np.float32), pd.DataFrame(X)):
        assert_allclose(fit_stream(model, form, y, 20).coef_, expected.coef_, atol=1e-9)
    assert halves.nnz == 2 * csr.nnz and not expected.coef_[..., -2:].any()
    assert_allclose(fit_clone(model, coo, y).coef_, fit_clone(model, X, y).coef_, atol=1e-9)


def test_sparse_rows_stay_sparse():
    rng = np.random.default_rng(0)
    X = sp.csr_array((np.ones(60_000), rng.zipf(1.3, 60_000) % 100_000, np.arange(0, 60_001, 30)), (2000, 100_000))
    y = X @ (np.arange(100_000) == 3) > 2
    tracemalloc.start()
    model = pk.OnlineClassifier().fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6 and model.score(X, y) > 0.85


@regressor_and_classifier
def test_single_rows_and_pickles_resume_the_same_stream(model):
    X, y = make_data(model, 800)
    assert fit_stream(model, X, y, 1).score(X, y) > fit_clone(model, X, y).score(X, y) - 0.01
    uninterrupted, resumed = (
        fit_stream(model, X, y, 400),
        pickle.loads(pickle.dumps(fit_stream(model, X[:400], y[:400], 400))),
    )
    assert_array_equal(resumed.partial_fit(X[400:], y[400:]).coef_, uninterrupted.coef_)
    assert_array_equal(uninterrupted.fit(X, y).coef_, fit_clone(model, X, y).coef_)
    assert (fit_clone(model, X, y, random_state=1).coef_ != uninterrupted.coef_).any()


def test_default_alpha_comes_from_the_first_batch_that_varies():
    X, y = make_data(MODELS["squared"], 400)
    alpha_max = np.abs(X[:200].T @ (y[:200] - y[:200].mean())).max() / 200
    assert fit_stream(pk.OnlineRegressor(), X, y, 200).alpha_ == pytest.approx(0.01 * alpha_max)
    model = pk.OnlineClassifier().partial_fit(X[:50], ["a"] * 50, classes=["b", "a"])
    assert model.alpha_ == 0 and set(model.predict(X)) == {"a"}
    assert model.partial_fit(X, np.where(y > 0, "b", "a")).alpha_ > 0


def test_weights_are_relative_across_batches():
    X, y = make_data(MODELS["squared"], 4000)
    is_light = np.arange(4000) // 100 % 2 == 1
    model = fit_stream(pk.OnlineRegressor(), X, y + 10 * is_light, 100, np.where(is_light, 1e-8, 9e-8))
    assert model.intercept_ == pytest.approx(2, abs=0.25)
    labels = np.where(np.arange(4000) // 50 % 2, "heavy", "light")
    model = fit_stream(pk.OnlineClassifier(alpha=1, class_weight={"heavy": 4}), X, labels, 50)
    assert model.predict_proba(X)[:, 0].mean() == pytest.approx(0.8, abs=0.04)
    removed = fit_clone(pk.OnlineRegressor(), np.where(is_light[:, None], 1e300, X), y, ~is_light)
    assert_array_equal(removed.coef_, pk.OnlineRegressor().fit(X[~is_light], y[~is_light]).coef_)


@pytest.mark.parametrize("loss", ["huber", "quantile"])
def test_robust_losses_ignore_outliers(loss):
    X, y = make_data(MODELS["squared"], 10_000, noise=0.01)
    y[::20] = 1e9 * (-1) ** np.arange(500)
    assert_allclose(
        pk.OnlineRegressor(loss, alpha=0).fit(X, y).coef_, TRUE_COEF, atol=0.06 if loss == "huber" else 0.005
    )


def test_a_column_that_is_initially_almost_constant_is_harmless():
    X, y = make_data(MODELS["squared"], 6000)
    X[:1000, 2] *= 1e-6
    assert_allclose(fit_stream(pk.OnlineRegressor(alpha=0), X, y, 500).coef_, TRUE_COEF, atol=0.08)


def test_a_rare_class_is_calibrated():
    X, y = make_data(MODELS["squared"], 30_000, noise=3)
    model = pk.OnlineClassifier().fit(X, y > np.quantile(y, 0.995))
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(0.005, rel=0.25)


@pytest.mark.parametrize("loss", ["squared", "huber", "quantile"])
def test_degenerate_data(loss):
    X, y = make_data(MODELS["squared"], 100)
    for model in (pk.OnlineRegressor(loss).fit(X, np.full(100, 0.1)), pk.OnlineRegressor(loss).fit(X[:1], [0.1])):
        assert not model.coef_.any() and model.intercept_ == 0.1
    for empty in (np.zeros((100, 2)), sp.csr_array((100, 2)), np.full((100, 2), 0.1)):
        assert not pk.OnlineRegressor(loss).fit(empty, y).coef_.any()
    assert not pk.OnlineRegressor(loss, alpha=100).fit(X, y).coef_.any()
    assert list(pk.OnlineRegressor(loss, alpha=0.1, positive=True).fit(X, y).coef_[:2] > 0) == [True, False]


@regressor_and_classifier
def test_a_failed_call_names_its_cause_and_changes_nothing(model):
    X, y = make_data(model, 100)
    frame = pd.DataFrame(X, columns=list("abcdef"))
    model = fit_clone(model, frame, y)
    failures = [
        ("inf", {}, frame.mask(frame > 2, np.inf), y), ("too large", {}, frame * 1e200, y), ("y", {}, frame, y[1:]),
        ("feature names", {}, frame.iloc[:, ::-1], y), ("alpha", {"alpha": -1}, frame, y),
        ("loss", {"loss": "cubic"}, frame, y), ("fit_intercept", {"fit_intercept": False}, frame, y),
        ("y", {}, frame, y + 1 if is_classifier(model) else y * np.inf),
    ]  # fmt: skip
    for message, parameters, invalid_X, invalid_y in failures:
        copy = pickle.loads(pickle.dumps(model)).set_params(**parameters)
        before = pickle.dumps(copy)
        with pytest.raises(ValueError, match=message):
            copy.partial_fit(invalid_X, invalid_y)
        assert pickle.dumps(copy) == before
    assert {"a", "b"} <= set(model.partial_fit(frame, y).selected_)


def test_classes_are_declared_once():
    X, y = make_data(MODELS["logistic"], 50)
    with pytest.raises(ValueError, match="classes must be given"):
        pk.OnlineClassifier().partial_fit(X, y)
    with pytest.raises(ValueError, match="classes must stay"):
        pk.OnlineClassifier().partial_fit(X, y, [0, 1]).partial_fit(X, y, [0, 1, 2])
    with pytest.raises(ValueError, match="class_weight"):
        pk.OnlineClassifier(class_weight="balanced").partial_fit(X, y, [0, 1])
