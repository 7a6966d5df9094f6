"""The built-in operators, compared with NumPy and SciPy."""

import pickle

import numpy as np
import pylops
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy import ndimage
from scipy.sparse.linalg import aslinearoperator

import proxkit as pk
from proxkit.linops.operators import convert_to_operator, make_columnwise_operator, make_identity

rng = np.random.default_rng(0)
IMAGE, MATRIX = rng.standard_normal((5, 4)), rng.standard_normal((3, 20))
KERNELS = [rng.standard_normal(shape) for shape in ((3, 3), (2, 4), (1, 7))] + [np.array([[1, 2j]])]

CASES = [
    (pk.Difference((5, 4)), lambda x: np.diff(x)),
    (pk.Difference((5, 4), order=3, axis=0), lambda x: np.diff(x, 3, axis=0)),
    (pk.Gradient((5, 4)), lambda x: np.array([np.diff(x, axis=0, append=x[-1:]), np.diff(x, append=x[:, -1:])])),
    (pk.Gradient((5, 4), axes=-1), lambda x: np.diff(x, append=x[:, -1:])[None]),
    (pk.Mask(IMAGE > 0), lambda x: x[IMAGE > 0]),
    (
        pk.Stack([MATRIX, sp.eye_array(20), pk.Difference((5, 4)), 2 * pylops.Identity(20)]),
        lambda x: np.r_[MATRIX @ x.ravel(), x.ravel(), np.diff(x).ravel(), 2 * x.ravel()],
    ),
    *(
        (
            pk.Convolution(kernel, (5, 4), mode),
            lambda x, kernel=kernel, mode=mode: ndimage.convolve(x, kernel, mode=mode),
        )
        for kernel in KERNELS
        for mode in ("reflect", "wrap", "constant")
    ),
]

D, MASK, BLUR = pk.Difference((5, 4)), pk.Mask(IMAGE > 0), pk.Convolution(KERNELS[0], (5, 4))
DENSE, SPARSE = rng.standard_normal((15, 20)), sp.random_array((20, 20), density=0.2, rng=rng, format="csc")


def apply_blur(x):
    return ndimage.convolve(x, KERNELS[0])


def apply_tgv_blocks(x):
    signal, slope = np.split(x.ravel(), [11])
    return np.r_[np.diff(signal, 2) - slope, np.diff(slope)]


ALGEBRA_CASES = [
    (D @ BLUR, lambda x: np.diff(apply_blur(x))),
    (MATRIX @ BLUR, lambda x: MATRIX @ apply_blur(x).ravel()),
    (SPARSE @ BLUR, lambda x: SPARSE @ apply_blur(x).ravel()),
    (D @ SPARSE, lambda x: np.diff((SPARSE @ x.ravel()).reshape(5, 4))),
    (pk.Difference(15) @ DENSE, lambda x: np.diff(DENSE @ x.ravel())),
    (np.float64(2) * D, lambda x: 2 * np.diff(x)),
    (-MASK / 4, lambda x: -x[IMAGE > 0] / 4),
    ((1j * BLUR).H.H, lambda x: 1j * apply_blur(x)),
    (DENSE - D, lambda x: (DENSE @ x.ravel()).reshape(5, 3) - np.diff(x)),
    (SPARSE + BLUR - sp.eye_array(20), lambda x: (SPARSE @ x.ravel()).reshape(5, 4) + apply_blur(x) - x),
    (MASK.H @ MASK, lambda x: np.where(IMAGE > 0, x, 0)),
    (pk.Block([[pk.Difference(11, 2), -sp.eye_array(9)], [None, pk.Difference(9)]]), apply_tgv_blocks),
    (pk.Block([[None, DENSE[:, 1:]], [sp.eye_array(1), None]]), lambda x: np.r_[DENSE[:, 1:] @ x.flat[1:], x[0, 0]]),
    (pk.Stack([MATRIX, D]), lambda x: np.r_[MATRIX @ x.ravel(), np.diff(x).ravel()]),
    (make_columnwise_operator(pk.Difference(5), 4), lambda x: np.diff(x, axis=0)),
    (make_identity((5, 4)), lambda x: x),
]
CASES += ALGEBRA_CASES


@pytest.mark.parametrize(("A", "reference"), CASES)
def test_products_adjoint_and_norm_bound(A, reference):
    assert_allclose(A @ IMAGE, reference(IMAGE), atol=1e-12)
    matrix = np.array([reference(basis_vector.reshape(5, 4)).ravel() for basis_vector in np.eye(20)]).T
    y = rng.standard_normal((len(matrix), 2)) @ [1, 1j]
    assert_allclose(aslinearoperator(A).H @ y, matrix.conj().T @ y, atol=1e-12)
    assert np.linalg.norm(matrix, 2) <= A.norm <= 3 * np.linalg.norm(matrix, 2)
    assert pk.adjoint_error(A) < 1e-13
    assert_allclose(np.ravel(y @ A), y @ matrix, atol=1e-12)
    assert_allclose(sp.csr_array(A.explicit_matrix).toarray(), matrix, atol=1e-12)
    assert_allclose(sp.csr_array(A.H.explicit_matrix).toarray(), matrix.conj().T, atol=1e-12)


@pytest.mark.parametrize("A", [case[0] for case in ALGEBRA_CASES])
def test_algebra_keeps_a_matrix_and_can_be_pickled(A):
    assert type(A.convert_to_matrix()) in (np.ndarray, sp.csr_array)
    assert_allclose(pickle.loads(pickle.dumps(A)) @ IMAGE, A @ IMAGE)


def test_sparse_blocks_stay_sparse():
    D, identity = pk.Difference(100_000), sp.eye_array(99_999)
    assert pk.Block([[D, -identity], [np.ones((1, 100_000)), None]]).convert_to_matrix().nnz == 399_997


def test_no_matrix_is_built_by_probing_or_beyond_the_limit():
    assert pk.Stack([D, BLUR @ pylops.Identity(20)]).convert_to_matrix() is None
    assert pk.Convolution(np.ones((31, 31)), (256, 256)).convert_to_matrix() is None
    row = convert_to_operator("A", sp.csr_array(np.ones((1, 100_000))))
    assert (row.H @ row).convert_to_matrix() is None


def test_adjoint_error_detects_a_missing_conjugate():
    matrix = MATRIX + 1j * MATRIX[::-1]
    assert pk.adjoint_error(pylops.FunctionOperator(matrix.dot, matrix.T.dot, 3, 20, dtype=complex)) > 0.1


@pytest.mark.parametrize(
    ("call", "parameter_name"),
    [
        (lambda: pk.Difference(0), "shape"),
        (lambda: pk.Difference(3, order=3), "order"),
        (lambda: pk.Gradient((3, 3), axes=(0, 0)), "axes"),
        (lambda: pk.Convolution([1, 2], (3, 3)), "kernel"),
        (lambda: pk.Convolution([1, 2], 3, "mirror"), "mode"),
        (lambda: pk.Mask([0, 1]), "keep"),
        (lambda: pk.Stack([MATRIX, MATRIX.T]), "operators"),
        (lambda: pk.Difference(3) @ [1, 2], "x"),
        (lambda: D @ D, "B"),
        (lambda: D + BLUR, "shape"),
        (lambda: D * BLUR, "factor"),
        (lambda: np.nan * D, "factor"),
        (lambda: pk.Block([D, D]), "blocks"),
        (lambda: pk.Block([[D, BLUR]]), "row 0"),
        (lambda: pk.Block([[D, None]]), "column 1"),
    ],
)
def test_error_names_the_invalid_parameter(call, parameter_name):
    with pytest.raises(ValueError, match=rf"\b{parameter_name}\b"):
        call()
