"""The objectives of the imaging tasks at a returned array. They share no state with the engines."""

import math
from collections.abc import Callable

import numpy as np

from proxkit.backends import get_backend
from proxkit.core.arrays import cast_to_double, get_epsilon, get_namespace, norm, sum_entries
from proxkit.core.certification import Evaluation
from proxkit.core.kernel import vector_kernel
from proxkit.core.tolerances import EPS, ROUNDING_RTOL, estimate_squares_rounding
from proxkit.core.types import Array, Floats
from proxkit.design.base import make_readonly_view
from proxkit.engines.total_variation.engine import RestorationProblem, center_blurred_image
from proxkit.imaging.trend_data import TrendData
from proxkit.linops.builtin import Convolution


def evaluate_restoration(problem: RestorationProblem, u: Array) -> Evaluation:
    """Evaluate the objective of ``problem`` at ``u`` in float64."""
    squares, penalty = (_compute_numpy_terms if get_backend(u).is_host else _compute_device_terms)(problem, u)
    fun = squares / 2 + penalty

    def compute_rounding_error() -> float:
        y = problem.y if problem.observed_mask is None else problem.y[problem.observed_mask]
        error = _compute_rounding_error(y, squares, fun)
        # Deblurring a constant image has a minimum of zero, at a value that the dtype may not represent.
        is_constant = problem.psf is not None and _has_constant_channels(y)
        return error + (get_epsilon(u) * norm(cast_to_double(y))) ** 2 if is_constant else error

    return Evaluation(u, fun, compute_rounding_error)


def _compute_device_terms(problem: RestorationProblem, u: Array) -> tuple[float, float]:
    """Return the residual sum of squares and the penalty."""
    operators = problem.primitives.make_operators(tuple(u.shape), problem.is_isotropic)
    u = cast_to_double(u)
    return _sum_squared_residuals(problem, u), problem.weight * operators.compute_variation(u)


def _compute_numpy_terms(problem: RestorationProblem, u: Array) -> tuple[float, float]:
    """Return the residual sum of squares and the penalty. For denoising, one fused pass computes both."""
    is_denoising = problem.psf is None and problem.observed_mask is None
    shape = (len(u), *[1] * (4 - u.ndim), *u.shape[1:])
    image = make_readonly_view(np.ascontiguousarray(u).reshape(shape))
    target = make_readonly_view(np.ascontiguousarray(problem.y, u.dtype).reshape(shape)) if is_denoising else image
    if problem.is_1d:
        squares, penalty = _sum_1d_terms(image.ravel(), target.ravel(), np.array(problem.weight, float, ndmin=1))
    else:
        squares, variation = _sum_grid_terms(image, target, problem.is_isotropic, np.empty((3, shape[-1])))
        penalty = problem.weight * variation
    return squares if is_denoising else _sum_squared_residuals(problem, u), penalty


def evaluate_trend(u: Array, data: TrendData, weight: float, order: int) -> Evaluation:
    """Evaluate the objective of `trend_filter` in extended precision, since ``weight`` amplifies rounding.

    ``u`` has an entry per distinct position.
    """

    def apply_differences(values: Array, combine: Callable[[Array, Array], Array]) -> Array:
        for k in range(1, order + 1):
            values = k * combine(values[1:], values[:-1]) / (positions[k:] - positions[:-k])
        return combine(values[1:], values[:-1])

    dtype: type[np.floating] = np.longdouble if order else np.float64  # A first difference has no cancellation error.
    trend, positions, observed_mask = u.astype(dtype), data.x.astype(dtype), ~np.isnan(data.y)
    squares = float(np.sum((trend[data.position_indices] - data.y)[observed_mask] ** 2))
    fun = squares / 2 + weight * float(np.abs(apply_differences(trend, np.subtract)).sum())

    def compute_rounding_error() -> float:
        # Polynomial data have a minimum of zero. Only in that case may rounding in the penalty be discounted.
        observed = data.y[observed_mask]
        magnitude = weight * float(apply_differences(np.abs(trend), np.add).sum())
        penalty_error = min(EPS * magnitude, ROUNDING_RTOL * len(observed) * float(observed.var()))
        if np.count_nonzero(data.counts) <= order + 1:  # A polynomial interpolates any such data.
            penalty_error = ROUNDING_RTOL * magnitude
        return _compute_rounding_error(observed, squares, fun) + penalty_error

    return Evaluation(u, fun, compute_rounding_error, data_constant=data.tie_loss)


def _compute_rounding_error(y: Array, squares: float, fun: float) -> float:
    """A constant offset in ``y`` cancels in the residual, so it counts only to second order."""
    y = get_namespace(y).reshape(cast_to_double(y), (-1,))
    summation_error = (ROUNDING_RTOL + EPS * math.sqrt(y.shape[0])) * fun
    return summation_error + estimate_squares_rounding(norm(y - y[0]), math.sqrt(squares)) + (2 * EPS * norm(y)) ** 2


def _has_constant_channels(y: Array) -> bool:
    channels = get_namespace(y).reshape(y, (y.shape[0], -1))
    return bool(get_namespace(y).all(channels == channels[:, :1]))


def _sum_squared_residuals(problem: RestorationProblem, u: Array) -> float:
    u, y, mask = cast_to_double(u), cast_to_double(problem.y), problem.observed_mask
    if problem.psf is not None:
        offset, y = center_blurred_image(y, problem.psf)
        u = Convolution(problem.psf[None], tuple(u.shape)).apply_forward(u - offset)
    return sum_entries((u - y if mask is None else get_namespace(u).where(mask, u - y, 0.0)) ** 2)


@vector_kernel
def _sum_1d_terms(u: Array, y: Array, weights: Floats) -> tuple[float, float]:
    """``|u - y|^2`` and the weighted total variation, for one weight or one per edge."""
    squares, penalty, has_edge_weights = (np.float64(u[0]) - y[0]) ** 2, 0.0, len(weights) > 1
    u_next, target = u[1:], y[1:]
    for j in range(len(u_next)):
        value = np.float64(u_next[j])
        squares += (value - target[j]) ** 2
        penalty += (weights[j] if has_edge_weights else weights[0]) * abs(value - u[j])
    return squares, penalty


@vector_kernel
def _sum_grid_terms(u: Array, y: Array, is_isotropic: bool, scratch: Floats) -> tuple[float, float]:
    """``|u - y|^2`` and the total variation, for (channels, outer, middle, inner)."""
    channel_count, outer_count, middle_count, inner_count = u.shape
    outer_squares, middle_squares, inner_squares = scratch[0], scratch[1], scratch[2]
    squares = variation = 0.0
    for i in range(outer_count):
        for m in range(middle_count):
            for j in range(inner_count):
                outer_squares[j] = middle_squares[j] = inner_squares[j] = 0.0
            for c in range(channel_count):
                line, target, next_inner = u[c, i, m], y[c, i, m], u[c, i, m, 1:]
                next_outer, next_middle = u[c, min(i + 1, outer_count - 1), m], u[c, i, min(m + 1, middle_count - 1)]
                for j in range(inner_count):
                    squares += (np.float64(line[j]) - target[j]) ** 2
                    middle_squares[j] += (np.float64(next_middle[j]) - line[j]) ** 2
                for j in range(inner_count if outer_count > 1 else 0):
                    outer_squares[j] += (np.float64(next_outer[j]) - line[j]) ** 2
                for j in range(inner_count - 1):
                    inner_squares[j] += (np.float64(next_inner[j]) - line[j]) ** 2
            if is_isotropic:
                for j in range(inner_count):
                    variation += np.sqrt(outer_squares[j] + middle_squares[j] + inner_squares[j])
            else:
                for axis in range(outer_count == 1, 3):
                    for j in range(inner_count):
                        variation += np.sqrt(scratch[axis, j])
    return squares, variation
