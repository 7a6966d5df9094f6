"""The standard form of each catalog function. Each conversion adds ``weight * f(z)`` to a builder."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from proxkit.canonical.standard_form.affine_map import AffineMap
from proxkit.canonical.standard_form.builder import FormBuilder, UnsupportedTermError
from proxkit.canonical.standard_form.epigraph import EpigraphBuilder, finish_constraints
from proxkit.catalog import affine, cones, derived, entropic, group_norms, maxima, piecewise, quadratic, sets
from proxkit.catalog.elastic_net import L1, SquaredL2
from proxkit.catalog.iterative_prox import IterativeProxFunction
from proxkit.catalog.level_set import LevelSet
from proxkit.catalog.product_cones import SecondOrderCones
from proxkit.catalog.total_variation import TotalVariation1D
from proxkit.core.types import Array, Floats, Indices
from proxkit.engines.interior_point.smooth import PositiveTerm, SmoothOracle, SmoothTerm
from proxkit.functions.addition import SumBase
from proxkit.functions.base import Function
from proxkit.functions.calculus import Scaled, Shifted
from proxkit.functions.composition import Composed
from proxkit.functions.constant import Constant
from proxkit.functions.duality import MoreauEnvelope
from proxkit.functions.elastic_net import ElasticNetFunction
from proxkit.linalg.kkt.base import Matrix
from proxkit.linops.builtin import Difference
from proxkit.linops.operators import Operator
from proxkit.losses import hinge, huber, logistic, multinomial, poisson, smooth_loss, weighted

INF = math.inf
_MAX_SORTED_ROWS = 200_000


def add_function(f: Function, z: AffineMap, weight: float, builder: FormBuilder) -> None:
    for term in f.terms:  # A user's subclass of a catalog function appears here as an opaque function.
        _convert(*unwrap_function(term, z, weight), builder)


def unwrap_function(f: Function, z: AffineMap, weight: float) -> tuple[Function, AffineMap, float]:
    """Move scalings, shifts and linear maps from ``f`` into ``z`` and ``weight``."""
    while isinstance(f, Scaled | Shifted | Composed):
        if isinstance(f, Scaled):
            weight *= f.factor
        else:
            z = z.subtract(f.c) if isinstance(f, Shifted) else _apply_operator(f.A, z).subtract(f.b)
        f = f.inner.terms[0] if len(f.inner.terms) == 1 else f.inner
    return f, z, weight


def _get_matrix(operator: Operator) -> Matrix:
    if (matrix := operator.convert_to_matrix()) is None:
        raise UnsupportedTermError(f"{operator!r} has no explicit matrix, or too large a one")
    return matrix


def _apply_operator(operator: Operator, z: AffineMap) -> AffineMap:
    return z.premultiply(_get_matrix(operator), operator.dimsd)


def _make_constant(z: AffineMap, value: float) -> AffineMap:
    return AffineMap(sp.csr_array((1, z.matrix.shape[1])), np.array([-value]), (1,))


def _sum_groups(z: AffineMap, labels: Indices) -> AffineMap:
    if not labels.any():
        return z.premultiply(np.ones((1, z.size)))
    return z.premultiply(sp.csr_array((np.ones(z.size), (labels, np.arange(z.size)))))


def _label_slices(shape: tuple[int, ...], axes: Array) -> Indices:
    """Label the entries so that those that differ only along ``axes`` share a label. None means all axes."""
    if axes is None:
        return np.zeros(math.prod(shape), int)
    reduced = np.zeros(shape, bool).any(axis=tuple(np.atleast_1d(axes)), keepdims=True)
    return np.broadcast_to(np.arange(reduced.size).reshape(reduced.shape), shape).ravel()


@functools.singledispatch
def _convert(f: Function, z: AffineMap, weight: Array, builder: FormBuilder) -> None:
    if weight or f.traits.has_restricted_domain:
        name = type(getattr(f, "inner", f) if type(f).__name__ == "OpaqueFunction" else f).__name__
        raise UnsupportedTermError(f"{name} is not piecewise linear-quadratic, second-order conic or separable smooth")


@_convert.register
def _convert_sum(f: SumBase, z: AffineMap, weight: float, builder: FormBuilder) -> None:
    for term in f.summands:
        add_function(term, z, weight, builder)


@_convert.register
def _convert_iterative(f: IterativeProxFunction, z: AffineMap, weight: float, builder: FormBuilder) -> None:
    add_function(f.inner, z, weight, builder)


@_convert.register
def _convert_blocks(f: derived._BlockSeparableFunction, z: AffineMap, weight: float, builder: FormBuilder) -> None:
    for function, indices in f.blocks:
        add_function(function, z.select(indices), weight, builder)


# Piecewise linear-quadratic functions.


@_convert.register
def _convert_elastic_net(f: ElasticNetFunction, z: AffineMap, weight: float, builder: FormBuilder) -> None:
    if f.l1 is not None:
        builder.add_pieces(z, 0.0, -weight * z.broadcast(f.l1), weight * z.broadcast(f.l1))
    if f.l2 is not None:
        builder.add_squares(z, weight * z.broadcast(f.l2))
    if f.lower is not None or f.upper is not None:
        lower, upper = -INF if f.lower is None else f.lower, INF if f.upper is None else f.upper
        builder.add_bounds(z, z.broadcast(lower), z.broadcast(upper))


@_convert.register
def _convert_piecewise(f: piecewise.PiecewiseLinearFunction, z: AffineMap, weight: Array, builder: FormBuilder) -> None:
    (first, last), (left, right) = f.breakpoints, f.piece_slopes
    if first == last:
        return builder.add_pieces(z, first, weight * left, weight * right)
    builder.add_pieces(z, first, weight * left, 0.0)
    builder.add_pieces(z, last, 0.0, weight * right)


@_convert.register
def _convert_huber(f: huber.Huber, z: AffineMap, weight: Array, builder: FormBuilder) -> None:
    builder.add_pieces(z, 0.0, -weight * f.delta, weight * f.delta, np.divide(1, weight))


@_convert.register
def _convert_squared_hinge(f: hinge.SquaredHinge, z: AffineMap, weight: Array, builder: FormBuilder) -> None:
    builder.add_pieces(z, 1.0, -INF, 0.0, np.divide(0.5, weight))


@_convert.register
def _convert_weighted(f: weighted._SampleWeightedLoss, z: AffineMap, weight: float, builder: FormBuilder) -> None:
    if isinstance(f.inner, piecewise.PiecewiseLinearFunction | huber.Huber | hinge.SquaredHinge):
        return _convert(f.inner, z, weight * z.broadcast(f.weights), builder)
    raise UnsupportedTermError("a smooth loss with sample weights is not supported")


@_convert.register
def _convert_constant(f: Constant, z: AffineMap, weight: float, builder: FormBuilder) -> None:
    builder.constant += weight * f.value


@_convert.register
def _convert_linear(f: quadratic.Linear, z: AffineMap, weight: float, builder: FormBuilder) -> None:
    builder.add_linear(z, weight * z.broadcast(f.c))


@_convert.register
def _convert_quadratic(f: quadratic.Quadratic, z: AffineMap, weight: float, builder: FormBuilder) -> None:
    builder.add_quadratic_form(z, weight * _get_matrix(f.Q))
    builder.add_linear(z, weight * f.q)


@_convert.register
def _convert_variation(f: TotalVariation1D, z: AffineMap, weight: float, builder: FormBuilder) -> None:
    differences = _apply_operator(Difference(z.shape, axis=f.axis), z)
    slopes = weight * differences.broadcast(f.weights)
    builder.add_pieces(differences, 0.0, -slopes, slopes)


@_convert.register
def _convert_envelope(f: MoreauEnvelope | derived.Distance, z: AffineMap, weight: float, builder: FormBuilder) -> None:
    nearest = replace(builder.add_variables(z.size, z), shape=z.shape)
    add_function(f.inner, nearest, weight, builder)
    penalty = group_norms.L2Norm() if isinstance(f, derived.Distance) else SquaredL2(0.5 / f.mu)
    add_function(penalty, z.add(nearest.negate()), weight, builder)


# Maxima. Each needs one auxiliary variable, the threshold.


def _add_largest(parts: list[AffineMap], count: float, weight: float, builder: FormBuilder) -> None:
    """Add the sum of the ``count`` largest entries: the minimum of ``count * t + sum(max(z - t, 0))`` over ``t``."""
    threshold = builder.add_variables(1, parts[0])
    builder.add_linear(threshold, np.array([weight * count]))
    for z in parts:
        if count == 1:
            builder.add_bounds(z.add(threshold.negate()), -INF, 0.0)
        else:
            builder.add_pieces(z.add(threshold.negate()), 0.0, 0.0, weight)


@_convert.register
def _convert_largest(f: maxima.SumLargest, z: AffineMap, weight: float, builder: FormBuilder) -> None:
    if f.k >= z.size:
        builder.add_linear(z, np.full(z.size, weight))
    elif weight:
        _add_largest([z], f.k, weight, builder)


@_convert.register
def _convert_sorted(f: maxima.LinfNorm | maxima.SortedL1, z: AffineMap, weight: float, builder: FormBuilder) -> None:
    """A sorted norm is a nonnegative combination of the sums of the k largest magnitudes."""
    weights = np.eye(1, z.size)[0] * f.weight if isinstance(f, maxima.LinfNorm) else np.broadcast_to(f.weights, z.size)
    drops = weight * (weights[:-1] - weights[1:])
    if np.count_nonzero(drops) * z.size > max(_MAX_SORTED_ROWS, z.size):
        raise UnsupportedTermError(f"SortedL1 would need {z.size} rows for each of its distinct weights")
    builder.add_pieces(z, 0.0, -weight * weights[-1], weight * weights[-1])
    for index in np.flatnonzero(drops).tolist():
        _add_largest([z, z.negate()], index + 1, drops[index], builder)


@_convert.register
def _convert_maximum(f: maxima._MonotoneComposition, z: AffineMap, weight: float, builder: FormBuilder) -> None:
    bounds = builder.add_variables(len(f.functions), z)
    add_function(f.outer_function, bounds, weight, builder)
    _add_sublevel_sets(f.functions, z, bounds, builder)


# Sets.


def _add_sublevel_sets(functions: Sequence[Function], z: AffineMap, bounds: AffineMap, builder: FormBuilder) -> None:
    epigraphs = [EpigraphBuilder(builder, bounds.select(np.array([index]))) for index in range(len(functions))]
    for f, epigraph in zip(functions, epigraphs, strict=True):
        add_function(f, z, 1.0, epigraph)
    finish_constraints(epigraphs)


@_convert.register
def _convert_level_set(f: LevelSet, z: AffineMap, weight: float, builder: FormBuilder) -> None:
    _add_sublevel_sets([f.inner], z, _make_constant(z, f.level), builder)


@_convert.register
def _convert_rows(f: affine.Affine | affine.Slab, z: AffineMap, weight: float, builder: FormBuilder) -> None:
    add_function(f.convert_to_row_bounds(np.zeros(z.shape)), z, weight, builder)


@_convert.register
def _convert_simplex(f: sets.Simplex | sets.CappedSimplex, z: AffineMap, weight: float, builder: FormBuilder) -> None:
    cap, axis = (f.cap, None) if isinstance(f, sets.CappedSimplex) else (INF, f.axis)
    builder.add_bounds(z, 0.0, cap)
    builder.add_bounds(_sum_groups(z, _label_slices(z.shape, axis)), f.total, f.total)


@_convert.register
def _convert_box(f: sets.LinfBall, z: AffineMap, weight: float, builder: FormBuilder) -> None:
    builder.add_bounds(z, -z.broadcast(f.radius), z.broadcast(f.radius))


@_convert.register
def _convert_ball(f: sets.L1Ball | sets.L2Ball, z: AffineMap, weight: float, builder: FormBuilder) -> None:
    if not f.radius:
        builder.add_bounds(z, 0.0, 0.0)
    elif isinstance(f, sets.L2Ball):
        builder.add_cone_constraints(z, np.zeros(z.size, int), _make_constant(z, f.radius))
    else:
        _add_sublevel_sets([L1()], z, _make_constant(z, f.radius), builder)


@_convert.register
def _convert_cone(f: cones.SecondOrderCone, z: AffineMap, weight: float, builder: FormBuilder) -> None:
    if isinstance(f, cones.RotatedCone):
        z = z.premultiply(sp.block_diag([np.array([[1, 1], [1, -1]]) * 0.5**0.5, sp.eye_array(z.size - 2)], "csr"))
    if z.size == 1:
        return builder.add_bounds(z, 0.0, INF)
    builder.add_cone_constraints(z.select(np.arange(1, z.size)), np.zeros(z.size - 1, int), z.select(np.arange(1)))


@_convert.register
def _convert_cones(f: SecondOrderCones, z: AffineMap, weight: float, builder: FormBuilder) -> None:
    tails, labels = np.delete(np.arange(z.size), f.heads), np.arange(len(f.sizes)).repeat(f.sizes - 1)
    builder.add_cone_constraints(z.select(tails), labels, z.select(f.heads))
    if (f.sizes == 1).any():
        builder.add_bounds(z.select(f.heads[f.sizes == 1]), 0.0, INF)


@_convert.register
def _convert_monotone(f: cones.MonotoneCone, z: AffineMap, weight: float, builder: FormBuilder) -> None:
    if z.size > 1:
        builder.add_bounds(_apply_operator(Difference(z.size), z), *((0.0, INF) if f.increasing else (-INF, 0.0)))


@_convert.register
def _convert_group_norm(f: group_norms.GroupNorm, z: AffineMap, weight: float, builder: FormBuilder) -> None:
    if isinstance(f, group_norms._LabeledGroupNorm):
        return builder.add_norms(z, f.labels, weight * f.weight)
    labels = _label_slices(z.shape, f.axis if isinstance(f, group_norms.L21) else None)
    builder.add_norms(z, labels, np.full(labels.max() + 1, weight * f.weight))


# Smooth functions.


def _add_smooth(f: SmoothOracle, z: AffineMap, weight: float, builder: FormBuilder) -> None:
    term = SmoothTerm(builder.add_rows(z, is_shared=False), z.offset, f, z.shape, weight, np.ones(z.size))
    builder.add_term(term, (z, np.arange(z.size), slice(None)))


def _add_positive(z: AffineMap, is_entropy: bool, weights: Floats, references: Floats, builder: FormBuilder) -> None:
    kept = np.flatnonzero(weights)
    builder.add_bounds(z, np.where(weights > 0, -INF, 0.0), INF)
    if len(kept):
        term = PositiveTerm(
            builder.add_rows(z)[kept], z.offset[kept], is_entropy, weights[kept], np.log(references[kept])
        )
        builder.add_term(term, (z, kept, slice(None)))


@_convert.register
def _convert_smooth(
    f: logistic.Softplus | poisson.LogPoisson | smooth_loss._ScalarFunction,
    z: AffineMap,
    weight: float,
    builder: FormBuilder,
) -> None:
    if weight:
        _add_smooth(f, z, weight, builder)


def _add_log_sum_exp(z: AffineMap, labels: Indices, weight: float, builder: FormBuilder) -> None:
    """``logsumexp(z)`` is the minimum of ``t - 1 + sum(exp(z - t))`` over ``t``."""
    shifts = builder.add_variables(int(labels.max()) + 1, z)
    builder.add_linear(shifts.subtract(1.0), np.full(shifts.size, weight))
    _add_smooth(poisson.LogPoisson(), z.add(shifts.select(labels).negate()), weight, builder)


@_convert.register
def _convert_soft_maximum(f: maxima.LogSumExp, z: AffineMap, weight: float, builder: FormBuilder) -> None:
    if weight:
        scaled = z.premultiply(sp.eye_array(z.size, format="csr") / f.mu)
        _add_log_sum_exp(scaled, np.zeros(z.size, int), weight * f.mu, builder)


@_convert.register
def _convert_softmax(f: multinomial.SoftmaxLoss, z: AffineMap, weight: float, builder: FormBuilder) -> None:
    if np.ndim(f.weights):
        raise UnsupportedTermError("a smooth loss with sample weights is not supported")
    if weight := weight * f.weights:
        builder.add_linear(z, -weight * (f.labels[:, None] == np.arange(z.shape[1])).ravel())
        _add_log_sum_exp(z, _label_slices(z.shape, 1), weight, builder)


@_convert.register
def _convert_poisson(f: entropic.Poisson, z: AffineMap, weight: float, builder: FormBuilder) -> None:
    builder.add_linear(z, np.full(z.size, weight * f._linear_coefficient))
    _add_positive(z, False, weight * z.broadcast(f.counts), np.ones(z.size), builder)


@_convert.register
def _convert_cross_entropy(f: entropic.CrossEntropy, z: AffineMap, weight: float, builder: FormBuilder) -> None:
    _add_positive(z, False, weight * z.broadcast(f.p), np.ones(z.size), builder)
    _add_positive(z.negate().subtract(-1.0), False, weight * (1 - z.broadcast(f.p)), np.ones(z.size), builder)


@_convert.register
def _convert_entropy(f: entropic.KullbackLeibler, z: AffineMap, weight: float, builder: FormBuilder) -> None:
    builder.constant += weight * f.compute_value(np.zeros(z.shape))
    _add_positive(z, True, np.full(z.size, weight), z.broadcast(f.reference), builder)
