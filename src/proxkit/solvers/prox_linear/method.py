"""The prox-linear method, with an adaptive proximal weight, a quasi-Newton term and a second-order correction.

Each iteration minimizes the objective with every nonlinear map linearized, plus ``d'(damping D + S)d / 2``. The
diagonal ``D`` removes the units of the variables. ``S`` is the positive part of an SR1 estimate of the curvature that
the linearization omits, which a solution in a curved valley needs. Constraints become exact penalties.

References
----------
Fletcher (1982), Second order corrections for non-differentiable optimization.
Lewis and Wright (2016), A proximal method for composite minimization.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from proxkit.canonical.composite import CompositeProblem, WarmStartCache, partition_terms
from proxkit.catalog.elastic_net import SquaredL2
from proxkit.core.arrays import divide_or_zero, norm
from proxkit.core.result import State
from proxkit.core.tolerances import EPS, ROUNDING_RTOL
from proxkit.core.types import Floats
from proxkit.functions.decomposition import sum_functions
from proxkit.functions.feasibility import measure_feasibility
from proxkit.functions.nonlinear import NonlinearComposed
from proxkit.solvers.base import Solver
from proxkit.solvers.prox_linear.composite import MAX_DENSE_VARIABLES, Composite, Linearization
from proxkit.solvers.prox_linear.subproblem import Metric, Step, SubproblemSolver

_INITIAL_DAMPING, _MIN_DAMPING = 1e-2, 1e-16
_MAX_REJECTIONS, _MAX_STALLED_ITERATIONS = 30, 10
_STALE_RATIO = 1e-8  # The decrease of the objective after which the metric is estimated again.
_SAFETY_FACTOR = 10.0  # The model's decrease understates the error where convergence is linear.


@dataclass(frozen=True)
class ProxLinear(Solver):
    """The prox-linear method for a sum of terms ``h.compose(c)`` with a callable ``c``, and of convex terms.

    Each iteration evaluates one Jacobian per term, and solves a warm-started convex subproblem per trial step.

    Examples
    --------
    >>> from proxkit import L1, ProxLinear, minimize
    >>> result = minimize(L1().compose(lambda x: x**2, [4.0, 9.0]), [1.0, 2.0], method=ProxLinear())
    >>> result.x.round(6), result.status
    (array([2., 3.]), 'stationary')
    """

    name: ClassVar[str] = "prox-linear"
    rate: ClassVar[str] = "quadratic near a sharp minimum, and otherwise at least linear near a strict one"
    max_iter: ClassVar[int] = 1000
    accepts_nonconvex: ClassVar[bool] = True

    def get_unsupported_reason(self, problem: CompositeProblem) -> str | None:
        terms = [term for term in problem.objective.terms if not term.traits.is_convex]
        if terms and all(isinstance(term.convert_to_composition(problem.x0)[0], NonlinearComposed) for term in terms):
            return None
        return "it needs a term h.compose(c) with a callable c, and every other term must be convex"

    def generate_iterates(self, problem: CompositeProblem) -> Iterator[State]:
        x, terms = problem.x0, problem.objective.terms
        constraints = [t.scale_by(0.0) for t in terms if t.traits.is_convex and t.compute_violation(x) > 0]
        if constraints:  # Every later iterate satisfies the convex constraints.
            assert problem.solve_convex is not None
            domains = [t.scale_by(0.0) for t in terms if t.traits.is_convex and t.traits.has_restricted_domain]
            distance = sum_functions([*domains, SquaredL2().shift(x)])
            projection = problem.solve_convex(distance, x, 1e-10, 10_000, WarmStartCache())
            if projection.status == "infeasible":
                yield State(x, problem.objective.compute_value(x), status="infeasible")
            x = projection.x
        yield from _ProxLinearRun(problem, x).generate_iterates()


class _Point(NamedTuple):
    x: Floats
    images: list[Floats]  # c(x) - b of each term.
    fun: float  # Without constraints.
    merit: float  # With their penalties.


class _ProxLinearRun:
    _lengths: Floats

    def __init__(self, problem: CompositeProblem, x: Floats) -> None:
        convex_terms, terms = partition_terms(problem.objective.terms, lambda term: term.traits.is_convex)
        self._problem, self._convex_terms = problem, convex_terms
        self._is_feasibility_problem = all(term.traits.is_indicator for term in problem.objective.terms)
        self._terms, self._solver = [Composite(term, x) for term in terms], SubproblemSolver(problem, convex_terms)
        self._maps, self._damping = [term.initial for term in self._terms], _INITIAL_DAMPING
        self._curvature = np.zeros((x.size, x.size)) if x.size <= MAX_DENSE_VARIABLES else None
        self._diagonal, self._max_magnitudes = np.zeros(x.size), np.abs(x).ravel()
        self._point = self._evaluate_point(x, [z for z, _ in self._maps])
        self._multipliers = [
            z * 0 if term.is_constraint else term.outer.compute_subgradient(z)
            for term, (z, _) in zip(self._terms, self._maps, strict=True)
        ]
        if not (math.isfinite(self._point.fun) and self._has_finite_jacobians(self._maps)):
            raise ValueError("the objective or a Jacobian is not finite at x0: start inside its domain")
        self._stalled_count, self._max_noise, self._max_scale = 0, 0.0, 0.0
        self._initial_magnitude = problem.get_objective_scale(self._point.fun)
        self._update_scales()
        self._constraint_indices = [i for i, term in enumerate(self._terms) if term.is_constraint]
        for i in self._constraint_indices:
            self._terms[i].initialize_penalty(self._lengths, self._scale)
        self._point = self._evaluate_point(x, self._point.images)

    def generate_iterates(self) -> Iterator[State]:
        yield (state := State(self._point.x, self._point.fun))
        while self._stalled_count < _MAX_STALLED_ITERATIONS:
            previous, (point, residual) = self._point, self._search_step()
            maps = self._maps
            if point is not previous and residual > self._problem.tol:
                maps = [term.linearize(point.x, z) for term, z in zip(self._terms, point.images, strict=True)]
                if not self._has_finite_jacobians(maps):
                    self._damping, self._stalled_count = 10 * self._damping + 1, self._stalled_count + 1
                    continue
                if self._shorten_lengths_before_plateau(point.x, maps):
                    continue
            yield (state := State(point.x, point.fun, residual, duals=tuple(self._multipliers)))
            if maps is self._maps:  # A final step needs no Jacobian, but this one was not final.
                maps = [term.linearize(point.x, z) for term, z in zip(self._terms, point.images, strict=True)]
            is_bounded = [self._terms[i].update_penalty(self._multipliers[i]) for i in self._constraint_indices]
            if not (all(is_bounded) and self._has_finite_jacobians(maps)):
                break
            self._update_curvature((point.x - previous.x).ravel(), maps)
            self._point, self._maps = self._evaluate_point(point.x, point.images) if is_bounded else point, maps
            is_progress = previous.merit - point.merit > self._noise or self._point.merit > 2 * point.merit > 0
            self._stalled_count = 0 if is_progress else self._stalled_count + 1
            self._update_scales()
            if self._scale < _STALE_RATIO * self._max_scale:
                self._reset_metric()
            if not self._scale < 1e150 or not np.isfinite(self._diagonal * self._lengths).all():
                yield state._replace(status="diverged")
        yield state._replace(status="stalled")

    @staticmethod
    def _has_finite_jacobians(maps: list[Linearization]) -> bool:
        return all(math.isfinite(linear.apply_adjoint(np.ones(linear.z.size)).sum()) for linear in maps)

    def _shorten_lengths_before_plateau(self, x: Floats, maps: list[Linearization]) -> bool:
        """Return whether a variable jumped to where it has no effect, as a rate does in ``exp(-rate * t)``."""
        sizes, distances = np.abs(self._point.x).ravel(), np.abs(x - self._point.x).ravel()
        if not (is_affected := (distances > 10 * sizes) & (sizes > 0)).any():
            return False
        old, new = (sum(m.bound_gradient(np.ones(m.z.size), 2) for m in group) for group in (self._maps, maps))
        is_affected &= new < 1e-6 * old
        self._lengths = np.where(is_affected, np.minimum(self._lengths, distances) / 10, self._lengths)
        self._diagonal = np.where(is_affected, self._scale / self._lengths**2, self._diagonal)
        return bool(is_affected.any())

    def _evaluate_point(self, x: Floats, images: list[Floats] | None = None) -> _Point:
        images = [term.evaluate_map(x) for term in self._terms] if images is None else images
        values = [term.compute_value(z) for term, z in zip(self._terms, images, strict=True)]
        convex_value = sum(term.compute_value(x) for term in self._convex_terms)
        fun = convex_value + sum(v for v, term in zip(values, self._terms, strict=True) if not term.is_constraint)
        merit = convex_value + sum(values)
        return _Point(x, images, fun, merit if math.isfinite(merit) else math.inf)

    def _update_scales(self) -> None:
        """Estimate the size of the objective, its rounding error, and the natural step length of each variable."""
        x, _, fun, merit = self._point
        magnitudes, map_rounding = self._estimate_magnitudes(), 0.0
        slopes, scale = np.zeros(x.size), abs(fun) or (merit if merit < math.inf else 0.0)
        for term in self._convex_terms:
            slopes += 0.0 if term.traits.is_indicator else np.nan_to_num(np.abs(term.compute_subgradient(x))).ravel()
        self._convex_slopes = slopes
        for composite, linear, y in zip(self._terms, self._maps, self._multipliers, strict=True):
            if not composite.is_constraint:  # The multipliers vanish where the model can fit exactly.
                y = max(y, composite.outer.compute_subgradient(linear.z), key=norm)
            slopes, scale = slopes + linear.bound_gradient(y, 2), max(scale, norm(y) * norm(linear.z))
            map_rounding += composite.estimate_rounding(linear.z, y)
        self._noise = ROUNDING_RTOL * (scale + float(slopes @ magnitudes)) + map_rounding
        self._scale = max(scale, 1e4 * self._noise) or 1.0
        self._slopes, self._max_noise = slopes, max(self._max_noise, self._noise)
        self._max_scale = max(self._max_scale, self._scale)
        # The diagonal decays slowly, unless it may be what prevents progress.
        self._diagonal = np.maximum(slopes**2 / self._scale, self._diagonal * (1e-8 if self._stalled_count else 0.5))
        is_known, lengths = self._diagonal > 0, magnitudes + (magnitudes == 0)
        self._lengths = np.where(is_known, np.sqrt(self._scale / np.where(is_known, self._diagonal, 1.0)), lengths)

    def _reset_metric(self) -> None:
        """Discard estimates from a much larger objective, which would make any point look stationary."""
        if self._curvature is not None:
            self._curvature[:] = 0.0
        self._diagonal, self._max_scale = np.zeros(len(self._diagonal)), 0.0
        self._update_scales()

    def _estimate_magnitudes(self) -> Floats:
        """Return ``|x|``. Entries that converge to an exact fit at zero keep a fraction of their largest magnitude."""
        x = self._point.x
        self._max_magnitudes = np.maximum(self._max_magnitudes, magnitudes := np.abs(x).ravel())
        floors = self._problem.tol**0.5 * self._max_magnitudes
        is_small = (magnitudes < floors).reshape(x.shape)
        if is_small.any() and 0 <= self._point.merit <= self._problem.tol * self._initial_magnitude:
            with contextlib.suppress(ArithmeticError, ValueError):  # Zero may be outside the domain of c.
                if self._evaluate_point(np.where(is_small, 0.0, x)).merit == 0:
                    return np.maximum(magnitudes, floors)
        return magnitudes

    def _update_curvature(self, d: Floats, maps: list[Linearization]) -> None:
        if self._curvature is None:
            return
        triples = zip(maps, self._maps, self._multipliers, strict=True)
        change = sum(new.apply_adjoint(y) - old.apply_adjoint(y) for new, old, y in triples)
        estimated = float(d @ self._curvature @ d)
        if abs(estimated) > 10 * (actual := abs(float(d @ change))):  # The multipliers have shrunk.
            self._curvature *= actual / abs(estimated)
        error = change - self._curvature @ d
        if abs(denominator := float(error @ d)) > 1e-2 * norm(error * self._lengths) * norm(d / self._lengths):
            self._curvature += np.outer(error, error / denominator)

    def _compute_positive_curvature(self) -> Floats:
        """The positive part of the curvature estimate, in the units of the metric."""
        if self._curvature is None:
            return np.zeros(len(self._lengths))
        scaled = self._curvature * np.outer(self._lengths, self._lengths / self._scale)
        if not (scaled.any() and np.isfinite(scaled).all()):
            return np.zeros(scaled.shape)
        values, vectors = np.linalg.eigh(scaled)
        return (vectors * np.maximum(values, 1e-13 * np.abs(values).max())) @ vectors.T

    def _search_step(self) -> tuple[_Point, float]:
        """Raise the damping until a step decreases the merit function. Return its point and its residual."""
        point, curvature, residual = self._point, self._compute_positive_curvature(), 1.0
        identity = np.eye(len(curvature)) if curvature.ndim == 2 else 1.0
        for _ in range(_MAX_REJECTIONS):
            metric = Metric(self._lengths, self._scale, curvature + self._damping * identity)
            step = self._solve_subproblem(self._maps, metric)
            d, trial = (step.x - point.x).ravel(), self._evaluate_point(step.x)
            model = self._evaluate_point(step.x, [linear.z + linear.apply_forward(d) for linear in self._maps])
            decrease, gradient = point.merit - model.merit, metric.apply_hessian(d)
            self._multipliers, residual = step.multipliers, self._compute_residual(step, decrease, gradient, curvature)
            squared_length = self._scale * norm(d / self._lengths) ** 2
            predicted = decrease - (float(d @ gradient) - self._damping * squared_length) / 2
            if residual <= self._problem.tol:
                if (extrapolated := self._extrapolate_step(d)) is not None:
                    return extrapolated, 1.0
                return trial if trial.merit <= point.merit + self._noise else point, residual
            if 0.25 * predicted > point.merit - trial.merit + self._noise > -1e3 * self._scale:
                trial = min(trial, self._correct_step(trial, d, metric), key=lambda candidate: candidate.merit)
            actual = point.merit - trial.merit + self._noise
            if actual >= 0.01 * max(predicted, 0.0):
                factor = 0.1 if actual > 0.75 * predicted else 1.0 if actual > 0.25 * predicted else 3.0
                self._damping = max(factor * self._damping, _MIN_DAMPING)
                return trial, residual
            # The damping that would have predicted the error, but at most one that shortens the step severalfold.
            observed = min(predicted - actual, 3 * predicted) / squared_length if squared_length else 0.0
            self._damping = max(4 * self._damping, observed)
        self._damping = _INITIAL_DAMPING
        return point, residual

    def _extrapolate_step(self, d: Floats) -> _Point | None:
        """Return a much better point along ``d``, which exists if the curvature estimate is far too large."""
        point = best = self._point
        if self._curvature is None or not self._curvature.any() or self._is_feasibility_problem:
            return None
        for exponent in range(1, 9):
            x = self._project_point(point.x + 100.0**exponent * d.reshape(point.x.shape))
            if any(term.compute_violation(x) for term in self._convex_terms):
                break
            if (trial := self._evaluate_point(x)).merit > best.merit + self._noise:
                break
            best = trial
        if point.merit - best.merit <= self._problem.tol * abs(point.merit) + 30 * self._noise:
            return None
        self._curvature[:] = 0.0
        return best

    def _project_point(self, x: Floats) -> Floats:
        for term in self._convex_terms:
            x = term.project_onto_domain(x) if term.compute_violation(x) or term.traits.is_separable else x
        return x

    def _solve_subproblem(self, maps: list[Linearization], metric: Metric) -> Step:
        step = self._solver.solve(self._point.x, [term.outer for term in self._terms], maps, metric)
        if not np.isfinite(step.x).all():
            return Step(self._point.x, self._multipliers, math.inf)
        x = self._project_point(step.x)
        if any(measure_feasibility(t, x).relative_violation > self._problem.tol for t in self._convex_terms):
            return Step(self._point.x, self._multipliers, math.inf)
        return step._replace(x=x)

    def _correct_step(self, trial: _Point, d: Floats, metric: Metric) -> _Point:
        """Solve again with each linearization moved so that it is exact at the trial point."""
        pairs = zip(self._maps, trial.images, strict=True)
        maps = [linear._replace(z=z - linear.apply_forward(d)) for linear, z in pairs]
        return self._evaluate_point(self._solve_subproblem(maps, metric).x)

    def _compute_residual(self, step: Step, decrease: float, gradient: Floats, curvature: Floats) -> float:
        """The larger of the model's relative decrease and of its relative subgradient, which is ``-gradient``.

        Neither shrinks with the damping, so a short step does not give a small residual.
        """
        if self._is_feasibility_problem:
            return measure_feasibility(self._problem.objective, step.x).relative_violation
        magnitude = self._problem.get_objective_scale(self._point.fun)
        error = (abs(decrease) + step.gap) * max(self._damping, 1.0)
        if self._is_minimum_zero(magnitude, error):
            return 0.0
        error = _SAFETY_FACTOR * max(error - self._noise, 0.0)
        pairs = zip(self._maps, step.multipliers, strict=True)
        scales = self._convex_slopes + sum(linear.bound_gradient(y, 1) for linear, y in pairs)
        # Where all summands of an entry vanish at the solution, its curvature gives the scale.
        diagonal, sizes = curvature.diagonal() if curvature.ndim == 2 else curvature, np.abs(step.x).ravel()
        slopes = math.sqrt(self._scale) * math.sqrt(magnitude + self._noise) / self._lengths
        # The cap keeps a steep direction from hiding the slope along a narrow valley.
        floors = np.minimum(
            1e-5 * self._slopes * math.sqrt((magnitude + self._noise) / self._scale),
            1e3 * self._scale / np.maximum(sizes, self._lengths),
        )
        scales = np.maximum(scales, np.maximum(np.sqrt(diagonal) * slopes, floors))
        # The part of a short step that is lost to rounding is unknown, not zero.
        lost = (diagonal + self._damping) * (EPS * sizes / self._lengths) * (self._scale / self._lengths)
        relative_gradient = float(((np.abs(gradient) + lost) / (scales + 1e-300)).max())
        residual = max(error / (magnitude or error or 1.0), relative_gradient)
        # A huge outlier makes every decrease relatively small, so a long step that has one is not final.
        if decrease > 30 * self._noise:
            step_norm, x_norm = (norm(v.ravel() / self._lengths) for v in (step.x - self._point.x, step.x))
            residual = max(residual, divide_or_zero(step_norm, max(x_norm, step_norm)) ** 2)
        return residual if residual < 1 else 1.0

    def _is_minimum_zero(self, magnitude: float, error: float) -> bool:
        """Whether the objective and the model's decrease are both rounding errors."""
        if self._stalled_count:  # At an exact zero, the noise estimate vanishes and the subproblem's error does not.
            return magnitude <= 30 * self._noise and error <= 30 * self._max_noise
        is_noise_negligible = 30 * self._noise <= self._problem.tol * self._initial_magnitude
        return max(error, magnitude) <= (30 if is_noise_negligible else 1) * self._noise
