"""The interface that every solver implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

from proxkit.core import validation
from proxkit.core.result import State

if TYPE_CHECKING:
    from proxkit.canonical.composite import CompositeProblem


class Solver(ABC):
    """Base class of the solvers. An instance of any subclass can be the ``method`` of `minimize`.

    A solver only generates iterates. `minimize` applies the stopping test and the limits, calls the callback,
    records the history, and adds the duality gap where the problem has one.

    Attributes
    ----------
    name : str
        The name reported in ``Result.method``. A subclass must set it.
    rate : str
        The convergence rate, in words. A subclass must set it.
    rate_exponent : float or None, default=None
        The ``p`` of a worst-case rate O(1/k^p), which `Comparison.plot` draws.
    max_iter : int, default=100_000
        The iteration limit, unless the caller gives one.
    is_descent_method : bool, default=True
        If False, an unconverged run returns its best iterate instead of its last.
    provides_duals : bool, default=True
        If False, a problem with a non-smooth loss gets no duality gap, since that gap would never close.
    provides_gap : bool, default=False
        Whether the solver sets ``State.gap`` itself.
    has_exact_zeros : bool, default=False
        Whether the iterates are guaranteed to have the exact zeros of the penalty's prox, and need no thresholding.
    accepts_nonconvex : bool, default=False
        If False, `minimize` refuses to run the solver on an objective that is not convex.

    Examples
    --------
    >>> from proxkit import L1, LeastSquares, Solver, State, minimize
    >>> class FixedStepISTA(Solver):
    ...     name, rate = "fixed-step-ista", "O(1/k)"
    ...
    ...     def get_unsupported_reason(self, problem):
    ...         return None if problem.smooth_prox_split else "the non-smooth terms have no exact prox"
    ...
    ...     def generate_iterates(self, problem):
    ...         (f, g), x = problem.smooth_prox_split, problem.x0
    ...         while True:
    ...             yield State(x, problem.objective(x))
    ...             x = g.prox(x - 0.25 * f.grad(x), 0.25)
    >>> minimize(LeastSquares([[1, 0], [0, 2]], [3, -2]) + L1(), method=FixedStepISTA()).x.round(2)
    array([ 2.  , -0.75])
    """

    name: ClassVar[str]
    rate: ClassVar[str]
    rate_exponent: ClassVar[float | None] = None
    max_iter: ClassVar[int] = 100_000
    is_descent_method: ClassVar[bool] = True
    provides_duals: ClassVar[bool] = True
    provides_gap: ClassVar[bool] = False
    has_exact_zeros: ClassVar[bool] = False
    accepts_nonconvex: ClassVar[bool] = False

    @property
    def has_full_objective(self) -> bool:
        """False if the solver minimizes a term that is not in the objective, so that the gap does not apply."""
        return True

    @abstractmethod
    def get_unsupported_reason(self, problem: CompositeProblem) -> str | None:
        """Check whether the solver applies to a problem.

        Parameters
        ----------
        problem : CompositeProblem
            The problem to check.

        Returns
        -------
        str or None
            The unmet requirement, for an error message; None if the solver applies.
        """

    @abstractmethod
    def generate_iterates(self, problem: CompositeProblem) -> Iterator[State]:
        """Generate the initial point and then each iterate, indefinitely or until a state has a ``status``.

        Parameters
        ----------
        problem : CompositeProblem
            A problem for which `get_unsupported_reason` returned None.

        Yields
        ------
        State
            The iterate and its objective value. A yielded array must not be modified afterward.
        """


def validate_positive_options(**options: float | None) -> None:
    """Raise a ValueError unless each option is None or a positive number."""
    for name, value in options.items():
        if value is not None:
            validation.validate_number(name, value, positive=True)
