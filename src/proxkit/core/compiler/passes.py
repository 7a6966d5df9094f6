"""The sequence of passes that translates the bytecode of a kernel to LLVM IR."""

import inspect
from typing import Any

from numba.core import typed_passes, untyped_passes
from numba.core.compiler import Compiler
from numba.core.compiler_machinery import register_pass
from numba.core.ir_utils import build_definitions
from numba.core.ssa import reconstruct_ssa

from proxkit.core.compiler.inference import CachingTypingContext
from proxkit.core.compiler.libraries import BodyLibrary
from proxkit.core.compiler.lowering import KernelLower


@register_pass(mutates_CFG=True, analysis_only=False)
class _ConstructSSA(untyped_passes.ReconstructSSA):
    """Omits the liveness analysis of the base class, as does `_RemovePhiNodes`. No later pass reads it."""

    _name = "proxkit_construct_ssa"

    def run_pass(self, state: Any) -> bool:
        state.func_ir = reconstruct_ssa(state.func_ir)
        state.func_ir._definitions = build_definitions(state.func_ir.blocks)
        return True


@register_pass(mutates_CFG=True, analysis_only=False)
class _RemovePhiNodes(typed_passes.PreLowerStripPhis):
    _name = "proxkit_remove_phi_nodes"

    def run_pass(self, state: Any) -> bool:
        state.func_ir = self._strip_phi_nodes(state.func_ir)
        state.func_ir._definitions = build_definitions(state.func_ir.blocks)
        return True


@register_pass(mutates_CFG=True, analysis_only=False)
class _LowerKernel(typed_passes.BaseNativeLowering):
    _name = "proxkit_lower_kernel"
    lowering_class = KernelLower


_SPECIAL_NAMES = frozenset({"isinstance", "hasattr", "literally", "literal_unroll", "objmode"})  # Each needs a pass.
# The passes for one of the package's kernels without those names or closures. It has no array expressions to fuse.
_PLAIN_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.RewriteSemanticConstants,
    untyped_passes.DeadBranchPrune,
    untyped_passes.GenericRewrites,
    untyped_passes.RewriteDynamicRaises,
    _ConstructSSA,
    untyped_passes.DeadBranchPrune,
    typed_passes.NopythonTypeInference,
    _RemovePhiNodes,
    typed_passes.InlineOverloads,
    typed_passes.IRLegalization,  # It only marks where references end.
    _LowerKernel,
    typed_passes.NoPythonBackend,
)


class BodyCompiler(Compiler):
    def define_pipelines(self) -> list[Any]:
        state, (pipeline,) = self.state, super().define_pipelines()
        code, is_internal = state.func_id.code, state.func_id.modname.startswith("proxkit.")
        if is_internal and _SPECIAL_NAMES.isdisjoint(code.co_names) and not any(map(inspect.iscode, code.co_consts)):
            steps = [step for step in _PLAIN_PASSES if state.flags.nrt or step is not typed_passes.IRLegalization]
        else:
            steps = [_LowerKernel if step is typed_passes.NativeLowering else step for step, _ in pipeline.passes]
        pipeline.passes = [(step, step.name()) for step in steps]
        pipeline.finalize()
        state.typingctx = CachingTypingContext(state.typingctx)
        state.library = BodyLibrary(state.targetctx.codegen(), state.func_id.func_qualname)
        state.flags.no_compile = True
        return [pipeline]
