"""The sparse kernels of matrix completion in both precisions, and the accuracy of float32 steps."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import proxkit as pk
from proxkit.engines.low_rank.norm import bound_spectral_norm
from proxkit.engines.low_rank.sparsity_pattern import RowSolverOptions, SparsityPattern


@pytest.mark.parametrize(("dtype", "atol"), [(np.float32, 1e-4), (np.float64, 1e-10)])
@pytest.mark.parametrize("rank", [0, 3, 8, 11])
def test_kernels_match_dense_algebra_for_every_row_length(dtype, atol, rank):
    rng, mask = np.random.default_rng(0), np.tri(20, 19, -1, dtype=bool)
    M, A, B = (rng.standard_normal(shape) for shape in (mask.shape, (20, rank), (19, rank)))
    pattern, values = SparsityPattern(*np.nonzero(mask), mask.shape), M[mask].astype(dtype)

    assert_allclose(pattern.sample_product(A, B), (A @ B.T)[mask], atol=1e-12)
    assert_allclose(pattern.apply_matrix(values, B), (M * mask) @ B, atol=atol)
    pattern.solve_rows(values, A, B, RowSolverOptions(2.0, 2 * rank + 5, 1.0))
    expected = [
        np.linalg.solve(B[m].T @ B[m] + 2 * np.eye(rank), row[m] @ B[m]) for row, m in zip(M, mask, strict=True)
    ]
    assert_allclose(A, expected, atol=atol)


def test_sparse_spectral_norm_sums_duplicate_entries():
    rng = np.random.default_rng(0)
    A = sp.csr_array((rng.standard_normal(120), rng.integers(30, size=120), np.arange(0, 121, 3)), (40, 30))
    assert bound_spectral_norm(A) == pytest.approx(np.linalg.norm(A.toarray(), 2), rel=1e-12)


@pytest.mark.parametrize("scale", [1e-30, 1e-8, 1.0, 1e7, 1e30])
@pytest.mark.parametrize(("alpha", "tol"), [(1.0, 1e-4), (1.0, 1e-9), (1e-2, 1e-4)])
def test_fit_meets_tol_in_any_units(scale, alpha, tol):
    rng = np.random.default_rng(0)
    M = rng.standard_normal((60, 2)) @ rng.standard_normal((2, 40))
    M[rng.random(M.shape) < 0.5] = np.nan
    model = pk.MatrixCompletion(scale * alpha, center=False, tol=tol).fit(scale * M)

    Z = model.reconstruct() / scale
    residual = np.nan_to_num(M - Z)
    fun = np.sum(residual**2) / 2 + alpha * np.linalg.norm(Z, "nuc")
    dual = residual * min(np.nansum(residual * M) / np.sum(residual**2), alpha / np.linalg.norm(residual, 2))
    assert fun - np.nansum(dual * M) + np.sum(dual**2) / 2 <= tol * fun
