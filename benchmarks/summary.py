"""The cases of the summary table in docs/benchmarks.md: the first input of each kind of model, and small problems.

To keep the run short, a case lists only the baselines that are expected to be fastest. None selects all.
"""

from benchmarks import glm, imaging, lasso, prox, quantile_svm, statistical_models, sums
from benchmarks.linear_models import select_adapters
from benchmarks.runner import define_benchmark

_SEARCH_TIMEOUT = 30.0  # Seconds, for each baseline to reach the accuracy.
_CASES = {  # title: (target, baselines)
    "Lasso path, wide 500 x 20,000": (5.6, ["adelie", "glmnet", "R glmnet"]),
    "Lasso path, few rows 200 x 10,000": (4.8, ["LARS", "glmnet", "adelie", "R glmnet"]),
    "Lasso path, text 20,000 x 50,000": (5.2, ["glmnet", "R glmnet"]),
    "Lasso path, tall 20,000 x 2,000": (1.5, ["scikit-learn"]),
    "Lasso path, tall 50,000 x 25": (2, ["LARS", "scikit-learn", "R glmnet"]),
    "Lasso path, small 100 x 20": (1, ["glmnet", "LARS", "R glmnet"]),
    "Lasso 10-fold CV, few rows 200 x 10,000": (2, ["LARS", "glmnet"]),
    "Logistic path, wide 500 x 10,000": (4, ["adelie", "glmnet", "R glmnet"]),
    "Logistic path, tall 20,000 x 400": (4, ["adelie", "R glmnet"]),
    "Logistic path, text 20,000 x 50,000": (5, ["glmnet", "R glmnet"]),
    "Poisson path, a9a": (2, ["adelie", "R glmnet"]),
    "Group path, 500 x 20,000": (4, ["adelie"]),
    **{each.title: (each.target, None) for each in statistical_models.BENCHMARKS},
    "Quantile 0.5, 200,000 x 40": (6.8, ["quantreg pfn", "pfn"]),
    "Quantile 0.5 with L1, 3,000 x 200": (6.7, ["quantreg fnb", "fn"]),
    "Quantile path, one-hot 15,000 x 4,000, 2 factors": (0.05, None),
    "L1 SVM path, one-hot 15,000 x 4,000, 2 factors": (0.05, None),
    "Quantile path, one-hot 15,000 x 4,000, 20 factors": (0.05, None),
    "L1 SVM path, one-hot 15,000 x 4,000, 20 factors": (0.05, None),
    "SVM, dense 50,000 x 100": (16, ["ReHLine"]),
    "SVM, text 100,000 x 50,000": (3, ["liblinear"]),
    "TV 1-D, steps, 2 million": (3.9, ["Condat 2013", "Condat 2017"]),
    "TV 1-D, smooth, 2 million": (1.5, ["Condat 2017", "Condat 2013"]),
    "TV isotropic, 512 x 512": (71, ["PyProximal"]),
    "TV anisotropic, 512 x 512": (7.4, ["proxTV"]),
    "Deblur, 256 x 256, Gaussian": (2, ["PyProximal"]),
    "Robust PCA, 3,000 x 500": (22, ["pyrpca"]),
    "Completion, 1,000 x 700, 10% observed": (8, ["softImpute als", "softImpute svd"]),
    "Sum: sorted L1, 200 x 3,000": (2, None),
    "Sum: fused lasso, 200 x 1,000": (2, None),
    "Sum: absolute deviations + fused, 100 x 40": (1, ["PIQP", "CLARABEL"]),
    "Sum: simplex-constrained fit, 100 x 40": (1, None),
    "Sum: sorted L1, 100 x 40": (1, None),
    **{f"{name}, 100 entries": (1, None) for name in ("L1", "SquaredL2", "L2Norm", "L21", "Box", "Halfspace")},
}
_SUITES = lasso, glm, statistical_models, quantile_svm, imaging, sums, prox
_FULL_BENCHMARKS = {benchmark.title: benchmark for suite in _SUITES for benchmark in suite.BENCHMARKS}


def _build_case(benchmark, baseline_names):
    case = benchmark.build_case()
    baselines = case.baselines if baseline_names is None else select_adapters(case.baselines, baseline_names)
    return case._replace(baselines=baselines, search_timeout=_SEARCH_TIMEOUT)


BENCHMARKS = [
    define_benchmark(_build_case, title, target, _FULL_BENCHMARKS[title], baseline_names)
    for title, (target, baseline_names) in _CASES.items()
]
