"""Conversion of a total-variation objective to the input of the restoration engine."""

from typing import NamedTuple

import numpy as np

from proxkit.canonical.composite import CompositeProblem, partition_terms
from proxkit.canonical.matching import is_mask_of, match_least_squares
from proxkit.catalog.total_variation import match_total_variation, match_truncated_variation
from proxkit.core.arrays import get_namespace, make_zeros, move_to_device
from proxkit.core.types import Array
from proxkit.engines.total_variation.engine import RestorationProblem, can_deblur
from proxkit.functions.base import Function
from proxkit.functions.decomposition import merge_terms
from proxkit.functions.elastic_net import ElasticNetFunction
from proxkit.linops.builtin import Convolution


class RestorationForm(NamedTuple):
    """The objective is ``scale`` times that of ``restoration``, plus ``constant``."""

    restoration: RestorationProblem
    scale: float
    constant: float


def canonicalize_restoration(problem: CompositeProblem) -> RestorationForm | None:
    """Match total variation, scalar bounds, and least squares of the identity, a mask or a convolution.

    With CVXPY's truncated total variation, fixed pixels may replace the least-squares term.
    """
    x, loss, (forms, terms) = problem.x0, match_least_squares(problem), problem.quadratic_partition
    box_terms, other_terms = partition_terms(terms, lambda term: isinstance(term, ElasticNetFunction))
    box, truncated = merge_terms(box_terms), match_truncated_variation(other_terms, x)
    if truncated and not forms:
        return _match_fixed_pixels(box, x, *truncated)
    if loss is None:
        return None
    variation = (truncated[0], True) if truncated else match_total_variation(other_terms, x)
    if variation is None or (bounds := _match_scalar_bounds(box, x)) is None:
        return None
    xp, A, shape = get_namespace(x), loss.operator, truncated[1] if truncated else (1, *x.shape)
    (weight, is_isotropic), y = variation, make_zeros(shape, x)
    restoration = RestorationProblem(y, weight / loss.weight, is_isotropic, bounds=bounds, omits_border=bool(truncated))
    if is_mask_of(A, x):
        restoration = restoration._replace(observed_mask=xp.reshape(move_to_device(A.keep, x), shape))
    elif isinstance(A, Convolution) and (A.dims, A.mode) == (x.shape, "reflect") and can_deblur(A.kernel):
        restoration = restoration._replace(psf=A.kernel.astype(np.float64))
    elif not A.is_identity:
        return None
    y[...] = xp.reshape(A.apply_adjoint(loss.target, x) if is_mask_of(A, x) else loss.target, shape)
    return RestorationForm(restoration, loss.weight, loss.constant)


def _match_fixed_pixels(
    box: Function | None, x: Array, weight: float, shape: tuple[int, ...]
) -> RestorationForm | None:
    """Match a box that fixes some pixels of each channel, within the scalar bounds that it sets on the others."""
    if not isinstance(box, ElasticNetFunction):
        return None
    l1, l2, lower, upper = (np.broadcast_to(part, x.shape).reshape(shape) for part in box.broadcast_parameters(x))
    if l1.any() or l2.any() or (mask := lower == upper).all() or not mask.any(axis=(1, 2)).all():
        return None
    bounds, values = (float(lower[~mask].max()), float(upper[~mask].min())), lower[mask]
    if lower.min() < bounds[0] or upper.max() > bounds[1]:
        return None
    unit = float(np.ptp(values)) or 1.0  # The engine divides the image by its weight.
    y = np.where(mask, lower, 0.0)
    restoration = RestorationProblem(y, unit, observed_mask=mask, bounds=bounds, omits_border=True, fixes_observed=True)
    return RestorationForm(restoration, weight / unit, 0.0)


def _match_scalar_bounds(box: Function | None, x: Array) -> tuple[float, float] | None:
    if not isinstance(box, ElasticNetFunction):
        return None
    xp, (l1, l2, lower, upper) = get_namespace(x), box.broadcast_parameters(x)
    bounds = float(xp.max(lower)), float(xp.min(upper))
    return None if xp.any((l1 != 0) | (l2 != 0) | (lower < bounds[0]) | (upper > bounds[1])) else bounds
