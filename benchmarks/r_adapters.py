"""Solver adapters for R's glmnet, quantreg, softImpute and glassoFast.

Each returns a function that fetches the solution, so that the worker times only the call in R.
"""

import functools

import numpy as np

from benchmarks.imaging_adapters import fit_completion
from benchmarks.linear_models import build_tolerances
from benchmarks.quantile_svm_adapters import build_augmented_data
from benchmarks.r_process import GLASSO_RSCRIPT, prepare_r_job
from benchmarks.runner import SolverAdapter

# glmnet would end a path early at its default limits on the deviance.
_GLMNET_SETUP = """library(glmnet); glmnet.control(fdev = 0, devmax = 1); \
tweedie <- function(p) quasi("log", list(name = "tweedie", varfun = function(mu) mu^p, \
validmu = function(mu) all(mu > 0), initialize = expression({n <- rep(1, nobs); mustart <- y + 0.1 * (y == 0)}), \
dev.resids = function(y, mu, wt) 2 * wt * (y^(2 - p) / (1 - p) / (2 - p) - y * mu^(1 - p) / (1 - p) + mu^(2 - p) / (2 - p))))\
"""  # noqa: E501
_GLMNET_FAMILIES = {"lasso": '"gaussian"', "logistic": '"binomial"', "poisson": '"poisson"', "cox": '"cox"'}


def _get_regression_arrays(job):
    return {"X": job.X, "y": job.y, "alphas": job.alphas}


def _get_quantile_arrays(job):
    return dict(zip("Xy", build_augmented_data(job), strict=True))


def _get_completion_arrays(job):
    """softImpute gets a limit just above the rank of the solution, which a user would have to search for."""
    (rows, columns), rank = np.nonzero(~np.isnan(job[0])), len(fit_completion(job, 1e-4)[1])
    return {
        "entries": np.c_[rows + 1, columns + 1, job[0][rows, columns]],
        "max_rank": min(rank + 5, *job[0].shape) - 1,
    }


def _get_covariance_arrays(job):
    return {"X": job[0]}


def solve_glmnet(arguments, tol):
    job, process = arguments
    family = _GLMNET_FAMILIES.get(job.model) or ('Gamma("log")' if job.power == 2 else f"tweedie({job.power})")
    response = "survival::Surv(y[, 1], y[, 2])" if job.model == "cox" else "y"
    control = f"list(thresh = {tol}, maxit = 1e8, epsnr = {min(100 * tol, 1e-6)}, mxitnr = 200)"
    process.run_code(
        f"fit <- glmnet(X, {response}, {family}, alpha = {job.l1_ratio}, lambda = alphas, standardize = FALSE, "
        f"control = {control})"
    )
    intercepts = "0 * fit$lambda" if job.model == "cox" else "fit$a0"
    return lambda: (process.fetch_matrix("fit$beta").T, process.fetch_matrix(intercepts))


def solve_quantreg(method, arguments, gap):
    job, process = arguments
    scale = len(job.y) * job.y.std()  # eps is an absolute gap, and must be less than the quantile.
    process.run_code(f"set.seed(0); fit <- rq.fit.{method}(X, y / {scale}, {job.quantile}, eps = {gap})")
    return lambda: ((coef := scale * process.fetch_matrix("fit$coefficients").T)[:, 1:], coef[:, 0])


def solve_soft_impute(method, arguments, tol):
    (_, alpha), process = arguments
    process.run_code(
        "set.seed(0); x <- Incomplete(entries[, 1], entries[, 2], entries[, 3]); "
        f'fit <- softImpute(x, max_rank, {alpha}, "{method}", thresh = {tol}, maxit = 5000)'
    )
    return lambda: (process.fetch_matrix("fit$u"), process.fetch_matrix("fit$d").T, process.fetch_matrix("fit$v"))


def solve_glasso_fast(arguments, tol):
    (_, alpha), process = arguments
    covariance = "crossprod(scale(X, scale = FALSE)) / nrow(X)"
    process.run_code(f"fit <- glassoFast({covariance}, {alpha} * (1 - diag(ncol(X))), thr = {tol})")
    return lambda: process.fetch_matrix("fit$wi")


def _make_adapter(name, solve, first_exponent, setup_code, get_arrays, **options):
    prepare = functools.partial(prepare_r_job, setup_code=setup_code, get_arrays=get_arrays, **options)
    return SolverAdapter(name, solve, build_tolerances(first_exponent), prepare=prepare)


GLMNET = _make_adapter("R glmnet", solve_glmnet, 5, _GLMNET_SETUP, _get_regression_arrays)
QUANTREG = [
    _make_adapter(
        f"quantreg {method}", functools.partial(solve_quantreg, method), 5, "library(quantreg)", _get_quantile_arrays
    )
    for method in ("pfn", "fnb")
]
SOFT_IMPUTE = [
    _make_adapter(
        f"softImpute {method}",
        functools.partial(solve_soft_impute, method),
        3,
        "library(softImpute)",
        _get_completion_arrays,
    )
    for method in ("als", "svd")
]
GLASSO_FAST = _make_adapter(
    "glassoFast", solve_glasso_fast, 1, "library(glassoFast)", _get_covariance_arrays, rscript=GLASSO_RSCRIPT
)
