"""Generalized Jacobians of the exact proxes of the catalog and of its calculus, as linear maps.

The Jacobian of a prox is symmetric, so one map gives both directional derivatives and gradients. At a point where the
prox is not differentiable, the map is a limit of the Jacobians at nearby points.

References
----------
Lewis and Sendov (2001), Twice differentiable spectral functions.
Candès, Sing-Long and Trzasko (2013), Unbiased risk estimates for singular value thresholding and spectral estimators.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from proxkit.catalog import affine, cones, derived, entropic, group_norms, maxima, quadratic, sets, spectral, sum_rules
from proxkit.catalog.level_set import LevelSet
from proxkit.catalog.nonconvex import L0, MCP, SCAD, Cardinality, Rank
from proxkit.catalog.piecewise import PiecewiseLinearFunction
from proxkit.catalog.total_variation import TotalVariation1D
from proxkit.core.arrays import compute_inner, divide_or_zero, move_to_host, norm
from proxkit.core.root_finding import find_decreasing_root
from proxkit.core.types import Array, Floats, Indices, Mask
from proxkit.functions import addition, calculus, duality
from proxkit.functions.base import Function
from proxkit.functions.composition import Composed
from proxkit.functions.constant import Constant
from proxkit.functions.elastic_net import ZERO_FUNCTION, ElasticNetFunction
from proxkit.losses import hinge, huber, logistic, poisson

type LinearMap = Callable[[Floats], Floats]

_TIE_RTOL = 1e-8  # Closer singular values count as equal. It balances the cancellation and the truncation error.


class ProxPoint(NamedTuple):
    """``x = prox(v, step)``."""

    v: Floats
    step: Array
    x: Floats


def linearize_prox(f: Function, v: Floats, step: Array, x: Floats | None = None) -> LinearMap:
    """Return the Jacobian in ``v`` of the exact prox of ``f``. ``x`` is that prox, if it is already known."""
    require_builtin_function(f)
    rule = next((_RULES[cls] for cls in type(f).__mro__ if cls in _RULES), None)
    if rule is None:
        raise make_unsupported_error(f)
    return rule(f, ProxPoint(v, step, f.compute_prox(v, step) if x is None else x))


def make_unsupported_error(f: Function) -> ValueError:
    return ValueError(f"proxkit.torch cannot differentiate the prox of {f!r}, since its Jacobian is unknown")


def require_builtin_function(f: Function) -> None:
    """A user's subclass may override any formula of its parent."""
    if f.wraps_user_callable or not type(f).__module__.startswith("proxkit."):
        raise make_unsupported_error(f)


def _make_diagonal(diagonal: Array) -> LinearMap:
    return lambda g: diagonal * g


def _make_complement(jacobian: LinearMap) -> LinearMap:
    return lambda g: g - jacobian(g)


def _make_radial(factor: float, radial_factor: float, direction: Floats) -> LinearMap:
    """Scale by ``radial_factor`` along ``direction``, and by ``factor`` across it."""
    unit = divide_or_zero(direction, norm(direction))
    return lambda g: factor * g + (radial_factor - factor) * compute_inner(unit, g) * unit


def _restrict_to_hyperplane(jacobian: LinearMap, normal: Floats, axis: int | None = None) -> LinearMap:
    """The Jacobian after adding an active constraint with this ``normal``; with ``axis``, one for each slice."""
    image = jacobian(normal)
    curvature = (normal * image).sum(axis, keepdims=True)
    is_regular = curvature > 1e-14 * (normal * normal).sum(axis, keepdims=True)
    scaled_image = divide_or_zero(image, curvature * is_regular)
    return lambda g: jacobian(g) - scaled_image * (image * g).sum(axis, keepdims=True)


def _average_runs(is_run_start: Mask, g: Floats) -> Floats:
    """Replace each entry of ``g`` by the mean of its run, in C order."""
    labels = np.cumsum(is_run_start) - 1
    return (np.bincount(labels, g.ravel()) / np.bincount(labels))[labels].reshape(g.shape)


# Functions of the catalog.


def _linearize_separable(f: Function, point: ProxPoint) -> LinearMap:
    """The derivative is zero at a breakpoint, and ``1 / (1 + step * curvature)`` elsewhere."""
    with np.errstate(all="ignore"):
        bounds, curvature = f.compute_subdifferential_bounds(point.x), f.compute_hessian_diagonal(point.x)
        assert bounds is not None
        is_smooth = (bounds[0] == bounds[1]) & np.isfinite(bounds[0])
        return _make_diagonal(np.where(is_smooth, 1 / (1 + point.step * (0 if curvature is None else curvature)), 0.0))


def _linearize_folded_concave(f: Any, point: ProxPoint) -> LinearMap:
    """The curvature is ``-1 / width`` between the knots, where the prox never lies if ``step >= width``."""
    magnitudes, weight, width = np.abs(point.x), move_to_host(f.weight), f.gamma - f.first_knot
    is_concave = (f.first_knot * weight < magnitudes) & (magnitudes < f.gamma * weight) & (point.step < width)
    return _make_diagonal(((magnitudes > 0) | (weight == 0)) / (1 - is_concave * point.step / width))


def _linearize_affine_prox(f: Function, point: ProxPoint) -> LinearMap:
    offset = f.compute_prox(np.zeros_like(point.v), point.step)

    def apply_jacobian(g: Floats) -> Floats:
        if not 0 < (g_norm := norm(g)) < math.inf:
            return g * 0
        scale = (norm(offset) or g_norm) / g_norm  # Otherwise the subtraction would lose a small g.
        return (f.compute_prox(scale * g, point.step) - offset) / scale

    return apply_jacobian


def factorize_group_jacobian(f: Any, v: Floats, step: float) -> tuple[Floats, Floats, Indices]:
    """Return flat ``(c, u, labels)``. The Jacobian is ``diag(c)`` plus the outer product of ``u`` within each group."""
    norms = np.asarray(f.compute_group_norms(v))
    factors = np.where(f.weight == 0, 1.0, f.compute_shrinkage_factors(v, step))
    radial_scales = divide_or_zero(np.sqrt(1 - factors) * (factors > 0), norms)
    parts = factors, radial_scales, np.arange(norms.size).reshape(norms.shape)
    c, scales, labels = (np.broadcast_to(f.broadcast_to_entries(part, v), v.shape).ravel() for part in parts)
    return c, scales * v.ravel(), labels


def _linearize_group_norm(f: Function, point: ProxPoint) -> LinearMap:
    c, u, labels = factorize_group_jacobian(f, point.v, point.step)
    return lambda g: (c * g.ravel() + u * np.bincount(labels, u * g.ravel())[labels]).reshape(g.shape)


def _linearize_cubed_norm(f: Function, point: ProxPoint) -> LinearMap:
    curvature = 3 * point.step * norm(point.x)
    return _make_radial(1 / (1 + curvature), 1 / (1 + 2 * curvature), point.v)


def _linearize_l2_ball(f: Any, point: ProxPoint) -> LinearMap:
    if (v_norm := norm(point.v)) < f.radius:
        return _make_diagonal(1.0)
    return _make_radial(divide_or_zero(f.radius, v_norm), 0.0, point.v)


def _linearize_l1_ball(f: Any, point: ProxPoint) -> LinearMap:
    if np.abs(point.v).sum() < f.radius:
        return _make_diagonal(1.0)
    return _restrict_to_hyperplane(_make_diagonal(point.x != 0), np.sign(point.x))


def _linearize_simplex(f: Any, point: ProxPoint) -> LinearMap:
    is_free = (point.x > 0) & (point.x < getattr(f, "cap", math.inf))
    return _restrict_to_hyperplane(_make_diagonal(is_free), np.ones_like(point.x), getattr(f, "axis", None))


def _linearize_sum_largest(f: Any, point: ProxPoint) -> LinearMap:
    """The entries that the prox clips at a common threshold move together."""
    return _make_complement(linearize_prox(sets.CappedSimplex(f.k, 1.0), point.v / point.step, 1.0))


def _linearize_sorted_l1(f: Any, point: ProxPoint) -> LinearMap:
    """Average over each cluster of equal magnitudes, unless its weights are equal too, so that it is a coincidence."""
    order = np.argsort(-np.abs(point.x), axis=None, kind="stable")
    x = point.x.ravel()[order]
    is_run_start = np.diff(np.abs(x), prepend=np.inf) != 0
    labels = np.cumsum(is_run_start) - 1
    first_weights, last_weights = f.weights[is_run_start][labels], f.weights[np.roll(is_run_start, -1)][labels]
    is_run_start |= first_weights == last_weights
    signs, inverse_order = np.where(first_weights == 0, 1.0, np.sign(x)), np.argsort(order)
    return lambda g: (signs * _average_runs(is_run_start, signs * g.ravel()[order]))[inverse_order].reshape(g.shape)


def _linearize_piecewise_constant(x: Floats, axis: int, is_edge_free: Array) -> LinearMap:
    is_jump = np.moveaxis((np.diff(x, axis=axis) != 0) | is_edge_free, axis, -1)
    is_run_start = np.concatenate([np.ones((*is_jump.shape[:-1], 1), bool), is_jump], axis=-1)
    return lambda g: np.moveaxis(_average_runs(is_run_start, np.moveaxis(g, axis, -1)), -1, axis)


def _linearize_log_sum_exp(f: Any, point: ProxPoint) -> LinearMap:
    """The Hessian is ``(diag(p) - p p') / mu``, which the Sherman-Morrison formula inverts."""
    p, ratio = f.compute_subgradient(point.x), point.step / f.mu
    diagonal = 1 / (1 + ratio * p)
    u = diagonal * p
    return lambda g: diagonal * g + u * (ratio * compute_inner(u, g) / u.sum())


def _linearize_second_order_cone(f: Function, point: ProxPoint) -> LinearMap:
    height, radius = point.v[0], norm(point.v[1:])
    if radius <= abs(height):
        return _make_diagonal(float(height > 0))
    unit = np.append(0.0, point.v[1:] / radius)
    factor, head = (1 + height / radius) / 2, np.eye(1, len(unit))[0]
    ray = head + unit
    return lambda g: factor * (g - g[0] * head - (unit @ g) * unit) + (ray @ g) / 2 * ray


def _linearize_rotated_cone(f: Function, point: ProxPoint) -> LinearMap:
    def reflect_head(x: Floats) -> Floats:
        return np.append(np.array([x[0] + x[1], x[0] - x[1]]) * 0.5**0.5, x[2:])

    jacobian = linearize_prox(cones.SecondOrderCone(), reflect_head(point.v), 1.0)
    return lambda g: reflect_head(jacobian(reflect_head(g)))


def _linearize_exponential_cone(f: Function, point: ProxPoint) -> LinearMap:
    """On the curved boundary, the point moves freely along its ray, and against the curvature across it."""
    (r, s, t), normal = point.x, point.v - point.x
    if norm(normal) <= 1e-14 * norm(point.v):
        return _make_diagonal(1.0)
    if s <= 1e-14 * norm(point.v):
        return _make_diagonal(np.array([r < 0, False, t > 0]) & (np.abs(point.x) > 1e-14 * norm(point.v)))
    tangent = np.array([1.0, -r / s, 0.0])
    inverse = np.linalg.inv(np.eye(3) + max(normal[0], 0.0) / s * np.outer(tangent, tangent))
    return _restrict_to_hyperplane(lambda g: inverse @ g, normal)


def _linearize_spectral(f: Any, point: ProxPoint) -> LinearMap:
    """In the singular bases, the map scales each off-diagonal entry by a divided difference of the inner prox."""
    if f.symmetric:
        s, U = np.linalg.eigh((point.v + point.v.T) / 2)
        V = U
    else:
        U, s, Vh = np.linalg.svd(point.v, full_matrices=False)
        V = Vh.T
    z = f.inner.compute_prox(s, point.step)
    inner = linearize_prox(f.inner, s, point.step, z)
    J = np.array([inner(column) for column in np.eye(len(s))])

    def divide_with_limit(numerators: Floats, denominators: Floats, limits: Floats) -> Floats:
        is_tied = np.abs(denominators) <= _TIE_RTOL * np.abs(s).max()
        return np.where(is_tied, limits, numerators / np.where(is_tied, 1.0, denominators))

    derivatives = J.diagonal()
    means = (derivatives[:, None] + derivatives) / 2
    differences = divide_with_limit(z[:, None] - z, s[:, None] - s, means - J)
    sums = 0.0 if f.symmetric else divide_with_limit(z[:, None] + z, s[:, None] + s, means + J)
    ratios = 0.0 if f.symmetric else divide_with_limit(z, s, derivatives)

    def apply_jacobian(g: Floats) -> Floats:
        left, right = U.T @ g, g @ V
        core = left @ V
        scaled_core = differences * (core + core.T) / 2 + sums * (core - core.T) / 2
        np.fill_diagonal(scaled_core, J @ core.diagonal())
        outside = ((right - U @ core) * ratios) @ V.T + (U * ratios) @ (left - core @ V.T)
        return U @ scaled_core @ V.T + outside

    return apply_jacobian


# The calculus.


def _linearize_scaled(f: Any, point: ProxPoint) -> LinearMap:
    if not (f.factor or f.traits.has_restricted_domain):
        return _make_diagonal(1.0)
    return linearize_prox(f.inner, point.v, f.factor * point.step if f.factor else np.finfo(float).tiny.item(), point.x)


def _linearize_tight_frame(f: Any, point: ProxPoint) -> LinearMap:
    A, bound = f.A, f._frame_bound
    inner = _make_complement(linearize_prox(f.inner, f._apply_affine_map(point.v), point.step * bound))
    return lambda g: g - A.apply_adjoint(inner(A.apply_forward(g)), g) / bound


def _linearize_envelope(f: Any, point: ProxPoint) -> LinearMap:
    inner, fraction = linearize_prox(f.inner, point.v, point.step + f.mu), point.step / (point.step + f.mu)
    return lambda g: g + fraction * (inner(g) - g)


def _linearize_distance(f: Any, point: ProxPoint) -> LinearMap:
    projection = f.inner.compute_prox(point.v, 1.0)
    inner, residual = linearize_prox(f.inner, point.v, 1.0, projection), point.v - projection
    if (distance := norm(residual)) <= point.step:
        return inner
    shrinkage = _make_radial(1 - point.step / distance, 1.0, residual)
    return lambda g: (image := inner(g)) + shrinkage(g - image)


def _linearize_blocks(f: Any, point: ProxPoint) -> LinearMap:
    maps = f._map_blocks(lambda block: functools.partial(linearize_prox, block), *point)
    pairs = list(zip(maps, (indices for _, indices in f.blocks), strict=True))
    return lambda g: f._assemble_blocks([jacobian(g.ravel()[indices]) for jacobian, indices in pairs], g)


def _linearize_ridge_sum(f: Any, point: ProxPoint) -> LinearMap:
    curvature, center = map(move_to_host, f._get_ridge_parameters())
    divisor = 1 + point.step * curvature
    inner = linearize_prox(f.summands[0], (point.v + point.step * curvature * center) / divisor, point.step / divisor)
    return lambda g: inner(g) / divisor


def _linearize_linear_sum(f: Any, point: ProxPoint) -> LinearMap:
    return linearize_prox(f.summands[0], point.v - point.step * f.summands[1].compute_subgradient(point.v), point.step)


def _linearize_sequential_sum(f: Any, point: ProxPoint) -> LinearMap:
    z = f.summands[0].compute_prox(point.v, point.step)
    first, second = linearize_prox(f.summands[0], point.v, point.step, z), linearize_prox(f.summands[1], z, point.step)
    return lambda g: first(second(g))


def _linearize_on_slab(f: Function, slab: Any, point: ProxPoint) -> LinearMap:
    (v, step, _), normal = point, slab.get_normal_vector(point.v)

    def compute_product(multiplier: float) -> float:
        return compute_inner(normal, f.compute_prox(v - multiplier * normal, step))

    if slab.lower < (product := compute_product(0.0)) < slab.upper:
        return linearize_prox(f, v, step)
    target = min(max(product, slab.lower), slab.upper)
    estimate = (product - target) / compute_inner(normal, normal)
    multiplier = find_decreasing_root(lambda t: compute_product(t) - target, estimate) if estimate else 0.0
    return _restrict_to_hyperplane(linearize_prox(f, v - multiplier * normal, step), normal)


def _linearize_level_set(f: Any, point: ProxPoint) -> LinearMap:
    """The projection is the prox of ``inner`` at the step where the constraint is active."""
    if not (distance := norm(point.v - point.x)):
        return _make_diagonal(1.0)
    estimate = distance**2 / (abs(f.level) or 1.0)
    min_step = 1e-40 * estimate

    def compute_excess(step: float) -> float:
        return f.inner.compute_value(f.inner.compute_prox(point.v, max(step, min_step))) - f.level

    if compute_excess(0.0) <= 0:  # Only the domain of `inner` constrains the point.
        return linearize_prox(f.inner, point.v, min_step)
    jacobian = linearize_prox(f.inner, point.v, find_decreasing_root(compute_excess, estimate))
    return _restrict_to_hyperplane(jacobian, point.v - point.x)


_SEPARABLE_CLASSES = (
    ElasticNetFunction, PiecewiseLinearFunction, entropic.Poisson, entropic.KullbackLeibler, entropic.CrossEntropy,
    hinge.SquaredHinge, huber.Huber, logistic.Softplus, poisson.LogPoisson,
)  # fmt: skip
_AFFINE_PROX_CLASSES = affine.Affine, affine.Hankel, quadratic.LeastSquares, quadratic.Quadratic
_RULES: dict[type, Callable[[Any, ProxPoint], LinearMap]] = {
    **dict.fromkeys(_SEPARABLE_CLASSES, _linearize_separable),
    **dict.fromkeys(_AFFINE_PROX_CLASSES, _linearize_affine_prox),
    **dict.fromkeys([Constant, quadratic.Linear], lambda f, p: _make_diagonal(1.0)),
    **dict.fromkeys([sets.Simplex, sets.CappedSimplex], _linearize_simplex),
    **dict.fromkeys([MCP, SCAD], _linearize_folded_concave),
    L0: lambda f, p: _make_diagonal((p.x != 0) | (move_to_host(f.weight) == 0)),
    Cardinality: lambda f, p: _make_diagonal((p.x != 0) | (f.k >= p.x.size)),
    Rank: lambda f, p: _linearize_spectral(spectral.Spectral(Cardinality(f.r)), p),
    sets.L1Ball: _linearize_l1_ball,
    sets.L2Ball: _linearize_l2_ball,
    sets.LinfBall: lambda f, p: _make_diagonal(np.abs(p.v) < move_to_host(f.radius)),
    group_norms.GroupNorm: _linearize_group_norm,
    group_norms.CubedL2: _linearize_cubed_norm,
    maxima.LinfNorm: lambda f, p: _make_complement(linearize_prox(sets.L1Ball(p.step * f.weight), p.v, 1.0)),
    maxima.SumLargest: _linearize_sum_largest,
    maxima.SortedL1: _linearize_sorted_l1,
    maxima.LogSumExp: _linearize_log_sum_exp,
    TotalVariation1D: lambda f, p: _linearize_piecewise_constant(p.x, f.axis, f.weights == 0),
    cones.MonotoneCone: lambda f, p: _linearize_piecewise_constant(p.x, 0, False),
    cones.SecondOrderCone: _linearize_second_order_cone,
    cones.RotatedCone: _linearize_rotated_cone,
    cones.ExponentialCone: _linearize_exponential_cone,
    affine.Slab: lambda f, p: _linearize_on_slab(ZERO_FUNCTION, f, p),
    spectral.Spectral: _linearize_spectral,
    LevelSet: _linearize_level_set,
    derived.Distance: _linearize_distance,
    derived._BlockSeparableFunction: _linearize_blocks,
    calculus.Scaled: _linearize_scaled,
    calculus.Shifted: lambda f, p: linearize_prox(f.inner, p.v - move_to_host(f.c), p.step),
    Composed: _linearize_tight_frame,
    duality.Conjugate: lambda f, p: _make_complement(linearize_prox(f.inner, p.v / p.step, 1 / p.step)),
    duality.MoreauEnvelope: _linearize_envelope,
    addition.Sum: lambda f, p: linearize_prox(f.merged_function, *p),
    addition._OffsetSum: lambda f, p: linearize_prox(f.summands[0], *p),
    sum_rules._RidgeSum: _linearize_ridge_sum,
    sum_rules._LinearSum: _linearize_linear_sum,
    sum_rules._SequentialProxSum: _linearize_sequential_sum,
    sum_rules._SlabConstrainedSum: lambda f, p: _linearize_on_slab(f.summands[0], f.summands[1], p),
}
