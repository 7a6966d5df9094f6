"""Benchmarks on signals, images and low-rank matrices.

The accuracy is 1e-6 for signals and 1e-4 otherwise, against a reference certified to a thirtieth of that. A baseline
that takes an iteration count gets the smallest sufficient one, in factors of 1.4, and 40 s to find it. Images are
scikit-learn's sample photographs in grayscale, from 0 to 1, with noise of 0.1 and a weight of 0.1 unless the title
differs. For deblurring, PyProximal's primal-dual method gets proxkit's convolution and fixed step sizes. Robust PCA
has rank 10 and 5% outliers. Completion has rank 10, noise of 0.3, no offsets, and 0.15 of `alpha_max`.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.ndimage
import scipy.sparse as sp

from benchmarks import imaging_adapters as adapters
from benchmarks import r_adapters
from benchmarks.runner import BenchmarkCase, SolverAdapter, define_benchmark

ITERATION_COUNTS = [round(10 * 2 ** (half / 2)) for half in range(26)]


def make_signal(kind, n, seed=0):
    rng = np.random.default_rng(seed)
    if kind == "steps":
        return np.repeat(rng.standard_normal(n // 200), 200) + 0.3 * rng.standard_normal(n), 2.0
    return np.sin(np.linspace(0, 40, n)) + 1e-3 * rng.standard_normal(n), 1.0


def load_photograph(shape, noise=0.1, name="china.jpg"):
    """One of scikit-learn's two sample photographs, in grayscale and resampled."""
    from sklearn.datasets import load_sample_image

    gray = load_sample_image(name).mean(axis=2) / 255
    clean = scipy.ndimage.zoom(gray, np.divide(shape, gray.shape), order=1)
    return clean + noise * np.random.default_rng(0).standard_normal(shape)


def make_ball_volume(size):
    rng, squares = np.random.default_rng(0), np.linspace(-1, 1, size) ** 2
    return (squares + squares[:, None] + squares[:, None, None] < 0.5) + 0.1 * rng.standard_normal([size] * 3)


def make_ratings(shape, entry_count, rank=10):
    rng = np.random.default_rng(0)
    rows, columns = (rng.integers(size, size=entry_count) for size in shape)
    rank_one_terms = (rng.standard_normal(shape[0])[rows] * rng.standard_normal(shape[1])[columns] for _ in range(rank))
    return sp.coo_array(
        (sum(rank_one_terms) / rank**0.5 + 0.3 * rng.standard_normal(entry_count), (rows, columns)), shape
    )


def make_blurred_image(shape, weight, is_symmetric):
    kernel = np.exp(-(np.arange(-4, 5) ** 2) / 4.5)
    psf = np.outer(kernel, kernel) if is_symmetric else np.eye(7)[::-1] * np.linspace(1, 2, 7)
    psf /= psf.sum()
    return (
        scipy.ndimage.convolve(load_photograph(shape, 0), psf) + 0.01 * np.random.default_rng(0).standard_normal(shape),
        weight,
        psf,
    )


def make_low_rank(shape, rank, seed, outlier_fraction=0.0, noise=0.0):
    rng = np.random.default_rng(seed)
    table = rng.standard_normal((shape[0], rank)) @ rng.standard_normal((rank, shape[1])) / rank**0.5
    return (
        table
        + noise * rng.standard_normal(shape)
        + (rng.random(shape) < outlier_fraction) * rng.uniform(-10, 10, shape)
    )


def make_corrupted(shape, rank, outlier_fraction, seed=0):
    return make_low_rank(shape, rank, seed, outlier_fraction), max(shape) ** -0.5


def make_incomplete(shape, rank, observed_fraction, alpha_ratio, seed=0):
    table = make_low_rank(shape, rank, seed, noise=0.3)
    table[np.random.default_rng(seed + 1).random(shape) > observed_fraction] = np.nan
    return table, alpha_ratio * np.linalg.norm(np.nan_to_num(table), 2)


def compute_tv_objective(job, u, is_isotropic=True):
    y, weight, *psf = job
    u = np.reshape(u, y.shape)
    differences = np.array([np.diff(u, axis=axis, append=u.take([-1], axis)) for axis in range(u.ndim)])
    fitted = scipy.ndimage.convolve(u, psf[0]) if psf else u
    return (
        np.sum((fitted - y) ** 2) / 2
        + weight * (np.linalg.norm(differences, axis=0) if is_isotropic else np.abs(differences)).sum()
    )


def compute_rpca_objective(job, L):
    return np.linalg.svd(L, compute_uv=False).sum() + job[1] * np.abs(job[0] - L).sum()


def compute_completion_objective(job, Z):
    Z = Z[0] * Z[1] @ Z[2].T if isinstance(Z, tuple) else Z
    return np.nansum((job[0] - Z) ** 2) / 2 + job[1] * np.linalg.svd(Z, compute_uv=False).sum()


class Task(NamedTuple):
    solve: Callable
    compute_objective: Callable
    make_warm_up_job: Callable
    baselines: list[SolverAdapter]
    accuracy: float = 1e-4


TASKS = {
    "1-D": Task(adapters.denoise_isotropic, compute_tv_objective, lambda: make_signal("steps", 200_000),
                [SolverAdapter("Condat 2013", adapters.solve_condat_2013),
                 SolverAdapter("Condat 2017", adapters.solve_condat_2017)], accuracy=1e-6),
    "isotropic": Task(adapters.denoise_isotropic, compute_tv_objective, lambda: (load_photograph((32, 32)), 0.1),
                      [SolverAdapter("PyProximal", adapters.solve_pyproximal_dual, ITERATION_COUNTS),
                       SolverAdapter("scikit-image", adapters.solve_chambolle, ITERATION_COUNTS)]),
    "anisotropic": Task(adapters.denoise_anisotropic, functools.partial(compute_tv_objective, is_isotropic=False),
                        lambda: (load_photograph((32, 32)), 0.1),
                        [SolverAdapter("proxTV", adapters.solve_prox_tv, [2, 3, 4, 5, 6, 8, *ITERATION_COUNTS])]),
    "deblur": Task(adapters.deblur_image, compute_tv_objective, lambda: make_blurred_image((32, 32), 0.01, True),
                   [SolverAdapter("PyProximal", adapters.solve_pyproximal_deblur, ITERATION_COUNTS)]),
    "rpca": Task(adapters.fit_robust_pca, compute_rpca_objective, lambda: make_corrupted((200, 100), 3, 0.05),
                 [SolverAdapter("pyrpca", adapters.solve_pyrpca, [10.0 ** (-k / 2) for k in range(4, 25)])]),
    "completion": Task(adapters.fit_completion, compute_completion_objective,
                       lambda: make_incomplete((60, 50), 2, 0.5, 0.2),
                       [*r_adapters.SOFT_IMPUTE,
                        SolverAdapter("PyProximal", adapters.solve_pyproximal_completion, ITERATION_COUNTS)]),
}  # fmt: skip


def _build_case(kind, make_job):
    task, job = TASKS[kind], make_job()
    reference_tol = task.accuracy / 30
    get_optimum = functools.cache(lambda: task.compute_objective(job, task.solve(job, reference_tol)))

    def compute_error(solution):
        relative_error = task.compute_objective(job, solution) / get_optimum() - 1
        assert not relative_error < -task.accuracy / 20, "a solution is better than the reference's gap allows"
        return relative_error + reference_tol  # An upper bound, since the reference has an error too.

    proxkit, warm_up_job = SolverAdapter("proxkit", task.solve, [task.accuracy * 29 / 30]), task.make_warm_up_job()
    return BenchmarkCase(job, compute_error, proxkit, task.baselines, warm_up_job, task.accuracy, search_timeout=40.0)


_define_case = functools.partial(define_benchmark, _build_case)
BENCHMARKS = [
    _define_case("TV 1-D, steps, 2 million", 1.3, "1-D", lambda: make_signal("steps", 2_000_000)),
    _define_case("TV 1-D, smooth, 2 million", 1.3, "1-D", lambda: make_signal("smooth", 2_000_000)),
    _define_case("TV 1-D, second: a random walk, 1 million", 1.3, "1-D",
                 lambda: (make_signal("steps", 10**6)[0].cumsum(), 50.0)),
    _define_case("TV 1-D, light: noise at weight 0.1", 1, "1-D", lambda: (make_signal("steps", 2_000_000)[0], 0.1)),
    _define_case("TV isotropic, 512 x 512", 50, "isotropic", lambda: (load_photograph((512, 512)), 0.1)),
    _define_case("TV isotropic, second: 400 x 600, weight 0.07", 50, "isotropic",
                 lambda: (load_photograph((400, 600), 0.05, "flower.jpg"), 0.07)),
    _define_case("TV isotropic, light: weight 0.02", 2, "isotropic", lambda: (load_photograph((512, 512)), 0.02)),
    _define_case("TV isotropic, heavy: weight 0.5, 256 x 256", 2, "isotropic",
                 lambda: (load_photograph((256, 256)), 0.5)),
    _define_case("TV anisotropic, 512 x 512", 5, "anisotropic", lambda: (load_photograph((512, 512)), 0.1)),
    _define_case("TV anisotropic, second: 400 x 600, weight 0.05", 5, "anisotropic",
                 lambda: (load_photograph((400, 600), 0.05, "flower.jpg"), 0.05)),
    _define_case("TV anisotropic, heavy: weight 1", 2, "anisotropic", lambda: (load_photograph((512, 512)), 1.0)),
    _define_case("Deblur, 256 x 256, Gaussian", 2, "deblur", lambda: make_blurred_image((256, 256), 0.003, True)),
    _define_case("Deblur, 256 x 256, slanted streak", 2, "deblur",
                 lambda: make_blurred_image((256, 256), 0.003, False)),
    _define_case("Robust PCA, 3,000 x 500", 4, "rpca", lambda: make_corrupted((3000, 500), 10, 0.05)),
    _define_case("Robust PCA, second: 600 x 800, rank 30", 4, "rpca",
                 lambda: make_corrupted((600, 800), 30, 0.1, seed=1)),
    _define_case("Completion, 1,000 x 700, 10% observed", 8, "completion",
                 lambda: make_incomplete((1000, 700), 10, 0.1, 0.15)),
    _define_case("Completion, second: 500 x 600, 20%", 8, "completion",
                 lambda: make_incomplete((500, 600), 20, 0.2, 0.1, 2)),
]  # fmt: skip
