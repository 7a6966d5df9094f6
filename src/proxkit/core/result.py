"""What a solver yields, and what a solve returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from proxkit.core.types import Array, Floats

Status = Literal[
    "converged", "max_iter", "max_time", "stopped", "interrupted", "diverged", "nonconvex", "stalled",
    "infeasible", "unbounded", "unattained", "exhausted", "stationary",
]  # fmt: skip


class State(NamedTuple):
    """One iterate, as a solver yields it and a ``callback`` receives it.

    Attributes
    ----------
    x : array
        The iterate. It is never modified after it is yielded.
    fun : float
        The objective at ``x``, without its indicators.
    residual : float or None, default=None
        A scale-free measure of the distance from stationarity.
    gap : float or None, default=None
        An upper bound on ``fun`` minus the optimum.
    rounding_error : float, default=0.0
        The rounding error of ``fun``.
    violation : float, default=0.0
        The constraint violation at ``x``.
    status : str or None, default=None
        Why the solver cannot continue, as in `Result`.
    duals : tuple of arrays or None, default=None
        A subgradient of the outer function of each composed term.
    gradient_step_point : array or None, default=None
        The point after the gradient step and before the prox.
    nit : int, default=0
        The iteration number, which the driver sets.
    should_compute_gap : bool or None, default=None
        Whether a gap at this iterate is worth its cost. None leaves the decision to the planner.
    compute_multipliers : callable or None, default=None
        Returns the dual variable of each of ``objective.terms``, with one entry per row of its operator.

    Examples
    --------
    >>> from proxkit import L1, SquaredL2, minimize
    >>> states = []
    >>> result = minimize(SquaredL2().shift([3.0, 0.1]) + L1(), method="fista", callback=states.append)
    >>> states[-1].nit == result.nit
    True
    """

    x: Array
    fun: float
    residual: float | None = None
    gap: float | None = None
    rounding_error: float = 0.0
    violation: float = 0.0
    status: Status | None = None
    duals: tuple[Array, ...] | None = None
    gradient_step_point: Array = None
    nit: int = 0
    should_compute_gap: bool | None = None
    compute_multipliers: Callable[[], tuple[Array, ...]] | None = None


@dataclass(frozen=True, eq=False)
class History:
    """The iterates of a solve with ``history=True``: one entry per iteration, after one for the initial point.

    Attributes
    ----------
    x : array of shape (nit + 1, ...)
        The iterates.
    fun : ndarray of shape (nit + 1,)
        The objective values.
    gap, residual : ndarray of shape (nit + 1,)
        The duality gaps and optimality residuals; NaN where they were not computed.
    time : ndarray of shape (nit + 1,)
        The elapsed time in seconds.
    forward : array of shape (nit, ...) or None
        The point after each gradient step and before its prox, for the methods that take such steps.

    Examples
    --------
    >>> from proxkit import L1, SquaredL2, minimize
    >>> result = minimize(SquaredL2().shift([3.0, 0.1]) + L1(), method="fista", history=True)
    >>> len(result.history) == result.nit + 1
    True
    """

    x: Array
    fun: Floats
    gap: Floats
    residual: Floats
    time: Floats
    forward: Array = None

    def __len__(self) -> int:
        return len(self.fun)


class SolveRecord(Protocol):
    """What a result of `minimize` keeps for its multipliers and for a warm start."""

    warm_start_cache: Any

    def compute_multiplier(self, term: Any) -> Array: ...


@dataclass(frozen=True, eq=False)
class Result:
    """The result of `minimize`.

    Attributes
    ----------
    x : array
        The solution, or the last iterate if ``success`` is false.
    fun : float
        The objective at ``x``, without its indicators.
    success : bool
        Whether ``tol`` was met. ``status`` is then "converged", or "stationary" for a non-convex objective.
    status : str
        The reason for termination: "converged", "max_iter", "max_time", "stopped", "interrupted", "diverged",
        "nonconvex", "stalled", "infeasible", "unbounded", "unattained", "exhausted" or "stationary".
    message : str
        The reason for termination as a sentence, with the remedy for a failure.
    nit : int
        The number of iterations.
    gap : float or None
        A proven upper bound on ``fun`` minus the optimum, or None if the objective has no computable dual bound.
    residual : float or None
        A scale-free measure of the distance from stationarity; None if the gap decides or the method has none.
    violation : float
        The constraint violation at ``x``.
    method : str
        The name of the method that ran.
    reason : str
        Why that method was selected.
    history : History or None
        The iterates, if ``history=True`` was passed.
    duals : tuple of arrays or None
        From ADMM and the primal-dual method, the dual variable of each term that was split off. See `multiplier`.

    Examples
    --------
    >>> from proxkit import L1, SquaredL2, minimize
    >>> result = minimize(SquaredL2(0.5).shift([3.0, 0.1]) + L1())
    >>> result.x.round(6), result.status
    (array([2., 0.]), 'converged')
    """

    x: Array
    fun: float
    success: bool
    status: Status
    message: str
    nit: int
    gap: float | None
    residual: float | None
    violation: float
    method: str
    reason: str
    history: History | None = field(default=None, repr=False)
    duals: tuple[Array, ...] | None = field(default=None, repr=False)
    _solve_record: SolveRecord | None = field(default=None, repr=False, kw_only=True)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_solve_record": None}  # It may hold factorizations and the user's closures.

    def multiplier(self, term: Any) -> Array:
        """Return the Lagrange multiplier, or dual variable, of one term of the objective.

        For a term ``h(A x - b)`` it is the subgradient ``y`` of ``h`` at ``A x - b`` for which the arrays ``A' y`` of
        all terms sum to zero. It includes any factor that the term has in the objective. It is positive at an upper
        bound and negative at a lower bound, and raising an active bound by ``t`` lowers the optimum by about ``t y``.

        Parameters
        ----------
        term : Function
            The object that was added to the objective, or a sum of such objects.

        Returns
        -------
        array or float
            The multiplier, with the shape of ``A x - b``, or of ``x`` for a term without an operator and for a sum of
            terms with different operators. `Affine` has one entry per equation. `Halfspace`, `Hyperplane`, `Slab`
            and ``f <= t`` have a float, which for the last is the decrease of the optimum per unit of ``t``.

        Examples
        --------
        >>> from proxkit import Halfspace, SquaredL2, minimize
        >>> budget = Halfspace([1.0, 1.0], 2.0)
        >>> result = minimize(SquaredL2().shift([2.0, 3.0]) + budget)
        >>> round(result.multiplier(budget), 4)
        3.0
        """
        if self.status in ("infeasible", "unbounded", "diverged"):
            raise ValueError(f"a result with the status {self.status!r} has no multipliers")
        if self._solve_record is None:
            raise ValueError("multiplier needs the result that minimize returned, and not a pickled or copied one")
        return self._solve_record.compute_multiplier(term)

    def _require_history(self) -> History:
        if self.history is None:
            raise ValueError("history=True must be passed to minimize for a plot")
        return self.history

    def plot(self, ax: Any = None) -> Any:
        """Plot the gap, the residual and the objective minus its minimum, by iteration. Needs ``history=True``.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, default=None
            The axes to draw on; by default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that hold the plot.
        """
        from proxkit.plotting.convergence import plot_history

        history = self._require_history()
        curves = {
            "objective minus its minimum": history.fun - history.fun.min(),
            "gap": history.gap,
            "residual": history.residual,
        }
        return plot_history(curves, self.method, ax)

    def plot_iterates(self, objective: Callable[[Array], float], ax: Any = None) -> Any:
        """Plot the gradient and prox steps of a two-variable solve on its contours. Needs ``history=True``.

        Parameters
        ----------
        objective : callable
            The function whose contours are drawn.
        ax : matplotlib.axes.Axes, default=None
            The axes to draw on; by default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that hold the plot.
        """
        from proxkit.plotting.convergence import plot_iterates

        history = self._require_history()
        if tuple(history.x.shape[1:]) != (2,):
            raise ValueError(f"x must be a vector of two entries, got shape {history.x.shape[1:]}")
        return plot_iterates(objective, history.x, history.forward, self.method, ax)
