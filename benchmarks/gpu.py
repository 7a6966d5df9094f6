"""Benchmark proxkit on CuPy and on PyTorch, against its CPU path and against PyProximal on CuPy. Run with `make gpu`.

The data are already on the device, and the whole call is timed. The error is the benchmark's own objective at each
answer, relative to that of a float64 solve certified to a thirtieth of the accuracy. PyProximal certifies nothing: it
gets the smallest sufficient iteration count. The first-call overhead is compilation and library start-up, which disk
caches shorten in later runs. A sweep then shrinks each problem until the CPU is faster.
"""

import argparse
import functools
import importlib.util
import math
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

import proxkit as pk
from benchmarks.gpu_workloads import WORKLOADS
from proxkit.core.arrays import move_to_host

REFERENCE_TOL_RATIO = 1 / 30
WARM_UP_FRACTION = 4.0**-4
DRY_RUN_FRACTION, DRY_RUN_ACCURACY_FACTOR = 2e-6, 100
SWEEP_FRACTIONS = [4.0**-k for k in range(1, 7)]
REPEAT_TIMEOUT = 1.5  # Seconds. A call is not repeated after this time.
BASELINE_SEARCH_TIMEOUT = 8.0  # Seconds.


class Backend(NamedTuple):
    name: str
    to_device: Callable
    synchronize: Callable = lambda: None
    release_memory: Callable = lambda: None

    def move_arrays(self, values, dtype=None):
        """Copy arrays of any library to this back end. Python floats are unchanged."""
        dense = (value.toarray() if sp.issparse(value) else move_to_host(value) for value in values)
        return [value if isinstance(value, float) else self.to_device(np.asarray(value, dtype)) for value in dense]


CPU = Backend("NumPy", np.asarray)


class Measurement(NamedTuple):
    seconds: float
    errors: np.ndarray  # Relative errors of the objective: one, or one per alpha.
    overhead_seconds: float | None = None
    note: str = ""


def find_gpu_backends():
    """Yield the back ends that detect a GPU, CuPy first, and print why any other is unavailable."""

    def make_cupy_backend(cp):
        release_memory = cp.get_default_memory_pool().free_all_blocks
        return cp.is_available() and Backend("CuPy", cp.asarray, cp.cuda.runtime.deviceSynchronize, release_memory)

    def make_torch_backend(torch):
        to_device, cuda = functools.partial(torch.asarray, device="cuda"), torch.cuda
        return cuda.is_available() and Backend("PyTorch", to_device, cuda.synchronize, cuda.empty_cache)

    for name, make_backend in {"cupy": make_cupy_backend, "torch": make_torch_backend}.items():
        try:
            backend = make_backend(importlib.import_module(name))
        except ImportError as error:
            print(f"{name} cannot be imported: {error}")
            continue
        if backend:
            yield backend
        else:
            print(f"{name} detects no GPU")


def time_calls(backend, call, max_count):
    """Return the solution, and the seconds of up to ``max_count`` calls."""
    durations = []
    solution, min_count = None, 1 if backend is CPU else 2  # A GPU's first call at a size fills its memory pool.
    while len(durations) < max_count and (len(durations) < min_count or sum(durations) < REPEAT_TIMEOUT):
        backend.synchronize()
        start_time = time.perf_counter()
        solution = call()
        backend.synchronize()
        durations.append(time.perf_counter() - start_time)
    return solution, durations


def time_proxkit(workload, backend, data, max_count):
    call = functools.partial(workload.solve, *backend.move_arrays(data), workload.accuracy)
    return time_calls(backend, call, max_count)


def try_call(function, *arguments):
    """Return the result, or None after printing the traceback. A failure to converge is an error."""
    try:
        with warnings.catch_warnings(action="error", category=pk.ConvergenceWarning):
            return function(*arguments)
    except Exception:
        traceback.print_exc(limit=-4)
        return None


class RowRunner:
    """Measures one workload. The first back end that can solve it in float64 computes the reference and the scores."""

    def __init__(self, workload, backends, options):
        self._workload, self._backends, self._options = workload, backends, options
        self.data = workload.make_data(options.fraction)
        self._warm_up_data = workload.make_data(min(WARM_UP_FRACTION, options.fraction))
        self._scoring_data, self._optimum = backends[0].move_arrays(self.data, np.float64), None

    def measure_proxkit(self, backend):
        data_sets = [self._warm_up_data] * min(self._options.repeat_count, 2)
        warm_up_durations = [time_proxkit(self._workload, backend, data, 1)[1][0] for data in data_sets]
        solution, durations = time_proxkit(self._workload, backend, self.data, self._options.repeat_count)
        overhead = sum(series[0] - min(series) for series in (warm_up_durations, durations))
        return Measurement(min(durations), self.compute_errors(solution), overhead)

    def measure_baseline(self, backend):
        """Double the iteration count until it suffices or the time runs out, then bisect to within 10%."""
        solve = self._workload.make_baseline(*backend.move_arrays(self.data))
        solve(2)
        deadline, low, high = time.perf_counter() + BASELINE_SEARCH_TIMEOUT, 0, 8

        @functools.cache
        def measure_count(count, max_call_count=1):
            solution, durations = time_calls(backend, lambda: solve(count), max_call_count)
            return Measurement(min(durations), self.compute_errors(solution))

        def is_accurate(count):
            return measure_count(count).errors.max() <= self._workload.accuracy

        while not is_accurate(high) and time.perf_counter() < deadline:
            low, high = high, 2 * high
        while is_accurate(high) and high - low > max(high // 10, 1) and time.perf_counter() < deadline:
            middle = (low + high) // 2
            low, high = (low, middle) if is_accurate(middle) else (middle, high)
        if (measurement := measure_count(high)).seconds < REPEAT_TIMEOUT / 2:
            measurement = measure_count(high, self._options.repeat_count)
        return measurement._replace(note=f"{high} iterations ({low} are too few)")

    def compute_errors(self, solution):
        workload, tol = self._workload, self._workload.accuracy * REFERENCE_TOL_RATIO
        if self._optimum is None or workload.solve_reference:
            solve, extra = (workload.solve_reference, solution) if workload.solve_reference else (workload.solve, ())
            references = (
                try_call(solve, *backend.move_arrays(self.data, np.float64), tol, *extra)
                for backend in (*self._backends, CPU)
            )
            self._optimum = self._compute_objective(next(filter(None, references)))
        return self._compute_objective(solution) / self._optimum - 1

    def _compute_objective(self, solution):
        arrays = self._backends[0].move_arrays(solution, np.float64)
        return np.atleast_1d(move_to_host(self._workload.compute_objective(*self._scoring_data, *arrays)))


def describe_shape(data):
    return " x ".join(f"{length:,}" for length in data[0].shape)


def judge_measurement(workload, measurement, has_target):
    """Return whether the answer is valid, and the verdict to print."""
    if not measurement.errors.max() <= workload.accuracy:
        return False, "INACCURATE"
    if measurement.errors.min() < -2 * REFERENCE_TOL_RATIO * workload.accuracy:
        return False, "WRONG REFERENCE"
    if not has_target:
        return True, "accurate"
    return True, "met" if measurement.seconds <= workload.target_seconds else "MISSED"


def run_row(workload, backends, options):
    """Print one line per solver. Return the seconds of each back end on which proxkit gave a valid answer."""
    runner, seconds = RowRunner(workload, backends, options), {}
    jobs = [("proxkit", backend, runner.measure_proxkit) for backend in (*backends, CPU)]
    if workload.make_baseline and options.baseline_backend:
        jobs.append(("PyProximal", options.baseline_backend, runner.measure_baseline))
    for solver, backend, measure in jobs:
        cells = [f"{workload.title}, {describe_shape(runner.data)}", f"{solver}, {backend.name}", "", "", "", ""]
        if solver == "PyProximal" and time.perf_counter() > options.deadline:
            verdict = "skipped: out of time"
        elif (measurement := try_call(measure, backend)) is None:
            verdict = "FAILED"
        else:
            has_target = solver == "proxkit" and backend is not CPU and options.fraction == 1
            is_valid, verdict = judge_measurement(workload, measurement, has_target)
            verdict = ", ".join(filter(None, (verdict, measurement.note)))
            cells[2:] = (
                f"{1e3 * measurement.seconds:.1f}",
                f"{1e3 * workload.target_seconds:g}" if has_target else "",
                f"{measurement.errors.max():.1e} of {workload.accuracy:.0e}",
                "" if measurement.overhead_seconds is None else f"{measurement.overhead_seconds:.1f}",
            )
            if is_valid and solver == "proxkit":
                seconds[backend.name] = measurement.seconds
        print(f"| {' | '.join(cells)} | {verdict} |", flush=True)
        try_call(backend.release_memory)
    return seconds


def find_crossover(workload, backend, options):
    """Print the times of ever smaller problems, each with a quarter of the entries, until the CPU is faster."""
    for fraction in options.sweep_fractions:
        if time.perf_counter() > options.deadline:
            print(f"| {workload.title} | | | | skipped: out of time |", flush=True)
            return
        data = workload.make_data(fraction)
        gpu, cpu = (min(time_proxkit(workload, b, data, options.repeat_count)[1]) for b in (backend, CPU))
        cells = workload.title, describe_shape(data), f"{1e3 * gpu:.1f}", f"{1e3 * cpu:.1f}"
        print(f"| {' | '.join(cells)} | {'CPU' if cpu < gpu else backend.name} |", flush=True)
        if cpu < gpu:
            return


def parse_arguments(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only report whether there is a GPU")
    parser.add_argument("--dry-run", action="store_true", help="tiny problems at low accuracy, with PyTorch on the CPU")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="the rows to run")
    parser.add_argument("--no-sweep", action="store_true", help="skip the search for the size where the CPU is faster")
    parser.add_argument("--timeout", type=float, default=240.0, help="seconds after which no baseline or sweep starts")
    options = parser.parse_args(arguments)
    options.deadline = time.perf_counter() + (math.inf if options.dry_run else options.timeout)
    options.fraction, options.repeat_count = (DRY_RUN_FRACTION, 1) if options.dry_run else (1, 5)
    options.sweep_fractions = [DRY_RUN_FRACTION] if options.dry_run else SWEEP_FRACTIONS
    return options


def main(arguments=None):
    """Return 1 if proxkit failed or was inaccurate in any row. A missed time target is reported, but is no failure."""
    options = parse_arguments(arguments)
    if options.dry_run:
        (torch := importlib.import_module("torch")).set_num_threads(1)  # Threads slow down tiny operations.
        backends = [Backend("PyTorch on the CPU", torch.asarray)]
        print("Dry run without a GPU: these times are not meaningful.")
    elif not (backends := list(find_gpu_backends())):
        sys.exit("No GPU: neither CuPy nor PyTorch can use one here, so nothing was tested or measured.")
    options.baseline_backend = CPU if options.dry_run else backends[0] if backends[0].name == "CuPy" else None
    if not (options.baseline_backend and importlib.util.find_spec("pyproximal")):
        options.baseline_backend = None
        print("The baseline is skipped: it needs PyProximal and CuPy.")
    if options.check:
        return 0
    print("\n| Call | Solver | ms | Target, ms | Relative error | First-call overhead, s | Result |")
    print("|---" * 7 + "|")
    factor = DRY_RUN_ACCURACY_FACTOR if options.dry_run else 1
    workloads = [WORKLOADS[name]._replace(accuracy=factor * WORKLOADS[name].accuracy) for name in options.only]
    timings = [try_call(run_row, workload, backends, options) or {} for workload in workloads]
    if not options.no_sweep:
        print(f"\n| Call | Size | {backends[0].name}, ms | CPU, ms | Faster |\n" + "|---" * 5 + "|")
        for workload, seconds in zip(workloads, timings, strict=True):
            if backends[0].name in seconds:
                try_call(find_crossover, workload, backends[0], options)
    return int(any(len(seconds) <= len(backends) for seconds in timings))


if __name__ == "__main__":
    sys.exit(main())
