"""Times every feature through every interface with default settings, on inputs unlike those of the other suites.

Times are CPU seconds, summed over threads, without the compilation or loading of kernels. The large input is ten times
the medium one, and is skipped if the medium one takes over a tenth of the timeout. "Passes" is the medium time divided
by that of one pass over the data. "Growth" and the memory refer to the large input.
"""

import multiprocessing
import os
import resource
import sys
import threading
import time
import timeit
import warnings
from pathlib import Path
from typing import NamedTuple

from numba.core import event

from benchmarks.report import format_duration
from benchmarks.sweep_cases import CASES

_MAX_MEMORY_BYTES = 12 << 30
_TIMEOUT_EXIT_CODE = 124
_HEADER = ["Case", "Tiny", "Medium", "Large", "Passes", "Growth", "Extra memory"]


class Measurement(NamedTuple):
    seconds: float
    passes: float
    memory: float
    has_warned: bool


class _CpuClock(event.Listener):
    """The CPU time of the process, except while Numba holds its compiler lock."""

    def __init__(self):
        self._excluded_seconds, self._pause_times = 0.0, []

    def on_start(self, _):
        self._pause_times.append(time.process_time())

    def on_end(self, _):
        if len(self._pause_times) == 1:
            self._excluded_seconds += time.process_time() - self._pause_times[0]
        self._pause_times.pop()

    def read_seconds(self):
        return min([time.process_time(), *self._pause_times]) - self._excluded_seconds


def _exit_at_deadline(clock, deadline):
    """Polls, since an interval timer would reduce the resolution of the CPU clock to a scheduler tick."""
    while clock.read_seconds() < deadline:
        time.sleep(0.1)
    os._exit(_TIMEOUT_EXIT_CODE)


def _read_memory(field):
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def _time_call(call, clock, total_seconds):
    times = []
    while sum(times) < total_seconds and len(times) < 5:
        times.append(timeit.timeit(call, timer=clock.read_seconds, number=1))
    return min(times)


def _measure(calls, timeout):
    (call, one_pass), clock = calls, _CpuClock()
    event.register("numba:compiler_lock", clock)
    threading.Thread(target=_exit_at_deadline, args=(clock, clock.read_seconds() + timeout), daemon=True).start()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak, so that making the data does not count.
    before = _read_memory("VmRSS")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            seconds = _time_call(call, clock, timeout / 20)
        except ValueError as error:
            print(error, file=sys.stderr)
            return "rejected"
        except MemoryError:
            return "out of memory"
    memory = _read_memory("VmHWM") - before
    return Measurement(seconds, seconds / _time_call(one_pass, clock, timeout / 100), memory, bool(caught))


def _measure_in_subprocess(calls, timeout):
    """Return a `Measurement`, or a string on failure. A forked process inherits the compiled code and can be killed."""

    def send_measurement():
        resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
        results.put(_measure(calls, timeout))

    results = multiprocessing.SimpleQueue()
    child = multiprocessing.get_context("fork").Process(target=send_measurement)
    child.start()
    child.join()
    if child.exitcode:
        return f"over {timeout:g} s" if child.exitcode == _TIMEOUT_EXIT_CODE else "crashed"
    return results.get()


def _format_cell(result):
    return result if isinstance(result, str) else format_duration(result.seconds) + ", warns" * result.has_warned


def _measure_case(title, build_calls, timeout):
    with warnings.catch_warnings(action="ignore"):
        build_calls("tiny")[0]()
    tiny, medium = (_measure_in_subprocess(build_calls(size), timeout) for size in ("tiny", "medium"))
    is_fast = not isinstance(medium, str) and medium.seconds < timeout / 10
    large = _measure_in_subprocess(build_calls("large"), timeout) if is_fast else "not run"
    passes = "" if isinstance(medium, str) else f"{medium.passes:,.0f}"
    growth = ["", ""]
    if not isinstance(large, str):
        growth = [f"{large.seconds / medium.seconds:.1f}x", f"{large.memory / 1e6:,.0f} MB"]
    return [title, *map(_format_cell, (tiny, medium, large)), passes, *growth]


def run_sweep(only="", timeout=20.0):
    """``timeout`` is in CPU seconds for one case at one size."""
    rows = []
    for title, build_calls in CASES.items():
        if only in title:
            rows.append(_measure_case(title, build_calls, timeout))
            print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    return _HEADER, rows
