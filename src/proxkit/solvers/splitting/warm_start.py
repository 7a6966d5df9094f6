"""What a splitting method keeps for the next, similar problem."""

from typing import NamedTuple

from proxkit.canonical.composite import CompositeProblem
from proxkit.core.arrays import get_array_key
from proxkit.core.types import Array
from proxkit.solvers.splitting.fixed_point import Iterate, SplittingOperator
from proxkit.solvers.splitting.linear_system import Factorization
from proxkit.solvers.splitting.penalties import PenaltyBalancer


class SplittingWarmStart(NamedTuple):
    """An immutable record for ``WarmStartCache.solver_state``."""

    duals: list[Array]
    penalties: list[float]  # Each block's `rho` times its mean row weight, which is independent of the equilibration.
    factorization: Factorization | None


def save_warm_start(problem: CompositeProblem, operator: SplittingOperator, iterate: Iterate) -> None:
    penalties = [rho * mean for rho, mean in zip(operator.rhos, operator.mean_row_weights, strict=True)]
    factorization = None if operator.update.system is None else operator.update.system.factorization
    record = SplittingWarmStart(operator.restore_duals(iterate.duals), penalties, factorization)
    problem.warm_start_cache.solver_state = record


def load_warm_start(problem: CompositeProblem, operator: SplittingOperator, balancer: PenaltyBalancer) -> Iterate:
    """Set the first penalties of ``operator`` and return the first iterate, from the cached record if that fits."""
    record, x, spaces = problem.warm_start_cache.solver_state, operator.space.flatten(problem.x0), operator.dual_spaces
    examples = [space.example for space in spaces]
    if not isinstance(record, SplittingWarmStart) or _describe_layout(record.duals) != _describe_layout(examples):
        operator.set_rhos(balancer.initial_rhos)
        return Iterate(x, [space.flatten(space.example * 0) for space in spaces], x)
    rhos = [penalty / mean for penalty, mean in zip(record.penalties, operator.mean_row_weights, strict=True)]
    if (system := operator.update.system) and record.factorization and system.adopt_factorization(record.factorization):
        rhos = record.factorization.rhos
    operator.set_rhos(balancer.initial_rhos if balancer.has_given_rho else rhos)
    duals = [space.flatten(y) for space, y in zip(spaces, record.duals, strict=True)]
    return Iterate(operator.update.take_gradient_step(x), duals, x)


def _describe_layout(arrays: list[Array]) -> list[object]:
    return [(tuple(array.shape), get_array_key(array)) for array in arrays]
