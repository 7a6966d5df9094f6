"""The cases of the sweep. Each maps a size to two calls: the timed one, and one pass over its data.

A fit is at a thirtieth of the first alpha of its path, or for the L2 SVM at a 900th.
"""

import functools

import numpy as np
import pandas as pd
import scipy.ndimage
from sklearn.base import clone

import proxkit as pk
from benchmarks.data import draw_response, make_one_hot
from benchmarks.imaging import load_photograph, make_blurred_image, make_low_rank, make_ratings


def _select_by_size(size, *choices):
    return choices[("tiny", "medium", "large").index(size)]


@functools.cache
def make_survey(size):
    """Tall: skewed measurements in units 100 times apart, in correlated blocks of four, and binary columns."""
    rng, (n, p) = np.random.default_rng(11), _select_by_size(size, (80, 8), (8000, 120), (80_000, 120))
    X = np.repeat(rng.standard_normal((n, p // 4)), 4, axis=1) + 0.5 * rng.standard_normal((n, p))
    X[:, ::2], X[:, 1::4] = np.exp(X[:, ::2] / 2) * 10 ** rng.uniform(-1, 1, p // 2), X[:, 1::4] > 0.8
    return X


@functools.cache
def make_assay(size):
    """Wide: ten hidden factors, and heavy-tailed noise."""
    rng, (n, p) = np.random.default_rng(12), _select_by_size(size, (40, 60), (180, 3000), (180, 30_000))
    return 7 + rng.standard_normal((n, 10)) @ rng.standard_normal((10, p)) / 3 + rng.standard_t(5, (n, p))


@functools.cache
def make_clicks(size):
    """Sparse: twenty categories per row, one-hot, whose levels follow a power law."""
    return make_one_hot(*_select_by_size(size, (200, 4), (15_000, 200), (150_000, 2000)), seed=13)[0]


DESIGNS = {"survey": make_survey, "assay": make_assay, "clicks": make_clicks}


@functools.cache
def _draw_target(kind, make_design, size):
    X, rng = make_design(size), np.random.default_rng(21)
    model = {"counts": "poisson", "classes": "multinomial"}.get(kind, "multi-task")
    y = draw_response(model, X, support=min(X.shape[1] // 2, 20), seed=14)[1]
    risks = np.exp(y.reshape(len(y), -1)[:, 0].clip(-4, 4))
    targets = {
        "real": lambda: y[:, 0],
        "binary": lambda: y[:, 0] > 0.3,
        "amounts": lambda: rng.gamma(rng.poisson(risks**0.5 / np.e) * 2.0, 300.0),
        "survival": lambda: np.c_[np.ceil(rng.exponential(100 / risks)), rng.random(len(y)) < 0.6],
    }
    return targets.get(kind, lambda: y)()


MODELS = {  # The estimator, its response, and for some the same loss and penalty as functions.
    "Lasso": (lambda p: pk.Lasso(), "real", lambda X, y: (pk.LeastSquares(X, y), pk.L1())),
    "Elastic net": (lambda p: pk.ElasticNet(l1_ratio=0.2), "real", None),
    "Logistic": (lambda p: pk.LogisticLasso(), "binary", lambda X, y: (pk.Logistic(X, 2.0 * y - 1), pk.L1())),
    "Multinomial": (lambda p: pk.LogisticLasso(), "classes", None),
    "Poisson": (lambda p: pk.PoissonLasso(), "counts", None),
    "Tweedie": (lambda p: pk.TweedieLasso(power=1.5), "amounts", None),
    "Cox": (lambda p: pk.CoxLasso(), "survival", None),
    "MCP": (lambda p: pk.Lasso(penalty="mcp"), "real", None),
    "MCP logistic": (lambda p: pk.LogisticLasso(penalty="mcp"), "binary", None),
    "Huber": (lambda p: pk.HuberLasso(), "real", lambda X, y: (pk.Huber(0.7).compose(X, y), pk.L1())),
    "Group": (lambda p: pk.GroupLasso(4), "real", lambda X, y: (pk.LeastSquares(X, y), 2 * pk.GroupL2(4))),
    "Multi-task": (lambda p: pk.MultiTaskLasso(), "multi-task", None),
    "Quantile": (lambda p: pk.QuantileRegressor(0.7), "real", lambda X, y: (pk.Pinball(0.7).compose(X, y), pk.L1())),
    "SVM": (lambda p: pk.LinearSVC(), "binary", None),
    "L1 SVM": (lambda p: pk.LinearSVC(penalty="l1"), "binary", None),
    "Sorted L1": (lambda p: pk.SparseGLM("squared", pk.SortedL1(np.linspace(2, 1, p))), "real", None),
    "Fused logistic": (lambda p: pk.SparseGLM("logistic", pk.L1() + pk.TotalVariation()), "binary", None),
}


def _build_fit_calls(name, make_design, interface, size):
    (make, kind, terms), X = MODELS[name], make_design(size)
    y, model = _draw_target(kind, make_design, size), make(X.shape[1]).set_params(standardize=False)  # As in the sums.
    if interface in ("fit", "minimize"):
        alpha = pk.fit_path(model, X, y, 1).alphas[0] / 30
        C = 1 / (len(y) * alpha / (30 if name == "SVM" else 1))
        model.set_params(**{"C": C} if "SVM" in name else {"alpha": alpha})

    def minimize_sum():
        loss, penalty = terms(X, y)
        return pk.minimize(loss + len(y) * alpha * penalty)

    calls = {
        "fit": lambda: clone(model).fit(X, y),
        "path": lambda: pk.fit_path(model, X, y),
        "CV": lambda: pk.PathCV(model).fit(X, y),
        "minimize": minimize_sum,
    }
    return calls[interface], lambda: X @ np.ones(X.shape[1])


def _build_default_fit_calls(create_model, kind, make_design, size):
    X, y = make_design(size), _draw_target(kind, make_design, size)
    return lambda: create_model().fit(X, y), lambda: X @ np.ones(X.shape[1])


def _make_frame(n):
    """Six numeric columns with missing values, and text columns of 3, 12 and n / 40 levels."""
    rng = np.random.default_rng(22)
    values, level_counts = rng.standard_normal((n, 6)) * 10.0 ** np.arange(6), (3, 12, n // 40)
    frame, y = pd.DataFrame(np.where(rng.random((n, 6)) < 0.03, np.nan, values)).add_prefix("x"), values[:, 0].copy()
    for count in level_counts:
        codes = (count * rng.random(n) ** 2).astype(int)
        frame[f"factor{count}"], y = np.char.add("level", codes.astype(str)), y + rng.laplace(size=count)[codes] / 2
    return values, frame, y + rng.standard_normal(n)


FRAME_FITS = {
    "lasso CV": lambda data: pk.LassoCV(standardize=True).fit(*data[1:]),
    "logistic CV": lambda data: pk.LogisticLassoCV().fit(data[1], data[2] > 0),
    "factor groups, fit": lambda data: pk.GroupLasso("columns").fit(*data[1:]),
    "factor groups, logistic path": lambda data: pk.fit_path(pk.LogisticLasso(groups="columns"), data[1], data[2] > 0),
}


def _define_case(call, make, *shapes):
    def build_calls(size):
        data = make(_select_by_size(size, *shapes))
        return lambda: call(data), (data[0] if isinstance(data, tuple) else data).sum

    return build_calls


def _make_drift(n):
    rng = np.random.default_rng(15)
    return np.cumsum(rng.standard_t(2, n) * (rng.random(n) < 0.02)) + rng.standard_normal(n)


def _load_flower(shape):
    return load_photograph(shape, 0.04, "flower.jpg")


def _make_volume(shape):
    rng = np.random.default_rng(16)
    return (scipy.ndimage.gaussian_filter(rng.standard_normal(shape), 3) > 0) + 0.3 * rng.standard_normal(shape)


def _make_regression(shape):
    rng = np.random.default_rng(17)
    A = rng.standard_normal(shape) + 0.3 * rng.standard_normal((shape[0], 1))
    return A, A @ np.repeat(rng.random(shape[1] // 10) < 0.3, 10) + rng.laplace(size=shape[0])


def _make_incomplete(shape):
    table = make_low_rank(shape, 4, 18, noise=0.5)
    return np.where(np.random.default_rng(19).random(shape) < 0.3, table, np.nan)


def _make_ratings(n):
    return make_ratings((n, n // 3), 40 * n, rank=3)


def _fit_completion(X):
    return pk.MatrixCompletion().fit(X)


def _build_black_box(A, b):
    return pk.Nonsmooth(lambda x: np.abs(A @ x - b).sum(), lambda x: A.T @ np.sign(A @ x - b))


def _minimize_completion(table):
    observed = pk.Mask(~np.isnan(table))
    penalty = 0.5 * sum(table.shape) ** 0.5 * pk.Nuclear()
    return pk.minimize(pk.LeastSquares(observed, table[observed.keep]) + penalty, tol=1e-4)


def _fit_graphical_lasso(data):
    covariance = np.cov(data[0].T)
    objective = pk.NegativeLogDet() + pk.Linear(covariance) + 0.1 * pk.L1()
    return pk.minimize(objective, np.eye(len(covariance)))


def _define_sum(objective, *shapes):
    return _define_case(
        lambda data: pk.minimize(objective(*data), np.zeros(data[0].shape[1])), _make_regression, *shapes
    )


SIGNALS, IMAGES = (200, 50_000, 500_000), ((24, 30), (300, 450), (950, 1420))
MATRICES, TALL = ((30, 20), (900, 250), (9000, 250)), ((40, 10), (1500, 150), (15_000, 150))
COVARIANCE_SAMPLES = (40, 10), (400, 80), (1200, 250)
CASES = {
    **{
        f"{name}, {design}, {interface}": functools.partial(_build_fit_calls, name, make_design, interface)
        for name, (*_, terms) in MODELS.items()
        for design, make_design in DESIGNS.items()
        for interface in ("fit", "path", "CV", "minimize")
        if terms or interface != "minimize"
    },
    **{
        f"{name}, {design}": functools.partial(_build_default_fit_calls, create_model, kind, make_design)
        for name, create_model, kind in (
            ("Online", pk.OnlineClassifier, "binary"),
            ("Stability selection", pk.StabilitySelection, "real"),
        )
        for design, make_design in DESIGNS.items()
    },
    **{f"Frame, {name}": _define_case(fit, _make_frame, 200, 8000, 80_000) for name, fit in FRAME_FITS.items()},
    "Graphical lasso, fit": _define_case(
        lambda data: pk.GraphicalLasso(0.1).fit(data[0]), _make_regression, *COVARIANCE_SAMPLES
    ),
    "Graphical lasso, CV": _define_case(
        lambda data: pk.GraphicalLassoCV().fit(data[0]), _make_regression, *COVARIANCE_SAMPLES
    ),
    "Change points": _define_case(pk.change_points, _make_drift, *SIGNALS),
    "Trend, weight selected": _define_case(pk.trend_filter, _make_drift, 200, 5000, 50_000),
    "Signal, weight selected": _define_case(pk.denoise_tv, _make_drift, *SIGNALS),
    **{
        f"Trend, order {k}": _define_case(
            functools.partial(pk.trend_filter, weight=10.0 ** (k + 1), order=k), _make_drift, *SIGNALS
        )
        for k in (1, 2, 3)
    },
    "Image, weight selected": _define_case(pk.denoise_tv, _load_flower, *IMAGES),
    "Image, minimize": _define_case(
        lambda y: pk.minimize(pk.SquaredL2().shift(y) + 0.06 * pk.TotalVariation(), y, tol=1e-4), _load_flower, *IMAGES
    ),
    "Volume": _define_case(lambda y: pk.denoise_tv(y, 0.25), _make_volume, (8, 8, 8), (40, 70, 70), (100, 140, 140)),
    "Inpaint": _define_case(
        lambda y: pk.inpaint(y, np.indices(y.shape).sum(axis=0) % 17 < 3, 0.03), _load_flower, *IMAGES
    ),
    "Deblur": _define_case(
        lambda job: pk.deblur(job[0], job[2], job[1]), lambda shape: make_blurred_image(shape, 0.006, False), *IMAGES
    ),
    "Completion, table, alpha selected": _define_case(_fit_completion, _make_incomplete, *MATRICES),
    "Completion, ratings, alpha selected": _define_case(_fit_completion, _make_ratings, 90, 2400, 24_000),
    "Completion, minimize": _define_case(_minimize_completion, _make_incomplete, *MATRICES),
    "Robust PCA": _define_case(
        lambda table: pk.RobustPCA().fit(table), lambda shape: make_low_rank(shape, 4, 20, 0.08, 0.05), *MATRICES
    ),
    "Sum: non-negative squares": _define_sum(lambda A, b: pk.LeastSquares(A, b) + pk.NonNegative(), *TALL),
    "Sum: squares in an L1 ball": _define_sum(lambda A, b: pk.LeastSquares(A, b) + pk.L1Ball(A.shape[1] / 5), *TALL),
    "Sum: fused lasso": _define_sum(
        lambda A, b: pk.LeastSquares(A, b) + len(b) / 20 * (pk.L1() + pk.TotalVariation()), *TALL
    ),
    "Sum: square-root lasso": _define_sum(lambda A, b: pk.L2Norm().compose(A, b) + 2 * pk.L1(), *TALL),
    "Sum: largest deviation": _define_sum(lambda A, b: pk.LinfNorm().compose(A, b), *TALL),
    "Sum: deviations + fused": _define_sum(
        lambda A, b: pk.L1().compose(A, b) + len(b) / 50 * pk.TotalVariation(), *TALL
    ),
    "Sum: black box": _define_sum(_build_black_box, (40, 10), (1500, 40), (15_000, 40)),
    "Sum: graphical lasso": _define_case(_fit_graphical_lasso, _make_regression, *COVARIANCE_SAMPLES),
}
