"""Solver adapters for quantile regression and the hinge-loss SVM, whose ``C`` is ``1 / (n alpha)``."""

import numpy as np
import scipy.sparse as sp

from benchmarks.linear_models import center_data, fit_proxkit, read_solution


def _compute_c(job):
    return 1 / (len(job.y) * job.alphas[0])


def make_estimator(job, tol):
    import proxkit as pk

    if job.model == "svm":
        penalty = "l1" if job.l1_ratio else "l2"
        return pk.LinearSVC(penalty=penalty, C=_compute_c(job), fit_intercept=job.fit_intercept, tol=tol)
    return pk.QuantileRegressor(quantile=job.quantile, alpha=job.alphas[0], tol=tol)


def solve_proxkit(job, tol):
    return fit_proxkit(make_estimator(job, tol), job)


def solve_lasso_path(job, _):
    import proxkit as pk

    pk.fit_path(pk.Lasso(tol=1e-6), job.X, job.y, eps=job.alphas[-1] / job.alphas[0])


def build_augmented_data(job):
    """An L1 penalty becomes extra rows: the pinball losses of t and -t add up to |t|, and at the median are equal."""
    (n, p), X, y = job.X.shape, np.c_[np.ones(len(job.y)), job.X], job.y
    if not job.alphas[0]:
        return X, y
    penalty = n * job.alphas[0] * np.eye(p, p + 1, 1)
    penalty_rows = 2 * penalty if job.quantile == 0.5 else np.r_[penalty, -penalty]
    return np.r_[X, penalty_rows], np.r_[y, np.zeros(len(penalty_rows))]


def solve_pinball(method, job, gap):
    from pinball.linear.solvers import get_solver

    np.random.seed(0)  # noqa: NPY002 - pfn samples from the global generator.
    n, (X, y) = len(job.y), build_augmented_data(job)
    coef = get_solver(method).solve(X, y, job.quantile, eps=gap * n * job.y.std()).coefficients  # An absolute gap.
    return coef[None, 1:], coef[:1]


def solve_statsmodels(job, tol):
    from statsmodels.regression.quantile_regression import QuantReg

    coef = QuantReg(*build_augmented_data(job)[::-1]).fit(job.quantile, vcov="iid", p_tol=tol, max_iter=10_000).params
    return coef[None, 1:], coef[:1]


def solve_highs(job, _):
    from sklearn.linear_model import QuantileRegressor

    return read_solution(
        QuantileRegressor(quantile=job.quantile, alpha=job.alphas[0], solver="highs-ipm").fit(job.X, job.y)
    )


def _solve_with_constant_column(solve, job, tol):
    """For solvers that penalize the intercept: center X, and add a constant column that grows as tol decreases."""
    if not job.fit_intercept:
        return solve(job.X, job, tol)[None], np.zeros(1)
    X, _, mean, _ = center_data(job, "C")
    constant = np.full((len(job.y), 1), tol**-0.25 / _compute_c(job) ** 0.5)
    coef = solve(sp.hstack([X, sp.csr_matrix(constant)], "csr") if sp.issparse(X) else np.c_[X, constant], job, tol)
    return coef[None, :-1], coef[-1] * constant[0] - (0 if sp.issparse(X) else coef[:-1] @ mean)


def _fit_liblinear(X, job, tol):
    from sklearn.svm import LinearSVC

    model = LinearSVC(C=_compute_c(job), loss="hinge", fit_intercept=False, tol=tol, max_iter=10**8, random_state=0)
    return model.fit(X, job.y).coef_[0]


def _fit_rehline(X, job, tol):
    from rehline import ReHLine_solver

    slopes = _compute_c(job) * (1.0 - 2 * job.y[None])
    return ReHLine_solver(X, slopes, np.abs(slopes), tol=tol, max_iter=10**8, verbose=0).beta


def solve_liblinear(job, tol):
    return _solve_with_constant_column(_fit_liblinear, job, tol)


def solve_rehline(job, tol):
    return _solve_with_constant_column(_fit_rehline, job, tol)


def solve_libsvm(job, tol):
    from sklearn.svm import SVC

    n, p = job.X.shape
    if n > p:
        model = SVC(C=_compute_c(job), kernel="linear", tol=tol, cache_size=1000).fit(job.X, job.y)
        return model.coef_, model.intercept_
    X, _, mean, _ = center_data(job, "C")  # libsvm stores the kernel in float32, where offsets lose precision.
    kernel = (X @ X.T).toarray() if sp.issparse(X) else X @ X.T
    model = SVC(C=_compute_c(job), kernel="precomputed", tol=tol, cache_size=1000).fit(kernel, job.y)
    coef = model.dual_coef_ @ X[model.support_]
    return coef, model.intercept_ - (0 if sp.issparse(X) else coef @ mean)
