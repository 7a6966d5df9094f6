"""The interior-point solve: its set-up, its loop, and the diagnosis of infeasible and unbounded problems."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

import numpy as np

from proxkit.core.result import Status
from proxkit.core.types import Floats
from proxkit.engines.interior_point import certificates, compiled_loop, start
from proxkit.engines.interior_point.active_set import REGULARIZATION, ActiveSetRun
from proxkit.engines.interior_point.candidates import CandidateSearch, Report, Translation
from proxkit.engines.interior_point.equilibration import Equilibration, equilibrate_problem, estimate_scales
from proxkit.engines.interior_point.iteration import Iterate, Regularization, StepOptions
from proxkit.engines.interior_point.newton_system import NewtonSystem
from proxkit.engines.interior_point.pieces import Pieces, PieceState
from proxkit.engines.interior_point.problem import StandardForm
from proxkit.engines.interior_point.regularization import RegularizedStepper
from proxkit.engines.interior_point.terms import Scales, TermState
from proxkit.linalg.kkt.selection import KKTPlan, plan_kkt_solver

_MAX_ITERATIONS, _MAX_STALLED_ITERATIONS = 300, 12
_DIVERGENCE_FACTOR = 1e4  # Relative to the initial scales.
_FEASIBILITY_TOL, _RECESSION_TOL = 1e-2, 1e-6  # A ray must be exact, so polishing it earlier would be wasted.
_FACE_COMPLEMENTARITIES = 1e-9, 1e-13  # Relative to the start. The compiled loop tries the predicted face at each.
_MIN_RESTART_ERROR = 1e-8  # Relative. A smaller error is at the limit of the precision.


class PreparedProblem(NamedTuple):
    form: StandardForm  # Scaled.
    equilibration: Equilibration
    plan: KKTPlan


class SavedIterate(NamedTuple):
    """The end of a solve, in scaled variables, with the scales at which it started."""

    x: Floats
    states: list[TermState]
    scales: Scales


def prepare_problem(form: StandardForm) -> PreparedProblem:
    with np.errstate(all="ignore"):
        equilibration, scaled = equilibrate_problem(form)
    return PreparedProblem(scaled, equilibration, select_plan(scaled))


def select_plan(form: StandardForm) -> KKTPlan:
    return compiled_loop.plan_compiled_loop(form) or plan_kkt_solver(form.kkt_structure)


class InteriorPointRun:
    """One solve. Floating-point errors must be ignored while it runs."""

    def __init__(self, form: StandardForm, plan: KKTPlan, tol: float, data_constant: float = 0.0) -> None:
        self._form, self._tol, self._data_constant = form, tol, data_constant
        self._plan = plan
        # A corrector costs two solves, and pays only if it saves a part of a much more expensive factorization.
        corrector_count = 3 if plan.factorization_seconds > 10 * plan.solve_seconds else 2
        self._options = StepOptions(any(term.is_nonlinear for term in form.terms), corrector_count)

    @functools.cached_property
    def _system(self) -> NewtonSystem:
        form = self._form
        return NewtonSystem(form.A, form.hessian, form.coupling_pattern, self._plan.build())

    def _start_cold_iteration(self, origin: Floats | None) -> None:
        """With an ``origin``, the variable of the iterate is ``x - origin``."""
        form = self._form if origin is None else self._form.move_origin(origin)
        iterate, scales = start.create_cold_iterate(form, self._system, estimate_scales(form), self._options)
        self._set_iterate(form, iterate, scales, origin)

    def _set_iterate(self, form: StandardForm, iterate: Iterate, scales: Scales, origin: Floats | None = None) -> None:
        self.iterate, self.scales, translation = iterate, scales, Translation(self._form, origin)
        self.search = CandidateSearch(form, iterate, scales, self._tol, self._data_constant, translation)

    def generate_warm_reports(self, saved: SavedIterate) -> Iterator[Report]:
        """Yield reports without a status, from active-set steps and then from a warm interior-point run."""
        form, system, options, (x, states, scales) = self._form, self._system, self._options, saved
        if report := self._solve_nearby_face(system, saved, REGULARIZATION):
            yield report
        self._set_iterate(form, start.create_warm_iterate(form, system, scales, options, x, states), scales)
        yield from self._iterate_until_stall(diagnoses=False)

    def _solve_nearby_face(self, system: NewtonSystem, saved: SavedIterate, regularization: float) -> Report | None:
        """Return a certified point from active-set steps, if the problem is piecewise linear-quadratic."""
        form, (x, states, scales) = self._form, saved
        if len(states) == 1 and type(term := form.terms[0]) is Pieces and isinstance(states[0], PieceState):
            with contextlib.suppress(np.linalg.LinAlgError):
                run = ActiveSetRun(form, term, system, scales, regularization)
                if iterate := run.find_optimal_iterate(x, states[0], self._options):
                    self._set_iterate(form, iterate, scales)
                    return self.search.certify_face_point()
        return None

    def generate_compiled_reports(
        self, initial_scales: Scales | None, saved: SavedIterate | None = None, diagnoses: bool = True
    ) -> Iterator[Report]:
        """Try the compiled loop, if it is planned. Its iterations are reported only if they lead to a solution."""
        if self._plan.name != compiled_loop.PLAN_NAME:
            return
        form, loop = self._form, compiled_loop.CompiledLoop(self._form)
        system, points = NewtonSystem(form.A, form.hessian, None, loop), list[Floats]()
        if saved and (report := self._solve_nearby_face(system, saved, compiled_loop.FACE_REGULARIZATION)):
            yield report
        initial_scales = initial_scales or estimate_scales(form)
        iterate, scales = start.create_cold_iterate(form, system, initial_scales, self._options)
        for fraction in _FACE_COMPLEMENTARITIES:
            if (new_points := loop.advance_iterate(iterate, scales, fraction)) is None:
                break
            points.extend(new_points)
            last = SavedIterate(iterate.x, list(iterate.states), scales)
            if report := self._solve_nearby_face(system, last, compiled_loop.FACE_REGULARIZATION):
                yield report._replace(earlier_points=points[:-1])
                return
        if diagnoses and fraction == _FACE_COMPLEMENTARITIES[0]:  # The loop diverged.
            iterate, scales = start.create_cold_iterate(form, system, initial_scales, self._options)
            iterate.linearize(Regularization(1.0, 1.0))
            self._set_iterate(form, iterate, scales)
            yield from self._diagnose_problem()

    def save_iterate(self) -> SavedIterate:
        return SavedIterate(self.search.report_iterate().x, list(self.iterate.states), self.scales)

    def generate_reports(self, diagnoses: bool = True) -> Iterator[Report]:
        """Yield a report per iteration. The last has a status.

        The initial scales are estimated at zero, and a stall usually means that they were wrong, as when large offsets
        cancel. So with ``diagnoses`` the run restarts around a least-squares point, and then around its best point.
        """
        best, best_error = None, math.inf
        self._start_cold_iteration(None)
        for attempt in range(3):
            yield from self._iterate_until_stall(diagnoses and attempt < 2)
            report = self.search.build_final_report()
            if best is None or self.search.best_error < best_error:
                best, best_error = report, self.search.best_error
            if not diagnoses or attempt == 2 or best_error < _MIN_RESTART_ERROR:
                break
            yield best
            try:
                self._start_cold_iteration(best.x if attempt else start.find_center(self._form, self._system))
            except np.linalg.LinAlgError:
                break
        assert best is not None
        yield best._replace(status="stalled")

    def _iterate_until_stall(self, diagnoses: bool) -> Iterator[Report]:
        iterate, (primal, dual) = self.iterate, self.scales
        stepper = RegularizedStepper(iterate, self.scales)
        initial = np.maximum(iterate.get_residuals(), [primal * dual * iterate.degree, dual, primal])
        best_progress, stalled_counts = np.ones(3), np.zeros(3, int)
        for _ in range(_MAX_ITERATIONS):
            yield from self.search.generate_reports()
            if not stepper.take_step():
                break
            progress = iterate.get_residuals() / initial
            has_improved = (progress < 0.8 * best_progress) & (progress > 1e-17)
            best_progress[has_improved], stalled_counts = progress[has_improved], (stalled_counts + 1) * ~has_improved
            if stalled_counts.min() > _MAX_STALLED_ITERATIONS or not math.isfinite(progress.sum() + iterate.objective):
                break
            if stalled_counts.min() == _MAX_STALLED_ITERATIONS // 3:  # Unequal lengths can cycle on a quadratic.
                iterate.options = iterate.options._replace(has_equal_lengths=True)
            if diagnoses and self._is_diverging(progress, stalled_counts):
                diagnoses = False
                yield from self._diagnose_problem()
        if diagnoses:
            yield from self._diagnose_problem()

    def _is_diverging(self, progress: Floats, stalled_counts: Floats) -> bool:
        """Without a solution, one residual stops decreasing while the variables of the other side grow."""
        if stalled_counts[1:].max() < 2:
            return False
        sizes = np.abs(self.iterate.x).max() / self.scales.primal, np.abs(self.iterate.y).max() / self.scales.dual
        limits = np.where(np.array(sizes) > _DIVERGENCE_FACTOR, 2, 10)
        return bool(((stalled_counts[1:] >= limits) & (progress[1:] > 1e-9)).any())

    def _diagnose_problem(self) -> Iterator[Report]:
        """Yield a report with a status if the problem is proved infeasible or unbounded."""
        current, x, form = self.search.report_iterate(), self.iterate.x, self.search.form
        if (feasibility_form := certificates.build_feasibility_problem(form)) is not None:
            has_same_system = form.hessian is None and all(type(term) is Pieces for term in form.terms)
            plan = self._plan if has_same_system else select_plan(feasibility_form)
            run = InteriorPointRun(feasibility_form, plan, _FEASIBILITY_TOL)
            result = yield from run._solve_auxiliary_problem(current, lambda _: True)
            x = result.x[: len(x)]
            if result.dual_point and result.dual_point.lower_bound > 100 * result.rounding_error:
                yield self._build_failure_report(x, "infeasible")
            if not result.objective <= 100 * result.rounding_error:
                return
        if self.search.dual_point.lower_bound == -math.inf:
            recession_form = certificates.build_recession_problem(form)
            is_descent_ray = functools.partial(certificates.is_descent_ray, recession_form)
            run = InteriorPointRun(recession_form, select_plan(recession_form), _RECESSION_TOL)
            if is_descent_ray((yield from run._solve_auxiliary_problem(current, is_descent_ray)).x):
                yield self._build_failure_report(x, "unbounded")

    def _build_failure_report(self, x: Floats, status: Status) -> Report:
        x, objective, *_ = self.search.evaluate_point(x).report
        return Report(x, objective if math.isfinite(objective) else 0.0, status=status)

    def _solve_auxiliary_problem(
        self, current: Report, is_conclusive: Callable[[Floats], bool]
    ) -> Generator[Report, None, Report]:
        """Yield ``current`` at each iteration, so that the limits apply, and return the solution."""
        compiled_reports = self.generate_compiled_reports(None, diagnoses=False)
        for report in itertools.chain(compiled_reports, self.generate_reports(diagnoses=False)):
            if report.dual_point is not None and is_conclusive(report.x):
                return report
            if report.dual_point is None and self.search.is_exhausted:
                break
            yield current
        return self.search.build_final_report()
