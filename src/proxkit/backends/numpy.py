"""The NumPy back end. It imports SciPy's subpackages on first use, because they are slow to import.

References
----------
Michelot (1986), A finite algorithm for finding the projection of a point onto the canonical simplex of R^n.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import scipy

from proxkit.backends import direct_convolution
from proxkit.backends.base import Backend
from proxkit.core.arrays import clip, flatten_array, is_complex, is_on_device, sum_entries
from proxkit.core.types import Array, Indices

_MAX_SMALL_SIZE = 512  # Up to it, the number of NumPy calls matters more than the number of passes.


class NumPyBackend(Backend):
    is_host, is_asynchronous, supports_mixed_precision = True, False, True

    def accepts_array(self, x: object) -> bool:
        return not is_on_device(x)

    def is_sparse_matrix(self, x: Any) -> bool:
        return scipy.sparse.issparse(x)

    def convert_matrix(self, matrix: Any, x: Array, cache: dict[Any, Any]) -> Any:
        return matrix

    def convolve_valid(self, x: Array, kernel: Array) -> Array:
        if is_complex(x) or is_complex(kernel) or np.count_nonzero(kernel) > direct_convolution.MAX_TAPS:
            return scipy.signal.convolve(x, kernel, "valid")
        return direct_convolution.convolve_valid(x, kernel).astype(np.result_type(x, kernel), copy=False)

    def compute_axis_norms(self, x: Array, axes: tuple[int, ...]) -> Array:
        if x.size <= _MAX_SMALL_SIZE and not is_complex(x):
            return np.sqrt(np.add.reduce(x * x, axes, keepdims=True))
        labels = list(range(x.ndim))  # One pass, with no array of squares.
        squares = np.einsum(x, labels, x.conj() if is_complex(x) else x, labels, [a for a in labels if a not in axes])
        return np.expand_dims(np.sqrt(squares.real), axes)

    def compute_group_norms(self, x: Array, labels: Indices, group_count: int) -> Array:
        return np.sqrt(np.bincount(labels, (x * x.conj()).real, group_count)).astype(x.real.dtype)

    def compute_wright_omega(self, z: Array) -> Array:
        return scipy.special.wrightomega(z)

    def project_onto_simplex(self, v: Array, total: float) -> Array:
        """Michelot's algorithm: discard the entries below the threshold and recompute it, until none is discarded."""
        shifted = v - v.max()  # Avoids cancellation for points far from the simplex.
        active, threshold, count = flatten_array(shifted), -total, 0
        while total > 0 and count != (active := active[active > threshold]).shape[0]:
            count = active.shape[0]
            threshold = max((sum_entries(active) - total) / count, threshold)
        shifted -= threshold
        return clip(shifted, 0.0)

    def project_isotonic(self, v: Array, increasing: bool) -> Array:
        return scipy.optimize.isotonic_regression(v, increasing=increasing).x

    def project_hankel(self, v: Array) -> Array:
        rows, columns = sorted(v.shape)
        if v.size <= _MAX_SMALL_SIZE:  # Reading the padded rows with a shorter length shifts row i by i.
            padded = np.zeros((rows, rows + columns), v.dtype)
            padded[:, :columns] = v if len(v) == rows else v.T
            sums = np.add.reduce(padded.ravel()[:-rows].reshape(rows, -1))
        else:
            sums = np.zeros(rows + columns - 1, v.dtype)
            for i, row in enumerate(v if len(v) == rows else v.T):
                sums[i : i + columns] += row
        counts = np.minimum(np.minimum(positions := np.arange(1, rows + columns), positions[::-1]), rows)
        means = sums / counts
        return np.ndarray(v.shape, means.dtype, means, strides=2 * means.strides).copy()

    def scatter_permuted(self, values: Array, permutation: Array, out: Array) -> Array:
        out[permutation] = values
        return out

    def scatter_blocks(self, blocks: Iterable[tuple[Indices, Array]], inverse_permutation: Indices, x: Array) -> Array:
        result = np.empty(x.size, x.dtype)
        for indices, values in blocks:
            result[indices] = values
        return result.reshape(x.shape)
