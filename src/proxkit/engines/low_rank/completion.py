"""Matrix completion: minimize ``|observed(M - Z)|^2 / 2 + alpha |Z|_*``, with ``Z`` stored as factors.

``|Z|_*`` is the minimum of ``(|A|^2 + |B|^2) / 2`` over ``Z = A B'``, so alternating ridge regression applies. It
converges quickly on large singular values, but slowly on small ones, which are close to the residual's spectrum.
The small ones take a long proximal gradient (Soft-Impute) step instead, whose singular vectors are tracked across
iterations by Chebyshev-filtered subspace iteration.

References
----------
Mazumder, Hastie and Tibshirani (2010), "Spectral regularization algorithms for learning large incomplete matrices".
Hastie, Mazumder, Lee and Zadeh (2015), "Matrix completion and low-rank SVD via fast alternating least squares".
"""

import math
from collections.abc import Callable, Generator, Iterator

import numpy as np

from proxkit.backends import get_backend
from proxkit.core.arrays import (
    compute_nonnegative_max,
    compute_serial_inner,
    get_namespace,
    make_zeros,
    move_to_device,
    sum_entries,
)
from proxkit.core.result import State
from proxkit.core.threads import limit_blas_threads
from proxkit.core.tolerances import ROUNDING_RTOL
from proxkit.core.types import Array
from proxkit.engines.low_rank import subspace
from proxkit.engines.low_rank.dense_completion import can_complete_densely, generate_dense_completion_iterates
from proxkit.engines.low_rank.device_pattern import make_sparsity_pattern
from proxkit.engines.low_rank.norm import bound_spectral_norm
from proxkit.engines.low_rank.sparsity_pattern import RowSolverOptions
from proxkit.engines.low_rank.subspace import Factors, stack_columns

_RELAXATION = 1.35  # Over-relaxation accelerates alternating least squares.
_FLOAT32_RTOL = 1e-7
_MAX_FACTOR_ENTRIES = 2**27
_MAX_BACKTRACKING_STEPS = 30
_ITERATIONS_BEFORE_ADMM = 12  # Then a narrow matrix continues on dense arrays, if convergence is slow.
_SLOW_DECREASE_RATIO = 0.55  # Of consecutive decreases of the objective. Below it, ADMM is rarely faster.


def check_factor_size(shape: tuple[int, int], rank: int) -> None:
    if rank * sum(shape) > _MAX_FACTOR_ENTRIES:
        remedy = "raise alpha" if rank > 1 else "remove the empty rows and columns, or use fit_triples"
        raise ValueError(f"factors of rank {rank} are too large for a {shape[0]} x {shape[1]} matrix: {remedy}")


class CompletionEngine:
    """For a matrix with no more columns than rows. The factors warm-start each solve from the previous alpha.

    The entries and the factors are on one device: the host, or that of a library with sparse matrices.
    """

    def __init__(self, rows: Array, columns: Array, values: Array, shape: tuple[int, int]) -> None:
        self._xp = get_namespace(values)
        self._by_row = make_sparsity_pattern(rows, columns, shape)
        self._by_column = make_sparsity_pattern(columns, rows, shape[::-1])
        self._values = self._residual = values[self._by_row.permutation]
        inverse_permutation = self._xp.empty_like(self._by_row.permutation)
        inverse_permutation[self._by_row.permutation] = self._xp.arange(len(values), device=values.device)
        self._column_order = inverse_permutation[self._by_column.permutation]  # Reorders CSR values to CSC.
        self.factors = Factors(*(make_zeros(size, values) for size in ((shape[0], 0), (0,), (shape[1], 0))))
        self._rng, self._extra_vectors = np.random.default_rng(0), self.factors.right
        self._uniform_sampling_step = math.prod(shape) / len(values)
        self._step, self._alpha, self._uses_float32 = self._uniform_sampling_step / 2, math.inf, False

    def set_factors(self, factors: Factors, alpha: float) -> None:
        self.factors, self._alpha = factors, alpha
        self._residual = self._values - self._sample_factors(factors)

    def generate_iterates(self, alpha: float, tol: float, max_iter: int) -> Iterator[State]:
        """Requires ``alpha > 0``. An iteration that computes no lower bound reports its objective as its gap."""
        rounding_error, next_check = ROUNDING_RTOL * compute_serial_inner(self._values, self._values), 0
        fun = gap = self.compute_objective(alpha)
        can_switch = get_backend(self._values).is_host and can_complete_densely(self._by_row.shape, len(self._values))
        iteration, next_switch, slow_count, decrease = 0, _ITERATIONS_BEFORE_ADMM, 0, math.inf
        while True:
            yield (state := State(self.factors, fun, gap=gap, rounding_error=rounding_error))
            if can_switch and iteration >= next_switch and slow_count >= 2:
                iteration += yield from self._generate_dense_iterates(alpha, state, iteration)
                fun, next_switch = self.compute_objective(alpha), iteration + _ITERATIONS_BEFORE_ADMM
            self.run_iteration(alpha, tol)
            previous_fun, is_last = fun, (iteration := iteration + 1) == max_iter
            fun = gap = self.compute_objective(alpha)
            is_slow = previous_fun - fun > max(_SLOW_DECREASE_RATIO * decrease, ROUNDING_RTOL * fun)
            slow_count, decrease = slow_count + 1 if is_slow else 0, previous_fun - fun
            is_near_optimal = self._alpha == alpha and previous_fun - fun <= tol * fun + rounding_error
            if is_last or (is_near_optimal and iteration >= next_check):
                basis, norm_estimate = self._estimate_leading_subspace()
                if is_last or self._compute_gap(alpha, norm_estimate) <= 0.85 * tol * fun + rounding_error:
                    gap = self._certify_gap(alpha, 0.95 * tol * fun, basis, norm_estimate)
                    next_check = iteration + 1 + iteration // 8

    def _generate_dense_iterates(
        self, alpha: float, start: State, max_stalled_count: int
    ) -> Generator[State, None, int]:
        """Run ADMM until ``max_stalled_count`` states fail to halve the gap. Return the number of states."""
        sums, counts = (self._by_row.build_matrix(v).toarray() for v in (self._values, np.ones(len(self._values))))
        reference_gap, progress_count = math.inf, 0
        for count, state in enumerate(generate_dense_completion_iterates(sums, counts, alpha, start), 1):
            yield state
            if state.gap is not None and state.gap < reference_gap / 2:
                reference_gap, progress_count = state.gap, count
            if count - progress_count >= max_stalled_count:
                break
        if state.fun < start.fun:
            self.set_factors(state.x, alpha)
        return count

    def _certify_gap(self, alpha: float, target_gap: float, basis: Array, norm_estimate: float) -> float:
        """Bound the residual's spectral norm only as tightly as ``target_gap`` requires."""
        candidates = norm_estimate * (1 + 0.7 ** np.arange(4, 100))
        max_norm = candidates[self._compute_gap(alpha, candidates) <= target_gap].max(initial=0.0)
        target_norm = (max_norm + norm_estimate) / 2 if self.factors.rank else alpha
        return float(self._compute_gap(alpha, self._bound_residual_norm(target_norm, basis)))

    def compute_objective(self, alpha: float) -> float:
        loss = compute_serial_inner(self._residual, self._residual) / 2
        return loss + alpha * sum_entries(self.factors.singular_values)

    def compute_alpha_max(self, is_upper_bound: bool = False) -> float:
        """Return a lower or an upper bound on the spectral norm of the data. Valid only before the first iteration."""
        apply_gram = self._make_gram_operator()
        for _ in range(3):
            self._extra_vectors = subspace.apply_chebyshev_filter(apply_gram, self._build_start_block(8))
        basis, norm_estimate = self._estimate_leading_subspace()
        return self._bound_residual_norm(0.0, basis) if is_upper_bound else norm_estimate

    def run_iteration(self, alpha: float, tol: float) -> None:
        """Each iteration at most halves the working alpha. This continuation keeps the rank low."""
        with limit_blas_threads():
            self._alpha = max(alpha, (self.compute_alpha_max() if self._alpha == math.inf else self._alpha) / 2)
            # Rounding the factors perturbs the residual's spectral norm, which must match alpha to within tol.
            float32_error = _FLOAT32_RTOL * compute_nonnegative_max(self.factors.singular_values) / alpha
            is_accurate = max(float32_error, 10 * _FLOAT32_RTOL) <= tol
            self._uses_float32 = is_accurate and 1e-9 < alpha <= self._alpha < 1e9 and get_backend(self._values).is_host
            self._threshold_trailing_components(self._alpha)
            if self.factors.rank:
                self._run_alternating_least_squares(self._alpha)

    def _cast_entries(self, values: Array) -> tuple[Array, Array]:
        """Return ``values`` in CSR and in CSC order, in the working precision of the steps."""
        values = values.astype(np.float32) if self._uses_float32 else values
        return values, values[self._column_order]

    def _make_gram_operator(self) -> Callable[[Array], Array]:
        """Return the product with ``residual.T @ residual``."""
        by_row, by_column = self._cast_entries(self._residual)
        return lambda block: self._by_column.apply_matrix(by_column, self._by_row.apply_matrix(by_row, block))

    def _sample_factors(self, factors: Factors) -> Array:
        return self._by_row.sample_product(factors.left * factors.singular_values, factors.right)

    def _bound_residual_norm(self, target: float, basis: Array) -> float:
        return bound_spectral_norm(self._by_row.build_matrix(self._residual), target, basis)

    def _estimate_leading_subspace(self) -> tuple[Array, float]:
        """Return an orthonormal basis of the tracked right singular vectors, and the residual's spectral norm on it."""
        with limit_blas_threads():
            basis = subspace.orthonormalize_columns(stack_columns(self.factors.right, self._extra_vectors))[0]
            image = self._by_row.apply_matrix(self._residual, basis)
            return basis, float(subspace.compute_eigenvalues(image.T @ image).max(initial=0.0)) ** 0.5

    def _compute_gap(self, alpha: float, spectral_norm: Array) -> Array:
        """The dual point is a multiple of the residual, whose spectral norm is at most ``spectral_norm``."""
        quadratic, linear = (compute_serial_inner(self._residual, other) for other in (self._residual, self._values))
        scale = np.minimum(max(linear, 0.0) / (quadratic or 1.0), alpha / np.maximum(spectral_norm, 1e-3 * alpha))
        return np.maximum(self.compute_objective(alpha) - scale * linear + scale**2 * quadratic / 2, 0.0)

    def _build_start_block(self, extra_count: int, *blocks: Array) -> Array:
        """Append ``extra_count`` columns to ``blocks``: the tracked extra vectors, then at least one random vector."""
        dimension = len(self._extra_vectors)
        extra_count = min(extra_count, dimension - sum(block.shape[1] for block in blocks))
        reused = self._extra_vectors[:, : max(extra_count - 1, 0)]
        random_vectors = self._rng.standard_normal((dimension, extra_count - reused.shape[1]))
        return stack_columns(*blocks, reused, move_to_device(random_vectors, reused))

    def _find_trailing_subspace(self, trailing: Factors, projection: Array) -> Array:
        """Return a basis near the top right singular vectors of ``A = trailing / step + residual``.

        The left singular vectors of the leading components are projected out of ``A``. ``projection`` is
        ``residual.T @ factors.left``.
        """
        rank, leading_count = self.factors.rank, self.factors.rank - trailing.rank
        shifted = projection[:, leading_count:] + trailing.right * (trailing.singular_values / self._step)
        update, signed_update = stack_columns(shifted, projection), stack_columns(shifted, -projection)
        apply_residual_gram = self._make_gram_operator()

        def apply_gram(block: Array) -> Array:
            return apply_residual_gram(block) + signed_update @ (update.T @ block)

        extra_count = max(rank, 8) if self._extra_vectors.shape[1] < 2 else 4 + rank // 6
        extra_count += -(trailing.rank + extra_count) % 8
        # One direction beyond the size limit is enough to detect that the rank exceeds it.
        extra_count = min(extra_count, _MAX_FACTOR_ENTRIES // sum(self._by_row.shape) - rank + 1)
        return subspace.apply_chebyshev_filter(apply_gram, self._build_start_block(extra_count, trailing.right))

    def _threshold_trailing_components(self, alpha: float) -> None:
        """Take a backtracking proximal gradient step on the small components, orthogonally to the leading ones."""
        residual, step, previous_fun = self._residual, self._step, self.compute_objective(alpha)
        leading_count = subspace.count_above(self.factors.singular_values, step * alpha)
        leading, trailing = self.factors.take(slice(leading_count)), self.factors.take(slice(leading_count, None))
        projection = self._by_column.apply_matrix(residual[self._column_order], self.factors.left)
        basis = self._find_trailing_subspace(trailing, projection)
        leading_residual = residual + self._sample_factors(trailing)
        for attempt in range(_MAX_BACKTRACKING_STEPS):
            if attempt == 2:  # A short step is sure to descend only if the subspace contains the current point.
                basis = subspace.orthonormalize_columns(stack_columns(basis, trailing.right))[0]
            if attempt in (0, 2):
                direction = self._by_row.apply_matrix(residual, basis)
                direction -= leading.left @ (projection[:, :leading_count].T @ basis)
                point = trailing.left @ ((trailing.right * trailing.singular_values).T @ basis)
            updated, self._extra_vectors = _threshold_singular_values(point + step * direction, basis, step * alpha)
            check_factor_size(self._by_row.shape, leading_count + updated.rank)
            self.factors = leading.concatenate(updated)
            self._residual = leading_residual - self._sample_factors(updated)
            squared_step, change = trailing.compute_squared_distance(updated), self._residual - residual
            squared_change = compute_serial_inner(change, change)
            inverse_curvature = squared_step / squared_change if squared_step > 0 and squared_change > 0 else step
            if self.compute_objective(alpha) <= previous_fun * (1 + ROUNDING_RTOL):
                break
            step = min(inverse_curvature, step / 2)
        self._step = max(min(1.5 * inverse_curvature, 2 * step), self._step / 8)

    def _run_alternating_least_squares(self, alpha: float) -> None:
        """If the sampling is uniform enough for long proximal steps, the smallest components are skipped here."""
        (left, values, right), xp = self.factors, self._xp
        A, B = left * xp.sqrt(values), right * xp.sqrt(values)
        active = xp.nonzero(values > self._step * alpha / 20 * (self._step > self._uniform_sampling_step / 4))[0]
        if len(active):
            A_active, B_active, target = xp.take(A, active, axis=1), xp.take(B, active, axis=1), self._values
            if len(active) < len(values):
                target = self._residual + self._by_row.sample_product(A_active, B_active)
            (target, transposed_target), options = self._cast_entries(target), RowSolverOptions(alpha, 2, _RELAXATION)
            for _ in range(2):
                self._by_row.solve_rows(target, A_active, B_active, options)
                self._by_column.solve_rows(transposed_target, B_active, A_active, options)
            A[:, active], B[:, active] = A_active, B_active
        factors = subspace.compute_product_svd(A, B)
        self.set_factors(factors.truncate(ROUNDING_RTOL * compute_nonnegative_max(factors.singular_values)), alpha)


def _threshold_singular_values(image: Array, basis: Array, threshold: float) -> tuple[Factors, Array]:
    """Soft-threshold ``image @ basis.T``. Also return the right singular vectors of the components that vanish."""
    left, values, rotation = subspace.compute_gram_svd(image, threshold)
    rank, right = left.shape[1], basis @ rotation
    return Factors(left, values[:rank] - threshold, right[:, :rank]), right[:, rank:]
