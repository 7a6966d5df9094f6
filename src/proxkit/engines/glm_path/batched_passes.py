"""Fused passes over dense rows, which evaluate a loss at several points while each chunk of rows is in cache."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from proxkit.core.kernel import vector_kernel
from proxkit.core.threads import map_range_chunks
from proxkit.core.types import Floats, Indices
from proxkit.engines.glm_path.hessian import compute_dot
from proxkit.terms import datafit
from proxkit.terms.datafit import DatafitParameters, LossEvaluation

KNOT_COUNT = 4
_CHUNK_ROWS = 2048
_TILE_SIZE = 3  # The products of so many vectors with as many columns stay in registers.


class KnotRows(NamedTuple):
    """The predictions and residuals at some evaluated points, with shape (`KNOT_COUNT`, rows)."""

    predictions: Floats
    residuals: Floats
    workspace_row_count: int  # Of the loss.


class NewtonSteps(NamedTuple):
    """Steps from affine combinations of the knots, with one row or entry per step."""

    knot_weights: Floats
    coef_steps: Floats
    intercept_steps: Floats
    dual_scalings: Floats


class PassResult(NamedTuple):
    """Sums over the rows, with one row or entry per point. ``theta`` is a residual or a dual point."""

    correlations: Floats  # Of the columns with `theta`.
    intercept_correlations: Floats
    losses: Floats
    rounding_errors: Floats
    fenchel_young_gaps: Floats
    squared_norms: Floats  # Of `theta`.


def evaluate_knots(
    X: Floats, parameters: DatafitParameters, rows: KnotRows, slots: Indices, coefs: Floats, intercepts: Floats
) -> PassResult:
    """Evaluate the loss at ``coefs`` and ``intercepts``, and write the results to ``slots`` of ``rows``."""

    def process_chunk(chunk: DatafitParameters, first_row: int, vectors: Floats, totals: Floats) -> None:
        _evaluate_knots(chunk, rows, first_row, slots, intercepts, vectors, totals)

    return _run_pass(X, parameters, coefs, process_chunk)


def evaluate_steps(
    X: Floats, parameters: DatafitParameters, rows: KnotRows, curvatures: Floats, steps: NewtonSteps, out: Floats
) -> PassResult:
    """Evaluate the loss and the gap after each step. ``out`` receives the dual points, unless it is empty."""

    def process_chunk(chunk: DatafitParameters, first_row: int, vectors: Floats, totals: Floats) -> None:
        _evaluate_steps(chunk, rows, first_row, curvatures, steps, vectors, totals)
        if out.size:
            out[:, first_row : first_row + vectors.shape[1]] = vectors

    return _run_pass(X, parameters, steps.coef_steps, process_chunk)


def _run_pass(
    X: Floats, parameters: DatafitParameters, coefs: Floats, process_chunk: Callable[..., None]
) -> PassResult:
    """``process_chunk`` replaces the products with ``coefs`` by ``theta``, and adds to the remaining sums."""
    padded_coefs = np.zeros((max(len(coefs), _TILE_SIZE), X.shape[1] + _TILE_SIZE))
    padded_coefs[: len(coefs), : X.shape[1]] = coefs

    def process_range(start: int, stop: int) -> tuple[Floats, Floats]:
        correlations, totals = (
            np.zeros((len(padded_coefs), X.shape[1])),
            np.zeros((len(PassResult._fields) - 1, len(coefs))),
        )
        for first_row in range(start * _CHUNK_ROWS, stop * _CHUNK_ROWS, _CHUNK_ROWS):
            rows = slice(first_row, first_row + _CHUNK_ROWS)
            chunk = datafit.take_rows(parameters, rows)
            if len(coefs) > _TILE_SIZE:
                vectors = coefs @ X[rows].T
                process_chunk(chunk, first_row, vectors, totals)
                correlations += vectors @ X[rows]
            else:  # BLAS would spend most of its time on repacking X.
                vectors = np.zeros((_TILE_SIZE, len(chunk.sqrt_weights)))
                _add_forward_products(X.T, first_row, padded_coefs, vectors)
                process_chunk(chunk, first_row, vectors[: len(coefs)], totals)
                _add_adjoint_products(X.T, first_row, vectors, correlations)
        return correlations[: len(coefs)], totals

    results = map_range_chunks(process_range, -(-len(X) // _CHUNK_ROWS), (len(coefs) + 3) * X.size)
    correlations, totals = (np.sum(arrays, axis=0) for arrays in zip(*results, strict=True))
    return PassResult(correlations, *totals)


@vector_kernel
def _get_column_tile(XT: Floats, first_column: int, first_row: int) -> tuple[Floats, Floats, Floats]:
    """Beyond the last column, that column is repeated."""
    last = len(XT) - 1
    second, third = min(first_column + 1, last), min(first_column + 2, last)
    return XT[first_column, first_row:], XT[second, first_row:], XT[third, first_row:]


@vector_kernel
def _add_forward_products(XT: Floats, first_row: int, coefs: Floats, out: Floats) -> None:
    """``coefs`` has zeros beyond the last column."""
    a, b, c = out[0], out[1], out[2]
    for j in range(0, len(XT), _TILE_SIZE):
        x, y, z = _get_column_tile(XT, j, first_row)
        ax, ay, az = coefs[0, j], coefs[0, j + 1], coefs[0, j + 2]
        bx, by, bz = coefs[1, j], coefs[1, j + 1], coefs[1, j + 2]
        cx, cy, cz = coefs[2, j], coefs[2, j + 1], coefs[2, j + 2]
        for i in range(len(a)):
            xi, yi, zi = x[i], y[i], z[i]
            a[i] += ax * xi + ay * yi + az * zi
            b[i] += bx * xi + by * yi + bz * zi
            c[i] += cx * xi + cy * yi + cz * zi


@vector_kernel
def _add_adjoint_products(XT: Floats, first_row: int, vectors: Floats, out: Floats) -> None:
    a, b, c = vectors[0], vectors[1], vectors[2]
    for j in range(0, len(XT), _TILE_SIZE):
        x, y, z = _get_column_tile(XT, j, first_row)
        ax = ay = az = bx = by = bz = cx = cy = cz = 0.0
        for i in range(len(a)):
            ax, ay, az = ax + a[i] * x[i], ay + a[i] * y[i], az + a[i] * z[i]
            bx, by, bz = bx + b[i] * x[i], by + b[i] * y[i], bz + b[i] * z[i]
            cx, cy, cz = cx + c[i] * x[i], cy + c[i] * y[i], cz + c[i] * z[i]
        for column, first, second, third in ((j, ax, bx, cx), (j + 1, ay, by, cy), (j + 2, az, bz, cz)):
            if column < len(XT):
                out[0, column] += first
                out[1, column] += second
                out[2, column] += third


@vector_kernel
def _evaluate_knots(
    chunk: DatafitParameters, rows: KnotRows, first_row: int, slots: Indices, intercepts: Floats, vectors: Floats,
    totals: Floats,
) -> None:  # fmt: skip
    n, sqrt_weights, offset = vectors.shape[1], chunk.sqrt_weights, chunk.offset
    scratch, scalars = np.empty((1 + rows.workspace_row_count, n)), np.empty(2)
    for b in range(len(vectors)):
        point = LossEvaluation(scratch[:1], scalars[:0], vectors[b : b + 1], scratch[1:], scalars[:1], scalars[1:])
        z, vector, intercept = scratch[0], vectors[b], intercepts[b]
        for i in range(n):
            z[i] = vector[i] + intercept * sqrt_weights[i] + offset[i]
        totals[1, b] += datafit.evaluate_loss(chunk, point)
        totals[0, b] += compute_dot(vector, sqrt_weights, n)
        predictions, residual = rows.predictions[slots[b], first_row:], rows.residuals[slots[b], first_row:]
        for i in range(n):
            predictions[i], residual[i] = z[i], vector[i]


@vector_kernel
def _evaluate_steps(
    chunk: DatafitParameters, rows: KnotRows, first_row: int, all_curvatures: Floats, steps: NewtonSteps,
    vectors: Floats, totals: Floats,
) -> None:  # fmt: skip
    n, sqrt_weights, curvatures = vectors.shape[1], chunk.sqrt_weights, all_curvatures[first_row:]
    scratch, scalars = np.empty((2 + rows.workspace_row_count, n)), np.empty(2)
    point = LossEvaluation(scratch[:1], scalars[:0], scratch[1:2], scratch[2:], scalars[:1], scalars[1:])
    z, residual = scratch[0], scratch[1]
    for b in range(len(vectors)):
        theta, step, scaling = vectors[b], steps.intercept_steps[b], steps.dual_scalings[b]
        _combine_knots(rows.predictions, steps.knot_weights[b], first_row, z)
        _combine_knots(rows.residuals, steps.knot_weights[b], first_row, residual)
        for i in range(n):
            change = theta[i] + step * sqrt_weights[i]
            z[i], theta[i] = z[i] + change, scaling * (residual[i] - curvatures[i] * change)
        totals[1, b] += datafit.evaluate_loss(chunk, point)
        totals[2, b] += point.rounding_error[0]
        totals[3, b] += datafit.compute_fenchel_young_gap(chunk, point, vectors[b : b + 1])
        totals[4, b] += compute_dot(theta, theta, n)
        totals[0, b] += compute_dot(theta, sqrt_weights, n)


@vector_kernel
def _combine_knots(values: Floats, weights: Floats, first_row: int, out: Floats) -> None:
    a, b, c, d = values[0, first_row:], values[1, first_row:], values[2, first_row:], values[3, first_row:]
    weight_a, weight_b, weight_c, weight_d = weights[0], weights[1], weights[2], weights[3]
    for i in range(len(out)):
        out[i] = weight_a * a[i] + weight_b * b[i] + weight_c * c[i] + weight_d * d[i]
