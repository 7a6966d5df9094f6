"""Compilation of GPU kernels, which are plain Python functions that use the `cuda` placeholder of this module.

A kernel's module imports nothing from the optional compiler, Numba-CUDA-MLIR. The placeholder is replaced when the
kernel is first launched, and every proxkit function that the kernel calls by a global name becomes a device function.
So one per-element update can serve a CPU kernel and a GPU kernel.
"""

import functools
import hashlib
import importlib
import inspect
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from proxkit.core.kernel import FaultTolerantCache, copy_function, hash_dependencies

COMPILER_MODULE = "numba_cuda_mlir"

type Dimensions = int | tuple[int, ...]

cuda: Any = object()


def bind_kernel(function: Any, cuda_module: Any, wrap_callee: Callable[[Any], Any]) -> Any:
    """Copy ``function`` with ``cuda_module`` for the placeholder, and with ``wrap_callee`` applied to its callees."""
    bindings = {name: cuda_module for name in function.__code__.co_names if function.__globals__.get(name) is cuda}
    for name, callee in _find_callees(function):
        bindings[name] = _bind_callee(callee, cuda_module, wrap_callee)
    return copy_function(function, **bindings)


@functools.cache
def _bind_callee(callee: Any, cuda_module: Any, wrap_callee: Callable[[Any], Any]) -> Any:
    """All callers share one device function, so that it is compiled once."""
    return wrap_callee(bind_kernel(callee, cuda_module, wrap_callee))


@functools.cache
def _get_device_decorator(compiler: Any, device_index: int) -> Any:
    return compiler.jit(device=True)


@functools.cache
def compile_kernel(function: Any, device_index: int = 0) -> Any:
    """Return the dispatcher that compiles ``function`` for each signature. It loads the code on a single GPU."""
    compiler = importlib.import_module(f"{COMPILER_MODULE}.cuda")
    dispatcher = compiler.jit(bind_kernel(function, compiler, _get_device_decorator(compiler, device_index)))
    dispatcher._cache = _KernelCache(function, dispatcher.targetoptions)
    return dispatcher


@functools.lru_cache(1024)
def configure_kernel(function: Any, grid: Dimensions, block: Dimensions, device_index: int, stream: int) -> Any:
    """Return the callable that launches ``function`` on the stream whose handle is ``stream``."""
    dispatcher = compile_kernel(function, device_index)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Grid size")  # A small problem has a small grid.
        return dispatcher[grid, block, stream]


def hash_kernel(function: Any) -> str:
    """Hash what the compiled code depends on: the callees, the globals that they read, and the package's records."""
    parts = _hash_package(), hash_dependencies(function), *(hash_kernel(f) for _, f in _find_callees(function))
    return hashlib.sha256("".join(parts).encode()).hexdigest()


class _KernelCache(FaultTolerantCache):
    """The compiler's disk cache watches only the kernel's own file, so the file name gets a hash of the rest."""

    def __init__(self, function: Any, options: dict[str, Any]) -> None:
        renamed = copy_function(function)
        renamed.__qualname__ += f"_{hash_kernel(function)[:16]}_{importlib.import_module(COMPILER_MODULE).__version__}"
        super().__init__(renamed)
        self._options = options

    @functools.cached_property
    def _disk_cache(self) -> Any:
        caching = importlib.import_module(f"{COMPILER_MODULE}.caching")
        try:
            return caching.MLIRCache(self._function, self._options)
        except RuntimeError:  # No directory is writable, or the function has no source file.
            return caching.NullCache()


def _find_callees(function: Any) -> Iterator[tuple[str, Any]]:
    """Yield the global name and the source of each proxkit function and each CPU kernel that ``function`` calls."""
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        callee = getattr(value, "py_func", value)
        if inspect.isfunction(callee) and (callee is not value or callee.__module__.startswith("proxkit.")):
            yield name, callee


@functools.cache
def _hash_package() -> str:
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
