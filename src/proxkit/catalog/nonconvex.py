"""Non-convex functions with exact proxes. Where a prox has several minimizers, it returns the sparsest."""

from __future__ import annotations

import functools
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from proxkit.catalog.custom import Oracle, call_array_function, call_scalar_function
from proxkit.core import arrays, validation
from proxkit.core.types import Array
from proxkit.functions.base import Domain, Function, Shape, Traits, infer_domain, set_frozen_fields


class _SparsityPenalty(Function):
    """A sum of nondecreasing functions of the magnitudes of the entries."""

    weight: Any
    traits = Traits(is_separable=True, has_prox=True, is_convex=False)

    def __post_init__(self) -> None:
        set_frozen_fields(self, weight=validation.validate_weights("weight", self.weight))

    def get_elementwise_parameters(self) -> dict[str, Array]:
        return {"weight": self.weight}

    @functools.cached_property
    def domain(self) -> Domain:
        return infer_domain(self, is_real=False)

    def _broadcast_weight(self, x: Array) -> Array:
        return arrays.broadcast_like(arrays.cast_like(self.weight, abs(x)), abs(x))


@dataclass(frozen=True, eq=False)
class L0(_SparsityPenalty):
    """The sum of ``weight`` over the nonzero entries. It is not convex.

    Prox: hard thresholding at ``sqrt(2 step weight)``, O(n).

    Parameters
    ----------
    weight : float or array_like, default=1.0
        Nonnegative cost of a nonzero entry.

    Examples
    --------
    >>> from proxkit import L0
    >>> L0(2.0).prox([3.0, 1.5])
    array([3., 0.])
    """

    weight: Any = 1.0

    def scale_by(self, factor: float) -> Function:
        return L0(factor * self.weight)

    def compute_value(self, x: Array) -> float:
        return arrays.sum_entries(self._broadcast_weight(x) * arrays.sign(abs(x)))

    def compute_subgradient(self, x: Array) -> Array:
        return x * 0

    def compute_prox(self, v: Array, step: Array) -> Array:
        xp = arrays.get_namespace(v)
        return xp.where(abs(v) <= (2 * step * self._broadcast_weight(v)) ** 0.5, xp.zeros_like(v), v)


class _FoldedConcavePenalty(_SparsityPenalty):
    """Its slope is ``weight`` up to ``first_knot * weight``, and falls linearly to zero at ``gamma * weight``."""

    gamma: float
    first_knot = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        set_frozen_fields(self, gamma=validation.validate_number("gamma", self.gamma))
        if not self.gamma > self.first_knot:
            raise ValueError(f"gamma must be greater than {self.first_knot:g}, got {self.gamma:g}")

    def _compute_values(self, magnitudes: Array, weight: Array) -> Array:
        magnitudes = arrays.clip(magnitudes, None, self.gamma * weight)
        excess = arrays.clip(magnitudes - self.first_knot * weight, 0.0)
        return weight * magnitudes - excess**2 / (2 * (self.gamma - self.first_knot))

    def compute_value(self, x: Array) -> float:
        return arrays.sum_entries(self._compute_values(abs(x), self._broadcast_weight(x)))

    def compute_subgradient(self, x: Array) -> Array:
        weight = self._broadcast_weight(x)
        slopes = arrays.clip((self.gamma * weight - abs(x)) / (self.gamma - self.first_knot), 0.0)
        return arrays.sign(x) * arrays.clip(slopes, None, weight)

    def compute_prox(self, v: Array, step: Array) -> Array:
        xp, t, weight = arrays.get_namespace(v), abs(v), self._broadcast_weight(v)
        width, last = self.gamma - self.first_knot, self.gamma * weight
        step, soft = arrays.broadcast_like(step, t), arrays.clip(t - step * weight, 0.0)
        # Below the concavity limit the prox objective is convex, and the prox is continuous.
        firm = (width * t - step * last) / xp.where(step < width, width - step, xp.ones_like(t))
        continuous = arrays.clip(xp.maximum(soft, firm), None, t)
        # Above it the objective is concave between the knots, so one of the two outer pieces has the minimizer.
        low, high = xp.minimum(soft, self.first_knot * weight), xp.maximum(t, last)
        low_cost, high_cost = (step * self._compute_values(z, weight) + (z - t) ** 2 / 2 for z in (low, high))
        result = xp.where(step < width, continuous, xp.where(low_cost <= high_cost, low, high))
        return xp.where(result == t, v, arrays.sign(v) * result + 0.0)


@dataclass(frozen=True, eq=False)
class MCP(_FoldedConcavePenalty):
    """The minimax concave penalty: the sum of ``weight t - t^2 / (2 gamma)``, with ``t = min(|x|, gamma weight)``.

    Prox: firm thresholding, or hard thresholding for ``step >= gamma``, O(n).

    Parameters
    ----------
    weight : float or array_like, default=1.0
        Nonnegative slope at zero, which is ``alpha`` in the estimators.
    gamma : float, default=3.0
        Positive. The penalty is constant beyond ``gamma * weight``.

    Examples
    --------
    >>> from proxkit import MCP
    >>> MCP().prox([0.5, 2.0, 4.0])
    array([0. , 1.5, 4. ])
    """

    weight: Any = 1.0
    gamma: float = 3.0


@dataclass(frozen=True, eq=False)
class SCAD(_FoldedConcavePenalty):
    """The smoothly clipped absolute deviation: slope ``weight`` up to ``|x| = weight``, and then linearly down to zero.

    Prox: exact for every step, O(n).

    Parameters
    ----------
    weight : float or array_like, default=1.0
        Nonnegative slope at zero, which is ``alpha`` in the estimators.
    gamma : float, default=3.7
        Greater than 1. The penalty is constant beyond ``gamma * weight``.

    Examples
    --------
    >>> from proxkit import SCAD
    >>> SCAD().prox([0.5, 1.5, 4.0])
    array([0. , 0.5, 4. ])
    """

    weight: Any = 1.0
    gamma: float = 3.7
    first_knot = 1.0


class _NonconvexSet(Function):
    """The indicator of a closed set that is known by a projection."""

    traits = Traits(has_restricted_domain=True, is_indicator=True, has_prox=True, is_convex=False)

    @abstractmethod
    def project_onto_domain(self, x: Array) -> Array: ...

    def compute_value(self, x: Array) -> float:
        return 0.0

    def compute_subgradient(self, x: Array) -> Array:
        return x * 0

    def compute_violation(self, x: Array, rounding_error: Array = 0.0) -> float:
        return arrays.compute_significant_distance(x, self.project_onto_domain(x), rounding_error)

    def compute_prox(self, v: Array, step: Array) -> Array:
        return self.project_onto_domain(v)


@dataclass(frozen=True, eq=False)
class Cardinality(_NonconvexSet):
    """The indicator of the arrays with at most ``k`` nonzero entries. It is not convex.

    Prox: keeps the ``k`` largest magnitudes, and the first of any ties, O(n log n).

    Parameters
    ----------
    k : int
        The largest number of nonzero entries.

    Examples
    --------
    >>> from proxkit import Cardinality
    >>> Cardinality(2).prox([1.0, -3.0, 2.0])
    array([ 0., -3.,  2.])
    """

    k: int

    def __post_init__(self) -> None:
        set_frozen_fields(self, k=validation.validate_integer("k", self.k, min_value=0))

    def project_onto_domain(self, x: Array) -> Array:
        return self.compute_prox(x, 1.0)

    def compute_prox(self, v: Array, step: Array) -> Array:
        """Also exact for one step per entry."""
        xp = arrays.get_namespace(v)
        ranks = xp.argsort(xp.argsort(-arrays.flatten_array(abs(v) / step**0.5), stable=True))
        return xp.where(xp.reshape(ranks, v.shape) < self.k, v, xp.zeros_like(v))

    def compute_violation(self, x: Array, rounding_error: Array = 0.0) -> float:
        xp, excess = arrays.get_namespace(x), abs(x - self.project_onto_domain(x))
        return arrays.norm(xp.where(excess > rounding_error, excess, xp.zeros_like(excess)))


@dataclass(frozen=True, eq=False)
class Rank(_NonconvexSet):
    """The indicator of the matrices of rank at most ``r``. It is not convex.

    Prox: one SVD, truncated.

    Parameters
    ----------
    r : int
        The largest rank.

    Examples
    --------
    >>> from proxkit import Rank
    >>> abs(Rank(1).prox([[3.0, 0.0], [0.0, 1.0]]))
    array([[3., 0.],
           [0., 0.]])
    """

    r: int

    def __post_init__(self) -> None:
        set_frozen_fields(self, r=validation.validate_integer("r", self.r, min_value=0))

    def check_shape(self, shape: Shape) -> None:
        validation.require_matrix_shape(shape)

    def project_onto_domain(self, x: Array) -> Array:
        if self.r >= min(x.shape) or not validation.is_finite(x):
            return x
        U, s, Vh = arrays.get_namespace(x).linalg.svd(x, full_matrices=False)
        return (U[:, : self.r] * s[: self.r]) @ Vh[: self.r, :]


@dataclass(frozen=True, eq=False)
class Indicator(_NonconvexSet):
    """The indicator of a closed set, convex or not, that is known only by ``project(v)``.

    Prox: the given callable.

    Parameters
    ----------
    project : callable
        Maps an array to a nearest point of the set.

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import Indicator
    >>> Indicator(np.round).prox([0.2, 2.7])
    array([0., 3.])
    """

    project: Oracle
    wraps_user_callable = True

    def __post_init__(self) -> None:
        validation.require_callable("project", self.project)

    def project_onto_domain(self, x: Array) -> Array:
        return call_array_function("project", self.project, x)


@dataclass(frozen=True, eq=False)
class Prox(Function):
    """A term, convex or not, that is known by ``prox(v, step)``, such as a denoiser. Without ``fun`` its value is 0.

    Prox: the given callable.

    Parameters
    ----------
    prox : callable
        Maps ``(v, step)`` to an array of the same shape. For a denoiser, ``step`` is proportional to a noise variance.
    fun : callable, default=None
        The function of which ``prox`` is the exact prox, if there is one. It enables a line search.

    Examples
    --------
    >>> from proxkit import Prox
    >>> (3 * Prox(lambda v, step: v / (1 + step))).prox([8.0])
    array([2.])
    """

    prox_oracle: Oracle
    fun: Oracle | None
    wraps_user_callable = True

    def __init__(self, prox: Oracle, fun: Oracle | None = None) -> None:
        validation.require_callable("prox", prox)
        if fun is not None:
            validation.require_callable("fun", fun)
        set_frozen_fields(self, prox_oracle=prox, fun=fun)

    @property
    def traits(self) -> Traits:
        return Traits(has_prox=True, is_convex=False, has_value=self.fun is not None)

    def compute_value(self, x: Array) -> float:
        return 0.0 if self.fun is None else call_scalar_function("fun", self.fun, x)

    def compute_prox(self, v: Array, step: Array) -> Array:
        return call_array_function("prox", self.prox_oracle, v, step)
