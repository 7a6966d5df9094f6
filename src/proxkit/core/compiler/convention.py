"""The calling convention between kernels: Numba's own, except that a tuple of arrays is passed by reference.

Numba passes seven or more scalars per array, so a call with a large record would have hundreds of arguments.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import NativeValue, models, register_model, unbox


class RecordReference(types.Type):
    """A pointer to an immutable tuple on the stack of a caller."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"reference({dtype})")

    @property
    def key(self) -> Any:
        return self.dtype


@register_model(RecordReference)
class _ReferenceModel(models.PrimitiveModel):
    def __init__(self, manager: Any, reference: RecordReference) -> None:
        super().__init__(manager, reference, manager[reference.dtype].get_value_type().as_pointer())


def contains_array(value_type: Any) -> bool:
    if isinstance(value_type, types.BaseTuple):
        return any(map(contains_array, value_type))
    return isinstance(value_type, types.Array)


def convert_argument_types(argument_types: Any) -> tuple[Any, ...]:
    """Replace each tuple that contains an array by a `RecordReference`."""
    return tuple(
        RecordReference(argument) if isinstance(argument, types.BaseTuple) and contains_array(argument) else argument
        for argument in argument_types
    )


def emit_call(context: Any, builder: Any, callee: Any, return_type: Any, argument_types: Any, values: Any) -> Any:
    """Call the symbol name or the integer address ``callee``, and propagate its exception."""
    convention = context.call_conv
    function_type = convention.get_function_type(return_type, argument_types)
    if isinstance(callee, str):
        function = cgutils.get_or_insert_function(builder.module, function_type, callee)
    else:
        function = builder.inttoptr(callee, function_type.as_pointer())
    arguments = [
        _get_address(builder, value) if isinstance(value_type, RecordReference) else value
        for value, value_type in zip(values, argument_types, strict=True)
    ]
    status, result = convention.call_function(builder, function, return_type, argument_types, arguments)
    with cgutils.if_unlikely(builder, status.is_error):
        convention.return_status_propagate(builder, status)
    return result


def _get_address(builder: Any, record: Any) -> Any:
    return getattr(record, "record_address", None) or cgutils.alloca_once_value(builder, record)


class KernelBuilder(ir.IRBuilder):
    """Resolves the members of aggregates while it emits code, so that LLVM rarely has to split an aggregate."""

    def load_record(self, address: Any) -> Any:
        """Load immutable memory that is valid throughout the function."""
        with self.goto_entry_block():
            value = self.load(address)
        value.record_address, value.members = address, {}
        return value

    def extract_value(self, aggregate: Any, index: Any, name: str = "") -> Any:
        if not isinstance(index, int):
            return super().extract_value(aggregate, index, name)
        while isinstance(aggregate, ir.InsertValue) and len(aggregate.indices) == 1:
            if aggregate.indices[0] == index:
                return aggregate.value
            aggregate = aggregate.aggregate
        if not hasattr(aggregate, "record_address"):
            return super().extract_value(aggregate, index, name)
        if index not in aggregate.members:
            with self.goto_entry_block():
                address = cgutils.gep_inbounds(self, aggregate.record_address, 0, index)
            aggregate.members[index] = self.load_record(address)
        return aggregate.members[index]


@unbox(RecordReference)
def _unbox_reference(reference: RecordReference, value: Any, unboxer: Any) -> NativeValue:
    context, builder, api = unboxer.context, unboxer.builder, unboxer.pyapi
    with builder.goto_entry_block():
        record = builder.alloca(context.get_value_type(reference.dtype))
    if context.enable_nrt:  # The kernel may return a view, which must own a reference.
        native = unboxer.unbox(reference.dtype, value)
        builder.store(native.value, record)
        return NativeValue(record, native.is_error, lambda: context.nrt.decref(builder, reference.dtype, native.value))

    def unbox_member(member_type: Any, member: Any, address: Any) -> None:
        """The dispatcher has checked the types, so only the conversion of a scalar can fail."""
        if isinstance(member_type, types.BaseTuple):
            for index, item_type in enumerate(member_type):
                item_address = cgutils.gep_inbounds(builder, address, 0, index)
                unbox_member(item_type, api.tuple_getitem(member, index), item_address)
        elif isinstance(member_type, types.Array):
            api.numba_array_adaptor(member, builder.bitcast(address, api.voidptr))
        else:
            builder.store(unboxer.unbox(member_type, member).value, address)

    unbox_member(reference.dtype, value, record)
    return NativeValue(record, api.c_api_error())
