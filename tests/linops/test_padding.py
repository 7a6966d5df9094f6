"""The boundary handling of `Convolution`, for kernels that are narrower and wider than the array."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal

import proxkit as pk


@pytest.mark.parametrize(("mode", "pad_mode"), [("reflect", "symmetric"), ("wrap", "wrap"), ("constant", "constant")])
@pytest.mark.parametrize("seed", range(24))
def test_convolution_matches_numpy_padding(seed, mode, pad_mode):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 9, seed % 3 + 1))
    kernel = rng.standard_normal(rng.choice([1, 2, 3, 4, 11], len(shape)))
    widths, basis = [(size - 1 - size // 2, size // 2) for size in kernel.shape], np.eye(np.prod(shape))
    padded = (np.pad(vector.reshape(shape), widths, pad_mode) for vector in basis)
    matrix = np.array([signal.convolve(array, kernel, "valid").ravel() for array in padded]).T
    operator, x = pk.Convolution(kernel, shape, mode), rng.standard_normal(len(basis))
    assert_allclose(operator.matvec(x), matrix @ x, atol=1e-11)
    assert_allclose(operator.rmatvec(x), matrix.T @ x, atol=1e-11)
    assert operator.norm >= np.linalg.norm(matrix, 2)
