"""The kernel pipeline computes what the interpreter computes, and frees what it allocates."""

import gc
import importlib
import inspect
import itertools
import re
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numba
import numpy as np
import pytest
from numba.core.caching import NullCache
from numba.core.runtime import _nrt_python, rtsys
from numba.extending import is_jitted

import proxkit
from proxkit.core import kernel as kernel_module
from proxkit.core.compiler.libraries import EntryLibrary
from proxkit.core.kernel import copy_function, kernel
from proxkit.terms.groups import compute_group_norm
from tests.core.test_processes import run_forked


class Pair(NamedTuple):
    left: np.ndarray
    right: np.ndarray


class Nested(NamedTuple):
    pair: Pair
    scale: float
    missing: None
    is_active: bool


def compile_internal(function, **callees):
    """Compile ``function`` as if the package defined it."""
    copy = copy_function(function, **callees)
    copy.__module__ = "proxkit.core.kernel"
    return kernel(copy)


def read_items_and_slices(matrix, i, start, stop, out):
    row, rows = matrix[i], matrix[start:stop]
    out[0], out[1], out[2], out[-1] = matrix[i, -1], row[i], len(rows), rows.size
    for k, view in enumerate((row[start:stop], row[start:], row[:stop], matrix[i, start:stop], rows.reshape(-1))):
        out[3 + k] = len(view)
        for value in view:
            out[3 + k] = 3 * out[3 + k] + value
    matrix[i, i] = np.uint8(start % 7)


def test_negative_and_out_of_range_indices_match_numpy():
    compiled = compile_internal(read_items_and_slices)
    for i, start, stop in itertools.product(range(-3, 3), range(-6, 7), range(-6, 7)):
        actual, expected = ((np.arange(12.0).reshape(3, 4), i, start, stop, np.zeros(9)) for _ in range(2))
        compiled(*actual)
        read_items_and_slices(*expected)
        np.testing.assert_equal(actual, expected)


def hash_ranges(start, stop, step):
    total, last = 0, -99
    for i in range(start, stop, step):
        total = 3 * total + i
    for i in range(start, stop):
        for last in range(i):
            total += last
    for i in range(stop, start, -2):
        total = 2 * total + i
    for k in range(np.uint64(abs(start)), np.uint64(abs(stop))):
        total += np.intp(k)
    return total, last


def test_ranges_match_python():
    compiled = compile_internal(hash_ranges)
    for arguments in itertools.product(range(-4, 5), range(-4, 5), [-3, -1, 1, 2]):
        assert compiled(*arguments) == hash_ranges(*arguments)
    with pytest.raises(ValueError, match="must not be zero"):
        compiled(0, 1, 0)


def find_extremes(a, b, count):
    return max(a, b), min(a, b), max(a, count, b), min(count, 2), (a + 1) ** 2


def test_min_and_max_treat_nan_as_python_does():
    compiled = compile_internal(find_extremes)
    for a, b in itertools.product([np.nan, -np.inf, 0.5, 7.0], repeat=2):
        np.testing.assert_equal(compiled(a, b, 3), find_extremes(a, b, 3))


def sum_record(record):
    (left, right), scale, _, is_active = record
    total = 0.0
    for i in range(len(left)):
        total += scale * left[i] - right[i] * is_active
    return total


def swap_records(record, count):
    current, total = record, 0.0
    for k in range(count):
        previous = current
        current = Nested(Pair(previous.pair.right, previous.pair.left), previous.scale + k, None, k % 2 == 0)
        total = 2 * total + sum_record(previous) + 3 * sum_record(current) + sum_record(record)
    return total


def test_a_record_keeps_its_value_when_its_variable_is_reassigned():
    record = Nested(Pair(np.arange(5.0), np.arange(5.0) ** 2), 0.5, None, True)
    compiled = compile_internal(swap_records, sum_record=compile_internal(sum_record))
    assert [compiled(record, count) for count in range(4)] == [swap_records(record, count) for count in range(4)]


def mix_owned_and_borrowed_arrays(pair, count):
    current = pair.left[1:]
    for k in range(count):
        rows = np.zeros((2, len(current)))
        for i in range(len(current)):
            rows[k % 2, i] = current[i] + k
        current = rows[k % 2] if k != 1 else pair.right
    return Pair(current, pair.right[:2])


@pytest.mark.parametrize("count", range(4))
def test_allocations_and_arguments_are_released_exactly_once(count):
    pair, compiled = Pair(np.arange(4.0), np.arange(6.0)), compile_internal(mix_owned_and_borrowed_arrays)
    np.testing.assert_equal(compiled(pair, count), mix_owned_and_borrowed_arrays(pair, count))
    reference_counts = [sys.getrefcount(array) for array in pair]
    _nrt_python.memsys_enable_stats()
    try:
        before = rtsys.get_allocation_stats()
        compiled(pair, count)
        after = rtsys.get_allocation_stats()
    finally:
        _nrt_python.memsys_disable_stats()
    assert after.mi_alloc - before.mi_alloc == after.mi_free - before.mi_free >= count
    assert [sys.getrefcount(array) for array in pair] == reference_counts


def list_callees(dispatcher):
    function = dispatcher.py_func
    values = [function.__globals__.get(name) for name in function.__code__.co_names]
    values += [
        vars(module).get(name) for module in filter(inspect.ismodule, values) for name in function.__code__.co_names
    ]
    return filter(is_jitted, values)


def test_arrays_are_returned_only_between_kernels_that_both_count_references_or_both_do_not():
    """Otherwise the caller frees an array that it does not own, or leaks one."""
    root, checked_count = Path(proxkit.__file__).parent, 0
    for path in sorted(root.rglob("*.py")):
        if not re.search(r"^@\w*kernel$", path.read_text(), re.MULTILINE):
            continue
        module = importlib.import_module(".".join(path.relative_to(root.parent).with_suffix("").parts))
        for caller in filter(is_jitted, vars(module).values()):
            for callee in list_callees(caller):
                annotation = callee.py_func.__annotations__.get("return")
                type_names = re.findall(r"\w+", inspect.formatannotation(annotation))
                if not set(type_names) <= {"None", "bool", "int", "float", "complex", "tuple"}:
                    checked_count += 1
                    assert caller.targetoptions["_nrt"] == callee.targetoptions["_nrt"], (caller, callee)
    assert checked_count


def allocate_vector(size):
    return len(np.empty(size, np.intp))


def call_allocation(size):
    return allocate_vector(size)


def test_an_exception_propagates_and_garbage_collection_resumes():
    compiled = compile_internal(call_allocation, allocate_vector=compile_internal(allocate_vector))
    with pytest.raises(ValueError, match="negative dimensions"):
        compiled(-1)
    with pytest.raises(numba.TypingError):
        compiled("text")
    assert gc.isenabled()


def test_a_plain_numba_function_can_call_a_kernel():
    call_norm = numba.njit(lambda w: compute_group_norm(np.arange(2), np.ones(2), w))
    assert call_norm(np.array([3.0, 4.0])) == 5


def test_an_entry_point_defines_no_symbol_for_its_callees():
    """The JIT linker would bind a user's Numba code to such a symbol, although LLVM has changed its arguments."""
    callee = compile_internal(allocate_vector)
    linkages, optimize = [], EntryLibrary._optimize_final_module

    def record_linkages(library):
        for function in library._final_module.functions:
            if "allocate_vector" in function.name and not function.is_declaration:
                function.add_function_attribute("noinline")
        optimize(library)
        linkages.extend(f.linkage.name for f in library._final_module.functions if "allocate_vector" in f.name)

    with mock.patch.object(EntryLibrary, "_optimize_final_module", record_linkages):
        compiled = compile_internal(call_allocation, allocate_vector=callee)
        compiled._cache = NullCache()
        assert compiled(3) == 3
    assert linkages == ["private"]


def test_a_cached_caller_loads_its_shared_callee(tmp_path):
    """The second process runs only the caller, whose machine code refers to the callee by a symbol."""
    (tmp_path / "kernels.py").write_text(
        "from proxkit.core import kernel as module\n"
        "module._is_internal = lambda function: True\n"
        "@module.shared_kernel\ndef inner(pair):\n    return pair[0][0] + pair[1]\n"
        "@module.kernel\ndef outer(x):\n    return inner((x, 2.0))\n"
    )
    code = "import numpy as np; from kernels import outer; print(outer(np.ones(1)), len(outer.stats.cache_hits))"
    assert [run_forked(code, tmp_path), run_forked(code, tmp_path)] == ["3.0 0", "3.0 1"]
    for path in tmp_path.rglob("*inner*.nb?"):
        path.unlink()
    assert run_forked(code, tmp_path) == "3.0 1"


def test_another_numba_release_uses_its_own_pipeline(monkeypatch):
    monkeypatch.setattr(kernel_module, "HAS_FAST_PIPELINE", False)
    compiled = compile_internal(find_extremes)
    assert type(compiled) is type(numba.njit(find_extremes))
    assert compiled(1.0, 2.0, 3) == find_extremes(1.0, 2.0, 3)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_compilation_is_announced_once_and_only_on_a_terminal(monkeypatch, capsys, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(kernel_module._KernelCache, "load_overload", lambda *_: None)
    kernel_module._announce_compilation.cache_clear()
    for function in (lambda: 1, lambda: 2):
        compile_internal(function)()
    assert capsys.readouterr().err.count("compiling") == is_terminal
