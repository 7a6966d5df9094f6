"""Heuristics for batches of alphas and for the growth of the working set. They affect speed, not correctness.

This is no published algorithm. `PathScheduler` combines three standard devices, with empirically tuned constants:

- Batching: several alphas share one KKT check, which is a pass over all columns.
- Geometric working-set growth: the columns that `kkt_check` predicts to enter are added, up to a multiple of the
  support size. If that would include most columns, all are included and the KKT checks end.
- Continuation: if the next alpha is too far from the last solution, an intermediate alpha is solved first.

Costs are estimates in nanoseconds.
"""

import numpy as np

from proxkit.core.types import Floats, Indices
from proxkit.design.base import Design
from proxkit.engines.glm_path.kkt_check import ExcludedFeatures
from proxkit.engines.glm_path.newton_working_set import NewtonWorkingSet
from proxkit.engines.quadratic.working_set import WorkingSet
from proxkit.terms.groups import complete_groups

_MIN_ALPHA_RATIO = 0.25  # Between consecutive alphas, for groups on wide data: a group that enters is slow to leave.
MAX_BATCH_ENTRIES = 1 << 21  # Bounds the memory of a batch's residuals and correlations.
_MAX_BATCH_SIZE, _MAX_WIDE_GROUP_BATCH_SIZE = 16, 8  # The latter for groups, with at least as many columns as rows.
_MAX_BATCH_SWEEP_COUNT = 8  # The solves of a batch cost at most this many passes over all columns.
_NEWTON_ROW_BUDGET = 300  # Added per row, since each Newton batch also extends the Hessian and copies its history.
_MIN_BATCH_ALPHA_RATIO = 0.3  # Of the last alpha of a batch to the first.
_FLOAT32_BATCH_SIZE = 36  # Over more alphas, the errors of a large single-precision Gram matrix accumulate too far.
_BATCH_EXTENSION_BUDGET, _BATCH_EXTENSION_STEP = 20_000_000, 32  # A small one allows budget / p^2 more, in such steps.
_BASE_GROWTH = 128  # A batch may add this many columns, plus the support size times a growth factor.
_DEVICE_BASE_GROWTH = 512
_GROWTH_FACTOR, _RELIABLE_GROWTH_FACTOR = 2, 10
_RELIABLE_SUPPORT_FRACTION, _MIN_RELIABLE_SUPPORT_SIZE = 0.6, 30  # Above these, the ranking of columns is reliable.
_OMITTED_ALPHA_RATIO, _RELIABLE_OMITTED_ALPHA_RATIO = 0.5, 0.95  # Of a batch's lowest alpha to an omitted entry alpha.
_MAX_INTERMEDIATE_RATIO = 0.7  # Between consecutive intermediate alphas, which ensures progress.
_MIN_ADMISSION_RATIO, _MAX_ADMISSION_RATIO = 0.8, 0.95  # Of a column's predicted correlation to its threshold.
_ADMISSION_DECREMENT, _ADMISSION_INCREMENT = 0.03, 0.02  # After a batch with KKT violations, and after one without.
_NEGLIGIBLE_GRAM_COST, _NEGLIGIBLE_NEWTON_PATH_COST = 1e5, 1e6  # Below these, the working set has all columns.
_MAX_NARROW_ROW_COST = 16  # A sweep below this cost per row is cheaper than evaluating a loss that couples the rows.
_MIN_TALL_ASPECT_RATIO = 100  # Of rows to columns. Beyond it, fused passes over all columns cost less than KKT checks,
_MIN_TALL_ENTRY_FRACTION = 0.2  # if at least this fraction of the columns is expected to enter the path.
_NEWTON_SWEEPS_PER_ALPHA = 2.0  # Passes over the columns, in addition to those of the subproblem solver.


class PathScheduler:
    """Initializes the working set from a starting point, and adds columns before the path needs them."""

    def __init__(self, problem: WorkingSet, start: Floats | None, alphas: Floats) -> None:
        self._problem, design, penalty, groups = problem, problem.design, problem.full_penalty, problem.full_groups
        norms, magnitudes = design.column_norms, np.abs(problem.full_target_correlation)
        self._is_capped = False  # Whether to keep the working set small enough for its Gram matrix.
        self._has_gap_margin = False  # Whether the last gaps leave room for the errors of a batch twice as long.
        self._admission_ratio = _MAX_ADMISSION_RATIO
        self._support_size, self._intermediate_alpha = 0, np.inf
        self._continuation_alpha: float | None = None  # The smallest alpha so far, if `_MIN_ALPHA_RATIO` applies.
        if groups is not None and design.shape[1] > design.shape[0] and (start is None or not start.any()):
            entry_alphas = groups.compute_entry_alphas(magnitudes, penalty.l1)
            self._continuation_alpha = _MIN_ALPHA_RATIO * float(entry_alphas.max())
        self.expects_violations = False  # Whether an accurate solve of the batch would probably be wasted.
        self.excluded_features: ExcludedFeatures | None = None
        w = penalty.project_zero_onto_bounds()
        # A much larger start would only cause cancellation in the correlations.
        if start is not None and np.abs(start) @ norms < 1e6 * (problem.target_norm + np.abs(w) @ norms):
            w = np.where(norms > 0, np.clip(start, penalty.lower, penalty.upper), w)
        if self._should_use_all_features(alphas):
            problem.include_all_features(w)
            return
        self.excluded_features = ExcludedFeatures(design, penalty, groups)
        design.prepare_products(len(alphas))
        is_included = (w != 0) | ((problem.full_thresholds == 0) & (norms > 0))
        is_included[magnitudes.argmax()] = True  # The working set must not be empty.
        is_included = complete_groups(groups, is_included)
        self._add_columns(np.flatnonzero(is_included), w[is_included])

    def initialize_correlations(self) -> None:
        """Compute the correlations of the excluded columns at the current solution."""
        problem, correlation = self._problem, self._problem.full_target_correlation
        if self.excluded_features is not None:
            if problem.w.any():
                correlation = problem.design.apply_adjoint(problem.get_residual()[None])[0]
            self.excluded_features.set_correlation(correlation)

    def select_next_batch(self, alphas: Floats, max_size: int, solve_cost: float, exceeds_capacity: bool) -> Floats:
        """Return up to ``max_size`` of the first ``alphas``, after adding the columns that they probably need.

        If there are too many candidates to rank reliably, the batch is instead one larger, intermediate alpha.
        """
        problem = self._problem
        if self._continuation_alpha and 0 < alphas[0] < _MIN_ALPHA_RATIO * self._continuation_alpha:
            alphas = np.array([_MIN_ALPHA_RATIO * self._continuation_alpha])
        elif self._continuation_alpha:
            alphas = alphas[: 1 + np.argmax(np.append(alphas[1:] < _MIN_ALPHA_RATIO * alphas[:-1], True))]
        self.expects_violations = False
        needs_gram, spare_capacity = not problem.design.has_storage, problem.gram_capacity - len(problem)
        self._is_capped |= exceeds_capacity or (needs_gram and spare_capacity <= 0)
        is_capped = self._is_capped and self._enforce_gram_capacity()
        batch = alphas[: min(max_size, self._compute_batch_size(solve_cost))]
        if (excluded := self.excluded_features) is None:
            return _exclude_zero_alphas(batch)
        batch = _exclude_zero_alphas(batch[batch >= _MIN_BATCH_ALPHA_RATIO * batch[0]])
        support_size = max(self._support_size, int(np.count_nonzero(problem.w)))
        # The ranking is reliable if most of the columns added so far became nonzero.
        is_reliable = _MIN_RELIABLE_SUPPORT_SIZE < _RELIABLE_SUPPORT_FRACTION * len(problem) < support_size
        max_count = self._compute_growth_limit(support_size, is_reliable, excluded.has_slope)
        if is_capped or (needs_gram and spare_capacity > 0):
            max_count = min(max_count, problem.gram_capacity - len(problem))
        new, omitted_alpha = excluded.select_candidates(batch[-1], max_count, self._admission_ratio)
        if len(new):
            self._add_columns(new, np.zeros(len(new)), self._will_include_most_features(excluded, len(new), alphas))
        if self.excluded_features is None:
            return self.select_next_batch(alphas, max_size, solve_cost, exceeds_capacity)
        self.expects_violations = not excluded.has_slope and len(batch) == 1 and 0 < support_size < 4 * len(new)
        ratio = _RELIABLE_OMITTED_ALPHA_RATIO if is_reliable else _OMITTED_ALPHA_RATIO
        min_alpha = 0.0 if is_capped else min(omitted_alpha * ratio, _MAX_INTERMEDIATE_RATIO * self._intermediate_alpha)
        if batch[0] >= min_alpha:
            return batch[batch >= min_alpha]
        self._intermediate_alpha = min_alpha
        return np.array([min_alpha])

    def record_batch(self, coefs: Floats, alphas: Floats, is_intermediate: bool, has_gap_margin: bool) -> None:
        """Adapt the policy to a batch whose KKT conditions have just been checked."""
        if self._continuation_alpha is not None:
            self._continuation_alpha = min(self._continuation_alpha, alphas[-1])
        self._has_gap_margin = has_gap_margin
        self._support_size, ratio = int(np.count_nonzero(coefs[-1])), self._admission_ratio
        if self.excluded_features is not None and is_intermediate:
            self.excluded_features.reset_slope()
        if self.excluded_features is not None and len(coefs) > 1:
            ratio += -_ADMISSION_DECREMENT if self.has_violations() else _ADMISSION_INCREMENT
            self._admission_ratio = min(max(ratio, _MIN_ADMISSION_RATIO), _MAX_ADMISSION_RATIO)

    def has_violations(self) -> bool:
        """Whether the last KKT check found columns that belong in the working set."""
        return self.excluded_features is not None and len(self.excluded_features.violating_indices) > 0

    def _compute_batch_size(self, solve_cost: float) -> int:
        problem, (n, p) = self._problem, self._problem.design.shape
        if self.excluded_features is None:
            step_count = _BATCH_EXTENSION_BUDGET // p**2 // _BATCH_EXTENSION_STEP
            return _FLOAT32_BATCH_SIZE * (1 + self._has_gap_margin) + step_count * _BATCH_EXTENSION_STEP
        # A batch shares one pass over the data, but a missing column invalidates its remaining solves.
        budget = _MAX_BATCH_SWEEP_COUNT * problem.design.costs.sweep + problem.is_newton_model * _NEWTON_ROW_BUDGET * n
        affordable_count = int(budget / solve_cost)
        max_size = _MAX_BATCH_SIZE if problem.groups is None or len(problem) < n else _MAX_WIDE_GROUP_BATCH_SIZE
        return min(max_size, 1 + affordable_count, 1 + MAX_BATCH_ENTRIES // max(n, p))

    def _compute_growth_limit(self, support_size: int, is_reliable: bool, has_slope: bool) -> int:
        """The largest number of columns to add for one batch."""
        if not self._problem.design.has_storage:  # On a device, a KKT check costs less than copying more Gram rows.
            return _DEVICE_BASE_GROWTH + support_size // 2
        factor = _RELIABLE_GROWTH_FACTOR if is_reliable and self._problem.groups is None else _GROWTH_FACTOR
        # Constant correlations overestimate the growth, most as the support size nears the row count.
        cautious_growth = max(self._problem.design.shape[0] - support_size, support_size // 2)
        return _BASE_GROWTH + (factor * support_size if has_slope else min(factor * support_size, cautious_growth))

    def _should_use_all_features(self, alphas: Floats) -> bool:
        """Whether the Gram matrix of all columns costs less than the KKT checks that would select among them."""
        problem = self._problem
        (n, p), (sweep_cost, gram_cost) = problem.design.shape, problem.design.costs
        if problem.is_newton_model:  # About six Hessians, and sweeps that would also read the inactive columns.
            sweep_count = _NEWTON_SWEEPS_PER_ALPHA * (len(alphas) + 5)
            is_narrow = len(alphas) > 20 and sweep_cost < _MAX_NARROW_ROW_COST * n and gram_cost < 2 * sweep_cost
            if is_narrow and (problem.needs_factorization or self._should_fuse_all_features(alphas)):
                return True
            return 6 * gram_cost + sweep_count * sweep_cost < _NEGLIGIBLE_NEWTON_PATH_COST
        if gram_cost < _NEGLIGIBLE_GRAM_COST or p > n or not problem.can_store_gram(p):
            return gram_cost < _NEGLIGIBLE_GRAM_COST
        # On tall data, a path that ends far below most initial correlations includes most columns anyway.
        is_strong = np.abs(problem.full_target_correlation) > 3 * alphas[-1] * problem.full_thresholds
        is_dense_path = n >= 2 * p and len(alphas) > 20 and 2 * int(np.count_nonzero(is_strong)) > p
        return is_gram_cheap(problem.design, len(alphas)) or is_dense_path

    def _should_fuse_all_features(self, alphas: Floats) -> bool:
        problem, (n, p) = self._problem, self._problem.design.shape
        if not (n > _MIN_TALL_ASPECT_RATIO * p and isinstance(problem, NewtonWorkingSet) and problem.can_fuse_passes):
            return False
        will_enter = np.abs(problem.full_target_correlation) > alphas[-1] * problem.full_thresholds
        return bool(will_enter.mean() >= _MIN_TALL_ENTRY_FRACTION)

    def _will_include_most_features(self, excluded: ExcludedFeatures, new_count: int, alphas: Floats) -> bool:
        problem, (n, p) = self._problem, self._problem.design.shape
        is_large = (1.5 if problem.is_newton_model else 8) * (len(problem) + new_count) > p
        is_affordable = len(alphas) > 8 and p <= 2 * n and problem.can_store_gram(p)
        return is_large and is_affordable and 2 * excluded.predict_entering_count(alphas[-1]) > p

    def _add_columns(self, columns: Indices, values: Floats, include_all: bool = False) -> None:
        assert self.excluded_features is not None
        self.excluded_features.remove_columns(columns)
        self._problem.add_columns(columns, values, include_all)
        if self._problem.has_all_features:
            self.excluded_features = None

    def _enforce_gram_capacity(self) -> bool:
        """Prune the working set once it is full. Return False if too many columns are active for that to help."""
        problem, capacity = self._problem, self._problem.gram_capacity
        if np.count_nonzero(problem.get_active_mask()) > 0.9 * capacity:
            return False
        if len(problem) > capacity or (len(problem) == capacity and self.has_violations()):
            problem.prune_working_set()
            self.excluded_features = None
            if not problem.has_all_features:
                self.excluded_features = ExcludedFeatures(problem.design, problem.full_penalty, problem.full_groups)
                self.excluded_features.remove_columns(problem.columns)
                self.initialize_correlations()
        return True


def is_gram_cheap(design: Design, alpha_count: int) -> bool:
    """Whether the Gram matrix costs less than the KKT checks of a least-squares path. Six alphas share a check."""
    return design.costs.gram < max((2 + alpha_count / 6) * design.costs.sweep, _NEGLIGIBLE_GRAM_COST)


def _exclude_zero_alphas(alphas: Floats) -> Floats:
    """The KKT check divides by ratios of alphas, so zero needs a separate batch."""
    return alphas[alphas > 0] if alphas[-1] == 0 and alphas[0] > 0 else alphas
