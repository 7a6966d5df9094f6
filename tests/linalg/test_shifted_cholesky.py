"""The shifted Cholesky factorization, on both sides of the size at which it switches to LAPACK."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from proxkit.linalg.shifted_cholesky import compute_shifted_cholesky


@pytest.mark.parametrize("size", [2, 7, 64, 65])
@pytest.mark.parametrize("smallest_eigenvalue", [0.5, 0.0, -1e-9])
def test_solves_consistent_systems_at_any_column_scale(size, smallest_eigenvalue):
    rng = np.random.default_rng(size)
    basis, scales = np.linalg.qr(rng.standard_normal((size, size)))[0], 10 ** rng.uniform(-50, 50, size)
    matrix = (basis * np.linspace(smallest_eigenvalue, 1, size)) @ basis.T
    rhs = basis[:, 1:] @ rng.standard_normal(size - 1)
    x = compute_shifted_cholesky(scales[:, None] * matrix * scales).solve_system(scales * rhs)
    assert_allclose(matrix @ (scales * x), rhs, atol=1e-9 if smallest_eigenvalue >= 0 else 1e-5)


def test_zero_column_gets_a_zero_solution():
    assert_allclose(compute_shifted_cholesky(np.diag([0.0, 4.0])).solve_system(np.ones(2)), [0.0, 0.25])
