"""Selection of a KKT solver by a cost model. It counts operations, not time, so that the choice is reproducible."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from proxkit.linalg.kkt.augmented import AugmentedGraph, AugmentedSolver
from proxkit.linalg.kkt.banded import BandedFactor, find_band_order
from proxkit.linalg.kkt.base import KKTSolver, KKTStructure
from proxkit.linalg.kkt.dense import DenseSolver, classify_dense_rows
from proxkit.linalg.kkt.low_rank import LowRankSolver
from proxkit.linalg.kkt.ordering import Fill
from proxkit.linalg.kkt.rows import RowStack
from proxkit.linalg.kkt.sparse import Condensation, SparseFactor

# Seconds per operation on one core of an AVX2 processor.
_SYRK_FLOP = 3e-11
_CHOLESKY_FLOP = 4e-11
_SUPERNODAL_FLOP = 1.1e-10
_DENSE_ENTRY = 3e-10  # In a matrix-vector product.
_SPARSE_ENTRY = 1e-9  # In a scatter or a gather.
_VECTOR_ENTRY = 5e-9  # In all the passes of one call over the rows and columns.
_CALL = 1e-5
_ANALYSIS_ENTRY = 3e-7  # In the construction and the ordering of the graph.

_FACTORIZATION_COUNT = 20  # The typical workload, for which the plans are compared.
_SOLVES_PER_FACTORIZATION = 4
_MAX_FILL_UNDERESTIMATE = 4


class KKTPlan(NamedTuple):
    """A solver that is not built yet, with estimates of its cost."""

    name: str
    factorization_seconds: float
    solve_seconds: float
    memory_bytes: float
    build: Callable[[], KKTSolver]


def plan_kkt_solver(structure: KKTStructure) -> KKTPlan:
    """Return the plan with the lowest estimated time. Planning allocates no factor and runs no factorization.

    The fill of a very large graph is estimated without an ordering. If the estimate proves far too low, ``build``
    raises `MemoryError` instead of allocating the factor.
    """
    stack = RowStack(structure)
    plans = [plan_dense_solver(stack), plan_low_rank_solver(stack)]
    best = min(filter(None, plans), key=_estimate_total_seconds)
    if _estimate_total_seconds(best) <= _bound_sparse_seconds(stack):
        return best
    graph = AugmentedGraph(stack)
    return plan_banded_solver(graph) or min(best, plan_sparse_solver(graph), key=_estimate_total_seconds)


def plan_dense_solver(stack: RowStack) -> KKTPlan:
    """Plan the primal normal equations."""
    n, (row_mask, coupling_mask) = stack.column_count, classify_dense_rows(stack)
    row_count, coupling_count = int(row_mask.sum()), int(coupling_mask.sum())
    coupling_counts = stack.coupling_entry_counts
    sparse_counts = np.concatenate([stack.entry_counts[~row_mask], coupling_counts[~coupling_mask]])
    seconds = _estimate_dense_seconds(n, row_count + 2 * coupling_count) + _estimate_overhead_seconds(stack, 12)
    seconds += _SPARSE_ENTRY * (np.square(sparse_counts).sum() / 2 + coupling_counts.sum())
    solve_seconds = _DENSE_ENTRY * n * (2 * row_count + n) + 2 * _SPARSE_ENTRY * sparse_counts.sum()
    solve_seconds += _estimate_overhead_seconds(stack, 2)
    memory = (
        8.0 * n * (4 * n + 1.25 * row_count + 2 * coupling_count)
        + 16 * sparse_counts.sum()
        + _estimate_row_bytes(stack)
    )
    return KKTPlan("dense", float(seconds), float(solve_seconds), float(memory), lambda: DenseSolver(stack))


def plan_low_rank_solver(stack: RowStack) -> KKTPlan | None:
    """Plan the dual normal equations, or return None if ``P`` is not diagonal."""
    if stack.P_off_diagonal_count:
        return None
    n, k = stack.column_count, stack.coupling_count
    rank = int(np.count_nonzero(stack.entry_counts > 1)) + k
    seconds = _estimate_dense_seconds(rank, n) + (4 * _SYRK_FLOP * rank + 10 * _DENSE_ENTRY) * k * n
    seconds += _estimate_overhead_seconds(stack, 12)
    solve_seconds = _DENSE_ENTRY * rank * (2 * n + rank) + _estimate_overhead_seconds(stack, 3)
    memory = 8.0 * (rank * (4 * rank + 3 * n) + 4 * k * n) + _estimate_row_bytes(stack)
    return KKTPlan("low-rank", seconds, solve_seconds, memory, lambda: LowRankSolver(stack))


def plan_banded_solver(graph: AugmentedGraph) -> KKTPlan | None:
    """Plan the banded LU factorization, or return None if the band is too wide."""
    if (band := find_band_order(graph)) is None:
        return None
    (order, bandwidth), overhead = band, _estimate_overhead_seconds(graph.stack, 2)
    entry_count = graph.node_count * (3 * bandwidth + 1)
    seconds, solve_seconds = _SPARSE_ENTRY * entry_count * (3 + bandwidth / 3), 1.5 * _SPARSE_ENTRY * entry_count
    memory = 8.0 * entry_count + _estimate_graph_bytes(graph)

    def build_solver() -> KKTSolver:
        return AugmentedSolver(graph, BandedFactor(graph, order, bandwidth))

    return KKTPlan("banded", seconds + overhead, solve_seconds + overhead, memory, build_solver)


def plan_sparse_solver(graph: AugmentedGraph) -> KKTPlan:
    """Plan the sparse LDL' factorization."""
    condensation = Condensation(graph)
    analysis = condensation.analyze_fill()
    estimate = analysis.estimate_large_fill()
    order, fill = analysis.compute_order() if estimate is None else (None, estimate)

    def build_solver() -> KKTSolver:
        final_order, final_fill = analysis.compute_order() if order is None else (order, fill)
        _check_fill(final_fill, fill)
        return AugmentedSolver(graph, SparseFactor(graph, condensation, final_order))

    overhead = _estimate_overhead_seconds(graph.stack, 3) + 2 * _VECTOR_ENTRY * len(condensation.remaining_nodes)
    assembly_count = len(graph.heads) + len(condensation.heads)
    seconds = _SUPERNODAL_FLOP * fill.flop_count + _SPARSE_ENTRY * (12 * fill.entry_count + 3 * assembly_count)
    solve_seconds = 2 * _SPARSE_ENTRY * (fill.entry_count + len(condensation.condensed_edges))
    memory = 14.0 * fill.entry_count + 64 * assembly_count + _estimate_graph_bytes(graph)
    return KKTPlan("sparse", seconds + overhead, solve_seconds + overhead, memory, build_solver)


def _check_fill(fill: Fill, estimate: Fill) -> None:
    if fill.entry_count > _MAX_FILL_UNDERESTIMATE * estimate.entry_count:
        raise MemoryError(
            f"the sparse factor has {fill.entry_count:.3g} entries, but the plan estimated {estimate.entry_count:.3g}"
        )


def _estimate_total_seconds(plan: KKTPlan) -> float:
    return _FACTORIZATION_COUNT * (plan.factorization_seconds + _SOLVES_PER_FACTORIZATION * plan.solve_seconds)


def _bound_sparse_seconds(stack: RowStack) -> float:
    """An approximate lower bound on the total time of the solvers that need the graph, from counts alone."""
    counts, n = stack.entry_counts[stack.entry_counts > 1], stack.column_count
    edge_count = int(counts.sum()) + stack.P_off_diagonal_count // 2
    edge_count += int(np.minimum(np.diff(stack.V.indptr), n).sum())
    # A graph with e edges on v nodes has column counts whose squares sum to at least e^2 / v.
    flop_count = edge_count**2 / max(n + len(counts) + stack.coupling_count, 1)
    seconds = _SUPERNODAL_FLOP * flop_count + _SPARSE_ENTRY * (10 + 2 * _SOLVES_PER_FACTORIZATION) * edge_count
    seconds += (1 + _SOLVES_PER_FACTORIZATION) * _estimate_overhead_seconds(stack, 2)
    return _FACTORIZATION_COUNT * seconds + _ANALYSIS_ENTRY * edge_count + 150 * _CALL


def _estimate_dense_seconds(size: int, row_count: int) -> float:
    """The time to form and factorize the Gram matrix of ``row_count`` rows of length ``size``."""
    flop_seconds = size**2 * (_SYRK_FLOP * row_count + _CHOLESKY_FLOP * size / 3)
    return flop_seconds + _DENSE_ENTRY * size * (6 * row_count + 15 * size)


def _estimate_overhead_seconds(stack: RowStack, call_count: int) -> float:
    return _CALL * call_count + _VECTOR_ENTRY * (stack.column_count + len(stack.entry_counts) + stack.coupling_count)


def _estimate_row_bytes(stack: RowStack) -> float:
    return 128.0 * (stack.column_count + len(stack.entry_counts) + len(stack.V.indices))


def _estimate_graph_bytes(graph: AugmentedGraph) -> float:
    return 48.0 * len(graph.heads) + _estimate_row_bytes(graph.stack)
