"""The job, the objective and the adapter helpers that the linear-model suites share.

An adapter takes ``(job, setting)`` and returns ``(coefs, intercepts)``, one row per alpha, with the outputs
concatenated. A cross-validation returns them for its final fit, followed by the index of the selected alpha.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from joblib import Parallel, delayed
from scipy.special import logsumexp, xlogy
from threadpoolctl import ThreadpoolController

from benchmarks.runner import BenchmarkCase, SolverAdapter

ADELIE_PYTHON = ".venv-adelie/bin/python"
SEARCH_TIMEOUT = 15.0  # Seconds, for suites in which even the first baseline may never reach the accuracy.


class Job(NamedTuple):
    kind: str  # "path", "fit" or "cv".
    X: Any
    y: np.ndarray  # Classes are 0, 1, ...
    alphas: np.ndarray
    l1_ratio: float = 1.0
    folds: Any = None
    model: str = "lasso"
    group_size: int = 1
    quantile: float = 0.5
    fit_intercept: bool = True
    power: float = 2.0  # Of the Tweedie loss.
    sorted_weights: np.ndarray | None = None  # If set, the penalty is the sorted L1 norm.

    @property
    def response_matrix(self):
        """The response with one column per output."""
        return np.eye(self.y.max() + 1)[self.y] if self.model == "multinomial" else self.y.reshape(len(self.y), -1)


def _compute_squared_loss(scores, y, _):
    return ((scores - y) ** 2).sum(axis=-1, keepdims=True) / 2


def _compute_tweedie_loss(scores, y, job):
    if (p := job.power) == 2:
        return scores - np.log(y) + y * np.exp(-scores) - 1
    return (
        y ** (2 - p) / (1 - p) / (2 - p) - y * np.exp((1 - p) * scores) / (1 - p) + np.exp((2 - p) * scores) / (2 - p)
    )


def _compute_cox_loss(scores, y, _):
    """The terms of the negative log partial likelihood, in the order of decreasing time. There are no ties."""
    order = np.argsort(-y[:, 0, 0])
    return y[order, :, 1:] * (np.logaddexp.accumulate(scores[order]) - scores[order])


LOSSES = {  # Of scores with axes (rows, alphas, outputs).
    "lasso": _compute_squared_loss,
    "group": _compute_squared_loss,
    "multi-task": _compute_squared_loss,
    "logistic": lambda scores, y, _: np.logaddexp(0, (1 - 2 * y) * scores),
    "multinomial": lambda scores, y, _: logsumexp(scores - (y * scores).sum(-1, keepdims=True), -1, keepdims=True),
    "poisson": lambda scores, y, _: np.exp(scores) - y * scores + (xlogy(y, y) - y),
    "tweedie": _compute_tweedie_loss,
    "cox": _compute_cox_loss,
    "quantile": lambda scores, y, job: np.maximum(job.quantile * (y - scores), (job.quantile - 1) * (y - scores)),
    "svm": lambda scores, y, _: np.maximum(0, 1 + (1 - 2 * y) * scores),
}


def compute_losses(job, coefs, intercepts):
    """The mean loss at each alpha."""
    alpha_count, feature_count = coefs.shape[0], job.X.shape[1]
    coefs = sp.csr_array(coefs.reshape(-1, feature_count))
    support = np.unique(coefs.indices)
    X, coefs = (job.X, coefs) if 4 * len(support) > feature_count else (job.X[:, support], coefs[:, support])
    scores = (X @ coefs.toarray().T).reshape(len(job.y), alpha_count, -1) + np.reshape(intercepts, (alpha_count, -1))
    return LOSSES[job.model](scores, job.response_matrix[:, None], job).mean(axis=0)[:, 0]


def compute_objectives(job, coefs, intercepts, index=slice(None)):
    coefs, alphas = sp.coo_array(coefs), np.atleast_1d(job.alphas[index])
    if coefs.shape[0] != len(alphas):  # A baseline ended its path early.
        return np.full(len(alphas), np.inf)
    blocks = coefs.col % job.X.shape[1] if job.model == "multi-task" else coefs.col // job.group_size
    squares = sp.csr_array((coefs.data**2, (coefs.row, blocks)), coefs.shape)
    norms = job.group_size**0.5 * squares.sqrt().sum(axis=1)
    if job.sorted_weights is not None:
        norms = np.sort(np.abs(coefs.toarray()))[:, ::-1] @ job.sorted_weights
    penalties = job.l1_ratio * norms + (1 - job.l1_ratio) * squares.sum(axis=1) / 2
    return compute_losses(job, coefs, intercepts) + alphas * penalties


def build_alphas(job, min_ratio):
    """A path down to ``min_ratio`` times ``alpha_max``, or that last alpha alone for one fit."""
    (n, p), y = job.X.shape, job.response_matrix
    derivatives = job.quantile - (y < np.quantile(y, job.quantile)) if job.model == "quantile" else y
    gradient = job.X.T @ (derivatives - derivatives.mean(axis=0)) / n
    blocks = gradient if job.model == "multi-task" else gradient.reshape(-1, job.group_size)
    alpha_max = np.linalg.norm(blocks, axis=1).max() / (job.group_size**0.5 * job.l1_ratio)
    min_ratio = (1e-2 if p > n else 1e-3) if min_ratio is None else min_ratio
    return alpha_max * (np.array([min_ratio]) if job.kind == "fit" else np.geomspace(1, min_ratio, 100))


def build_case(job, warm_up_job, solve_proxkit, baselines, reference_tol, search_timeout=SEARCH_TIMEOUT):
    path_job = job._replace(kind="path") if job.kind == "cv" else job
    get_optimum = functools.cache(lambda: compute_objectives(path_job, *solve_proxkit(path_job, reference_tol)))

    def compute_error(solution):
        index = solution[2] if len(solution) > 2 else slice(None)
        errors = compute_objectives(job, *solution) / get_optimum()[index] - 1
        assert not errors.min() < -10 * reference_tol, "a solution is better than the reference's duality gap allows"
        return errors.max()

    proxkit = SolverAdapter("proxkit", solve_proxkit, [1e-6])
    case = BenchmarkCase(job, compute_error, proxkit, baselines, warm_up_job, search_timeout=search_timeout)
    return case._replace(calibration_case=case._replace(job=path_job)) if job.kind == "cv" else case


def select_adapters(adapters, names):
    return [next(adapter for adapter in adapters if adapter.name == name) for name in names]


def build_tolerances(first_exponent):
    return [10.0 ** (-half / 2) for half in range(2 * first_exponent, 33)]


def read_solution(model):
    return model.coef_.reshape(1, -1), np.ravel(model.intercept_)


def read_cv_solution(model, job):
    return *read_solution(model), int(np.abs(job.alphas - model.alpha_).argmin())


def fit_proxkit(model, job):
    import proxkit as pk

    if job.kind == "path":
        result = pk.fit_path(model, job.X, job.y, job.alphas)
        return result.coefs, result.intercepts
    model.fit(job.X, job.y)
    return read_cv_solution(model, job) if job.kind == "cv" else read_solution(model)


def center_data(job, order="F"):
    """Return X, y and their means, for path functions without an intercept. A sparse X is not centered."""
    mean, y_mean = np.ravel(job.X.mean(axis=0)), job.y.mean(axis=0)
    return job.X if sp.issparse(job.X) else np.subtract(job.X, mean, order=order), job.y - y_mean, mean, y_mean


def get_offset_options(X, mean):
    """Return the options with which scikit-learn and celer center sparse columns implicitly."""
    return {"X_offset": mean, "X_scale": np.ones_like(mean)} if sp.issparse(X) else {}


@functools.cache
def _get_blas():
    return ThreadpoolController().select(user_api="blas").lib_controllers[0]


def fit_grpnet(job, family, alphas, tol, **options):
    import adelie as ad

    thread_count = _get_blas().num_threads  # Follows the BLAS thread count, which the runner calibrates.
    if sp.issparse(job.X):
        X = ad.matrix.sparse(sp.csc_matrix(job.X), n_threads=thread_count)
    else:
        X = ad.matrix.dense(np.asfortranarray(job.X), n_threads=thread_count)
    state = ad.grpnet(
        X, family, alpha=job.l1_ratio, lmda_path=alphas, tol=tol, early_exit=False, adev_tol=1.0,
        max_iters=10_000_000, n_threads=thread_count, progress_bar=False, **options,
    )  # fmt: skip
    return state.betas, state.intercepts


def _compute_fold_losses(solve_path, job, setting, train, test):
    solution = solve_path(job._replace(X=job.X[train], y=job.y[train], kind="path"), setting)
    return compute_losses(job._replace(X=job.X[test], y=job.y[test]), *solution)


def _solve_or_cross_validate(solve_path, job, setting):
    if job.kind != "cv":
        return solve_path(job, setting)
    scores = Parallel(2)(delayed(_compute_fold_losses)(solve_path, job, setting, *fold) for fold in job.folds)
    best_index = int(np.mean(scores, axis=0).argmin())
    coefs, intercepts = solve_path(job._replace(alphas=job.alphas[: best_index + 1], kind="path"), setting)
    return coefs[-1:], intercepts[-1:], best_index


def add_cross_validation(solve_path):
    """Extend a path function to cross-validate on the job's folds and alphas, two folds at a time.

    The built-in cross-validations of these libraries do the same work, but do not accept both folds and alphas.
    """
    return functools.partial(_solve_or_cross_validate, solve_path)
