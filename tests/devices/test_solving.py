"""`minimize` on a device: the solution, the gap, and the number of synchronizations."""

from itertools import islice, product
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
from array_api_compat import array_namespace
from numpy.testing import assert_allclose

import proxkit as pk
from proxkit.planning.rules import METHODS

rng = np.random.default_rng(0)
# Values that single precision holds exactly, so that both precisions pose the same problem.
A, b = (rng.standard_normal(shape).astype(np.float32).astype(float) for shape in ((30, 16), 30))
IMAGE = np.round(64 * (np.kron(np.eye(2), np.ones((5, 6))) + 0.2 * rng.standard_normal((10, 12)))) / 64
COMMON_PROBLEMS = {
    "lasso": lambda to_device, A=A: pk.LeastSquares(to_device(A), to_device(b)) + pk.L1(),
    "logistic": lambda to_device, A=A: pk.Logistic(to_device(A), to_device(np.sign(b))) + pk.L1(),
    "box": lambda to_device, A=A: pk.LeastSquares(to_device(A), to_device(b)) + pk.Box(-0.1, 0.1),
    "groups": lambda to_device, A=A: pk.LeastSquares(to_device(A), to_device(b)) + 2 * pk.GroupL2(4),
}
OTHER_PROBLEMS = {
    "sparse": lambda to_device: pk.LeastSquares(sp.csr_array(A * (abs(A) > 1)), to_device(b)) + pk.L1(),
    "simplex": lambda to_device: pk.LeastSquares(to_device(A), to_device(b)) + pk.Simplex(),
    "unpenalized": lambda to_device: pk.LeastSquares(to_device(A), to_device(b)) + pk.L1(2.0 * (np.arange(16) > 2)),
    "nuclear": lambda to_device: pk.SquaredL2().shift(to_device(IMAGE)) + pk.Nuclear(),
    "quadratic": lambda to_device: pk.Quadratic(to_device(A.T @ A), to_device(b[:16])) + pk.L1(0.5),
    "multinomial": lambda to_device: pk.Multinomial(to_device(A[:, :5]), np.arange(30) % 3) + pk.L21(),
    "absolute": lambda to_device: pk.L1().compose(to_device(A[:, :5]), to_device(b)) + pk.L1(),
    "fused": lambda to_device: pk.LeastSquares(to_device(A[:, :10]), to_device(b)) + pk.TotalVariation() + pk.L1(),
    "tv": lambda to_device: pk.SquaredL2().shift(to_device(IMAGE)) + 0.2 * pk.TotalVariation(),
    "tv-axes": lambda to_device: (
        pk.SquaredL2().shift(to_device(IMAGE)) + 0.2 * pk.TotalVariation(isotropic=False) + pk.Box(0, 1)
    ),
    "tv-mask": lambda to_device: pk.LeastSquares(pk.Mask(b < 1), to_device(b[b < 1])) + 0.5 * pk.TotalVariation(),
}


def assert_solved(device, build_objective, result, tol=1e-6):
    """Compare with a high-accuracy NumPy solution, whose objective the reported lower bound must not exceed."""
    objective, x = build_objective(np.asarray), device.to_host(result.x)
    optimum = pk.minimize(objective, tol=1e-9).fun
    assert result.success and objective(x) == pytest.approx(result.fun, rel=1e-12)
    assert result.fun - optimum <= tol * abs(optimum)
    assert result.gap is None or result.fun - result.gap <= optimum + 1e-12 * abs(optimum)


@pytest.mark.parametrize(("name", "method"), [*product(COMMON_PROBLEMS, ["auto", "primal-dual"]), ("lasso", "ista")])
def test_common_problems_have_a_valid_gap(device, name, method):
    result = pk.minimize(COMMON_PROBLEMS[name](device.to_device), method=method)
    assert result.gap is not None
    assert_solved(device, COMMON_PROBLEMS[name], result)


@pytest.mark.parametrize("name", COMMON_PROBLEMS)
def test_single_precision_data_are_certified_by_default(device, name):
    result = pk.minimize(COMMON_PROBLEMS[name](lambda array: device.to_device(array, np.float32)))
    assert result.gap is not None
    assert_solved(device, COMMON_PROBLEMS[name], result)


@pytest.mark.parametrize("name", OTHER_PROBLEMS)
def test_auto_finds_a_method_that_works(device, name):
    assert_solved(device, OTHER_PROBLEMS[name], pk.minimize(OTHER_PROBLEMS[name](device.to_device)))


def test_a_maximum_is_smoothed(library_device):
    def build_objective(to_device):
        return pk.Max([pk.SquaredL2().shift(to_device(b[:3])), pk.SquaredL2().shift(to_device(b[3:6]))])

    result = pk.minimize(build_objective(library_device.to_device), tol=1e-2)
    assert_solved(library_device, build_objective, result, 1e-2)


def test_numpy_data_are_copied_to_the_device_once(sync_device, monkeypatch):
    xp, uploads = array_namespace(sync_device.example), []
    objective = pk.LeastSquares(sp.csr_array(A), b) + pk.Logistic(A, b > 0) + pk.L1(np.arange(16.0)) + pk.GroupL2(4)
    x0, upload = sync_device.to_device(np.zeros(16)), xp.asarray

    def record_upload(array, **options):
        uploads.append(isinstance(array, np.ndarray))
        return upload(array, **options)

    monkeypatch.setattr(xp, "asarray", record_upload)
    result = pk.minimize(objective, x0)
    assert result.success and 0 < sum(uploads) < 50 < result.nit


@pytest.mark.parametrize("method", ["primal-dual", "admm"])
def test_total_variation_by_splitting(device, method):
    assert_solved(
        device, OTHER_PROBLEMS["tv"], pk.minimize(OTHER_PROBLEMS["tv"](device.to_device), method=method, tol=1e-4), 1e-4
    )


@pytest.mark.parametrize("method", METHODS)
def test_each_method_solves_or_lists_supported_methods(device, method):
    def build_objective(to_device):
        return pk.SquaredL2().shift(to_device(b)) + pk.L1()

    engines = "coordinate", "piecewise", "variation", "low-rank", "products", "clustered"
    if method in (*engines, "newton", "stochastic", "bundle", "interior-point"):
        with pytest.raises(ValueError, match="Methods that do: ista, fista"):
            pk.minimize(build_objective(device.to_device), method=method)
    else:
        assert_solved(
            device, build_objective, pk.minimize(build_objective(device.to_device), method=method, tol=1e-3), 1e-3
        )


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("name", "method"), [("lasso", "fista"), ("logistic", "primal-dual")])
def test_syncs_are_far_fewer_than_iterations(sync_device, name, method):
    objective = COMMON_PROBLEMS[name](
        sync_device.to_device, 10 * np.random.default_rng(1).standard_normal((30, 40)).cumsum(axis=1)
    )
    with sync_device.record_syncs() as reads:
        result = pk.minimize(objective, method=method, max_iter=1600)
    assert len(reads) < result.nit / 3


@pytest.mark.parametrize(
    ("term", "method"),
    [
        (pk.Halfspace(np.ones(16), -1.0) + pk.L1().compose(A), "primal-dual"),
        (pk.CappedSimplex(2, 0.3) + pk.SumLargest(3).compose(A), "admm"),
        (pk.SecondOrderCone() + pk.LinfNorm().compose(A), "primal-dual"),
        (pk.L1().compose(A), "smoothing"),
        (pk.Logistic(100 * A.cumsum(axis=1), np.sign(b)) + pk.Box(-0.1, 0.1), "fista"),
        (2 * pk.GroupL2(4), "fista"),
        (pk.L1(), "ista"),
    ],
)
def test_iterations_within_a_batch_do_not_synchronize(sync_device, term, method):
    objective = pk.LeastSquares(sync_device.to_device(A), sync_device.to_device(b)) + term
    problem = pk.CompositeProblem(*objective.validate_input("x0", sync_device.to_device(np.zeros(16))))
    with sync_device.record_syncs() as reads:
        read_counts = [len(reads) for _ in islice(METHODS[method].generate_iterates(problem), 300)]
    assert np.count_nonzero(np.diff(read_counts)) <= 20


def test_callback_receives_every_iterate(device):
    values = []
    objective = COMMON_PROBLEMS["lasso"](device.to_device)
    result = pk.minimize(objective, method="fista", callback=lambda state: values.append(state.fun), history=True)
    assert len(set(values[:10])) == 10 and device.to_host(result.history.x).shape == (result.nit + 1, 16)


@pytest.mark.parametrize("method", ["fista", "primal-dual"])
def test_max_iter_within_a_batch_warns_with_a_valid_gap(device, method):
    with pytest.warns(pk.ConvergenceWarning, match="iteration limit"):
        result = pk.minimize(COMMON_PROBLEMS["lasso"](device.to_device), method=method, max_iter=7)
    objective = COMMON_PROBLEMS["lasso"](np.asarray)
    assert result.nit == 7 and result.fun == pytest.approx(objective(device.to_host(result.x)))
    assert 0 < result.fun - pk.minimize(objective).fun <= result.gap + 1e-12


def test_batched_fista_matches_numpy_iterates(device):
    options = {"method": pk.FISTA(step=1e-3), "max_iter": 30}
    with pytest.warns(pk.ConvergenceWarning):
        actual, expected = (
            pk.minimize(COMMON_PROBLEMS["lasso"](to_device), **options).x
            for to_device in (device.to_device, np.asarray)
        )
    assert_allclose(device.to_host(actual), expected, atol=1e-12)


def test_divergence_from_a_large_step_is_reported(device):
    with pytest.warns(pk.ConvergenceWarning, match="diverged"):
        result = pk.minimize(COMMON_PROBLEMS["lasso"](device.to_device), method=pk.FISTA(step=1.0))
    assert np.isfinite(device.to_host(result.x)).all()


@pytest.mark.parametrize(("dtype", "tol"), [(np.float64, 1e-6), (np.float32, 1e-3)])
def test_callable_receives_the_dtype_of_x0(device, dtype, tol):
    matrix, target = device.to_device(A, dtype), device.to_device(b, dtype)
    loss = pk.Smooth(lambda x: (r := matrix @ x - target) @ r / 2, lambda x: (matrix @ x - target) @ matrix)
    x = device.to_host(
        pk.minimize((2 * loss).shift(0) / 2 + pk.L1(), device.to_device(np.zeros(16), dtype), tol=tol).x, dtype
    )
    objective = COMMON_PROBLEMS["lasso"](np.asarray)
    assert objective(x.astype(float)) == pytest.approx(pk.minimize(objective).fun, rel=tol)


def test_an_operator_that_works_only_on_the_device(device):
    matrix = device.to_device(A)
    operator = SimpleNamespace(shape=A.shape, matvec=lambda x: matrix @ x, rmatvec=lambda y: y @ matrix)
    assert_solved(
        device, COMMON_PROBLEMS["lasso"], pk.minimize(pk.LeastSquares(operator, device.to_device(b)) + pk.L1())
    )
    operator.rmatvec = lambda y: 1.1 * y @ matrix
    with pytest.raises(ValueError, match="not the adjoint"):
        pk.minimize(pk.LeastSquares(operator, device.to_device(b)) + pk.L1())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda v: pk.admm(pk.SquaredL2().shift(v), pk.L1()), "needs NumPy"),
        (lambda v: pk.check(pk.L1(), v), "must be a NumPy array"),
        (lambda v: pk.denoise_tv(v, abs(v[1:])), "one number on a device"),
        (lambda v: pk.minimize(pk.Nonsmooth(lambda x: x @ x, lambda x: 2 * x), v), "that do: subgradient"),
    ],
)
def test_numpy_only_features_raise_a_clear_error(device, call, message):
    with pytest.raises(ValueError, match=message):
        call(device.to_device(b))
