"""Every KKT solver against a 57-digit reference, and the selection of a solver."""

import numpy as np
import pytest
import scipy.sparse as sp

from proxkit.linalg.kkt import ordering
from proxkit.linalg.kkt.base import KKTScaling
from proxkit.linalg.kkt.selection import plan_kkt_solver
from tests.linalg.kkt_cases import (
    PLANNERS,
    ReferenceSystem,
    draw_scaling,
    draw_structure,
    make_difference_matrix,
    make_structure,
    solve_with_refinement,
)


def compute_error(solver, structure, scaling, rng, step_count):
    """The larger of the relative errors of ``dx`` and ``dy`` after ``step_count`` refinement steps."""
    reference = ReferenceSystem(structure, scaling)
    r, s = rng.standard_normal(structure.column_count), rng.standard_normal(len(scaling.row_weights))
    solver.update_scaling(scaling)
    pairs = zip(solve_with_refinement(solver, reference, r, s, step_count), reference.solve_system(r, s), strict=True)
    return max(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1) for actual, expected in pairs)


@pytest.mark.parametrize("name", PLANNERS)
@pytest.mark.parametrize(("exponent", "step_count"), [(2, 0), (6, 2)])
def test_solver_matches_the_reference_on_random_structures(name, exponent, step_count):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        structure = draw_structure(rng, name)
        solver = PLANNERS[name](structure).build()
        solver.update_scaling(draw_scaling(rng, structure, 1))  # No state may remain from an earlier factorization.

        assert compute_error(solver, structure, draw_scaling(rng, structure, exponent), rng, step_count) < 1e-9


# The solvers that do not pivot can stall where both the rows and the columns are degenerate beyond float64.
@pytest.mark.parametrize(("name", "max_failures"), [("dense", 0), ("banded", 0), ("low-rank", 1), ("sparse", 3)])
def test_refinement_converges_with_weights_over_24_orders_of_magnitude(name, max_failures):
    errors = []
    for rng in map(np.random.default_rng, range(50)):
        structure = draw_structure(rng, name)
        solver = PLANNERS[name](structure).build()
        errors.append(compute_error(solver, structure, draw_scaling(rng, structure, 12), rng, 3))

    assert np.count_nonzero(~(np.array(errors) < 1e-8)) <= max_failures


def make_scaling(diagonal, row_weights, coupling_values=(), coupling_weights=()):
    return KKTScaling(*(np.array(part, float) for part in (diagonal, row_weights, coupling_values, coupling_weights)))


def make_incidence_matrix(tails, heads, node_count):
    rows = np.tile(np.arange(len(tails)), 2)
    return sp.csr_array((np.repeat([1.0, -1.0], len(tails)), (rows, np.r_[tails, heads])), (len(tails), node_count))


def make_grid_matrix(size):
    differences, identity = make_difference_matrix(size, 1), sp.eye_array(size)
    return sp.vstack([sp.kron(differences, identity), sp.kron(identity, differences)], "csr")


def test_dense_solver_keeps_small_curvature_beside_an_equation():
    rng = np.random.default_rng(0)
    structure = make_structure(rng.standard_normal((30, 10)), sp.csr_array(np.ones((1, 10))))
    scaling = make_scaling(np.full(10, 1e-10), [*[1e-6] * 30, 1e14])

    assert compute_error(PLANNERS["dense"](structure).build(), structure, scaling, rng, 0) < 1e-8


def test_low_rank_solver_is_accurate_with_tiny_diagonal_entries():
    rng = np.random.default_rng(0)
    structure = make_structure(rng.standard_normal((8, 30)))
    scaling = make_scaling([*[1e-16] * 3, *[1e4] * 27], np.full(8, 1e2))

    assert compute_error(PLANNERS["low-rank"](structure).build(), structure, scaling, rng, 0) < 1e-8


@pytest.mark.parametrize("name", ["low-rank", "sparse"])
@pytest.mark.parametrize("groups", [[range(12)], [range(8), range(4, 12)]])
def test_negative_couplings_of_rows_with_huge_weights(name, groups):
    rng = np.random.default_rng(0)
    structure = make_structure(rng.standard_normal((12, 30)), groups=groups)
    weight = 1e12 if len(groups) == 1 else 1e2  # The sparse solver has no multiplier form for shared rows.
    values = np.ones(structure.coupling_pattern.nnz)
    scaling = make_scaling(np.full(30, 1 / weight), np.full(12, weight), values, [-0.075 * weight] * len(groups))

    assert compute_error(PLANNERS[name](structure).build(), structure, scaling, rng, 0) < 1e-9


def test_second_differences_with_huge_weights_give_the_least_squares_line():
    n = 50_000  # Both forms of the normal equations have a condition number above 1e17.
    t = np.linspace(-1, 1, n)
    plan = plan_kkt_solver(make_structure(make_difference_matrix(n, 2)))
    solver = plan.build()
    solver.update_scaling(make_scaling(np.ones(n), np.full(n - 2, 1e28)))

    dx, _ = solver.solve_system(np.exp(t), np.zeros(n - 2))

    assert plan.name == "banded"
    np.testing.assert_allclose(dx, np.polyval(np.polyfit(t, np.exp(t), 1), t), atol=1e-6)


@pytest.mark.parametrize("name", ["dense", "low-rank", "sparse"])
def test_redundant_equations_do_not_break_the_factorization(name):
    rng, A = np.random.default_rng(0), make_grid_matrix(6).T.tocsr()  # The flow balances sum to zero.
    solver, r, s = PLANNERS[name](make_structure(A)).build(), rng.standard_normal(60), A @ rng.standard_normal(60)
    solver.update_scaling(make_scaling(np.ones(60), np.full(36, 1e20)))

    dx, _ = solver.solve_system(r, s)

    np.testing.assert_allclose(dx, r - np.linalg.lstsq(A.toarray(), A @ r - s)[0], atol=1e-9)


def make_random_graph(node_count):
    return make_incidence_matrix(*np.random.default_rng(0).integers(node_count, size=(2, 3 * node_count)), node_count)


def draw_matrix(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def make_total_variation_structure(size):
    edge_count = size * (size - 1)
    return make_structure(make_grid_matrix(size), groups=np.arange(2 * edge_count).reshape(2, -1).T)


SELECTION_CASES = {
    "tall": ("dense", lambda: make_structure(draw_matrix(5000, 70), groups=[range(5000)])),
    "no rows": ("dense", lambda: make_structure(P=draw_matrix(60, 300).T @ draw_matrix(60, 300))),
    "wide": ("low-rank", lambda: make_structure(draw_matrix(50, 3000), sp.eye_array(3000), groups=[range(50, 3050)])),
    "chain": ("banded", lambda: make_structure(make_difference_matrix(2000, 3), sp.eye_array(2000))),
    "permuted chain": (
        "banded",
        lambda: make_structure(make_difference_matrix(2000, 2)[:, np.random.default_rng(0).permutation(2000)]),
    ),
    "chain and dense rows": ("sparse", lambda: make_structure(make_difference_matrix(3000, 1), draw_matrix(5, 3000))),
    "chain and dense column": (
        "sparse",
        lambda: make_structure(sp.hstack([make_difference_matrix(3000, 1), np.ones((2999, 1))])),
    ),
    "large coupling": ("sparse", lambda: make_structure(make_grid_matrix(40), groups=[range(2000)])),
    "flow": ("sparse", lambda: make_structure(make_grid_matrix(40).T, sp.eye_array(3120))),
    "total variation": ("sparse", lambda: make_total_variation_structure(40)),
    "random graph": ("sparse", lambda: make_structure(make_random_graph(1500))),
}


@pytest.mark.parametrize("case", SELECTION_CASES)
def test_selected_solver_has_a_small_residual(case):
    expected_name, build_structure = SELECTION_CASES[case]
    rng, structure = np.random.default_rng(0), build_structure()
    (diagonal, weights, values, coupling_weights), V = draw_scaling(rng, structure, 1), structure.coupling_pattern
    A = sp.vstack([sp.csr_array((0, len(diagonal))), *map(sp.csr_array, structure.blocks)], "csr")
    C = sp.csr_array((values, V.indices, V.indptr), V.shape) @ A
    r, s = rng.standard_normal(len(diagonal)), rng.standard_normal(len(weights))

    plan = plan_kkt_solver(structure)
    solver = plan.build()
    solver.update_scaling(KKTScaling(diagonal, weights, values, coupling_weights))
    dx, dy = solver.solve_system(r, s)

    assert plan.name == expected_name
    assert plan.memory_bytes < 2e7
    hessian_product = (
        diagonal * dx + (coupling_weights * (C @ dx)) @ C + (0 if structure.P is None else structure.P @ dx)
    )
    np.testing.assert_allclose(hessian_product + dy @ A, r, atol=1e-8)
    np.testing.assert_allclose(A @ dx - dy / weights, s, atol=1e-8)


def test_catastrophic_fill_is_reported_without_an_ordering(monkeypatch):
    monkeypatch.delattr(ordering.FillAnalysis, "compute_order")

    plan = plan_kkt_solver(make_structure(make_random_graph(60_000)))

    assert plan.factorization_seconds > 100
    assert plan.memory_bytes > 1e9


def test_build_rejects_a_factor_that_is_far_larger_than_estimated(monkeypatch):
    monkeypatch.setattr(ordering.FillAnalysis, "estimate_large_fill", lambda _: ordering.Fill(100.0, 100.0))
    plan = PLANNERS["sparse"](make_structure(make_grid_matrix(20)))

    with pytest.raises(MemoryError, match="the plan estimated 100"):
        plan.build()


def test_linear_time_estimate_is_close_to_the_fill_of_a_grid(monkeypatch):
    structure = make_structure(make_grid_matrix(210))
    exact = PLANNERS["sparse"](structure)
    monkeypatch.setattr(ordering, "_MAX_EDGE_COUNT", 0)

    estimated = PLANNERS["sparse"](structure)

    assert estimated.factorization_seconds != exact.factorization_seconds
    assert 0.5 < estimated.factorization_seconds / exact.factorization_seconds < 2
    assert 0.5 < estimated.memory_bytes / exact.memory_bytes < 2


@pytest.mark.parametrize("name", PLANNERS)
def test_nan_weight_raises_and_the_solver_recovers(name):
    rng, structure = np.random.default_rng(0), make_structure(make_difference_matrix(8, 2))
    solver = PLANNERS[name](structure).build()

    with pytest.raises(np.linalg.LinAlgError):
        solver.update_scaling(make_scaling(np.ones(8), [1, 1, np.nan, 1, 1, 1]))

    assert compute_error(solver, structure, draw_scaling(rng, structure, 1), rng, 0) < 1e-12


@pytest.mark.parametrize("name", PLANNERS)
def test_duplicate_entries_are_summed_and_inputs_are_not_modified(name):
    rng = np.random.default_rng(0)
    A = sp.csr_array(([1.0, 2.0, 3.0, 4.0, 5.0, 6.0], [2, 0, 2, 1, 1, 0], [0, 3, 5, 6]), (3, 3))
    structure = make_structure(A, groups=[[0, 1]])
    solver, scaling = PLANNERS[name](structure).build(), draw_scaling(rng, structure, 1)
    r, s = rng.standard_normal((2, 3))
    inputs = [A.data, A.indices, *scaling, r, s]
    copies = [array.copy() for array in inputs]

    solver.update_scaling(scaling)
    dx, _ = solver.solve_system(r, s)
    solver.solve_system(s, r)

    np.testing.assert_equal(inputs, copies)
    np.testing.assert_allclose(dx, ReferenceSystem(structure, scaling).solve_system(r, s)[0], rtol=1e-10)
