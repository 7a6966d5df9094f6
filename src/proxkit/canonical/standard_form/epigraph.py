"""Conversion of a function inside a constraint ``f(z) <= t``, in place of the objective."""

import math

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import lsqr

from proxkit.canonical.standard_form.affine_map import AffineMap, pad_columns
from proxkit.canonical.standard_form.builder import FormBuilder, UnsupportedTermError
from proxkit.core.tolerances import EPS
from proxkit.core.types import Array, Floats, Indices
from proxkit.engines.interior_point.sublevel import SublevelConstraint
from proxkit.linalg.kkt.base import Matrix

_MIN_RELATIVE_LEVEL = 1e-22  # A smaller level is the rounding error of an exact fit.


class EpigraphBuilder(FormBuilder):
    """Collects the terms of ``f``, and passes the constraints of its domain on to ``parent``.

    Piecewise-linear terms need no auxiliary variable. Each norm needs one, and all squares share one.
    """

    def __init__(self, parent: FormBuilder, bound: AffineMap) -> None:
        self._root: FormBuilder = parent._root if isinstance(parent, EpigraphBuilder) else parent
        self.constant, self._excess = 0.0, bound.negate()
        self._pieces: list[tuple[AffineMap, Indices, Floats]] = []
        self._square_roots: list[AffineMap] = []
        self.add_variables, self.add_bounds = self._root.add_variables, self._root.add_bounds  # type: ignore[method-assign]
        self.add_cone_constraints = self._root.add_cone_constraints  # type: ignore[method-assign]

    def add_rows(self, z: AffineMap, is_shared: bool = True) -> Indices:
        raise UnsupportedTermError(
            "a constraint on a logarithm, an entropy or an exponential is not a second-order cone"
        )

    def add_linear(self, z: AffineMap, slopes: Floats) -> None:
        self._excess = self._excess.add(z.premultiply(sp.csr_array(slopes[None, :])))

    def add_pieces(self, z: AffineMap, breakpoints: Array, lower: Array, upper: Array, curvatures: Array = 0.0) -> None:
        if np.any(curvatures):  # The infimal convolution of a square and a piecewise-linear function.
            part = self.add_variables(z.size, z)
            self.add_squares(part, np.broadcast_to(1 / curvatures, z.size))
            z = z.add(part.negate())
        parameters = np.array(np.broadcast_arrays(z.offset + breakpoints, lower, upper, 0.0))
        if np.isinf(parameters[1:3]).any():  # Only a squared hinge has an infinite slope, and its other slope is zero.
            return self._root.add_pieces(z, breakpoints, lower, upper)
        kept = np.flatnonzero(parameters[1] < parameters[2])
        self._pieces.append((z, kept, parameters[:, kept]))

    def add_squares(self, z: AffineMap, weights: Floats) -> None:
        if weights.any():
            self._square_roots.append(z.premultiply(sp.diags_array(np.sqrt(weights), format="csr")))

    def add_quadratic_form(self, z: AffineMap, Q: Matrix) -> None:
        eigenvalues, eigenvectors = np.linalg.eigh(Q if isinstance(Q, np.ndarray) else Q.toarray())
        self.add_squares(z.premultiply(eigenvectors.T), np.maximum(eigenvalues, 0.0))

    def add_norms(self, z: AffineMap, labels: Indices, weights: Floats) -> None:
        bounds = self.add_variables(len(weights), z)
        self.add_cone_constraints(z, labels, bounds)
        self.add_linear(bounds, weights * (np.bincount(labels, minlength=len(weights)) > 0))

    def estimate_level(self, x: Floats) -> float:
        """The magnitude of the sum of squares, from its value and that of the affine part at ``x``."""
        squares = sum(float(np.sum(root.evaluate(x) ** 2)) for root in self._square_roots)
        return max(squares, abs(float(self._excess.evaluate(x)[0]) + self.constant))

    def finish_constraint(self, level: float) -> None:
        excess = self._excess.subtract(-self.constant)
        for root in self._square_roots:
            # |r|^2 / 2 <= c t is |(r, (t - c) / sqrt(2))| <= (t + c) / sqrt(2). The level gives c the right magnitude.
            c, t = math.sqrt(level), self.add_variables(1, root)
            head = t.subtract(-c).premultiply(np.array([[0.5**0.5]]))
            last = t.subtract(c).premultiply(sp.csr_array(([0.5**0.5], ([root.size], [0]))))
            tail = root.premultiply(sp.eye_array(root.size + 1, root.size, format="csr")).add(last)
            self.add_cone_constraints(tail, np.zeros(tail.size, int), head)
            excess = excess.add(t.premultiply(np.array([[c]])))
        if not any(len(kept) for _, kept, _ in self._pieces):
            return self.add_bounds(excess, -math.inf, 0.0)
        pieces = [*self._pieces, (excess, np.zeros(1, int), np.array([excess.offset, [0.0], [math.inf], [0.0]]))]
        matrices = [id(z.matrix) for z, _, _ in pieces]  # A row can appear only once in the constraint's coupling.
        rows = [
            self._root.add_rows(z, matrices.index(id(z.matrix)) == k)[kept] for k, (z, kept, _) in enumerate(pieces)
        ]
        ends = np.cumsum([len(part) for part in rows])
        sources = [(z, kept, slice(end - len(kept), end)) for (z, kept, _), end in zip(pieces, ends, strict=True)]
        parameters = np.concatenate([part for _, _, part in pieces], axis=1)
        self._root.add_term(SublevelConstraint(np.concatenate(rows), *parameters), *sources)


def finish_constraints(epigraphs: list[EpigraphBuilder]) -> None:
    """Add constraints that share a level. It is estimated at a least-squares point, where a common shift cancels."""
    roots, x = (
        [root for epigraph in epigraphs for root in epigraph._square_roots],
        np.zeros(epigraphs[0]._root.variable_count),
    )
    level_at_zero = level = max(epigraph.estimate_level(x) for epigraph in epigraphs)
    if any(root.offset.any() for root in roots):
        matrix = sp.vstack([sp.csr_array(pad_columns(root.matrix, len(x))) for root in roots], "csr")
        x = lsqr(matrix, np.concatenate([root.offset for root in roots]), atol=EPS, btol=EPS, iter_lim=30)[0]
        level = max(epigraph.estimate_level(x) for epigraph in epigraphs)
    for epigraph in epigraphs:
        epigraph.finish_constraint(level if level > _MIN_RELATIVE_LEVEL * level_at_zero else level_at_zero or 1.0)
