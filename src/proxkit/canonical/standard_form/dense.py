"""A dense standard form of scalar pieces only, which is cheap enough to rebuild for each of many small problems."""

import itertools
from typing import NamedTuple

import numpy as np

from proxkit.canonical.standard_form.affine_map import AffineMap
from proxkit.canonical.standard_form.builder import FormBuilder, UnsupportedTermError
from proxkit.core.types import Floats
from proxkit.engines.interior_point.pieces import Pieces
from proxkit.linalg.kkt.base import Matrix

_MAX_AUXILIARY_VARIABLES = 100


class DenseForm(NamedTuple):
    """``q'x`` plus one piece of each entry of ``A x``."""

    A: Floats
    q: Floats
    pieces: Floats  # Its rows are the offsets, the lower and upper bounds, and the curvatures.


class DenseFormBuilder(FormBuilder):
    """Raises `UnsupportedTermError` for anything but linear terms and scalar pieces."""

    def add_variables(self, count: int, like: AffineMap) -> AffineMap:
        if count > _MAX_AUXILIARY_VARIABLES:
            raise UnsupportedTermError(f"{count} auxiliary variables are too many for a dense form")
        self.variable_count += count
        size = float(abs(like.matrix).max()) or 1.0
        matrix = size * np.eye(count, self.variable_count, self.variable_count - count)
        return AffineMap(matrix, np.zeros(count), (count,))

    def add_squares(self, z: AffineMap, weights: Floats) -> None:
        self.add_pieces(z, 0.0, -np.inf, np.inf, 1 / weights)

    def add_quadratic_form(self, z: AffineMap, Q: Matrix) -> None:
        raise UnsupportedTermError("a dense form has no quadratic forms")

    def build_dense_form(self) -> DenseForm:
        terms = [term for term in self._terms if type(term) is Pieces]
        if len(terms) < len(self._terms):
            raise UnsupportedTermError("a dense form has no terms but scalar pieces")
        rows, q, start = np.zeros((self._row_count, self.variable_count)), np.zeros(self.variable_count), 1
        for block in self._blocks[1:]:
            row_count, column_count = block.shape
            rows[start : start + row_count, :column_count] = block if isinstance(block, np.ndarray) else block.toarray()
            start += row_count
        for gradient in self._gradients:
            q[: len(gradient)] += gradient
        terms = terms or [Pieces(np.zeros(1, int), *np.array([[0.0], [0.0], [1.0], [0.0]]))]  # A hinge of the zero row.
        pieces = np.concatenate([(term.offsets, term.lower, term.upper, term.curvatures) for term in terms], axis=1)
        return DenseForm(rows.take(np.concatenate([term.rows for term in terms]), axis=0), q, pieces)

    def split_duals(self, duals: Floats) -> list[Floats]:
        """Split the multipliers of the pieces by the terms as they were added."""
        ends = list(itertools.accumulate(len(term.rows) for term in self._terms))
        return [duals[start:end] for start, end in zip([0, *ends], ends, strict=False)]
