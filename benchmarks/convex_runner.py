"""Compares proxkit with the fastest peer on one convex model, and caches the reference value and that peer."""

import functools
import hashlib
import json
import math
import sys
from pathlib import Path
from typing import NamedTuple

import cvxpy as cp
import numpy as np

from benchmarks import convex_solvers
from benchmarks.convex_solvers import Answer
from benchmarks.runner import CORE_COUNT, BenchmarkCase, BenchmarkRunner, InaccurateError, SearchTimeoutError

MIN_SECONDS = 0.02  # Shorter times count as this much in a ratio.
_CACHE_DIRECTORY = Path("build/benchmarks/cache")
_REFERENCE_TIMEOUT_FACTOR = 6  # Relative to proxkit's time limit.
_REFERENCE_ERROR_FRACTION = 0.05  # Of the required accuracy: the margin in the test of a gap.


class Reference(NamedTuple):
    value: float | None  # None if the model has no optimum, or no peer found it.
    seconds: float


class PeerTiming(NamedTuple):
    name: str
    setting: float
    seconds: float


class Outcome(NamedTuple):
    """proxkit's answer, as the benchmark scores it."""

    answer: Answer
    seconds: float
    error: float = math.inf
    is_solved: bool = False
    is_wrong: bool = False  # A success or a certificate that the score contradicts, or a gap below the true error.


class Comparison(NamedTuple):
    name: str
    outcome: Outcome
    peer: PeerTiming | None
    max_time: float

    def compute_ratio(self, min_seconds=MIN_SECONDS):
        """The peer's time over proxkit's. An unsolved model counts at the time limit, and no peer gives NaN."""
        seconds = self.outcome.seconds if self.outcome.is_solved else max(self.max_time, self.outcome.seconds)
        return max(self.peer.seconds, min_seconds) / max(seconds, min_seconds) if self.peer else math.nan


class Scorer:
    """Scores answers by CVXPY's expressions, whatever a solver reports about them."""

    def __init__(self, model, reference_value, min_scale=0.0):
        self._model, self._formulation, self._reference_value = model, model.build_formulation(), reference_value
        self._scale = max(abs(reference_value or 0.0), min_scale) or 1.0

    def _evaluate_answer(self, answer):
        """The relative excess of the objective over the reference, and the relative constraint violation."""
        if self._model.expected_status != "optimal":
            return 0.0, 0.0 if answer.status == self._model.expected_status else math.inf
        if answer.x is None or self._reference_value is None or not np.isfinite(answer.x).all():
            return 0.0, math.inf
        with np.errstate(all="ignore"):
            value, violation = self._formulation.evaluate_solution(answer.x)
        return (math.inf if math.isnan(value) else (value - self._reference_value) / self._scale), violation

    def compute_error(self, answer):
        excess, violation = self._evaluate_answer(answer)
        return max(abs(excess), violation)

    def score_answer(self, answer, seconds):
        (excess, violation), tol = self._evaluate_answer(answer), self._model.tol
        error, is_claimed = max(abs(excess), violation), answer.status in ("optimal", "infeasible", "unbounded")
        is_solved = answer.status == self._model.expected_status and error <= tol
        has_false_gap = answer.gap is not None and excess > answer.gap / self._scale + _REFERENCE_ERROR_FRACTION * tol
        is_verifiable = self._reference_value is not None or self._model.expected_status != "optimal"
        is_wrong = has_false_gap or (is_claimed and is_verifiable and not is_solved)
        return Outcome(answer, seconds, error, is_solved, is_wrong)


class ConvexRunner(BenchmarkRunner):
    """``max_time`` is proxkit's time limit. ``min_scale`` is the least magnitude that an objective error refers to.

    The reference solve tries the required accuracy times each of ``reference_factors`` as its tolerance.
    """

    def __init__(self, max_time, min_scale=0.0, reference_factors=(1e-3, 1e-2)):
        super().__init__()
        self.max_time, self._min_scale, self._reference_factors = max_time, min_scale, reference_factors

    def compare_solvers(self, job, proxkit, peers):
        model, cache_path = job.load_model(), _get_cache_path(job, peers)
        cached = json.loads(cache_path.read_text()) if cache_path.exists() else None
        reference = Reference(*cached["reference"]) if cached else self._solve_reference(job, model)
        scorer = Scorer(model, reference.value, self._min_scale)
        case = BenchmarkCase(job, scorer.compute_error, proxkit, peers, job, model.tol, None, 2 * self.max_time)
        if cached:
            peer = cached["peer"] and PeerTiming(*cached["peer"])._replace(seconds=math.inf)
        else:
            peer = self._select_peer(case, reference)
            cache_path.parent.mkdir(parents=True, exist_ok=True)
            cache_path.write_text(json.dumps({"reference": reference, "peer": peer}))
        peer = peer and self._time_peer(case, peer)
        return Comparison(job.name, scorer.score_answer(*self.time_answer(proxkit, job)), peer, self.max_time)

    def time_answer(self, adapter, job):
        """proxkit's answer and its best time. The first run compiles, and may spend its whole time limit on that."""
        run = functools.partial(self._run, adapter, job, adapter.settings[0], CORE_COUNT)
        try:
            timings = [run(timeout=self.max_time + 120), run(0.3, 2 * self.max_time + 10)]
            timings += [run()] if 0.15 < timings[-1].seconds < 2 else []
        except (TimeoutError, RuntimeError) as error:
            print(f"  {job.name}: {error!r}", file=sys.stderr)
            return Answer(None, "timeout" if isinstance(error, TimeoutError) else "error"), self.max_time
        return timings[-1].solution, min(timing.seconds for timing in timings[1:])

    def _warm_up_peer(self, adapter, job):
        self._run(adapter._replace(solve=convex_solvers.warm_up_peer), job, adapter.name)

    def _solve_reference(self, job, model):
        """The first tight solve by a peer that converges to a feasible point."""
        formulation = model.build_formulation()
        problem = formulation.problem
        node_types = {*problem.atoms(), *map(type, problem.constraints)}
        is_semidefinite = bool(node_types & {cp.log_det, cp.normNuc, cp.constraints.PSD})
        solvers = ["SCS"] if is_semidefinite else ["PIQP", "CLARABEL"] if problem.is_qp() else ["CLARABEL", "SCS"]
        for tol, solver in ((model.tol * factor, solver) for factor in self._reference_factors for solver in solvers):
            adapter = convex_solvers.make_peer_adapter(solver, model.tol)
            try:
                self._warm_up_peer(adapter, job)
                seconds, answer = self._run(adapter, job, tol, CORE_COUNT, 0, _REFERENCE_TIMEOUT_FACTOR * self.max_time)
            except (TimeoutError, RuntimeError):
                continue
            if answer.status == model.expected_status:
                value, violation = (None, 0.0) if answer.x is None else formulation.evaluate_solution(answer.x)
                if violation <= model.tol:
                    return Reference(value, seconds)
        print(f"  {job.name}: no peer found a reference solution", file=sys.stderr)
        return Reference(None, 0.0)

    def _select_peer(self, case, reference):
        """Each peer is stopped once it is slower than the fastest so far, or at first than the reference solve."""
        fastest = None
        for adapter in case.baselines:
            max_seconds = 1.1 * (fastest.seconds if fastest else reference.seconds) + 0.05
            if fastest is None and adapter is case.baselines[-1]:
                max_seconds = max(2 * max_seconds, self.max_time)
            try:
                self._warm_up_peer(adapter, case.job)
                peer_case = case._replace(search_timeout=5 * max_seconds)
                timing = PeerTiming(
                    adapter.name, *self._search_setting(adapter, peer_case, 1, max_seconds, max_seconds)
                )
            except (TimeoutError, SearchTimeoutError, InaccurateError):
                continue
            except RuntimeError as error:
                print(f"  {case.job.name}, {adapter.name}: {error}"[:200], file=sys.stderr)
                continue
            fastest = timing if fastest is None or timing.seconds < fastest.seconds else fastest
        return fastest

    def _time_peer(self, case, peer):
        """The best time on all cores and on one. The search for the setting has already timed the latter."""
        adapter = next(adapter for adapter in case.baselines if adapter.name == peer.name)
        self._warm_up_peer(adapter, case.job)
        thread_counts = [CORE_COUNT] if peer.seconds < math.inf else [CORE_COUNT, 1]
        times = [self._run(adapter, case.job, peer.setting, count, 0.3).seconds for count in thread_counts]
        return peer._replace(seconds=min(peer.seconds, *times))


def _get_cache_path(job, peers):
    """The name changes with the source of the models and of the peers' settings, and with the list of peers."""
    directory = Path(__file__).parent
    sources = [*sorted(directory.glob("convex_models/*.py")), directory / "convex_solvers.py", directory / "qp_set.py"]
    key = repr((cp.__version__, [peer.name for peer in peers], [path.read_bytes() for path in sources]))
    return _CACHE_DIRECTORY / f"{'-'.join(map(str, job))}-{hashlib.sha256(key.encode()).hexdigest()[:8]}.json"
