"""An estimator's objective at the returned coefficients, computed from the user's ``X`` for `certify_solution`."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from proxkit.core.arrays import cast_to_double, compute_serial_inner
from proxkit.core.certification import Evaluation
from proxkit.core.objective_rounding import estimate_objective_rounding
from proxkit.core.tolerances import EPS, ROUNDING_RTOL
from proxkit.core.types import Floats
from proxkit.design.device_features import DeviceFeatures
from proxkit.glm.data import Dataset
from proxkit.losses.base import Family, Task

_CHUNK_ENTRIES = 1 << 17


def evaluate_fit(
    data: Dataset, family: Family, task: Task, coef: Floats, intercepts: Floats, penalty: float,
    may_be_exact: bool = True,
) -> Evaluation:  # fmt: skip
    """The weighted sum of the losses at ``coef`` and the (outputs, 1) ``intercepts``, plus the value ``penalty``.

    Only with ``may_be_exact`` can the rounding error be the wider margin of an exact fit.
    """
    predicted = multiply_coef(data.X, coef)
    predicted += intercepts if data.offset is None else intercepts + data.offset
    with np.errstate(all="ignore"):
        losses = family.compute_losses(task, predicted)
        fun = _sum_weighted(losses, data.weights) + penalty

    def propagate_error(prediction_error: Floats) -> float:
        """The change in the loss when each output's predictions are perturbed in the worse direction."""
        change = np.zeros_like(losses) + EPS * family.get_cancellation_magnitudes(task)
        for mask in np.eye(task.output_count)[..., None]:
            perturbed = (family.compute_losses(task, predicted + sign * mask * prediction_error) for sign in (-1, 1))
            change += np.maximum(*(np.abs(values - losses) for values in perturbed))
        return _sum_weighted(change, data.weights)

    def estimate_rounding_error() -> float:
        magnitudes = multiply_coef(data.X, np.abs(coef), is_absolute=True)
        magnitudes += np.abs(predicted) + np.abs(intercepts) + np.abs(np.reshape(task.target_offset, (-1, 1)))
        with np.errstate(all="ignore"):
            magnitudes *= family.compute_error_directions(task, predicted)
            value = fun if may_be_exact else np.inf
            error = estimate_objective_rounding(lambda rtol: propagate_error(rtol * magnitudes), value)
            return error + ROUNDING_RTOL * fun

    return Evaluation(coef, fun, estimate_rounding_error)


def multiply_coef(X: Any, coef: Floats, is_absolute: bool = False) -> Floats:
    """``coef @ X.T``, or ``coef @ abs(X).T``, in double precision and without a dense copy of ``X``."""
    is_blas_ready = isinstance(X, np.ndarray) and X.dtype == np.float64 and X.flags.forc and not is_absolute
    if is_blas_ready and 16 * np.count_nonzero(coef) > coef.size:
        return coef.dot(X.T)
    support = np.flatnonzero(coef.any(axis=0))
    if isinstance(X, DeviceFeatures):
        if is_absolute and len(support):
            X, coef = X.take_columns(support).map_values(lambda values: abs(cast_to_double(values))), coef[:, support]
        return (X @ coef.T).T
    if sp.issparse(X):
        if X.format == "csc" and 4 * len(support) < X.shape[1]:
            X, coef = X[:, support], coef[:, support]
        return ((abs(X.astype(np.float64)) if is_absolute else X) @ coef.T).T
    columns = support if 4 * len(support) < X.shape[1] else slice(None)  # Gathering is slower than converting.
    products, coef = np.empty((len(coef), len(X))), coef[:, columns]
    for start in range(0, len(X), row_count := 1 + _CHUNK_ENTRIES // (coef.shape[1] + 1)):
        chunk = X[start : start + row_count, columns].astype(np.float64, copy=False)
        products[:, start : start + row_count] = coef @ (np.abs(chunk) if is_absolute else chunk).T
    return products


def _sum_weighted(losses: Floats, weights: Floats) -> float:
    total = compute_serial_inner(losses, weights)
    # The loss of a row of zero weight may overflow, which makes the total NaN.
    return total if total == total else float(losses[weights > 0] @ weights[weights > 0])
