"""FISTA in single precision, as a warm start for the active-set method under the sorted L1 norm.

Between consecutive alphas most clusters change, and the active-set method pays a solve and a factor update for each
change. An iteration here costs less than one of those, and the prox changes any number of clusters at once.
"""

import numpy as np

from proxkit.core.kernel import kernel, vector_kernel
from proxkit.core.types import Array, Floats, Indices

_STEP_REDUCTION = 1e-3  # Relative to the first step; the pattern rarely changes beyond it.


def approximate_minimizer(
    hessian: Floats, correlation: Floats, x: Floats, sizes: Indices, limits: Floats, is_nonnegative: bool, max_iter: int
) -> Floats:
    """Iterate from ``x``, where the negative gradient is ``correlation``. The other arguments are a pattern's."""
    curvature, unit = float((hessian.diagonal() / sizes).max()), float(np.abs(x).max())
    unit = unit or float(np.abs(correlation).max()) / curvature or 1.0
    scaled = np.multiply(hessian, 1 / curvature, out=np.empty(hessian.shape, np.float32), casting="same_kind")
    result, blocks = x / unit, ((-np.abs(x)).argsort(kind="stable"), sizes, limits / (curvature * unit))
    _run_fista(scaled, correlation / (curvature * unit), result, blocks, is_nonnegative, max_iter)
    return result * unit


@vector_kernel
def _run_fista(
    hessian: Array, correlation: Floats, x: Floats, blocks: tuple[Indices, Indices, Floats], is_nonnegative: bool,
    max_iter: int,
) -> None:  # fmt: skip
    """As `generate_fista_iterates`, in the metric of the block sizes. Overwrites ``x`` and ``correlation``."""
    size, sizes = len(x), blocks[1]
    rows, singles, ends = np.empty((5, size)), np.zeros((2, size), np.float32), np.empty((2, size + 1), np.intp)
    y, y_correlation, z, change, product = rows[0], rows[1], rows[2], singles[0], singles[1]
    for b in range(size):
        y[b], y_correlation[b] = x[b], correlation[b]
    curvature, momentum_count, max_square = 2.0, 0, 0.0
    for _ in range(max_iter):
        for b in range(size):
            z[b] = y[b] + y_correlation[b] / (curvature * sizes[b])
        _apply_prox(z, 1 / curvature, blocks, is_nonnegative, rows[3:], ends)
        square = quadratic = alignment = 0.0
        for b in range(size):
            change[b] = z[b] - y[b]
        _multiply_symmetric(hessian, change, product)
        for b in range(size):
            square, quadratic = square + sizes[b] * (z[b] - y[b]) ** 2, quadratic + change[b] * product[b]
            alignment += sizes[b] * change[b] * (z[b] - x[b])
        if not quadratic <= curvature * square:
            curvature = max(1.3 * curvature, quadratic / square)
            continue
        momentum_count = momentum_count + 1 if alignment >= 0 else 0
        momentum, curvature = momentum_count / (momentum_count + 3), 0.97 * curvature
        for b in range(size):
            z_correlation = y_correlation[b] - product[b]
            y[b] = z[b] + momentum * (z[b] - x[b])
            y_correlation[b] = z_correlation + momentum * (z_correlation - correlation[b])
            x[b], correlation[b] = z[b], z_correlation
        max_square = max(max_square, square)
        if square <= _STEP_REDUCTION**2 * max_square:
            return


@vector_kernel
def _multiply_symmetric(matrix: Array, v: Array, out: Array) -> None:
    """Read only the lower triangle, four rows at a time."""
    head = len(v) % 4
    for i in range(head):
        out[i] = 0.0
        for j in range(head):
            out[i] += matrix[i, j] * v[j]
    for i in range(head, len(v), 4):
        a, b, c, d = matrix[i], matrix[i + 1], matrix[i + 2], matrix[i + 3]
        va, vb, vc, vd = v[i], v[i + 1], v[i + 2], v[i + 3]
        s = t = u = w = va - va  # Zero in the precision of v.
        for j in range(i + 4):
            s, t, u, w = s + a[j] * v[j], t + b[j] * v[j], u + c[j] * v[j], w + d[j] * v[j]
            out[j] += va * a[j] + vb * b[j] + vc * c[j] + vd * d[j]
        out[i], out[i + 1], out[i + 2], out[i + 3] = s, t, u, w


@kernel
def _apply_prox(
    v: Floats, step: float, blocks: tuple[Indices, Indices, Floats], is_nonnegative: bool, scratch: Floats,
    ends: Indices,
) -> None:  # fmt: skip
    """In place, by pooling adjacent violators. The order in ``blocks`` is kept between calls, so insertion is fast."""
    (order, sizes, limits), keys, sums, stops, offsets = blocks, scratch[0], scratch[1], ends[0], ends[1]
    for i in range(len(v)):
        b, j = order[i], i
        key = v[b] if is_nonnegative else abs(v[b])
        while j and keys[j - 1] < key:
            order[j], keys[j], j = order[j - 1], keys[j - 1], j - 1
        order[j], keys[j] = b, key
    count = stops[0] = offsets[0] = 0
    for i in range(len(v)):
        start, size = offsets[count], sizes[order[i]]
        total = size * keys[i] - step * (limits[start + size] - limits[start])
        while count and sums[count - 1] * size <= total * (offsets[count] - offsets[count - 1]):
            total, size, count = total + sums[count - 1], size + offsets[count] - offsets[count - 1], count - 1
        sums[count], stops[count + 1], offsets[count + 1], count = total, i + 1, offsets[count] + size, count + 1
    for k in range(count):
        magnitude = max(sums[k] / (offsets[k + 1] - offsets[k]), 0.0)
        for b in order[stops[k] : stops[k + 1]]:
            v[b] = magnitude if v[b] >= 0 or is_nonnegative else -magnitude
