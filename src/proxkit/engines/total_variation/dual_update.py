"""The one form of dual step that serves both relaxed ADMM and accelerated alternating projections."""

from collections.abc import Callable
from typing import NamedTuple

from proxkit.core.types import Array

RELAXATION = 1.9


class DualPair(NamedTuple):
    dual: Array  # In the domain of the term's conjugate.
    trial: Array  # The reflected or extrapolated dual, which enters the next linear solve.


class DualUpdate(NamedTuple):
    """The weights of the two linear combinations in `apply_update`."""

    dual_weight: float
    trial_weight: float
    image_weight: float
    result_weight: float
    argument_weight: float
    previous_weight: float

    def apply_update(self, pair: DualPair, image: Array, compute_prox: Callable[[Array], Array]) -> DualPair:
        """``image`` is the term's operator applied to the solution of the linear system."""
        argument = self.dual_weight * pair.dual + self.trial_weight * pair.trial + self.image_weight * image
        result = compute_prox(argument)
        trial = self.result_weight * result + self.argument_weight * argument + self.previous_weight * pair.dual
        return DualPair(result, trial)


def make_admm_update(step: float, next_step: float, relaxation: float = RELAXATION) -> DualUpdate:
    """The Douglas-Rachford variable ``2 * dual - trial`` is relaxed, and then rescaled for ``next_step``."""
    ratio = next_step / step
    return DualUpdate(2 - relaxation, relaxation - 1, relaxation * step, 1 + ratio, -ratio, 0.0)


def make_projection_update(step: float, momentum: float) -> DualUpdate:
    return DualUpdate(0.0, 1.0, step, 1 + momentum, 0.0, -momentum)
