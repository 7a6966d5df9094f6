"""Logistic, multinomial, Poisson, group and multi-task benchmarks.

Paths end as in `lasso.py`. A single fit is at 0.01 of `alpha_max` on real data, which is not scaled, and at 0.1
otherwise. The reference is certified to 1e-10. Each case lists only the baselines that could be fastest.

Synthetic labels split a noisy linear response at its median. Groups have 10 columns unless the title differs. On the
complete rows of california_housing, the Poisson response is `median_house_value`, the two classes split it at its
median, the four classes are `ocean_proximity` without its five islands, and the tasks are value, income and age, each
scaled to unit variance. Elsewhere `data.draw_response` draws the counts, the four classes and the four tasks.

liblinear and celer have no unpenalized intercept for the logistic loss, so they get a constant column large enough to
make its penalty negligible. adelie's multinomial groups are split into single coefficients.
"""

import functools

from sklearn.model_selection import StratifiedKFold

from benchmarks import glm_adapters as adapters
from benchmarks import r_adapters
from benchmarks.data import (
    CLASSIFICATION_SETS,
    LABELED_SETS,
    binarize_labels,
    draw_response,
    load_dataset,
    load_housing,
    make_dense,
    make_grouped,
    make_text,
    make_warm_up_data,
)
from benchmarks.linear_models import ADELIE_PYTHON, Job, build_alphas, build_case, build_tolerances, select_adapters
from benchmarks.runner import SolverAdapter, define_benchmark

BASELINES = [
    SolverAdapter("glmnet", adapters.solve_glmnet, build_tolerances(6)),
    SolverAdapter("adelie", adapters.solve_adelie, build_tolerances(6), python=ADELIE_PYTHON),
    SolverAdapter("liblinear", adapters.solve_liblinear, build_tolerances(2)),
    SolverAdapter("saga", adapters.solve_saga, build_tolerances(2)),
    SolverAdapter("scikit-learn", adapters.solve_sklearn, build_tolerances(2)),
    SolverAdapter("celer", adapters.solve_celer, build_tolerances(2)),
    SolverAdapter("skglm", adapters.solve_skglm, build_tolerances(3)),
]


def _adapt_response(model, X, y):
    """Return X and a response that suits `model`: `y`, its binarization, or a newly drawn one."""
    if model == "logistic":
        return binarize_labels(X, y)
    return (X, y) if model == "group" else draw_response(model, X)


def _build_job(model, kind, X, y, min_ratio, group_size):
    folds = list(StratifiedKFold(5, shuffle=True, random_state=0).split(y, y)) if kind == "cv" else None
    job = Job(kind, X, y, None, folds=folds, model=model, group_size=group_size)
    return job._replace(alphas=build_alphas(job, min_ratio))


def _build_case(model, kind, make_data, baseline_names, min_ratio=None, group_size=1, has_response=False):
    X, y = make_data() if has_response else _adapt_response(model, *make_data())
    warm_up_job = _build_job(model, kind, *_adapt_response(model, *make_warm_up_data(X)), 0.3, group_size)
    job = _build_job(model, kind, X, y, min_ratio, group_size)
    baselines = select_adapters(BASELINES, baseline_names.split())
    baselines += [r_adapters.GLMNET] if model in ("logistic", "poisson") and kind != "cv" else []
    return build_case(job, warm_up_job, adapters.solve_proxkit, baselines, reference_tol=1e-10)


_define_case = functools.partial(define_benchmark, _build_case)
WIDE = functools.partial(make_dense, 500, 10_000)
MEDIUM = functools.partial(make_dense, 300, 5000)
GROUPED = functools.partial(make_grouped, 500, 20_000, size=10)
NEWS = functools.partial(load_dataset, "news20_basehock.svm.gz")
SPARSE = ("news20_basehock", "a9a", "imdb_5000")
# model: (title, baselines on dense data, baselines on sparse data)
MODELS = {
    "poisson": ("Poisson", "adelie skglm", "adelie skglm"),
    "multinomial": ("Multinomial", "glmnet adelie", "glmnet adelie"),
    "multi-task": ("Multi-task", "adelie celer scikit-learn", "adelie scikit-learn"),
}

BENCHMARKS = [
    _define_case("Logistic path, wide 500 x 10,000", 2, "logistic", "path", WIDE, "adelie glmnet skglm"),
    _define_case("Logistic path, wide, second: 400 x 15,000, equal correlation, F order", 2, "logistic", "path",
                 lambda: make_dense(400, 15_000, pattern="equal", rho=0.3, support=30, order="F", seed=1),
                 "adelie glmnet"),
    _define_case("Logistic path, tall 20,000 x 400", 2, "logistic", "path", lambda: make_dense(20_000, 400),
                 "adelie glmnet"),
    _define_case("Logistic path, tall, second: 30,000 x 200, correlation 0.2, F order", 2, "logistic", "path",
                 lambda: make_dense(30_000, 200, rho=0.2, support=30, snr=2, order="F", seed=2), "adelie glmnet"),
    _define_case("Logistic path, text 20,000 x 50,000", 2, "logistic", "path", lambda: make_text(20_000, 50_000),
                 "glmnet adelie skglm"),
    _define_case("Logistic path, text, second: 30,000 x 40,000, counts, CSR", 2, "logistic", "path",
                 lambda: make_text(30_000, 40_000, word_count=60, support=200, tfidf=False, layout="csr", seed=3),
                 "glmnet adelie"),
    _define_case("Group path, 500 x 20,000", 2, "group", "path", GROUPED, "adelie celer", group_size=10),
    _define_case("Group path, second: 400 x 15,000, groups of 5, F order", 2, "group", "path",
                 lambda: make_grouped(400, 15_000, size=5, rho=0.7, order="F", seed=4), "adelie", group_size=5),
    _define_case("Logistic path, small 100 x 20", 1, "logistic", "path", lambda: make_dense(100, 20, support=5, snr=1),
                 "glmnet adelie"),
    _define_case("Group path, small 100 x 20", 1, "group", "path", lambda: make_grouped(100, 20, size=5, support=2),
                 "adelie celer", group_size=5),
    *(_define_case(f"Logistic path, {name}", 1, "logistic", "path", make_data, "glmnet adelie")
      for name, make_data in LABELED_SETS.items()),
    *(_define_case(f"Logistic fit, {name}", 1, "logistic", "fit", make_data,
                   "liblinear skglm glmnet adelie celer" if name == "arcene" else "glmnet adelie liblinear skglm celer",
                   0.01)
      for name, make_data in LABELED_SETS.items()),
    *(_define_case(f"Logistic 5-fold CV, {name}", 1, "logistic", "cv", make_data, "glmnet adelie")
      for name, make_data in LABELED_SETS.items()),
    _define_case("Poisson path, california_housing", 1, "poisson", "path", lambda: load_housing("median_house_value"),
                 "adelie skglm", has_response=True),
    _define_case("Multinomial path, california_housing", 1, "multinomial", "path", load_housing, "glmnet adelie",
                 has_response=True),
    _define_case("Multi-task path, california_housing", 1, "multi-task", "path",
                 lambda: load_housing("median_house_value", "median_income", "housing_median_age"),
                 "adelie celer scikit-learn", has_response=True),
    *(_define_case(f"{name} path, {source}", 1, model, "path", make_data,
                   sparse_baselines if source in SPARSE else dense_baselines)
      for model, (name, dense_baselines, sparse_baselines) in MODELS.items()
      for source, make_data in {"wide 300 x 5,000": MEDIUM, "news20_basehock": NEWS, **CLASSIFICATION_SETS}.items()),
    _define_case("Group fit, 500 x 20,000", 1, "group", "fit", GROUPED, "adelie skglm celer", 0.1, group_size=10),
    _define_case("Poisson fit, 500 x 10,000", 1, "poisson", "fit", WIDE, "adelie skglm", 0.1),
    _define_case("Multinomial fit, 500 x 10,000", 1, "multinomial", "fit", WIDE, "glmnet adelie saga", 0.1),
    _define_case("Multi-task fit, 500 x 10,000", 1, "multi-task", "fit", WIDE, "adelie celer scikit-learn skglm", 0.1),
]  # fmt: skip
