"""Each function's results on a device match its NumPy results, which other tests check against its definition."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose

import proxkit as pk
from tests.functions.cases import CASES, LABELS, PROBABILITIES, SQUARE, A, B, Case, b, c, w


def compute_l2_prox(v, step):
    return v * max(1 - step / float(v @ v) ** 0.5, 0)


DEVICE_CASES = CASES | {  # The original callables of these two cases accept only NumPy arrays.
    "own-smooth": Case(pk.Smooth(lambda x: x**2 @ x**2, lambda x: 4 * x**3)),
    "own-prox": Case(pk.Nonsmooth(lambda x: (x @ x) ** 0.5, lambda x: x / (x @ x) ** 0.5, compute_l2_prox)),
}
# Their proxes take about a thousand iterations. Other tests run their operations on array-api-strict, which is slow.
SLOW_CASES = {name: DEVICE_CASES.pop(name) for name in ("tv-isotropic", "tv-anisotropic", "multinomial")}
SCIPY_OPERATOR = DEVICE_CASES.pop("least-squares-operator").f


def assert_matches_numpy(device, f, device_f, shape, dtype=np.float64):
    v, tol = np.random.default_rng(1).standard_normal(shape).astype(dtype), 1e4 * np.finfo(dtype).eps
    tol = min(tol, 2e-5)
    is_exact = (
        f.validate_input("v", v)[0].traits.has_prox
        and device_f.validate_input("v", device.to_device(v))[0].traits.has_prox
    )
    expected, options = f.prox(v, 0.7, tol=1e-13), {} if is_exact else {"tol": 1e-13}
    actual = device.to_host(device_f.prox(device.to_device(v), 0.7, **options), dtype)
    assert_allclose(actual, expected, atol=tol if is_exact else max(tol, 2e-6))
    for x in (v, expected):
        assert device_f(device.to_device(x)) == pytest.approx(f(x), rel=tol, abs=tol)
    if np.isfinite(f(v)) or f.traits.is_indicator:
        x = v if np.isfinite(f(v)) else expected
        assert_allclose(device.to_host(device_f.subgradient(device.to_device(x)), dtype), f.subgradient(x), atol=tol)


# An iterative prox computes in float64 for any input dtype, so one such case is enough.
FLOAT32_CASE_NAMES = [
    name for name, case in DEVICE_CASES.items() if case.f.validate_input("v", np.ones(case.shape))[0].traits.has_prox
] + ["composed"]


@pytest.mark.parametrize(
    ("name", "dtype"), [*product(DEVICE_CASES, [np.float64]), *product(FLOAT32_CASE_NAMES, [np.float32])]
)
def test_value_prox_and_subgradient(device, name, dtype):
    assert_matches_numpy(device, DEVICE_CASES[name].f, DEVICE_CASES[name].f, DEVICE_CASES[name].shape, dtype)


@pytest.mark.parametrize("name", SLOW_CASES)
def test_iterative_prox(library_device, name):
    f = SLOW_CASES[name].f / 4  # A smaller weight takes fewer iterations.
    assert_matches_numpy(library_device, f, f, SLOW_CASES[name].shape)


@pytest.mark.parametrize("name", [name for name, case in DEVICE_CASES.items() if case.f.traits.has_conjugate])
def test_conjugate_and_envelope(device, name):
    f, v = DEVICE_CASES[name].f, np.random.default_rng(2).standard_normal(DEVICE_CASES[name].shape)
    v = v + v.T if v.shape == SQUARE else v
    y = f.conjugate().prox(v)
    assert_allclose(device.to_host(f.conjugate().prox(device.to_device(v))), y, atol=1e-10)
    assert f.conjugate()(device.to_device(y)) == pytest.approx(f.conjugate()(y), abs=1e-9)
    assert_allclose(device.to_host(f.smoothed(0.5).grad(device.to_device(v))), f.smoothed(0.5).grad(v), atol=1e-10)
    assert f.subdifferential(device.to_device(v - y)).contains(device.to_device(y)) == f.subdifferential(
        v - y
    ).contains(y)


FUNCTION_FACTORIES = {
    "l1": lambda to_device: pk.L1(to_device(w)) + pk.L1(w) + pk.SquaredL2(to_device(w)),
    "boxes": lambda to_device: (
        pk.Box(to_device(-w), w + 0.1).shift(c / 50) + pk.Box(-0.5, to_device(w)) + pk.Box(-1, 1)
    ),
    "shifts": lambda to_device: pk.L1().shift(to_device(c)).shift(w) + pk.Box(-w, 0.4),
    "linear": lambda to_device: pk.Linear(to_device(c)) + pk.LinfBall(to_device(w)),
    "least-squares": lambda to_device: pk.LeastSquares(to_device(A), to_device(b)),
    "mixed-squares": lambda to_device: pk.LeastSquares(A, to_device(b)),
    "quadratic": lambda to_device: pk.Quadratic(
        to_device(B.T @ B + np.triu(A.T @ A, 1) - np.tril(A.T @ A, -1)), to_device(c)
    ),
    "logistic": lambda to_device: pk.Logistic(to_device(A), to_device(LABELS)),
    "multinomial": lambda to_device: pk.Multinomial(to_device(A[:, :3]), to_device([0, 1, 1, 0])),
    "kl": lambda to_device: pk.KullbackLeibler(to_device(w + 0.1)),
    "poisson": lambda to_device: pk.Poisson(to_device(w)),
    "log-poisson": lambda to_device: pk.LogPoisson(to_device(w)),
    "cross-entropy": lambda to_device: pk.CrossEntropy(to_device(PROBABILITIES)),
    "groups": lambda to_device: pk.GroupL2(to_device([0, 1, 1, 0, 2, 1]), to_device([1, 2, 0.5])),
    "sorted-l1": lambda to_device: pk.SortedL1(to_device(w[::-1])),
    "max-affine": lambda to_device: pk.MaxAffine(to_device(A), to_device(b)),
    "tv": lambda to_device: pk.TotalVariation(weights=to_device(w[:5])),
    "halfspace": lambda to_device: pk.Halfspace(to_device(c), -0.5),
    "affine": lambda to_device: pk.Affine(to_device(A), to_device(b)),
    "mask": lambda to_device: pk.L2Norm().compose(pk.Mask(to_device(c > 0)), orthogonal=True),
    "blur": lambda to_device: pk.LeastSquares(pk.Convolution(to_device([1.0, 2, 4, 1]), 6), to_device(c)),
    "stack": lambda to_device: pk.LeastSquares(pk.Stack([to_device(A), pk.Difference(6)]), 1.0),
}


@pytest.mark.parametrize("name", FUNCTION_FACTORIES)
def test_parameters_on_the_device(device, name):
    assert_matches_numpy(device, FUNCTION_FACTORIES[name](np.asarray), FUNCTION_FACTORIES[name](device.to_device), (6,))


@pytest.mark.parametrize(
    "f", [pk.L1(w), pk.GroupL2(3), pk.L2Ball(), pk.Huber(0.3), pk.LeastSquares(A, b + 1j)], ids=str
)
def test_complex_arrays(device, f):
    v = c + 1j * w
    assert_allclose(device.to_host(f.prox(device.to_device(v)), complex), f.prox(v), atol=1e-12)


def test_wright_omega_at_extreme_arguments(device):
    v = np.array([-700, -41, -39, -3, 0, 1, 2, 30, 1e4, 1e200])
    assert_allclose(
        device.to_host(pk.NegativeEntropy().prox(device.to_device(v))), pk.NegativeEntropy().prox(v), rtol=1e-13
    )


def test_scipy_operator_is_rejected(device):
    with pytest.raises(ValueError, match="A must map arrays on a device"):
        SCIPY_OPERATOR(device.to_device(c))


def test_indefinite_quadratic_is_rejected(device):
    with pytest.raises(ValueError, match="indefinite"):
        pk.Quadratic(device.to_device(np.diag([1.0, -1.0])))


@pytest.mark.parametrize(("total", "cap"), [(0, 1), (0.3, 1), (2, 1), (2.5, 0.5), (9, 1), (3e-8, 1e-8)])
@pytest.mark.parametrize("scale", [0, 1, 1e9])
def test_capped_simplex_with_ties_and_distant_points(device, total, cap, scale):
    f, v = pk.CappedSimplex(total, cap), scale * np.array([3, 3, 3, 2.6, 0, 0, -1, -1.2, -7])
    assert_allclose(device.to_host(f.prox(device.to_device(v))), f.prox(v), atol=1e-13 * cap)


SYNC_FREE_CASE_NAMES = (
    "l1-weights", "box", "huber", "l2", "l21", "groups-labels", "simplex", "l1-ball", "l2-ball", "nuclear", "linf",
    "spectral-norm", "halfspace", "hyperplane", "slab", "affine", "hankel", "second-order", "rotated", "cone-ball",
    "capped-simplex", "sum-largest", "cvar",
)  # fmt: skip


@pytest.mark.parametrize("name", SYNC_FREE_CASE_NAMES)
def test_compute_prox_does_not_synchronize(sync_device, name):
    f, v = CASES[name].f.validate_input("v", sync_device.to_device(np.ones(CASES[name].shape)))
    with sync_device.record_syncs() as reads:
        f.compute_prox(v, 0.5)
    assert reads == []
