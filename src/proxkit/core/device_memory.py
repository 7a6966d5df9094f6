"""One error for running out of GPU memory, whichever library or CUDA routine reports it."""

import functools
import inspect
import re
import traceback
from collections.abc import Callable
from typing import Any, cast

# The CUDA runtime, the driver and the math libraries report a failed allocation only in their messages.
_ALLOCATION_FAILURE = re.compile(
    r"CUDA error: out of memory|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY|CU[A-Z_]+_ALLOC_FAILED"
)
_ENTRY_POINT_NAMES = frozenset({
    "__post_init__", "__call__", "__matmul__", "__rmatmul__", "prox", "grad", "subgradient", "shift", "compose",
    "fit", "fit_transform", "transform", "reconstruct", "predict", "predict_proba", "predict_log_proba",
    "decision_function", "score",
})  # fmt: skip


def translate_memory_errors[F: Callable[..., Any]](function: F) -> F:
    """Make a public ``function`` raise a MemoryError with a remedy if the GPU runs out of memory."""

    @functools.wraps(function)
    def call_function(*arguments: Any, **options: Any) -> Any:
        try:
            return function(*arguments, **options)
        except Exception as error:
            if (cause := _find_allocation_failure(error)) is None:
                raise
            for failure in (error, cause):  # The frames hold the work arrays, whose memory a retry needs.
                traceback.clear_frames(failure.__traceback__)
            if type(error) is MemoryError:  # An inner entry point has translated it.
                raise
            raise MemoryError(
                "The GPU ran out of memory. proxkit needs room for several float64 arrays of the size of the data. "
                "Free other arrays on the GPU, use a smaller or a sparse problem, or pass NumPy arrays to solve on "
                f"the CPU. The library reported: {cause}"
            ) from cause

    return cast(F, call_function)


class MemoryErrorTranslator:
    """Applies `translate_memory_errors` to the public methods of each of proxkit's subclasses."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in _ENTRY_POINT_NAMES.intersection(vars(cls)) if cls.__module__.startswith("proxkit.") else ():
            if inspect.isfunction(method := vars(cls)[name]):
                setattr(cls, name, translate_memory_errors(method))


def _find_allocation_failure(error: BaseException | None) -> BaseException | None:
    """Follow the causes too, since PyTorch's error is a RuntimeError, which validation may report as bad input."""
    while error is not None:
        is_library_error = type(error).__module__.partition(".")[0] in ("cupy", "torch")
        if is_library_error and type(error).__name__ == "OutOfMemoryError":
            return error
        if type(error) is not MemoryError and _ALLOCATION_FAILURE.search(str(error)):
            return error
        error = error.__cause__
    return None
