"""Products, linear combinations and block arrangements of operators."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp

from proxkit.core import validation
from proxkit.core.arrays import flatten_array, get_namespace
from proxkit.core.types import Array
from proxkit.linalg.conjugate_gradient import LinearMap
from proxkit.linops import explicit
from proxkit.linops.operators import Operator, convert_to_operator


def _has_sparse_matrix(A: Operator) -> bool:
    return A.is_sparse or sp.issparse(A.matrix)


def _combine_properties(operands: Sequence[Operator]) -> dict[str, Any]:
    return {
        "is_complex": any(A.is_complex for A in operands),
        "epsilon": max(A.epsilon for A in operands),
        "is_sparse": all(map(_has_sparse_matrix, operands)),
    }


def _store_matrix(result: Operator, operands: Sequence[Operator]) -> Operator:
    """If all operands are stored matrices, store the result too: the engines need a matrix, and it is faster."""
    if not all(isinstance(A.matrix, np.ndarray) or sp.issparse(A.matrix) for A in operands):
        return result
    if (matrix := result.convert_to_matrix(2 * sum(A.matrix.size for A in operands))) is None:
        return result
    stored = convert_to_operator("A", matrix)
    vars(stored).update(dims=result.dims, dimsd=result.dimsd)
    return stored


def multiply_operators(left: Operator, right: Operator) -> Operator:
    """Return ``left @ right``. Its norm is estimated on first use, unless both bounds are known."""
    bound = None if left.norm_bound is None or right.norm_bound is None else left.norm_bound * right.norm_bound
    return _store_matrix(chain_operators(left, right, bound), [left, right])


def chain_operators(left: Operator, right: Operator, norm_bound: float | None) -> Operator:
    """Return the operator that applies ``right`` and then ``left``."""
    if left.shape[1] != right.shape[0]:
        raise ValueError(f"in A @ B, A must have one column per row of B; got shapes {left.shape} and {right.shape}")
    properties = _combine_properties([left, right])
    properties["is_sparse"] &= left.matrix is None or right.matrix is None  # A stencil limits the fill.
    builder = functools.partial(explicit.build_product_matrix, left.convert_to_matrix, right.convert_to_matrix)
    return Operator(
        functools.partial(_apply_product, left.matvec, right.matvec),
        functools.partial(_apply_product, right.rmatvec, left.rmatvec),
        right.dims,
        left.dimsd,
        norm_bound=norm_bound,
        matrix_builder=builder,
        **properties,
    )


def _apply_product(second: LinearMap, first: LinearMap, x: Array) -> Array:
    return second(flatten_array(first(x)))


def combine_operators(*terms: tuple[Any, Any]) -> Operator:
    """Return ``sum(factor * A for factor, A in terms)``."""
    factors = [_validate_factor(factor) for factor, _ in terms]
    operands = [convert_to_operator("each operand of A + B", A) for _, A in terms]
    if len({A.shape for A in operands}) > 1:
        raise ValueError(f"in A + B, A and B must have the same shape; got {[A.shape for A in operands]}")
    pairs, properties = list(zip(factors, operands, strict=True)), _combine_properties(operands)
    properties["is_complex"] |= any(isinstance(factor, complex) for factor in factors)
    bound = sum(abs(factor) * (math.nan if A.norm_bound is None else A.norm_bound) for factor, A in pairs)
    builders = [(factor, A.convert_to_matrix) for factor, A in pairs]
    combination = Operator(
        functools.partial(_apply_combination, [(factor, A.matvec) for factor, A in pairs]),
        functools.partial(_apply_combination, [(factor.conjugate(), A.rmatvec) for factor, A in pairs]),
        max((A.dims for A in operands), key=len),
        max((A.dimsd for A in operands), key=len),
        norm_bound=None if math.isnan(bound) else bound,
        matrix_builder=functools.partial(explicit.build_combination_matrix, builders),
        **properties,
    )
    return _store_matrix(combination, operands)


def _validate_factor(factor: Any) -> complex:
    if isinstance(factor, Operator) or getattr(factor, "shape", None):
        raise ValueError("the factor of an operator must be a number: write A @ B or A @ x for a product")
    if isinstance(factor, complex | np.complexfloating) and np.isfinite(factor):
        return complex(factor)
    return validation.validate_number("the factor of an operator", factor, min_value=-math.inf)


def _apply_combination(terms: Sequence[tuple[complex, LinearMap]], x: Array) -> Array:
    return sum(factor * flatten_array(product(x)) for factor, product in terms)


class Block(Operator):
    """A block operator, which acts on the concatenation of one flat array per block column.

    Parameters
    ----------
    blocks : sequence of sequences
        The rows of blocks, all of one length. A block is an array, a sparse matrix, an operator, or None for zero.
        Each row and each column needs a block that is not None.

    Attributes
    ----------
    shape : tuple of int
        The shape of the matrix: (output size, input size).
    dims : tuple of int
        The shape of the input: a vector, or with one block column the shape that its blocks take.
    dimsd : tuple of int
        The shape of the output, a vector that concatenates the flattened outputs of the rows.
    norm : float
        An upper bound on the spectral norm.

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import Block, Difference
    >>> Block([[Difference(3), -np.eye(2)], [None, Difference(2)]]) @ [1.0, 2.0, 4.0, 1.0, 5.0]
    array([ 0., -3.,  4.])
    """

    _parameter_name = "blocks"

    def __init__(self, blocks: Sequence[Sequence[Any]]) -> None:
        name = self._parameter_name
        is_nested = isinstance(blocks, Sequence) and all(isinstance(row, Sequence) for row in blocks)
        if not is_nested or len({len(row) for row in blocks}) != 1 or not blocks[0]:
            raise ValueError(f"{name} must have one or more rows, each a list of the same, positive length")
        entries = {(i, j): A for i, row in enumerate(blocks) for j, A in enumerate(row) if A is not None}
        grid = {index: convert_to_operator(name, A) for index, A in entries.items()}
        heights, widths = _measure_blocks(name, grid, 0, len(blocks)), _measure_blocks(name, grid, 1, len(blocks[0]))
        builders, operands = {index: A.convert_to_matrix for index, A in grid.items()}, list(grid.values())
        operator = Operator(
            functools.partial(_apply_blocks, {index: A.matvec for index, A in grid.items()}, widths),
            functools.partial(_apply_blocks, {(j, i): A.rmatvec for (i, j), A in grid.items()}, heights),
            max((A.dims for A in operands), key=len) if len(widths) == 1 else (sum(widths),),
            (sum(heights),),
            matrix_builder=functools.partial(explicit.build_block_matrix, builders, heights, widths),
            **_combine_properties(operands),
        )
        vars(self).update(vars(_store_matrix(operator, operands)), _grid=grid)

    _grid: dict[tuple[int, int], Operator]

    @functools.cached_property
    def norm(self) -> float:
        if self.matrix is not None:
            return super().norm
        block_norms = np.zeros(np.max(list(self._grid), axis=0) + 1)
        for index, A in self._grid.items():
            block_norms[index] = A.norm
        return float(np.linalg.norm(block_norms, 2))


class Stack(Block):
    """Vertical concatenation of operators, ``x -> [A_1 x; ...; A_k x]``.

    Parameters
    ----------
    operators : sequence of array-like, sparse matrix or operator
        One or more blocks with equal column counts. An operator needs ``shape``, ``matvec`` and ``rmatvec``.

    Attributes
    ----------
    shape : tuple of int
        The shape of the matrix: (output size, input size).
    dims : tuple of int
        The shape of the input.
    dimsd : tuple of int
        The shape of the output, a vector that concatenates the flattened outputs of the blocks.
    norm : float
        An upper bound on the spectral norm.

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import Difference, Stack
    >>> Stack([np.ones((1, 3)), Difference(3)]) @ [1.0, 2.0, 4.0]
    array([7., 1., 2.])
    """

    _parameter_name = "operators"

    def __init__(self, operators: Sequence[Any]) -> None:
        super().__init__([[A] for A in operators])


def _measure_blocks(name: str, grid: dict[tuple[int, int], Operator], axis: int, count: int) -> list[int]:
    """The size of each block row (axis 0) or block column (axis 1)."""
    sizes = [{A.shape[axis] for index, A in grid.items() if index[axis] == k} for k in range(count)]
    line = ("row", "column")[axis]
    for k, candidates in enumerate(sizes):
        if len(candidates) != 1:
            found = sorted(candidates) or "only None"
            raise ValueError(f"in {line} {k} of {name}, the blocks must have one {line} count; got {found}")
    return [candidates.pop() for candidates in sizes]


def _apply_blocks(products: dict[tuple[int, int], LinearMap], widths: Sequence[int], x: Array) -> Array:
    x, offsets = flatten_array(x), list(itertools.accumulate(widths, initial=0))
    rows: dict[int, Array] = {}
    for (i, j), product in products.items():
        image = flatten_array(product(x[offsets[j] : offsets[j + 1]]))
        rows[i] = rows[i] + image if i in rows else image
    return get_namespace(x).concat([rows[i] for i in range(len(rows))])
