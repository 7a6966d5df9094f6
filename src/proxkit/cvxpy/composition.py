"""Composition of catalog functions with affine expressions, in the form that the planner recognizes best."""

import math
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from proxkit.core.types import Array, Floats, Indices
from proxkit.cvxpy.affine_expression import AffineExpression, Product, compress_uniform, is_range
from proxkit.cvxpy.expressions import GenerationalCache
from proxkit.functions.base import Function
from proxkit.linalg.kkt.base import Matrix
from proxkit.linops.operators import Operator, convert_to_operator, make_columnwise_operator

MAX_SEPARATE_TERMS = 6  # More terms of one kind come from a loop, and are faster as one stacked term.


class Embedding(NamedTuple):
    """The nonconstant entries ``rows`` of an expression equal ``scales * (x - center)[columns]``."""

    rows: Indices
    columns: Indices
    scales: Floats
    center: Floats


class Composer:
    """Builds functions of a variable of this ``shape``. ``cache`` keeps the operators for the next solve."""

    def __init__(self, shape: tuple[int, ...], cache: GenerationalCache) -> None:
        self.shape, self.width, self._cache = shape, math.prod(shape), cache

    def build_operator(self, z: AffineExpression, sign: float = 1.0) -> Operator:
        """The linear part of ``sign * z``."""
        key = id(z.parts), sign, self.width, z.size
        if (operator := self._cache.get_value(key)) is None:
            part = z.parts[0] if len(z.parts) == 1 else None
            if isinstance(part, Product) and part.columns.ndim == 2 and is_range(part.columns, self.width):
                matrix = part.matrix if sign * part.factor == 1 else sign * part.factor * part.matrix
                operator = make_columnwise_operator(matrix, part.columns.shape[1])
            else:
                operator = convert_to_operator("a coefficient", z.scale(sign).convert_to_matrix(self.width))
            self._cache.set_value(key, z.parts, operator)
        return operator

    def find_embedding(self, z: AffineExpression) -> Embedding | None:
        """Succeeds if each entry of ``z`` depends on at most one variable, and no two on the same."""
        if (selection := z.selection) is None:
            return None
        rows = np.flatnonzero(selection.values)
        columns, scales, center = selection.columns[rows], selection.values[rows], np.zeros(self.width)
        if len(rows) > self.width or np.bincount(columns).max(initial=0) > 1:
            return None
        center[columns] = -z.offset.ravel()[rows] / scales
        return Embedding(rows, columns, scales, center.reshape(self.shape))

    def compose(self, function: Function, z: AffineExpression, is_even: bool = False) -> tuple[Function, float]:
        """Return ``function(sign * z)`` and ``sign``, which is 1 unless the function is even."""
        sign, is_tight_frame = z.leading_sign if is_even else 1.0, False
        if (embedding := self.find_embedding(z)) is not None and len(embedding.rows) == z.size:
            scale = compress_uniform(embedding.scales)
            is_tight_frame = not np.ndim(scale)
            sign = -1.0 if is_even and is_tight_frame and scale < 0 else 1.0
            is_identity = is_tight_frame and sign * scale == 1 and is_range(embedding.columns, self.width)
            if is_identity and z.shape == self.shape:
                return shift_function(function, embedding.center), sign
        operator, shape = self.build_operator(z, sign), z.shape or (1,)
        return function.compose(operator, make_target(z, sign), is_tight_frame, shape), sign


def make_target(z: AffineExpression, sign: float) -> Floats | None:
    """The ``b`` in ``sign * z = A x - b``."""
    return -sign * z.offset.ravel() if z.offset.any() else None


def shift_function(function: Function, center: Array) -> Function:
    return function.shift(center) if center.any() else function


def are_matrices_equal(first: Matrix | None, second: Matrix | None) -> bool:
    if first is None or second is None or first.shape != second.shape:
        return False
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return first is second or bool((first[0] == second[0]).all() and (first == second).all())
    return not (sp.csr_array(first) != sp.csr_array(second)).nnz
