"""An objective in standard form, with the maps from a solution of that form back to the user's variables."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from proxkit.canonical.standard_form.affine_map import make_variable_map
from proxkit.canonical.standard_form.builder import FormBuilder, Solution
from proxkit.canonical.standard_form.conversions import add_function, unwrap_function
from proxkit.catalog.affine import Affine, Slab
from proxkit.core.types import Array, Floats
from proxkit.engines.interior_point.problem import StandardForm
from proxkit.functions.base import Function


class StandardModel(NamedTuple):
    form: StandardForm  # The user's variable comes first.
    compute_multipliers: Callable[[Floats, list[Floats]], tuple[Floats, ...]]  # From its solution and its duals.


def convert_to_standard_form(objective: Function, x: Array) -> StandardModel:
    """Convert a sum of functions of a real array like ``x``, or raise `UnsupportedTermError`."""
    builder, variable = FormBuilder(x.size), replace(make_variable_map(0, x.size), shape=x.shape)
    multiplier_specs = []
    with np.errstate(all="ignore"):
        for term in objective.terms:
            outer, z, weight = unwrap_function(term, variable, 1.0)
            if isinstance(outer, Affine | Slab):  # Its multiplier has an entry per equation.
                outer, z, weight = unwrap_function(outer.convert_to_row_bounds(np.zeros(z.shape)), z, weight)
            builder.multiplier_parts = []
            add_function(outer, replace(z, pull_back=lambda y: y), weight, builder)
            multiplier_specs.append((z.size, builder.multiplier_parts))
        form, split_duals = builder.build_form()

    def compute_multipliers(x: Floats, duals: list[Floats]) -> tuple[Floats, ...]:
        solution = Solution(x, split_duals(duals))
        return tuple(sum((part(solution) for part in parts), np.zeros(size)) for size, parts in multiplier_specs)

    return StandardModel(form, compute_multipliers)
