"""A term ``h(c(x) - b)`` during a solve: its linearization, and the exact penalty that replaces a constraint."""

import math
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from proxkit.catalog.derived import Distance
from proxkit.catalog.piecewise import ReLU
from proxkit.core.arrays import norm
from proxkit.core.types import Array, Floats
from proxkit.functions.base import Function
from proxkit.functions.decomposition import ComposedTerm
from proxkit.functions.jacobian import get_output_epsilon
from proxkit.functions.nonlinear import NonlinearComposed
from proxkit.linops.operators import Operator, convert_to_operator

MAX_DENSE_VARIABLES, _MAX_DENSE_ENTRIES = 300, 5e6
_PENALTY_MARGIN = 3.0  # The ratio of a penalty weight to its multiplier.
_MAX_PENALTY_DECREASES, _MAX_PENALTY_GROWTH = 50, 1e14


class Linearization(NamedTuple):
    """``z + J d``, for a step ``d``."""

    z: Floats
    J: Array  # An ndarray, a csr_array or an `Operator`.

    def apply_forward(self, d: Floats) -> Floats:
        return (self.J.matvec(d) if isinstance(self.J, Operator) else self.J @ d).reshape(self.z.shape)

    def apply_adjoint(self, y: Floats) -> Floats:
        return self.J.rmatvec(y.ravel()) if isinstance(self.J, Operator) else y.ravel() @ self.J

    def bound_gradient(self, y: Floats, norm_order: int) -> Floats:
        """Bound ``|J' y|`` entrywise, by the sum of the magnitudes (order 1) or by Cauchy-Schwarz (order 2)."""
        if isinstance(self.J, Operator):
            return norm(y) * np.ravel(self.J.column_norms)
        return np.abs(y.ravel()) @ abs(self.J) if norm_order == 1 else norm(y) * np.sqrt((self.J**2).sum(axis=0))


class Composite:
    """``outer`` is the convex function of the model: the user's, or the penalty of a constraint."""

    def __init__(self, term: Function, x: Floats) -> None:
        self._block = ComposedTerm(*term.convert_to_composition(x))
        assert isinstance(self._block.outer_function, NonlinearComposed)
        self._function = self._block.outer_function
        if not np.isfinite(z := self.evaluate_map(x)).all():
            raise ValueError("c is not finite at x0: start inside its domain")
        self._epsilon = get_output_epsilon(self._function.call_map(self._block.apply_affine_map(x)))
        self._h = self.outer = self._function.inner.validate_input("c(x)", z)[0]
        self.is_constraint = self._h.traits.is_indicator and self._h.traits.has_restricted_domain
        self._remaining_checks = 2  # A wrong Jacobian is often right at an x0 of zeros or ones.
        self.initial = self.linearize(x, z)
        self._weights = self._initial_weights = np.ones(1)
        self._update_count = 0

    def evaluate_map(self, x: Floats) -> Floats:
        return self._function.evaluate_map(self._block.apply_affine_map(x))

    def estimate_rounding(self, z: Floats, y: Floats) -> float:
        """The error that rounding ``c(x)`` causes in an outer function with the subgradient ``y``."""
        return self._epsilon * float(np.vdot(np.abs(y), np.abs(z + self._function.b)))

    def linearize(self, x: Floats, z: Floats) -> Linearization:
        should_check, self._remaining_checks = self._remaining_checks > 0, self._remaining_checks - 1
        J, A = self._function.compute_jacobian(self._block.apply_affine_map(x), z, should_check), self._block.A
        if A is not None:
            J = convert_to_operator("jacobian", J).compose_with(A)
        if not isinstance(J, np.ndarray) and x.size <= MAX_DENSE_VARIABLES and z.size * x.size <= _MAX_DENSE_ENTRIES:
            J = np.array([J.matvec(e) for e in np.eye(x.size)]).T if isinstance(J, Operator) else J.toarray()
        return Linearization(z, J)

    def compute_value(self, z: Floats) -> float:
        is_finite = np.isfinite(z).all() and not self.outer.compute_violation(z)
        return self.outer.compute_value(z) if is_finite else math.inf

    def initialize_penalty(self, lengths: Floats, objective_scale: float) -> None:
        """Weight each row so that it changes as much as the objective does, over a step of the given ``lengths``."""
        z, probes = self.initial.z, np.random.default_rng(0).standard_normal((4, len(lengths)))
        sizes = np.sqrt(np.mean([self.initial.apply_forward(lengths * probe) ** 2 for probe in probes], axis=0))
        sizes = np.maximum(sizes, np.abs(z - self._h.project_onto_domain(z)))
        sizes = np.where(sizes > 0, sizes, np.abs(z) + (z == 0))
        self._weights = self._initial_weights = objective_scale / self._reduce_rows(sizes)
        self._build_penalty()

    def update_penalty(self, y: Floats) -> bool:
        """Move the weights toward a multiple of the multipliers ``y``. Return False once they diverge."""
        self._update_count += 1
        target = _PENALTY_MARGIN * self._reduce_rows(y)
        floor = self._weights / 2 if self._update_count < _MAX_PENALTY_DECREASES else self._weights
        self._weights = np.maximum(target, np.maximum(floor, 1e-2 * np.minimum(self._initial_weights, self._weights)))
        self._build_penalty()
        return bool((self._weights < _MAX_PENALTY_GROWTH * self._initial_weights).all())

    def _reduce_rows(self, values: Floats) -> Floats:
        return np.abs(values).ravel() if self._h.traits.is_separable else np.array([norm(values)])

    def _build_penalty(self) -> None:
        if not self._h.traits.is_separable:
            self.outer = Distance(self._h).scale_by(float(self._weights[0]))
            return
        # A separable set is a box, and projecting a distant point shows its bounds.
        distant = np.full(self.initial.z.shape, 1e300)
        bounds = np.concatenate([self._h.project_onto_domain(sign * distant).ravel() for sign in (1, -1)])
        kept = np.flatnonzero(np.abs(bounds) < 1e299)
        factors = np.append(self._weights, -self._weights)[kept] if len(kept) else np.zeros(1)
        kept = kept if len(kept) else np.zeros(1, int)
        rows = sp.csr_array((factors, np.mod(kept, distant.size), np.arange(len(kept) + 1)), (len(kept), distant.size))
        self.outer = ReLU().compose(rows, factors * bounds[kept])
