"""The reductions of one round for a device, which is a single block. See `block_reductions` for their meaning.

A round evaluates its points as a batch, so its launches and synchronizations do not grow with the window of alphas.
"""

from dataclasses import dataclass

import numpy as np

from proxkit.core.arrays import move_to_host
from proxkit.core.tolerances import ROUNDING_RTOL
from proxkit.core.types import Array, Floats, Indices
from proxkit.design.device import DeviceColumns
from proxkit.engines.glm_path.step_control import LONG_STEP_THRESHOLD
from proxkit.engines.partitioned import block_reductions as reductions
from proxkit.engines.partitioned.block_reductions import BlockReductions, EvaluationRequest, RowReductions
from proxkit.engines.partitioned.losses import SmoothChunkLoss
from proxkit.terms.array_loss import ArrayLoss, BatchEvaluation
from proxkit.terms.datafit import Datafit

_MAX_BATCH_ENTRIES = 5 << 20  # Of the predictions of the points that are evaluated together.


@dataclass(frozen=True)
class DeviceBlock:
    """Without an ``array_loss``, the predictions are copied to the host for the kernels of ``datafit``."""

    design: DeviceColumns
    datafit: Datafit
    array_loss: ArrayLoss | None

    @property
    def _batch_size(self) -> int:
        return max(_MAX_BATCH_ENTRIES // (self.datafit.output_count * self.design.shape[0]), 1)

    def compute_reductions(self, request: reductions.ReductionRequest) -> BlockReductions:
        xp, size, parts, curvatures = self.design.features.xp, self._batch_size, [], []
        with np.errstate(all="ignore"):  # The line search rejects a step that overflows.
            for start in range(0, len(request.evaluations), size):
                rows = self._reduce_rows(request.points, request.evaluations[start : start + size])
                correlations = self.design.correlate(xp.reshape(rows.vectors, (-1, self.design.shape[0])))
                correlations = correlations.reshape(*rows.vectors.shape[:3], -1)
                parts.append((rows.statistics, rows.line_search_values, correlations))
                curvatures += rows.curvatures
            hessians = self._compute_hessians(request.working_set, xp.stack(curvatures)) if curvatures else np.empty(0)
        statistics, line_search_values, correlations = map(np.concatenate, zip(*parts, strict=True))
        return BlockReductions(statistics, line_search_values, correlations, hessians)

    def _predict(self, points: Floats) -> Array:
        """The predictions without the offset, as (points, outputs, rows)."""
        flat = points.reshape(-1, points.shape[2])
        return self.design.features.xp.reshape(self.design.predict(flat[:, :-1], flat[:, -1]), (*points.shape[:2], -1))

    def _reduce_rows(self, points: Floats, evaluations: list[EvaluationRequest]) -> RowReductions:
        """The vectors and the curvatures of the result are on the device."""
        upload, indices = self.design.features.upload, np.array(list(map(_get_point_indices, evaluations)))
        used, indices = np.unique(indices, return_inverse=True)
        predictions = self._predict(points[used])
        if (loss := self.array_loss) is None:
            by_index = dict(zip(used.tolist(), np.ascontiguousarray(move_to_host(predictions)), strict=True))
            rows = reductions.reduce_rows(
                SmoothChunkLoss(self.datafit), evaluations, by_index, self.datafit.sqrt_weights
            )
            return rows._replace(vectors=upload(rows.vectors), curvatures=list(map(upload, rows.curvatures)))
        predictions = predictions if loss.offset is None else predictions + loss.offset
        statistics, vectors, curvatures = _reduce_steps(loss, evaluations, predictions, upload(indices.T), upload)
        line_search_values = np.zeros((len(evaluations), len(reductions.BACKTRACKING_STEP_SIZES)))
        for evaluation, values in zip(evaluations, line_search_values, strict=True):
            if evaluation.needs_line_search:
                values[:] = self._search_line(loss, points[evaluation.base_index], points[evaluation.trial.point_index])
        return RowReductions(move_to_host(statistics), line_search_values, vectors, curvatures)

    def _search_line(self, loss: ArrayLoss, base: Floats, trial: Floats) -> Floats:
        step_sizes, size = self.design.features.upload(reductions.BACKTRACKING_STEP_SIZES), self._batch_size
        predictions, count = self._predict(np.array([base, trial - base])), step_sizes.shape[0]
        start, step = predictions[0, ...] + (0.0 if loss.offset is None else loss.offset), predictions[1, ...]
        batches = (step_sizes[first : min(first + size, count)][:, None, None] for first in range(0, count, size))
        return move_to_host(loss.xp.concat([loss.evaluate_losses(start + t * step).values for t in batches]))

    def _compute_hessians(self, working_set: Indices, curvatures: Array) -> Floats:
        """One Hessian for each (outputs, rows) entry of ``curvatures``."""
        (count, output_count, row_count), width = curvatures.shape, self.design.shape[1]
        xp, columns = self.design.features.xp, working_set[working_set < width]
        selected = columns if len(columns) else np.zeros(1, np.intp)  # A device matrix needs a column.
        design = self.design if len(columns) == width else self.design.take_columns(selected)
        kept = np.append(np.arange(len(columns)), np.full(len(working_set) - len(columns), design.shape[1]))
        hessians = np.empty((count, output_count, len(kept), output_count, len(kept)))
        for k in range(output_count):
            weights, own = curvatures, curvatures[:, k : k + 1, :]
            if output_count > 1:  # Row k of diag(c) - c c', from its diagonal on.
                weights = own * (self.design.features.upload(np.eye(output_count - k, 1)) - curvatures[:, k:, :])
            grams = design.compute_weighted_grams(xp.reshape(weights, (-1, row_count)))
            grams = grams if len(kept) == grams.shape[1] else grams[:, kept[:, None], kept]
            for other, blocks in enumerate(grams.reshape(count, output_count - k, *grams.shape[1:]).swapaxes(0, 1), k):
                hessians[:, k, :, other] = hessians[:, other, :, k] = blocks
        return hessians.reshape(count, output_count * len(kept), output_count * len(kept))


def _get_point_indices(evaluation: EvaluationRequest) -> tuple[int, int, int]:
    return evaluation.trial.point_index, evaluation.base_index, evaluation.hessian_point.point_index


def _reduce_steps(
    loss: ArrayLoss, evaluations: list[EvaluationRequest], predictions: Array, indices: Array, upload: Array
) -> tuple[Array, Array, list[Array]]:
    """Return the `PointStatistics`, the residuals and dual points, and the curvatures of the new Hessians.

    The rows of ``indices`` select the trial points, the base points and the Hessian points from ``predictions``.
    """
    xp, evaluated = loss.xp, loss.evaluate_losses(predictions)
    trial_indices, base_indices, hessian_indices = (indices[k, :] for k in range(3))
    dampings = [[point.hessian_damping for point in (each.trial, each.hessian_point)] for each in evaluations]
    dampings = upload(np.maximum(dampings, loss.datafit.min_damping)[:, :, None, None])
    trial, new = evaluated.take(trial_indices), xp.take(predictions, trial_indices, axis=0)
    curvatures = loss.compute_curvatures(xp.take(evaluated.workspace, hessian_indices, axis=0), dampings[:, 1, ...])
    steps = new - xp.take(predictions, base_indices, axis=0)
    if steps.shape[1] > 1:  # A change common to all outputs has no effect.
        steps = steps - xp.sum(curvatures * steps, axis=1, keepdims=True)
    gaps, thetas = loss.compute_gaps(trial, xp.take(evaluated.residuals, base_indices, axis=0) - curvatures * steps)
    change_counts = loss.sum_points(xp.astype(xp.abs(steps) > LONG_STEP_THRESHOLD * loss.sqrt_weights, xp.float64))
    values = xp.where(trial.values < 0, 0.0, trial.values)
    rounding_errors, squares = _estimate_rounding_errors(loss, trial, new), loss.sum_points(thetas * thetas)
    statistics = xp.stack([values, values, rounding_errors, squares, gaps, change_counts], axis=1)
    new_curvatures = [
        loss.compute_curvatures(trial.workspace[k : k + 1, ...], dampings[k : k + 1, 0, ...])[0, ...]
        for k, evaluation in enumerate(evaluations)
        if evaluation.needs_hessian
    ]
    return statistics, xp.stack([trial.residuals, thetas], axis=1), new_curvatures


def _estimate_rounding_errors(loss: ArrayLoss, evaluation: BatchEvaluation, predictions: Array) -> Array:
    """As in `datafit.evaluate_loss`."""
    xp, datafit = loss.xp, loss.datafit
    first_order = loss.sum_points(xp.abs(predictions * evaluation.residuals))
    second_order = ROUNDING_RTOL * datafit.rounding_curvature * loss.sum_points(predictions * predictions)
    return ROUNDING_RTOL * (xp.abs(evaluation.values) + first_order + second_order + datafit.cancellation_scale / 10)
