"""Comparison of several solvers on one problem."""

import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from proxkit.core.device_memory import translate_memory_errors
from proxkit.core.result import Result, State
from proxkit.core.types import Floats
from proxkit.functions.base import Function
from proxkit.planning.minimize import explain, minimize
from proxkit.solvers.base import Solver


class SolverRun(NamedTuple):
    label: str
    result: Result
    objective_values: Floats  # After each iteration; the running minimum unless the solver is a descent method.
    elapsed_seconds: Floats
    rate_exponent: float | None  # The theoretical rate is O(1/k^rate_exponent).


@dataclass(frozen=True, eq=False)
class Comparison:
    """The result of `compare`.

    Attributes
    ----------
    runs : tuple
        For each method: its ``label``, ``result``, ``objective_values``, ``elapsed_seconds`` and ``rate_exponent``.
    best : float
        The smallest objective at a feasible point of any run. Errors are measured from it.
    results : dict of str to Result
        The result of each method, by its label.

    Examples
    --------
    >>> from proxkit import L1, LeastSquares, compare
    >>> round(compare(LeastSquares([[1, 0], [0, 2]], [3, -2]) + L1(), ["fista"]).best, 3)
    3.375
    """

    runs: tuple[SolverRun, ...]
    best: float

    @property
    def results(self) -> dict[str, Result]:
        return {run.label: run.result for run in self.runs}

    def table(self) -> str:
        """Format the status, iteration count, time, objective, error and gap of each method.

        Returns
        -------
        str
            A plain-text table with one row per method.
        """
        rows = [["method", "status", "iterations", "seconds", "objective", "error", "gap"]]
        for label, result, _, seconds, _ in self.runs:
            columns = [str(result.nit), f"{seconds[-1]:.3g}", f"{result.fun:.9g}", f"{result.fun - self.best:.1e}"]
            rows.append([label, result.status, *columns, "-" if result.gap is None else f"{result.gap:.1e}"])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def plot(self, axes: Any = None) -> Any:
        """Plot the error against the iteration, with the theoretical rates, and against the time.

        Parameters
        ----------
        axes : pair of matplotlib Axes or None, default=None
            The axes to draw on; by default those of a new figure.

        Returns
        -------
        pair of matplotlib Axes
            The axes of the two plots.
        """
        from proxkit.plotting.convergence import plot_comparison

        min_error = 1e-16 * abs(self.best)  # So that an exact solution is visible on a logarithmic axis.
        curves = [
            (run.label, np.abs(run.objective_values - self.best) + min_error, run.elapsed_seconds, run.rate_exponent)
            for run in self.runs
        ]
        return plot_comparison(curves, axes)


@translate_memory_errors
def compare(
    objective: Function, methods: Sequence[str | Solver], x0: Any = None, *, tol: float = 1e-9, max_iter: int = 2000
) -> Comparison:
    """Run several methods on one problem, from the same initial point.

    A method that does not converge emits no warning; its status is in the table.

    Parameters
    ----------
    objective : Function
        The function to minimize.
    methods : sequence of str or Solver
        The methods to run, as names or as solvers with options.
    x0 : array-like or None, default=None
        The initial point, as in `minimize`.
    tol : float, default=1e-9
        The relative tolerance of each run.
    max_iter : int, default=2000
        The iteration limit of each run.

    Returns
    -------
    Comparison
        The runs, with methods to tabulate and plot them.

    Examples
    --------
    >>> from proxkit import L1, LeastSquares, compare
    >>> comparison = compare(LeastSquares([[1, 0], [0, 2]], [3, -2]) + L1(), ["ista", "admm"])
    >>> {label: result.status for label, result in comparison.results.items()}
    {'ista': 'converged', 'admm': 'converged'}
    """
    from sklearn.exceptions import ConvergenceWarning

    if isinstance(methods, str) or not methods:
        raise ValueError(f"methods must be a list of one or more names or solvers, got {methods!r}")
    solvers = [explain(objective, x0, method).solver for method in methods]  # Validate every method before any run.

    def run_method(method: str | Solver, solver: Solver) -> SolverRun:
        trace: list[tuple[float, float]] = []
        start_time = time.perf_counter()

        def record_state(state: State) -> None:
            trace.append((state.fun, time.perf_counter() - start_time))

        result = minimize(objective, x0, method=method, tol=tol, max_iter=max_iter, callback=record_state)
        values, seconds = np.array(trace or [(result.fun, time.perf_counter() - start_time)]).T
        values = values if solver.is_descent_method else np.minimum.accumulate(values)
        label = method if isinstance(method, str) else repr(method)
        return SolverRun(label, result, values, seconds, solver.rate_exponent)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        reference = minimize(objective, x0, tol=tol / 1000, max_iter=10 * max_iter)
        runs = tuple(map(run_method, methods, solvers))
    results = [reference, *(run.result for run in runs)]
    feasible_values = [result.fun for result in results if result.success or not result.violation]
    return Comparison(runs, min(feasible_values, default=reference.fun))
