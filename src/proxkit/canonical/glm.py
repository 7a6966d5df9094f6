"""Canonicalization of a sum into a loss of ``A x`` and a penalty, as the linear-model engines take them."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from proxkit.canonical.clustered import canonicalize_cluster_penalty, is_clustering_term
from proxkit.canonical.composite import CompositeProblem
from proxkit.catalog.elastic_net import L1
from proxkit.catalog.group_norms import GroupNorm
from proxkit.catalog.maxima import LinfNorm
from proxkit.catalog.piecewise import PiecewiseLinearFunction
from proxkit.core.arrays import broadcast_like, get_namespace, is_complex, move_to_host
from proxkit.core.types import Floats, Indices
from proxkit.design.device_features import is_device_matrix, wrap_device_matrix
from proxkit.engines.batch import PathBatch
from proxkit.engines.clustered.problem import ClusterPenalty
from proxkit.engines.piecewise_linear.problem import PiecewiseLinearLoss
from proxkit.functions.base import Function, LeastSquaresForm
from proxkit.functions.calculus import split_scale_factor
from proxkit.functions.decomposition import merge_terms
from proxkit.functions.elastic_net import ElasticNetFunction
from proxkit.losses.base import Composition, DatafitFunction
from proxkit.terms.datafit import Datafit
from proxkit.terms.penalty import Penalty

_UNSUPPORTED_TERMS_REASON = (
    "it needs one loss of the catalog on a matrix, or least squares, plus L1, ridge, bound and group terms"
)
_UNSUPPORTED_OPERATOR_REASON = (
    "it needs the columns of a NumPy or SciPy matrix, which only a large banded operator gives"
)
_UNIT_L1 = L1()  # Stands in for a cluster penalty, so that no column counts as unpenalized.
_MODEL_CACHE: weakref.WeakKeyDictionary[CompositeProblem, LinearModel | str] = weakref.WeakKeyDictionary()


class LinearModel(NamedTuple):
    """The objective is ``scale_factor`` times the engine's, plus ``constant``. Engines order by output first."""

    matrix: Any
    row_weights: Floats
    loss: Datafit | PiecewiseLinearLoss | Floats
    penalty: Penalty
    group_labels: Indices
    group_weights: Floats
    scale_factor: float
    constant: float = 0.0
    output_count: int = 1
    intercept_column: tuple[int, float] | None = None  # An unpenalized constant column, and its value.
    has_epigraph_variable: bool = False  # Whether an extra last column bounds the absolute residuals.
    cluster_penalty: ClusterPenalty | None = None  # It replaces `penalty`, and is not divided by `scale_factor`.

    def pack_coefficients(self, x: Floats) -> Floats:
        coefs = x.reshape(-1, self.output_count).T.flatten()
        return np.append(coefs, 0.0) if self.has_epigraph_variable else coefs

    def unpack_solution(self, batch: PathBatch, shape: tuple[int, ...]) -> Floats:
        coefs = np.zeros((self.output_count, self.matrix.shape[1]))
        coefs.flat[batch.columns] = batch.coefs[0]
        if self.intercept_column is not None:
            coefs[:, self.intercept_column[0]] = batch.intercepts[0] / self.intercept_column[1]
        return np.ascontiguousarray(coefs.T[: coefs.shape[1] - self.has_epigraph_variable]).reshape(shape)


def canonicalize_penalty(terms: Sequence[Function], x: Floats) -> tuple[Penalty, Indices, Floats] | None:
    """L1, ridge and bound terms with at most one sum of disjoint group norms; and each entry's group and weight."""
    grouped = [(factor, term) for factor, term in map(split_scale_factor, terms) if isinstance(term, GroupNorm)]
    separable = merge_terms([term for term in terms if not isinstance(split_scale_factor(term)[1], GroupNorm)])
    if len(grouped) > 1 or not isinstance(separable, ElasticNetFunction):
        return None
    labels, weights = np.zeros(x.shape), np.zeros(x.shape)
    for factor, term in grouped:
        norms = np.asarray(term.compute_group_norms(x))
        labels += term.broadcast_to_entries(np.arange(norms.size).reshape(norms.shape), x)
        weights += term.broadcast_to_entries(factor * (broadcast_like(term.weight, norms)), x)
    penalty = Penalty(*(part.ravel() for part in separable.broadcast_parameters(x)))
    return penalty, labels.ravel().astype(np.intp), weights.ravel()


def get_linear_model(problem: CompositeProblem) -> LinearModel | str:
    """The model, or the reason why the objective is not a linear model."""
    if problem not in _MODEL_CACHE:
        _MODEL_CACHE[problem] = _canonicalize_problem(problem)
    return _MODEL_CACHE[problem]


def _canonicalize_problem(problem: CompositeProblem) -> LinearModel | str:
    (squares, others), x = problem.quadratic_partition, problem.x0
    if problem.objective.domain.has_complex_data or is_complex(x):
        return "it needs real data"
    if x.dtype != get_namespace(x).float64 and not problem.backend.is_host:
        return "it needs x0 in double precision"
    x = move_to_host(x)  # Only the matrix stays on a device.
    if any(part.linear_coefficient is not None for part in squares):
        return "it has a linear part that the squares cannot absorb"
    losses = [] if squares else [term for term in others if term.convert_to_composition(x)[1] is not None]
    terms, cluster_penalty = [term for term in others if all(term is not loss for loss in losses)], None
    if x.ndim == 1 and problem.backend.is_host and any(map(is_clustering_term, terms)):
        cluster_penalty = canonicalize_cluster_penalty(terms, np.ones(len(x)))
    record = canonicalize_penalty(terms if cluster_penalty is None else [_UNIT_L1], x)
    if record is None or not (squares or len(losses) == 1):
        return _UNSUPPORTED_TERMS_REASON
    operators: list[Any] = [part.operator for part in squares] or [losses[0].convert_to_composition(x)[1]]
    output_count, *other_counts = {1 if A.column_operator is None else A.dims[1] for A in operators}
    matrices = [(A.column_operator or A).recovered_matrix for A in operators]
    if not problem.backend.is_host:
        if len(matrices) > 1 or not is_device_matrix(matrices[0]):
            return "it needs x0 as a NumPy array, or a single matrix on the device of x0"
        matrices = [wrap_device_matrix(matrices[0])]
    elif other_counts or not all(isinstance(matrix, np.ndarray) or sp.issparse(matrix) for matrix in matrices):
        return _UNSUPPORTED_OPERATOR_REASON
    parts: list[Any] = [*record[0], *record[1:]]
    *separable, labels, weights = (part.reshape(-1, output_count).T.ravel() for part in parts)
    empty = np.empty(0)
    base = LinearModel(matrices[0], empty, empty, Penalty(*separable), labels, weights, 1.0, 0.0, output_count)
    model = _attach_least_squares(base, squares, matrices) if squares else _attach_loss(base, losses[0], x)
    if model is None:
        return _UNSUPPORTED_TERMS_REASON
    penalty, factor = model.penalty, model.scale_factor
    penalty = penalty._replace(l1=penalty.l1 / factor, l2=penalty.l2 / factor)
    return model._replace(penalty=penalty, group_weights=weights / factor, cluster_penalty=cluster_penalty)


def _attach_least_squares(model: LinearModel, squares: Sequence[LeastSquaresForm], matrices: list[Any]) -> LinearModel:
    """Stack the terms into one matrix, with a target and a weight per row."""
    weights = np.array([part.weight for part in squares]).repeat([matrix.shape[0] for matrix in matrices])
    if len(matrices) > 1:
        is_sparse = any(map(sp.issparse, matrices))
        matrices = [sp.vstack(list(map(sp.csc_array, matrices)), format="csc") if is_sparse else np.vstack(matrices)]
    target, factor = np.concatenate([np.ravel(move_to_host(part.target)) for part in squares]), float(weights.max())
    target = (target.reshape(-1, model.output_count).T * np.sqrt(weights / factor)).ravel()
    model = model._replace(matrix=matrices[0], row_weights=weights / factor, loss=target, scale_factor=factor)
    return model._replace(constant=sum(part.constant for part in squares))


def _attach_loss(model: LinearModel, term: Function, x: Floats) -> LinearModel | None:
    outer, A, b = term.convert_to_composition(x)
    factor, function = split_scale_factor(outer)
    is_multi_output = isinstance(function, DatafitFunction) and function.is_multi_output
    if A is None or factor == 0 or (model.output_count > 1) != is_multi_output:
        return None
    if is_device_matrix(model.matrix) and not isinstance(function, DatafitFunction):
        return None
    b = (np.zeros(A.dimsd) + move_to_host(b)).ravel()
    if isinstance(function, LinfNorm) and function.weight > 0:
        return _add_epigraph_variable(model._replace(scale_factor=factor * function.weight), b)
    model = model._replace(row_weights=np.ones(model.matrix.shape[0]), scale_factor=factor)
    model, signs = _extract_intercept(model, not isinstance(function, DatafitFunction) or function.can_flip_rows)
    composition = Composition(b, signs, A.dimsd, model.intercept_column is not None)
    if isinstance(function, DatafitFunction):
        loss: Datafit | PiecewiseLinearLoss | None = function.create_datafit(composition)
    else:
        loss = _create_piecewise_loss(function, composition)
    if loss is None:
        return None
    return model._replace(loss=loss, constant=factor * function.compute_data_constant(np.zeros(A.dimsd)))


def _create_piecewise_loss(function: Function, composition: Composition) -> PiecewiseLinearLoss | None:
    """The engine takes one breakpoint per row."""
    if isinstance(function, L1):
        weight, knot, slopes = function.weight, 0.0, (-1.0, 1.0)
    elif isinstance(function, PiecewiseLinearFunction) and len(set(function.breakpoints)) == 1:
        weight, knot, slopes = 1.0, function.breakpoints[0], function.piece_slopes
    else:
        return None
    left, right = (-composition.signs * composition.broadcast(weight) * slope for slope in slopes)
    target = composition.signs * (composition.b + knot)
    return PiecewiseLinearLoss(target, np.minimum(left, right), np.maximum(left, right))


def _add_epigraph_variable(model: LinearModel, b: Floats) -> LinearModel:
    """Uses ``max |r| = min_t max(t, 0) + sum(max(r - t, 0) + max(-r - t, 0))``."""
    A, ones, row_count = model.matrix, np.ones((len(b), 1)), 2 * len(b) + 1
    blocks = [[A, ones], [-A, ones], [np.zeros((1, A.shape[1])), -ones[:1]]]
    matrix = sp.block_array(blocks, format="csr") if sp.issparse(A) else np.block(blocks)
    loss = PiecewiseLinearLoss(np.concatenate([b, -b, [0.0]]), np.zeros(row_count), np.ones(row_count))
    penalty = Penalty(*map(np.append, model.penalty, (0.0, 0.0, -np.inf, np.inf)))
    return model._replace(matrix=matrix, loss=loss, penalty=penalty, has_epigraph_variable=True)


def _get_column(matrix: Any, index: int) -> Floats:
    if is_device_matrix(matrix):
        return matrix.take_columns(np.array([index])) @ np.ones(1)
    return matrix[:, [index]].toarray()[:, 0] if sp.issparse(matrix) else matrix[:, index]


def _extract_intercept(model: LinearModel, can_flip_rows: bool) -> tuple[LinearModel, Floats]:
    """Replace a free column of constant magnitude by the engine's intercept, negating the rows of the other sign."""
    (l1, l2, lower, upper), matrix = model.penalty, model.matrix
    is_free = (l1 + l2 + model.group_weights == 0) & (lower == -np.inf) & (upper == np.inf)
    free = np.flatnonzero(is_free.reshape(model.output_count, -1).all(axis=0))
    if not len(free) or matrix.shape[1] == 1:
        return model, np.ones(matrix.shape[0])
    for j in sorted({int(free[0]), int(free[-1])}):
        column = _get_column(matrix, j)
        signs = np.sign(column) * np.sign(column[0])
        if column[0] != 0 and (column * signs == column[0]).all() and (can_flip_rows or signs.min() > 0):
            is_fixed = np.arange(len(l1)) % matrix.shape[1] == j
            penalty = Penalty(l1, l2, np.where(is_fixed, 0.0, lower), np.where(is_fixed, 0.0, upper))
            if signs.min() < 0:
                matrix = matrix.scale(signs, axis=0) if is_device_matrix(matrix) else sp.diags_array(signs) @ matrix
            return model._replace(matrix=matrix, penalty=penalty, intercept_column=(j, float(column[0]))), signs
    return model, np.ones(matrix.shape[0])
