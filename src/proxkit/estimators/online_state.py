"""The state of an online linear model: proximal AdaGrad with iterate averaging, on running feature moments.

Duchi, Hazan and Singer, 2011, "Adaptive subgradient methods for online learning and stochastic optimization".
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from proxkit.core.arrays import divide_or_zero
from proxkit.core.types import Floats, Indices
from proxkit.functions.base import Function
from proxkit.solvers.stochastic import AdaGradState

_MAX_BLOCK_ENTRIES = 2**21  # Rows are copied this many stored entries at a time.
_COEFFICIENTS_PER_ENTRY = 30  # A step updates every coefficient, which a minibatch of sparse rows must amortize.
_PRIOR_SAMPLE_COUNT = 4.0  # Pseudo-counts per feature, which bound the first steps of a rare feature.
_AVERAGING_EXPONENT = 2.0  # Large enough to discount the first iterates. A larger one averages fewer rows.


class SampleBatch(NamedTuple):
    X: Any  # An array, or a CSR matrix.
    y: Floats  # One column per output.
    weights: Floats

    def select_rows(self, indices: Any) -> SampleBatch:
        return SampleBatch(self.X[indices].astype(np.float64, copy=False), self.y[indices], self.weights[indices])

    def concatenate_rows(self, other: SampleBatch) -> SampleBatch:
        parts = [self.X, other.X]
        X = sp.vstack([*map(sp.csr_array, parts)]) if any(map(sp.issparse, parts)) else np.vstack(parts)
        return SampleBatch(X, np.vstack([self.y, other.y]), np.r_[self.weights, other.weights])


class _Minibatch:
    """Consecutive rows of a matrix. Slicing and transposing a SciPy matrix would cost more than the products."""

    def __init__(self, X: Any, rows: slice) -> None:
        self._array = None if sp.issparse(X) else X[rows]
        if self._array is None:
            indptr = X.indptr[rows.start : rows.stop + 1]
            self._shape, entries = (len(indptr) - 1, X.shape[1]), slice(indptr[0], indptr[-1])
            self._rows = np.arange(len(indptr) - 1).repeat(indptr[1:] - indptr[:-1])
            self._columns, self._values = X.indices[entries].astype(np.intp), X.data[entries]

    def apply_forward(self, coefs: Floats) -> Floats:
        """``X @ coefs.T``."""
        if self._array is not None:
            return self._array @ coefs.T
        return np.array([np.bincount(self._rows, self._values * w[self._columns], self._shape[0]) for w in coefs]).T

    def apply_adjoint(self, slopes: Floats) -> Floats:
        """``slopes.T @ X``."""
        if self._array is not None:
            return slopes.T @ self._array
        return np.array([np.bincount(self._columns, self._values * u[self._rows], self._shape[1]) for u in slopes.T])


class OnlineLoss(NamedTuple):
    """Functions of the scores and the targets, with one row per sample."""

    compute_gradients: Callable[[Floats, Floats], Floats]
    estimate_distances: Callable[[Floats, Floats], Floats]  # From each score to its optimum. It sets the step size.


class RunningMoments(NamedTuple):
    """Running weighted sums of each column's deviations from its center."""

    center: Floats
    weight_sum: float = 0.0
    absolute_sum: Any = 0.0
    square_sum: Any = 0.0

    @property
    def scale(self) -> Any:
        """Like the standard deviation, but the magnitude of the non-zeros for a rare feature, to bound its steps."""
        return divide_or_zero(self.square_sum, self.absolute_sum)

    def _sum_deviations(self, rows: SampleBatch, *measures: Callable[[Floats], Floats]) -> list[Floats]:
        X, _, weights = rows
        if not sp.issparse(X):
            deviations = X - self.center
            return [weights @ measure(deviations) for measure in measures]
        p, counts = len(self.center), np.bincount(X.indices, minlength=len(self.center))
        stored, deviations = np.repeat(weights, np.diff(X.indptr)), X.data - self.center[X.indices]
        absent = (weights.sum() - np.bincount(X.indices, stored, p)).clip(0) * (counts < len(weights))
        return [np.bincount(X.indices, stored * f(deviations), p) + absent * f(-self.center) for f in measures]

    def add_batch(self, rows: SampleBatch, is_centered: bool) -> RunningMoments:
        weight, center = self.weight_sum + rows.weights.sum(), self.center
        if is_centered:
            center = center + self._sum_deviations(rows, np.positive)[0] / weight
        absolute, squared = self._replace(center=center)._sum_deviations(rows, np.abs, np.square)
        return RunningMoments(center, weight, self.absolute_sum + absolute, self.square_sum + squared)

    @property
    def mean_nonzero_count(self) -> float:
        """About the number of non-zeros in a row."""
        return float(self.square_sum @ divide_or_zero(1.0, self.scale) ** 2 / self.weight_sum) or 1.0


class OnlineState(NamedTuple):
    """The variable has a row per output: the coefficients, in their own units, and then the score at the center.

    Centers and scales thus only precondition the steps, and the objective is that of the data as given.
    """

    optimizer_state: AdaGradState
    moments: RunningMoments
    is_centered: bool
    sample_count: int = 0
    mean_gradient: Any = 0.0  # This and `distance_estimate` are averaged like the iterates.
    distance_estimate: float = 0.0

    @staticmethod
    def create_initial(rows: SampleBatch, intercepts: Floats, is_centered: bool) -> OnlineState:
        x = np.zeros((rows.y.shape[1], rows.X.shape[1] + 1))
        x[:, -1] = intercepts
        first = rows.select_rows(slice(1)).X * is_centered  # From an actual row, a constant column deviates by zero.
        center = np.ravel(first.toarray() if sp.issparse(first) else first)
        return OnlineState(AdaGradState(x, x), RunningMoments(center), is_centered)

    def run_epoch(self, rows: SampleBatch, order: Indices, loss: OnlineLoss, penalty: Function) -> OnlineState:
        state = self
        for indices in np.array_split(order, min(1 + rows.X.size // _MAX_BLOCK_ENTRIES, len(order))):
            block = rows.select_rows(indices)
            if sp.issparse(block.X):
                block.X.sum_duplicates()
            state = state._recenter_iterates(state.moments.add_batch(block, self.is_centered), penalty)
            state = state._run_steps(block, loss, penalty)
        return state

    def _recenter_iterates(self, moments: RunningMoments, penalty: Function) -> OnlineState:
        """Express the same scores about the new centers."""
        # A coefficient learned while its column barely varied is noise, which the column's new range would amplify.
        shrinkage = np.append(divide_or_zero(2 * self.moments.scale, moments.scale).clip(max=1), 1)

        def recenter(x: Floats) -> Floats:
            x = penalty.project_onto_domain(x * shrinkage)
            x[:, -1] += x[:, :-1] @ (moments.center - self.moments.center)
            return x

        old = self.optimizer_state
        return self._replace(optimizer_state=old._replace(x=recenter(old.x), mean=recenter(old.mean)), moments=moments)

    def _run_steps(self, rows: SampleBatch, loss: OnlineLoss, penalty: Function) -> OnlineState:
        optimizer, moments, is_centered, sample_count, mean_gradient, distance = self
        center, nonzero_count, start = moments.center, moments.mean_nonzero_count, 0
        # With these scales, unit steps in all the coefficients change a score by about one.
        scale = np.append(divide_or_zero(nonzero_count**-0.5, moments.scale), is_centered)
        options: dict[str, Any] = {"scale_factor": scale, "averaging_exponent": _AVERAGING_EXPONENT}
        amortized_size = len(center) * len(rows.y) / (_COEFFICIENTS_PER_ENTRY * rows.X.size + len(rows.y))
        while start < len(rows.y):
            # Step sizes decay like 1 / sqrt(count), so minibatches can grow like sqrt(count). The first are small.
            size = 1 + int(max((sample_count + start) ** 0.5 / 4, min(amortized_size, (sample_count + start) / 20)))
            indices, start = slice(start, start + size), start + size
            X, y, weights = _Minibatch(rows.X, indices), rows.y[indices], rows.weights[indices]
            coefs, weight = optimizer.x[:, :-1], weights.sum()
            scores = X.apply_forward(coefs) + (optimizer.x[:, -1] - coefs @ center)
            slopes = loss.compute_gradients(scores, y) * (weights / weight)[:, None]
            total = slopes.sum(axis=0)[:, None]
            gradient = np.hstack([X.apply_adjoint(slopes) - total * center, total])
            fraction = optimizer.compute_averaging_weight(weight, _AVERAGING_EXPONENT)
            distance += fraction * (float((weights @ loss.estimate_distances(scores, y)).mean()) / weight - distance)
            mean_gradient = mean_gradient + fraction * (gradient - mean_gradient)
            damping = _PRIOR_SAMPLE_COUNT / (nonzero_count * (sample_count + start))
            optimizer = optimizer.take_step(gradient, penalty, distance, weight=weight, damping=damping, **options)
        return OnlineState(optimizer, moments, is_centered, sample_count + len(rows.y), mean_gradient, distance)

    def extract_coefficients(self, penalty: Function) -> tuple[Floats, Floats]:
        """The coefficients and intercepts of the averaged iterate."""
        # An average has no zeros, and one minibatch's gradient is too noisy to identify them. A coefficient is zero
        # where a proximal step along the averaged gradient, of half the sum of the averaged step sizes, ends at zero.
        mean, step = penalty.project_onto_domain(self.optimizer_state.mean), self.optimizer_state.step_sum / 2
        coefs = np.where(penalty.compute_prox(mean - step * self.mean_gradient, step) == 0, 0.0, mean)[:, :-1]
        return coefs, mean[:, -1] - coefs @ self.moments.center
