"""The search for a point that meets the tolerance, among an iterate and its polished versions."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from proxkit.core.result import Status
from proxkit.core.tolerances import EPS, EXACT_FIT_RTOL, ROUNDING_RTOL, compute_gap_threshold
from proxkit.core.types import Floats
from proxkit.engines.interior_point import polish
from proxkit.engines.interior_point.dual_bound import DualPoint, compute_dual_bound, evaluate_zero_dual
from proxkit.engines.interior_point.equilibration import estimate_smallest_scale
from proxkit.engines.interior_point.iteration import Iterate
from proxkit.engines.interior_point.problem import StandardForm
from proxkit.engines.interior_point.terms import Scales

_MAX_POLISH_ATTEMPTS = 3
_DEGRADED_RESIDUAL = 1e-10  # Relative, after iterative refinement.
_POLISHED_VIOLATION = 1e-13  # Relative. Each failed attempt multiplies it by 10, up to the tolerance.
_EXHAUSTED_COMPLEMENTARITY = 1e-13  # Relative to the start. Only a minimum near zero is not certified before it.


class Report(NamedTuple):
    """A point in scaled variables. With a ``dual_point`` it may meet the tolerance; the caller decides."""

    x: Floats
    objective: float
    dual_point: DualPoint | None = None
    rounding_error: float = 0.0
    status: Status | None = None
    earlier_points: Sequence[Floats] = ()  # Of the iterations since the previous report.


class _Evaluation(NamedTuple):
    report: Report
    violation: float  # Relative to the size of x.
    undershoot: float  # To first order, how far the violation can put the objective below the optimum.


class Translation(NamedTuple):
    """The iteration solves ``form`` in the variable ``x - origin``."""

    form: StandardForm
    origin: Floats | None

    def restore_point(self, x: Floats) -> Floats:
        return x if self.origin is None else polish.clip_to_bounds(self.form, self.origin + x)

    def estimate_rounding(self, x: Floats, duals: list[Floats]) -> float:
        """The error that an origin far beyond the solution adds to the Lagrangian, through the moved offsets."""
        if (origin := self.origin) is None:
            return 0.0
        slopes = self.form.A.magnitudes.apply_adjoint(self.form.sum_duals(map(np.abs, duals)))
        slopes += self.form.quadratic.compute_gradient_magnitudes(origin)
        return 4 * EPS * float(np.maximum(np.abs(origin) - 10 * np.abs(origin + x), 0.0) @ slopes)


class CandidateSearch:
    """Keeps the best lower bound and the best point of a run. The points of its reports are not translated."""

    def __init__(
        self, form: StandardForm, iterate: Iterate, scales: Scales, tol: float, data_constant: float,
        translation: Translation,
    ) -> None:  # fmt: skip
        self.form, self._iterate, self._scales, self._translation = form, iterate, scales, translation
        self._tol, self._data_constant = tol, data_constant
        self.dual_point, self._polish_attempts = evaluate_zero_dual(form), 0
        self._best_x, self.best_error = iterate.x, math.inf

    @property
    def is_exhausted(self) -> bool:
        initial = self._scales.primal * self._scales.dual * self._iterate.degree
        return self._iterate.complementarity <= _EXHAUSTED_COMPLEMENTARITY * initial

    def generate_reports(self) -> Iterator[Report]:
        """Yield at least one report. A polished point is preferred, until polishing has failed repeatedly."""
        iterate, interior, is_reported = self._iterate, None, False
        threshold = self._compute_threshold(iterate.objective)
        if iterate.complementarity <= threshold / 2 or self.is_exhausted:
            self._improve_dual_bound(iterate.objective - 0.7 * threshold)
            interior = self._certify_point(polish.clip_to_bounds(self.form, iterate.x), self._tol)
        elif iterate.complementarity <= 100 * threshold and iterate.system.relative_residual > _DEGRADED_RESIDUAL:
            self._improve_dual_bound(math.inf)  # Later systems may be too inaccurate for the projection.
        if interior or (self.is_exhausted and self.dual_point.lower_bound > -math.inf):
            max_violation = min(self._tol, _POLISHED_VIOLATION * 10.0 ** min(self._polish_attempts, 13))
            self._polish_attempts += 1
            for x in polish.generate_polished_points(
                self.form, iterate, self._polish_attempts == 1 or self.is_exhausted
            ):
                if self.is_exhausted:  # No violation is small relative to the apex of a cone.
                    x = self._zero_negligible_entries(x)
                if report := self._certify_point(x, max_violation):
                    is_reported = True
                    yield report
        if (
            interior
            and self._polish_attempts >= _MAX_POLISH_ATTEMPTS
            and self._certify_point(interior.x, max_violation)
        ):
            yield interior
        elif not is_reported:
            yield self.report_iterate()

    def certify_face_point(self) -> Report | None:
        """Return the report of an iterate that is already on the optimal face, or None if it is not accurate."""
        self._improve_dual_bound(self._iterate.objective - 0.7 * self._compute_threshold(self._iterate.objective))
        points = polish.generate_polished_points(self.form, self._iterate, solves_face=False)
        # At a degenerate solution, such as an exact fit, a zero has no multiplier that would put it on the face.
        points = (point for x in points for point in (self._zero_negligible_entries(x), x))
        return next(filter(None, (self._certify_point(x, min(self._tol, _POLISHED_VIOLATION)) for x in points)), None)

    def _zero_negligible_entries(self, x: Floats) -> Floats:
        rounded = x * (np.abs(x) > ROUNDING_RTOL * self._scales.primal) + 0.0
        return polish.clip_to_bounds(self.form, rounded) if np.count_nonzero(rounded != x) else rounded

    def report_iterate(self) -> Report:
        objective = self._iterate.objective  # An overflow at a poor initial point must not end the solve as diverged.
        return Report(self._translation.restore_point(self._iterate.x), objective if math.isfinite(objective) else 0.0)

    def build_final_report(self) -> Report:
        """Return the best point so far. Its gap also covers the error that a violated constraint can cause."""
        if math.isfinite(self._iterate.objective):
            self._improve_dual_bound(math.inf)
            self.evaluate_point(polish.clip_to_bounds(self.form, self._iterate.x))
        report, _, undershoot = self.evaluate_point(self._best_x)
        if not math.isfinite(report.objective):
            return self.report_iterate()
        bound = self.dual_point.lower_bound
        bound = report.objective - max(abs(report.objective - bound), 5 * undershoot)
        return report._replace(dual_point=self.dual_point._replace(lower_bound=bound))

    def evaluate_point(self, x: Floats) -> _Evaluation:
        form, (primal_scale, dual_scale) = self.form, self._scales
        z, (objective, _) = form.A.apply_forward(x), form.quadratic.compute_value_and_gradient(x)
        size, violation, undershoot = max(np.abs(x).max(), 1e-3 * primal_scale), 0.0, 0.0
        magnitude = float(np.abs(form.quadratic.q) @ np.abs(x)) + abs(form.quadratic.constant)
        for term, state in zip(form.terms, self._iterate.states, strict=True):
            value, violations = term.evaluate(term.compute_arguments(z))
            objective, undershoot = objective + value, undershoot + float(np.abs(state.u) @ violations)
            violation = max(violation, violations.max() / size)
            magnitude += dual_scale * float(np.abs(z[term.rows]).sum() + size)
        report = Report(self._translation.restore_point(x), objective, None, EXACT_FIT_RTOL * magnitude)
        bound = self.dual_point.lower_bound
        gap = abs(objective - bound) if bound > -math.inf else self._iterate.complementarity
        error = max((gap + undershoot) / (abs(objective) + report.rounding_error + 1e-300), violation)
        error += bound == -math.inf  # Any certified accuracy is preferable to an estimate.
        if error <= self.best_error:
            self._best_x, self.best_error = x, error
        return _Evaluation(report, violation, undershoot)

    def _compute_threshold(self, objective: float) -> float:
        return compute_gap_threshold(objective, 0.0, self._tol, 0.0, self._data_constant)

    def _improve_dual_bound(self, sufficient_bound: float) -> None:
        if self.dual_point.lower_bound < sufficient_bound:
            with contextlib.suppress(np.linalg.LinAlgError):
                bound, duals = compute_dual_bound(self.form, self._iterate, sufficient_bound)
                point = DualPoint(bound - self._translation.estimate_rounding(self._iterate.x, duals), duals)
                self.dual_point = self.dual_point if point.lower_bound < self.dual_point.lower_bound else point

    def _certify_point(self, x: Floats, max_violation: float) -> Report | None:
        report, violation, undershoot = self.evaluate_point(x)
        threshold = 0.99 * self._compute_threshold(report.objective) / (1 + self._tol) + report.rounding_error
        is_accurate = abs(report.objective - self.dual_point.lower_bound) <= threshold and undershoot <= threshold / 5
        if not (is_accurate and violation <= max_violation):
            return None
        bound, duals = self.dual_point
        is_loose = self.is_exhausted and not report.rounding_error + abs(report.objective - bound) < threshold / 2
        if is_loose and max(abs(bound), abs(report.objective)) <= self._estimate_bound_rounding(x):
            bound = report.objective  # No relative tolerance can certify a minimum of zero.
        return report._replace(dual_point=DualPoint(bound, duals))

    def _estimate_bound_rounding(self, x: Floats) -> float:
        """The rounding error of the Lagrangian, for an ``x`` that is known to a few units in its last place."""
        form, x = self._translation.form, self._translation.restore_point(x)
        size = max(np.abs(x).max(), min(self._scales.primal, estimate_smallest_scale(form)))
        pairs = zip(form.terms, self.dual_point.duals, strict=True)
        return ROUNDING_RTOL * sum(float(np.abs(u) @ (np.abs(term.offsets) + size)) for term, u in pairs)
