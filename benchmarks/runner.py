"""Calibrates each solver to the required accuracy and times it. docs/benchmarks.md states the method."""

import functools
import math
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from benchmarks.worker import Request, Worker

CORE_COUNT = 2
MAX_SLOWDOWN_FACTOR = 3  # A baseline is stopped once a run takes this many times as long as the fastest baseline's.
_REPEAT_COUNT = 3
_MAX_REPEATED_SLOWDOWN = 1.5  # A baseline that is slower than the fastest one by more than this is not repeated.


class SolverAdapter(NamedTuple):
    name: str
    solve: Callable  # (job, setting) -> solution. Defined at module level, so that a worker can unpickle it.
    settings: Sequence = (None,)  # Tolerances or iteration counts, from the least to the most accurate.
    python: str = sys.executable
    prepare: Callable | None = None  # job -> the first argument of `solve`, built outside the timing.


class BenchmarkCase(NamedTuple):
    job: Any
    compute_error: Callable  # solution -> relative error, independent of what the solver reports.
    proxkit: SolverAdapter
    baselines: Sequence[SolverAdapter]  # Likely fastest first, so that slow ones are stopped early.
    warm_up_job: Any  # A small job of the same kind, which keeps compilation out of the timings.
    accuracy: float = 1e-6
    calibration_case: "BenchmarkCase | None" = None  # Selects the setting, if the solution of `job` shows too little.
    search_timeout: float = math.inf  # Seconds that a baseline may use before its first accurate solution.


class Benchmark(NamedTuple):
    title: str
    target: float  # The minimum ratio of the fastest baseline's time to proxkit's, or 0 for no target.
    build_case: Callable[[], BenchmarkCase]


def define_benchmark(build_case, title, target, *args, **kwargs):
    """Return a `Benchmark` that defers `build_case(*args, **kwargs)`, so that only a running case holds its data."""
    return Benchmark(title, target, functools.partial(build_case, *args, **kwargs))


class BenchmarkResult(NamedTuple):
    title: str
    target: float
    proxkit_seconds: float  # NaN if proxkit failed.
    baseline_seconds: dict[str, float]
    baseline_failures: dict[str, str]  # Why each other baseline has no time.

    @property
    def fastest_baseline(self):
        return min(self.baseline_seconds, key=self.baseline_seconds.get, default=None)

    @property
    def ratio(self):
        return self.baseline_seconds.get(self.fastest_baseline, math.nan) / self.proxkit_seconds

    @property
    def misses_target(self):
        return self.ratio < self.target


class CalibratedSolver(NamedTuple):
    adapter: SolverAdapter
    setting: Any
    thread_count: int
    seconds: float


class SearchTimeoutError(Exception):
    """A baseline found no accurate setting within `BenchmarkCase.search_timeout`."""


class InaccurateError(RuntimeError):
    """No setting of a solver reaches `BenchmarkCase.accuracy`."""


class BenchmarkRunner:
    """Runs benchmarks, with one worker process per solver. Raises AssertionError or RuntimeError if proxkit fails."""

    def __init__(self):
        self._workers = {}

    def close(self):
        for worker in self._workers.values():
            worker.close()

    def run_benchmark(self, benchmark):
        case = benchmark.build_case()
        baselines, failures = self._calibrate_baselines(case)
        proxkit = self._calibrate_solver(case.proxkit, case, math.inf)
        seconds = {solver.adapter.name: solver.seconds for solver in [*baselines, proxkit]}
        cutoff = _MAX_REPEATED_SLOWDOWN * min((solver.seconds for solver in baselines), default=math.inf)
        deadline = time.perf_counter() + case.search_timeout / 6
        for _ in range(_REPEAT_COUNT):  # Interleaved, so that a change in the machine's load affects every solver.
            for solver in [*(each for each in baselines if each.seconds <= cutoff), proxkit]:
                timing = self._repeat_solver(solver, case)
                seconds[solver.adapter.name] = min(seconds[solver.adapter.name], timing.seconds)
            if time.perf_counter() > deadline:
                break
        if not (error := case.compute_error(timing.solution)) <= case.accuracy:  # proxkit ran last.
            raise AssertionError(f"relative error {error:.1e} exceeds accuracy={case.accuracy:g}")
        return BenchmarkResult(benchmark.title, benchmark.target, seconds.pop(case.proxkit.name), seconds, failures)

    def time_proxkit(self, benchmark):
        """Time proxkit without baselines, and without checking its error."""
        case = benchmark.build_case()
        adapter, setting = case.proxkit, case.proxkit.settings[0]
        if len(adapter.settings) > 1:
            setting = self._calibrate_solver(adapter, case, math.inf).setting
        self._run(adapter, case.warm_up_job, setting, CORE_COUNT)
        seconds = min(self._run(adapter, case.job, setting, CORE_COUNT, 0.3).seconds for _ in range(2))
        return BenchmarkResult(benchmark.title, 0, seconds, {}, {})

    def _run(self, adapter, job, setting, thread_count=1, min_seconds=0.0, timeout=math.inf):
        worker = self._workers.setdefault(adapter.name, Worker(adapter.python))
        return worker.run(Request(adapter.solve, job, setting, thread_count, min_seconds, timeout, adapter.prepare))

    def _repeat_solver(self, solver, case):
        return self._run(solver.adapter, case.job, solver.setting, solver.thread_count, min(0.3, 300 * solver.seconds))

    def _calibrate_baselines(self, case):
        """Return the baselines that reach the accuracy, and the reason why each other one does not."""
        calibrated_baselines, failures = [], {}
        for adapter in case.baselines:
            fastest_seconds = min((solver.seconds for solver in calibrated_baselines), default=math.inf)
            max_seconds = max(MAX_SLOWDOWN_FACTOR * fastest_seconds, 0.05)
            try:
                calibrated_baselines.append(self._calibrate_solver(adapter, case, max_seconds))
            except TimeoutError:
                failures[adapter.name] = f"over {MAX_SLOWDOWN_FACTOR}x"
            except SearchTimeoutError:
                failures[adapter.name] = f"stopped after {case.search_timeout:g} s"
            except RuntimeError as error:
                print(f"  {adapter.name}: {error}", file=sys.stderr)
                failures[adapter.name] = "inaccurate" if isinstance(error, InaccurateError) else "failed"
        return calibrated_baselines, failures

    def _calibrate_solver(self, adapter, case, max_seconds):
        """Select the loosest accurate setting and the faster BLAS thread count. proxkit always uses every core."""
        timeout = max(1.5 * max_seconds, 0.5)
        self._run(adapter, case.warm_up_job, adapter.settings[0])
        if case.calibration_case:
            max_seconds /= 4  # A cross-validation solves its calibration job many times.
        is_proxkit = adapter is case.proxkit
        thread_count = CORE_COUNT if is_proxkit else 1
        setting, seconds = self._search_setting(adapter, case, thread_count, max_seconds, timeout)
        if case.calibration_case:
            seconds = self._run(adapter, case.job, setting, thread_count, timeout=timeout).seconds
        if is_proxkit:
            return CalibratedSolver(adapter, setting, thread_count, seconds)
        times = {1: seconds}
        try:
            threaded_timeout = 2 * seconds + 0.5 if timeout < math.inf else math.inf
            times[CORE_COUNT] = self._run(adapter, case.job, setting, CORE_COUNT, 0.1, threaded_timeout).seconds
        except TimeoutError:
            self._run(adapter, case.warm_up_job, setting)  # The timeout may have restarted the worker.
        if seconds < 0.3:
            times[1] = min(seconds, self._run(adapter, case.job, setting, min_seconds=0.1).seconds)
        thread_count = min(times, key=times.get)
        return CalibratedSolver(adapter, setting, thread_count, times[thread_count])

    def _search_setting(self, adapter, case, thread_count, max_seconds, timeout):
        """Return the loosest setting that reaches the accuracy, and its time."""
        remaining_seconds = math.inf if adapter is case.proxkit else case.search_timeout
        case = case.calibration_case or case

        def try_setting(index, timeout):
            timing = self._run(adapter, case.job, adapter.settings[index], thread_count, timeout=timeout)
            return timing.seconds, case.compute_error(timing.solution) / case.accuracy

        inaccurate_index, index, last_index = -1, 0, len(adapter.settings) - 1
        while True:
            try:
                seconds, error_ratio = try_setting(index, min(timeout, remaining_seconds))
            except TimeoutError:
                raise (TimeoutError if timeout <= remaining_seconds else SearchTimeoutError) from None
            if error_ratio <= 1:
                break
            if seconds > max_seconds:
                raise TimeoutError
            if index == last_index:
                raise InaccurateError(f"no setting reaches accuracy={case.accuracy:g}")
            if (remaining_seconds := remaining_seconds - seconds) < seconds:
                raise SearchTimeoutError
            # Settings are half a decade apart, and the error rarely decreases faster than the tolerance squared.
            stride = max(2, int(math.log10(error_ratio)) if error_ratio < math.inf else 0)
            inaccurate_index, index = index, min(index + stride, last_index)
        while index - 1 > inaccurate_index:
            looser_seconds, error_ratio = try_setting(index - 1, timeout)
            if not error_ratio <= 1:
                break
            index, seconds = index - 1, looser_seconds
        if seconds > 2 * max_seconds:
            raise TimeoutError
        return adapter.settings[index], seconds
