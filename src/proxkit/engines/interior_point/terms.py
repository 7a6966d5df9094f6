"""The interface between the interior-point iteration and each kind of term.

A term is a convex function of ``z[rows] - offsets``, where ``z = A x``. It eliminates its own slack and epigraph
variables from the Newton system, and contributes only the response of its dual variable to a step:

    dy = (diag(row_weights) + V' diag(coupling_weights) V) dz + rhs
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np

from proxkit.core.types import Floats, Indices, Mask


class Scales(NamedTuple):
    """Typical magnitudes of the entries of ``z`` and of the dual variables."""

    primal: float
    dual: float


class Linearization(NamedTuple):
    """Sums over the terms, with one entry per row of ``A``."""

    y: Floats
    row_weights: Floats


class Progress(NamedTuple):
    complementarity: float
    objective: float  # With the slack variables in place of z, so it is finite at an infeasible point.
    primal_residual: float  # The largest difference between z and its slack variables.


class Centering(NamedTuple):
    """A step changes each complementarity product by ``mu - decrease * product - second_order * (last ds * dz)``."""

    mu: float
    decrease: float
    second_order: float


@dataclass(frozen=True, eq=False)
class Term(ABC):
    rows: Indices
    offsets: Floats

    is_nonlinear: ClassVar[bool] = False  # If so, the primal and dual step lengths must be equal.

    @property
    def is_inactive_at_zero(self) -> Mask:
        """Which offsets are bounds that ``z = 0`` satisfies."""
        return np.zeros(len(self.rows), bool)

    def estimate_curvature_scale(self, linear_slope: float) -> float:
        """The magnitude of the arguments at which a term that is not quadratic bends, or zero."""
        return 0.0

    def compute_arguments(self, z: Floats) -> Floats:
        return z[self.rows] - self.offsets

    def get_coupled_rows(self) -> tuple[Indices, Indices]:
        """Return the number of entries in each of this term's rows of ``V``, and their concatenated columns."""
        return self.rows[:0], self.rows[:0]

    def rescale(self, row_scales: Floats, cost_scale: float) -> Self:
        """Return ``cost_scale`` times this term, as a function of ``row_scales * z``."""
        return self._rescale_parameters(row_scales[self.rows], cost_scale)

    def _rescale_parameters(self, scales: Floats, cost_scale: float) -> Self:
        return replace(self, offsets=scales * self.offsets)

    @abstractmethod
    def compute_typical_slopes(self, primal_scale: float) -> Floats:
        """Return the magnitudes of the dual variables that the data imply, with zero where they imply none."""

    @abstractmethod
    def build_initial_model(self, scales: Scales) -> tuple[Floats, Floats]:
        """Return the curvatures and the slopes at zero of a quadratic that stands in for the term at the start."""

    @abstractmethod
    def evaluate(self, arguments: Floats) -> tuple[float, Floats]:
        """Return the value without indicators, and the violation of the constraint on each argument."""

    @abstractmethod
    def project_dual(self, u: Floats) -> Floats:
        """Return a nearby point in the domain of the conjugate."""

    def compute_conjugate(self, u: Floats) -> float:
        return 0.0

    @abstractmethod
    def build_domain_penalty(self) -> "Term | None":
        """Return a term that is zero on the domain and positive elsewhere, or None if the domain is everything."""

    @abstractmethod
    def build_recession_term(self) -> "Term":
        """Return the recession function: the asymptotic slope along each direction."""

    @abstractmethod
    def create_state(self, arguments: Floats, initial_dual: Floats, scales: Scales) -> "TermState":
        """Return variables whose complementarity products are about ``scales.primal * scales.dual``."""


class TermState(ABC):
    """The variables of a term: complementary ``primal`` and ``dual`` slacks, and the dual variable ``u``."""

    degree: int  # The number of complementarity conditions.

    def __init__(self, primal: Floats, dual: Floats, u: Floats) -> None:
        self.primal, self.dual, self.u = primal, dual, u
        self.primal_step, self.dual_step, self.u_step = np.zeros(primal.shape), np.zeros(dual.shape), np.zeros(len(u))
        self.coupling_values = self.coupling_weights = u[:0]

    @abstractmethod
    def linearize(self, z: Floats, regularization: float, linearization: Linearization) -> Progress:
        """Add to ``linearization``, and set the couplings. No weight exceeds ``1 / regularization`` by much."""

    @abstractmethod
    def set_centering(self, centering: Centering) -> None: ...

    def add_gondzio_corrector(self, primal_length: float, dual_length: float, mu: float) -> None:  # noqa: B027
        """Change the centering, so that the products after a step of these lengths are within a factor of ``mu``."""

    @abstractmethod
    def add_rhs(self, residual_factor: float, rhs: Floats) -> None:
        """Add the dual step at ``dz = 0``, for a step that removes ``residual_factor`` of the primal residual."""

    @abstractmethod
    def recover_step(self, dz: Floats) -> tuple[float, float]:
        """Set the steps. Return the reciprocals of the primal and dual lengths at which they reach the boundary."""

    def predict_complementarity(self, primal_length: float, dual_length: float) -> float:
        primal, dual = self.primal + primal_length * self.primal_step, self.dual + dual_length * self.dual_step
        return float(np.einsum("i,i", primal.ravel(), dual.ravel()))

    def limit_step_length(self, length: float, complementarity: float) -> float:
        """Shorten a step over which the linearization is inaccurate."""
        return length

    def apply_step(self, primal_length: float, dual_length: float) -> None:
        self.primal += primal_length * self.primal_step
        self.dual += dual_length * self.dual_step
        self.u += dual_length * self.u_step

    def blend_with(self, previous: "TermState", fraction: float) -> None:
        """Keep ``fraction`` of these variables, and take the rest from the solution of a nearby problem."""
        for own, other in zip(
            (self.primal, self.dual, self.u), (previous.primal, previous.dual, previous.u), strict=True
        ):
            own += (1 - fraction) * (other - own)

    def find_zero_arguments(self) -> Mask:
        """Predict from the last step which arguments converge to zero, at a kink or on a bound."""
        return np.zeros(len(self.u), bool)

    def move_to_face(self, is_zero: Mask, fixes_slopes: bool) -> None:  # noqa: B027
        """Make the slacks of these arguments negligible, and with ``fixes_slopes`` every vanishing slack."""
