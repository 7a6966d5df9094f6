"""The time of a whole process: a small fit with cached kernels, and each model's first cross-validated fit."""

import os
import subprocess
import sys
import tempfile
import time

_LASSO_SCRIPT = "import numpy as np; from {} import Lasso; X = np.random.rand(100, 20); Lasso(0.01).fit(X, X[:, 0])"
_CV_SCRIPT = """
import numpy as np, scipy.sparse as sp, proxkit as pk
rng = np.random.default_rng(0)
X = rng.standard_normal({shape}) * (rng.random({shape}) < 0.2)
y = X[:, :5].sum(axis=1) + rng.standard_normal(len(X))
pk.{model}.fit({matrix}, {target})
"""
_MODELS = {  # title: (estimator, target), and the shape of X unless it is the default
    "Lasso": ("LassoCV()", "y"),
    "Logistic": ("LogisticLassoCV()", "y > 0"),
    "Poisson": ("PathCV(pk.PoissonLasso())", "rng.poisson(np.exp(y / 3))"),
    "Group": ("PathCV(pk.GroupLasso(4))", "y"),
    "Group logistic": ("PathCV(pk.LogisticLasso(groups=4))", "y > 0"),
    "Multi-task, 100 x 500": ("PathCV(pk.MultiTaskLasso())", "np.c_[y, y + X[:, 7], X[:, 9]]", (100, 500)),
    "Cox": ("PathCV(pk.CoxLasso())", "np.c_[np.exp(y), rng.random(300) < 0.7]"),
    "MCP": ("LassoCV(penalty='mcp')", "y"),
    "Sorted L1": ("PathCV(pk.SparseGLM('squared', pk.SortedL1(np.linspace(2, 1, 40))))", "y"),
    "Quantile": ("PathCV(pk.QuantileRegressor())", "y"),
    "SVM": ("PathCV(pk.LinearSVC())", "y > 0"),
}
_MAX_WARM_RATIO, _MAX_COLD_RATIO = 1.7, 9


def time_process(*arguments, **environment):
    start_time = time.perf_counter()
    subprocess.run([sys.executable, *arguments], env=os.environ | environment, check=True, capture_output=True)
    return time.perf_counter() - start_time


def _time_first_fit(matrix, model, target, shape=(300, 40)):
    with tempfile.TemporaryDirectory() as directory:
        script = _CV_SCRIPT.format(model=model, matrix=matrix, target=target, shape=shape)
        return time_process("-c", script, NUMBA_CACHE_DIR=directory)


def _format_cell(seconds, reference_seconds, limit):
    ratio = seconds / reference_seconds
    return f"{seconds:.1f} s, {ratio:.1f}x{' (missed)' * (ratio > limit)}"


def measure_startup():
    scripts = [*map(_LASSO_SCRIPT.format, ("proxkit", "sklearn.linear_model")), "import sklearn.linear_model"]
    fit, reference_fit, reference = (min(time_process("-c", script) for _ in range(4)) for script in scripts)
    title = f"Cached lasso fit, against scikit-learn's ({reference_fit:.2f} s)"
    rows = [[title, _format_cell(fit, reference_fit, _MAX_WARM_RATIO), "", f"{_MAX_WARM_RATIO}x"]]
    for title, arguments in _MODELS.items():
        times = [_time_first_fit(matrix, *arguments) for matrix in ("X", "sp.csr_array(X)")]
        cells = [_format_cell(seconds, reference, _MAX_COLD_RATIO) for seconds in times]
        rows.append([f"{title}, first cross-validated fit", *cells, f"{_MAX_COLD_RATIO}x"])
    rows.append(["Importing `sklearn.linear_model`, the unit of those rows", f"{reference:.2f} s", "", ""])
    return ["Process", "Dense", "Sparse", "Limit"], rows
