"""The families of random problems."""

from collections.abc import Callable
from typing import NamedTuple

from tests.accuracy_contract.families import linear_models, multi_output, restoration, sums, unsolvable


class Family(NamedTuple):
    draw_solves: Callable  # (rng, seed) -> the solves of one problem, by name
    seed_count: int  # In the full run.


FAMILIES = {
    "least-squares": Family(linear_models.draw_least_squares, 100),
    "wide": Family(linear_models.draw_wide_regression, 70),
    "smooth-glm": Family(linear_models.draw_smooth_glm, 90),
    "quantile-svm": Family(linear_models.draw_piecewise_linear_model, 70),
    "structured-penalty": Family(linear_models.draw_structured_penalty, 60),
    "real-regression": Family(linear_models.draw_real_regression, 45),
    "multi-output": Family(multi_output.draw_multi_output, 40),
    "quadratic": Family(sums.draw_quadratic, 40),
    "composite": Family(sums.draw_composite, 140),
    "constrained": Family(sums.draw_constrained, 110),
    "huge-minimizer": Family(sums.draw_huge_minimizer, 30),
    "maximum": Family(sums.draw_maximum, 30),
    "poisson-intensity": Family(sums.draw_poisson_intensity, 40),
    "complex": Family(sums.draw_complex, 60),
    "foreign-operator": Family(sums.draw_foreign_operator, 30),
    "nonconvex": Family(sums.draw_phase_retrieval, 30),
    "unbounded": Family(unsolvable.draw_unbounded, 50),
    "infeasible": Family(unsolvable.draw_infeasible, 40),
    "image": Family(restoration.draw_image_restoration, 80),
    "trend": Family(restoration.draw_trend, 80),
    "real-signal": Family(restoration.draw_real_signal, 20),
    "low-rank": Family(restoration.draw_low_rank, 60),
}
