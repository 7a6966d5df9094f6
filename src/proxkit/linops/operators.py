"""One interface for linear maps: dense and sparse matrices, and operators of proxkit, SciPy or PyLops."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import scipy.sparse as sp

from proxkit.backends import get_backend
from proxkit.backends.device_csr import DeviceCSR
from proxkit.backends.device_matrix import DeviceMatrix, convert_to_device_csr, get_stored_entries, is_device_sparse
from proxkit.core import validation
from proxkit.core.arrays import (
    cast_like,
    cast_to_double,
    compute_device_inner,
    divide_or_zero,
    flatten_array,
    get_epsilon,
    get_namespace,
    get_real_part,
    is_complex,
    move_to_host,
    norm,
    reshape_array,
    sample_normal_like,
    select_branch,
)
from proxkit.core.csr import create_csr, select_index_dtype
from proxkit.core.device_memory import MemoryErrorTranslator, translate_memory_errors
from proxkit.core.tolerances import EPS
from proxkit.core.types import Array
from proxkit.linalg.conjugate_gradient import LinearMap
from proxkit.linops import explicit
from proxkit.linops.banded import recover_banded_matrix

_PROBE_COUNT = 32
_LANCZOS_CHECK_INTERVAL = 10
_MIN_BAND_RECOVERY_COLUMNS = 2000


@dataclass(frozen=True, eq=False, repr=False)
class Operator(MemoryErrorTranslator):
    """``matvec`` and ``rmatvec`` act on flat vectors. ``dims`` and ``dimsd`` are the input and output shapes."""

    matvec: LinearMap
    rmatvec: LinearMap
    dims: tuple[int, ...]
    dimsd: tuple[int, ...]
    is_complex: bool = False
    matrix: Any = None  # The dense, SciPy or `DeviceCSR` matrix, if there is one.
    norm_bound: float | None = None  # An upper bound on the spectral norm, if one is known.
    column_operator: Operator | None = None  # Set if this operator applies another one to each column of a matrix.
    epsilon: float = EPS  # The relative precision of its products.
    matrix_builder: explicit.MatrixBuilder | None = None  # Set if the structure gives the entries.
    is_sparse: bool = False  # Whether `explicit_matrix` is sparse, and therefore affordable at any size.

    __array_ufunc__: ClassVar[None] = None  # Makes NumPy call the reflected arithmetic methods.

    @property
    def shape(self) -> tuple[int, int]:
        return math.prod(self.dimsd), math.prod(self.dims)

    @property
    def is_identity(self) -> bool:
        return self.matvec is apply_identity

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(complex if self.is_complex else float)

    def __matmul__(self, x: Any) -> Any:
        """Apply the operator to an array with one entry per column, or else multiply by a matrix or an operator."""
        if not (hasattr(x, "matvec") or sp.issparse(x) or is_device_sparse(x)):
            x = validation.validate_array("x", x)
            if math.prod(x.shape) == self.shape[1]:
                return self.apply_forward(x)
            if x.ndim != 2 or x.shape[0] != self.shape[1]:
                raise ValueError(f"x must have {self.shape[1]} entries or rows, got shape {tuple(x.shape)}")
        return _load_algebra().multiply_operators(self, convert_to_operator("B", x))

    def __rmatmul__(self, other: Any) -> Any:
        if not hasattr(other, "matvec") and np.ndim(other) == 1:
            y = validation.validate_array("y", other)
            return get_namespace(y).conj(self.H @ get_namespace(y).conj(y)) if self.is_complex else self.H @ y
        return _load_algebra().multiply_operators(convert_to_operator("A", other), self)

    def __mul__(self, factor: Any) -> Operator:
        return _load_algebra().combine_operators((factor, self))

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Operator:
        return self * (1 / divisor)

    def __neg__(self) -> Operator:
        return self * -1.0

    def __add__(self, other: Any) -> Operator:
        if isinstance(other, int) and other == 0:  # The initial value of the built-in `sum`.
            return self
        return _load_algebra().combine_operators((1.0, self), (1.0, other))

    __radd__ = __add__

    def __sub__(self, other: Any) -> Operator:
        return _load_algebra().combine_operators((1.0, self), (-1.0, other))

    def __rsub__(self, other: Any) -> Operator:
        return _load_algebra().combine_operators((-1.0, self), (1.0, other))

    def make_adjoint(self) -> Operator:
        """Return the adjoint operator."""
        matrix = None if self.matrix is None or self.is_complex else self.matrix.T
        builder = functools.partial(explicit.build_adjoint_matrix, self.convert_to_matrix)
        return Operator(
            self.rmatvec, self.matvec, self.dimsd, self.dims, self.is_complex, matrix, self.norm_bound, None,
            self.epsilon, builder, self.is_sparse,
        )  # fmt: skip

    H = property(make_adjoint)

    def compose_with(self, first: Operator) -> Operator:
        """Return the operator that applies ``first`` and then ``self``."""
        return _load_algebra().chain_operators(self, first, self.norm * first.norm)

    def reshape_output(self, dimsd: tuple[int, ...]) -> Operator:
        """Return the same map with another shape of the output, which no structure test mistakes for this class."""
        return Operator(
            self.matvec, self.rmatvec, self.dims, dimsd, self.is_complex, self.matrix, self.norm_bound, None,
            self.epsilon, self.convert_to_matrix, self.is_sparse,
        )  # fmt: skip

    def convert_to_matrix(self, max_entries: float = explicit.MAX_EXPLICIT_ENTRIES) -> explicit.Matrix | None:
        """Return the ndarray or csr_array that acts on the flattened variable. It is shared, and must not be modified.

        The result is None for a user's matrix-free operator, for a matrix on a device, and if building it would store
        more than ``max_entries`` entries. A stored or already built matrix is returned whatever its size.
        """
        if (matrix := vars(self).get("_converted_matrix")) is None:
            if isinstance(self.matrix, (np.ndarray, sp.csr_array)):
                return self.matrix
            if sp.issparse(self.matrix):
                matrix = sp.csr_array(self.matrix)
            elif self.matrix_builder is not None:
                matrix = self.matrix_builder(max_entries)
            vars(self)["_converted_matrix"] = matrix
        return matrix

    def __repr__(self) -> str:
        return f"<{self.shape[0]} x {self.shape[1]} {'operator' if self.matrix is None else 'matrix'}>"

    def apply_forward(self, x: Array) -> Array:
        return reshape_array(self.matvec(flatten_array(x)), self.dimsd)

    def apply_adjoint(self, y: Array, x: Array) -> Array:
        """Apply the adjoint to ``y``. The result has the shape of ``x``, and is real if ``x`` is."""
        product = reshape_array(self.rmatvec(flatten_array(y)), x.shape)
        return product if is_complex(x) else get_real_part(product)

    @functools.cached_property
    def has_real_domain(self) -> bool:
        """Whether the operator is complex but accepts only real input, like a real FFT. Its adjoint is then real."""
        if not self.is_complex or (self.column_operator or self).matrix is not None:
            return False
        return not is_complex(self.rmatvec(np.full(self.shape[0], 1 + 1j)))

    @functools.cached_property
    def is_complex_linear(self) -> bool:
        """False for a map that conjugates or takes real parts, which no complex matrix represents."""
        probe = sample_normal_like(np.zeros(self.shape[1]), 0) + 0j
        image = self.matvec(probe)
        return norm(self.matvec(1j * probe) - 1j * image) <= self.epsilon**0.5 * norm(image)

    @functools.cached_property
    def explicit_matrix(self) -> Any:
        """The matrix at any cost: from the structure if possible, and otherwise column by column."""
        if (matrix := self.convert_to_matrix(math.inf)) is not None:
            return matrix
        return np.array([np.ravel(self.matvec(basis_vector)) for basis_vector in np.eye(self.shape[1])]).T

    @functools.cached_property
    def recovered_matrix(self) -> Any:
        """The stored matrix, or the recovered matrix of a large real banded operator; otherwise None."""
        if self.matrix is not None or self.is_complex or self.shape[1] < _MIN_BAND_RECOVERY_COLUMNS:
            return self.matrix
        return recover_banded_matrix(self.matvec, self.rmatvec, self.shape)

    def make_zeros(self, shape: tuple[int, ...]) -> Array:
        """Return real zeros on the operator's device."""
        zeros = np.zeros(shape)
        matrix = (self.column_operator or self).matrix
        return zeros if matrix is None or sp.issparse(matrix) else cast_like(zeros, get_stored_entries(matrix))

    @functools.cached_property
    def column_norms(self) -> Array:
        """Exact for a matrix or a few columns; otherwise a randomized estimate, accurate to about 25%."""
        if sp.issparse(self.matrix):
            return np.sqrt(np.ravel(square_entries(self.matrix).sum(axis=0)))
        if isinstance(self.matrix, DeviceCSR):
            squares = (transposed := self.matrix.T).replace_data(abs(transposed.data) ** 2)
            return (squares @ (self.make_zeros(self.shape[:1]) + 1)) ** 0.5
        if self.matrix is not None:
            return get_namespace(self.matrix).linalg.vector_norm(self.matrix, axis=0)
        if self.column_operator is not None:
            return np.repeat(move_to_host(self.column_operator.column_norms), self.dims[1])
        rows, columns = self.shape
        if columns <= 4 * _PROBE_COUNT:
            return np.array([norm(self.matvec(basis_vector)) for basis_vector in np.eye(columns)])
        probes = (sample_normal_like(np.zeros(rows), seed) for seed in range(_PROBE_COUNT))
        return np.sqrt(sum(abs(self.rmatvec(probe)) ** 2 for probe in probes) / _PROBE_COUNT)

    @functools.cached_property
    def row_norms(self) -> Array:
        return self.make_adjoint().column_norms

    @functools.cached_property
    def norm(self) -> float:
        """An upper estimate of the spectral norm: `norm_bound` if known, otherwise by the Lanczos iteration."""
        if self.norm_bound is not None:
            return self.norm_bound
        start = self.make_zeros(self.shape[1:])
        return estimate_max_eigenvalue(lambda v: self.rmatvec(self.matvec(v)), start) ** 0.5


def _load_algebra() -> Any:
    from proxkit.linops import algebra

    return algebra


def square_entries(matrix: Any) -> Any:
    """Return the squared modulus of each entry of a NumPy or SciPy matrix."""
    return abs(matrix) ** 2 if isinstance(matrix, np.ndarray) else abs(matrix).power(2)


def estimate_max_eigenvalue(product: LinearMap, example: Array) -> float:
    """Run the Lanczos iteration on a positive semidefinite map. It converges from below, so 2% is added."""
    v = sample_normal_like(example, 0)
    v = v + 1j * sample_normal_like(example, 1) if is_complex(example) else v  # A map may keep a real vector real.
    v, previous, beta = v / compute_device_inner(v, v) ** 0.5, 0.0, 0.0
    coefficients: list[Array] = []
    estimate, xp, epsilon = 0.0, get_namespace(example), get_epsilon(example)
    for k in range(1, 101):
        image = product(v) - beta * previous
        alpha = compute_device_inner(image, v)
        image, scale = image - alpha * v, abs(alpha) + beta
        beta = compute_device_inner(image, image) ** 0.5
        beta = select_branch(beta <= epsilon**0.5 * scale, 0.0, beta)  # An invariant subspace ends the recurrence.
        previous, v = v, divide_or_zero(image, beta)
        coefficients += [alpha, beta]
        if k % _LANCZOS_CHECK_INTERVAL == 0:
            values = np.array(coefficients) if get_backend(example).is_host else move_to_host(xp.stack(coefficients))
            if not np.isfinite(values).all():
                return math.nan
            last_estimate = estimate
            estimate = float(np.linalg.eigvalsh(np.diag(values[::2]) + np.diag(values[1:-1:2], -1))[-1])
            if values[-1] == 0 or k * (estimate - last_estimate) <= 1e-2 * _LANCZOS_CHECK_INTERVAL * estimate:
                break
    return 1.02 * max(estimate, 0.0)


@translate_memory_errors
def convert_to_operator(name: str, A: Any, example: Array = None) -> Operator:
    """Wrap an array, a sparse matrix, or an object with ``matvec`` and ``rmatvec``. A float64 matrix is not copied.

    An object with ``matvec`` is assumed to work on the device of ``example``, and is probed there.
    """
    if isinstance(A, Operator):
        return A
    if hasattr(A, "matvec") and hasattr(A, "rmatvec"):
        return _wrap_external_operator(name, A, example)
    is_sparse = sp.issparse(A) or is_device_sparse(A)
    matrix = _validate_sparse_matrix(name, A) if is_sparse else _validate_dense_matrix(name, A)
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(f"{name} must be a matrix with at least one row and column, got shape {matrix.shape}")
    (rows, columns), has_complex = matrix.shape, is_complex(get_stored_entries(matrix))
    adjoint = functools.partial(_apply_matrix_adjoint, DeviceMatrix(matrix.T), has_complex)
    return Operator(DeviceMatrix(matrix), adjoint, (columns,), (rows,), has_complex, matrix)


def _wrap_external_operator(name: str, A: Any, example: Array) -> Operator:
    if len(getattr(A, "shape", ())) != 2:
        raise ValueError(f"{name} needs a shape of (rows, columns) beside matvec and rmatvec")
    dims, dimsd = getattr(A, "dims", A.shape[1:]), getattr(A, "dimsd", A.shape[:1])
    dtype = np.dtype(getattr(A, "dtype", None))
    has_complex, device_example = dtype.kind == "c", None if get_backend(example).is_host else cast_to_double(example)
    products = (functools.partial(_apply_external_operator, name, f, device_example) for f in (A.matvec, A.rmatvec))
    matvec, rmatvec = (functools.partial(_apply_in_double, product, has_complex) for product in products)
    is_single_precision = dtype in (np.float32, np.complex64) and not _is_linear_in_double(matvec, A.shape[1])
    epsilon = float(np.finfo(dtype).eps) if is_single_precision else EPS
    return Operator(matvec, rmatvec, tuple(map(int, dims)), tuple(map(int, dimsd)), has_complex, epsilon=epsilon)


def _validate_sparse_matrix(name: str, A: Array) -> Array:
    """Return ``A`` as a canonical CSR or CSC matrix in double precision, on its own device."""
    if is_device_sparse(A):
        csr = convert_to_device_csr(name, A)
        return csr.replace_data(cast_to_double(validation.validate_array(name, csr.data)))
    matrix = A.copy() if A.dtype.char not in "dD" and A.format == "coo" else A
    if matrix is not A:  # Convert first, so that summing duplicates cannot overflow a small type.
        matrix.data = matrix.data.astype(np.result_type(A.dtype, np.float64))
    matrix = matrix if matrix.format in ("csr", "csc") else matrix.tocsr()
    if matrix.dtype.char not in "dD" or not matrix.has_canonical_format:
        matrix = matrix.astype(np.result_type(A.dtype, np.float64), copy=True)
        matrix.sum_duplicates()
    validation.validate_array(name, matrix.data)
    return matrix


def _validate_dense_matrix(name: str, A: Array) -> Array:
    """Return ``A`` in double precision, and contiguous if it is a NumPy array."""
    matrix = validation.validate_array(name, A)
    if not isinstance(matrix, np.ndarray):
        return cast_to_double(matrix)
    return matrix.astype(np.complex128 if is_complex(matrix) else np.float64, order="K", copy=not matrix.flags.forc)


def _is_linear_in_double(matvec: LinearMap, size: int) -> bool:
    """Test linearity in float64. An operator with float32 entries may still compute its products in float64."""
    first, second = (sample_normal_like(np.zeros(size), seed) for seed in (0, 1))
    image = matvec(first + second)
    return norm(image - matvec(first) - matvec(second)) <= 1e-12 * norm(image)


def _apply_in_double(product: LinearMap, has_complex: bool, x: Array) -> Array:
    """Apply an external operator, which may drop imaginary parts if it is real, and may return another precision."""
    xp = get_namespace(x)
    if is_complex(x) and not has_complex:
        return cast_like(product(xp.real(x)), x) + 1j * cast_like(product(xp.imag(x)), x)
    return cast_like(product(x), x)


def _apply_external_operator(name: str, product: LinearMap, device_example: Array, x: Array) -> Array:
    if get_backend(x).is_host:
        if device_example is None:
            return product(x)
        return move_to_host(_apply_external_operator(name, product, device_example, cast_like(x, device_example)))
    message = f"{name} must map arrays on a device to arrays on that device, unlike SciPy's operators: pass a matrix"
    try:
        image = product(x)
    except (TypeError, RuntimeError) as error:
        raise ValueError(message) from error
    if type(image) is not type(x):
        raise ValueError(message)
    return image


def _apply_matrix_adjoint(transposed: DeviceMatrix, has_complex: bool, y: Array) -> Array:
    xp = get_namespace(y)
    return xp.conj(transposed(xp.conj(y + 0j))) if has_complex else transposed(y)


def make_columnwise_operator(A: Any, count: int) -> Operator:
    """Return the operator ``x -> A @ x`` on matrices ``x`` with ``count`` columns."""
    base = convert_to_operator("A", A)
    forward = functools.partial(_apply_columnwise, base.matvec, count, base.matrix is not None)
    adjoint = functools.partial(_apply_columnwise, base.rmatvec, count, base.matrix is not None)
    rows, columns = base.shape
    dims, dimsd = (columns, count), (rows, count)
    builder = functools.partial(explicit.build_columnwise_matrix, base.convert_to_matrix, count)
    return Operator(forward, adjoint, dims, dimsd, base.is_complex, None, base.norm_bound, base, base.epsilon, builder)


def _apply_columnwise(product: LinearMap, count: int, accepts_matrices: bool, x: Array) -> Array:
    xp = get_namespace(x)
    columns = xp.reshape(x, (-1, count))
    if accepts_matrices:
        return flatten_array(product(columns))
    return flatten_array(xp.stack([flatten_array(product(columns[:, k])) for k in range(count)], axis=1))


def make_identity(dims: tuple[int, ...]) -> Operator:
    indptr = np.arange((size := math.prod(dims)) + 1, dtype=select_index_dtype(size))
    matrix = create_csr(np.ones(size), indptr[:-1].copy(), indptr, size)
    return Operator(apply_identity, apply_identity, dims, dims, matrix=matrix, norm_bound=1.0)


def apply_identity(x: Array) -> Array:
    return x
