"""The data term of deblurring, in the form that a linear solve in the DCT basis needs."""

import copy
from collections.abc import Callable
from typing import Self

import numpy as np
import scipy.sparse as sp

from proxkit.backends import get_backend
from proxkit.core.arrays import cast_like, flatten_array, get_namespace, reshape_array
from proxkit.core.types import Array, Floats
from proxkit.engines.total_variation.operators import TVOperators
from proxkit.engines.total_variation.problem import TVProblem
from proxkit.linops.builtin import Convolution
from proxkit.linops.explicit import build_convolution_matrix
from proxkit.linops.operators import estimate_max_eigenvalue

_MAX_SPARSE_ENTRIES = 30_000


class Blur:
    """A convolution ``K`` with reflecting boundaries, and the ``target`` of its output.

    The DCT diagonalizes a symmetric blur, so its outputs are stored as DCT coefficients. ``encode_output`` and
    ``decode_output`` convert from and to an image.
    """

    def __init__(self, problem: TVProblem, operators: TVOperators) -> None:
        y, psf = problem.y, problem.psf
        assert psf is not None
        self.is_symmetric = all(n % 2 and np.array_equal(psf, np.flip(psf, axis)) for axis, n in enumerate(psf.shape))
        self.is_nonnegative, self._apply_dct = bool(psf.min() >= 0), operators.apply_dct
        self.response, self.target = _compute_response(psf, y, self.is_symmetric), self.encode_output(y)
        if not self.is_symmetric:
            self._kernel = psf[None]
            self._matvec, self._rmatvec = _make_products(self._kernel, y)

    def cast_like(self, u: Array) -> Self:
        """Return a copy in the precision of ``u``."""
        converted = copy.copy(self)
        converted.response, converted.target = cast_like(self.response, u), cast_like(self.target, u)
        if not self.is_symmetric and u.dtype == get_namespace(u).float32:
            converted._matvec, converted._rmatvec = _make_products(self._kernel.astype(np.float32), u)
        return converted

    def encode_output(self, image: Array) -> Array:
        return self._apply_dct(image) if self.is_symmetric else image

    def decode_output(self, output: Array) -> Array:
        return self._apply_dct(output, inverse=True) if self.is_symmetric else output

    def apply_forward(self, u: Array, u_dct: Array = None) -> Array:
        if self.is_symmetric:
            return self.response * (self._apply_dct(u) if u_dct is None else u_dct)
        return cast_like(reshape_array(self._matvec(flatten_array(u)), u.shape), u)

    def apply_adjoint(self, image: Array) -> Array:
        if self.is_symmetric:
            return self.decode_output(self.apply_forward(image))
        return cast_like(reshape_array(self._rmatvec(flatten_array(image)), image.shape), image)

    def transform_adjoint(self, output: Array, addend: Array) -> Array:
        """Return the DCT of ``K' output + addend``."""
        if self.is_symmetric:
            return self._apply_dct(addend) + self.response * output
        return self._apply_dct(self.apply_adjoint(output) + addend, overwrite=True)

    def compute_majorant(self, regularizer: Array) -> Array:
        """Return a diagonal in the DCT basis that is at least ``K' K``. The diagonal ``regularizer`` keeps it tight."""
        gains = self.response**2
        if self.is_symmetric:
            return gains
        scaling = (gains + regularizer) ** -0.5

        def apply_operator(v: Array) -> Array:
            blurred = self.apply_forward(self._apply_dct(scaling * v, inverse=True))
            return v + scaling * (self.transform_adjoint(blurred, 0.0) - gains * scaling * v)

        factor = max(estimate_max_eigenvalue(apply_operator, self.target), 1.0)
        return factor * gains + (factor - 1) * regularizer


def _make_products(kernel: Array, image: Array) -> tuple[Callable[[Array], Array], Callable[[Array], Array]]:
    """The blur and its adjoint on flat arrays. On a small image, a sparse product costs less than padding it."""
    shape, max_entries = tuple(image.shape), _MAX_SPARSE_ENTRIES * get_backend(image).is_host
    if (matrix := build_convolution_matrix(kernel, shape, "reflect", max_entries)) is None:
        convolution = Convolution(kernel, shape)
        return convolution.matvec, convolution.rmatvec
    matrix = sp.csr_array(matrix, dtype=kernel.dtype)
    return matrix.__matmul__, matrix.T.tocsr().__matmul__


def _compute_response(psf: Floats, example: Array, is_symmetric: bool) -> Array:
    """Return the blur's eigenvalue per DCT basis function, or if asymmetric its largest gain over frequency signs."""
    xp, gain = get_namespace(example), cast_like(psf if is_symmetric else psf + 0j, example)
    for size, psf_size in zip(example.shape[1:], psf.shape, strict=True):
        angles = np.multiply.outer(np.arange(psf_size) - psf_size // 2, np.pi * np.arange(size) / size)
        basis = np.cos(angles) if is_symmetric else np.exp(1j * np.stack([angles, -angles], axis=1))
        gain = xp.tensordot(gain, cast_like(basis, example), axes=((0,), (0,)))
    return (gain if is_symmetric else xp.max(abs(gain), axis=tuple(range(0, gain.ndim, 2))))[None, ...]
