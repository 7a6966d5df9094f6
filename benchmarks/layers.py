"""Times the forward plus the backward pass of a lasso layer, against cvxpylayers with each of its CPU solvers.

Gradients are taken for X, y and alpha, in float64. Each baseline gets the loosest tolerance at which every sample's
objective is within 1e-6 of scikit-learn's LARS, and its layer is built before the timing.
"""

import functools
import math
import time
import warnings

import numpy as np

ACCURACY = 1e-6
CASES = {  # The batch shapes of X and y, then the shape of X.
    "One problem, 20 x 10": ((), (), (20, 10)),
    "One problem, 50 x 20": ((), (), (50, 20)),
    "One problem, 150 x 80": ((), (), (150, 80)),
    "16 targets, one 40 x 60 matrix": ((), (16,), (40, 60)),
    "32 problems, 50 x 20": ((32,), (32,), (50, 20)),
}
TOLERANCES = [10.0**-k for k in range(3, 11)]
BASELINES = {  # The solver, and its options from the loosest to the tightest.
    "diffcp": ("DIFFCP", [{"eps": tol} for tol in TOLERANCES]),
    "Moreau, default": ("MOREAU", [{}]),
    "Moreau, interior point": (
        "MOREAU",
        [
            {"solver": "ipm", "ipm_settings": dict.fromkeys(["tol_gap_abs", "tol_gap_rel", "tol_feas"], tol)}
            for tol in TOLERANCES
        ],
    ),
}


def _make_inputs(X_batch, y_batch, shape):
    rng = np.random.default_rng(0)
    X, coef_shape = rng.standard_normal(X_batch + shape), y_batch + shape[1:]
    y = np.matvec(X, rng.standard_normal(coef_shape) * (rng.random(coef_shape) < 0.2))
    return X, y + 0.3 * rng.standard_normal(y.shape), np.array(0.1)


def _compute_objectives(X, y, alpha, w):
    return np.mean((y - np.matvec(X, w)) ** 2, axis=-1) / 2 + alpha * np.abs(w).sum(axis=-1)


def _compute_optima(X, y, alpha):
    from sklearn.linear_model import LassoLars

    matrices = np.broadcast_to(X, y.shape[:-1] + X.shape[-2:])
    w = [LassoLars(float(alpha), fit_intercept=False).fit(matrices[i], y[i]).coef_ for i in np.ndindex(y.shape[:-1])]
    return _compute_objectives(X, y, alpha, np.reshape(w, (*y.shape[:-1], -1)))


def _build_baseline(shape, solver):
    import cvxpy as cp
    from cvxpylayers.torch import CvxpyLayer

    X, y, alpha, w = cp.Parameter(shape), cp.Parameter(shape[0]), cp.Parameter(nonneg=True), cp.Variable(shape[1])
    problem = cp.Problem(cp.Minimize(cp.sum_squares(X @ w - y) / (2 * shape[0]) + alpha * cp.norm1(w)))
    layer = CvxpyLayer(problem, [X, y, alpha], [w], solver=solver)
    return lambda options, *tensors: layer(*tensors, solver_args=dict(options))[0]


def _time_layer(layer, inputs, optima):
    """Return the best time of a forward and a backward pass, or infinity if the solution is inaccurate."""
    import torch

    tensors, times = [torch.tensor(array, requires_grad=True) for array in inputs], []
    while len(times) < 3 or sum(times[1:]) < 0.2:
        start_time = time.perf_counter()
        w = layer(*tensors)
        torch.autograd.grad(w.square().sum(), tensors)
        times.append(time.perf_counter() - start_time)
        if not np.all(_compute_objectives(*inputs, w.detach().numpy()) <= optima * (1 + ACCURACY)):
            return math.inf
    return min(times)


def _time_baseline(solver, settings, inputs, optima):
    with warnings.catch_warnings(action="ignore"):
        layer = _build_baseline(inputs[0].shape[-2:], solver)
        times = (_time_layer(functools.partial(layer, options), inputs, optima) for options in settings)
        return next(filter(math.isfinite, times), math.inf)


def compare_lasso_layers():
    from proxkit.torch import lasso

    rows = []
    for title, shapes in CASES.items():
        optima = _compute_optima(*(inputs := _make_inputs(*shapes)))
        own_time = _time_layer(lasso, inputs, optima)
        baseline_times = [_time_baseline(*baseline, inputs, optima) for baseline in BASELINES.values()]
        cells = [f"{1e3 * t:.2f} ms" if math.isfinite(t) else "inaccurate" for t in (own_time, *baseline_times)]
        rows.append([title, *cells, f"{min(baseline_times) / own_time:.1f}x"])
    return ["Case", "proxkit", *(f"cvxpylayers: {name}" for name in BASELINES), "Speed-up"], rows
