"""L1 trend filtering, and the selection of its weight.

References
----------
Tibshirani and Taylor (2012), "Degrees of freedom in lasso problems".
Kim and Gu (2004), "Smoothing spline Gaussian regression: more scalable computation via efficient approximation".
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from proxkit.core import validation
from proxkit.core.arrays import move_to_host
from proxkit.core.certification import Evaluation
from proxkit.core.labels import require_numeric_dtype, require_same_row_order
from proxkit.core.result import State
from proxkit.core.tolerances import ROUNDING_RTOL
from proxkit.engines.total_variation.engine import RestorationProblem
from proxkit.engines.total_variation.problem import UNBOUNDED
from proxkit.engines.total_variation.trend import fit_polynomial, generate_trend_iterates
from proxkit.engines.total_variation.tv_1d import certify_tv_1d, denoise_tv_1d
from proxkit.imaging.image_validation import InputImage, check_entry_count, read_solver_options
from proxkit.imaging.objectives import evaluate_trend
from proxkit.imaging.trend_data import TrendData, group_observations
from proxkit.imaging.trend_rounding import round_trend
from proxkit.imaging.verification import run_engine

_MAX_SPACING_VARIATION = 1e-4  # Relative. Beyond it, lattice rounding is no better than entrywise rounding.
_GCV_INFLATION = 1.4  # Of the degrees of freedom. Kim and Gu's value prevents occasional severe undersmoothing.
_MAX_AUTOCORRELATION = 0.5  # A smoother residual contains signal, whatever its score.
_KNOT_GROWTH = 1.3
_MAX_GRID_LENGTH = 80
_MIN_RELATIVE_RESIDUAL = 1e-5  # Ends the search on a signal without noise.


def trend_filter(
    y: Any,
    weight: float | None = None,
    order: int = 1,
    *,
    x: Any = None,
    tol: float = 1e-6,
    max_iter: int | None = None,
    full_output: bool = False,
) -> Any:
    """Fit a piecewise-polynomial trend by L1 trend filtering.

    It minimizes ``|u - y|^2 / 2 + weight * |diff(u, order + 1)|_1``, with the first term over the observed entries.

    Parameters
    ----------
    y : array-like of shape (n_points,)
        The signal. NaN marks a missing value, which the trend imputes.
    weight : float or None, default=None
        Non-negative weight of the penalty, in the units of ``y * x^order``. None selects it by generalized
        cross-validation, which assumes independent noise.
    order : {0, 1, 2, 3}, default=1
        Degree of the polynomial pieces.
    x : array-like of shape (n_points,) or None, default=None
        Positions in any order; None means unit spacing. The differences become divided differences over the distinct
        positions, as in Tibshirani (2014), and tied entries share one fitted value. Dates are measured in days.
    tol : float, default=1e-6
        Largest accepted duality gap, relative to the objective.
    max_iter : int or None, default=None
        Maximum number of iterations; None means 10,000.
    full_output : bool, default=False
        Whether to also return a `Restoration`.

    Returns
    -------
    u : ndarray
        The minimizer, with the shape of ``y``. It is float32 for floats of at most 32 bits, and otherwise float64.
    result : Restoration
        Only if ``full_output`` is True. Its ``change_points`` are the first index of each new level for order 0,
        the knots for order 1, and otherwise the central index of each nonzero difference. They index ``y``, in the
        order of ``x``.

    Examples
    --------
    >>> from proxkit import trend_filter
    >>> u, result = trend_filter([3.0, 2.0, 1.0, 2.0, 3.0], 0.01, full_output=True)
    >>> u.round(1), result.change_points.tolist()
    (array([3., 2., 1., 2., 3.]), [2])
    """
    check_entry_count("y", y)
    check_entry_count("x", x)
    require_numeric_dtype("y", y)
    require_same_row_order(y=y, x=x)
    signal = InputImage(move_to_host(y), None, allows_nan=True)
    if validation.validate_integer("order", order, min_value=0) > 3:
        raise ValueError(f"order must be 0, 1, 2 or 3, got {order}")
    data, options = (
        group_observations(signal.read_signal_values(), x),
        read_solver_options(tol, max_iter, is_signal=True),
    )
    weight = _select_weight(data, order) if weight is None else validation.validate_number("weight", weight)

    if order == 0 and x is None:  # The fused kernels of `denoise_tv` evaluate a long signal several times faster.
        problem = RestorationProblem(data.y[None], weight, observed_mask=data.counts[None] > 0)
        return signal.solve_problem(problem, options, full_output)

    def evaluate_state(state: State) -> Evaluation:
        """Round to the output dtype entrywise or on the spline lattice, whichever gives the lower objective."""
        assert state.duals is not None
        nearest = evaluate_trend(state.x.astype(signal.dtype), data, weight, order)
        spacings, knot_mask = np.diff(data.x), state.duals[1]
        is_accurate = order == 0 or nearest.fun - state.fun <= 1e-2 * options.tol * (state.fun - data.tie_loss)
        if is_accurate or knot_mask.all() or np.ptp(spacings) > _MAX_SPACING_VARIATION * spacings[0]:
            return nearest
        rounded = round_trend(state.x, knot_mask, order, signal.dtype, weight / spacings[0] ** order)
        return min(nearest, evaluate_trend(rounded, data, weight, order), key=lambda evaluation: evaluation.fun)

    states = (
        state._replace(fun=state.fun + data.tie_loss) for state in _generate_states(data, weight, order, options.tol)
    )
    options = dataclasses.replace(options, data_constant=data.tie_loss)
    result = run_engine(states, evaluate_state, signal.dtype_name, options, "interior point" if order else "exact")
    assert result.duals is not None
    u, knot_mask = (
        signal.restore_layout(result.x[data.position_indices]),
        result.duals[1] if order else np.diff(result.x),
    )
    change_points = data.first_indices[np.flatnonzero(knot_mask) + 1 + order // 2]
    result = dataclasses.replace(result, x=u, weight=weight, change_points=change_points, duals=None)
    return (u, result) if validation.validate_bool("full_output", full_output) else u


def _generate_states(data: TrendData, weight: float, order: int, tol: float) -> Iterator[State]:
    """The iterates on the distinct positions, whose objective omits ``data.tie_loss``."""
    x, y, mask = data.x, data.means, data.counts > 0
    observed, no_knots = y[mask], np.zeros(max(len(y) - order - 1, 0), bool)
    if order == 0:
        return iter([_solve_order_zero(data, weight)])
    if len(observed) == 1:
        fitted, knot_mask = observed[0], no_knots
    elif len(observed) <= order + 1:
        fitted, knot_mask = np.polynomial.Legendre.fit(x[mask] - x[0], observed, len(observed) - 1)(x - x[0]), no_knots
    elif weight == 0:
        fitted, knot_mask = np.interp(x, x[mask], observed), ~no_knots
    else:
        return generate_trend_iterates(x, y, data.counts, weight, order, tol)
    return iter([State(np.where(mask, y, fitted), 0.0, gap=0.0, duals=(None, knot_mask))])


def _solve_order_zero(data: TrendData, weight: float) -> State:
    """Equal neighbors stay fused, so repeating each mean weights it. A missing value takes the last level."""
    counts = data.counts.astype(np.intp)
    repeated = np.repeat(data.means, counts)
    state = certify_tv_1d(repeated, weight, denoise_tv_1d(repeated, weight, 0), UNBOUNDED)
    u = state.x[(np.cumsum(counts) - 1).clip(min=0)]
    return state._replace(x=u, duals=(None, np.diff(u) != 0))


def _select_weight(data: TrendData, order: int) -> float:
    """Minimize the generalized cross-validation score on a geometric grid, from the polynomial fit downward."""
    mask, sample_count = data.counts > 0, data.counts.sum()
    if (position_count := np.count_nonzero(mask)) <= order + 1:
        return 0.0
    polynomial = fit_polynomial(data.x, data.means, data.counts, order)
    weight = 1.001 * float(np.abs(polynomial.dual).max()) or 1.0  # Any positive weight reproduces a polynomial.
    data = data._replace(means=polynomial.residual)  # The trend of the residual has the same knots and errors.
    rounding_error = sample_count * (ROUNDING_RTOL * np.nanmax(np.abs(data.y))) ** 2
    min_squares = max(_MIN_RELATIVE_RESIDUAL**2 * (data.counts @ polynomial.residual**2), rounding_error)
    best_weight, best_score, stalled_count = weight, math.inf, 0
    for _ in range(_MAX_GRID_LENGTH):
        *_, state = _generate_states(data, weight, order, 1e-6)
        assert state.duals is not None
        degrees_of_freedom = np.count_nonzero(state.duals[1]) + order + 1
        if degrees_of_freedom >= sample_count:
            return best_weight if best_score < math.inf else weight
        residual = np.sqrt(data.counts[mask]) * (data.means - state.x)[mask]
        autocorrelation = residual[1:] @ residual[:-1] / (residual @ residual or 1.0)
        squares, stalled_count = residual @ residual + 2 * data.tie_loss, stalled_count + 1
        # The inflation is in the exponent, so that a signal with little noise can use nearly all degrees of freedom.
        score = squares / (1 - degrees_of_freedom / sample_count) ** (2 * _GCV_INFLATION)
        if (score := score if autocorrelation <= _MAX_AUTOCORRELATION else math.inf) <= best_score:
            best_weight, best_score, stalled_count = weight, score, 0
        # While the residuals are autocorrelated, a signal of higher frequency may remain.
        is_past_minimum = stalled_count >= 3 and autocorrelation <= position_count**-0.5
        if is_past_minimum or degrees_of_freedom >= position_count or squares <= min_squares:
            break
        weight /= _KNOT_GROWTH ** (order + 1.5)  # The number of knots grows about as `weight ** (-1 / (order + 1.5))`.
    return best_weight
