"""Known results, extreme parameters, scale invariance, complex data and invalid input."""

import cvxpy as cp
import numpy as np
import pylops
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import is_classifier

import proxkit as pk
from tests.functions.cases import A, B, b, c, w
from tests.reference import solve_with_cvxpy

seeds = st.integers(0, 10**6)


@pytest.mark.parametrize(
    ("f", "v", "step", "expected"),
    [
        (pk.Simplex(1e-8), np.array([0.8, 0.6, -1]) * 1e-8, 1, [0.6e-8, 0.4e-8, 0]),
        (pk.Simplex(), [1e17, 1e17, 0], 1, [0.5, 0.5, 0]),
        (pk.Simplex(0), [3, 3], 1, [0, 0]),
        (pk.CappedSimplex(2), [5, -5], 1, [1, 1]),
        (pk.L1Ball(0), [3, -1], 1, [0, 0]),
        (pk.L2Ball(1), [0.3, 0.4], 1, [0.3, 0.4]),
        (pk.L2Norm(), [0, 0], 1, [0, 0]),
        (pk.GroupL2([[0, 1]]), [3, 4, 7], 2.5, [1.5, 2, 7]),
        (pk.TotalVariation(), [0, 0, 1, 1], 0.2, [0.1, 0.1, 0.9, 0.9]),
        (pk.TotalVariation(), [0, 0, 1, 1], 1e16, [0.5] * 4),
        (0 * pk.TotalVariation(), [0, 3, 1], 1, [0, 3, 1]),
        (pk.TotalVariation(), np.array([0, 0, 255, 255], np.uint8), 51, [25.5, 25.5, 229.5, 229.5]),
        (pk.TotalVariation(weights=[1, 2]), [0, 4, 10], 1, [1, 5, 8]),
        (pk.TotalVariation(), [7], 1, [7]),
        (pk.Nuclear(), np.diag([3, 0.5]), 1, np.diag([2, 0])),
        (pk.Nuclear(), np.zeros((40, 50)), 1, np.zeros((40, 50))),
        (pk.Real(), [1 + 2j], 1, [1]),
        (pk.Simplex(1e-8) + pk.L1(), [3, -1, 2], 1e8, [1e-8, 0, 0]),
        (pk.LogBarrier().conjugate(), [1e8], 1, [-1e-8]),
        (pk.Huber(0.3).conjugate(), [1e17], 1, [0.3]),
        (pk.Halfspace(1, 9).shift(0.37), [0.1, -0.7], 1, [0.1, -0.7]),
        (pk.Hyperplane(1, 0), [0.1] * 3, 1, [0] * 3),
        (pk.LogBarrier(), [-1e9], 1, [1e-9]),
        (pk.NegativeEntropy(), [1e9 + 1 + np.log(1e9)], 1, [1e9]),
        (pk.LogPoisson(), [np.exp(40) + 40], 1, [40]),
        (pk.Softplus(), [-20 + 1e12 / (1 + np.exp(20))], 1e12, [-20]),
    ],
)
def test_known_proxes(f, v, step, expected):
    assert_allclose(f.prox(v, step), expected, rtol=1e-12, atol=0)


@pytest.mark.parametrize(
    ("f", "x", "lower", "upper"),
    [
        (pk.L1(), 0, -1, 1),
        (pk.ReLU(), 0, 0, 1),
        (pk.Hinge(), 1, -1, 0),
        (pk.Hinge().shift(0.1 + 0.2), 1.3, -1, 0),
        (pk.L1().shift(1) + 2 * pk.L1().shift(-2), -2, -3, 1),
        (pk.NonNegative() + pk.SquaredL2().shift(1), 0, -np.inf, -2),
    ],
)
def test_known_subdifferentials(f, x, lower, upper):
    subdifferential = f.subdifferential([x])
    assert (subdifferential.lower, subdifferential.upper) == (lower, upper)
    assert [upper] in subdifferential and [upper + 1e-3] not in subdifferential


def test_subdifferential_is_a_ball_at_a_zero_row_and_empty_outside_the_domain():
    subdifferential = pk.L21().subdifferential([[0, 0], [3, 4]])
    assert_allclose(subdifferential.project([[30, -40], [0, 0]]), [[0.6, -0.8], [0.6, 0.8]])
    assert not hasattr(subdifferential, "lower")
    outside = pk.Simplex().subdifferential([1, 1])
    assert outside.is_empty and not outside.contains([0, 0])


def test_subgradient_oracle_determines_the_subdifferential():
    x = np.linalg.solve(B[:6], np.r_[0, 0, 0, 1, -1, 2])
    subdifferential = pk.Nonsmooth(lambda x: np.abs(B @ x).sum(), lambda x: B.T @ np.sign(B @ x)).subdifferential(x)
    signs = np.sign(B[3:] @ x)
    assert subdifferential.contains(B.T @ np.r_[0.3, -1, 0.9, signs])
    assert not subdifferential.contains(B.T @ np.r_[0.3, -1.01, 0.9, signs])


def test_smoothed_maxima_lie_above_and_envelopes_below():
    x = np.zeros(6)
    for f, count in ((pk.MaxAffine(A), 4), (pk.Max([pk.Linear(c), pk.SquaredL2()]), 2)):
        assert f.smoothed(0.1)(x) == pytest.approx(0.1 * np.log(count)) == f.smoothed(0.1).error_bound()
    assert pk.L1(3).smoothed(0.1)(x + 9) == pytest.approx(pk.L1(3)(x + 9) - pk.L1(3).smoothed(0.1).error_bound(6))


SETS = {
    "simplex": lambda s: pk.Simplex(s),
    "capped": lambda s: pk.CappedSimplex(2.5 * s, s),
    "l1": lambda s: pk.L1Ball(s),
    "l2": lambda s: pk.L2Ball(s).shift(s * c),
    "halfspace": lambda s: pk.Halfspace(c, -s),
    "affine": lambda s: pk.Affine(A * np.logspace(-6, 6, 4)[:, None], s * b * np.logspace(-6, 6, 4)),
    "second-order": lambda s: pk.SecondOrderCone(),
    "budget": lambda s: pk.Box(0, s / 2) + pk.Hyperplane(w + 1, s),
    "rotated": lambda s: pk.Box(0, s).compose(np.linalg.qr(B[:6])[0], orthogonal=True),
    "polar": lambda s: pk.MonotoneCone().conjugate(),
    "dual ball": lambda s: pk.SortedL1(s * w[::-1]).conjugate(),
}


@pytest.mark.parametrize("name", SETS)
@given(seed=seeds, power=st.integers(-8, 8), distance=st.sampled_from([0.1, 1, 1e4]))
def test_projections_are_scale_equivariant_feasible_and_idempotent(name, seed, power, distance):
    v, scale = distance * np.random.default_rng(seed).standard_normal(6), 10.0**power
    p = SETS[name](scale).prox(scale * v)
    assert SETS[name](scale)(p) == 0
    assert_allclose(p / scale, SETS[name](1.0).prox(v), atol=1e-12 * (1 + distance))
    assert_allclose(SETS[name](scale).prox(p) / scale, p / scale, atol=1e-12 * (1 + distance))


@given(seed=seeds, spread=st.sampled_from([0, 1, 3]))
def test_exponential_cone_splits_a_point_into_orthogonal_parts(seed, spread):
    rng = np.random.default_rng(seed)
    v = rng.standard_normal(3) * 10.0 ** rng.uniform(-spread, spread, 3)
    (r, s, t), atol = (p := pk.ExponentialCone().prox(v)), 1e-9 * np.linalg.norm(v)
    assert s >= 0 and t >= 0 and r - atol <= (s * np.log((t + atol) / s) if s else 0)
    assert abs(p @ (v - p)) <= atol * np.linalg.norm(v)
    rays = np.linspace(-300, 300, 60_001)
    rays = np.c_[rays, np.ones_like(rays), np.exp(rays)]
    assert (rays @ (v - p) <= atol * np.linalg.norm(rays, axis=1)).all()


@given(seed=seeds, length=st.integers(1, 40), power=st.integers(-3, 3))
def test_total_variation_meets_its_optimality_conditions(seed, length, power):
    rng = np.random.default_rng(seed)
    v, weights = rng.integers(-3, 4, length) + 1000.0, rng.choice([0, 1, 2.5], length - 1) * 10.0**power
    p = pk.TotalVariation(weights=weights if length > 1 else 1).prox(v)
    dual = np.cumsum(p - v)
    assert abs(dual[-1]) < 1e-9 and (np.abs(dual[:-1]) <= weights + 1e-9).all()
    jumps = np.abs(np.diff(p)) > 1e-9
    assert_allclose(dual[:-1][jumps], (weights * np.sign(np.diff(p)))[jumps], atol=1e-9)


def test_total_variation_geometry():
    tv = pk.TotalVariation()
    assert_array_equal(tv.prox(c[:, None])[:, 0], tv.prox(c))
    p = tv.prox(B, 0.3, tol=1e-13)
    assert_allclose(tv.prox(B.T, 0.3, tol=1e-13).T, p, atol=1e-6)
    assert p.mean() == pytest.approx(B.mean()) and B.min() <= p.min() and p.max() <= B.max()


@pytest.mark.parametrize(
    ("f", "formula"),
    [
        (pk.L1(), lambda z: cp.sum(cp.abs(z))),
        (pk.L2Norm(), lambda z: cp.norm(z, "fro")),
        (pk.LinfNorm(), lambda z: cp.max(cp.abs(z))),
        (pk.L21(), lambda z: sum(cp.norm2(z[i]) for i in range(2))),
        (pk.GroupL2([[0, 1, 2]]), lambda z: cp.norm2(z[0])),
        (pk.SortedL1(w[::-1]), lambda z: cp.dotsort(cp.abs(z), w)),
        (pk.Huber(0.5), lambda z: cp.sum(cp.huber(cp.abs(z), 0.5)) / 2),
        (pk.Nuclear(), cp.normNuc),
        (pk.TotalVariation(axes=1), lambda z: cp.sum(cp.abs(z[:, 1:] - z[:, :-1]))),
        (
            pk.LeastSquares(A + 1j * A[::-1], 1j * b),
            lambda z: cp.sum_squares((A + 1j * A[::-1]) @ cp.vec(z, order="C") - 1j * b) / 2,
        ),
    ],
)
def test_complex_data(f, formula):
    v, z = np.random.default_rng(0).standard_normal((2, 3, 2)) @ [1, 1j], cp.Variable((2, 3), complex=True)
    optimal_value, p = solve_with_cvxpy(formula(z) + cp.sum_squares(z - v)), f.prox(v, 0.5, tol=1e-14)
    assert f(p) + np.sum(np.abs(p - v) ** 2) == pytest.approx(optimal_value, abs=1e-6)
    assert f.subdifferential(p).contains(2 * (v - p), tol=1e-5)
    assert not f.subdifferential(p).contains(3j * (v - p))
    assert f.prox(v.astype(np.complex64)).dtype == np.complex64


def test_a_unitary_operator_keeps_the_prox_exact_and_a_real_constraint_holds():
    fft, z = pylops.signalprocessing.FFT(6, norm="ortho"), cp.Variable(6)
    spectrum = np.fft.fft(c, norm="ortho")
    shrunk = spectrum * np.maximum(1 - 0.5 / np.abs(spectrum), 0)
    assert_allclose(pk.L1(0.5).compose(fft, orthogonal=True).prox(c), np.fft.ifft(shrunk, norm="ortho"), atol=1e-14)
    solve_with_cvxpy(cp.norm1(np.fft.fft(np.eye(6), norm="ortho") @ z) / 2 + cp.sum_squares(z - c) / 2, [z >= 0])
    assert_allclose((pk.L1(0.5).compose(fft, orthogonal=True) + pk.NonNegative()).prox(c), z.value, atol=1e-4)


@pytest.mark.parametrize("f", [pk.Nuclear(), pk.SpectralNorm(), pk.NuclearBall(1e-3), pk.Spectral(pk.Huber(1e-7))])
@pytest.mark.parametrize("step", [1e-9, 1e-5, 1e-3, 0.3])
@pytest.mark.parametrize("decades", [1, 12])
def test_large_spectral_proxes_keep_small_singular_values(f, step, decades):
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.standard_normal((rows, 40)))[0] for rows in (45, 60))
    values = np.logspace(0, -decades, 40)
    assert_allclose(f.prox(left * values @ right.T, step), left * f.inner.prox(values, step) @ right.T, atol=1e-12)


def test_a_failed_svd_is_retried(monkeypatch):
    def raise_linalg_error(*_, **__):
        raise np.linalg.LinAlgError

    expected = pk.Nuclear().prox(A)
    monkeypatch.setattr(np.linalg, "svd", raise_linalg_error)
    assert_allclose(pk.Nuclear().prox(A), expected, atol=1e-14)


def test_rotated_cone_contains_its_projections():
    rng = np.random.default_rng(0)
    for Q in (np.linalg.qr(A[:3, :3])[0], np.linalg.qr(A[:3, :3])[0].round(8)):
        f = pk.NonNegative().compose(Q, orthogonal=True)
        assert all(f(f.prox(v)) == 0 for v in rng.standard_normal((200, 3)))


def test_each_row_of_a_composition_has_its_own_scale():
    badly_scaled = np.diag([1e6, 1e-6, 1])
    assert pk.NonNegative().compose(badly_scaled)([1, -100, 1]) == np.inf
    assert not pk.L1().compose(np.eye(1), [1e9]).subdifferential([1e9 + 0.5]).contains([-1])
    assert_allclose(pk.NonNegative().compose(badly_scaled).prox([-1, -2, 3]), [0, 0, 3], atol=1e-9)
    assert_allclose(pk.L1().compose(badly_scaled).prox([3, -2, 3]), [0, -2 + 1e-6, 2], atol=1e-6)


def test_iterative_prox_stops_at_rounding_error():
    image = np.random.default_rng(0).random((16, 16))
    assert_allclose(pk.TotalVariation().prox(image, 1e8), image.mean())
    f = pk.MonotoneCone() + pk.GroupL2([[0, 1, 2], [2, 3]]) + pk.SecondOrderCone()
    assert_array_equal(f.prox([-0.1, -0.6, -0.3, -0.7, 1.3, -2.7, 2, -3.4, -1.8], 5), 0)
    assert_allclose((0 * pk.LogBarrier()).prox([3, -1]), [3, 0], atol=1e-300)


def test_iterative_prox_accepts_a_tolerance_and_a_warm_start():
    f, v = pk.TotalVariation(), np.random.default_rng(0).standard_normal((12, 12))

    def compute_objective(p):
        return f(p) + np.sum((p - v) ** 2) / (2 * 0.5)

    low_accuracy, high_accuracy = pk.WarmStart(), pk.WarmStart()
    approximate_value, optimal_value = (
        compute_objective(f.prox(v, 0.5, tol=1e-3, warm_start=low_accuracy)),
        compute_objective(f.prox(v, 0.5, warm_start=high_accuracy)),
    )
    assert 0 < approximate_value - optimal_value <= low_accuracy.gap <= 1e-3 * approximate_value
    cold_step_count = high_accuracy.steps
    f.prox(v + 1e-6, 0.5, warm_start=high_accuracy)
    assert low_accuracy.steps < cold_step_count / 3 and high_accuracy.steps < cold_step_count / 3


def test_iterative_prox_warns_on_infeasible_constraints(monkeypatch):
    monkeypatch.setattr("proxkit.catalog.iterative_prox._MAX_ITERATIONS", 500)
    with pytest.warns(pk.ConvergenceWarning, match="constraints"):
        (pk.L2Ball(1) + pk.L1Ball(1).shift(5)).prox(c)


def test_known_values():
    assert_array_equal(pk.L1().prox([3, -2, 0.5, -0.3], 1), [2, -1, 0, 0])
    assert_array_equal(pk.L1().prox([3, 3], [1, 2]), [2, 1])
    assert_allclose(pk.L1().prox([3 + 4j, 0]), [2.4 + 3.2j, 0])
    assert (pk.SquaredL2()([3, 4]), pk.L1()(-2), pk.NonNegative()([0, 1]), pk.NonNegative()([-1e-300])) == (
        25,
        2,
        0,
        np.inf,
    )
    assert_allclose(pk.Quadratic([[2, 2], [0, 2]]).grad([1, 0]), [2, 1])


def test_functions_are_immutable():
    weights = np.ones(2)
    f = pk.L1(weights)
    weights[:] = 5
    assert f([1, 1]) == 2
    with pytest.raises(AttributeError):
        f.weight = 3


def test_scaled_subclass_of_hinge_is_a_classification_loss():
    class CustomHinge(pk.Hinge):
        pass

    assert is_classifier(pk.SparseGLM(CustomHinge())) and is_classifier(pk.SparseGLM(2 * CustomHinge()))


def test_callables_may_write_to_their_argument_and_reuse_their_result():
    buffer = np.empty(2)
    f = pk.Smooth(lambda x: np.sum(np.square(np.subtract(x, 3, out=x))), lambda x: np.multiply(x - 3, 2, out=buffer))
    assert_allclose(pk.minimize(f + pk.L1(), [0.0, 9]).x, 2.5, atol=1e-5)


@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
@pytest.mark.parametrize("make_matrix", [np.array, sp.csr_array])
def test_indefinite_matrix_raises_at_any_scale(scale, make_matrix):
    units = np.outer(*[np.logspace(-5, 5, 6)] * 2) * scale
    assert pk.Quadratic(make_matrix(A.T @ A * units)).traits.is_smooth
    with pytest.raises(ValueError, match="Q must be positive semidefinite"):
        pk.Quadratic(make_matrix((A.T @ A - 1e-6 * np.eye(6)) * units))


@pytest.mark.parametrize(
    ("call", "expected_name"),
    [
        (lambda: pk.L1(-1), "weight"),
        (lambda: pk.L1([1, np.nan]), "weight"),
        (lambda: pk.L1([1, 2]).prox([1.0]), "weight"),
        (lambda: -1 * pk.L1(), "factor"),
        (lambda: pk.Box(1, 0), "lower"),
        (lambda: pk.Box([0, 0], [1, 1, 1]), "lower"),
        (lambda: pk.Box(0, np.nan), "upper"),
        (lambda: pk.L1().prox([np.inf]), "v"),
        (lambda: pk.L1().prox([1], 0), "step"),
        (lambda: pk.LeastSquares(A, b).prox(c, w + 1), "step"),
        (lambda: pk.L1().grad([1]), "subgradient"),
        (lambda: pk.NonNegative().subgradient([-1]), "x"),
        (lambda: pk.LeastSquares(A, c), "b"),
        (lambda: pk.LeastSquares(A * np.nan, b), "A"),
        (lambda: pk.LeastSquares(sp.csr_array(A * np.inf), b), "A"),
        (lambda: pk.LeastSquares(b, b), "A"),
        (lambda: pk.LeastSquares(A, b) + pk.LeastSquares(A.T, c), "A"),
        (lambda: pk.Quadratic(A), "Q"),
        (lambda: pk.Quadratic(np.eye(2), b), "q"),
        (lambda: pk.L1().compose(A, orthogonal=True), "orthogonal"),
        (lambda: pk.minimize(pk.Smooth(np.sum), np.ones(2)), "grad"),
        (lambda: pk.Smooth(np.sum, 1.0), "grad"),
        (lambda: pk.Nonsmooth(np.sum, np.sign).prox([1.0]), "prox"),
        (lambda: pk.Nonsmooth(np.sum, np.sign).smoothed(1), "prox"),
        (lambda: pk.L1().smoothed(0), "mu"),
        (lambda: pk.L1().smoothed(1).error_bound(), "shape"),
        (lambda: pk.L1().subdifferential([1, 2]).contains([1, 2, 3]), "g"),
        (lambda: pk.L1().prox([]), "v"),
        (lambda: pk.Hinge().prox([1j]), "v"),
        (lambda: pk.Pinball(1.5), "q"),
        (lambda: pk.Huber(-1), "delta"),
        (lambda: pk.Poisson([-1]), "counts"),
        (lambda: pk.KullbackLeibler(0), "reference"),
        (lambda: pk.Logistic(A, [1, 2, 1, 2]), "y"),
        (lambda: pk.SortedL1([1, 2]), "weights"),
        (lambda: pk.GroupL2([[0, 0]]), "groups"),
        (lambda: pk.GroupL2([0, np.nan]), "groups"),
        (lambda: pk.GroupL2(4)(c), "groups"),
        (lambda: pk.GroupL2([[7]])(c), "groups"),
        (lambda: pk.GroupL2(2, [1, 2])(c), "weights"),
        (lambda: pk.L21(axis=2)(A), "axis"),
        (lambda: pk.TotalVariation(weights=w)(c), "weights"),
        (lambda: pk.Nuclear()(c), "matrix"),
        (lambda: pk.PSDCone()(A), "square"),
        (lambda: pk.Simplex(-1), "total"),
        (lambda: pk.CappedSimplex(7).prox(c), "total"),
        (lambda: pk.SumLargest(7)(c), "k"),
        (lambda: pk.L1Ball(np.inf), "radius"),
        (lambda: pk.Halfspace([0, 0], 1), "a"),
        (lambda: pk.Affine([[1, 1], [2, 2]], [1, 1]).prox([0, 0]), "no solution"),
        (lambda: pk.Affine(sp.csr_array([[1, 1], [2, 2]]), [1, 1]).prox([0, 0]), "no solution"),
        (lambda: (pk.Box(0, 1) + pk.Hyperplane(1, 9)).prox(c), "no point"),
        (lambda: (pk.Box(0, 1) + pk.Box(2, 3)).prox(c), "no point"),
        (lambda: (pk.LinfBall(1) + pk.Box(2, 3)).prox(c), "no point"),
        (lambda: (pk.LogBarrier() + pk.Box(-2, -1)).prox(c), "no point"),
        (lambda: pk.L1().prox(c, tol=-1), "tol"),
        (lambda: pk.Max([pk.L1()]), "functions"),
        (lambda: pk.Distance(pk.L1()), "inner"),
        (lambda: pk.SeparableSum([pk.L1(), pk.L1()], [[0, 1], [1]])(c), "blocks"),
        (lambda: pk.SeparableSum([pk.L1(), pk.L1()], [2, 2])(c), "blocks"),
        (lambda: pk.Smooth(np.sum, np.sign, -1), "lipschitz"),
    ],
)
def test_error_names_the_invalid_argument(call, expected_name):
    with pytest.raises(ValueError, match=rf"\b{expected_name}\b"):
        call()
