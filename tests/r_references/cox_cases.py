"""Real data that statsmodels ships, and the script that records the Cox fits of R's survival and glmnet packages.

Run ``python -m tests.r_references.cox_cases RSCRIPT``.
"""

import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

REFERENCE_PATH = Path(__file__).with_name("cox.json")
LAYOUTS = ("plain", "strata", "intervals", "weights", "intervals strata weights")
CASES = list(itertools.product(LAYOUTS, ("efron", "breslow")))
ALPHAS, L1_RATIO, FOLD_COUNT, TIMES = (0.05, 0.005), 0.8, 4, (2.5, 20.0, 27.0, 40.0)


class Case(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    sample_weight: np.ndarray
    offset: np.ndarray
    strata: np.ndarray


def load_case(layout):
    """Fair's (1978) survey, with an affair as the event. Its times are years of marriage, or ages: heavily tied."""
    from statsmodels.datasets import fair

    table = fair.load_pandas().data[::15]
    X, event = table[["rate_marriage", "children", "educ", "occupation", "occupation_husb"]], table["affairs"] > 0
    times = [table["age"] - table["yrs_married"], table["age"]] if "intervals" in layout else [table["yrs_married"]]
    rows = np.arange(len(table))
    weights, offset = (1 + rows % 5 / 2, np.sin(rows) / 3) if "weights" in layout else (1.0 + 0 * rows, 0.0 * rows)
    strata = table["religious"].to_numpy() if "strata" in layout else np.ones(len(rows))
    return Case(X.to_numpy(), np.column_stack([*times, event]), weights, offset, strata)


_SCRIPT = f"""
suppressMessages({{library(survival); library(glmnet)}})
a <- commandArgs(TRUE); d <- as.matrix(read.table(a[1])); ties <- a[2]
w <- d[, 1]; o <- d[, 2]; s <- d[, 3]; X <- d[, 4:8]
y <- if (ncol(d) == 10) Surv(d[, 9], d[, 10]) else Surv(d[, 9], d[, 10], d[, 11])
show <- function(name, values) cat(name, sprintf("%.10g", values), "\\n")
frame <- data.frame(X, o, s)
model <- y ~ V4 + V5 + V6 + V7 + V8 + offset(o)
if (length(unique(s)) > 1) model <- update(model, ~ . + strata(s))
fit <- coxph(model, frame, w, ties = ties, robust = FALSE, eps = 1e-11)
show("coxph", coef(fit))
risk <- drop(X %*% round(coef(fit), 2)) + o
show("concordance", concordance(y ~ round(risk, 8) + strata(s), weights = w, reverse = TRUE)$concordance)
curves <- lapply(1:3, function(i) survfit(fit, frame[i, ], se.fit = FALSE))
show("survfit", sapply(curves, function(curve) summary(curve, times = c{TIMES}, extend = TRUE)$surv))
if (length(unique(s)) > 1) y <- stratifySurv(y, s)
options <- list(X, y, family = "cox", weights = w, offset = o, alpha = {L1_RATIO}, lambda = c{ALPHAS}, cox.ties = ties,
                control = list(thresh = 1e-14))
show("glmnet", as.matrix(coef(do.call(glmnet, options))))
show("cv.glmnet", do.call(cv.glmnet, c(options, list(foldid = (seq_along(w) - 1) %% {FOLD_COUNT} + 1)))$cvm)
cat("versions survival", format(packageVersion("survival")), "glmnet", format(packageVersion("glmnet")))
"""


def record_references(rscript):
    references = {}
    with tempfile.TemporaryDirectory() as directory:
        table, script = Path(directory, "table.txt"), Path(directory, "fit.R")
        script.write_text(_SCRIPT)
        for layout, ties in CASES:
            case = load_case(layout)
            np.savetxt(table, np.column_stack([case.sample_weight, case.offset, case.strata, case.X, case.y]))
            *lines, versions = subprocess.check_output([rscript, script, table, ties], text=True).splitlines()
            references["versions"] = versions.removeprefix("versions ")
            for name, *values in map(str.split, lines):
                references[f"{layout} {ties} {name}"] = list(map(float, values))
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in references.items())
    REFERENCE_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record_references(*sys.argv[1:])
