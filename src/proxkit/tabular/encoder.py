"""Encoding of variables as a design matrix, with levels and means that come from the training rows alone.

A number is one column, in which the mean replaces a missing value. A factor has an indicator column per level other
than its reference, and a missing value is a level. A level that the training rows lack has the factor's mean effect.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from proxkit.core.csr import select_index_dtype
from proxkit.core.types import Array, Floats, Indices, Mask
from proxkit.tabular.variable import Variable, VariableKind

MISSING_LEVEL_NAME = "(missing)"
_MAX_DENSE_COLUMNS_PER_VARIABLE = 8  # Above this average, a large matrix is stored as sparse.
_MIN_SPARSE_MATRIX_SIZE = 250_000
_BLOCK_ENTRIES = 1 << 16


class ColumnEncoding(NamedTuple):
    """The state of one variable, as plain data: ``_asdict()`` can be saved as JSON."""

    name: Any
    kind: VariableKind
    means: Sequence[float]  # The mean of a number, or the weighted frequency of each level.
    levels: Sequence[str | None] = ()  # None stands for a missing value, and comes last.
    has_reference: bool = False  # Whether the first level has no column.
    has_missing: bool = False  # Whether a training row had a missing value.
    is_empty: bool = False  # Whether all of them did, so that the kind of the variable is unknown.

    @property
    def width(self) -> int:
        """The number of encoded columns, which is at least 1."""
        return len(self.means) - self.has_reference

    @property
    def level_names(self) -> list[str]:
        return [MISSING_LEVEL_NAME if level is None else level for level in self.levels]

    def find_codes(self, variable: Variable) -> Indices:
        """The index in ``levels`` of each row's level; -1 if no training row had it."""
        code_by_level = {level: code for code, level in enumerate(self.levels) if self.means[code] > 0}
        return np.array([code_by_level.get(level, -1) for level in (*variable.levels, None)])[variable.values]

    def find_imputed_rows(self, variable: Variable) -> Mask:
        """The rows that have a missing number, or a level that no training row had."""
        return self.find_codes(variable) < 0 if self.levels else variable.is_missing

    def get_level_offsets(self) -> Indices:
        """The column of each level, or -1. In a fold that lacks the reference, the next level takes its role."""
        offsets = np.arange(len(self.levels)) - self.has_reference
        if self.has_reference:
            offsets[np.argmax(np.greater(self.means, 0))] = -1
        return offsets


@dataclass(frozen=True)
class Encoder:
    """The encoding of each column of a frame. Its methods take one `Variable` per column, in the same order."""

    columns: Sequence[ColumnEncoding]

    @staticmethod
    def fit(variables: Sequence[Variable], weights: Floats, has_references: bool = True) -> Encoder:
        """Rows of zero weight contribute neither to the means nor to the levels."""
        numbers = _fit_numbers(variables, [i for i, each in enumerate(variables) if each.kind != "category"], weights)
        return Encoder(
            [numbers.get(i) or _fit_factor(each, weights, has_references) for i, each in enumerate(variables)]
        )

    @functools.cached_property
    def offsets(self) -> Indices:
        """Variable ``i`` has the encoded columns from ``offsets[i]`` to ``offsets[i + 1]``."""
        return np.cumsum([0, *(column.width for column in self.columns)])

    @functools.cached_property
    def column_indices(self) -> Indices:
        """The variable of each encoded column."""
        return np.repeat(np.arange(len(self.columns)), np.diff(self.offsets))

    @functools.cached_property
    def factor_indices(self) -> list[int]:
        return [index for index, column in enumerate(self.columns) if column.levels]

    def get_encoded_names(self) -> list[str]:
        """``name`` for a number, and ``name=level`` for an indicator."""
        names = []
        for column in self.columns:
            levels = column.level_names[column.has_reference :]
            names += [f"{column.name}={level}" for level in levels] or [str(column.name)]
        return names

    def refit(self, variables: Sequence[Variable], weights: Floats) -> Encoder:
        """The encoder of a fold, which keeps the layout of the matrix; ``self`` if no entry would change."""
        incomplete = [index for index, column in enumerate(self.columns) if column.has_missing and not column.levels]
        numbers, has_changed = _fit_numbers(variables, incomplete, weights), bool(incomplete)
        columns = [numbers.get(index, column) for index, column in enumerate(self.columns)]
        for index in self.factor_indices:
            codes, level_count = columns[index].find_codes(variables[index]), len(columns[index].levels)
            totals = np.bincount(codes + 1, weights, level_count + 1)[1:]
            columns[index] = columns[index]._replace(means=(totals / totals.sum()).tolist())
            has_changed |= not totals.all()
        return Encoder(columns) if has_changed else self

    def encode(self, variables: Sequence[Variable]) -> Array:
        """The dense or CSC matrix. A level that no training row had sets no indicator."""
        shape = len(variables[0].values), int(self.offsets[-1])
        is_wide = shape[1] > _MAX_DENSE_COLUMNS_PER_VARIABLE * len(self.columns)
        X = None if is_wide and shape[0] * shape[1] > _MIN_SPARSE_MATRIX_SIZE else np.zeros(shape, order="F")
        entries = []  # The values, rows and columns of a sparse matrix.
        for index in self.factor_indices:
            column = self.columns[index]
            offsets = np.append(column.get_level_offsets(), -1)[column.find_codes(variables[index])]
            rows = np.flatnonzero(offsets >= 0)
            if X is None:
                entries.append((np.ones(len(rows)), rows, self.offsets[index] + offsets[rows]))
            else:
                X[rows, self.offsets[index] + offsets[rows]] = 1.0
        for indices, block in _stack_numbers(variables, [i for i, each in enumerate(self.columns) if not each.levels]):
            np.copyto(block, np.array([self.columns[index].means for index in indices]), where=np.isnan(block))
            if X is None:
                block_columns, rows = block.nonzero()
                entries.append((block[block_columns, rows], rows, self.offsets[indices][block_columns]))
            else:
                X.T[self.offsets[indices]] = block
        if X is not None:
            return X
        values, *positions = map(np.concatenate, zip(*entries, strict=True))
        index_dtype = select_index_dtype(max(shape))
        return sp.csc_array((values, tuple(each.astype(index_dtype) for each in positions)), shape)

    def find_unseen_levels(self, variables: Sequence[Variable]) -> tuple[sp.csr_array, sp.csr_array]:
        """``(U, F)`` such that ``U @ (F @ coef)`` is the effect of the levels that no training row had.

        ``U`` marks those rows for each factor, and ``F`` holds its frequencies. Their product would be dense.
        """
        is_unseen = np.zeros((len(variables[0].values), len(self.factor_indices)), bool)
        frequencies, factors = np.zeros(self.offsets[-1]), np.zeros(self.offsets[-1], np.intp)
        for factor, index in enumerate(self.factor_indices):
            column, offsets = self.columns[index], self.columns[index].get_level_offsets()
            is_unseen[:, factor] = column.find_codes(variables[index]) < 0
            encoded = self.offsets[index] + offsets[offsets >= 0]
            frequencies[encoded], factors[encoded] = np.array(column.means)[offsets >= 0], factor
        encoded, shape = np.flatnonzero(frequencies), (is_unseen.shape[1], len(frequencies))
        return sp.csr_array(is_unseen), sp.csr_array((frequencies[encoded], (factors[encoded], encoded)), shape)

    def multiply(self, variables: Sequence[Variable], coefs: Floats) -> Floats:
        """The linear predictor without the intercept, for ``coefs`` with a row per encoded column."""
        is_unseen, frequencies = self.find_unseen_levels(variables)
        return self.encode(variables) @ coefs + is_unseen @ (frequencies @ coefs)


def _stack_numbers(variables: Sequence[Variable], indices: list[int]) -> Iterator[tuple[list[int], Floats]]:
    """Yield chunks of ``indices``, each with a copy of its variables as rows. A wide frame then needs few calls."""
    step = _BLOCK_ENTRIES // len(variables[0].values) + 1
    for chunk in (indices[first : first + step] for first in range(0, len(indices), step)):
        yield chunk, np.array([variables[index].values for index in chunk], np.float64)


def _fit_numbers(variables: Sequence[Variable], indices: list[int], weights: Floats) -> dict[int, ColumnEncoding]:
    columns, has_weight = {}, weights > 0
    for chunk, block in _stack_numbers(variables, indices):
        is_observed = ~np.isnan(block) & has_weight
        counts, pivots = np.count_nonzero(is_observed, axis=1), block[range(len(chunk)), is_observed.argmax(axis=1)]
        block -= pivots[:, None]  # The pivot keeps a constant column exactly constant.
        np.copyto(block, 0.0, where=~is_observed)
        has_missing = counts < np.count_nonzero(has_weight)
        totals = is_observed @ weights if has_missing.any() else weights.sum()
        means = np.where(counts > 0, pivots + block @ weights / np.where(counts > 0, totals, 1.0), 0.0)
        for index, mean, *flags in zip(
            chunk, means.tolist(), has_missing.tolist(), (counts == 0).tolist(), strict=True
        ):
            columns[index] = ColumnEncoding(variables[index].name, variables[index].kind, [mean], (), False, *flags)
    return columns


def _fit_factor(variable: Variable, weights: Floats, has_reference: bool) -> ColumnEncoding:
    totals = np.roll(np.bincount(variable.values + 1, weights, len(variable.levels) + 1), -1)
    levels = [level for level, total in zip((*variable.levels, None), totals, strict=True) if total > 0]
    frequencies = (totals[totals > 0] / totals.sum()).tolist()
    has_reference = has_reference and len(levels) > 1
    return ColumnEncoding(variable.name, "category", frequencies, levels, has_reference, bool(totals[-1] > 0))
