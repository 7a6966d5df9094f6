"""The rows of the GPU benchmark: data, public calls, PyProximal's solvers, and objectives that do not use proxkit.

``fraction`` scales the number of entries. An objective takes float64 arrays of any one library.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace

import proxkit as pk
from benchmarks import imaging


class Workload(NamedTuple):
    title: str
    target_seconds: float  # On one H100.
    accuracy: float
    make_data: Callable  # (fraction) -> arrays and floats; the first array gives the size
    solve: Callable  # (*data, tol) -> a tuple of arrays and floats
    compute_objective: Callable  # (*data, *solution) -> one objective, or one per alpha
    make_baseline: Callable | None = None  # (*data) -> a function from an iteration count to a solution
    solve_reference: Callable | None = None  # (*data, tol, *solution), if the problem depends on the solution


def scale_shape(shape, fraction):
    return tuple(max(round(length * fraction ** (1 / len(shape))), 12) for length in shape)


def make_noisy_image(fraction):
    return imaging.load_photograph(scale_shape((2048, 2048), fraction)).astype(np.float32), 0.1


def make_noisy_volume(fraction):
    return imaging.make_ball_volume(scale_shape((256,) * 3, fraction)[0]).astype(np.float32), 0.1


def make_blurred_image(fraction):
    y, weight, psf = imaging.make_blurred_image(scale_shape((1024, 1024), fraction), 0.003, is_symmetric=True)
    return y.astype(np.float32), weight, psf


def make_lasso_data(fraction):
    rng = np.random.default_rng(0)
    A = rng.standard_normal(scale_shape((10_000, 20_000), fraction))
    support_size = max(len(A) // 20, 1)
    b = A[:, :support_size] @ rng.standard_normal(support_size) + rng.standard_normal(len(A))
    return A, b, 0.02 * float(np.abs(b @ A).max())


def make_regression_data(fraction):
    """The features have a correlation of 0.2, and a tenth of them are in the model."""
    rng, (row_count, column_count) = np.random.default_rng(0), scale_shape((200_000, 500), fraction)
    X = rng.standard_normal((row_count, column_count))
    X += 0.5 * rng.standard_normal((row_count, 1))
    coef = rng.standard_normal(column_count // 10)
    return X, X[:, : len(coef)] @ coef * (2 / len(coef) ** 0.5) + rng.logistic(size=row_count)


def make_classification_data(fraction):
    X, y = make_regression_data(fraction)
    return X, (y > 0).astype(np.float64)


def make_corrupted_matrix(fraction):
    shape = scale_shape((10_000, 1000), fraction)
    return imaging.make_corrupted(shape, min(10, shape[1] // 10), 0.05)


def make_incomplete_matrix(fraction):
    shape = scale_shape((2000, 1400), fraction)
    observed_fraction = min(max(0.1, 30 / shape[1]), 0.8)  # A small matrix needs more to determine its factors.
    matrix, alpha = imaging.make_incomplete(shape, min(10, shape[1] // 10), observed_fraction, 0.15)
    return matrix, float(alpha)


def denoise_image(y, weight, tol):
    return (pk.denoise_tv(y, weight, tol=tol),)


def deblur_image(y, weight, psf, tol):
    return (pk.deblur(y, psf, weight, tol=tol),)


def solve_lasso(A, b, weight, tol):
    return (pk.minimize(pk.LeastSquares(A, b) + weight * pk.L1(), tol=tol).x,)


def fit_lasso_cv(X, y, tol):
    model = pk.LassoCV(tol=tol).fit(X, y)
    return model.alpha_, model.coef_, model.intercept_


def refit_lasso(X, y, tol, alpha, *_):
    model = pk.Lasso(float(alpha), tol=tol).fit(X, y)
    return alpha, model.coef_, model.intercept_


def fit_logistic_path(X, y, tol):
    path = pk.fit_path(pk.LogisticLasso(standardize=False, tol=tol), X, y)
    return path.alphas, path.coefs, path.intercepts


def fit_robust_pca(M, alpha, tol):
    return (pk.RobustPCA(alpha, tol=tol).fit(M).low_rank_,)


def fit_completion(M, alpha, tol):
    return (pk.MatrixCompletion(alpha, center=False, tol=tol).fit(M).reconstruct(),)


def compute_total_variation(u):
    xp = array_namespace(u)
    squares = xp.zeros_like(u)
    for axis in range(u.ndim):
        squares[(slice(None),) * axis + (slice(-1),)] += xp.diff(u, axis=axis) ** 2
    return xp.sum(xp.sqrt(squares))


def blur_symmetrically(u, psf):
    """Convolve with reflected boundaries. ``psf`` is square, symmetric and of rank one, so the map is self-adjoint."""
    xp, taps, radius = array_namespace(u), psf.sum(axis=0), len(psf) // 2
    for _ in range(2):
        padded = xp.concat([xp.flip(u[:radius], axis=0), u, xp.flip(u[-radius:], axis=0)])
        u = sum(taps[k] * padded[k : k + len(u)] for k in range(len(taps))).T
    return u


def compute_denoising_objective(y, weight, u):
    return ((u - y) ** 2).sum() / 2 + weight * compute_total_variation(u)


def compute_deblurring_objective(y, weight, psf, u):
    return ((blur_symmetrically(u, psf) - y) ** 2).sum() / 2 + weight * compute_total_variation(u)


def compute_lasso_objective(A, b, weight, x):
    return ((A @ x - b) ** 2).sum() / 2 + weight * abs(x).sum()


def compute_regression_objective(X, y, alpha, coef, intercept):
    return ((X @ coef + intercept - y) ** 2).mean() / 2 + alpha * abs(coef).sum()


def compute_logistic_objectives(X, y, alphas, coefs, intercepts):
    xp, predictions = array_namespace(X), X @ coefs.T + intercepts
    losses = xp.logaddexp(xp.zeros_like(predictions), predictions) - y[:, None] * predictions
    return losses.mean(axis=0) + alphas * abs(coefs).sum(axis=1)


def compute_robust_pca_objective(M, alpha, L):
    return array_namespace(L).linalg.svdvals(L).sum() + alpha * abs(M - L).sum()


def compute_completion_objective(M, alpha, Z):
    xp = array_namespace(Z)
    return ((M - Z)[~xp.isnan(M)] ** 2).sum() / 2 + alpha * xp.linalg.svdvals(Z).sum()


def make_denoising_baseline(y, weight):
    import pylops
    import pyproximal

    gradient = pylops.Gradient(y.shape, kind="forward", dtype=y.dtype)
    terms = pyproximal.L2(b=y.ravel()), pyproximal.L21(y.ndim, weight), gradient
    solve, steps = pyproximal.optimization.primaldual.PrimalDual, (0.02, 0.99 / (4 * y.ndim * 0.02))
    return lambda count: (solve(*terms, y.ravel(), *steps, niter=count).reshape(y.shape),)


def make_deblurring_baseline(y, weight, psf):
    """PyLops has no reflective boundary, so the blur is the benchmark's own."""
    import pylops
    import pyproximal

    def apply_blur(u):
        return blur_symmetrically(u.reshape(y.shape), psf).ravel()

    blur = pylops.FunctionOperator(apply_blur, apply_blur, y.size)
    operator = pylops.VStack([blur, pylops.Gradient(y.shape, kind="forward")])
    terms = pyproximal.VStack([pyproximal.L2(b=y.ravel()), pyproximal.L21(2, weight)], nn=[y.size, 2 * y.size])
    solve, step, x0 = pyproximal.optimization.primaldual.PrimalDual, 0.02 / weight, y.ravel().astype(np.float64)
    arguments = pyproximal.Box(-math.inf, math.inf), terms, operator, x0, step, 0.1 / step
    return lambda count: (solve(*arguments, niter=count).reshape(y.shape),)


def make_lasso_baseline(A, b, weight):
    import pylops
    import pyproximal

    step = 1 / pk.LeastSquares(A, b).get_gradient_lipschitz_constant()  # Not timed, in the baseline's favor.
    # As a plain operator, since for a matrix it would form A'A, which only its prox needs.
    terms = pyproximal.L2(pylops.FunctionOperator(A.dot, A.T.dot, *A.shape), b), pyproximal.L1(weight)
    solve = pyproximal.optimization.primal.ProximalGradient
    return lambda count: (solve(*terms, A[0] * 0, tau=step, niter=count, acceleration="fista"),)


def make_robust_pca_baseline(M, alpha):
    """ADMM with the step size of Candes, Li, Ma and Wright (2011)."""
    import pyproximal

    terms = pyproximal.Nuclear(M.shape), pyproximal.L1(alpha, g=M.ravel())
    solve, step = pyproximal.optimization.primal.ADMM, 4 * float(abs(M).mean())
    return lambda count: (solve(*terms, M.ravel() * 0, step, niter=count)[0].reshape(M.shape),)


def make_completion_baseline(M, alpha):
    import pylops
    import pyproximal

    xp = array_namespace(M)
    observed_mask, values = ~xp.isnan(M).ravel(), xp.where(xp.isnan(M), 0.0, M).ravel()
    terms = pyproximal.L2(pylops.Diagonal(1.0 * observed_mask), values), pyproximal.Nuclear(M.shape, alpha)
    solve = pyproximal.optimization.primal.ProximalGradient
    return lambda count: (solve(*terms, values * 0, tau=1.0, niter=count, acceleration="fista").reshape(M.shape),)


WORKLOADS = {
    "denoise-2d": Workload("`denoise_tv`", 0.015, 1e-4, make_noisy_image, denoise_image,
                           compute_denoising_objective, make_denoising_baseline),
    "denoise-3d": Workload("`denoise_tv`", 0.06, 1e-4, make_noisy_volume, denoise_image,
                           compute_denoising_objective, make_denoising_baseline),
    "deblur": Workload("`deblur`", 0.2, 1e-4, make_blurred_image, deblur_image,
                       compute_deblurring_objective, make_deblurring_baseline),
    "lasso": Workload("Lasso by `minimize`", 0.02, 1e-6, make_lasso_data, solve_lasso,
                      compute_lasso_objective, make_lasso_baseline),
    "lasso-cv": Workload("`LassoCV`", 0.2, 1e-6, make_regression_data, fit_lasso_cv,
                         compute_regression_objective, solve_reference=refit_lasso),
    "logistic-path": Workload("Logistic path", 0.8, 1e-6, make_classification_data, fit_logistic_path,
                              compute_logistic_objectives),
    "robust-pca": Workload("`RobustPCA`", 0.25, 1e-4, make_corrupted_matrix, fit_robust_pca,
                           compute_robust_pca_objective, make_robust_pca_baseline),
    "completion": Workload("`MatrixCompletion`", 0.3, 1e-4, make_incomplete_matrix, fit_completion,
                           compute_completion_objective, make_completion_baseline),
}  # fmt: skip
