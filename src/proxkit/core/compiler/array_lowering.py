"""Short LLVM code for the common operations on C-contiguous arrays.

Numba copies the description of an array to the stack for each operation, and branches to clamp a slice. A method that
returns None leaves its case to Numba.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.lowering import Lower
from numba.np import arrayobj

from proxkit.core.compiler.inference import list_members

_MEMINFO, _PARENT, _SIZE, _ITEMSIZE, _DATA, _SHAPE, _STRIDES = range(7)  # The members of Numba's array structure.


class ArrayLower(Lower):
    def pack_members(self, value_type: Any, *members: Any) -> Any:
        aggregate = self.context.get_constant_null(value_type)
        for index, member in enumerate(members):
            aggregate = self.builder.insert_value(aggregate, member, index)
        return aggregate

    def get_length(self, array: Any, axis: int) -> Any:
        return self.builder.extract_value(self.builder.extract_value(array, _SHAPE), axis)

    def allocate_array(self, function: Any, signature: Any, shape: Any) -> Any:
        """Call ``np.empty`` or ``np.zeros``."""
        context, builder = self.context, self.builder
        lengths = arrayobj._parse_shape(context, builder, signature.args[0], shape)
        array = arrayobj._empty_nd_impl(context, builder, signature.return_type, lengths)
        if function is np.zeros:
            cgutils.memset(builder, array.data, builder.mul(array.itemsize, array.nitems), 0)
        return array._getvalue()

    def flatten_array(self, result_type: Any, call: Any) -> Any:
        """Translate ``array.reshape(-1)``."""
        method_type, arguments = self.typeof(call.func.name), [self.typeof(argument.name) for argument in call.args]
        is_reshape = isinstance(method_type, types.BoundFunction) and method_type.typing_key == "array.reshape"
        if not (is_reshape and method_type.this.layout == "C" and arguments == [types.literal(-1)]):
            return None
        array = self.loadvar(call.func.name)
        data, size, itemsize = (self.builder.extract_value(array, member) for member in (_DATA, _SIZE, _ITEMSIZE))
        view_type = self.fndesc.calltypes[call].return_type
        view = self._make_view(view_type, array, data, [size], [itemsize])
        return self.context.cast(self.builder, view, view_type, result_type)

    def lower_getitem(self, result_type: Any, expression: Any, array: Any, index: Any, signature: Any) -> Any:
        item_type, builder = signature.return_type, self.builder
        if not self.is_simple_index(array, index) or getattr(item_type, "layout", "C") != "C":
            return super().lower_getitem(result_type, expression, array, index, signature)
        address, shape = self._locate_item(array, index)
        if shape:
            value, ndim = self.loadvar(array.name), self.typeof(array.name).ndim
            strides = cgutils.unpack_tuple(builder, builder.extract_value(value, _STRIDES), ndim)
            item = self._make_view(item_type, value, address, shape, strides[-len(shape) :])
        else:
            item = builder.load(address)
        return self.context.cast(builder, item, item_type, result_type)

    def lower_setitem(self, array: Any, index: Any, value: Any, signature: Any) -> Any:
        array_type, index_types = self.typeof(array.name), list_members(self.typeof(index.name))
        is_scalar = self.is_simple_index(array, index) and len(index_types) == array_type.ndim
        if not (is_scalar and isinstance(index_types[-1], types.Integer)):
            return super().lower_setitem(array, index, value, signature)
        item = self._cast_var(value, signature.args[2])
        item = self.context.cast(self.builder, item, signature.args[2], array_type.dtype)
        return self.builder.store(item, self._locate_item(array, index)[0])

    def is_simple_index(self, array: Any, index: Any) -> bool:
        """Whether ``array`` holds contiguous numbers, and ``index`` is integers and at most a final unit slice."""
        array_type, index_types = self.typeof(array.name), list_members(self.typeof(index.name))
        return (
            isinstance(array_type, types.Array)
            and isinstance(array_type.dtype, types.Number)
            and array_type.layout == "C"
            and array_type.aligned
            and 0 < len(index_types) <= array_type.ndim
            and all(isinstance(member, types.Integer) for member in index_types[:-1])
            and (isinstance(index_types[-1], types.Integer) or types.unliteral(index_types[-1]) == types.slice2_type)
            and not self.context.enable_boundscheck
        )

    def _locate_item(self, array: Any, index: Any) -> tuple[Any, list[Any]]:
        """Return the address and the shape of ``array[index]``."""
        builder, index_type, value = self.builder, self.typeof(index.name), self.loadvar(index.name)
        index_types, offset, shape, structure = list_members(index_type), None, [], self.loadvar(array.name)
        is_tuple = isinstance(index_type, types.BaseTuple)
        indices = cgutils.unpack_tuple(builder, value, len(index_types)) if is_tuple else [value]
        for axis in range(self.typeof(array.name).ndim):
            length = self.get_length(structure, axis)
            offset = offset and builder.mul(offset, length)
            if axis >= len(indices):
                shape.append(length)
                continue
            if isinstance(index_types[axis], types.Integer):
                position = self.context.cast(builder, indices[axis], index_types[axis], types.intp)
                position = self._wrap_index(position, length) if index_types[axis].signed else position
            else:
                start, stop = (self._wrap_index(builder.extract_value(indices[axis], k), length) for k in (0, 1))
                position = self._clamp_index(start, length.type(0), length)
                shape.append(builder.sub(self._clamp_index(stop, position, length), position))
            offset = builder.add(offset, position) if offset else position
        return builder.gep(builder.extract_value(structure, _DATA), [offset]), shape

    def _wrap_index(self, index: Any, length: Any) -> Any:
        if isinstance(index, ir.Constant) and isinstance(index.constant, int) and index.constant >= 0:
            return index
        is_negative = self.builder.icmp_signed("<", index, index.type(0))
        return self.builder.select(is_negative, self.builder.add(index, length), index)

    def _clamp_index(self, index: Any, lower: Any, upper: Any) -> Any:
        index = self.builder.select(self.builder.icmp_signed("<", index, lower), lower, index)
        return self.builder.select(self.builder.icmp_signed(">", index, upper), upper, index)

    def _make_view(self, view_type: Any, array: Any, data: Any, shape: list[Any], strides: list[Any]) -> Any:
        builder, size = self.builder, functools.reduce(self.builder.mul, shape)
        meminfo, parent, itemsize = (builder.extract_value(array, member) for member in (_MEMINFO, _PARENT, _ITEMSIZE))
        packed_shape, packed_strides = cgutils.pack_array(builder, shape), cgutils.pack_array(builder, strides)
        view = self.pack_members(view_type, meminfo, parent, size, itemsize, data, packed_shape, packed_strides)
        self.incref(view_type, view)
        return view
