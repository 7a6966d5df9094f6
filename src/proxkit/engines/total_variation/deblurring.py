"""Total-variation deblurring by over-relaxed ADMM, with the linear solve in the DCT basis.

With reflecting boundaries the DCT diagonalizes the Laplacian and any symmetric blur. An asymmetric blur gets its own
dual variable, and is majorized by an operator that the DCT diagonalizes. Edges converge fastest at a small penalty
parameter and flat regions at a large one, so it sweeps that range, ever more slowly. The iterates are float32 while
that is sufficient. The objective and the lower bound are always computed in float64.

References
----------
Chambolle and Pock (2011), "A first-order primal-dual algorithm for convex problems with applications to imaging".
Ng, Chan and Tang (1999), "A fast algorithm for deblurring models with Neumann boundary conditions".
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from proxkit.core.arrays import (
    cast_to_double,
    clip,
    copy_array,
    divide_or_zero,
    get_namespace,
    make_zeros,
    norm,
    sum_entries,
)
from proxkit.core.result import State
from proxkit.core.tolerances import ROUNDING_RTOL
from proxkit.core.types import Array
from proxkit.engines.total_variation.blur import Blur
from proxkit.engines.total_variation.dual_update import RELAXATION, DualPair, make_admm_update, make_projection_update
from proxkit.engines.total_variation.operators import TVOperators, compute_means
from proxkit.engines.total_variation.problem import UNBOUNDED, TVProblem

_BATCH_SIZE = 20  # Iterations per state.
_MAX_FLOAT32_BATCHES = 40


class _Terms(NamedTuple):
    """One value per term. Duals are feasible if ``K' data + D' tv + box = 0`` and ``tv`` is in the dual ball."""

    data: Array  # An output of the `Blur`.
    tv: Array
    box: Array


def _get_sweep_range(problem: TVProblem) -> tuple[float, float]:
    """Return the range of the penalty parameter, relative to its best constant value.

    An anisotropic image converges linearly at that value, and more slowly under sweeps.
    """
    return (0.15, 20.0) if problem.is_isotropic or problem.y.ndim == 2 else (1.0, 1.0)


def _relax_toward(anchor: Array, point: Array) -> None:
    """Add ``RELAXATION * (point - anchor)`` to ``anchor`` in place."""
    anchor -= point
    anchor *= 1 - RELAXATION
    anchor += point


class _ADMMIterates:
    """The iterates for the blur ``K`` and the gradient ``D``, in the precision of the starting point ``u``."""

    def __init__(self, problem: TVProblem, operators: TVOperators, blur: Blur, base_penalty: float, u: Array) -> None:
        self._problem, self._operators, self._base_penalty = problem, operators, base_penalty
        self._is_bounded, self._float64_blur, self.u = problem.bounds != UNBOUNDED, blur, u
        self._set_precision()
        base_steps = self._compute_steps(1.0)
        self._majorant = self._blur.compute_majorant(base_steps.tv / base_steps.data * self._laplacian)
        # The over-relaxed point, around which an asymmetric blur is majorized.
        self._anchor_dct = operators.apply_dct(u)
        self._anchor_output = self._blur.apply_forward(u, self._anchor_dct)
        zeros = (make_zeros(shape, u) for shape in (u.shape, operators.gradient.dimsd, u.shape))
        self._pairs = _Terms(*(DualPair(zero, copy_array(zero)) for zero in zeros))
        steps = self._compute_steps(_get_sweep_range(problem)[0])
        self._update_duals(steps, _Terms(*(make_admm_update(step, step, 1.0) for step in steps)), self._anchor_output)

    def _set_precision(self) -> None:
        self._blur = blur = self._float64_blur.cast_like(self.u)
        self._adjoint_target = blur.response * blur.target if blur.is_symmetric else None
        self._laplacian = self._operators.compute_laplacian_eigenvalues(self.u)

    def convert_to_float64(self) -> None:
        self._pairs = _Terms(*(DualPair(*map(cast_to_double, pair)) for pair in self._pairs))
        self.u, self._anchor_dct = cast_to_double(self.u), cast_to_double(self._anchor_dct)
        self._set_precision()
        self._majorant = self._blur.response**2 if self._blur.is_symmetric else cast_to_double(self._majorant)
        self._anchor_output = self._blur.apply_forward(self._operators.apply_dct(self._anchor_dct, inverse=True))

    def _compute_steps(self, relative_penalty: float) -> _Terms:
        """At a data step of 1 the data term's trial is constant, so the linear solve handles that term exactly."""
        penalty = relative_penalty * self._base_penalty
        data_step = 1.0 if self._blur.is_symmetric else min(penalty**0.5, 1.0)
        return _Terms(data_step, penalty, min(penalty, 1.0) / 2)

    def _compute_diagonal(self, steps: _Terms) -> Array:
        diagonal = steps.tv * self._laplacian
        diagonal += self._majorant if steps.data == 1 else steps.data * self._majorant
        return diagonal + steps.box if self._is_bounded else diagonal

    def _apply_penalty_adjoints(self, pairs: _Terms) -> Array:
        adjoint = self._operators.apply_gradient_adjoint(pairs.tv.trial)
        return adjoint + pairs.box.trial if self._is_bounded else adjoint

    def _update_duals(self, steps: _Terms, updates: _Terms, output: Array) -> None:
        (data, tv, box), (lower, upper) = self._pairs, (steps.box * bound for bound in self._problem.bounds)
        if not self._blur.is_symmetric:
            target = self._blur.target
            data = updates.data.apply_update(data, output, lambda v: (v - steps.data * target) / (1 + steps.data))
        if self._is_bounded:
            box = updates.box.apply_update(box, self.u, lambda v: v - clip(v, lower, upper))
        self._pairs = _Terms(data, self._operators.update_dual_field(tv, self.u, updates.tv, self._problem.weight), box)

    def run_iteration(self, relative_penalty: float, next_relative_penalty: float) -> None:
        steps, blur, apply_dct = self._compute_steps(relative_penalty), self._blur, self._operators.apply_dct
        adjoint = self._apply_penalty_adjoints(self._pairs)
        if blur.is_symmetric:
            u_dct = apply_dct(adjoint, overwrite=True)  # In place, since page faults cost as much as the arithmetic.
            u_dct *= -1
            u_dct += self._adjoint_target
        else:
            gradient_dct = blur.transform_adjoint(self._pairs.data.trial + steps.data * self._anchor_output, adjoint)
            u_dct = steps.data * self._majorant * self._anchor_dct - gradient_dct
        u_dct /= self._compute_diagonal(steps)
        if not blur.is_symmetric:
            _relax_toward(self._anchor_dct, u_dct)
        self.u, output = apply_dct(u_dct, inverse=True, overwrite=True), None
        if not blur.is_symmetric:
            _relax_toward(self._anchor_output, output := blur.apply_forward(self.u))
        next_steps = self._compute_steps(next_relative_penalty)
        self._update_duals(steps, _Terms(*map(make_admm_update, steps, next_steps)), output)

    def project_duals(self, projection_count: int) -> _Terms:
        """Return nearly feasible float64 duals, by accelerated alternating projections from the current ones."""
        blur, operators, steps = self._blur, self._operators, self._compute_steps(0.3)
        data, tv, box = (pair.dual for pair in self._pairs)
        data = blur.apply_forward(self.u) - blur.target if blur.is_symmetric else data
        pairs = _Terms(DualPair(data, data), DualPair(copy_array(tv), copy_array(tv)), DualPair(box, box))
        scaling = -1 / self._compute_diagonal(steps)
        is_negative, is_positive, where = box < 0, box > 0, get_namespace(box).where

        def project_onto_signs(v: Array) -> Array:
            return where((is_negative & (v < 0)) | (is_positive & (v > 0)), v, 0.0)

        for k in range(projection_count):
            step_dct = scaling * blur.transform_adjoint(pairs.data.trial, self._apply_penalty_adjoints(pairs))
            step = operators.apply_dct(step_dct, inverse=True)
            updates = _Terms(*(make_projection_update(step_size, k / (k + 3)) for step_size in steps))
            pairs = _Terms(
                updates.data.apply_update(pairs.data, blur.apply_forward(step, step_dct), lambda v: v),
                operators.update_dual_field(pairs.tv, step, updates.tv, self._problem.weight),
                updates.box.apply_update(pairs.box, step, project_onto_signs) if self._is_bounded else pairs.box,
            )
        return _Terms(*(cast_to_double(pair.dual) for pair in pairs))


def _compute_lower_bound(problem: TVProblem, operators: TVOperators, blur: Blur, duals: _Terms) -> float:
    """Return the dual objective after a shift, a Poisson solve and a scaling have made ``duals`` feasible."""
    data, tv, box, (lower, upper) = blur.decode_output(duals.data), duals.tv, duals.box, problem.bounds
    data = data - compute_means(data + box, operators.axes)  # The range of D' has zero mean.
    residual_dct = blur.transform_adjoint(blur.encode_output(data), operators.apply_gradient_adjoint(tv) + box)
    tv = tv - operators.compute_min_norm_field(residual_dct)
    linear, quadratic = -sum_entries(data * problem.y), sum_entries(data**2)
    for bound, multipliers in ((lower, (None, 0.0)), (upper, (0.0, None))):
        if bound not in UNBOUNDED:  # The multiplier of an infinite bound is zero.
            linear -= bound * sum_entries(clip(box, *multipliers))
    max_scale = problem.weight / max(operators.compute_max_norm(tv), 1e-300)
    scale = min(max(divide_or_zero(linear, quadratic), 0.0), max_scale)
    return scale * linear - scale**2 * quadratic / 2


def _evaluate_constant_image(problem: TVProblem, operators: TVOperators, blur: Blur) -> State:
    """Return the best constant image. Its gap is zero if it is provably optimal, and otherwise the whole objective."""
    y, (lower, upper), xp = problem.y, problem.bounds, get_namespace(problem.y)
    means = compute_means(y, operators.axes)
    u = clip(means, lower, upper) + xp.zeros_like(y)
    fun, sources = sum_entries((y - u) ** 2) / 2, blur.apply_adjoint(y - means)
    # The multiplier of an active bound must have one sign, which K' need not preserve if psf has negative entries.
    has_valid_multiplier = blur.is_nonnegative or xp.all((lower <= means) & (means <= upper))
    is_optimal = has_valid_multiplier and operators.has_feasible_dual_field(sources, problem.weight)
    return State(u, fun, gap=0.0 if is_optimal else fun, rounding_error=ROUNDING_RTOL * fun)


class _Batch(NamedTuple):
    penalties: list[float]  # The relative penalty of each iteration, and of the one that follows.
    sweep_length: int  # In batches.
    is_mid_sweep: bool  # The duals are most accurate there.


def _generate_batches(sweep_range: tuple[float, float]) -> Iterator[_Batch]:
    for sweep_index in itertools.count():
        length = max(sweep_index, 2)
        penalties = [*np.geomspace(*sweep_range, length * _BATCH_SIZE).tolist(), sweep_range[0]]
        for index in range(length):
            yield _Batch(penalties[index * _BATCH_SIZE :][: _BATCH_SIZE + 1], length, index == (length - 1) // 2)


def _compute_objective(problem: TVProblem, operators: TVOperators, blur: Blur, u: Array) -> float:
    squares = sum_entries((blur.apply_forward(u) - blur.target) ** 2)
    return squares / 2 + problem.weight * operators.compute_variation(u)


def generate_deblurring_iterates(
    problem: TVProblem, operators: TVOperators, tol: float, max_batches: int
) -> Iterator[State]:
    """Yield the best point after each batch of iterations, for a ``psf`` that sums to one.

    ``problem.y`` must be centered, since an offset causes cancellation in the lower bound.
    """
    y, weight, bounds, blur = problem.y, problem.weight, problem.bounds, Blur(problem, operators)
    yield (state := _evaluate_constant_image(problem, operators, blur))
    best, funs, lower_bound, last_check = state.x, [state.fun], state.fun - (state.gap or 0.0), 0
    xp, deviation = get_namespace(y), norm(y) / math.prod(y.shape) ** 0.5 or weight
    float32_error = 2e-6 * math.prod(y.shape) * weight * deviation  # What rounding adds to the penalty.
    magnitudes = weight, deviation, 1 / weight, 1 / deviation, *(abs(b) for b in bounds if b not in UNBOUNDED)
    is_float32 = tol >= 1e-5 and max(magnitudes) < 1e12  # Their squares must be in range.
    u = xp.astype(clip(y, *bounds), xp.float32 if is_float32 else xp.float64, copy=False)
    iterates = _ADMMIterates(problem, operators, blur, min(4.5 * weight / deviation, 1e6), u)
    for batch_count, batch in enumerate(_generate_batches(_get_sweep_range(problem)), 1):
        if is_float32 and (float32_error > tol * funs[-1] or batch_count > _MAX_FLOAT32_BATCHES):
            iterates.convert_to_float64()
            is_float32 = False
        for penalty, next_penalty in itertools.pairwise(batch.penalties):
            iterates.run_iteration(penalty, next_penalty)
        u = cast_to_double(iterates.u) if bounds == UNBOUNDED else clip(cast_to_double(iterates.u), *bounds)
        value = _compute_objective(problem, operators, blur, u)
        best, fun = (u, value) if value < funs[-1] else (best, funs[-1])
        funs.append(fun)
        expected_gap = (funs[max(batch_count - batch.sweep_length, 0)] - fun) / 3
        is_due = expected_gap <= tol * fun + state.rounding_error or batch_count > 2 * last_check + 16
        if (batch.is_mid_sweep and is_due) or batch_count == max_batches:
            duals = iterates.project_duals((6 + batch_count) * (1 if blur.is_symmetric else 2))
            lower_bound = max(lower_bound, _compute_lower_bound(problem, operators, blur, duals))
            last_check = batch_count
        yield state._replace(x=best, fun=fun, gap=max(fun - lower_bound, 0.0))
