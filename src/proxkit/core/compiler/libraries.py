"""LLVM code of kernels. A *body* stays unoptimized IR; an *entry point* links its call tree and compiles it once."""

from typing import Any

import llvmlite.binding as llvm
from numba.core.codegen import JITCodeLibrary


class _KernelLibrary(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        """Only shrink the code, and cancel the reference counts that would prevent vectorization."""
        module.data_layout = self._codegen._data_layout
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        if any(function.name == "NRT_decref" for function in module.functions):
            passes.add_instruction_combine_pass()
            passes.add_refprune_pass()
        passes.run(module, self._codegen._pass_builder())


class BodyLibrary(_KernelLibrary):
    """One kernel, with references to the libraries of its callees."""

    def finalize(self) -> None:
        for library in self._linking_libraries:
            self._reload_init.update(library._reload_init)
        self._finalized = True

    def _get_module_for_linking(self) -> Any:
        """Link the call tree. Numba's own libraries come last, since only their referenced functions are copied."""
        libraries, module = [self], self._final_module.clone()
        for library in libraries:
            if isinstance(library, BodyLibrary):
                libraries += [callee for callee in dict.fromkeys(library._linking_libraries) if callee not in libraries]
        for library in sorted(libraries[1:], key=lambda library: not isinstance(library, BodyLibrary)):
            is_body = isinstance(library, BodyLibrary)
            module.link_in(library._final_module if is_body else library._get_module_for_linking(), preserve=True)
        for function in module.functions:
            if not function.is_declaration and function.linkage == llvm.Linkage.external:
                function.linkage = "linkonce_odr"
        return module


class EntryLibrary(_KernelLibrary):
    """The machine code of one kernel, its callees and its Python wrapper."""

    def __init__(self, codegen: Any, description: Any, environment_name: str) -> None:
        super().__init__(codegen, description.qualname)
        self._wrapper_name = description.llvm_cpython_wrapper_name
        self._exported_names = self._wrapper_name, description.llvm_func_name, environment_name
        self.enable_object_caching()

    def _optimize_final_module(self) -> None:
        """With private linkage, LLVM removes unused arguments, and the functions that it has inlined.

        Internal linkage would leave symbols, to which the JIT linker binds later code that expects all arguments.
        """
        module = self._final_module
        for function in module.functions:
            if not function.is_declaration:
                function.linkage = "external" if function.name in self._exported_names else "private"
        for variable in module.global_variables:
            if variable.linkage == llvm.Linkage.common and variable.name not in self._exported_names:
                variable.linkage = "linkonce_odr"  # The environment of a callee, which is rarely used.
        for attribute in ("noinline", "optnone"):  # The wrapper only calls the Python API.
            module.get_function(self._wrapper_name).add_function_attribute(attribute)
        passes, builder = self._codegen._module_pass_manager()
        passes.run(module, builder)

    def _get_module_for_linking(self) -> Any:
        """No library links an entry point, so its cache file needs only the names that it defines, and no bitcode."""
        return llvm.parse_assembly("".join(f'@"{name}" = global i8 0\n' for name in self._exported_names))
