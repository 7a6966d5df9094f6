"""How each splitting method treats the terms of a `BlockSplit`."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from proxkit.canonical.composite import BlockSplit
from proxkit.core.arrays import compute_nonnegative_max, get_namespace
from proxkit.core.types import Array
from proxkit.functions.base import Function, LeastSquaresForm
from proxkit.functions.decomposition import ComposedTerm, decompose_terms, sum_functions
from proxkit.functions.elastic_net import ZERO_FUNCTION
from proxkit.linops.operators import square_entries
from proxkit.solvers.splitting import log_det

ZERO_BLOCK = ComposedTerm(ZERO_FUNCTION, None, 0.0)


class PD3OTerms(NamedTuple):
    """The smooth terms, split three ways: by their gradient, as part of the prox of ``g``, or as additional blocks."""

    smooth_term: Function
    proximable_term: Function
    ridge: Array = 0.0  # The prox also includes `sum(ridge * |x|^2) / 2 + linear_coefficient'x`.
    linear_coefficient: Array = 0.0
    extra_blocks: tuple[ComposedTerm, ...] = ()
    block_curvatures: Array = 0.0  # The diagonal of the Hessian of `extra_blocks`.
    metric: Array = None  # If set, the inverse step sizes of `g` must be a multiple of it.


def get_nonzero_terms(f: Function) -> list[Function]:
    return [] if f.traits.is_zero else list(f.terms)


def assign_pd3o_terms(split: BlockSplit, x: Array) -> PD3OTerms:
    """Take no gradient steps on quadratic terms if possible, since their curvature would limit the step size."""
    terms, smooth_terms = PD3OTerms(ZERO_FUNCTION, split.proximable_term), []
    if not split.blocks:
        return terms._replace(smooth_term=split.smooth_term)
    for term in get_nonzero_terms(split.smooth_term):
        block = ComposedTerm(*term.convert_to_composition(x))
        outer = block.outer_function.traits
        if not (outer.is_quadratic and outer.is_separable and outer.has_prox):
            smooth_terms.append(term)
        elif (ridge := _find_ridge(block, split.proximable_term, x)) is not None:
            linear_coefficient = terms.linear_coefficient + term.compute_subgradient(x * 0)
            terms = terms._replace(ridge=terms.ridge + ridge, linear_coefficient=linear_coefficient)
        elif (curvatures := term.compute_hessian_diagonal(x)) is not None:
            blocks = (*terms.extra_blocks, block)
            terms = terms._replace(extra_blocks=blocks, block_curvatures=terms.block_curvatures + curvatures)
        else:
            smooth_terms.append(term)
    if not smooth_terms and isinstance(terms.ridge, float) and not terms.ridge:
        terms = terms._replace(metric=log_det.estimate_curvatures(split.proximable_term, terms.linear_coefficient))
    return terms._replace(smooth_term=sum_functions(smooth_terms))


def _find_ridge(block: ComposedTerm, g: Function, x: Array) -> Array | None:
    """Return the Hessian of a separable quadratic of ``A x - b``, if it is a diagonal that suits ``g``."""
    h, A, _ = block
    if A is not None and not (isinstance(x, np.ndarray) and has_diagonal_gram(A.matrix)):
        return None
    if (ridge := h.compute_hessian_diagonal(block.apply_affine_map(x))) is None:
        return None
    ridge = ridge if A is None else np.reshape(np.ravel(ridge) @ square_entries(A.matrix), x.shape)
    if (max_ridge := compute_nonnegative_max(ridge)) == float(get_namespace(ridge).min(ridge)):
        return max_ridge
    return ridge if g.traits.is_separable else None


def has_diagonal_gram(matrix: Array) -> bool:
    """Return whether ``matrix`` is real and sparse, with at most one entry per row."""
    is_candidate = sp.issparse(matrix) and matrix.nnz <= matrix.shape[0] and not np.iscomplexobj(matrix)
    return is_candidate and bool(np.diff(sp.csr_array(matrix).indptr).max() <= 1)


class ADMMTerms(NamedTuple):
    """The smooth and proximable terms, as a quadratic and additional blocks."""

    quadratic_terms: list[Function]
    least_squares_forms: list[LeastSquaresForm]  # Of the quadratic terms that are not linear.
    extra_blocks: list[ComposedTerm]


def assign_admm_terms(split: BlockSplit, x: Array) -> ADMMTerms | None:
    """Return None unless every additional block has a prox."""
    (f, g, blocks), terms = split, ADMMTerms([], [], [])
    for term in get_nonzero_terms(f):
        if term.traits.is_quadratic and term.traits.is_homogeneous:
            terms.quadratic_terms.append(term)
        elif term.traits.is_quadratic and (form := term.convert_to_least_squares(x)):
            terms.quadratic_terms.append(term)
            terms.least_squares_forms.extend([form] if form.weight > 0 else [])
        else:
            terms.extra_blocks.extend(decompose_terms(term, x))
    if not all(block.outer_function.traits.has_prox for block in terms.extra_blocks):
        return None
    # The result is the point of the last block, so its A must be I.
    if not g.traits.is_zero or terms.extra_blocks or not blocks:
        terms.extra_blocks.append(ComposedTerm(g, None, 0.0))
    return terms
