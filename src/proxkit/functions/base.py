"""The interface that every function implements."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from proxkit.core import validation
from proxkit.core.arrays import (
    NUMBER_TYPES,
    cast_like,
    clip,
    find_device_array,
    flatten_array,
    get_epsilon,
    get_namespace,
    is_complex,
    make_zeros,
    norm,
)
from proxkit.core.device_memory import MemoryErrorTranslator
from proxkit.core.types import Array
from proxkit.functions.registry import load_prox_algorithms
from proxkit.functions.subdifferential import (
    Subdifferential,
    SubdifferentialTerm,
    estimate_nearest_subgradient,
    project_onto_minkowski_sum,
)
from proxkit.functions.warm_start import WarmStart
from proxkit.linops.operators import Operator

if TYPE_CHECKING:
    from proxkit.functions.duality import Smoothed

Shape = tuple[int, ...]
_FLOAT64, _MAX_PRECHECKED_SIZE = np.dtype(np.float64), 10_000


class Domain(NamedTuple):
    """The size, shape, dtype and device of the variable, as implied by a function's parameters."""

    size: int | None = None  # An operator fixes the number of entries, but not their shape.
    shape: Shape | None = None  # The default shape.
    has_complex_data: bool = False
    is_real: bool = False  # The variable must be real.
    device_array: Array = None  # An array on the device of the data.


class LeastSquaresForm(NamedTuple):
    """``weight * |operator(x) - target|^2 / 2 + linear'x + constant``."""

    operator: Operator
    target: Array
    weight: float = 1.0
    constant: float = 0.0
    linear_coefficient: Array = None


class Traits(NamedTuple):
    """Properties that a `Function` declares. The calculus propagates them, and solvers rely on them unchecked.

    Parameters
    ----------
    is_smooth : bool, default=False
        The function is differentiable, and ``compute_subgradient`` returns the gradient.
    is_quadratic : bool, default=False
        The gradient is affine.
    is_separable : bool, default=False
        The function is a sum over the entries, so its prox accepts one step per entry.
    is_homogeneous : bool, default=False
        ``f(t x) = t f(x)`` for ``t > 0``.
    has_restricted_domain : bool, default=False
        The function is infinite somewhere, and defines ``compute_violation`` and ``project_onto_domain``.
    is_indicator : bool, default=False
        The function is zero on its domain.
    has_prox : bool, default=False
        ``compute_prox`` is exact.
    has_conjugate : bool, default=False
        The function defines ``compute_conjugate_value`` and ``project_onto_dual_domain``.
    has_gap : bool, default=False
        In addition, ``compute_dual_scaling`` scales any point into the domain of the conjugate, so the duality gap
        converges to zero.
    is_deferred : bool, default=False
        The formula depends on the variable, so ``specialize_for`` must be called before any other hook.
    is_convex : bool, default=True
        Otherwise no conjugate, duality gap or convex solver applies, and a solve can only end as "stationary".
    has_value : bool, default=True
        Otherwise only the prox is known, as for a denoiser, and ``compute_value`` leaves the term out.

    Attributes
    ----------
    is_zero : bool
        The function is zero everywhere, like the empty sum.

    Examples
    --------
    >>> from proxkit import L1, Traits
    >>> L1().traits.has_prox
    True
    >>> Traits(is_smooth=True).has_prox
    False
    """

    is_smooth: bool = False
    is_quadratic: bool = False
    is_separable: bool = False
    is_homogeneous: bool = False
    has_restricted_domain: bool = False
    is_indicator: bool = False
    has_prox: bool = False
    has_conjugate: bool = False
    has_gap: bool = False
    is_deferred: bool = False
    is_convex: bool = True
    has_value: bool = True

    @property
    def is_zero(self) -> bool:
        return self.is_indicator and not self.has_restricted_domain


class Function(MemoryErrorTranslator, ABC):
    """A closed function of one array, which is convex unless ``traits.is_convex`` is false.

    Functions are immutable. ``f(x)`` is the value, which is ``inf`` outside the domain. ``f + g``, ``f + 3.0``,
    ``f - Linear(c)``, ``c * f``, ``f / c`` and the constraint ``f <= t`` build new functions.

    Attributes
    ----------
    traits : Traits
        The properties that the function declares.

    Notes
    -----
    The user-facing methods, such as `prox` and `compose`, validate their input. Subclasses define, and solvers call,
    the hooks below. A hook receives validated arrays and must not modify them. A subclass defines:

    - ``traits``: a `Traits` record. Required.
    - ``compute_value(x)``: the value as a float, without indicator terms. Required.
    - ``compute_subgradient(x)``: the gradient or a subgradient. The default estimates it from an exact prox.
    - ``compute_prox(v, step)``: the exact prox, if ``has_prox``. A smooth function may omit it.
    - ``get_gradient_lipschitz_constant()``: optional, for a smooth function.
    - ``compute_violation(x, rounding_error)`` and ``project_onto_domain(x)``: if ``has_restricted_domain``.
    - ``compute_conjugate_value(y)`` and ``project_onto_dual_domain(y)``: if ``has_conjugate``.
    - ``compute_dual_scaling(y)``: if ``has_gap``.

    `Norm` and `SeparableFunction` derive most of these hooks from fewer definitions.

    Examples
    --------
    >>> from proxkit import Function, Traits, sum_entries
    >>> class Quartic(Function):
    ...     traits = Traits(is_smooth=True)
    ...     def compute_value(self, x):
    ...         return sum_entries(x**4)
    ...     def compute_subgradient(self, x):
    ...         return 4 * x**3
    >>> Quartic()([1.0, 2.0])
    17.0
    >>> Quartic().prox([5.0]).round(3)
    array([1.])
    """

    __array_ufunc__: ClassVar[None] = None  # Makes a NumPy scalar times a function call `__rmul__`.
    wraps_user_callable: ClassVar[bool] = False  # The domain is undeclared, and shows only in infinite values.
    has_composite_subdifferential: ClassVar[bool] = False  # The class overrides `decompose_subdifferential`.
    is_quadratic_form: ClassVar[bool] = False  # The value is computed as x'Qx, which is subject to cancellation.
    # The shape of the last valid NumPy float64 argument, and the specialization for it if that is another function.
    _last_validation: tuple[Shape | None, Function | None] = None, None

    def __init_subclass__(cls) -> None:
        """Hide a user's subclass of a catalog function from structure detection, since it may override any formula."""
        super().__init_subclass__()
        parents = [parent for parent in cls.__mro__ if parent.__module__.startswith("proxkit.")]
        if parents[0] is not cls and any(map(dataclasses.is_dataclass, parents)):
            cls.terms = property(lambda self: (_make_opaque(self),))  # type: ignore[assignment,method-assign]
            for method in _STRUCTURE_METHODS:
                setattr(cls, method.__name__, functools.partialmethod(_call_on_opaque, method))

    @property
    @abstractmethod
    def traits(self) -> Traits: ...

    @property
    def domain(self) -> Domain:
        return Domain()

    def __call__(self, x: Any) -> float:
        """Evaluate the function.

        Parameters
        ----------
        x : array_like
            The point.

        Returns
        -------
        float
            The value, or ``inf`` outside the domain.

        Examples
        --------
        >>> from proxkit import L1
        >>> L1()([3.0, -4.0])
        7.0
        """
        f, x = self.validate_input("x", x)
        return math.inf if f.compute_violation(x) > 0 else f.compute_value(x)

    def prox(self, v: Any, step: Any = 1.0, *, tol: float = 1e-8, warm_start: WarmStart | None = None) -> Array:
        """Compute the proximal operator, ``argmin_z f(z) + |z - v|^2 / (2 step)``.

        Parameters
        ----------
        v : array_like
            The point.
        step : float or array_like, default=1.0
            Positive step size. A separable function also accepts one step per entry.
        tol : float, default=1e-8
            Relative tolerance on the objective above. Used only if the prox has no exact formula.
        warm_start : WarmStart, default=None
            Starts an iterative prox from the dual variables of the last call with the same object.

        Returns
        -------
        array
            The minimizer, with the shape, precision and device of ``v``.

        Examples
        --------
        >>> from proxkit import L1
        >>> L1().prox([3.0, -2.0, 0.5], step=1.0)
        array([ 2., -1.,  0.])
        """
        checks_result = (type(v) is not np.ndarray or v.size > _MAX_PRECHECKED_SIZE) and self.propagates_nan
        f, v = self.validate_input("v", v, not checks_result)
        if not (type(step) is type(tol) is float and 0 < step < math.inf and 0 <= tol < math.inf):
            tol, step = validation.validate_number("tol", tol), self._validate_step(step, v)
        if checks_result:  # Checking one entry of the result saves a pass over v, a third of the time.
            with np.errstate(all="ignore"):
                result = f.compute_prox(v, step)
            validation.validate_array("v", v, check_finite=not math.isfinite(float(abs(flatten_array(result)[0]))))
            return _cast_result(result, v)
        if f.traits.has_prox:
            return _cast_result(f.compute_prox(v, step), v)
        return _cast_result(load_prox_algorithms().compute_iterative_prox(f, v, step, tol, warm_start), v)

    def _validate_step(self, step: Any, v: Array) -> Array:
        if isinstance(step, NUMBER_TYPES):
            return validation.validate_number("step", step, positive=True)
        step = validation.validate_weights("step", step)
        if not isinstance(step, float) and not self.traits.is_separable:
            raise ValueError(f"step must be a number, since {self!r} is not separable")
        validation.require_broadcastable("step", step, v.shape)
        if not get_namespace(step).all(step > 0):
            raise ValueError("step must be positive")
        return cast_like(step, v)

    def grad(self, x: Any) -> Array:
        """Compute the gradient of a smooth function.

        Parameters
        ----------
        x : array_like
            A point in the domain.

        Returns
        -------
        array
            The gradient, with the shape of ``x``.

        Examples
        --------
        >>> from proxkit import SquaredL2
        >>> SquaredL2().grad([1.0, 2.0])
        array([2., 4.])
        """
        if not self.traits.is_smooth:
            raise ValueError(f"{self!r} is not smooth: use subgradient(x), or smoothed(mu).grad(x)")
        return self.subgradient(x)

    def subgradient(self, x: Any) -> Array:
        """Compute one element of the subdifferential.

        Parameters
        ----------
        x : array_like
            A point in the domain.

        Returns
        -------
        array
            A subgradient, with the shape of ``x``.

        Examples
        --------
        >>> from proxkit import L1
        >>> L1().subgradient([3.0, -2.0, 0.0])
        array([ 1., -1.,  0.])
        """
        f, x = self.validate_input("x", x)
        xp, subgradient = get_namespace(x), None if f.compute_violation(x) > 0 else f.compute_subgradient(x)
        if subgradient is None or (f.traits.has_restricted_domain and not xp.all(xp.isfinite(subgradient))):
            raise ValueError("x is outside the function's domain, or at a boundary point with no subgradient")
        return _cast_result(subgradient, x)

    def subdifferential(self, x: Any) -> Subdifferential:
        """Build the set of all subgradients at a point.

        Parameters
        ----------
        x : array_like
            The point.

        Returns
        -------
        Subdifferential
            The set, which is empty outside the domain.

        Examples
        --------
        >>> from proxkit import L1
        >>> L1().subdifferential([0.0]).contains([0.5])
        True
        """
        require_convex(self, "subdifferential")
        return Subdifferential(*self.validate_input("x", x))

    def conjugate(self) -> Function:
        """Build the convex conjugate, ``y -> sup_x y'x - f(x)``.

        Returns
        -------
        Function
            The conjugate. ``ValueError`` is raised if it has no practical form.

        Examples
        --------
        >>> from proxkit import SquaredL2
        >>> SquaredL2().conjugate()([2.0])
        1.0
        """
        from proxkit.functions.duality import Conjugate

        require_convex(self, "conjugate")
        return Conjugate(self)

    def smoothed(self, mu: float) -> Smoothed:
        """Build a smooth approximation: the Moreau envelope, or log-sum-exp for a maximum.

        Parameters
        ----------
        mu : float
            Positive smoothing parameter. A smaller value gives a smaller error and a larger curvature.

        Returns
        -------
        Function
            A smooth function, whose ``error_bound(shape)`` method bounds the approximation error.

        Examples
        --------
        >>> from proxkit import L1
        >>> L1().smoothed(0.5)([2.0])
        1.75
        """
        from proxkit.functions.duality import Smoothed

        require_convex(self, "smoothed")
        return Smoothed(self, validation.validate_number("mu", mu, positive=True))

    def __add__(self, other: Any) -> Function:
        from proxkit.functions.addition import Sum

        if isinstance(other, numbers.Real) and other == 0:  # The initial value of the built-in `sum`.
            return self
        summand = _convert_to_function(other)
        return NotImplemented if summand is None else Sum((*self.terms, *summand.terms))

    __radd__ = __add__

    def __neg__(self) -> Function:
        if (negation := self.negate_affine()) is None:
            raise ValueError(f"only Linear terms and constants can be subtracted, since -({self!r}) is not convex")
        return negation

    def __sub__(self, other: Any) -> Function:
        subtrahend = _convert_to_function(other)
        return NotImplemented if subtrahend is None else self + -subtrahend

    def __rsub__(self, other: Any) -> Function:
        return -self + other

    def __le__(self, level: Any) -> Function:
        make_sublevel = load_prox_algorithms().make_sublevel
        return make_sublevel(self - level, 0.0) if isinstance(level, Function) else make_sublevel(self, level)

    def __ge__(self, level: Any) -> Function:
        # Also for an affine function, because Python would silently drop the first half of `lower <= f <= upper`.
        raise ValueError("f >= t is not convex unless f is affine: then write -f <= -t, or use Slab for two bounds")

    def __mul__(self, factor: Any) -> Function:
        if isinstance(factor, Function):
            return NotImplemented
        if isinstance(factor, numbers.Real) and factor < 0 and (negation := self.negate_affine()) is not None:
            return negation * -factor
        return _scale_function(self, validation.validate_number("the factor of a convex function", factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Function:
        divisor = validation.validate_number("the divisor of a convex function", divisor, positive=True)
        return _scale_function(self, 1 / divisor)

    def shift(self, c: Any) -> Function:
        """Build the translated function ``x -> f(x - c)``.

        Parameters
        ----------
        c : float or array_like
            The offset, which must broadcast to the shape of the variable.

        Returns
        -------
        Function
            The translated function.

        Examples
        --------
        >>> from proxkit import L1
        >>> L1().shift([1.0, 2.0])([1.0, 5.0])
        3.0
        """
        return self.shift_by(validation.validate_parameter("c", c, real=self.domain.is_real))

    def compose(
        self, A: Any, b: Any = None, orthogonal: Any = False, output_shape: Any = None, *, jacobian: Any = None
    ) -> Function:
        """Build the composition with an affine map, ``x -> f(A x - b)``, or with a smooth map, ``x -> f(c(x) - b)``.

        Parameters
        ----------
        A : array_like, sparse matrix, linear operator or callable
            The linear map, or a callable ``c`` of a real NumPy array. An operator needs ``matvec`` and ``rmatvec``.
            With a callable, ``f`` must be convex, and the result is not.
        b : float or array_like, default=None
            The offset; None is zero. If ``b`` has several columns, ``A`` is applied to each column of ``x``.
        orthogonal : bool, default=False
            Whether ``A A'`` is a multiple of the identity, as for an orthogonal matrix or a tight frame. The property
            is tested, and keeps the prox exact.
        output_shape : int or tuple of int, default=None
            The shape in which ``f`` receives ``A x - b``, in C order. One length may be -1. By default it is the
            output shape of an operator, or else the shape of ``b``.
        jacobian : callable, default=None
            For a callable ``c``: maps ``x`` to the Jacobian, as an array, a sparse matrix or an operator. It may also
            be the third positional argument. None uses finite differences.

        Returns
        -------
        Function
            The composition.

        Examples
        --------
        >>> import numpy as np
        >>> from proxkit import L1
        >>> L1().compose(np.array([[1.0, -1.0]]), [1.0])([5.0, 2.0])
        2.0
        """
        from proxkit.functions.composition import Composed
        from proxkit.functions.nonlinear import NonlinearComposed

        if is_nonlinear_map(A):
            if orthogonal is not False and (jacobian is not None or not (orthogonal is None or callable(orthogonal))):
                raise ValueError("orthogonal applies only to a linear map A, and not to a callable")
            return NonlinearComposed(self, A, b, orthogonal or None if jacobian is None else jacobian, output_shape)
        if jacobian is not None:
            raise ValueError("jacobian applies only to a callable, and not to a linear map A")
        return Composed(self, A, b, orthogonal, output_shape)

    # Structure.

    def validate_input(self, name: str, x: Any, check_finite: bool = True) -> tuple[Function, Array]:
        """Return this function specialized for ``x``, and ``x`` as a validated array."""
        is_double, (shape, function) = type(x) is np.ndarray and x.dtype is _FLOAT64, self._last_validation
        if is_double and x.shape == shape and (not check_finite or validation.is_finite(x)):
            return self if function is None else function, x
        domain = self.domain
        x = validation.validate_array(name, x, real=domain.is_real, check_finite=check_finite)
        if domain.size is not None and math.prod(x.shape) != domain.size:
            raise ValueError(f"{name} must have {domain.size} entries, got shape {tuple(x.shape)}")
        if 0 in x.shape:
            raise ValueError(f"{name} must have at least one entry")
        x = x + 0j if domain.has_complex_data and not (domain.is_real or is_complex(x)) else x
        try:
            self.check_shape(tuple(x.shape))
            function = self.specialize_for(x)
        except ValueError as error:
            raise ValueError(f"{name} does not fit: {error}") from None
        if is_double and not domain.has_complex_data:
            set_frozen_fields(self, _last_validation=(x.shape, None if function is self else function))
        return function, x

    @property
    def propagates_nan(self) -> bool:
        """Whether the prox is exact, and one non-finite entry of ``v`` makes all entries of the result non-finite."""
        return False

    @property
    def has_clustering_prox(self) -> bool:
        """Whether it is homogeneous and piecewise linear, with breakpoints only at zero or tied magnitudes."""
        return False

    def check_shape(self, shape: Shape) -> None:
        """Raise a ValueError if the parameters do not fit a variable of this shape."""
        for name, array in self.get_elementwise_parameters().items():
            validation.require_broadcastable(name, array, shape)

    def get_elementwise_parameters(self) -> dict[str, Array]:
        """The parameters that may have one entry per entry of the variable."""
        return {}

    def specialize_for(self, x: Array) -> Function:
        """Return the function for variables like ``x``, if its formula depends on their shape, dtype or device."""
        return self

    def select_entries(self, indices: Array, shape: Shape) -> Function:
        """Restrict a separable function to the flat ``indices`` of a variable of this ``shape``."""
        selection = copy.copy(self)
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        vars(selection).update({name: np.broadcast_to(value, shape).flat[indices] for name, value in arrays.items()})
        set_frozen_fields(selection, _last_validation=(None, None))
        return selection

    @property
    def terms(self) -> tuple[Function, ...]:
        return (self,)

    def scale_by(self, factor: float) -> Function:
        from proxkit.functions.calculus import Scaled

        return Scaled(factor, self)

    def shift_by(self, c: Array) -> Function:
        from proxkit.functions.calculus import Shifted

        return Shifted(self, c)

    def negate_affine(self) -> Function | None:
        """Return minus this function if it is known to be affine, and otherwise None."""
        return None

    def convert_to_composition(self, x: Array) -> tuple[Function, Operator | None, Array]:
        """Return ``(g, A, b)`` with ``f(x) = g(A x - b)`` and the innermost ``g``. ``A=None`` is the identity."""
        return self, None, 0.0

    def convert_for_splitting(self) -> Function:
        """Return an equal function in the form on which splitting methods converge fastest."""
        return self

    def convert_to_row_bounds(self, x: Array) -> Function:
        """Rewrite a linear constraint as bounds on the rows of its matrix, so that each row has its own scale."""
        return self

    def compute_data_constant(self, x: Array) -> float:
        """The infimum of a likelihood over all arguments like ``x``, which depends on its data alone."""
        return 0.0

    def convert_to_least_squares(self, x: Array) -> LeastSquaresForm | None:
        """The function as least squares in a variable like ``x``, if it has that form."""
        return None

    # Values and first derivatives.

    @abstractmethod
    def compute_value(self, x: Array) -> float:
        """The value without indicator terms."""

    def compute_violation(self, x: Array, rounding_error: Array = 0.0) -> float:
        """The distance from ``x`` to the domain, or zero if the ``rounding_error`` of ``x`` explains it."""
        return 0.0

    def compute_relative_excess(self, x: Array) -> float:
        """For a constraint ``g(x) <= level``, the amount by which ``g`` exceeds the level, relative to the level."""
        return 0.0

    def project_onto_domain(self, x: Array) -> Array:
        """A nearby point in the domain, if one is known; otherwise ``x``."""
        return x

    def compute_subgradient(self, x: Array) -> Array:
        """The gradient, or else a subgradient."""
        return estimate_nearest_subgradient(self.compute_prox, x, make_zeros(x.shape, x))

    def compute_value_and_subgradient(self, x: Array) -> tuple[float, Array]:
        return self.compute_value(x), self.compute_subgradient(x)

    def compute_subdifferential_bounds(self, x: Array) -> tuple[Array, Array] | None:
        """The lower and upper bounds of the subdifferential, if it is a box."""
        return (self.compute_subgradient(x),) * 2 if self.traits.is_smooth else None

    def project_onto_subdifferential(self, x: Array, g: Array) -> Array:
        """The subgradient nearest ``g``, from the bounds, from `decompose_subdifferential` or from an exact prox."""
        if (bounds := self.compute_subdifferential_bounds(x)) is not None:
            return bounds[0] if bounds[0] is bounds[1] else clip(g, *bounds)
        if self.has_composite_subdifferential:
            return project_onto_minkowski_sum(self.decompose_subdifferential(x), g)
        return estimate_nearest_subgradient(self.compute_prox, x, g)

    def decompose_subdifferential(self, x: Array) -> list[SubdifferentialTerm]:
        """The subdifferential as a sum of linear images of sets that are easy to project onto."""
        return [SubdifferentialTerm(lambda g: self.project_onto_subdifferential(x, g))]

    def compute_prox(self, v: Array, step: Array) -> Array:
        """The prox, exact if ``traits.has_prox``. The iterative prox also calls it on terms that do not decompose."""
        if not self.traits.is_smooth:
            raise ValueError(f"{self!r} has no practical prox: give it one, or use its subgradient")
        return load_prox_algorithms().compute_smooth_prox(self, v, step)

    # Curvature and smoothing.

    def get_gradient_lipschitz_constant(self) -> float | None:
        """A Lipschitz constant of the gradient, if one is known."""
        return None

    def compute_hessian_diagonal(self, x: Array) -> Array | None:
        """An approximation of the Hessian diagonal, if it is known."""
        return None

    def get_lipschitz_constant(self, x: Array) -> float:
        """A Lipschitz constant of the function itself, for variables like ``x``."""
        return math.inf

    def build_smooth_approximation(self, mu: float) -> Function:
        from proxkit.functions.duality import MoreauEnvelope

        if not (self.traits.has_prox or self.traits.is_smooth):
            raise ValueError(f"{self!r} has no practical smoothing without a prox: give it one, or use its subgradient")
        return MoreauEnvelope(self, mu) if self.traits.has_prox else self

    def compute_smoothing_error(self, mu: float, x: Array) -> float:
        return mu * self.get_lipschitz_constant(x) ** 2 / 2 if self.traits.has_prox else 0.0

    # The conjugate, if `traits.has_conjugate`.

    def compute_conjugate_value(self, y: Array) -> float:
        """``sup_x y'x - f(x)``, for ``y`` in the conjugate's domain. It is zero if ``f`` is homogeneous."""
        if self.traits.is_homogeneous:
            return 0.0
        raise NotImplementedError

    def project_onto_dual_domain(self, y: Array) -> Array:
        """A nearby point in the closure of the conjugate's domain."""
        return y

    def compute_dual_scaling(self, y: Array) -> float:
        """A ``t <= 1``, near the largest, at which ``t * y`` is in the conjugate's domain."""
        return 1.0


# The methods that catalog functions override to expose their formula.
_STRUCTURE_METHODS = (
    Function.scale_by,
    Function.shift_by,
    Function.negate_affine,
    Function.convert_to_composition,
    Function.convert_to_least_squares,
)


def _convert_to_function(operand: Any) -> Function | None:
    from proxkit.functions.constant import Constant

    if isinstance(operand, Function):
        return operand
    is_numeric = isinstance(operand, numbers.Number) or hasattr(operand, "ndim")
    return Constant(operand) if is_numeric else None


def _make_opaque(function: Function) -> Function:
    from proxkit.functions.opaque import OpaqueFunction

    return OpaqueFunction(function)


def _call_on_opaque(function: Function, method: Callable[..., Any], *arguments: Any) -> Any:
    return method(_make_opaque(function), *arguments)


def is_nonlinear_map(A: Any) -> bool:
    return callable(A) and not hasattr(A, "matvec")


def require_convex(function: Function, operation: str) -> None:
    if not all(term.traits.is_convex for term in function.terms):
        raise ValueError(f"{operation} needs a convex function, and {function!r} is not known to be convex")


def set_frozen_fields(function: Function, **fields: Any) -> None:
    """Store validated parameters on a frozen dataclass."""
    vars(function).update(fields)


def _scale_function(function: Function, factor: float) -> Function:
    """Scale ``function``, and record the origin of each term so that `Result.multiplier` can find it."""
    scaled = function.scale_by(factor)
    for term, original in zip(scaled.terms, function.terms, strict=False):
        if term is not original:
            set_frozen_fields(term, _unscaled_terms=[original, *get_unscaled_terms(original)])
    return scaled


def get_unscaled_terms(term: Function) -> list[Function]:
    """The terms of which ``term`` was built as a multiple."""
    return list(vars(term).get("_unscaled_terms", ()))


def refine_projection(function: Function, v: Array, projection: Array, project: Callable[[Array], Array]) -> Array:
    """Reproject ``projection``, computed from ``v`` by subtraction, if cancellation left it outside the domain."""
    for _ in range(3):
        if function.compute_violation(projection) == 0:
            break
        is_noise = norm(projection) <= 64 * get_epsilon(v) * norm(v) and function.compute_violation(projection * 0) == 0
        projection = projection * 0 if is_noise else project(projection)
    return projection


def infer_domain(function: Function, is_real: bool) -> Domain:
    """The domain that a function's elementwise parameters imply."""
    parameters = [array for array in function.get_elementwise_parameters().values() if hasattr(array, "shape")]
    shape = max((tuple(array.shape) for array in parameters), key=math.prod, default=None)
    return Domain(None, shape or None, any(map(is_complex, parameters)), is_real, find_device_array(parameters))


def has_user_callable(node: object) -> bool:
    """Whether a function, or any function nested in its attributes, wraps a user's callable."""
    if isinstance(node, tuple):
        return not isinstance(node, (Traits, Domain)) and any(map(has_user_callable, node))
    return isinstance(node, Function) and (node.wraps_user_callable or any(map(has_user_callable, vars(node).values())))


def _cast_result(result: Array, x: Array) -> Array:
    """A new array in the caller's precision."""
    if type(result) is type(x) is np.ndarray and result.dtype is x.dtype and result is not x:
        return result
    return get_namespace(x).asarray(result, dtype=x.dtype, copy=True if result is x else None)
