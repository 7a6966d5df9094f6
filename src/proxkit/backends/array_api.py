"""The back end for any device array that follows the array API standard, and the base of CuPy's and PyTorch's.

The standard has no sparse matrices and no assignment through indices, so both are expressed as gathers. Only
`project_isotonic` synchronizes with the device.

References
----------
Held, Wolfe and Crowder (1974), Validation of subgradient optimization: simplex projection by sorting.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import scipy
import scipy.sparse as sp

from proxkit.backends.base import Backend
from proxkit.core import arrays
from proxkit.core.arrays import cast_like, clip, flatten_array, freeze_array, get_namespace, is_complex, take
from proxkit.core.types import Array, Indices


class ArrayAPIBackend(Backend):
    is_host, is_asynchronous, supports_mixed_precision = False, True, False

    def accepts_array(self, x: object) -> bool:
        return arrays.is_on_device(x)

    def is_sparse_matrix(self, x: Any) -> bool:
        return False

    def convert_sparse_matrix(self, matrix: Any, x: Array) -> Any:
        """Return a SciPy ``matrix`` in a form that supports ``@ x``."""
        return _SlicedEllMatrix(matrix)

    def convert_matrix(self, matrix: Any, x: Array, cache: dict[Any, Any]) -> Any:
        if (key := arrays.get_array_key(x)) not in cache:
            cache[key] = self.convert_sparse_matrix(matrix, x) if sp.issparse(matrix) else cast_like(matrix, x)
        return cache[key]

    def convolve_valid(self, x: Array, kernel: Array) -> Array:
        fft, kernel = get_namespace(x).fft, cast_like(kernel, x)
        sizes = {"s": [scipy.fft.next_fast_len(n, True) for n in x.shape], "axes": tuple(range(x.ndim))}
        if is_complex(x) or is_complex(kernel):
            full = fft.ifftn(fft.fftn(x + 0j, **sizes) * fft.fftn(kernel + 0j, **sizes), **sizes)
        else:
            full = fft.irfftn(fft.rfftn(x, **sizes) * fft.rfftn(kernel, **sizes), **sizes)
        return full[tuple(slice(size - 1, n) for size, n in zip(kernel.shape, x.shape, strict=True))]

    def compute_axis_norms(self, x: Array, axes: tuple[int, ...]) -> Array:
        return get_namespace(x).linalg.vector_norm(x, axis=axes, keepdims=True)

    def compute_group_norms(self, x: Array, labels: Indices, group_count: int) -> Array:
        return self._sum_groups(abs(x) ** 2, labels, group_count) ** 0.5

    def compute_wright_omega(self, z: Array) -> Array:
        xp, bounded = get_namespace(z), clip(z, -40.0)  # Below -40, omega(z) equals exp(z) to rounding error.
        w = xp.logaddexp(bounded, bounded * 0)
        for _ in range(5):  # Newton's method, from a relative error of at most 40%.
            w = w * ((1 + bounded - xp.log(w)) / (1 + w))
        return xp.where(z < -40, xp.exp(clip(z, None, 0.0)), w)

    def project_onto_simplex(self, v: Array, total: float) -> Array:
        return get_namespace(v).reshape(project_onto_simplices(flatten_array(v), total, 0), v.shape)

    def project_isotonic(self, v: Array, increasing: bool) -> Array:
        """A parallel pool-adjacent-violators algorithm: each round merges all adjacent blocks that are out of order."""
        xp, v_double = get_namespace(v), arrays.cast_to_double(v)
        center = xp.mean(v_double)
        sums = xp.cumulative_sum(v_double - center, include_initial=True)
        bounds = indices = xp.arange(v.shape[0] + 1, device=v.device)
        while True:
            means = xp.diff(xp.take(sums, bounds)) / xp.astype(xp.diff(bounds), sums.dtype)
            is_violated = xp.diff(means) < 0 if increasing else xp.diff(means) > 0
            if not xp.any(is_violated):
                return cast_like(xp.take(means, xp.searchsorted(bounds, indices[:-1], side="right") - 1) + center, v)
            bounds = xp.concat([bounds[:1], bounds[1:-1][~is_violated], bounds[-1:]])

    def project_hankel(self, v: Array) -> Array:
        labels = np.add.outer(*map(np.arange, v.shape))
        counts = np.bincount(labels.ravel())
        return take(self._sum_groups(flatten_array(v), labels.ravel(), len(counts)) / cast_like(counts, v), labels)

    def scatter_permuted(self, values: Array, permutation: Array, out: Array) -> Array:
        return values[get_namespace(values).argsort(permutation)]

    def scatter_blocks(self, blocks: Iterable[tuple[Indices, Array]], inverse_permutation: Indices, x: Array) -> Array:
        flat_blocks = [flatten_array(arrays.make_zeros(indices.shape, x) + values) for indices, values in blocks]
        return get_namespace(x).reshape(take(get_namespace(x).concat(flat_blocks), inverse_permutation), x.shape)

    def _sum_groups(self, x: Array, labels: Indices, group_count: int) -> Array:
        """Multiply by the group membership matrix, which is built only once if ``labels`` is read-only."""
        key, cache = ("membership", group_count, arrays.get_array_key(x)), arrays.get_array_cache(labels)
        if key not in cache:
            entries = np.ones(len(labels)), (labels, np.arange(len(labels)))
            cache[key] = self.convert_sparse_matrix(sp.csr_array(entries, (group_count, len(labels))), x)
        return get_namespace(x).astype(cache[key] @ x, x.dtype, copy=False)


def project_onto_simplices(v: Array, total: float, axis: int) -> Array:
    """Project each slice along ``axis`` onto the simplex by sorting. NumPy arrays are accepted too."""
    xp = get_namespace(v)
    shifted = xp.moveaxis(v - xp.max(v, axis=axis, keepdims=True), axis, -1)
    counts = xp.arange(1, shifted.shape[-1] + 1, dtype=v.dtype, device=v.device)
    thresholds = (xp.cumulative_sum(-xp.sort(-shifted, axis=-1), axis=-1) - total) / counts
    return xp.moveaxis(clip(shifted - xp.max(thresholds, axis=-1, keepdims=True), 0.0), -1, axis)


class _SlicedEllMatrix:
    """A sparse matrix in sliced ELLPACK format: rows within a factor of two in length share one padded dense slice."""

    def __init__(self, matrix: Any) -> None:
        matrix = sp.csr_array(matrix)
        lengths = np.diff(matrix.indptr)
        exponents = np.frexp(lengths)[1]
        columns, values = np.append(matrix.indices, 0), np.append(matrix.data, 0)  # Index -1 is the padding.
        self._inverse_permutation, self._slices = freeze_array(np.argsort(np.argsort(exponents, kind="stable"))), []
        for rows in (np.flatnonzero(exponents == exponent) for exponent in np.unique(exponents)):
            offsets = np.arange(max(lengths[rows].max(), 1))
            indices = np.where(offsets < lengths[rows, None], matrix.indptr[rows, None] + offsets, -1)
            self._slices.append((freeze_array(columns[indices]), freeze_array(values[indices])))

    def __matmul__(self, x: Array) -> Array:
        xp = get_namespace(x)
        if x.ndim == 2:
            return xp.stack([self @ x[:, k] for k in range(x.shape[1])], axis=1)
        sums = [xp.sum(cast_like(values, x) * take(x, columns), axis=1) for columns, values in self._slices]
        return sums[0] if len(sums) == 1 else take(xp.concat(sums), self._inverse_permutation)
