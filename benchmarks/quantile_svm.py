"""Benchmarks of quantile regression and the hinge-loss SVM. The reference of one fit is certified to 1e-10.

`fn` and `pfn` are pinball-qr's Frisch-Newton solvers, without and with preprocessing. They get an L1 penalty as extra
rows. That penalty is 0.05 of `alpha_max`, and 0.01 on the second input. The noise follows Student's t with three
degrees of freedom. R's quantreg has the same two solvers. The paths on one-hot data end at 0.01 of `alpha_max`, and are
compared with proxkit's own lasso path over the same range.

The SVM has `C = 1` and no intercept, unless the title differs. Real data is not scaled, so it gets the default `C` of
`_build_svm_job`. libsvm gets a precomputed kernel if columns outnumber rows. liblinear and ReHLine penalize the
intercept, so their constant column grows as their tolerance decreases.
"""

import functools

import numpy as np
import scipy.sparse as sp

from benchmarks import quantile_svm_adapters as adapters
from benchmarks import r_adapters
from benchmarks.data import (
    LABELED_SETS,
    binarize_labels,
    load_housing,
    make_dense,
    make_heavy_tailed,
    make_one_hot,
    make_text,
)
from benchmarks.linear_models import Job, build_alphas, build_case, build_tolerances, select_adapters
from benchmarks.runner import SolverAdapter, define_benchmark

BASELINES = [
    SolverAdapter("pfn", functools.partial(adapters.solve_pinball, "pfn"), build_tolerances(5)),
    SolverAdapter("fn", functools.partial(adapters.solve_pinball, "fn"), build_tolerances(5)),
    SolverAdapter("statsmodels", adapters.solve_statsmodels, build_tolerances(2)),
    SolverAdapter("scikit-learn", adapters.solve_highs),
    SolverAdapter("liblinear", adapters.solve_liblinear, build_tolerances(1)),
    SolverAdapter("ReHLine", adapters.solve_rehline, build_tolerances(2)),
    SolverAdapter("libsvm", adapters.solve_libsvm, build_tolerances(2)),
]


def _build_quantile_job(X, y, quantile, min_ratio=0.0):
    job = Job("fit", X, y, None, model="quantile", quantile=quantile)
    return job._replace(alphas=build_alphas(job, min_ratio))


def _build_svm_job(X, y, C=None, fit_intercept=False):
    """The default ``C`` is the reciprocal of the mean squared norm of the centered rows."""
    variances = (X.multiply(X) if sp.issparse(X) else X**2).mean(axis=0) - np.square(X.mean(axis=0))
    alpha = (variances.sum() if C is None else 1 / C) / len(y)
    return Job("fit", *binarize_labels(X, y), np.array([alpha]), l1_ratio=0.0, model="svm", fit_intercept=fit_intercept)


def _build_case(make_job, make_data, baseline_names, **options):
    job, baselines = make_job(*make_data(), **options), select_adapters(BASELINES, baseline_names.split())
    X, y = make_text(200, 2500, word_count=20, support=5) if sp.issparse(job.X) else make_dense(200, 10, support=5)
    baselines += r_adapters.QUANTREG if job.model == "quantile" else []
    return build_case(job, make_job(X, y, **options), adapters.solve_proxkit, baselines, reference_tol=1e-10)


def _build_path_job(model, X, y):
    import proxkit as pk

    job = Job("path", X, binarize_labels(X, y)[1] if model == "svm" else y, [1.0], model=model)
    alpha_max = pk.fit_path(adapters.make_estimator(job, 1e-6), X, job.y, 1).alphas[0]
    return job._replace(alphas=alpha_max * np.geomspace(1, 0.01, 100))


def _build_path_case(model, level_count, factor_count):
    """The baseline solves another problem, so it has no error."""
    job, warm_up_job = (
        _build_path_job(model, *make_one_hot(*shape, factor_count=factor_count))
        for shape in [(15_000, level_count), (300, 20)]
    )
    case = build_case(job, warm_up_job, adapters.solve_proxkit, [], reference_tol=1e-7)
    return case._replace(
        compute_error=lambda solution: case.compute_error(solution) if solution else 0.0,
        baselines=[SolverAdapter("proxkit's lasso path", adapters.solve_lasso_path)],
    )


_define_case = functools.partial(define_benchmark, _build_case)
BENCHMARKS = [
    _define_case("Quantile 0.5, 200,000 x 40", 2, _build_quantile_job,
                 lambda: make_heavy_tailed(200_000, 40, support=20), "pfn fn statsmodels", quantile=0.5),
    _define_case("Quantile 0.9, second: 150,000 x 25, F order", 2, _build_quantile_job,
                 lambda: make_heavy_tailed(150_000, 25, support=10, order="F", seed=1), "pfn fn", quantile=0.9),
    _define_case("Quantile 0.5 with L1, 3,000 x 200", 2, _build_quantile_job,
                 lambda: make_heavy_tailed(3000, 200, support=20), "fn scikit-learn", quantile=0.5, min_ratio=0.05),
    _define_case("Quantile 0.25 with L1, second: 4,000 x 150, F order", 2, _build_quantile_job,
                 lambda: make_heavy_tailed(4000, 150, support=30, order="F", seed=2), "fn", quantile=0.25,
                 min_ratio=0.01),
    _define_case("Quantile 0.5, california_housing", 1, _build_quantile_job, lambda: load_housing("median_house_value"),
                 "pfn fn statsmodels", quantile=0.5),
    *(define_benchmark(_build_path_case, f"{name} path, one-hot 15,000 x 4,000, {factor_count} factors", 0.05, model,
                       4000 // factor_count, factor_count)
      for factor_count in (2, 20) for name, model in [("Quantile", "quantile"), ("L1 SVM", "svm")]),
    _define_case("SVM, dense 50,000 x 100", 2, _build_svm_job, lambda: make_dense(50_000, 100), "ReHLine liblinear",
                 C=1.0),
    _define_case("SVM, dense, second: 30,000 x 150, C = 0.1, F order", 2, _build_svm_job,
                 lambda: make_dense(30_000, 150, rho=0.2, snr=2, order="F", seed=3), "ReHLine liblinear", C=0.1),
    _define_case("SVM, text 100,000 x 50,000", 2, _build_svm_job, lambda: make_text(100_000, 50_000, layout="csr"),
                 "liblinear ReHLine", C=1.0),
    _define_case("SVM, text, second: 60,000 x 80,000, CSC", 2, _build_svm_job,
                 lambda: make_text(60_000, 80_000, word_count=60, support=200, seed=4), "liblinear ReHLine", C=1.0),
    *(_define_case(f"SVM with an intercept, {name}", 1, _build_svm_job, make_data,
                   "libsvm liblinear" if name in ("golub", "arcene") else "liblinear ReHLine libsvm",
                   fit_intercept=True)
      for name, make_data in LABELED_SETS.items()),
]  # fmt: skip
