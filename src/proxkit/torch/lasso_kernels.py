"""Compiled loops over a batch of lasso problems, given one Gram matrix for all of them or one for each."""

import math

import numpy as np

from proxkit.core.kernel import kernel
from proxkit.core.types import Floats
from proxkit.engines.quadratic.active_set import ActiveSetState, AlphaBatch, FreeSet, solve_active_set_path
from proxkit.engines.quadratic.iterate import Iterate
from proxkit.linalg.cholesky import append_cholesky_rows, solve_cholesky
from proxkit.terms.penalty import Penalty

_DEPENDENCE_RTOL = 1e-12  # The squared sine of the angle below which a column is in the span of the previous ones.


@kernel
def solve_gram_lassos(grams: Floats, target_norms: Floats, alphas: Floats, coefs: Floats) -> None:
    """Minimize ``w'G w / 2 - c'w + alpha |w|_1`` for each row ``c`` of ``coefs``, and overwrite it by ``w``.

    The records of the active-set method are built here, since passing them from Python costs more than a small solve.
    """
    p = coefs.shape[1]
    rows, indices = np.empty((18, p)), np.empty((3, p), np.intp)
    penalty = Penalty(rows[0], rows[1], rows[2], rows[3])
    iterate = Iterate(rows[4], rows[5], rows[6], penalty)
    free_set = FreeSet(np.empty((p, p)), indices[0], rows[7], rows[8], rows[9], rows[12:])
    state = ActiveSetState(free_set, rows[10], indices[1], np.empty(1, np.intp), rows[11])
    for i in range(len(alphas)):
        gram = grams[i % len(grams)]
        for j in range(p):
            for row in range(len(rows)):
                rows[row, j] = 0.0
            penalty.l1[j], penalty.lower[j], penalty.upper[j] = 1.0, -math.inf, math.inf
            iterate.correlation[j], iterate.column_norms[j] = coefs[i, j], math.sqrt(gram[j, j])
        state.free_count[0] = indices[2, 0] = 0
        batch = AlphaBatch(alphas[i : i + 1], coefs[i : i + 1], indices[2])
        solve_active_set_path(gram, iterate, target_norms[i], state, batch, 0.0, 100 + 20 * p)


@kernel
def solve_on_supports(grams: Floats, coefs: Floats, rhs: Floats) -> None:
    """Solve each sample's Gram system in place on a basis of its support. The other entries become zero."""
    p = coefs.shape[1]
    L, basis, vectors = np.empty((p, p)), np.empty(p, np.intp), np.empty((3, p))
    shifts, reduced_rhs, solution = vectors[0], vectors[1], vectors[2]
    for i in range(len(coefs)):
        gram, k = grams[i % len(grams)], 0
        for j in range(p):
            if coefs[i, j] != 0:
                basis[k], shifts[j], reduced_rhs[k] = j, 0.0, rhs[i, j]
                append_cholesky_rows(L, k, k + 1, basis, gram, shifts)
                k += L[k, k] * L[k, k] > _DEPENDENCE_RTOL * gram[j, j]
            rhs[i, j] = 0.0
        solve_cholesky(L, reduced_rhs[:k], solution)
        for m in range(k):
            rhs[i, basis[m]] = solution[m]
