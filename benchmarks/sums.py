"""Benchmarks of `minimize` on sums of functions, against PyProximal, CVXPY and sortedl1.

They complement `convex.py` with operators that have no matrix, with specialized baselines, and with small inputs.

The error is the larger of the relative objective error and the relative constraint violation. PyProximal runs FISTA, or
its primal-dual method on composite problems. CVXPY runs PIQP and Clarabel, and sortedl1 its hybrid solver. On the
matrix-free cases, whose operators come from PyLops, proxkit gets its loosest sufficient `tol` too. The first is a
deconvolution with a Gaussian kernel of length 31. That operator is banded, so by default proxkit recovers its matrix
for the lasso engine; the second case prevents that.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse.linalg import svds

from benchmarks.convex_solvers import build_peer_options
from benchmarks.data import make_dense
from benchmarks.runner import Benchmark, BenchmarkCase, SolverAdapter

_OPERATORS = ("line", "image", "cosine")


class Job(NamedTuple):
    kind: str
    A: Any  # A matrix; for "matrix-free", a convolution's kernel, or the mask of the observed DCT coefficients.
    b: np.ndarray
    weight: float = 0.0


def _build_operator(job):
    import pylops

    if job.kind != "matrix-free":
        return pylops.MatrixMult(job.A)
    if job.A.dtype == bool:
        return pylops.Restriction(len(job.A), np.flatnonzero(job.A)) @ pylops.signalprocessing.DCT(len(job.A))
    if job.A.ndim == 2:
        return pylops.signalprocessing.Convolve2D((round(len(job.b) ** 0.5),) * 2, job.A, (len(job.A) // 2,) * 2)
    return pylops.signalprocessing.Convolve1D(len(job.b), job.A, offset=len(job.A) // 2)


def _get_sorted_weights(job):
    return job.weight * np.linspace(2, 1, job.A.shape[1])


def solve_proxkit(job, tol, method="auto"):
    import proxkit as pk

    kind, A, b, weight = job
    objective = {
        "matrix-free": lambda: pk.LeastSquares(_build_operator(job), b) + weight * pk.L1(),
        "fused": lambda: pk.L1().compose(A, b) + weight * pk.TotalVariation(),
        "fused lasso": lambda: pk.LeastSquares(A, b) + weight * (pk.L1() + pk.TotalVariation()),
        "simplex": lambda: pk.LeastSquares(A, b) + pk.Simplex(),
        "sorted": lambda: pk.LeastSquares(A, b) + pk.SortedL1(_get_sorted_weights(job)),
    }[kind]()
    return pk.minimize(objective, method=method, tol=tol).x


def solve_pyproximal(job, max_iter):
    import pylops
    import pyproximal as pp
    from pyproximal.optimization.primal import ProximalGradient
    from pyproximal.optimization.primaldual import PrimalDual

    (kind, A, b, weight), Op = job, _build_operator(job)
    size = Op.shape[1]
    norm = 1.0 if kind == "matrix-free" else svds(A, 1, tol=1e-2, return_singular_vectors=False, rng=0)[0] * 1.01
    if kind in ("matrix-free", "simplex"):
        penalty = pp.L1(weight) if kind == "matrix-free" else pp.Simplex(size, 1.0, xtol=1e-12, call=False)
        loss = pp.L2(Op, b) if kind == "matrix-free" else pp.L2(pylops.LinearOperator(Op, explicit=False), b)
        return ProximalGradient(loss, penalty, np.zeros(size), tau=norm**-2, niter=max_iter, acceleration="fista")
    # The difference operator is scaled to the matrix, which makes the method several times faster.
    stack = pylops.VStack([Op, norm / 2 * pylops.FirstDerivative(size, kind="forward")])
    outer, step = pp.VStack([pp.L1(g=b), pp.L1(2 * weight / norm)], nn=[len(b), size]), 0.7 / norm
    return PrimalDual(pp.Box(), outer, stack, np.zeros(size), step / 10, step * 10, niter=max_iter)


def solve_cvxpy(solver, job, tol):
    import cvxpy as cp

    kind, A, b, weight = job
    x = cp.Variable(A.shape[1])
    objective, constraints = {
        "fused": lambda: (cp.norm1(A @ x - b) + weight * cp.tv(x), []),
        "fused lasso": lambda: (cp.sum_squares(A @ x - b) / 2 + weight * (cp.norm1(x) + cp.tv(x)), []),
        "simplex": lambda: (cp.sum_squares(A @ x - b) / 2, [x >= 0, cp.sum(x) == 1]),
    }[kind]()
    cp.Problem(cp.Minimize(objective), constraints).solve(solver, **build_peer_options(solver, tol))
    return x.value


def solve_sortedl1(job, tol):
    from sortedl1 import Slope

    return (
        Slope(lam=_get_sorted_weights(job) / len(job.b), alpha=1.0, fit_intercept=False, tol=tol)
        .fit(job.A, job.b)
        .coef_
    )


def _evaluate_solution(job, x):
    """The objective, and the relative violation of the constraints."""
    residual = _build_operator(job) @ x.ravel() - job.b
    if job.kind == "sorted":
        return residual @ residual / 2 + _get_sorted_weights(job) @ np.sort(np.abs(x.ravel()))[::-1], 0
    return {
        "matrix-free": (residual @ residual / 2 + job.weight * np.abs(x).sum(), 0),
        "fused": (np.abs(residual).sum() + job.weight * np.abs(np.diff(x)).sum(), 0),
        "fused lasso": (residual @ residual / 2 + job.weight * (np.abs(x).sum() + np.abs(np.diff(x)).sum()), 0),
        "simplex": (residual @ residual / 2, max(abs(x.sum() - 1), -x.min())),
    }[job.kind]


def _build_recovery_job(operator, m, n):
    """Each operator has norm 1."""
    rng, kernel = np.random.default_rng(0), np.exp(-((np.arange(-15, 16) / 2) ** 2) / 2)
    x_true, kernel = rng.standard_normal(n) * (rng.random(n) < 0.01), kernel / kernel.sum()
    A, noise = {
        "line": (kernel, 0.01),
        "image": (np.outer(kernel[8:-8], kernel[8:-8]), 0.001),
        "cosine": (np.random.default_rng(1).permutation(n) < m, 0.01),
    }[operator]
    job = Job("matrix-free", A, np.zeros(m), noise)
    return job._replace(b=_build_operator(job) @ x_true + noise * rng.standard_normal(m))


def _build_job(kind, m, n):
    if kind in _OPERATORS:
        return _build_recovery_job(kind, m, n)
    rng = np.random.default_rng(0)
    x_true = rng.standard_normal(n) * (rng.random(n) < 0.04)
    A = make_dense(m, n, support=1)[0]
    if kind == "sorted":
        b = A @ x_true + rng.standard_normal(m)
        return Job(kind, A, b, np.abs(A.T @ b).max() / 40)
    if kind == "fused lasso":
        b = A @ np.repeat(rng.standard_normal(n // 20) * (np.arange(n // 20) % 5 == 0), 20) + rng.standard_normal(m)
        return Job(kind, A, b, np.abs(A.T @ b).max() / 50)
    if kind == "fused":
        return Job(kind, A, A @ x_true.cumsum() + rng.standard_t(2, m), m**0.5)
    return Job(kind, A, A @ rng.dirichlet(np.full(n, 0.1)) + 0.05 * rng.standard_normal(m))


def _build_case(kind, m, n, method="auto"):
    job = _build_job(kind, m, n)
    optimum = _evaluate_solution(job, solve_proxkit(job, 1e-8 if kind in _OPERATORS else 1e-10))[0]

    def compute_error(x):
        value, violation = _evaluate_solution(job, x)
        return max(abs(value / optimum - 1), violation)

    pyproximal_adapter = SolverAdapter("PyProximal", solve_pyproximal, [round(10 * 1.19**k) for k in range(60)])
    cvxpy_tols, tols = [10.0**-power for power in range(4, 11)], [1e-6]
    baselines = [SolverAdapter(name, functools.partial(solve_cvxpy, name), cvxpy_tols) for name in ("PIQP", "CLARABEL")]
    baselines.append(pyproximal_adapter)
    if kind in _OPERATORS:  # proxkit gets its loosest sufficient tol too, as PyProximal gets its fewest iterations.
        baselines, tols = [pyproximal_adapter], [10 ** (-half / 2) for half in range(2, 13)]
    elif kind == "simplex":
        baselines.reverse()
    elif kind == "fused lasso":
        baselines.pop()
    elif kind == "sorted":
        baselines = [SolverAdapter("sortedl1", solve_sortedl1, [10 ** (-half / 2) for half in range(2, 20)])]
    proxkit = SolverAdapter("proxkit", functools.partial(solve_proxkit, method=method), tols)
    return BenchmarkCase(
        job, compute_error, proxkit, baselines, _build_job(kind, *((400, 400) if m == n else (30, 60)))
    )


BENCHMARKS = [
    Benchmark(title, target, functools.partial(_build_case, kind, *shape))
    for title, target, kind, shape in [
        ("Sum: L1 with a matrix-free operator, 100,000 unknowns", 2, "line", (100_000, 100_000)),
        ("Sum: matrix-free, the same by products alone", 2, "line", (100_000, 100_000, "products")),
        ("Sum: matrix-free, a blurred 316 x 316 image", 2, "image", (316**2, 316**2)),
        ("Sum: matrix-free, a quarter of a cosine transform", 2, "cosine", (25_000, 100_000)),
        ("Sum: absolute deviations + fused, 100 x 40", 1, "fused", (100, 40)),
        ("Sum: simplex-constrained fit, 100 x 40", 1, "simplex", (100, 40)),
        ("Sum: sorted L1, 100 x 40", 1, "sorted", (100, 40)),
        ("Sum: simplex-constrained fit, 2,000 x 1,000", 2, "simplex", (2000, 1000)),
        ("Sum: fused lasso, 200 x 1,000", 2, "fused lasso", (200, 1000)),
        ("Sum: sorted L1, 200 x 3,000", 2, "sorted", (200, 3000)),
        ("Sum: sorted L1, 8,000 x 300", 2, "sorted", (8000, 300)),
    ]
]
