"""Decorators that compile kernels with Numba, and calls between kernels that are compiled separately."""

import contextlib
import functools
import hashlib
import inspect
import numbers
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, cast

import numba
import numpy as np
from numba.core import cgutils
from numba.core.caching import FunctionCache, NullCache
from numba.core.runtime import rtsys
from numba.extending import intrinsic, is_jitted

from proxkit.core.compiler.convention import convert_argument_types, emit_call

# With another release of Numba, its own pipeline compiles the kernels, which takes several times as long.
HAS_FAST_PIPELINE = numba.version_info.short == (0, 68) and not numba.config.DISABLE_JIT
_ALLOCATOR_NAMES = frozenset({"empty", "zeros", "ones", "full", "empty_like", "zeros_like", "ones_like", "arange"})
_VECTOR_FLAGS = {"reassoc", "contract", "nsz"}
_SPECIALIZATIONS: dict[str, Any] = {}


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a function with Numba on first use: serial, without the GIL, in IEEE arithmetic, and cached on disk.

    The cache is invalidated by a change to the function, to a kernel that it calls, or to a global that it reads.

    Parameters
    ----------
    function : callable
        A function that Numba's nopython mode supports.

    Returns
    -------
    callable
        The compiled function. Other kernels and the scalar methods of a `SmoothLoss` can call it.

    Examples
    --------
    >>> from proxkit import kernel
    >>> @kernel
    ... def square(x):
    ...     return x * x
    >>> square(3.0)
    9.0
    """
    return _compile_kernel(function, fastmath=False)


def vector_kernel[F: Callable[..., Any]](function: F) -> F:
    """Like `kernel`, but sums may be reordered so that they vectorize. NaN and inf keep their meaning."""
    return _compile_kernel(function, fastmath=_VECTOR_FLAGS)


def shared_kernel[F: Callable[..., Any]](function: F) -> F:
    """Like `kernel`, but all callers share its machine code. For a large module-level kernel with several callers."""
    return _compile_kernel(function, fastmath=False, is_shared=True)


def shared_vector_kernel[F: Callable[..., Any]](function: F) -> F:
    """A `vector_kernel` that is shared like a `shared_kernel`."""
    return _compile_kernel(function, fastmath=_VECTOR_FLAGS, is_shared=True)


@functools.lru_cache(256)
def specialize_kernel(template: Any, **callees: Any) -> Any:
    """Compile a copy of ``template`` whose globals of these names are ``callees``, so that the calls are inlined."""
    kernels = {name: callee if is_jitted(callee) else kernel(copy_function(callee)) for name, callee in callees.items()}
    function = copy_function(template, **kernels)
    function.__qualname__ += f"_{hash_dependencies(function)[:8]}"  # The copies need distinct symbols.
    # A Dask worker receives new copies of a script's functions in each round, so equal code must share one kernel.
    return _SPECIALIZATIONS.setdefault(hash_dependencies(function), vector_kernel(function))


def copy_function(function: Any, **new_globals: Any) -> Any:
    """Return a copy of ``function`` that sees ``new_globals`` in addition to its own globals."""
    namespace = function.__globals__ | new_globals
    return FunctionType(function.__code__, namespace, None, function.__defaults__, function.__closure__)


def get_kernel_address(function: Any, *arguments: Any) -> Any:
    """Compile a kernel that returns a float for the types of ``arguments``. The address is valid in this process."""
    if not is_jitted(function):  # Under NUMBA_DISABLE_JIT.
        return function
    function = _adopt_kernel(function)
    compiled = function.get_compile_result(numba.float64(*map(numba.typeof, arguments)))
    if compiled.signature.return_type != numba.float64:
        raise TypeError(f"{function.__name__} must return a float, got {compiled.signature.return_type}")
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


@functools.cache
def _adopt_kernel(dispatcher: Any) -> Any:
    """Give a user's kernel the calling convention of the package's own. The cache keeps its machine code alive."""
    if not HAS_FAST_PIPELINE or _is_internal(dispatcher.py_func):
        return dispatcher
    function = copy_function(dispatcher.py_func)
    function.__qualname__ += "_by_reference"
    return _create_dispatcher(function, dispatcher.targetoptions, uses_fast_pipeline=True)


@intrinsic
def _call_address(_: Any, address: Any, arguments: Any) -> Any:
    """Call an address from `get_kernel_address`. The tuple ``arguments`` must have the types that it was given."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        types = convert_argument_types(arguments) if HAS_FAST_PIPELINE else tuple(arguments)
        return emit_call(context, builder, values[0], numba.float64, types, cgutils.unpack_tuple(builder, values[1]))

    return numba.float64(address, arguments), generate_code


call_kernel: Any = (lambda function, arguments: function(*arguments)) if numba.config.DISABLE_JIT else _call_address


class _KernelCache(FunctionCache):
    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Numba would first import all its implementations, which takes 0.2 s. Machine code needs only its runtime."""
        if not HAS_FAST_PIPELINE:
            return super().load_overload(signature, target_context)
        rtsys.initialize(target_context)
        return self._load_overload(signature, target_context)

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        """Numba identifies a named tuple by its class, so it would miss a reordering of the fields."""
        return *super()._index_key(signature, codegen), tuple(_list_field_names(signature))


class FaultTolerantCache(NullCache):
    """A disk cache whose failures cost a compilation, where Numba's own raises."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @functools.cached_property
    def _disk_cache(self) -> Any:
        """Created just before the first compilation, which is when Numba freezes the globals."""
        # Numba names the cache file and the symbol after the function, and watches only that function's source file.
        self._function.__qualname__ += f"_{hash_dependencies(self._function)[:16]}"
        try:
            return _KernelCache(self._function)
        except RuntimeError:  # No directory is writable, or the function has no source file.
            return NullCache()

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        cache = self._disk_cache
        try:
            compiled = cache.load_overload(signature, target_context)
        except Exception:  # Unpickling a damaged file can raise any type.
            compiled = None
            with contextlib.suppress(OSError):
                cache.flush()
        # Numba writes the index before the data, so a failed or concurrent write can mismatch them.
        if compiled is not None and compiled.signature.args == tuple(getattr(signature, "args", signature)):
            return compiled
        if _is_internal(self._function):
            _announce_compilation()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(Exception):  # A full disk, or a damaged index that cannot be replaced.
            self._disk_cache.save_overload(signature, compiled)


@functools.cache
def _announce_compilation() -> None:
    """Explain the delay, once per process."""
    with contextlib.suppress(AttributeError, OSError, ValueError):  # Standard error can be None or closed.
        if sys.stderr.isatty():
            print("proxkit: compiling kernels for first use; later runs load them from a cache.", file=sys.stderr)


def _is_internal(function: Any) -> bool:
    return (function.__module__ or "").startswith("proxkit.")


def _compile_kernel[F: Callable[..., Any]](function: F, fastmath: bool | set[str], is_shared: bool = False) -> F:
    options = {"nogil": True, "error_model": "numpy", "fastmath": fastmath, "no_cfunc_wrapper": True}
    # Counting references to array views is costly in short loops, and only a kernel that allocates needs it. The
    # package's own kernels allocate by name; a user's may use any array expression.
    is_internal = _is_internal(function)
    options["_nrt"] = not (is_internal and _ALLOCATOR_NAMES.isdisjoint(function.__code__.co_names))
    return cast(F, _create_dispatcher(function, options, HAS_FAST_PIPELINE and is_internal, is_shared))


def _create_dispatcher(
    function: Any, options: dict[str, Any], uses_fast_pipeline: bool, is_shared: bool = False
) -> Any:
    if uses_fast_pipeline:
        from proxkit.core.compiler.dispatcher import KernelDispatcher, SharedKernelDispatcher

        dispatcher_class = SharedKernelDispatcher if is_shared else KernelDispatcher
        dispatcher = dispatcher_class(function, None, options | {"nopython": True})
    else:
        dispatcher = numba.njit(**options)(function)
    if is_jitted(dispatcher):  # Not under NUMBA_DISABLE_JIT.
        dispatcher._cache = FaultTolerantCache(function)
    return dispatcher


def _list_field_names(types: Any) -> Iterator[str]:
    for member in getattr(types, "args", types):
        if isinstance(member, numba.types.BaseTuple):
            yield from (*getattr(member, "fields", ()), *_list_field_names(member))


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for nested in filter(inspect.iscode, code.co_consts):
        yield from _walk_code(nested)


@functools.lru_cache(4096)
def hash_dependencies(function: Any) -> str:
    """Hash the code of ``function`` and every value that Numba could freeze into it."""
    codes = list(_walk_code(function.__code__))
    names = [name for code in codes for name in code.co_names]
    values = [*map(function.__globals__.get, names), *(cell.cell_contents for cell in function.__closure__ or ())]
    for module in list(filter(inspect.ismodule, values)):
        values += map(vars(module).get, names)
    values = [value for value in values if getattr(value, "py_func", None) is not function]  # A recursive call.
    values += [function.__defaults__, *((code.co_code, code.co_consts, code.co_names) for code in codes)]
    parts = [_hash_compiler(), _hash_file(inspect.getfile(function)), *map(_describe_value, values)]
    return hashlib.sha256("".join(parts).encode()).hexdigest()


def _describe_value(value: Any) -> str:
    if isinstance(value, numbers.Number | str | bytes | np.bool_):
        return f"{value!r},"
    if isinstance(value, tuple):
        return f"({''.join(map(_describe_value, value))})"
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
    if is_jitted(value):
        return hash_dependencies(value.py_func)
    if type(value).__name__ == "_Intrinsic" or inspect.isfunction(value):
        return _hash_file(inspect.getfile(inspect.unwrap(value)))
    return repr(getattr(value, "_fields", "")) if isinstance(value, type) else getattr(value, "__name__", "")


@functools.cache
def _hash_compiler() -> str:
    paths = [Path(__file__), *sorted(Path(__file__).with_name("compiler").glob("*.py"))]
    return "".join(_hash_file(str(path)) for path in paths)


@functools.cache
def _hash_file(path: str) -> str:
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError:  # The function was defined in an interactive session.
        return ""
