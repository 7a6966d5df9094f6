"""The exact Hessian of a loss that couples its rows, ``Z' (diag(c) - N) Z``, from products with ``N``."""

import numpy as np

from proxkit.core.kernel import kernel
from proxkit.core.types import Floats
from proxkit.design.base import ColumnSet, ColumnStorage
from proxkit.design.dense import DenseMatrix
from proxkit.engines.glm_path.hessian import HessianWeights, take_intercept_newton_step
from proxkit.engines.quadratic.hessian_operator import add_scaled_column
from proxkit.terms.datafit import DatafitParameters, add_coupling_product

_MAX_BLOCK_ENTRIES, _MAX_BLOCK_SIZE = 1 << 20, 128


def compute_coupled_hessian(
    datafit: DatafitParameters, weights: HessianWeights, workspace: Floats, columns: ColumnSet, first: int = 0
) -> Floats:
    """Return the rows from ``first`` on. ``workspace`` is that of the evaluation that gave ``weights``."""
    (n, m), storage = columns.shape, columns.get_storage()._replace(sqrt_weights=weights.sqrt_weights)
    rows, buffer = np.empty((m - first, m)), np.empty((min(_MAX_BLOCK_ENTRIES // n + 1, _MAX_BLOCK_SIZE, m), n))
    for start in range(first, m, len(buffer)):  # Compute the lower triangle by blocks of rows, and mirror it.
        stop = min(start + len(buffer), m)
        products, block = buffer[: stop - start], rows[start - first : stop - first, :stop]
        _apply_to_columns(datafit, weights, workspace, storage, start, np.empty((1, n)), products)
        if isinstance(columns, DenseMatrix):
            np.matmul(products, columns.array[:, :stop], out=block)
        else:
            block[:] = columns.apply_adjoint(products)[:, :stop]
        block[:, start:] = (block[:, start:] + block[:, start:].T) / 2
        rows[: start - first, start:stop] = block[:, first:start].T
    return rows


@kernel
def _apply_to_columns(
    datafit: DatafitParameters, weights: HessianWeights, workspace: Floats, storage: ColumnStorage, first: int,
    column: Floats, out: Floats,
) -> None:  # fmt: skip
    """Write the product with each column from ``first`` on. The intercept absorbs the column's mean."""
    for k in range(len(out)):
        vector, product, curvatures, j = column[0], out[k], weights.curvatures[0], first + k
        for i in range(len(vector)):
            vector[i] = 0.0
        add_scaled_column(storage.values, storage.row_indices, storage.start[j], storage.stop[j], -1.0, vector)
        for i in range(len(vector)):
            product[i] = -curvatures[i] * vector[i]
        add_coupling_product(datafit, workspace, column, out[k : k + 1])
        take_intercept_newton_step(weights, out[k : k + 1], vector[:1])
