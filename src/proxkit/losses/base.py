"""What the estimators and `minimize` require of a loss."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol

import numpy as np

from proxkit.core.arrays import move_to_host
from proxkit.core.types import Array, Floats
from proxkit.terms.datafit import Datafit

if TYPE_CHECKING:
    from proxkit.functions.base import Function

Link = Literal["identity", "log", "logit", "margin"]


class Targets(Protocol):
    """The part of a dataset that a loss reads."""

    @property
    def y(self) -> Array: ...
    @property
    def weights(self) -> Floats: ...
    @property
    def classes(self) -> Any: ...


class Task(NamedTuple):
    """Consecutive outputs that are fitted together."""

    first_output: int
    output_count: int
    target: Array  # Minus `target_offset`. For least squares (outputs, rows), otherwise one entry per row.
    target_offset: Array = 0.0
    weights: Array = None  # For a loss that is not evaluated row by row.


class Family(ABC):
    """A loss without its data: the link, target validation, the engine's input and the validation score."""

    score_name: ClassVar[str] = "loss"
    ratio_name: ClassVar[str | None] = None  # What `exp(coef)` is, as the name of a column of `coefficients()`.
    function_classes: ClassVar[tuple[type, ...]] = ()  # `SparseGLM` accepts these classes in place of the name.
    is_squared_error: ClassVar[bool] = False
    link: Link = "identity"
    can_have_separation = False  # Whether the loss can approach its infimum as the predictions diverge.
    # Such a loss has no intercept, and the error of a test fold is what its rows add to the training fold's error.
    is_partial_likelihood: ClassVar[bool] = False

    @property
    def is_row_separable(self) -> bool:
        return True

    @property
    def is_translation_invariant(self) -> bool:
        """Whether the loss depends only on ``y - prediction``, so that an offset can be subtracted from ``y``."""
        return self.link == "identity"

    @property
    def is_classifier(self) -> bool:
        return self.link in ("logit", "margin")

    def get_output_names(self) -> list[str] | None:
        """A name for each output, if the loss defines the outputs, as a list of quantiles does."""
        return None

    @classmethod
    def match_function(cls, function: Function, factor: float) -> tuple[Family, float] | None:
        """``factor * function`` as a family of this class and its multiplier, if it is one."""
        return None

    def fill_default_scale(self, estimate_scale: Callable[[], float]) -> Family:
        """Replace a missing parameter in the units of ``y`` by a robust scale of the residuals."""
        return self

    def check_targets(self, data: Targets) -> None:  # noqa: B027
        """Raise if the targets of the whole dataset leave no optimum."""

    @abstractmethod
    def create_tasks(self, data: Targets, is_centered: bool) -> list[Task]:
        """Validate and encode the targets. On partitioned data, this also runs on each chunk of rows."""

    @abstractmethod
    def compute_errors(self, y: Array, predictions: Floats) -> Floats:
        """The validation error of each row, as (rows, alphas), from predictions as (outputs, rows, alphas)."""

    def sum_errors(self, y: Array, predictions: Floats, weights: Floats) -> Floats:
        """The weighted validation error per alpha. Unless `is_row_separable`, the rows must be a whole fold."""
        return weights @ self.compute_errors(y, predictions)

    def compute_losses(self, task: Task, predictions: Floats) -> Floats:
        """The training loss of each row, from predictions minus ``task.target_offset`` as (outputs, rows)."""
        return self.compute_errors(task.target, predictions[..., None])[:, 0]

    def compute_score(self, y: Any, predicted: Array, sample_weight: Any, offset: Floats | None) -> float:
        """An estimator's ``score`` from the result of its ``predict``: by default, accuracy or R2."""
        from sklearn.metrics import accuracy_score, r2_score

        return float((accuracy_score if self.is_classifier else r2_score)(y, predicted, sample_weight=sample_weight))

    def compute_numeric_targets(self, data: Targets) -> Array:
        """The targets whose correlations with the features rank them, for the default alpha."""
        return data.y

    def get_cancellation_magnitudes(self, task: Task) -> Array:
        """The magnitude of the terms that cancel in each row's loss, which bounds its rounding error."""
        return 0.0

    def compute_error_directions(self, task: Task, predictions: Floats) -> Array:
        """The signs of the prediction errors that change the loss most. They matter only if the rows are coupled."""
        return 1.0

    def create_function(self, task: Task) -> tuple[Function, Array, Array]:
        """``(f, signs, b)`` such that the loss is ``f(signs * predictions - b)``, up to a constant."""
        raise ValueError(f"penalty must have only L1, ridge, bound and disjoint group terms for the loss {self!r}")


class SmoothFamily(Family):
    """A smooth loss that `SparseGLM` accepts, defined by a `Datafit`.

    A loss that is a sum of scalar terms needs only `SmoothLoss`. For any other, subclass this and set
    ``datafit_class``. Cross-validation then scores each fold by the datafit of its held-out rows.

    Attributes
    ----------
    datafit_class : type
        A subclass of `Datafit`, which is constructed as ``datafit_class(y, sqrt_weights, offset)``.
    link : {"identity", "log"}, default="identity"
        With "log", ``predict`` exponentiates the linear predictor.
    score_name : str, default="loss"
        The name of the validation error in summaries and plots.
    can_have_separation : bool, default=False
        As in `Datafit`.

    Examples
    --------
    >>> from proxkit import Datafit, SmoothFamily
    >>> class CoxDatafit(Datafit):  # Its three kernels are omitted here.
    ...     is_row_separable = False
    >>> class Cox(SmoothFamily):
    ...     datafit_class, score_name = CoxDatafit, "partial likelihood"
    >>> Cox().is_row_separable
    False
    """

    datafit_class: ClassVar[type[Datafit]] = Datafit

    @property
    def is_row_separable(self) -> bool:
        return self.datafit_class.is_row_separable

    @property
    def is_translation_invariant(self) -> bool:
        return self.is_squared_error

    def create_tasks(self, data: Targets, is_centered: bool) -> list[Task]:
        return [Task(0, 1, data.y, weights=data.weights)]

    def create_datafit(self, task: Task, sqrt_weights: Floats, offset: Floats | None) -> Datafit | Floats:
        """The engine's input. An array is the scaled target of least squares."""
        return self.datafit_class(task.target, sqrt_weights, offset)

    def _evaluate_datafit(self, y: Array, predictions: Floats, weights: Floats) -> Floats:
        """The loss minus its lower bound per alpha, from predictions as (outputs, rows, alphas)."""
        datafit = self.datafit_class(y, np.sqrt(weights))
        scaled = np.where(weights > 0, np.moveaxis(predictions, 2, 0), 0.0) * datafit.sqrt_weights
        return np.array([datafit.evaluate_loss(z, np.zeros(len(z))).value[0] for z in scaled])

    def compute_errors(self, y: Array, predictions: Floats) -> Floats:
        """By default, each row gets the mean loss."""
        return np.tile(self._evaluate_datafit(y, predictions, np.ones(len(y))) / len(y), (len(y), 1))

    def sum_errors(self, y: Array, predictions: Floats, weights: Floats) -> Floats:
        return (super().sum_errors if self.is_row_separable else self._evaluate_datafit)(y, predictions, weights)

    def compute_losses(self, task: Task, predictions: Floats) -> Floats:
        if task.weights is None:
            return super().compute_losses(task, predictions)
        (total,) = self._evaluate_datafit(task.target, predictions[..., None], task.weights)
        return np.full(len(task.weights), total / task.weights.sum())

    def compute_error_directions(self, task: Task, predictions: Floats) -> Array:
        if self.is_row_separable or task.weights is None:
            return 1.0
        datafit = self.create_datafit(task, np.sqrt(task.weights), None)
        assert isinstance(datafit, Datafit)
        scaled = np.where(task.weights > 0, predictions, 0.0) * datafit.sqrt_weights
        return np.sign(datafit.evaluate_loss(scaled, np.zeros(len(scaled))).residual)


class PiecewiseLinearFamily(Family):
    """A loss with one breakpoint per row, for the piecewise-linear engine."""

    @abstractmethod
    def get_piece_slopes(self, task: Task) -> tuple[Array, Array]:
        """The slopes of a row's loss in ``target - prediction``, below and above zero."""

    def compute_losses(self, task: Task, predictions: Floats) -> Floats:
        (left, right), residuals = self.get_piece_slopes(task), task.target - predictions[0]
        return np.maximum(left * residuals, right * residuals)


class Composition(NamedTuple):
    """The argument ``signs * (A x) - b`` of a loss in a sum, where ``A`` is the engine's matrix."""

    b: Floats
    signs: Floats  # The rows with -1 were negated to give the matrix a constant column.
    shape: tuple[int, ...]
    has_intercept: bool

    def broadcast(self, values: Any) -> Floats:
        """An elementwise parameter of the loss as a vector."""
        return (np.zeros(self.shape) + move_to_host(values)).ravel()


class DatafitFunction(ABC):
    """A mixin for a `Function` that `minimize` passes to the path engine when it is composed with a matrix.

    The function must equal its datafit, minus the datafit's ``lower_bound``, plus ``compute_data_constant``.
    """

    can_flip_rows: ClassVar[bool] = False  # Whether `create_datafit` accepts negative signs.
    is_multi_output: ClassVar[bool] = False

    @abstractmethod
    def create_datafit(self, composition: Composition) -> Datafit | None:
        """The datafit with unit weights, or None if the engine does not support these parameters."""


def mask_target(data: Targets) -> Floats:
    """The target, with zeros in the rows of zero weight."""
    return np.where(data.weights > 0, data.y, 0.0)


def require_squarable(target: Floats) -> Floats:
    if not np.abs(target).max() < 1e150:
        raise ValueError("y has values too large to square")
    return target


def create_residual_task(data: Targets, is_centered: bool) -> Task:
    """For a loss of the residuals. Subtracting the weighted median keeps a large mean from costing digits."""
    median = float(np.quantile(data.y, 0.5, weights=data.weights, method="inverted_cdf")) if is_centered else 0.0
    return Task(0, 1, np.where(data.weights > 0, data.y - median, 0.0), median)


def create_one_vs_rest_tasks(data: Targets) -> list[Task]:
    labels = [1] if len(data.classes) == 2 else range(len(data.classes))
    return [Task(index, 1, np.where(data.y == label, 1.0, -1.0)) for index, label in enumerate(labels)]


def encode_signs(y: Array, output_count: int) -> Floats:
    """Class indices as one-versus-rest targets of -1 and 1, with the shape (outputs, rows, 1)."""
    labels = np.arange(output_count) + (output_count == 1)
    return np.where(labels[:, None] == y, 1.0, -1.0)[..., None]
