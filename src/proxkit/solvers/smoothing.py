"""Nesterov smoothing with continuation: FISTA on a sequence of smooth approximations.

References
----------
Nesterov (2005), Smooth minimization of non-smooth functions.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from proxkit.canonical.composite import CompositeProblem
from proxkit.core.arrays import norm
from proxkit.core.result import State
from proxkit.core.tolerances import ROUNDING_RTOL
from proxkit.core.types import Array
from proxkit.functions.base import Function
from proxkit.functions.decomposition import split_proximable_term, sum_functions
from proxkit.solvers.base import Solver, validate_positive_options
from proxkit.solvers.bundle import Bundle
from proxkit.solvers.proximal_gradient import FISTA

_STAGE_TOL = 1e-3  # On the gradient of each approximation, which only has to warm-start the next one.


@dataclass(frozen=True, kw_only=True)
class Smoothing(Solver):
    """Nesterov smoothing: `FISTA` on smooth approximations with a decreasing smoothing parameter ``mu``.

    A maximum is replaced by log-sum-exp, and any other non-smooth term by its Moreau envelope. A small gradient of the
    approximation does not bound the error, so `Bundle` continues from the last iterate and decides success.

    Parameters
    ----------
    mu : float or None, default=None
        The initial smoothing parameter; by default, the one whose approximation error is a tenth of the objective.

    Examples
    --------
    >>> from proxkit import L1, Smoothing, minimize
    >>> median_loss = L1().compose([[1], [1], [1]], [1, 2, 7])
    >>> minimize(median_loss, method=Smoothing()).x.round(2)
    array([2.])
    """

    name: ClassVar[str] = "smoothing"
    rate: ClassVar[str] = "O(1/k)"
    rate_exponent: ClassVar[float | None] = 1.0
    provides_duals: ClassVar[bool] = False
    mu: float | None = None

    def __post_init__(self) -> None:
        validate_positive_options(mu=self.mu)

    def get_unsupported_reason(self, problem: CompositeProblem) -> str | None:
        terms = _select_smoothed_terms(problem)
        try:
            sum_functions(terms).build_smooth_approximation(1.0)
        except ValueError:
            return "a black box without a prox cannot be smoothed"
        if not math.isfinite(sum(term.compute_smoothing_error(1.0, problem.x0) for term in terms)):
            return "a constraint, or a term that is not Lipschitz continuous, has no smoothing with a bounded error"
        return None

    def generate_iterates(self, problem: CompositeProblem) -> Iterator[State]:
        if not _select_smoothed_terms(problem):
            yield from FISTA().generate_iterates(problem)
            return
        x = yield from self._generate_smoothed_iterates(problem)
        yield from Bundle().generate_iterates(replace(problem, x0=x))

    def _generate_smoothed_iterates(self, problem: CompositeProblem) -> Generator[State, None, Array]:
        """Reduce ``mu`` until the smoothing error is within ``tol``, and return the last iterate."""
        nonsmooth_terms, x, objective = _select_smoothed_terms(problem), problem.x0, problem.objective
        other_terms = [term for term in objective.terms if all(term is not other for other in nonsmooth_terms)]
        fun = initial_value = objective.compute_value(x)
        gradient_norm = norm(objective.compute_subgradient(x))
        yield State(x, fun, None if gradient_norm else 0.0)
        error_per_mu = sum(term.compute_smoothing_error(1.0, x) for term in nonsmooth_terms) or 1.0
        mu = self.mu or 0.1 * (abs(fun) or norm(x) * gradient_norm or 1.0) / error_per_mu
        min_mu, tol = 1e-40 * mu, max(problem.tol, ROUNDING_RTOL)
        records_iterates = problem.records_iterates or not problem.backend.is_asynchronous
        while mu > min_mu:
            # The second term ends the schedule at a minimum of zero.
            magnitude = max(abs(fun), 1e-6 * abs(initial_value - fun)) or mu * error_per_mu
            is_last_stage = mu * error_per_mu <= 0.6 * tol * magnitude
            smoothed = sum_functions([*other_terms, *(term.build_smooth_approximation(mu) for term in nonsmooth_terms)])
            stage = replace(problem, objective=smoothed, x0=x, tol=_STAGE_TOL, records_iterates=records_iterates)
            for state in itertools.islice(FISTA().generate_iterates(stage), 1, None):
                if state.x is not x:  # A batch on a device repeats its first state.
                    x, fun = state.x, objective.compute_value(state.x)
                yield State(x, fun, status=None if state.status == "stalled" else state.status)
                if state.status or (state.residual or 0.0) <= _STAGE_TOL:
                    break
            if is_last_stage:
                break
            mu = max(mu / 5, 0.5 * tol * min(magnitude, abs(fun)) / error_per_mu)
        return x


def _select_smoothed_terms(problem: CompositeProblem) -> list[Function]:
    """Return the non-smooth terms outside the largest group that shares a prox."""
    return split_proximable_term([t for t in problem.objective.terms if not t.traits.is_smooth], problem.x0)[1]
