"""The Gram matrix of a few dense columns, in one pass that also centers and weights them.

At this width BLAS reaches a fraction of its peak, and needs a centered copy that costs as much as the product.
"""

import numpy as np

from proxkit.core.kernel import kernel, vector_kernel
from proxkit.core.threads import map_range_chunks
from proxkit.core.types import Floats

MAX_NARROW_COLUMNS = 64
_BLOCK_ROWS = 256


def compute_narrow_gram(
    X: Floats, pivot: Floats, remainder: Floats, sqrt_weights: Floats, target: Floats
) -> tuple[Floats, Floats]:
    """Return ``Z.T @ Z`` and ``target @ Z``, for ``Z = (X - pivot - remainder) * sqrt_weights[:, None]``."""
    n, p = X.shape

    def process_range(start: int, stop: int) -> Floats:
        out = np.empty((p + 1, p))
        _compute_products(X, pivot, remainder, sqrt_weights, target, start, stop, out)
        return out

    first, *others = map_range_chunks(process_range, n, n * p * (1 + p // 4))
    products = sum(others, first)
    return products[:p], products[p]


@kernel
def _compute_products(
    X: Floats, pivot: Floats, remainder: Floats, sqrt_weights: Floats, target: Floats, start: int, stop: int,
    out: Floats,
) -> None:  # fmt: skip
    """Each block of rows is transposed into ``block``, with ``target`` as one more column and zeros as padding."""
    p = len(pivot)
    width = (p + 3) // 3 * 3
    block, total = np.zeros((width, min(_BLOCK_ROWS, stop - start) + 8)), np.zeros((width, width))
    for first in range(start, stop, _BLOCK_ROWS):
        count, weights = min(_BLOCK_ROWS, stop - first), sqrt_weights[first:]
        for i in range(count):
            block[p, i] = target[np.uint64(first + i)]
        if X.strides[0] > X.strides[1]:  # X is read in its memory order.
            for i in range(count):
                for j in range(p):
                    block[j, i] = X[np.uint64(first + i), j]
        else:
            for j in range(p):
                for i in range(count):
                    block[j, i] = X[np.uint64(first + i), j]
        for j in range(p):
            column, column_pivot, column_remainder = block[j], pivot[j], remainder[j]
            for i in range(count):
                column[i] = (column[i] - column_pivot - column_remainder) * weights[i]
        _accumulate_lower_triangle(block, count, total)
    for j in range(p + 1):
        for k in range(p):
            out[j, k] = total[max(j, k), min(j, k)]


@vector_kernel
def _accumulate_lower_triangle(block: Floats, count: int, total: Floats) -> None:
    """Add the products of the rows of ``block[:, :count]``, in tiles of 3 by 3 whose sums stay in registers."""
    for j in range(0, len(block), 3):
        a, b, c = block[j], block[j + 1], block[j + 2]
        for k in range(0, j + 1, 3):
            x, y, z = block[k], block[k + 1], block[k + 2]
            ax = ay = az = bx = by = bz = cx = cy = cz = 0.0
            for i in range(count):
                ax, ay, az = ax + a[i] * x[i], ay + a[i] * y[i], az + a[i] * z[i]
                bx, by, bz = bx + b[i] * x[i], by + b[i] * y[i], bz + b[i] * z[i]
                cx, cy, cz = cx + c[i] * x[i], cy + c[i] * y[i], cz + c[i] * z[i]
            for row, first, second, third in ((j, ax, ay, az), (j + 1, bx, by, bz), (j + 2, cx, cy, cz)):
                total[row, k] += first
                total[row, k + 1] += second
                total[row, k + 2] += third
