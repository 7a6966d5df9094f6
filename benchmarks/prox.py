"""Benchmarks of each proximal operator that PyProximal also has.

A case is one call of `prox` with step 0.5 on standard normal entries. The function is built beforehand, so a cached
factorization is not timed. Matrices are 1,000 x 1,000 or 10 x 10. PyProximal must come within a relative 1e-6 of
proxkit's point. At 100 entries, much of the time is proxkit's input validation, which solvers skip.
"""

import functools
from typing import NamedTuple

import numpy as np

from benchmarks.runner import Benchmark, BenchmarkCase, SolverAdapter

STEP = 0.5


class Job(NamedTuple):
    name: str
    v: np.ndarray


def _draw_array(size, seed):
    return np.random.default_rng(seed).standard_normal(size)


def _get_side(n):
    return round(n**0.5)


def _get_shape(n):
    return (_get_side(n),) * 2


def _draw_equations(n):
    return _draw_array((10, n), 2), _draw_array(10, 3)


def _draw_gram(n):
    factor = _draw_array(_get_shape(n), 2)
    return factor.T @ factor / len(factor), _draw_array(len(factor), 3)


def _get_factories(pk, pp, ops):
    """Return name: (proxkit factory, PyProximal factory), for n entries. The second also takes a tolerance."""

    def wrap_matrix(A, b):
        return ops.MatrixMult(A), b

    search = {"maxiter": 200}
    return {
        "L1": (lambda n: pk.L1(), lambda n, _: pp.L1()),
        "SquaredL2": (lambda n: pk.SquaredL2(), lambda n, _: pp.L2(sigma=2.0)),
        "L2Norm": (lambda n: pk.L2Norm(), lambda n, _: pp.Euclidean()),
        "L21": (lambda n: pk.L21(axis=0), lambda n, _: pp.L21(4)),
        "L21 + L1": (lambda n: 0.5 * (pk.L21(axis=0) + pk.L1()), lambda n, _: pp.L21_plus_L1(rho=0.5)),
        "Huber": (lambda n: pk.Huber(1.0), lambda n, _: pp.Huber(1.0)),
        "Smoothed L2Norm": (lambda n: pk.L2Norm().smoothed(1.0), lambda n, _: pp.HuberCircular(1.0)),
        "Box": (lambda n: pk.Box(-0.5, 1), lambda n, _: pp.Box(-0.5, 1)),
        "L2Ball": (lambda n: pk.L2Ball(2), lambda n, _: pp.EuclideanBall(0.0, 2)),
        "Halfspace": (lambda n: pk.Halfspace(_draw_array(n, 1), -n), lambda n, _: pp.HalfSpace(_draw_array(n, 1), -n)),
        "Simplex": (lambda n: pk.Simplex(), lambda n, tol: pp.Simplex(n, 1.0, xtol=tol, **search)),
        "Simplex, half the entries kept": (
            lambda n: pk.Simplex(0.4 * n), lambda n, tol: pp.Simplex(n, 0.4 * n, xtol=tol, **search),
        ),
        "L1Ball": (lambda n: pk.L1Ball(0.1 * n), lambda n, tol: pp.L1Ball(n, 0.1 * n, xtol=tol, **search)),
        "Affine": (
            lambda n: pk.Affine(*_draw_equations(n)),
            lambda n, tol: pp.AffineSet(*wrap_matrix(*_draw_equations(n)), _get_max_iter(tol)),
        ),
        "LeastSquares": (
            lambda n: pk.LeastSquares(*_draw_gram(n)),
            lambda n, _: pp.L2(*wrap_matrix(*_draw_gram(n)), densesolver="factorize"),
        ),
        "Quadratic": (lambda n: pk.Quadratic(*_draw_gram(n)), lambda n, _: pp.Quadratic(*wrap_matrix(*_draw_gram(n)))),
        "TotalVariation, 1-D": (
            lambda n: pk.TotalVariation(), lambda n, tol: pp.TV((n,), niter=3 * _get_max_iter(tol) ** 2, rtol=0),
        ),
        "Nuclear": (lambda n: pk.Nuclear(4), lambda n, _: pp.Nuclear(_get_shape(n), 4)),
        "NuclearBall": (
            lambda n: pk.NuclearBall(_get_side(n)),
            lambda n, tol: pp.NuclearBall(_get_shape(n), _get_side(n), xtol=tol),
        ),
        "Hankel": (lambda n: pk.Hankel(), lambda n, _: pp.Hankel(_get_shape(n))),
    }  # fmt: skip


def _get_max_iter(tol):
    return round(-2 * np.log10(tol))


@functools.cache
def _build_function(name, size, setting):
    """Build the function once, as a solver would. `setting=None` selects proxkit's."""
    import pylops
    import pyproximal

    import proxkit

    build_proxkit, build_baseline = _get_factories(proxkit, pyproximal, pylops)[name]
    return build_proxkit(size) if setting is None else build_baseline(size, setting)


def _count_entries(job):
    return job.v.size**2 if job.name in ("LeastSquares", "Quadratic") else job.v.size


def solve_proxkit(job, _):
    return _build_function(job.name, _count_entries(job), None).prox(job.v, STEP)


def solve_pyproximal(job, setting):
    v = job.v if job.name == "L21 + L1" else job.v.ravel()
    return _build_function(job.name, _count_entries(job), setting).prox(v, STEP)


def _build_job(name, size):
    side = _get_side(size)
    shapes = {"L21": (4, size // 4), "Nuc": (side, side), "Han": (side, side), "Lea": (side,), "Qua": (side,)}
    v = _draw_array(shapes.get(name[:3], (size,)), 0)
    # PyProximal 0.13 gets the Huber prox wrong between delta and delta + step, so that band is left empty.
    return Job(name, v + np.sign(v) * (np.abs(v) > 1) * STEP if name == "Huber" else v)


def _build_case(name, size):
    job = _build_job(name, size)
    exact = solve_proxkit(job, None).ravel()  # The tests check this point against CVXPY.

    def compute_error(solution):
        return np.linalg.norm(np.ravel(solution) - exact) / np.linalg.norm(exact)

    baseline = SolverAdapter("PyProximal", solve_pyproximal, [10.0**-power for power in range(1, 14)])
    return BenchmarkCase(job, compute_error, SolverAdapter("proxkit", solve_proxkit), [baseline], job)


BISECTION_FUNCTIONS = ("Simplex", "L1Ball")
BENCHMARKS = [
    Benchmark(f"{name}, {label} entries", target, functools.partial(_build_case, name, size))
    for size, label in ((10**6, "1e6"), (100, "100"))
    for name in _get_factories(None, None, None)
    for target in [1 if size == 100 else 2 if name.startswith(BISECTION_FUNCTIONS) else 1]
]
