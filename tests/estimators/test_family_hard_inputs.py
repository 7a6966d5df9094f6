"""Invariants of the GLM, group and piecewise-linear estimators on degenerate, badly scaled and invalid input."""

import functools
import itertools
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.datasets import load_svmlight_file
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.model_selection import PredefinedSplit

import proxkit as pk
from tests.estimators.objectives import Objective
from tests.estimators.test_hard_inputs import create_sparse_variants, measure_peak_memory, replace_last_entry
from tests.reference import H, generate_correlated_data

MODELS = {
    "logistic": pk.LogisticLasso(0.02),
    "multinomial": pk.LogisticLasso(0.02),
    "grouped logistic": pk.LogisticLasso(0.02, groups=2),
    "poisson": pk.PoissonLasso(0.05),
    "huber": pk.HuberLasso(0.05),
    "group": pk.GroupLasso(2, alpha=0.05),
    "sparse group": pk.GroupLasso(2, alpha=0.05, l1_ratio=0.4),
    "multi-task": pk.MultiTaskLasso(0.05),
    "quantile": pk.QuantileRegressor(0.31, alpha=0.02),
    "svm": pk.LinearSVC(0.7),
    "l1 svm": pk.LinearSVC(0.7, penalty="l1"),
}
# These have further hard inputs in their own test modules.
SPECIALIZED_MODELS = {
    "tweedie": pk.TweedieLasso(0.05, power=1.4),
    "cox": pk.CoxLasso(0.03, ties="breslow"),
    "mcp": pk.Lasso(0.2, penalty="mcp"),
}
ALL_MODELS, LOG_LINK_MODELS = MODELS | SPECIALIZED_MODELS, ("poisson", "tweedie")
SPARSE_MODELS = [name for name in MODELS if name != "svm"]
each_model = pytest.mark.parametrize("name", MODELS)
each_model_or_specialized = pytest.mark.parametrize("name", ALL_MODELS)
each_sparse_model = pytest.mark.parametrize("name", SPARSE_MODELS)
each_storage = pytest.mark.parametrize("to_storage", [np.array, sp.csr_array])


def create_test_case(name, n=41, p=6, **options):
    X, y = (np.round(part * 1024) / 1024 for part in generate_correlated_data(n, p, noise=1.5))  # Makes shifts exact.
    model = clone(ALL_MODELS[name]).set_params(**{"standardize": False} | options)  # Raw columns are the harder case.
    if is_classifier(model):
        y = y.argsort().argsort() * (3 if name == "multinomial" else 2) // (n + 4)
    elif name in LOG_LINK_MODELS:
        y = np.floor(np.exp(np.clip(y / 3, -3, 3)))
    elif name == "cox":
        y = np.c_[np.round(y), np.arange(n) % 4 < 3]
    elif name == "multi-task":
        y = np.c_[y, X[:, 1] - y[::-1]]
    return model, X, y


def clone_with_alpha(model, alpha, weight_sum):
    return clone(model).set_params(**{"C": 1 / (weight_sum * alpha)} if hasattr(model, "C") else {"alpha": alpha})


def compute_alpha_max(model, X, y, weights=None):
    return pk.fit_path(model, X, y, alphas=1, sample_weight=weights).alphas[0]


def assert_same_objective(expected, actual, X, y, rtol=3e-6):
    """Minimizers need not be unique, so two fits are compared by their objective."""
    objective = Objective(expected, X, y)
    assert_allclose(
        *(objective.evaluate(expected.alpha_, fit.coef_, fit.intercept_) for fit in (expected, actual)), rtol=rtol
    )


@pytest.mark.parametrize("name", [*MODELS, "tweedie"])
@pytest.mark.parametrize("shape", [(200, 40), (60, 400)])
def test_max_iter_warns_and_returns_a_valid_gap(name, shape):
    model, X, y = create_test_case(name, *shape, max_iter=1)
    with pytest.warns(pk.ConvergenceWarning, match="max_iter") as caught:
        model.fit(X, y)
    assert len(caught) == 1 and caught[0].filename == __file__
    Objective(model, X, y).check_fit(tol=1)


@pytest.mark.parametrize("name", [*SPARSE_MODELS, "tweedie"])
@each_storage
def test_tiny_penalty_on_wide_data(name, to_storage):
    model, X, y = create_test_case(name, 24, 120)
    model = clone_with_alpha(model, 1e-6 * compute_alpha_max(model, X, y), 24).fit(to_storage(X), y)
    Objective(model, X, y).check_fit()
    if name in ("logistic", "poisson", "huber", "quantile", "l1 svm"):
        assert len(model.selected_) <= 23


@functools.cache
def fit_unscaled_search(name):
    model, X, y = create_test_case(name, tol=1e-10)
    return pk.PathCV(model, alphas=8, cv=3).fit(X, y)


@pytest.mark.parametrize("name", [*MODELS, "tweedie"])
@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e-8, 1e8), (1e8, 1e-8), (1e-8, 1e-8), (1e8, 1e8)])
def test_grid_alpha_and_coefficients_scale_with_the_units(name, x_unit, y_unit):
    model, X, y = create_test_case(name, tol=1e-10)
    y_unit = 1 if is_classifier(model) else y_unit
    reference, scaled = fit_unscaled_search(name), pk.PathCV(model, alphas=8, cv=3).fit(X * x_unit, y * y_unit)
    alpha_unit = {"quantile": 1, "svm": x_unit}.get(name, y_unit ** (2 - getattr(model, "power", 1)))
    assert_allclose(scaled.alphas_ / reference.alphas_, x_unit * alpha_unit, rtol=1e-8)
    assert_allclose(scaled.alpha_ / scaled.alphas_[0], reference.alpha_ / reference.alphas_[0])
    coef = scaled.coef_ * x_unit / (1 if name in LOG_LINK_MODELS else y_unit)
    intercept = scaled.intercept_ - np.log(y_unit) if name in LOG_LINK_MODELS else scaled.intercept_ / y_unit
    Objective(reference.estimator_, X, y).check(reference.alpha_, coef, intercept, 1e-12)


@each_model_or_specialized
@each_storage
@pytest.mark.parametrize("offset", [2000.0, 1e9])
def test_shifting_the_data_changes_only_the_intercept(name, to_storage, offset):
    model, X, y = create_test_case(name, tol=1e-10)
    X_shifted = X + offset * (np.arange(6) < 2)
    y_shift = 0 if is_classifier(model) or name in (*LOG_LINK_MODELS, "cox") else offset
    reference, shifted = clone(model).fit(X, y), clone(model).fit(to_storage(X_shifted), y + y_shift)
    assert_allclose(shifted.coef_, reference.coef_, atol=1e-6)
    scores = "decision_function" if is_classifier(model) else "predict"
    actual, expected = getattr(shifted, scores)(X_shifted) - y_shift, getattr(reference, scores)(X)
    if name == "multinomial":
        actual, expected = actual - actual[:, :1], expected - expected[:, :1]
    elif name == "cox":
        actual, expected = actual - actual[0], expected - expected[0]
    assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("name", [*MODELS, "tweedie", "mcp"])
@each_storage
@pytest.mark.parametrize("alpha_fraction", [1e-2, 1e-7, 1e-13])
def test_columns_with_different_scales(name, to_storage, alpha_fraction):
    model, X, y = create_test_case(name, 80)
    X = X * np.array([1e-6, 1e6, 1e3, 1, 1e-3, 1e5])
    model = clone_with_alpha(model, alpha_fraction * compute_alpha_max(model, X, y), 80).fit(to_storage(X), y)
    Objective(model, X, y).check_fit()


@each_sparse_model
@each_storage
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"standardize": True},
        {"positive": True},
        {"fit_intercept": False},
        {"penalty_factor": np.r_[0, 0, np.linspace(0.5, 2, 58)]},
        {"bounds": (-0.1, np.r_[0, np.full(59, 0.2)])},
        {"warm_start": True},
    ],
    ids=lambda options: "".join(options),
)
def test_alpha_max_is_the_threshold(name, to_storage, options):
    model, X, y = create_test_case(name, 70, 60, **options)
    weights = np.random.default_rng(1).integers(0, 4, 70)
    alpha_max, unpenalized_count = (
        compute_alpha_max(model, to_storage(X), y, weights),
        2 * ("penalty_factor" in options),
    )
    for factor in (0.99, 1, 3):
        model.set_params(**clone_with_alpha(model, alpha_max * factor, weights.sum()).get_params()).fit(
            to_storage(X), y, weights
        )
        assert np.atleast_2d(model.coef_)[:, unpenalized_count:].any() == (factor < 1)
    Objective(model, X, y, weights).check_fit(tol=1e-9)


@pytest.mark.parametrize(
    ("model", "y", "intercept"),
    [
        (pk.LogisticLasso(1), [1, 0, 0, 0], np.log(1 / 3)),
        (pk.LogisticLasso(1, class_weight="balanced"), [1, 0, 0, 0], 0),
        (pk.LogisticLasso(1), ["a", "a", "b", "c"], np.log(2) * np.array([2, -1, -1]) / 3),
        (pk.PoissonLasso(9), [1, 0, 2, 7], np.log(2.5)),
        (pk.HuberLasso(9, delta=1), [0, 0.5, 1, 70], 5 / 6),
        (pk.QuantileRegressor(0.6, alpha=9), [1, 0, 2, 7], 2),
        (pk.LinearSVC(1e-3, penalty="l1"), [1, 0, 0, 0], -1),
        (pk.GroupLasso(2, alpha=9), [1, 0, 2, 7], 2.5),
    ],
)
def test_intercept_only_model(model, y, intercept):
    model.fit(H, y)
    assert not model.coef_.any()
    assert_allclose(model.intercept_, intercept, atol=1e-12)


@each_model_or_specialized
def test_sparse_formats_match_dense_and_are_not_modified(name):
    model, X, y = create_test_case(name)
    X[X < 0] = 0
    dense = clone(model).fit(X, y)
    for variant in create_sparse_variants(X):
        nonzero_count = variant.nnz
        assert_same_objective(dense, clone(model).fit(variant, y), X, y, rtol=1e-10)
        assert variant.nnz == nonzero_count
        assert_allclose(variant.toarray(), X)


@each_model_or_specialized
@each_storage
def test_integer_weights_are_repeated_rows(name, to_storage):
    model, X, y = create_test_case(name, 61, standardize=True, tol=1e-11)
    counts, folds = np.random.default_rng(2).integers(0, 4, len(y)), np.arange(len(y)) % 3
    repeated = [np.repeat(part, counts, axis=0) for part in (X, y, folds)]
    X[counts == 0], y[counts == 0] = 1e300, 99 if is_classifier(model) else -1e300
    assert_same_objective(
        clone(model).fit(*repeated[:2]), clone(model).fit(to_storage(X), y, counts), *repeated[:2], 1e-9
    )
    weighted = pk.PathCV(model, PredefinedSplit(folds), alphas=6).fit(to_storage(X), y, counts)
    reference = pk.PathCV(model, PredefinedSplit(repeated[2]), alphas=6).fit(*repeated[:2])
    assert_allclose(weighted.alphas_, reference.alphas_, rtol=1e-9)
    if name not in ("quantile", "svm", "l1 svm"):  # Their folds may have several minimizers, with different scores.
        assert_allclose(weighted.cv_mean_, reference.cv_mean_, rtol=1e-4)


@each_model
@each_storage
@pytest.mark.parametrize(
    "kind", ["zero matrix", "constant columns", "duplicates", "one column", "constant y", "one row"]
)
@pytest.mark.parametrize("has_default_alpha", [False, True])
def test_degenerate_data_give_the_exact_answer(name, to_storage, kind, has_default_alpha):
    model, X, y = create_test_case(name)
    if has_default_alpha and model._has_default_alpha and hasattr(model, "alpha"):
        model.set_params(alpha=None)
    X, y = {
        "zero matrix": (0 * X, y),
        "constant columns": (np.c_[X, np.zeros(len(y)), np.full(len(y), 0.1)], y),
        "duplicates": (np.c_[X, X, -X], y),
        "one column": (X[:, :1], y),
        "constant y": (X, 0 * y + 3),
        "one row": (X[:1], y[:1] + 1),
    }[kind]
    if kind == "one column" and getattr(model, "groups", None):
        model.set_params(groups=1)
    if kind in ("constant y", "one row") and is_classifier(model):
        with pytest.raises(ValueError, match="at least two classes"):
            model.fit(to_storage(X), y)
        return
    Objective(model.fit(to_storage(X), y), X, y).check_fit(tol=1e-9)
    if kind in ("zero matrix", "constant y", "one row", "constant columns"):
        assert not model.coef_[..., -2:].any()


@pytest.mark.parametrize("name", [name for name in MODELS if "svm" not in name])
@each_storage
@pytest.mark.parametrize("options", [{"alpha": 0}, {"penalty_factor": [0, 0, 0, 1, 1, 0, 0, 0]}])
def test_unpenalized_features_stop_on_a_valid_gap(name, to_storage, options):
    model, X, y = create_test_case(name, 900, 5, **options)
    X = np.c_[X, np.eye(3)[np.arange(900) % 3]]  # With the intercept, a full set of dummies is dependent.
    Objective(model.fit(to_storage(X), y), X, y).check_fit()


SEPARABLE = np.array([[-2, 1], [-1, -1], [0, 1], [0, -1], [1, 0.5], [2, -1.0]])


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (pk.LogisticLasso(0), [0, 0, 0, 0, 1, 1]),
        (pk.LogisticLasso(0, bounds=([-np.inf, 0], [np.inf, 0])), [0, 0, 0, 1, 1, 1]),  # Quasi-complete separation.
        (pk.LogisticLasso(0.1, penalty_factor=[0, 1]), [0, 0, 0, 0, 1, 1]),
        (pk.LogisticLasso(0), [0, 0, 1, 1, 2, 2]),
        (pk.LogisticLasso(0.05, relax=True), [0, 0, 0, 0, 1, 1]),
        (pk.PoissonLasso(0), [0, 0, 0, 0, 0, 4]),
    ],
)
def test_separable_data_have_no_optimum_without_a_penalty(model, y):
    with pytest.warns(pk.ConvergenceWarning, match="No optimum exists") as caught:
        model.fit(SEPARABLE, y)
    assert len(caught) == 1 and np.isfinite(model.coef_).all()


@pytest.mark.parametrize("alpha", [1e-4, 1e-9])
@pytest.mark.parametrize("options", [{}, {"groups": 2}, {"l1_ratio": 0}])
def test_separable_data_at_a_small_alpha(alpha, options):
    y = [0, 0, 0, 0, 1, 1]
    Objective(pk.LogisticLasso(alpha, standardize=False, **options).fit(SEPARABLE, y), SEPARABLE, y).check_fit()


def test_a_bound_gives_separable_data_an_optimum():
    model = pk.LogisticLasso(0, bounds=(-40, 40)).fit(SEPARABLE, [0, 0, 0, 0, 1, 1])
    assert model.coef_[0, 0] == 40


def test_a_rare_class():
    X, _ = generate_correlated_data(3000, 8)
    y = np.where(np.arange(3000) < 3, "rare", "usual")
    Objective(pk.LogisticLasso(1e-5).fit(X, y), X, y).check_fit()
    for model in (
        pk.LogisticLassoCV(),
        pk.LogisticLassoCV(cv=4),
        pk.PathCV(pk.LinearSVC(), PredefinedSplit(np.arange(3000) // 1500)),
    ):
        with pytest.raises(ValueError, match="class 'rare' of y has 3 sample"):
            model.fit(X, y)


@each_model
def test_dtypes_and_layouts_equal_the_float64_copy(name):
    model, X, y = create_test_case(name, standardize=True)
    X = np.clip(X * 30 + 128, 0, 255).astype(int)
    read_only = X.astype(float)
    read_only.flags.writeable = False
    variants = [
        X,
        X.astype(np.uint8),
        X.astype(np.float32),
        X.astype(">f8"),
        X > 128,
        read_only,
        np.asfortranarray(read_only),
    ]
    for variant in [*variants, np.repeat(read_only[::-1], 2, axis=1)[::-1, ::2], X.tolist(), sp.csr_array(X > 128)]:
        reference = np.array(variant.toarray() if sp.issparse(variant) else variant, dtype=float, order="C")
        fitted = clone(model).fit(variant, y.tolist())
        assert fitted.coef_.dtype == np.float64
        assert_same_objective(fitted, clone(model).fit(reference, y), reference, y, rtol=1e-10)


@each_model_or_specialized
def test_invalid_data_error_names_the_argument_and_keeps_the_previous_fit(name):
    model, X, y = create_test_case(name)
    previous_predictions = clone(model).fit(X, y).predict(X)
    invalid_values = {
        "X": [
            *(replace_last_entry(X, value) for value in (np.nan, np.inf, 1e200, 1j)),
            sp.csr_array(replace_last_entry(X, np.nan)),
            X[0],
        ],
        "y": [replace_last_entry(y, np.nan), replace_last_entry(y, np.inf), y[:-1], None, np.ones((len(y), 2, 2))],
        "sample_weight": [
            *(replace_last_entry(np.ones(len(y)), value) for value in (-1.0, np.nan)),
            np.zeros(len(y)),
            [1, 2],
        ],
    }
    if is_classifier(model):
        invalid_values["y"] += [
            y + 0.5,
            ["a"] * (len(y) - 1) + [None],
            pd.array(["a", "b"] * 20 + [None], dtype="string"),
        ]
    elif name in LOG_LINK_MODELS:
        invalid_values["y"] += [y - 1, 0 * y]
    model.fit(X, y)
    for argument, values in invalid_values.items():
        for value in values:
            with pytest.raises(ValueError, match=rf"\b{argument}\b"):
                model.fit(**{"X": X, "y": y, argument: value})
            assert_array_equal(model.predict(X), previous_predictions)


@pytest.mark.parametrize(
    ("parameter", "values"),
    {
        "alpha": [-1, np.nan, "1", [1, 2]],
        "C": [0, -1, np.inf, None],
        "l1_ratio": [-0.1, 1.1],
        "groups": [0, 4, [1, 2], [[0, 9]], [[0, 0]], [0, 1, np.nan, 1, 2, 2], [], 2.5],
        "power": [0.5, 3, np.nan],
        "ties": ["exact"],
        "delta": [0, -1, np.nan],
        "quantile": [0, 1, [], [0.5, 2], [[0.5]], np.nan, "median"],
        "penalty": ["l3", None],
        "loss": ["squared_hinge"],
        "class_weight": ["auto", {0: -1}, {"zero": 2}, [1, 2]],
        "penalty_factor": [[1, 1], [-1] * 6],
        "bounds": [(1, 0)],
        "relax": ["yes"],
        "tol": [-1],
        "max_iter": [0],
    }.items(),
)
def test_invalid_parameter_error_names_the_parameter(parameter, values):
    names = [name for name, model in ALL_MODELS.items() if parameter in model.get_params()]
    assert names
    for name, value in itertools.product(names, values):
        model, X, y = create_test_case(name, **{parameter: value})
        with pytest.raises(ValueError, match=parameter):
            model.fit(X, y)


@each_model_or_specialized
def test_frame_and_array_give_the_same_fit(name):
    model, X, y = create_test_case(name)
    table = pd.DataFrame(X, columns=list("abcdef"))
    frame_fit, reference = (
        clone(model).fit(table, pd.DataFrame(y) if y.ndim > 1 else pd.Series(y)),
        clone(model).fit(X, y),
    )
    assert_allclose(frame_fit.coef_, reference.coef_, atol=1e-9)
    assert list(frame_fit.selected_) == ["abcdef"[j] for j in reference.selected_]
    with pytest.raises(ValueError, match="feature names"):
        frame_fit.predict(table[list("bacdef")])


@each_model_or_specialized
def test_every_parameter_has_an_effect(name):
    model, X, y = create_test_case(name, 200, 40)
    changes = {
        "alpha": 0.011, "C": 0.1, "l1_ratio": 0.7, "groups": 4, "delta": 0.1, "quantile": 0.8, "fit_intercept": False,
        "penalty": {"svm": "l1", "l1 svm": "l2"}.get(name, "adaptive"), "power": 1.8,
        "ties": "efron",
        "class_weight": {0: 3}, "standardize": True, "positive": True,
        "penalty_factor": np.linspace(0, 3, 40), "bounds": (-0.1, 0.1), "relax": True, "tol": 0.5, "max_iter": 1,
    }  # fmt: skip
    ignored = {"copy_X", "precompute", "selection", "random_state", "solver", "solver_options", "dual", "loss"}
    assert set(model.get_params()) <= {*changes, *ignored, "warm_start", "gamma"}
    if name == "mcp":  # On least squares, one iteration at each alpha of the continuation is enough.
        changes["gamma"] = 9.0
        del changes["max_iter"]
    reference = clone(model).fit(X, y)
    for parameter in changes.keys() & model.get_params():
        values = [changes[parameter], *[1e-13] * (parameter == "tol")]  # One step may pass several tolerances.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pk.ConvergenceWarning)
            others = [clone(model).set_params(**{parameter: value}).fit(X, y) for value in values]
        assert any((other.coef_ != reference.coef_).any() for other in others), parameter
    # An interior-point method uses a warm start only for its working set, and MCP always starts from alpha_max.
    if name not in ("quantile", "svm", "l1 svm", "mcp"):
        assert reference.n_iter_ > reference.set_params(warm_start=True).fit(X, y).n_iter_


@each_model
def test_sparse_input_is_not_densified(name):
    rng = np.random.default_rng(0)
    X = sp.random_array((30_000, 30_000), density=1e-4, format="csr", rng=rng)
    model, _, y = create_test_case(name, 30_000)
    is_high = np.reshape(y, (30_000, -1))[:, :1] > np.mean(y)
    X = sp.hstack([sp.csr_array(is_high * rng.random((30_000, 2))), X], format="csr")
    assert measure_peak_memory(lambda: pk.fit_path(model, X, y, alphas=3, eps=0.3)) < 200e6


@each_model
def test_peak_memory_is_linear_in_the_row_count(name):
    (model, *small), (_, *large) = create_test_case(name, 60_000), create_test_case(name, 120_000)
    model.fit(*small)
    peaks = [measure_peak_memory(lambda data=data: model.fit(*data)) for data in (small, large)]
    assert peaks[1] < 2.3 * peaks[0]


@pytest.mark.parametrize("seed", range(12))
def test_large_blocks_of_dummies_that_are_barely_penalized(seed):
    """Their Hessian is singular, and large enough for single precision."""
    rng = np.random.default_rng(seed)
    X = np.hstack([np.eye(size)[rng.integers(size, size=3000)] for size in (2, 8, 30, 40, 40, 40)])
    probability = 1 / (1 + np.exp(-X @ rng.standard_normal(160) / 4))
    y = rng.poisson(2 * probability) if seed % 3 == 0 else rng.binomial(1 + seed % 3 // 2, probability)
    model_class = pk.PoissonLasso if seed % 3 == 0 else pk.LogisticLasso
    options = [{"alpha": 0}, {"alpha": 1e-9}, {"alpha": 1e-9, "l1_ratio": 0}, {"alpha": 1e-8, "groups": 4}][seed % 4]
    model = model_class(standardize=False, **options).fit(sp.csr_array(X) if seed % 5 < 2 else X, y)
    baseline = PoissonRegressor(alpha=1e-9) if model_class is pk.PoissonLasso else LogisticRegression(alpha=1e-5)
    baseline.set_params(
        solver="newton-cg" if model_class is pk.LogisticLasso else "lbfgs", tol=1e-10, max_iter=5000
    ).fit(X, y)
    objective = Objective(model, X, y)
    actual, expected = (objective.evaluate(model.alpha_, fit.coef_, fit.intercept_) for fit in (model, baseline))
    assert actual - expected <= model.dual_gap_ + 1e-13 <= 1e-6 * actual


@functools.cache
def load_a9a(directory):
    return load_svmlight_file(str(directory / "a9a.svm.gz"))


@pytest.mark.parametrize("row_count", [300, 1000, 2000, 32_561])
def test_rare_dummies_of_a_real_table_have_no_optimum(real_data, row_count):
    X, y = (part[:row_count] for part in load_a9a(real_data))
    X = X.toarray()
    for model, target in ((pk.LogisticLasso(0), y), (pk.PoissonLasso(0), y + 1)):
        weakly_penalized = clone(model).set_params(alpha=1e-7).fit(X, target)
        for to_storage in (np.array, sp.csr_array):
            with pytest.warns(pk.ConvergenceWarning, match="No optimum exists"):
                model.fit(to_storage(X), target)
            objective = Objective(model, X, target)
            actual, expected = (objective.evaluate(0, fit.coef_, fit.intercept_) for fit in (model, weakly_penalized))
            assert actual <= expected * (1 + 1e-6) and np.abs(model.coef_).max() < 1e4


def test_ambiguous_penalty_factor_is_rejected():
    with pytest.raises(ValueError, match="per feature or per group"):
        pk.GroupLasso([[1], [0]], penalty_factor=[0, 1]).fit(H, [1, 2, 3, 5])


def test_linearly_inseparable_class_selects_no_feature():
    X = np.c_[[-2, -1.5, 0, 0.1, 1, 2.5], [0.3, -0.2, 0.1, 0, 0.4, -0.3]]
    assert not pk.LinearSVC().fit(X, [0, 0, 1, 1, 2, 2]).coef_[1].any()


def test_default_svm_grid_extends_until_the_minority_class_is_predicted(real_data):
    table = pd.get_dummies(pd.read_csv(real_data / "california_housing.csv").dropna())[::14]
    is_expensive = table.pop("median_house_value") > 4.5e5
    assert pk.PathCV(pk.LinearSVC()).fit(table, is_expensive).predict(table).sum() > 30


@pytest.mark.parametrize("offset", [0.0, 1e9])
def test_unfinished_nearly_exact_fit_warns_at_any_offset(offset):
    X = np.random.default_rng(0).standard_normal((60, 8))
    with pytest.warns(pk.ConvergenceWarning, match="max_iter"):
        pk.QuantileRegressor(alpha=0.01, max_iter=1).fit(X, 1e-5 * X.sum(axis=1) + offset)
