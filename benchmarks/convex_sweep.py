"""Sweeps over 100 values of a CVXPY parameter: proxkit against the fastest of CVXPY's solvers, both warm-started."""

import contextlib
import functools
import math
import time
import warnings

import cvxpy as cp
import numpy as np

from benchmarks import convex_solvers
from benchmarks.convex_models.model import formulate_problem, scale_dimensions
from benchmarks.report import format_duration

HEADER = ["Sweep", "proxkit", "Baseline", "Ratio", "Error", "Method"]
_VALUE_COUNT, _ACCURACY = 100, 1e-6
_MAX_PEER_SECONDS, _PILOT = 300.0, slice(48, 53)


def build_lasso_sweep(rng, size):
    """Return a factory of the formulation and its parameter, and the values of the parameter."""
    m, n = scale_dimensions(size, 200, 1000)
    A = rng.standard_normal((m, n))
    b = A[:, : m // 10] @ rng.standard_normal(m // 10) + 0.5 * rng.standard_normal(m)

    def build_formulation():
        x, weight = cp.Variable(n), cp.Parameter(nonneg=True)
        return formulate_problem([x], cp.sum_squares(A @ x - b) / 2 + weight * cp.norm1(x)), weight

    return build_formulation, abs(b @ A).max() * np.geomspace(1, 0.01, _VALUE_COUNT)


def build_portfolio_sweep(rng, size, factor_count=50):
    """The efficient frontier of a long-only portfolio under a factor model."""
    (n,) = scale_dimensions(size, 2000)
    loadings, variances = 0.03 * rng.standard_normal((factor_count, n)), rng.uniform(0.01, 0.09, n)
    loadings[0] += 0.15  # The market.
    returns = 0.05 + 0.03 * rng.standard_normal(n)

    def build_formulation():
        w, risk_aversion = cp.Variable(n), cp.Parameter(nonneg=True)
        risk = cp.sum_squares(loadings @ w) + variances @ w**2
        return formulate_problem([w], risk_aversion * risk - returns @ w, cp.sum(w) == 1, w >= 0), risk_aversion

    return build_formulation, np.geomspace(0.1, 100, _VALUE_COUNT)


SWEEPS = {"lasso": build_lasso_sweep, "portfolio": build_portfolio_sweep}


def time_sweep(build_formulation, values, solve, references=None, max_seconds=math.inf):
    """Return the time of the solves, their largest error and their answers. An error or a timeout ends the sweep."""
    (formulation, parameter), seconds, max_error, answers = build_formulation(), 0.0, 0.0, []
    for index, parameter.value in enumerate(values):
        start_time = time.perf_counter()
        answer = solve(formulation)
        seconds += time.perf_counter() - start_time
        value, violation = (math.inf, math.inf) if answer.x is None else formulation.evaluate_solution(answer.x)
        answers.append((value, answer.method))
        if references is not None:
            max_error = max(max_error, violation, abs(value / references[index] - 1))
        if max_error > _ACCURACY or seconds > max_seconds:
            return math.inf, max_error, answers
    return seconds, max_error, answers


def _time_peer(name, build_formulation, values, references, max_seconds, tolerances):
    """Return the time at the first of ``tolerances`` that reaches the accuracy, and those from that one on."""
    for index, tol in enumerate(tolerances):
        solve = functools.partial(convex_solvers.solve_with_peer, solver=name, tol=tol)
        with contextlib.suppress(cp.SolverError):
            seconds, error, _ = time_sweep(build_formulation, values, solve, references, max_seconds)
            if error <= _ACCURACY:
                return seconds, tolerances[index:]
    return math.inf, []


def _time_fastest_peer(build_formulation, values, references):
    """A pilot on a few consecutive values selects the solvers that run the whole sweep."""
    pilots, pilot_seconds = [], _MAX_PEER_SECONDS
    for name in convex_solvers.list_peers(build_formulation()[0].problem):
        convex_solvers.warm_up_peer(None, name)
        tolerances = convex_solvers.make_peer_adapter(name, _ACCURACY).settings
        pilot = _time_peer(name, build_formulation, values[_PILOT], references[_PILOT], 2 * pilot_seconds, tolerances)
        pilots.append((*pilot, name))
        pilot_seconds = min(pilot_seconds, pilot[0])
    fastest = _MAX_PEER_SECONDS, "none"
    for seconds, tolerances, name in sorted(pilots):
        if seconds <= 2 * pilot_seconds:
            seconds, _ = _time_peer(name, build_formulation, values, references, fastest[0], tolerances)
            fastest = min(fastest, (seconds, name))
    return fastest


def generate_rows(options):
    solve = functools.partial(convex_solvers.solve_with_front_end, tol=_ACCURACY, max_time=None)
    for name in [name for name in SWEEPS if not options.models or name in options.models]:
        build_formulation, values = SWEEPS[name](np.random.default_rng(options.seed), options.size)
        # This also compiles the kernels. A baseline must agree with each reference, from above or from below.
        references = [
            value for value, _ in time_sweep(build_formulation, values, functools.partial(solve, tol=1e-9))[2]
        ]
        with warnings.catch_warnings(action="ignore"):
            peer_seconds, peer = _time_fastest_peer(build_formulation, values, references)
        runs = (time_sweep(build_formulation, values, solve, references) for _ in range(3))
        seconds, error, answers = min(runs)
        times = [format_duration(seconds), f"{peer} {format_duration(peer_seconds)}"]
        methods = ", ".join(sorted({method for _, method in answers}))
        yield [name, *times, f"**{peer_seconds / seconds:.2f}x**", f"{error:.1e}", methods]
