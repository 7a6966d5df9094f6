"""The input and output records of the path engines for linear models."""

from typing import Literal, NamedTuple

from proxkit.core.types import Floats, Indices, Mask

PathStatus = Literal["converged", "max_iter", "stalled", "unattained"]


class InitialPoint(NamedTuple):
    coefs: Floats
    intercepts: Floats | None = None


class PathBatch(NamedTuple):
    """Consecutive points of a path. The first ``finalized_count`` are final; the next, if any, is an iterate."""

    columns: Indices
    coefs: Floats  # Shape (points, columns); all other coefficients are zero.
    fun: Floats
    gap: Floats
    objective_rounding_error: Floats
    iteration_counts: Indices
    finalized_count: int
    status: PathStatus  # Any status but "converged" implies `finalized_count == 1`.
    intercepts: Floats  # Shape (points, outputs), for uncentered columns.
    stationarity: Floats | None = None  # The relative optimality residuals of a non-convex problem, whose gaps are NaN.


class BatchCertificate(NamedTuple):
    """The duality gaps of a batch on a working set, with one row or entry per alpha."""

    fun: Floats
    gap: Floats
    objective_rounding_error: Floats
    is_certified: Mask
    correlations: Floats
    residuals: Floats | None = None
    projection_steps: Floats | None = None  # The coefficient steps from `project_dual_point`.
    intercepts: Floats | None = None  # For centered columns; None if the loss makes them zero.
