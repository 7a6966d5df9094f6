"""Direct convolution as a sum of shifted copies, which is faster than the FFT for a kernel with few nonzeros."""

import numpy as np

from proxkit.core.kernel import vector_kernel
from proxkit.core.types import Floats, Indices

MAX_TAPS = 128


def convolve_valid(x: Floats, kernel: Floats) -> Floats:
    """Compute ``scipy.signal.convolve(x, kernel, "valid")`` for real arrays."""
    dtype = np.result_type(x, kernel, np.float32)
    taps, out = np.nonzero(flipped := np.flip(kernel)), np.empty(x.shape, dtype)
    shifts = np.ravel_multi_index(taps, x.shape)
    max_shift = int(np.ravel_multi_index(np.subtract(kernel.shape, 1), x.shape))
    source = np.ascontiguousarray(x, dtype=dtype).ravel()
    _sum_shifted_copies(source, shifts, flipped[taps].astype(dtype), out.ravel()[: x.size - max_shift])
    return out[tuple(slice(length - size + 1) for length, size in zip(x.shape, kernel.shape, strict=True))]


@vector_kernel
def _sum_shifted_copies(x: Floats, shifts: Indices, weights: Floats, out: Floats) -> None:
    for first in range(0, len(out), 1024):  # A block stays in the cache for all taps.
        block = out[first : first + 1024]
        for j in range(len(block)):
            block[j] = 0.0
        for tap in range(len(shifts)):
            source, weight = x[first + shifts[tap] :], weights[tap]
            for j in range(len(block)):
                block[j] += weight * source[j]
