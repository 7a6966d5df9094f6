"""Least squares. The engines take its target as an array, since they minimize a quadratic without Newton steps."""

from dataclasses import dataclass

import numpy as np

from proxkit.catalog.elastic_net import SquaredL2
from proxkit.catalog.quadratic import LeastSquares
from proxkit.core.arrays import compute_serial_inner, get_namespace
from proxkit.core.types import Array, Floats
from proxkit.functions.base import Function
from proxkit.losses.base import Family, SmoothFamily, Targets, Task


@dataclass(frozen=True)
class SquaredError(SmoothFamily):
    is_multi_task: bool = False
    score_name, function_classes, is_squared_error = "mean squared error", (LeastSquares,), True

    @classmethod
    def match_function(cls, function: Function, factor: float) -> tuple[Family, float] | None:
        if isinstance(function, SquaredL2) and function.weight * factor > 0:
            return cls(), 2 * function.weight * factor
        return None

    def create_tasks(self, data: Targets, is_centered: bool) -> list[Task]:
        targets = data.y.reshape(len(data.y), -1).T
        means = np.zeros(len(targets))
        if is_centered:  # In two steps, so that a large mean costs no digits.
            pivot = data.y[data.weights.argmax()]  # A scalar for a single target, which is faster.
            centered = data.y - pivot
            total = compute_serial_inner(data.weights, centered) if centered.ndim == 1 else data.weights.dot(centered)
            remainder = total / np.add.reduce(data.weights)
            centered -= remainder
            targets, means[:] = centered.reshape(len(centered), -1).T, pivot + remainder
        if self.is_multi_task:
            return [Task(0, len(targets), targets, means)]
        return [Task(k, 1, targets[k : k + 1], means[k]) for k in range(len(targets))]

    def create_datafit(self, task: Task, sqrt_weights: Floats, offset: Floats | None) -> Floats:
        target = (task.target * sqrt_weights if task.output_count > 1 else task.target[0] * sqrt_weights).ravel()
        if not compute_serial_inner(target, target) < 1e300:
            raise ValueError("y has values too large to square")
        return target

    def compute_losses(self, task: Task, predictions: Floats) -> Floats:
        residuals = predictions - task.target
        residuals *= residuals
        return 0.5 * (residuals[0] if len(residuals) == 1 else residuals.sum(axis=0))

    def compute_errors(self, y: Array, predictions: Floats) -> Floats:
        """The arrays may be on a device."""
        xp = get_namespace(predictions)
        predictions -= xp.reshape(y, (y.shape[0], -1)).T[..., None]
        predictions *= predictions
        return xp.mean(predictions, axis=0)

    def create_function(self, task: Task) -> tuple[Function, Array, Array]:
        return SquaredL2(0.5), 1.0, task.target[0]


LOSS = SquaredError()
