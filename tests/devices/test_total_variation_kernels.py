"""The fused total-variation kernels, against the NumPy implementations of the same primitives."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import proxkit as pk
from proxkit.backends import get_backend
from proxkit.engines.total_variation import cuda
from proxkit.engines.total_variation.dual_update import DualPair, DualUpdate
from proxkit.engines.total_variation.primitives import TV_PRIMITIVES
from proxkit.engines.total_variation.problem import TVProblem

STEPS = np.array([[0.9, 0.09, 0.7], [0.6, 0.13, 0.8], [0.5, 0.16, 1.0]])
GRIDS = {  # The shape (channels, *axes), whether it is isotropic, and whether it has a mask.
    "anisotropic-color-masked": ((3, 3, 4), False, True),
    "gray": ((1, 4, 5), True, False),
    "color-signal": ((2, 7), True, False),
    "volume-masked": ((1, 3, 2, 4), True, True),
}


@pytest.fixture(autouse=True)
def use_small_grids(monkeypatch):
    """Each thread then handles several points, and the simulator starts few threads."""
    for name in ("_BLOCK_SIZE", "_MAX_BLOCK_COUNT", "_MAX_REDUCTION_BLOCK_COUNT"):
        monkeypatch.setattr(cuda, name, 2)


def get_primitives(array):
    return get_backend(array).select_implementation(TV_PRIMITIVES)


def run_grid(y, mask, is_isotropic, converts):
    """Return the image, the objective and the gap after each of two batches. If ``converts``, the second is float64."""
    primitives, results = get_primitives(y), []
    layout = primitives.make_layout(tuple(y.shape))
    grid_mask = None if mask is None else layout.to_grid(mask)
    problem = TVProblem(layout.to_grid(y, 0.0), 1.0, is_isotropic, grid_mask, bounds=(-16.0, 16.0))
    with ThreadPoolExecutor(1) as pool:
        grid = primitives.make_grid(problem, np.float32, pool)
        for _ in range(2):
            grid.run_iterations(STEPS)
            results.append((layout.from_grid(grid.get_image()), grid.compute_objective_and_gap()))
            if converts:
                grid.convert_to_float64()
    return grid, results


@pytest.mark.parametrize(("shape", "is_isotropic", "has_mask"), GRIDS.values(), ids=GRIDS)
def test_iterates_and_gap_match_numpy(kernel_device, shape, is_isotropic, has_mask):
    rng = np.random.default_rng(0)
    y, mask = rng.uniform(-15, 15, shape) * rng.random(shape), rng.random(shape) < 0.7 if has_mask else None
    device_mask = kernel_device.to_device(mask) if has_mask else None
    converts = len(shape) == 2  # Each precision is compiled separately, and a signal's kernel most quickly.
    grid, results = run_grid(kernel_device.to_device(y), device_mask, is_isotropic, converts)
    _, expected_results = run_grid(y, mask, is_isotropic, converts)
    assert isinstance(grid, cuda.CUDAGridIterates)
    for (image, sums), (expected_image, expected_sums) in zip(results, expected_results, strict=True):
        assert_allclose(kernel_device.to_host(image), expected_image, atol=1e-5)
        # The gap is a difference of terms as large as the objective, and a GPU rounds float32 differently.
        assert_allclose(sums, expected_sums, rtol=0, atol=1e-6 * expected_sums[0])


@pytest.mark.parametrize(("dtype", "atol"), [(np.float32, 1e-5), (np.float64, 1e-13)])
@pytest.mark.parametrize(("shape", "is_isotropic"), [grid[:2] for grid in GRIDS.values()], ids=GRIDS)
def test_deblurring_operators_match_numpy(kernel_device, shape, is_isotropic, dtype, atol):
    rng, update = np.random.default_rng(0), DualUpdate(0.1, 0.9, 0.3, 2.2, -1.2, -0.4)
    u, to_device = rng.standard_normal(shape).astype(dtype), kernel_device.to_device
    reference, operators = (get_primitives(x).make_operators(shape, is_isotropic) for x in (u, to_device(u)))
    pair = DualPair(*(reference.gradient.apply_forward(rng.standard_normal(shape).astype(dtype)) for _ in range(2)))
    assert isinstance(operators, cuda.CUDATVOperators)

    updated = operators.update_dual_field(DualPair(*map(to_device, pair)), to_device(u), update, 1.5)
    for actual, expected in zip(updated, reference.update_dual_field(pair, u, update, 1.5), strict=True):
        assert_allclose(kernel_device.to_host(actual, dtype), expected, atol=atol)
    adjoint = kernel_device.to_host(operators.apply_gradient_adjoint(to_device(pair.dual)), dtype)
    assert_allclose(adjoint, reference.apply_gradient_adjoint(pair.dual), atol=atol)
    assert_allclose(operators.compute_variation(to_device(u, float)), reference.compute_variation(u.astype(float)))


IMAGE = np.kron(np.eye(2), np.ones((2, 2))) + 0.2 * np.random.default_rng(0).standard_normal((4, 4))
TASKS = {
    "denoise": lambda y, **options: pk.denoise_tv(y.T, 0.1, **options),
    "inpaint": lambda y, **options: pk.inpaint(y, np.eye(4, dtype=bool), 0.1, bounds=(0, 1), **options),
    "deblur": lambda y, **options: pk.deblur(y, [[0.2, 0.6, 0.2]], 0.05, **options),
}


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_public_calls_have_a_valid_gap(kernel_device, task):
    y = kernel_device.to_device(IMAGE, np.float32)
    actual, result = task(y, tol=1e-3, full_output=True)
    _, reference = task(IMAGE.astype(np.float32).astype(float), tol=1e-9, full_output=True)
    assert result.success and reference.fun - reference.gap <= result.fun <= reference.fun + result.gap
    assert kernel_device.to_host(actual, np.float32).shape == IMAGE.shape
    assert_allclose(kernel_device.to_host(y, np.float32), IMAGE.astype(np.float32), rtol=0)
