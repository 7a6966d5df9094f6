"""Regularization paths on a device, with the interface of the in-memory `solve_path`.

Least squares needs the rows only for products and Gram blocks, so the in-memory engine runs on the device's design.
Any other loss has work per row in each Newton step. The partitioned engine needs only sums over the rows, and steps a
window of alphas in each round, so the device is its one block.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from proxkit.core.threads import limit_blas_threads
from proxkit.core.types import Array, Floats
from proxkit.design.base import Design
from proxkit.design.device import DeviceDesign
from proxkit.design.multi_output import MultiOutputDesign
from proxkit.engines.batch import InitialPoint, PathBatch
from proxkit.engines.glm_path import engine as in_memory
from proxkit.engines.glm_path.newton_working_set import evaluate_initial_loss
from proxkit.engines.partitioned.device_reductions import DeviceBlock
from proxkit.engines.partitioned.engine import select_engine_tolerance, solve_partitioned_path
from proxkit.engines.partitioned.problem import FiniteSumProblem, LossTraits, append_intercepts
from proxkit.terms.array_loss import ArrayLoss
from proxkit.terms.datafit import Datafit
from proxkit.terms.groups import Groups, add_group_penalty
from proxkit.terms.penalty import Penalty

_MAX_SERIAL_COEFFICIENTS = 1000


@dataclass(frozen=True)
class DevicePathSolver:
    create_array_loss: Callable[[Datafit, Callable[[Array], Array]], ArrayLoss | None]

    def solve_path(
        self, design: Design, loss: Datafit | Floats, penalty: Penalty, groups: Groups | None, alphas: Floats,
        start: InitialPoint | None, tol: float, max_iter: int,
    ) -> Iterator[PathBatch]:  # fmt: skip
        """Raise a `CapacityError` once the working set is too large for its Gram matrix."""
        if not isinstance(loss, Datafit):
            yield from in_memory.solve_path(design, loss, penalty, groups, alphas, start, tol, max_iter)
            return
        base = design.base if isinstance(design, MultiOutputDesign) else design
        assert isinstance(base, DeviceDesign)
        problem, means = self._build_problem(base, loss, penalty, groups), base.column_means
        w = _select_initial_point(problem, design, loss, penalty, start, alphas[0])
        solutions = solve_partitioned_path(problem, alphas, w, select_engine_tolerance(tol, len(alphas)), max_iter)
        limit_threads = limit_blas_threads if len(w) <= _MAX_SERIAL_COEFFICIENTS else contextlib.nullcontext
        for alpha in alphas:
            with limit_threads():  # The subproblems alternate between NumPy's and SciPy's thread pools.
                solution = next(solutions)
            yield problem.create_batch(solution, alpha, means, tol)

    def _build_problem(
        self, design: DeviceDesign, datafit: Datafit, penalty: Penalty, groups: Groups | None
    ) -> FiniteSumProblem:
        count, sqrt_weights = datafit.output_count, design.sqrt_weights
        penalty = append_intercepts(penalty, design.column_norms == 0, count, design.is_centered)
        if groups is not None:
            parts: list[Array] = [np.pad(part.reshape(count, -1), [(0, 0), (0, 1)]).ravel() for part in groups[:2]]
            penalty, groups = add_group_penalty(penalty, *parts)
        block = DeviceBlock(design, datafit, self.create_array_loss(datafit, design.features.upload))
        norms = np.tile(np.append(design.column_norms, np.linalg.norm(sqrt_weights)), count)
        traits = LossTraits(False, False, datafit.can_have_separation)
        return FiniteSumProblem(block.compute_reductions, traits, len(sqrt_weights), count, norms, penalty, groups)


def _select_initial_point(
    problem: FiniteSumProblem, design: Design, datafit: Datafit, penalty: Penalty, start: InitialPoint | None,
    alpha: float,
) -> Floats:  # fmt: skip
    """The better of ``start`` and the minimizer of the penalty, with its intercepts for the centered columns."""
    null_coef, count = penalty.project_zero_onto_bounds(), problem.output_count
    points, values = [], []
    candidates = [InitialPoint(null_coef) if null_coef.any() else None]
    if start is not None and start.coefs.any():
        coefs = np.where(design.column_norms > 0, np.clip(start.coefs, penalty.lower, penalty.upper), null_coef)
        candidates.append(start._replace(coefs=coefs))
    for candidate in candidates:
        with np.errstate(all="ignore"):
            evaluation = evaluate_initial_loss(design, datafit, candidate)
        coefs = null_coef if candidate is None else candidate.coefs
        points.append(np.column_stack([coefs.reshape(count, -1), evaluation.intercepts]).ravel())
        values.append(evaluation.value[0] + problem.compute_penalty(points[-1], alpha))
    return points[-1] if values[-1] <= values[0] else points[0]
