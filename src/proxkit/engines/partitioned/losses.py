"""Losses on one chunk of rows. Arrays are (outputs, rows), and each row is scaled by the square root of its weight."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from proxkit.core.types import Floats
from proxkit.engines.interior_point.piece_kernels import center_pieces
from proxkit.engines.piecewise_linear.problem import PiecewiseLinearLoss
from proxkit.terms.datafit import Datafit, compute_fenchel_young_gap, compute_hessian_weights


class ChunkEvaluation(NamedTuple):
    merit_value: float  # The function that the steps decrease: the loss, smoothed if it has a barrier.
    loss: float
    rounding_error: float  # Of `loss`, beyond that caused by the rounding of the predictions.
    residual: Floats  # The negative gradient of `merit_value`.
    compute_curvatures: Callable[[float], Floats]  # From the Hessian damping, as defined in `glm_path.hessian`.
    compute_fenchel_young_gap: Callable[[Floats], float]  # May first move the dual point into its domain, in place.
    tangent: Floats | None = None  # The derivative of `residual` with respect to -log(barrier_parameter).


class SmoothChunkLoss(NamedTuple):
    datafit: Datafit

    def evaluate_loss(self, predictions: Floats, barrier_parameter: float) -> ChunkEvaluation:
        parameters = self.datafit.parameters
        evaluation = self.datafit.evaluate_loss(predictions + parameters.offset, np.zeros(len(predictions)))

        def compute_curvatures(damping: float) -> Floats:
            damping, curvatures = max(damping, self.datafit.min_damping), np.empty(predictions.shape)
            compute_hessian_weights(parameters, evaluation, damping, curvatures)
            return curvatures

        loss, rounding_error = evaluation.value[0], evaluation.rounding_error[0]
        compute_gap = functools.partial(compute_fenchel_young_gap, parameters, evaluation)
        return ChunkEvaluation(loss, loss, rounding_error, evaluation.residual, compute_curvatures, compute_gap)


class BarrierChunkLoss(NamedTuple):
    """A piecewise-linear loss per unit of weight, smoothed by a logarithmic barrier on its dual variables."""

    piecewise_loss: PiecewiseLinearLoss
    sqrt_weights: Floats

    def evaluate_loss(self, predictions: Floats, barrier_parameter: float) -> ChunkEvaluation:
        (target, low, high), scale = self.piecewise_loss, self.sqrt_weights
        error, weights = target - predictions[0] / scale, scale * scale
        center_pieces(error, low, high, barrier_parameter, 0.0, variables := np.empty((5, len(scale))))
        negative, positive, lower_slack, upper_slack, dual = variables
        curvature = 1 / (negative / lower_slack + positive / upper_slack)
        merit_value = weights @ (dual * error + barrier_parameter * np.log(lower_slack * upper_slack))
        loss = weights @ np.maximum(low * error, high * error)

        def compute_gap(theta: Floats) -> float:
            np.clip(theta, low * scale, high * scale, out=theta)
            return float(loss - theta[0] @ (error * scale))

        residual, tangent = (dual * scale)[None], error * scale * curvature
        return ChunkEvaluation(merit_value, loss, 0.0, residual, lambda _: curvature[None], compute_gap, tangent)


# An array is the target of a quadratic loss, ``|target - predictions|^2 / 2``, as in the in-memory engine.
type ChunkLoss = Floats | SmoothChunkLoss | BarrierChunkLoss
