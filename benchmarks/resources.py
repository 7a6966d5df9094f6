"""Peak memory and the time of large inputs, each measured in a new process.

`measure_memory` reports the increase in peak resident memory during one call. Its limit is one float64 copy of `X`,
sparse if `X` is, plus 256 MB, per concurrent fit. `measure_large_inputs` runs each case once with the default `tol`,
and its memory includes generating the data.
"""

import subprocess
import sys

# Linux lets a process reset its peak, so that making the data does not count.
MEMORY_SCRIPT = """
import numpy as np, scipy.sparse as sp, proxkit as pk
from benchmarks.data import *
def read_kilobytes(field):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field))
X, y = make_text(300, 2500, support=5); pk.LassoCV().fit(X, y); pk.LassoCV().fit(X.toarray(), y)
X, y = {data}
open("/proc/self/clear_refs", "w").write("5")
before = read_kilobytes("VmRSS")
{call}
print(1024 * (read_kilobytes("VmHWM") - before), 12 * X.nnz if sp.issparse(X) else 8 * X.size)
"""
PATH = "pk.fit_path(pk.Lasso(), X, y)"
MEMORY_CASES = {
    "Path, wide 500 x 200,000": ("make_dense(500, 200_000)", PATH),
    "Path, wide 500 x 200,000, float32": ("make_dense(500, 200_000); X = X.astype('f4')", PATH),
    "Path, tall 50,000 x 2,000": ("make_dense(50_000, 2000)", PATH),
    "Path, tall 2,000,000 x 50": ("make_dense(2_000_000, 50, support=10)", PATH),
    "Path, text 200,000 x 500,000, CSR": ("make_text(200_000, 500_000, layout='csr')", PATH),
    "Path, sparse with 6,900 active columns": ("make_sparse(20_000, 50_000, density=1e-3)", PATH),
    "Ridge fit, 500 x 100,000": ("make_dense(500, 100_000)", "pk.ElasticNet(l1_ratio=0).fit(X, y)"),
    "5-fold CV on one thread, 20,000 x 2,000": ("make_dense(20_000, 2000)", "pk.LassoCV(n_jobs=1).fit(X, y)"),
}

LARGE_SCRIPT = """
import time, numpy as np, proxkit as pk
from benchmarks.imaging import *
pk.denoise_tv(load_photograph((40, 40)), 0.1); pk.MatrixCompletion().fit(make_ratings((300, 200), 20_000))
data = {data}
start = time.perf_counter()
{call}
print(time.perf_counter() - start, 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
"""
RATINGS = "make_ratings((100_000, 20_000), 5_000_000)"
LARGE_CASES = {
    "Denoise 4096 x 4096": ("load_photograph((4096, 4096))", "pk.denoise_tv(data, 0.1)"),
    "Denoise 4096 x 4096, weight selected": ("load_photograph((4096, 4096))", "pk.denoise_tv(data)"),
    "Denoise 256 x 256 x 256": ("make_ball_volume(256)", "pk.denoise_tv(data, 0.1)"),
    "Inpaint 1024 x 1024, half missing": (
        "load_photograph((1024, 1024), 0.01)",
        "pk.inpaint(data, np.random.default_rng(0).random(data.shape) < 0.5, 0.01)",
    ),
    "Deblur 1024 x 1024": ("make_blurred_image((1024, 1024), 0.003, True)", "pk.deblur(data[0], data[2], data[1])"),
    "Trend of order 1, 100,000 points": ("make_signal('steps', 100_000)[0]", "pk.trend_filter(data, 100)"),
    "Complete 100,000 x 20,000, 5 million observed, alpha 10": (RATINGS, "pk.MatrixCompletion(10).fit(data)"),
    "The same, alpha selected": (RATINGS, "pk.MatrixCompletion().fit(data)"),
}  # fmt: skip


def measure_memory():
    rows = []
    for title, (data, call) in MEMORY_CASES.items():
        command = [sys.executable, "-c", MEMORY_SCRIPT.format(data=data, call=call)]
        peak, input_size = (int(part) / 1e6 for part in subprocess.check_output(command).split())
        rows.append([title, f"{peak:.0f} MB", f"{input_size + 256:.0f} MB"])
    return ["Case", "Peak extra memory", "Limit"], rows


def measure_large_inputs():
    rows = []
    for title, (data, call) in LARGE_CASES.items():
        command = [sys.executable, "-W", "error::UserWarning", "-c", LARGE_SCRIPT.format(data=data, call=call)]
        seconds, peak = map(float, subprocess.check_output(command).split())
        rows.append([title, f"{seconds:.1f} s", f"{peak / 1e6:,.0f} MB"])
        print(*rows[-1], file=sys.stderr, flush=True)
    return ["Case", "Time", "Peak memory of the process"], rows
