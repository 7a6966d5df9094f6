"""Maxima, and functions of the sorted entries."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from proxkit.backends import get_backend
from proxkit.catalog.base_classes import (
    BoundedSupportFunction,
    CatalogFunction,
    Norm,
    ScalarWeightMixin,
    divide_by_weight,
)
from proxkit.catalog.entropic import x_log_y
from proxkit.catalog.iterative_prox import compute_smooth_prox
from proxkit.catalog.sets import CappedSimplex, L1Ball, project_onto_simplex
from proxkit.core import arrays, validation
from proxkit.core.convergence_warning import warn_unconverged
from proxkit.core.root_finding import find_decreasing_root
from proxkit.core.tolerances import EPS
from proxkit.core.types import Array
from proxkit.functions.addition import SumBase, combine_traits
from proxkit.functions.base import Domain, Function, Shape, Traits, set_frozen_fields
from proxkit.functions.calculus import DeferredFunction
from proxkit.functions.composition import Composed
from proxkit.functions.decomposition import sum_functions
from proxkit.functions.subdifferential import ArrayMap, SubdifferentialTerm


@dataclass(frozen=True)
class LinfNorm(ScalarWeightMixin, Norm):
    """``weight * max(|x|)``.

    Prox: by projection onto the L1 ball, exact, in a few passes.

    Parameters
    ----------
    weight : float, default=1.0
        Nonnegative multiplier.

    Examples
    --------
    >>> from proxkit import LinfNorm
    >>> LinfNorm().prox([3.0, -1.0])
    array([ 2., -1.])
    """

    weight: float = 1.0
    has_clustering_prox = True

    def compute_value(self, x: Array) -> float:
        return self.weight * arrays.compute_nonnegative_max(abs(x))

    def compute_subgradient(self, x: Array) -> Array:
        signs = arrays.get_namespace(x).where(abs(x) == arrays.compute_nonnegative_max(abs(x)), arrays.sign(x), x * 0)
        return signs * (self.weight / (arrays.sum_entries(abs(signs)) or 1.0))

    def compute_prox(self, v: Array, step: Array) -> Array:
        threshold = arrays.get_namespace(v).max(abs(v - L1Ball(step * self.weight).project(v)))
        return arrays.sign(v) * arrays.clip(abs(v), None, threshold)  # Clipping makes the ties exact.

    def get_lipschitz_constant(self, x: Array) -> float:
        return self.weight

    def project_onto_dual_domain(self, y: Array) -> Array:
        return L1Ball(self.weight).project(y)

    def compute_dual_norm(self, y: Array) -> float:
        return divide_by_weight(arrays.sum_entries(abs(y)), self.weight)


@dataclass(frozen=True, eq=False)
class SortedL1(Norm):
    """``sum(weights * sorted(|x|))``, both in decreasing order: the SLOPE penalty.

    Prox: a sort and isotonic regression, exact, O(n log n).

    Parameters
    ----------
    weights : array_like of shape (n,)
        Nonnegative, nonincreasing weights.

    Notes
    -----
    Bogdan, van den Berg, Sabatti, Su and Candès (2015), SLOPE: adaptive variable selection via convex optimization.

    Examples
    --------
    >>> from proxkit import SortedL1
    >>> SortedL1([2.0, 1.0]).prox([2.0, -5.0])
    array([ 1., -3.])
    """

    weights: Any
    has_clustering_prox = True

    def __post_init__(self) -> None:
        set_frozen_fields(self, weights=validation.validate_weights("weights", arrays.move_to_host(self.weights)))
        if np.ndim(weights := self.weights) != 1 or not len(weights) or np.count_nonzero(weights[1:] > weights[:-1]):
            raise ValueError("weights must be a nonincreasing vector, or the function is not convex")

    @functools.cached_property
    def domain(self) -> Domain:
        return Domain(len(self.weights), self.weights.shape)

    def _transform_sorted_magnitudes(self, x: Array, transform: ArrayMap) -> Array:
        """Apply ``transform`` to the magnitudes in decreasing order, then restore the order and the signs."""
        xp, magnitudes = arrays.get_namespace(x), arrays.flatten_array(abs(x))
        order = xp.argsort(-magnitudes)
        magnitudes = get_backend(x).scatter_permuted(transform(magnitudes[order]), order, out=magnitudes)
        return xp.reshape(magnitudes, x.shape) * arrays.sign(x)

    def _cast_weights(self, x: Array) -> Array:
        return get_backend(x).cast_operand(self.weights, x)

    def compute_value(self, x: Array) -> float:
        xp = arrays.get_namespace(x)
        return float(xp.sort(arrays.flatten_array(abs(x))) @ xp.flip(self._cast_weights(x)))

    def compute_subgradient(self, x: Array) -> Array:
        return self._transform_sorted_magnitudes(x, lambda _: self._cast_weights(x))

    def compute_prox(self, v: Array, step: Array) -> Array:
        weights, project = step * self._cast_weights(v), get_backend(v).project_isotonic
        return self._transform_sorted_magnitudes(v, lambda z: arrays.clip(project(z - weights, increasing=False), 0.0))

    def get_lipschitz_constant(self, x: Array) -> float:
        return arrays.norm(self.weights)

    def compute_dual_norm(self, y: Array) -> float:
        xp = arrays.get_namespace(y)
        sums, limits = map(xp.cumulative_sum, (xp.flip(xp.sort(arrays.flatten_array(abs(y)))), self._cast_weights(y)))
        if not self.weights[0]:
            return divide_by_weight(float(sums[-1]), 0.0)
        return arrays.compute_nonnegative_max(arrays.divide_or_zero(sums, limits))


@dataclass(frozen=True)
class SumLargest(BoundedSupportFunction):
    """The sum of the ``k`` largest entries; with ``k=1``, ``max(x)``.

    Prox: by projection onto the capped simplex, to rounding error, O(n) per root-finding step.

    Parameters
    ----------
    k : float, default=1
        Number of entries to sum, at least 1. Its fractional part is the weight of the next largest entry.

    Examples
    --------
    >>> from proxkit import SumLargest
    >>> SumLargest(2)([1.0, 5.0, 3.0])
    8.0
    """

    k: float = 1

    def __post_init__(self) -> None:
        k = validation.validate_number("k", self.k, min_value=1)
        set_frozen_fields(self, k=int(k) if k.is_integer() else k)

    def check_shape(self, shape: Shape) -> None:
        if self.k > math.prod(shape):
            raise ValueError(f"k={self.k} is more than the {math.prod(shape)} entries")

    def compute_value(self, x: Array) -> float:
        return CappedSimplex(self.k).compute_conjugate_value(x) if self.k > 1 else float(arrays.get_namespace(x).max(x))

    def compute_subgradient(self, x: Array) -> Array:
        xp = arrays.get_namespace(x)
        ranks = xp.argsort(xp.argsort(-arrays.flatten_array(x)))
        return xp.reshape(arrays.clip(self.k - xp.astype(ranks, x.dtype), 0.0, 1.0), x.shape)

    def compute_prox(self, v: Array, step: Array) -> Array:
        return v - (CappedSimplex(self.k * step, step).project(v) if self.k > 1 else project_onto_simplex(v, step))

    def project_onto_dual_domain(self, y: Array) -> Array:
        return CappedSimplex(self.k).project(y)

    def get_lipschitz_constant(self, x: Array) -> float:
        return self.k**0.5

    def build_smooth_approximation(self, mu: float) -> Function:
        return LogSumExp(mu) if self.k == 1 else super().build_smooth_approximation(mu)

    def compute_smoothing_error(self, mu: float, x: Array) -> float:
        return mu * math.log(math.prod(x.shape)) if self.k == 1 else super().compute_smoothing_error(mu, x)


@dataclass(frozen=True)
class CVaR(DeferredFunction):
    """The mean of the largest ``1 - level`` fraction of the entries: the conditional value at risk of losses ``x``.

    Prox: that of `SumLargest`.

    Parameters
    ----------
    level : float
        The confidence level, from 0 (the mean) to 1 (the maximum). The fraction need not be a whole number of entries.

    Notes
    -----
    Rockafellar and Uryasev (2000), Optimization of conditional value-at-risk.

    Examples
    --------
    >>> from proxkit import CVaR
    >>> CVaR(0.5)([1.0, 5.0, 3.0, 0.0])
    4.0
    """

    level: float
    traits = BoundedSupportFunction.traits._replace(is_deferred=True)
    domain = Domain(is_real=True)

    def __post_init__(self) -> None:
        set_frozen_fields(self, level=validation.validate_number("level", self.level, max_value=1))

    def build_specialization(self, x: Array) -> Function:
        size = math.prod(x.shape)
        count = max((1 - self.level) * size, 1)
        count = round(count) if abs(count - round(count)) <= 2 * EPS * size else count  # As in (1 - 0.95) * 100.
        return SumLargest(count).scale_by(1 / count)


@dataclass(frozen=True)
class LogSumExp(CatalogFunction):
    """``mu * log(sum(exp(x / mu)))``, which lies above ``max(x)`` by at most ``mu log(n)``.

    Prox: root finding on the normalizer, to rounding error, O(n) per step.

    Parameters
    ----------
    mu : float, default=1.0
        Positive temperature.

    Examples
    --------
    >>> from proxkit import LogSumExp
    >>> LogSumExp().grad([0.0, 0.0])
    array([0.5, 0.5])
    """

    mu: float = 1.0
    traits = Traits(is_smooth=True, has_prox=True, has_conjugate=True)

    def __post_init__(self) -> None:
        set_frozen_fields(self, mu=validation.validate_number("mu", self.mu, positive=True))

    def compute_value_and_subgradient(self, x: Array) -> tuple[float, Array]:
        max_entry = float(arrays.get_namespace(x).max(x))
        weights = arrays.get_namespace(x).exp((x - max_entry) / self.mu)
        return max_entry + self.mu * math.log(arrays.sum_entries(weights)), weights / arrays.sum_entries(weights)

    def compute_value(self, x: Array) -> float:
        return self.compute_value_and_subgradient(x)[0]

    def compute_subgradient(self, x: Array) -> Array:
        return self.compute_value_and_subgradient(x)[1]

    def compute_prox(self, v: Array, step: Array) -> Array:
        # Each entry decreases by mu * omega(z - lower - offset), and the decreases sum to the step.
        z, total = arrays.cast_to_double(v - arrays.get_namespace(v).max(v)) / self.mu, step / self.mu
        lower = -total - math.log(total) - 1  # Here the largest entry alone decreases by more than the step.
        omega = get_backend(v).compute_wright_omega
        offset = find_decreasing_root(lambda t: arrays.sum_entries(omega(z - lower - t)) - total, 1 + total)
        return v - self.mu * omega(z - (lower + offset))

    def get_gradient_lipschitz_constant(self) -> float:
        return 0.5 / self.mu

    def get_lipschitz_constant(self, x: Array) -> float:
        return 1.0

    def compute_conjugate_value(self, y: Array) -> float:
        return self.mu * arrays.sum_entries(x_log_y(y, y))

    def project_onto_dual_domain(self, y: Array) -> Array:
        return project_onto_simplex(y, 1.0)


class MaxAffine(Composed):
    """``max(A x + b)``.

    Prox: iterative.

    Parameters
    ----------
    A : array_like, sparse matrix or linear operator
        The slopes, one row per affine piece.
    b : float or array_like, default=0.0
        The intercepts.

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import MaxAffine
    >>> MaxAffine(np.array([[1.0], [-1.0]]), [0.0, 1.0])([-2.0])
    3.0
    """

    def __init__(self, A: Any, b: Any = 0.0) -> None:
        super().__init__(SumLargest(), A, -validation.validate_array("b", b, real=True))

    def __repr__(self) -> str:
        return f"MaxAffine({self.A!r})"


class _MonotoneComposition(Function):
    """An increasing convex function of the values of smooth convex pieces."""

    def __init__(self, outer: Function, functions: tuple[Function, ...]) -> None:
        set_frozen_fields(self, outer_function=outer, functions=functions)

    outer_function: Function
    functions: tuple[Function, ...]

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("functions are immutable")

    def __repr__(self) -> str:
        return f"{self.outer_function!r} of {list(self.functions)!r}"

    @functools.cached_property
    def traits(self) -> Traits:
        pieces, is_smooth = combine_traits(self.functions), self.outer_function.traits.is_smooth
        return Traits(
            is_smooth,
            has_restricted_domain=pieces.has_restricted_domain,
            is_deferred=pieces.is_deferred,
            is_convex=pieces.is_convex,
        )

    @functools.cached_property
    def domain(self) -> Domain:
        return SumBase(self.functions).domain

    def check_shape(self, shape: Shape) -> None:
        SumBase(self.functions).check_shape(shape)

    def specialize_for(self, x: Array) -> Function:
        if not self.traits.is_deferred:
            return self
        return _MonotoneComposition(self.outer_function, tuple(f.specialize_for(x) for f in self.functions))

    def _evaluate_functions(self, x: Array) -> Array:
        return np.array([f.compute_value(x) for f in self.functions])

    def compute_value(self, x: Array) -> float:
        values = self._evaluate_functions(x)
        return self.outer_function.compute_value(values) if np.isfinite(values).all() else math.inf

    def compute_violation(self, x: Array, rounding_error: Array = 0.0) -> float:
        return SumBase(self.functions).compute_violation(x, rounding_error)

    def project_onto_domain(self, x: Array) -> Array:
        return SumBase(self.functions).project_onto_domain(x)

    def _build_weighted_sum(self, weights: Array) -> Function:
        return sum_functions([f.scale_by(float(w)) for f, w in zip(self.functions, weights, strict=True) if w > 0])

    def _compute_weights(self, x: Array) -> Array:
        return self.outer_function.compute_subgradient(self._evaluate_functions(x))

    def compute_subgradient(self, x: Array) -> Array:
        return self._build_weighted_sum(self._compute_weights(x)).compute_subgradient(x)

    has_composite_subdifferential = True

    def decompose_subdifferential(self, x: Array) -> list[SubdifferentialTerm]:
        """The convex hull of the gradients of the active pieces."""
        if self.traits.is_smooth:
            return super().decompose_subdifferential(x)
        values, gradients = self._evaluate_functions(x), [f.compute_subgradient(x) for f in self.functions]
        scale = max(abs(values.max()), max(map(arrays.norm, gradients)) * arrays.norm(x))
        tol = 10 * (arrays.get_feasibility_rtol(x) * scale)
        active = [gradient for gradient, value in zip(gradients, values, strict=True) if value >= values.max() - tol]

        def apply_operator(weights: Array) -> Array:
            return sum(float(weight) * gradient for weight, gradient in zip(weights, active, strict=True))

        def apply_adjoint(g: Array) -> Array:
            return np.array([arrays.compute_inner(gradient, g) for gradient in active])

        project = functools.partial(project_onto_simplex, total=1.0)
        return [SubdifferentialTerm(project, apply_operator, apply_adjoint, math.hypot(*map(arrays.norm, active)))]

    def compute_prox(self, v: Array, step: Array) -> Array:
        """Maximize the dual over weights on the simplex by SLSQP. Its gradient is the vector of the pieces' values."""
        from scipy.optimize import minimize

        if self.traits.is_smooth:
            return compute_smooth_prox(self, v, step)
        x0 = self.project_onto_domain(v)
        initial_value = self.compute_value(x0)
        scale = step * max(arrays.norm(f.compute_subgradient(x0)) for f in self.functions) ** 2 or 1.0

        def solve_primal(weights: Array) -> Array:
            return compute_smooth_prox(self._build_weighted_sum(project_onto_simplex(weights, 1.0)), v, step)

        def evaluate_dual(weights: Array) -> tuple[float, Array]:
            values = self._evaluate_functions(z := solve_primal(weights)) - initial_value
            return -(weights @ values + arrays.compute_inner(z - v, z - v) / (2 * step)) / scale, -values / scale

        unit_sum = {"type": "eq", "fun": lambda w: w.sum() - 1, "jac": np.ones_like}
        w0, bounds, options = self._compute_weights(x0), [(0, 1)] * len(self.functions), {"ftol": 1e-18, "maxiter": 200}
        dual = minimize(
            evaluate_dual, w0, jac=True, method="SLSQP", bounds=bounds, constraints=unit_sum, options=options
        )
        values = self._evaluate_functions(z := solve_primal(dual.x))
        gap = values.max() - project_onto_simplex(dual.x, 1.0) @ values
        if gap > 1e-6 * (abs(values.max()) + arrays.compute_inner(z - v, z - v) / step):
            warn_unconverged("The prox of Max did not converge: check its pieces with proxkit.check.")
        return z

    def get_lipschitz_constant(self, x: Array) -> float:
        return max(f.get_lipschitz_constant(x) for f in self.functions)

    def build_smooth_approximation(self, mu: float) -> Function:
        if self.traits.is_smooth:
            return self
        return _MonotoneComposition(self.outer_function.build_smooth_approximation(mu), self.functions)

    def compute_smoothing_error(self, mu: float, x: Array) -> float:
        return 0.0 if self.traits.is_smooth else mu * math.log(len(self.functions))


class Max(_MonotoneComposition):
    """``max(f(x) for f in functions)``, of smooth convex pieces.

    Prox: iterative, on the dual weights of the pieces.

    Parameters
    ----------
    functions : sequence of Function
        One or more smooth functions.

    Examples
    --------
    >>> from proxkit import Linear, Max, SquaredL2
    >>> Max([SquaredL2(), Linear(3.0)])([2.0])
    6.0
    """

    def __init__(self, functions: Sequence[Function]) -> None:
        pieces = tuple(functions) if isinstance(functions, Sequence) else ()
        if not pieces or not all(isinstance(f, Function) and f.traits.is_smooth for f in pieces):
            raise ValueError("functions must be a list of one or more smooth functions, such as Smooth(fun, grad)")
        super().__init__(SumLargest(), pieces)
        set_frozen_fields(self, domain=self.domain)  # Raises early if the sizes of the pieces differ.

    def __repr__(self) -> str:
        return f"Max({list(self.functions)!r})"
