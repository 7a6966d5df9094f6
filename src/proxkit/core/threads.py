"""Threads for serial kernels. No pool outlives a call, so forking stays safe."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor

from threadpoolctl import LibController, get_cached_controller

_worker_state = threading.local()


def get_cpu_count() -> int:
    """The number of CPUs that this process may use, given its affinity mask and its cgroup quota."""
    return _count_cpus(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0)


@functools.cache
def _count_cpus(affinity_count: int) -> int:
    """Cached for each ``affinity_count``, since reading the cgroup's files takes longer than a small product."""
    import joblib  # Slow to import, and most calls need no CPU count.

    return int(joblib.cpu_count())


def get_thread_count() -> int:
    """The threads that BLAS may use, so that threadpoolctl and joblib limit us as well; at most the CPU count."""
    if hasattr(_worker_state, "canceled"):
        return 1
    if has_reserved_threads():
        return _worker_state.reserved_count
    blas_limit = min((library.num_threads or sys.maxsize for library in _get_blas_libraries()), default=sys.maxsize)
    return 1 if blas_limit == 1 else min(blas_limit, get_cpu_count())


def raise_if_canceled() -> None:
    """Called between batches of work: ends a worker whose `map_threads` call was interrupted or failed."""
    if (canceled := vars(_worker_state).get("canceled")) and canceled.is_set():
        raise CancelledError


def map_threads[T, R](function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """``[function(item) for item in items]`` on up to ``threads`` threads."""
    if min(threads, len(items)) <= 1:
        return [function(item) for item in items]
    with open_thread_pool(threads) as pool:
        return list(pool.map(function, items))


@contextlib.contextmanager
def open_thread_pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    """For many short rounds of work, for which starting threads each time would cost too much."""
    canceled = threading.Event()
    pool = ThreadPoolExecutor(threads, initializer=_initialize_worker, initargs=(canceled,))
    try:
        yield pool
    finally:
        canceled.set()
        pool.shutdown(cancel_futures=True)


def _initialize_worker(canceled: threading.Event) -> None:
    _worker_state.canceled = canceled
    # A new thread does not inherit a thread-local limit. This one ends with the thread.
    _limit_to_one_thread(filter(_has_thread_local_limit, _get_blas_libraries()))


def map_range_chunks[R](function: Callable[[int, int], R], length: int, entry_count: int) -> list[R]:
    """``function(start, stop)`` over chunks of ``range(length)``, for a job that reads ``entry_count`` entries.

    The chunks depend on the job alone, so sums over them do not depend on the number of threads.
    """
    chunk_count = min(entry_count >> 22, length, 8)
    if chunk_count < 2:
        return [function(0, length)]
    chunk_count += chunk_count % 2
    bounds = [length * i // chunk_count for i in range(chunk_count + 1)]
    return map_threads(lambda i: function(bounds[i], bounds[i + 1]), range(chunk_count), get_thread_count())


def _get_blas_libraries() -> list[LibController]:
    """Without serial builds, such as the one that SCS bundles, whose single thread is not a user's limit."""
    libraries = [library for library in get_cached_controller().lib_controllers if library.user_api == "blas"]
    return [library for library in libraries if getattr(library, "threading_layer", None) != "disabled"]


def _has_thread_local_limit(library: LibController) -> bool:
    """threadpoolctl limits MKL and OpenMP builds of OpenBLAS per thread, but Visual C++'s OpenMP per process."""
    is_openmp_build = library.internal_api == "openblas" and library.threading_layer == "openmp"
    return library.internal_api == "mkl" or (is_openmp_build and sys.platform != "win32")


def _limit_to_one_thread(libraries: Iterable[LibController]) -> list[tuple[LibController, int]]:
    """Return the previous limit of each library that had more than one thread."""
    previous_limits = [(library, limit) for library in libraries if (limit := library.num_threads or 1) > 1]
    _set_limits([(library, 1) for library, _ in previous_limits])
    return previous_limits


def _restore_limits(previous_limits: list[tuple[LibController, int]]) -> None:
    """A limit that other code has changed in the meantime is kept."""
    _set_limits([(library, limit) for library, limit in previous_limits if library.num_threads == 1])


def _set_limits(limits: list[tuple[LibController, int]]) -> None:
    if not limits:
        return
    # threadpoolctl lets only one thread control OpenBLAS, until that thread exits its outermost `limit` context.
    # This empty context releases the control, so that another thread can set or restore a limit.
    with get_cached_controller().select().limit():
        for library, limit in limits:
            library.set_num_threads(limit)


class _BlasThreadLimiter:
    """A context that limits BLAS to one thread, in the calling thread at least.

    Process-wide limits are reference-counted: the last of several overlapping contexts restores them.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._context_count = 0
        self._process_limits: list[tuple[LibController, int]] = []

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        libraries = _get_blas_libraries()
        thread_limits = _limit_to_one_thread(filter(_has_thread_local_limit, libraries))
        with self._lock:
            if self._context_count == 0:
                self._process_limits = _limit_to_one_thread(
                    library for library in libraries if not _has_thread_local_limit(library)
                )
            self._context_count += 1
        try:
            yield
        finally:
            _restore_limits(thread_limits)
            with self._lock:
                self._context_count -= 1
                if self._context_count == 0:
                    _restore_limits(self._process_limits)


limit_blas_threads = _BlasThreadLimiter()


@contextlib.contextmanager
def reserve_threads() -> Iterator[None]:
    """Give the threads of BLAS to `map_range_chunks`. After a call, they would keep spinning and compete with it."""
    previous_count, _worker_state.reserved_count = vars(_worker_state).get("reserved_count"), get_thread_count()
    try:
        with limit_blas_threads():
            yield
    finally:
        _worker_state.reserved_count = previous_count


def has_reserved_threads() -> bool:
    return bool(vars(_worker_state).get("reserved_count"))
