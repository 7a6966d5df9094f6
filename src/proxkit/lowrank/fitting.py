"""Fitting the offsets and the low-rank part to all observed entries, with the selected hyperparameters."""

from typing import NamedTuple

from proxkit.core.arrays import clip
from proxkit.core.driver import SolverOptions, run_solver
from proxkit.core.result import State
from proxkit.core.tolerances import ROUNDING_RTOL
from proxkit.engines.low_rank.completion import CompletionEngine
from proxkit.engines.low_rank.subspace import Factors, compute_thin_svd
from proxkit.lowrank.objectives import evaluate_completion
from proxkit.lowrank.observed_entries import ObservedEntries
from proxkit.lowrank.offsets import Offsets, fit_offsets
from proxkit.lowrank.selection import HyperparameterSelection


class CompletionFit(NamedTuple):
    offsets: Offsets
    factors: Factors
    alpha: float
    gap: float | None
    iteration_count: int


def fit_completion(
    entries: ObservedEntries, alpha: float | None, selection: HyperparameterSelection, options: SolverOptions
) -> CompletionFit:
    """``alpha=None`` uses the alpha of ``selection``."""
    if entries.shape[0] < entries.shape[1]:
        fit = fit_completion(entries.transpose(), alpha, selection.transpose(), options)
        return fit._replace(offsets=fit.offsets.transpose(), factors=fit.factors.transpose())
    offsets, ridge, search = selection
    if ridge is not None:
        offsets = fit_offsets(entries, ridge, offsets)
    centered = offsets.subtract_from(entries)
    engine, exact = CompletionEngine(*centered), None
    if search is not None and search.factors.rank:
        engine.set_factors(search.factors, alpha := search.alpha)
    elif alpha is None:  # Rank zero predicted best, and it is optimal for alpha >= alpha_max.
        alpha = engine.compute_alpha_max(is_upper_bound=True)
        exact = State(engine.factors, engine.compute_objective(alpha), gap=0.0)
    elif alpha == 0 or (entries.shape[1] <= 100 and entries.is_fully_observed_once()):
        exact = _solve_closed_form(centered, alpha)
    states = iter([exact]) if exact else engine.generate_iterates(alpha, options.tol, options.max_iter)
    result = run_solver(states, None, options, "completion", "", lambda s: evaluate_completion(s.x, centered, alpha))
    return CompletionFit(offsets, result.x, alpha, result.gap, max(result.nit, 1))


def _solve_closed_form(entries: ObservedEntries, alpha: float) -> State:
    """Soft-threshold the matrix of per-entry means, which is optimal if ``alpha == 0`` or each entry occurs once."""
    means = entries.build_dense_matrix()
    left, values, right = compute_thin_svd(means, means)
    deviations, clipped = entries.values - means[entries.rows, entries.columns], clip(values, None, alpha)
    optimum = float(deviations @ deviations / 2 + clipped @ (values - clipped / 2))
    return State(Factors(left, values - alpha, right).truncate(ROUNDING_RTOL * float(values[0])), optimum, gap=0.0)
