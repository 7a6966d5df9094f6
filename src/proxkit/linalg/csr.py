"""Products with a CSR matrix, for kernels and for matrices so small that SciPy's dispatch would take longer."""

import numpy as np

from proxkit.core.kernel import kernel
from proxkit.core.types import Array, Floats


@kernel
def multiply_csr(indptr: Array, indices: Array, data: Floats, x: Floats, out: Floats) -> None:
    """``out = A x``."""
    for i in range(len(out)):
        total = 0.0
        for p in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            total += data[p] * x[np.uint64(indices[p])]
        out[i] = total


@kernel
def add_csr_adjoint(indptr: Array, indices: Array, data: Floats, y: Floats, out: Floats) -> None:
    """``out += A' y``."""
    for i in range(len(y)):
        factor = y[i]
        for p in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            out[np.uint64(indices[p])] += data[p] * factor
