"""The problem record and the grid interface that the total-variation solvers share."""

import math
from typing import NamedTuple, Protocol

import numpy as np

from proxkit.core.types import Array, Floats, Mask

UNBOUNDED = (-math.inf, math.inf)


class TVProblem(NamedTuple):
    """Minimize ``|observed_mask * (psf * u - y)|^2 / 2 + weight * TV(u)`` subject to ``bounds``.

    ``y`` has shape (channels, *axes), with no spatial axis of length one. At most one of ``observed_mask`` and ``psf``
    is set. A ``psf`` requires a nonzero sum and a positive ``weight``. A fully observed single-channel signal may have
    one weight per edge. ``omits_border`` and ``fixes_observed`` require a 2-D NumPy image and no ``psf``.
    """

    y: Array
    weight: Array
    is_isotropic: bool = True
    observed_mask: Mask | None = None
    psf: Floats | None = None
    bounds: tuple[float, float] = UNBOUNDED
    omits_border: bool = False  # Whether the gradient is zero on the last row and the last column.
    fixes_observed: bool = False  # Whether ``u = y`` on ``observed_mask`` is a constraint, which replaces the loss.


def get_batch_size(axis_count: int) -> int:
    """Return the number of Chambolle-Pock iterations per batch."""
    return 8 if axis_count == 3 else 16


def compute_dual_scale(component_count: int, dtype: type) -> float:
    """Return a factor that makes projected duals feasible, which rounding can leave slightly outside the unit ball."""
    return 1 - (4 + component_count) * float(np.finfo(dtype).eps) / 2


class GridIterates(Protocol):
    """The primal and dual iterates of the Chambolle-Pock method, for a `TVProblem` with unit weight and no blur."""

    dtype: type  # The working precision.
    axis_count: int
    batch_size: int  # Iterations per call of `run_iterations`.

    def run_iterations(self, steps: Floats) -> None:
        """Run one iteration per row ``(tau, sigma, theta)`` of ``steps``."""

    def compute_objective_and_gap(self) -> tuple[float, float]:
        """Return the objective and the duality gap, computed in float64."""

    def convert_to_float64(self) -> None:
        """Switch the working precision to float64."""

    def get_image(self) -> Array:
        """Return a float64 copy of the primal iterate."""
