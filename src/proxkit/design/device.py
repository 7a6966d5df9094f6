"""A design whose matrix stays on a device. Vectors and Gram blocks move between it and the host; columns never do."""

from __future__ import annotations

import threading
from collections.abc import Iterator

import numpy as np

from proxkit.core.arrays import move_to_host
from proxkit.core.tolerances import EPS
from proxkit.core.types import Array, Floats, Indices
from proxkit.design.base import CapacityError, ColumnSet, ColumnStorage, CorrelationEstimate, CostEstimate, Design
from proxkit.design.centering import MAX_STANDARDIZED_MEAN, finalize_moments, find_large_means
from proxkit.design.device_features import DeviceFeatures

_MAX_GRAM_SIZE = 4000  # Beyond this, first-order iterations on the device cost less than a factorization on the host.


class DeviceColumns(ColumnSet):
    """The matrix ``Z = diag(sqrt_weights) (features - means)``. A column of norm zero is treated as exactly zero.

    ``device_sqrt_weights`` is None if all weights are 1.
    """

    has_storage = False

    def __init__(self, features: DeviceFeatures, device_sqrt_weights: Array, means: Floats, norms: Floats) -> None:
        self.features, self._sqrt_weights, self._means = features, device_sqrt_weights, means
        self.shape, self.column_norms = features.shape, norms
        n, p = self.shape  # The terms are the launches, the device's work, and the transfer.
        self.costs = CostEstimate(1e5 + 0.003 * features.size + 2 * n, 5e4 + n * p * (0.012 + 4e-5 * p) + p**2)
        self._gram: Floats | None = None
        self._lock = threading.Lock()

    def predict(self, coefs: Floats, intercepts: Floats | float = 0.0) -> Array:
        """Compute ``coefs @ Z.T + outer(intercepts, sqrt_weights)``, and leave it on the device."""
        coefs, features = coefs * (self.column_norms > 0), self.features
        product = features.multiply(features.upload(coefs))
        if (constants := intercepts - coefs @ self._means).any():
            product += features.upload(constants[:, None])
        if self._sqrt_weights is not None:
            product *= self._sqrt_weights
        return product

    def correlate(self, residuals: Array) -> Floats:
        """Compute ``residuals @ [Z, sqrt_weights]`` on the host, from ``residuals`` on the device."""
        xp, weighted = self.features.xp, residuals if self._sqrt_weights is None else residuals * self._sqrt_weights
        parts = [self.features.multiply_transposed(weighted), xp.sum(weighted, axis=1, keepdims=True)]
        product = move_to_host(xp.concat(parts, axis=1))
        product[:, :-1] = (product[:, :-1] - product[:, -1:] * self._means) * (self.column_norms > 0)
        return product

    def apply_forward(self, coefs: Floats) -> Floats:
        return np.ascontiguousarray(move_to_host(self.predict(coefs)))

    def apply_adjoint(self, residuals: Floats) -> Floats:
        return self.correlate(self.features.upload(residuals))[:, :-1].copy()

    def _iterate_chunks(self, has_intercept: bool) -> Iterator[tuple[slice, Array]]:
        """Yield dense rows of ``Z``, or of ``[Z, sqrt_weights]``. Explicit centering costs a Gram matrix no digits."""
        features, xp = self.features, self.features.xp
        means = features.upload(self._means) if self._means.any() else None
        for rows in features.iterate_row_ranges():
            chunk = features.densify_rows(rows) if means is None else features.densify_rows(rows) - means
            chunk = xp.concat([chunk, xp.ones_like(chunk[:, :1])], axis=1) if has_intercept else chunk
            yield rows, chunk if self._sqrt_weights is None else chunk * self._sqrt_weights[rows][:, None]

    def compute_gram(self, first: int = 0) -> Floats:
        with self._lock:
            if self._gram is not None:
                return self._gram[first:]
            gram = move_to_host(sum(chunk[:, first:].T @ chunk for _, chunk in self._iterate_chunks(False)))
            is_constant = self.column_norms == 0
            gram[is_constant[first:]] = gram[:, is_constant] = 0.0
            if first == 0:
                self._gram, self.costs = gram, self.costs._replace(gram=0.0)
            return gram

    def compute_weighted_grams(self, weights: Array) -> Floats:
        """Compute ``A.T @ diag(row) @ A`` for each row of ``weights`` on the device, with ``A = [Z, sqrt_weights]``."""
        xp, count = self.features.xp, weights.shape[0]
        grams: Array = 0.0
        for rows, chunk in self._iterate_chunks(True):
            grams = grams + xp.stack([(chunk * weights[k, rows][:, None]).T @ chunk for k in range(count)])
        grams, constant = move_to_host(grams), np.flatnonzero(self.column_norms == 0)
        grams[:, constant] = grams[:, :, constant] = 0.0
        return grams

    def take_columns(self, columns: Indices, previous: ColumnSet | None = None) -> DeviceColumns:
        features = self.features.take_columns(columns)
        return DeviceColumns(features, self._sqrt_weights, self._means[columns], self.column_norms[columns])

    def get_storage(self) -> ColumnStorage:
        raise CapacityError(f"this fit needs more than {_MAX_GRAM_SIZE} coefficients at once")


class DeviceDesign(DeviceColumns, Design):
    """``features`` is ``X - shift``. It is copied by `prepare_products`, or if a column has a large mean."""

    workspace_bytes = 20.0 * _MAX_GRAM_SIZE**2

    def __init__(
        self, features: DeviceFeatures, weights: Floats, is_centered: bool, shift: Floats | float = 0.0
    ) -> None:
        self.is_centered, self.sqrt_weights = is_centered, np.sqrt(weights)
        features = features.prepare_products()
        sqrt_weights = None if (weights == 1).all() else features.upload(self.sqrt_weights)
        means, norms = _compute_moments(features, weights, sqrt_weights, is_centered)
        if (is_large := find_large_means(means, norms, weights.sum())).any():
            row = int(weights.argmax())  # Subtracting a row makes a constant column exactly zero.
            pivot = move_to_host(features.densify_rows(slice(row, row + 1)))[0] * is_large
            features, shift = features.shift_columns(pivot), shift + pivot
            means, norms = _compute_moments(features, weights, sqrt_weights, is_centered)
        super().__init__(features, sqrt_weights, means, norms)
        self._shift, self.column_means = shift, shift + means

    def reweight_rows(self, weights: Floats) -> Design:
        return DeviceDesign(self.features, weights, self.is_centered, self._shift)

    def estimate_correlations(self, residuals: Floats) -> CorrelationEstimate:
        """In float64: PyTorch and CuPy can be set to round float32 products to TF32, which voids their error bound."""
        n, p = self.shape
        magnitudes = self.column_norms * MAX_STANDARDIZED_MEAN + np.abs(self._means) * np.linalg.norm(self.sqrt_weights)
        return CorrelationEstimate(self.apply_adjoint(residuals), np.ones(p), magnitudes * (n * EPS))


def _compute_moments(
    features: DeviceFeatures, weights: Floats, sqrt_weights: Array, is_centered: bool
) -> tuple[Floats, Floats]:
    """The column means, or zeros, and the norms about them. Raises ValueError for NaN or infinity."""
    xp = features.xp
    with np.errstate(all="ignore"):
        squares = features.sum_squares(sqrt_weights)
        sums = features.multiply_transposed(features.upload(weights[None]))[0, :] if is_centered else squares
    sums, squares = move_to_host(xp.stack([sums, squares]))
    return finalize_moments(np.zeros(len(sums)), sums, squares, weights, is_centered)[:2]
