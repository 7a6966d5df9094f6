"""The reductions that a block computes in one round. A block keeps no state, so a lost task can simply be repeated."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from proxkit.core.types import Array, Floats, Indices
from proxkit.design.partitioned import RowChunk, compute_chunk_gram
from proxkit.engines.glm_path.hessian import compute_block_weights, subtract_hessian_product
from proxkit.engines.glm_path.step_control import count_large_changes
from proxkit.engines.partitioned.losses import BarrierChunkLoss, ChunkEvaluation, ChunkLoss

# A line search evaluates all of these in one round.
BACKTRACKING_STEP_SIZES = np.concatenate([0.65 ** np.arange(1, 7), 0.2 ** np.arange(2, 8), [0.0]])


class EvaluationPoint(NamedTuple):
    point_index: int  # Into `ReductionRequest.points`.
    hessian_damping: float = 0.0
    barrier_parameter: float = 0.0


class EvaluationRequest(NamedTuple):
    """A step from the point ``base_index`` to ``trial``, computed with the Hessian at ``hessian_point``.

    Its dual point is the residual that the quadratic model predicts after the step.
    """

    trial: EvaluationPoint
    base_index: int
    hessian_point: EvaluationPoint
    needs_hessian: bool = False
    needs_line_search: bool = False


class ReductionRequest(NamedTuple):
    points: Floats  # (points, outputs, columns)
    evaluations: list[EvaluationRequest]
    working_set: Indices  # The columns of the Hessians.


class PointStatistics(NamedTuple):
    merit_value: float
    loss: float
    rounding_error: float
    squared_dual_norm: float
    fenchel_young_gap: float = 0.0
    large_change_count: float = 0.0


class PointReductions(NamedTuple):
    """The response to one `EvaluationRequest`."""

    statistics: PointStatistics
    line_search_values: Floats  # The merit value at each of `BACKTRACKING_STEP_SIZES`.
    correlation: Floats  # Z' residual.
    dual_correlation: Floats
    tangent_correlation: Floats  # Meaningful only with a barrier.


class BlockReductions(NamedTuple):
    """The `PointReductions` of a request, stacked for summation, and the Hessians that it asks for."""

    statistics: Floats
    line_search_values: Floats
    correlations: Floats  # The dual point and the tangent are left out where they add no information.
    hessians: Floats

    def unstack(self) -> list[PointReductions]:
        correlations, statistics = self.correlations.reshape(*self.correlations.shape[:2], -1), self.statistics.tolist()
        return [
            PointReductions(PointStatistics(*scalars), values, rows[0], rows[min(len(rows) - 1, 1)], rows[-1])
            for scalars, values, rows in zip(statistics, self.line_search_values, correlations, strict=True)
        ]


class RowReductions(NamedTuple):
    """The part of `BlockReductions` that needs only the predictions, and the vectors whose products give the rest."""

    statistics: Floats
    line_search_values: Floats
    vectors: Array  # (evaluations, vectors, outputs, rows): the residual, and any dual point and tangent.
    curvatures: list[Array]  # Of each new Hessian; None for a quadratic loss.


type LossFactory = Callable[[RowChunk], ChunkLoss]
type _Evaluator = Callable[[int, float], ChunkEvaluation]  # Of a point's index and a barrier parameter.


def compute_reductions(
    create_loss: LossFactory, request: ReductionRequest, chunks: Iterable[RowChunk]
) -> BlockReductions | None:
    """Sum the reductions over ``chunks``. Return None if there is no chunk."""
    total = None
    with np.errstate(all="ignore"):  # The line search rejects a step that overflows.
        for chunk in chunks:
            reductions = _reduce_chunk(create_loss(chunk), request, chunk)
            total = reductions if total is None else BlockReductions(*map(np.add, total, reductions))
    return total


def _reduce_chunk(loss: ChunkLoss, request: ReductionRequest, chunk: RowChunk) -> BlockReductions:
    (points, evaluations, working_set), Z = request, chunk.Z
    predictions = np.ascontiguousarray(points.reshape(-1, Z.shape[1]) @ Z.T).reshape(*points.shape[:2], -1)
    statistics, line_search_values, vectors, curvatures = reduce_rows(
        loss, evaluations, predictions, chunk.sqrt_weights
    )
    correlations = (vectors.reshape(-1, Z.shape[0]) @ Z).reshape(*vectors.shape[:3], -1)
    return BlockReductions(
        statistics, line_search_values, correlations, _compute_hessians(chunk, working_set, curvatures)
    )


def reduce_rows(
    loss: ChunkLoss, evaluations: list[EvaluationRequest], predictions: Array, sqrt_weights: Floats
) -> RowReductions:
    """``predictions`` maps the index of each point of ``evaluations`` to an (outputs, rows) array."""
    count = len(evaluations)
    vector_count = 1 if isinstance(loss, np.ndarray) else 3 if isinstance(loss, BarrierChunkLoss) else 2
    vectors = np.empty((count, vector_count, *predictions[evaluations[0].base_index].shape))
    statistics, line_search_values = [], np.zeros((count, len(BACKTRACKING_STEP_SIZES)))
    curvatures: list[Floats | None] = []
    if isinstance(loss, np.ndarray):  # The residual is the dual point, and the Hessian is constant.
        for evaluation, (residual,) in zip(evaluations, vectors, strict=True):
            np.subtract(loss, predictions[evaluation.trial.point_index], out=residual)
            square = float(np.vdot(residual, residual))
            statistics.append(PointStatistics(square / 2, square / 2, 0.0, square))
            curvatures += [None] * evaluation.needs_hessian
    else:
        evaluate = functools.cache(lambda index, mu: loss.evaluate_loss(predictions[index], mu))
        for evaluation, out, values in zip(evaluations, vectors, line_search_values, strict=True):
            statistics.append(_reduce_step(evaluate, evaluation, predictions, sqrt_weights, out))
            (index, damping, mu), base = evaluation.trial, predictions[evaluation.base_index]
            if evaluation.needs_line_search:
                step = predictions[index] - base
                values[:] = [loss.evaluate_loss(base + t * step, mu).merit_value for t in BACKTRACKING_STEP_SIZES]
            if evaluation.needs_hessian:
                curvatures.append(evaluate(index, mu).compute_curvatures(damping))
    return RowReductions(np.array(statistics), line_search_values, vectors, curvatures)


def _reduce_step(
    evaluate: _Evaluator, request: EvaluationRequest, predictions: Floats, sqrt_weights: Floats, out: Floats
) -> PointStatistics:
    """Write the residual, the dual point and any tangent to the rows of ``out``."""
    (index, _, mu), (hessian_index, damping, hessian_mu) = request.trial, request.hessian_point
    trial, at_hessian_point = evaluate(index, mu), evaluate(hessian_index, hessian_mu)
    new, old, theta, mean = predictions[index], predictions[request.base_index], out[1], np.empty(len(sqrt_weights))
    out[0], out[1] = trial.residual, evaluate(request.base_index, hessian_mu).residual
    subtract_hessian_product(at_hessian_point.compute_curvatures(damping), new, old, theta, mean)
    if at_hessian_point.tangent is not None:
        theta += (1 - mu / hessian_mu) * at_hessian_point.tangent
        out[2] = trial.tangent
    gap = trial.compute_fenchel_young_gap(theta)
    change_count = count_large_changes(new - mean, old, sqrt_weights)  # A change common to all outputs has no effect.
    square = float(np.vdot(theta, theta))
    return PointStatistics(trial.merit_value, trial.loss, trial.rounding_error, square, gap, change_count)


def _compute_hessians(chunk: RowChunk, working_set: Indices, curvatures: list[Floats | None]) -> Floats:
    """One Hessian per entry of ``curvatures``. None gives the Gram matrix, which all outputs share."""
    width, hessians = chunk.Z.shape[1], []
    uses_all_columns = len(working_set) > 0.9 * width  # Then the extra entries cost less than a copy of the columns.
    Z = chunk.Z if uses_all_columns or not curvatures else chunk.Z[:, working_set]
    for curvature in curvatures:
        hessian = _compute_hessian(Z, curvature, chunk.scratch_buffer)
        if len(working_set) < Z.shape[1]:
            indices = (working_set + np.arange(0, len(hessian), width)[:, None]).ravel()
            hessian = hessian[indices][:, indices]
        hessians.append(hessian)
    return np.array(hessians)


def _compute_hessian(Z: Array, curvatures: Floats | None, buffer: Floats) -> Floats:
    if curvatures is None or len(curvatures) == 1:
        return compute_chunk_gram(Z, None if curvatures is None else curvatures[0], buffer)
    count, width = len(curvatures), Z.shape[1]
    blocks = np.empty((count, width, count, width))
    for k, other in itertools.combinations_with_replacement(range(count), 2):
        gram = compute_chunk_gram(Z, compute_block_weights(curvatures, k, other), buffer)
        blocks[k, :, other] = blocks[other, :, k] = gram if k == other else -gram
    return blocks.reshape(count * width, count * width)
