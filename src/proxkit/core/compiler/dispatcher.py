"""The dispatchers of a kernel: one compiles its body for other kernels, and one its entry point for Python."""

import gc
import hashlib
import importlib
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from numba.core import types
from numba.core.dispatcher import _FunctionCompiler
from numba.core.registry import CPUDispatcher

from proxkit.core.compiler.convention import emit_call
from proxkit.core.compiler.libraries import EntryLibrary
from proxkit.core.compiler.passes import BodyCompiler


class _CalleeDispatcher(CPUDispatcher):
    """A dispatcher that other kernels call by the convention of `emit_call`."""

    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        """Numba would compile another version for each constant argument."""
        return super().get_call_template(tuple(map(types.unliteral, arguments)), keywords)

    def get_overload(self, arguments: Any) -> Any:
        """The key under which `_register_call` stores the implementation."""
        return self.overloads[tuple(arguments)].fndesc

    def _register_call(self, result: Any, symbol: str, libraries: Any = (), loaders: Any = ()) -> None:
        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            context.add_linking_libs(libraries)
            context.active_code_library._reload_init.update(loaders)
            return emit_call(context, builder, symbol, signature.return_type, result.fndesc.argtypes, values)

        self.targetctx.insert_func_defn([(generate_code, result.fndesc, result.signature.args)])


class _BodyDispatcher(_CalleeDispatcher):
    def add_overload(self, result: Any) -> None:
        self.overloads[tuple(result.signature.args)] = result
        self._register_call(result, result.fndesc.llvm_func_name, libraries=[result.library])


class _EntryCompiler(_FunctionCompiler):
    body: _BodyDispatcher

    def _compile_core(self, arguments: Any, return_type: Any) -> Any:
        was_collecting = gc.isenabled()
        gc.disable()  # Collections would traverse the growing IR many times.
        try:
            self.body.compile(arguments if return_type is None else return_type(*arguments))
            return _link_entry_point(self.body.overloads[tuple(arguments)])
        finally:
            if was_collecting:
                gc.enable()


def _link_entry_point(body: Any) -> Any:
    description, environment, context = body.fndesc, body.environment, body.target_context
    # Only an array that is returned needs to own a reference to an argument.
    needs_references = context.enable_nrt and context.data_model_manager[description.restype].contains_nrt_meminfo()
    context = context.subtarget(environment=environment, fndesc=description, enable_nrt=needs_references)
    library = EntryLibrary(context.codegen(), description, context.get_env_name(description))
    library.add_linking_library(body.library)
    with context.push_code_library(library):
        context.create_cpython_wrapper(library, description, environment, body.call_helper, release_gil=True)
    entry_point = context.get_executable(library, description, environment)
    result = body._replace(
        library=library, entry_point=entry_point, metadata={}, reload_init=list(library._reload_init)
    )
    for callee_environment in result._find_referenced_environments():
        context.codegen().set_env(callee_environment.env_name, callee_environment)
    return result


class KernelDispatcher(_CalleeDispatcher):
    """Each caller links its own copy of the body, which LLVM can inline."""

    def __init__(self, py_func: Any, locals: Any = None, targetoptions: Any = None) -> None:
        super().__init__(py_func, locals, targetoptions)
        self._compiler = _EntryCompiler(py_func, self.targetdescr, targetoptions, self.locals, None)
        options = targetoptions | {"no_cpython_wrapper": True}
        self._compiler.body = _BodyDispatcher(py_func, locals, options, BodyCompiler)
        self.typingctx._remove_global(self)
        self.typingctx.insert_global(self, self._numba_type_)

    @property
    def _numba_type_(self) -> Any:
        return self._compiler.body._type


class SharedKernelDispatcher(KernelDispatcher):
    """Callers refer to the entry point by a symbol, so that Python and all kernels share its machine code."""

    @property
    def _numba_type_(self) -> Any:
        return self._type

    def add_overload(self, result: Any) -> None:
        super().add_overload(result)
        function, arguments = self.py_func, result.signature.args
        symbol = f"{function.__module__}.{function.__qualname__}.{hashlib.sha256(str(arguments).encode()).hexdigest()}"
        llvm.add_symbol(symbol, result.library.get_pointer_to_function(result.fndesc.llvm_func_name))
        self._register_call(result, symbol, loaders=[_SymbolLoader(function.__module__, function.__name__, arguments)])


class _SymbolLoader(NamedTuple):
    """Stored in the cache file of a caller, and called before its machine code is loaded."""

    module_name: str
    kernel_name: str
    argument_types: tuple[Any, ...]

    def __call__(self) -> None:
        getattr(importlib.import_module(self.module_name), self.kernel_name).compile(self.argument_types)
