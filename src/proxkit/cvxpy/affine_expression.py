"""Array-valued affine functions of the flat vector of all variables, in C order.

A linear map is a sum of parts that stay apart until `convert_to_matrix`. Indexing a variable then costs no sparse
matrix, and a matrix that multiplies a variable is not copied.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from proxkit.core.types import Array, Floats, Indices
from proxkit.linalg.kkt.base import Matrix

_MIN_DENSE_FRACTION = 0.25
_MAX_PART_COUNT = 4


class Triplets(NamedTuple):
    """A sparse matrix, in which duplicates add up. With ``rows=None``, row i is ``values[i] * x[columns[i]]``."""

    rows: Indices | None
    columns: Indices
    values: Floats


class Product(NamedTuple):
    """``factor * matrix @ x[columns]``, where ``columns`` is a vector or a matrix."""

    matrix: Matrix
    columns: Indices
    factor: float


type Part = Triplets | Product


@dataclass(frozen=True, eq=False)
class AffineExpression:
    """The sum of the linear maps ``parts`` and of ``offset``, which gives the shape."""

    parts: tuple[Part, ...]
    offset: Floats

    @property
    def shape(self) -> tuple[int, ...]:
        return self.offset.shape

    @property
    def size(self) -> int:
        return self.offset.size

    @property
    def selection(self) -> Triplets | None:
        """The only part, if each entry is a multiple of one variable."""
        return self.parts[0] if len(self.parts) == 1 and _is_selection(self.parts[0]) else None  # type: ignore[return-value]

    @property
    def leading_sign(self) -> float:
        """The sign that turns ``b - A x`` into ``A x - b``, so that ``A`` need not be negated."""
        part = next((part for part in self.parts if isinstance(part, Product)), None)
        return -1.0 if part is not None and part.factor < 0 else 1.0

    def reshape(self, shape: tuple[int, ...]) -> AffineExpression:
        return AffineExpression(self.parts, self.offset.reshape(shape))

    def shift(self, constant: Array) -> AffineExpression:
        return AffineExpression(self.parts, np.asarray(self.offset + constant))

    def broadcast(self, shape: tuple[int, ...]) -> AffineExpression:
        return self if shape == self.shape else self.select(np.broadcast_to(make_indices(self.shape), shape))

    def transpose(self) -> AffineExpression:
        return self.select(make_indices(self.shape).T)

    def select(self, indices: Indices) -> AffineExpression:
        """The entries at the flat ``indices``, in their shape."""
        flat = indices.ravel()
        if flat.size == self.size and is_range(flat):
            return self.reshape(indices.shape)
        parts = tuple(_select_rows(part, flat, self.size) for part in self.parts)
        return AffineExpression(parts, self.offset.ravel()[flat].reshape(indices.shape))

    def scale(self, factors: Array) -> AffineExpression:
        """The elementwise product with a number, or with an array of the same shape."""
        if not np.ndim(factors := compress_uniform(factors)) and factors == 1:
            return self
        parts = tuple(_scale_rows(part, np.ravel(factors) if np.ndim(factors) else factors) for part in self.parts)
        return AffineExpression(parts, np.asarray(self.offset * factors))

    def sum_groups(self, labels: Indices, shape: tuple[int, ...]) -> AffineExpression:
        """Add each entry to the flat index of the result that ``labels`` gives."""
        offset = np.bincount(labels, self.offset.ravel()).reshape(shape)
        return AffineExpression(tuple(_sum_rows(part, labels, offset.size) for part in self.parts), offset)

    def premultiply(self, matrix: Matrix) -> AffineExpression:
        """``matrix @ self``, for a vector or a matrix ``self``."""
        shape = (matrix.shape[0], *self.shape[1:])
        offset = matrix @ self.offset if self.offset.any() else np.zeros(shape)
        return AffineExpression(tuple(_premultiply_part(matrix, part, self.shape) for part in self.parts), offset)

    def apply_adjoint(self, weights: Floats, width: int) -> Floats:
        """The gradient of ``sum(weights * self)``."""
        gradient = np.zeros(width)
        for part in self.parts:
            if isinstance(part, Product):
                values = part.factor * (part.matrix.T @ weights.reshape(-1, *part.columns.shape[1:]))
            else:
                values = part.values * (weights.ravel() if part.rows is None else weights.ravel()[part.rows])
            np.add.at(gradient, part.columns.ravel(), values.ravel())
        return gradient

    def convert_to_matrix(self, width: int) -> Matrix:
        """The linear map as a dense or a sparse matrix, whichever is faster. It may be the user's own matrix."""
        if len(self.parts) == 1 and _is_vector_product(part := self.parts[0]) and is_range(part.columns, width):
            return part.matrix if part.factor == 1 else part.factor * part.matrix  # type: ignore[union-attr]
        dense_parts: list[Product] = list(filter(_is_dense_product, self.parts))  # type: ignore[arg-type]
        min_entry_count = _MIN_DENSE_FRACTION * self.size * width
        if sum(part.matrix.size for part in dense_parts) < min_entry_count:
            dense_parts = []
        others = [part for part in self.parts if not (dense_parts and _is_dense_product(part))]
        matrix = _build_csr(_merge_parts(others), self.size, width)
        if not dense_parts and matrix.nnz < max(min_entry_count, self.size + width):
            return matrix
        dense = matrix.toarray()
        for block, columns, factor in dense_parts:
            if is_range(columns - columns[0]):
                dense[:, columns[0] : columns[-1] + 1] += block if factor == 1 else factor * block
            else:
                np.add.at(dense.T, columns, factor * block.T)
        return dense


def make_indices(shape: tuple[int, ...]) -> Indices:
    return np.arange(np.prod(shape, dtype=int) if len(shape) != 1 else shape[0]).reshape(shape)


def make_variable(first_column: int, shape: tuple[int, ...]) -> AffineExpression:
    columns = first_column + make_indices(shape).ravel()
    return AffineExpression((Triplets(None, columns, np.ones(len(columns))),), np.zeros(shape))


def is_range(indices: Indices, size: int | None = None) -> bool:
    """Whether ``indices`` is 0, 1, ... in C order, with ``size`` entries if that is given."""
    return size in (None, indices.size) and bool((indices.ravel() == np.arange(indices.size)).all())


def compress_uniform(values: Array) -> Array:
    """Return a float if all ``values`` are equal, and otherwise the array."""
    values = np.asarray(values)
    return float(values.flat[0]) if values.size == 1 or (values == values.flat[0]).all() else values


def add_expressions(summands: Sequence[AffineExpression]) -> AffineExpression:
    shape = np.broadcast_shapes(*{z.shape for z in summands})
    variable_parts = [z.broadcast(shape).parts for z in summands if z.parts]
    # The identity of the tuple is the key under which its operator is cached.
    parts = variable_parts[0] if len(variable_parts) == 1 else tuple(itertools.chain(*variable_parts))
    if len(variable_parts) > 1 and len(parts) > _MAX_PART_COUNT:
        parts = (*filter(_is_dense_product, parts), _merge_parts([p for p in parts if not _is_dense_product(p)]))
    return AffineExpression(parts, np.asarray(sum(z.offset for z in summands)))


def concatenate_expressions(blocks: Sequence[AffineExpression]) -> AffineExpression:
    """Concatenate the flattened ``blocks``."""
    if len(blocks) == 1:
        return blocks[0].reshape((-1,))
    offset = np.concatenate([z.offset for z in blocks], axis=None)
    if all(z.selection or not z.parts for z in blocks):
        selections = [z.selection or Triplets(None, np.zeros(z.size, int), np.zeros(z.size)) for z in blocks]
        _, columns, values = zip(*selections, strict=True)
        return AffineExpression((Triplets(None, np.concatenate(columns), np.concatenate(values)),), offset)
    starts = itertools.accumulate((z.size for z in blocks), initial=0)
    parts = [_convert_to_triplets(part, start) for z, start in zip(blocks, starts, strict=False) for part in z.parts]
    return AffineExpression((_merge_parts(parts),), offset)


def _is_selection(part: Part) -> bool:
    return isinstance(part, Triplets) and part.rows is None


def _is_vector_product(part: Part) -> bool:
    return isinstance(part, Product) and part.columns.ndim == 1


def _is_dense_product(part: Part) -> bool:
    return isinstance(part, Product) and part.columns.ndim == 1 and isinstance(part.matrix, np.ndarray)


def _convert_to_triplets(part: Part, first_row: int = 0) -> Triplets:
    """Return triplets with explicit rows."""
    if isinstance(part, Triplets):
        return part._replace(rows=(np.arange(len(part.values)) if part.rows is None else part.rows) + first_row)
    if isinstance(part.matrix, np.ndarray):
        rows, columns = part.matrix.nonzero()
        values = part.matrix[rows, columns]
    else:
        (rows, columns), values = (entries := part.matrix.tocoo(copy=False)).coords, entries.data
    if part.columns.ndim == 2:
        count = part.columns.shape[1]
        rows, values = (rows[:, None] * np.intp(count) + np.arange(count)).ravel(), values.repeat(count)
    return Triplets(rows + first_row, part.columns[columns].ravel(), part.factor * values)


def _merge_parts(parts: Sequence[Part]) -> Triplets:
    triplets = list(map(_convert_to_triplets, parts)) or [Triplets(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    return triplets[0] if len(triplets) == 1 else Triplets(*map(np.concatenate, zip(*triplets, strict=True)))


def _build_csr(triplets: Triplets, row_count: int, width: int) -> sp.csr_array:
    index_type = np.int32 if max(row_count, width, len(triplets.values)) < 2**31 else np.int64
    coordinates = np.asarray(triplets.rows, index_type), triplets.columns.astype(index_type)
    matrix = sp.csr_array((triplets.values, coordinates), (row_count, width))
    matrix.eliminate_zeros()
    return matrix


def _convert_to_product(part: Part, row_count: int) -> Product:
    """Return a product with a vector of variables."""
    if isinstance(part, Product) and part.columns.ndim == 1:
        return part
    triplets = _convert_to_triplets(part)
    is_used = np.bincount(triplets.columns, minlength=1) > 0
    is_used[-1] = True
    compressed = triplets._replace(columns=(np.cumsum(is_used) - 1)[triplets.columns])
    return Product(_build_csr(compressed, row_count, int(is_used.sum())), np.flatnonzero(is_used), 1.0)


def _select_rows(part: Part, rows: Indices, row_count: int) -> Part:
    if isinstance(part, Triplets) and part.rows is None:
        return Triplets(None, part.columns[rows], part.values[rows])
    if isinstance(part, Product) and _is_dense_product(part):
        return part._replace(matrix=part.matrix[rows])
    new_rows = np.full(row_count, -1)
    new_rows[rows] = np.arange(len(rows))
    if np.count_nonzero(new_rows >= 0) < len(rows):  # Some row is repeated.
        product = _convert_to_product(part, row_count)
        return product._replace(matrix=sp.csr_array(product.matrix)[rows])
    old_rows, columns, values = _convert_to_triplets(part)
    kept = np.flatnonzero((mapped_rows := new_rows[old_rows]) >= 0)
    return Triplets(mapped_rows[kept], columns[kept], values[kept])


def _scale_rows(part: Part, factors: Array) -> Part:
    if isinstance(part, Product):
        if not np.ndim(factors):
            return part._replace(factor=part.factor * factors)
        if _is_dense_product(part):
            return Product((part.factor * factors)[:, None] * part.matrix, part.columns, 1.0)
        part = _convert_to_triplets(part)
    is_aligned = part.rows is None or not np.ndim(factors)
    return part._replace(values=part.values * (factors if is_aligned else factors[part.rows]))


def _sum_rows(part: Part, labels: Indices, group_count: int) -> Part:
    if isinstance(part, Product) and _is_dense_product(part) and group_count == 1:
        return part._replace(matrix=part.matrix.sum(axis=0, keepdims=True))
    triplets = _convert_to_triplets(part)
    return triplets._replace(rows=labels[triplets.rows])


def _premultiply_part(matrix: Matrix, part: Part, shape: tuple[int, ...]) -> Part:
    column_count = shape[1] if len(shape) == 2 else 1
    if isinstance(part, Triplets) and part.rows is None and not np.ndim(factor := compress_uniform(part.values)):
        return Product(matrix, part.columns.reshape(shape) if column_count > 1 else part.columns, factor)
    if isinstance(part, Product) and part.columns.shape[1:] == shape[1:]:
        return part._replace(matrix=matrix @ part.matrix)
    if column_count > 1:
        matrix = _expand_to_columns(sp.csr_array(matrix), column_count)
    product = _convert_to_product(part, shape[0] * column_count)
    return product._replace(matrix=matrix @ product.matrix)


def _expand_to_columns(matrix: sp.csr_array, count: int) -> sp.csr_array:
    """Return ``kron(matrix, eye(count))``, without the sort that SciPy's takes."""
    expanded = matrix[np.arange(matrix.shape[0]).repeat(count)]
    offsets = np.tile(np.arange(count), matrix.shape[0]).repeat(np.diff(expanded.indptr))
    indices = expanded.indices * np.intp(count) + offsets
    return sp.csr_array((expanded.data, indices, expanded.indptr), (expanded.shape[0], matrix.shape[1] * count))
