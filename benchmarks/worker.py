"""A subprocess that times one solver on request, so that a baseline can have its own environment and be stopped."""

import logging
import math
import os
import pickle
import select
import signal
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from threadpoolctl import threadpool_limits

_KILL_DELAY_SECONDS = 3  # After the timeout, for compiled code that does not handle SIGALRM.
_PICKLE_PROTOCOL = 4  # adelie's NumPy 1.x cannot load the arrays that NumPy 2 pickles with protocol 5.


class Request(NamedTuple):
    solve: Callable
    job: Any  # None reuses the job of the previous request.
    setting: Any
    thread_count: int
    min_seconds: float  # The call is repeated for at least this long.
    timeout: float
    prepare: Callable | None = None  # job -> the argument of `solve`. It runs before each call, and is not timed.


class Timing(NamedTuple):
    seconds: float  # The minimum over the repeats.
    solution: Any


class Worker:
    def __init__(self, python):
        self._python, self._process, self._job = python, None, None

    def run(self, request):
        """Return a `Timing`. Raises TimeoutError, or RuntimeError if the solver raises or its process exits."""
        try:
            reply = self._exchange(request)
        except (EOFError, BrokenPipeError, FileNotFoundError) as error:
            self.close()
            raise RuntimeError(f"the worker process of {self._python} is not running: {error!r}") from None
        if isinstance(reply, Exception):
            raise reply
        return Timing(*reply)

    def close(self):
        if self._process is not None:
            os.killpg(self._process.pid, signal.SIGTERM)  # Includes any processes that the solver started.
            self._process.communicate()
            self._process = None

    def _exchange(self, request):
        if self._process is None:
            command, self._job = [self._python, "-m", __name__], None
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0)
        message = request._replace(job=None) if request.job is self._job else request
        pickle.dump(message, self._process.stdin, _PICKLE_PROTOCOL)
        self._process.stdin.flush()
        self._job = request.job
        timeout = request.timeout + _KILL_DELAY_SECONDS if request.timeout < math.inf else None
        if not select.select([self._process.stdout], [], [], timeout)[0]:
            self.close()
            raise TimeoutError
        return pickle.load(self._process.stdout)


def _time_solver(request, job):
    min_seconds, deadline = math.inf, time.perf_counter() + request.min_seconds
    while True:
        argument = job if request.prepare is None else request.prepare(job)
        start_time = time.perf_counter()
        solution = request.solve(argument, request.setting)
        min_seconds = min(min_seconds, time.perf_counter() - start_time)
        if time.perf_counter() >= deadline:
            return min_seconds, solution() if callable(solution) else solution  # A function fetches it from R.


def _raise_timeout(*_):
    raise TimeoutError


def _serve_requests():
    signal.signal(signal.SIGALRM, _raise_timeout)  # Unlike a kill, this keeps the code that the solver has compiled.
    replies, job = os.fdopen(os.dup(1), "wb"), None
    os.dup2(2, 1)  # Keeps the solver's output out of the replies.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    while sys.stdin.buffer.peek():
        request = pickle.load(sys.stdin.buffer)
        job, has_timeout = job if request.job is None else request.job, request.timeout < math.inf
        try:
            with threadpool_limits(request.thread_count, user_api="blas"):
                signal.setitimer(signal.ITIMER_REAL, request.timeout if has_timeout else 0)
                reply = _time_solver(request, job)
        except Exception as error:
            reply = RuntimeError(f"{type(error).__name__}: {error}")
        # The timer decides whether the call timed out, because adelie catches the TimeoutError.
        is_expired = has_timeout and not signal.setitimer(signal.ITIMER_REAL, 0)[0]
        pickle.dump(TimeoutError() if is_expired else reply, replies)
        replies.flush()


if __name__ == "__main__":
    _serve_requests()
