"""CSR matrices that bypass SciPy's constructor must behave like those that it builds."""

import pickle

import numpy as np
import scipy.sparse as sp

from proxkit.core.csr import create_csr, stack_rows


def test_created_matrix_has_the_attributes_of_a_constructed_one():
    arrays = np.array([1.0, 2.0, 3.0]), np.array([2, 0, 2], np.int32), np.array([0, 3, 3], np.int32)
    expected, matrix = sp.csr_array(arrays, (2, 4), copy=True), create_csr(*arrays, 4)
    assert vars(matrix).keys() == vars(expected).keys() and not matrix.has_canonical_format
    matrix.check_format()
    assert pickle.loads(pickle.dumps(matrix)).T.toarray().tolist() == [[2, 0], [0, 0], [4, 0], [0, 0]]


def test_stacked_blocks_are_padded():
    blocks = [sp.csr_array([[0, 1]]), sp.csr_array((1, 1)), sp.csr_array([[2.5, 0, 3], [0, 0, 4]])]
    assert stack_rows(blocks, 4).toarray().tolist() == [[0, 1, 0, 0], [0, 0, 0, 0], [2.5, 0, 3, 0], [0, 0, 4, 0]]
