"""Each design class, compared with the explicit matrix that it represents."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from proxkit.design.factory import make_design, make_shifted_matrix


@pytest.mark.parametrize("convert", [np.array, np.asfortranarray, sp.csr_array])
@given(
    seed=st.integers(0, 10**6), is_centered=st.booleans(), batch_size=st.sampled_from([1, 3, 20]), is_fold=st.booleans()
)
def test_products_and_gram(convert, seed, is_centered, batch_size, is_fold):
    rng = np.random.default_rng(seed)
    n, p = rng.integers(1, 40, 2)
    X = rng.integers(-9, 9, (n, p)) * (rng.random((n, p)) < 0.5) + rng.choice([0.0, 0, 1000], p)
    weights = rng.choice([0.5, 1], n)
    design = make_design(convert(X), weights, is_centered)
    if is_fold:
        weights = weights * np.r_[1, rng.random(n - 1) < 0.8]
        design = design.reweight_rows(weights)
    Z = (X - is_centered * np.average(X, axis=0, weights=weights)) * weights[:, None] ** 0.5
    columns, target = rng.permutation(p)[: p // 2 + 1], rng.standard_normal(n)
    if seed % 2:  # Otherwise the Gram matrix is not cached below.
        assert_allclose(np.vstack(design.compute_normal_equations(target)), np.c_[Z, target].T @ Z, atol=1e-8)
    for column_set, matrix in (
        (design, Z),
        (design.take_columns(columns, design.take_columns(columns[:1])), Z[:, columns]),
    ):
        coefs, residuals = rng.standard_normal((batch_size, matrix.shape[1])), rng.standard_normal((batch_size, n))
        assert_allclose(column_set.column_norms, np.linalg.norm(matrix, axis=0), atol=1e-9)
        assert_allclose(column_set.apply_forward(coefs), coefs @ matrix.T, atol=1e-9)
        assert_allclose(column_set.apply_adjoint(residuals), residuals @ matrix, atol=1e-9)
        assert_allclose(column_set.compute_gram(len(columns) // 2), (matrix.T @ matrix)[len(columns) // 2 :], atol=1e-8)


@pytest.mark.parametrize(("first", "batch_size"), [(0, 7), (5, 16), (37, 35)])
def test_sparse_products_over_several_blocks_of_rows(first, batch_size):
    rng = np.random.default_rng(first)
    X = rng.standard_normal((6301, 41)) * (rng.random((6301, 41)) < rng.choice([0, 0.001, 0.3, 1], 41))
    design, Z = make_design(sp.csc_array(X), np.ones(len(X)), is_centered=True), X - X.mean(axis=0)
    coefs, residuals = rng.standard_normal((batch_size, 41)), rng.standard_normal((batch_size, len(X)))
    assert_allclose(design.apply_forward(coefs), coefs @ Z.T, atol=1e-9)
    assert_allclose(design.apply_adjoint(residuals), residuals @ Z, atol=1e-9)
    assert_allclose(design.compute_gram(first), (Z.T @ Z)[first:], atol=1e-9)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(257, 2), (9001, 64), (700, 65)])
def test_normal_equations_over_several_blocks_of_rows(order, shape):
    rng = np.random.default_rng(0)
    X, target = rng.standard_normal(shape) + 50, rng.standard_normal(shape[0])
    design, Z = make_design(np.asarray(X, order=order), np.ones(len(X)), is_centered=True), X - X.mean(axis=0)
    assert_allclose(np.vstack(design.compute_normal_equations(target)), np.c_[Z, target].T @ Z, atol=1e-9)


@pytest.mark.parametrize("convert", [np.array, np.asfortranarray, sp.csr_array])
def test_float32_correlations_are_within_their_error_bound(convert):
    rng = np.random.default_rng(0)
    X = (rng.random((400, 500)) + rng.choice([0, 50], 500)) * 10.0 ** rng.uniform(-60, 60, 500)
    design, residuals = make_design(convert(X), np.ones(400), is_centered=True), rng.standard_normal((20, 400))
    residuals -= residuals.mean(axis=1, keepdims=True)
    residuals /= np.linalg.norm(residuals, axis=1, keepdims=True)
    design.prepare_products(100)
    correlations, scale, error_bound = design.estimate_correlations(residuals)
    assert correlations.dtype == np.float32
    assert (np.abs(correlations * scale - residuals @ (X - X.mean(axis=0))) <= error_bound).all()
    assert (error_bound < 1e-3 * design.column_norms).all()


@pytest.mark.parametrize("convert", [np.array, np.asfortranarray, sp.csr_array])
@pytest.mark.parametrize(("has_intercept", "offset"), [(False, 0), (False, 1000), (True, 0), (True, 1000)])
def test_row_set_products_gram_and_submatrix(convert, has_intercept, offset):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((30, 4)) * (rng.random((30, 4)) < 0.5) + [offset, 0, 0, 0]
    row_mask = np.arange(30) != 7
    matrix, shift, _ = make_shifted_matrix(convert(X), row_mask, has_intercept)
    assert list(np.flatnonzero(shift)) == ([0] if has_intercept and offset else [])
    Z = np.hstack([X[row_mask] - shift, np.ones((29, int(has_intercept)))])
    row_weights, column_weights = rng.random(29), rng.random(Z.shape[1])
    assert_allclose(matrix.column_norms, np.linalg.norm(Z, axis=0))
    assert_allclose(matrix.apply_forward(column_weights), Z @ column_weights, atol=1e-9)
    assert_allclose(matrix.apply_adjoint(row_weights), row_weights @ Z, atol=1e-9)
    assert_allclose(matrix.compute_weighted_gram(row_weights), (Z.T * row_weights) @ Z, atol=1e-9)
    assert_allclose(matrix.compute_squared_row_norms(column_weights), Z**2 @ column_weights)
    rows = np.array([3, 0, 11])
    for columns in (np.arange(Z.shape[1]), np.array([Z.shape[1] - 1])):
        extra_rows = rng.random((2, len(columns)))
        expected = np.vstack([Z[np.ix_(rows, columns)], extra_rows])
        assert_allclose(matrix.take_submatrix(rows, columns, extra_rows).to_dense(), expected)


@pytest.mark.parametrize("convert", [np.array, np.asfortranarray])
def test_row_set_does_not_copy_a_float64_array(convert):
    X = convert(np.random.default_rng(0).standard_normal((30, 4)))
    assert make_shifted_matrix(X, np.ones(30, bool), has_intercept=True).matrix.array is X
