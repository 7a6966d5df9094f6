"""The prox in a diagonal metric, ``argmin_x f(x) + sum((x - v)^2 / (2 steps))``, on the device of ``v``.

References
----------
Moré and Sorensen (1983), Computing a trust region step: Newton's method for the secular equation.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from proxkit.catalog import sum_rules
from proxkit.catalog.affine import Slab
from proxkit.catalog.group_norms import GroupNorm, L2Norm
from proxkit.catalog.sets import L1Ball, L2Ball, Simplex
from proxkit.core.arrays import cast_like, move_to_host
from proxkit.functions.addition import Sum
from proxkit.functions.base import Function
from proxkit.functions.calculus import Scaled, Shifted

type MetricProx = Callable[[Tensor, Tensor], Tensor]

_MAX_NEWTON_STEPS = 100
_MAX_INNER_STEPS = 30


def compute_euclidean_prox(f: Function, specialized: Function, v: Tensor, step: float) -> Tensor:
    """The prox with one step size. Without a formula for the device, the host's solvers compute it."""
    if specialized.traits.has_prox:
        return specialized.compute_prox(v, step)
    return cast_like(f.prox(move_to_host(v), step), v)


def find_metric_prox(f: Any) -> MetricProx | None:
    """Return the exact prox of ``f`` as a function of ``(v, steps)``, or None if it has no formula."""
    if not f.traits.has_prox:
        return None
    if f.traits.is_separable:
        return f.compute_prox
    if not type(f).__module__.startswith("proxkit."):  # A user's subclass may override any formula.
        return None
    if isinstance(f, Sum):
        return find_metric_prox(f.merged_function)
    if isinstance(f, Scaled | Shifted) and (inner := find_metric_prox(f.inner)):
        if isinstance(f, Shifted):
            return lambda v, steps: inner(v - cast_like(f.c, v), steps) + cast_like(f.c, v)
        return lambda v, steps: inner(v, (f.factor * steps).clamp(min=torch.finfo(v.dtype).tiny))
    if hasattr(f, "summands"):
        return _find_sum_prox(f)
    rule = next((rule for cls, rule in _RULES.items() if isinstance(f, cls)), None)
    return None if rule is None else lambda v, steps: rule(f, v.double(), steps.double()).to(v.dtype)


def _find_sum_prox(f: Any) -> MetricProx | None:
    """The sum rules that hold in any diagonal metric."""
    first, second = f.summands
    if isinstance(f, sum_rules._SlabConstrainedSum):
        return f.compute_prox if first.traits.is_separable else None
    if (inner := find_metric_prox(first)) is None:
        return None
    if isinstance(f, sum_rules._LinearSum):
        return lambda v, steps: inner(v - steps * second.compute_subgradient(v), steps)
    if isinstance(f, sum_rules._RidgeSum):
        curvature = f._get_ridge_parameters()[0]  # A number, since the first term is not separable.
        return lambda v, steps: inner(second.compute_prox(v, steps), steps / (1 + curvature * steps))
    if isinstance(f, sum_rules._SequentialProxSum) and first.traits.is_separable:
        outer = find_metric_prox(second)
        return None if outer is None else lambda v, steps: outer(inner(v, steps), steps)
    return None


def _solve_secular_equations(f: GroupNorm, numerators: Tensor, offsets: Tensor) -> Tensor:
    """For each group of ``f``, return on its entries the least ``r >= 0`` with ``|numerators / (offsets + r)| <= 1``.

    The reciprocal of that norm is concave and increasing in ``r``, so Newton's iterates from zero increase to the root.
    """
    roots = torch.zeros_like(f.compute_group_norms(numerators))
    for _ in range(_MAX_NEWTON_STEPS):
        denominators = offsets + f.broadcast_to_entries(roots, offsets)
        norms = f.compute_group_norms(ratios := numerators / denominators)
        if not (norms > 1 + 1e-13).any():
            break
        slopes = (f.compute_group_norms(ratios / denominators.sqrt()) / norms) ** 2
        roots = roots + torch.where(norms > 1, (norms - 1) / slopes, 0.0)
    return f.broadcast_to_entries(roots, offsets)


def _shrink_groups(f: GroupNorm, v: Tensor, steps: Tensor) -> Tensor:
    """A group with norm ``r`` at the solution is ``v r / (r + weight steps)``."""
    weight = cast_like(f.weight, v)
    thresholds = steps * (weight if isinstance(weight, float) else f.broadcast_to_entries(weight, v))
    is_penalized = thresholds > 0
    thresholds = torch.where(is_penalized, thresholds, 1.0)
    norms = _solve_secular_equations(f, v * is_penalized, thresholds)
    return torch.where(is_penalized, v * (norms / (norms + thresholds)), v)


def _project_onto_l2_ball(f: L2Ball, v: Tensor, steps: Tensor) -> Tensor:
    if not f.radius:
        return v * 0
    multiplier = _solve_secular_equations(L2Norm(), v / (steps * f.radius), 1 / steps)
    return f.project(v / (1 + multiplier * steps))


def _project_onto_simplex(f: Simplex, v: Tensor, steps: Tensor) -> Tensor:
    """The solution is ``max(v - threshold * steps, 0)``, and sorting ``v / steps`` gives the threshold."""
    values, weights = (x.flatten() if f.axis is None else x.movedim(f.axis, -1) for x in (v, steps))
    order = (values / weights).argsort(descending=True)
    thresholds = (values.gather(-1, order).cumsum(-1) - f.total) / weights.gather(-1, order).cumsum(-1)
    x = (values - thresholds.amax(-1, keepdim=True) * weights).clamp(min=0.0)
    return x.reshape(v.shape) if f.axis is None else x.movedim(-1, f.axis)


def _project_onto_l1_ball(f: L1Ball, v: Tensor, steps: Tensor) -> Tensor:
    return torch.where(
        v.abs().sum() <= f.radius, v, _project_onto_simplex(Simplex(f.radius), v.abs(), steps) * v.sign()
    )


def _project_onto_slab(f: Slab, v: Tensor, steps: Tensor) -> Tensor:
    normal = f.get_normal_vector(v)
    product = (normal * v).sum()
    return v + steps * normal * ((product.clamp(f.lower, f.upper) - product) / (steps * normal**2).sum())


_RULES: dict[type, Callable[[Any, Tensor, Tensor], Tensor]] = {
    GroupNorm: _shrink_groups,
    L2Ball: _project_onto_l2_ball,
    L1Ball: _project_onto_l1_ball,
    Simplex: _project_onto_simplex,
    Slab: _project_onto_slab,
}


def approximate_metric_prox(prox: Callable[[Tensor, float], Tensor], v: Tensor, steps: Tensor, start: Tensor) -> Tensor:
    """Take FISTA steps from ``start`` with a Euclidean ``prox``. They return ``start`` if it is the exact solution."""
    step = float(steps.min())
    x = extrapolated = start
    first_change = math.nan
    for k in range(_MAX_INNER_STEPS):
        previous, x = x, prox(extrapolated - (step / steps) * (extrapolated - v), step)
        change = float((x - extrapolated).norm())
        first_change = first_change if k else change
        if change <= 1e-3 * first_change:
            break
        extrapolated = x + k / (k + 3) * (x - previous)
    return x
