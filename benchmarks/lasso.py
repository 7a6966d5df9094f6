"""Lasso and elastic-net benchmarks.

A path has 100 alphas, from `alpha_max` down to 1e-2 of it if columns outnumber rows, and to 1e-3 otherwise. Dense
inputs are Gaussian with correlation 0.5 between adjacent columns, unless the title differs. Text is the TF-IDF of
Zipf-distributed words. The elastic net has `l1_ratio=0.5`. In cross-validation, every solver gets the same folds and
runs two at a time, at the tolerance that the full path needs. LARS is scikit-learn's `lars_path`. The reference is
certified to 1e-11.
"""

import functools
import math

import scipy.sparse as sp
from sklearn.model_selection import KFold

from benchmarks import lasso_adapters as adapters
from benchmarks import r_adapters
from benchmarks.data import load_dataset, make_dense, make_sparse, make_text, make_warm_up_data
from benchmarks.linear_models import ADELIE_PYTHON, Job, build_alphas, build_case, build_tolerances, select_adapters
from benchmarks.runner import SolverAdapter, define_benchmark

BASELINES = [
    SolverAdapter("glmnet", adapters.solve_glmnet, build_tolerances(5)),
    SolverAdapter("adelie", adapters.solve_adelie, build_tolerances(5), python=ADELIE_PYTHON),
    SolverAdapter("LARS", adapters.solve_lars),
    SolverAdapter("scikit-learn", adapters.solve_sklearn, build_tolerances(2)),
    SolverAdapter("celer", adapters.solve_celer, build_tolerances(2)),
    SolverAdapter("skglm", adapters.solve_skglm, build_tolerances(2)),
    r_adapters.GLMNET,
]


def _build_job(kind, X, y, min_ratio, l1_ratio):
    folds = list(KFold(10, shuffle=True, random_state=0).split(y)) if kind == "cv" else None
    job = Job(kind, X, y, None, l1_ratio, folds)
    return job._replace(alphas=build_alphas(job, min_ratio))


def _build_case(kind, make_data, min_ratio=None, l1_ratio=1.0):
    X, y = make_data()
    is_sparse, (n, p) = sp.issparse(X), X.shape
    # The likely fastest baselines come first.
    names = ["scikit-learn", "glmnet"] if (n >= p and not is_sparse) or kind == "fit" else ["glmnet", "adelie"]
    is_applicable = {"LARS": l1_ratio == 1 and not is_sparse, "R glmnet": kind != "cv"}
    names += [each.name for each in BASELINES if each.name not in names and is_applicable.get(each.name, True)]
    job = _build_job(kind, X, y, min_ratio, l1_ratio)
    warm_up_job = _build_job(kind, *make_warm_up_data(X), 0.3, l1_ratio)
    baselines = select_adapters(BASELINES, names)
    return build_case(job, warm_up_job, adapters.solve_proxkit, baselines, reference_tol=1e-11, search_timeout=math.inf)


_define_case = functools.partial(define_benchmark, _build_case)
WIDE = functools.partial(make_dense, 500, 20_000)
FEW_ROWS = functools.partial(make_dense, 200, 10_000, support=20)
TALL = functools.partial(make_dense, 20_000, 2000, support=100)
TEXT = functools.partial(make_text, 20_000, 50_000)
SPARSE = functools.partial(make_sparse, 20_000, 50_000, density=1e-3)
SMALL = functools.partial(make_dense, 100, 20, support=5)
FILES = {"riboflavin": "riboflavin.npz", "eyedata": "eyedata.npz", "imdb_5000": "imdb_5000.svm.gz"}
DATASETS = {name: functools.partial(load_dataset, file) for name, file in FILES.items()}

BENCHMARKS = [
    _define_case("Lasso path, wide 500 x 20,000", 4, "path", WIDE),
    _define_case("Lasso path, wide 600 x 15,000, equal correlation, F order", 4, "path",
                 lambda: make_dense(600, 15_000, pattern="equal", rho=0.3, support=30, order="F", seed=1)),
    _define_case("Lasso path, few rows 200 x 10,000", 4, "path", FEW_ROWS),
    _define_case("Lasso path, few rows 150 x 12,000, correlation 0.8, F order", 4, "path",
                 lambda: make_dense(150, 12_000, rho=0.8, support=10, snr=10, order="F", seed=2)),
    _define_case("Lasso path, text 20,000 x 50,000", 2, "path", TEXT),
    _define_case("Lasso path, text 30,000 x 40,000, counts, CSR", 2, "path",
                 lambda: make_text(30_000, 40_000, word_count=60, support=200, tfidf=False, layout="csr", seed=3)),
    _define_case("Lasso path, tall 20,000 x 2,000", 1.3, "path", TALL),
    _define_case("Lasso path, tall 30,000 x 1,500, correlation 0.2, F order", 1.3, "path",
                 lambda: make_dense(30_000, 1500, rho=0.2, support=30, snr=2, order="F", seed=4)),
    _define_case("Lasso path, tall 200,000 x 50", 1, "path", lambda: make_dense(200_000, 50, support=10, seed=5)),
    _define_case("Lasso path, tall 50,000 x 25", 2, "path", lambda: make_dense(50_000, 25, support=10, seed=7)),
    _define_case("Lasso path, small 100 x 20", 1, "path", SMALL),
    _define_case("Lasso path, sparse with 6,900 active columns", 1, "path", SPARSE),
    _define_case("Lasso path, imdb_5000 down to 2,500 active columns", 1, "path", DATASETS["imdb_5000"], 1e-3),
    *(_define_case(f"Lasso path, {name}", 1, "path", make_data) for name, make_data in DATASETS.items()),
    _define_case("Elastic-net path, wide", 1, "path", WIDE, l1_ratio=0.5),
    _define_case("Elastic-net path, text", 1, "path", TEXT, l1_ratio=0.5),
    _define_case("Elastic-net path, tall", 1, "path", TALL, l1_ratio=0.5),
    _define_case("Lasso fit, wide, 0.1 alpha_max", 1, "fit", WIDE, 0.1),
    _define_case("Lasso fit, wide, 0.01 alpha_max", 1, "fit", WIDE, 0.01),
    _define_case("Lasso fit, text, 0.01 alpha_max", 1, "fit", TEXT, 0.01),
    _define_case("Lasso fit, sparse with 6,900 active columns", 1, "fit", SPARSE, 0.01),
    _define_case("Lasso fit, tall, F order, 0.1 alpha_max", 1, "fit", functools.partial(TALL, order="F"), 0.1),
    _define_case("Lasso fit, tall, 0.01 alpha_max", 1, "fit", TALL, 0.01),
    _define_case("Lasso fit, small", 1, "fit", SMALL, 0.05),
    _define_case("Lasso 10-fold CV, few rows 200 x 10,000", 1, "cv", FEW_ROWS),
    _define_case("Lasso 10-fold CV, text", 1, "cv", TEXT),
    _define_case("Lasso 10-fold CV, tall 10,000 x 800", 1, "cv", lambda: make_dense(10_000, 800, seed=6)),
    _define_case("Lasso 10-fold CV, small", 1, "cv", SMALL),
    *(_define_case(f"Lasso 10-fold CV, {name}", 1, "cv", make_data) for name, make_data in DATASETS.items()),
]  # fmt: skip
