"""The supernodal factorization against a dense solve, on patterns with full, partial and scattered tiles."""

import numpy as np
import pytest

from proxkit.linalg.kkt import supernodal


@pytest.mark.parametrize("size", [1, 2, 5, 13, 70, 150])
@pytest.mark.parametrize("density", [0.02, 0.1, 1.0])
def test_solution_matches_dense_solve(size, density):
    rng = np.random.default_rng(size)
    lower = np.tril(rng.standard_normal((size, size)) * (rng.random((size, size)) < density), -1)
    diagonal = rng.choice([-1, 1], size) * (1 + np.abs(lower + lower.T).sum(axis=0))
    rows, columns = map(np.ascontiguousarray, lower.nonzero())
    L, positions = supernodal.analyze_pattern(rows, columns, size)
    values, pivots, x = supernodal.allocate_values(L), diagonal.copy(), rng.standard_normal(size)
    values[: L.value_offsets[-1]], values[L.value_offsets[-1] :] = 0.0, np.nan  # The padding must have no effect.
    values[positions] = lower[rows, columns]
    expected = np.linalg.solve(lower + lower.T + np.diag(diagonal), x)
    supernodal.factorize_supernodes(L, values, pivots, diagonal)
    supernodal.solve_supernodes(L, values, pivots, x)
    np.testing.assert_allclose(x, expected, rtol=0, atol=1e-13)
