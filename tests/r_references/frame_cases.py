"""Raw tables, and the script that records glmnet's fits of their ``model.matrix``.

Run ``python -m tests.r_references.frame_cases RSCRIPT``, with the tables in the directory ``PROXKIT_DATA``.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

REFERENCE_PATH = Path(__file__).with_name("frames.json")

# Each line of output is a name and its values. R reads the raw files, and imputes and encodes them itself.
_SCRIPT = """
invisible(Sys.setlocale("LC_COLLATE", "C")); setwd(commandArgs(TRUE)); control <- list(thresh = 1e-20, maxit = 1e8)
emit <- function(name, values) cat(name, values, "\\n", sep = "\\t")
emit_fit <- function(name, x, ...) {
  coefs <- as.matrix(coef(glmnet::glmnet(x, ..., control = control)))
  emit(paste(name, "names"), colnames(x)); emit(name, sprintf("%.9g", coefs))
}
emit("glmnet", format(packageVersion("glmnet")))
s <- read.csv("student_por.csv", sep = ";", stringsAsFactors = TRUE)
x <- model.matrix(~ . - G1 - G2 - G3, s)[, -1]
emit_fit("grades", x, s$G3, lambda = c(0.2, 0.02))
emit_fit("passes", x, s$G3 >= 10, "binomial", lambda = c(0.02, 0.002))
cv <- glmnet::cv.glmnet(x, s$G3, lambda = 2^-(0:7), foldid = (seq_len(nrow(s)) - 1) %% 5 + 1, control = control)
emit("grades cv", sprintf("%.9g", c(cv$cvm, cv$cvsd, cv$lambda.min, cv$lambda.1se)))
h <- read.csv("california_housing.csv", stringsAsFactors = TRUE)
h$total_bedrooms[is.na(h$total_bedrooms)] <- mean(h$total_bedrooms, na.rm = TRUE)
emit_fit("prices", model.matrix(median_house_value ~ ., h)[, -1], h$median_house_value, lambda = c(5000, 200))
"""


def record_references(rscript):
    with tempfile.TemporaryDirectory() as directory:
        (script := Path(directory, "fit.R")).write_text(_SCRIPT)
        output = subprocess.check_output([rscript, script, os.environ["PROXKIT_DATA"]], text=True)
    lines = []
    for name, *values in (line.strip().split("\t") for line in output.splitlines()):
        is_text = name == "glmnet" or name.endswith("names")
        lines.append(f"{json.dumps(name)}: {json.dumps(values if is_text else list(map(float, values)))}")
    REFERENCE_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record_references(*sys.argv[1:])
