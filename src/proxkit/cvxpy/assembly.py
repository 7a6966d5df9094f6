"""Assembly of a translated model into the sum of functions that one would write by hand."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse as sp

from proxkit.catalog.elastic_net import L1, SquaredL2
from proxkit.catalog.group_norms import L21, GroupL2, L2Norm
from proxkit.catalog.product_cones import SecondOrderCones
from proxkit.catalog.quadratic import LeastSquares, Linear, Quadratic
from proxkit.catalog.total_variation import TotalVariation, TruncatedGradient
from proxkit.core.types import Floats
from proxkit.cvxpy.affine_expression import AffineExpression, compress_uniform, concatenate_expressions
from proxkit.cvxpy.bounds import AssembledTerm, assemble_bounds
from proxkit.cvxpy.composition import MAX_SEPARATE_TERMS, Composer, are_matrices_equal, make_target, shift_function
from proxkit.cvxpy.expressions import GenerationalCache
from proxkit.cvxpy.model import Model, NormTerm, QuadraticTerm, WeightedTerm
from proxkit.functions.base import Function
from proxkit.functions.constant import Constant
from proxkit.linalg.kkt.base import Matrix
from proxkit.linops.builtin import Difference, Gradient, Mask
from proxkit.linops.operators import Operator

_EIGENVALUE_RTOL = 1e-7


def assemble_model(
    model: Model, shape: tuple[int, ...], cache: GenerationalCache
) -> tuple[list[AssembledTerm], tuple[int, ...]]:
    """Return the terms and the shape of their variable: ``shape``, unless a term shows a vector to be an image."""
    composer = Composer(shape, cache)
    image_shapes = [_match_gradient(term, composer) for term in model.norm_terms[:MAX_SEPARATE_TERMS]]
    if len(shape) == 1 and (image_shape := next(filter(None, image_shapes), None)):
        composer = Composer(image_shape, cache)
    gradient = sum((z.apply_adjoint(w, model.width) for z, w in model.linear_terms), np.zeros(model.width))
    constants = [model.constant, *(float(np.vdot(w, z.offset)) for z, w in model.linear_terms)]
    norms = [_build_norms(term, composer) for term in _stack_norm_terms(model.norm_terms, composer)]
    # The restoration engine takes one loss for all channels.
    max_square_count = (
        1 if any(isinstance(getattr(f, "A", None), TruncatedGradient) for f in norms) else MAX_SEPARATE_TERMS
    )
    functions = [
        *(f for term in _stack_terms(model.square_terms, max_square_count) for f in _build_squares(term, composer)),
        *(f for term in _stack_terms(model.absolute_terms) for f in _build_absolute_values(term, composer)),
        *norms,
        *_build_quadratics(model.quadratic_terms, gradient, composer),
    ]
    terms = [*map(AssembledTerm, functions), *_assemble_sets(model, composer)]
    if constant := math.fsum(constants):
        terms.append(AssembledTerm(Constant(constant)))
    return terms, composer.shape


def _assemble_sets(model: Model, composer: Composer) -> Iterator[AssembledTerm]:
    for term in model.function_terms:
        function, sign = composer.compose(term.function, term.argument, term.is_even)
        yield AssembledTerm(function, (term,), lambda y, sign=sign: [sign * y])  # type: ignore[misc]
    if model.cone_rows:
        arguments = [cones.argument for cones in model.cone_rows]
        sizes = np.repeat([z.shape[1] for z in arguments], [z.shape[0] for z in arguments])
        function, _ = composer.compose(SecondOrderCones(sizes), concatenate_expressions(arguments))
        ends = np.cumsum([z.size for z in arguments])
        yield AssembledTerm(function, tuple(model.cone_rows), lambda y: np.split(y, ends[:-1]))
    yield from assemble_bounds(model.row_bounds, composer)


def _stack_terms(terms: list[WeightedTerm], max_count: int = MAX_SEPARATE_TERMS) -> list[WeightedTerm]:
    if len(terms) <= max_count:
        return terms
    groups = [[term for term in terms if (term.argument.selection is None) == key] for key in (False, True)]
    columns = (zip(*group, strict=True) for group in groups if group)
    return [WeightedTerm(concatenate_expressions(z), np.concatenate(weights)) for z, weights in columns]


def _stack_norm_terms(terms: list[NormTerm], composer: Composer) -> list[NormTerm]:
    """Norms of slices of the variable are one group norm, even if there are few."""
    is_group_norm = all(term.argument.selection and term.argument.size < composer.width for term in terms)
    if len(terms) <= (1 if is_group_norm else MAX_SEPARATE_TERMS):
        return terms
    arguments, labels, weights, _ = zip(*terms, strict=True)
    starts = np.cumsum([0, *map(len, weights[:-1])])
    all_labels = np.concatenate([part + start for part, start in zip(labels, starts, strict=True)])
    return [NormTerm(concatenate_expressions(arguments), all_labels, np.concatenate(weights))]


def _embed_separable_term(term: WeightedTerm, power: int, composer: Composer) -> tuple[Any, Floats, Function] | None:
    """Write ``sum(weights * |z|^power)`` as weights on ``x - center``, plus a constant."""
    if (embedding := composer.find_embedding(term.argument)) is None:
        return None
    weights, constants = np.zeros(composer.width), term.weights * abs(term.argument.offset.ravel()) ** power
    weights[embedding.columns] = term.weights[embedding.rows] * abs(embedding.scales) ** power
    constants[embedding.rows] = 0.0
    return compress_uniform(weights.reshape(composer.shape)), embedding.center, Constant(float(constants.sum()))


def _build_squares(term: WeightedTerm, composer: Composer) -> list[Function]:
    if (embedded := _embed_separable_term(term, 2, composer)) is not None:
        weights, center, constant = embedded
        if np.ndim(weights) and center.any() and not np.ndim(weight := compress_uniform(weights[weights > 0])):
            return [2 * weight * LeastSquares(Mask(weights > 0), center[weights > 0]), constant]
        return [shift_function(SquaredL2(weights), center), constant]
    z, weight = term.argument, compress_uniform(term.weights)
    if np.ndim(weight):
        return [composer.compose(SquaredL2(weight.reshape(z.shape)), z, is_even=True)[0]]
    return [2 * weight * LeastSquares(composer.build_operator(z, z.leading_sign), make_target(z, z.leading_sign))]


def _build_absolute_values(term: WeightedTerm, composer: Composer) -> list[Function]:
    if (embedded := _embed_separable_term(term, 1, composer)) is not None:
        return [shift_function(L1(embedded[0]), embedded[1]), embedded[2]]
    z, weights = term.argument, compress_uniform(term.weights.reshape(term.argument.shape))
    for axis, length in enumerate(composer.shape):
        is_candidate = z.size * length == composer.width * (length - 1) and not z.offset.any()
        is_candidate = is_candidate and (len(composer.shape) == 1 or not np.ndim(weights))
        if is_candidate and _is_operator(z, Difference(composer.shape, axis=axis), composer):
            return [TotalVariation(axes=axis, weights=np.ravel(weights) if np.ndim(weights) else weights)]
    return [composer.compose(L1(weights), z, is_even=True)[0]]


def _is_operator(z: AffineExpression, operator: Operator, composer: Composer) -> bool:
    """Whether the linear part of ``z`` equals a difference operator, up to its sign."""
    if (matrix := composer.build_operator(z, z.leading_sign).matrix) is None:
        return False
    if (matrix.nnz if sp.issparse(matrix) else np.count_nonzero(matrix)) > 2 * z.size:
        return False
    expected = operator.convert_to_matrix()
    return expected is not None and (are_matrices_equal(matrix, expected) or are_matrices_equal(matrix, -expected))


def _match_gradient(term: NormTerm, composer: Composer) -> tuple[int, ...] | None:
    """The shape of the image whose isotropic total variation the term is."""
    z, width = term.argument, composer.width
    if term.axis != 0 or z.shape != (2, width) or z.offset.any() or np.ndim(compress_uniform(term.weights)):
        return None
    # The first row of a gradient has its last entry at the length of an image row.
    first_row = composer.build_operator(z, z.leading_sign).rmatvec(np.eye(1, z.size)[0])
    row_length = int(np.flatnonzero(first_row).max(initial=0))
    if row_length < 2 or width % row_length:
        return None
    shape = (width // row_length, row_length)
    return shape if _is_operator(z, Gradient(shape), composer) else None


def _match_truncated_gradient(term: NormTerm, composer: Composer) -> TruncatedGradient | None:
    """The operator of ``cp.tv``, if the term is that atom of matrices that make up the whole variable."""
    z, width = term.argument, composer.width
    if term.axis != 0 or len(z.shape) != 2 or z.shape[0] % 2 or not width / 2 <= z.size < 2 * width or z.offset.any():
        return None
    # The first vertical difference has its last entry at the length of an image row.
    first_row = composer.build_operator(z, z.leading_sign).rmatvec(np.eye(1, z.size, z.shape[1])[0])
    channel_count, row_length = z.shape[0] // 2, int(np.flatnonzero(first_row).max(initial=0))
    if row_length < 2 or width % (channel_count * row_length):
        return None
    row_count = width // (channel_count * row_length)
    if (row_count - 1) * (row_length - 1) != z.shape[1]:
        return None
    operator = TruncatedGradient((channel_count, row_count, row_length), composer.shape)
    return operator if _is_operator(z, operator, composer) else None


def _build_norms(term: NormTerm, composer: Composer) -> Function:
    z, weight = term.argument, compress_uniform(term.weights)
    if len(composer.shape) == 2 and _match_gradient(term, composer) == composer.shape:
        return TotalVariation(weights=weight)
    if not np.ndim(weight) and (operator := _match_truncated_gradient(term, composer)) is not None:
        return L21(0, weight).compose(operator)
    embedding = composer.find_embedding(z)
    if embedding is not None and len(embedding.rows) == z.size and (abs(embedding.scales) == 1).all():
        if len(term.weights) == 1 and z.size == composer.width:
            return shift_function(L2Norm(weight), embedding.center)
        labels, weights = np.full(composer.width, len(term.weights)), term.weights
        labels[embedding.columns] = term.labels
        weights = weights if z.size == composer.width else np.append(weights, 0.0)
        return shift_function(GroupL2(labels, weights), embedding.center)
    if len(term.weights) == 1:
        function: Function = L2Norm(weight)
    elif term.axis is not None and not np.ndim(weight):
        function = L21(term.axis, weight)
    else:
        function, z = GroupL2(term.labels, weight), z.reshape((-1,))
    return composer.compose(function, z, is_even=True)[0]


def _build_quadratics(terms: list[QuadraticTerm], gradient: Floats, composer: Composer) -> Iterator[Function]:
    """The quadratic forms and the linear term, which joins a form of the whole variable."""
    if len(terms) > MAX_SEPARATE_TERMS:
        arguments, hessians = zip(*terms, strict=True)
        terms = [
            QuadraticTerm(concatenate_expressions(arguments), sp.block_diag(list(map(sp.csr_array, hessians)), "csr"))
        ]
    for z, hessian in terms:
        selection = z.selection
        is_variable = selection is not None and np.array_equal(selection.columns, np.arange(composer.width))
        is_variable = is_variable and (selection.values == 1).all() and not z.offset.any()  # type: ignore[union-attr]
        quadratic = _make_quadratic(hessian, gradient if is_variable else None)
        yield quadratic if is_variable else composer.compose(quadratic, z.reshape((-1,)), is_even=True)[0]
        gradient = gradient * (not is_variable)
    if gradient.any():
        yield Linear(gradient.reshape(composer.shape))


def _make_quadratic(hessian: Matrix, gradient: Floats | None) -> Function:
    """CVXPY accepts slightly negative eigenvalues that `Quadratic` refuses, so those become zero."""
    try:
        return Quadratic(hessian, gradient)
    except ValueError:
        values, vectors = np.linalg.eigh(hessian if isinstance(hessian, np.ndarray) else hessian.toarray())
        if not values[0] >= -_EIGENVALUE_RTOL * values[-1]:
            raise
        return Quadratic(vectors * values.clip(0) @ vectors.T, gradient)
