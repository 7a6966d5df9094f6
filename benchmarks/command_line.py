"""Times whole `proxkit fit` processes: on a million rows against pandas and scikit-learn, and on many levels.

Both sides cross-validate. The command also detects the CSV dialect and the column types, and scores held-out rows.
"""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.startup import time_process

_SCRIPT = """
import pandas as pd
from sklearn.linear_model import LassoCV, LogisticRegressionCV
from sklearn.preprocessing import scale
X = pd.read_csv({path!r})
y = X.pop("y")
{model}.fit(scale(pd.get_dummies(X, dtype=float)), y)
"""
# The default of scikit-learn, an L2 penalty at ten values, is far faster than its L1 solvers.
_BASELINE_MODELS = {"regression": "LassoCV(n_jobs=2)", "two classes": "LogisticRegressionCV(n_jobs=2)"}
_LEVEL_COUNTS = 190, 600, 1900


def _time_command(path):
    return min(time_process("-m", "proxkit", "fit", path, "--target", "y") for _ in range(2))


def _generate_large_rows(rng, path):
    X, kind = rng.standard_normal((10**6, 20)), rng.integers(5, size=10**6)
    y, frame = X[:, :5].sum(axis=1) + rng.standard_normal(len(X)), pl.DataFrame(X.round(5))
    labeled = frame.with_columns(kind=np.array(list("abcde"))[kind], y=np.where(y + kind > 2, "yes", "no"))
    for (task, model), table in zip(_BASELINE_MODELS.items(), (frame.with_columns(y=y), labeled), strict=True):
        table.write_csv(path)
        seconds, baseline_seconds = _time_command(path), time_process("-c", _SCRIPT.format(path=path, model=model))
        baseline = f"pandas and `{model.partition('(')[0]}` {baseline_seconds:.1f} s"
        yield [f"A million rows, {task}", f"{seconds:.1f} s", baseline, f"**{baseline_seconds / seconds:.2f}x**"]
        seconds = time_process("-m", "proxkit", "fit", path, "--target", "y", "--full-search")
        yield ["The same with `--full-search`", f"{seconds:.1f} s", baseline, f"**{baseline_seconds / seconds:.2f}x**"]


def _generate_level_rows(rng, path):
    for level_count in _LEVEL_COUNTS:
        X, levels = rng.standard_normal((20_000, 5)), rng.integers(level_count, size=20_000)
        y = X.sum(axis=1) + rng.standard_normal(level_count)[levels] + rng.standard_normal(len(X))
        pl.DataFrame(X.round(5)).with_columns(site=np.char.add("site", levels.astype(str)), y=y).write_csv(path)
        yield [f"20,000 rows, a factor of {level_count:,} levels", f"{_time_command(path):.1f} s", "", ""]


def measure_command_line():
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        path = str(Path(directory) / "table.csv")
        rows = [*_generate_large_rows(rng, path), *_generate_level_rows(rng, path)]
    return ["Case", "`proxkit fit`", "Baseline", "Ratio"], rows
