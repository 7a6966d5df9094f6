"""The interface between a smooth loss and the proximal Newton engines.

Each loss compiles its own three kernels. The engines call them through the addresses in `DatafitParameters`, so an
engine is compiled once for all losses. Arrays are (outputs, rows), with each row scaled by the root of its weight.
"""

from __future__ import annotations

import functools
from typing import Any, ClassVar, NamedTuple

import numpy as np

from proxkit.core.kernel import call_kernel, get_kernel_address, kernel, shared_kernel, vector_kernel
from proxkit.core.root_finding import find_decreasing_root
from proxkit.core.tolerances import EPS, ROUNDING_RTOL
from proxkit.core.types import Floats, Indices


class DatafitParameters(NamedTuple):
    """The attributes of a `Datafit` as a record that kernels can read, and the addresses of its kernels."""

    sqrt_weights: Floats
    inverse_sqrt_weights: Floats
    offset: Floats
    target: Floats
    auxiliary_values: Floats
    indices: Indices
    constants: Floats
    lower_bound: float
    cancellation_scale: float
    rounding_curvature: float
    value_address: int = 0
    hessian_address: int = 0
    gap_address: int = 0
    coupling_address: int = 0  # Zero without a coupling kernel.


class LossEvaluation(NamedTuple):
    """A loss at some predictions. The kernels overwrite it."""

    predictions: Floats
    intercepts: Floats  # Those included in `predictions`, for centered columns.
    residual: Floats  # The negative gradient.
    workspace: Floats  # Rows that the value kernel may fill for the other kernels.
    value: Floats  # The loss minus its lower bound. It is an array of one entry, so that kernels can write it.
    rounding_error: Floats  # Of `value`; also one entry.


class Datafit:
    """A smooth convex loss of the predictions on one data set, as three compiled kernels.

    A loss that is a sum of scalar terms needs only `SmoothLoss`. Subclass this for any other, such as a partial
    likelihood, and name the subclass as the ``datafit_class`` of a `SmoothFamily`.

    Each kernel is a `kernel` that returns a float. Its argument ``datafit`` is a named tuple of the array and float
    attributes below. ``point`` has the arrays ``predictions`` and ``residual``, of shape (outputs, rows), and
    ``workspace``, with more rows. Row ``i`` of ``predictions`` is scaled by ``sqrt_weights[i]``, and derivatives
    are with respect to these scaled predictions. A row of zero weight must have a zero residual.

    Parameters
    ----------
    target : ndarray of shape (n_samples,)
        The targets.
    sqrt_weights : ndarray of shape (n_samples,)
        The square roots of the sample weights.
    offset : ndarray of shape (n_samples,), default=None
        A known term of each prediction.

    Attributes
    ----------
    value_kernel : kernel ``(datafit, point)``
        Writes the negative gradient to ``point.residual``, and returns the weighted loss.
    hessian_kernel : kernel ``(datafit, point, damping, out)``
        Writes the positive diagonal of the Hessian to ``out``, or a diagonal upper bound if the rows are coupled.
        ``damping`` moves it from the exact curvature, at 0, to a conservative one, at 1. Returns 0.0.
    gap_kernel : kernel ``(datafit, point, theta)``
        Returns an upper bound on the Fenchel-Young gap ``loss + conjugate(-theta) + theta' predictions``, which is
        infinite outside the domain of the conjugate. It may first move ``theta`` in place.
    coupling_kernel : kernel ``(datafit, workspace, vector, out)``, default=None
        For one output with coupled rows, whose Hessian is the result of ``hessian_kernel`` minus a positive
        semidefinite ``N``. Adds ``N @ vector`` to ``out``, at the point that wrote ``workspace``, and returns 0.0.
        ``N @ sqrt_weights`` must be zero. Without it, Newton steps use the diagonal bound and converge linearly.
    extra_workspace_row_count : int, default=3
        The number of rows of ``workspace`` beyond one per output.
    lower_bound : float, default=0.0
        A lower bound on the loss over all predictions. The engines minimize the loss minus this bound, so ``tol`` is
        relative to that difference.
    is_row_separable : bool, default=True
        Whether the loss is a sum over the rows. If not, it is refused on partitioned data.
    can_have_separation : bool, default=False
        Whether the loss can approach its infimum as the predictions diverge.
    target, sqrt_weights, inverse_sqrt_weights, offset : ndarray of shape (n_samples,)
        The inverse is zero where the weight is. ``offset`` is scaled like the predictions, which include it.
    auxiliary_values, constants, indices : ndarray, default=empty
        Two vectors of floats and one of integers, for the kernels' own use.
    cancellation_scale : float, default=0.0
        The magnitude of the terms that cancel in the value, for its rounding error.
    rounding_curvature : float, default=0.0
        The curvature at an exact fit, for the second-order term of that rounding error.
    output_count : int, default=1
        The number of predictions per row. Several are class scores: adding one number to all must not change the loss.
    min_damping : float, default=1e-30
        The least ``damping`` that the Hessian kernel receives.

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import Datafit, kernel
    >>> @kernel
    ... def compute_value(datafit, point):
    ...     total = 0.0
    ...     for i, target in enumerate(datafit.target):
    ...         point.residual[0, i] = datafit.sqrt_weights[i] * target - point.predictions[0, i]
    ...         total += point.residual[0, i] ** 2 / 2
    ...     return total
    >>> @kernel
    ... def compute_hessian(datafit, point, damping, out):
    ...     out.fill(1.0)
    ...     return 0.0
    >>> @kernel
    ... def compute_gap(datafit, point, theta):
    ...     total = 0.0
    ...     for i in range(theta.shape[1]):
    ...         total += (point.residual[0, i] - theta[0, i]) ** 2 / 2
    ...     return total
    >>> class Squares(Datafit):
    ...     value_kernel, hessian_kernel, gap_kernel = compute_value, compute_hessian, compute_gap
    >>> Squares(np.array([1.0, 3.0]), np.ones(2)).fit_intercepts(np.zeros((1, 2)))
    array([2.])
    """

    value_kernel: ClassVar[Any]
    hessian_kernel: ClassVar[Any]
    gap_kernel: ClassVar[Any]
    coupling_kernel: ClassVar[Any] = None
    is_row_separable: ClassVar[bool] = True
    _has_additive_kernels: ClassVar[bool] = False  # See `can_split_rows`.
    extra_workspace_row_count = 3
    can_have_separation = False
    output_count = 1
    min_damping = 1e-30
    lower_bound = cancellation_scale = rounding_curvature = 0.0
    auxiliary_values: Floats = np.empty(0)
    constants: Floats = np.empty(0)
    indices: Indices = np.empty(0, np.intp)

    def __init__(self, target: Floats, sqrt_weights: Floats, offset: Floats | None = None) -> None:
        self.target, self.sqrt_weights, has_weight = target, sqrt_weights, sqrt_weights > 0
        self.inverse_sqrt_weights = 1 / np.where(has_weight, sqrt_weights, np.inf)
        self.offset = np.zeros(len(has_weight)) if offset is None else np.where(has_weight, offset, 0.0) * sqrt_weights

    def __getstate__(self) -> dict[str, Any]:
        """Another process resolves the kernel addresses again."""
        return {name: value for name, value in vars(self).items() if name != "parameters"}

    def _get_kernels(self) -> tuple[Any, Any, Any]:
        return type(self).value_kernel, type(self).hessian_kernel, type(self).gap_kernel

    @functools.cached_property
    def parameters(self) -> DatafitParameters:
        """The record that the kernels receive. Its types are the same for every loss."""
        vectors = self.sqrt_weights, self.inverse_sqrt_weights, self.offset, self.target, self.auxiliary_values
        fields: list[Any] = [_require_vector(vector, np.float64) for vector in vectors]
        fields += _require_vector(self.indices, np.intp), _require_vector(self.constants, np.float64)
        fields += map(float, (self.lower_bound, self.cancellation_scale, self.rounding_curvature))
        return DatafitParameters._make([*fields, *_resolve_addresses(*self._get_kernels(), type(self).coupling_kernel)])

    def evaluate_loss(self, predictions: Floats, intercepts: Floats) -> LossEvaluation:
        """Evaluate the loss at scaled ``predictions`` of shape (outputs, rows), plus ``intercepts``."""
        count = self.output_count
        rows = np.empty((2 * count + self.extra_workspace_row_count, len(self.sqrt_weights)))
        predictions = np.add(predictions, intercepts[:, None] * self.sqrt_weights, order="C")
        point = LossEvaluation(predictions, intercepts.copy(), rows[:count], rows[count:], np.empty(1), np.empty(1))
        evaluate_loss(self.parameters, point)
        return point

    def fit_intercepts(self, predictions: Floats) -> Floats:
        """Return the intercepts that minimize the loss. They may be approximate unless ``predictions`` is zero."""

        def compute_descent_slope(intercept: float) -> float:
            return float(self.evaluate_loss(predictions, np.array([intercept])).residual[0] @ self.sqrt_weights)

        point = self.evaluate_loss(predictions, np.zeros(1))
        slope = point.residual[0] @ self.sqrt_weights
        if abs(slope) <= EPS * np.abs(point.residual[0]) @ self.sqrt_weights:
            return np.zeros(1)
        return np.array([find_decreasing_root(compute_descent_slope, np.copysign(self._estimate_shift(point), slope))])

    def _estimate_shift(self, point: LossEvaluation) -> float:
        """The first trial magnitude in the search for the intercept."""
        return 1.0


def can_split_rows(datafit: Datafit) -> bool:
    """Whether the value and the gap are the sums of those of any chunks of rows."""
    return datafit._has_additive_kernels and not datafit.lower_bound


def take_rows(parameters: DatafitParameters, rows: slice) -> DatafitParameters:
    """The parameters of a chunk of rows, for a loss that passes `can_split_rows`."""
    vectors = [vector[rows] for vector in parameters[:6]]  # Those before `constants`.
    scale = parameters.cancellation_scale * len(vectors[0]) / len(parameters.sqrt_weights)
    return DatafitParameters._make([*vectors, *parameters[6:]])._replace(cancellation_scale=scale)


def _require_vector(values: Any, dtype: type) -> Any:
    vector: Any = np.ascontiguousarray(values, dtype).reshape(-1)
    return vector if vector.flags.writeable and vector.flags.aligned else vector.copy()


@functools.cache
def _resolve_addresses(value_kernel: Any, hessian_kernel: Any, gap_kernel: Any, coupling_kernel: Any) -> list[int]:
    """The cache also keeps the kernels, and so their machine code, alive."""
    vector: Floats = np.empty(0)
    matrix = np.empty((0, 0))
    datafit = DatafitParameters(vector, vector, vector, vector, vector, Datafit.indices, vector, 0.0, 0.0, 0.0)
    point = LossEvaluation(matrix, vector, matrix, matrix, vector, vector)
    return [
        get_kernel_address(value_kernel, datafit, point),
        get_kernel_address(hessian_kernel, datafit, point, 0.0, matrix),
        get_kernel_address(gap_kernel, datafit, point, matrix),
        0 if coupling_kernel is None else get_kernel_address(coupling_kernel, datafit, matrix, matrix, matrix),
    ]


@shared_kernel
def evaluate_loss(datafit: DatafitParameters, point: LossEvaluation) -> float:
    """Fill in ``point`` from its predictions, and return the loss minus its lower bound."""
    value = call_kernel(datafit.value_address, (datafit, point)) - datafit.lower_bound
    value = 0.0 if value < 0 else value
    first_order, squared_norm = _compute_rounding_sensitivity(point.predictions, point.residual)
    magnitude = value + first_order + datafit.cancellation_scale / 10 + abs(datafit.lower_bound)
    point.value[0] = value
    point.rounding_error[0] = ROUNDING_RTOL * (magnitude + ROUNDING_RTOL * squared_norm * datafit.rounding_curvature)
    return value


@kernel
def compute_hessian_weights(datafit: DatafitParameters, point: LossEvaluation, damping: float, out: Floats) -> None:
    """With several outputs, the Hessian of a row is ``diag(c) - c c'``, where ``c`` is its column of ``out``."""
    call_kernel(datafit.hessian_address, (datafit, point, float(damping), out))


@kernel
def add_coupling_product(datafit: DatafitParameters, workspace: Floats, vector: Floats, out: Floats) -> None:
    """``out += N vector``, where the Hessian is a diagonal minus ``N``. The loss must have a coupling kernel."""
    call_kernel(datafit.coupling_address, (datafit, workspace, vector, out))


@kernel
def compute_fenchel_young_gap(datafit: DatafitParameters, point: LossEvaluation, theta: Floats) -> float:
    """At least ``loss + conjugate(-theta) + theta' predictions``. It may first move ``theta`` in place."""
    return call_kernel(datafit.gap_address, (datafit, point, theta))


@kernel
def compute_dual_tolerance(residual: Floats) -> float:
    """The difference between an entry of the dual point and of ``residual`` that rounding error explains."""
    mean_square = _compute_rounding_sensitivity(residual, residual)[1] / residual.size
    return 4 * EPS * (16 + residual.size**0.5) * mean_square**0.5


@vector_kernel
def _compute_rounding_sensitivity(predictions: Floats, residual: Floats) -> tuple[float, float]:
    """The effect on the value of a relative error in the predictions, to first and to second order."""
    first_order = squared_norm = 0.0
    for k in range(len(predictions)):
        z, r = predictions[k], residual[k]
        for i in range(len(z)):
            first_order += abs(z[i] * r[i])
            squared_norm += z[i] * z[i]
    return first_order, squared_norm
