"""Kernels for dual coordinate ascent on a CSR matrix."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from proxkit.core.kernel import kernel, vector_kernel
from proxkit.core.types import Floats, Indices
from proxkit.design.sparse import CompressedArrays
from proxkit.terms.penalty import clip, minimize_coordinate

# Columns of the row table, which keeps the data of each row adjacent in memory.
DUAL, TARGET, MIN_SLOPE, MAX_SLOPE, CURVATURE = range(5)


class CoefficientMap(NamedTuple):
    """The map from the linear coefficients to ``w``, which is the gradient of the conjugate penalty."""

    penalty_table: Floats  # One row (l1, l2, lower, upper) per column.
    uniform_scale: float  # 1 / l2 for a uniform ridge, under which the map is a multiplication; otherwise zero.
    intercept_scale: float  # 1 / l2 of the intercept; zero without an intercept.


@intrinsic
def _prefetch_element(_: Any, array: Any, position: Any) -> Any:
    """Prefetch ``array[position]``. The hardware cannot predict rows that are visited in random order."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, values[0]).data
        address, int32 = builder.bitcast(builder.gep(data, [values[1]]), ir.IntType(8).as_pointer()), ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [address.type, int32, int32, int32])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [address.type], function_type)
        builder.call(prefetch, [address, int32(0), int32(3), int32(1)])

    return types.void(array, position), generate


@vector_kernel
def run_dual_epoch(
    matrix: CompressedArrays, order: Indices, table: Floats, linear_coefficient: Floats, w: Floats,
    coefficient_map: CoefficientMap, shrinking_threshold: float, relaxation: float,
) -> tuple[int, int, float, float]:  # fmt: skip
    """Maximize over the dual variable of each row in ``order``, and move the rows that stay active to its front.

    The step of a dual within its bounds is multiplied by ``relaxation``, which is below 2. A row is shrunk if its dual
    is optimal at a bound and its residual exceeds ``shrinking_threshold``. ``w`` is updated only without a uniform
    ridge. Returns the number of active rows, the number of duals that reached or left a bound, the sum of the rows'
    gaps before their updates, and the largest residual that caused an update.
    """
    (values, columns, indptr), (penalty, uniform_scale, intercept_scale), last = matrix, coefficient_map, len(order) - 1
    active_count = bound_change_count = 0
    gap = max_residual = 0.0
    source, factor = (linear_coefficient, uniform_scale) if uniform_scale else (w, 1.0)
    for position in range(len(order)):
        i, next_row, later_row = order[position], order[min(position + 2, last)], order[min(position + 4, last)]
        _prefetch_element(indptr, later_row)
        _prefetch_element(table, later_row * table.shape[1])
        for entry in range(indptr[next_row], min(indptr[next_row + 1], indptr[next_row] + 128), 8):
            _prefetch_element(values, entry)
            _prefetch_element(columns, entry)
        start, stop, total = np.uint64(indptr[i]), np.uint64(indptr[i + 1]), 0.0
        for k in range(start, stop):
            total += values[k] * source[columns[k]]
        dual, low, high = table[i, DUAL], table[i, MIN_SLOPE], table[i, MAX_SLOPE]
        r = table[i, TARGET] - factor * total - intercept_scale * linear_coefficient[-1]
        is_fixed = r == 0 or dual == (high if r > 0 else low)
        if not (is_fixed and abs(r) > shrinking_threshold):
            order[active_count] = i
            active_count += 1
        if is_fixed:
            continue
        step = (relaxation if low < dual < high else 1.0) * r / table[i, CURVATURE]
        table[i, DUAL] = new_dual = clip(dual + step, low, high)
        gap += max(low * r, high * r) - dual * r
        max_residual = max(max_residual, abs(r))
        bound_change_count += not (low < dual < high and low < new_dual < high)
        change = new_dual - dual
        if intercept_scale:
            linear_coefficient[-1] += change
        for k in range(start, stop):
            linear_coefficient[columns[k]] += change * values[k]
        if not uniform_scale:
            for k in range(start, stop):
                j = columns[k]
                l1, l2, lower, upper = penalty[j, 0], penalty[j, 1], penalty[j, 2], penalty[j, 3]
                w[j] = minimize_coordinate(linear_coefficient[j], l1, l2, lower, upper)
    return active_count, bound_change_count, gap, max_residual


@kernel
def fill_coefficients(linear_coefficient: Floats, penalty: Floats, w: Floats) -> None:
    for j in range(len(w)):
        w[j] = minimize_coordinate(linear_coefficient[j], penalty[j, 0], penalty[j, 1], penalty[j, 2], penalty[j, 3])
