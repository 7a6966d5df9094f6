"""Translation of typed Numba IR to LLVM IR, with short code for the operations that make up most of a kernel.

Creating, printing, parsing and then removing redundant instructions takes most of Numba's own compilation time.
"""

import operator
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core import ir as numba_ir
from numba.core.analysis import compute_cfg_from_blocks
from numba.cpython.builtins import do_minmax

from proxkit.core.compiler.array_lowering import ArrayLower
from proxkit.core.compiler.convention import KernelBuilder, RecordReference, contains_array, convert_argument_types
from proxkit.core.compiler.inference import get_builtin
from proxkit.core.compiler.variables import find_owning_variables, find_register_variables


class KernelLower(ArrayLower):
    """A method ``_lower_<operation>`` returns None to leave an expression to Numba."""

    context: Any

    def init(self) -> None:
        super().init()
        graph = compute_cfg_from_blocks(self.func_ir.blocks)
        self._loops = list(graph.loops().values())
        self._has_array_argument = any(map(contains_array, self.fndesc.argtypes))
        self.fndesc.argtypes = convert_argument_types(self.fndesc.argtypes)
        typemap, models = self.fndesc.typemap, self.context.data_model_manager
        names = typemap if self.context.enable_nrt else ()
        counted_names = {name for name in names if models[typemap[name]].contains_nrt_meminfo()}
        self._owners = find_owning_variables(self.func_ir, typemap, counted_names)
        self._borrowers = counted_names - self._owners
        self._singly_assigned_vars |= find_register_variables(self.func_ir, graph.dominators()) - self._owners
        self._loop_hints = self._create_loop_hints()
        self._borrowing_context = self.context.subtarget(enable_nrt=False)

    def setup_function(self, fndesc: Any) -> None:
        super().setup_function(fndesc)
        self.builder = KernelBuilder(self.entry_block)
        self.call_helper = self.call_conv.init_call_helper(self.builder)
        if self._has_array_argument and self._loops:
            self.function.attributes.add("noinline")  # Each inlined copy of a loop would be vectorized again.

    def extract_function_arguments(self) -> Any:
        self.fnargs = list(super().extract_function_arguments())
        for index, argument_type in enumerate(self.fndesc.argtypes):
            if isinstance(argument_type, RecordReference):
                address = self.fnargs[index]
                address.add_attribute("noalias")  # With the size, this lets LLVM move loads out of loops.
                address.attributes.dereferenceable = self.context.get_abi_sizeof(address.type.pointee)
                self.fnargs[index] = self.builder.load_record(address)
        return self.fnargs

    def _create_loop_hints(self) -> dict[int, Any]:
        """Return LLVM's options for each jump back to a loop header, by the ``id`` of the statement.

        Unrolling multiplies the size of the code. It repays that only where the vectorizer does it, in inner loops.
        """
        callees = [self.typeof(call.func.name) for block in self.blocks.values() for call in block.find_exprs("call")]
        functions = [callee.dispatcher.py_func for callee in callees if isinstance(callee, types.Dispatcher)]
        options: list[Any] = [["llvm.loop.unroll.runtime.disable"]]
        if not self.context.fastmath and any("range" in function.__code__.co_names for function in functions):
            options.append(["llvm.loop.interleave.count", cgutils.int32_t(1)])  # The callees have the inner loops.
        hints: dict[int, Any] = {}
        for loop in self._loops:
            metadata = ir.MDValue(self.module, [], name=str(len(self.module.metadata)))
            metadata.operands = metadata, *map(self.module.add_metadata, options)
            jumps = [self.blocks[label].terminator for label in loop.body]
            hints |= {id(jump): metadata for jump in jumps if loop.header in jump.get_targets()}
        return hints

    def lower_inst(self, statement: Any) -> None:
        context = self.context
        if isinstance(statement, numba_ir.Del) and statement.value not in self._owners:
            return
        if isinstance(statement, numba_ir.StaticSetItem) and self.is_simple_index(
            statement.target, statement.index_var
        ):
            self.lower_setitem(statement.target, statement.index_var, statement.value, self.fndesc.calltypes[statement])
            return
        if isinstance(statement, numba_ir.Assign) and statement.target.name in self._borrowers:
            self.context = self._borrowing_context
        super().lower_inst(statement)
        self.context = context
        if id(statement) in self._loop_hints:
            self.builder.block.terminator.set_metadata("llvm.loop", self._loop_hints[id(statement)])

    def lower_binop(self, result_type: Any, expression: Any, function: Any) -> Any:
        """Skip the search for an implementation with a constant operand, which only a power has."""
        signature = self.fndesc.calltypes[expression]
        is_scalar = all(isinstance(operand, types.Number | types.Boolean) for operand in signature.args)
        if function is operator.pow or not is_scalar:
            return super().lower_binop(result_type, expression, function)
        try:
            implementation = self.context.get_function(function, signature)
        except NotImplementedError:
            return super().lower_binop(result_type, expression, function)
        operands = list(map(self._cast_var, (expression.lhs, expression.rhs), signature.args))
        return self.context.cast(
            self.builder, implementation(self.builder, operands), signature.return_type, result_type
        )

    def lower_expr(self, result_type: Any, expression: Any) -> Any:
        lower = getattr(self, f"_lower_{expression.op}", None)
        result = lower and lower(result_type, expression)
        return super().lower_expr(result_type, expression) if result is None else result

    def _lower_static_getitem(self, result_type: Any, expression: Any) -> Any:
        array, index = expression.value, expression.index_var
        if index is None or not self.is_simple_index(array, index):
            return None
        return self.lower_getitem(result_type, expression, array, index, self.fndesc.calltypes[expression])

    def _lower_call(self, result_type: Any, call: Any) -> Any:
        signature = self.fndesc.calltypes[call]
        if call.kws or call.vararg:
            return None
        if (function := get_builtin(self.typeof(call.func.name), signature.args)) is None:
            return self.flatten_array(result_type, call)
        values = list(map(self._cast_var, call.args, signature.args))
        if function is len:
            result = self.get_length(values[0], 0)
        elif function is range:
            start, stop = values if len(values) == 2 else (values[0].type(0), values[0])
            result = self.pack_members(signature.return_type, start, stop, stop.type(1))
        elif function is min or function is max:
            comparison = operator.gt if function is max else operator.lt
            result = do_minmax(self.context, self.builder, signature.args, values, comparison)
        else:
            result = self.allocate_array(function, signature, values[0])
        return self.context.cast(self.builder, result, signature.return_type, result_type)

    def _lower_getiter(self, result_type: Any, expression: Any) -> Any:
        if not isinstance(self.typeof(expression.value.name), types.RangeType):
            return None
        start, stop, step = cgutils.unpack_tuple(self.builder, self.loadvar(expression.value.name), 3)
        if not (isinstance(step, ir.Constant) and step.constant):  # Numba checks for a step of zero.
            return None
        return self.pack_members(result_type, cgutils.alloca_once_value(self.builder, start), stop, step)

    def _lower_iternext(self, result_type: Any, expression: Any) -> Any:
        """Compare the index with the end, where Numba counts the remaining iterations."""
        if not isinstance(self.typeof(expression.value.name), types.RangeIteratorType):
            return None
        builder, is_signed = self.builder, result_type.first_type.signed
        address, stop, step = cgutils.unpack_tuple(builder, self.loadvar(expression.value.name), 3)
        index, compare = builder.load(address), builder.icmp_signed if is_signed else builder.icmp_unsigned
        is_valid = compare("<", index, stop)
        if not (isinstance(step, ir.Constant) and step.constant > 0):
            is_valid = builder.select(builder.icmp_signed(">", step, step.type(0)), is_valid, compare(">", index, stop))
        builder.store(builder.add(index, step, flags=["nsw"] if is_signed else []), address)
        return self.pack_members(result_type, index, is_valid)

    def _lower_pair_first(self, result_type: Any, expression: Any) -> Any:
        value = self.builder.extract_value(self.loadvar(expression.value.name), 0)
        self.incref(result_type, value)
        return value

    def _lower_pair_second(self, result_type: Any, expression: Any) -> Any:
        return self.builder.extract_value(self.loadvar(expression.value.name), 1)
