"""``proxkit warmup``: fill the kernel cache by solving a small problem of each kind. It needs no optional dependency.

A kernel is compiled per signature, and a cost model selects the kernels. The inputs therefore cover each memory layout
and each shape that selects another method.
"""

import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

import proxkit as pk
from proxkit.cli.io.console import print_message
from proxkit.core.types import Array, Floats

type Workloads = Iterator[tuple[str, Callable[[], Any]]]


def run_command() -> None:
    start_time, previous_title = time.perf_counter(), None
    for title, solve in generate_workloads():
        if title != previous_title:
            print_message(f"Compiling: {title}")
            previous_title = title
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pk.ConvergenceWarning)  # Only the compilation matters.
            solve()
    print_message(f"The kernel cache is ready after {time.perf_counter() - start_time:.0f} s.")


def generate_workloads() -> Workloads:
    """Yield a title and a call for each problem."""
    rng = np.random.default_rng(0)
    yield from _generate_linear_models(rng)
    yield from _generate_signals_and_matrices(rng)
    yield from _generate_sums(rng)


def _create_matrices(rng: np.random.Generator) -> list[Array]:
    """Small, tall, wide and nearly square matrices, dense in both orders and sparse."""
    small, tall, wide = (rng.standard_normal(shape) for shape in [(60, 12), (3000, 120), (100, 1200)])
    sizes = [((60, 12), 0.4), ((3000, 120), 0.1), ((1000, 3000), 0.01)]
    sparse = [sp.random_array(shape, density=density, format="csr", rng=rng) for shape, density in sizes]
    return [small, np.asfortranarray(small), tall, np.asfortranarray(tall), wide, np.asfortranarray(wide), *sparse]


def _list_models(y: Floats, feature_count: int) -> dict[str, list[tuple[Any, Array]]]:
    """The estimators, with a target for each that is derived from the standardized ``y``."""
    labels, classes, counts = y > 0, np.digitize(y, [-0.5, 0.5]), np.round(np.exp(y))
    groups, sorted_l1 = pk.GroupL2(np.arange(feature_count) // 4), pk.SortedL1(np.linspace(2, 1, feature_count))
    return {
        "lasso and elastic net": [(pk.Lasso(), y), (pk.ElasticNet(l1_ratio=0.05), y)],
        "logistic and multinomial": [(pk.LogisticLasso(), labels), (pk.LogisticLasso(), classes)],
        "Poisson and Tweedie": [(pk.PoissonLasso(), counts), (pk.TweedieLasso(power=1.5), counts)],
        "Huber": [(pk.HuberLasso(), y)],
        "Cox": [(pk.CoxLasso(), np.c_[np.exp(y), np.arange(len(y)) % 4 > 0])],
        "group and multi-task": [
            (pk.GroupLasso(4), y),
            (pk.MultiTaskLasso(), np.c_[y, counts]),
            (pk.SparseGLM("logistic", groups), labels),
        ],
        "MCP and SCAD": [(pk.Lasso(penalty="mcp"), y), (pk.LogisticLasso(penalty="scad"), labels)],
        "sorted L1 and fused": [
            (pk.SparseGLM("squared", sorted_l1), y),
            (pk.SparseGLM("squared", pk.TotalVariation()), y),
        ],
        "quantile and SVM": [
            (pk.QuantileRegressor(), y),
            (pk.LinearSVC(), labels),
            (pk.LinearSVC(penalty="l1"), labels),
        ],
    }


def _fit_model(model: Any, X: Array, target: Array) -> None:
    if X.shape[0] < 100:
        pk.PathCV(model, cv=2, alphas=20, eps=0.05).fit(X, target)
    else:
        pk.fit_path(model, X, target, alphas=25, eps=0.05)


def _generate_linear_models(rng: np.random.Generator) -> Workloads:
    fits: dict[str, list[Callable[[], Any]]] = {}
    for X in _create_matrices(rng):
        y = X @ (rng.standard_normal(X.shape[1]) * (np.arange(X.shape[1]) < 100))
        y = (y - y.mean()) / y.std() + 0.5 * rng.standard_normal(len(y))
        for title, models in _list_models(y, X.shape[1]).items():
            fits.setdefault(title, []).extend(partial(_fit_model, model, X, target) for model, target in models)
    X = rng.standard_normal((90_000, 32))  # So many rows are read in blocks, and a dense path is interpolated.
    for matrix in (X, sp.csc_array(X * (X > 1))):
        fits["logistic and multinomial"].append(
            partial(pk.fit_path, pk.LogisticLasso(), matrix, X[:, 0] > X[:, 1] ** 2)
        )
    yield from ((title, fit) for title, calls in fits.items() for fit in calls)
    yield "graphical lasso", partial(pk.GraphicalLassoCV().fit, rng.standard_normal((60, 12)).cumsum(axis=1))


def _generate_signals_and_matrices(rng: np.random.Generator) -> Workloads:
    signal, title = np.repeat([0.0, 3.0, 1.0], 100) + rng.standard_normal(300), "signals and images"
    yield from ((title, partial(function, signal)) for function in (pk.denoise_tv, pk.trend_filter, pk.change_points))
    yield title, partial(pk.denoise_tv, rng.standard_normal(10**6), 3.0)  # A long signal is split among threads.
    for dtype in (np.float64, np.float32):
        image = (np.tri(40) + 0.1 * rng.standard_normal((40, 40))).astype(dtype)
        yield title, partial(pk.denoise_tv, image)
        yield title, partial(pk.inpaint, image, rng.random(image.shape) < 0.3, 0.1)
        yield title, partial(pk.deblur, image, np.tri(3) / 6, 0.1)
    matrix = rng.standard_normal((300, 3)) @ rng.standard_normal((3, 200))
    yield "low rank", partial(pk.RobustPCA().fit, matrix + 10 * (rng.random(matrix.shape) < 0.05))
    incomplete = np.where(rng.random(matrix.shape) < 0.1, matrix, np.nan)
    for model in (pk.MatrixCompletion(), pk.MatrixCompletion(10.0, tol=1e-8)):  # Steps in float32 and in float64.
        yield "low rank", partial(model.fit, incomplete)


def _generate_sums(rng: np.random.Generator) -> Workloads:
    for A in (rng.standard_normal((600, 20)), sp.random_array((600, 400), density=0.01, format="csr", rng=rng)):
        b = rng.standard_normal(600)
        constraint = pk.Box(None, 1.0).compose(A)
        for loss in (pk.LeastSquares(A, b), pk.L1().compose(A, b), pk.L2Norm().compose(A, b)):
            for method in ("interior-point", "admm", "primal-dual"):
                yield "minimize", partial(pk.minimize, loss + pk.L1() + constraint, method=method, max_iter=30)
        yield "minimize", partial(pk.minimize, pk.LeastSquares(A, b) + pk.L1())
        yield "minimize", partial(pk.minimize, pk.LeastSquares(A, b) + pk.Simplex())
