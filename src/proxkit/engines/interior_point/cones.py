"""Weighted Euclidean norms and second-order cone constraints."""

import functools
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from proxkit.core.types import Floats, Indices, Mask
from proxkit.engines.interior_point import cone_kernels
from proxkit.engines.interior_point.pieces import NEGLIGIBLE_FRACTION
from proxkit.engines.interior_point.terms import Centering, Linearization, Progress, Scales, Term, TermState


@dataclass(frozen=True, eq=False)
class Cones(Term):
    """Cone ``c`` has the arguments ``indptr[c]:indptr[c + 1]``: a head, and a tail of at least one entry.

    With ``weights``, the term is the weighted sum of the norms of the tails, and each head is on a zero row of ``A``.
    Without, it constrains the norm of each tail to be at most its head.
    """

    indptr: Indices
    weights: Floats | None

    is_nonlinear = True

    @property
    def heads(self) -> Indices:
        return self.indptr[:-1]

    @functools.cached_property
    def sizes(self) -> Indices:
        return np.diff(self.indptr)

    @property
    def is_inactive_at_zero(self) -> Mask:
        is_inactive = np.zeros(len(self.rows), bool)
        is_inactive[self.heads] = -self.offsets[self.heads] > 10 * self.compute_tail_norms(self.offsets)
        return is_inactive

    def compute_tail_norms(self, vector: Floats) -> Floats:
        squares = vector**2
        squares[self.heads] = 0.0
        return np.sqrt(np.add.reduceat(squares, self.heads))

    def get_coupled_rows(self) -> tuple[Indices, Indices]:
        tails = np.delete(self.rows, self.heads)
        if self.weights is not None:
            return self.sizes - 1, tails
        return np.concatenate([self.sizes - 1, self.sizes]), np.concatenate([tails, self.rows])

    def rescale(self, row_scales: Floats, cost_scale: float) -> Self:
        scales = row_scales[self.rows[self.heads + 1]]  # The nonzero rows of a cone share their scale.
        weights = None if self.weights is None else self.weights * cost_scale / scales
        return replace(self, offsets=self.offsets * np.repeat(scales, self.sizes), weights=weights)

    def compute_typical_slopes(self, primal_scale: float) -> Floats:
        return np.zeros(1) if self.weights is None else self.weights

    def build_initial_model(self, scales: Scales) -> tuple[Floats, Floats]:
        slopes = np.full(len(self.rows), scales.dual) if self.weights is None else np.repeat(self.weights, self.sizes)
        return slopes / scales.primal, np.zeros(len(self.rows))

    def evaluate(self, arguments: Floats) -> tuple[float, Floats]:
        norms, violations = self.compute_tail_norms(arguments), np.zeros(len(arguments))
        if self.weights is not None:
            return float(self.weights @ norms), violations
        violations[self.heads] = np.maximum(norms - arguments[self.heads], 0.0)
        return 0.0, violations

    def project_dual(self, u: Floats) -> Floats:
        norms = self.compute_tail_norms(u)
        if self.weights is not None:
            return u * np.repeat(np.minimum(self.weights / norms, 1.0), self.sizes)
        projection = u.copy()
        projection[self.heads] = np.minimum(u[self.heads], -norms)
        return projection

    def build_domain_penalty(self) -> Term | None:
        """A constraint is kept, since it is relaxed by a variable that is added to the heads."""
        return self if self.weights is None else None

    def build_recession_term(self) -> Term:
        return replace(self, offsets=0 * self.offsets)

    def create_state(self, arguments: Floats, initial_dual: Floats, scales: Scales) -> "ConeState":
        mu, primal, norms = scales.primal * scales.dual, arguments.copy(), self.compute_tail_norms(arguments)
        if self.weights is None:
            primal[self.heads] = heads = np.maximum(2 * norms, arguments[self.heads]) + scales.primal
            factors = mu / ((heads - norms) * (heads + norms))
        else:
            primal[self.heads] = heads = (mu + np.hypot(mu, 2 * self.weights * norms)) / (2 * self.weights)
            factors = self.weights / heads
        dual = -np.repeat(factors, self.sizes) * primal
        dual[self.heads] *= -1
        return ConeState(self, primal, dual)


class ConeState(TermState):
    def __init__(self, term: Cones, primal: Floats, dual: Floats) -> None:
        super().__init__(primal, dual, -dual)
        self.term, self.degree, self._residual_factor = term, len(term.sizes), 1.0
        self.coupling_weights, self.coupling_values = (np.zeros(len(part)) for part in term.get_coupled_rows())
        self.arrays = cone_kernels.ConeArrays(
            term.weights is not None, term.indptr, term.rows, term.offsets, primal, dual, self.primal_step,
            self.dual_step, *np.zeros((6, len(primal))), *np.zeros((3, self.degree)),
        )  # fmt: skip
        self._is_vanishing = np.zeros(self.degree, bool)

    def linearize(self, z: Floats, regularization: float, linearization: Linearization) -> Progress:
        couplings = self.coupling_values, self.coupling_weights
        return Progress(*cone_kernels.linearize_cones(self.arrays, z, *linearization, *couplings))

    def set_centering(self, centering: Centering) -> None:
        cone_kernels.set_cone_targets(self.arrays, *centering)

    def add_rhs(self, residual_factor: float, rhs: Floats) -> None:
        self._residual_factor = residual_factor
        cone_kernels.add_cone_rhs(self.arrays, residual_factor, rhs)

    def recover_step(self, dz: Floats) -> tuple[float, float]:
        inverse_lengths = cone_kernels.recover_cone_steps(self.arrays, self._residual_factor, dz)
        np.negative(self.dual_step, out=self.u_step)
        return inverse_lengths

    def apply_step(self, primal_length: float, dual_length: float) -> None:
        # A norm converges to zero if its head decreases faster than the distance of the dual from its boundary.
        heads, previous_radii = self.term.heads, self.arrays.dual_radii
        primal_ratios = 1 + primal_length * self.primal_step[heads] / self.primal[heads]
        super().apply_step(primal_length, dual_length)
        squared_radii = self.dual[heads] ** 2 - self.term.compute_tail_norms(self.dual) ** 2
        self._is_vanishing = primal_ratios < np.minimum(squared_radii / previous_radii**2, 0.7)

    def blend_with(self, previous: TermState, fraction: float) -> None:
        super().blend_with(previous, fraction)
        if (term := self.term).weights is not None:
            self.dual *= np.repeat(term.weights / self.dual[term.heads], term.sizes)
            np.negative(self.dual, out=self.u)

    def find_zero_arguments(self) -> Mask:
        return np.repeat(self._is_vanishing, self.term.sizes)

    def move_to_face(self, is_zero: Mask, fixes_slopes: bool) -> None:
        is_fixed = self._is_vanishing & (np.logical_or.reduceat(is_zero, self.term.heads) | fixes_slopes)
        self.primal[np.repeat(is_fixed, self.term.sizes)] *= NEGLIGIBLE_FRACTION**0.5
