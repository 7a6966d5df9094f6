"""Nonlinear minimax problems with published optima, and robust fits with a known truth.

The minimax problems are from Lukšan and Vlček (2000), Test problems for nonsmooth unconstrained and linearly
constrained optimization, and from Madsen (1975), An algorithm for minimax solution of overdetermined systems of
non-linear equations.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import proxkit as pk


class MinimaxProblem(NamedTuple):
    outer: pk.Function
    c: Callable
    x0: list
    optimum: float


class RobustFit(NamedTuple):
    """``|c(x) - b|_1``, where a tenth of ``b`` is corrupted."""

    c: Callable
    jacobian: Callable
    b: np.ndarray
    x0: np.ndarray
    truth: np.ndarray


def _evaluate_cb(x, first):
    return np.array([first, (2 - x[0]) ** 2 + (2 - x[1]) ** 2, 2 * np.exp(x[1] - x[0])])


def _evaluate_rosen_suzuki(x):
    squares = np.array([[1, 1, 2, 1], [1, 1, 1, 1], [1, 2, 1, 2], [1, 1, 1, 0]]) @ x**2
    f, *g = squares + np.array([[-5, -5, -21, 7], [1, -1, 1, -1], [-1, 0, 0, -1], [2, -1, 0, -1]]) @ x - [0, 8, 10, 5]
    return f + 10 * np.array([0, *g])


def evaluate_wong(x):
    """Return the objective, and the four constraints that must be nonpositive."""
    a, b, c, d, e, f, g = x
    objective = (a - 10) ** 2 + 5 * (b - 12) ** 2 + c**4 + 3 * (d - 11) ** 2 + 10 * e**6 + 7 * f**2 + g**4
    return objective - 4 * f * g - 10 * f - 8 * g, np.array([
        2 * a**2 + 3 * b**4 + c + 4 * d**2 + 5 * e - 127, 7 * a + 3 * b + 10 * c**2 + d - e - 282,
        23 * a + b**2 + 6 * f**2 - 8 * g - 196, 4 * a**2 + b**2 - 3 * a * b + 2 * c**2 + 5 * f - 11 * g,
    ])  # fmt: skip


def _evaluate_wong_minimax(x):
    objective, constraints = evaluate_wong(x)
    return objective + 10 * np.append(0, constraints)


def _evaluate_madsen(x):
    return np.array([x[0] ** 2 + x[1] ** 2 + x[0] * x[1], np.sin(x[0]), np.cos(x[1])])


def _evaluate_el_attar(x):
    t = np.arange(51) / 10
    y = np.exp(-t) / 2 - np.exp(-2 * t) + np.exp(-3 * t) / 2
    y += 1.5 * np.exp(-1.5 * t) * np.sin(7 * t) + np.exp(-2.5 * t) * np.sin(5 * t)
    return x[0] * np.exp(-x[1] * t) * np.cos(x[2] * t + x[3]) + x[4] * np.exp(-x[5] * t) - y


def _evaluate_kowalik_osborne(x):
    u = np.array([4, 2, 1, 0.5, 0.25, 0.167, 0.125, 0.1, 0.0833, 0.0714, 0.0625])
    y = [0.1957, 0.1947, 0.1735, 0.16, 0.0844, 0.0627, 0.0456, 0.0342, 0.0323, 0.0235, 0.0246]
    return x[0] * (u**2 + x[1] * u) / (u**2 + x[2] * u + x[3]) - y


def _evaluate_bard(x):
    u = np.arange(1, 16)
    y = [0.14, 0.18, 0.22, 0.25, 0.29, 0.32, 0.35, 0.39, 0.37, 0.58, 0.73, 0.96, 1.34, 2.1, 4.39]
    return x[0] + u / ((16 - u) * x[1] + np.minimum(u, 16 - u) * x[2]) - y


_MAXIMUM = pk.SumLargest(1)
MINIMAX_PROBLEMS = {
    "CB2": MinimaxProblem(_MAXIMUM, lambda x: _evaluate_cb(x, x[0] ** 2 + x[1] ** 4), [2, 2], 1.9522245),
    "CB3": MinimaxProblem(_MAXIMUM, lambda x: _evaluate_cb(x, x[0] ** 4 + x[1] ** 2), [2, 2], 2.0),
    "Rosen-Suzuki": MinimaxProblem(_MAXIMUM, _evaluate_rosen_suzuki, [0, 0, 0, 0], -44.0),
    "Wong 1": MinimaxProblem(_MAXIMUM, _evaluate_wong_minimax, [1, 2, 0, 4, 0, 1, 1], 680.63006),
    "Madsen": MinimaxProblem(pk.LinfNorm(), _evaluate_madsen, [3, 1], 0.6164324),
    "El-Attar": MinimaxProblem(pk.L1(), _evaluate_el_attar, [2, 2, 7, 0, -2, 1], 0.5598131),
    "Kowalik-Osborne": MinimaxProblem(
        pk.LinfNorm(), _evaluate_kowalik_osborne, [0.25, 0.39, 0.415, 0.39], 0.0080843684
    ),
    "Bard": MinimaxProblem(pk.LinfNorm(), _evaluate_bard, [1, 1, 1], 0.050816327),
}


def _corrupt_entries(b, rng):
    b = b.copy()
    b[rng.choice(len(b), len(b) // 10, replace=False)] = 3 * np.abs(b).max() * rng.random(len(b) // 10)
    return b


def make_curve_fit(point_count, seed=0):
    """A damped oscillation around a constant, from an initial point that is off by up to 30%."""
    rng, t, truth = np.random.default_rng(seed), np.linspace(0, 4, point_count), np.array([2.0, 0.6, 3.0, 0.5, 1.0])

    def evaluate_model(x):
        return x[0] * np.exp(-x[1] * t) * np.cos(x[2] * t + x[3]) + x[4]

    def compute_jacobian(x):
        cosine, sine = np.exp(-x[1] * t) * np.array([np.cos(x[2] * t + x[3]), np.sin(x[2] * t + x[3])])
        return np.array([cosine, -x[0] * t * cosine, -x[0] * t * sine, -x[0] * sine, np.ones(len(t))]).T

    b = _corrupt_entries(evaluate_model(truth), rng)
    return RobustFit(evaluate_model, compute_jacobian, b, truth * rng.uniform(0.7, 1.3, 5), truth)


def make_phase_retrieval(size, seed=0):
    """Eight squared Gaussian measurements per unknown, from a spectral initial point."""
    rng = np.random.default_rng(seed)
    A, truth = rng.standard_normal((8 * size, size)), rng.standard_normal(size)
    b = _corrupt_entries((A @ truth) ** 2, rng)
    orthogonal_rows = A[b <= np.median(b)]
    x0 = np.linalg.eigh(orthogonal_rows.T @ orthogonal_rows)[1][:, 0] * np.sqrt(np.median(b) / 0.455)
    return RobustFit(lambda x: (A @ x) ** 2, lambda x: 2 * (A @ x)[:, None] * A, b, x0, truth * np.sign(truth @ x0))
