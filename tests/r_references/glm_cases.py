"""Real data that scikit-learn and statsmodels ship, and the script that records glmnet's and glum's fits of them.

Run ``python -m tests.r_references.glm_cases RSCRIPT PYTHON``, where ``PYTHON`` is an interpreter that has glum.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

REFERENCE_PATH = Path(__file__).with_name("glm.json")
ALPHA_FRACTIONS = (0.3, 0.01)
L1_RATIO = 0.8


class Case(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    offset: np.ndarray
    trials: np.ndarray
    power: float  # Zero for the binomial family.
    alpha_scale: float


def load_case(name):
    from sklearn.datasets import load_diabetes
    from statsmodels.datasets import randhie, star98

    if name == "gamma":
        X, y = load_diabetes(return_X_y=True, scaled=False)
        return Case(X[:, 1:], y, np.log(X[:, 0]) / 4, np.ones(len(y)), 2.0, 0.3)
    if name == "tweedie":  # Visits to a doctor, a third of them zero.
        table = randhie.load_pandas().data.to_numpy(float)[::10]
        return Case(table[:, 2:], table[:, 0], table[:, 1] / 10, np.ones(len(table)), 1.3, 0.5)
    table = star98.load_pandas().data.to_numpy(float)  # Pupils above and below the median score, by district.
    return Case(table[:, 3:14], table[:, 0], -table[:, 2] / 100, table[:, 0] + table[:, 1], 0.0, 0.1)


_GLMNET_SCRIPT = """
a <- commandArgs(TRUE); d <- as.matrix(read.table(a[1])); p <- as.numeric(a[2])
family <- quasi(link = "log", variance = list(
  name = "tweedie", varfun = function(mu) mu^p, validmu = function(mu) all(mu > 0),
  dev.resids = function(y, mu, wt) 2 * wt * (y^(2-p) / ((1-p) * (2-p)) - y * mu^(1-p) / (1-p) + mu^(2-p) / (2-p)),
  initialize = expression({n <- rep.int(1, nobs); mustart <- y + 0.1 * (y == 0)})))
if (p == 2) family <- Gamma(link = "log")
glmnet::glmnet.control(epsnr = 1e-14, mxitnr = 500)
fit <- glmnet::glmnet(
  d[, -(1:3)], if (p) d[, 1] else cbind(d[, 3] - d[, 1], d[, 1]), if (p) family else "binomial", offset = d[, 2],
  alpha = as.numeric(a[3]), lambda = as.numeric(a[-(1:3)]), control = list(thresh = 1e-18))
cat(format(packageVersion("glmnet")), sprintf("%.10g", as.matrix(coef(fit))))
"""
_GLUM_SCRIPT = """
import sys, glum, numpy as np
d, (p, l1_ratio, *alphas) = np.loadtxt(sys.argv[1]), map(float, sys.argv[2:])
print(glum.__version__)
for alpha in alphas:
    fit = glum.GeneralizedLinearRegressor(
        family=glum.TweedieDistribution(p) if p else "binomial", link="log" if p else "logit", alpha=alpha,
        l1_ratio=l1_ratio, scale_predictors=True, gradient_tol=1e-10,
    ).fit(d[:, 3:], d[:, 0] / d[:, 2], sample_weight=d[:, 2], offset=d[:, 1])
    print(*(f"{value:.10g}" for value in (fit.intercept_, *fit.coef_)))
"""


def record_references(rscript, python):
    references = {"versions": {}}
    with tempfile.TemporaryDirectory() as directory:
        table, script = Path(directory, "table.txt"), Path(directory, "fit.R")
        script.write_text(_GLMNET_SCRIPT)
        for name in ("gamma", "tweedie", "binomial"):
            case = load_case(name)
            np.savetxt(table, np.column_stack([case.y, case.offset, case.trials, case.X]))
            arguments = [table, *map(str, [case.power, L1_RATIO, *np.multiply(ALPHA_FRACTIONS, case.alpha_scale)])]
            for package, command in {"glmnet": [rscript, script], "glum": [python, "-c", _GLUM_SCRIPT]}.items():
                references["versions"][package], *values = subprocess.check_output(
                    command + arguments, text=True
                ).split()
                references[f"{name} {package}"] = list(map(float, values))
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in references.items())
    REFERENCE_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record_references(*sys.argv[1:])
