"""Denoising, inpainting, deblurring and trend filtering, against CVXPY and on hard inputs."""

from dataclasses import replace

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import scipy.ndimage
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_sample_image

import proxkit as pk
from proxkit.engines.total_variation import chambolle_pock, deblurring, grid, tv_1d
from proxkit.imaging.noise import estimate_noise
from tests.reference import solve_with_cvxpy

REFERENCE_OPTIMA = {}  # Cases that pose the same problem share one CVXPY solve.


def make_block_image(shape, seed=0, noise=0.2):
    rng = np.random.default_rng(seed)
    clean = scipy.ndimage.zoom(
        rng.random([3] * len(shape)), np.divide(shape, 3), order=0, grid_mode=True, mode="nearest"
    )
    return clean, clean + noise * rng.standard_normal(shape)


def build_total_variation(u, shape, isotropic, channel_axis):
    """Build the total variation of a flattened CVXPY variable by explicit indexing."""
    indices = np.arange(u.size).reshape(shape)
    indices = indices[None] if channel_axis is None else np.moveaxis(indices, channel_axis, 0)
    by_axis = []
    for axis in range(1, indices.ndim):
        next_indices = indices.take(np.minimum(np.arange(indices.shape[axis]) + 1, indices.shape[axis] - 1), axis)
        by_axis.append([u[a.ravel()] - u[b.ravel()] for a, b in zip(next_indices, indices, strict=True)])
    groups = [[row for rows in by_axis for row in rows]] if isotropic else by_axis
    return sum(cp.sum(cp.norm(cp.vstack(rows), axis=0)) for rows in groups)


def assert_matches_cvxpy(result, y, weight, A=None, bounds=None, isotropic=True, channel_axis=None, tol=1e-4):
    """``A`` is the matrix of the data term, whose target is ``y``."""
    u, scale = cp.Variable(result.x.size), np.ptp(y) or 1.0
    fitted = u if A is None else A @ u
    objective = cp.sum_squares(fitted - y.ravel() / scale) / 2
    objective += weight / scale * build_total_variation(u, result.x.shape, isotropic, channel_axis)
    matrix_bytes = None if A is None else sp.csr_array(A).toarray().tobytes()
    # A signal has a single axis, so its isotropic and anisotropic problems are the same.
    is_signal = result.x.ndim - (channel_axis is not None) == 1
    key = y.tobytes(), result.x.shape, weight, matrix_bytes, bounds, isotropic or is_signal, channel_axis
    if key not in REFERENCE_OPTIMA:
        constraints = [] if bounds is None else [u >= bounds[0] / scale, u <= bounds[1] / scale]
        REFERENCE_OPTIMA[key] = solve_with_cvxpy(objective, constraints) * scale**2
    u.value = result.x.ravel() / scale
    fun = objective.value * scale**2
    assert_allclose(result.fun, fun, rtol=1e-6)
    assert fun - REFERENCE_OPTIMA[key] <= result.gap + 1e-8 * fun and result.gap <= tol * fun
    assert bounds is None or (bounds[0] <= result.x.min() and result.x.max() <= bounds[1])


SHAPES = [((40,), None), ((12, 9), None), ((5, 6, 4), None), ((8, 7, 3), -1), ((2, 4, 5, 3), 0), ((20, 3), 1)]
parametrize_shape = pytest.mark.parametrize(("shape", "channel_axis"), SHAPES)
parametrize_norm = pytest.mark.parametrize("isotropic", [True, False])


@parametrize_shape
@parametrize_norm
@pytest.mark.parametrize("weight", [1e-3, 0.1, 3])
@pytest.mark.parametrize("tol", [1e-4, 1e-7])
def test_denoising_matches_cvxpy(shape, channel_axis, isotropic, weight, tol):
    y, options = make_block_image(shape)[1], {"isotropic": isotropic, "channel_axis": channel_axis, "tol": tol}
    u, result = pk.denoise_tv(y, weight, full_output=True, **options)
    assert_matches_cvxpy(result, y, weight, **options)
    assert_allclose(u.mean(), y.mean(), rtol=1e-7)
    assert y.min() <= u.min() and u.max() <= y.max()


@parametrize_shape
@parametrize_norm
@pytest.mark.parametrize(("weight", "bounds"), [(0.01, None), (0.3, None), (0.05, (0.3, 0.7))])
def test_inpainting_matches_cvxpy(shape, channel_axis, isotropic, weight, bounds):
    y, options = make_block_image(shape)[1], {"isotropic": isotropic, "channel_axis": channel_axis, "bounds": bounds}
    missing = np.random.default_rng(1).random(shape) < 0.4
    _, result = pk.inpaint(np.where(missing, np.nan, y), missing, weight, full_output=True, **options)
    assert_matches_cvxpy(result, y[~missing], weight, sp.eye_array(y.size, format="csr")[~missing.ravel()], **options)


KERNELS = {"box": lambda d: np.ones([3] * d), "asymmetric": lambda d: np.random.default_rng(2).random([2, 3, 2][:d])}


@parametrize_shape
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("weight", "bounds", "isotropic"), [(0.01, None, True), (0.5, None, False), (0.05, (0.03, 0.2), True)]
)
def test_deblurring_matches_cvxpy(shape, channel_axis, kernel, weight, bounds, isotropic):
    psf = KERNELS[kernel](len(shape) - (channel_axis is not None))
    full_psf = psf if channel_axis is None else np.expand_dims(psf, channel_axis)
    A = np.array(
        [
            scipy.ndimage.convolve(basis_vector.reshape(shape), full_psf).ravel()
            for basis_vector in np.eye(np.prod(shape))
        ]
    ).T
    y, options = (
        make_block_image(shape, noise=0.05)[1],
        {"isotropic": isotropic, "channel_axis": channel_axis, "bounds": bounds},
    )
    assert_matches_cvxpy(pk.deblur(y, psf, weight, full_output=True, **options)[1], y, weight, A, **options)


@pytest.mark.parametrize("kernel", KERNELS)
def test_deblurring_continues_in_float64(kernel, monkeypatch):
    y, psf = make_block_image((30, 26), noise=0.02)[1], KERNELS[kernel](2) / KERNELS[kernel](2).sum()
    expected_u, expected = pk.deblur(y, psf, 0.02, bounds=(0.1, 0.8), full_output=True)
    monkeypatch.setattr(deblurring, "_MAX_FLOAT32_BATCHES", 1)
    u, result = pk.deblur(y, psf, 0.02, bounds=(0.1, 0.8), full_output=True)
    assert result.success and result.nit == expected.nit
    assert 0 < np.abs(u - expected_u).max() < 1e-4


def test_penalty_sweeps_reduce_the_deblurring_iterations(monkeypatch):
    psf = np.outer([1, 4, 6, 4, 1], [1, 4, 6, 4, 1]) / 256
    clean, noisy = make_block_image((60, 60), noise=0.02)
    y = scipy.ndimage.convolve(clean, psf) + noisy - clean
    batch_count = pk.deblur(y, psf, 0.01, full_output=True)[1].nit
    monkeypatch.setattr(deblurring, "_get_sweep_range", lambda problem: (1.0, 1.0))
    assert batch_count <= 0.6 * pk.deblur(y, psf, 0.01, full_output=True)[1].nit


@pytest.mark.parametrize(
    ("y", "weight", "expected"),
    [
        ([0, 0, 1, 1], 0.2, [0.1, 0.1, 0.9, 0.9]),
        ([0, 0, 1, 1], 1e16, [0.5] * 4),
        (np.array([0, 0, 255, 255], np.uint8), 51, [25.5, 25.5, 229.5, 229.5]),
        ([0, 4, 10], [1, 2], [1, 5, 8]),
        ([[0], [4], [10]], [1, 2], [[1], [5], [8]]),
        ([7.0], 1, [7]),
        ([[0, 1], [2, 5]], 0, [[0, 1], [2, 5]]),
        ([[0, 1], [2, 5]], 1e16, [[2, 2], [2, 2]]),
        (np.full((3, 3), 0.1), None, np.full((3, 3), 0.1)),
    ],
)
def test_closed_form_solutions(y, weight, expected):
    assert_allclose(pk.denoise_tv(y, weight, full_output=True)[0], expected, rtol=1e-14)


@given(st.integers(0, 10**6), st.floats(-3, 4), st.booleans())
def test_parallel_1d_solve_matches_serial(seed, log_weight, has_edge_weights):
    rng = np.random.default_rng(seed)
    y = np.cumsum(rng.standard_normal(3000)) * rng.random() + rng.standard_normal(3000)
    weights = 10**log_weight * (rng.random(2999) * (rng.random(2999) > 0.001) if has_edge_weights else 1)
    serial = pk.denoise_tv(y, weights)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tv_1d, "_MIN_PARALLEL_LENGTH", 10)
        parallel, result = pk.denoise_tv(y, weights, full_output=True)
    assert_allclose(parallel, serial, atol=1e-9)
    assert result.gap <= 1e-13 * result.fun


@pytest.mark.parametrize("shape", [(160, 300), (80, 9, 81)])
@parametrize_norm
def test_parallel_chunks_match_serial(shape, isotropic, monkeypatch):
    y = make_block_image(shape)[1]
    monkeypatch.setattr(grid, "get_thread_count", lambda: 1)
    serial = pk.denoise_tv(y, 0.3, isotropic=isotropic, full_output=True)[1]
    monkeypatch.setattr(grid, "_MIN_CHUNK_SIZE", 10)
    for module in (grid, chambolle_pock):
        monkeypatch.setattr(module, "get_thread_count", lambda: 3)
    parallel = pk.denoise_tv(y, 0.3, isotropic=isotropic, full_output=True)[1]
    assert_array_equal(parallel.x, serial.x)
    assert_allclose(parallel.gap, serial.gap, rtol=1e-6)


@parametrize_norm
@pytest.mark.parametrize("bounds", [None, (0.3, 0.7)])
@pytest.mark.parametrize("shape", [(30,), (9, 8)])
@pytest.mark.parametrize("kind", ["identity", "masked", "blurred"])
def test_minimize_dispatches_to_the_engine(kind, shape, bounds, isotropic):
    y = make_block_image(shape)[1]
    A = {"identity": None, "masked": pk.Mask(y > 0.2), "blurred": pk.Convolution(KERNELS["asymmetric"](y.ndim), shape)}[
        kind
    ]
    target = y[y > 0.2] if kind == "masked" else y
    objective = 0.5 * pk.SquaredL2().shift(y) if A is None else pk.LeastSquares(A, target)
    objective += 0.1 * pk.TotalVariation(isotropic)
    result = pk.minimize(3 * objective if bounds is None else 3 * objective + pk.Box(*bounds))
    assert result.method == "variation"
    matrix = A and np.array([np.ravel(A @ basis_vector) for basis_vector in np.eye(y.size)]).T
    assert_matches_cvxpy(
        replace(result, fun=result.fun / 3, gap=result.gap / 3), target, 0.1, matrix, bounds, isotropic, tol=1e-6
    )


def test_alternating_1d_solves_match_cvxpy(monkeypatch):
    monkeypatch.setattr(chambolle_pock, "_MAX_BATCHES_BEFORE_ALTERNATION", 0)
    y = make_block_image((25, 18))[1]
    assert_matches_cvxpy(
        pk.denoise_tv(y, 0.6, isotropic=False, tol=1e-7, full_output=True)[1], y, 0.6, isotropic=False, tol=1e-7
    )


def test_random_signals_match_cvxpy(seed):
    """Smooth segments make the taut-string scan switch to pooling."""
    rng = np.random.default_rng(seed)
    n = rng.integers(2, 400)
    y = np.sin(np.linspace(0, rng.uniform(1, 9), n)) + (np.arange(n) < n // 3) * rng.standard_normal(n).round(seed % 3)
    weights, u = 10 ** rng.uniform(-2, 1) * (rng.random(n - 1) if seed % 2 else np.ones(n - 1)), cp.Variable(n)
    solve_with_cvxpy(cp.sum_squares(u - y) / 2 + weights @ cp.abs(cp.diff(u)))
    assert_allclose(pk.denoise_tv(y, weights if seed % 2 else weights[0]), u.value, atol=1e-4)


@pytest.mark.parametrize("kind", ["ties", "ramps", "staircase", "huge edge weights"])
def test_long_signals_meet_the_optimality_conditions(kind):
    """With tied levels, rounding must not reverse the sign of a jump, from which the gap takes its dual."""
    rng, wave = np.random.default_rng(0), np.sin(np.arange(20_000) / 900)
    y = {"ties": 0.1 * rng.integers(0, 4, len(wave)), "staircase": (300 * wave).round() / 300}.get(kind)
    y = wave + 1e-3 * rng.standard_normal(len(wave)) if y is None else y
    weight = rng.choice([0.3, 1e16], len(y) - 1) if kind == "huge edge weights" else np.full(len(y) - 1, 0.3)
    u, result = pk.denoise_tv(y, weight, full_output=True)
    dual, signs = np.cumsum(u - y)[:-1], np.sign(np.diff(u))
    assert result.gap < 1e-12 * result.fun and (np.abs(dual) <= weight + 1e-9).all()
    assert_allclose(dual[signs != 0], (signs * weight)[signs != 0], atol=1e-9)


PSF, MISSING_MASK = np.array([[1, 2, 0.5]]), np.arange(108).reshape(12, 9) % 5 == 0
TASKS = {
    "denoise": lambda y, weight, **options: pk.denoise_tv(y, weight, **options),
    "inpaint": lambda y, weight, **options: pk.inpaint(y, MISSING_MASK, weight, **options),
    "deblur": lambda y, weight, **options: pk.deblur(y, PSF / PSF.sum(), weight, **options),
    "signal": lambda y, weight, **options: pk.denoise_tv(np.ravel(y), weight, **options),
    "trend": lambda y, weight, **options: pk.trend_filter(np.ravel(y), weight, 2, **options),
}
parametrize_task = pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)


@parametrize_task
@pytest.mark.parametrize(("scale", "offset"), [(1e-8, 0), (1e8, 0), (1, 2000), (1, 1e9)])
def test_units_and_offsets(task, scale, offset):
    y = np.round(make_block_image((12, 9))[1] * 1024) / 1024
    assert_allclose((task(y * scale + offset, 0.1 * scale) - offset) / scale, task(y, 0.1), atol=1e-4)


@parametrize_task
def test_dtypes_and_layouts(task):
    y = np.clip(make_block_image((12, 9))[1] * 150, 0, 255).astype(np.uint8)
    readonly = y.astype(float)
    readonly.flags.writeable = False
    expected = task(readonly, 20)
    for variant in (
        y,
        y.tolist(),
        np.asfortranarray(readonly),
        np.repeat(readonly[::-1], 2, axis=1)[::-1, ::2],
        pd.DataFrame(y),
    ):
        assert_allclose(actual := task(variant, 20), expected, atol=1e-6)
        assert actual.dtype == np.float64
    single = task(y.astype(np.float32), 20)
    assert single.dtype == np.float32
    assert_allclose(single, expected, atol=1e-3)
    assert_allclose(task(y > 99, 1), task((y > 99) * 1.0, 1))


@parametrize_task
def test_errors_name_the_invalid_parameter(task):
    y = make_block_image((12, 9))[1]
    for name, invalid in [
        ("y", y + 1j),
        ("y", np.where(MISSING_MASK, 0, np.inf)),
        ("y", np.full((12, 9), "a")),
        ("y", y[:0]),
    ]:
        with pytest.raises(ValueError, match=rf"\b{name}\b"):
            task(invalid, 0.1)
    for options in ({"weight": -1}, {"weight": np.nan}, {"weight": [1, 2]}, {"tol": -1}, {"max_iter": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            task(y, **{"weight": 0.1} | options)


@pytest.mark.parametrize("name", ["denoise", "inpaint", "deblur", "trend"])
def test_one_iteration_warns_with_a_valid_gap(name):
    y = make_block_image((12, 9))[1]
    with pytest.warns(pk.ConvergenceWarning, match="max_iter") as caught:
        result = TASKS[name](y, 0.3, max_iter=1, full_output=True)[1]
    assert len(caught) == 1 and caught[0].filename == __file__ and not result.success
    assert 0 < result.fun - TASKS[name](y, 0.3, full_output=True)[1].fun <= result.gap * (1 + 1e-12) < np.inf


@pytest.mark.parametrize("name", ["inpaint", "deblur"])
@pytest.mark.parametrize("weight", [1e3, 1e16])
def test_huge_weight_gives_a_constant_image(name, weight):
    assert np.ptp(TASKS[name](make_block_image((12, 9))[1], weight)) < 1e-6


@parametrize_norm
def test_transposing_commutes_and_the_prox_agrees(isotropic):
    y = make_block_image((30, 17))[1]
    u = pk.denoise_tv(y, 0.2, isotropic=isotropic, tol=1e-8)
    assert_allclose(pk.denoise_tv(y.T, 0.2, isotropic=isotropic, tol=1e-8).T, u, atol=1e-9)
    assert_allclose((2 * pk.TotalVariation(isotropic)).prox(y, 0.1), u, atol=1e-12)


def test_a_weight_meant_for_the_unit_interval_warns():
    with pytest.warns(UserWarning, match="gray level") as caught:
        pk.denoise_tv(np.arange(100, dtype=np.uint8).reshape(10, 10), 0.1)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("shape", "channel_axis"), [((3000,), None), ((90, 90), None), ((60, 60, 3), 2), ((24, 24, 24), None)]
)
def test_selected_weight_scales_with_the_noise(shape, channel_axis):
    clean, y = make_block_image(shape)
    estimated = pk.denoise_tv(y, channel_axis=channel_axis, full_output=True)[1]
    given = pk.denoise_tv(y, noise=0.2, channel_axis=channel_axis, full_output=True)[1]
    assert_allclose(estimated.weight, given.weight, rtol=0.55)
    assert np.std(estimated.x - clean) < 0.4 * 0.2
    assert_allclose(pk.denoise_tv(y * 1e6, channel_axis=channel_axis), estimated.x * 1e6, atol=1e3)
    with pytest.raises(ValueError, match="not both"):
        pk.denoise_tv(y, 0.1, noise=0.2)


@pytest.mark.parametrize("noise", [5, 25])
def test_selected_weight_is_near_optimal_for_a_photograph(noise):
    clean = load_sample_image("china.jpg").mean(axis=2)
    y = clean + noise * np.random.default_rng(0).standard_normal(clean.shape)
    min_error = min(np.std(pk.denoise_tv(y, noise * fraction) - clean) for fraction in np.geomspace(0.1, 2, 12))
    assert np.std(pk.denoise_tv(y, noise=noise) - clean) < 1.03 * min_error


@pytest.mark.parametrize(
    ("file", "shifts"),
    [
        ("well_log.csv", [1070, 1526, 1685, 1866, 2047, 2409, 2469, 2531, 2591]),
        ("cgh_gbm29_chr7.csv", [81, 85, 89, 96, 123, 133]),
    ],
)
def test_default_denoising_shows_the_level_shifts_of_real_signals(real_data, file, shifts):
    y = pd.read_csv(real_data / file).iloc[:, -1].to_numpy()
    u, result = pk.denoise_tv(y, full_output=True)
    assert len(result.change_points) < len(y) / 6
    for index in shifts:  # The local median changes there, and the fit must keep most of it.
        window = 20 if len(y) > 1000 else 3
        shift = np.median(y[index : index + window]) - np.median(y[index - window : index])
        assert abs(shift) > 0.05 * np.ptp(u) and (u[index + window // 2] - u[index - 1 - window // 2]) / shift > 0.5


def test_default_denoising_shows_the_long_loss_in_a_noisy_profile(real_data):
    y = pd.read_csv(real_data / "cgh_gbm31_chr13.csv").iloc[:, -1].to_numpy()
    u = pk.denoise_tv(y)
    assert np.median(u[:530]) < np.median(u[560:]) - 0.15 and np.std(u[:530]) < np.std(y[:530]) / 3


def build_difference_matrix(x, order):
    """Differences of the divided differences, times the factorial."""
    rows = np.eye(len(x))
    for k in range(1, order + 1):
        rows = k * np.diff(rows, axis=0) / (x[k:] - x[:-k])[:, None]
    return np.diff(rows, axis=0)


def test_trends_match_cvxpy(seed):
    rng, order = np.random.default_rng(seed), seed % 4
    n = rng.integers(2, 80)
    x = np.cumsum(rng.uniform(0.2, 2, n)) if seed % 3 else np.arange(n * 1.0)
    y = np.abs(x - x.mean()) / 5 + rng.standard_normal(n)
    observed_mask, weight = rng.random(n) < rng.choice([0.6, 1]), 10 ** rng.uniform(-3, 2 + order)
    observed_mask[rng.integers(n)] = True
    u, result = pk.trend_filter(
        np.where(observed_mask, y, np.nan), weight, order, x=x if seed % 3 else None, full_output=True
    )
    if n <= order + 1:
        assert_allclose(u[observed_mask], y[observed_mask])
        return
    v, rows = cp.Variable(n), build_difference_matrix(x, order)
    objective = cp.sum_squares((v - y)[observed_mask]) / 2 + weight * cp.norm1(rows @ v)
    optimum, v.value, rounding = solve_with_cvxpy(objective), u, 1e-12 * weight * n + 1e-9
    assert objective.value - optimum <= result.gap + rounding and result.gap <= 1e-6 * result.fun + rounding
    knots = np.flatnonzero(np.abs(rows @ u) > 1e-7) + 1 + order // 2
    assert set(knots) <= set(result.change_points)
    assert observed_mask.sum() < n or len(result.change_points) <= len(knots) + 1


def test_knots_of_a_non_unique_trend():
    """A missing value between knots makes the active-set system singular."""
    test_trends_match_cvxpy(397)


@pytest.mark.parametrize(("order", "weight"), [(1, 1e4), (1, 1), (2, 1e6), (3, 1e7)])
def test_long_trends(order, weight):
    t = np.linspace(0, 1, 5000)
    clean = np.abs(t - 0.3) * 10 + np.sin(6 * t)
    u, result = pk.trend_filter(
        clean + np.random.default_rng(0).standard_normal(5000) / 3, weight, order, full_output=True
    )
    assert result.gap < 1e-5 * result.fun and np.std(u - clean) < 0.1


def test_knot_is_detected_and_huge_weight_gives_the_polynomial():
    y = np.abs(np.arange(41.0) - 20)
    assert list(pk.trend_filter(y, 0.01, full_output=True)[1].change_points) == [20]
    for order in range(4):
        assert_allclose(
            pk.trend_filter(y, 1e16, order), np.polyval(np.polyfit(range(41), y, order), range(41)), atol=1e-9
        )
        assert_array_equal(pk.trend_filter(y, 0, order), y)
    for options in ({"order": 4}, {"x": np.full(41, np.nan)}, {"x": [1, 2]}):
        with pytest.raises(ValueError, match=next(iter(options))):
            pk.trend_filter(y, 1, **options)


def test_noise_estimate_handles_constant_background_and_sparse_counts():
    rng, scan = np.random.default_rng(0), np.zeros((120, 120))
    scan[20:90, 20:90] = 100 + 15 * rng.standard_normal((70, 70))
    assert estimate_noise(scan[None]) == pytest.approx(15, rel=0.25)
    assert estimate_noise(rng.poisson(0.3, (1, 500))) == pytest.approx(0.3**0.5, rel=0.25)
    assert_array_equal(pk.denoise_tv(clean := make_block_image((60, 60))[0]), clean)


def test_trend_accepts_dates():
    days, y = np.array([0, 1, 3, 4, 9, 10]), [0, 2, 1, 5, 3, 4]
    assert_allclose(
        pk.trend_filter(y, 1, x=pd.Timestamp("2020") + pd.to_timedelta(days, "D")), pk.trend_filter(y, 1, x=days)
    )
