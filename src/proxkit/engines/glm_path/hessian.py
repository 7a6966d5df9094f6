"""The Hessian of a generalized linear model, ``Z' M Z``, with the intercepts eliminated by a Schur complement.

``M`` is the Hessian of the loss in the predictions, and has one block per row. With ``c`` the row's curvatures, the
block is ``c`` for one output, and ``diag(c) - c c'`` for several.
"""

from typing import NamedTuple

import numpy as np

from proxkit.core.kernel import kernel, shared_kernel, shared_vector_kernel, vector_kernel
from proxkit.core.types import Array, Floats, Indices
from proxkit.design.base import ColumnStorage
from proxkit.design.weighted_gram import compute_weighted_gram
from proxkit.engines.quadratic.hessian_operator import HessianOperator, add_hessian_column, compute_correlation
from proxkit.linalg.cholesky import dot, subtract_scaled


class HessianWeights(NamedTuple):
    """The part of the Hessian that does not depend on the columns."""

    curvatures: Floats  # (outputs, rows)
    sqrt_weights: Floats  # The intercept's column.
    intercept_whitening: Floats  # W, where W'W is a generalized inverse of the intercepts' Hessian; zero without them.
    scratch: Floats  # One entry per row.


class HessianColumns(NamedTuple):
    """The columns of the working set, and their part of the Hessian."""

    storage: ColumnStorage
    output_indices: Indices
    design_norms: Floats
    intercept_coupling: Floats  # C, where the Schur complement is Z' M Z - C C'.
    norms: Floats  # The square roots of the Schur complement's diagonal.

    def take(self, indices: Indices) -> "HessianColumns":
        storage = self.storage._replace(start=self.storage.start[indices], stop=self.storage.stop[indices])
        arrays: list[Array] = [array[indices] for array in self[1:]]
        return HessianColumns(storage, *arrays)


# Inlining these two loops at each of their many calls would add about a second to the first compilation.


@shared_kernel
def compute_dot(a: Floats, b: Floats, length: int) -> float:
    return dot(a, b, length)


@shared_kernel
def subtract_multiple(target: Floats, factor: float, source: Floats, length: int) -> None:
    subtract_scaled(target, factor, source, length)


def compute_block_weights(curvatures: Floats, k: int, other: int) -> Floats:
    """For each row, the magnitude of entry ``(k, other)`` of ``M``. The entries off the diagonal are negative."""
    return curvatures[0] if len(curvatures) == 1 else curvatures[k] * np.abs((k == other) - curvatures[other])


@vector_kernel
def subtract_hessian_product(curvatures: Floats, new: Floats, old: Floats, residual: Floats, mean: Floats) -> None:
    """``residual -= M (new - old)``. Write each row's ``c' (new - old)`` to ``mean``, or zero for one output."""
    for i in range(len(mean)):
        mean[i] = 0.0
    for k in range(len(curvatures) if len(curvatures) > 1 else 0):
        c, a, b = curvatures[k], new[k], old[k]
        for i in range(len(mean)):
            mean[i] += c[i] * (a[i] - b[i])
    for k in range(len(curvatures)):
        c, a, b, r = curvatures[k], new[k], old[k], residual[k]
        for i in range(len(mean)):
            r[i] -= c[i] * ((a[i] - b[i]) - mean[i])


@vector_kernel
def compute_intercept_inverse_factor(weights: HessianWeights) -> None:
    """Write ``intercept_whitening``, the inverse factor of the intercepts' Hessian, by Gaussian elimination.

    The last of several outputs is left out, since a constant added to all intercepts is in the null space.
    """
    curvatures, sqrt_weights, whitening, scratch = weights
    count, n = curvatures.shape
    hessian = np.zeros((count, count))
    total = 0.0
    for k in range(count):
        for i in range(n):
            scratch[i] = curvatures[k, i] * sqrt_weights[i] ** 2
            total += scratch[i]
        for other in range(k):
            hessian[k, other] = hessian[other, k] = -compute_dot(scratch, curvatures[other], n)
    if count == 1:
        whitening[0, 0] = total**-0.5
        return
    for k in range(count):
        for other in range(count):
            whitening[k, other] = k == other
    for k in range(count - 1):
        pivot = 0.0  # Each row sums to zero, which gives the pivot without cancellation.
        for other in range(k + 1, count):
            pivot -= hessian[k, other]
        for other in range(k + 1, count):
            subtract_multiple(whitening[other], hessian[other, k] / pivot, whitening[k], count)
            subtract_multiple(hessian[other], hessian[other, k] / pivot, hessian[k], count)
        for other in range(count):
            whitening[k, other] /= pivot**0.5
    for other in range(count):
        whitening[count - 1, other] = 0.0


@shared_vector_kernel
def take_intercept_newton_step(weights: HessianWeights, residual: Floats, step: Floats) -> None:
    """Write the Newton ``step`` of the intercepts alone, and update ``residual`` for that step."""
    curvatures, sqrt_weights, whitening, mean = weights
    count, n = curvatures.shape
    sums = np.zeros(count)
    for k in range(count):
        sums[k], step[k] = compute_dot(residual[k], sqrt_weights, n), 0.0
    for k in range(count):
        subtract_multiple(step, -compute_dot(whitening[k], sums, count), whitening[k], count)
    for i in range(n):
        mean[i] = 0.0
    for k in range(count if count > 1 else 0):
        subtract_multiple(mean, -step[k], curvatures[k], n)
    for k in range(count):
        c, r, shift = curvatures[k], residual[k], step[k]
        for i in range(n):
            r[i] -= c[i] * sqrt_weights[i] * (shift - mean[i])


@shared_kernel
def compute_coupling_and_norms(weights: HessianWeights, columns: HessianColumns) -> None:
    """Write ``columns.intercept_coupling`` and ``columns.norms``."""
    (values, rows, start, stop, _, _), output_indices, design_norms, coupling, norms = columns
    count = len(weights.curvatures)
    products = np.zeros(count)
    for j in range(len(norms)):
        column = values[start[j] : stop[j]]
        square = diagonal = _compute_column_products(weights, column, rows, start[j], output_indices[j], products)
        for k in range(count):
            coupling[j, k] = compute_dot(weights.intercept_whitening[k], products, count)
            square -= coupling[j, k] ** 2
        norms[j] = max(square, 1e-12 * diagonal) ** 0.5 if design_norms[j] > 0 else 0.0


@vector_kernel
def _compute_column_products(
    weights: HessianWeights, column: Floats, rows: Array | None, start: int, output: int, products: Floats
) -> float:
    """Write the ``M``-inner ``products`` of ``column`` with the intercepts' columns, and return that with itself."""
    curvatures, sqrt_weights, _, _ = weights
    c, is_multi_output, total, square = curvatures[output], 1.0 * (len(curvatures) > 1), 0.0, 0.0
    for k in range(len(column)):
        i = _get_row_index(rows, start, k)
        weighted = column[k] * c[i] * (1 - is_multi_output * c[i])
        total, square = total + weighted * sqrt_weights[i], square + weighted * column[k]
    products[output] = total
    for other in range(len(curvatures)):
        if other != output:
            other_c, total = curvatures[other], 0.0
            for k in range(len(column)):
                i = _get_row_index(rows, start, k)
                total -= column[k] * c[i] * other_c[i] * sqrt_weights[i]
            products[other] = total
    return square


@vector_kernel
def _get_row_index(rows: Array | None, start: int, k: int) -> Array:
    if rows is None:
        return np.uint64(k)
    return rows[np.uint64(start + k)]


@shared_kernel
def compute_small_hessian(operator: HessianOperator, first: int, descent_state: Floats, gram: Floats) -> None:
    """Write the rows and columns from ``first`` on by column products, which cost less here than a BLAS call."""
    for j in range(first, len(operator.start)):
        for row in descent_state:
            for i in range(len(row)):
                row[i] = 0.0
        add_hessian_column(operator, j, 1.0, descent_state)
        for other in range(j + 1):
            gram[j, other] = gram[other, j] = compute_correlation(operator, other, descent_state)


@shared_kernel
def regularize_diagonal(rows: Floats, first: int, columns: HessianColumns, rounding: float) -> None:
    """Raise the diagonal above the rounding errors, which would make the model unbounded along dependent columns."""
    coupling, norms = columns.intercept_coupling, columns.norms
    for j in range(first, len(norms)):
        diagonal = norms[j] ** 2 + compute_dot(coupling[j], coupling[j], coupling.shape[1])
        rows[j - first, j] += rounding * len(norms) ** 0.5 * diagonal


def compute_hessian(curvatures: Floats, columns: HessianColumns, first: int = 0, is_float32: bool = False) -> Floats:
    """Return the rows from ``first`` on. ``is_float32`` allows products in single precision."""
    norms = columns.norms if is_float32 else None
    if len(curvatures) == 1:
        gram = compute_weighted_gram(columns.storage, np.sqrt(curvatures), None, first, norms)
    else:  # One product gives -c c' for all pairs of outputs. The diagonal blocks are then replaced.
        gram = compute_weighted_gram(columns.storage, curvatures, columns.output_indices, first, norms)
        np.negative(gram, out=gram)
        for k in range(len(curvatures)):
            indices = np.flatnonzero(columns.output_indices == k)
            if len(indices) > (block_first := int(indices.searchsorted(first))):
                block, scale = columns.take(indices), np.sqrt(compute_block_weights(curvatures, k, k))
                gram[indices[block_first:, None] - first, indices] = compute_weighted_gram(
                    block.storage, scale[None], None, block_first, block.norms if is_float32 else None
                )
    gram = np.ascontiguousarray(gram)
    _subtract_coupling(gram, first, np.ascontiguousarray(columns.intercept_coupling.T))
    return gram


@kernel
def _subtract_coupling(rows: Floats, first: int, transposed_coupling: Floats) -> None:
    for i in range(len(rows)):
        for vector in transposed_coupling:
            subtract_multiple(rows[i], vector[first + i], vector, len(vector))
