"""The libraries' own sparse types, against SciPy."""

import itertools
import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import proxkit as pk
from proxkit.backends import get_backend
from proxkit.backends.device_csr import DeviceCSR
from proxkit.backends.device_matrix import DeviceMatrix, convert_to_device_csr, is_device_sparse


def make_matrix_with_duplicates(layout, dtype, count=40):
    """Unsorted entries with duplicates. The last row and column are empty."""
    rng = np.random.default_rng(0)
    major, minor = np.sort(rng.integers(6, size=count)), rng.integers(4, size=count)
    values = (rng.integers(-9, 9, count) * (1 + 2j if np.dtype(dtype).kind == "c" else 1)).astype(dtype)
    if layout == "coo":
        return sp.coo_array((values, (rng.permutation(major), minor)), (7, 5))
    matrix = sp.csr_array((values, minor, np.searchsorted(major, np.arange(8))), (7, 5))
    return matrix if layout == "csr" else matrix.T


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
@pytest.mark.parametrize(("dtype", "count"), [(np.float32, 40), (np.complex128, 40), (np.float64, 1), (np.float64, 0)])
def test_conversion_and_products_match_scipy(library_device, layout, dtype, count):
    source = make_matrix_with_duplicates(layout, dtype, count)
    native, dense = library_device.to_sparse(source), source.toarray()
    assert is_device_sparse(native) and not any(map(is_device_sparse, (source, dense, library_device.example)))

    csr = pickle.loads(pickle.dumps(convert_to_device_csr("A", native)))

    for matrix, expected in ((csr, dense), (csr.T, dense.T), (abs(csr), abs(dense))):
        assert matrix.copy_to_host().has_canonical_format
        assert_allclose(matrix.copy_to_host().toarray(), expected)
        for shape, factor in (((), 1.0), ((3,), 1.0), ((0,), 1.0), ((), 1j)):
            x = factor * np.random.default_rng(1).standard_normal((expected.shape[1], *shape))
            product = expected @ x
            assert_allclose(library_device.to_host(matrix @ library_device.to_device(x), product.dtype), product)
    stored_values = get_backend(native).get_coordinates(native)[2]
    assert_array_equal(np.sort(library_device.to_host(stored_values, dtype)), np.sort(source.data))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scipy_matrix_is_multiplied_by_the_library(library_device, dtype):
    matrix, x = make_matrix_with_duplicates("csr", np.float64), library_device.to_device(np.arange(5), dtype)
    assert isinstance(get_backend(x).convert_matrix(matrix, x, {}), DeviceCSR)
    assert_allclose(library_device.to_host(DeviceMatrix(matrix)(x), dtype), matrix.toarray() @ np.arange(5))
    assert matrix.nnz == 40


_RNG = np.random.default_rng(0)
MATRIX = sp.random_array((30, 12), density=0.4, rng=_RNG, data_sampler=_RNG.standard_normal)
TARGET = _RNG.standard_normal(30)
OBJECTIVES = {
    "lasso": lambda convert: pk.LeastSquares(convert(MATRIX), TARGET) + pk.L1(),
    "complex": lambda convert: pk.LeastSquares(convert(MATRIX * (1 + 2j)), TARGET) + pk.L1(),
    "logistic": lambda convert: pk.Logistic(convert(MATRIX), np.sign(TARGET)) + pk.L1(0.1),
    "l1-fit": lambda convert: pk.L1().compose(convert(MATRIX), TARGET) + pk.SquaredL2(),
    "affine": lambda convert: pk.Affine(convert(MATRIX.T), TARGET[:12]) + pk.SquaredL2(),
    "quadratic": lambda convert: pk.Quadratic(convert(MATRIX.T @ MATRIX), TARGET[:12]) + pk.L1(0.1),
    "matrix-variable": lambda convert: pk.LeastSquares(convert(MATRIX), np.c_[TARGET, TARGET**2]) + pk.L1(),
}


@pytest.mark.parametrize(("name", "layout"), list(zip(OBJECTIVES, itertools.cycle(["csr", "csc", "coo"]))))
def test_sparse_device_matrix_is_an_operator(library_device, name, layout):
    objective = OBJECTIVES[name](lambda matrix: library_device.to_sparse(matrix.asformat(layout)))
    host_objective = OBJECTIVES[name](sp.coo_array.toarray if name != "quadratic" else sp.csr_array)
    result, reference = pk.minimize(objective, tol=1e-5), pk.minimize(host_objective, tol=1e-8)
    x = library_device.to_host(result.x, reference.x.dtype)
    assert result.success and result.fun == pytest.approx(reference.fun, rel=1e-4)
    assert_allclose(x, reference.x, atol=0.02)


def test_operator_norms_match_numpy(library_device):
    operator, dense = pk.LeastSquares(library_device.to_sparse(MATRIX)).A, MATRIX.toarray()
    assert_allclose(library_device.to_host(operator.column_norms), np.linalg.norm(dense, axis=0))
    assert_allclose(library_device.to_host(operator.row_norms), np.linalg.norm(dense, axis=1))
    assert 1 <= operator.norm / np.linalg.norm(dense, 2) <= 1.02


def test_nan_in_a_sparse_operator_is_rejected(library_device):
    with pytest.raises(ValueError, match="A contains NaN"):
        pk.LeastSquares(library_device.to_sparse(sp.coo_array([[np.nan, 0.0]])))
