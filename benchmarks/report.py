"""Formats benchmark results: the full tables under build/benchmarks, and those of docs/benchmarks.md."""

import importlib.metadata
import math
import os
import platform
import re
from pathlib import Path

from matplotlib.figure import Figure
from threadpoolctl import threadpool_info

from docs.generate import format_table, write_section

HEADER = ["Case", "proxkit", "Fastest baseline", "Ratio", "Target", "Other baselines"]
_PAGE = Path("docs/benchmarks.md")
_CHART = "images/benchmarks.png"
_OUTPUT_DIRECTORY = Path("build/benchmarks")
CONVEX_SETS = {
    "convex": "Models through `minimize`",
    "convex-cvxpy": "The same through CVXPY, with translation",
    "maros-meszaros": "Maros-Meszaros QPs against PIQP",
    "re-solve": "Re-solves against a cold solve",
}
_R_PACKAGES = "glmnet", "quantreg", "softimpute", "glassofast"
_PACKAGES = (
    "numpy", "scipy", "numba", "scikit-learn", "python-glmnet", "adelie", "celer", "skglm", "pinball-qr", "statsmodels",
    "rehline", "pyproximal", "scikit-image", "prox-tv", "tvdcondat2013", "pyrpca", "cvxpy", "dask-glm", "sortedl1",
    "glum", "cvxpylayers", "piqp", "clarabel", "highspy", "scs", "osqp", "qoco",
)  # fmt: skip


def format_duration(seconds):
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "µs")
    return "failed" if math.isnan(seconds) else f"{seconds * scale:.3g} {unit}"


def format_row(result):
    """Return the cells of a `BenchmarkResult`, in the order of `HEADER`."""
    notes = {name: format_duration(seconds) for name, seconds in result.baseline_seconds.items()}
    cells = {name: f"{name} {note}" for name, note in (notes | result.baseline_failures).items()}
    fastest = cells.pop(result.fastest_baseline, "none reached the accuracy" if cells else "")
    ratio = "" if math.isnan(result.ratio) else f"**{result.ratio:.2f}x**"
    target = f"{result.target:g}x{' (missed)' * result.misses_target}" if result.target else ""
    return [result.title, format_duration(result.proxkit_seconds), fastest, ratio, target, ", ".join(cells.values())]


def write_table(name, header, rows):
    _OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    (_OUTPUT_DIRECTORY / f"{name}.md").write_text(f"{_describe_machine()}\n\n{format_table(header, rows)}\n", "utf-8")


def publish_table(name, header, rows):
    write_section(_PAGE, name, format_table(header, rows))


def publish_convex_tables(tables):
    """Merge the tables of the general convex sections into one of totals, and one with a row per model."""
    totals = [[title, *(tables[name][-1][index] for index in (0, 4, 3))] for name, title in CONVEX_SETS.items()]
    publish_table("convex-totals", ["Set", "Problems", "Outcome", "Ratio"], totals)
    other_ratios = [{row[0]: row[3].strip("*") for row in tables[name]} for name in ("convex-cvxpy", "re-solve")]
    rows = [
        [f"`{name}`", method, *cells[:3], *(ratios.get(name, "") for ratios in other_ratios)]
        for name, *cells, method in tables["convex"][:-1]
    ]
    header = ["Model", "Method", "proxkit", "Fastest baseline", "Ratio", "Through CVXPY", "Re-solve"]
    publish_table("convex-models", header, rows)


def publish_summary(results):
    """Rewrite the machine line, the table and the chart of docs/benchmarks.md."""
    _draw_chart([result for result in results if not math.isnan(result.ratio)])
    table = format_table(HEADER[:-1], [format_row(result)[:-1] for result in results])
    write_section(_PAGE, "summary", f"{_describe_machine()}\n\n{table}\n\n![Ratios to the fastest baseline]({_CHART})")


def _describe_machine():
    cpu_info = Path("/proc/cpuinfo")
    model_match = re.search(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else None
    blas = next(library for library in threadpool_info() if library["user_api"] == "blas")
    adelie_path = [str(path) for path in Path().glob(".venv-adelie/lib/*/site-packages")]
    distributions = [*importlib.metadata.distributions(path=adelie_path), *importlib.metadata.distributions()]
    installed = {each.name.lower().replace("_", "-"): each.version for each in distributions}
    r_records = [path.name.split("-") for path in sorted(Path().glob(".venv-*/conda-meta/r-*.json"))]
    r_versions = [f"R {name} {version.replace('_', '-')}" for _, name, version, *_ in r_records if name in _R_PACKAGES]
    versions = ", ".join([f"{name} {installed[name]}" for name in _PACKAGES if name in installed] + r_versions)
    return (
        f"{model_match[1] if model_match else platform.processor()}, {os.cpu_count()} cores, {blas['internal_api']} "
        f"with {blas.get('architecture', 'default')} kernels. Python {platform.python_version()}, {versions}."
    )


def _draw_chart(results):
    figure = Figure(figsize=(9, 1.1 + 0.24 * len(results)), layout="constrained")
    ax, ratios = figure.subplots(), [1, *(result.ratio for result in results)]
    for index, result in enumerate(results):
        color = "tab:red" if result.ratio < 1 or result.misses_target else "tab:blue"
        ax.barh(result.title, result.ratio - 1, left=1, color=color)
        label = f"{result.ratio:.3g}x {result.fastest_baseline}"
        ax.text(1.05 * max(result.ratio, 1, result.target), index, label, va="center", fontsize=8)
    ax.plot([each.target or math.nan for each in results], range(len(results)), "k|", markersize=11, label="target")
    ax.set(xscale="log", xlim=(0.9 * min(ratios), 2 * max(4, *ratios) ** 1.5))
    ax.set(ylim=(len(results) - 0.4, -0.6), xlabel="Time of the fastest baseline / time of proxkit, at equal accuracy")
    ax.xaxis.set_major_formatter("{x:g}x")
    ax.tick_params(axis="y", labelsize=8.5)
    figure.legend(loc="outside upper right", frameon=False)
    figure.savefig(_PAGE.parent / _CHART, dpi=90)
