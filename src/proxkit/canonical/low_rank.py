"""Conversion of a nuclear-norm objective to the input of the matrix completion and robust PCA engines."""

from typing import NamedTuple

from proxkit.backends.device_csr import SparseBackend
from proxkit.canonical.composite import CompositeProblem
from proxkit.canonical.matching import is_mask_of
from proxkit.catalog.elastic_net import L1, SquaredL2
from proxkit.catalog.spectral import Spectral
from proxkit.core.arrays import cast_like, get_namespace, is_complex, make_zeros, move_to_device
from proxkit.core.types import Array
from proxkit.functions.base import Function
from proxkit.functions.calculus import split_scale_factor


class LowRankForm(NamedTuple):
    """``nuclear_weight * |X|_* + loss_weight * loss(X - matrix)``, with a squared or L1 loss of observed entries."""

    matrix: Array
    observed_mask: Array
    nuclear_weight: float
    loss_weight: float
    has_squared_loss: bool


def canonicalize_low_rank(problem: CompositeProblem) -> LowRankForm | None:
    """Match a nuclear norm plus a squared or L1 loss that has one weight for all observed entries."""
    x, terms = problem.x0, problem.objective.terms
    has_sparse_matrices = problem.backend.is_host or isinstance(problem.backend, SparseBackend)
    if len(terms) != 2 or not (has_sparse_matrices and x.ndim == 2 and x.dtype == get_namespace(x).float64):
        return None
    loss_term, norm_term = sorted(terms, key=_match_nuclear_weight)
    nuclear_weight, (loss, A, b) = _match_nuclear_weight(norm_term), loss_term.convert_to_composition(x)
    if not (nuclear_weight and (A is None or is_mask_of(A, x)) and isinstance(loss, L1 | SquaredL2)):
        return None
    if is_complex(b):
        return None
    (matrix, weights), index = make_zeros((2, *x.shape), x), move_to_device(A.keep, x) if is_mask_of(A, x) else ...
    matrix[index], weights[index] = cast_like(b, x), cast_like(loss.weight, x)
    observed_mask, loss_weight = weights > 0, float(weights.max())
    if not (nuclear_weight * loss_weight > 0 and (weights[observed_mask] == loss_weight).all()):
        return None
    return LowRankForm(matrix * observed_mask, observed_mask, nuclear_weight, loss_weight, isinstance(loss, SquaredL2))


def _match_nuclear_weight(term: Function) -> float:
    """Return ``w`` if ``term`` is ``w`` times the nuclear norm, and 0 otherwise."""
    factor, norm = split_scale_factor(term)
    if isinstance(norm, Spectral) and isinstance(norm.inner, L1) and not norm.symmetric:
        return factor * norm.inner.weight if isinstance(norm.inner.weight, float) else 0.0
    return 0.0
