"""Analyses of the variables of a function in typed Numba IR."""

from collections import defaultdict
from typing import Any

from numba.core import ir, types

from proxkit.core.compiler.inference import list_members

_MEMBER_ACCESSES = frozenset({"static_getitem", "getitem", "exhaust_iter", "getiter", "iternext", "pair_first"})


def find_register_variables(function_ir: Any, dominators: Any) -> set[str]:
    """The variables that need no memory, because their only assignment precedes and dominates all their uses."""
    definitions, uses = defaultdict(list), defaultdict(set)
    for label, block in function_ir.blocks.items():
        for index, statement in enumerate(block.body):
            target = statement.target if isinstance(statement, ir.Assign) else None
            if target is not None:
                definitions[target.name].append((label, index))
            if not isinstance(statement, ir.Del):
                for variable in statement.list_vars():
                    if variable is not target:
                        uses[variable.name].add((label, index))
    return {
        name
        for name, (first, *others) in definitions.items()
        if not others and all(first < use and first[0] in dominators[use[0]] for use in uses[name])
    }


def find_owning_variables(function_ir: Any, typemap: Any, counted_names: set[str]) -> set[str]:
    """Of ``counted_names``, those that may refer to memory that the caller does not keep alive."""
    assignments = [
        (statement.target.name, _list_sources(statement.value, typemap))
        for block in function_ir.blocks.values()
        for statement in block.find_insts(ir.Assign)
        if statement.target.name in counted_names
    ]
    owners = {name for name, sources in assignments if sources is None}
    while new := {name for name, sources in assignments if name not in owners and not owners.isdisjoint(sources or ())}:
        owners |= new
    return owners


def _list_sources(value: Any, typemap: Any) -> list[str] | None:
    """The variables of which ``value`` is a part or a view; None if it may be a new allocation."""
    if isinstance(value, ir.Arg):
        return []
    if isinstance(value, ir.Var):
        return [value.name]
    if not isinstance(value, ir.Expr):
        return None
    operands = [variable.name for variable in value.list_vars()]
    if value.op == "build_tuple" or (
        value.op == "call" and isinstance(typemap[value.func.name], types.NamedTupleClass)
    ):
        return operands
    if value.op != "getattr" and value.op not in _MEMBER_ACCESSES:
        return None
    container = typemap[value.value.name]
    if isinstance(container, types.Array) and value.op != "getattr":
        indices = [member for name in operands if name != value.value.name for member in list_members(typemap[name])]
        is_index_missing = value.op.endswith("getitem") and not indices
        is_view = not is_index_missing and all(isinstance(index, types.Integer | types.SliceType) for index in indices)
        return operands if is_view else None
    return operands if isinstance(container, types.BaseTuple | types.Pair | types.ArrayIterator) else None
