"""The contract of every function, checked against CVXPY for each case."""

import functools
import inspect
import pickle

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import proxkit as pk
from proxkit.catalog.sum_rules import SUM_RULES
from tests.functions.cases import CASES, CATALOG, EXACT_SUMS, ITERATED_SUMS
from tests.reference import solve_with_cvxpy

each_case = pytest.mark.parametrize("name", CASES)
NO_CONJUGATE = {
    *ITERATED_SUMS, "logistic", "groups-overlap", "max-affine", "max", "tv-isotropic", "tv-anisotropic",
    "blocks-indexed", "own-smooth", "own-prox", "fused-box", "monotone-box", "cone-ball", "turnover", "simplex-l1",
    "group-halfspace", "hinge-box", "multinomial",
}  # fmt: skip


def sample_normal(name, seed, scale=1.0):
    return scale * np.random.default_rng(seed).standard_normal(CASES[name].shape)


@functools.cache
def solve_reference_prox(name, seed, scale, step):
    """A point, with its prox and its envelope according to CVXPY."""
    _, formula, constraints, shape = CASES[name]
    v, u = sample_normal(name, seed, scale), cp.Variable(shape)
    optimal_value = solve_with_cvxpy(formula(u) + cp.sum_squares(u - v) / (2 * step), constraints(u))
    return v, u.value, optimal_value


@functools.cache
def sample_subdifferential_graph(name):
    """Pairs of a point and a subgradient there. The points are proxes, so they include breakpoints."""
    pairs = []
    for seed, scale in enumerate([0, 0.3, 1, 3]):
        v = sample_normal(name, seed, scale)
        p = CASES[name].f.prox(v, 0.7, tol=1e-15)
        pairs.append((np.where(np.abs(p) < 1e-12, 0, p), (v - p) / 0.7))
    return tuple(pairs)


def test_every_exported_function_has_a_case():
    def collect_types(f):
        return {type(f), *(collect_types(f.inner) if type(f).__name__ in ("Scaled", "Shifted") else ())}

    exported = {
        value for name in pk.__all__ if inspect.isclass(value := getattr(pk, name)) and issubclass(value, pk.Function)
    }
    assert exported - set().union(*(collect_types(case.f) for case in CATALOG.values())) == {
        pk.Function,
        pk.Norm,
        pk.SeparableFunction,
        pk.SmoothLoss,
        *(pk.L0, pk.MCP, pk.SCAD, pk.Cardinality, pk.Rank, pk.Prox, pk.Indicator),  # See test_nonconvex.py.
        pk.Tweedie,  # It needs targets: see test_tweedie_offsets_trials.py.
    }


def test_every_sum_rule_has_a_case_and_matches_no_other_sum(monkeypatch):
    used = set()
    recording_rules = [
        rule._replace(merge_pair=lambda f, g, rule=rule: used.add(rule) or rule.merge_pair(f, g)) for rule in SUM_RULES
    ]
    monkeypatch.setattr("proxkit.catalog.sum_rules.SUM_RULES", recording_rules)
    for name, (f, _, _, shape) in (EXACT_SUMS | ITERATED_SUMS).items():
        assert sum(f.terms).validate_input("x", np.zeros(shape))[0].traits.has_prox == (name in EXACT_SUMS), name
    assert used == set(SUM_RULES)


@each_case
@pytest.mark.parametrize(("scale", "step"), [(0, 1), (0.3, 0.1), (0.3, 10), (3, 0.1), (3, 2)])
def test_prox_and_value_match_the_definition(name, scale, step):
    f, (v, expected, optimal_value) = CASES[name].f, solve_reference_prox(name, 1, scale, step)
    p = f.prox(v, step)
    assert f(p) + np.sum((p - v) ** 2) / (2 * step) == pytest.approx(optimal_value, abs=1e-6, rel=1e-7)
    assert_allclose(p, expected, atol=1e-3)  # An error of e in value allows sqrt(2 step e) in p.


@each_case
def test_value_is_infinite_exactly_outside_the_domain(name):
    f, formula, constraints, shape = CASES[name]
    u = cp.Variable(shape)
    for seed in range(3):
        u.value = sample_normal(name, seed, 2)
        with np.errstate(all="ignore"):
            expected = (
                formula(u).value
                if all(np.max(constraint.violation()) < 1e-7 for constraint in constraints(u))
                else np.inf
            )
        assert f(u.value) == pytest.approx(expected if np.isfinite(expected) else np.inf)


@each_case
def test_subgradient_inequality(name):
    f, points = CASES[name].f, [p for p, _ in sample_subdifferential_graph(name)]
    for x in points:
        g = f.subgradient(x)
        assert f.subdifferential(x).contains(g)
        for z in (x + fraction * (other - x) for other in points for fraction in (1, 0.01)):
            assert f(z) >= f(x) + np.vdot(g, z - x) - 1e-6 * np.linalg.norm(z - x) - 1e-12


@each_case
def test_subdifferential_contains_exactly_the_subgradients(name):
    f, formula, constraints, shape = CASES[name]
    for seed, (x, g) in enumerate(sample_subdifferential_graph(name)):
        subdifferential, other = f.subdifferential(x), g + sample_normal(name, 10 + seed)
        assert subdifferential.contains(g, tol=None if f.validate_input("x", x)[0].traits.has_prox else 1e-4)
        # It is a subgradient exactly if x minimizes the tilted function.
        u = cp.Variable(shape)
        problem = formula(u) + cp.sum_squares(u - x) / 2

        def compute_decrease(subgradient, problem=problem, u=u, x=x):
            return f(x) - solve_with_cvxpy(problem - cp.sum(cp.multiply(subgradient, u - x)), constraints(u))

        assert subdifferential.contains(other) == (compute_decrease(other) < 1e-7)
        nearest = subdifferential.project(other)
        assert compute_decrease(nearest) < 1e-6
        assert np.vdot(other - nearest, g - nearest) <= 1e-4 * (1 + np.linalg.norm(g))
        if hasattr(subdifferential, "lower"):
            assert_allclose(nearest, np.clip(other, subdifferential.lower, subdifferential.upper))


@each_case
def test_conjugate(name):
    f, formula, constraints, shape = CASES[name]
    if name in NO_CONJUGATE:
        with pytest.raises(ValueError, match="no practical form"):
            f.conjugate()(np.zeros(shape))
        return
    conjugate, pairs = f.conjugate(), list(sample_subdifferential_graph(name))
    for x, g in pairs:  # Fenchel-Young, with equality on the graph.
        assert f(x) + conjugate(g + 0.0) == pytest.approx(np.vdot(x, g), abs=1e-7)
        assert all(f(x) + conjugate(y) >= np.vdot(x, y) - 1e-7 for _, y in pairs)
        assert conjugate.conjugate()(x) == f(x)
    v, nearest, _ = solve_reference_prox(name, 1, 3, 2)
    assert_allclose(conjugate.prox(v / 2, 0.5), (v - nearest) / 2, atol=1e-3)
    for y in (sample_normal(name, 5, 0.1), sample_normal(name, 6, 3), conjugate.prox(sample_normal(name, 7, 3))):
        u, value = cp.Variable(shape), conjugate(y)
        small_box_value, large_box_value = (
            -solve_with_cvxpy(formula(u) - cp.sum(cp.multiply(y, u)), [*constraints(u), cp.abs(u) <= r])
            for r in (300, 600)
        )
        assert (
            value == pytest.approx(large_box_value, abs=1e-4)
            if value < np.inf
            else large_box_value > small_box_value + 0.1
        )


@each_case
def test_scaling_reaches_the_conjugates_domain(name):
    f, y = CASES[name].f.validate_input("y", sample_normal(name, 3, 5))
    if f.traits.has_gap:
        assert f.conjugate().validate_input("y", y)[0].compute_violation(f.compute_dual_scaling(y) * y) == 0
        assert all(
            f.compute_dual_scaling(g) > 1 - 1e-9 or np.abs(g).min() < 1e-12
            for _, g in sample_subdifferential_graph(name)
        )
    if f.traits.has_conjugate:
        assert f.conjugate().validate_input("y", y)[0].compute_violation(f.project_onto_dual_domain(y)) == 0


@each_case
def test_smoothing_is_smooth_and_within_its_bound(name):
    f, smooth = CASES[name].f, CASES[name].f.smoothed(0.1)
    bound = smooth.error_bound(CASES[name].shape)
    for x in [sample_normal(name, 1, 3), *(p for p, _ in sample_subdifferential_graph(name))]:
        assert f(x) == smooth(x) == np.inf or abs(f(x) - smooth(x)) <= bound + 1e-12
        direction = sample_normal(name, 9, 1e-6)
        direction = direction + direction.T if "eigen" in name else direction
        if np.isfinite(smooth(x)):
            assert np.vdot(smooth.grad(x), direction) == pytest.approx(
                (smooth(x + direction) - smooth(x - direction)) / 2, abs=1e-9
            )
    if f.validate_input("x", x)[0].traits.has_prox and name not in ("maximum", "largest-eigenvalue", "tight-frame"):
        v, _, envelope = solve_reference_prox(name, 1, 3, 0.1)
        assert smooth(v) == pytest.approx(envelope, rel=1e-6, abs=1e-6)
        assert_allclose(smooth.grad(p := smooth.prox(v, 2)), (v - p) / 2, atol=1e-5)


@each_case
@pytest.mark.parametrize(
    ("dtype", "expected_dtype"), [(np.float32, np.float32), (np.float64, np.float64), (np.uint8, np.float64)]
)
def test_dtype_is_preserved_and_input_is_unmodified(name, dtype, expected_dtype):
    f, v = CASES[name].f, np.abs(sample_normal(name, 2, 2)).astype(dtype)[::-1]
    v.flags.writeable = False
    p = f.prox(v)
    assert p.dtype == f.subgradient(p).dtype == expected_dtype and p.shape == v.shape and not np.shares_memory(p, v)
    assert_allclose(p, f.prox(v.astype(float)), atol=1e-4)


@each_case
@pytest.mark.parametrize("invalid_value", [np.nan, np.inf, -np.inf])
def test_non_finite_entry_raises(name, invalid_value):
    v = sample_normal(name, 0)
    v.flat[-1] = invalid_value
    for f in (CASES[name].f, CASES[name].f.smoothed(1)):
        with pytest.raises(ValueError, match="v contains NaN"):
            f.prox(v)


@each_case
def test_a_separable_function_takes_a_step_per_entry(name):
    f, v = CASES[name].f, sample_normal(name, 4)
    steps = np.where(sample_normal(name, 5) > 0, 0.2, 3.0)
    if f.traits.is_separable:
        assert_allclose(f.prox(v, steps), np.where(steps < 1, f.prox(v, 0.2), f.prox(v, 3)), atol=1e-12)
    else:
        with pytest.raises(ValueError, match="step"):
            f.prox(v, steps)


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("own")])
def test_pickling_and_the_numerical_check(name):
    f, v = CASES[name].f, sample_normal(name, 8)
    assert_array_equal(pickle.loads(pickle.dumps(f)).prox(v), f.prox(v))
    assert pk.check(f, f.prox(v)).problems == ()
