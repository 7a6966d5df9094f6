"""The built-in linear operators. Each has ``matvec``, ``rmatvec``, ``shape``, ``dims``, ``dimsd`` and ``norm``."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp

from proxkit.backends import get_backend
from proxkit.core import validation
from proxkit.core.arrays import (
    broadcast_like,
    compute_inner,
    flatten_array,
    freeze_array,
    get_namespace,
    is_complex,
    make_zeros,
    move_to_host,
    norm,
    sample_normal_like,
)
from proxkit.core.device_memory import translate_memory_errors
from proxkit.core.types import Array
from proxkit.linops import explicit
from proxkit.linops.operators import Operator, convert_to_operator
from proxkit.linops.padding import Padding


def _make_axis_index(axis: int, part: slice) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, part, ...)


class Difference(Operator):
    """Finite differences along one axis, ``numpy.diff(x, order, axis)``.

    Parameters
    ----------
    shape : int or tuple of int
        The length or shape of the input ``x``.
    order : int, default=1
        The number of times that differences are taken. It must be less than the length of the axis.
    axis : int, default=-1
        The axis along which differences are taken.

    Attributes
    ----------
    shape : tuple of int
        The shape of the matrix: (output size, input size).
    dims : tuple of int
        The shape of the input.
    dimsd : tuple of int
        The shape of the output, which is ``order`` shorter along ``axis``.
    norm : float
        An upper bound on the spectral norm.

    Examples
    --------
    >>> from proxkit import Difference
    >>> Difference(4) @ [1.0, 4.0, 9.0, 16.0]
    array([3., 5., 7.])
    >>> Difference(4, order=2).shape
    (2, 4)
    """

    def __init__(self, shape: int | Sequence[int], order: int = 1, axis: int = -1) -> None:
        dims, order = validation.validate_shape("shape", shape), validation.validate_integer("order", order)
        (axis,) = validation.validate_axes("axis", axis, len(dims))
        if dims[axis] <= order:
            raise ValueError(f"order must be below the length of the axis ({dims[axis]}), got {order}")
        dimsd = (*dims[:axis], dims[axis] - order, *dims[axis + 1 :])
        forward = functools.partial(self._apply_difference, dims, False, order, axis)
        adjoint = functools.partial(self._apply_difference, dimsd, True, order, axis)
        builder = functools.partial(explicit.build_difference_matrix, dims, order, axis)
        super().__init__(forward, adjoint, dims, dimsd, norm_bound=2.0**order, matrix_builder=builder, is_sparse=True)

    @staticmethod
    def _apply_difference(dims: tuple[int, ...], is_adjoint: bool, order: int, axis: int, x: Array) -> Array:
        xp = get_namespace(x)
        x = xp.reshape(x, dims)
        for _ in range(order):
            if is_adjoint:
                zeros = xp.zeros_like(x[_make_axis_index(axis, slice(1))])
                x = -xp.concat([zeros, x, zeros], axis=axis)
            x = x[_make_axis_index(axis, slice(1, None))] - x[_make_axis_index(axis, slice(-1))]
        return flatten_array(x)


class Gradient(Operator):
    """The discrete gradient: forward differences along several axes, stacked on a new first axis.

    The last difference along each axis is zero (a Neumann boundary condition).

    Parameters
    ----------
    shape : int or tuple of int
        The length or shape of the input ``x``.
    axes : int, tuple of int or None, default=None
        The axes along which differences are taken. None means all axes.

    Attributes
    ----------
    shape : tuple of int
        The shape of the matrix: (output size, input size).
    dims : tuple of int
        The shape of the input.
    dimsd : tuple of int
        The shape of the output, ``(len(axes), *dims)``.
    norm : float
        An upper bound on the spectral norm.

    Examples
    --------
    >>> from proxkit import Gradient
    >>> vertical, horizontal = Gradient((2, 2)) @ [[1.0, 2.0], [4.0, 8.0]]
    >>> vertical
    array([[3., 6.],
           [0., 0.]])
    >>> horizontal
    array([[1., 0.],
           [4., 0.]])
    """

    def __init__(self, shape: int | Sequence[int], axes: int | Sequence[int] | None = None) -> None:
        dims = validation.validate_shape("shape", shape)
        axes = validation.validate_axes("axes", axes, len(dims))
        forward, adjoint = (functools.partial(apply, dims, axes) for apply in (self._matvec, self._rmatvec))
        builder, bound = functools.partial(explicit.build_gradient_matrix, dims, axes), 2 * len(axes) ** 0.5
        dimsd = (len(axes), *dims)
        super().__init__(forward, adjoint, dims, dimsd, norm_bound=bound, matrix_builder=builder, is_sparse=True)

    @staticmethod
    def _matvec(dims: tuple[int, ...], axes: tuple[int, ...], x: Array) -> Array:
        xp = get_namespace(x)
        x = xp.reshape(x, dims)
        out = xp.zeros((len(axes), *dims), dtype=x.dtype, device=x.device)
        for k, axis in enumerate(axes):
            head = _make_axis_index(axis, slice(-1))
            out[(k, *head)] = x[_make_axis_index(axis, slice(1, None))] - x[head]
        return flatten_array(out)

    @staticmethod
    def _rmatvec(dims: tuple[int, ...], axes: tuple[int, ...], y: Array) -> Array:
        xp = get_namespace(y)
        y, out = xp.reshape(y, (len(axes), *dims)), xp.zeros(dims, dtype=y.dtype, device=y.device)
        for k, axis in enumerate(axes):
            head = _make_axis_index(axis, slice(-1))
            out[head] -= y[(k, *head)]
            out[_make_axis_index(axis, slice(1, None))] += y[(k, *head)]
        return flatten_array(out)


class Convolution(Operator):
    """Convolution with a fixed kernel, ``scipy.ndimage.convolve(x, kernel, mode=mode)``.

    Parameters
    ----------
    kernel : array-like
        The real or complex kernel, with as many axes as ``x``.
    shape : int or tuple of int
        The length or shape of the input ``x``.
    mode : {"reflect", "wrap", "constant"}, default="reflect"
        How ``x`` is extended beyond its boundary: symmetrically, periodically, or with zeros.

    Attributes
    ----------
    kernel : ndarray
        A read-only copy of the kernel.
    mode : str
        The boundary mode.
    shape : tuple of int
        The shape of the matrix: (output size, input size).
    dims : tuple of int
        The shape of the input.
    dimsd : tuple of int
        The shape of the output, which equals ``dims``.
    norm : float
        An upper bound on the spectral norm.

    Examples
    --------
    >>> from proxkit import Convolution
    >>> Convolution([0.25, 0.5, 0.25], 4, mode="wrap") @ [4.0, 0.0, 0.0, 0.0]
    array([2., 1., 0., 1.])
    """

    kernel: Array
    mode: str

    def __init__(self, kernel: Array, shape: int | Sequence[int], mode: str = "reflect") -> None:
        dims = validation.validate_shape("shape", shape)
        kernel = freeze_array(np.array(move_to_host(validation.validate_array("kernel", kernel))))
        if kernel.ndim != len(dims) or not kernel.size:
            raise ValueError(f"kernel must have {len(dims)} axes like shape, and not be empty; got {kernel.shape}")
        validation.validate_choice("mode", mode, ("reflect", "wrap", "constant"))
        widths = [(size - 1 - size // 2, size // 2) for size in kernel.shape]
        padding, flipped = Padding(dims, widths, mode), freeze_array(np.flip(kernel).conj().copy())
        # Schur's bound: the square root of the largest absolute row sum times the largest absolute column sum.
        # The column sums vary only near the boundary, so a small array has all their values.
        small_dims = tuple(min(length, 2 * size) for length, size in zip(dims, kernel.shape, strict=True))
        column_sums = self._rmatvec(Padding(small_dims, widths, mode), abs(flipped), small_dims, np.ones(small_dims))
        bound = float(abs(kernel).sum() * column_sums.max()) ** 0.5 * (1 + 1e-12)
        forward = functools.partial(self._matvec, padding, kernel)
        adjoint = functools.partial(self._rmatvec, padding, flipped, dims)
        super().__init__(forward, adjoint, dims, dims, is_complex(kernel), norm_bound=bound)
        vars(self).update(kernel=kernel, mode=mode)
        vars(self)["matrix_builder"] = functools.partial(explicit.build_convolution_matrix, kernel, dims, mode)

    @staticmethod
    def _matvec(padding: Padding, kernel: Array, x: Array) -> Array:
        return flatten_array(get_backend(x).convolve_valid(padding.pad_array(x), kernel))

    @staticmethod
    def _rmatvec(padding: Padding, flipped: Array, dims: tuple[int, ...], y: Array) -> Array:
        zero_padded = make_zeros(tuple(n + 2 * size - 2 for size, n in zip(flipped.shape, dims, strict=True)), y)
        interior = tuple(slice(size - 1, size - 1 + n) for size, n in zip(flipped.shape, dims, strict=True))
        zero_padded[interior] = get_namespace(y).reshape(y, dims)
        return flatten_array(padding.fold_borders(get_backend(y).convolve_valid(zero_padded, flipped)))


class Mask(Operator):
    """Selection of entries by a boolean mask, ``x[keep]``.

    Parameters
    ----------
    keep : array-like of bool
        True for the selected entries, of which there must be at least one. It has the shape of the input ``x``.

    Attributes
    ----------
    keep : ndarray of bool
        A copy of the mask.
    shape : tuple of int
        The shape of the matrix: (output size, input size).
    dims : tuple of int
        The shape of the input.
    dimsd : tuple of int
        The shape of the output, a vector with one entry per True.
    norm : float
        An upper bound on the spectral norm.

    Examples
    --------
    >>> from proxkit import Mask
    >>> Mask([True, False, True]) @ [1.0, 2.0, 3.0]
    array([1., 3.])
    """

    keep: Array

    def __init__(self, keep: Array) -> None:
        keep = np.asarray(move_to_host(keep))
        if keep.dtype != bool or not keep.any():
            raise ValueError("keep must be a boolean array with at least one True")
        selection = make_selection_operator(np.flatnonzero(keep), keep.size)
        vars(self).update(vars(selection), dims=keep.shape, keep=keep.copy())


def make_selection_operator(indices: Array, size: int) -> Operator:
    """Return the operator ``x -> x.flat[indices]``, whose output has the shape of ``indices``. Indices may repeat."""
    shape, indices = indices.shape, indices.ravel()
    matrix = sp.csr_array((np.ones(len(indices)), indices, np.arange(len(indices) + 1)), (len(indices), size))
    operator = convert_to_operator("indices", matrix)
    vars(operator).update(dimsd=shape, norm_bound=float(np.bincount(indices).max()) ** 0.5)
    return operator


@translate_memory_errors
def adjoint_error(A: Any, real: bool = False) -> float:
    """Test an operator's adjoint by comparing ``<A x, y>`` with ``<x, A' y>`` (the dot-product test).

    The vectors ``x`` and ``y`` are random with fixed seeds, so the result is reproducible.

    Parameters
    ----------
    A : array-like, sparse matrix or operator
        The linear map. An operator needs ``shape``, ``matvec`` and ``rmatvec``.
    real : bool, default=False
        Whether to keep ``x`` real even if ``A`` is complex.

    Returns
    -------
    error : float
        The relative difference of the two inner products: about 1e-16 if ``rmatvec`` is the adjoint of ``matvec``.

    Examples
    --------
    >>> from proxkit import Difference, adjoint_error
    >>> adjoint_error(Difference(10)) < 1e-12
    True
    """
    operator = convert_to_operator("A", A)

    def sample_vector(size: int, seed: int, has_complex: bool) -> Array:
        zeros = operator.make_zeros((size,))
        vector = sample_normal_like(zeros, seed)
        return vector + 1j * sample_normal_like(zeros, seed + 1) if has_complex else vector

    x = sample_vector(operator.shape[1], 0, operator.is_complex and not real)
    y = sample_vector(operator.shape[0], 2, operator.is_complex)
    image, adjoint_product = flatten_array(operator.matvec(x)), operator.apply_adjoint(y, x)
    size = max(norm(image), norm(adjoint_product))  # The typical size of these inner products for random vectors.
    return abs(compute_inner(broadcast_like(image, y), y) - compute_inner(x, adjoint_product)) / size if size else 0.0
