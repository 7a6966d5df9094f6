"""Best-subset least squares by local search: each iteration makes the best addition, deletion or exchange of a column.

References
----------
Hazimeh and Mazumder (2020), Fast best subset selection: coordinate descent and local combinatorial optimization
algorithms.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from proxkit.canonical.composite import CompositeProblem
from proxkit.catalog.nonconvex import L0, Cardinality
from proxkit.core.result import State
from proxkit.core.tolerances import ROUNDING_RTOL
from proxkit.core.types import Floats
from proxkit.solvers.base import Solver
from proxkit.solvers.proximal_gradient import FISTA

_MAX_ENTRIES, _MAX_SUPPORT_SIZE = 2e7, 500
_MIN_SQUARED_SINE = 1e-10  # Of the angle between an entering column and the span of the support.


@dataclass(frozen=True)
class BestSubset(Solver):
    """Least squares plus `L0` or `Cardinality`, until no addition, deletion or exchange of one column improves the fit.

    Examples
    --------
    >>> from proxkit import BestSubset, Cardinality, LeastSquares, minimize
    >>> minimize(LeastSquares([[1, 0], [0, 2]], [3, -2]) + Cardinality(1), method=BestSubset()).x.round(6)
    array([3., 0.])
    """

    name: ClassVar[str] = "best-subset"
    rate: ClassVar[str] = "finite, with one change of the support per iteration"
    has_exact_zeros: ClassVar[bool] = True
    accepts_nonconvex: ClassVar[bool] = True

    def get_unsupported_reason(self, problem: CompositeProblem) -> str | None:
        split, x = problem.smooth_prox_split, problem.x0
        if split is None or not isinstance(g := split.proximable_term, L0 | Cardinality):
            return "the only non-smooth term must be L0 or Cardinality"
        if not problem.backend.is_host or x.dtype.kind == "c":
            return "it needs real NumPy arrays"
        row_count = 0
        for term in split.smooth_term.terms:
            form = term.convert_to_least_squares(x)
            if form is None or form.linear_coefficient is not None or form.operator.convert_to_matrix() is None:
                return "the smooth terms must be least squares on explicit matrices"
            row_count += form.operator.shape[0]
        max_size = min(row_count, x.size, g.k if isinstance(g, Cardinality) else x.size)
        if row_count * x.size > _MAX_ENTRIES or max_size > _MAX_SUPPORT_SIZE:
            return f"it is limited to {_MAX_ENTRIES:.0e} matrix entries and supports of {_MAX_SUPPORT_SIZE} columns"
        return None

    def generate_iterates(self, problem: CompositeProblem) -> Iterator[State]:
        search, x = _SubsetSearch(problem), problem.x0
        yield State(x, fun := problem.objective.compute_value(x))
        support: list[int] | None = search.select_independent_columns(np.flatnonzero(x).tolist())
        while support is not None:
            coefficients, support = search.fit_support(support)
            trial = coefficients.reshape(x.shape)
            if (trial_fun := problem.objective.compute_value(trial)) >= fun and x is not problem.x0:
                break
            if trial_fun <= fun:
                yield State(x := trial, fun := trial_fun)
        yield from FISTA().generate_iterates(replace(problem, x0=x))  # It measures the stationarity.


class _SubsetSearch:
    """The columns are normalized, so the search does not depend on their units."""

    def __init__(self, problem: CompositeProblem) -> None:
        assert problem.smooth_prox_split is not None
        (f, g), x, matrices, targets = problem.smooth_prox_split, problem.x0, [], []
        for term in f.terms:
            form = term.convert_to_least_squares(x)
            assert form is not None
            matrix = form.operator.convert_to_matrix()
            assert matrix is not None
            matrices.append(form.weight**0.5 * (sp.csr_array(matrix).toarray() if sp.issparse(matrix) else matrix))
            targets.append(form.weight**0.5 * np.broadcast_to(np.ravel(form.target), form.operator.shape[0]))
        A, self._b = np.vstack(matrices), np.concatenate(targets)
        norms = np.linalg.norm(A, axis=0)
        self._scales, self._squared_norms = np.where(norms > 0, norms, 1.0), 1.0 * (norms > 0)
        self._A = A = np.divide(A, self._scales, out=A)
        self._max_size = g.k if isinstance(g, Cardinality) else x.size
        self._costs = np.broadcast_to(g.weight if isinstance(g, L0) else 0.0, x.shape).ravel()
        self._get_gram_row = functools.cache(lambda j: A[:, j] @ A)

    def select_independent_columns(self, support: list[int]) -> list[int]:
        if not support:
            return []
        R, order = scipy.linalg.qr(self._A[:, support], mode="r", pivoting=True)
        return [support[i] for i in order[: np.count_nonzero(np.diag(R) ** 2 > _MIN_SQUARED_SINE)]]

    def fit_support(self, support: list[int]) -> tuple[Floats, list[int] | None]:
        """Return the least-squares fit on ``support``, and the best adjacent support if that improves on it."""
        A, costs, x = self._A, self._costs, np.zeros(self._A.shape[1])
        Q, R = np.linalg.qr(A[:, support])
        inverse, projection = np.linalg.inv(R), self._b @ Q
        x[support], residual = inverse @ projection, self._b - Q @ projection
        coordinates = inverse.T @ np.reshape([self._get_gram_row(j) for j in support], (len(support), len(x)))
        # Row i describes the fit without support[i], and the last row the fit that keeps every column.
        directions = np.vstack([inverse / np.linalg.norm(inverse, axis=1, keepdims=True), np.zeros(len(support))])
        lost_fits, released = directions @ projection, directions @ coordinates
        correlations = residual @ A + lost_fits[:, None] * released
        squared_sines = self._squared_norms - (coordinates**2).sum(axis=0) + released**2
        # Column j enters, and the last column stands for no entering column.
        changes = np.zeros((len(support) + 1, len(x) + 1))
        gains = correlations**2 / (2 * np.maximum(squared_sines, _MIN_SQUARED_SINE))
        changes[:, :-1] = np.where(squared_sines > _MIN_SQUARED_SINE, costs - gains, math.inf)
        changes += (lost_fits**2 / 2 - np.append(costs[support], 0.0))[:, None]
        changes[:, support] = math.inf
        if len(support) >= self._max_size:
            changes[-1, :-1] = math.inf
        i, j = map(int, np.unravel_index(changes.argmin(), changes.shape))
        if changes[i, j] >= -1e-10 * (residual @ residual) - ROUNDING_RTOL**2 * (self._b @ self._b):
            return x / self._scales, None
        return x / self._scales, support[:i] + support[i + 1 :] + [j] * (j < len(x))
