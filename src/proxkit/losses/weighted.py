"""Losses with a weight for each row of a dataset."""

from dataclasses import dataclass

from proxkit.catalog.base_classes import SeparableFunction, cast_parameter
from proxkit.core.types import Array, Floats, Indices
from proxkit.functions.base import Function, set_frozen_fields
from proxkit.functions.calculus import Scaled
from proxkit.functions.elastic_net import ElasticNetFunction, ElasticNetSum
from proxkit.losses.multinomial import SoftmaxLoss


@dataclass(frozen=True, eq=False)
class _SampleWeightedLoss(SeparableFunction):
    inner: SeparableFunction
    weights: Floats  # Positive.

    def __post_init__(self) -> None:
        set_frozen_fields(self, traits=self.inner.traits)

    def _cast_weights(self, x: Array) -> Array:
        return cast_parameter(self, "weights", x)

    def compute_elementwise_values(self, x: Array) -> Array:
        return self._cast_weights(x) * self.inner.compute_elementwise_values(x)

    def compute_elementwise_conjugate(self, y: Array) -> Array:
        unweighted = self.inner.project_onto_dual_domain(y / self._cast_weights(y))
        return self._cast_weights(y) * self.inner.compute_elementwise_conjugate(unweighted)

    def project_onto_dual_domain(self, y: Array) -> Array:
        return self._cast_weights(y) * self.inner.project_onto_dual_domain(y / self._cast_weights(y))

    def compute_dual_scaling(self, y: Array) -> float:
        return self.inner.compute_dual_scaling(y / self._cast_weights(y))

    def get_lipschitz_constant(self, x: Array) -> float:
        return float(self.weights.max()) * self.inner.get_lipschitz_constant(x)

    def compute_subgradient(self, x: Array) -> Array:
        return self._cast_weights(x) * self.inner.compute_subgradient(x)

    def compute_subdifferential_bounds(self, x: Array) -> tuple[Array, Array] | None:
        bounds = None if self.traits.is_smooth else self.inner.compute_subdifferential_bounds(x)
        if bounds is None:
            return super().compute_subdifferential_bounds(x)
        return self._cast_weights(x) * bounds[0], self._cast_weights(x) * bounds[1]

    def compute_prox(self, v: Array, step: Array) -> Array:
        return self.inner.compute_prox(v, step * self._cast_weights(v))

    def get_gradient_lipschitz_constant(self) -> float | None:
        constant = self.inner.get_gradient_lipschitz_constant()
        return None if constant is None else constant * float(self.weights.max())

    def compute_hessian_diagonal(self, x: Array) -> Array | None:
        diagonal = self.inner.compute_hessian_diagonal(x)
        return None if diagonal is None else self._cast_weights(x) * diagonal


def build_weighted_loss(loss: Function, rows: Indices, weights: Floats) -> Function:
    """The terms of ``loss`` for some ``rows``, each times its entry of ``weights``, which must be positive."""
    if isinstance(loss, SoftmaxLoss):
        return SoftmaxLoss(loss.labels[rows], weights[rows])
    if isinstance(loss, Scaled):
        return build_weighted_loss(loss.inner, rows, weights).scale_by(loss.factor)
    loss = loss.select_entries(rows, weights.shape) if loss.traits.is_separable else loss
    weights = weights[rows]
    if (weights == weights[0]).all():
        return loss if weights[0] == 1 else loss.scale_by(float(weights[0]))
    if isinstance(loss, ElasticNetFunction):
        l1, l2 = (None if part is None else weights * part for part in (loss.l1, loss.l2))
        return ElasticNetSum(l1, l2, loss.lower, loss.upper)
    if isinstance(loss, SeparableFunction) and not loss.traits.has_restricted_domain:
        return _SampleWeightedLoss(loss, weights)
    raise ValueError(f"sample_weight must be equal or zero for the loss {loss!r}, which has no term per row to weight")
