"""Least squares and general quadratics."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from proxkit.backends import get_backend
from proxkit.backends.device_matrix import (
    convert_to_device_csr,
    get_stored_entries,
    is_device_sparse,
    move_matrix_to_host,
)
from proxkit.catalog.base_classes import CatalogFunction, cast_parameter, validate_field
from proxkit.catalog.elastic_net import SquaredL2
from proxkit.core import arrays, validation
from proxkit.core.types import Array
from proxkit.functions.base import Domain, Function, LeastSquaresForm, Traits, set_frozen_fields
from proxkit.functions.composition import Composed
from proxkit.linalg.conjugate_gradient import solve_shifted_system
from proxkit.linalg.symmetric import factorize_quadratic, is_semidefinite
from proxkit.linops.operators import convert_to_operator, estimate_max_eigenvalue
from proxkit.linops.projection import project_onto_affine_set

_MAX_FACTORIZATION_SIZE = 4000  # Beyond this size, a dense factorization is unlikely to pay off.


class _LeastSquaresConjugateMixin(Function):
    """The conjugate of ``|A x - b|^2 / 2`` is the minimum of ``|u|^2 / 2 + b'u`` subject to ``A'u = y``."""

    def _subtract_linear_term(self, y: Array) -> tuple[LeastSquaresForm, Array]:
        form = self.convert_to_least_squares(y)
        if form is None:
            raise ValueError(f"the conjugate needs Q as a matrix of at most {_MAX_FACTORIZATION_SIZE} rows")
        c = form.linear_coefficient
        return form, y if c is None else y - arrays.get_namespace(y).reshape(c, y.shape)

    def compute_conjugate_value(self, y: Array) -> float:
        form, y = self._subtract_linear_term(y)
        u = project_onto_affine_set(form.operator.make_adjoint(), -form.target, arrays.flatten_array(y))
        return arrays.compute_inner(u, u / 2 + form.target) - form.constant

    def project_onto_dual_domain(self, y: Array) -> Array:
        form, remainder = self._subtract_linear_term(y)
        return y - project_onto_affine_set(form.operator, remainder, arrays.flatten_array(form.target) * 0)


class LeastSquares(_LeastSquaresConjugateMixin, Composed):
    """``|A x - b|^2 / 2``. ``A`` is an array, a sparse matrix, or anything with ``matvec`` and ``rmatvec``.

    Prox: a linear solve, from a cached SVD for a dense matrix and by conjugate gradients otherwise.

    Parameters
    ----------
    A : array_like, sparse matrix or linear operator
        The design matrix.
    b : float or array_like, default=None
        The target; None is zero. With several columns, the variable has one column for each.

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import LeastSquares
    >>> LeastSquares(np.eye(2), [1.0, 2.0]).grad([0.0, 0.0])
    array([-1., -2.])
    """

    traits = Traits(is_smooth=True, is_quadratic=True, has_prox=True, has_conjugate=True)

    def __init__(self, A: Any, b: Any = None) -> None:
        super().__init__(SquaredL2(0.5), A, b)

    def __repr__(self) -> str:
        return f"LeastSquares({self.A!r})"

    def build_smooth_approximation(self, mu: float) -> Function:
        return Function.build_smooth_approximation(self, mu)

    @functools.cached_property
    def _svd_factors(self) -> tuple[Array, Array, Array] | None:
        matrix = (self.A.column_operator or self.A).matrix
        if not isinstance(matrix, np.ndarray) or min(matrix.shape) > _MAX_FACTORIZATION_SIZE:
            return None
        U, s, Vh = np.linalg.svd(matrix, full_matrices=False)
        targets = np.broadcast_to(arrays.move_to_host(self.b), self.A.dimsd).reshape(len(matrix), -1)
        return s, Vh, targets.T @ U.conj()  # One row per column of the variable.

    def compute_prox(self, v: Array, step: Array) -> Array:
        if not get_backend(v).is_host or self._svd_factors is None or (self.A.is_complex and not arrays.is_complex(v)):
            rhs = v - step * self.compute_subgradient(v * 0)
            return solve_shifted_system(lambda z: self.A.apply_adjoint(self.A.apply_forward(z), v), step, rhs, v)
        s, Vh, target = self._svd_factors
        target = target if arrays.is_complex(v) else target.real
        delta = step * s * (target - s * (Vh @ v.reshape(Vh.shape[1], -1)).T) / (1 + step * s**2)
        return v + (delta.conj() @ Vh).conj().T.reshape(v.shape)


@dataclass(frozen=True, eq=False)
class Quadratic(_LeastSquaresConjugateMixin):
    """``x'Q x / 2 + q'x`` for a real, positive semidefinite ``Q``, of which only the symmetric part is used.

    An indefinite matrix raises an error; an operator is not checked.

    Prox: a linear solve, from a cached eigendecomposition for a dense matrix and by conjugate gradients otherwise.

    Parameters
    ----------
    Q : array_like, sparse matrix or linear operator
        Square, real, positive semidefinite matrix.
    q : float or array_like, default=None
        Linear coefficient. None is zero.

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import Quadratic
    >>> Quadratic(np.diag([2.0, 4.0]), [1.0, 0.0]).grad([1.0, 1.0])
    array([3., 4.])
    """

    Q: Any
    q: Any = None
    traits = Traits(is_smooth=True, is_quadratic=True, has_prox=True, has_conjugate=True)

    is_quadratic_form = True
    _device_array = None

    def __post_init__(self) -> None:
        matrix = convert_to_device_csr("Q", self.Q) if is_device_sparse(self.Q) else self.Q
        set_frozen_fields(self, _device_array=arrays.find_device_array([get_stored_entries(matrix), self.q]))
        Q = convert_to_operator("Q", host_Q := move_matrix_to_host("Q", matrix))  # SciPy tests and factorizes it.
        if Q.shape[0] != Q.shape[1] or Q.is_complex:
            raise ValueError(f"Q must be real and square, got {Q.dtype} of shape {Q.shape}")
        if isinstance(Q.matrix, np.ndarray) or sp.issparse(Q.matrix):
            is_single = getattr(host_Q, "dtype", None) == np.float32
            Q = convert_to_operator("Q", (Q.matrix + Q.matrix.T) / 2)
            if not is_semidefinite(Q.matrix, float(np.finfo(np.float32 if is_single else np.float64).eps)):
                raise ValueError("Q must be positive semidefinite; it is indefinite, so the function is not convex")
        zeros = Q.make_zeros(Q.shape[:1])
        q = zeros if self.q is None else validation.validate_array("q", arrays.move_to_host(self.q), real=True)
        if q.ndim and arrays.flatten_array(q).shape != Q.shape[:1]:
            raise ValueError(f"q must have one entry per row of Q ({Q.shape[0]}), got shape {tuple(q.shape)}")
        set_frozen_fields(self, Q=Q, q=validation.freeze_parameter(arrays.flatten_array(q) + zeros))

    @functools.cached_property
    def domain(self) -> Domain:
        return Domain(self.Q.shape[1], self.Q.dims, is_real=True, device_array=self._device_array)

    def _apply_hessian(self, x: Array) -> Array:
        return arrays.get_namespace(x).reshape(self.Q.apply_forward(x), x.shape)

    def _get_linear_coefficient(self, x: Array) -> Array:
        return arrays.get_namespace(x).reshape(arrays.cast_like(self.q, x), x.shape)

    def compute_value(self, x: Array) -> float:
        return self.compute_value_and_subgradient(x)[0]

    def compute_subgradient(self, x: Array) -> Array:
        return self._apply_hessian(x) + self._get_linear_coefficient(x)

    def compute_value_and_subgradient(self, x: Array) -> tuple[float, Array]:
        gradient = self.compute_subgradient(x)
        return arrays.compute_inner(x, gradient + self._get_linear_coefficient(x)) / 2, gradient

    def compute_prox(self, v: Array, step: Array) -> Array:
        rhs = v - step * self._get_linear_coefficient(v)
        if not get_backend(v).is_host or self._eigendecomposition is None:
            return solve_shifted_system(self._apply_hessian, step, rhs, v)
        values, vectors = self._eigendecomposition
        return (vectors @ (arrays.flatten_array(rhs) @ vectors / (1 + step * values))).reshape(v.shape)

    @functools.cached_property
    def _eigendecomposition(self) -> tuple[Array, Array] | None:
        if not isinstance(self.Q.matrix, np.ndarray) or len(self.q) > _MAX_FACTORIZATION_SIZE:
            return None
        values, vectors = np.linalg.eigh(self.Q.matrix)
        return np.maximum(values, 0.0), vectors

    def get_gradient_lipschitz_constant(self) -> float:
        return estimate_max_eigenvalue(self.Q.matvec, self.q)

    def compute_hessian_diagonal(self, x: Array) -> Array | None:
        matrix = self.Q.matrix
        return None if matrix is None else arrays.cast_like(matrix.diagonal().reshape(x.shape), x)

    def convert_to_least_squares(self, x: Array) -> LeastSquaresForm | None:
        if (form := self._least_squares_form) is None or get_backend(x).is_host:
            return form
        linear = None if form.linear_coefficient is None else arrays.cast_like(form.linear_coefficient, x)
        return form._replace(target=arrays.cast_like(form.target, x), linear_coefficient=linear)

    @functools.cached_property
    def _least_squares_form(self) -> LeastSquaresForm | None:
        matrix = self.Q.matrix
        if not (isinstance(matrix, np.ndarray) or sp.issparse(matrix)) or len(self.q) > _MAX_FACTORIZATION_SIZE:
            return None
        A, b, remainder = factorize_quadratic(matrix.toarray() if sp.issparse(matrix) else matrix, self.q)
        linear = remainder if remainder.any() else None
        return LeastSquaresForm(convert_to_operator("Q", A), b, 1.0, -arrays.compute_inner(b, b) / 2, linear)


@dataclass(frozen=True, eq=False)
class Linear(CatalogFunction):
    """``sum(c * x)``; for complex arrays, the real part of ``sum(conj(c) * x)``.

    Prox: a shift, exact, O(n).

    Parameters
    ----------
    c : float or array_like
        Coefficients, which must broadcast to the shape of the variable.

    Examples
    --------
    >>> from proxkit import Linear
    >>> Linear([1.0, -2.0])([3.0, 1.0])
    1.0
    """

    c: Any
    traits = Traits(
        is_smooth=True, is_quadratic=True, is_separable=True, is_homogeneous=True, has_prox=True, has_conjugate=True
    )
    is_real = False

    def __post_init__(self) -> None:
        validate_field(self, "c", functools.partial(validation.validate_parameter, real=False))

    def get_elementwise_parameters(self) -> dict[str, Array]:
        return {"c": self.c}

    def scale_by(self, factor: float) -> Function:
        return Linear(factor * self.c)

    def negate_affine(self) -> Function:
        return Linear(-self.c)

    def compute_value(self, x: Array) -> float:
        return arrays.compute_inner(self.compute_subgradient(x), x)

    def compute_subgradient(self, x: Array) -> Array:
        gradient = arrays.broadcast_like(cast_parameter(self, "c", x), x)
        return gradient if arrays.is_complex(x) else arrays.get_real_part(gradient)

    def compute_prox(self, v: Array, step: Array) -> Array:
        return v - step * cast_parameter(self, "c", v)

    def get_gradient_lipschitz_constant(self) -> float:
        return 0.0

    def compute_hessian_diagonal(self, x: Array) -> Array:
        return abs(x) * 0

    def get_lipschitz_constant(self, x: Array) -> float:
        return arrays.norm(self.compute_subgradient(x))

    def convert_to_least_squares(self, x: Array) -> LeastSquaresForm | None:
        if not get_backend(x).is_host or arrays.is_complex(x):
            return None
        A, c = convert_to_operator("c", np.zeros((1, x.size))), arrays.flatten_array(self.compute_subgradient(x))
        return LeastSquaresForm(A, np.zeros(1), linear_coefficient=c)

    def project_onto_dual_domain(self, y: Array) -> Array:
        return self.compute_subgradient(y)
