"""Cholesky factorization of a Gram submatrix, updated as columns are appended and removed.

``L`` is lower triangular in its first ``k`` rows, and row ``i`` belongs to column ``indices[i]`` of the Gram matrix.
LAPACK can neither grow nor shrink a factor, and its threads would compete with NumPy's.

Gill, Golub, Murray and Saunders (1974), "Methods for modifying matrix factorizations".
"""

import math

import numpy as np

from proxkit.core.kernel import shared_vector_kernel, vector_kernel
from proxkit.core.types import Floats, Indices

# Relative diagonal shift that lets linearly dependent columns factorize. The Newton step along their null
# direction is then long, and ends where one of them leaves the free set.
JITTER = 2.0**-43


@vector_kernel
def dot(a: Floats, b: Floats, length: int) -> float:
    total = 0.0
    for i in range(length):
        total += a[i] * b[i]
    return total


@vector_kernel
def subtract_scaled(target: Floats, factor: float, source: Floats, length: int) -> None:
    for i in range(length):
        target[i] -= factor * source[i]


@shared_vector_kernel
def append_cholesky_rows(L: Floats, k: int, stop: int, indices: Indices, gram: Floats, ridge: Floats) -> None:
    """Compute rows ``k`` to ``stop`` for ``gram + diag(ridge)``, adding any regularization to ``ridge``."""
    panel_size = 4 if k < 256 else 16  # The rows of a panel share each pass over the factor.
    for first in range(k, stop, panel_size):
        last = min(first + panel_size, stop) - 1
        for new in range(first, last + 1):
            row, source = L[new], gram[indices[new]]
            for i in range(new):
                row[i] = source[indices[i]]
        for i in range(0, first - 1, 2):
            for new in range(first, last + 1, 4):
                _eliminate_tile(L, i, new, last)
        for new in range(first, last + 1):
            row, j = L[new], indices[new]
            for i in range(first - first % 2, new):
                row[i] = (row[i] - dot(L[i], row, i)) / L[i, i]
            pivot = gram[j, j] + ridge[j] - dot(row, row, new)
            shift = JITTER * gram[j, j] + max(-2 * pivot, 0.0)
            ridge[j] += shift
            row[new] = math.sqrt(pivot + shift)


@vector_kernel
def _eliminate_tile(L: Floats, i: int, new: int, last: int) -> None:
    """Finish columns ``i`` and ``i + 1`` of four rows from ``new`` on. Row ``last`` stands in for any beyond it."""
    x, y, a, b, c, d = L[i], L[i + 1], L[new], L[min(new + 1, last)], L[min(new + 2, last)], L[min(new + 3, last)]
    ax = bx = cx = dx = ay = by = cy = dy = 0.0
    for m in range(i):
        ax, bx, cx, dx = ax + a[m] * x[m], bx + b[m] * x[m], cx + c[m] * x[m], dx + d[m] * x[m]
        ay, by, cy, dy = ay + a[m] * y[m], by + b[m] * y[m], cy + c[m] * y[m], dy + d[m] * y[m]
    j, inverse, coupling, next_inverse = i + 1, 1 / x[i], y[i], 1 / y[i + 1]
    ax, bx, cx, dx = (a[i] - ax) * inverse, (b[i] - bx) * inverse, (c[i] - cx) * inverse, (d[i] - dx) * inverse
    ay, by = (a[j] - ay - coupling * ax) * next_inverse, (b[j] - by - coupling * bx) * next_inverse
    cy, dy = (c[j] - cy - coupling * cx) * next_inverse, (d[j] - dy - coupling * dx) * next_inverse
    a[i], b[i], c[i], d[i], a[j], b[j], c[j], d[j] = ax, bx, cx, dx, ay, by, cy, dy


@shared_vector_kernel
def substitute_forward(L: Floats, x: Floats, start: int, stop: int) -> None:
    """Overwrite ``x[start:stop]`` with its product with the inverse of that diagonal block of ``L``."""
    for first in range(start, stop, 4):  # Four rows share each pass over x; the last row stands in for any beyond it.
        last = min(first + 3, stop - 1)
        a, b, c, d = L[first], L[min(first + 1, last)], L[min(first + 2, last)], L[last]
        s = t = u = v = 0.0
        for m in range(np.uint64(start), np.uint64(first)):
            s, t, u, v = s + a[m] * x[m], t + b[m] * x[m], u + c[m] * x[m], v + d[m] * x[m]
        for i in range(first, last + 1):
            x[i] = value = (x[i] - s) * (1 / a[i])
            s, t, u, a, b, c = t + b[i] * value, u + c[i] * value, v + d[i] * value, b, c, d


@shared_vector_kernel
def substitute_backward(L: Floats, x: Floats, stop: int) -> None:
    """Overwrite ``x[:stop]`` with its product with the inverse of ``L[:stop, :stop].T``."""
    for last in range(stop - 1, -1, -4):  # Four rows share each pass over x.
        s = t = u = v = 0.0
        a = b = c = d = L[last]
        for i in range(last, max(last - 4, -1), -1):
            a, b, c, d = L[i], a, b, c
            s, t, u, v = (x[i] - s * b[i] - t * c[i] - u * d[i]) * (1 / a[i]), s, t, u
            x[i] = s
        for m in range(last - 3):
            x[m] -= s * a[m] + t * b[m] + u * c[m] + v * d[m]


@vector_kernel
def solve_cholesky(L: Floats, rhs: Floats, out: Floats) -> None:
    """``out = inv(L L') @ rhs``."""
    for i in range(len(rhs)):
        out[i] = rhs[i]
    substitute_forward(L, out, 0, len(rhs))
    substitute_backward(L, out, len(rhs))


@shared_vector_kernel
def remove_cholesky_row(L: Floats, k: int, index: int, indices: Indices, rhs: Floats, scratch: Floats) -> None:
    """Delete row ``index`` by Givens rotations, and update ``rhs = inv(L) @ b`` for ``b`` without that entry."""
    cos, sin, done = scratch[0], scratch[1], index  # The rotations before `done` are applied to the current row.
    for i in range(index, k - 1):
        source, target = L[i + 1], L[i]
        for m in range(index):
            target[m] = source[m]
        if (i - index) % 4 == 0:
            done = i if i + 4 < k else index
            if done > index:
                _rotate_four_rows(L, i, index, cos, sin)
        carry = target[done] if done > index else source[index]
        for m in range(np.uint64(done), np.uint64(i)):
            entry = source[m + np.uint64(1)]
            target[m], carry = cos[m] * carry + sin[m] * entry, cos[m] * entry - sin[m] * carry
        radius = math.sqrt(carry * carry + source[i + 1] * source[i + 1])
        c, s = carry / radius, source[i + 1] / radius
        cos[i], sin[i], target[i] = c, s, radius
        rhs[i], rhs[i + 1] = c * rhs[i] + s * rhs[i + 1], c * rhs[i + 1] - s * rhs[i]
        indices[i] = indices[i + 1]


@vector_kernel
def _rotate_four_rows(L: Floats, first: int, index: int, cos: Floats, sin: Floats) -> None:
    """Move up the four rows below ``first``, through the known rotations; each carry is stored after its row's result.

    Within a row each rotation waits for the previous one, so several rows are needed to occupy the processor.
    """
    out, a, b, c, d = L[first], L[first + 1], L[first + 2], L[first + 3], L[first + 4]
    s, t, u, v = a[index], b[index], c[index], d[index]
    for m in range(np.uint64(index), np.uint64(first)):
        cosine, sine, next_index = cos[m], sin[m], m + np.uint64(1)
        w, x, y, z = a[next_index], b[next_index], c[next_index], d[next_index]
        out[m], a[m] = cosine * s + sine * w, cosine * t + sine * x
        b[m], c[m] = cosine * u + sine * y, cosine * v + sine * z
        s, t, u, v = cosine * w - sine * s, cosine * x - sine * t, cosine * y - sine * u, cosine * z - sine * v
    out[first], a[first], b[first], c[first] = s, t, u, v
