"""Cholesky factorization of a positive semidefinite matrix, with a diagonal shift that is increased until it succeeds.

See Nocedal and Wright (2006), Numerical Optimization, Algorithm 3.3. The matrix is first scaled to a unit diagonal,
so that the shift does not depend on the units of the columns.
"""

import contextlib
import math
from typing import NamedTuple

import numpy as np

from proxkit.core.kernel import vector_kernel
from proxkit.core.types import Floats
from proxkit.linalg.cholesky import JITTER, dot, solve_cholesky
from proxkit.linalg.symmetric import factorize_with_shifts

_MAX_KERNEL_SIZE = 64  # Up to this size, the overhead of calling LAPACK exceeds its advantage.


class ScaledCholesky(NamedTuple):
    """The factorization ``S A S = lower @ lower.T`` of a matrix ``A``, where ``S = diag(scale_factor)``."""

    lower: Floats
    scale_factor: Floats

    def solve_system(self, rhs: Floats) -> Floats:
        """Solve ``A x = rhs`` for a vector, or for each row of a matrix."""
        x = np.multiply(rhs, self.scale_factor, order="C")
        _solve_cholesky_batch(self.lower, x if x.ndim == 2 else x[None])
        return x * self.scale_factor


def compute_shifted_cholesky(gram: Floats, diagonal: Floats | float = 0.0) -> ScaledCholesky:
    """Factorize ``gram + diag(diagonal)``, overwriting ``gram``. If every shift fails, only its diagonal is used."""
    gram.flat[:: len(gram) + 1] += diagonal
    if len(gram) <= _MAX_KERNEL_SIZE:
        factor = ScaledCholesky(np.zeros(gram.shape), np.empty(len(gram)))
        if _factorize_small_matrix(np.ascontiguousarray(gram, float), *factor):
            return factor
    scale = np.where(gram.diagonal() > 0, gram.diagonal(), np.inf) ** -0.5
    gram *= scale
    gram *= scale[:, None]
    lower = factorize_with_shifts(gram, (1 + JITTER, 1 + 1e-10, 1 + 1e-7, 1 + 1e-3), np.linalg.cholesky)
    return ScaledCholesky(np.eye(len(gram)) if lower is None else lower, scale)


def compute_upper_cholesky(gram: Floats, norms: Floats) -> Floats:
    """The upper factor of ``gram``, whose diagonal is ``norms**2``. It is shifted only if a pivot is too small."""
    with contextlib.suppress(np.linalg.LinAlgError):
        if ((lower := np.linalg.cholesky(gram)).diagonal() > 1e-5 * norms).all():
            return np.asarray(lower.T, float)
    return compute_shifted_cholesky(gram).lower.T * norms


@vector_kernel
def _factorize_small_matrix(gram: Floats, lower: Floats, scale: Floats) -> bool:
    """Write the scales and the factor with the first shift. Returns False at a pivot that is not positive."""
    for i in range(len(gram)):
        scale[i] = 1 / math.sqrt(gram[i, i]) if gram[i, i] > 0 else 0.0
    for j in range(len(gram)):
        pivot = 1 + JITTER - dot(lower[j], lower[j], j)
        if not pivot > 0:
            return False
        lower[j, j] = math.sqrt(pivot)
        for i in range(j + 1, len(gram)):
            lower[i, j] = (gram[i, j] * scale[i] * scale[j] - dot(lower[i], lower[j], j)) / lower[j, j]
    return True


@vector_kernel
def _solve_cholesky_batch(lower: Floats, batch: Floats) -> None:
    for x in batch:
        solve_cholesky(lower, x, x)
