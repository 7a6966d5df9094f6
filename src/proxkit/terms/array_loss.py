"""The interface of a smooth loss in array operations, for predictions that stay on a device.

It mirrors the three kernels of `Datafit`, on a batch: arrays are (points, outputs, rows), with each row scaled by the
root of its weight, and sums have one entry per point. No method synchronizes with the device.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from proxkit.core.arrays import get_namespace
from proxkit.core.types import Array
from proxkit.terms.datafit import Datafit


class BatchEvaluation(NamedTuple):
    values: Array
    residuals: Array  # The negative gradients.
    workspace: Array  # What the curvatures and the gaps need.

    def take(self, indices: Array) -> "BatchEvaluation":
        return BatchEvaluation(*(get_namespace(part).take(part, indices, axis=0) for part in self))


class ArrayLoss(ABC):
    """``upload`` copies a NumPy array to the device."""

    def __init__(self, datafit: Datafit, upload: Callable[[Array], Array]) -> None:
        self.datafit = datafit
        self.sqrt_weights, self.inverse_sqrt_weights = map(upload, (datafit.sqrt_weights, datafit.inverse_sqrt_weights))
        self.target, self.auxiliary_values = upload(datafit.target), upload(datafit.auxiliary_values)
        self.offset = upload(datafit.offset) if datafit.offset.any() else None
        self.weights, self.xp = self.sqrt_weights * self.sqrt_weights, get_namespace(self.sqrt_weights)

    def sum_points(self, terms: Array, row_weights: Array = None) -> Array:
        """Sum over the outputs and the rows. A product is faster than CuPy's reduction over a few long rows."""
        xp, (point_count, output_count, row_count) = self.xp, terms.shape
        row_weights = xp.ones_like(self.weights) if row_weights is None else row_weights
        sums = xp.reshape(terms, (point_count * output_count, row_count)) @ row_weights
        return sums if output_count == 1 else xp.sum(xp.reshape(sums, (point_count, output_count)), axis=1)

    @abstractmethod
    def evaluate_losses(self, predictions: Array) -> BatchEvaluation:
        """``predictions`` include the offset."""

    @abstractmethod
    def compute_curvatures(self, workspace: Array, damping: Array) -> Array:
        """``damping`` has the shape (points, 1, 1). See `compute_hessian_weights`."""

    @abstractmethod
    def compute_gaps(self, evaluation: BatchEvaluation, thetas: Array) -> tuple[Array, Array]:
        """Return bounds on the Fenchel-Young gaps, and the dual points that they apply to, which may be shrunk."""
