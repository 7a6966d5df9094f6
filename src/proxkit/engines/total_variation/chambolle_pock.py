"""Total-variation denoising and inpainting of images and volumes by the Chambolle-Pock primal-dual method.

The data are centered and divided by the weight, so that float32 iterates work in any units. The duality gap is
computed in float64 from the unrounded data.

References
----------
Chambolle and Pock (2011), "A first-order primal-dual algorithm for convex problems with applications to imaging".
Chambolle and Pock (2015), "A remark on accelerated block coordinate descent for computing the proximity operators of
a sum of convex functions".
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from proxkit.core.arrays import clip, copy_array, get_namespace, sum_entries
from proxkit.core.result import State
from proxkit.core.threads import get_thread_count, open_thread_pool
from proxkit.core.tolerances import ROUNDING_RTOL
from proxkit.core.types import Array, Floats
from proxkit.engines.total_variation.operators import compute_means
from proxkit.engines.total_variation.primitives import TVPrimitives
from proxkit.engines.total_variation.problem import GridIterates, TVProblem
from proxkit.engines.total_variation.tv_1d import denoise_tv_1d

_STRONG_CONVEXITY_FRACTION = 0.4  # The fraction of the data term's modulus that the accelerated steps assume.
_MAX_BATCHES_BEFORE_ALTERNATION = 24  # Then a slowly converging anisotropic image switches to exact 1-D solves.


def generate_chambolle_pock_iterates(
    problem: TVProblem, primitives: TVPrimitives, tol: float, max_batches: int
) -> Iterator[State]:
    """Yield one state per batch of iterations, for a positive weight and no blur.

    The missing entries of ``problem.y`` hold the starting point. Finite bounds require an ``observed_mask``.
    """
    y, weight, mask = problem.y, problem.weight, problem.observed_mask
    xp, observed, layout = get_namespace(y), y if mask is None else y[mask], primitives.make_layout(y.shape)
    y_min, y_max = float(xp.min(observed)), float(xp.max(observed))
    # Every minimizer lies in the range of the data. Adding that box makes every dual point feasible.
    lower, upper = (min(max(value, problem.bounds[0]), problem.bounds[1]) for value in (y_min, y_max))
    center = (lower + upper) / 2
    scaled = layout.to_grid(y, center)
    # A smaller weight cannot flatten the extreme pixel.
    if (weight >= (y_max - y_min) / 12 and not problem.omits_border) or lower == upper:
        centered_problem = problem._replace(y=layout.from_grid(scaled), bounds=(lower, upper))
        if state := _find_constant_solution(centered_problem, center, primitives):
            yield state
            return
    scaled /= weight
    radius = max(upper - center, center - lower) / weight
    dtype: type = np.float64
    if tol >= 1e-5 and 1e-4 < radius < 1e3:  # The box is rounded outward, which only weakens the lower bound.
        dtype, radius = np.float32, float(np.float32(radius * (1 + 1e-6)))
    if mask is None:  # The iterates preserve the mean as long as they are not clipped.
        radius *= 4
    grid_mask = None if mask is None else layout.to_grid(mask)
    grid_problem = problem._replace(y=scaled, weight=1.0, observed_mask=grid_mask, bounds=(-radius, radius))
    rounding_error = ROUNDING_RTOL * math.prod(y.shape) * (upper - lower) * min(weight, upper - lower)

    def unscale_image(get_image: Callable[[], Array]) -> Array:
        u, axes = get_image(), layout.spatial_axes
        if mask is None:  # Rounding has shifted the mean.
            u += compute_means(scaled, axes) - compute_means(u, axes)
        u *= weight
        u += center
        u = layout.from_grid(u, (lower, upper))
        return xp.where(mask, y, u) if problem.fixes_observed else u

    def build_state(get_image: Callable[[], Array], fun: float, gap: float) -> State:
        x = functools.partial(unscale_image, get_image)
        return State(x, weight**2 * fun, gap=weight**2 * gap, rounding_error=rounding_error)

    is_anisotropic_2d = not problem.is_isotropic and scaled.shape[1:3] == (1, 1)
    can_alternate = is_anisotropic_2d and mask is None and primitives.has_1d_solver
    with open_thread_pool(get_thread_count()) as pool:
        grid = primitives.make_grid(grid_problem, dtype, pool)
        for batch_count, (fun, gap) in enumerate(_run_batches(grid, grid_problem, tol, max_batches)):
            yield build_state(grid.get_image, fun, gap)
            if can_alternate and batch_count >= _MAX_BATCHES_BEFORE_ALTERNATION and 25 * tol * fun < gap < math.inf:
                break
    yield from itertools.starmap(build_state, _generate_alternating_iterates(scaled.reshape(len(scaled), -1)))


def _find_constant_solution(problem: TVProblem, center: float, primitives: TVPrimitives) -> State | None:
    """Return the best constant image if it is provably optimal. ``center`` has been subtracted from ``y`` only."""
    y, mask, (lower, upper) = problem.y, problem.observed_mask, problem.bounds
    xp, operators = get_namespace(y), primitives.make_operators(y.shape, problem.is_isotropic)
    counts, axes = 1.0 if mask is None else xp.astype(mask, y.dtype), operators.axes
    means = compute_means(y, axes) if mask is None else compute_means(y * counts, axes) / compute_means(counts, axes)
    if lower < upper and not operators.has_feasible_dual_field((y - means) * counts, problem.weight):
        return None
    u = xp.broadcast_to(clip(means + center, lower, upper), y.shape)
    residual = clip(means, lower - center, upper - center) - y  # The optimum excludes the rounding error of u.
    return State(lambda: copy_array(u), sum_entries(residual**2 * counts) / 2, gap=0.0)


def _run_batches(grid: GridIterates, problem: TVProblem, tol: float, max_batches: int) -> Iterator[tuple[float, float]]:
    """Yield the objective and the gap before each batch. Between checks the objective is stale and the gap infinite."""
    radius, mask = problem.bounds[1], problem.observed_mask
    is_strongly_convex = mask is None or bool(get_namespace(mask).all(mask))
    tau = 2.0 if is_strongly_convex else min(max(radius / 16, 0.01), 1e3) / grid.axis_count**0.5
    # The initial duals are zero, so the initial gap is the whole objective and is not computed.
    next_check, fun, steps = 1, math.inf, np.empty((grid.batch_size, 3))
    for batch_count in itertools.count():
        if batch_count >= min(next_check, max_batches):
            fun, gap = grid.compute_objective_and_gap()
            yield fun, gap
            # The gap decreases roughly as 1 / batch_count^2.
            next_check = int(batch_count * min(max((gap / (tol * fun + 1e-300)) ** 0.4, 1.05), 3.0)) + 1
            if grid.dtype == np.float32 and math.prod(problem.y.shape) * radius * 1e-7 > gap:
                grid.convert_to_float64()
        else:
            yield fun, math.inf
        for row in steps:
            theta = 1 / math.sqrt(1 + 2 * _STRONG_CONVEXITY_FRACTION * tau) if is_strongly_convex else 1.0
            sigma = 1 / (4 * grid.axis_count * tau)
            row[:], tau = (tau, sigma, theta), tau * theta
        grid.run_iterations(steps)


def _generate_alternating_iterates(y: Floats) -> Iterator[tuple[Callable[[], Floats], float, float]]:
    """Accelerated dual block coordinate descent, with exact 1-D solves on the columns and then on the rows.

    One iteration costs about fifty primal-dual iterations, but the iteration count does not grow with the weight.
    """
    row_dual = extrapolated = np.zeros(y.shape)
    for k in itertools.count():
        row_input = denoise_tv_1d(y - extrapolated, 1.0, 0) + extrapolated
        u = denoise_tv_1d(row_input, 1.0, 1)
        previous_dual, row_dual, residual = row_dual, row_input - u, y - u
        extrapolated = row_dual + k / (k + 3) * (row_dual - previous_dual)
        variation = sum(float(np.abs(np.diff(u, axis=axis)).sum()) for axis in (0, 1))
        squared_norm, inner_product = (float(np.einsum("ij,ij", residual, other)) for other in (residual, u))
        yield u[:, None, None].copy, squared_norm / 2 + variation, max(variation - inner_product, 0.0)
