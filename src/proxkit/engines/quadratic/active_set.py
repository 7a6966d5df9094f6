"""A primal active-set method for a quadratic plus a separable penalty, with an updated Cholesky factor.

A coefficient is *free* on one smooth piece of its penalty, or *fixed* at a breakpoint or bound. Each iteration frees
the fixed coefficients with the largest KKT violations, and takes Newton steps to the minimizer over the free set,
fixing any coefficient that blocks a step.

Osborne, Presnell and Turlach (2000), "A new approach to variable selection in least squares problems".
"""

import contextlib
from typing import NamedTuple, Protocol

import numpy as np

from proxkit.core.kernel import kernel, shared_kernel
from proxkit.core.tolerances import EPS
from proxkit.core.types import Floats, Indices
from proxkit.engines.quadratic.iterate import Iterate
from proxkit.linalg.cholesky import (
    JITTER,
    append_cholesky_rows,
    dot,
    remove_cholesky_row,
    substitute_backward,
    substitute_forward,
    subtract_scaled,
)
from proxkit.terms.penalty import Penalty, clip, compute_subdifferential

_MIN_LAPACK_SIZE = 500  # Above this number of free coefficients, LAPACK factorizes faster.
_MAX_REFACTORIZATION_SIZE = 200  # Up to this number of free coefficients, a stale factor is always recomputed.
# The rows of `FreeSet.scratch` after the two for Givens rotations. As one array, they add no cost to a kernel call.
_DIRECTION_ROW, _STEP_ROW, _INITIAL_CORRELATION_ROW, _VIOLATIONS_ROW = range(2, 6)


class PenalizedQuadratic(Protocol):
    """The fields of an `Iterate`, with the Gram matrix and the norm that sets the scale of rounding errors."""

    w: Floats
    correlation: Floats
    column_norms: Floats
    penalty: Penalty
    target_norm: float

    def get_gram(self) -> Floats: ...


class GramProblem:
    """A `PenalizedQuadratic` with an explicit Gram matrix."""

    def __init__(
        self, gram: Floats, penalty: Penalty, w: Floats, correlation: Floats, target_norm: float,
        norms: Floats | None = None,
    ) -> None:  # fmt: skip
        self._gram, self.penalty, self.target_norm = gram, penalty, target_norm
        self.w, self.correlation = w, correlation
        self.column_norms = np.sqrt(np.maximum(gram.diagonal(), 0.0)) if norms is None else norms

    def get_gram(self) -> Floats:
        return self._gram


class FreeSet(NamedTuple):
    """The free coefficients, indexed by row of the Cholesky factor or by column."""

    factor: Floats
    free_indices: Indices  # By row: the column.
    rhs: Floats  # By row: the Newton system's right-hand side, then its forward substitution.
    signs: Floats  # By column: the sign of a free coefficient, and zero for a fixed one.
    diagonal_shift: Floats  # By column: the factor's addition to the Gram diagonal.
    scratch: Floats  # Work vectors, indexed by the `_*_ROW` constants.


class ActiveSetState(NamedTuple):
    """The state that persists between solves. Scalars are arrays of one entry, so that kernels can update them."""

    free_set: FreeSet
    correlation_slope: Floats  # By column: the derivative of the correlation with respect to alpha.
    ranked_indices: Indices  # Scratch array for the entering candidates.
    free_count: Indices  # The size of the free set.
    last_alpha: Floats


class AlphaBatch(NamedTuple):
    """Decreasing alphas, with one output row or entry each."""

    alphas: Floats
    coefs: Floats
    iteration_counts: Indices


class ActiveSetSolver:
    """Keeps the Cholesky factor between calls, as a warm start for the next alpha."""

    def __init__(self, problem: PenalizedQuadratic) -> None:
        self._problem = problem
        self._factor, self._free_indices = np.empty((0, 0)), np.empty(0, np.intp)
        self.mean_removal_count = 0.0  # Recent removals from the free set per alpha; each is a pass over the factor.
        self.reset_factor()

    @property
    def free_count(self) -> int:
        return int(self._free_count[0])

    @property
    def alpha(self) -> float:
        return float(self._last_alpha[0])

    def reset_factor(self) -> None:
        """Discard the factor, after a change of the Gram matrix."""
        self._free_count, self._last_alpha = np.zeros(1, np.intp), np.zeros(1)
        self._diagonal_shift = self._correlation_slope = np.empty(0)

    def prepare_state(self, alpha: float) -> ActiveSetState:
        m, support_size = len(self._problem.w), int(np.count_nonzero(self._problem.w))
        self._ensure_capacity(m, min(m, 2 * support_size + 200))
        if self.free_count == 0 and support_size > _MIN_LAPACK_SIZE:
            self._initialize_factor(alpha)
        rows, ranked = np.zeros((8, m)), np.empty(m, np.intp)
        free_set = FreeSet(self._factor, self._free_indices, rows[0], rows[1], self._diagonal_shift, rows[2:])
        return ActiveSetState(free_set, self._correlation_slope, ranked, self._free_count, self._last_alpha)

    def solve(self, alphas: Floats, tol: float, max_iter: int) -> tuple[Floats, Indices, bool]:
        """Return solutions and iteration counts for a prefix of ``alphas``, and whether the last one converged."""
        problem, norm, index = self._problem, self._problem.target_norm, 0
        coefs, counts = np.empty((len(alphas), len(problem.w))), np.zeros(len(alphas), np.intp)
        iterate = Iterate(problem.w, problem.correlation, problem.column_norms, problem.penalty)
        while True:
            gram, state = problem.get_gram(), self.prepare_state(alphas[index])
            batch = AlphaBatch(alphas[index:], coefs[index:], counts[index:])
            size, removed, is_converged = solve_active_set_path(gram, iterate, norm, state, batch, tol, max_iter)
            index += size - 1
            self.mean_removal_count = (self.mean_removal_count + removed) / (1 + size)
            if is_converged or counts[index] == max_iter:  # Otherwise the factor needs more capacity.
                return coefs[: index + 1], counts[: index + 1], is_converged

    def _initialize_factor(self, alpha: float) -> None:
        """Factorize with LAPACK. If dependent columns make that fail, the kernel appends the rows instead."""
        problem = self._problem
        free = np.flatnonzero(problem.penalty.get_free_mask(problem.w) & (problem.column_norms > 0))
        block, k = problem.get_gram()[free].take(free, axis=1), len(free)
        shift = alpha * problem.penalty.l2[free] + JITTER * block.diagonal()
        block.flat[:: k + 1] += shift
        with contextlib.suppress(np.linalg.LinAlgError):
            self._factor[:k, :k] = np.linalg.cholesky(block.T, upper=True).T
            self._free_indices[:k], self._diagonal_shift[free], self._free_count[0] = free, shift, k

    def _ensure_capacity(self, columns: int, rows: int) -> None:
        if columns > len(self._diagonal_shift):
            padding = np.zeros(columns - len(self._diagonal_shift))
            self._diagonal_shift = np.concatenate([self._diagonal_shift, padding])
            self._correlation_slope = np.concatenate([self._correlation_slope, padding])
        k, capacity = self.free_count, len(self._free_indices)
        if rows > capacity * (1 if rows == columns else 1.3) or k == capacity < columns:
            rows = max(rows, k + 1)
            factor, free = np.empty((rows, rows | 8)), np.empty(rows, np.intp)  # A width of 2^n thrashes the cache.
            factor[:k, :k], free[:k] = self._factor[:k, :k], self._free_indices[:k]
            self._factor, self._free_indices = factor, free


@shared_kernel
def solve_active_set_path(
    gram: Floats, iterate: Iterate, target_norm: float, state: ActiveSetState, batch: AlphaBatch, tol: float,
    max_iter: int,
) -> tuple[int, int, bool]:  # fmt: skip
    """Return the number of rows written to ``batch``, the number of removals, and whether the last row is optimal."""
    (w, correlation, norms, penalty), (alphas, coefs, iteration_counts) = iterate, batch
    free_set, slope, _, free_count, last_alpha = state
    m, (l1, l2, lower, upper), (L, free, rhs, signs, shift, scratch) = len(w), penalty, free_set
    step, initial_correlation, k = scratch[_STEP_ROW], scratch[_INITIAL_CORRELATION_ROW], free_count[0]
    for j in range(m):
        signs[j] = 0.0
    for i in range(k - 1, -1, -1):  # The caller may have changed w since the factor was last used.
        j = free[i]
        if lower[j] < w[j] < upper[j] and w[j] != 0:
            signs[j] = 1.0 if w[j] > 0 else -1.0
        else:
            remove_cholesky_row(L, k, i, free, rhs, scratch)
            k -= 1
    stale_count = removal_count = 0
    for index in range(len(alphas)):
        alpha = alphas[index]
        alpha_step = min(alpha - last_alpha[0], 0.0)
        for j in range(m):
            initial_correlation[j] = correlation[j]
        while True:
            # Pricing. The rounding error of a correlation is `rounding` times its column norm.
            penalty_value, rounding = 0.0, 4 * EPS * target_norm
            for j in range(m):
                step[j] = w[j]
                penalty_value += alpha * (l1[j] * abs(w[j]) + l2[j] * w[j] * w[j] / 2)
                rounding += 4 * EPS * norms[j] * abs(w[j])
            factor_size, lookahead = k, alpha_step if iteration_counts[index] == 0 else 0.0
            first_entering, k, has_deferred = _select_entering_variables(iterate, state, k, alpha, lookahead, rounding)

            system = _build_rhs(gram, iterate, free_set, k, factor_size, alpha, rounding, 0.1 * tol * penalty_value)
            first_nonzero, is_stale, is_shift_low, is_stationary = system
            is_optimal = is_stationary and k == first_entering and not has_deferred
            if is_optimal or iteration_counts[index] == max_iter or (has_deferred and factor_size == len(free) < m):
                for i in range(factor_size, k):
                    signs[free[i]] = 0.0
                k = factor_size
                break

            # Factor update, forward substitution and Newton steps.
            iteration_counts[index] += 1
            stale_count += is_stale
            if is_shift_low or (is_stale and (k <= _MAX_REFACTORIZATION_SIZE or 64 * stale_count >= k)):
                factor_size = stale_count = 0
                for i in range(k):
                    shift[free[i]] = alpha * l2[free[i]]
            append_cholesky_rows(L, factor_size, k, free, gram, shift)
            for i in range(first_nonzero):
                rhs[i] = 0.0
            substitute_forward(L, rhs, first_nonzero, k)
            k = _take_newton_step(iterate, free_set, k, first_entering, alpha)

            is_optimal = not has_deferred  # A step of zero shows optimality up to rounding.
            for j in range(m):
                step[j] = w[j] - step[j]
                is_optimal &= step[j] == 0
                removal_count += signs[j] == 0 and step[j] != 0
            if is_optimal:
                break
            _update_correlations(gram, iterate, free_set, k, alpha)
        for j in range(m):
            coefs[index, j] = w[j]
            slope[j] = (correlation[j] - initial_correlation[j]) / alpha_step if alpha_step < 0 else 0.0
        free_count[0], last_alpha[0] = k, alpha
        if not is_optimal:
            return index + 1, removal_count, False
    return len(alphas), removal_count, True


@kernel
def _build_rhs(
    gram: Floats,
    iterate: Iterate,
    free_set: FreeSet,
    k: int,
    factor_size: int,
    alpha: float,
    rounding: float,
    max_gap: float,
) -> tuple[int, bool, bool, bool]:
    """Write the right-hand side for ``k`` free coefficients, and the signs and shifts of those not yet in the factor.

    Returns the first row whose entry exceeds its rounding error, whether any shift of the factor is too large, whether
    any is too small, and whether the free coefficients are optimal. The ridge term changes with alpha; a stale factor
    whose shift is too large still gives descent steps, but one whose shift is too small does not.
    """
    (w, correlation, norms, (l1, l2, _, _)), (_, free, rhs, signs, shift, _) = iterate, free_set
    first_nonzero, is_stale, is_shift_low, is_stationary = k, False, False, True
    for i in range(k - 1, -1, -1):
        j = free[i]
        if i >= factor_size:
            signs[j] = 1.0 if w[j] > 0 or (w[j] == 0 and correlation[j] > 0) else -1.0
            shift[j] = alpha * l2[j]
        is_stale |= l2[j] > 0 and shift[j] - alpha * l2[j] > 1e-12 * (gram[j, j] + shift[j])
        is_shift_low |= shift[j] < alpha * l2[j]
        rhs[i] = correlation[j] - alpha * (l2[j] * w[j] + l1[j] * signs[j])
        if abs(rhs[i]) > rounding * norms[j]:
            first_nonzero, is_within_tol = i, rhs[i] ** 2 * k <= max_gap * alpha * l2[j]
            is_stationary &= k > _MAX_REFACTORIZATION_SIZE and is_within_tol
    return first_nonzero, is_stale, is_shift_low, is_stationary


@kernel
def _update_correlations(gram: Floats, iterate: Iterate, free_set: FreeSet, k: int, alpha: float) -> None:
    """Subtract ``gram @ step``, reading the rows of the ``k`` free or of the fixed columns, whichever are fewer."""
    (w, correlation, _, (l1, l2, _, _)), (_, _, _, signs, shift, scratch) = iterate, free_set
    step, m = scratch[_STEP_ROW], len(w)
    for j in range(m):
        if 2 * k < m:
            if step[j] != 0:
                subtract_scaled(correlation, step[j], gram[j], m)
        elif signs[j] == 0:
            correlation[j] -= dot(gram[j], step, m)
        else:  # The Newton equations give the correlation of a free column.
            correlation[j] = alpha * (l2[j] * (w[j] - step[j]) + l1[j] * signs[j]) + shift[j] * step[j]


@kernel
def _select_entering_variables(
    iterate: Iterate, state: ActiveSetState, k: int, alpha: float, lookahead: float, rounding: float
) -> tuple[int, int, bool]:
    """Append to the free set the fixed coefficients that are between breakpoints, then the largest KKT violators.

    Returns the size of the free set after each of the two, and whether any violator was deferred. A violator is also
    deferred if its correlation slope predicts that the violation vanishes after a step of ``lookahead`` in alpha.
    """
    (w, correlation, norms, (l1, l2, lower, upper)), (free_set, slope, ranked, _, _) = iterate, state
    free, violations = free_set.free_indices, free_set.scratch[_VIOLATIONS_ROW]
    count, max_count, has_deferred = 0, 4 + k // 4, False
    for j in range(len(w)):
        if free_set.signs[j] != 0 or norms[j] == 0:
            continue
        if lower[j] < w[j] < upper[j] and w[j] != 0 and k < len(free):
            free[k] = j
            k += 1
            continue
        left, right = compute_subdifferential(w[j], alpha * l1[j], alpha * l2[j], lower[j], upper[j])
        c = correlation[j]
        if left - rounding * norms[j] <= c <= right + rounding * norms[j]:
            continue
        violation = abs(c - clip(c, left, right)) / norms[j]
        if left <= c + lookahead * slope[j] <= right or (count == max_count and violation <= violations[count - 1]):
            has_deferred = True
            continue
        count = min(count + 1, max_count)
        i = count - 1
        while i > 0 and violations[i - 1] < violation:  # Insertion sort, in decreasing order.
            ranked[i], violations[i] = ranked[i - 1], violations[i - 1]
            i -= 1
        ranked[i], violations[i] = j, violation
    entering_count = min(count, len(free) - k)
    for i in range(entering_count):
        free[k + i] = ranked[i]
    return k, k + entering_count, has_deferred or entering_count < count


@kernel
def _take_newton_step(iterate: Iterate, free_set: FreeSet, k: int, first_entering: int, alpha: float) -> int:
    """Step to the minimizer over the free set, with a ratio test for blocking coefficients; return the new size.

    Back substitution reaches the rows from ``first_entering`` on first, so an entering coefficient that would leave
    again immediately is removed before most of the work.
    """
    (w, _, _, (l1, _, lower, upper)), (L, free, rhs, signs, _, scratch) = iterate, free_set
    direction = scratch[_DIRECTION_ROW]
    while k > 0:
        for i in range(k):
            direction[i] = rhs[i]
        step_size, blocking, blocking_bound = 1.0, -1, 0.0
        for i in range(k - 1, -1, -1):
            j = free[i]
            if i >= first_entering:
                direction[i] /= L[i, i]
                subtract_scaled(direction, direction[i], L[i], i)
            elif i == first_entering - 1:
                substitute_backward(L, direction, first_entering)
            bound = upper[j] if direction[i] > 0 else lower[j]
            if alpha * l1[j] > 0 and direction[i] * signs[j] < 0:
                bound = clip(0.0, lower[j], upper[j])
            if abs(bound - w[j]) < step_size * abs(direction[i]):
                step_size, blocking, blocking_bound = abs((bound - w[j]) / direction[i]), i, bound
                if step_size == 0 and i >= first_entering:
                    break
        if step_size > 0:
            for i in range(k):
                j = free[i]
                w[j] = clip(w[j] + step_size * direction[i], lower[j], upper[j])
                if w[j] * signs[j] < 0 and alpha * l1[j] > 0:  # Only rounding can change a sign.
                    w[j] = clip(0.0, lower[j], upper[j])
                rhs[i] *= 1 - step_size
        if blocking < 0:
            break
        w[free[blocking]], signs[free[blocking]] = blocking_bound, 0.0
        remove_cholesky_row(L, k, blocking, free, rhs, scratch)
        k -= 1
        first_entering -= blocking < first_entering
    return k
