"""Dual values that are computed on first access, since most methods need a separate solve for their multipliers."""

from collections.abc import Callable, Mapping
from typing import Any

import cvxpy as cp
import numpy as np

from proxkit.core.result import Result
from proxkit.core.types import Array, Floats
from proxkit.cvxpy.bounds import AssembledTerm
from proxkit.cvxpy.model import GetMultiplier

type DeferredValues = Mapping[int, Callable[[], Array]]  # Computes the dual value of each constraint id.


class DeferredDual(cp.Variable):
    """A dual variable that calls ``compute_value``, which must save the value, when it is first read."""

    compute_value: Callable[[], None] | None = None

    @property
    def value(self) -> Array:
        if self.compute_value is not None:
            self.compute_value()
        return super().value

    @value.setter
    def value(self, value: Array) -> None:
        cp.Variable.value.fset(self, value)

    def save_value(self, *arguments: Any, **options: Any) -> None:
        self.compute_value = None
        super().save_value(*arguments, **options)

    def __getstate__(self) -> dict[str, Any]:
        _ = self.value  # The closure cannot be pickled.
        return dict(vars(self))


def defer_dual_value(constraint: Any, compute_dual: Callable[[], Array]) -> None:
    for index, variable in enumerate(constraint.dual_variables):
        if not isinstance(variable, DeferredDual):
            constraint.dual_variables[index] = variable = DeferredDual(variable.shape)
        variable.compute_value = lambda: constraint.save_dual_value(compute_dual())


def make_multiplier_getter(terms: list[AssembledTerm], result: Result) -> GetMultiplier:
    terms_by_source = {source: term for term in terms for source in term.sources}
    multipliers: dict[object, Floats] = {}

    def get_multiplier(source: object) -> Floats:
        if source not in multipliers:
            term = terms_by_source[source]
            parts = term.split_multiplier(np.ravel(result.multiplier(term.function)))
            multipliers.update(zip(term.sources, parts, strict=True))
        return multipliers[source]

    return get_multiplier
