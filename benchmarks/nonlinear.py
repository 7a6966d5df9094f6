"""Times robust curve fits and phase retrieval against SciPy's SLSQP on the epigraph form.

Both get the analytic Jacobian and the same initial point. SLSQP gets the loosest ``ftol`` at which it recovers the
truth to the same accuracy.
"""

import functools
import time

import numpy as np
import scipy.optimize

import proxkit as pk
from benchmarks.nonlinear_problems import make_curve_fit, make_phase_retrieval
from benchmarks.report import format_duration

ACCURACY = 1e-6  # Relative, in x.
CASES = {
    **{f"Curve fit, {count} points": functools.partial(make_curve_fit, count) for count in (50, 100, 200)},
    **{f"Phase retrieval, {8 * n} x {n}": functools.partial(make_phase_retrieval, n) for n in (10, 25, 35)},
}


def _solve_with_proxkit(fit):
    result = pk.minimize(pk.L1().compose(fit.c, fit.b, jacobian=fit.jacobian), fit.x0)
    return result.x, result.nit


def _solve_with_slsqp(fit, ftol):
    n, identity = len(fit.x0), np.eye(len(fit.b))
    gradient = np.append(np.zeros(n), np.ones(len(fit.b)))

    def evaluate_constraints(v):
        residuals = fit.c(v[:n]) - fit.b
        return np.concatenate([v[n:] - residuals, v[n:] + residuals])

    def differentiate_constraints(v):
        J = fit.jacobian(v[:n])
        return np.block([[-J, identity], [J, identity]])

    result = scipy.optimize.minimize(
        lambda v: v[n:].sum(), np.append(fit.x0, np.abs(fit.c(fit.x0) - fit.b)), jac=lambda _: gradient,
        method="SLSQP", constraints={"type": "ineq", "fun": evaluate_constraints, "jac": differentiate_constraints},
        options={"ftol": ftol, "maxiter": 200},
    )  # fmt: skip
    return result.x[:n], result.nit


def _time_solver(solve, fit, clock):
    """Return the best time of the runs that fit in 0.2 s, the iteration count and the relative error."""
    times = []
    while sum(times) < 0.2:
        start = clock()
        x, nit = solve(fit)
        times.append(clock() - start)
    return min(times), nit, np.linalg.norm(x - fit.truth) / np.linalg.norm(fit.truth)


def compare_with_slsqp(clock=time.perf_counter):
    rows = []
    for name, make_fit in CASES.items():
        _solve_with_proxkit(fit := make_fit())  # Compiles the kernels.
        measurements = [_time_solver(_solve_with_proxkit, fit, clock)]
        for ftol in (1e-2, 1e-4, 1e-6, 1e-8):
            if (baseline := _time_solver(functools.partial(_solve_with_slsqp, ftol=ftol), fit, clock))[2] <= ACCURACY:
                break
        measurements.append(baseline)
        cells = [
            f"{format_duration(seconds)}, {nit} iterations, error {error:.0e}" for seconds, nit, error in measurements
        ]
        rows.append([name, *cells, f"{baseline[0] / measurements[0][0]:.1f}x"])
    return ["Problem, with 10% outliers", "proxkit", "SLSQP", "Speedup"], rows
