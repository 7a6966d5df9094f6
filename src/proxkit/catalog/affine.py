"""Linear constraints."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from proxkit.backends import get_backend
from proxkit.catalog.base_classes import Cone, UnboundedSet
from proxkit.catalog.elastic_net import Box
from proxkit.catalog.sets import LinfBall
from proxkit.core import validation
from proxkit.core.arrays import (
    broadcast_like,
    cast_like,
    clip,
    compute_device_inner,
    compute_inner,
    divide_or_zero,
    find_device_array,
    flatten_array,
    freeze_array,
    get_feasibility_rtol,
    get_namespace,
    is_complex,
    move_to_host,
    norm,
    reshape_array,
)
from proxkit.core.types import Array
from proxkit.functions.base import Domain, Function, Shape, set_frozen_fields
from proxkit.functions.composition import validate_affine_map
from proxkit.linops.operators import make_columnwise_operator
from proxkit.linops.projection import project_onto_affine_set

_MAX_FACTORIZATION_SIZE = 4000


@dataclass(frozen=True, eq=False)
class Slab(UnboundedSet):
    """The indicator of ``lower <= a'x <= upper``. A scalar ``a`` is broadcast.

    Prox: exact, O(n).

    Parameters
    ----------
    a : float or array_like
        Nonzero normal vector.
    lower : float, default=None
        Lower bound. None is ``-inf``.
    upper : float, default=None
        Upper bound. None is ``inf``.

    Examples
    --------
    >>> from proxkit import Slab
    >>> Slab([1.0, 1.0], 0, 1).prox([2.0, 1.0])
    array([1., 0.])
    """

    a: Any
    lower: Any = None
    upper: Any = None

    def __post_init__(self) -> None:
        a = validation.validate_parameter("a", self.a)
        lower, upper = validation.validate_interval("", self.lower, self.upper)
        if lower.ndim or upper.ndim:
            raise ValueError("lower and upper must be numbers")
        if not get_namespace(a).any(a != 0):
            raise ValueError("a must not be all zero")
        squared_norm = compute_inner(a, a) if hasattr(a, "shape") else None
        set_frozen_fields(self, a=a, lower=float(lower), upper=float(upper), _normal_squared_norm=squared_norm)

    _normal_squared_norm = None
    propagates_nan = True

    @functools.cached_property
    def domain(self) -> Domain:
        shape = tuple(getattr(self.a, "shape", ())) or None
        return Domain(shape and math.prod(shape), shape, is_real=True, device_array=find_device_array([self.a]))

    def convert_for_splitting(self) -> Function:
        if not (isinstance(self.a, np.ndarray) and self.a.ndim == 1 and _is_poorly_scaled(abs(self.a))):
            return self
        return self.convert_to_row_bounds(self.a)

    def convert_to_row_bounds(self, x: Array) -> Function:
        return Box(self.lower, self.upper).compose(flatten_array(self.get_normal_vector(x))[None, :])

    def get_normal_vector(self, x: Array) -> Array:
        if isinstance(a := self.a, float):
            return broadcast_like(a, x)
        return cast_like(a if a.shape == x.shape else reshape_array(a, x.shape), x)

    def project(self, v: Array) -> Array:
        if type(v) is np.ndarray:
            return self._project_on_host(v)[0]
        a = self.get_normal_vector(v)
        product = compute_device_inner(a, v)
        return v + a * ((clip(product, self.lower, self.upper) - product) / compute_device_inner(a, a))

    def _project_on_host(self, v: Array) -> tuple[Array, float]:
        """Return the projection and its distance from ``v``."""
        a = self.get_normal_vector(v)
        product = float(np.vdot(a, v))
        if self.lower <= product <= self.upper:
            return v, 0.0
        excess = product - (self.lower if product < self.lower else self.upper)
        squared_norm = self._normal_squared_norm or compute_inner(a, a)
        projection = a * (-excess / squared_norm)
        projection += v
        return projection, abs(excess) / squared_norm**0.5

    def compute_prox(self, v: Array, step: Array) -> Array:
        if type(v) is np.ndarray:
            x, distance = self._project_on_host(v)
            min_norm = (1e-3 if v.itemsize >= 8 else 0.3) * distance  # A few entries suffice to rule out cancellation.
            if abs(x.item(0)) >= min_norm or norm(x.flat[:64]) >= min_norm:
                return x
        return super().compute_prox(v, step)

    def _compute_multiplier(self, y: Array) -> float:
        a = self.get_normal_vector(y)
        multiplier = compute_inner(a, y) / compute_inner(a, a)
        return multiplier if math.isfinite(self.upper if multiplier > 0 else self.lower) else 0.0

    def compute_conjugate_value(self, y: Array) -> float:
        multiplier = self._compute_multiplier(y)
        return multiplier * (self.upper if multiplier > 0 else self.lower) if multiplier else 0.0

    def project_onto_dual_domain(self, y: Array) -> Array:
        return self._compute_multiplier(y) * self.get_normal_vector(y)


class Halfspace(Slab):
    """The indicator of ``a'x <= b``.

    Prox: exact, O(n).

    Parameters
    ----------
    a : float or array_like
        Nonzero normal vector. A scalar is broadcast.
    b : float
        Upper bound.

    Examples
    --------
    >>> from proxkit import Halfspace
    >>> Halfspace([1.0, 0.0], 1).prox([3.0, 2.0])
    array([1., 2.])
    """

    def __init__(self, a: Any, b: float) -> None:
        super().__init__(a, None, validation.validate_number("b", b, min_value=-math.inf))


class Hyperplane(Slab):
    """The indicator of ``a'x = b``.

    Prox: exact, O(n).

    Parameters
    ----------
    a : float or array_like
        Nonzero normal vector. A scalar is broadcast.
    b : float
        Right-hand side.

    Examples
    --------
    >>> from proxkit import Hyperplane
    >>> Hyperplane(1, 1).prox([1.0, 2.0])
    array([0., 1.])
    """

    def __init__(self, a: Any, b: float) -> None:
        super().__init__(a, *[validation.validate_number("b", b, min_value=-math.inf)] * 2)


@dataclass(frozen=True, eq=False)
class Affine(UnboundedSet):
    """The indicator of ``A x = b``. Rows may be linearly dependent, but must be consistent.

    Prox: from a cached factorization for a dense matrix, and by conjugate gradients otherwise.

    Parameters
    ----------
    A : array_like, sparse matrix or linear operator
        Constraint matrix.
    b : float or array_like, default=0.0
        Right-hand side, with one entry per row of ``A``. With several columns, the variable has one column for each.

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import Affine
    >>> Affine(np.array([[1.0, 1.0]]), [1.0]).prox([2.0, 2.0]).round(3)
    array([0.5, 0.5])
    """

    A: Any
    b: Any = 0.0

    def __post_init__(self) -> None:
        A, b = validate_affine_map(self.A, self.b)
        b = np.ravel(move_to_host(b)) + np.zeros(A.shape[:1])
        set_frozen_fields(self, A=A, b=validation.freeze_parameter(b))

    @functools.cached_property
    def domain(self) -> Domain:
        has_complex_data = self.A.is_complex or is_complex(self.b)
        return Domain(self.A.shape[1], self.A.dims, has_complex_data, device_array=self.A.make_zeros(()))

    def convert_for_splitting(self) -> Function:
        matrix = (self.A.column_operator or self.A).matrix
        needs_iteration = matrix is None or sp.issparse(matrix)  # The projection would run conjugate gradients.
        prefers_rows = needs_iteration or _is_poorly_scaled(move_to_host(self.A.column_norms))
        return Box(0.0, 0.0).compose(self.A, self.b) if prefers_rows and not self.domain.has_complex_data else self

    def convert_to_row_bounds(self, x: Array) -> Function:
        return LinfBall(0.0).compose(self.A, self.b)

    def compute_violation(self, x: Array, rounding_error: Array = 0.0) -> float:
        """The norm of the distances to each row's hyperplane, since the distance to the set needs a linear solve."""
        image = flatten_array(self.A.apply_forward(x))
        row_norms = cast_like(self.A.row_norms, x)
        distance = norm((image - cast_like(self.b, image)) / get_namespace(x).where(row_norms > 0, row_norms, 1.0))
        error = get_feasibility_rtol(x) * norm(x) + norm(broadcast_like(rounding_error, abs(x)))
        return distance if distance > error else 0.0

    @functools.cached_property
    def _row_basis(self) -> tuple[Array, Array] | None:
        """An equivalent system ``rows @ X = rhs`` with orthonormal rows, or None if ``A`` cannot be factorized."""
        A = self.A.column_operator or self.A
        if A.matrix is None or min(A.shape) > _MAX_FACTORIZATION_SIZE:
            return None
        if not isinstance(matrix := move_to_host(A.matrix), np.ndarray):
            return None
        scale = divide_or_zero(1.0, np.linalg.norm(matrix, axis=1))  # Makes the rank independent of the rows' units.
        targets = self.b.reshape(len(matrix), -1)
        rows, rhs = matrix * scale[:, None], targets * scale[:, None]
        if len(matrix) > 50 and (basis := _orthonormalize_rows(rows, rhs)):
            return basis
        U, s, Vh = np.linalg.svd(rows, full_matrices=False)
        rank = int(np.sum(s > max(matrix.shape) * np.finfo(float).eps * s[0]))
        coefficients = U[:, :rank].conj().T @ rhs
        if targets[scale == 0].any() or norm(rhs - U[:, :rank] @ coefficients) > 1e-9 * norm(rhs):
            raise validation.EmptyDomainError("A x = b has no solution")
        return Vh[:rank], coefficients / s[:rank, None]

    @functools.cached_property
    def _device_row_basis(self) -> tuple[Any, Array]:
        assert self._row_basis is not None
        rows, rhs = self._row_basis
        rows, rhs = (rows, rhs) if len(rows) else (np.zeros((1, rows.shape[1])), np.zeros((1, rhs.shape[1])))
        return make_columnwise_operator(rows, rhs.shape[1]), freeze_array(rhs.copy())

    def project(self, v: Array) -> Array:
        if self._row_basis is None or (self.domain.has_complex_data and not is_complex(v)):
            b = get_backend(v).cast_operand(self.b, v)
            x = project_onto_affine_set(self.A, v, broadcast_like(b, self.A.matvec(flatten_array(v))))
            if norm(self.A.matvec(flatten_array(x)) - b) > get_feasibility_rtol(v) * self.A.norm * (norm(v) + norm(x)):
                raise ValueError("A x = b has no solution, or A is too ill-conditioned to find one by iteration")
            return x
        if not get_backend(v).is_host:
            rows, rhs = self._device_row_basis
            return v + rows.apply_adjoint(cast_like(rhs, v) - rows.apply_forward(v), v)
        rows, rhs = self._row_basis
        return v + ((rhs - rows @ v.reshape(rows.shape[1], -1)).conj().T @ rows).conj().T.reshape(v.shape)

    def compute_conjugate_value(self, y: Array) -> float:
        return compute_inner(y, self.project(y * 0))

    def project_onto_dual_domain(self, y: Array) -> Array:
        origin = self.project(y * 0)
        scale = norm(origin) / norm(y) if norm(y) and norm(origin) else 1.0  # Equal norms limit cancellation.
        return y - (self.project(scale * y) - origin) / scale


@dataclass(frozen=True)
class Hankel(Cone):
    """The indicator of the matrices that are constant along each anti-diagonal.

    Prox: averaging, exact, O(n).

    Examples
    --------
    >>> from proxkit import Hankel
    >>> Hankel().prox([[1.0, 2.0], [4.0, 5.0]])
    array([[1., 3.],
           [3., 5.]])
    """

    is_real = False

    def check_shape(self, shape: Shape) -> None:
        validation.require_matrix_shape(shape)

    def project(self, v: Array) -> Array:
        return get_backend(v).project_hankel(v)


def _orthonormalize_rows(rows: Array, rhs: Array) -> tuple[Array, Array] | None:
    """`Affine._row_basis` by Cholesky QR, several times faster than an SVD; None if the rows are nearly dependent."""
    for _ in range(2):  # The second pass restores the orthogonality that an ill-conditioned first pass lost.
        try:
            inverse = np.linalg.inv(np.linalg.cholesky(rows @ rows.conj().T))
        except np.linalg.LinAlgError:
            return None
        if (amplification := norm(inverse) / len(rows) ** 0.5) > 1e3:
            return None
        rows, rhs = inverse @ rows, inverse @ rhs
        if amplification < 3:
            break
    return rows, rhs


def _is_poorly_scaled(column_norms: Array) -> bool:
    """Whether the variables seem to differ in units. A projection needs one step for all; a composition does not."""
    return bool(column_norms.max() > 30 * column_norms[column_norms > 0].min(initial=np.inf))
